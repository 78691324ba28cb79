//! Splits `b · exp(g / eps)` into a bias on the scores and a column scaling `v`.
//!
//! This is the absorption of Schmitzer (2019): a stored kernel keeps the `absorbed_bias` that it was built with, and
//! `v` accounts for later changes of `g`.

use std::f64::consts::LOG2_E;

use crate::cpu::elementwise::{compute_max_abs, dot, iter_vector_offsets};
use crate::cpu::scratch::{ScratchBuffer, ScratchPool};
use crate::cpu::simd::{Float, Simd, Vector, exp2, vectorised};
use crate::error::Result;

/// The part of a column's weight below this fraction of the largest goes into the bias, so that no row sum underflows.
const MIN_RELATIVE_WEIGHT: f64 = 1e-9;

/// All vectors are in column order and padded.
pub(super) struct ColumnScaling<'a, I, T> {
    simd: I,
    /// `b = max_b · relative_weight · 2^log2_remainder`.
    pub b: Vec<f64>,
    pub max_b: f64,
    relative_weight: Vec<f64>,
    log2_remainder: Vec<f64>,
    /// `softmax_scale_log2 · (g - column_offset) + log2_remainder - gauge`, where `gauge` is the first term's mean.
    pub bias: Vec<f64>,
    gauge: f64,
    pub absorbed_bias: ScratchBuffer<'a, T>,
    /// `relative_weight · 2^(bias - absorbed_bias - max_drift)`, which is at most 1.
    pub v: ScratchBuffer<'a, T>,
    pub v_sum: f64,
    max_drift: f64,
}

impl<'a, I: Simd, T: Float> ColumnScaling<'a, I, T> {
    pub fn new(simd: I, b: &[f64], scratch: &'a ScratchPool) -> Result<Self> {
        let max_b = compute_max_abs(simd, b);
        let iter_ratios = || b.iter().map(|b| b / max_b);
        let compute_remainder =
            |ratio: f64| if ratio < MIN_RELATIVE_WEIGHT { (ratio / MIN_RELATIVE_WEIGHT).log2() } else { 0.0 };
        Ok(Self {
            simd,
            b: b.to_vec(),
            max_b,
            relative_weight: iter_ratios()
                .map(|ratio| if ratio > 0.0 { ratio.max(MIN_RELATIVE_WEIGHT) } else { 0.0 })
                .collect(),
            log2_remainder: iter_ratios().map(compute_remainder).collect(),
            bias: vec![0.0; b.len()],
            gauge: 0.0,
            absorbed_bias: scratch.acquire(b.len(), 1)?,
            v: scratch.acquire(b.len(), 1)?,
            v_sum: 0.0,
            max_drift: 0.0,
        })
    }

    /// The base-2 logarithm of the factor that was divided out of every `K v`.
    pub fn compute_log2_offset(&self) -> f64 {
        self.max_drift + self.gauge + self.max_b.log2()
    }

    /// Sets the bias for `g`, given the cost's column offsets.
    pub fn set_potential(&mut self, g: &[f64], offset: &[f64], eps: f64) {
        let (simd, softmax_scale_log2) = (self.simd, LOG2_E / eps);
        let mean = dot(simd, &self.b, g) - dot(simd, &self.b, offset);
        self.gauge = softmax_scale_log2 * mean;
        let terms = self.bias.iter_mut().zip(g).zip(offset).zip(&self.log2_remainder);
        vectorised!(simd, {
            for (((bias, g), offset), log2_remainder) in terms {
                *bias = softmax_scale_log2 * (g - offset - mean) + log2_remainder;
            }
        });
    }

    /// Sets `absorbed_bias = bias`, rounded to `T`, and updates `v`.
    pub fn absorb_bias(&mut self) {
        let pairs = self.absorbed_bias.iter_mut().zip(&self.bias);
        vectorised!(self.simd, pairs.for_each(|(absorbed_bias, &bias)| *absorbed_bias = T::from_f64(bias)));
        self.update_scaling(f64::INFINITY);
    }

    /// Sets `v` from the drift `bias - absorbed_bias`. Returns `false`, with `v` unchanged, if its range exceeds
    /// `max_range`.
    pub fn update_scaling(&mut self, max_range: f64) -> bool {
        let simd = self.simd;
        let (bias, absorbed_bias, relative_weight, v) =
            (&self.bias[..], &*self.absorbed_bias, &self.relative_weight[..], &mut *self.v);
        vectorised!(simd, {
            let (zero, lowest) = (simd.splat(0.0f64), simd.splat(f64::MIN));
            let (mut max_drift, mut negated_min_drift) = (lowest, lowest);
            for j in iter_vector_offsets::<I>(bias.len()) {
                let drift = simd.load(&bias[j..]) - simd.load_as_f64(&absorbed_bias[j..]);
                let relative_weight = simd.load(&relative_weight[j..]);
                max_drift = max_drift.max(zero.select_less(relative_weight, drift, lowest));
                negated_min_drift =
                    negated_min_drift.max(zero.select_less(relative_weight, zero - drift, lowest));
            }
            self.max_drift = max_drift.reduce_max();
            if self.max_drift + negated_min_drift.reduce_max() > max_range {
                return false;
            }
            let mut v_sum = zero;
            for j in iter_vector_offsets::<I>(bias.len()) {
                let drift = simd.load(&bias[j..])
                    - simd.load_as_f64(&absorbed_bias[j..])
                    - simd.splat(self.max_drift);
                let relative_weight = simd.load(&relative_weight[j..]);
                let scaling = zero.select_less(relative_weight, relative_weight * exp2(drift), zero);
                simd.store_from_f64(scaling, &mut v[j..]);
                v_sum = v_sum + scaling;
            }
            self.v_sum = v_sum.reduce_sum();
            true
        })
    }
}
