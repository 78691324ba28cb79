//! The stored costs of a device's latest solves, which reductions of their plans read instead of recomputing them.
//!
//! An entry is identified by the packed points that it was computed from, so a hit gives the bits of a miss. Solutions
//! own nothing here, and the memory is bounded however many of them exist.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::scratch::{DetachedBuffer, ScratchPool};
use crate::array::Dtype;
use crate::geometry::Cost;

/// The maximum total size of the entries.
pub(crate) const MAX_CACHE_BYTES: usize = 256 << 20;
/// The initial limit on the number of entries: the three solves of a divergence. Each miss raises it by one, so it adapts
/// to a batch that is solved before its gradients.
const MIN_CAPACITY: usize = 3;
/// The highest limit on the number of entries, which bounds the linear search.
const MAX_CAPACITY: usize = 512;

pub(crate) struct CachedCost {
    pub cost: Cost,
    pub dtype: Dtype,
    /// `[n, m, d]`.
    pub shape: [usize; 3],
    /// The centred points: `x` row-major, and `y` as panels in `column_order`.
    pub points: [DetachedBuffer; 2],
    pub column_order: Vec<usize>,
    /// `n` padded rows.
    pub tiles: DetachedBuffer,
    /// Whether the columns of `tiles` are in `column_order`, and not yet in the caller's.
    pub has_permuted_tiles: bool,
}

impl CachedCost {
    fn count_bytes(&self) -> usize {
        let buffer_bytes: usize =
            self.points.iter().chain([&self.tiles]).map(DetachedBuffer::count_bytes).sum();
        buffer_bytes + size_of_val(&self.column_order[..])
    }

    fn release(self, pool: &ScratchPool) {
        self.points.into_iter().chain([self.tiles]).for_each(|buffer| buffer.release(pool));
    }
}

/// It never waits for its lock, so a forked child cannot deadlock on it. A contended access is a miss.
#[derive(Default)]
pub(crate) struct CostCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    /// The least recently used comes first.
    entries: VecDeque<CachedCost>,
    miss_count: usize,
}

impl CostCache {
    /// Adds `entry` if it fits, and returns the memory of the entries that it evicts to `pool`.
    pub fn insert(&self, entry: CachedCost, pool: &ScratchPool) {
        match self.0.try_lock().ok().filter(|_| entry.count_bytes() <= MAX_CACHE_BYTES) {
            Some(mut state) => {
                state.entries.push_back(entry);
                Self::evict(state, MIN_CAPACITY, pool);
            }
            None => entry.release(pool),
        }
    }

    /// Keeps only one entry for each miss so far, so that a loop of solves reuses one set of buffers from `pool`.
    pub fn trim(&self, pool: &ScratchPool) {
        if let Ok(state) = self.0.try_lock() {
            Self::evict(state, 0, pool);
        }
    }

    /// Evicts the oldest entries, down to the memory limit and to `min_capacity` plus the miss count.
    fn evict(mut state: MutexGuard<'_, CacheState>, min_capacity: usize, pool: &ScratchPool) {
        let capacity = min_capacity.saturating_add(state.miss_count).min(MAX_CAPACITY);
        let mut total_bytes: usize = state.entries.iter().map(CachedCost::count_bytes).sum();
        let mut evicted = Vec::new();
        while (total_bytes > MAX_CACHE_BYTES || state.entries.len() > capacity)
            && let Some(oldest) = state.entries.pop_front()
        {
            total_bytes -= oldest.count_bytes();
            evicted.push(oldest);
        }
        drop(state);
        evicted.into_iter().for_each(|entry| entry.release(pool));
    }

    /// Removes the most recently used entry for which `test` returns a value. `test` runs under the lock.
    pub fn take<R>(&self, test: impl Fn(&CachedCost) -> Option<R>) -> Option<(CachedCost, R)> {
        let mut state = self.0.try_lock().ok()?;
        let found =
            state.entries.iter().enumerate().rev().find_map(|(index, entry)| Some((index, test(entry)?)));
        state.miss_count = state.miss_count.saturating_add(usize::from(found.is_none()));
        found.and_then(|(index, result)| Some((state.entries.remove(index)?, result)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl crate::cpu::Cpu {
        pub fn count_cache_misses(&self) -> usize {
            self.cost_cache.0.lock().unwrap().miss_count
        }
    }

    #[test]
    fn oldest_entries_are_evicted_beyond_either_limit() {
        let (cache, pool) = (CostCache::default(), ScratchPool::default());
        // The pages of these buffers are never touched.
        let allocate = |bytes| pool.acquire::<u8>(bytes, 1).unwrap().detach();
        let insert = |id, bytes| {
            let (points, tiles) = ([allocate(1), allocate(1)], allocate(bytes));
            let (cost, dtype, column_order) = (Cost::L1, Dtype::F32, Vec::new());
            let entry = CachedCost {
                cost,
                dtype,
                shape: [id; 3],
                points,
                column_order,
                tiles,
                has_permuted_tiles: false,
            };
            cache.insert(entry, &pool);
            cache.0.lock().unwrap().entries.iter().map(|entry| entry.shape[0]).collect::<Vec<_>>()
        };
        assert_eq!([0, 1, 2, 3, 4].map(|id| insert(id, 1))[4], [2, 3, 4]);
        assert_eq!(insert(5, MAX_CACHE_BYTES), [2, 3, 4]);
        assert_eq!(insert(6, MAX_CACHE_BYTES / 2), [3, 4, 6]);
        assert_eq!(insert(7, MAX_CACHE_BYTES / 2), [7]);
    }
}
