//! Launches `kernels/ops/conditional_dense.cu`, and mirrors `kernels/ops/conditional_tile.cuh`.

use std::ffi::CStr;

use super::labels::{LabelArgs, group_by_label};
use super::{CostInputs, DevicePass, OutputKind, PointSetIndex, PriorKind, SoftmaxParams};
use crate::array::Dtype;
use crate::cuda::cost_tile::{CostKernelKind, CostTiling, K_TILE_BYTES, pad_to_tile};
use crate::cuda::driver::{DevicePtr, LaunchConfig, LaunchContext, choose_group_size};
use crate::cuda::matrix::{Matrix, OutputBuffer, PairwiseOp};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::cuda::points::{PointTransform, prepare_pair};
use crate::cuda::splits::choose_grid_splits;
use crate::error::Result;
use crate::geometry::MAX_COORDINATE;

/// From this dimension, tensor cores save more time than centring the points and recomputing close pairs takes.
const MIN_TENSOR_CORE_DIMENSION: usize = 32;
/// A pass is split into about this many blocks, so that a partial last wave costs little.
const TARGET_BLOCKS_PER_SM: usize = 12;
/// The memory for one side's partial gradients, unless a single split needs more.
const MAX_PARTIAL_BYTES_PER_SM: usize = 1 << 20;
/// A pass with more multiply-adds takes several launches, between which it can be cancelled.
const MAX_MULTIPLY_ADDS_PER_SM: f64 = 4e9;
/// The sizes of the kernel's `RowSoftmax` and `RowNormaliser`, in elements.
const ROW_SOFTMAX_LEN: usize = 8;
const ROW_NORMALISER_LEN: usize = 4;

pub(in crate::cuda) const TILE_LAYOUTS: &[TypeLayout] = &[PointSet::LAYOUT, DenseProblem::LAYOUT];
pub(in crate::cuda) const LAYOUTS: &[TypeLayout] =
    &[GatherJob::LAYOUT, GatherArgs::LAYOUT, GradientSide::LAYOUT, DenseArgs::LAYOUT];

mirror_struct! {
    struct PointSet {
        coordinates: [DevicePtr; 2],
        dimension: usize,
        pairwise_op: PairwiseOp,
        power: f64,
        target_costs: DevicePtr,
        packed: [Matrix; 2],
        squared_norms: [DevicePtr; 2],
        extent: DevicePtr,
    }
}

mirror_struct! {
    struct DenseProblem {
        params: SoftmaxParams,
        sets: [PointSet; 3],
        shape: [usize; 2],
        log_priors: DevicePtr,
        row_supports: DevicePtr,
        column_order: DevicePtr,
        row_ranges: DevicePtr,
    }
}

mirror_struct! {
    struct GatherJob { source: Matrix, order: DevicePtr, is_prior: usize, max_magnitude: f64, out: DevicePtr }
}

mirror_struct! {
    struct GatherArgs { jobs: DevicePtr, error_flags: DevicePtr }
}

mirror_struct! {
    struct GradientSide {
        partials: DevicePtr,
        term_count: usize,
        group_size: usize,
        scale: f64,
        out: OutputBuffer,
        masses: OutputBuffer,
    }
}

mirror_struct! {
    struct DenseArgs {
        problem: DenseProblem,
        first_block: usize,
        num_splits: [usize; 2],
        coordinates_per_block: usize,
        partials: DevicePtr,
        normalisers: DevicePtr,
        group_size: usize,
        gradients: [GradientSide; 2],
    }
}

/// The rows and columns of a tile.
fn get_tile_shape(dtype: Dtype) -> [usize; 2] {
    [if dtype == Dtype::F32 { 128 } else { 64 }, 32]
}

fn uses_tensor_cores(inputs: &CostInputs) -> bool {
    inputs.pairwise_op == PairwiseOp::SquaredL2 && inputs.points[0].cols >= MIN_TENSOR_CORE_DIMENSION
}

impl DenseProblem {
    /// Copies the points and the vectors over the targets to the tiles' layout, and checks that they are finite.
    fn load(ctx: &mut LaunchContext<'_>, pass: &DevicePass, labels: Option<[Matrix; 2]>) -> Result<Self> {
        let &DevicePass { dtype, shape: (n, m, _), params, .. } = pass;
        let groups =
            labels.map(|labels| group_by_label(ctx, labels, params.within, get_tile_shape(dtype)[1]));
        let LabelArgs { row_order, column_order, row_ranges, row_supports, .. } =
            groups.transpose()?.unwrap_or_default();
        let mut problem =
            Self { params, shape: [n, m], row_supports, column_order, row_ranges, ..Self::default() };
        let (orders, mut jobs) = ([row_order, column_order], Vec::new());
        let mut add_job = |source: Matrix, side_index: usize, is_prior: bool, max_magnitude| -> Result<_> {
            let out = ctx.allocate_matrix((source.cols, pad_to_tile(source.rows)), dtype)?.data;
            let (order, is_prior) = (orders[side_index], is_prior.into());
            jobs.push(GatherJob { source, order, is_prior, max_magnitude, out });
            Ok(out)
        };
        for (set, inputs) in problem.sets.iter_mut().zip(pass.sets) {
            let Some(CostInputs { points: [x, y], target_costs, pairwise_op, power }) = inputs else {
                continue;
            };
            let coordinates = [add_job(x, 0, false, MAX_COORDINATE)?, add_job(y, 1, false, MAX_COORDINATE)?];
            let target_costs =
                target_costs.map_or(Ok(DevicePtr::default()), |costs| add_job(costs, 1, false, f64::MAX))?;
            *set = PointSet { coordinates, dimension: x.cols, pairwise_op, power, target_costs, ..*set };
        }
        if params.prior_kind == PriorKind::Targets {
            problem.log_priors = add_job(params.prior, 1, true, f64::MAX)?;
        }
        let count_threads = |job: &GatherJob| pad_to_tile(job.source.rows) * job.source.cols.div_ceil(8);
        let config = LaunchConfig::for_threads(jobs.iter().map(count_threads).max().unwrap_or(0));
        let args = GatherArgs { jobs: ctx.stage_slice(&jobs)?, error_flags: params.error_flags };
        let module = Module::ConditionalDense(dtype);
        ctx.launch_kernel(module, c"gather_inputs", config.with_grid_yz(jobs.len(), 1), &args)?;

        for (set, inputs) in problem.sets.iter_mut().zip(pass.sets) {
            let Some(CostInputs { mut points, .. }) = inputs.filter(uses_tensor_cores) else { continue };
            if labels.is_some() {
                for (points, data) in points.iter_mut().zip(set.coordinates) {
                    let padded = Matrix::new(data, (points.cols, pad_to_tile(points.rows)), dtype);
                    *points = padded.transposed().slice_rows(0..points.rows);
                }
            }
            let tiling = CostTiling { dtype, kind: CostKernelKind::TensorCore };
            let sides = prepare_pair(ctx, points, PointTransform::CommonCentre, tiling)?.sides;
            set.packed = sides.map(|side| side.to_packed_matrix());
            (set.squared_norms, set.extent) = (sides.map(|side| side.packed_squared_norms), sides[0].extent);
        }
        Ok(problem)
    }
}

/// Launches `block_count` blocks of a kernel that computes tiles, each with `grid_y` values of `blockIdx.y`.
fn launch_tiles(
    ctx: &mut LaunchContext<'_>,
    pass: &DevicePass,
    name: &'static CStr,
    (block_count, grid_y): (usize, usize),
    args: &DenseArgs,
) -> Result<()> {
    let (sets, [block_m, block_n]) = (pass.sets.iter().flatten(), get_tile_shape(pass.dtype));
    // Four `cp.async` stages.
    let shared_bytes =
        if sets.clone().any(uses_tensor_cores) { 4 * (block_m + block_n) / 16 * K_TILE_BYTES } else { 0 };
    let per_pair: usize = sets.map(|inputs| inputs.points[0].cols + 16).sum();
    let multiply_adds = pass.shape.0 as f64 * pass.shape.1 as f64 * per_pair as f64;
    let launch_count = (multiply_adds / (MAX_MULTIPLY_ADDS_PER_SM * ctx.sm_count() as f64)).ceil() as usize;
    let blocks_per_launch = block_count.div_ceil(launch_count).max(TARGET_BLOCKS_PER_SM * ctx.sm_count());
    for first_block in (0..block_count).step_by(blocks_per_launch) {
        if launch_count > 1 {
            ctx.poll_observer()?;
        }
        let config = LaunchConfig::for_blocks(blocks_per_launch.min(block_count - first_block))
            .with_grid_yz(grid_y, 1)
            .with_min_shared_bytes(shared_bytes);
        ctx.launch_kernel(
            Module::ConditionalDense(pass.dtype),
            name,
            config,
            &DenseArgs { first_block, ..*args },
        )?;
    }
    Ok(())
}

/// The grids depend only on the shapes, so a step replays as a graph whatever its labels.
pub(super) fn launch_pass(
    ctx: &mut LaunchContext<'_>,
    pass: &DevicePass,
    labels: Option<[Matrix; 2]>,
) -> Result<()> {
    let &DevicePass { dtype, shape: (n, m, d), .. } = pass;
    let (module, sm_count, lens) = (Module::ConditionalDense(dtype), ctx.sm_count(), [n, m]);
    let tile_counts = [0, 1].map(|side| lens[side].div_ceil(get_tile_shape(dtype)[side]));
    let choose_side_splits = |side: usize, max_splits: usize| {
        let target_splits = (TARGET_BLOCKS_PER_SM * sm_count / tile_counts[side]).min(max_splits).max(1);
        choose_grid_splits(target_splits, tile_counts[1 - side])
    };
    // The threads that sum `term_count` partials for each of `output_count` outputs. Small groups coalesce their loads.
    let choose_reduction_size = |term_count: usize, output_count: usize| {
        let max_size = (512 * sm_count / output_count).next_power_of_two();
        choose_group_size(term_count).min(if max_size == 64 { 32 } else { max_size })
    };

    let row_splits = choose_side_splits(0, usize::MAX);
    let mut args = DenseArgs {
        problem: DenseProblem::load(ctx, pass, labels)?,
        num_splits: [row_splits, 0],
        coordinates_per_block: d,
        partials: ctx.allocate_matrix((row_splits * n, ROW_SOFTMAX_LEN), dtype)?.data,
        normalisers: ctx.allocate_matrix((pad_to_tile(n), ROW_NORMALISER_LEN), dtype)?.data,
        group_size: choose_reduction_size(row_splits, n),
        ..DenseArgs::default()
    };
    let row_grid = (tile_counts[0] * row_splits, 1);
    launch_tiles(ctx, pass, c"sum_rows", row_grid, &args)?;
    let config = LaunchConfig::for_groups(pad_to_tile(n), args.group_size);
    ctx.launch_kernel(module, c"finish_rows", config, &args)?;
    match pass.params.output_kind {
        OutputKind::Values => return Ok(()),
        OutputKind::Plan => return launch_tiles(ctx, pass, c"apply_plan", row_grid, &args),
        _ => {}
    }

    let is_l1 =
        pass.sets[PointSetIndex::PlanPoints as usize].is_some_and(|set| set.pairwise_op == PairwiseOp::L1);
    let (mut block_count, mut reduction_threads) = (0, 0);
    // A column has a partial gradient for each warp, and its differences have the opposite sign.
    for (side, terms_per_split, sign, masses) in
        [(0, 1, 1.0, Matrix::default()), (1, 4, -1.0, pass.gradients[2])]
    {
        let (term_len, output_count) = ((d + 1) * pad_to_tile(lens[side]), (d + 1) * lens[side]);
        let split_bytes = terms_per_split * term_len * dtype.size_in_bytes();
        args.num_splits[side] = choose_side_splits(side, MAX_PARTIAL_BYTES_PER_SM * sm_count / split_bytes);
        let term_count = terms_per_split * args.num_splits[side];
        args.gradients[side] = GradientSide {
            partials: ctx.allocate_matrix((term_count, term_len), dtype)?.data,
            term_count,
            group_size: choose_reduction_size(term_count, output_count),
            scale: if is_l1 { sign } else { 2.0 * sign },
            out: pass.gradients[side].to_output_buffer(),
            masses: masses.to_output_buffer(),
        };
        block_count += tile_counts[side] * args.num_splits[side];
        reduction_threads = reduction_threads.max(output_count * args.gradients[side].group_size);
    }
    // With too few blocks to fill the GPU, several compute each tile and share out its coordinates.
    args.coordinates_per_block = d.div_ceil((2 * sm_count / block_count).max(1)).max(8);
    launch_tiles(ctx, pass, c"apply_plan", (block_count, d.div_ceil(args.coordinates_per_block)), &args)?;
    let config = LaunchConfig::for_threads(reduction_threads).with_grid_yz(2, 1);
    ctx.launch_kernel(module, c"reduce_gradients", config, &args)
}
