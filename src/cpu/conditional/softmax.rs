//! The row-wise softmin and softmax of a tile, accurate for every `lambda` from zero to infinity.
//!
//! `F = min c - lambda ln Σ q exp((min c - c) / lambda)`, for a prior `q` that sums to 1. The whole tile is in memory,
//! so the row minimum takes a separate pass, and no online rescaling is needed.

use std::f64::consts::{LN_2, LOG2_E};

use super::{PanelVector, load_step, store_step, to_array};
use crate::cpu::simd::special::{exprel, ln_1p, ln_full_range};
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, exp2, lane_count, log2, vectorised};

/// Sums are blocked by this many steps, which limits the rounding error of long rows.
const SUM_BLOCK_STEPS: usize = 256;

/// From this value on, `lambda` is treated as infinite. That is exact if the range of the costs is negligible beside
/// it.
fn get_max_lambda<T: Float>() -> f64 {
    -T::MIN_FINITE / 256.0
}

pub(super) struct PanelSoftmax<I: Simd, T: Float> {
    simd: I,
    /// `F`, or zero for a row whose prior sums to zero.
    pub values: PanelVector<I, T>,
    /// The factor that normalises the tile of probabilities, or zero for a row whose prior sums to zero.
    pub scale: PanelVector<I, T>,
    has_empty_lane: bool,
    /// Whether every cost in the support is in range.
    pub is_finite: bool,
}

/// Each row's statistics over the entries with `q > 0`.
#[derive(Clone, Copy)]
struct RowStats<V> {
    min_cost: V,
    max_cost: V,
    prior_sum: V,
    min_prior: V,
}

/// One of the two vectors of each step of a tile.
struct HalfTile<'s, I, T> {
    simd: I,
    costs: &'s [T],
    probabilities: &'s mut [T],
}

impl<I: Simd, T: Float> PanelSoftmax<I, T> {
    /// Replaces each `q` in `probabilities` by the unnormalised `p`.
    pub fn new(simd: I, lambda: f64, normalise: bool, costs: &[T], probabilities: &mut [T]) -> Self {
        vectorised!(simd, {
            let zero = simd.splat_as::<T>(0.0);
            let mut softmax = Self {
                simd,
                values: [zero; 2],
                scale: [zero; 2],
                has_empty_lane: costs.is_empty(),
                is_finite: true,
            };
            for side in 0..if costs.is_empty() { 0 } else { 2 } {
                let offset = side * lane_count::<I, T>();
                let mut half_tile =
                    HalfTile { simd, costs: &costs[offset..], probabilities: &mut probabilities[offset..] };
                let stats = half_tile.compute_stats();
                let (value, row_sum) = half_tile.compute_softmin(stats, lambda);
                let value = if normalise {
                    value
                } else {
                    value - ln_full_range(stats.prior_sum) * zero.splat_like(lambda)
                };
                softmax.values[side] = zero.select_less(stats.prior_sum, value, zero);
                softmax.scale[side] = zero.select_less(stats.prior_sum, zero.splat_like(1.0) / row_sum, zero);
                softmax.has_empty_lane |= zero.splat_like(T::MIN_NORMAL).any_greater(stats.prior_sum);
                let cost_range = zero.select_less(stats.prior_sum, stats.max_cost - stats.min_cost, zero);
                let is_range_negligible =
                    !cost_range.any_greater(zero.splat_like(get_max_lambda::<T>() * T::DTYPE.epsilon()));
                softmax.is_finite &= (cost_range + softmax.scale[side]).is_finite()
                    && (lambda < get_max_lambda::<T>() || is_range_negligible);
            }
            softmax
        })
    }

    /// The fast path for a uniform prior. `costs` must be infinite outside the support, whose sizes are `counts`.
    /// Writes the unnormalised `p` to `probabilities` unless that is empty. `None` if any row needs [`Self::new`].
    pub fn try_uniform(
        simd: I,
        lambda: f64,
        normalise: bool,
        (costs, counts): (&[T], &[T]),
        probabilities: &mut [T],
    ) -> Option<Self> {
        vectorised!(simd, {
            let (zero, nr) = (simd.splat_as::<T>(0.0), 2 * lane_count::<I, T>());
            let (softmax_scale_log2, counts) =
                (zero.splat_like((LOG2_E / lambda).min(-T::MIN_FINITE)), load_step(simd, counts));
            let (mut min_cost, mut row_sums) = ([zero.splat_like(f64::INFINITY); 2], [zero; 2]);
            for step in costs.chunks_exact(nr) {
                let [left, right]: PanelVector<I, T> = load_step(simd, step);
                min_cost = [min_cost[0].min(left), min_cost[1].min(right)];
            }
            let mut probabilities = probabilities.chunks_exact_mut(nr);
            for block in costs.chunks(SUM_BLOCK_STEPS * nr) {
                let mut partial = [zero; 2];
                for step in block.chunks_exact(nr) {
                    let [left, right]: PanelVector<I, T> = load_step(simd, step);
                    let terms = [
                        exp2((min_cost[0] - left) * softmax_scale_log2),
                        exp2((min_cost[1] - right) * softmax_scale_log2),
                    ];
                    partial = [partial[0] + terms[0], partial[1] + terms[1]];
                    if let Some(out) = probabilities.next() {
                        store_step(terms, out);
                    }
                }
                row_sums = [row_sums[0] + partial[0], row_sums[1] + partial[1]];
            }
            let mut softmax =
                Self { simd, values: min_cost, scale: row_sums, has_empty_lane: false, is_finite: true };
            for side in 0..2 {
                // The logarithm of a mean near 1 cancels, and a row without a finite cost has no valid mean.
                let (mean, one) = (row_sums[side] / counts[side], zero.splat_like(1.0));
                let needs_fallback =
                    zero.select_less(mean, mean.select_less(zero.splat_like(0.9), zero, one), one);
                if needs_fallback.any_greater(zero) || !min_cost[side].is_finite() || lambda > 1e25 {
                    return None;
                }
                softmax.values[side] = min_cost[side]
                    - log2(if normalise { mean } else { row_sums[side] }) * zero.splat_like(lambda * LN_2);
                softmax.scale[side] = one / row_sums[side];
            }
            Some(softmax)
        })
    }

    pub fn iter_empty_lanes(&self) -> impl Iterator<Item = usize> {
        let scales = self.has_empty_lane.then(|| to_array::<I, T>(self.simd, self.scale));
        scales.into_iter().flat_map(|scales| {
            (0..2 * lane_count::<I, T>()).filter(move |&lane| scales[lane].to_f64() == 0.0)
        })
    }
}

impl<I: Simd, T: Float> HalfTile<'_, I, T> {
    const NR: usize = 2 * lane_count::<I, T>();

    /// Sums `term(cost, probability, out)` over the steps. `term` may overwrite the probability through `out`.
    #[inline(always)]
    fn sum_steps(
        &mut self,
        mut term: impl FnMut(SimdVector<I, T>, SimdVector<I, T>, &mut [T]) -> SimdVector<I, T>,
    ) -> SimdVector<I, T> {
        let (simd, zero) = (self.simd, self.simd.splat_as::<T>(0.0));
        let (step_count, mut total) = (self.costs.len().div_ceil(Self::NR), zero);
        for first in (0..step_count).step_by(SUM_BLOCK_STEPS) {
            let mut block_sum = zero;
            for offset in (first..step_count.min(first + SUM_BLOCK_STEPS)).map(|step| step * Self::NR) {
                let probability = &mut self.probabilities[offset..][..lane_count::<I, T>()];
                block_sum =
                    block_sum + term(simd.load(&self.costs[offset..]), simd.load(probability), probability);
            }
            total = total + block_sum;
        }
        total
    }

    #[inline(always)]
    fn compute_stats(&mut self) -> RowStats<SimdVector<I, T>> {
        let (zero, infinity) = (self.simd.splat_as::<T>(0.0), self.simd.splat_as::<T>(f64::INFINITY));
        let (mut min_cost, mut max_cost, mut min_prior) = (infinity, zero - infinity, infinity);
        let prior_sum = self.sum_steps(
            #[inline(always)]
            |cost, q, _| {
                min_cost = min_cost.min(zero.select_less(q, cost, infinity));
                max_cost = max_cost.max(zero.select_less(q, cost, zero - infinity));
                min_prior = min_prior.min(zero.select_less(q, q, infinity));
                q
            },
        );
        RowStats { min_cost, max_cost, prior_sum, min_prior }
    }

    /// Returns `F` for the normalised prior, and the row sum of the unnormalised `p`.
    #[inline(always)]
    fn compute_softmin(
        &mut self,
        stats: RowStats<SimdVector<I, T>>,
        lambda: f64,
    ) -> (SimdVector<I, T>, SimdVector<I, T>) {
        let RowStats { min_cost, max_cost, prior_sum, min_prior } = stats;
        let zero = self.simd.splat_as::<T>(0.0);
        // For `lambda = 0` the scale is the largest finite number, which gives every cost above the minimum zero
        // weight.
        let softmax_scale_log2 = zero.splat_like(if lambda < get_max_lambda::<T>() {
            (LOG2_E / lambda).min(-T::MIN_FINITE)
        } else {
            0.0
        });
        let lambda = zero.splat_like(lambda.min(get_max_lambda::<T>()));
        let cost_range = zero.select_less(prior_sum, max_cost - min_cost, lambda);
        let expm1_excess = (lambda * zero.splat_like(0.5)).any_greater(cost_range).then(
            #[inline(always)]
            || self.compute_expm1_excess(stats, softmax_scale_log2, lambda),
        );

        // `q e^z` underflows if the cheapest entry has a much smaller `q` than another, so then `q` goes into the
        // exponent.
        let (mut row_max, row_sum);
        if (prior_sum * zero.splat_like(1e-9)).any_greater(min_prior) {
            row_max = zero.splat_like(T::MIN_FINITE);
            self.sum_steps(
                #[inline(always)]
                |cost, q, out| {
                    let score = ln_full_range(q)
                        .mul_add(zero.splat_like(LOG2_E), (min_cost - cost) * softmax_scale_log2);
                    let score = zero.select_less(q, score, zero.splat_like(f64::NEG_INFINITY));
                    score.store(out);
                    row_max = row_max.max(score);
                    zero
                },
            );
            row_sum = self.sum_steps(
                #[inline(always)]
                |_, score, out| {
                    let probability = exp2(score - row_max);
                    probability.store(out);
                    probability
                },
            );
            row_max = row_max * zero.splat_like(LN_2) - ln_full_range(prior_sum);
        } else {
            let scale = zero.splat_like(1.0) / prior_sum;
            row_max = zero;
            row_sum = self.sum_steps(
                #[inline(always)]
                |cost, q, out| {
                    let probability =
                        zero.select_less(q, q * scale * exp2((min_cost - cost) * softmax_scale_log2), zero);
                    probability.store(out);
                    probability
                },
            );
        }
        let log_excess = zero - (ln_full_range(row_sum) + row_max) * lambda;
        (
            min_cost
                + expm1_excess.map_or(
                    log_excess,
                    #[inline(always)]
                    |expm1_excess| {
                        cost_range.select_less(lambda * zero.splat_like(0.5), expm1_excess, log_excess)
                    },
                ),
            row_sum,
        )
    }

    /// `F - min_cost` by `expm1` and `ln_1p`, for a cost range below `lambda / 2`, where `ln` of a sum near 1 would
    /// cancel.
    #[inline(always)]
    fn compute_expm1_excess(
        &mut self,
        stats: RowStats<SimdVector<I, T>>,
        softmax_scale_log2: SimdVector<I, T>,
        lambda: SimdVector<I, T>,
    ) -> SimdVector<I, T> {
        let (zero, one) = (softmax_scale_log2.splat_like(0.0), softmax_scale_log2.splat_like(1.0));
        let (half_scale, scale) =
            (softmax_scale_log2 * softmax_scale_log2.splat_like(-0.5 * LN_2), one / stats.prior_sum);
        // The mean of `lambda (1 - e^z)`. The argument is halved for the domain of `exprel`, and `e^z - 1 = h (h + 2)`
        // with `h = e^(z/2) - 1`.
        let mean = self.sum_steps(
            #[inline(always)]
            |cost, q, _| {
                let excess = cost - stats.min_cost;
                let ratio = exprel(excess * half_scale);
                zero.select_less(
                    q,
                    q * scale
                        * excess
                        * ratio
                        * (ratio * excess * half_scale).mul_add(one.splat_like(0.5), one),
                    zero,
                )
            },
        );
        let mean_expm1 = mean * half_scale * one.splat_like(2.0);
        mean_expm1.abs().select_less(one.splat_like(1e-20), mean, zero - ln_1p(mean_expm1) * lambda)
    }
}

/// `Σ_j p[i][j] c[i][j]` for each row.
#[inline(always)]
pub(super) fn compute_expected_costs<I: Simd, T: Float>(
    simd: I,
    costs: &[T],
    probabilities: &mut [T],
    scale: PanelVector<I, T>,
) -> PanelVector<I, T> {
    let mut means = scale;
    for (side, mean) in means.iter_mut().enumerate().filter(|_| !costs.is_empty()) {
        let (offset, zero) = (side * lane_count::<I, T>(), simd.splat_as::<T>(0.0));
        let mut half_tile =
            HalfTile { simd, costs: &costs[offset..], probabilities: &mut probabilities[offset..] };
        *mean = *mean
            * half_tile.sum_steps(
                #[inline(always)]
                |cost, probability, _| zero.select_less(probability, probability * cost, zero),
            );
    }
    means
}

/// Multiplies each row of the panel by its factor.
#[inline(always)]
pub(super) fn scale_rows<I: Simd, T: Float>(simd: I, tile: &mut [T], factors: PanelVector<I, T>) {
    for step in tile.chunks_exact_mut(2 * lane_count::<I, T>()) {
        let [left, right]: PanelVector<I, T> = load_step(simd, step);
        store_step([left * factors[0], right * factors[1]], step);
    }
}
