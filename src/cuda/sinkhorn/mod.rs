//! The launchers of `kernels/sinkhorn/solver/` and of the plan's kernels.

mod batching;
mod commands;
mod gradients;
mod host_controlled;
mod launch;
mod plan;
mod plan_job;
mod solver;
mod spatial_order;
#[cfg(test)]
pub(super) mod tests;
mod workspace;

pub(super) use commands::COMMAND_LAYOUTS;
pub(super) use host_controlled::CudaProblem;
pub(super) use launch::{ACCURACY_LAYOUTS, SOLVER_LAYOUTS};
pub(super) use plan::CudaPlan;
pub(super) use plan_job::{PLAN_JOB_LAYOUTS, PLAN_LAYOUTS};
pub(super) use spatial_order::SPATIAL_ORDER_LAYOUTS;
pub(super) use workspace::{PROBLEM_LAYOUTS, RECORD_LAYOUTS};

use super::Cuda;
use crate::array::{Output, View};
use crate::backend::sinkhorn::{
    DeviceProblem, DeviceSolver, GradientOutputs, Settings, SolveOutputs, SolveStatus,
};
use crate::backend::{Context, Finiteness};
use crate::error::Result;

impl DeviceSolver for Cuda {
    fn solve_problems(
        &self,
        problems: &[DeviceProblem<'_>],
        settings: Settings,
        outputs: SolveOutputs<'_>,
        context: Context<'_>,
    ) -> Result<Option<Vec<SolveStatus>>> {
        solver::solve_problems(self, problems, settings, outputs, context)
    }

    fn compute_gradients(
        &self,
        problems: &[DeviceProblem<'_>],
        records: View<'_>,
        grad_output: Option<View<'_>>,
        outputs: GradientOutputs<'_>,
        context: Context<'_>,
    ) -> Result<()> {
        gradients::compute_gradients(self, problems, records, grad_output, outputs, context)
    }

    fn write_plan(
        &self,
        problem: &DeviceProblem<'_>,
        record: View<'_>,
        out: Output<'_>,
        context: Context<'_>,
    ) -> Result<()> {
        gradients::write_plan(self, problem, record, out, context)
    }

    fn compute_gradients_and_softmins(
        &self,
        problem: &DeviceProblem<'_>,
        record: &[f64],
        outputs: [Option<Output<'_>>; 2],
        softmins: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        gradients::compute_gradients_and_softmins(self, problem, record, outputs, softmins, context)
    }
}
