//! Row means of narrow values, `out[i] = Σ_j Q[i][j] term(x[i], values[j])`, with SIMD lanes along the columns.
//!
//! A row is summed over its active segments only, with one accumulator for each coordinate.

use super::plan::{PlanReducer, ScoreBlock};
use super::plan_products::MeanTerm;
use super::row_ops::{MAX_LANE_TERMS, exponentiate_active, find_active_segments};
use crate::cpu::gemm::PackedPanels;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, lane_count, vectorised};
use crate::error::Result;

pub(super) struct SegmentMeans<'m, 'a, I, T> {
    reducer: &'m PlanReducer<'a, I, T>,
    values: &'m PackedPanels<'a, I, T>,
    term: MeanTerm<'m, T>,
    /// Entries whose scores are this far below their row's maximum total at most the tolerance.
    log2_threshold: f64,
}

/// A chunk's scratch: the active segments of one row, and their kernel entries.
type ActiveScratch<'a, T> = (Vec<u32>, ScratchBuffer<'a, T>);

impl<'m, 'a, I: Simd, T: Float> SegmentMeans<'m, 'a, I, T> {
    pub fn new(
        reducer: &'m PlanReducer<'a, I, T>,
        values: &'m PackedPanels<'a, I, T>,
        term: MeanTerm<'m, T>,
        tolerance: f64,
    ) -> Self {
        let log2_threshold = (reducer.tiles.padded_cols as f64 / tolerance).log2();
        Self { reducer, values, term, log2_threshold }
    }

    /// Writes the means to `out`, and returns the row softmins.
    pub fn compute_means(&self, out: &mut [f64]) -> Result<Vec<f64>> {
        let tiles = &self.reducer.tiles;
        let create_state = || {
            Ok((
                vec![0; tiles.padded_cols / lane_count::<I, T>()],
                tiles.cpu.scratch.acquire(tiles.padded_cols, 1)?,
            ))
        };
        self.reducer.reduce_blocks(
            out,
            self.values.k_len(),
            &create_state,
            &|scratch: &mut ActiveScratch<'_, T>, mut block, out| {
                self.sum_block(&mut block, scratch, out);
                for (out, &sum) in out.chunks_exact_mut(self.values.k_len()).zip(&*block.row_sums) {
                    let scale = if sum > 0.0 { 1.0 / sum } else { 0.0 };
                    out.iter_mut().for_each(|out| *out *= scale);
                }
            },
        )
    }

    fn sum_block(
        &self,
        block: &mut ScoreBlock<'_, T>,
        (active, weights): &mut ActiveScratch<'_, T>,
        out: &mut [f64],
    ) {
        let (simd, dimension) = (self.reducer.tiles.simd, self.values.k_len());
        let rows =
            block.scores.chunks_exact(self.reducer.tiles.padded_cols).zip(out.chunks_exact_mut(dimension));
        vectorised!(simd, {
            for (r, (row, out)) in rows.enumerate() {
                let (i, row_max, zero) = (block.rows.start + r, block.row_maxes[r], simd.splat_as::<T>(0.0));
                let active = find_active_segments(simd, row, row_max - self.log2_threshold, active);
                block.row_sums[r] = exponentiate_active(simd, row, active, row_max, weights);
                match self.term {
                    MeanTerm::Value => self.sum_active(
                        active,
                        weights,
                        out,
                        #[inline(always)]
                        |_, y| y,
                    ),
                    MeanTerm::Direction(x) => {
                        let x = &x[i * dimension..][..dimension];
                        self.divide_by_distance(x, active, weights);
                        self.sum_active(
                            active,
                            weights,
                            out,
                            #[inline(always)]
                            |k, y| simd.splat(x[k]) - y,
                        );
                    }
                    MeanTerm::Sign(x) => self.sum_active(
                        active,
                        weights,
                        out,
                        #[inline(always)]
                        |k, y| {
                            let x = simd.splat(x[i * dimension + k]);
                            y.select_less(
                                x,
                                zero.splat_like(1.0),
                                x.select_less(y, zero.splat_like(-1.0), zero),
                            )
                        },
                    ),
                }
            }
        });
    }

    #[inline(always)]
    fn divide_by_distance(&self, x: &[T], active: &[u32], weights: &mut [T]) {
        let (simd, values) = (self.reducer.tiles.simd, self.values.as_slice());
        let zero = simd.splat_as::<T>(0.0);
        for (&column, weights) in active.iter().zip(weights.chunks_exact_mut(lane_count::<I, T>())) {
            let mut squared_distance = zero;
            for (&x, y) in x
                .iter()
                .zip(values[self.values.get_offset(column as usize)..].chunks(PackedPanels::<I, T>::NR))
            {
                let difference = simd.splat(x) - simd.load(y);
                squared_distance = difference.mul_add(difference, squared_distance);
            }
            zero.select_less(squared_distance, simd.load(weights) / squared_distance.sqrt(), zero)
                .store(weights);
        }
    }

    /// `out[k] = Σ weight · term(k, value)` over the active segments, four coordinates at a time.
    #[inline(always)]
    fn sum_active(
        &self,
        active: &[u32],
        weights: &[T],
        out: &mut [f64],
        term: impl Fn(usize, SimdVector<I, T>) -> SimdVector<I, T>,
    ) {
        for (group, out) in out.chunks_mut(4).enumerate() {
            match out.len() {
                4 => self.sum_group::<4>(active, weights, 4 * group, out, &term),
                3 => self.sum_group::<3>(active, weights, 4 * group, out, &term),
                2 => self.sum_group::<2>(active, weights, 4 * group, out, &term),
                _ => self.sum_group::<1>(active, weights, 4 * group, out, &term),
            }
        }
    }

    #[inline(always)]
    fn sum_group<const N: usize>(
        &self,
        active: &[u32],
        weights: &[T],
        first_coordinate: usize,
        out: &mut [f64],
        term: &impl Fn(usize, SimdVector<I, T>) -> SimdVector<I, T>,
    ) {
        let (simd, nr, lanes) = (self.reducer.tiles.simd, PackedPanels::<I, T>::NR, lane_count::<I, T>());
        let values = &self.values.as_slice()[first_coordinate * nr..];
        out.fill(0.0);
        for (active, weights) in active.chunks(MAX_LANE_TERMS).zip(weights.chunks(MAX_LANE_TERMS * lanes)) {
            let mut sums = [simd.splat_as::<T>(0.0); N];
            for (&column, weights) in active.iter().zip(weights.chunks_exact(lanes)) {
                let values = &values[self.values.get_offset(column as usize)..][..(N - 1) * nr + lanes];
                for (k, sum) in sums.iter_mut().enumerate() {
                    *sum = simd
                        .load(weights)
                        .mul_add((*term)(first_coordinate + k, simd.load(&values[k * nr..])), *sum);
                }
            }
            for (out, sum) in out.iter_mut().zip(sums) {
                *out += sum.reduce_sum().to_f64();
            }
        }
    }
}
