//! The kernels that a device provides. Solver logic and derivative rules are above these traits, intrinsics below.
//!
//! Callers check shapes, and pass no empty matrix.

mod conditional;
mod device;
mod map;
mod matmul;
mod optimizer;
mod signs;
pub(crate) mod sinkhorn;
mod tensor;
mod transport;
mod wdwd;

use std::sync::Arc;

pub use conditional::{Conditional, PairCost, Prior, Support};
pub(crate) use conditional::{ConditionalPass, CoordinateSum, CostTransform, build_zero_prior_error};
pub use device::DeviceAllocator;
pub(crate) use device::{Context, DeviceControl, Finiteness, TuningLimits};
pub(crate) use map::{Formula, Input, Map, ReduceOp, derive_noise_seed, generate_uniforms};
pub(crate) use matmul::{Matmul, PackedRhs, Rhs};
pub(crate) use optimizer::{OptimizerRule, OptimizerStep, ParameterUpdate};
pub(crate) use signs::{SIGNS_PER_CALL, SignColumns, generate_sign_bits};
pub(crate) use tensor::TensorKernels;
pub(crate) use transport::TransportKernels;
pub(crate) use wdwd::{CostDistribution, LambertSums, RootSearch, WdwdProblem, WdwdRoot, WdwdSolver};

/// A device with all of its kernels.
pub(crate) trait Backend: DeviceControl + TensorKernels + TransportKernels {
    /// The same device with a private stream and memory pool, so that its one caller may set [`Context::deferred`].
    /// `None` if this backend has no streams.
    fn with_private_stream(&self) -> Option<Arc<dyn Backend>> {
        None
    }

    /// The same device, with its work on the caller's stream. `None` if this backend has no streams.
    fn with_stream(&self, _stream: usize) -> Option<Arc<dyn Backend>> {
        None
    }

    /// The same device, with its scratch memory from `allocator`. `None` unless this backend is on a caller's stream.
    fn with_allocator(&self, _allocator: Arc<dyn DeviceAllocator>) -> Option<Arc<dyn Backend>> {
        None
    }
}
