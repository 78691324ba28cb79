//! Solves to tolerance with one tiny problem in each f64 lane.
//!
//! Sinkhorn's column scaling alternates with a Newton step on the semi-dual, in `ln v`. With `c = Pᵀ1` and `r = b - c`:
//!
//! ```text
//! (diag(c) - Pᵀ diag(1 / a) P + DAMPING |r|₁ diag(max(b, c))) step = r
//! ```
//!
//! The damping removes the null vector, and vanishes with the residual, so convergence stays quadratic. It replaces a
//! line search, which would make the lanes diverge. A lane that has converged keeps its `v` until its group ends.

use super::ScalingJob;
use super::lanes::{LaneGroup, TILE, multiply_transposed};
use crate::cpu::simd::{MAX_LANES, Simd, Vector, exp, vectorised};
use crate::error::Result;

const DAMPING: f64 = 0.1;
/// The limit on each element of a step, in units of `eps`.
const MAX_STEP: f64 = 4.0;
/// A solve takes about 15 passes at the default `eps`, and 50 at a fifth of it. Annealing is faster beyond this many.
const MAX_PASSES: usize = 128;
/// The marginal error to reach, over `tol`. Few more steps reach it, and the error estimates then seldom require more.
const RELATIVE_TARGET: f64 = 1.0 / 32.0;
/// Added to the diagonal, for the columns without weight.
const MIN_PIVOT: f64 = 1e-290;

/// The buffers of a Newton step.
struct NewtonSystem<V> {
    /// The lower triangle of the negated Hessian, in padded rows.
    matrix: Vec<V>,
    step: Vec<V>,
    /// `u / a`.
    row_factors: Vec<V>,
    /// `u / a` times one column of `P`.
    column: Vec<V>,
}

impl<V: Vector<Elem = f64>> NewtonSystem<V> {
    /// Writes the matrix, and the residual to `step`. It takes `n m² / 2` multiply-adds.
    #[inline(always)]
    fn assemble(&mut self, group: &LaneGroup<V>, error: V) {
        let (width, zero) = (group.b.len(), error.splat_like(0.0));
        let damping = error * zero.splat_like(DAMPING);
        for ((factor, &u), &a) in self.row_factors.iter_mut().zip(&group.u).zip(&group.a) {
            *factor = zero.select_less(a, u / a, zero);
        }
        for (j, row) in self.matrix.chunks_exact_mut(width).enumerate() {
            for (i, entry) in self.column.iter_mut().enumerate() {
                *entry = group.kernel[i * width + j] * group.v[j] * group.u[i] * self.row_factors[i];
            }
            multiply_transposed(
                &group.kernel,
                width,
                &self.column,
                &mut row[..(j + 1).next_multiple_of(TILE)],
            );
            for (entry, &v) in row[..=j].iter_mut().zip(&group.v) {
                *entry = *entry * (zero - v);
            }
            let (b, c) = (group.b[j], group.v[j] * group.column_sums[j]);
            row[j] = (row[j] + c) + damping.mul_add(b.max(c), zero.splat_like(MIN_PIVOT));
            self.step[j] = b - c;
        }
    }

    /// Solves for `step` in place, by symmetric Gaussian elimination from the last row, whose updates are independent.
    #[inline(always)]
    fn solve(&mut self, width: usize) {
        let (zero, one) = (self.step[0].splat_like(0.0), self.step[0].splat_like(1.0));
        for p in (0..self.step.len()).rev() {
            let (rows, pivot_row) = self.matrix.split_at_mut(p * width);
            pivot_row[p] = one / pivot_row[p];
            let negated_inverse = zero - pivot_row[p];
            for j in 0..p {
                let factor = pivot_row[j] * negated_inverse;
                for (entry, &pivot_entry) in rows[j * width..][..=j].iter_mut().zip(&*pivot_row) {
                    *entry = pivot_entry.mul_add(factor, *entry);
                }
                self.step[j] = self.step[p].mul_add(factor, self.step[j]);
            }
        }
        for (p, row) in self.matrix.chunks_exact(width).enumerate() {
            let mut sum = zero;
            for (&entry, &step) in row.iter().zip(&self.step[..p]) {
                sum = entry.mul_add(step, sum);
            }
            self.step[p] = (self.step[p] - sum) * row[p];
        }
    }
}

/// Solves the problems of `job` in at most `max_iterations` passes each.
pub(super) fn solve_to_tolerance<I: Simd>(
    simd: I,
    job: &mut ScalingJob<'_>,
    max_iterations: usize,
) -> Result<()> {
    let (unsolved, (n, m), target_error) = (job.list_unsolved(), job.shape, RELATIVE_TARGET * job.tol);
    vectorised!(simd, {
        let (zero, target, max_step) = (simd.splat(0.0f64), simd.splat(target_error), simd.splat(MAX_STEP));
        let mut group = LaneGroup::new(zero, job.shape);
        let mut system = NewtonSystem {
            matrix: vec![zero; m * group.b.len()],
            step: vec![zero; m],
            row_factors: vec![zero; n],
            column: vec![zero; n],
        };
        for indices in unsolved.chunks(I::F64::LANES) {
            group.load(job, indices);
            group.compute_column_sums();
            group.scale_columns();
            let (mut iterations, pass_limit) = ([None; MAX_LANES], max_iterations.min(MAX_PASSES));
            for pass in 1..=pass_limit {
                // Only the last scalings affect the result.
                group.scaling_totals = [simd.splat(1.0f64); 2];
                group.scale_rows();
                group.compute_column_sums();
                let error = group.compute_marginal_error();
                let (errors, mut is_running) = (error.to_array(), false);
                for (iterations, &error) in iterations.iter_mut().zip(&errors[..indices.len()]) {
                    *iterations = iterations.or((error <= target_error).then_some(pass));
                    is_running |= error > target_error;
                }
                if job.reports_iterations() {
                    job.report_iteration(pass, errors[0])?;
                }
                if !is_running || pass == pass_limit {
                    break;
                }
                if pass.is_multiple_of(2) {
                    for ((v, &b), &sum) in group.v.iter_mut().zip(&group.b).zip(&group.column_sums) {
                        *v = target.select_less(error, b / sum, *v);
                    }
                    continue;
                }
                system.assemble(&group, error);
                system.solve(group.b.len());
                for (v, &step) in group.v.iter_mut().zip(&system.step) {
                    *v = target.select_less(error, *v * exp(step.min(max_step).max(zero - max_step)), *v);
                }
            }
            for &v in &group.v {
                group.scaling_totals[1] = group.scaling_totals[1] + v;
            }
            group.finish(job, indices, &iterations, &mut None);
        }
        Ok(())
    })
}
