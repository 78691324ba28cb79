//! Launches `kernels/ops/labels.cu`.

use crate::cuda::driver::{DevicePtr, LaunchContext};
use crate::cuda::matrix::Matrix;
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::cuda::team::{TeamArgs, TeamKernel};
use crate::error::Result;

pub(in crate::cuda) const LAYOUTS: &[TypeLayout] = &[LabelEntry::LAYOUT, LabelArgs::LAYOUT];

/// The labels that each block sorts. Fewer would not pay for its share of the barriers.
const LABELS_PER_BLOCK: usize = 512;

mirror_struct! {
    struct LabelEntry { label: f64, index: usize }
}

mirror_struct! {
    pub(super) struct LabelArgs {
        team: TeamArgs,
        labels: [Matrix; 2],
        within: usize,
        block_n: usize,
        entries: DevicePtr,
        pub row_order: DevicePtr,
        pub column_order: DevicePtr,
        pub row_ranges: DevicePtr,
        pub row_supports: DevicePtr,
        error_flags: DevicePtr,
    }
}

/// Sorts both sides by label, for tiles of `block_n` columns. The outputs are valid until the call finishes.
pub(super) fn group_by_label(
    ctx: &mut LaunchContext<'_>,
    labels: [Matrix; 2],
    within: usize,
    block_n: usize,
) -> Result<LabelArgs> {
    let [n, m] = labels.map(|labels| labels.rows);
    let kernel = TeamKernel { module: Module::Labels, name: c"group_by_label", tile_bytes: 0 };
    let team = kernel.allocate_teams(ctx, (n + m).div_ceil(LABELS_PER_BLOCK), 1)?;
    let error_flags = ctx.get_error_flags();
    let (_, args) = ctx.allocate_arena(|allocator| {
        let entries = allocator.allocate_bytes(2 * (n + m) * size_of::<LabelEntry>());
        let [row_order, column_order, row_ranges, row_supports] = [n, m, 2 * m.div_ceil(block_n), 4 * n]
            .map(|len| allocator.allocate_bytes(len * size_of::<u32>()));
        LabelArgs {
            team,
            labels,
            within,
            block_n,
            entries,
            row_order,
            column_order,
            row_ranges,
            row_supports,
            error_flags,
        }
    })?;
    kernel.launch(ctx, team, &args).map(|()| args)
}
