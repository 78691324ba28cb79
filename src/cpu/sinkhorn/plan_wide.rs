//! Row means of wide values, `out[i] = Σ_j Q[i][j] term(x[i], values[j])`, with SIMD lanes along the coordinates.
//!
//! A block of rows is exponentiated, and each row's smallest entries are zeroed while they total at most the fraction
//! `tolerance` of its sum. A dense block of plain values is then a matrix product. Otherwise the nonzero entries are listed,
//! and each adds one row of `values`, so the time is proportional to their count. The lists cover [`BLOCK_COLUMNS`]
//! columns and are applied to four vectors of coordinates at a time, which keeps that part of `values` in the L2 cache
//! at any dimension.

use std::ops::Range;

use super::plan::PlanReducer;
use super::plan_products::MeanTerm;
use super::row_ops::exponentiate_row;
use crate::array::MatrixView;
use crate::backend::{Context, Matmul, Rhs};
use crate::cpu::context::CpuContext;
use crate::cpu::gemm::{FmaArithmetic, matmul};
use crate::cpu::partition::{Partition, split_range};
use crate::cpu::simd::{Float, MAX_LANES, Simd, SimdVector, Vector, lane_count, vectorised};
use crate::error::Result;

/// The vectors of coordinates that a pass over a list accumulates.
const TILE_VECTORS: usize = 4;
/// The rows of a block. They amortise packing `values` for a matrix product.
const BLOCK_ROWS: usize = 96;
/// The memory budget for the weights of a block, unless one row exceeds it.
const MAX_BLOCK_BYTES: usize = 16 << 20;
const BLOCK_COLUMNS: usize = 1024;
/// The entries that are summed in `T` before their sum is added into f64.
const MAX_LIST_TERMS: usize = 256;
/// Lists are faster than a matrix product if fewer than one in this many entries are nonzero.
const MIN_LIST_SPARSITY: usize = 5;

/// The stride of rows of `dimension` values. It is an odd number of tiles, so that rows map to different cache sets.
pub(super) fn compute_value_stride<I: Simd, T: Float>(dimension: usize) -> usize {
    let tile_len = TILE_VECTORS * lane_count::<I, T>();
    dimension.next_multiple_of(tile_len) | tile_len
}

pub(super) struct WideMeans<'m, 'a, I, T> {
    pub reducer: &'m PlanReducer<'a, I, T>,
    /// One row for each column of the plan, [`compute_value_stride`] apart.
    pub values: &'m [T],
    pub dimension: usize,
    pub term: MeanTerm<'m, T>,
    pub tolerance: f64,
}

/// The nonzero weights of a block of rows and columns, in compressed sparse row form.
struct WeightLists<T> {
    entries: Vec<(u32, T)>,
    row_ranges: Vec<Range<usize>>,
}

impl<I: Simd, T: Float> WideMeans<'_, '_, I, T> {
    /// Adds the means to `out`, which must be zeros. Returns the row softmins.
    pub fn compute_means(&self, out: &mut [f64]) -> Result<Vec<f64>> {
        let (tiles, dimension) = (&self.reducer.tiles, self.dimension);
        let work =
            (tiles.row_count * (tiles.get_dimension() + dimension + 16)).saturating_mul(tiles.padded_cols);
        let block_rows = (MAX_BLOCK_BYTES / size_of::<T>() / tiles.padded_cols).clamp(1, BLOCK_ROWS);
        let partition = Partition::with_alignment(tiles.row_count, work >> 20, block_rows);
        let mut softmins = vec![0.0; tiles.row_count];
        let chunks = partition.zip_chunks(out, dimension).zip(softmins.chunks_mut(partition.chunk_size));
        tiles.cpu.map_chunks(chunks, |((rows, out), softmins)| {
            let mut weights =
                tiles.cpu.scratch.acquire::<T>(block_rows.min(rows.len()), tiles.padded_cols)?;
            let outputs = out.chunks_mut(block_rows * dimension).zip(softmins.chunks_mut(block_rows));
            split_range(rows, block_rows).zip(outputs).try_for_each(|(block, (out, softmins))| {
                self.reduce_block(
                    block.clone(),
                    &mut weights[..block.len() * tiles.padded_cols],
                    out,
                    softmins,
                )
            })
        })?;
        Ok(softmins)
    }

    fn reduce_block(
        &self,
        block: Range<usize>,
        weights: &mut [T],
        out: &mut [f64],
        softmins: &mut [f64],
    ) -> Result<()> {
        let (reducer, simd, padded_cols) =
            (self.reducer, self.reducer.tiles.simd, self.reducer.tiles.padded_cols);
        let (mut row_sums, mut nonzero_count) = ([0.0; BLOCK_ROWS], 0);
        reducer.scan_tiles(block.clone(), &mut |i, tiles| {
            let r = i - block.start;
            let weights = &mut weights[r * padded_cols..][..padded_cols];
            let row_max = reducer.score_row(tiles, weights);
            vectorised!(simd, {
                row_sums[r] = exponentiate_row::<I, T, false>(simd, weights, row_max, &reducer.ones).0;
                nonzero_count += prune_row(simd, weights, row_sums[r] * self.tolerance);
                if matches!(self.term, MeanTerm::Direction(_)) {
                    divide_by_distances(simd, weights, tiles);
                }
            });
            softmins[r] = reducer.compute_softmin(i, row_max, row_sums[r]);
        })?;
        if matches!(self.term, MeanTerm::Value) && nonzero_count * MIN_LIST_SPARSITY > weights.len() {
            self.multiply_dense(weights, out)?;
        } else {
            self.multiply_sparse(block.start, weights, out)?;
        }
        vectorised!(simd, {
            for (out, row_sum) in out.chunks_exact_mut(self.dimension).zip(row_sums) {
                let scale = if row_sum > 0.0 { 1.0 / row_sum } else { 0.0 };
                out.iter_mut().for_each(|out| *out *= scale);
            }
        });
        Ok(())
    }

    fn multiply_dense(&self, weights: &[T], out: &mut [f64]) -> Result<()> {
        let (tiles, row_count) = (&self.reducer.tiles, out.len() / self.dimension);
        let (column_count, stride) = (tiles.column_order.len(), compute_value_stride::<I, T>(self.dimension));
        let weights = MatrixView::strided(weights, row_count, column_count, tiles.padded_cols, 1)?;
        let values = MatrixView::strided(self.values, column_count, self.dimension, stride, 1)?;
        let product = Matmul::new(weights, Rhs::Plain(values.into()), T::DTYPE.into());
        let mut sums = tiles.cpu.scratch.acquire::<T>(row_count, self.dimension)?;
        let serial = CpuContext { context: Context { parallel: false, ..tiles.cpu.context }, ..tiles.cpu };
        _ = matmul(
            FmaArithmetic::<I, T>::new(tiles.simd, product.precision),
            &product,
            &mut sums,
            None,
            serial,
        )?;
        vectorised!(tiles.simd, out.iter_mut().zip(&*sums).for_each(|(out, sum)| *out = sum.to_f64()));
        Ok(())
    }

    fn multiply_sparse(&self, first_row: usize, weights: &[T], out: &mut [f64]) -> Result<()> {
        let (tiles, simd) = (&self.reducer.tiles, self.reducer.tiles.simd);
        let mut lists = WeightLists { entries: Vec::new(), row_ranges: Vec::new() };
        for columns in split_range(0..tiles.padded_cols, BLOCK_COLUMNS) {
            tiles.cpu.poll_observer()?;
            let values = &self.values[columns.start * compute_value_stride::<I, T>(self.dimension)..];
            vectorised!(simd, {
                lists.collect_nonzeros(simd, weights.chunks_exact(tiles.padded_cols), columns);
                let zero = simd.splat_as::<T>(0.0);
                match self.term {
                    MeanTerm::Value => self.accumulate_lists(
                        &lists,
                        [&[], values],
                        out,
                        #[inline(always)]
                        |sum, weight, _, y| weight.mul_add(y, sum),
                    ),
                    MeanTerm::Direction(x) => self.accumulate_lists(
                        &lists,
                        [&x[first_row * self.dimension..], values],
                        out,
                        #[inline(always)]
                        |sum, weight, x, y| weight.mul_add(x - y, sum),
                    ),
                    MeanTerm::Sign(x) => self.accumulate_lists(
                        &lists,
                        [&x[first_row * self.dimension..], values],
                        out,
                        #[inline(always)]
                        |sum, weight, x, y| {
                            sum + y.select_less(x, weight, x.select_less(y, zero - weight, zero))
                        },
                    ),
                }
            });
        }
        Ok(())
    }

    /// Folds each row's list with `accumulate(sum, weight, x, y)`, and adds the result to `out`. `x` may be empty.
    #[inline(always)]
    fn accumulate_lists(
        &self,
        lists: &WeightLists<T>,
        [x, values]: [&[T]; 2],
        out: &mut [f64],
        accumulate: impl Fn(
            SimdVector<I, T>,
            SimdVector<I, T>,
            SimdVector<I, T>,
            SimdVector<I, T>,
        ) -> SimdVector<I, T>,
    ) {
        let (simd, lanes, dimension) = (self.reducer.tiles.simd, lane_count::<I, T>(), self.dimension);
        let (stride, zeros) =
            (compute_value_stride::<I, T>(dimension), [simd.splat_as::<T>(0.0); TILE_VECTORS]);
        for coordinates in split_range(0..dimension, TILE_VECTORS * lanes) {
            let values = &values[coordinates.start..];
            for (r, (range, out)) in lists.row_ranges.iter().zip(out.chunks_exact_mut(dimension)).enumerate()
            {
                let mut point = zeros;
                for (v, point) in point.iter_mut().enumerate() {
                    *point = simd.load_partial(
                        x.get(r * dimension + coordinates.start + v * lanes..).unwrap_or_default(),
                    );
                }
                for entries in lists.entries[range.clone()].chunks(MAX_LIST_TERMS) {
                    // Alternate entries have their own accumulators, which hides the latency of an addition.
                    let (mut even, mut odd) = (zeros, zeros);
                    macro_rules! add_entry {
                        ($sums:ident, $entry:expr) => {
                            let (y, weight) = (
                                &values[$entry.0 as usize * stride..][..TILE_VECTORS * lanes],
                                simd.splat($entry.1),
                            );
                            for v in 0..TILE_VECTORS {
                                $sums[v] = accumulate($sums[v], weight, point[v], simd.load(&y[v * lanes..]));
                            }
                        };
                    }
                    let (pairs, remainder) = entries.as_chunks::<2>();
                    for [first, second] in pairs {
                        add_entry!(even, first);
                        add_entry!(odd, second);
                    }
                    if let Some(last) = remainder.first() {
                        add_entry!(even, last);
                    }
                    let mut sums = [T::zeroed(); TILE_VECTORS * MAX_LANES];
                    for v in 0..TILE_VECTORS {
                        (even[v] + odd[v]).store(&mut sums[v * lanes..]);
                    }
                    out[coordinates.clone()]
                        .iter_mut()
                        .zip(&sums)
                        .for_each(|(out, sum)| *out += sum.to_f64());
                }
            }
        }
    }
}

impl<T: Float> WeightLists<T> {
    /// Lists the nonzero weights in `columns` of each row, with indices relative to the first of them.
    #[inline(always)]
    fn collect_nonzeros<'w, I: Simd>(
        &mut self,
        simd: I,
        rows: impl Iterator<Item = &'w [T]>,
        columns: Range<usize>,
    ) {
        const MASK_BITS: usize = u64::BITS as usize;
        self.entries.clear();
        self.row_ranges.clear();
        for row in rows {
            let start = self.entries.len();
            for (index, weights) in row[columns.clone()].chunks(MASK_BITS).enumerate() {
                let mut mask = 0;
                for (v, weights) in weights.chunks_exact(lane_count::<I, T>()).enumerate() {
                    mask |= simd.load(weights).to_nonzero_mask() << (v * lane_count::<I, T>());
                }
                while mask != 0 {
                    let offset = mask.trailing_zeros() as usize;
                    mask &= mask - 1;
                    self.entries.push(((index * MASK_BITS + offset) as u32, weights[offset]));
                }
            }
            self.row_ranges.push(start..self.entries.len());
        }
    }
}

/// Zeroes the weights below a threshold, such that they total at most `budget`. Returns the number that remain.
#[inline(always)]
fn prune_row<I: Simd, T: Float>(simd: I, weights: &mut [T], budget: f64) -> usize {
    let (lanes, zero) = (lane_count::<I, T>(), simd.splat_as::<T>(0.0));
    // `budget / len` always qualifies. Most weights are usually far below it, and then a higher threshold does too.
    let (candidates, mut totals) = ([budget / 64.0, budget / 8.0], [zero; 2]);
    for weights in weights.chunks_exact(lanes) {
        let weights = simd.load(weights);
        for (total, candidate) in totals.iter_mut().zip(candidates) {
            *total = *total + weights.select_less(zero.splat_like(candidate), weights, zero);
        }
    }
    let mut threshold = budget / weights.len() as f64;
    for (total, candidate) in totals.into_iter().zip(candidates) {
        if total.reduce_sum().to_f64() <= budget {
            threshold = threshold.max(candidate);
        }
    }
    let (threshold, mut nonzero_count) = (zero.splat_like(threshold), 0);
    for out in weights.chunks_exact_mut(lanes) {
        let weights = simd.load(out).select_less(threshold, zero, simd.load(out));
        weights.store(out);
        nonzero_count += weights.to_nonzero_mask().count_ones() as usize;
    }
    nonzero_count
}

/// Divides each weight by its distance, and zeroes it where that is zero.
#[inline(always)]
fn divide_by_distances<I: Simd, T: Float>(simd: I, weights: &mut [T], distances: &[T]) {
    let (lanes, zero) = (lane_count::<I, T>(), simd.splat_as::<T>(0.0));
    for (weights, distances) in weights.chunks_exact_mut(lanes).zip(distances.chunks_exact(lanes)) {
        zero.select_less(simd.load(distances), simd.load(weights) / simd.load(distances), zero)
            .store(weights);
    }
}
