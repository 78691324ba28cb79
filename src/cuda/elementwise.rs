//! Launches `kernels/ops/elementwise.cu`.

use super::driver::{BLOCK_THREADS, DevicePtr, ErrorFlags, LaunchConfig, LaunchContext, choose_group_size};
use super::matrix::{ElementType, Matrix, OutputBuffer};
use super::mirror::TypeLayout;
use super::modules::Module;
use crate::array::{Dtype, View};
use crate::backend::{Formula, Input, Map, OptimizerRule, ParameterUpdate, ReduceOp, derive_noise_seed};
use crate::error::Result;

/// A reduction is split if a thread would have more elements than this, and the grid would not fill the GPU.
const TARGET_ELEMENTS_PER_THREAD: usize = 8;
const MAX_THREADS_PER_SM: usize = 2048;
/// As in the kernel file.
const PARAMETERS_PER_LAUNCH: usize = 16;
const WEIGHTS_PER_BLOCK: usize = 4 * BLOCK_THREADS;

pub(super) const LAYOUTS: &[TypeLayout] = &[
    enum_layout! {
        Formula, Formula {
            MulAdd, MulDiv, MulDivPositive, DivSum, MulDifference, SquaredDifference, SelectPositive, SelectEqual,
            Exp, Ln, Sqrt, Lambert,
        }
    },
    InputKind::LAYOUT,
    MapInput::LAYOUT,
    MapArgs::LAYOUT,
    StepParams::LAYOUT,
    ParameterArgs::LAYOUT,
    OptimizerArgs::LAYOUT,
    RowIndexArgs::LAYOUT,
];

mirror_enum! {
    enum InputKind { Matrix, Constant, Offset, Noise }
}

mirror_struct! {
    struct MapInput { kind: InputKind, matrix: Matrix, constant: f64 }
}

mirror_struct! {
    struct MapArgs {
        inputs: [MapInput; 3],
        formula: usize,
        scale: f64,
        cols: usize,
        output_count: usize,
        reduction_len: usize,
        split_size: usize,
        group_size: usize,
        reduces_max: usize,
        accumulate: usize,
        out: OutputBuffer,
        error_flags: DevicePtr,
    }
}

impl MapInput {
    fn from_constant(constant: f64) -> Self {
        Self { kind: InputKind::Constant, constant, ..Self::default() }
    }
}

pub(super) fn reads_output(map: &Map<'_>) -> bool {
    map.accumulate || map.inputs.iter().any(|input| matches!(input, Input::Current))
}

/// Evaluates `map` in the type of `out`, which must be contiguous.
pub(super) fn launch_map(ctx: &mut LaunchContext<'_>, map: &Map<'_>, out: Matrix) -> Result<()> {
    launch_map_in_dtype(ctx, out.dtype(), map, out)
}

/// Evaluates `map` in `dtype`, which may differ from the type of `out`.
pub(super) fn launch_map_in_dtype(
    ctx: &mut LaunchContext<'_>,
    dtype: Dtype,
    map: &Map<'_>,
    out: Matrix,
) -> Result<()> {
    let [a, b, c] = map.inputs.map(|input| bind_input(ctx, input, out.reshaped(map.shape)));
    launch_map_with_inputs(ctx, dtype, map, [a?, b?, c?], out)
}

/// Sums each row of `x`, which may have any element type.
pub(super) fn sum_rows(ctx: &mut LaunchContext<'_>, x: Matrix, out: Matrix) -> Result<()> {
    let map = Map { out_shape: (x.rows, 1), ..Map::copy(0.0, x.shape()) };
    launch_map_with_inputs(
        ctx,
        out.dtype(),
        &map,
        [
            MapInput { matrix: x, ..MapInput::default() },
            MapInput::from_constant(1.0),
            MapInput::from_constant(0.0),
        ],
        out,
    )
}

/// Evaluates `map` on `inputs` instead of `map.inputs`.
fn launch_map_with_inputs(
    ctx: &mut LaunchContext<'_>,
    dtype: Dtype,
    map: &Map<'_>,
    mut inputs: [MapInput; 3],
    out: Matrix,
) -> Result<()> {
    let ((rows, cols), output_count) = (map.shape, map.out_shape.0 * map.out_shape.1);
    // The kernel reduces along rows, so a column reduction runs on the transpose.
    let is_transposed = map.out_shape.0 < rows && map.out_shape.1 > 1;
    if is_transposed {
        inputs.iter_mut().for_each(|input| input.matrix = input.matrix.transposed());
    }

    let len = rows * cols / output_count;
    // If adjacent outputs read adjacent elements, small groups let a warp coalesce loads across outputs.
    let group_size = if inputs[0].matrix.row_stride == 1 && output_count >= 256 {
        choose_group_size(len).min(8)
    } else {
        choose_group_size(len)
    };
    let max_splits = (MAX_THREADS_PER_SM * ctx.sm_count()).div_ceil(output_count * group_size);
    let num_splits = if len <= TARGET_ELEMENTS_PER_THREAD * group_size {
        1
    } else {
        (2 * len / (TARGET_ELEMENTS_PER_THREAD * group_size))
            .min(max_splits)
            .min(TARGET_ELEMENTS_PER_THREAD * group_size)
    };
    let split_size = len.div_ceil(num_splits);
    let num_splits = len.div_ceil(split_size);
    let partials =
        (num_splits > 1).then(|| ctx.allocate_matrix((num_splits, output_count), Dtype::F64)).transpose()?;
    let args = MapArgs {
        inputs,
        formula: map.formula as usize,
        scale: map.scale,
        cols: if is_transposed { rows } else { cols },
        output_count,
        reduction_len: len,
        split_size,
        group_size,
        reduces_max: (map.reduce_op == ReduceOp::Max).into(),
        accumulate: (map.accumulate && num_splits == 1).into(),
        out: partials.unwrap_or(out).to_output_buffer(),
        // A split's maximum may be minus infinity, so its flags are discarded, and only the final result is checked.
        error_flags: if num_splits > 1 {
            ctx.stage_slice(&[ErrorFlags::default()])?
        } else {
            ctx.get_error_flags()
        },
    };
    ctx.launch_kernel(
        Module::Elementwise(dtype),
        c"map_elements",
        LaunchConfig::for_groups(output_count, group_size).with_grid_yz(num_splits, 1),
        &args,
    )?;
    partials.map_or(Ok(()), |partials| {
        let copy = Map::copy(partials.view(), partials.shape());
        launch_map(
            ctx,
            &Map {
                out_shape: (1, output_count),
                reduce_op: map.reduce_op,
                accumulate: map.accumulate,
                ..copy
            },
            out,
        )
    })
}

fn bind_input(ctx: &mut LaunchContext<'_>, input: Input<'_>, current: Matrix) -> Result<MapInput> {
    let (kind, matrix) = match input {
        Input::Constant(constant) => return Ok(MapInput::from_constant(constant)),
        Input::Matrix(view) => (InputKind::Matrix, ctx.stage_matrix(view)?.to_broadcast()),
        Input::Indices(indices) => (
            InputKind::Matrix,
            Matrix::new(ctx.stage_slice(indices)?, (indices.len(), 1), ElementType::U32).to_broadcast(),
        ),
        Input::Columns => (InputKind::Offset, Matrix { col_stride: 1, ..Matrix::default() }),
        Input::Noise(key) => {
            (InputKind::Noise, Matrix { data: ctx.stage_slice(&[derive_noise_seed(key)])?, ..current })
        }
        Input::Current => (InputKind::Matrix, current),
    };
    Ok(MapInput { kind, matrix, constant: 0.0 })
}

mirror_struct! {
    struct StepParams { learning_rate: f64, epsilon: f64, decay: f64 }
}

mirror_struct! {
    struct ParameterArgs {
        weights: DevicePtr,
        moments: [DevicePtr; 2],
        gradient: DevicePtr,
        len: usize,
        moment_factors: [f64; 2],
        gradient_factors: [f64; 2],
        l2_penalty: f64,
        step_params: DevicePtr,
    }
}

mirror_struct! {
    struct OptimizerArgs {
        first_blocks: [usize; PARAMETERS_PER_LAUNCH],
        parameters: [ParameterArgs; PARAMETERS_PER_LAUNCH],
        error_flags: DevicePtr,
    }
}

fn bind_parameter<'a>(ctx: &mut LaunchContext<'a>, update: ParameterUpdate<'a>) -> Result<ParameterArgs> {
    let ParameterUpdate { step, weights, moments } = update;
    let weights = ctx.bind_output(weights, true)?;
    let [first_moment, second_moment] = moments.map(|moment| ctx.bind_output(moment, true));
    let (second_moment, moment_factors, gradient_factors) = match step.rule {
        OptimizerRule::Sgd { momentum } => (DevicePtr::default(), [momentum, 0.0], [1.0, 0.0]),
        OptimizerRule::Adam { betas, .. } => (second_moment?.data, betas, betas.map(|beta| 1.0 - beta)),
    };
    let [learning_rate, epsilon] = step.compute_rate_and_epsilon();
    Ok(ParameterArgs {
        weights: weights.data,
        moments: [first_moment?.data, second_moment],
        gradient: ctx.stage_matrix(step.gradient)?.data,
        len: weights.rows,
        moment_factors,
        gradient_factors,
        l2_penalty: step.l2_penalty,
        step_params: ctx.stage_slice(&[StepParams {
            learning_rate,
            epsilon,
            decay: step.rate_and_step[0] * step.weight_decay,
        }])?,
    })
}

pub(super) fn launch_optimizer_steps<'a, 'u: 'a>(
    ctx: &mut LaunchContext<'a>,
    updates: impl Iterator<Item = ParameterUpdate<'u>>,
) -> Result<()> {
    let mut updates = updates.peekable();
    while let Some(dtype) = updates.peek().map(|update| update.weights.dtype()) {
        let mut args = OptimizerArgs { error_flags: ctx.get_error_flags(), ..OptimizerArgs::default() };
        let mut block_count = 0;
        for (first_block, parameter) in args.first_blocks.iter_mut().zip(&mut args.parameters) {
            *first_block = block_count;
            if let Some(update) = updates.next() {
                *parameter = bind_parameter(ctx, update)?;
                block_count += parameter.len.div_ceil(WEIGHTS_PER_BLOCK);
            }
        }
        let config = LaunchConfig::for_blocks(block_count);
        ctx.launch_kernel(Module::Elementwise(dtype), c"step_optimizer", config, &args)?;
    }
    Ok(())
}

mirror_struct! {
    struct RowIndexArgs {
        source: DevicePtr,
        destination: DevicePtr,
        rows: DevicePtr,
        order: DevicePtr,
        row_count: usize,
        cols: usize,
        error_flags: DevicePtr,
    }
}

fn prepare_row_indexing(
    ctx: &mut LaunchContext<'_>,
    x: View<'_>,
    rows: &[u32],
    out: Matrix,
) -> Result<(LaunchConfig, RowIndexArgs)> {
    let (source, row_count, cols) = (ctx.stage_matrix(x)?.data, rows.len(), x.cols());
    let args = RowIndexArgs {
        source,
        destination: out.data,
        rows: ctx.stage_slice(rows)?,
        row_count,
        cols,
        error_flags: ctx.get_error_flags(),
        ..RowIndexArgs::default()
    };
    Ok((LaunchConfig::for_groups(row_count, cols), args))
}

pub(super) fn launch_gather(
    ctx: &mut LaunchContext<'_>,
    x: View<'_>,
    rows: &[u32],
    out: Matrix,
) -> Result<()> {
    let (config, args) = prepare_row_indexing(ctx, x, rows, out)?;
    ctx.launch_kernel(Module::Elementwise(x.dtype()), c"gather_rows", config, &args)
}

pub(super) fn launch_scatter(
    ctx: &mut LaunchContext<'_>,
    x: View<'_>,
    rows: &[u32],
    out: Matrix,
) -> Result<()> {
    let (config, args) = prepare_row_indexing(ctx, x, rows, out)?;
    let order = ctx.stage_slice(&argsort_stable(rows))?;
    ctx.launch_kernel(
        Module::Elementwise(x.dtype()),
        c"scatter_rows",
        config,
        &RowIndexArgs { order, ..args },
    )
}

/// The indices that sort `keys` in ascending order. Equal keys keep their order.
pub(super) fn argsort_stable(keys: &[u32]) -> Vec<u32> {
    let mut pairs: Vec<u64> =
        keys.iter().zip(0u64..).map(|(&key, index)| u64::from(key) << 32 | index).collect();
    pairs.sort_unstable();
    pairs.into_iter().map(|pair| pair as u32).collect()
}
