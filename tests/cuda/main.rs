//! Tests specific to the CUDA backend. Those that need a device are ignored by default; `scripts/test-cuda` runs them.

mod against_cpu;
#[path = "../common/caller_stream.rs"]
mod caller_stream;
mod comparisons;
mod device_solver;
#[path = "../common/driver_counts.rs"]
mod driver_counts;
mod losses;
mod multiscale;
mod plan_range;
mod plans;
mod residency;
mod streams;

#[test]
fn missing_gpu_is_an_error_on_any_machine() {
    assert!(matches!(wasserkern::Device::cuda(usize::MAX), Err(wasserkern::Error::Device { .. })));
}
