//! The per-chunk state of a pass: it turns row maxima and row sums into softmins and scalings, and holds the column
//! sums.

use std::f64::consts::LOG2_E;
use std::ops::{Add, Range};

use super::cost_tiles::MAX_BLOCK_ROWS;
use super::row_ops::prefetch_range;
use crate::array::Dtype;
use crate::backend::sinkhorn::MAX_LOG_MASS_RATIO;
use crate::cpu::elementwise::iter_vector_offsets;
use crate::cpu::simd::{Float, Simd, Vector, exp2, log2};

/// Column sums in `T` are added into f64 after this many rows, which bounds their rounding error.
pub(super) const FLUSH_ROWS: usize = 512;

/// The initial value of a sum. It is negligible, but keeps the sum out of the slow denormal range.
#[inline(always)]
pub(super) fn get_sum_floor<T: Float>() -> T {
    T::from_f64(if T::DTYPE == Dtype::F32 { 1e-32 } else { 1e-290 })
}

/// The constants that give a row's softmin and mass from its `row_max` and `row_sum`:
///
/// ```text
/// S    = row_offset - cost_per_score · (row_max + log2 row_sum + log2_offset)
/// mass = a · exp((reference_softmin - S) · inverse_temperature)
/// ```
#[derive(Clone, Copy)]
pub(super) struct RowParams<'b> {
    /// `a` and `row_offset` are padded by at least one SIMD vector.
    pub a: &'b [f64],
    pub row_offset: &'b [f64],
    /// `eps ln 2`.
    pub cost_per_score: f64,
    /// The base-2 logarithm of the factor that was divided out of every `K v`.
    pub log2_offset: f64,
    /// `1 / (rho_a + eps)`, which is zero for an exact marginal.
    pub inverse_temperature: f64,
    pub reference_softmin: f64,
}

/// The scalar reductions over rows.
#[derive(Clone, Copy, Default)]
pub(super) struct RowTotals {
    /// `Σ a S`.
    pub weighted_softmin: f64,
    /// `Σ a |row_max|`.
    pub mean_abs_row_max: f64,
    /// The largest `|row_max|` of a row with a positive weight.
    pub max_abs_row_max: f64,
    /// `Σ u`.
    pub scaling_sum: f64,
    /// `Σ u` times the largest `K` of the row's unstored entries. Multiplied by `Σ v`, it bounds their mass.
    pub omitted_scaling: f64,
    /// The largest fraction of a row's sum that was lost to its cluster's inactive columns.
    pub truncated_fraction: f64,
    /// The number of entries that row clusters evaluated.
    pub evaluated_entries: f64,
    /// The rows' term of the transport cost, if `needs_cost` was set.
    pub row_cost: f64,
}

impl Add for RowTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            weighted_softmin: self.weighted_softmin + other.weighted_softmin,
            mean_abs_row_max: self.mean_abs_row_max + other.mean_abs_row_max,
            max_abs_row_max: self.max_abs_row_max.max(other.max_abs_row_max),
            scaling_sum: self.scaling_sum + other.scaling_sum,
            omitted_scaling: self.omitted_scaling + other.omitted_scaling,
            truncated_fraction: self.truncated_fraction.max(other.truncated_fraction),
            evaluated_entries: self.evaluated_entries + other.evaluated_entries,
            row_cost: self.row_cost + other.row_cost,
        }
    }
}

/// One number for each row of a block.
pub(super) type PerRow<T> = [T; MAX_BLOCK_ROWS];

/// For each block of rows, a pass sets `row_max`, `row_sum` and `row_entropy`, calls [`Self::compute_row_scalings`],
/// adds the rows to `column_sums` with the factors `u` and `w`, and calls [`Self::record_added_rows`]. All methods must
/// run inside [`Simd::run_vectorised`].
pub(super) struct ChunkAccumulator<'b, I: Simd, T> {
    simd: I,
    params: RowParams<'b>,
    pub rows: Range<usize>,
    /// Whether the pass must set `row_entropy`, for the transport cost.
    pub needs_cost: bool,
    /// The largest score.
    pub row_max: PerRow<f64>,
    /// `Σ K v`.
    pub row_sum: PerRow<f64>,
    /// `Σ K v log2 K`.
    pub row_entropy: PerRow<f64>,
    /// `mass / row_sum`.
    pub u: PerRow<T>,
    /// `mass / row_sum²`.
    pub w: PerRow<T>,
    /// `Σ u K` since the last flush, followed by `Σ w K²` if the Hessian's diagonal was requested.
    pub column_sums: &'b mut [T],
    pub omitted_scaling: f64,
    column_sums_f64: &'b mut [f64],
    pending_rows: usize,
    softmins: &'b mut [f64],
    /// Per-lane partial values of [`RowTotals`], in the order that [`Self::finish_totals`] unpacks.
    totals: [I::F64; 5],
}

impl<'b, I: Simd, T: Float> ChunkAccumulator<'b, I, T> {
    #[inline(always)]
    pub fn new(
        simd: I,
        (params, needs_cost): (RowParams<'b>, bool),
        (rows, softmins): (Range<usize>, &'b mut [f64]),
        (column_sums, column_sums_f64): (&'b mut [T], &'b mut [f64]),
    ) -> Self {
        column_sums.fill(get_sum_floor());
        column_sums_f64.fill(0.0);
        let (zeros_f64, zeros) = ([0.0; MAX_BLOCK_ROWS], [T::zeroed(); MAX_BLOCK_ROWS]);
        Self {
            simd,
            params,
            rows,
            needs_cost,
            row_max: zeros_f64,
            row_sum: zeros_f64,
            row_entropy: zeros_f64,
            u: zeros,
            w: zeros,
            column_sums,
            omitted_scaling: 0.0,
            column_sums_f64,
            pending_rows: 0,
            softmins,
            totals: [simd.splat(0.0f64); 5],
        }
    }

    /// Writes the block's softmins, and sets `u` and `w`. Both are zero for a row of negligible mass, which keeps
    /// denormals out of the sums, and for the padding lanes of the last vector.
    #[inline(always)]
    pub fn compute_row_scalings(&mut self, block: Range<usize>) {
        const LANE_INDICES: [f64; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
        let (simd, params, zero) = (self.simd, self.params, self.simd.splat(0.0f64));
        let [mut weighted_softmin, mut mean_abs_row_max, mut max_abs_row_max, mut scaling_sum, mut row_cost] =
            self.totals;
        for r in iter_vector_offsets::<I>(block.len().next_multiple_of(I::F64::LANES).min(MAX_BLOCK_ROWS)) {
            let (i, remaining_rows) = (block.start + r, block.len() - r);
            let a = simd.load(&LANE_INDICES).select_less(
                zero.splat_like(remaining_rows as f64),
                simd.load(&params.a[i..]),
                zero,
            );
            let (row_max, row_sum, row_offset) = (
                simd.load(&self.row_max[r..]),
                simd.load(&self.row_sum[r..]),
                simd.load(&params.row_offset[i..]),
            );
            let cost_per_score = zero.splat_like(-params.cost_per_score);
            let softmin = (row_max + log2(row_sum) + zero.splat_like(params.log2_offset))
                .mul_add(cost_per_score, row_offset);
            // The sum of a row without a finite cost is only the floors of its lanes.
            let min_row_sum = zero.splat_like(64.0 * get_sum_floor::<T>().to_f64());
            let softmin = min_row_sum.select_less(row_sum, softmin, zero.splat_like(f64::INFINITY));
            let mut mass = min_row_sum.select_less(row_sum, a, zero);
            let mut abs_row_max = zero.select_less(a, row_max.abs(), zero);
            if params.inverse_temperature > 0.0 {
                let log2_mass_decay = (softmin - zero.splat_like(params.reference_softmin))
                    * zero.splat_like(params.inverse_temperature * LOG2_E);
                mass = mass * exp2(zero - log2_mass_decay.max(zero.splat_like(-1000.0)));
                // The rounding of a row's scores has no effect once the penalty has removed its mass.
                abs_row_max =
                    log2_mass_decay.select_less(zero.splat_like(2.0 * MAX_LOG_MASS_RATIO), abs_row_max, zero);
            }
            let inverse = zero.splat_like(1e-24).select_less(mass, zero.splat_like(1.0) / row_sum, zero);
            let u = mass * inverse;
            simd.store_from_f64(u, &mut self.u[r..]);
            simd.store_from_f64(u * inverse, &mut self.w[r..]);

            weighted_softmin = weighted_softmin + zero.select_less(a, a * softmin, zero);
            (mean_abs_row_max, max_abs_row_max, scaling_sum) =
                (abs_row_max.mul_add(a, mean_abs_row_max), max_abs_row_max.max(abs_row_max), scaling_sum + u);
            if self.needs_cost {
                // `C = row_offset + column_offset + (absorbed_bias - row_max - log2 K) eps ln 2`. This sums the row
                // terms, and the evaluator adds the column terms.
                let scores = row_sum.mul_add(row_max, simd.load(&self.row_entropy[r..]));
                row_cost = row_cost
                    + zero.select_less(u, u * scores.mul_add(cost_per_score, row_sum * row_offset), zero);
            }
            // The next block overwrites any lanes past this one.
            match &mut self.softmins[i - self.rows.start..] {
                out if out.len() >= I::F64::LANES => softmin.store(out),
                out => {
                    let mut lanes = LANE_INDICES;
                    softmin.store(&mut lanes);
                    out.copy_from_slice(&lanes[..out.len()]);
                }
            }
        }
        self.totals = [weighted_softmin, mean_abs_row_max, max_abs_row_max, scaling_sum, row_cost];
    }

    /// Prefetches the inputs and the outputs of a block of rows from `first_row` on.
    #[inline(always)]
    pub fn prefetch_rows(&self, first_row: usize) {
        prefetch_range(self.params.a.as_ptr().wrapping_add(first_row), MAX_BLOCK_ROWS);
        prefetch_range(self.params.row_offset.as_ptr().wrapping_add(first_row), MAX_BLOCK_ROWS);
        prefetch_range(self.softmins.as_ptr().wrapping_add(first_row - self.rows.start), MAX_BLOCK_ROWS);
    }

    /// Records that `rows` more rows were added to `column_sums`, and flushes them to f64 when due.
    #[inline(always)]
    pub fn record_added_rows(&mut self, rows: usize) {
        self.pending_rows += rows;
        if self.pending_rows >= FLUSH_ROWS {
            self.flush_to_f64();
        }
    }

    #[inline(always)]
    fn flush_to_f64(&mut self) {
        for (total, partial) in self.column_sums_f64.iter_mut().zip(self.column_sums.iter_mut()) {
            *total += std::mem::replace(partial, get_sum_floor()).to_f64();
        }
        self.pending_rows = 0;
    }

    #[inline(always)]
    pub fn finish_totals(&mut self) -> RowTotals {
        self.flush_to_f64();
        let [weighted_softmin, mean_abs_row_max, max_abs_row_max, scaling_sum, row_cost] = self.totals;
        RowTotals {
            weighted_softmin: weighted_softmin.reduce_sum(),
            mean_abs_row_max: mean_abs_row_max.reduce_sum(),
            max_abs_row_max: max_abs_row_max.reduce_max(),
            scaling_sum: scaling_sum.reduce_sum(),
            omitted_scaling: self.omitted_scaling,
            row_cost: row_cost.reduce_sum(),
            ..RowTotals::default()
        }
    }
}
