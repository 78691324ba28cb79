//! The block-sparse pass for large point clouds in spatial order, after Schmitzer (2019).
//!
//! Each row cluster gathers its active columns, which [`Truncation`] selects, into contiguous buffers. It is then a
//! small dense problem, whose column sums are scattered back.

use std::ops::Range;

use super::accumulator::{ChunkAccumulator, RowTotals};
use super::cost_tiles::MAX_BLOCK_ROWS;
use super::dense::{self, ROW_GROUP};
use super::low_dimension;
use super::pass::{PartialSums, PassConfig};
use super::scores::ScoreOperands;
use super::truncation::{RowCluster, Truncation};
use crate::cpu::gemm::PackedPanels;
use crate::cpu::partition::split_range;
use crate::cpu::simd::{Float, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

/// The smallest cluster that amortises the computation of its bounds, and the most rows between cancellation checks.
pub(super) const CLUSTER_SIZES: [usize; 2] = [64, 512];

/// Accumulates one chunk's rows.
pub(super) fn run_pass<I: Simd, T: Float>(
    truncation: &Truncation<'_, '_, I, T>,
    pass: PassConfig<'_, T>,
    (rows, softmins): (Range<usize>, &mut [f64]),
    (column_sums, column_sums_f64): PartialSums<'_, T>,
) -> Result<RowTotals> {
    let (tiles, points) = (truncation.tiles, truncation.get_points());
    let (simd, scratch, dimension, sum_count) =
        (tiles.simd, tiles.cpu.scratch, tiles.get_dimension(), column_sums_f64.len() / tiles.padded_cols);
    // Only the part that the widest cluster needs is ever touched.
    let mut gathered = scratch.acquire::<T>(dimension + 2 + I::MR.max(ROW_GROUP), tiles.padded_cols)?;
    let mut sums = scratch.acquire::<f64>(sum_count, tiles.padded_cols)?;
    let mut totals = RowTotals::default();
    column_sums_f64.fill(0.0);
    truncation.visit_clusters(rows.clone(), &mut |cluster| {
        let active_cols = cluster.segments.len().next_multiple_of(2) * lane_count::<I, T>();
        let mut remaining = &mut *gathered;
        let [y, bias, v] =
            [dimension, 1, 1].map(|count| remaining.split_off_mut(..count * active_cols).unwrap_or_default());
        gather_active_columns(truncation, cluster.segments, [&mut *y, &mut *bias, &mut *v]);
        let operands =
            ScoreOperands { cost: points.cost, x: &points.x, y, dimension, bias, scale: truncation.scale };

        let cluster_rows = (
            cluster.rows.clone(),
            &mut softmins[cluster.rows.start - rows.start..cluster.rows.end - rows.start],
        );
        let partial_sums =
            (&mut column_sums[..sum_count * active_cols], &mut sums[..sum_count * active_cols]);
        let mut accumulator = vectorised!(
            simd,
            ChunkAccumulator::new(simd, (pass.params, pass.needs_cost), cluster_rows, partial_sums)
        );
        accumulate_cluster(simd, &mut accumulator, &cluster, operands, v, remaining)?;
        let (truncated_fraction, evaluated_entries) =
            (cluster.truncated_fraction, (cluster.rows.len() * active_cols) as f64);
        totals = totals
            + RowTotals {
                truncated_fraction,
                evaluated_entries,
                ..vectorised!(simd, accumulator.finish_totals())
            };

        for (total, sums) in
            column_sums_f64.chunks_exact_mut(tiles.padded_cols).zip(sums.chunks_exact(active_cols))
        {
            vectorised!(simd, {
                for (&j, sums) in cluster.segments.iter().zip(sums.chunks_exact(lane_count::<I, T>())) {
                    let total = &mut total[j as usize..][..lane_count::<I, T>()];
                    total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
                }
            });
        }
        Ok(())
    })?;
    Ok(totals)
}

/// Copies the active `segments` contiguously. An odd count is padded to a whole panel by a duplicate with `v = 0`.
fn gather_active_columns<I: Simd, T: Float>(
    truncation: &Truncation<'_, '_, I, T>,
    segments: &[u32],
    [y, bias, v]: [&mut [T]; 3],
) {
    let (simd, panels) = (truncation.tiles.simd, &truncation.get_points().y);
    let (lanes, nr, source) = (lane_count::<I, T>(), PackedPanels::<I, T>::NR, panels.as_slice());
    vectorised!(simd, {
        for index in 0..v.len() / lanes {
            let (j, position) = (segments[index.min(segments.len() - 1)] as usize, index * lanes);
            for k in 0..panels.k_len() {
                simd.load(&source[panels.get_offset(j) + k * nr..])
                    .store(&mut y[panels.get_offset(position) + k * nr..]);
            }
            simd.load(&truncation.bias[j..]).store(&mut bias[position..]);
            simd.load(&truncation.v[j..]).store(&mut v[position..]);
        }
    });
    v[segments.len() * lanes..].fill(T::zeroed());
}

fn accumulate_cluster<I: Simd, T: Float>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    cluster: &RowCluster<'_>,
    operands: ScoreOperands<'_, T>,
    v: &[T],
    kernel: &mut [T],
) -> Result<()> {
    if let Some(estimate) = cluster.row_max_estimate {
        let rows = operands.x[cluster.rows.start * operands.dimension..cluster.rows.end * operands.dimension]
            .chunks_exact(operands.dimension);
        let row_maxes: Vec<f64> = rows.map(|x| T::from_f64(estimate.evaluate_at(x)).to_f64()).collect();
        return low_dimension::run_pass(simd, accumulator, operands, v, (&row_maxes, kernel), &|_| Ok(()));
    }
    let mut row_maxes = [0.0; MAX_BLOCK_ROWS];
    for block in split_range(cluster.rows.clone(), I::MR) {
        let (scores, row_maxes) = (&mut kernel[..block.len() * v.len()], &mut row_maxes[..block.len()]);
        operands.compute_scores(simd, block.clone(), scores, row_maxes);
        let next_rows = scores.as_ptr();
        dense::accumulate_scores(simd, accumulator, block, (scores, row_maxes), (v, next_rows));
    }
    Ok(())
}
