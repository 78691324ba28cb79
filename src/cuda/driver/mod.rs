//! The layer over the CUDA driver API and NVRTC. Launchers use it through a [`LaunchContext`].

mod allocator;
mod cache;
mod capture;
mod compiler;
mod context;
mod fence;
mod graphs;
mod launch_config;
mod launch_context;
mod libraries;
#[cfg(target_os = "linux")]
mod library_alias;
mod memory;
mod occupancy;
mod queue;
mod staging;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(super) use capture::is_capturing;
#[cfg(test)]
pub(super) use compiler::Compiler;
pub(super) use context::{CudaContext, Handle};
pub(super) use launch_config::{BLOCK_THREADS, LaunchConfig, choose_group_size};
pub(super) use launch_context::{BoundOutput, LaunchContext};
pub(crate) use libraries::set_python_path;
pub(super) use memory::{Buffer, BumpAllocator, DevicePtr, MemoryPool, count_bytes, requires_exact_sizes};
pub(super) use queue::{ErrorFlags, Queue};

/// Ignores poisoning: no panic in this module leaves guarded data inconsistent.
fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
