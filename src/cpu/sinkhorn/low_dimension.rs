//! The streamed pass for dot-product costs in low dimension, given an estimate of each row's maximum score.
//!
//! With `row_max` known, no separate pass for the maximum is needed, and the loop is software-pipelined: it scores and
//! exponentiates a group of rows in registers, while it adds the previous group, whose `u` is now known, to the column
//! sums. Each kernel entry costs one load and one store, which overlap with the arithmetic.

use std::ops::Range;

use super::accumulator::{ChunkAccumulator, get_sum_floor};
use super::cost_tiles::{CostSource, CostTiles};
use super::dense::{ROW_GROUP, accumulate_block, add_to_column_sums, split_row_group};
use super::row_ops::MAX_LANE_TERMS;
use super::scores::ScoreOperands;
use crate::cpu::partition::split_range;
use crate::cpu::simd::{Float, Simd, Vector, exp2_each, lane_count, vectorised};
use crate::error::Result;

/// Above this dimension the dot products dominate a pass, and the GEMM microkernel is used for them.
const MAX_DIMENSION: usize = 8;

/// Whether the tiles are dot products of at most [`MAX_DIMENSION`] terms.
pub(super) fn is_applicable<I: Simd, T: Float>(tiles: &CostTiles<'_, I, T>) -> bool {
    matches!(&tiles.source, CostSource::Points(points) if points.get_square_scale().is_some())
        && tiles.get_dimension() <= MAX_DIMENSION
}

/// A group of rows, with `x` prescaled so that `score - row_max = bias - row_max + x · y`.
struct RowGroup<T> {
    x: [[T; ROW_GROUP]; MAX_DIMENSION],
    row_maxes: [T; ROW_GROUP],
    /// The scalings of the previous group.
    previous_u: [T; ROW_GROUP],
}

/// Accumulates the chunk's rows. `kernel` is scratch for one group, and `poll_observer` is called for each group.
pub(super) fn run_pass<I: Simd, T: Float>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    ScoreOperands { x, y, dimension, bias, scale, .. }: ScoreOperands<'_, T>,
    v: &[T],
    (row_maxes, kernel): (&[f64], &mut [T]),
    poll_observer: &dyn Fn(&Range<usize>) -> Result<()>,
) -> Result<()> {
    let (padded_cols, zeros) = (v.len(), [T::zeroed(); ROW_GROUP]);
    let kernel = &mut kernel[..ROW_GROUP * padded_cols];
    kernel.fill(T::zeroed());
    let mut rows = RowGroup { x: [zeros; MAX_DIMENSION], row_maxes: zeros, previous_u: zeros };
    for (block, row_maxes) in
        split_range(accumulator.rows.clone(), ROW_GROUP).zip(row_maxes.chunks(ROW_GROUP))
    {
        poll_observer(&block)?;
        accumulator.row_max[..row_maxes.len()].copy_from_slice(row_maxes);
        rows.row_maxes = split_row_group(row_maxes, 1).map(|row_max| T::from_f64(row_max[0]));
        for (r, x) in split_row_group(&x[block.start * dimension..block.end * dimension], dimension)
            .into_iter()
            .enumerate()
        {
            rows.x.iter_mut().zip(x).for_each(|(out, x)| out[r] = T::from_f64(scale * x.to_f64()));
        }
        vectorised!(simd, {
            let (columns, column_sums) = ([y, bias, v], &mut accumulator.column_sums[..padded_cols]);
            // A constant dimension unrolls the loop over coordinates.
            let [row_sums, entropies] = match (dimension, accumulator.needs_cost) {
                (2, false) => exchange_row_group::<I, T, false>(simd, &rows, 2, columns, kernel, column_sums),
                (3, false) => exchange_row_group::<I, T, false>(simd, &rows, 3, columns, kernel, column_sums),
                (_, false) => {
                    exchange_row_group::<I, T, false>(simd, &rows, dimension, columns, kernel, column_sums)
                }
                (2, true) => exchange_row_group::<I, T, true>(simd, &rows, 2, columns, kernel, column_sums),
                (3, true) => exchange_row_group::<I, T, true>(simd, &rows, 3, columns, kernel, column_sums),
                (_, true) => {
                    exchange_row_group::<I, T, true>(simd, &rows, dimension, columns, kernel, column_sums)
                }
            };
            accumulator.row_sum[..ROW_GROUP].copy_from_slice(&row_sums);
            accumulator.row_entropy[..ROW_GROUP].copy_from_slice(&entropies);
            if accumulator.column_sums.len() > padded_cols {
                // The sums of squares would not fit in registers, so this case is not pipelined.
                return accumulate_block::<I, T, false>(
                    simd,
                    accumulator,
                    block.clone(),
                    &kernel[..block.len() * padded_cols],
                    padded_cols,
                );
            }
            accumulator.compute_row_scalings(block.clone());
            rows.previous_u = zeros;
            rows.previous_u[..block.len()].copy_from_slice(&accumulator.u[..block.len()]);
            accumulator.record_added_rows(block.len());
        });
    }
    vectorised!(
        simd,
        add_to_column_sums::<I, T, false, false>(
            simd,
            split_row_group(kernel, padded_cols),
            [rows.previous_u; 2],
            accumulator.column_sums
        )
    );
    Ok(())
}

/// Adds the previous group in `kernel` to `column_sums`, and overwrites it with `rows`. Returns each new row's `Σ K v`
/// and, if `WITH_ENTROPY`, its `Σ K v log2 K`.
#[inline(always)]
fn exchange_row_group<I: Simd, T: Float, const WITH_ENTROPY: bool>(
    simd: I,
    rows: &RowGroup<T>,
    dimension: usize,
    [y, bias, v]: [&[T]; 3],
    kernel: &mut [T],
    column_sums: &mut [T],
) -> [[f64; ROW_GROUP]; 2] {
    let (lanes, padded_cols, mut row_sums) =
        (lane_count::<I, T>(), v.len(), [simd.splat(get_sum_floor::<T>()); ROW_GROUP]);
    let (mut entropies, mut totals) = ([simd.splat_as::<T>(0.0); ROW_GROUP], [[0.0; ROW_GROUP]; 2]);
    let kernel = kernel[..ROW_GROUP * padded_cols].as_mut_ptr();
    let columns = bias
        .chunks_exact(2 * lanes)
        .zip(v.chunks_exact(2 * lanes))
        .zip(column_sums.chunks_exact_mut(2 * lanes));
    for (index, (panel, ((bias, v), column_sums))) in
        y.chunks_exact(2 * lanes * dimension).zip(columns).enumerate()
    {
        for offset in [0, lanes] {
            let mut exponents = [simd.load(&bias[offset..]); ROW_GROUP];
            for (exponent, &row_max) in exponents.iter_mut().zip(&rows.row_maxes) {
                *exponent = *exponent - simd.splat(row_max);
            }
            for (x, y) in rows.x.iter().zip(panel.chunks_exact(2 * lanes)) {
                for (exponent, &x) in exponents.iter_mut().zip(x) {
                    *exponent = simd.splat(x).mul_add(simd.load(&y[offset..]), *exponent);
                }
            }
            let mut column_sum = simd.load(&column_sums[offset..]);
            let group_entries = exp2_each(exponents);
            for r in 0..ROW_GROUP {
                let entries = group_entries[r];
                row_sums[r] = entries.mul_add(simd.load(&v[offset..]), row_sums[r]);
                if WITH_ENTROPY {
                    let exponent = exponents[r].max(entries.splat_like(-T::FLUSH_EXPONENT));
                    entropies[r] = (entries * simd.load(&v[offset..])).mul_add(exponent, entropies[r]);
                }
                // SAFETY: `chunks_exact` keeps the column offset inside `v`, and the slicing above checked that
                // `kernel` has `ROW_GROUP` rows of that length.
                unsafe {
                    let address = kernel.add(r * padded_cols + 2 * index * lanes + offset);
                    column_sum =
                        simd.splat(rows.previous_u[r]).mul_add(Vector::read(simd, address), column_sum);
                    entries.write(address);
                }
            }
            column_sum.store(&mut column_sums[offset..]);
        }
        if (index + 1) % (MAX_LANE_TERMS / 2) == 0 || 2 * (index + 1) * lanes == padded_cols {
            for r in 0..ROW_GROUP {
                totals[0][r] +=
                    std::mem::replace(&mut row_sums[r], simd.splat_as::<T>(0.0)).reduce_sum().to_f64();
                if WITH_ENTROPY {
                    totals[1][r] +=
                        std::mem::replace(&mut entropies[r], simd.splat_as::<T>(0.0)).reduce_sum().to_f64();
                }
            }
        }
    }
    totals
}
