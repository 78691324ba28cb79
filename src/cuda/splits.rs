//! The number of splits of a tiled reduction. Each of `row_block_count` row blocks reduces `tile_count` tiles, and each
//! split of those is one block's work.

use std::ops::RangeInclusive;

/// For a team, whose blocks take the splits in turn: the candidate that leaves the busiest block the fewest tiles,
/// counting one more for merging each split. It is 1 if there is no candidate.
pub(super) fn choose_team_splits(
    candidates: RangeInclusive<usize>,
    (row_block_count, tile_count): (usize, usize),
    team_size: usize,
) -> usize {
    candidates
        .min_by_key(|&splits| {
            (row_block_count * splits).div_ceil(team_size) * (tile_count.div_ceil(splits) + 1)
        })
        .unwrap_or(1)
}

/// For a grid: the fewest splits that are no longer than `target_splits` of them would be. None is empty.
pub(super) fn choose_grid_splits(target_splits: usize, tile_count: usize) -> usize {
    tile_count.div_ceil(tile_count.div_ceil(target_splits))
}
