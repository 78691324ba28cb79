//! The backward pass. With `w = weights[i] · p[i][j] · transform'`, a pair adds `2 w (x[i] - y[j])` to the gradient of
//! `x[i]` and subtracts it from that of `y[j]`. For the L1 cost the term is `w sign(x[i] - y[j])`.
//!
//! Here the lanes are coordinates. Explicit differences do not cancel for nearby points far from the origin, and one
//! difference serves both gradients.

use std::f64::consts::SQRT_2;
use std::ops::Range;

use super::costs::compute_norm;
use super::layout::RowPanel;
use super::softmax::scale_rows;
use super::{ConditionalKernel, PanelOutputs, PanelScratch, PanelVector, load_step};
use crate::array::{Output, View, with_output};
use crate::backend::CoordinateSum;
use crate::cpu::elementwise::{add_assign, is_all_finite};
use crate::cpu::partition::split_range;
use crate::cpu::simd::{Float, MAX_LANES, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

/// The memory budget for the chunks' partial target gradients. Two partials are allowed whatever their size.
const MAX_PARTIALS_BYTES: usize = 64 << 20;

impl<I: Simd, T: Float> ConditionalKernel<'_, I, T> {
    pub(super) fn compute_gradients(
        &self,
        weights: View<'_>,
        [x_out, y_out]: [Output<'_>; 2],
        target_costs_out: Option<Output<'_>>,
    ) -> Result<()> {
        let (layout, dimension) = (self.layout, self.costs.dimension);
        // Each chunk accumulates into a private partial: the targets' gradient, then the target costs' gradient.
        let targets_len = layout.target_count * self.costs.stride;
        let partial_len = (targets_len + if target_costs_out.is_some() { layout.target_count } else { 0 })
            .next_multiple_of(MAX_LANES);
        // The partials are summed serially, so beyond four, each must cover at least 128 pairs per target.
        let pairs_per_target = layout.pair_count / layout.target_count;
        let max_chunks = (pairs_per_target / 128)
            .max((pairs_per_target / 4).min(4))
            .min((MAX_PARTIALS_BYTES / size_of::<T>() / partial_len).max(2));
        let partition = self.partition_rows(max_chunks);
        let mut partials = self.cpu.scratch.acquire::<T>(partition.chunk_count(), partial_len)?;
        with_output!(x_out, out => layout.write_in_input_order(out, self.cpu, |out| {
        let chunks = partition.zip_chunks(out, dimension).zip(partials.chunks_exact_mut(partial_len));
                    self.cpu.for_each_chunk(chunks, |((rows, out), partial)| {
                        self.compute_chunk_gradients(rows, weights, out, partial, target_costs_out.is_some())
                    })
                }))?;

        let (total, other_partials) = partials.split_at_mut(partial_len);
        other_partials.chunks_exact(partial_len).for_each(|partial| add_assign(self.simd, total, partial));
        let get_indices = |position| [layout.get_target_index(position); 2];
        with_output!(y_out, out => {
            self.write_gradients(self.problem.y, &total[..targets_len], -1.0, get_indices, out)
        });
        if let Some(mut out) = target_costs_out {
            for (position, sum) in total[targets_len..][..layout.target_count].iter().enumerate() {
                self.record_finiteness(out.write(layout.get_target_index(position), sum.to_f64(), false));
            }
        }
        Ok(())
    }

    /// Writes the gradient of the rows at the positions `rows`, and their contribution to the targets' into `partial`.
    fn compute_chunk_gradients<O: Float>(
        &self,
        rows: Range<usize>,
        weights: View<'_>,
        mut out: &mut [O],
        partial: &mut [T],
        has_target_costs: bool,
    ) -> Result<()> {
        let (simd, stride) = (self.simd, self.costs.stride);
        partial.fill(T::zeroed());
        let (y_sums, target_cost_sums) = partial.split_at_mut(self.layout.target_count * stride);
        self.for_each_panel(rows, PanelOutputs::Derivatives, &mut |panel, softmax, mut scratch| {
            let mut factors = [T::zeroed(); 2 * MAX_LANES];
            for (lane, factor) in factors.iter_mut().enumerate().take(panel.rows.len()) {
                *factor = T::from_f64(weights.get(panel.get_row_index(lane), 0));
            }
            self.record_finiteness(is_all_finite(simd, &factors));
            vectorised!(simd, {
                let [left, right]: PanelVector<I, T> = load_step(simd, &factors);
                scale_rows(simd, scratch.probabilities, [left * softmax.scale[0], right * softmax.scale[1]]);
            });
            if has_target_costs {
                self.accumulate_target_costs(panel, scratch.probabilities, target_cost_sums);
            }
            self.multiply_by_derivatives(&mut scratch);
            let (x, x_sums) = (
                &scratch.x[..panel.rows.len() * stride],
                &mut scratch.workspace[..panel.rows.len() * stride],
            );
            match self.costs.coordinate_sum {
                CoordinateSum::AbsoluteDifferences => {
                    self.accumulate_pairs::<true>(panel, scratch.probabilities, (x, x_sums), y_sums)
                }
                _ => self.accumulate_pairs::<false>(panel, scratch.probabilities, (x, x_sums), y_sums),
            }
            let out = out
                .split_off_mut(..panel.rows.len() * self.costs.dimension)
                .expect("out has a row for each row of the chunk");
            self.write_gradients(self.problem.x, x_sums, 1.0, |lane| [panel.get_row_index(lane), lane], out);
        })
    }

    fn accumulate_target_costs(&self, panel: &RowPanel<'_>, tile: &[T], sums: &mut [T]) {
        let (simd, steps) = (self.simd, tile.chunks_exact(Self::NR));
        let add_to_sum = |sum: &mut T, value: T| *sum = T::from_f64(sum.to_f64() + value.to_f64());
        match panel.first_target {
            Some(first_target) => vectorised!(simd, {
                for (sum, step) in sums[first_target..].iter_mut().zip(steps) {
                    let [left, right]: PanelVector<I, T> = load_step(simd, step);
                    add_to_sum(sum, (left + right).reduce_sum());
                }
            }),
            None => {
                for lane in 0..panel.rows.len() {
                    steps
                        .clone()
                        .zip(panel.get_target_list(lane))
                        .for_each(|(step, &j)| add_to_sum(&mut sums[j as usize], step[lane]));
                }
            }
        }
    }

    fn multiply_by_derivatives(&self, scratch: &mut PanelScratch<'_, T>) {
        let (simd, lanes) = (self.simd, lane_count::<I, T>());
        vectorised!(simd, {
            for (weights, derivatives) in
                scratch.probabilities.chunks_exact_mut(lanes).zip(scratch.derivatives.chunks_exact(lanes))
            {
                (simd.load(weights) * simd.load(derivatives))
                    .zero_unless_positive(simd.load(weights).abs())
                    .store(weights);
            }
        });
    }

    /// Sums `w (x - y)`, or `w sign(x - y)` if `IS_L1`, over each point's pairs. Overwrites `x_sums`, and adds to
    /// `y_sums`.
    fn accumulate_pairs<const IS_L1: bool>(
        &self,
        panel: &RowPanel<'_>,
        tile: &[T],
        (x, x_sums): (&[T], &mut [T]),
        y_sums: &mut [T],
    ) {
        let (simd, stride, y) = (self.simd, self.costs.stride, &*self.costs.targets);
        let Some(first_target) = panel.first_target else {
            return self.accumulate_list_pairs::<IS_L1>(panel, tile, (x, x_sums), y_sums);
        };
        // A block of targets, with their sums and their weights, takes 16 KiB and stays in the L1 cache.
        let block_targets = ((16 << 10) / size_of::<T>() / (2 * stride + Self::NR)).max(16);
        vectorised!(simd, {
            x_sums.fill(T::zeroed());
            for (steps, tile) in split_range(first_target..first_target + panel.step_count, block_targets)
                .zip(tile.chunks(block_targets * Self::NR))
            {
                let targets = steps.start * stride..steps.end * stride;
                let (y, y_sums) = (&y[targets.clone()], &mut y_sums[targets]);
                for k in (0..stride).step_by(lane_count::<I, T>()) {
                    // Each row needs two registers, for its coordinates and its sum.
                    if I::MR >= 8 {
                        self.accumulate_range_pairs::<8, IS_L1>(k, tile, (x, x_sums), (y, y_sums));
                    } else {
                        self.accumulate_range_pairs::<4, IS_L1>(k, tile, (x, x_sums), (y, y_sums));
                    }
                }
            }
        });
    }

    fn accumulate_list_pairs<const IS_L1: bool>(
        &self,
        panel: &RowPanel<'_>,
        tile: &[T],
        (x, x_sums): (&[T], &mut [T]),
        y_sums: &mut [T],
    ) {
        let (simd, stride, y) = (self.simd, self.costs.stride, &*self.costs.targets);
        vectorised!(simd, {
            for (lane, (x, x_sum)) in x.chunks_exact(stride).zip(x_sums.chunks_exact_mut(stride)).enumerate()
            {
                for k in (0..stride).step_by(lane_count::<I, T>()) {
                    let (x, mut sum) = (simd.load(&x[k..]), simd.splat_as::<T>(0.0));
                    for (step, &j) in tile.chunks_exact(Self::NR).zip(panel.get_target_list(lane)) {
                        let offset = j as usize * stride + k;
                        let term = simd.splat(step[lane])
                            * compute_direction::<_, IS_L1>(x, simd.load(&y[offset..]));
                        sum = sum + term;
                        (simd.load(&y_sums[offset..]) + term).store(&mut y_sums[offset..]);
                    }
                    sum.store(&mut x_sum[k..]);
                }
            }
        });
    }

    /// One vector of coordinates, from `k` on, for rows that share a range of targets. Padding rows have zero weight.
    #[inline(always)]
    fn accumulate_range_pairs<const ROWS: usize, const IS_L1: bool>(
        &self,
        k: usize,
        tile: &[T],
        (x, x_sums): (&[T], &mut [T]),
        (y, y_sums): (&[T], &mut [T]),
    ) {
        let (simd, stride, zero) = (self.simd, self.costs.stride, self.simd.splat_as::<T>(0.0));
        for (group, (x, x_sums)) in x.chunks(ROWS * stride).zip(x_sums.chunks_mut(ROWS * stride)).enumerate()
        {
            let (mut points, mut sums) = ([zero; ROWS], [zero; ROWS]);
            for (r, point) in points.iter_mut().enumerate() {
                *point = simd.load(&x[(r * stride).min(x.len() - stride) + k..]);
            }
            let targets = y.chunks_exact(stride).zip(y_sums.chunks_exact_mut(stride));
            for (step, (y, y_sum)) in tile.chunks_exact(Self::NR).zip(targets) {
                let (weights, y, y_sum) =
                    (&step[group * ROWS..][..ROWS], simd.load(&y[k..]), &mut y_sum[k..]);
                let mut y_partials = [simd.load(y_sum), zero];
                for r in 0..ROWS {
                    let (weight, direction) =
                        (simd.splat(weights[r]), compute_direction::<_, IS_L1>(points[r], y));
                    sums[r] = weight.mul_add(direction, sums[r]);
                    y_partials[r % 2] = weight.mul_add(direction, y_partials[r % 2]);
                }
                (y_partials[0] + y_partials[1]).store(y_sum);
            }
            for (r, sum) in sums.iter().enumerate() {
                if r * stride < x_sums.len() {
                    let out = &mut x_sums[r * stride + k..];
                    (simd.load(out) + *sum).store(out);
                }
            }
        }
    }

    /// Converts each point's sum to its gradient. `get_indices` maps a position to its rows in `points` and in `out`.
    fn write_gradients<O: Float>(
        &self,
        points: View<'_>,
        sums: &[T],
        sign: f64,
        get_indices: impl Fn(usize) -> [usize; 2],
        out: &mut [O],
    ) {
        let (simd, dimension, coordinate_sum) = (self.simd, self.costs.dimension, self.costs.coordinate_sum);
        let scale = if coordinate_sum == CoordinateSum::AbsoluteDifferences { sign } else { 2.0 * sign };
        vectorised!(simd, {
            for (position, sums) in sums.chunks_exact(self.costs.stride).enumerate() {
                let [i, row] = get_indices(position);
                let out = &mut out[row * dimension..][..dimension];
                if coordinate_sum == CoordinateSum::NormalisedSquares {
                    // The Jacobian of the normalisation removes the radial component, and divides by the norm.
                    let norm = compute_norm(points, i);
                    let radial: f64 =
                        (0..dimension).map(|k| sums[k].to_f64() * (points.get(i, k) / norm)).sum();
                    for (k, out) in out.iter_mut().enumerate() {
                        *out = O::from_f64(
                            sign * SQRT_2 / norm * (sums[k].to_f64() - radial * (points.get(i, k) / norm)),
                        );
                    }
                    continue;
                }
                for (k, out) in (0..).step_by(lane_count::<I, O>()).zip(out.chunks_mut(lane_count::<I, O>()))
                {
                    let mut converted = [O::zeroed(); MAX_LANES];
                    converted
                        .iter_mut()
                        .zip(&sums[k..][..lane_count::<I, O>()])
                        .for_each(|(out, sum)| *out = O::from_f64(sum.to_f64()));
                    (simd.load(&converted) * simd.splat_as::<O>(scale)).store_partial(out);
                }
            }
        });
        self.record_finiteness(is_all_finite(simd, out));
    }
}

#[inline(always)]
fn compute_direction<V: Vector, const IS_L1: bool>(x: V, y: V) -> V {
    if IS_L1 {
        y.select_less(x, x.splat_like(1.0), x.select_less(y, x.splat_like(-1.0), x.splat_like(0.0)))
    } else {
        x - y
    }
}
