//! Launches `kernels/gemm/matmul.cu`.

use super::cost_tile::{CostKernelKind, CostTiling, K_TILE_BYTES, pad_to_tile};
use super::driver::{BLOCK_THREADS, DevicePtr, LaunchConfig, LaunchContext, count_bytes};
use super::elementwise;
use super::matrix::{ElementType, Matrix};
use super::mirror::TypeLayout;
use super::modules::Module;
use crate::array::{Dtype, Operand, Precision};
use crate::backend::{Matmul, Rhs};
use crate::error::Result;

/// `DIRECT_TILE` and `DIRECT_STEP` in `kernels/gemm/direct.cuh`.
const DIRECT_TILE: usize = 32;
const DIRECT_STEP: usize = 16;
/// With more steps of one warp's tile, converting the operands for each tile takes longer than a launch to pack them.
const MAX_DIRECT_STEPS_PER_SM: usize = 100;
/// Splitting shorter sums would save less time than the launch of `reduce_splits` takes.
const MIN_DIRECT_STEPS_TO_SPLIT: usize = 40;
const MIN_K_TILES_PER_SPLIT: usize = 16;
/// Spare blocks of another launch sum the rows of `a`, if they are no longer than this.
const MAX_FUSED_ROW_LEN: usize = 4096;
const ROWS_PER_SUM_BLOCK: usize = 8;

pub(super) const EPILOGUE_LAYOUTS: &[TypeLayout] = &[MatmulArgs::LAYOUT];
pub(super) const LAYOUTS: &[TypeLayout] =
    &[RowSums::LAYOUT, PackOperand::LAYOUT, PackArgs::LAYOUT, DirectMatmulArgs::LAYOUT];

mirror_struct! {
    struct RowSums { out: DevicePtr, block_count: usize, error_flags: DevicePtr }
}

mirror_struct! {
    struct PackOperand { source: Matrix, packed: DevicePtr, block_count: usize }
}

mirror_struct! {
    struct PackArgs { row_sums: RowSums, operands: [PackOperand; 2] }
}

mirror_struct! {
    struct MatmulArgs {
        a: Matrix,
        b: Matrix,
        out: DevicePtr,
        bias: DevicePtr,
        mask: DevicePtr,
        accumulate: usize,
        relu: usize,
        num_splits: usize,
        split_size: usize,
        partials: DevicePtr,
        error_flags: DevicePtr,
    }
}

mirror_struct! {
    struct DirectMatmulArgs { matmul: MatmulArgs, row_sums: RowSums, is_b_packed: usize, warps_per_tile: usize }
}

/// The elements along `k` in one k-tile.
fn get_block_k(precision: Precision) -> usize {
    match precision {
        Precision::F32 | Precision::F64 => 8,
        Precision::Tf32 => 16,
        Precision::Bf16 | Precision::F16 => 32,
    }
}

pub(super) fn count_packed_bytes((rows, k): (usize, usize), precision: Precision) -> usize {
    (pad_to_tile(rows) / 16 * K_TILE_BYTES).saturating_mul(k.div_ceil(get_block_k(precision)))
}

impl PackOperand {
    fn new(source: Matrix, packed: DevicePtr, precision: Precision) -> Self {
        Self {
            source,
            packed,
            block_count: count_packed_bytes(source.shape(), precision) / (4 * K_TILE_BYTES),
        }
    }
}

fn launch_packing(ctx: &mut LaunchContext<'_>, args: PackArgs, precision: Precision) -> Result<()> {
    let [a, b] = args.operands;
    let config = LaunchConfig::for_blocks(args.row_sums.block_count + a.block_count + b.block_count)
        .with_min_shared_bytes(BLOCK_THREADS * size_of::<f64>());
    ctx.launch_kernel(Module::Matmul(precision), c"pack_operands", config, &args)
}

pub(super) fn pack_rhs(
    ctx: &mut LaunchContext<'_>,
    b: Operand<'_>,
    precision: Precision,
    packed: DevicePtr,
) -> Result<()> {
    let b = PackOperand::new(ctx.stage_matrix(b)?.transposed(), packed, precision);
    launch_packing(ctx, PackArgs { operands: [b, PackOperand::default()], ..PackArgs::default() }, precision)
}

enum MatmulKernel {
    /// Unpacked operands, in tiles of one warp or of a block's four.
    Direct { warps_per_tile: usize },
    /// Packed operands, in square tiles.
    Packed { block_size: usize },
}

/// The partition of a matrix multiplication into blocks.
struct MatmulTiling {
    kernel: MatmulKernel,
    /// The blocks of each split.
    block_count: usize,
    /// The elements along `k` in each split.
    split_size: usize,
}

impl MatmulTiling {
    /// If there are few tiles, the warps of a block share each tile, and then long sums are split among blocks.
    fn for_direct_kernel([rows, k, cols]: [usize; 3], sm_count: usize) -> Option<Self> {
        let (tile_count, step_count) = (count_tiles((rows, cols), DIRECT_TILE), k.div_ceil(DIRECT_STEP));
        if tile_count.saturating_mul(step_count) > MAX_DIRECT_STEPS_PER_SM * sm_count {
            return None;
        }
        let warps_per_tile = if step_count > 1 && tile_count <= 3 * sm_count { 4 } else { 1 };
        let block_count = (tile_count * warps_per_tile).div_ceil(4);
        let max_splits = if step_count < MIN_DIRECT_STEPS_TO_SPLIT {
            1
        } else {
            (3 * sm_count / block_count).clamp(1, step_count / 8)
        };
        Some(Self {
            kernel: MatmulKernel::Direct { warps_per_tile },
            block_count,
            split_size: k.div_ceil(max_splits).next_multiple_of(warps_per_tile * DIRECT_STEP),
        })
    }

    /// Uses 128 × 128 tiles if there are at least 1.5 per SM. With few tiles, it splits `k` to reach the blocks that an
    /// SM can hold.
    fn for_packed_kernel([rows, k, cols]: [usize; 3], precision: Precision, sm_count: usize) -> Self {
        let is_large = precision != Precision::F64
            && rows.min(cols) > 64
            && 2 * count_tiles((rows, cols), 128) >= 3 * sm_count;
        let (block_size, blocks_per_sm) = if is_large { (128, 2) } else { (64, 3) };
        let (block_count, block_k) = (count_tiles((rows, cols), block_size), get_block_k(precision));
        let max_splits =
            (blocks_per_sm * sm_count / block_count).min(k.div_ceil(block_k) / MIN_K_TILES_PER_SPLIT);
        Self {
            kernel: MatmulKernel::Packed { block_size },
            block_count,
            split_size: k.div_ceil(max_splits.max(1)).next_multiple_of(block_k),
        }
    }
}

fn count_tiles((rows, cols): (usize, usize), tile_size: usize) -> usize {
    rows.div_ceil(tile_size) * cols.div_ceil(tile_size)
}

pub(super) fn launch_matmul(
    ctx: &mut LaunchContext<'_>,
    matmul: &Matmul<'_>,
    out: Matrix,
    row_sums: Option<Matrix>,
) -> Result<()> {
    let ([rows, k, cols], precision) = (matmul.get_dimensions(), matmul.precision);
    let (module, element_type) = (Module::Matmul(precision), ElementType::from(precision.dtype()));
    let a = ctx.stage_matrix(matmul.a)?;
    let (b, is_b_packed) = match matmul.b {
        Rhs::Plain(b) => (ctx.stage_matrix(b)?.transposed(), false),
        Rhs::Packed(b) => (Matrix::new(ctx.stage_matrix(b.data.view())?.data, (cols, k), element_type), true),
    };
    let allows_direct = [a.element_type, b.element_type] == [element_type; 2];
    let MatmulTiling { kernel, block_count, split_size } =
        MatmulTiling::for_direct_kernel([rows, k, cols], ctx.sm_count())
            .filter(|_| allows_direct)
            .unwrap_or_else(|| MatmulTiling::for_packed_kernel([rows, k, cols], precision, ctx.sm_count()));
    let num_splits = k.div_ceil(split_size);
    let partials = (num_splits > 1).then(|| {
        ctx.allocate_scratch(count_bytes((num_splits * rows, cols.next_multiple_of(4)), precision.dtype()))
    });
    let [bias, mask] = [matmul.bias, matmul.mask]
        .map(|view| view.map_or(Ok(Matrix::default()), |view| ctx.stage_matrix(view)));
    let mut args = MatmulArgs {
        a,
        b,
        out: out.data,
        bias: bias?.data,
        mask: mask?.data,
        accumulate: matmul.accumulate.into(),
        relu: matmul.relu.into(),
        num_splits,
        split_size,
        partials: partials.transpose()?.unwrap_or_default(),
        error_flags: ctx.get_error_flags(),
    };
    let row_sums = match row_sums {
        Some(sums) if k <= MAX_FUSED_ROW_LEN && [a.element_type, sums.element_type] == [element_type; 2] => {
            RowSums {
                out: sums.data,
                block_count: rows.div_ceil(ROWS_PER_SUM_BLOCK),
                error_flags: args.error_flags,
            }
        }
        Some(sums) => elementwise::sum_rows(ctx, a, sums).map(|()| RowSums::default())?,
        None => RowSums::default(),
    };
    let build_config = |block_count, shared_bytes| {
        LaunchConfig::for_blocks(block_count).with_grid_yz(num_splits, 1).with_min_shared_bytes(shared_bytes)
    };
    match kernel {
        MatmulKernel::Direct { warps_per_tile } => {
            let shared_bytes = count_bytes((4 * DIRECT_TILE, DIRECT_TILE + 4), precision.dtype());
            ctx.launch_kernel(
                module,
                c"matmul_direct",
                build_config(row_sums.block_count + block_count, shared_bytes),
                &DirectMatmulArgs { matmul: args, row_sums, is_b_packed: is_b_packed.into(), warps_per_tile },
            )?;
        }
        MatmulKernel::Packed { block_size } => {
            let mut operands = [PackOperand::default(); 2];
            let unpacked_count = if is_b_packed { 1 } else { 2 };
            for (operand, matrix) in operands.iter_mut().zip([&mut args.a, &mut args.b]).take(unpacked_count)
            {
                let packed = ctx.allocate_scratch(count_packed_bytes(matrix.shape(), precision))?;
                (*operand, matrix.data) = (PackOperand::new(*matrix, packed, precision), packed);
            }
            launch_packing(ctx, PackArgs { row_sums, operands }, precision)?;
            // The 128 x 128 tile has the shared memory of an f32 cost tile.
            let large_tile = CostTiling { dtype: Dtype::F32, kind: CostKernelKind::TensorCore };
            let (name, shared_bytes) = match block_size {
                128 => (c"matmul_128x128", large_tile.get_shared_bytes(ctx.architecture())),
                _ => (c"matmul_64x64", 6 * (64 + 64) / 16 * K_TILE_BYTES),
            };
            ctx.launch_kernel(module, name, build_config(block_count, shared_bytes), &args)?;
        }
    }
    if num_splits > 1 {
        ctx.launch_kernel(module, c"reduce_splits", LaunchConfig::for_groups(rows, cols.div_ceil(4)), &args)?;
    }
    Ok(())
}
