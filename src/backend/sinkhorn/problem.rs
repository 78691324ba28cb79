//! A problem as a backend receives it.

use super::marginals::MarginalPenalty;
use super::semi_dual::SemiDualRequest;
use crate::array::Dtype;
use crate::error::Error;
use crate::geometry::Geometry;

/// The highest dimension at which a backend truncates the kernel of spatially ordered point clouds.
pub(crate) const MAX_TRUNCATION_DIMENSION: usize = 4;

/// `a` and `b` each sum to 1.
#[derive(Clone, Copy)]
pub(crate) struct ProblemDescriptor<'a> {
    pub geometry: Geometry<'a>,
    pub a: &'a [f64],
    pub b: &'a [f64],
    /// The row weights for [`SemiDualRequest::unscaled_rows`]; empty if no request will set it.
    pub unscaled_a: &'a [f64],
    pub row_penalty: MarginalPenalty,
    pub column_penalty: MarginalPenalty,
    /// The lowest precision in which costs may be evaluated.
    pub precision: Dtype,
    /// The number of vectors to allocate. They start as zeros.
    pub vector_count: usize,
    /// Whether both sides are low-dimensional points in [spatial order](crate::geometry::spatial_order), so that
    /// truncation is likely to be faster. The result is right in any order.
    pub is_ordered: bool,
}

impl ProblemDescriptor<'_> {
    /// The problem that `request` evaluates. With a row penalty of zero, the plan is proportional to
    /// `a ⊗ b · exp((g - C) / eps)`.
    pub fn for_request(self, request: &SemiDualRequest) -> Self {
        let row_penalty = MarginalPenalty::Kl { rho: 0.0 };
        if request.unscaled_rows { Self { a: self.unscaled_a, row_penalty, ..self } } else { self }
    }
}

/// The statistics of the cost's finite entries under `a ⊗ b`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct CostStatistics {
    pub mean: f64,
    /// The standard deviation.
    pub deviation: f64,
    /// The standard deviation without the additive row and column terms that the initial potential cancels.
    pub interaction: f64,
}

/// A backend's error for a cost that is NaN or out of range. The solver then searches the input for the entry.
pub(crate) fn build_cost_range_error() -> Error {
    Error::invalid("cost", "f64 cannot resolve these costs at this eps")
}
