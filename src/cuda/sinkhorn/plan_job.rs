//! Launches `kernels/sinkhorn/plan.cu`, and mirrors `plan_job.cuh`.

use super::workspace::{ProblemDescriptor, Record};
use crate::array::Dtype;
use crate::cuda::cost_tile::{CostTiling, pad_to_tile};
use crate::cuda::driver::{BumpAllocator, DevicePtr, LaunchContext, count_bytes};
use crate::cuda::matrix::{Matrix, OutputBuffer};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::cuda::splits::choose_team_splits;
use crate::cuda::team::{TeamArgs, TeamKernel};
use crate::error::Result;

pub(in crate::cuda) const PLAN_JOB_LAYOUTS: &[TypeLayout] = &[
    PlanReductionKind::LAYOUT,
    RowPartial::LAYOUT,
    PlanStatus::LAYOUT,
    PlanBuffers::LAYOUT,
    PlanJob::LAYOUT,
];
pub(in crate::cuda) const PLAN_LAYOUTS: &[TypeLayout] = &[PlanDescriptor::LAYOUT, PlanArgs::LAYOUT];

const GROUP_WIDTH: usize = 8;
/// Each column split has its own sums. Splits are added only while they take less than this for each block of the team.
const MAX_SUM_BYTES_PER_BLOCK: usize = 2 << 20;
/// With this many block tiles for each block, a partial last wave costs little.
const MAX_WAVE_COUNT: usize = 8;

mirror_enum! {
    pub(super) enum PlanReductionKind { LossGradients, Softmins, Entries, Mean, Gradient }
}

mirror_struct! {
    struct RowPartial { max: f64, sum: f64 }
}

mirror_struct! {
    pub(super) struct PlanStatus { pub needs_f64: f64, pub softmax_scale_log2: f64 }
}

mirror_struct! {
    pub(super) struct PlanBuffers {
        partials: DevicePtr,
        sums: DevicePtr,
        packed: DevicePtr,
        column_maxima: DevicePtr,
        totals: DevicePtr,
    }
}

mirror_struct! {
    pub(super) struct PlanJob {
        pub buffers: PlanBuffers,
        pub kind: PlanReductionKind,
        pub record: Record,
        pub grad_output: Matrix,
        pub geometry_outputs: [OutputBuffer; 2],
        pub weight_outputs: [OutputBuffer; 2],
        pub softmins: DevicePtr,
        pub softmin_count: usize,
        pub status: DevicePtr,
        pub num_splits: [usize; 4],
        pub uses_tensor_cores: usize,
        pub values: Matrix,
        pub range_bits: f64,
        pub first_row: usize,
        pub row_count: usize,
        pub saved_term: DevicePtr,
        pub is_loaded: usize,
    }
}

mirror_struct! {
    pub(super) struct PlanDescriptor { pub problem: ProblemDescriptor, pub job: PlanJob }
}

mirror_struct! {
    pub(super) struct PlanArgs {
        pub team: TeamArgs,
        pub descriptors: DevicePtr,
        pub descriptor_count: usize,
        pub is_fallback: usize,
        pub error_flags: DevicePtr,
        pub fallback_flag: DevicePtr,
    }
}

pub(super) fn get_plan_kernel(tiling: CostTiling, architecture: i32) -> TeamKernel {
    let tile_bytes = tiling.get_shared_bytes(architecture);
    TeamKernel { module: Module::Plan(tiling), name: c"reduce_plans", tile_bytes }
}

impl PlanArgs {
    pub fn new(ctx: &mut LaunchContext<'_>, team: TeamArgs, descriptors: &[PlanDescriptor]) -> Result<Self> {
        let descriptor_count = descriptors.len();
        Ok(Self { team, descriptors: ctx.stage_slice(descriptors)?, descriptor_count, ..Self::default() })
    }

    pub fn launch(&self, ctx: &mut LaunchContext<'_>, tiling: CostTiling) -> Result<()> {
        get_plan_kernel(tiling, ctx.architecture()).launch(ctx, self.team, self)
    }
}

/// What the memory of a job depends on.
pub(super) struct PlanShape<'s> {
    /// The sizes of the two inputs.
    pub lens: [usize; 2],
    /// The row input and the column input of each pass.
    pub passes: &'s [[usize; 2]],
    /// The columns of the product: zero if there is none.
    pub width: usize,
    pub uses_tensor_cores: bool,
    /// Whether results are summed over passes, or transformed after them.
    pub needs_totals: bool,
}

impl PlanJob {
    /// A job with its splits and its buffers, which also fit the f64 module. The caller sets the rest.
    pub fn allocate(
        allocator: &mut BumpAllocator,
        PlanShape { lens, passes, width, uses_tensor_cores, needs_totals }: &PlanShape<'_>,
        (tiling, team_size): (CostTiling, usize),
    ) -> Self {
        let padded_width = width.next_multiple_of(GROUP_WIDTH);
        let block_sum_bytes = count_bytes((CostTiling::BLOCK_M, padded_width), Dtype::F64);
        let (mut num_splits, mut block_count, mut packed_len, mut max_rows) = ([1; 4], 0, 0, 0);
        for &[row_input, column_input] in *passes {
            let (row_count, column_count) = (lens[row_input], lens[column_input]);
            let splits =
                choose_product_splits((row_count, column_count), block_sum_bytes, (tiling, team_size));
            num_splits[2 * row_input + column_input] = splits;
            block_count = block_count.max(row_count.div_ceil(CostTiling::BLOCK_M) * splits);
            let packed_rows = if *uses_tensor_cores { 0 } else { pad_to_tile(row_count) };
            packed_len = packed_len.max(packed_rows + pad_to_tile(column_count));
            max_rows = max_rows.max(row_count);
        }
        let packed_width = if *uses_tensor_cores { padded_width } else { *width };
        let buffers = PlanBuffers {
            partials: allocator.allocate_bytes(block_count * CostTiling::BLOCK_M * size_of::<RowPartial>()),
            sums: allocator.allocate_bytes(block_count.saturating_mul(block_sum_bytes)),
            packed: allocator.allocate_bytes(count_bytes((packed_len, packed_width), Dtype::F64)),
            column_maxima: allocator.allocate_vector(*width, Dtype::F64),
            totals: allocator.allocate_bytes(if *needs_totals {
                count_bytes((max_rows, *width), Dtype::F64)
            } else {
                0
            }),
        };
        let status = allocator.allocate_bytes(size_of::<PlanStatus>());
        Self {
            buffers,
            status,
            num_splits,
            uses_tensor_cores: (*uses_tensor_cores).into(),
            ..Self::default()
        }
    }
}

/// The column splits of a pass, within the memory budget for their sums.
fn choose_product_splits(
    (row_count, column_count): (usize, usize),
    block_sum_bytes: usize,
    (tiling, team_size): (CostTiling, usize),
) -> usize {
    let row_blocks = row_count.div_ceil(CostTiling::BLOCK_M);
    let tile_count = column_count.div_ceil(tiling.get_block_n());
    let max_blocks =
        (team_size * MAX_SUM_BYTES_PER_BLOCK / block_sum_bytes.max(1)).min(MAX_WAVE_COUNT * team_size);
    choose_team_splits(
        1..=(max_blocks / row_blocks).min(tile_count).min(team_size),
        (row_blocks, tile_count),
        team_size,
    )
}
