//! Cache-line-aligned scratch buffers. They are pooled, because faulting in new pages takes longer than the kernels
//! that fill them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Mutex;

use bytemuck::Pod;

use crate::array::{CACHE_LINE, allocate_zeroed};
use crate::error::{Error, Result};

/// The maximum total size of a pool's idle buffers.
const MAX_POOL_BYTES: usize = 128 << 20;
/// The maximum number of idle buffers, which bounds the linear search.
const MAX_POOL_BUFFERS: usize = 256;
/// The size above which a thread frees its [`with_thread_scratch`] buffer after use.
const MAX_THREAD_BYTES: usize = 16 << 20;

/// A pool of idle buffers. It never waits for its lock, so a forked child cannot deadlock on it.
#[derive(Default)]
pub(crate) struct ScratchPool(Mutex<Vec<Vec<u8>>>);

impl ScratchPool {
    /// A buffer of `rows × cols` elements with arbitrary contents.
    pub fn acquire<T: Pod>(&self, rows: usize, cols: usize) -> Result<ScratchBuffer<'_, T>> {
        const PURPOSE: &str = "scratch memory";
        let bytes = (rows as u128 * cols as u128).saturating_mul(size_of::<T>() as u128);
        let required_bytes = usize::try_from(bytes).ok().and_then(|bytes| bytes.checked_add(CACHE_LINE));
        let required_bytes = required_bytes.ok_or(Error::Allocation { what: PURPOSE, bytes })?;
        let recycled = self.0.try_lock().ok().and_then(|mut idle| {
            let is_suitable = |&index: &usize| {
                (required_bytes..=required_bytes.saturating_mul(2)).contains(&idle[index].len())
            };
            let best_index =
                (0..idle.len()).rev().filter(is_suitable).min_by_key(|&index| idle[index].len())?;
            Some(idle.remove(best_index))
        });
        let memory = recycled.map_or_else(|| allocate_zeroed(required_bytes, 1, PURPOSE), Ok)?;
        let start = memory.as_ptr().align_offset(CACHE_LINE);
        Ok(ScratchBuffer {
            memory,
            start,
            end: start + required_bytes - CACHE_LINE,
            pool: self,
            element: PhantomData,
        })
    }

    /// A buffer of `rows × cols` copies of `value`.
    pub fn acquire_filled<T: Pod>(&self, rows: usize, cols: usize, value: T) -> Result<ScratchBuffer<'_, T>> {
        let mut buffer = self.acquire(rows, cols)?;
        buffer.fill(value);
        Ok(buffer)
    }

    /// Returns `memory` to the pool if it fits the limits, and evicts the least recently used buffers.
    fn release(&self, memory: Vec<u8>) {
        let Some(mut idle) = self.0.try_lock().ok().filter(|_| (1..=MAX_POOL_BYTES).contains(&memory.len()))
        else {
            return;
        };
        idle.push(memory);
        let mut idle_bytes: usize = idle.iter().map(Vec::len).sum();
        while idle_bytes > MAX_POOL_BYTES || idle.len() > MAX_POOL_BUFFERS {
            idle_bytes -= idle.remove(0).len();
        }
    }
}

/// A slice that starts on a cache line, and returns to its pool when dropped.
pub(crate) struct ScratchBuffer<'a, T> {
    memory: Vec<u8>,
    start: usize,
    end: usize,
    pool: &'a ScratchPool,
    element: PhantomData<T>,
}

impl<T> ScratchBuffer<'_, T> {
    /// Takes the contents, so that they can outlive the borrow of the pool. This buffer becomes empty.
    pub fn detach(&mut self) -> DetachedBuffer {
        let range = std::mem::take(&mut self.start)..std::mem::take(&mut self.end);
        DetachedBuffer { memory: std::mem::take(&mut self.memory), range }
    }
}

impl<T: Pod> Deref for ScratchBuffer<'_, T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory[self.start..self.end])
    }
}

impl<T: Pod> DerefMut for ScratchBuffer<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory[self.start..self.end])
    }
}

impl<T> Drop for ScratchBuffer<'_, T> {
    fn drop(&mut self) {
        self.pool.release(std::mem::take(&mut self.memory));
    }
}

/// The contents of a [`ScratchBuffer`], without their element type.
pub(crate) struct DetachedBuffer {
    memory: Vec<u8>,
    range: Range<usize>,
}

impl DetachedBuffer {
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory[self.range.clone()])
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory[self.range.clone()])
    }

    /// The size of the allocation, which may be up to twice that of the contents.
    pub fn count_bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn release(self, pool: &ScratchPool) {
        pool.release(self.memory);
    }
}

/// Calls `body` with aligned slices of the given `lengths` and arbitrary contents. They come from a thread-local
/// buffer, which is likely to be in this core's cache.
pub(crate) fn with_thread_scratch<T: Pod, R, const N: usize>(
    lengths: [usize; N],
    body: impl FnOnce([&mut [T]; N]) -> Result<R>,
) -> Result<R> {
    thread_local!(static THREAD_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let to_padded_bytes = |len: usize| (len * size_of::<T>()).next_multiple_of(CACHE_LINE);
    let required_bytes = lengths.into_iter().map(to_padded_bytes).sum::<usize>() + CACHE_LINE;
    let mut memory = THREAD_BUFFER.try_with(Cell::take).unwrap_or_default();
    if memory.len() < required_bytes {
        // Untouched pages are never committed, so over-allocating is free and usually avoids a later reallocation.
        memory = allocate_zeroed(required_bytes.max(MAX_THREAD_BYTES / 4), 1, "scratch memory")?;
    }
    let start = memory.as_ptr().align_offset(CACHE_LINE);
    let mut remaining = &mut memory[start..];
    let result = body(lengths.map(|len| {
        let slice =
            remaining.split_off_mut(..to_padded_bytes(len)).expect("required_bytes covers every slice");
        &mut bytemuck::cast_slice_mut(slice)[..len]
    }));
    if memory.len() <= MAX_THREAD_BYTES {
        // `try_with` fails only during thread exit.
        _ = THREAD_BUFFER.try_with(|local| local.set(memory));
    }
    result
}
