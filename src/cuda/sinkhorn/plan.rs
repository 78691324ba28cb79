//! Reductions of one solved plan, each in one launch and with one wait. Only the largest entries need panels.

use std::sync::Arc;

use super::plan_job::{
    PlanArgs, PlanDescriptor, PlanJob, PlanReductionKind, PlanShape, PlanStatus, get_plan_kernel,
};
use super::workspace::{ProblemDescriptor, Record, StagedProblem, choose_team_size, choose_tiling};
use crate::array::{Dtype, MatrixView, Output, View, allocate_zeroed, with_output};
use crate::backend::Context;
use crate::backend::sinkhorn::{
    Accuracy, DeviceProblem, ImplicitPlan, LevelHints, LoadedPlan, MarginalPenalty, PlanReduction,
    RecordLayout, TermSummary, build_cost_range_error,
};
use crate::cuda::cost_tile::{CostKernelKind, CostTiling};
use crate::cuda::driver::{Buffer, DevicePtr, LaunchContext};
use crate::cuda::matrix::Matrix;
use crate::cuda::panel::{PanelContent, PanelParams};
use crate::cuda::team::STATE_BYTES;
use crate::cuda::{Cuda, top_k};
use crate::error::Result;
use crate::geometry::Cost;

/// The most columns of a mean for which scalar multiply-adds are as fast as splitting a tile for the tensor cores.
const MAX_SCALAR_WIDTH: usize = 4;
/// The device memory, for each SM, through which a plan's entries are copied to the host.
const ENTRY_BYTES_PER_SM: usize = 2 << 20;

/// A plan that keeps its inputs, packed points and column biases in device memory after its first reduction.
pub(in crate::cuda) struct CudaPlan<'a> {
    cuda: &'a Cuda,
    context: Context<'a>,
    plan: ImplicitPlan<'a>,
    resident: Option<ResidentPlan>,
}

impl<'a> CudaPlan<'a> {
    pub fn new(cuda: &'a Cuda, plan: ImplicitPlan<'a>, context: Context<'a>) -> Self {
        Self { cuda, context, plan, resident: None }
    }
}

impl LoadedPlan for CudaPlan<'_> {
    fn reduce(&mut self, mut reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        let mut softmins = allocate_zeroed(self.plan.a.len(), 1, "the softmins")?;
        loop {
            let mut ctx = LaunchContext::begin(self.cuda, self.context)?;
            let mut resident =
                self.resident.take().map_or_else(|| ResidentPlan::new(&mut ctx, &self.plan), Ok)?;
            let is_complete = resident.reduce(&mut ctx, &self.plan, &mut reduction, &mut softmins)?;
            ctx.finish()?;
            if is_complete {
                self.resident = Some(resident);
                return Ok(softmins);
            }
            self.plan.precision = Dtype::F64;
        }
    }
}

struct ResidentPlan {
    tiling: CostTiling,
    team_size: usize,
    problem: ProblemDescriptor,
    record: Record,
    saved_term: DevicePtr,
    /// Whether a launch has written `saved_term`.
    is_loaded: bool,
    /// The memory that the fields above point to.
    _buffers: Vec<Arc<Buffer>>,
}

/// The record of a completed solve with the plan's potentials.
fn build_record(plan: &ImplicitPlan<'_>, layout: RecordLayout) -> Result<Vec<f64>> {
    let mut record = allocate_zeroed(layout.count_elements(), 1, "the potentials")?;
    let summary = TermSummary { eps: plan.eps, ..TermSummary::default() };
    record[layout.get_summary_range(0)].copy_from_slice(bytemuck::cast_slice(&[summary]));
    for (range, potential) in layout.get_potential_ranges(0).into_iter().zip([plan.f, plan.g]) {
        record[range].copy_from_slice(potential);
    }
    Ok(record)
}

impl ResidentPlan {
    fn new(ctx: &mut LaunchContext<'_>, plan: &ImplicitPlan<'_>) -> Result<Self> {
        let geometry = plan.geometry;
        let tiling = choose_tiling(geometry, plan.precision.max(geometry.dtype()));
        let block_count = get_plan_kernel(tiling, ctx.architecture()).count_resident_blocks(ctx)?;
        let team_size = choose_team_size(geometry).min(block_count);
        let problem = DeviceProblem {
            geometry,
            weights: [plan.a, plan.b].map(|weights| Some(View::from(MatrixView::column(weights)).into())),
            penalties: [MarginalPenalty::Exact; 2],
            warm_start: None,
            is_divergence: false,
            eps: None,
            row_counts: None,
            level: LevelHints { is_ordered: plan.is_ordered, ..LevelHints::default() },
            accuracy: Accuracy::default(),
        };
        let layout = problem.get_record_layout();
        let (record_buffer, record) = ctx.upload_buffer(&build_record(plan, layout)?)?;
        let mut buffers = vec![record_buffer];
        let staged = StagedProblem::with_upload(&problem, |operand| {
            let (buffer, matrix) = ctx.upload_matrix(operand)?;
            buffers.extend(buffer);
            Ok(matrix)
        })?;
        let (buffer, (problem, saved_term)) = ctx.allocate_arena(|allocator| {
            (
                staged.allocate_descriptor(allocator, (tiling, team_size)),
                allocator.allocate_bytes(STATE_BYTES),
            )
        })?;
        buffers.push(buffer);
        let record = Record::new(record, layout);
        Ok(Self { tiling, team_size, problem, record, saved_term, is_loaded: false, _buffers: buffers })
    }

    /// Returns `false`, with unspecified outputs, if the plan needs f64.
    fn reduce(
        &mut self,
        ctx: &mut LaunchContext<'_>,
        plan: &ImplicitPlan<'_>,
        reduction: &mut PlanReduction<'_>,
        softmins: &mut [f64],
    ) -> Result<bool> {
        let row_count = softmins.len();
        let mut job = self.allocate_job(ctx, plan, reduction)?;
        let mut out = match reduction {
            PlanReduction::Entries(out) | PlanReduction::Gradient(out) => out.reborrow(),
            PlanReduction::Mean { out, .. } => Output::F64(out),
            PlanReduction::Softmins | PlanReduction::TopK { .. } => Output::F64(&mut []),
        };
        let (row_len, dtype) = (out.len() / row_count, out.dtype());
        let row_bytes = row_len * dtype.size_in_bytes();
        // A plan on the host may be larger than the GPU's memory.
        let chunk_rows = match job.kind == PlanReductionKind::Entries && !out.is_on_device() {
            true => (ENTRY_BYTES_PER_SM * ctx.sm_count() / row_bytes).clamp(1, row_count),
            false => row_count,
        };
        let (device_out, host_out): (_, &mut [u8]) = match &mut out {
            &mut Output::Device { address, len, .. } => {
                (Matrix::new(DevicePtr(address), (len, 1), dtype), &mut [])
            }
            out => (
                ctx.allocate_matrix((chunk_rows, row_len), dtype)?,
                with_output!(out, out => bytemuck::cast_slice_mut(out)),
            ),
        };
        job.geometry_outputs[0] = device_out.to_output_buffer();
        let (mut host_chunks, mut status) =
            (host_out.chunks_mut((chunk_rows * row_bytes).max(1)), PlanStatus::default());
        for first_row in (0..row_count).step_by(chunk_rows) {
            ctx.poll_observer()?;
            self.launch(ctx, PlanJob { first_row, row_count: chunk_rows.min(row_count - first_row), ..job })?;
            let new_softmins = if first_row == 0 { &mut *softmins } else { &mut [] };
            ctx.copy_many_to_host(&mut [
                (job.status, bytemuck::bytes_of_mut(&mut status)),
                (job.softmins, bytemuck::cast_slice_mut(new_softmins)),
                (device_out.data, host_chunks.next().unwrap_or_default()),
            ])?;
            if status.needs_f64 != 0.0 {
                return Ok(false);
            }
            if new_softmins.iter().any(|softmin| softmin.is_nan()) {
                return Err(build_cost_range_error());
            }
            self.is_loaded = true;
        }
        if let PlanReduction::TopK { k, out } = reduction {
            top_k::select_largest(ctx, self.get_log_probabilities(status), self.tiling, *k, out)?;
            for (i, (row, &softmin)) in out.chunks_exact_mut(*k).zip(&*softmins).enumerate() {
                let mass = if softmin.is_finite() { plan.compute_row_mass(i, softmin) } else { 0.0 };
                row.iter_mut().for_each(|(_, entry)| *entry = mass * (-*entry).exp2());
            }
        }
        Ok(true)
    }

    /// A job without its output and its rows.
    fn allocate_job(
        &self,
        ctx: &mut LaunchContext<'_>,
        plan: &ImplicitPlan<'_>,
        reduction: &PlanReduction<'_>,
    ) -> Result<PlanJob> {
        let (geometry, mut values) = (plan.geometry, Matrix::default());
        let (kind, width, uses_tensor_cores) = match (reduction, geometry.as_point_clouds()) {
            (PlanReduction::Entries(_), _) => (PlanReductionKind::Entries, 0, false),
            (PlanReduction::Mean { values: view, .. }, _) => {
                values = ctx.stage_matrix(*view)?;
                // A mean may need TF32, which the tensor cores have from sm_80.
                let uses_tensor_cores = values.cols > MAX_SCALAR_WIDTH && ctx.architecture() >= 80;
                (PlanReductionKind::Mean, values.cols, uses_tensor_cores)
            }
            (PlanReduction::Gradient(_), Some(clouds)) => {
                (PlanReductionKind::Gradient, clouds.x.cols(), self.tiling.kind == CostKernelKind::TensorCore)
            }
            _ => (PlanReductionKind::Softmins, 0, false),
        };
        let needs_totals =
            kind == PlanReductionKind::Gradient && geometry.get_cost_function() == Some(Cost::Cosine);
        let shape = PlanShape {
            lens: geometry.shape().into(),
            passes: &[[0, 1]],
            width,
            uses_tensor_cores,
            needs_totals,
        };
        let (_, job) = ctx.allocate_arena(|allocator| PlanJob {
            kind,
            record: self.record,
            range_bits: reduction.get_range_bits(),
            softmins: allocator.allocate_vector(plan.a.len(), Dtype::F64),
            softmin_count: plan.a.len(),
            values,
            saved_term: self.saved_term,
            ..PlanJob::allocate(allocator, &shape, (self.tiling, self.team_size))
        })?;
        Ok(job)
    }

    fn launch(&self, ctx: &mut LaunchContext<'_>, job: PlanJob) -> Result<()> {
        let team = get_plan_kernel(self.tiling, ctx.architecture()).allocate_teams(ctx, self.team_size, 1)?;
        let job = PlanJob { is_loaded: self.is_loaded.into(), ..job };
        PlanArgs::new(ctx, team, &[PlanDescriptor { problem: self.problem, job }])?.launch(ctx, self.tiling)
    }

    /// The panel of the plan with its rows scaled to sum to 1, from the vectors that the last launch has written.
    fn get_log_probabilities(&self, status: PlanStatus) -> PanelParams {
        let ProblemDescriptor { inputs, clouds, buffers: [rows, columns], pairwise_op, .. } = self.problem;
        let [x, y] = match self.tiling.kind {
            CostKernelKind::CostMatrix => inputs.map(|input| input.operand),
            _ => clouds.sides.map(|side| side.to_packed_matrix()),
        };
        PanelParams {
            x,
            y,
            pairwise_op,
            content: PanelContent::LogProbabilities,
            tile_scale: status.softmax_scale_log2,
            row_bias: rows.bias,
            row_scales: rows.terms,
            column_bias: columns.bias,
        }
    }
}
