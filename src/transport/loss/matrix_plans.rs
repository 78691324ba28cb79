//! The gradients of losses in their cost matrices, which are their plans, and their sum for a cost that they share.

use super::host::{HostLoss, read_value, write_column};
use super::{BatchError, Loss};
use crate::array::{Destination, Dtype, Matrix, MatrixView, Output, View};
use crate::error::{Error, Result};
use crate::solution::Solution;
use crate::transport::sinkhorn::support::Support;
use crate::transport::{Problem, Sinkhorn};

/// Up to this many entries, scalar exponentials are faster than loading a plan.
const MAX_SCALAR_ENTRIES: usize = 256;
/// The entries of the plans that are computed concurrently, and held until they are added in order.
const MAX_PENDING_ENTRIES: usize = 1 << 23;
/// The limit on the number of those plans.
const MAX_PENDING_PLANS: usize = 1024;

/// A plan on its support, with the rows and columns of that if it is not the whole matrix.
type ReducedPlan = (Matrix<f64>, Option<[Vec<usize>; 2]>);

impl Sinkhorn<'_> {
    /// Writes the gradient in one cost matrix that all `losses` share: the sum of their plans, each multiplied by its
    /// element of `grad_output`. Its memory does not grow with their number.
    ///
    /// The other arguments are those of [`Self::compute_loss_gradients`]. On a GPU the call waits for each loss.
    pub fn compute_shared_cost_gradient(
        &self,
        losses: &[Loss<'_>],
        records: MatrixView<'_, f64>,
        grad_output: Option<View<'_>>,
        out: Destination<'_>,
    ) -> Result<(), BatchError> {
        self.check_gradient_inputs(losses, records, grad_output)?;
        let first =
            losses.first().ok_or_else(|| Error::invalid("losses", "is empty, so there is no shared cost"))?;
        let shape @ (n, m) = first.0.geometry.shape();
        if let Some(index) =
            losses.iter().position(|loss| loss.0.geometry.as_matrix().is_none_or(|c| c.shape() != shape))
        {
            let error = Error::invalid("losses", format!("must all have a cost matrix of {n} x {m}"));
            return Err(BatchError::at_index(index, error));
        }
        let out = self.check_output("gradient_c", out, n.saturating_mul(m), Dtype::F32)?;
        let (solver, record_len) = (&self.to_synchronous(), first.count_record_elements());
        let grad_output = grad_output.map(|column| solver.runtime.copy_to_host(column)).transpose()?;
        let mut total = Matrix::<f64>::zeroed(n, m, "the gradient")?;
        let pending_count = (MAX_PENDING_ENTRIES / (n * m)).clamp(1, MAX_PENDING_PLANS);
        for start in (0..losses.len()).step_by(pending_count) {
            let indices = start..losses.len().min(start + pending_count);
            let mut plans: Vec<Option<ReducedPlan>> = indices.clone().map(|_| None).collect();
            let jobs = indices.clone().zip(&mut plans).map(|(index, plan)| (index, (index, plan))).collect();
            solver.run_batch_jobs(jobs, |(index, plan)| {
                let record = View::from(records).slice_rows(index * record_len..(index + 1) * record_len);
                solver.compute_reduced_plan(&losses[index], record).map(|result| *plan = result)
            })?;
            for (index, plan) in indices.zip(plans) {
                add_plan(
                    &mut total,
                    plan,
                    grad_output.as_ref().map_or(1.0, |column| column.as_slice()[index]),
                );
            }
        }
        Ok(write_column(total.as_slice(), out, &solver.runtime)?)
    }

    /// `None` if the solve has failed.
    fn compute_reduced_plan(&self, loss: &Loss<'_>, record: View<'_>) -> Result<Option<ReducedPlan>> {
        let (copy, record) = (HostLoss::new(loss, &self.runtime)?, self.runtime.copy_to_host(record)?);
        if read_value(record.as_slice()).is_none() {
            return Ok(None);
        }
        let (problem, mut solution) =
            (copy.build_problem(), Solution::from_record(record.as_slice(), loss.0.get_record_layout(), 0));
        problem.build_marginals()?;
        let support = Support::gather(&problem);
        if let Some(support) = &support {
            (solution.f, solution.g) = support.reduce_potentials(&solution.f, &solution.g);
        }
        let reduced = support.as_ref().map_or(problem, |support| support.reduce_problem(&problem));
        let (rows, cols) = reduced.geometry.shape();
        let mut plan = Matrix::<f64>::zeroed(rows, cols, "the plan")?;
        self.write_matrix_plan(&reduced, &solution, plan.as_mut_slice().into())?;
        Ok(Some((plan, support.map(|support| support.indices))))
    }

    /// [`Coupling::plan_into`](crate::Coupling::plan_into), with less overhead for a tiny matrix.
    pub(in crate::transport) fn write_matrix_plan(
        &self,
        problem: &Problem<'_>,
        solution: &Solution,
        mut out: Output<'_>,
    ) -> Result<()> {
        let (coupling, is_host) = (self.coupling(problem, solution)?, !self.runtime.device.is_gpu());
        if let Some(costs) =
            problem.geometry.as_matrix().filter(|_| is_host && out.len() <= MAX_SCALAR_ENTRIES)
        {
            let (Solution { f, g, eps, .. }, (n, m)) = (solution, costs.shape());
            let get_weight = |weights: Option<&[f64]>, len: usize, index: usize| {
                weights.map_or(1.0 / len as f64, |weights| weights[index])
            };
            let (mut residual, mut total) = (0.0, 0.0);
            for (i, f) in f.iter().enumerate() {
                let (a, mut row_sum) = (get_weight(problem.a, n, i), 0.0);
                for (j, g) in g.iter().enumerate() {
                    let weight = a * get_weight(problem.b, m, j);
                    let entry =
                        if weight > 0.0 { weight * ((f + g - costs.get(i, j)) / eps).exp() } else { 0.0 };
                    out.write(i * m + j, entry, false);
                    row_sum += entry;
                }
                (residual, total) = (residual + (row_sum - a).abs(), total + a);
            }
            // Any other plan is unbalanced or inconsistent with its problem, which the coupling tells apart.
            if residual <= 0.01 * total {
                return Ok(());
            }
        }
        coupling.plan_into(Destination(out))
    }
}

/// `total += factor · plan`. The plan of a failed solve is NaN.
fn add_plan(total: &mut Matrix<f64>, plan: Option<ReducedPlan>, factor: f64) {
    match plan {
        Some((plan, None)) => {
            total
                .as_mut_slice()
                .iter_mut()
                .zip(plan.as_slice())
                .for_each(|(total, entry)| *total += factor * entry);
        }
        Some((plan, Some([rows, columns]))) => {
            let width = total.cols();
            for (i, row) in rows.into_iter().zip(plan.each_row()) {
                let total = &mut total.as_mut_slice()[i * width..][..width];
                columns.iter().zip(row).for_each(|(&j, entry)| total[j] += factor * entry);
            }
        }
        None => total.as_mut_slice().fill(f64::NAN),
    }
}
