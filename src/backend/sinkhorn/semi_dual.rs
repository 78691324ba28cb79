//! One evaluation of the semi-dual objective (Cuturi and Peyré, 2016), which is one fused Sinkhorn iteration.
//!
//! `a` and `b` each sum to 1. Let `softmin(v; w, t) = -t ln Σ w exp(-v / t)`, which is the weighted mean at infinite
//! `t`. An exact marginal has an infinite `rho`. At the column potential `g`:
//!
//! ```text
//! S[i]      = softmin(C[i] - g; b, eps)                           the row softmin
//! objective = softmin(S; a, rho_a + eps) + softmin(g; b, rho_b)   concave, and invariant under g + constant
//! p[i]      ∝ a[i] exp(-S[i] / (rho_a + eps))                     the plan's row sums, with total 1
//! c[j]      = Σ p[i] b[j] exp((S[i] + g[j] - C[i][j]) / eps)      its column sums
//! t[j]      ∝ b[j] exp(-g[j] / rho_b)                             the target marginal, with total 1
//! gradient  = t - c
//! ```
//!
//! Under a KL penalty, a row or column may have no finite cost. It then has no mass.

use std::f64::consts::LN_2;

use crate::array::Dtype;

/// The index of a device-resident vector with one f64 for each column.
pub(crate) type VectorId = usize;

/// The Hessian's diagonal is computed once the mass-weighted mean of the rows' largest probabilities exceeds this.
/// For flatter rows it is close to Sinkhorn's upper bound, and saves no iterations.
pub(crate) const MIN_ROW_MAX_PROBABILITY: f64 = 0.25;

/// A point whose potential is this many `rho` above the others' keeps `exp(-40)` of its mass, which is below f64's
/// precision. Updates and final potentials are capped there, so that a forbidden or distant point leaves them finite.
pub(crate) const MAX_LOG_MASS_RATIO: f64 = 40.0;

/// A certified evaluation recomputes a column by log-sum-exp if its sum is below this fraction of its target. So
/// truncation changes a column's update by at most `accuracy / CERTIFIED_RESOLUTION`.
pub(crate) const CERTIFIED_RESOLUTION: f64 = 1e-6;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SemiDualRequest {
    pub potential: VectorId,
    pub gradient: VectorId,
    /// The outputs `[preconditioner, direct_update]` of [`compute_column_update`].
    pub update: Option<[VectorId; 2]>,
    /// Requests the Hessian's diagonal in the preconditioner. A backend may decline.
    pub curvature: bool,
    pub eps: f64,
    /// The marginal error to be reached. Entries whose total is far below it may be truncated.
    pub accuracy: f64,
    /// Requires [`SemiDualStats::truncation`] to be at most `accuracy / 8`.
    pub certify: bool,
    /// Requires every cost that affects the result to be evaluated in f64.
    pub use_f64: bool,
    /// Columns with a target up to this are not updated; see [`is_column_active`].
    pub negligible_mass: f64,
    /// Leaves the rows of the kernel unnormalised, so that the update is the first column scaling of `exp(-C / eps)`.
    pub unscaled_rows: bool,
}

impl SemiDualRequest {
    /// From the potential in vector 0 to its gradient in vector 1, with no update.
    pub fn for_gradient(eps: f64, accuracy: f64) -> Self {
        Self {
            potential: 0,
            gradient: 1,
            update: None,
            curvature: false,
            eps,
            accuracy,
            certify: false,
            use_f64: false,
            negligible_mass: 0.0,
            unscaled_rows: false,
        }
    }
}

/// The scalar results of an evaluation.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SemiDualStats {
    /// The objective's two terms.
    pub row_value: f64,
    pub column_value: f64,
    /// The marginal error: the gradient's L1 norm.
    pub error: f64,
    /// A bound on what truncated entries could add to the marginal error.
    pub truncation: f64,
    /// A conservative estimate of what rounding could add to it.
    pub rounding: f64,
    /// Whether costs were evaluated in f64.
    pub is_f64: bool,
}

/// The vector results of an evaluation, on the host.
#[derive(Debug, Clone, Default)]
pub(crate) struct Iterate {
    pub row_softmin: Vec<f64>,
    pub g: Vec<f64>,
    /// The gradient `t - c`.
    pub residual: Vec<f64>,
    /// `<P, C>` for the plan of total mass 1.
    pub transport_cost: f64,
}

/// Whether a column with the target `t` and the sum `c` is updated. A surplus has a lower threshold than a deficit: it
/// is cheap to detect, and the column's costs may be huge.
#[inline(always)]
pub(crate) fn is_column_active(t: f64, c: f64, negligible_mass: f64) -> bool {
    (t > negligible_mass) | ((c > t) & (c > 1e-9 * negligible_mass))
}

/// `-temperature · ln Σ w exp(-v / temperature)` for weights that sum to 1; their mean at infinite temperature.
pub(crate) fn softmin(values: &[f64], weights: &[f64], temperature: f64) -> f64 {
    let terms = || values.iter().zip(weights).filter(|(_, w)| **w > 0.0);
    if temperature.is_infinite() {
        return terms().map(|(v, w)| v * w).sum();
    }
    let (min, max) =
        terms().fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), (&v, _)| (min.min(v), max.max(v)));
    let exponents = terms().map(|(v, w)| ((min - v) / temperature, w));
    // At a high temperature the sum is close to 1, where `ln` would cancel every digit.
    let log_sum = if max - min < temperature {
        exponents.map(|(z, w)| w * z.exp_m1()).sum::<f64>().ln_1p()
    } else {
        exponents.map(|(z, w)| w * z.exp()).sum::<f64>().ln()
    };
    min - temperature * log_sum
}

/// One column's `[preconditioner, direct_update]`, from its target `t`, its sum `c` and `ln(t / c)`. With
/// `curvature = 1`, Sinkhorn's update of `g` is `eps · (preconditioner · (t - c) + direct_update)`.
///
/// If `t < low_mass_threshold`, the fraction `1 - t / low_mass_threshold` of the update goes into `direct_update` and
/// bypasses L-BFGS. The preconditioner grows as the column's mass falls, so an L-BFGS step would overshoot there.
#[inline(always)]
pub(crate) fn compute_column_update(
    [t, c, log_ratio]: [f64; 3],
    curvature: f64,
    eps_over_rho: f64,
    low_mass_threshold: f64,
) -> [f64; 2] {
    // A step of at most `MAX_LOG_MASS_RATIO · rho_b`. The limit is infinite for an exact marginal.
    let max_log_ratio = MAX_LOG_MASS_RATIO * (1.0 + 1.0 / eps_over_rho);
    let log_ratio = if log_ratio > max_log_ratio { max_log_ratio } else { log_ratio };
    // `ln(t / c) / (t - c)` tends to `2 / (t + c)` as `c` tends to `t`.
    let (numerator, denominator) = if log_ratio.abs() > 1e-5 { (log_ratio, t - c) } else { (2.0, t + c) };
    // Both arms are values, and the divisors are constant, so a loop over columns vectorises with one division.
    let ratio = t * (1.0 / low_mass_threshold.max(f64::MIN_POSITIVE));
    let fraction = if t < low_mass_threshold { ratio } else { 1.0 };
    [
        fraction * numerator / (denominator * (curvature + eps_over_rho)),
        (1.0 - fraction) * log_ratio * (1.0 / (1.0 + eps_over_rho)),
    ]
}

/// The Hessian's diagonal as a fraction of Sinkhorn's upper bound on it: `1 - damping · square / c`, where `square` is
/// `Σ_i P[i][j]² / p[i]`. The residuals regularise it towards 1, since the local Hessian is a poor model far from the
/// solution.
#[inline(always)]
pub(crate) fn estimate_curvature([t, c]: [f64; 2], square: f64, damping: f64, error: f64) -> f64 {
    ((1.0 - damping * square / c).max(0.0) + 0.5 * (t - c).abs() / t + error).min(1.0)
}

/// The `low_mass_threshold` of [`compute_column_update`], from the marginal error and `Σ t²`. The factor 0.9 keeps it
/// below uniform targets.
pub(crate) fn compute_low_mass_threshold(error: f64, squared_target_sum: f64) -> f64 {
    0.9 * error.min(1.0) * squared_target_sum
}

/// The index of the first of the largest weights.
pub(crate) fn argmax(weights: &[f64]) -> usize {
    let (mut max_index, mut max_weight) = (0, 0.0);
    for (index, &weight) in weights.iter().enumerate() {
        if weight > max_weight {
            (max_index, max_weight) = (index, weight);
        }
    }
    max_index
}

/// The rounding error of a backend's scores, which are the base-2 logarithms of kernel entries.
#[derive(Clone, Copy)]
pub(crate) struct RoundingModel {
    pub dtype: Dtype,
    /// Whether tiles are dot products of centred points. The errors of other tiles are correlated once they are scaled.
    pub is_centred: bool,
    /// The points' dimension; zero for a matrix.
    pub dimension: usize,
}

impl RoundingModel {
    /// The expected relative error of a plan's entries, from the mean and the largest magnitude of a score's terms.
    /// The conformance suite checks that it covers the error against the reference.
    pub fn estimate_score_error(self, mean_magnitude: f64, max_magnitude: f64) -> f64 {
        let ulp_count = (if self.is_centred { 0.5 } else { 1.25 }) + 0.1 * (self.dimension as f64).sqrt();
        let unit_error = self.dtype.epsilon() * LN_2 * ulp_count;
        // An error of order 1 in the exponent can give a large mass even to a point with a tiny weight.
        let max_error = unit_error * max_magnitude;
        (unit_error * mean_magnitude).max(if max_error > 0.5 { max_error } else { 0.0 })
    }

    /// The relative error that exponentials and summation add.
    pub fn estimate_summation_error(self) -> f64 {
        24.0 * self.dtype.epsilon()
    }
}
