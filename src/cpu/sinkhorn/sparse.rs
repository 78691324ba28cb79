//! A stored, truncated kernel (Schmitzer, 2019): `K = 2^(score - row_max)` for the active segments of each row.
//!
//! While `g` stays near the potential at which it was built, a pass costs two multiply-adds for each stored entry. It
//! is built from every entry of the cost, or from the [`Candidates`] of an earlier scan.

use super::accumulator::ChunkAccumulator;
use super::candidates::Candidates;
use super::cost_tiles::CostTiles;
use super::row_ops::{exponentiate_active, find_active_segments};
use super::segment_matrix::{RowScale, RowWriter, SegmentMatrix, SegmentRow, get_segment_bytes};
use crate::cpu::partition::{Partition, split_range};
use crate::cpu::simd::{Float, Simd, Vector, lane_count, log2, vectorised};
use crate::error::Result;

/// The factor by which entries that are not candidates may raise the truncation bound of a new kernel.
const MAX_BOUND_GROWTH: f64 = 2.0;

/// The parameters from which a sparse kernel is built.
#[derive(Clone, Copy)]
pub(super) struct BuildParams<'b, T> {
    pub bias: &'b [T],
    /// `log2(e) / eps`.
    pub softmax_scale_log2: f64,
    /// Entries whose scores are this far below their row's maximum may be truncated.
    pub log2_threshold: f64,
    /// Whether to recompute the stored entries from f64 costs.
    pub refines_in_f64: bool,
}

impl<'b, T: Float> BuildParams<'b, T> {
    /// The `(bias, scale)` of [`CostTiles::scan_scores`].
    pub fn get_scoring<I: Simd>(self, tiles: &CostTiles<'_, I, T>) -> (&'b [T], f64) {
        (self.bias, -self.softmax_scale_log2 * tiles.tile_scale)
    }
}

pub(super) struct SparseKernel<'a, I, T> {
    pub entries: SegmentMatrix<'a, I, T>,
    pub candidates: Option<Candidates<'a, I, T>>,
    /// What rescoring the candidates added to the magnitude of a score's terms, for the estimate of rounding error.
    pub rescoring_magnitude: f64,
    row_count: usize,
}

impl<'a, I: Simd, T: Float> SparseKernel<'a, I, T> {
    pub fn new(tiles: &CostTiles<'a, I, T>) -> Self {
        Self {
            entries: SegmentMatrix::new(tiles),
            candidates: None,
            rescoring_magnitude: 0.0,
            row_count: tiles.row_count,
        }
    }

    /// Builds the kernel from every entry. Returns `false` if it does not fit.
    pub fn build_from_cost(
        &mut self,
        tiles: &CostTiles<'a, I, T>,
        params: BuildParams<'_, T>,
        expected_segments: f64,
    ) -> Result<bool> {
        self.rescoring_magnitude = 0.0;
        let max_omitted = (-params.log2_threshold).exp2();
        self.entries.fill_rows(tiles, (tiles.partition_rows(), expected_segments), &|rows, writer| {
            let mut active = vec![0; tiles.padded_cols / lane_count::<I, T>()];
            tiles.scan_scores(rows, params.get_scoring(tiles), &mut |block, scores, row_maxes| {
                vectorised!(tiles.simd, {
                    for ((i, scores), &row_max) in
                        block.zip(scores.chunks_exact_mut(tiles.padded_cols)).zip(row_maxes)
                    {
                        let row = ScoredRow {
                            i,
                            scores,
                            max_score: row_max,
                            scale: RowScale { row_max, max_omitted },
                        };
                        row.append_active(tiles, params, |position| position, (&mut active, writer));
                    }
                });
                Ok(())
            })
        })
    }

    /// Builds the kernel from the candidates. Returns `false` if there are none, or other entries may have become
    /// active. `a` and `b` are the weights.
    pub fn build_from_candidates(
        &mut self,
        tiles: &CostTiles<'a, I, T>,
        params: BuildParams<'_, T>,
        [a, b]: [&[f64]; 2],
    ) -> Result<bool> {
        let Some(candidates) = &self.candidates else { return Ok(false) };
        let Some(rescoring) = candidates.prepare_rescoring(params, b) else { return Ok(false) };
        // The shift is rounded, and so were the scanned bias and row maximum, which differ from the new ones by it.
        self.rescoring_magnitude = 4.0 * rescoring.mean_abs_shift;
        let (segment_count, min_bound) = (candidates.scores.segment_count, (-params.log2_threshold).exp2());
        let partition = Partition::from_work(tiles.row_count, 128 * (segment_count + 32 * tiles.row_count));
        let is_filled =
            self.entries.fill_rows(tiles, (partition, segment_count as f64), &|rows, writer| {
                tiles.cpu.poll_observer()?;
                let mut active = vec![0; tiles.padded_cols / lane_count::<I, T>()];
                let mut scratch = tiles.cpu.scratch.acquire::<T>(tiles.padded_cols, 1)?;
                vectorised!(
                    tiles.simd,
                    candidates.rescore_rows(
                        tiles.simd,
                        (rows, &rescoring),
                        &mut scratch,
                        #[inline(always)]
                        |i, row| {
                            let log2_bound = row.max_other_score - row.max_score;
                            let max_omitted = if log2_bound > -params.log2_threshold {
                                log2_bound.exp2()
                            } else {
                                min_bound
                            };
                            let scale = RowScale { row_max: row.offset + row.max_score, max_omitted };
                            let get_column =
                                |position: u32| row.columns[position as usize / lane_count::<I, T>()];
                            ScoredRow { i, scores: row.scores, max_score: row.max_score, scale }
                                .append_active(tiles, params, get_column, (&mut active, writer));
                        },
                    )
                );
                Ok(())
            })?;
        // The softmin of a row without weight is a result too, so half of the mean is unweighted.
        let uniform_weight = 1.0 / tiles.row_count as f64;
        let rows = self.entries.iter_rows(0..tiles.row_count).zip(a);
        let bounds = rows.map(|(row, a)| (a + uniform_weight) / 2.0 * row.scale.max_omitted);
        Ok(is_filled && bounds.sum::<f64>() <= MAX_BOUND_GROWTH * min_bound)
    }

    /// Accumulates the chunk's rows.
    pub fn run_pass(&self, simd: I, accumulator: &mut ChunkAccumulator<'_, I, T>, v: &[T]) {
        // A block is about 16 KiB, so that its second read hits the L1 cache.
        let row_bytes = get_segment_bytes::<I, T>() * self.entries.segment_count / self.row_count;
        let block_rows = ((16 << 10) / row_bytes.max(1)).clamp(8, 32) / 8 * 8;
        let needs_squares = accumulator.column_sums.len() > v.len();
        vectorised!(simd, {
            for block in split_range(accumulator.rows.clone(), block_rows) {
                for (r, row) in self.entries.iter_rows(block.clone()).enumerate() {
                    (accumulator.row_max[r], accumulator.row_sum[r]) =
                        (row.scale.row_max, compute_row_sum::<I, T, false>(simd, row, v));
                    if accumulator.needs_cost {
                        accumulator.row_entropy[r] = compute_row_sum::<I, T, true>(simd, row, v);
                    }
                }
                accumulator.compute_row_scalings(block.clone());
                let mut omitted_scaling = 0.0;
                for ((row, &u), &w) in
                    self.entries.iter_rows(block.clone()).zip(&accumulator.u).zip(&accumulator.w)
                {
                    match needs_squares {
                        true => row.add_to_column_sums::<true>(accumulator.column_sums, [u, w]),
                        false => row.add_to_column_sums::<false>(accumulator.column_sums, [u, w]),
                    }
                    omitted_scaling += u.to_f64() * row.scale.max_omitted;
                }
                accumulator.omitted_scaling += omitted_scaling;
                accumulator.record_added_rows(block.len());
            }
        });
    }
}

/// `Σ K v`, or `Σ K v log2 K` if `WITH_ENTROPY`.
#[inline(always)]
fn compute_row_sum<I: Simd, T: Float, const WITH_ENTROPY: bool>(
    simd: I,
    row: SegmentRow<'_, I, T>,
    v: &[T],
) -> f64 {
    let mut sums = [simd.splat_as::<T>(0.0); 2];
    row.zip_dense(
        v,
        #[inline(always)]
        |parity, kernel, v| {
            sums[parity] = if WITH_ENTROPY { kernel * log2(kernel) } else { kernel }.mul_add(v, sums[parity]);
        },
    );
    (sums[0] + sums[1]).reduce_sum().to_f64()
}

/// Segments of row `i`, whose `scores` are the true ones plus `max_score - scale.row_max`.
struct ScoredRow<'r, T> {
    i: usize,
    scores: &'r mut [T],
    max_score: f64,
    scale: RowScale,
}

impl<T: Float> ScoredRow<'_, T> {
    /// Appends `K` for the active segments. `get_column` maps the start of a segment in `scores` to its first column.
    #[inline(always)]
    fn append_active<I: Simd>(
        mut self,
        tiles: &CostTiles<'_, I, T>,
        params: BuildParams<'_, T>,
        get_column: impl Fn(u32) -> u32,
        (active, writer): (&mut [u32], &mut RowWriter<'_, '_, T>),
    ) {
        let simd = tiles.simd;
        let active = find_active_segments(simd, self.scores, self.max_score - params.log2_threshold, active);
        if params.refines_in_f64 {
            self.refine_scores(tiles, params, active, &get_column);
        }
        let columns = active.iter().map(|&position| get_column(position));
        if let Some(out) = writer.append_row::<I>(simd.splat_as::<T>(0.0), columns, self.scale)
            && !active.is_empty()
        {
            exponentiate_active(simd, self.scores, active, self.max_score, out);
        }
    }

    /// Replaces the active scores by `score - row_max`, recomputed from f64 costs where they are above the threshold.
    fn refine_scores<I: Simd>(
        &mut self,
        tiles: &CostTiles<'_, I, T>,
        params: BuildParams<'_, T>,
        active: &[u32],
        get_column: &dyn Fn(u32) -> u32,
    ) {
        vectorised!(tiles.simd, {
            for &position in active {
                let segment = &mut self.scores[position as usize..][..lane_count::<I, T>()];
                for (j, entry) in (get_column(position) as usize..).zip(segment) {
                    let mut exponent = entry.to_f64() - self.max_score;
                    if exponent > -params.log2_threshold {
                        let cost = tiles.compute_exact_cost(self.i, j);
                        exponent =
                            params.bias[j].to_f64() - params.softmax_scale_log2 * cost - self.scale.row_max;
                    }
                    *entry = T::from_f64(exponent);
                }
            }
        });
        self.max_score = 0.0;
    }
}
