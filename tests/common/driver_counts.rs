//! The emulator's counters of driver calls; see `tests/emulator/README.md`. Include this file with `#[path]`.

#![allow(dead_code, reason = "each suite reads only some of the counters")]

use std::ffi::c_int;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DriverCounts {
    /// Calls that may block the host.
    pub waits: u64,
    /// Launches outside a graph.
    pub kernel_launches: u64,
    pub graph_launches: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    /// Of device memory and of pinned memory.
    pub allocations: u64,
}

type GetCounts = extern "C" fn(counts: &mut [u64; 7], is_process_wide: c_int);

fn find_counter_function() -> Option<GetCounts> {
    // SAFETY: the library is the CUDA driver or its emulator, and the emulator defines the symbol with this signature.
    #[cfg(target_os = "linux")]
    unsafe {
        let library = std::ptr::NonNull::new(libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW))?;
        let symbol = libc::dlsym(library.as_ptr(), c"emulator_get_counts".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<GetCounts>>(symbol)
    }
    #[cfg(not(target_os = "linux"))]
    None
}

/// Whether the CUDA driver is the emulator. Only that has counters.
pub fn is_emulated() -> bool {
    find_counter_function().is_some()
}

/// Counts the driver calls of `body`, which include none of other tests. Panics unless [`is_emulated`].
///
/// The counters are those of one thread. So `body` runs in a pool of one thread, which the library cannot leave.
pub fn count_driver_calls(body: impl FnOnce() + Send) -> DriverCounts {
    let get_counts = find_counter_function().expect("counting driver calls requires the emulator");
    let (mut before, mut after) = ([0; 7], [0; 7]);
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        get_counts(&mut before, 0);
        body();
        get_counts(&mut after, 0);
    });
    let [waits, kernel_launches, graph_launches, uploads, uploaded_bytes, downloaded_bytes, allocations] =
        std::array::from_fn(|index| after[index] - before[index]);
    DriverCounts {
        waits,
        kernel_launches,
        graph_launches,
        uploads,
        uploaded_bytes,
        downloaded_bytes,
        allocations,
    }
}
