//! Squared distances as a matrix product, with half the instructions of explicit differences.
//!
//! With `x` and `y` centred on the targets' mean, `|x - y|² = |x|² + |y|² - 2 x · y`. That cancels for nearby points. So a
//! panel's steps are taken in *groups*, and a group keeps its explicit differences unless every squared distance in it is
//! at least [`MIN_DISTANCE_FRACTION`] of `|x|² + |y|²`.

use std::ops::Range;

use super::{PanelVector, load_step, store_step};
use crate::array::MatrixView;
use crate::cpu::context::CpuContext;
use crate::cpu::elementwise::add_assign;
use crate::cpu::gemm::{FmaArithmetic, PackedPanels, Product, compute_pairwise_strided, pack_b_block};
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, MAX_LANES, Simd, Vector, lane_count, vectorised};
use crate::error::Result;
use crate::observer::{Observer, for_each_block};

/// The steps of a group. It is a multiple of every `MR`.
const GROUP_STEPS: usize = 24;
/// Cancellation loses at most three bits.
const MIN_DISTANCE_FRACTION: f64 = 0.125;
/// Below this dimension, or this number of points on either side, centring takes longer than it saves.
const MIN_DIMENSION: usize = 32;
const MIN_POINT_COUNT: usize = 64;
/// Up to this squared norm, no intermediate value overflows in f32.
const MAX_SQUARED_NORM: f64 = 1e30;
/// A `lambda` below this fraction of the points' scale could resolve rounding errors, which would break exact ties.
const MIN_RELATIVE_LAMBDA: f64 = 1e-3;

pub(super) struct CentredTargets<'a, I, T> {
    simd: I,
    observer: Option<&'a dyn Observer>,
    stride: usize,
    centre: ScratchBuffer<'a, T>,
    points: ScratchBuffer<'a, T>,
    squared_norms: ScratchBuffer<'a, T>,
}

impl<'a, I: Simd, T: Float> CentredTargets<'a, I, T> {
    const NR: usize = PackedPanels::<I, T>::NR;

    /// `targets` are finite, and `stride` apart. `None` if the expansion would be slower or less accurate.
    pub fn new(
        simd: I,
        (targets, stride): (&[T], usize),
        row_count: usize,
        lambda: f64,
        cpu: CpuContext<'a>,
    ) -> Result<Option<Self>> {
        let count = targets.len() / stride;
        if stride < MIN_DIMENSION || count.min(row_count) < MIN_POINT_COUNT {
            return Ok(None);
        }
        // Any centre is correct, so the mean of a sample suffices.
        let mut centre = cpu.scratch.acquire_filled(stride, 1, T::zeroed())?;
        let sample = targets.chunks_exact(stride).step_by(count / MIN_POINT_COUNT);
        let sample_count = sample.len() as f64;
        sample.for_each(|target| add_assign(simd, &mut centre, target));
        centre.iter_mut().for_each(|sum| *sum = T::from_f64(sum.to_f64() / sample_count));
        let (mut points, mut squared_norms) =
            (cpu.scratch.acquire(count, stride)?, cpu.scratch.acquire(count, 1)?);
        let observer = cpu.context.observer;
        for_each_block(count, observer, |block| {
            let range = block.start * stride..block.end * stride;
            centre_points(
                simd,
                &targets[range.clone()],
                &centre,
                &mut points[range],
                &mut squared_norms[block],
            );
        })?;
        let total: f64 = squared_norms.iter().map(|norm: &T| norm.to_f64()).sum();
        let mean = total / count as f64;
        let is_suitable = total <= MAX_SQUARED_NORM && lambda >= MIN_RELATIVE_LAMBDA * mean.max(mean.sqrt());
        Ok(is_suitable.then_some(Self { simd, observer, stride, centre, points, squared_norms }))
    }

    /// Fills `tile` with the squared distances of the rows `x`. `compute_explicit` fills the steps that would cancel.
    /// `scratch` has room for `2 NR` points.
    pub fn compute_sums(
        &self,
        x: &[T],
        first_target: usize,
        scratch: &mut [T],
        tile: &mut [T],
        compute_explicit: &dyn Fn(Range<usize>, &mut [T]),
    ) -> Result<()> {
        let (simd, stride, step_count) = (self.simd, self.stride, tile.len() / Self::NR);
        let (rows, packed) = scratch.split_at_mut(Self::NR * stride);
        let mut row_norms = [T::zeroed(); 2 * MAX_LANES];
        centre_points(simd, x, &self.centre, rows, &mut row_norms);
        rows[x.len()..].fill(T::zeroed());
        let is_in_range = row_norms.iter().all(|norm| norm.to_f64() <= MAX_SQUARED_NORM);
        let packed = &mut packed[..Self::NR * stride];
        pack_b_block(
            FmaArithmetic::new(simd, T::DTYPE.into()),
            MatrixView::new(rows, Self::NR, stride)?,
            packed.len(),
            packed,
        );
        let mut failure_count = 0;
        for_each_block(step_count.div_ceil(GROUP_STEPS), self.observer, |groups| {
            for group in groups {
                let steps = group * GROUP_STEPS..step_count.min((group + 1) * GROUP_STEPS);
                // A failed attempt is wasted, so attempts pause while over a quarter of the groups so far have failed.
                let is_attempted =
                    is_in_range && steps.len() == GROUP_STEPS && 4 * failure_count <= group + 8;
                let out = &mut tile[steps.start * Self::NR..steps.end * Self::NR];
                let is_expanded = is_attempted
                    && self.try_expand_group(packed, &row_norms, first_target + steps.start, out);
                failure_count += usize::from(is_attempted && !is_expanded);
                if !is_expanded {
                    compute_explicit(steps, tile);
                }
            }
        })
    }

    /// Writes the expanded squared distances of one group. Returns false if any of them cancels.
    fn try_expand_group(&self, packed: &[T], row_norms: &[T], first_target: usize, out: &mut [T]) -> bool {
        let (simd, stride) = (self.simd, self.stride);
        let target_norms = &self.squared_norms[first_target..][..GROUP_STEPS];
        let (targets, out) = (&self.points[first_target * stride..], &mut out[..GROUP_STEPS * Self::NR]);
        vectorised!(simd, {
            let (row_norms, zero): (PanelVector<I, T>, _) =
                (load_step(simd, row_norms), simd.splat_as::<T>(0.0));
            let mut min_margin = zero;
            compute_pairwise_strided::<I, T, Product>(
                simd,
                (targets, stride),
                GROUP_STEPS,
                (packed, stride),
                #[inline(always)]
                |step, _, mut sums| {
                    for (sum, row_norm) in sums.iter_mut().zip(row_norms) {
                        let norms = row_norm + simd.splat(target_norms[step]);
                        *sum = sum.mul_add(zero.splat_like(-2.0), norms);
                        min_margin =
                            min_margin.min(norms.mul_add(zero.splat_like(-MIN_DISTANCE_FRACTION), *sum));
                    }
                    store_step(sums, &mut out[step * Self::NR..][..Self::NR]);
                },
            );
            !zero.any_greater(min_margin)
        })
    }
}

/// Writes each of `points` less `centre`, and its squared norm.
fn centre_points<I: Simd, T: Float>(
    simd: I,
    points: &[T],
    centre: &[T],
    out: &mut [T],
    squared_norms: &mut [T],
) {
    let (lanes, stride) = (lane_count::<I, T>(), centre.len());
    vectorised!(simd, {
        for ((point, out), squared_norm) in
            points.chunks_exact(stride).zip(out.chunks_exact_mut(stride)).zip(squared_norms)
        {
            let mut squares = simd.splat_as::<T>(0.0);
            for ((point, centre), out) in
                point.chunks_exact(lanes).zip(centre.chunks_exact(lanes)).zip(out.chunks_exact_mut(lanes))
            {
                let centred = simd.load(point) - simd.load(centre);
                centred.store(out);
                squares = centred.mul_add(centred, squares);
            }
            *squared_norm = squares.reduce_sum();
        }
    });
}
