//! Passes over dense rows of the Gibbs kernel `K = 2^(score - row_max)`, either streamed or stored.
//!
//! A block of rows is read twice while it is in cache: for its row sums `K v`, and for its term `Kᵀ u` of the column
//! sums.

use std::ops::Range;

use super::accumulator::{ChunkAccumulator, get_sum_floor};
use super::cost_tiles::{CostTiles, MAX_BLOCK_ROWS};
use super::quantisation::{decode_panel, encode_panels};
use super::row_ops::{MAX_LANE_TERMS, exponentiate_and_prefetch};
use crate::cpu::partition::split_range;
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, lane_count, log2, vectorised};
use crate::error::Result;

/// The number of rows that share each load of `v` and of the column sums.
pub(super) const ROW_GROUP: usize = 4;

/// The layout of a stored dense kernel.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DenseLayout {
    /// Whether entries take 16 bits. Only an f32 kernel can be quantised.
    pub is_quantised: bool,
    /// If the kernel exceeds its budget, the rows that each chunk of a streamed pass stores. It recomputes the others.
    pub rows_per_chunk: Option<usize>,
}

impl DenseLayout {
    /// The elements that a stored row of `padded_cols` entries takes.
    pub fn get_row_len(self, padded_cols: usize) -> usize {
        padded_cols >> usize::from(self.is_quantised)
    }
}

/// The leading rows of one chunk of a stored kernel, and the maximum scores of all its rows.
pub(super) struct StoredRows<'k, T> {
    pub layout: DenseLayout,
    pub kernel: &'k mut [T],
    pub row_maxes: &'k mut [f64],
}

impl<T: Float> StoredRows<'_, T> {
    /// Accumulates the chunk's rows. The stored ones are first rebuilt if `recomputes_kernel`.
    pub fn run_pass<I: Simd>(
        self,
        accumulator: &mut ChunkAccumulator<'_, I, T>,
        tiles: &CostTiles<'_, I, T>,
        (scoring, v): ((&[T], f64), &[T]),
        recomputes_kernel: bool,
    ) -> Result<()> {
        let Range { start, end } = accumulator.rows;
        let stored_count = (self.kernel.len() / self.layout.get_row_len(v.len())).min(end - start);
        let (stored_maxes, streamed_maxes) = self.row_maxes.split_at_mut(stored_count);
        let stored = StoredRows { row_maxes: stored_maxes, ..self };
        match (recomputes_kernel, stored.layout.is_quantised) {
            (true, false) => {
                run_streamed_pass(
                    accumulator,
                    tiles,
                    (scoring, v),
                    (start, stored.row_maxes),
                    KernelOutput::Exact(stored.kernel),
                )?;
            }
            (true, true) => {
                let output = KernelOutput::Quantised(stored.kernel);
                run_streamed_pass(accumulator, tiles, (scoring, v), (start, stored.row_maxes), output)?;
            }
            (false, true) if const { size_of::<T>() == 4 } => {
                run_stored_pass::<I, T, true>(tiles.simd, accumulator, stored, v)
            }
            (false, _) => run_stored_pass::<I, T, false>(tiles.simd, accumulator, stored, v),
        }
        run_streamed_pass(
            accumulator,
            tiles,
            (scoring, v),
            (start + stored_count, streamed_maxes),
            KernelOutput::Discarded,
        )
    }
}

/// Where a streamed pass leaves its rows of `K`.
pub(super) enum KernelOutput<'k, T> {
    Discarded,
    Exact(&'k mut [T]),
    Quantised(&'k mut [T]),
}

/// Computes and accumulates a row of `K` for each of `stored_maxes`, from `first_row` on, and writes its maximum there.
pub(super) fn run_streamed_pass<I: Simd, T: Float>(
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    tiles: &CostTiles<'_, I, T>,
    (scoring, v): ((&[T], f64), &[T]),
    (first_row, stored_maxes): (usize, &mut [f64]),
    output: KernelOutput<'_, T>,
) -> Result<()> {
    if stored_maxes.is_empty() {
        return Ok(());
    }
    let (simd, rows) = (tiles.simd, first_row..first_row + stored_maxes.len());
    let (exact, mut quantised) = match output {
        KernelOutput::Discarded => (None, None),
        KernelOutput::Exact(kernel) => (Some(kernel), None),
        KernelOutput::Quantised(words) => (None, Some(words)),
    };
    let is_stored = exact.is_some();
    tiles.scan_scores_into(rows, scoring, exact, &mut |block, scores, row_maxes| {
        let offset = block.start - first_row;
        stored_maxes[offset..][..block.len()].copy_from_slice(row_maxes);
        // The exponentials leave the memory system idle, so they overlap with fetching what is read or written next.
        let next_rows = match (tiles.get_stored_rows(block.end), &quantised) {
            (Some(stored_tiles), _) => stored_tiles.as_ptr(),
            (None, Some(words)) => words[offset * v.len() / 2..].as_ptr(),
            (None, None) if is_stored => scores.as_ptr_range().end,
            (None, None) => scores.as_ptr(),
        };
        accumulate_scores(simd, accumulator, block, (scores, row_maxes), (v, next_rows));
        if let Some(words) = &mut quantised {
            vectorised!(simd, encode_panels::<I, T>(simd, scores, &mut words[offset * v.len() / 2..]));
        }
        Ok(())
    })
}

/// Replaces a block's scores by `K`, and accumulates it. It prefetches as many elements from `next_rows` on.
pub(super) fn accumulate_scores<I: Simd, T: Float>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    block: Range<usize>,
    (scores, row_maxes): (&mut [T], &[f64]),
    (v, next_rows): (&[T], *const T),
) {
    vectorised!(simd, {
        for (r, (row, &row_max)) in scores.chunks_exact_mut(v.len()).zip(row_maxes).enumerate() {
            accumulator.row_max[r] = row_max;
            let next_row = next_rows.wrapping_add(r * v.len());
            (accumulator.row_sum[r], accumulator.row_entropy[r]) = match accumulator.needs_cost {
                true => exponentiate_and_prefetch::<I, T, true>(simd, row, (row_max, v), next_row),
                false => exponentiate_and_prefetch::<I, T, false>(simd, row, (row_max, v), next_row),
            };
        }
        accumulate_block::<I, T, false>(simd, accumulator, block, scores, v.len());
    });
}

/// Accumulates a chunk's stored rows: two multiply-adds for each entry, and no exponential. A block is about 16 KiB, so
/// that its second read hits the L1 cache.
fn run_stored_pass<I: Simd, T: Float, const QUANTISED: bool>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    rows: StoredRows<'_, T>,
    v: &[T],
) {
    let (row_len, first_row) = (rows.layout.get_row_len(v.len()), accumulator.rows.start);
    let block_rows =
        ((16 << 10) / (row_len * size_of::<T>())).clamp(ROW_GROUP, MAX_BLOCK_ROWS) / ROW_GROUP * ROW_GROUP;
    let kernel = &rows.kernel[..rows.row_maxes.len() * row_len];
    let stored = kernel.chunks(block_rows * row_len).zip(rows.row_maxes.chunks(block_rows));
    vectorised!(simd, {
        for (block, (kernel, row_maxes)) in
            split_range(first_row..first_row + rows.row_maxes.len(), block_rows).zip(stored)
        {
            accumulator.row_max[..row_maxes.len()].copy_from_slice(row_maxes);
            for (index, rows) in kernel.chunks(ROW_GROUP * row_len).enumerate() {
                accumulator.row_sum.as_chunks_mut().0[index] =
                    compute_row_sums::<I, T, QUANTISED, false>(simd, rows, v);
                if !QUANTISED && accumulator.needs_cost {
                    accumulator.row_entropy.as_chunks_mut().0[index] =
                        compute_row_sums::<I, T, false, true>(simd, rows, v);
                }
            }
            accumulate_block::<I, T, QUANTISED>(simd, accumulator, block, kernel, v.len());
        }
    });
}

/// Splits `rows` into slices of `row_len`. If there are fewer than [`ROW_GROUP`], the last is duplicated.
#[inline(always)]
pub(super) fn split_row_group<T>(rows: &[T], row_len: usize) -> [&[T]; ROW_GROUP] {
    std::array::from_fn(|r| &rows[(r * row_len).min(rows.len() - row_len)..][..row_len])
}

/// The two segments of a panel of `row`.
///
/// # Safety
/// `row` must hold more than `panel` panels.
#[inline(always)]
unsafe fn read_panel<I: Simd, T: Float, const QUANTISED: bool>(
    simd: I,
    row: &[T],
    panel: usize,
) -> [SimdVector<I, T>; 2] {
    let (row, lanes) = (row.as_ptr(), lane_count::<I, T>());
    // SAFETY: the caller guarantees the panel, which takes one vector if it is quantised and otherwise two.
    unsafe {
        match QUANTISED {
            true => decode_panel::<I, T>(simd, Vector::read(simd, row.add(panel * lanes))),
            false => [
                Vector::read(simd, row.add(2 * panel * lanes)),
                Vector::read(simd, row.add((2 * panel + 1) * lanes)),
            ],
        }
    }
}

/// `Σ K v` for a group of rows, or `Σ K v log2 K` if `WITH_ENTROPY`.
#[inline(always)]
fn compute_row_sums<I: Simd, T: Float, const QUANTISED: bool, const WITH_ENTROPY: bool>(
    simd: I,
    rows: &[T],
    v: &[T],
) -> [f64; ROW_GROUP] {
    let (rows, lanes) = (split_row_group(rows, v.len() >> usize::from(QUANTISED)), lane_count::<I, T>());
    let mut out = [0.0; ROW_GROUP];
    for (block_index, v) in v.chunks(2 * lanes * MAX_LANE_TERMS).enumerate() {
        let mut sums = [[
            simd.splat_as::<T>(if block_index == 0 { get_sum_floor::<T>().to_f64() } else { 0.0 }),
            simd.splat_as::<T>(0.0),
        ]; ROW_GROUP];
        for (panel, v) in (block_index * MAX_LANE_TERMS..).zip(v.chunks_exact(2 * lanes)) {
            for r in 0..ROW_GROUP {
                // SAFETY: `chunks_exact` keeps the panel inside `v`, and `split_row_group` sliced each row to as many
                // entries as `v` has.
                let kernels = unsafe { read_panel::<I, T, QUANTISED>(simd, rows[r], panel) };
                for half in 0..2 {
                    let term = if WITH_ENTROPY { kernels[half] * log2(kernels[half]) } else { kernels[half] };
                    sums[r][half] = simd.load(&v[half * lanes..]).mul_add(term, sums[r][half]);
                }
            }
        }
        for (out, [left, right]) in out.iter_mut().zip(sums) {
            *out += (left + right).reduce_sum().to_f64();
        }
    }
    out
}

/// Computes the scalings `u` of a block whose row sums are set, and adds its rows to the column sums.
#[inline(always)]
pub(super) fn accumulate_block<I: Simd, T: Float, const QUANTISED: bool>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    block: Range<usize>,
    kernel: &[T],
    padded_cols: usize,
) {
    accumulator.compute_row_scalings(block.clone());
    // Zero the scalings of the duplicated rows that pad the last group.
    for r in block.len()..block.len().next_multiple_of(ROW_GROUP) {
        (accumulator.u[r], accumulator.w[r]) = (T::zeroed(), T::zeroed());
    }
    let factors = accumulator.u.as_chunks().0.iter().zip(accumulator.w.as_chunks().0);
    let row_len = padded_cols >> usize::from(QUANTISED);
    for (rows, (&u, &w)) in kernel.chunks(ROW_GROUP * row_len).zip(factors) {
        let (rows, sums) = (split_row_group(rows, row_len), &mut *accumulator.column_sums);
        match sums.len() > padded_cols {
            true => add_to_column_sums::<I, T, QUANTISED, true>(simd, rows, [u, w], sums),
            false => add_to_column_sums::<I, T, QUANTISED, false>(simd, rows, [u, w], sums),
        }
    }
    accumulator.record_added_rows(block.len());
}

/// Adds `u K` to the first half of `sums` and, if `WITH_SQUARES`, `w K²` to the second. `rows` must have equal lengths.
#[inline(always)]
pub(super) fn add_to_column_sums<I: Simd, T: Float, const QUANTISED: bool, const WITH_SQUARES: bool>(
    simd: I,
    rows: [&[T]; ROW_GROUP],
    [u, w]: [[T; ROW_GROUP]; 2],
    sums: &mut [T],
) {
    let (padded_cols, lanes) = (rows[0].len() << usize::from(QUANTISED), lane_count::<I, T>());
    let (sums, squares) = sums.split_at_mut(padded_cols);
    for (panel, sums) in sums.chunks_exact_mut(2 * lanes).enumerate() {
        let squares = if WITH_SQUARES { &mut squares[2 * panel * lanes..][..2 * lanes] } else { &mut [] };
        let mut sum = [simd.load(sums), simd.load(&sums[lanes..])];
        let mut square = if WITH_SQUARES { [simd.load(squares), simd.load(&squares[lanes..])] } else { sum };
        for r in 0..ROW_GROUP {
            // SAFETY: `split_at_mut` cut `sums` to the entries of `rows[0]`, and every caller passes rows of equal
            // length from `split_row_group`.
            let kernels = unsafe { read_panel::<I, T, QUANTISED>(simd, rows[r], panel) };
            for half in 0..2 {
                sum[half] = simd.splat(u[r]).mul_add(kernels[half], sum[half]);
                if WITH_SQUARES {
                    square[half] = (simd.splat(w[r]) * kernels[half]).mul_add(kernels[half], square[half]);
                }
            }
        }
        for half in 0..2 {
            sum[half].store(&mut sums[half * lanes..]);
            if WITH_SQUARES {
                square[half].store(&mut squares[half * lanes..]);
            }
        }
    }
}
