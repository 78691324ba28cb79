//! Grid sizes. They depend only on the problem's shape and the SM count, so results are bitwise reproducible.

/// The threads in every block.
pub(in crate::cuda) const BLOCK_THREADS: usize = 128;

#[derive(Clone, Copy)]
pub(in crate::cuda) struct LaunchConfig {
    pub grid: [usize; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
    pub is_cooperative: bool,
}

impl LaunchConfig {
    /// Each block has the shared memory that `ThreadGroup::reduce` needs: an f64 for each warp.
    pub fn for_blocks(block_count: usize) -> Self {
        Self {
            grid: [block_count, 1, 1],
            shared_bytes: BLOCK_THREADS / 32 * size_of::<f64>(),
            is_cooperative: false,
        }
    }

    pub fn for_threads(thread_count: usize) -> Self {
        Self::for_blocks(thread_count.div_ceil(BLOCK_THREADS))
    }

    pub fn for_groups(group_count: usize, group_size: usize) -> Self {
        Self::for_threads(group_count.saturating_mul(group_size))
    }

    /// CUDA limits `y` and `z` to 65,535.
    pub fn with_grid_yz(self, y: usize, z: usize) -> Self {
        Self { grid: [self.grid[0], y, z], ..self }
    }

    pub fn with_min_shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: self.shared_bytes.max(bytes), ..self }
    }

    /// All blocks are resident at once, so they may wait for one another. The launch fails if there are more than
    /// [`LaunchContext::count_resident_blocks`](super::LaunchContext::count_resident_blocks).
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }
}

/// The size of a `ThreadGroup` that reduces `len` elements: about four elements a thread up to a warp, and the whole
/// block once a warp's lanes would have more than eight each.
pub(in crate::cuda) fn choose_group_size(len: usize) -> usize {
    if len > 256 { BLOCK_THREADS } else { (len / 4).next_power_of_two().min(32) }
}
