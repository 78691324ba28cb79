//! Launches `kernels/sinkhorn/panel.cu`.
//!
//! Kernels that need whole rows get them a panel at a time, which bounds the memory.

use std::ops::Range;

use super::cost_tile::CostTiling;
use super::driver::{DevicePtr, LaunchConfig, LaunchContext};
use super::matrix::{Matrix, PairwiseOp};
use super::mirror::TypeLayout;
use super::modules::Module;
use super::points::PointCloudPair;
use crate::array::Dtype;
use crate::error::Result;

/// A panel's default size. For long rows it grows up to the maximum, to reach the row count that keeps every SM busy.
const DEFAULT_BYTES_PER_SM: usize = 2 << 20;
const MAX_BYTES_PER_SM: usize = 16 << 20;
const TARGET_ROWS_PER_SM: usize = 4;

pub(super) const LAYOUTS: &[TypeLayout] = &[PanelContent::LAYOUT, PanelParams::LAYOUT, PanelArgs::LAYOUT];

mirror_enum! {
    pub(super) enum PanelContent { Scores, LogProbabilities }
}

mirror_struct! {
    pub(super) struct PanelParams {
        pub x: Matrix,
        pub y: Matrix,
        pub pairwise_op: PairwiseOp,
        pub content: PanelContent,
        pub tile_scale: f64,
        pub row_bias: DevicePtr,
        pub row_scales: DevicePtr,
        pub column_bias: DevicePtr,
    }
}

mirror_struct! {
    struct PanelArgs {
        params: PanelParams,
        first_row: usize,
        row_count: usize,
        row_stride: usize,
        num_splits: usize,
        out: DevicePtr,
    }
}

impl PanelParams {
    /// `|x|² + |y|² - 2 x · y` of packed points, for a pair with a common centre.
    pub fn for_expanded_distances(pair: &PointCloudPair) -> Self {
        let [row_bias, column_bias] = pair.sides.map(|side| side.packed_squared_norms);
        let [x, y] = pair.sides.map(|side| side.to_packed_matrix());
        Self {
            x,
            y,
            pairwise_op: PairwiseOp::DotProduct,
            content: PanelContent::Scores,
            tile_scale: -2.0,
            row_bias,
            column_bias,
            ..Self::default()
        }
    }

    /// Writes `rows` to the start of `panel`, and returns the written rows.
    pub fn write_panel(
        self,
        ctx: &mut LaunchContext<'_>,
        tiling: CostTiling,
        rows: Range<usize>,
        panel: Matrix,
    ) -> Result<Matrix> {
        let covered_rows = rows.len() + rows.start % CostTiling::BLOCK_M;
        let num_splits = tiling.choose_num_splits((covered_rows, panel.cols), ctx.sm_count());
        let args = PanelArgs {
            params: self,
            first_row: rows.start,
            row_count: rows.len(),
            row_stride: panel.row_stride,
            num_splits,
            out: panel.data,
        };
        let config = LaunchConfig::for_blocks(covered_rows.div_ceil(CostTiling::BLOCK_M) * num_splits)
            .with_min_shared_bytes(tiling.get_shared_bytes(ctx.architecture()));
        ctx.launch_kernel(Module::Panel(tiling), c"write_panel", config, &args)?;
        Ok(panel.slice_rows(0..rows.len()))
    }
}

/// The partition of a matrix into panels of rows.
#[derive(Clone, Copy)]
pub(super) struct PanelLayout {
    shape: (usize, usize),
    dtype: Dtype,
    pub max_rows: usize,
}

impl PanelLayout {
    /// `extra_row_bytes` is the memory that the caller needs for each row, beyond the panel.
    pub fn new(ctx: &LaunchContext<'_>, shape: (usize, usize), dtype: Dtype, extra_row_bytes: usize) -> Self {
        let count_rows =
            |bytes: usize| bytes * ctx.sm_count() / (shape.1 * dtype.size_in_bytes() + extra_row_bytes);
        let row_limit = (TARGET_ROWS_PER_SM * ctx.sm_count())
            .clamp(count_rows(DEFAULT_BYTES_PER_SM), count_rows(MAX_BYTES_PER_SM));
        let max_rows = if row_limit > CostTiling::BLOCK_M {
            row_limit / CostTiling::BLOCK_M * CostTiling::BLOCK_M
        } else {
            row_limit.max(1)
        };
        Self { shape, dtype, max_rows: max_rows.min(shape.0) }
    }

    /// Allocates one panel, with a row stride that is a multiple of four.
    pub fn allocate_panel(self, ctx: &mut LaunchContext<'_>) -> Result<Matrix> {
        let padded = ctx.allocate_matrix((self.max_rows, self.shape.1.next_multiple_of(4)), self.dtype)?;
        Ok(Matrix { cols: self.shape.1, ..padded })
    }

    /// Calls `visit` with each panel's row range, in order. The calls reuse the same scratch memory.
    pub fn for_each_panel(
        self,
        ctx: &mut LaunchContext<'_>,
        mut visit: impl FnMut(&mut LaunchContext<'_>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        (0..self.shape.0).step_by(self.max_rows).try_for_each(|first_row| {
            ctx.poll_observer()?;
            ctx.with_scratch_scope(|ctx| visit(ctx, first_row..self.shape.0.min(first_row + self.max_rows)))
        })
    }
}
