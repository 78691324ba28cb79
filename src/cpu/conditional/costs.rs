//! The costs between a panel's rows and their targets: `c[i][j] = transform(Σ_k op(x[i][k], y[j][k])) +
//! target_costs[j]`.

use std::f64::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use super::expansion::CentredTargets;
use super::layout::{RowPanel, SupportLayout};
use super::{PanelVector, load_step, store_step};
use crate::array::{MatrixView, Real, View, with_view};
use crate::backend::{CoordinateSum, CostTransform, PairCost};
use crate::cpu::context::CpuContext;
use crate::cpu::elementwise::is_all_finite;
use crate::cpu::gemm::{
    AbsoluteDifference, FmaArithmetic, PackedPanels, PairwiseOp, SquaredDifference, compute_pairwise_strided,
    pack_b_block,
};
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::special::ln_1p;
use crate::cpu::simd::{
    Float, FloatFormat, MAX_LANES, Simd, Vector, exp2, lane_count, log2, reduce_sum_each, vectorised,
};
use crate::error::Result;
use crate::observer::{Observer, for_each_block};

pub(super) struct PairwiseCosts<'a, I, T> {
    simd: I,
    observer: Option<&'a dyn Observer>,
    x: View<'a>,
    /// The targets in label order. Each is padded with zeros to `stride`, a whole number of vectors.
    pub targets: ScratchBuffer<'a, T>,
    /// In the same order as `targets`.
    target_costs: Option<ScratchBuffer<'a, T>>,
    /// Set by [`Self::enable_expansion`].
    centred_targets: Option<CentredTargets<'a, I, T>>,
    pub dimension: usize,
    pub stride: usize,
    pub coordinate_sum: CoordinateSum,
    transform: CostTransform,
    /// Whether `targets` and `target_costs` are finite.
    pub is_finite: bool,
}

/// The L2 norm of point `i`, without overflow or underflow.
pub(super) fn compute_norm(points: View<'_>, i: usize) -> f64 {
    let coordinates = (0..points.cols()).map(|k| points.get(i, k));
    match coordinates.clone().map(|x| x * x).sum::<f64>() {
        squared_norm if (1e-280..1e280).contains(&squared_norm) => squared_norm.sqrt(),
        _ => coordinates.fold(0.0, f64::hypot),
    }
}

impl<'a, I: Simd, T: Float> PairwiseCosts<'a, I, T> {
    const NR: usize = PackedPanels::<I, T>::NR;

    pub fn new(
        simd: I,
        [x, y]: [View<'a>; 2],
        target_costs: Option<View<'_>>,
        cost: PairCost,
        layout: &SupportLayout<'_>,
        cpu: CpuContext<'a>,
    ) -> Result<Self> {
        let ((coordinate_sum, transform), dimension) = (cost.decompose(), x.cols());
        let stride = dimension.next_multiple_of(lane_count::<I, T>());
        let mut targets = cpu.scratch.acquire::<T>(y.rows(), stride)?;
        let observer = cpu.context.observer;
        for_each_block(y.rows(), observer, |block| {
            let out = &mut targets[block.start * stride..block.end * stride];
            gather_points(
                simd,
                y,
                coordinate_sum,
                |offset| layout.get_target_index(block.start + offset),
                out,
            );
        })?;
        let target_costs = target_costs.map(|target_costs| {
            let mut sorted = cpu.scratch.acquire::<T>(y.rows(), 1)?;
            for (position, target_cost) in sorted.iter_mut().enumerate() {
                *target_cost = T::from_f64(target_costs.get(layout.get_target_index(position), 0));
            }
            Ok(sorted)
        });
        let target_costs = target_costs.transpose()?;
        let is_finite = target_costs.iter().chain([&targets]).all(|values| is_all_finite(simd, values));
        Ok(Self {
            simd,
            observer,
            x,
            targets,
            target_costs,
            centred_targets: None,
            dimension,
            stride,
            coordinate_sum,
            transform,
            is_finite,
        })
    }

    /// Lets rows that share a range of targets expand their squared distances, if that suits the points and `lambda`.
    pub fn enable_expansion(&mut self, lambda: f64, cpu: CpuContext<'a>) -> Result<()> {
        if self.is_finite && self.coordinate_sum != CoordinateSum::AbsoluteDifferences {
            let targets = (&*self.targets, self.stride);
            self.centred_targets = CentredTargets::new(self.simd, targets, self.x.rows(), lambda, cpu)?;
        }
        Ok(())
    }

    /// Whether the transform is the identity.
    pub fn is_linear(&self) -> bool {
        self.transform == CostTransform::Power(1.0)
    }

    /// Copies a panel's rows to `x`, in the layout of `targets`. Returns whether they are finite.
    pub fn load_rows(&self, panel: &RowPanel<'_>, x: &mut [T]) -> bool {
        let x = &mut x[..panel.rows.len() * self.stride];
        gather_points(self.simd, self.x, self.coordinate_sum, |lane| panel.get_row_index(lane), x);
        is_all_finite(self.simd, x)
    }

    /// Fills `tile` with the costs of the rows in `x`. Unless `derivatives` is empty, it receives the derivative of
    /// each cost with respect to its coordinate sum. `packed` and `expansion` are scratch.
    pub fn compute_costs(
        &self,
        panel: &RowPanel<'_>,
        [x, packed]: [&mut [T]; 2],
        expansion: Option<&mut [T]>,
        tile: &mut [T],
        derivatives: &mut [T],
    ) -> Result<()> {
        let x = &x[..panel.rows.len() * self.stride];
        match (self.coordinate_sum, panel.first_target) {
            (CoordinateSum::AbsoluteDifferences, Some(first_target)) => {
                self.compute_range_sums::<AbsoluteDifference>(x, first_target, packed, expansion, tile)?
            }
            (CoordinateSum::AbsoluteDifferences, None) => {
                self.compute_list_sums::<AbsoluteDifference>(x, panel, tile)
            }
            (_, Some(first_target)) => {
                self.compute_range_sums::<SquaredDifference>(x, first_target, packed, expansion, tile)?
            }
            (_, None) => self.compute_list_sums::<SquaredDifference>(x, panel, tile),
        }
        if !self.is_linear() {
            self.apply_transform(tile, derivatives);
        }
        let Some(target_costs) = &self.target_costs else { return Ok(()) };
        let simd = self.simd;
        match panel.first_target {
            Some(first_target) => vectorised!(simd, {
                for (step, &target_cost) in tile.chunks_exact_mut(Self::NR).zip(&target_costs[first_target..])
                {
                    let [left, right]: PanelVector<I, T> = load_step(simd, step);
                    store_step([left + simd.splat(target_cost), right + simd.splat(target_cost)], step);
                }
            }),
            None => {
                for lane in 0..panel.rows.len() {
                    for (step, &j) in tile.chunks_exact_mut(Self::NR).zip(panel.get_target_list(lane)) {
                        step[lane] = T::from_f64(step[lane].to_f64() + target_costs[j as usize].to_f64());
                    }
                }
            }
        }
        Ok(())
    }

    /// Coordinate sums for rows that share a range of targets. The rows are the GEMM microkernel's packed panel.
    fn compute_range_sums<P: PairwiseOp>(
        &self,
        x: &[T],
        first_target: usize,
        packed: &mut [T],
        expansion: Option<&mut [T]>,
        tile: &mut [T],
    ) -> Result<()> {
        let (simd, dimension, stride) = (self.simd, self.dimension, self.stride);
        let (rows, packed) =
            (x.len() / stride, &mut packed[..dimension.next_multiple_of(MAX_LANES) * Self::NR]);
        if rows < Self::NR {
            packed.fill(T::zeroed());
        }
        let view = MatrixView::new(x, rows, stride).expect("x has rows · stride elements");
        pack_b_block(FmaArithmetic::new(simd, T::DTYPE.into()), view, packed.len(), packed);
        let compute_explicit = |steps: Range<usize>, tile: &mut [T]| {
            let targets = (&self.targets[(first_target + steps.start) * stride..], stride);
            let tile = &mut tile[steps.start * Self::NR..];
            vectorised!(simd, {
                compute_pairwise_strided::<I, T, P>(
                    simd,
                    targets,
                    steps.len(),
                    (&packed[..dimension * Self::NR], dimension),
                    #[inline(always)]
                    |step, _, sums| {
                        store_step(sums, &mut tile[step * Self::NR..][..Self::NR]);
                    },
                );
            });
        };
        match self.centred_targets.as_ref().zip(expansion) {
            Some((targets, scratch)) => {
                targets.compute_sums(x, first_target, scratch, tile, &compute_explicit)
            }
            None => {
                for_each_block(tile.len() / Self::NR, self.observer, |steps| compute_explicit(steps, tile))
            }
        }
    }

    /// Coordinate sums for rows with their own target lists. Each pair is reduced separately, with coordinates in the
    /// lanes.
    fn compute_list_sums<P: PairwiseOp>(&self, x: &[T], panel: &RowPanel<'_>, tile: &mut [T]) {
        let (simd, stride, y) = (self.simd, self.stride, &*self.targets);
        vectorised!(simd, {
            let (lanes, zero, last) = (lane_count::<I, T>(), simd.splat_as::<T>(0.0), panel.rows.len() - 1);
            for first_lane in [0, lanes] {
                // Padding lanes and steps compute an arbitrary valid pair, which is masked later.
                let rows: [_; MAX_LANES] = std::array::from_fn(|lane| last.min(first_lane + lane));
                let lists = rows.map(|row| panel.get_target_list(row));
                for (step, out) in tile.chunks_exact_mut(Self::NR).enumerate() {
                    let mut sums = [zero; MAX_LANES];
                    for k in (0..stride).step_by(lanes) {
                        for lane in 0..lanes {
                            let j = lists[lane].get(step).map_or(0, |&j| j as usize);
                            sums[lane] = P::accumulate(
                                sums[lane],
                                simd.load(&x[rows[lane] * stride + k..]),
                                simd.load(&y[j * stride + k..]),
                            );
                        }
                    }
                    reduce_sum_each(sums).store(&mut out[first_lane..]);
                }
            }
        });
    }

    /// Replaces coordinate sums by costs. The derivative of a power is defined as zero where the sum is zero.
    fn apply_transform(&self, tile: &mut [T], derivatives: &mut [T]) {
        let (simd, lanes) = (self.simd, lane_count::<I, T>());
        vectorised!(simd, {
            let (one, infinity) = (simd.splat_as::<T>(1.0), simd.splat_as::<T>(f64::INFINITY));
            for (index, sums) in tile.chunks_exact_mut(lanes).enumerate() {
                let sum = simd.load(sums);
                let cost = match self.transform {
                    CostTransform::Power(0.5) => sum.sqrt(),
                    CostTransform::Power(power) => {
                        let log = log2(sum) * one.splat_like(power);
                        log.select_less(one.splat_like(T::EXPONENT_BIAS), exp2_full_range(log), infinity)
                            .zero_unless_positive(sum)
                    }
                    CostTransform::LogOnePlus => ln_1p(sum),
                };
                // A sum near overflow is outside the domain of `log2`, which would return a wrong finite value.
                sum.select_less(one.splat_like(-T::MIN_FINITE / 8.0), cost, infinity).store(sums);
                if !derivatives.is_empty() {
                    let derivative = match self.transform {
                        CostTransform::Power(power) => {
                            (cost * one.splat_like(power) / sum).zero_unless_positive(sum)
                        }
                        CostTransform::LogOnePlus => one / (one + sum),
                    };
                    derivative.store(&mut derivatives[index * lanes..]);
                }
            }
        });
    }
}

/// `2^x` down to the smallest normal number, where [`exp2`] alone would flush to zero.
#[inline(always)]
fn exp2_full_range<V: Vector>(x: V) -> V {
    let root = exp2(x * x.splat_like(0.5));
    x.select_less(x.splat_like(1.0 - V::Elem::EXPONENT_BIAS), x.splat_like(0.0), root * root)
}

/// Copies point `get_index(position)` to each position of `out`, padded to whole vectors. For the cosine cost, it is
/// scaled to the norm `√½`.
fn gather_points<I: Simd, T: Float>(
    simd: I,
    points: View<'_>,
    coordinate_sum: CoordinateSum,
    get_index: impl Fn(usize) -> usize,
    out: &mut [T],
) {
    let (lanes, dimension) = (lane_count::<I, T>(), points.cols());
    let padded_points = out.chunks_exact_mut(dimension.next_multiple_of(lanes)).enumerate();
    if let Some(points) = points
        .typed::<T>()
        .filter(|points| points.has_contiguous_rows() && coordinate_sum != CoordinateSum::NormalisedSquares)
    {
        return vectorised!(simd, {
            for (position, out) in padded_points {
                for (point, out) in
                    points.row(get_index(position)).chunks(lanes).zip(out.chunks_exact_mut(lanes))
                {
                    simd.load_partial(point).store(out);
                }
            }
        });
    }
    for (position, out) in padded_points {
        let i = get_index(position);
        let scale = if coordinate_sum == CoordinateSum::NormalisedSquares {
            FRAC_1_SQRT_2 / compute_norm(points, i)
        } else {
            1.0
        };
        out[dimension..].fill(T::zeroed());
        with_view!(points, points => for (k, out) in out[..dimension].iter_mut().enumerate() {
            *out = T::from_f64(scale * points.get(i, k).to_f64());
        });
    }
}
