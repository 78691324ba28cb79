//! Cost models that decide whether to store the Gibbs kernel, and in which form.

use super::cost_tiles::CostTiles;
use super::dense::{DenseLayout, ROW_GROUP};
use super::row_ops::find_active_segments;
use super::segment_matrix::get_segment_bytes;
use super::sparse::BuildParams;
use crate::array::Dtype;
use crate::cpu::partition::Partition;
use crate::cpu::simd::{Float, Simd, lane_count, vectorised};
use crate::error::Result;

/// The memory budget of a stored kernel. Unit tests lower it and the thresholds of quantisation, to reach every form.
pub(super) const MAX_KERNEL_BYTES: usize = if cfg!(test) { 256 << 10 } else { 256 << 20 };
/// The further budget of a sparse kernel's candidates.
const MAX_CANDIDATE_BYTES: f64 = 64.0 * 1048576.0;
/// The amount by which the candidates' threshold exceeds the kernel's, and the largest fraction of the segments that is
/// worth storing as candidates. During annealing they are reused more often, and each later stage triples the threshold.
const ANNEALING_CANDIDATE_MARGIN: f64 = 4.0;
const ANNEALING_CANDIDATE_DENSITY: f64 = 0.25;
const FINAL_CANDIDATE_MARGIN: f64 = 24.0;
const FINAL_CANDIDATE_DENSITY: f64 = 0.1;
/// The next evaluation may be the last if the marginal error is below this multiple of the accuracy.
pub(super) const MAX_FINAL_ERROR_RATIO: f64 = 4.0;
/// The assumed size of the last-level cache. Reading a larger kernel is limited by memory bandwidth.
const CACHE_BYTES: f64 = 20e6;
/// A dense kernel is quantised if it exceeds the L2 cache. At the final `eps` that costs an exact pass to certify the
/// result, so it must be far larger.
const ANNEALING_QUANTISED_BYTES: f64 = if cfg!(test) { 4e3 } else { 1.5e6 };
const FINAL_QUANTISED_BYTES: f64 = if cfg!(test) { 4e3 } else { 12e6 };
/// The cycles that a sparse pass takes beyond a dense one: for each stored segment, and for each row.
const SPARSE_SEGMENT_CYCLES: f64 = 1.0;
const SPARSE_ROW_CYCLES: f64 = 30.0;
/// The scans of the whole cost for each sparse pass of the first stage, where `g` changes most.
const INITIAL_SCAN_RATE: f64 = 0.17;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum KernelForm {
    /// Nothing is stored, and each pass recomputes the kernel.
    Streamed,
    Dense(DenseLayout),
    /// With the expected number of active segments, and of candidate segments if they are worth storing.
    Sparse {
        active_count: f64,
        candidate_count: Option<f64>,
    },
}

/// What the evaluator knows beyond the [`BuildParams`].
#[derive(Clone, Copy)]
pub(super) struct StorageHints {
    pub allows_quantisation: bool,
    /// The chunks of a streamed pass, if storing some rows of each is an option.
    pub partial_storage: Option<Partition>,
    pub is_first_stage: bool,
    pub is_annealing: bool,
    pub expects_rebuilds: bool,
    /// Whether `g` is about to change by more than candidates allow.
    pub is_far_from_solution: bool,
}

impl StorageHints {
    pub fn get_candidate_margin(self) -> f64 {
        if self.is_annealing { ANNEALING_CANDIDATE_MARGIN } else { FINAL_CANDIDATE_MARGIN }
    }
}

/// Decides when to switch from row clusters to a stored kernel. Building one evaluates every entry, so the switch waits
/// until the clusters' past and expected work exceeds that.
#[derive(Default)]
pub(super) struct StorageCostModel {
    eps: f64,
    /// The entries that clusters have evaluated at this `eps`.
    total_entries: f64,
    /// The entries that they evaluated in the last pass.
    last_entries: f64,
}

impl StorageCostModel {
    /// The cost of building a stored kernel, in passes over every entry.
    const BUILD_PASSES: f64 = 1.5;
    /// The most remaining iterations that are expected.
    const EXPECTED_ITERATIONS: f64 = 20.0;

    pub fn record_work(&mut self, entries: f64) {
        (self.total_entries, self.last_entries) = (self.total_entries + entries, entries);
    }

    /// Whether to keep using clusters at `eps`, for a kernel with `entries` in total. `error_ratio` is the last marginal
    /// error over the accuracy.
    pub fn prefers_clusters(&mut self, eps: f64, entries: f64, error_ratio: f64) -> bool {
        if eps != self.eps {
            (self.eps, self.total_entries) = (eps, 0.0);
        }
        // After a coarse level, the error falls roughly as the inverse square of the iteration count.
        let remaining_iterations = if error_ratio < MAX_FINAL_ERROR_RATIO {
            0.0
        } else {
            error_ratio.sqrt().min(Self::EXPECTED_ITERATIONS)
        };
        self.total_entries + remaining_iterations * self.last_entries < Self::BUILD_PASSES * entries
    }
}

/// The form with the lowest estimated time per pass. It depends only on the problem and the instruction set.
pub(super) fn choose_kernel_form<I: Simd, T: Float>(
    tiles: &CostTiles<'_, I, T>,
    params: BuildParams<'_, T>,
    hints: StorageHints,
) -> Result<KernelForm> {
    if !tiles.cpu.is_storage_enabled {
        return Ok(KernelForm::Streamed);
    }
    let segment_count = tiles.row_count as f64 * (tiles.padded_cols / lane_count::<I, T>()) as f64;
    let dense_bytes = tiles.row_count as f64 * (tiles.padded_cols * size_of::<T>()) as f64;

    // All estimates are in cycles per segment.
    let estimate_read_cycles = |total_bytes: f64, segment_bytes: f64| {
        (segment_bytes / if total_bytes < CACHE_BYTES { 15.0 } else { 5.5 }).max(2.5)
    };
    let segment_bytes = dense_bytes / segment_count;
    let exp_cycles = if T::DTYPE == Dtype::F32 { 10.0 } else { 14.0 };
    let score_cycles = if tiles.is_stored() {
        estimate_read_cycles(dense_bytes, segment_bytes)
    } else {
        tiles.get_dimension() as f64
    };
    let streamed_cycles = exp_cycles + score_cycles / 2.0;

    let mut best =
        (KernelForm::Streamed, if params.refines_in_f64 { f64::INFINITY } else { streamed_cycles });
    if !params.refines_in_f64
        && let Some((layout, stored_fraction)) = choose_dense_layout(tiles, dense_bytes, hints)
    {
        let compression = if layout.is_quantised { 0.5 } else { 1.0 };
        let read_cycles = estimate_read_cycles(compression * dense_bytes, compression * segment_bytes);
        let cycles = stored_fraction * read_cycles + (1.0 - stored_fraction) * streamed_cycles;
        best = if cycles < best.1 { (KernelForm::Dense(layout), cycles) } else { best };
    }
    let scan_rate = if hints.is_first_stage && hints.expects_rebuilds { INITIAL_SCAN_RATE } else { 0.0 };
    let overhead_cycles =
        SPARSE_ROW_CYCLES * tiles.row_count as f64 / segment_count + scan_rate * streamed_cycles;
    if overhead_cycles >= best.1 {
        return Ok(best.0);
    }
    let [density, candidate_density] = estimate_densities(tiles, params, hints.get_candidate_margin())?;
    let full_bytes = segment_count * get_segment_bytes::<I, T>() as f64;
    let segment_cycles = estimate_read_cycles(density * full_bytes, segment_bytes) + SPARSE_SEGMENT_CYCLES;
    if density * segment_cycles + overhead_cycles >= best.1
        || density * full_bytes >= 0.85 * MAX_KERNEL_BYTES as f64
    {
        return Ok(best.0);
    }
    let stores_candidates = hints.expects_rebuilds
        && !hints.is_far_from_solution
        && candidate_density
            <= if hints.is_annealing { ANNEALING_CANDIDATE_DENSITY } else { FINAL_CANDIDATE_DENSITY }
        && candidate_density * full_bytes <= MAX_CANDIDATE_BYTES;
    Ok(KernelForm::Sparse {
        active_count: density * segment_count,
        candidate_count: stores_candidates.then_some(candidate_density * segment_count),
    })
}

/// The layout of a dense kernel, and the fraction of the rows that it stores. `None` if less than half would fit.
fn choose_dense_layout<I: Simd, T: Float>(
    tiles: &CostTiles<'_, I, T>,
    dense_bytes: f64,
    hints: StorageHints,
) -> Option<(DenseLayout, f64)> {
    let min_bytes = if hints.is_annealing { ANNEALING_QUANTISED_BYTES } else { FINAL_QUANTISED_BYTES };
    // The portable vectors have no bit operations of their own.
    let has_bit_operations = lane_count::<I, T>() >= 8 || cfg!(test);
    let is_quantised =
        T::DTYPE == Dtype::F32 && has_bit_operations && hints.allows_quantisation && dense_bytes > min_bytes;
    let layout = DenseLayout { is_quantised, rows_per_chunk: None };
    let max_rows = MAX_KERNEL_BYTES / (layout.get_row_len(tiles.padded_cols) * size_of::<T>());
    if tiles.row_count <= max_rows {
        return Some((layout, 1.0));
    }
    let partition = hints.partial_storage?;
    let rows_per_chunk =
        (max_rows / partition.chunk_count()).min(partition.chunk_size) / ROW_GROUP * ROW_GROUP;
    let stored_fraction = rows_per_chunk as f64 / partition.chunk_size as f64;
    (stored_fraction >= 0.5)
        .then_some((DenseLayout { is_quantised, rows_per_chunk: Some(rows_per_chunk) }, stored_fraction))
}

/// The fractions of segments that are active and that are candidates, from two to six evenly spaced blocks of rows.
fn estimate_densities<I: Simd, T: Float>(
    tiles: &CostTiles<'_, I, T>,
    params: BuildParams<'_, T>,
    candidate_margin: f64,
) -> Result<[f64; 2]> {
    let (sample_count, segments_per_row) =
        ((tiles.row_count / 256).clamp(2, 6), tiles.padded_cols / lane_count::<I, T>());
    let (mut active, mut counts, mut sampled_count) = (vec![0; segments_per_row], [0; 2], 0);
    for sample in 0..sample_count {
        let start = tiles.row_count * (2 * sample + 1) / (2 * sample_count);
        let rows = start..tiles.row_count.min(start + I::MR);
        sampled_count += rows.len() * segments_per_row;
        tiles.scan_scores(rows, params.get_scoring(tiles), &mut |_, scores, row_maxes| {
            vectorised!(tiles.simd, {
                for (row, row_max) in scores.chunks_exact(tiles.padded_cols).zip(row_maxes) {
                    for (count, margin) in counts.iter_mut().zip([0.0, candidate_margin]) {
                        let threshold = row_max - params.log2_threshold - margin;
                        *count += find_active_segments(tiles.simd, row, threshold, &mut active).len();
                    }
                }
            });
            Ok(())
        })?;
    }
    Ok(counts.map(|count| count as f64 / sampled_count as f64))
}
