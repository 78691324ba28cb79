//! The optimiser step.

use crate::array::{Output, View};

/// The update of the weights `w` from the gradient `g` and the moments `m` and `v`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum OptimizerRule {
    /// `m = momentum · m + g`, then `w -= rate · m`. There is no `v`.
    Sgd { momentum: f64 },
    /// Kingma and Ba (2015): `w -= rate · m / (√v + epsilon)`, for bias-corrected moving averages `m` of `g`, `v` of `g²`.
    Adam { betas: [f64; 2], epsilon: f64 },
}

/// One step. Negligible weights and moments are flushed to zero, since subnormal arithmetic is slow.
#[derive(Clone, Copy)]
pub(crate) struct OptimizerStep<'a> {
    pub rule: OptimizerRule,
    /// Laid out like the weights.
    pub gradient: View<'a>,
    /// The learning rate, and this step's number from 1. Only these change between replays.
    pub rate_and_step: [f64; 2],
    /// `g += l2_penalty · w` is applied first.
    pub l2_penalty: f64,
    /// `w *= 1 - rate · weight_decay` is applied before the update (Loshchilov and Hutter, 2019).
    pub weight_decay: f64,
}

/// One parameter's step, with the state that it updates.
pub(crate) struct ParameterUpdate<'a> {
    pub step: OptimizerStep<'a>,
    pub weights: Output<'a>,
    pub moments: [Output<'a>; 2],
}

impl OptimizerStep<'_> {
    /// This step's learning rate and epsilon, scaled so that they include Adam's bias correction.
    pub fn compute_rate_and_epsilon(&self) -> [f64; 2] {
        let [rate, step] = self.rate_and_step;
        let OptimizerRule::Adam { betas: [beta1, beta2], epsilon } = self.rule else { return [rate, 0.0] };
        let sqrt_correction = (1.0 - beta2.powf(step)).sqrt();
        [rate * sqrt_correction / (1.0 - beta1.powf(step)), epsilon * sqrt_correction]
    }
}
