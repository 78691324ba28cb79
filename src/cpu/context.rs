//! The resources that every CPU kernel receives: the thread pool, scratch memory and the cancellation observer.

use std::sync::{Mutex, OnceLock};

use rayon::ThreadPool;
use rayon::prelude::*;

use super::cost_cache::CostCache;
use super::parallel;
use super::partition::WorkItems;
use super::scratch::ScratchPool;
use crate::backend::Context;
use crate::error::Result;
use crate::observer::{Progress, notify};

#[derive(Clone, Copy)]
pub(crate) struct CpuContext<'a> {
    pub scratch: &'a ScratchPool,
    pub cost_cache: &'a CostCache,
    pub context: Context<'a>,
    /// Whether cost tiles and Gibbs kernels may be stored, within their memory budgets.
    pub is_storage_enabled: bool,
}

impl CpuContext<'_> {
    /// Runs `body` on each chunk, on the current rayon pool, and returns the results in chunk order.
    pub fn map_chunks<P: Send, R: Send>(
        &self,
        chunks: impl Iterator<Item = P>,
        body: impl Fn(P) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let has_many_chunks = chunks.size_hint().0 > 1;
        let body = |chunk| {
            if has_many_chunks { self.poll_observer().and_then(|()| body(chunk)) } else { body(chunk) }
        };
        // Dynamic dispatch lets both branches share one instantiation of the kernel.
        let body: &(dyn Fn(P) -> Result<R> + Sync) = &body;
        if self.context.parallel && has_many_chunks {
            chunks.collect::<Vec<_>>().into_par_iter().with_max_len(1).map(body).collect()
        } else {
            chunks.map(body).collect()
        }
    }

    /// The number of threads for `work` multiply-adds. A caller outside the pool may have to wake the workers, so it
    /// requires four times as much work for each thread.
    pub fn choose_thread_count(&self, work: usize) -> usize {
        match work >> if parallel::is_pool_thread(self.context.pool) { 17 } else { 19 } {
            0 | 1 => 1,
            thread_count => thread_count.min(self.get_thread_count()),
        }
    }

    fn get_thread_count(&self) -> usize {
        match self.context {
            Context { parallel: false, .. } => 1,
            Context { pool, .. } => {
                pool.map_or_else(rayon::current_num_threads, ThreadPool::current_num_threads)
            }
        }
    }

    /// Runs `body` on each chunk, in any order. The calling thread takes part, and a call from inside the pool does not
    /// allocate.
    pub fn for_each_chunk<P: Send>(
        &self,
        mut chunks: impl WorkItems<P> + Send,
        body: impl Fn(P) -> Result<()> + Sync,
    ) -> Result<()> {
        let body: &(dyn Fn(P) -> Result<()> + Sync) = &body;
        if chunks.len() <= 1 || self.get_thread_count() == 1 {
            return chunks.try_for_each(body);
        }
        let worker_count = self.get_thread_count().min(chunks.len());
        let (chunks, first_error) = (Mutex::new(chunks), OnceLock::new());
        // Workers consume from opposite ends, so that in repeated calls they tend to get the data in their own caches.
        let take_chunk = |worker: usize| {
            let mut chunks = chunks.lock().ok().filter(|_| first_error.get().is_none())?;
            if worker.is_multiple_of(2) { chunks.next() } else { chunks.next_back() }
        };
        parallel::parallel_for(self.context.pool, worker_count, &|worker| {
            if let Err(error) = std::iter::from_fn(|| take_chunk(worker)).try_for_each(body) {
                first_error.get_or_init(|| error);
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Disables parallelism if the caller named a pool, since [`Self::map_chunks`] would use the current one instead.
    pub fn with_current_pool_only(mut self) -> Self {
        self.context.parallel &= self.context.pool.is_none();
        self
    }

    /// Returns an error if the observer requests cancellation.
    pub fn poll_observer(&self) -> Result<()> {
        notify(self.context.observer, Progress::Working)
    }
}
