//! The plans of a [`MatrixBatch`]. Under fixed iterations they are written straight from the scaled kernels.

use std::ops::Range;

use rayon::prelude::*;

use super::MatrixBatch;
use crate::array::{Destination, Dtype, Matrix, MatrixView, Output, request_huge_pages, with_output};
use crate::backend::sinkhorn::ScalingProblem;
use crate::error::{Error, Result};
use crate::observer::Progress;
use crate::runtime::Runtime;
use crate::transport::loss::{BatchError, HostLoss, LossGradients};
use crate::transport::sinkhorn::Sinkhorn;
use crate::transport::sinkhorn::scaling::{PreparedProblem, ScalingGroup, scale_problems};
use crate::transport::sinkhorn::scheduling::{choose_task_len, is_concurrent};

/// The limit on the solutions that are held at a time.
const MAX_PENDING_SOLUTIONS: usize = 4096;

impl Sinkhorn<'_> {
    /// Solves each problem of `batch`, and writes its row-major plan to `plans`, one after another.
    ///
    /// With [fixed iterations](Self::fixed_iterations) on the CPU, this is faster than a solve and
    /// [`Coupling::plan`](crate::Coupling::plan): it computes no potentials, and exponentiates each cost once.
    ///
    /// ```
    /// use wasserkern::{MatrixBatch, MatrixView, Sinkhorn};
    ///
    /// let costs = [0.0f32, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    /// let batch = MatrixBatch::stacked(MatrixView::new(&costs, 4, 2)?, 2)?;
    /// let mut plans = [0.0f32; 8];
    /// Sinkhorn::new().eps(1.0).fixed_iterations(20).solve_plans(&batch, plans.as_mut_slice().into())?;
    /// assert!((plans[0] - 0.36553).abs() < 1e-5 && (plans[4] - 0.25).abs() < 1e-5);
    /// # Ok::<(), wasserkern::BatchError>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Self::solve`], for the first problem that fails. The contents of `plans` are then unspecified.
    pub fn solve_plans(&self, batch: &MatrixBatch<'_>, plans: Destination<'_>) -> Result<(), BatchError> {
        self.settings.validate()?;
        batch.check_arguments()?;
        let [count, n, m] = batch.shape();
        let mut plans = plans.into_named_output("plans", (count.saturating_mul(n), m), Dtype::F32)?;
        if self.runtime.device.is_gpu() {
            return self.solve_plans_on_device(batch, plans);
        }
        if plans.is_on_device() {
            return Err(Error::invalid(
                "plans",
                format!("is in GPU memory, but the device is {}", self.runtime.device),
            )
            .into());
        }
        with_output!(&mut plans, entries => request_huge_pages(entries));
        let unsolved = self.write_scaled_plans(batch, plans.reborrow())?;
        unsolved
            .chunks(MAX_PENDING_SOLUTIONS)
            .try_for_each(|indices| self.write_solved_plans(batch, indices, plans.reborrow()))
    }

    fn solve_plans_on_device(&self, batch: &MatrixBatch<'_>, plans: Output<'_>) -> Result<(), BatchError> {
        let losses: Vec<_> = (0..batch.count).map(|index| batch.get_loss(index)).collect();
        let mut records =
            Matrix::<f64>::zeroed(batch.count, losses[0].count_record_elements(), "the records")?;
        self.solve_losses(&losses, (&mut records).into(), None)?;
        let outputs = LossGradients { x: Some(Destination(plans)), ..LossGradients::default() };
        self.compute_loss_gradients(&losses, MatrixView::column(records.as_slice()), None, outputs)
    }

    /// Writes the plans that matrix scaling gives, and returns the indices of the other problems.
    fn write_scaled_plans(&self, batch: &MatrixBatch<'_>, mut plans: Output<'_>) -> Result<Vec<usize>> {
        let ([count, n, m], first_loss) = (batch.shape(), batch.get_loss(0));
        let first_copy = HostLoss::new(&first_loss, &self.runtime)?;
        let first = first_copy.build_problem();
        if !self.settings.has_fixed_iterations()
            || ScalingGroup::find(&first, self.settings, &self.runtime).is_none()
        {
            return Ok((0..count).collect());
        }
        let is_uniform = batch.shares_vectors() && !self.settings.eps.is_relative();
        let template = is_uniform
            .then(|| PreparedProblem::new(&first, self.settings, &self.runtime))
            .transpose()?
            .flatten();
        let template = template.as_ref().map(PreparedProblem::describe);

        let task_len = choose_task_len(n * m, count, batch.stride == 0);
        let build_task = |start: usize| {
            let indices = start..count.min(start + task_len);
            (plans.split_off_front(indices.len() * n * m), indices)
        };
        let tasks: Vec<_> = (0..count).step_by(task_len).map(build_task).collect();
        let unsolved: Result<Vec<_>> = if is_concurrent(n * m, count) {
            let runtime = &self.runtime.with_parallelism(false);
            tasks.into_par_iter().map(|task| self.run_scaling_task(batch, template, task, runtime)).collect()
        } else {
            let runtime = &self.get_runtime_for(&first);
            runtime.install(|| {
                tasks.into_iter().map(|task| self.run_scaling_task(batch, template, task, runtime)).collect()
            })
        };
        Ok(unsolved?.concat())
    }

    /// Returns those of `indices` that are not solved. A `template` describes every problem but for its costs.
    fn run_scaling_task(
        &self,
        batch: &MatrixBatch<'_>,
        template: Option<ScalingProblem<'_>>,
        (plans, indices): (Output<'_>, Range<usize>),
        runtime: &Runtime<'_>,
    ) -> Result<Vec<usize>> {
        runtime.notify(Progress::Working)?;
        let results = if let Some(template) = template {
            let describe = |index| ScalingProblem { costs: batch.get_costs(index), ..template };
            scale_problems(
                &indices.clone().map(describe).collect::<Vec<_>>(),
                self.settings,
                Some(plans),
                runtime,
            )?
        } else {
            let losses: Vec<_> = indices.clone().map(|index| batch.get_loss(index)).collect();
            let copies =
                losses.iter().map(|loss| HostLoss::new(loss, runtime)).collect::<Result<Vec<_>>>()?;
            let prepare = |copy| PreparedProblem::new(&HostLoss::build_problem(copy), self.settings, runtime);
            let Some(prepared) = copies.iter().map(prepare).collect::<Result<Option<Vec<_>>>>()? else {
                return Ok(indices.collect());
            };
            let problems: Vec<_> = prepared.iter().map(PreparedProblem::describe).collect();
            scale_problems(&problems, self.settings, Some(plans), runtime)?
        };
        Ok(indices.zip(&results).filter(|(_, result)| result.is_none()).map(|(index, _)| index).collect())
    }

    /// Solves the problems of the ascending `indices`, and writes their plans from their potentials.
    fn write_solved_plans(
        &self,
        batch: &MatrixBatch<'_>,
        indices: &[usize],
        mut plans: Output<'_>,
    ) -> Result<(), BatchError> {
        let losses: Vec<_> = indices.iter().map(|&index| batch.get_loss(index)).collect();
        let copies =
            losses.iter().map(|loss| HostLoss::new(loss, &self.runtime)).collect::<Result<Vec<_>>>()?;
        let problems: Vec<_> = copies.iter().map(HostLoss::build_problem).collect();
        let (entry_count, mut jobs, mut next_index) = (problems[0].geometry.count_entries(), Vec::new(), 0);
        for ((&index, problem), result) in indices.iter().zip(&problems).zip(self.solve_batch(&problems)) {
            let solution = result.map_err(|error| BatchError::at_index(index, error))?;
            plans.split_off_front((index - std::mem::replace(&mut next_index, index + 1)) * entry_count);
            jobs.push((index, (problem, solution, plans.split_off_front(entry_count))));
        }
        self.run_batch_jobs(jobs, |(problem, solution, plan)| {
            self.write_matrix_plan(problem, &solution, plan)
        })
    }
}
