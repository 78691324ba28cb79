//! The tile shapes and packed sizes of `kernels/sinkhorn/cost_tile.cuh` and `kernels/gemm/formats.cuh`.

use super::matrix::PairwiseOp;
use super::mirror::TypeLayout;
use super::splits::choose_grid_splits;
use crate::array::Dtype;

/// Asserts `CostTiling::get_shared_bytes` in the kernels, for each kind, type and architecture.
macro_rules! mirror_shared_bytes {
    ($($architecture:literal),*) => {
        &[$(
            mirror_shared_bytes!(TensorCore, F32, "TENSOR_CORE, float", $architecture),
            mirror_shared_bytes!(TensorCore, F64, "TENSOR_CORE, double", $architecture),
            mirror_shared_bytes!(Simt, F32, "SIMT, float", $architecture),
            mirror_shared_bytes!(CostMatrix, F32, "COST_MATRIX, float", $architecture),
        )*]
    };
    ($kind:ident, $dtype:ident, $arguments:literal, $architecture:literal) => {
        TypeLayout::Enum {
            name: concat!("CostTileMemory<", $arguments, ", ", $architecture, ">"),
            variants: &[(
                "Bytes",
                CostTiling { dtype: Dtype::$dtype, kind: CostKernelKind::$kind }.get_shared_bytes($architecture),
            )],
        }
    };
}

pub(super) const LAYOUTS: &[TypeLayout] = mirror_shared_bytes!(75, 80, 86, 89, 90, 100, 103, 120);

/// The size of a k-tile: 16 rows of a packed operand by 64 bytes of the reduction dimension.
pub(super) const K_TILE_BYTES: usize = 1024;

/// Packed operands and their vectors are padded to a multiple of 128 rows.
pub(super) fn pad_to_tile(len: usize) -> usize {
    len.next_multiple_of(128)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum CostKernelKind {
    TensorCore,
    /// Scalar multiply-adds.
    Simt,
    CostMatrix,
}

/// How cost tiles are computed. Each value is a separately compiled module.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CostTiling {
    pub dtype: Dtype,
    pub kind: CostKernelKind,
}

impl CostTiling {
    pub const BLOCK_M: usize = 128;

    /// Up to `dimension = 4`, the multiply-adds overlap the exponentials, and tensor cores would gain nothing.
    pub fn for_points(dtype: Dtype, pairwise_op: PairwiseOp, dimension: usize) -> Self {
        let uses_tensor_cores = pairwise_op == PairwiseOp::DotProduct && dimension > 4;
        Self {
            dtype,
            kind: if uses_tensor_cores { CostKernelKind::TensorCore } else { CostKernelKind::Simt },
        }
    }

    pub fn get_block_n(self) -> usize {
        match (self.dtype, self.kind) {
            (Dtype::F32, CostKernelKind::TensorCore) => 128,
            (Dtype::F32, CostKernelKind::Simt) => 64,
            _ => 32,
        }
    }

    /// `CostTile::SHARED_BYTES`.
    pub const fn get_shared_bytes(self, architecture: i32) -> usize {
        match (self.kind, self.dtype, architecture) {
            (CostKernelKind::TensorCore, Dtype::F32, 90) => 96 << 10,
            (CostKernelKind::TensorCore, Dtype::F32, 80 | 100..110) => 64 << 10,
            (CostKernelKind::TensorCore, Dtype::F32, _) => 32 << 10,
            (CostKernelKind::TensorCore, Dtype::F64, _) => 40 << 10,
            (CostKernelKind::Simt, ..) => 256,
            (CostKernelKind::CostMatrix, ..) => 0,
        }
    }

    /// The bytes of a packed point cloud, and the number of threads that pack it.
    pub fn compute_packed_size(self, (point_count, dimension): (usize, usize)) -> (usize, usize) {
        if self.kind == CostKernelKind::TensorCore {
            let k_tile_count = (pad_to_tile(point_count) / 16)
                .saturating_mul(dimension.div_ceil(64 / self.dtype.size_in_bytes()));
            (k_tile_count.saturating_mul(K_TILE_BYTES), k_tile_count.saturating_mul(32))
        } else {
            let element_count = pad_to_tile(point_count).saturating_mul(dimension);
            (element_count.saturating_mul(self.dtype.size_in_bytes()), element_count)
        }
    }

    /// The number of column splits in a pass. It aims at 12 blocks per SM, so that a partial last wave costs little.
    /// Tensor-core tiles aim at 8 splits or more, so that the rows of concurrent blocks fit in the L2 cache.
    pub fn choose_num_splits(self, (row_count, column_count): (usize, usize), sm_count: usize) -> usize {
        let min_splits = if self.kind == CostKernelKind::TensorCore { 8 } else { 1 };
        let tile_count = column_count.div_ceil(self.get_block_n());
        let target_splits =
            (12 * sm_count).div_ceil(row_count.div_ceil(Self::BLOCK_M)).clamp(min_splits, 256);
        choose_grid_splits(target_splits, tile_count)
    }
}
