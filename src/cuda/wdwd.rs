//! Launches `kernels/ops/wdwd.cu`.

use super::Cuda;
use super::driver::{BLOCK_THREADS, DevicePtr, LaunchConfig, LaunchContext};
use super::matrix::{Matrix, OutputBuffer};
use super::mirror::TypeLayout;
use super::modules::Module;
use crate::array::{Dtype, Output};
use crate::backend::{Context, Finiteness, WdwdProblem, WdwdSolver};
use crate::error::Result;
use crate::geometry::MAX_COST;

/// Up to this many entries, one block solves the problem in one launch.
const MAX_SINGLE_BLOCK_ENTRIES: usize = 4 * BLOCK_THREADS;
const MAX_BLOCKS_PER_SM: usize = 4;
/// The steps that are launched on the whole GPU. Random costs take up to 27. If more are needed, one block runs them.
const PARALLEL_STEP_COUNT: usize = 32;
/// The partial sums of each block: the kernel's `SearchSum`.
const SUM_COUNT: usize = 7;

pub(super) const LAYOUTS: &[TypeLayout] = &[WdwdState::LAYOUT, WdwdArgs::LAYOUT];

mirror_struct! {
    struct WdwdState {
        phase: usize,
        iterations: usize,
        min_cost: f64,
        cheapest_count: f64,
        t: f64,
        a: f64,
        low: f64,
        high: f64,
        error: f64,
        z: f64,
        value: f64,
        transport_cost: f64,
    }
}

mirror_struct! {
    struct WdwdArgs {
        costs: Matrix,
        lambda: f64,
        max_cost: f64,
        tolerance: f64,
        max_rounding_error: f64,
        max_iterations: usize,
        step: usize,
        block_count: usize,
        previous_block_count: usize,
        states: DevicePtr,
        partials: DevicePtr,
        partial_stride: usize,
        plan: OutputBuffer,
        summary: DevicePtr,
        summary_len: usize,
        error_flags: DevicePtr,
    }
}

impl WdwdSolver for Cuda {
    fn solve_wdwd(
        &self,
        problem: &WdwdProblem<'_>,
        plan: Output<'_>,
        summary: Output<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            ctx.poll_observer()?;
            let (plan, summary) = (ctx.bind_output(plan, false)?, ctx.bind_output(summary, false)?);
            launch_steps(ctx, problem, plan, summary)
        })
    }
}

fn launch_steps(
    ctx: &mut LaunchContext<'_>,
    problem: &WdwdProblem<'_>,
    plan: Matrix,
    summary: Matrix,
) -> Result<()> {
    let &WdwdProblem { costs, lambda, tolerance, max_rounding_error, max_iterations } = problem;
    let entry_count = plan.rows;
    let max_blocks = entry_count.div_ceil(BLOCK_THREADS).min(MAX_BLOCKS_PER_SM * ctx.sm_count());
    let parallel_step_count = if entry_count <= MAX_SINGLE_BLOCK_ENTRIES { 0 } else { PARALLEL_STEP_COUNT };
    let mut args = WdwdArgs {
        costs: ctx.stage_matrix(costs)?,
        lambda,
        max_cost: MAX_COST,
        tolerance,
        max_rounding_error,
        max_iterations,
        states: ctx.allocate_scratch(2 * size_of::<WdwdState>())?,
        partials: ctx.allocate_matrix((2 * SUM_COUNT, max_blocks), Dtype::F64)?.data,
        partial_stride: max_blocks,
        plan: plan.to_output_buffer(),
        summary: summary.data,
        summary_len: summary.rows,
        error_flags: ctx.get_error_flags(),
        ..WdwdArgs::default()
    };
    (0..=parallel_step_count).try_for_each(|step| {
        let block_count = if step < parallel_step_count { max_blocks } else { 1 };
        args = WdwdArgs { step, block_count, previous_block_count: args.block_count, ..args };
        ctx.launch_kernel(Module::Wdwd, c"step_wdwd", LaunchConfig::for_blocks(block_count), &args)
    })
}
