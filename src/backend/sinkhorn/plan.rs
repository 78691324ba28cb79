//! Reductions and products of a solved plan, which is never stored.

use crate::array::{Dtype, Output, View};
use crate::error::Result;
use crate::geometry::Geometry;

/// The plan `P[i][j] = a[i] b[j] exp((f[i] + g[j] - C[i][j]) / eps)`. The weights may have any total.
#[derive(Clone, Copy)]
pub(crate) struct ImplicitPlan<'a> {
    pub geometry: Geometry<'a>,
    pub a: &'a [f64],
    pub b: &'a [f64],
    pub f: &'a [f64],
    pub g: &'a [f64],
    pub eps: f64,
    /// The lowest precision in which costs may be evaluated.
    pub precision: Dtype,
    /// Whether the columns are in spatial order already.
    pub is_ordered: bool,
}

impl ImplicitPlan<'_> {
    /// `Σ_j P[i][j]`, from the row's softmin.
    #[inline]
    pub fn compute_row_mass(&self, i: usize, softmin: f64) -> f64 {
        if self.a[i] > 0.0 { self.a[i] * ((self.f[i] - softmin) / self.eps).exp() } else { 0.0 }
    }

    pub fn transposed(self) -> Self {
        let Self { geometry, a, b, f, g, .. } = self;
        Self { geometry: geometry.transposed(), a: b, b: a, f: g, g: f, is_ordered: false, ..self }
    }
}

/// A row-wise reduction. Outputs are row-major and start as zeros. `Q` is the plan with each row scaled to sum to 1.
pub(crate) enum PlanReduction<'a> {
    /// No output beyond the softmins.
    Softmins,
    /// `P`. A backend with a [device solver](super::DeviceSolver) writes every entry, and needs no zeros.
    Entries(Output<'a>),
    /// `Q · values`. It may skip entries that total `2^-range_bits` machine epsilons of their row, and the other
    /// reductions one.
    Mean { values: View<'a>, range_bits: f64, out: &'a mut [f64] },
    /// `Σ_j Q[i][j] ∂C[i][j] / ∂x[i]`, for point clouds, in f64.
    Gradient(Output<'a>),
    /// The `k` largest entries of each row of `P` with their columns, in descending order. Ties go to the lower column.
    TopK { k: usize, out: &'a mut [(usize, f64)] },
}

/// A plan whose packed points stay on the device from one reduction to the next.
pub(crate) trait LoadedPlan: Send {
    /// Writes the reduction's output, and returns `softmin(C[i] - g; b, eps)` for each row. A row without a finite cost
    /// has an infinite softmin and a zero output.
    fn reduce(&mut self, reduction: PlanReduction<'_>) -> Result<Vec<f64>>;
}

/// The axis of a plan that indexes a result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Axis {
    Rows,
    Columns,
}

impl Axis {
    pub fn opposite(self) -> Self {
        if self == Self::Rows { Self::Columns } else { Self::Rows }
    }
}

/// A non-negative `n × m` matrix on a device, dense or implicit, as a linear operator like faer's `LinOp`.
pub(crate) trait PlanOperator {
    /// `out = P · values` for [`Axis::Rows`], and `out = Pᵀ · values` for [`Axis::Columns`]. `out` is row-major.
    fn apply(&mut self, axis: Axis, values: View<'_>, out: &mut [f64]) -> Result<()>;
}

impl PlanReduction<'_> {
    pub fn get_range_bits(&self) -> f64 {
        if let Self::Mean { range_bits, .. } = *self { range_bits } else { 0.0 }
    }
}
