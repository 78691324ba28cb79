//! The column side of an evaluation: from the column sums `c` to the gradient `t - c` and the Sinkhorn update.

use std::f64::consts::{LN_2, LOG2_E};

use super::pass::PassOutput;
use crate::backend::sinkhorn::{
    ProblemDescriptor, SemiDualRequest, build_cost_range_error, compute_column_update,
    compute_low_mass_threshold, estimate_curvature, is_column_active,
};
use crate::cpu::context::CpuContext;
use crate::cpu::elementwise::{compute_weighted_softmin, dot, iter_vector_offsets, log2_sum_exp2};
use crate::cpu::partition::split_range;
use crate::cpu::simd::{MAX_LANES, Simd, UnaryOp, Vector, log2, map_in_place, vectorised};
use crate::error::Result;

/// Writes column `j` of the cost, less both offsets.
pub(super) type ColumnReader<'r> = &'r (dyn Fn(usize, &mut [f64]) + Sync);

/// The column weights, targets and log sums. All are in column order and padded.
pub(super) struct ColumnMarginals<I> {
    simd: I,
    pub b: Vec<f64>,
    log_b: Vec<f64>,
    /// `t` and `log2 t`.
    target: Vec<f64>,
    log_target: Vec<f64>,
    /// `log2 c`.
    log_sum: Vec<f64>,
}

impl<I: Simd> ColumnMarginals<I> {
    pub fn new(simd: I, b: Vec<f64>) -> Self {
        let mut log_b = b.clone();
        map_in_place(simd, &mut log_b, UnaryOp::Log2);
        // The vector logarithm does not cover zero and denormals.
        log_b.iter_mut().zip(&b).filter(|(_, b)| !b.is_normal()).for_each(|(log, b)| *log = b.log2());
        Self { simd, target: b.clone(), log_target: log_b.clone(), log_sum: vec![0.0; b.len()], b, log_b }
    }

    /// Sets the target marginal `t` for `g`, and returns the columns' term of the objective.
    pub fn update_targets(&mut self, g: &[f64], rho_b: f64) -> f64 {
        if rho_b.is_infinite() {
            return dot(self.simd, &self.b, g);
        }
        let value = compute_weighted_softmin(self.simd, g, &self.b, rho_b);
        vectorised!(self.simd, {
            for ((log, log_b), g) in self.log_target.iter_mut().zip(&self.log_b).zip(g) {
                *log = log_b + (value - g) * (LOG2_E / rho_b);
            }
            self.target.copy_from_slice(&self.log_target);
            map_in_place(self.simd, &mut self.target, UnaryOp::Exp2);
        });
        value
    }

    /// Writes `t - c`, and returns its L1 norm.
    pub fn write_gradient(&self, output: &PassOutput, out: &mut [f64]) -> f64 {
        let simd = self.simd;
        vectorised!(simd, {
            let mut error = simd.splat(0.0f64);
            for j in iter_vector_offsets::<I>(out.len()) {
                let gradient = simd.load(&self.target[j..]) - simd.load(&output.column_sums[j..]);
                gradient.store(&mut out[j..]);
                error = error + gradient.abs();
            }
            error.reduce_sum()
        })
    }

    /// Computes `log2 c`. If a column's target is not negligible and its sum is below `resolution` times that target,
    /// the sum may have underflowed or been truncated, so it is recomputed by a log-sum-exp over the column.
    pub fn compute_log_sums(&mut self, output: &PassOutput, context: UnderflowContext<'_>) -> Result<()> {
        let UnderflowContext { problem, cpu, offsets: [row_offset, column_offset], g, request, read_column } =
            context;
        let (simd, eps) = (self.simd, request.eps);
        let mut underflowed_columns = Vec::new();
        vectorised!(simd, {
            for j in iter_vector_offsets::<I>(g.len()) {
                let (sum, target) = (simd.load(&output.column_sums[j..]), simd.load(&self.target[j..]));
                log2(sum).store(&mut self.log_sum[j..]);
                if (target * simd.splat(output.resolution.min(0.5))).any_greater(sum) {
                    let has_underflowed = |&j: &usize| {
                        self.target[j] > request.negligible_mass
                            && self.target[j] * output.resolution.min(0.5) > output.column_sums[j]
                    };
                    underflowed_columns.extend((j..j + I::F64::LANES).filter(has_underflowed));
                }
            }
        });
        if underflowed_columns.is_empty() {
            return Ok(());
        }

        let (softmax_scale_log2, row_scale_log2) = (LOG2_E / eps, LOG2_E / (problem.row_penalty.rho() + eps));
        let mut row_scores = problem.a.to_vec();
        map_in_place(simd, &mut row_scores, UnaryOp::Log2);
        for (((score, &a), softmin), offset) in
            row_scores.iter_mut().zip(problem.a).zip(&output.row_softmins).zip(row_offset)
        {
            let log_scaling = row_scale_log2 * output.row_value
                + (softmax_scale_log2 - row_scale_log2) * softmin
                - softmax_scale_log2 * offset;
            *score = if a > 0.0 && softmin.is_finite() { *score + log_scaling } else { f64::NEG_INFINITY };
        }
        let chunk_size =
            ((1 << 21) / (problem.a.len() * 4 * problem.geometry.estimate_work_per_entry())).max(1);
        let logs = cpu.map_chunks(split_range(0..underflowed_columns.len(), chunk_size), |range| {
            cpu.poll_observer()?;
            let mut scores = vec![f64::NEG_INFINITY; row_offset.len()];
            let logs = underflowed_columns[range].iter().map(|&j| {
                read_column(j, &mut scores);
                vectorised!(simd, {
                    scores
                        .iter_mut()
                        .zip(&row_scores)
                        .for_each(|(cost, row)| *cost = row - softmax_scale_log2 * *cost)
                });
                self.log_b[j] + softmax_scale_log2 * (g[j] - column_offset[j]) + log2_sum_exp2(simd, &scores)
            });
            Ok(logs.collect::<Vec<_>>())
        })?;
        for (&j, log) in underflowed_columns.iter().zip(logs.into_iter().flatten()) {
            if log == f64::NEG_INFINITY && problem.column_penalty.is_exact() {
                return Err(build_cost_range_error());
            }
            self.log_sum[j] = log;
        }
        Ok(())
    }

    /// Writes the outputs of [`compute_column_update`]. [`Self::compute_log_sums`] must have run.
    pub fn write_update(
        &self,
        output: &PassOutput,
        problem: &ProblemDescriptor<'_>,
        request: &SemiDualRequest,
        error: f64,
        [preconditioner, direct_update]: [&mut [f64]; 2],
    ) {
        let (len, low_mass_threshold) = (
            preconditioner.len(),
            compute_low_mass_threshold(error, dot(self.simd, &self.target, &self.target)),
        );
        let direct_update = &mut direct_update[..len];
        let (eps_over_rho, damping) = (
            request.eps / problem.column_penalty.rho(),
            1.0 / (1.0 + request.eps / problem.row_penalty.rho()),
        );
        let (simd, negligible_mass) = (self.simd, request.negligible_mass);
        vectorised!(simd, {
            // Local copies of whole vectors let the compiler use one SIMD lane for each column.
            for j in iter_vector_offsets::<I>(len) {
                let (targets, sums) =
                    (simd.load(&self.target[j..]).to_array(), simd.load(&output.column_sums[j..]).to_array());
                let log_ratios = ((simd.load(&self.log_target[j..]) - simd.load(&self.log_sum[j..]))
                    * simd.splat(LN_2))
                .to_array();
                let (mut curvatures, mut entries) = ([1.0; MAX_LANES], [[0.0; MAX_LANES]; 2]);
                if !output.column_squares.is_empty() {
                    let squares = simd.load(&output.column_squares[j..]).to_array();
                    for k in 0..I::F64::LANES {
                        curvatures[k] = estimate_curvature([targets[k], sums[k]], squares[k], damping, error);
                    }
                }
                for k in 0..I::F64::LANES {
                    let (t, c) = (targets[k], sums[k]);
                    let update = compute_column_update(
                        [t, c, log_ratios[k]],
                        curvatures[k],
                        eps_over_rho,
                        low_mass_threshold,
                    );
                    let mask = if is_column_active(t, c, negligible_mass) { u64::MAX } else { 0 };
                    entries[0][k] = f64::from_bits(update[0].to_bits() & mask);
                    entries[1][k] = f64::from_bits(update[1].to_bits() & mask);
                }
                simd.load(&entries[0]).store(&mut preconditioner[j..]);
                simd.load(&entries[1]).store(&mut direct_update[j..]);
            }
        });
    }
}

/// The inputs for recomputing an underflowed column by log-sum-exp.
pub(super) struct UnderflowContext<'s> {
    pub problem: &'s ProblemDescriptor<'s>,
    pub cpu: CpuContext<'s>,
    pub offsets: [&'s [f64]; 2],
    pub g: &'s [f64],
    pub request: &'s SemiDualRequest,
    pub read_column: ColumnReader<'s>,
}
