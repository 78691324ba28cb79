//! The fused Sinkhorn pass: row softmins and column sums together, with at most one exponential for each entry.
//!
//! With `K[i][j] = 2^(score[i][j] - row_max[i])` and the column scaling `v`:
//!
//! ```text
//! row_sum[i] = Σ_j K[i][j] v[j]
//! u[i]       = mass[i] / row_sum[i]
//! c[j]       = v[j] Σ_i u[i] K[i][j]
//! ```
//!
//! Each row is added to `c` while it is still in cache. This module chooses where `K` comes from, and when a stored `K`
//! must be rebuilt.

use std::f64::consts::{LN_2, LOG2_E};
use std::iter::repeat;

use super::accumulator::{RowParams, RowTotals};
use super::candidates::Candidates;
use super::column_scaling::ColumnScaling;
use super::cost_tiles::{CostSource, CostTiles};
use super::dense::{DenseLayout, KernelOutput, StoredRows};
use super::narrow::NarrowTiles;
use super::pass::{ColumnReducer, PassConfig, PassOutput};
use super::quantisation::QUANTISATION_BOUND;
use super::sparse::{BuildParams, SparseKernel};
use super::storage::{KernelForm, MAX_FINAL_ERROR_RATIO, StorageCostModel, StorageHints, choose_kernel_form};
use super::truncation::Truncation;
use super::{clustered, dense, low_dimension};
use crate::array::Dtype;
use crate::backend::sinkhorn::{CERTIFIED_RESOLUTION, MIN_ROW_MAX_PROBABILITY, SemiDualRequest};
use crate::cpu::elementwise::{compute_magnitude_stats, compute_weighted_softmin};
use crate::cpu::partition::Partition;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, Simd, lane_count};
use crate::error::Result;

/// A stored kernel is rebuilt when the range of `bias - absorbed_bias` exceeds this many powers of two.
const MAX_DRIFT: f64 = 44.0;
/// A new sparse kernel truncates at most this fraction of the accuracy, which leaves a margin for changes of `g`.
const SPARSE_TRUNCATION_FRACTION: f64 = 1.0 / 128.0;
/// The truncation bound becomes very loose as `g` changes. In an uncertified evaluation it may reach this multiple of
/// the accuracy.
const MAX_STALE_TRUNCATION: f64 = 1000.0;
/// An accuracy above this is taken to be that of an annealing stage, which smaller values of `eps` follow.
const MIN_ANNEALING_ACCURACY: f64 = 0.016;
/// How much lower a sparse kernel's threshold is during annealing, where the truncation bound need not be met. The bound
/// counts every omitted entry at the threshold, and so exceeds the omitted mass by about this many powers of two.
const ANNEALING_LOG2_SAVING: f64 = 6.0;
/// The lowest accuracy that a quantised kernel approaches. Its typical error is a tenth of [`QUANTISATION_BOUND`].
const MIN_QUANTISED_ACCURACY: f64 = 5e-4;
/// Each certified evaluation recomputes a quantised kernel. After this many, it is stored exactly.
const MAX_QUANTISED_CERTIFICATIONS: usize = 3;
/// The truncation tolerance of row clusters, as a fraction of the accuracy. Twice it is below the certified 1/8.
const CLUSTER_TRUNCATION_FRACTION: f64 = 1.0 / 17.0;
/// The minimum number of segments that amortises scheduling a chunk on another thread.
const MIN_CHUNK_SEGMENTS: usize = 6144;

/// Where a pass gets `K` from.
enum KernelSource<'a, I, T> {
    Streamed,
    Clustered,
    Narrow(NarrowTiles<'a, T>),
    Dense(DenseLayout, ScratchBuffer<'a, T>),
    Sparse(Box<SparseKernel<'a, I, T>>),
}

impl<'a, I, T> KernelSource<'a, I, T> {
    fn into_sparse(self) -> Option<Box<SparseKernel<'a, I, T>>> {
        if let Self::Sparse(sparse) = self { Some(sparse) } else { None }
    }
}

/// The conditions under which the stored kernel, or a streamed kernel's row maxima, were computed.
#[derive(Clone, Copy)]
struct BuildState {
    eps: f64,
    is_refined: bool,
    /// The truncation bound of the last pass.
    truncation: f64,
}

/// The row side of an evaluation, in the precision `T`.
pub(super) struct Evaluator<'a, I, T> {
    pub tiles: CostTiles<'a, I, T>,
    /// Padded like `tiles.row_offset`.
    a: Vec<f64>,
    rho_a: f64,
    scaling: ColumnScaling<'a, I, T>,
    kernel: KernelSource<'a, I, T>,
    build_state: Option<BuildState>,
    /// Each row's maximum score under the absorbed bias.
    row_maxes: ScratchBuffer<'a, f64>,
    reducer: ColumnReducer<'a, I, T>,
    /// The last `row_value`, which keeps the masses of an unbalanced problem in range.
    reference_softmin: f64,
    /// The estimated rounding error of the last computed scores.
    score_error: f64,
    /// Whether rows have a few dominant entries, so that the Hessian's diagonal is worth computing.
    has_concentrated_rows: bool,
    /// Added to a sparse kernel's threshold after one has truncated too much.
    extra_log2_threshold: f64,
    /// An `eps` at which the kernel is not stored, because that was slower or did not fit.
    unstored_eps: f64,
    /// The `eps` of the first evaluation.
    first_eps: Option<f64>,
    /// The evaluations that needed more accuracy than a quantised kernel has.
    quantised_certification_count: usize,
    /// Set for point clouds in spatial order, which can use row clusters.
    cost_model: Option<StorageCostModel>,
}

impl<'a, I: Simd, T: Float> Evaluator<'a, I, T> {
    /// `b` is in column order and padded.
    pub fn new(
        mut tiles: CostTiles<'a, I, T>,
        a: &[f64],
        b: &[f64],
        rho_a: f64,
        is_ordered: bool,
    ) -> Result<Self> {
        let (simd, cpu) = (tiles.simd, tiles.cpu);
        let (kernel, stored_rows) = match NarrowTiles::new(&tiles)? {
            Some(narrow_tiles) if !is_ordered => (KernelSource::Narrow(narrow_tiles), 0),
            _ => tiles.store_tiles().map(|()| (KernelSource::Streamed, a.len()))?,
        };
        let mut padded_a = Vec::with_capacity(tiles.row_offset.len());
        padded_a.extend_from_slice(a);
        padded_a.resize(tiles.row_offset.len(), 0.0);
        Ok(Self {
            a: padded_a,
            rho_a,
            scaling: ColumnScaling::new(simd, b, cpu.scratch)?,
            kernel,
            build_state: None,
            row_maxes: cpu.scratch.acquire(stored_rows, 1)?,
            reducer: ColumnReducer::new(simd, cpu, tiles.partition_rows().chunk_count(), tiles.padded_cols)?,
            reference_softmin: 0.0,
            score_error: 0.0,
            has_concentrated_rows: false,
            extra_log2_threshold: 0.0,
            unstored_eps: 0.0,
            first_eps: None,
            quantised_certification_count: 0,
            cost_model: is_ordered.then(StorageCostModel::default),
            tiles,
        })
    }

    /// Replaces the row weights and their penalty. A stored kernel does not depend on them.
    pub fn set_row_marginal(&mut self, a: &[f64], rho_a: f64) {
        self.a[..a.len()].copy_from_slice(a);
        self.rho_a = rho_a;
    }

    /// Whether recomputing a sparse kernel's entries in f64 would reach `accuracy`, and be cheaper than f64 tiles.
    pub fn can_refine(&self, accuracy: f64) -> bool {
        let entry_count = self.tiles.row_count * self.tiles.padded_cols;
        matches!(&self.kernel, KernelSource::Sparse(sparse) if sparse.entries.segment_count * 10 < entry_count)
            && self.tiles.get_dimension() >= 16
            && self.score_error < 0.1
            && accuracy > 96.0 * T::DTYPE.epsilon()
    }

    /// Whether passes read a quantised kernel, which no evaluation can certify below `8 · QUANTISATION_BOUND`.
    pub fn is_quantised(&self) -> bool {
        matches!(self.kernel, KernelSource::Dense(DenseLayout { is_quantised: true, .. }, _))
    }

    /// Column `j` of the cost, less both offsets, to at least the precision of `T`.
    pub fn read_column(&self, j: usize, out: &mut [f64]) {
        let KernelSource::Narrow(narrow_tiles) = &self.kernel else { return self.tiles.read_column(j, out) };
        let pairs = out[..self.tiles.row_count].iter_mut().zip(narrow_tiles.iter_column(j));
        pairs.for_each(|(out, tile)| *out = self.tiles.tile_scale * tile.to_f64());
    }

    /// Computes the row softmins and the column sums at `g`. `error_ratio` is the last marginal error at this `eps`
    /// over the accuracy, and infinite if there is none.
    pub fn evaluate_rows(
        &mut self,
        g: &[f64],
        request: &SemiDualRequest,
        error_ratio: f64,
        output: &mut PassOutput,
    ) -> Result<()> {
        // A pass that may be the last also accumulates the row terms of the transport cost, if it computes the kernel.
        let needs_cost = error_ratio < MAX_FINAL_ERROR_RATIO;
        let refines_in_f64 = request.use_f64 && T::DTYPE == Dtype::F32;
        self.scaling.set_potential(g, &self.tiles.column_offset, request.eps);
        let max_truncation = request.accuracy * if request.certify { 0.125 } else { MAX_STALE_TRUNCATION };
        let is_reusable = |build_state: BuildState| {
            build_state.eps == request.eps
                && build_state.is_refined == refines_in_f64
                && build_state.truncation <= max_truncation
        };
        // A streamed kernel's saved row maxima only bound its scores if the scores' rounding error is small.
        let has_coarse_scores = matches!(self.kernel, KernelSource::Streamed) && self.score_error > 0.1;
        let is_too_coarse = self.is_quantised()
            && (max_truncation < QUANTISATION_BOUND || request.accuracy < MIN_QUANTISED_ACCURACY);
        self.quantised_certification_count += usize::from(is_too_coarse);
        if self.build_state.is_some_and(is_reusable)
            && !has_coarse_scores
            && !is_too_coarse
            && self.scaling.update_scaling(MAX_DRIFT)
        {
            self.run_normalised_pass(request, false, false, output)?;
            if output.truncation <= max_truncation {
                return Ok(());
            }
        }
        self.scaling.absorb_bias();
        let log2_saving = self.prepare_kernel(request, refines_in_f64, error_ratio)?;
        self.run_normalised_pass(request, true, needs_cost, output)?;
        if output.truncation > request.accuracy / 8.0 * log2_saving.exp2() {
            self.extra_log2_threshold +=
                (output.truncation / request.accuracy / SPARSE_TRUNCATION_FRACTION).log2() - log2_saving;
            (self.kernel, self.build_state) = (KernelSource::Streamed, None);
            self.run_normalised_pass(request, true, needs_cost, output)?;
        }
        Ok(())
    }

    /// Chooses the kernel's form for the absorbed bias. A sparse kernel is built here, and a dense one by its first
    /// pass. Returns the amount by which it lowered a sparse kernel's threshold.
    fn prepare_kernel(
        &mut self,
        request: &SemiDualRequest,
        refines_in_f64: bool,
        error_ratio: f64,
    ) -> Result<f64> {
        if matches!(self.kernel, KernelSource::Narrow(_)) {
            return Ok(0.0);
        }
        let is_first_stage =
            *self.first_eps.get_or_insert(request.eps) == request.eps && self.cost_model.is_none();
        let mut previous = std::mem::replace(
            &mut self.kernel,
            if self.cost_model.is_some() { KernelSource::Clustered } else { KernelSource::Streamed },
        );
        // Even without a stored kernel, the low-dimension pass can reuse the row maxima.
        let keeps_row_maxes =
            !refines_in_f64 && self.cost_model.is_none() && low_dimension::is_applicable(&self.tiles);
        self.build_state =
            keeps_row_maxes.then_some(BuildState { eps: request.eps, is_refined: false, truncation: 0.0 });
        let entry_count = self.tiles.row_count as f64 * self.tiles.padded_cols as f64;
        let prefers_clusters = self
            .cost_model
            .as_mut()
            .is_some_and(|cost_model| cost_model.prefers_clusters(request.eps, entry_count, error_ratio));
        if self.unstored_eps == request.eps
            || (prefers_clusters && !matches!(previous, KernelSource::Dense(..) | KernelSource::Sparse(_)))
        {
            return Ok(0.0);
        }
        let (tiles, column_count) = (&self.tiles, self.tiles.column_order.len() as f64);
        let log2_threshold = (column_count * column_count * self.scaling.max_b
            / (request.accuracy * SPARSE_TRUNCATION_FRACTION))
            .log2();
        let log2_threshold = (log2_threshold + self.extra_log2_threshold).clamp(8.0, T::FLUSH_EXPONENT - 1.0);
        let is_annealing = request.accuracy > MIN_ANNEALING_ACCURACY && !request.certify;
        let log2_saving = if is_annealing { ANNEALING_LOG2_SAVING.min(log2_threshold - 8.0) } else { 0.0 };
        let params = BuildParams {
            bias: &self.scaling.absorbed_bias,
            softmax_scale_log2: LOG2_E / request.eps,
            log2_threshold: log2_threshold - log2_saving,
            refines_in_f64,
        };
        let weights = [&self.a[..], &self.scaling.b];
        let build_state = Some(BuildState { eps: request.eps, is_refined: refines_in_f64, truncation: 0.0 });
        if let KernelSource::Sparse(sparse) = &mut previous
            && sparse.build_from_candidates(tiles, params, weights)?
        {
            (self.kernel, self.build_state) = (previous, build_state);
            return Ok(log2_saving);
        }

        let hints = StorageHints {
            allows_quantisation: request.accuracy >= MIN_QUANTISED_ACCURACY
                && self.quantised_certification_count < MAX_QUANTISED_CERTIFICATIONS,
            partial_storage: (self.cost_model.is_none() && !low_dimension::is_applicable(tiles))
                .then(|| Partition::new(tiles.row_count, self.reducer.max_chunks)),
            is_first_stage,
            is_annealing,
            is_far_from_solution: is_first_stage && error_ratio * request.accuracy > 0.15,
            // A symmetric solve has no update, and takes few iterations.
            expects_rebuilds: request.update.is_some(),
        };
        // Storage is only an optimisation, so a failed allocation is not an error.
        let kernel = match (choose_kernel_form(tiles, params, hints)?, previous) {
            (KernelForm::Streamed, _) => None,
            (KernelForm::Dense(layout), KernelSource::Dense(previous_layout, values))
                if layout == previous_layout =>
            {
                Some(KernelSource::Dense(layout, values))
            }
            (KernelForm::Dense(layout), previous) => {
                drop(previous);
                let chunk_count = hints.partial_storage.map_or(0, Partition::chunk_count);
                let row_count = layout.rows_per_chunk.map_or(tiles.row_count, |rows| rows * chunk_count);
                let values = tiles.cpu.scratch.acquire(row_count, layout.get_row_len(tiles.padded_cols));
                values.ok().map(|values| KernelSource::Dense(layout, values))
            }
            (KernelForm::Sparse { active_count, candidate_count }, previous) => {
                let mut sparse = previous.into_sparse().unwrap_or_else(|| Box::new(SparseKernel::new(tiles)));
                sparse.candidates = None;
                if let Some(count) = candidate_count {
                    let widened = BuildParams {
                        log2_threshold: params.log2_threshold + hints.get_candidate_margin(),
                        ..params
                    };
                    sparse.candidates = Candidates::scan(tiles, widened, count)?;
                }
                let is_built = sparse.build_from_candidates(tiles, params, weights)?
                    || sparse.build_from_cost(tiles, params, active_count)?;
                is_built.then_some(KernelSource::Sparse(sparse))
            }
        };
        match kernel {
            Some(kernel) => (self.kernel, self.build_state) = (kernel, build_state),
            None => self.unstored_eps = request.eps,
        }
        Ok(if matches!(self.kernel, KernelSource::Sparse(_)) { log2_saving } else { 0.0 })
    }

    /// Runs a pass and scales its sums to a plan of mass 1. The pass is repeated if the masses were out of range. Set
    /// `recomputes_kernel` after absorbing the bias, or to recompute a dense kernel.
    fn run_normalised_pass(
        &mut self,
        request: &SemiDualRequest,
        recomputes_kernel: bool,
        needs_cost: bool,
        output: &mut PassOutput,
    ) -> Result<()> {
        let mut totals = self.run_pass(request, recomputes_kernel, needs_cost, output)?;
        if self.rho_a.is_finite() {
            let temperature = self.rho_a + request.eps;
            let row_value =
                compute_weighted_softmin(self.tiles.simd, &output.row_softmins, &self.a, temperature);
            if (row_value - self.reference_softmin).abs() > 10.0 * temperature {
                self.reference_softmin = row_value;
                totals = self.run_pass(request, recomputes_kernel, needs_cost, output)?;
            }
            let scale = ((row_value - self.reference_softmin) / temperature).exp();
            // Only a sparse kernel's truncation bound is not already relative.
            let truncation_bound =
                matches!(self.kernel, KernelSource::Sparse(_)).then_some(&mut output.truncation);
            let scalars =
                truncation_bound.into_iter().chain([&mut totals.scaling_sum]).chain(&mut output.row_cost);
            output
                .column_sums
                .iter_mut()
                .chain(&mut output.column_squares)
                .chain(scalars)
                .for_each(|sum| *sum *= scale);
            (output.row_value, self.reference_softmin) = (row_value, row_value);
        }
        if recomputes_kernel {
            self.score_error = self.estimate_score_error(totals, request.eps);
            self.has_concentrated_rows = totals.scaling_sum > MIN_ROW_MAX_PROBABILITY;
        }
        self.build_state =
            self.build_state.map(|build_state| BuildState { truncation: output.truncation, ..build_state });
        let is_refined = self.build_state.is_some_and(|build_state| build_state.is_refined);
        output.is_f64 = is_refined || T::DTYPE == Dtype::F64;
        output.rounding = self.tiles.get_rounding_model().estimate_summation_error()
            + if is_refined { 0.0 } else { self.score_error };
        Ok(())
    }

    fn run_pass(
        &mut self,
        request: &SemiDualRequest,
        recomputes_kernel: bool,
        needs_cost: bool,
        output: &mut PassOutput,
    ) -> Result<RowTotals> {
        let Self { tiles, scaling, reducer, .. } = self;
        let params = RowParams {
            a: &self.a,
            row_offset: &tiles.row_offset,
            cost_per_score: request.eps * LN_2,
            log2_offset: scaling.compute_log2_offset(),
            inverse_temperature: 1.0 / (self.rho_a + request.eps),
            reference_softmin: self.reference_softmin,
        };
        let (simd, v, scoring) =
            (tiles.simd, &*scaling.v, (&*scaling.absorbed_bias, -tiles.tile_scale / params.cost_per_score));
        let pass = PassConfig {
            params,
            v,
            needs_squares: request.curvature && self.has_concentrated_rows,
            needs_cost,
        };
        let (max_chunks, segments_per_row) = (reducer.max_chunks, tiles.padded_cols / lane_count::<I, T>());
        // A chunk's work must outweigh clearing and summing its private column sums.
        let partition_segments = |segment_count: usize| {
            Partition::new(
                tiles.row_count,
                (segment_count / (MIN_CHUNK_SEGMENTS + 32 * segments_per_row)).min(max_chunks),
            )
        };
        let streamed_partition = Partition::new(tiles.row_count, max_chunks);
        (output.truncation, output.resolution) = (0.0, 1e-12);
        match &mut self.kernel {
            KernelSource::Streamed => {
                output.resolution = if recomputes_kernel { 1e-12 } else { 1e-6 };
                reducer.run_chunks(
                    pass,
                    (streamed_partition, self.row_maxes.chunks_mut(streamed_partition.chunk_size)),
                    output,
                    |accumulator, row_maxes| {
                        if recomputes_kernel {
                            let rows = (accumulator.rows.start, row_maxes);
                            return dense::run_streamed_pass(
                                accumulator,
                                tiles,
                                (scoring, v),
                                rows,
                                KernelOutput::Discarded,
                            );
                        }
                        let CostSource::Points(points) = &tiles.source else {
                            unreachable!("only point clouds reuse the row maxima of a streamed kernel")
                        };
                        let mut kernel = tiles.cpu.scratch.acquire(dense::ROW_GROUP, tiles.padded_cols)?;
                        low_dimension::run_pass(
                            simd,
                            accumulator,
                            points.to_score_operands(scoring),
                            v,
                            (row_maxes, &mut kernel),
                            &|rows| tiles.poll_observer(rows),
                        )
                    },
                )
            }
            KernelSource::Clustered => {
                let (tolerance, min_v) = (
                    request.accuracy * CLUSTER_TRUNCATION_FRACTION,
                    1.0 / (scaling.max_b * tiles.column_order.len() as f64),
                );
                let truncation = Truncation {
                    tiles,
                    bias: scoring.0,
                    scale: scoring.1,
                    v,
                    min_v,
                    tolerance,
                    cluster_sizes: clustered::CLUSTER_SIZES,
                };
                let partition =
                    Partition::with_alignment(tiles.row_count, max_chunks, clustered::CLUSTER_SIZES[0]);
                let totals = reducer.reduce_chunks(
                    pass,
                    (partition, repeat(())),
                    output,
                    |rows, partial_sums, ()| clustered::run_pass(&truncation, pass, rows, partial_sums),
                )?;
                self.cost_model
                    .iter_mut()
                    .for_each(|cost_model| cost_model.record_work(totals.evaluated_entries));
                // Truncated mass is missing from both a row sum and a column sum.
                (output.truncation, output.resolution) = (2.0 * totals.truncated_fraction, 1e-3);
                Ok(totals)
            }
            KernelSource::Narrow(narrow_tiles) => {
                let partition = partition_segments(
                    tiles.row_count * (tiles.column_order.len() + 8) / lane_count::<I, T>(),
                );
                reducer.run_chunks(pass, (partition, repeat(())), output, |accumulator, ()| {
                    narrow_tiles.run_pass(simd, accumulator, scoring, v);
                    Ok(())
                })
            }
            KernelSource::Dense(layout, kernel) => {
                let layout = *layout;
                let partition = if recomputes_kernel || layout.rows_per_chunk.is_some() {
                    streamed_partition
                } else {
                    partition_segments(tiles.row_count * segments_per_row / if needs_cost { 1 } else { 2 })
                };
                let inputs = kernel
                    .chunks_mut(
                        layout.rows_per_chunk.unwrap_or(partition.chunk_size)
                            * layout.get_row_len(tiles.padded_cols),
                    )
                    .zip(self.row_maxes.chunks_mut(partition.chunk_size));
                output.resolution = if recomputes_kernel { 1e-12 } else { 1e-6 };
                let totals = reducer.run_chunks(
                    pass,
                    (partition, inputs),
                    output,
                    |accumulator, (kernel, row_maxes)| {
                        StoredRows { layout, kernel, row_maxes }.run_pass(
                            accumulator,
                            tiles,
                            (scoring, v),
                            recomputes_kernel,
                        )
                    },
                )?;
                output.truncation =
                    if layout.is_quantised && !recomputes_kernel { QUANTISATION_BOUND } else { 0.0 };
                Ok(totals)
            }
            KernelSource::Sparse(sparse) => {
                let partition = partition_segments(sparse.entries.segment_count + 16 * tiles.row_count);
                let totals =
                    reducer.run_chunks(pass, (partition, repeat(())), output, |accumulator, ()| {
                        sparse.run_pass(simd, accumulator, v);
                        Ok(())
                    })?;
                // Truncated mass is missing from both a row sum and a column sum.
                output.truncation = 2.0 * totals.omitted_scaling * scaling.v_sum;
                let truncation_bound = request.accuracy * SPARSE_TRUNCATION_FRACTION;
                output.resolution = if request.certify {
                    CERTIFIED_RESOLUTION.max(100.0 * truncation_bound)
                } else {
                    0.01 * truncation_bound
                };
                Ok(totals)
            }
        }
    }

    /// The expected relative error of the plan's entries, from the magnitudes of the terms of a score.
    fn estimate_score_error(&self, totals: RowTotals, eps: f64) -> f64 {
        let (bias, max_bias) = compute_magnitude_stats(self.tiles.simd, &self.scaling.bias, &self.scaling.b);
        let rescoring =
            if let KernelSource::Sparse(sparse) = &self.kernel { sparse.rescoring_magnitude } else { 0.0 };
        let mean_magnitude =
            totals.mean_abs_row_max + bias + rescoring + self.tiles.term_magnitude * LOG2_E / eps;
        self.tiles
            .get_rounding_model()
            .estimate_score_error(mean_magnitude, totals.max_abs_row_max + max_bias)
    }

    /// `<P, C>` of the last evaluation.
    pub fn compute_transport_cost(
        &mut self,
        request: &SemiDualRequest,
        output: &mut PassOutput,
    ) -> Result<f64> {
        if output.row_cost.is_none() {
            // The logarithms of stored entries give their scores to a few machine epsilons. At a huge `eps` that is far
            // coarser than the scores' own rounding.
            let is_refined = self.build_state.is_some_and(|build_state| build_state.is_refined);
            if self.score_error < 4.0 * T::DTYPE.epsilon()
                && !is_refined
                && matches!(self.kernel, KernelSource::Dense(..) | KernelSource::Sparse(_))
            {
                (self.kernel, self.build_state) = (KernelSource::Streamed, None);
            }
            let recomputes_kernel = self.is_quantised()
                || !matches!(self.kernel, KernelSource::Dense(..) | KernelSource::Sparse(_));
            self.run_normalised_pass(
                &SemiDualRequest { curvature: false, ..*request },
                recomputes_kernel,
                true,
                output,
            )?;
        }
        let columns =
            output.column_sums.iter().zip(&self.tiles.column_offset).zip(&*self.scaling.absorbed_bias);
        let compute_column_cost = |((c, offset), absorbed_bias): ((&f64, &f64), &T)| {
            if *c > 0.0 { c * (offset + absorbed_bias.to_f64() * request.eps * LN_2) } else { 0.0 }
        };
        Ok(output.row_cost.unwrap_or(f64::NAN) + columns.map(compute_column_cost).sum::<f64>())
    }
}

#[cfg(test)]
mod tests;
