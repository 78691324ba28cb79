//! The dense kernels of the tape and the models.

use super::device::{Context, Finiteness};
use super::map::Map;
use super::matmul::{Matmul, PackedRhs};
use super::optimizer::ParameterUpdate;
use super::signs::SignColumns;
use crate::array::{Operand, Output, Precision, View};
use crate::error::Result;

pub(crate) trait TensorKernels {
    /// Packs a right operand for repeated multiplications on this backend.
    fn pack_rhs(&self, b: Operand<'_>, precision: Precision, context: Context<'_>) -> Result<PackedRhs>;

    /// A matrix multiplication with its epilogue. `row_sums` receives the row sums of `a` before it is rounded.
    fn matmul(
        &self,
        matmul: &Matmul<'_>,
        out: Output<'_>,
        row_sums: Option<Output<'_>>,
        context: Context<'_>,
    ) -> Result<Finiteness>;

    /// An element-wise pass, in the type of `out`.
    fn map(&self, map: &Map<'_>, out: Output<'_>, context: Context<'_>) -> Result<Finiteness>;

    /// One optimiser step on each of several parameters of the same type.
    fn step_optimizer(
        &self,
        updates: &mut dyn Iterator<Item = ParameterUpdate<'_>>,
        context: Context<'_>,
    ) -> Result<()>;

    /// For each query, the `k` nearest `points` and their squared distances, sorted by distance and then by index.
    /// Without queries, each point is a query that excludes itself. The result is non-finite if a coordinate is NaN
    /// or above [`MAX_COORDINATE`](crate::geometry::MAX_COORDINATE).
    fn find_neighbours(
        &self,
        points: View<'_>,
        queries: Option<View<'_>>,
        k: usize,
        out: &mut [(usize, f64)],
        context: Context<'_>,
    ) -> Result<Finiteness>;

    /// `out = Sᵀ x`, with a row for each column of the sign matrix `S`.
    fn multiply_signs(
        &self,
        x: View<'_>,
        signs: SignColumns,
        out: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness>;

    /// `out[i] = x[rows[i]]`, for a row-major `x` of the same type.
    fn gather(&self, x: View<'_>, rows: &[u32], out: Output<'_>, context: Context<'_>) -> Result<Finiteness>;

    /// `out[rows[i]] += x[i]`, in order, for a row-major `x` of the same type.
    fn scatter(&self, x: View<'_>, rows: &[u32], out: Output<'_>, context: Context<'_>)
    -> Result<Finiteness>;
}
