//! Whole solves on the device: one launch for each group of similar problems, and one wait for all of them.

use std::ops::Range;

use super::batching::{list_members, split_into_chunks, split_into_groups, stage_problems};
use super::launch::{
    IterationReport, RunState, SolveDescriptor, SolveProgress, SolverArgs, get_solver_kernel,
};
use super::workspace::{StagedProblem, choose_team_size, choose_tiling, estimate_pair_work};
use crate::array::Dtype;
use crate::backend::Context;
use crate::backend::sinkhorn::{DeviceProblem, Eps, IterationLimit, Settings, SolveOutputs, SolveStatus};
use crate::cuda::Cuda;
use crate::cuda::cost_tile::{CostKernelKind, CostTiling, pad_to_tile};
use crate::cuda::driver::{BoundOutput, DevicePtr, LaunchContext, count_bytes};
use crate::error::{Error, Result};
use crate::observer::{Progress, notify};

/// The budget of one chunk for stored cost tiles, for each SM.
const STORED_TILE_BYTES_PER_SM: usize = 32 << 20;
/// The [work of a pair](estimate_pair_work) from which reading its stored cost is faster than computing it.
const MIN_STORED_PAIR_WORK: f64 = 3.0;
/// A launch that the host waits for runs for about this long, so that observers can cancel and no watchdog fires.
const LAUNCH_SECONDS: f64 = 0.1;
/// The bounds on the iterations of such a launch. The upper one limits the size of its reports.
const LAUNCH_ITERATIONS: (usize, usize) = (16, 1024);
/// `MAX_SAMPLE_SIZE` in `cost_scale.cuh`, and the size of `GridColumn` in `connectivity.cuh` in doubles.
const MAX_SAMPLE_SIZE: usize = 32_768;
const GRID_COLUMN_LEN: usize = 20;

pub(super) fn solve_problems(
    cuda: &Cuda,
    problems: &[DeviceProblem<'_>],
    settings: Settings,
    SolveOutputs { records, values }: SolveOutputs<'_>,
    context: Context<'_>,
) -> Result<Option<Vec<SolveStatus>>> {
    let mut ctx = LaunchContext::begin(cuda, context)?;
    let records = ctx.allocate_output(records, false)?;
    let values = values.map(|values| ctx.allocate_output(values, false)).transpose()?;
    let is_on_device = records.host.is_none() && values.as_ref().is_none_or(|values| values.host.is_none());
    let waits =
        !(is_on_device && (settings.has_fixed_iterations() || ctx.is_deferred() || ctx.is_capturing()));
    let mut call = Call { settings, context, waits, records, values, statuses: Vec::new() };
    let (mut first_problem, mut first_element) = (0, 0);
    for problems in split_into_chunks(problems) {
        let element_count: usize =
            problems.iter().map(|problem| problem.get_record_layout().count_elements()).sum();
        let chunk =
            Chunk { problems, first_problem, record_elements: first_element..first_element + element_count };
        ctx.with_scratch_scope(|ctx| call.solve_chunk(ctx, &chunk))?;
        (first_problem, first_element) = (first_problem + problems.len(), chunk.record_elements.end);
    }
    if waits {
        ctx.finish().map(|_| Some(call.statuses))
    } else {
        ctx.finish_without_waiting().map(|()| None)
    }
}

struct Chunk<'p> {
    problems: &'p [DeviceProblem<'p>],
    first_problem: usize,
    record_elements: Range<usize>,
}

/// Problems with the same tiling and team size, which share launches.
struct Group {
    tiling: CostTiling,
    args: SolverArgs,
    /// Their range in the chunk's progress array.
    progress_range: Range<usize>,
    /// Whether the f64 module has taken over some of them.
    is_promoted: bool,
}

struct Call<'c, 'a> {
    settings: Settings,
    context: Context<'c>,
    waits: bool,
    records: BoundOutput<'a>,
    values: Option<BoundOutput<'a>>,
    statuses: Vec<SolveStatus>,
}

impl Call<'_, '_> {
    fn solve_chunk(&mut self, ctx: &mut LaunchContext<'_>, chunk: &Chunk<'_>) -> Result<()> {
        notify(self.context.observer, Progress::Working)?;
        let problems = chunk.problems;
        let (mut records, mut next_index) =
            (self.records.matrix.slice_rows(chunk.record_elements.clone()), chunk.first_problem);
        let members = list_members(problems, &mut records, |&DeviceProblem { geometry, .. }| {
            let dtype = self.settings.get_initial_precision(geometry.dtype());
            next_index += 1;
            ((choose_tiling(geometry, dtype), choose_team_size(geometry)), next_index - 1)
        });

        let reports_iterations = self.waits && self.context.observer.is_some() && problems.len() == 1;
        let report_count = if reports_iterations { LAUNCH_ITERATIONS.1 } else { 0 };
        let (_, [progress, reports]) = ctx.allocate_arena(|allocator| {
            [problems.len() * size_of::<SolveProgress>(), report_count * size_of::<IterationReport>()]
                .map(|bytes| allocator.allocate_bytes(bytes))
        })?;
        let reports = if reports_iterations { reports } else { DevicePtr::default() };
        let (mut groups, mut stored_budget) = (Vec::new(), STORED_TILE_BYTES_PER_SM * ctx.sm_count());
        for members in split_into_groups(&members) {
            let first = groups.last().map_or(0, |group: &Group| group.progress_range.end);
            let args = self.load_group(ctx, members, &mut stored_budget)?;
            let args =
                SolverArgs { progress: progress + first * size_of::<SolveProgress>(), reports, ..args };
            let progress_range = first..first + members.len();
            groups.push(Group { tiling: members[0].key.0, args, progress_range, is_promoted: false });
        }
        for group in &mut groups {
            group.launch(ctx, group.tiling.dtype)?;
            // Without a wait, the host cannot know whether a problem needs f64.
            if !self.waits && group.tiling.dtype == Dtype::F32 {
                group.launch(ctx, Dtype::F64)?;
            }
        }
        if !self.waits {
            return Ok(());
        }
        let progress =
            self.wait_until_finished(ctx, chunk, &mut groups, (progress, reports, report_count))?;
        self.statuses.resize(chunk.first_problem + problems.len(), SolveStatus::Completed);
        for (member, progress) in members.iter().zip(progress) {
            self.statuses[member.data] = SolveStatus::from_f64(progress.status as f64);
        }
        Ok(())
    }

    /// Reads the progress and the outputs with one wait, and resumes the suspended solves, until none is left.
    fn wait_until_finished(
        &mut self,
        ctx: &mut LaunchContext<'_>,
        chunk: &Chunk<'_>,
        groups: &mut [Group],
        (progress_address, reports_address, report_count): (DevicePtr, DevicePtr, usize),
    ) -> Result<Vec<SolveProgress>> {
        let mut progress = vec![SolveProgress::default(); chunk.problems.len()];
        let mut reports = vec![IterationReport::default(); report_count];
        loop {
            let problem_range = chunk.first_problem..chunk.first_problem + chunk.problems.len();
            let downloads = [
                Some((progress_address, bytemuck::cast_slice_mut(&mut progress))),
                (report_count > 0).then(|| (reports_address, bytemuck::cast_slice_mut(&mut reports))),
                self.records.get_download(chunk.record_elements.clone()),
                self.values.as_mut().and_then(|values| values.get_download(problem_range)),
            ];
            ctx.copy_many_to_host(&mut downloads.into_iter().flatten().collect::<Vec<_>>())?;
            // Of a batch, only each problem's last iteration is reported.
            for progress in progress.iter().filter(|progress| progress.report_count > 0) {
                let reports = reports
                    .get(..progress.report_count)
                    .unwrap_or(std::slice::from_ref(&progress.last_report));
                for &IterationReport { iterations, eps, target_eps, marginal_error } in reports {
                    let iterations = iterations as usize;
                    notify(
                        self.context.observer,
                        Progress::Iteration { iterations, eps, target_eps, marginal_error },
                    )?;
                }
            }
            if progress.iter().all(|progress| progress.run_state == RunState::Finished) {
                return Ok(progress);
            }
            for group in groups.iter_mut() {
                let has_state = |state| {
                    progress[group.progress_range.clone()].iter().any(|progress| progress.run_state == state)
                };
                let (is_running, needs_f64) = (has_state(RunState::Running), has_state(RunState::NeedsF64));
                // A single problem must run in one launch, since each launch overwrites its reports.
                if is_running && !(group.is_promoted && group.args.problem_count == 1) {
                    group.launch(ctx, group.tiling.dtype)?;
                }
                group.is_promoted |= needs_f64;
                if group.is_promoted && (is_running || needs_f64) {
                    group.launch(ctx, Dtype::F64)?;
                }
            }
        }
    }

    /// Uploads and allocates what a group needs, and returns its arguments without the progress array.
    fn load_group(
        &self,
        ctx: &mut LaunchContext<'_>,
        members: &[Member<'_>],
        stored_budget: &mut usize,
    ) -> Result<SolverArgs> {
        let ((tiling, team_size), architecture, settings) =
            (members[0].key, ctx.architecture(), self.settings);
        let team = get_solver_kernel(tiling, architecture).allocate_teams(ctx, team_size, members.len())?;
        let staged = stage_problems(ctx, members)?;
        let (_, mut descriptors) = ctx.allocate_arena(|allocator| {
            let allocate = |staged: &StagedProblem<'_>| {
                // The result of fixed iterations depends on which side is scaled last.
                let is_transposed =
                    !settings.has_fixed_iterations() && staged.problem.geometry.prefers_transpose();
                SolveDescriptor::allocate(allocator, staged, (tiling, team.team_size), is_transposed)
            };
            staged.iter().map(allocate).collect::<Vec<_>>()
        })?;
        for (descriptor, Member { problem, record, .. }) in descriptors.iter_mut().zip(members) {
            if let Some([f, g]) = problem.warm_start {
                descriptor.warm_start = [ctx.stage_matrix(f)?, ctx.stage_matrix(g)?];
            }
            if let Some(row_counts) = problem.row_counts {
                descriptor.row_counts = ctx.stage_matrix(row_counts)?;
            }
            (descriptor.eps, descriptor.relative_eps) = match problem.eps.map_or(settings.eps, Eps::Absolute)
            {
                Eps::Absolute(eps) => (eps, 0.0),
                Eps::Relative(fraction) => (0.0, fraction),
            };
            descriptor.record = *record;
        }
        self.allocate_stored_tiles(ctx, members, &mut descriptors, stored_budget)?;

        let scratch_len =
            members.iter().map(|member| count_scratch_elements(member.problem, settings)).max().unwrap_or(0);
        let (IterationLimit::AtMost(iteration_limit) | IterationLimit::Exactly(iteration_limit)) =
            settings.limit;
        let indices: Vec<usize> = members.iter().map(|member| member.data).collect();
        Ok(SolverArgs {
            team,
            descriptors: ctx.stage_slice(&descriptors)?,
            problem_count: members.len(),
            tol: settings.tol,
            machine_epsilon: tiling.dtype.epsilon(),
            iteration_limit: iteration_limit.min(i64::MAX as usize),
            is_fixed: settings.has_fixed_iterations().into(),
            starts_from_zero: settings.starts_from_zero.into(),
            iteration_budget: match self.waits {
                true => choose_iteration_budget(members, team.team_count, ctx.sm_count()),
                false => i64::MAX as usize,
            },
            values: self.values.as_ref().map_or_default(|values| values.matrix.to_output_buffer()),
            value_indices: ctx.stage_slice(&indices)?,
            scratch: ctx.allocate_scratch(count_bytes((team.team_count, scratch_len), Dtype::F64))?,
            scratch_len,
            ..SolverArgs::default()
        })
    }

    /// Gives memory for their cost tiles to the problems that gain from it, while the budget and the GPU's memory last.
    /// Stored tiles have the bits of computed ones.
    fn allocate_stored_tiles(
        &self,
        ctx: &mut LaunchContext<'_>,
        members: &[Member<'_>],
        descriptors: &mut [SolveDescriptor],
        budget: &mut usize,
    ) -> Result<()> {
        let tiling = members[0].key.0;
        if tiling.kind == CostKernelKind::CostMatrix
            || matches!(self.settings.limit, IterationLimit::Exactly(1))
        {
            return Ok(());
        }
        let mut count_side_bytes = |Member { problem, .. }: &Member<'_>| {
            let (n, m) = problem.geometry.shape();
            let bytes = count_bytes((pad_to_tile(n), pad_to_tile(m)), tiling.dtype);
            let is_stored =
                estimate_pair_work(problem.geometry) >= MIN_STORED_PAIR_WORK && bytes <= *budget / 2;
            *budget -= if is_stored { 2 * bytes } else { 0 };
            if is_stored { bytes } else { 0 }
        };
        let side_bytes: Vec<usize> = members.iter().map(&mut count_side_bytes).collect();
        let mut address = match 2 * side_bytes.iter().sum::<usize>() {
            0 => return Ok(()),
            bytes => match ctx.allocate_scratch(bytes) {
                Err(Error::Allocation { .. }) => return Ok(()),
                address => address?,
            },
        };
        for (descriptor, bytes) in descriptors.iter_mut().zip(side_bytes).filter(|&(_, bytes)| bytes > 0) {
            for input in &mut descriptor.problem.inputs {
                (input.stored_tiles, address) = (address, address + bytes);
            }
        }
        Ok(())
    }
}

/// Its data is its index in the whole batch.
type Member<'p> = super::batching::Member<'p, usize>;

impl Group {
    /// The first launch starts the solves, and later ones resume those that are suspended in `dtype`.
    fn launch(&mut self, ctx: &mut LaunchContext<'_>, dtype: Dtype) -> Result<()> {
        let kernel = get_solver_kernel(CostTiling { dtype, ..self.tiling }, ctx.architecture());
        let team = match dtype == self.tiling.dtype {
            true => self.args.team,
            // The f64 module may have fewer resident blocks.
            false => kernel.allocate_teams(ctx, self.args.team.team_size, self.args.team.team_count)?,
        };
        kernel.launch(ctx, team, &SolverArgs { team, ..self.args })?;
        self.args.is_resumed = 1;
        Ok(())
    }
}

/// The doubles of a team's scratch memory, for `compute_cost_scale` and `estimate_bottleneck_cost`. It is even, so that
/// every team's is aligned.
fn count_scratch_elements(problem: &DeviceProblem<'_>, settings: Settings) -> usize {
    let ((n, m), geometry) = (problem.geometry.shape(), problem.geometry);
    let is_sampled = problem.eps.is_none() && settings.eps.is_relative();
    let sample_len =
        if is_sampled { 2 * geometry.count_entries().min(MAX_SAMPLE_SIZE).next_power_of_two() } else { 0 };
    let has_grid = !settings.has_fixed_iterations()
        && choose_tiling(geometry, Dtype::F32).kind != CostKernelKind::TensorCore;
    let grid_len = if has_grid { (GRID_COLUMN_LEN + 2) * n.max(m) } else { 0 };
    (sample_len.max(grid_len) + n + m + 16).next_multiple_of(2)
}

/// The iterations that take about [`LAUNCH_SECONDS`], at an H100's rate for each SM and its latency for an iteration.
fn choose_iteration_budget(members: &[Member<'_>], team_count: usize, sm_count: usize) -> usize {
    let estimate_work = |Member { problem, .. }: &Member<'_>| {
        problem.geometry.count_entries() as f64 * estimate_pair_work(problem.geometry)
    };
    let pass_seconds = members.iter().map(estimate_work).sum::<f64>() / (1.4e10 * sm_count as f64);
    let seconds = 2.0 * pass_seconds + 30e-6 * members.len().div_ceil(team_count) as f64;
    ((LAUNCH_SECONDS / seconds) as usize).clamp(LAUNCH_ITERATIONS.0, LAUNCH_ITERATIONS.1)
}
