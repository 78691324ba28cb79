//! The pass for at most 32 columns. A row would not fill the vectors, so the cost tiles are stored transposed, and each
//! SIMD lane holds one row. Row maxima and row sums then need no horizontal reductions.

use super::accumulator::{ChunkAccumulator, FLUSH_ROWS, get_sum_floor};
use super::cost_tiles::{CostTiles, MAX_BLOCK_ROWS};
use super::row_ops::prefetch_range;
use crate::cpu::partition::split_range;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, exp2_each, lane_count, vectorised};
use crate::error::Result;

/// With more columns than this, the row-major passes are faster.
const MAX_COLUMNS: usize = 32;

/// Stored cost tiles, as `[row block][column][row in block]`, padded with zero rows.
pub(super) struct NarrowTiles<'a, T> {
    tiles: ScratchBuffer<'a, T>,
    column_count: usize,
}

impl<'a, T: Float> NarrowTiles<'a, T> {
    /// `None` if there are more than [`MAX_COLUMNS`] columns, storage is disabled, or the allocation fails.
    pub fn new<I: Simd>(tiles: &CostTiles<'a, I, T>) -> Result<Option<Self>> {
        let column_count = tiles.column_order.len();
        let is_applicable = column_count <= MAX_COLUMNS && tiles.cpu.is_storage_enabled;
        let rows = tiles.row_count.next_multiple_of(MAX_BLOCK_ROWS);
        let Some(Ok(mut stored)) = is_applicable.then(|| tiles.cpu.scratch.acquire::<T>(rows, column_count))
        else {
            return Ok(None);
        };
        stored[(rows - MAX_BLOCK_ROWS) * column_count..].fill(T::zeroed());
        let zeros = vec![T::zeroed(); tiles.padded_cols];
        tiles.cpu.map_chunks(
            tiles.partition_rows().zip_chunks(&mut stored, column_count),
            |(rows, stored)| {
                tiles.scan_scores(rows.clone(), (&zeros, 1.0), &mut |block, values, _| {
                    for (i, row) in (block.start - rows.start..).zip(values.chunks_exact(tiles.padded_cols)) {
                        let block_columns = stored[i / MAX_BLOCK_ROWS * MAX_BLOCK_ROWS * column_count..]
                            .as_chunks_mut::<MAX_BLOCK_ROWS>()
                            .0;
                        block_columns[..column_count]
                            .iter_mut()
                            .zip(row)
                            .for_each(|(column, &tile)| column[i % MAX_BLOCK_ROWS] = tile);
                    }
                    Ok(())
                })
            },
        )?;
        Ok(Some(Self { tiles: stored, column_count }))
    }

    /// Column `j` of the tiles.
    pub fn iter_column(&self, j: usize) -> impl Iterator<Item = &T> {
        self.tiles.as_chunks::<MAX_BLOCK_ROWS>().0.iter().skip(j).step_by(self.column_count).flatten()
    }

    pub fn run_pass<I: Simd>(
        &self,
        simd: I,
        accumulator: &mut ChunkAccumulator<'_, I, T>,
        (bias, scale): (&[T], f64),
        v: &[T],
    ) {
        let (column_count, lanes, needs_squares) =
            (self.column_count, lane_count::<I, T>(), accumulator.column_sums.len() > v.len());
        let block_columns =
            self.tiles[accumulator.rows.start * column_count..].as_chunks::<MAX_BLOCK_ROWS>().0;
        vectorised!(simd, {
            let mut kernel = [[T::zeroed(); MAX_BLOCK_ROWS]; MAX_COLUMNS];
            let kernel = &mut kernel[..column_count];
            let mut block_columns = block_columns.chunks_exact(column_count);
            // Each lane accumulates its own column sums, for up to `FLUSH_ROWS` terms.
            for flush_range in
                split_range(accumulator.rows.clone(), FLUSH_ROWS / MAX_BLOCK_ROWS * MAX_BLOCK_ROWS * lanes)
            {
                let mut sums = [[simd.splat(get_sum_floor::<T>()); 2]; MAX_COLUMNS];
                for (block, block_columns) in split_range(flush_range, MAX_BLOCK_ROWS).zip(&mut block_columns)
                {
                    accumulator.prefetch_rows(block.end);
                    exponentiate_block(
                        simd,
                        accumulator,
                        (block_columns, block.len()),
                        (bias, scale),
                        v,
                        kernel,
                    );
                    accumulator.u[block.len()..].fill(T::zeroed());
                    accumulator.w[block.len()..].fill(T::zeroed());
                    accumulator.compute_row_scalings(block);
                    for (kernel, [sum, square]) in kernel.iter().zip(&mut sums) {
                        let (mut block_sum, mut block_square) = (*sum, *square);
                        for r in (0..MAX_BLOCK_ROWS).step_by(lanes) {
                            let kernel = simd.load(&kernel[r..]);
                            block_sum = kernel.mul_add(simd.load(&accumulator.u[r..]), block_sum);
                            if needs_squares {
                                block_square =
                                    (kernel * simd.load(&accumulator.w[r..])).mul_add(kernel, block_square);
                            }
                        }
                        (*sum, *square) = (block_sum, block_square);
                    }
                }
                for (sum_index, partial) in accumulator.column_sums.chunks_exact_mut(v.len()).enumerate() {
                    for (partial, sums) in partial.iter_mut().zip(&sums[..column_count]) {
                        *partial = sums[sum_index].reduce_sum();
                    }
                }
                accumulator.record_added_rows(FLUSH_ROWS);
            }
        });
    }
}

/// Writes a block's `K = 2^(score - row_max)`, and sets the accumulator's `row_max`, `row_sum` and `row_entropy`.
#[inline(always)]
fn exponentiate_block<I: Simd, T: Float>(
    simd: I,
    accumulator: &mut ChunkAccumulator<'_, I, T>,
    (block_columns, row_count): (&[[T; MAX_BLOCK_ROWS]], usize),
    (bias, scale): (&[T], f64),
    v: &[T],
    kernel: &mut [[T; MAX_BLOCK_ROWS]],
) {
    /// Independent accumulators, which hide the latency of the running maximum and sum.
    const UNROLL: usize = 3;
    let (lanes, zero, scale) = (lane_count::<I, T>(), simd.splat_as::<T>(0.0), simd.splat_as::<T>(scale));
    let mut results = [[T::zeroed(); MAX_BLOCK_ROWS]; 3];
    let mut next_tiles = block_columns.as_ptr_range().end.cast::<T>();
    for first_row in (0..MAX_BLOCK_ROWS).step_by(UNROLL * lanes) {
        if first_row >= row_count {
            break;
        }
        let mut row_maxes: [SimdVector<I, T>; UNROLL] = [simd.splat_as::<T>(T::MIN_FINITE); UNROLL];
        for ((column, &bias), kernel) in block_columns.iter().zip(bias).zip(&mut *kernel) {
            for (index, row_max) in row_maxes.iter_mut().enumerate() {
                let score = simd.load(&column[first_row + index * lanes..]).mul_add(scale, simd.splat(bias));
                score.store(&mut kernel[first_row + index * lanes..]);
                *row_max = row_max.max(score);
            }
        }
        let (mut row_sums, mut entropies) = ([zero; UNROLL], [zero; UNROLL]);
        for (kernel, &v) in kernel.iter_mut().zip(v) {
            prefetch_range(next_tiles, UNROLL * lanes);
            next_tiles = next_tiles.wrapping_add(UNROLL * lanes);
            let mut exponents = row_maxes;
            for (index, exponent) in exponents.iter_mut().enumerate() {
                *exponent = simd.load(&kernel[first_row + index * lanes..]) - *exponent;
            }
            let entries = exp2_each(exponents);
            for index in 0..UNROLL {
                let (exponent, entry) = (exponents[index], entries[index]);
                entry.store(&mut kernel[first_row + index * lanes..]);
                row_sums[index] = entry.mul_add(simd.splat(v), row_sums[index]);
                if accumulator.needs_cost {
                    let exponent = exponent.max(zero.splat_like(-T::FLUSH_EXPONENT));
                    entropies[index] = (entry * simd.splat(v)).mul_add(exponent, entropies[index]);
                }
            }
        }
        for (results, vectors) in results.iter_mut().zip([row_maxes, row_sums, entropies]) {
            for (index, vector) in vectors.into_iter().enumerate() {
                vector.store(&mut results[first_row + index * lanes..]);
            }
        }
    }
    for (out, result) in [&mut accumulator.row_max, &mut accumulator.row_sum, &mut accumulator.row_entropy]
        .into_iter()
        .zip(&results)
    {
        out.iter_mut().zip(result).for_each(|(out, result)| *out = result.to_f64());
    }
}
