//! A 16-bit format for the entries of an f32 kernel, which halves the memory traffic of a pass.
//!
//! `0 ≤ K < 2`, so the top two bits of an entry are zero, and the next 16 hold its exponent and nine mantissa bits: two
//! more than bf16. A word holds one entry from each segment of a panel. The first is in its own bit positions, and the
//! second is rotated by 16 bits, so a panel is decoded by two masks and one shuffle.

use crate::cpu::simd::{Float, Simd, SimdVector, Vector, lane_count};

/// A bound on the L1 change of a plan of mass 1. An entry and its row's sum each change by a factor of `1 ± 2^-10`.
pub(super) const QUANTISATION_BOUND: f64 = 2.01 / 1024.0;
const ENTRY_MASK: u32 = 0xffff << 14;
const EXPONENT_MASK: u32 = 0xff << 23;

#[inline(always)]
fn splat_mask<I: Simd, T: Float>(simd: I, mask: u32) -> SimdVector<I, T> {
    simd.splat(bytemuck::pod_read_unaligned::<T>(&bytemuck::bytes_of(&[mask; 2])[..size_of::<T>()]))
}

/// Rounds whole panels of `entries` into half as many `words`. `T` must be f32.
#[inline(always)]
pub(super) fn encode_panels<I: Simd, T: Float>(simd: I, entries: &[T], words: &mut [T]) {
    let lanes = lane_count::<I, T>();
    for (panel, words) in entries.chunks_exact(2 * lanes).zip(words.chunks_exact_mut(lanes)) {
        let mut segments = [simd.load(panel), simd.load(&panel[lanes..])];
        for segment in &mut segments {
            // Adding half of the last kept bit makes the mask round to nearest.
            let power_of_two = segment.and_bits(splat_mask::<I, T>(simd, EXPONENT_MASK));
            let biased = power_of_two.mul_add(simd.splat_as::<T>(1.0 / 1024.0), *segment);
            *segment = biased.and_bits(splat_mask::<I, T>(simd, ENTRY_MASK));
        }
        segments[0].or_bits(segments[1].rotate_words()).store(words);
    }
}

/// The two segments of the panel whose words are in `words`. `T` must be f32.
#[inline(always)]
pub(super) fn decode_panel<I: Simd, T: Float>(simd: I, words: SimdVector<I, T>) -> [SimdVector<I, T>; 2] {
    let mask = splat_mask::<I, T>(simd, ENTRY_MASK);
    [words.and_bits(mask), words.rotate_words().and_bits(mask)]
}
