//! Solves by matrix scaling: `P = diag(u) K diag(v)`, on a Gibbs kernel `K` that is exponentiated once.
//!
//! It is a fast path for balanced problems under a cost matrix. It declines any problem that it cannot solve as
//! accurately as the log-domain solver, which then also reports what is wrong with an invalid one.

use super::semi_dual::Iterate;
use super::settings::Settings;
use crate::array::{Dtype, Output, View};
use crate::backend::Context;
use crate::error::Result;

/// The largest `n · m` at which each SIMD lane holds one problem. The kernels of a group then fit in the L1 cache.
pub(crate) const MAX_LANE_ENTRIES: usize = 1024;
/// The largest `n · m²` of a solve to tolerance. Above it, one Hessian takes longer than it saves for a single problem.
const MAX_HESSIAN_WORK: usize = 8192;

/// A balanced problem in host memory. Its weights are valid and sum to 1; its costs are not validated.
#[derive(Clone, Copy)]
pub(crate) struct ScalingProblem<'a> {
    pub costs: View<'a>,
    pub a: &'a [f64],
    pub b: &'a [f64],
    pub eps: f64,
    /// The total mass of the plan that is written.
    pub mass: f64,
    /// The column potential from which fixed iterations continue. Without it they start from `exp(-C / eps)`.
    pub start: Option<&'a [f64]>,
}

/// The final state of a solve, whose last step scaled the rows.
pub(crate) struct ScaledIterate {
    /// It is zero for points without weight, and empty if the plan was written instead.
    pub iterate: Iterate,
    pub iterations: usize,
    pub precision: Dtype,
    /// See [`SemiDualStats::rounding`](super::SemiDualStats::rounding). It covers the entries that underflowed.
    pub rounding: f64,
}

/// Whether a problem of this shape is small enough to be solved to tolerance, with the smaller side as its columns.
pub(crate) fn can_scale_to_tolerance((n, m): (usize, usize)) -> bool {
    n.saturating_mul(m) <= MAX_LANE_ENTRIES && n * m * n.min(m) <= MAX_HESSIAN_WORK
}

pub(crate) trait ScalingSolver: Sync {
    /// Solves problems of one shape and dtype, which either all have a `start` or all lack one. A declined problem gives
    /// `None`. No result depends on the other problems.
    ///
    /// With fixed iterations, `plans` may receive each row-major plan, one after another. That of a declined problem is
    /// unspecified. Otherwise the shape must satisfy [`can_scale_to_tolerance`], and the error estimates are left to the
    /// caller.
    fn scale_problems(
        &self,
        problems: &[ScalingProblem<'_>],
        settings: Settings,
        plans: Option<Output<'_>>,
        context: Context<'_>,
    ) -> Result<Vec<Option<ScaledIterate>>>;
}
