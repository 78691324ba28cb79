//! Row-wise reductions of a solved plan. Each block of rows is scored and reduced in cache, so `P` is never stored.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::Range;

use super::cost_tiles::{CostTiles, MAX_BLOCK_ROWS};
use super::plan_cost::{CachedTiles, MIN_CACHED_DIMENSION, normalise_weights};
use super::row_ops::exponentiate_row;
use super::scores::ScoreEpilogue;
use super::truncation::Truncation;
use super::{compute_column_order, permute_and_pad, plan_products};
use crate::array::{Dtype, Real, with_output};
use crate::backend::sinkhorn::{ImplicitPlan, LoadedPlan, PlanReduction, build_cost_range_error, softmin};
use crate::cpu::context::CpuContext;
use crate::cpu::gemm::copy_block;
use crate::cpu::partition::{Partition, split_range};
use crate::cpu::simd::{Float, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

/// A loaded plan, which caches the packed points of its last reduction.
pub(crate) struct CpuPlan<'a, I> {
    simd: I,
    plan: ImplicitPlan<'a>,
    cpu: CpuContext<'a>,
    /// The flag records whether the reducer's columns were sorted.
    cached: Option<(bool, AnyReducer<'a, I>)>,
}

enum AnyReducer<'a, I> {
    F32(PlanReducer<'a, I, f32>),
    F64(PlanReducer<'a, I, f64>),
}

impl<'a, I: Simd> CpuPlan<'a, I> {
    pub fn new(simd: I, plan: ImplicitPlan<'a>, cpu: CpuContext<'a>) -> Self {
        Self { simd, plan, cpu, cached: None }
    }

    fn is_cacheable(&self) -> bool {
        self.get_dimension() >= MIN_CACHED_DIMENSION
    }

    /// The points' dimension; zero for a matrix.
    fn get_dimension(&self) -> usize {
        self.plan.geometry.as_point_clouds().map_or(0, |clouds| clouds.x.cols())
    }

    /// Packs the points in the plan's precision, or in f64 if the scores are out of f32's range.
    fn pack_reducer(&self, sorts_columns: bool) -> Result<AnyReducer<'a, I>> {
        let Self { simd, plan, cpu, .. } = *self;
        let compute_order = || compute_column_order::<I>(plan.geometry, !sorts_columns, cpu);
        let weights = [plan.a, plan.b]
            .map(|weights| if self.is_cacheable() { normalise_weights(weights) } else { weights.into() });
        let weights = weights.each_ref().map(|weights| &**weights);
        if plan.precision == Dtype::F32
            && let Some(reducer) =
                PlanReducer::new(plan, CostTiles::new(simd, plan.geometry, weights, compute_order()?, cpu)?)
        {
            return Ok(AnyReducer::F32(reducer));
        }
        let tiles = CostTiles::new(simd, plan.geometry, weights, compute_order()?, cpu)?;
        PlanReducer::new(plan, tiles).map(AnyReducer::F64).ok_or_else(build_cost_range_error)
    }
}

impl<I: Simd> LoadedPlan for CpuPlan<'_, I> {
    fn reduce(&mut self, reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        // Only the narrow products skip inactive segments, so only they benefit from spatial order.
        let is_narrow_product = match &reduction {
            PlanReduction::Mean { values, .. } => !plan_products::is_wide::<I>(values.cols()),
            PlanReduction::Gradient(_) => !plan_products::is_wide::<I>(self.get_dimension()),
            _ => false,
        };
        let sorts_columns = is_narrow_product && !self.plan.is_ordered && !self.is_cacheable();
        let cached = match self.cached.take().filter(|(is_sorted, _)| *is_sorted == sorts_columns) {
            Some(cached) => cached,
            None => (sorts_columns, self.pack_reducer(sorts_columns)?),
        };
        match &mut self.cached.insert(cached).1 {
            AnyReducer::F32(reducer) => reducer.reduce(reduction),
            AnyReducer::F64(reducer) => reducer.reduce(reduction),
        }
    }
}

/// Receives a cluster's rows and its active columns.
pub(crate) type ClusterVisitor<'v> = &'v (dyn Fn(Range<usize>, &[usize]) -> Result<()> + Sync);

/// See [`crate::cpu::visit_row_clusters`].
pub(crate) fn visit_row_clusters<I: Simd>(
    simd: I,
    plan: &ImplicitPlan<'_>,
    (tolerance, cluster_row_count): (f64, usize),
    cpu: CpuContext<'_>,
    visit: ClusterVisitor<'_>,
) -> Result<()> {
    let tiles = CostTiles::new(
        simd,
        plan.geometry,
        [plan.a, plan.b],
        compute_column_order::<I>(plan.geometry, true, cpu)?,
        cpu,
    )?;
    let PlanReducer { tiles, bias, ones, .. } =
        &PlanReducer::<I, f64>::new(*plan, tiles).ok_or_else(build_cost_range_error)?;
    let scale = -tiles.tile_scale * LOG2_E / plan.eps;
    let truncation = Truncation {
        tiles,
        bias,
        scale,
        v: ones,
        min_v: 0.0,
        tolerance,
        cluster_sizes: [cluster_row_count; 2],
    };
    let visit_chunk = |rows| {
        truncation.visit_clusters(rows, &mut |cluster| {
            let to_columns = |&start: &u32| start as usize..plan.b.len().min(start as usize + I::F64::LANES);
            visit(cluster.rows, &cluster.segments.iter().flat_map(to_columns).collect::<Vec<_>>())
        })
    };
    cpu.map_chunks(
        Partition::with_alignment(tiles.row_count, usize::MAX, cluster_row_count).iter_ranges(),
        visit_chunk,
    )
    .map(drop)
}

/// Reduces a plan in `T`. Its scores are `log2 P[i][j]`, up to a constant for each row.
pub(super) struct PlanReducer<'a, I, T> {
    plan: ImplicitPlan<'a>,
    pub tiles: CostTiles<'a, I, T>,
    /// The tiles that the solve stored, if the device still has them.
    cached_tiles: Option<CachedTiles<'a>>,
    bias: Vec<T>,
    /// The mean of `g - column_offset`, which is subtracted from the bias to keep the scores small.
    gauge: f64,
    /// The column scaling `v`. It is all ones, since `b` is part of the bias.
    pub ones: Vec<T>,
}

/// Reduces a block into its rows of the output, with the chunk's state `S`.
type BlockReduction<'r, S, T, O> = &'r (dyn Fn(&mut S, ScoreBlock<'_, T>, &mut [O]) + Sync + 'r);

/// A block of scored rows.
pub(super) struct ScoreBlock<'b, T> {
    pub rows: Range<usize>,
    pub scores: &'b mut [T],
    pub row_maxes: &'b [f64],
    /// Receives `Σ 2^(score - row_max)` for each row.
    pub row_sums: &'b mut [f64],
}

impl<'a, I: Simd, T: Float> PlanReducer<'a, I, T> {
    /// `None` if the scores are out of the range of `T`.
    fn new(plan: ImplicitPlan<'a>, tiles: CostTiles<'a, I, T>) -> Option<Self> {
        let (mut b, mut g) = (
            permute_and_pad::<I>(plan.b, &tiles.column_order, 0.0),
            permute_and_pad::<I>(plan.g, &tiles.column_order, 0.0),
        );
        g.iter_mut().zip(&tiles.column_offset).for_each(|(g, offset)| *g -= offset);
        let gauge = softmin(&g, &b, f64::INFINITY) / b.iter().sum::<f64>();
        for (b, g) in b.iter_mut().zip(&g) {
            *b = if *b > 0.0 { b.log2() + (g - gauge) * (LOG2_E / plan.eps) } else { f64::NEG_INFINITY };
        }
        let (bias, ones) =
            (b.into_iter().map(T::from_f64).collect(), vec![T::from_f64(1.0); tiles.padded_cols]);
        tiles.is_in_range.then_some(Self { plan, tiles, cached_tiles: None, bias, gauge, ones })
    }

    fn reduce(&mut self, reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        // Only a solve in progress requests the softmins alone, and its tiles are not cached yet.
        if self.cached_tiles.is_none() && !matches!(reduction, PlanReduction::Softmins) {
            self.cached_tiles = CachedTiles::find(&self.tiles)?;
        }
        match reduction {
            PlanReduction::Softmins => {
                self.reduce_blocks(&mut vec![(); self.tiles.row_count], 1, &|| Ok(()), &|_, mut block, _| {
                    self.exponentiate_block(&mut block)
                })
            }
            PlanReduction::Entries(out) => with_output!(out, out => self.write_entries(out)),
            PlanReduction::Mean { values, range_bits, out } => {
                plan_products::compute_value_means(self, values, range_bits, out)
            }
            PlanReduction::Gradient(out) => plan_products::compute_gradient_means(self, out.elements()),
            PlanReduction::TopK { k, out } => self.find_top_k(k, out),
        }
    }

    fn get_score_scale(&self) -> f64 {
        -self.tiles.tile_scale * LOG2_E / self.plan.eps
    }

    /// Scores a padded row of tiles, and returns its maximum.
    pub fn score_row(&self, tiles: &[T], out: &mut [T]) -> f64 {
        let (simd, scale) = (self.tiles.simd, T::from_f64(self.get_score_scale()));
        vectorised!(simd, ScoreEpilogue { simd, bias: &self.bias, scale }.score_row(tiles, out))
    }

    /// Calls `visit` on each of `rows` with its padded tiles, which are cached or else computed.
    pub fn scan_tiles(&self, rows: Range<usize>, visit: &mut dyn FnMut(usize, &[T])) -> Result<()> {
        let (tiles, padded_cols) = (&self.tiles, self.tiles.padded_cols);
        let mut visit_block = |block: Range<usize>, data: &[T]| {
            block.zip(data.chunks_exact(padded_cols)).for_each(|(i, row)| visit(i, row));
            Ok(())
        };
        let Some(cached_tiles) = &self.cached_tiles else {
            let zeros = tiles.cpu.scratch.acquire_filled(padded_cols, 1, T::zeroed())?;
            return tiles.scan_scores(rows, (&zeros, 1.0), &mut |block, data, _| visit_block(block, data));
        };
        let view = cached_tiles.as_view::<I, T>();
        if !cached_tiles.is_transposed() {
            return visit_block(rows.clone(), &view.data()[rows.start * padded_cols..]);
        }
        let block_rows = rows.len().next_multiple_of(lane_count::<I, T>()).min(MAX_BLOCK_ROWS);
        let mut data = tiles.cpu.scratch.acquire::<T>(block_rows, padded_cols)?;
        data.chunks_exact_mut(padded_cols).for_each(|row| row[view.cols()..].fill(T::zeroed()));
        split_range(rows, block_rows).try_for_each(|block| {
            copy_block(tiles.simd, view.slice_block(block.clone(), 0..view.cols()), padded_cols, &mut data);
            visit_block(block, &data)
        })
    }

    pub fn compute_softmin(&self, i: usize, row_max: f64, row_sum: f64) -> f64 {
        self.tiles.row_offset[i] - self.gauge - self.plan.eps * LN_2 * (row_max + row_sum.log2())
    }

    /// The factor from `2^(score - row_max)` to `P`.
    fn compute_row_scale(&self, i: usize, row_max: f64, row_sum: f64) -> f64 {
        if row_sum > 0.0 {
            self.plan.compute_row_mass(i, self.compute_softmin(i, row_max, row_sum)) / row_sum
        } else {
            0.0
        }
    }

    /// Calls `reduce` on each block, with its rows of `out` and a state that `create_state` makes for each chunk.
    /// Returns the row softmins.
    pub fn reduce_blocks<O: Send, S>(
        &self,
        out: &mut [O],
        row_len: usize,
        create_state: &(dyn Fn() -> Result<S> + Sync),
        reduce: BlockReduction<'_, S, T, O>,
    ) -> Result<Vec<f64>> {
        let (tiles, partition) = (&self.tiles, self.tiles.partition_rows());
        let mut softmins = vec![0.0; tiles.row_count];
        tiles.cpu.map_chunks(
            partition.zip_chunks(out, row_len).zip(softmins.chunks_mut(partition.chunk_size)),
            |((rows, out), softmins)| {
                let mut state = create_state()?;
                let mut reduce_block = |block: Range<usize>, scores: &mut [T], row_maxes: &[f64]| {
                    let local = block.start - rows.start..block.end - rows.start;
                    let (out, row_sums) =
                        (&mut out[local.start * row_len..local.end * row_len], &mut softmins[local]);
                    reduce(&mut state, ScoreBlock { rows: block.clone(), scores, row_maxes, row_sums }, out);
                    for ((i, row_sum), &row_max) in block.zip(row_sums).zip(row_maxes) {
                        *row_sum = self.compute_softmin(i, row_max, *row_sum);
                    }
                };
                if self.cached_tiles.is_none() {
                    let scoring = (&self.bias[..], self.get_score_scale());
                    return tiles.scan_scores(rows.clone(), scoring, &mut |block, scores, row_maxes| {
                        reduce_block(block, scores, row_maxes);
                        Ok(())
                    });
                }
                let mut scores = tiles.cpu.scratch.acquire::<T>(tiles.padded_cols, 1)?;
                self.scan_tiles(rows.clone(), &mut |i, row| {
                    let row_max = self.score_row(row, &mut scores);
                    reduce_block(i..i + 1, &mut scores, &[row_max]);
                })
            },
        )?;
        Ok(softmins)
    }

    /// Replaces a block's scores by `2^(score - row_max)`, and sets its row sums.
    pub fn exponentiate_block(&self, block: &mut ScoreBlock<'_, T>) {
        let (simd, rows) = (self.tiles.simd, block.scores.chunks_exact_mut(self.tiles.padded_cols));
        vectorised!(simd, {
            for ((row, &row_max), row_sum) in rows.zip(block.row_maxes).zip(&mut *block.row_sums) {
                *row_sum = exponentiate_row::<I, T, false>(simd, row, row_max, &self.ones).0;
            }
        });
    }

    fn write_entries<O: Real>(&self, out: &mut [O]) -> Result<Vec<f64>> {
        let column_count = self.plan.b.len();
        self.reduce_blocks(out, column_count, &|| Ok(()), &|_, mut block, out| {
            self.exponentiate_block(&mut block);
            let rows =
                block.scores.chunks_exact(self.tiles.padded_cols).zip(out.chunks_exact_mut(column_count));
            vectorised!(self.tiles.simd, {
                for (r, (row, out)) in rows.enumerate() {
                    let scale =
                        self.compute_row_scale(block.rows.start + r, block.row_maxes[r], block.row_sums[r]);
                    out.iter_mut()
                        .zip(row)
                        .for_each(|(out, kernel)| *out = O::from_f64(scale * kernel.to_f64()));
                }
            });
        })
    }

    fn find_top_k(&self, k: usize, out: &mut [(usize, f64)]) -> Result<Vec<f64>> {
        self.reduce_blocks(out, k, &|| Ok(Vec::new()), &|candidates, mut block, out| {
            // Select on the scores, which still order entries whose mass underflows.
            for (row, out) in block.scores.chunks_exact(self.tiles.padded_cols).zip(out.chunks_exact_mut(k)) {
                self.select_top_k(row, k, candidates);
                out.copy_from_slice(candidates);
            }
            self.exponentiate_block(&mut block);
            for (r, out) in out.chunks_exact_mut(k).enumerate() {
                let scale =
                    self.compute_row_scale(block.rows.start + r, block.row_maxes[r], block.row_sums[r]);
                out.iter_mut().for_each(|(_, score)| *score = scale * (*score - block.row_maxes[r]).exp2());
            }
        })
    }

    /// Replaces `candidates` by the `k` largest scores of `row` with their columns, in descending order.
    fn select_top_k(&self, row: &[T], k: usize, candidates: &mut Vec<(usize, f64)>) {
        let compare =
            |left: &(usize, f64), right: &(usize, f64)| right.1.total_cmp(&left.1).then(left.0.cmp(&right.0));
        let truncate_to_k = |candidates: &mut Vec<(usize, f64)>| {
            let kth_score = candidates.select_nth_unstable_by(k - 1, compare).1.1;
            candidates.truncate(k);
            kth_score
        };
        let (simd, lanes) = (self.tiles.simd, lane_count::<I, T>());
        let start = k.next_multiple_of(lanes);
        candidates.clear();
        candidates.extend(row[..start.min(self.plan.b.len())].iter().map(|score| score.to_f64()).enumerate());
        let mut threshold = truncate_to_k(candidates);
        vectorised!(simd, {
            for (segment, scores) in row[start..].chunks_exact(lanes).enumerate() {
                if simd.load(scores).any_greater(simd.splat_as::<T>(threshold)) {
                    let scores = (start + segment * lanes..).zip(scores.iter().map(|score| score.to_f64()));
                    candidates.extend(scores.filter(|&(_, score)| score > threshold));
                    if candidates.len() >= 2 * k {
                        threshold = truncate_to_k(candidates);
                    }
                }
            }
        });
        candidates.sort_unstable_by(compare);
        candidates.truncate(k);
    }
}
