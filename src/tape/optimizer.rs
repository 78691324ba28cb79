//! Fused optimisers, and the training step.

use super::{Tape, Var};
use crate::array::Tensor;
use crate::backend::{OptimizerRule, OptimizerStep, ParameterUpdate};
use crate::error::{Error, Result};

/// Adam, AdamW or SGD, with PyTorch's formulas. It holds the moments of the parameters of one tape.
pub struct Optimizer {
    rule: OptimizerRule,
    learning_rate: f64,
    weight_decay: f64,
    /// Whether weight decay is applied directly to the weights (AdamW), not added to the gradient as an L2 penalty.
    is_decay_decoupled: bool,
    tape_id: Option<u32>,
    /// Indexed like the tape's nodes.
    states: Vec<ParameterState>,
}

#[derive(Default)]
struct ParameterState {
    moments: [Tensor; 2],
    step_count: f64,
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("rule", &self.rule)
            .field("learning_rate", &self.learning_rate)
            .finish_non_exhaustive()
    }
}

impl Optimizer {
    /// SGD with momentum, which may be zero.
    pub fn sgd(learning_rate: f64, momentum: f64) -> Self {
        Self {
            rule: OptimizerRule::Sgd { momentum },
            learning_rate,
            weight_decay: 0.0,
            is_decay_decoupled: false,
            tape_id: None,
            states: Vec::new(),
        }
    }

    /// Adam of Kingma and Ba (2015), with `betas = [0.9, 0.999]` and `epsilon = 1e-8`.
    pub fn adam(learning_rate: f64) -> Self {
        Self::adam_with(learning_rate, [0.9, 0.999], 1e-8)
    }

    /// Adam with the given moment decay rates `betas` and denominator offset `epsilon`.
    pub fn adam_with(learning_rate: f64, betas: [f64; 2], epsilon: f64) -> Self {
        Self { rule: OptimizerRule::Adam { betas, epsilon }, ..Self::sgd(learning_rate, 0.0) }
    }

    /// AdamW of Loshchilov and Hutter (2019): Adam with [`Self::decoupled_decay`].
    pub fn adamw(learning_rate: f64, weight_decay: f64) -> Self {
        Self::adam(learning_rate).decoupled_decay(weight_decay)
    }

    /// Adds `weight_decay · w` to each gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, is_decay_decoupled: false, ..self }
    }

    /// Multiplies the weights by `1 - learning_rate · weight_decay` at each step.
    pub fn decoupled_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, is_decay_decoupled: true, ..self }
    }

    /// Sets the learning rate of subsequent steps.
    pub fn set_rate(&mut self, learning_rate: f64) {
        self.learning_rate = learning_rate;
    }

    /// Validates the hyperparameters, and binds the optimiser to the first tape that uses it.
    fn validate_and_bind(&mut self, tape_id: u32) -> Result<()> {
        let check_range = |name, value: f64, limit: f64| match (0.0..limit).contains(&value) {
            true => Ok(()),
            false => {
                Err(Error::invalid(name, format!("is {value}; it must be at least 0 and below {limit:e}")))
            }
        };
        check_range("learning_rate", self.learning_rate, 1e30)?;
        check_range("weight_decay", self.weight_decay, 1e30)?;
        match self.rule {
            OptimizerRule::Sgd { momentum } => check_range("momentum", momentum, 1.0)?,
            OptimizerRule::Adam { epsilon, .. } if !(1e-30..1e30).contains(&epsilon) => {
                return Err(Error::invalid(
                    "epsilon",
                    format!("is {epsilon}; it must lie between 1e-30 and 1e30"),
                ));
            }
            OptimizerRule::Adam { betas, .. } => {
                betas.into_iter().try_for_each(|beta| check_range("betas", beta, 1.0))?
            }
        }
        if *self.tape_id.get_or_insert(tape_id) == tape_id {
            Ok(())
        } else {
            Err(Error::invalid("optimizer", "belongs to another tape"))
        }
    }
}

impl Tape {
    /// Runs one training step: computes the `1 × 1` `loss` and its gradients, and updates each parameter that it
    /// depends on. Returns the loss before the update.
    ///
    /// # Errors
    /// If the loss or a gradient is not finite, [`Error::NotFinite`] names the operation, and no parameter is updated.
    pub fn step(&mut self, loss: Var, optimizer: &mut Optimizer) -> Result<f64> {
        optimizer.validate_and_bind(self.id)?;
        optimizer.states.resize_with(self.nodes.len(), ParameterState::default);
        let loss_value = self.run_backward_then(loss, |tape| tape.update_parameters(optimizer))?;
        let updated = optimizer
            .states
            .iter_mut()
            .zip(&self.nodes)
            .filter(|(_, node)| node.is_parameter_with_gradient());
        updated.for_each(|(state, _)| state.step_count += 1.0);
        Ok(loss_value)
    }

    fn update_parameters(&mut self, optimizer: &mut Optimizer) -> Result<()> {
        let Optimizer { rule, learning_rate, weight_decay, is_decay_decoupled, .. } = *optimizer;
        let (penalty, decay) = if is_decay_decoupled { (0.0, weight_decay) } else { (weight_decay, 0.0) };
        // Allocate all moments first, so that an allocation failure leaves every parameter unchanged.
        for index in (0..self.nodes.len()).filter(|&index| self.nodes[index].is_parameter_with_gradient()) {
            let ([first_moment, second_moment], shape) =
                (&mut optimizer.states[index].moments, self.nodes[index].shape);
            first_moment.ensure_shape_on(self.runtime.backend(), shape, self.precision.dtype())?;
            second_moment.ensure_shape_on(
                self.runtime.backend(),
                if matches!(rule, OptimizerRule::Sgd { .. }) { (0, 0) } else { shape },
                self.precision.dtype(),
            )?;
        }
        // Update in recording order: the backward pass wrote the first layers' gradients last, so they are the most
        // likely to be in cache.
        let mut updates = (self.nodes.iter().zip(&self.gradients))
            .zip(self.values.iter_mut().zip(&mut optimizer.states))
            .filter(|((node, _), _)| node.is_parameter_with_gradient())
            .map(|((_, gradient), (weights, state))| ParameterUpdate {
                step: OptimizerStep {
                    rule,
                    gradient: gradient.view(),
                    rate_and_step: [learning_rate, state.step_count + 1.0],
                    l2_penalty: penalty,
                    weight_decay: decay,
                },
                weights: weights.as_output(),
                moments: state.moments.each_mut().map(Tensor::as_output),
            });
        self.runtime.backend().step_optimizer(&mut updates, self.runtime.context())
    }
}
