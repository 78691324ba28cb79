//! Loops over one row of scores. All must run inside [`Simd::run_vectorised`].

use crate::array::CACHE_LINE;
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, exp2, exp2_each, lane_count, prefetch};

/// The maximum number of terms that a lane accumulates in `T` before its sum is added into f64. Neighbouring columns
/// have nearly equal terms, whose rounding errors do not cancel.
pub(super) const MAX_LANE_TERMS: usize = 128;

/// Replaces each score by `K = 2^(score - row_max)`. Returns `Σ K v` and, if `WITH_ENTROPY`, `Σ K v log2 K`.
#[inline(always)]
pub(super) fn exponentiate_row<I: Simd, T: Float, const WITH_ENTROPY: bool>(
    simd: I,
    row: &mut [T],
    row_max: f64,
    v: &[T],
) -> (f64, f64) {
    exponentiate_and_prefetch::<I, T, WITH_ENTROPY>(simd, row, (row_max, v), v.as_ptr())
}

/// [`exponentiate_row`], which also prefetches as many elements from `next_row` on. That address need not be valid.
#[inline(always)]
pub(super) fn exponentiate_and_prefetch<I: Simd, T: Float, const WITH_ENTROPY: bool>(
    simd: I,
    row: &mut [T],
    (row_max, v): (f64, &[T]),
    mut next_row: *const T,
) -> (f64, f64) {
    let lanes = lane_count::<I, T>();
    let (zero, row_max) = (simd.splat_as::<T>(0.0), simd.splat_as::<T>(row_max));
    let mut totals = (0.0, 0.0);
    for (row, v) in row.chunks_mut(2 * lanes * MAX_LANE_TERMS).zip(v.chunks(2 * lanes * MAX_LANE_TERMS)) {
        let mut sums = [[zero; 2]; 2];
        let (mut pairs, mut v_pairs) = (row.chunks_exact_mut(4 * lanes), v.chunks_exact(4 * lanes));
        for (scores, v) in (&mut pairs).zip(&mut v_pairs) {
            prefetch_range(next_row, 4 * lanes);
            next_row = next_row.wrapping_add(4 * lanes);
            exponentiate_segments::<I, T, WITH_ENTROPY, 4>(simd, scores, (row_max, v), &mut sums);
        }
        if let scores @ [_, ..] = pairs.into_remainder() {
            exponentiate_segments::<I, T, WITH_ENTROPY, 2>(
                simd,
                scores,
                (row_max, v_pairs.remainder()),
                &mut sums,
            );
        }
        let [row_sums, entropies] = sums;
        totals.0 += (row_sums[0] + row_sums[1]).reduce_sum().to_f64();
        totals.1 += if WITH_ENTROPY { (entropies[0] + entropies[1]).reduce_sum().to_f64() } else { 0.0 };
    }
    totals
}

/// Exponentiates `N` segments, and adds them to the alternating accumulators of the row sum and the entropy.
#[inline(always)]
fn exponentiate_segments<I: Simd, T: Float, const WITH_ENTROPY: bool, const N: usize>(
    simd: I,
    scores: &mut [T],
    (row_max, v): (SimdVector<I, T>, &[T]),
    [row_sums, entropies]: &mut [[SimdVector<I, T>; 2]; 2],
) {
    let (lanes, mut exponents) = (lane_count::<I, T>(), [row_max; N]);
    for (index, exponent) in exponents.iter_mut().enumerate() {
        *exponent = simd.load(&scores[index * lanes..]) - row_max;
    }
    let kernels = exp2_each(exponents);
    for index in 0..N {
        let (kernel, v) = (kernels[index], simd.load(&v[index * lanes..]));
        kernel.store(&mut scores[index * lanes..]);
        row_sums[index % 2] = kernel.mul_add(v, row_sums[index % 2]);
        if WITH_ENTROPY {
            let exponent = exponents[index].max(v.splat_like(-T::FLUSH_EXPONENT));
            entropies[index % 2] = (kernel * v).mul_add(exponent, entropies[index % 2]);
        }
    }
}

/// Prefetches `len` elements from `start` on. The addresses need not be valid.
#[inline(always)]
pub(super) fn prefetch_range<T>(start: *const T, len: usize) {
    for line in 0..(len * size_of::<T>()).div_ceil(CACHE_LINE) {
        prefetch(start.wrapping_byte_add(line * CACHE_LINE));
    }
}

/// Lists the first column of each segment with a score above `threshold`. `active` must have an entry for every
/// segment.
#[inline(always)]
pub(super) fn find_active_segments<'l, I: Simd, T: Float>(
    simd: I,
    row: &[T],
    threshold: f64,
    active: &'l mut [u32],
) -> &'l [u32] {
    let (lanes, threshold) = (lane_count::<I, T>(), simd.splat_as::<T>(threshold));
    assert!(active.len() * lanes >= row.len());
    let mut count = 0;
    for (pair, scores) in row.chunks_exact(2 * lanes).enumerate() {
        for half in 0..2 {
            // Branchless compaction: always write, and advance only for an active segment.
            // SAFETY: `count` is at most this segment's index, and the assertion gives `active` an entry for each.
            unsafe { *active.get_unchecked_mut(count) = ((2 * pair + half) * lanes) as u32 };
            count += usize::from(simd.load(&scores[half * lanes..]).any_greater(threshold));
        }
    }
    &active[..count]
}

/// Writes `2^(score - row_max)` for the `active` segments to `out`, contiguously. Returns their sum.
#[inline(always)]
pub(super) fn exponentiate_active<I: Simd, T: Float>(
    simd: I,
    row: &[T],
    active: &[u32],
    row_max: f64,
    out: &mut [T],
) -> f64 {
    let (mut total, row_max, lanes) = (0.0, simd.splat_as::<T>(row_max), lane_count::<I, T>());
    let last_start = row.len().checked_sub(lanes).expect("row has at least one segment");
    for (active, out) in active.chunks(MAX_LANE_TERMS).zip(out.chunks_mut(MAX_LANE_TERMS * lanes)) {
        let mut sum = simd.splat_as::<T>(0.0);
        for (&column, out) in active.iter().zip(out.chunks_exact_mut(lanes)) {
            let kernel = exp2(simd.load(&row[last_start.min(column as usize)..]) - row_max);
            kernel.store(out);
            sum = sum + kernel;
        }
        total += sum.reduce_sum().to_f64();
    }
    total
}
