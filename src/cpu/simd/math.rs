//! Vector exponentials and logarithms in base 2. The error bounds are stated on [`crate::cpu::exp2`] and
//! [`crate::cpu::log2`].

use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

use super::{Float, MAX_LANES, Simd, SimdVector, Vector, lane_count, vectorised};

/// The constants of a floating-point format that the approximations use.
pub(crate) trait FloatFormat {
    /// `2^mantissa_bits`. The floats from here to twice this value are exactly the integers.
    const MANTISSA_SCALE: f64;
    /// The most negative finite number.
    const MIN_FINITE: f64;
    /// The smallest positive normal number.
    const MIN_NORMAL: f64;
    const EXPONENT_BIAS: f64;
    /// `exp2` returns zero for `x ≤ -FLUSH_EXPONENT + ½`. That is far above the denormals, so products of its results
    /// stay normal without setting the processor's flush-to-zero mode.
    const FLUSH_EXPONENT: f64;
    /// `2^(EXPONENT_BIAS - FLUSH_EXPONENT)`.
    const EXP2_SCALE: f64;
    /// `2^x` on `[-½, ½]`, lowest power first.
    const EXP2_COEFFICIENTS: &[f64];
    /// `log2((1 + s) / (1 - s)) / s` in powers of `s²`, for `|s| ≤ 3 - 2√2`.
    const LOG2_COEFFICIENTS: &[f64];
}

impl FloatFormat for f32 {
    const MANTISSA_SCALE: f64 = (1u64 << 23) as f64;
    const MIN_FINITE: f64 = f32::MIN as f64;
    const MIN_NORMAL: f64 = f32::MIN_POSITIVE as f64;
    const EXPONENT_BIAS: f64 = 127.0;
    const FLUSH_EXPONENT: f64 = 81.0;
    const EXP2_SCALE: f64 = (1u64 << 46) as f64;
    #[allow(clippy::approx_constant, reason = "a minimax coefficient")]
    const EXP2_COEFFICIENTS: &[f64] = &[1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727];
    const LOG2_COEFFICIENTS: &[f64] = &[2.8853900798, 0.9617988395, 0.5767151118, 0.4317197157];
}

impl FloatFormat for f64 {
    const MANTISSA_SCALE: f64 = (1u64 << 52) as f64;
    const MIN_FINITE: f64 = f64::MIN;
    const MIN_NORMAL: f64 = f64::MIN_POSITIVE;
    const EXPONENT_BIAS: f64 = 1023.0;
    const FLUSH_EXPONENT: f64 = 901.0;
    const EXP2_SCALE: f64 = (1u128 << 122) as f64;
    const EXP2_COEFFICIENTS: &[f64] = &[
        1.0,
        LN_2,
        0.24022650695910097,
        0.0555041086648216,
        0.009618129107606888,
        0.0013333558146416936,
        0.0001540353044173605,
        1.525273382983612e-5,
        1.321544258792169e-6,
        1.0178062445845774e-7,
        7.072585949269223e-9,
        4.4549605981865186e-10,
    ];
    const LOG2_COEFFICIENTS: &[f64] = &[
        2.0 * LOG2_E,
        0.9617966939259898,
        0.577078016345514,
        0.4121985858422942,
        0.3205985347650481,
        0.26233436060329546,
        0.22091286734180157,
        0.21366122502798326,
    ];
}

/// `scale · Σ coefficients[k] x^k`, by Horner's rule.
#[inline(always)]
pub(super) fn evaluate_polynomial<V: Vector>(x: V, coefficients: &[f64], scale: f64) -> V {
    let last = coefficients.len() - 1;
    let mut value = x.splat_like(coefficients[last] * scale);
    for k in (0..last).rev() {
        value = value.mul_add(x, x.splat_like(coefficients[k] * scale));
    }
    value
}

/// `2^x` for `x ≤ EXPONENT_BIAS`. Adding `rounding_bias` leaves `round(x) + FLUSH_EXPONENT` in the low mantissa bits.
/// Shifting those into the exponent field gives a power of two, or zero at the lower limit.
#[inline(always)]
pub(crate) fn exp2<V: Vector>(x: V) -> V {
    exp2_each([x])[0]
}

/// [`exp2`] of several vectors. Their steps are interleaved, since one dependency chain takes some 40 cycles.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "indices keep the steps of all vectors together")]
pub(crate) fn exp2_each<V: Vector, const N: usize>(mut x: [V; N]) -> [V; N] {
    let (coefficients, scale) = (V::Elem::EXP2_COEFFICIENTS, V::Elem::EXP2_SCALE);
    let rounding_bias = x[0].splat_like(1.5 * V::Elem::MANTISSA_SCALE + V::Elem::FLUSH_EXPONENT);
    let (mut rounded, mut values) = (x, [x[0].splat_like(coefficients[coefficients.len() - 1] * scale); N]);
    for n in 0..N {
        let clamped = x[n].max(x[n].splat_like(-V::Elem::FLUSH_EXPONENT));
        rounded[n] = clamped + rounding_bias;
        x[n] = clamped - (rounded[n] - rounding_bias);
    }
    for k in (0..coefficients.len() - 1).rev() {
        for n in 0..N {
            values[n] = values[n].mul_add(x[n], x[n].splat_like(coefficients[k] * scale));
        }
    }
    for n in 0..N {
        values[n] = values[n] * rounded[n].shift_to_exponent();
    }
    values
}

/// `e^x`. The range reduction splits `ln 2` into a high and a low part, so the error does not grow with `x`.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    /// It has nine significant bits, so its product with any exponent is exact.
    const LN_2_HIGH: f64 = 355.0 / 512.0;
    const LN_2_LOW: f64 = -2.121_944_400_546_905_7e-4;
    let rounding_bias = x.splat_like(1.5 * V::Elem::MANTISSA_SCALE + V::Elem::FLUSH_EXPONENT);
    let x = x.max(x.splat_like(-V::Elem::FLUSH_EXPONENT * LN_2));
    let rounded = x.mul_add(x.splat_like(LOG2_E), rounding_bias);
    let negated_exponent = rounding_bias - rounded;
    let remainder = negated_exponent
        .mul_add(x.splat_like(LN_2_LOW), negated_exponent.mul_add(x.splat_like(LN_2_HIGH), x));
    evaluate_polynomial(remainder * x.splat_like(LOG2_E), V::Elem::EXP2_COEFFICIENTS, V::Elem::EXP2_SCALE)
        * rounded.shift_to_exponent()
}

/// `log2(x)` for normal `x` below `2^(EXPONENT_BIAS - 1)`, as `e + log2(m)` with `m` in `[√½, √2]`. Zero and denormals
/// give a finite value near `-EXPONENT_BIAS`, so `x · log2(x)` is never NaN.
#[inline(always)]
pub(crate) fn log2<V: Vector>(x: V) -> V {
    let (one, exponent_offset) =
        (x.splat_like(1.0), x.splat_like(V::Elem::MANTISSA_SCALE + V::Elem::EXPONENT_BIAS));
    let exponent = (x * x.splat_like(SQRT_2)).extract_exponent_or(x.splat_like(V::Elem::MANTISSA_SCALE))
        - exponent_offset;
    let mantissa = x * (exponent_offset - exponent).shift_to_exponent();
    let s = (mantissa - one) / (mantissa + one);
    evaluate_polynomial(s * s, V::Elem::LOG2_COEFFICIENTS, 1.0).mul_add(s, exponent)
}

/// An element-wise function for [`map_in_place`].
#[derive(Clone, Copy)]
pub(crate) enum UnaryOp {
    Exp2,
    Exp,
    Log2,
    Ln,
}

/// Applies `op` to a slice of any length.
#[allow(clippy::redundant_closure, reason = "the shim that calls a function item is not inlined")]
pub(crate) fn map_in_place<I: Simd, T: Float>(simd: I, values: &mut [T], op: UnaryOp) {
    vectorised!(simd, {
        match op {
            UnaryOp::Exp2 => map_vectors(
                simd,
                values,
                #[inline(always)]
                |x| exp2(x),
            ),
            UnaryOp::Exp => map_vectors(
                simd,
                values,
                #[inline(always)]
                |x| exp(x),
            ),
            UnaryOp::Log2 => map_vectors(
                simd,
                values,
                #[inline(always)]
                |x| log2(x),
            ),
            UnaryOp::Ln => map_vectors(
                simd,
                values,
                #[inline(always)]
                |x| log2(x) * x.splat_like(LN_2),
            ),
        }
    });
}

#[inline(always)]
fn map_vectors<I: Simd, T: Float>(
    simd: I,
    values: &mut [T],
    op: impl Fn(SimdVector<I, T>) -> SimdVector<I, T>,
) {
    let mut vectors = values.chunks_exact_mut(lane_count::<I, T>());
    for vector in &mut vectors {
        op(simd.load(vector)).store(vector);
    }
    let tail = vectors.into_remainder();
    if !tail.is_empty() {
        let mut padded = [tail[0]; MAX_LANES];
        padded[..tail.len()].copy_from_slice(tail);
        op(simd.load(&padded)).store(&mut padded);
        tail.copy_from_slice(&padded[..tail.len()]);
    }
}
