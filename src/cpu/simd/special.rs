//! Functions built on the vector exponential and logarithm.

use std::f64::consts::{E, LN_2, PI};

use super::math::evaluate_polynomial;
use super::{FloatFormat, Vector, exp, log2};
use crate::array::{Dtype, Real};

/// `e^x` for every `x`, with IEEE 754 results for overflow and NaN.
#[inline(always)]
pub(crate) fn exp_full_range<V: Vector>(x: V) -> V {
    let root = exp((x * x.splat_like(0.5)).min(x.splat_like(0.6 * V::Elem::EXPONENT_BIAS)));
    x.select_less(x.splat_like(f64::INFINITY), root * root, x)
}

/// `ln x` for every `x`, with IEEE 754 results for zero, negative numbers, infinity and NaN.
#[inline(always)]
pub(crate) fn ln_full_range<V: Vector>(x: V) -> V {
    const RANGE_SCALE: f64 = (1u128 << 64) as f64;
    let (zero, infinity, low, high) = (
        x.splat_like(0.0),
        x.splat_like(f64::INFINITY),
        x.splat_like(1.0 / RANGE_SCALE),
        x.splat_like(RANGE_SCALE),
    );
    let factor = x.select_less(low, high, high.select_less(x, low, x.splat_like(1.0)));
    let shift = x.select_less(low, x.splat_like(64.0), high.select_less(x, x.splat_like(-64.0), zero));
    let ln = (log2(x * factor) - shift) * x.splat_like(LN_2);
    zero.select_less(
        x,
        x.select_less(infinity, ln, x),
        x.select_less(zero, x.splat_like(f64::NAN), x - infinity),
    )
}

/// `ln(1 + x)` for finite `x > -1`. The second term corrects the rounding error of `1 + x`.
#[inline(always)]
pub(crate) fn ln_1p<V: Vector>(x: V) -> V {
    let sum = x + x.splat_like(1.0);
    log2(sum).mul_add(x.splat_like(LN_2), (x - (sum - x.splat_like(1.0))) / sum)
}

/// `(e^x - 1) / x` for `|x| ≤ ¼`.
#[inline(always)]
pub(crate) fn exprel<V: Vector>(x: V) -> V {
    const SERIES: [f64; 12] = {
        let (mut terms, mut k) = ([1.0; 12], 1);
        while k < terms.len() {
            terms[k] = terms[k - 1] / (k + 1) as f64;
            k += 1;
        }
        terms
    };
    evaluate_polynomial(x, if V::Elem::DTYPE == Dtype::F32 { &SERIES[..6] } else { &SERIES }, 1.0)
}

/// Lambert's `W0(z)`, the root of `w e^w = z`, for `z ≤ 1e250` in f64. At and below the branch point `-1/e` it returns
/// slightly more than -1.
#[inline(always)]
pub(crate) fn lambert_w0<V: Vector>(z: V) -> V {
    refine_lambert_w0(z, refine_lambert_w0(z, estimate_lambert_w0(z)))
}

/// The initial value of [`lambert_w0`]: the branch-point series (Corless et al., 1996), or Winitzki's approximation.
#[inline(always)]
pub(crate) fn estimate_lambert_w0<V: Vector>(z: V) -> V {
    let (one, two, epsilon) = (z.splat_like(1.0), z.splat_like(2.0), z.splat_like(V::Elem::DTYPE.epsilon()));
    let p = z.mul_add(z.splat_like(2.0 * E), two).max(epsilon).sqrt();
    let series =
        evaluate_polynomial(p, &[-1.0, 1.0, -1.0 / 3.0, 11.0 / 72.0, -43.0 / 540.0, 769.0 / 17280.0], 1.0);
    let log = ln_1p(z);
    z.select_less(z.splat_like(-0.2), series, log - log * log2(one + log) * z.splat_like(LN_2) / (two + log))
}

/// One Householder step from `w` towards `W0(z)`, which quadruples the number of correct digits.
#[inline(always)]
pub(crate) fn refine_lambert_w0<V: Vector>(z: V, w: V) -> V {
    // `w e^w - z` and its first three derivatives are `e^w` times `residual`, `w + 1`, `w + 2` and `w + 3`.
    let (residual, derivative) = (w - z * exp(z.splat_like(0.0) - w), w + z.splat_like(1.0));
    let (squared_derivative, second_order) = (derivative * derivative, (w + z.splat_like(2.0)) * residual);
    let third_order = (w + z.splat_like(3.0)) * residual * residual * z.splat_like(1.0 / 6.0);
    let step = residual * second_order.mul_add(z.splat_like(-0.5), squared_derivative)
        / (squared_derivative - second_order).mul_add(derivative, third_order);
    // For `p = √(2 e z + 2) < 0.003` the series is exact, and a step would amplify rounding error by `1 / p`.
    z.select_less(z.splat_like((9e-6 - 2.0) / (2.0 * E)), w, w - step)
}

/// The Box–Muller transform: a standard normal sample from `u` and `v`, which are uniform in `(0, 1)`.
#[inline(always)]
pub(crate) fn sample_normal<V: Vector>(u: V, v: V) -> V {
    let angle = (v - v.splat_like(0.5)) * v.splat_like(PI);
    let (squared_angle, mut sine) = (angle * angle, v.splat_like(1.0));
    for k in (1..=if V::Elem::DTYPE == Dtype::F32 { 6 } else { 10 }).rev() {
        sine = (sine * squared_angle)
            .mul_add(v.splat_like(-1.0 / f64::from(2 * k * (2 * k + 1))), v.splat_like(1.0));
    }
    (log2(u) * u.splat_like(-2.0 * LN_2)).sqrt() * angle * sine
}
