//! Element-wise passes and the optimiser step.

use std::f64::consts::PI;

use super::iter_indices;
use crate::array::Output;
use crate::backend::{
    Formula, Input, Map, OptimizerRule, OptimizerStep, ReduceOp, derive_noise_seed, generate_uniforms,
};

pub(super) fn run_map(map: &Map<'_>, mut out: Output<'_>) -> bool {
    let (rows, cols) = map.out_shape;
    let mut totals = vec![None; rows * cols];
    for (index, i, j) in iter_indices(map.shape) {
        let inputs = map.inputs.map(|input| match input {
            Input::Constant(value) => value,
            Input::Matrix(view) => view.get(i % view.rows(), j % view.cols()),
            Input::Indices(indices) => indices[i].into(),
            Input::Columns => j as f64,
            Input::Noise(key) => {
                let [u, v] = generate_uniforms(derive_noise_seed(key), index).map(f64::from);
                (-2.0 * u.ln()).sqrt() * (PI * (v - 0.5)).sin()
            }
            Input::Current => out.get(index),
        });
        let (total, value) =
            (&mut totals[i % rows * cols + j % cols], map.scale * evaluate_formula(map.formula, inputs));
        *total = Some(match (*total, map.reduce_op) {
            (None, _) => value,
            (Some(total), ReduceOp::Sum) => total + value,
            (Some(total), ReduceOp::Max) => value.max(total),
        });
    }
    let totals = totals.into_iter().flatten().enumerate();
    totals.fold(true, |is_finite, (index, total)| out.write(index, total, map.accumulate) & is_finite)
}

fn evaluate_formula(formula: Formula, [a, b, c]: [f64; 3]) -> f64 {
    let select_positive = |value: f64, condition: f64| if condition <= 0.0 { 0.0 } else { value };
    match formula {
        Formula::MulAdd => a * b + c,
        Formula::MulDiv => a * b / c,
        Formula::MulDivPositive => select_positive(a * b / c, c),
        Formula::DivSum => a / (b + c),
        Formula::MulDifference => a * (b - c),
        Formula::SquaredDifference => (a - b).powi(2),
        Formula::SelectPositive => select_positive(a, b),
        Formula::SelectEqual if b == c => a,
        Formula::SelectEqual => 0.0,
        Formula::Exp => a * (b - c).exp(),
        Formula::Ln => a.ln(),
        Formula::Sqrt => a.sqrt(),
        Formula::Lambert => select_positive(compute_lambert_w(a * b + c), a),
    }
}

/// Solves `w e^w = z` for the principal branch, by bisection.
fn compute_lambert_w(z: f64) -> f64 {
    let (mut low, mut high) = if z < 0.0 { ((3.0 * z).max(-1.0 + 1e-8), 0.0) } else { (0.0, z.ln_1p()) };
    for _ in 0..64 {
        let middle = (low + high) / 2.0;
        if middle * middle.exp() < z { low = middle } else { high = middle }
    }
    (low + high) / 2.0
}

pub(super) fn step_optimizer(
    update: &OptimizerStep<'_>,
    mut weights: Output<'_>,
    [mut first_moment, mut second_moment]: [Output<'_>; 2],
) {
    let [learning_rate, step] = update.rate_and_step;
    for (index, i, j) in iter_indices(update.gradient.shape()) {
        let w = weights.get(index);
        let g = update.gradient.get(i, j) + update.l2_penalty * w;
        let update_moment = |moment: &mut Output<'_>, decay: f64, increment: f64| {
            let next = decay * moment.get(index) + increment;
            moment.write(index, next, false);
            next
        };
        let direction = match update.rule {
            OptimizerRule::Sgd { momentum } => update_moment(&mut first_moment, momentum, g),
            OptimizerRule::Adam { betas: [beta1, beta2], epsilon } => {
                let m = update_moment(&mut first_moment, beta1, (1.0 - beta1) * g) / (1.0 - beta1.powf(step));
                let v = update_moment(&mut second_moment, beta2, (1.0 - beta2) * g * g)
                    / (1.0 - beta2.powf(step));
                m / (v.sqrt() + epsilon)
            }
        };
        weights.write(
            index,
            w * (1.0 - learning_rate * update.weight_decay) - learning_rate * direction,
            false,
        );
    }
}
