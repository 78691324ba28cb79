//! The scores of each row's *candidate* segments, from which a sparse kernel is rebuilt without reading the whole cost.
//!
//! This is the Verlet list of molecular dynamics. A scan of every entry stores `score - row_max` for the segments within
//! a threshold of `row_max`. At a later bias and an `eps` that is `ratio` times smaller,
//!
//! ```text
//! new score = ratio · score + shift[j],    shift = new bias - ratio · bias
//! ```
//!
//! so every other entry is at most `ratio · (row_max - threshold) + max shift`. Annealing therefore widens the margin,
//! and one scan usually serves all later stages.

use std::ops::Range;

use super::cost_tiles::CostTiles;
use super::row_ops::find_active_segments;
use super::segment_matrix::{RowScale, SegmentMatrix};
use super::sparse::BuildParams;
use crate::cpu::simd::{Float, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

pub(super) struct Candidates<'a, I, T> {
    pub scores: SegmentMatrix<'a, I, T>,
    /// The [`BuildParams`] of the scan.
    bias: Vec<T>,
    softmax_scale_log2: f64,
    log2_threshold: f64,
}

/// The map from the candidates' scores to those of a later bias and `eps`.
pub(super) struct Rescoring<T> {
    ratio: f64,
    shift: Vec<T>,
    /// An upper bound on the new score of an entry that is not a candidate, less `ratio · row_max`.
    max_other_score: f64,
    /// The mean of `|shift|` under the column weights.
    pub mean_abs_shift: f64,
}

/// One row's new scores.
pub(super) struct RescoredRow<'r, T> {
    /// The first column of each segment of `scores`.
    pub columns: &'r [u32],
    /// The scores less `offset`, and their maximum.
    pub scores: &'r mut [T],
    pub max_score: f64,
    pub offset: f64,
    /// An upper bound on `score - offset` over the entries that are not candidates.
    pub max_other_score: f64,
}

impl<'a, I: Simd, T: Float> Candidates<'a, I, T> {
    /// Scans every entry. `None` if the candidates do not fit.
    pub fn scan(
        tiles: &CostTiles<'a, I, T>,
        params: BuildParams<'_, T>,
        expected_segments: f64,
    ) -> Result<Option<Self>> {
        let (simd, lanes) = (tiles.simd, lane_count::<I, T>());
        let BuildParams { bias, softmax_scale_log2, log2_threshold, .. } = params;
        let mut scores = SegmentMatrix::new(tiles);
        let is_filled =
            scores.fill_rows(tiles, (tiles.partition_rows(), expected_segments), &|rows, writer| {
                let mut active = vec![0; tiles.padded_cols / lanes];
                tiles.scan_scores(rows, params.get_scoring(tiles), &mut |_, scores, row_maxes| {
                    vectorised!(simd, {
                        let padding = simd.splat_as::<T>(f64::NEG_INFINITY);
                        for (row, &row_max) in scores.chunks_exact(tiles.padded_cols).zip(row_maxes) {
                            let active =
                                find_active_segments(simd, row, row_max - log2_threshold, &mut active);
                            let scale = RowScale { row_max, ..RowScale::default() };
                            let Some(out) = writer.append_row::<I>(padding, active.iter().copied(), scale)
                            else {
                                break;
                            };
                            for (&column, out) in
                                active.iter().zip(out.chunks_exact_mut(lane_count::<I, T>()))
                            {
                                (simd.load(&row[column as usize..]) - simd.splat_as::<T>(row_max)).store(out);
                            }
                        }
                    });
                    Ok(())
                })
            })?;
        Ok(is_filled.then(|| Self { scores, bias: bias.to_vec(), softmax_scale_log2, log2_threshold }))
    }

    /// `None` if `eps` has risen, or if a typical row's other entries may now exceed the threshold of `params`.
    pub fn prepare_rescoring(&self, params: BuildParams<'_, T>, b: &[f64]) -> Option<Rescoring<T>> {
        let ratio = params.softmax_scale_log2 / self.softmax_scale_log2;
        let (mut max_shift, mut mean_shift, mut mean_abs_shift) = (f64::MIN, 0.0, 0.0);
        let compute_shift = |((bias, scanned_bias), &b): ((&T, &T), &f64)| {
            if b == 0.0 {
                return T::from_f64(f64::NEG_INFINITY);
            }
            let shift = T::from_f64(bias.to_f64() - ratio * scanned_bias.to_f64());
            max_shift = if shift.to_f64() > max_shift { shift.to_f64() } else { max_shift };
            (mean_shift, mean_abs_shift) =
                (mean_shift + b * shift.to_f64(), mean_abs_shift + b * shift.to_f64().abs());
            shift
        };
        let shift = params.bias.iter().zip(&self.bias).zip(b).map(compute_shift).collect();
        let max_other_score = max_shift - ratio * self.log2_threshold;
        // The comparison also fails for a shift that is not finite.
        (ratio >= 1.0 && max_other_score - mean_shift <= -params.log2_threshold).then_some(Rescoring {
            ratio,
            shift,
            max_other_score,
            mean_abs_shift,
        })
    }

    /// Calls `visit(i, row)` for each of `rows`. `scratch` must have room for a dense row.
    #[inline(always)]
    pub fn rescore_rows(
        &self,
        simd: I,
        (rows, rescoring): (Range<usize>, &Rescoring<T>),
        scratch: &mut [T],
        mut visit: impl FnMut(usize, RescoredRow<'_, T>),
    ) {
        let (lanes, ratio) = (lane_count::<I, T>(), simd.splat_as::<T>(rescoring.ratio));
        for (i, row) in rows.clone().zip(self.scores.iter_rows(rows)) {
            let columns = row.get_columns();
            let scores = &mut scratch[..columns.len() * lanes];
            let (mut max_scores, mut position) = ([simd.splat_as::<T>(T::MIN_FINITE); 2], 0);
            row.zip_dense(
                &rescoring.shift,
                #[inline(always)]
                |parity, scanned_score, shift| {
                    let score = scanned_score.mul_add(ratio, shift);
                    score.store(&mut scores[position..]);
                    (max_scores[parity], position) = (max_scores[parity].max(score), position + lanes);
                },
            );
            let max_score = max_scores[0].max(max_scores[1]).reduce_max().to_f64();
            // A row without candidates has no finite score.
            let (offset, max_other_score) = match columns {
                [] => (0.0, f64::NEG_INFINITY),
                _ => (rescoring.ratio * row.scale.row_max, rescoring.max_other_score),
            };
            visit(i, RescoredRow { columns, scores, max_score, offset, max_other_score });
        }
    }
}
