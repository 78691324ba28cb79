//! Products with the row-normalised plan `Q`: `Q · values`, and the mean of the cost's gradient in each row.
//!
//! Both kernels skip entries that total at most the fraction `tolerance` of their row's sum. So a mean changes by at
//! most that fraction of the largest value.

use super::cost_tiles::{CostSource, PackedPoints};
use super::plan::PlanReducer;
use super::plan_segments::SegmentMeans;
use super::plan_wide::{WideMeans, compute_value_stride};
use crate::array::{Real, View, with_view};
use crate::cpu::gemm::PackedPanels;
use crate::cpu::partition::Partition;
use crate::cpu::simd::{Float, Simd, Vector, vectorised};
use crate::error::Result;
use crate::geometry::Cost;

/// The quantity to average, for a column's value `y` and the row's centred point `x`.
#[derive(Clone, Copy)]
pub(super) enum MeanTerm<'t, T> {
    /// `y`.
    Value,
    /// `(x - y) / |x - y|`, and zero where they coincide.
    Direction(&'t [T]),
    /// `sign(x - y)`.
    Sign(&'t [T]),
}

/// Whether values with `dimension` coordinates go to [`WideMeans`], which needs the columns in the caller's order.
pub(super) fn is_wide<I: Simd>(dimension: usize) -> bool {
    dimension >= 2 * I::F32::LANES
}

/// `out = Q · values`.
pub(super) fn compute_value_means<I: Simd, T: Float>(
    reducer: &PlanReducer<'_, I, T>,
    values: View<'_>,
    range_bits: f64,
    out: &mut [f64],
) -> Result<Vec<f64>> {
    let (tiles, dimension, term) = (&reducer.tiles, values.cols(), MeanTerm::Value);
    let tolerance = T::DTYPE.epsilon() * (-range_bits).exp2();
    let copy_rows = |columns: &[usize], out: &mut [T], stride: usize| {
        with_view!(values, values => for (&j, out) in columns.iter().zip(out.chunks_exact_mut(stride)) {
            out[..dimension].iter_mut().enumerate().for_each(|(k, out)| *out = T::from_f64(values.get(j, k).to_f64()));
        })
    };
    if is_wide::<I>(dimension) {
        let stride = compute_value_stride::<I, T>(dimension);
        let mut rows = tiles.cpu.scratch.acquire_filled(values.rows(), stride, T::zeroed())?;
        copy_rows(&tiles.column_order, &mut rows, stride);
        return WideMeans { reducer, values: &rows, dimension, term, tolerance }.compute_means(out);
    }
    let (panels, _) = PackedPanels::<I, T>::pack(
        values.rows(),
        tiles.padded_cols,
        dimension,
        tiles.cpu,
        |columns, out| copy_rows(&tiles.column_order[columns], out, dimension),
    )?;
    SegmentMeans::new(reducer, &panels, term, tolerance).compute_means(out)
}

/// `out[i] = Σ_j Q[i][j] ∂C[i][j] / ∂x[i]`.
pub(super) fn compute_gradient_means<I: Simd, T: Float>(
    reducer: &PlanReducer<'_, I, T>,
    out: &mut [f64],
) -> Result<Vec<f64>> {
    let (tiles, dimension) = (&reducer.tiles, reducer.tiles.get_dimension());
    let CostSource::Points(points) = &tiles.source else {
        unreachable!("PlanReduction::Gradient requires point clouds")
    };
    let term = match points.cost {
        Cost::SqEuclidean | Cost::Cosine => MeanTerm::Value,
        Cost::Euclidean => MeanTerm::Direction(&points.x),
        Cost::L1 => MeanTerm::Sign(&points.x),
    };
    let tolerance = T::DTYPE.epsilon();
    let softmins = if is_wide::<I>(dimension) {
        let values = &points.y.unpack(tiles.simd, compute_value_stride::<I, T>(dimension), tiles.cpu)?;
        WideMeans { reducer, values, dimension, term, tolerance }.compute_means(out)?
    } else {
        SegmentMeans::new(reducer, &points.y, term, tolerance).compute_means(out)?
    };
    if let Some(scale) = points.get_square_scale() {
        let partition = Partition::from_work(tiles.row_count, 8 * out.len());
        tiles.cpu.map_chunks(partition.zip_chunks(out, dimension), |(rows, out)| {
            convert_means_to_gradients(tiles.simd, points, scale, rows.start, out);
            Ok(())
        })?;
    }
    Ok(softmins)
}

/// Replaces the mean centred `y` of each row from `first_row` on by the gradient of `scale · |x - y|²`.
fn convert_means_to_gradients<I: Simd, T: Float>(
    simd: I,
    points: &PackedPoints<'_, I, T>,
    scale: f64,
    first_row: usize,
    out: &mut [f64],
) {
    let (source_points, mut point) = (&points.point_clouds[0], vec![0.0; points.y.k_len()]);
    vectorised!(simd, {
        for (i, out) in (first_row..).zip(out.chunks_exact_mut(point.len())) {
            source_points.read_point(i, &mut point);
            for ((out, x), centre) in out.iter_mut().zip(&point).zip(&points.centres[1]) {
                *out = 2.0 * scale * (x - centre - *out);
            }
            if points.cost == Cost::Cosine {
                // The Jacobian of the normalisation removes the radial component, and divides by the norm.
                let mut products = simd.splat(0.0f64);
                for (out, x) in out.chunks(I::F64::LANES).zip(point.chunks(I::F64::LANES)) {
                    products = simd.load_partial(out).mul_add(simd.load_partial(x), products);
                }
                let (radial, inverse_norm) = (products.reduce_sum(), source_points.get_scale(i));
                out.iter_mut().zip(&point).for_each(|(out, x)| *out = (*out - radial * x) * inverse_norm);
            }
        }
    });
}
