//! A counting sort on the host, of edges by their targets.

/// Items grouped by a key. Group `k` is `order[starts[k]..starts[k + 1]]`, in ascending order.
pub(super) struct Groups {
    pub starts: Vec<u32>,
    pub order: Vec<u32>,
}

impl Groups {
    /// Every key must be below `key_count`.
    pub fn new(keys: &[u32], key_count: usize) -> Self {
        let mut starts = vec![0u32; key_count + 1];
        keys.iter().for_each(|&key| starts[key as usize + 1] += 1);
        (0..key_count).for_each(|key| starts[key + 1] += starts[key]);
        let (mut next, mut order) = (starts.clone(), vec![0; keys.len()]);
        for (&key, index) in keys.iter().zip(0..) {
            order[next[key as usize] as usize] = index;
            next[key as usize] += 1;
        }
        Self { starts, order }
    }
}
