//! The gradients of a batch of values and divergences, from their records: one launch for each group of similar
//! problems. A problem in f32 may turn out to need f64, and so a second launch; see [`Fallback`].

use super::batching::{
    GroupKey, Member, list_members, split_into_chunks, split_into_groups, split_off_rows, stage_problems,
};
use super::plan_job::{PlanArgs, PlanDescriptor, PlanJob, PlanReductionKind, PlanShape, get_plan_kernel};
use super::workspace::{StagedProblem, choose_team_size, choose_tiling};
use crate::array::{Dtype, MatrixView, Output, View};
use crate::backend::sinkhorn::{DeviceProblem, GradientOutputs, TermSummary};
use crate::backend::{Context, Finiteness};
use crate::cuda::Cuda;
use crate::cuda::cost_tile::{CostKernelKind, CostTiling};
use crate::cuda::driver::{DevicePtr, LaunchContext};
use crate::cuda::matrix::{Matrix, OutputBuffer};
use crate::error::Result;
use crate::geometry::{Cost, PointClouds};

pub(super) fn compute_gradients(
    cuda: &Cuda,
    problems: &[DeviceProblem<'_>],
    records: View<'_>,
    grad_output: Option<View<'_>>,
    outputs: GradientOutputs<'_>,
    context: Context<'_>,
) -> Result<()> {
    let kind = PlanReductionKind::LossGradients;
    GradientCall { cuda, kind, problems, records, grad_output, outputs, softmins: None, context }
        .run()
        .map(drop)
}

pub(super) fn write_plan(
    cuda: &Cuda,
    problem: &DeviceProblem<'_>,
    records: View<'_>,
    out: Output<'_>,
    context: Context<'_>,
) -> Result<()> {
    let (kind, problems) = (PlanReductionKind::Entries, std::slice::from_ref(problem));
    let outputs = GradientOutputs { geometry: [Some(out), None], weights: [None, None] };
    GradientCall { cuda, kind, problems, records, grad_output: None, outputs, softmins: None, context }
        .run()
        .map(drop)
}

pub(super) fn compute_gradients_and_softmins(
    cuda: &Cuda,
    problem: &DeviceProblem<'_>,
    record: &[f64],
    geometry: [Option<Output<'_>>; 2],
    softmins: &mut [f64],
    context: Context<'_>,
) -> Result<Finiteness> {
    let (problems, records) = (std::slice::from_ref(problem), MatrixView::column(record).into());
    let outputs = GradientOutputs { geometry, weights: [None, None] };
    let (kind, softmins) = (PlanReductionKind::LossGradients, Some(softmins));
    GradientCall { cuda, kind, problems, records, grad_output: None, outputs, softmins, context }.run()
}

/// What follows a launch in f32. The range of the points, or a record in device memory, may need f64.
#[derive(Clone, Copy)]
enum Fallback {
    /// A launch of the f64 module, which returns at once unless a problem needs it.
    Launch,
    /// Nothing, but a problem that needs f64 sets this flag. So the f64 module is compiled only when it is needed.
    SetFlag(DevicePtr),
}

struct GradientCall<'c, 'o> {
    cuda: &'c Cuda,
    /// `LossGradients`, or `Entries` for the plan, which is the gradient in the cost.
    kind: PlanReductionKind,
    problems: &'c [DeviceProblem<'c>],
    records: View<'c>,
    grad_output: Option<View<'c>>,
    outputs: GradientOutputs<'o>,
    /// Only for a single problem.
    softmins: Option<&'c mut [f64]>,
    context: Context<'c>,
}

impl GradientCall<'_, '_> {
    fn has_host_output(&self) -> bool {
        let GradientOutputs { geometry, weights } = &self.outputs;
        self.softmins.is_some() || !geometry.iter().chain(weights).flatten().all(Output::is_on_device)
    }

    /// A call that waits for an output reads the fallback flag with it, and is repeated if that is set.
    fn run(mut self) -> Result<Finiteness> {
        if self.has_host_output() {
            let mut fallback_flag = [0.0];
            let finiteness = self.run_once(Some(&mut fallback_flag))?;
            if fallback_flag == [0.0] {
                return Ok(finiteness);
            }
        }
        self.run_once(None)
    }

    fn run_once(&mut self, fallback_flag: Option<&mut [f64]>) -> Result<Finiteness> {
        let (waits, has_softmins) = (self.has_host_output(), self.softmins.is_some());
        let mut ctx = LaunchContext::begin(self.cuda, self.context)?;
        if has_softmins {
            ctx.poll_observer()?;
        }
        // The softmins of the passes that do not run keep their values.
        let [softmins, fallback_flag] = [self.softmins.as_deref_mut(), fallback_flag]
            .map(|values| values.map(|values| ctx.bind_output(values.into(), true)).transpose());
        let [geometry, weights] = [&mut self.outputs.geometry, &mut self.outputs.weights].map(|pair| {
            let [first, second] = pair
                .each_mut()
                .map(|out| out.as_mut().map(|out| ctx.bind_output(out.reborrow(), false)).transpose());
            first.and_then(|first| Ok([first, second?]))
        });
        let mut remaining = Columns {
            grad_output: self.grad_output.map(|column| ctx.stage_matrix(column)).transpose()?,
            geometry_outputs: geometry?,
            weight_outputs: weights?,
        };
        let launcher = GroupLauncher {
            kind: self.kind,
            softmins: softmins?.unwrap_or_default(),
            // A gradient that is not finite must stop the optimiser step that follows it.
            error_flags: if has_softmins || ctx.is_deferred() {
                ctx.get_error_flags()
            } else {
                DevicePtr::default()
            },
            fallback: fallback_flag?.map_or(Fallback::Launch, |flag| Fallback::SetFlag(flag.data)),
        };
        let mut records = ctx.stage_matrix(self.records)?;
        let mut host_records = (!self.records.is_on_device()).then(|| self.records.elements());
        for chunk in split_into_chunks(self.problems) {
            let members = list_members(chunk, &mut records, |problem| {
                let record_len = problem.get_record_layout().count_elements();
                let host_record = host_records.as_mut().and_then(|records| records.split_off(..record_len));
                (choose_group_key(problem, host_record), remaining.split_off_problem(problem, self.kind))
            });
            ctx.with_scratch_scope(|ctx| {
                split_into_groups(&members).try_for_each(|group| launcher.launch_group(ctx, group))
            })?;
        }
        if waits {
            ctx.finish().map(|error_flags| Finiteness::from_flag(error_flags.is_finite()))
        } else {
            ctx.finish_without_waiting().map(|()| Finiteness::Finite)
        }
    }
}

/// A record in host memory shows whether its solve was promoted to f64.
fn choose_group_key(problem: &DeviceProblem<'_>, host_record: Option<&[f64]>) -> GroupKey {
    let (geometry, layout) = (problem.geometry, problem.get_record_layout());
    let symmetric_terms = (geometry.as_point_clouds().filter(|_| problem.is_divergence).into_iter())
        .flat_map(|PointClouds { x, y, cost }| [x, y].map(|x| PointClouds { x, y: x, cost }.into()));
    let team_size = symmetric_terms.map(choose_team_size).fold(choose_team_size(geometry), usize::max);
    let needs_f64 = host_record.is_some_and(|record| {
        let get_summary =
            |term| bytemuck::cast_slice::<_, TermSummary>(&record[layout.get_summary_range(term)])[0];
        (0..layout.count_terms()).any(|term| get_summary(term).needs_f64 != 0.0)
    });
    (choose_tiling(geometry, if needs_f64 { Dtype::F64 } else { geometry.dtype() }), team_size)
}

/// `None` if the geometry's output is the plan.
fn get_differentiated_clouds<'p>(
    problem: &DeviceProblem<'p>,
    kind: PlanReductionKind,
) -> Option<PointClouds<'p>> {
    problem.geometry.as_point_clouds().filter(|_| kind == PlanReductionKind::LossGradients)
}

/// The columns in device memory that hold one or more consecutive problems' arguments.
struct Columns {
    grad_output: Option<Matrix>,
    geometry_outputs: [Option<Matrix>; 2],
    weight_outputs: [Option<Matrix>; 2],
}

impl Columns {
    fn split_off_problem(&mut self, problem: &DeviceProblem<'_>, kind: PlanReductionKind) -> Self {
        let ((n, m), clouds) = (problem.geometry.shape(), get_differentiated_clouds(problem, kind));
        let split_off_pair = |outputs: &mut [Option<Matrix>; 2], lens: [usize; 2]| {
            [0, 1].map(|input| {
                outputs[input].as_mut().map(|out| split_off_rows(out, lens[input])).filter(|out| out.rows > 0)
            })
        };
        let geometry_lens = clouds.map_or([n * m, 0], |clouds| [n, m].map(|len| len * clouds.x.cols()));
        Self {
            grad_output: self.grad_output.as_mut().map(|column| split_off_rows(column, 1)),
            geometry_outputs: split_off_pair(&mut self.geometry_outputs, geometry_lens),
            weight_outputs: split_off_pair(&mut self.weight_outputs, [n, m]),
        }
    }
}

struct GroupLauncher {
    kind: PlanReductionKind,
    /// Null, unless the batch is one problem.
    softmins: Matrix,
    error_flags: DevicePtr,
    fallback: Fallback,
}

impl GroupLauncher {
    fn launch_group(&self, ctx: &mut LaunchContext<'_>, members: &[Member<'_, Columns>]) -> Result<()> {
        let (tiling, team_size) = members[0].key;
        let team =
            get_plan_kernel(tiling, ctx.architecture()).allocate_teams(ctx, team_size, members.len())?;
        let staged = stage_problems(ctx, members)?;
        let (_, descriptors) = ctx.allocate_arena(|allocator| {
            let allocate = |(member, staged): (&Member<'_, Columns>, &StagedProblem<'_>)| {
                let to_buffer =
                    |out: Option<Matrix>| out.map_or(OutputBuffer::default(), Matrix::to_output_buffer);
                let job = PlanJob {
                    kind: self.kind,
                    record: member.record,
                    grad_output: member.data.grad_output.unwrap_or_default(),
                    geometry_outputs: member.data.geometry_outputs.map(to_buffer),
                    weight_outputs: member.data.weight_outputs.map(to_buffer),
                    softmins: self.softmins.data,
                    softmin_count: self.softmins.rows,
                    row_count: staged.operands[0].rows,
                    ..PlanJob::allocate(allocator, &member.get_shape(self.kind), (tiling, team.team_size))
                };
                PlanDescriptor {
                    problem: staged.allocate_descriptor(allocator, (tiling, team.team_size)),
                    job,
                }
            };
            members.iter().zip(&staged).map(allocate).collect::<Vec<_>>()
        })?;
        let args = PlanArgs { error_flags: self.error_flags, ..PlanArgs::new(ctx, team, &descriptors)? };
        if let Fallback::SetFlag(fallback_flag) = self.fallback {
            return PlanArgs { fallback_flag, ..args }.launch(ctx, tiling);
        }
        args.launch(ctx, tiling)?;
        // The weights' gradients never need f64.
        let has_passes =
            members.iter().any(|member| member.data.geometry_outputs.iter().any(Option::is_some));
        if tiling.dtype == Dtype::F32 && has_passes {
            let tiling = CostTiling { dtype: Dtype::F64, ..tiling };
            let team = get_plan_kernel(tiling, ctx.architecture()).allocate_teams(
                ctx,
                team.team_size,
                members.len(),
            )?;
            PlanArgs { team, is_fallback: 1, ..args }.launch(ctx, tiling)?;
        }
        Ok(())
    }
}

impl Member<'_, Columns> {
    fn get_shape(&self, kind: PlanReductionKind) -> PlanShape<'static> {
        let DeviceProblem { geometry, is_divergence, .. } = *self.problem;
        let passes: &[_] = match (self.data.geometry_outputs.map(|out| out.is_some()), is_divergence) {
            ([false, false], _) => &[],
            ([true, false], false) => &[[0, 1]],
            ([false, true], false) => &[[1, 0]],
            ([true, true], false) => &[[0, 1], [1, 0]],
            ([true, false], true) => &[[0, 1], [0, 0]],
            ([false, true], true) => &[[1, 0], [1, 1]],
            ([true, true], true) => &[[0, 1], [0, 0], [1, 0], [1, 1]],
        };
        let clouds = get_differentiated_clouds(self.problem, kind);
        PlanShape {
            lens: geometry.shape().into(),
            passes,
            width: clouds.map_or(0, |clouds| clouds.x.cols()),
            uses_tensor_cores: clouds.is_some() && self.key.0.kind == CostKernelKind::TensorCore,
            needs_totals: is_divergence || geometry.get_cost_function() == Some(Cost::Cosine),
        }
    }
}
