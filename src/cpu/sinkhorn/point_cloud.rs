//! Operations on one point cloud in f64: its mean and covariance, centring, and exact pairwise sums.

use crate::array::{Dtype, Matrix, MatrixView, Real, View, with_view};
use crate::backend::sinkhorn::{argmax, build_cost_range_error};
use crate::cpu::context::CpuContext;
use crate::cpu::gemm::{PairwiseOp, Product};
use crate::cpu::partition::Partition;
use crate::cpu::simd::{Simd, Vector, vectorised};
use crate::error::Result;

/// Evaluates `$body` with `$d` a constant if it is small, so that loops over a point's coordinates unroll.
macro_rules! with_dimension {
    ($dimension:expr, $d:ident => $body:expr) => {
        match $dimension {
            2 => {
                let $d = 2;
                $body
            }
            3 => {
                let $d = 3;
                $body
            }
            $d => $body,
        }
    };
}

/// Points with contiguous rows.
enum PointStorage<'a> {
    Borrowed(View<'a>),
    F32(Matrix<f32>),
    F64(Matrix<f64>),
}

pub(super) struct PointCloud<'a> {
    storage: PointStorage<'a>,
    /// A factor for each point. Empty if the points are not normalised.
    scales: Vec<f64>,
}

/// `|p|²` and `p · direction` for a centred point `p`, from which the cost's offsets follow.
#[derive(Clone, Copy)]
pub(super) struct CentredPointTerms {
    pub squared_norm: f64,
    pub projection: f64,
}

impl<'a> PointCloud<'a> {
    /// Borrows `points` if their rows are contiguous, and copies them otherwise.
    pub fn new(points: View<'a>) -> Result<Self> {
        let all_rows = 0..points.rows();
        let storage = match points.dtype() {
            _ if points.has_contiguous_rows() => PointStorage::Borrowed(points),
            Dtype::F32 => PointStorage::F32(points.gather(all_rows)?),
            Dtype::F64 => PointStorage::F64(points.gather(all_rows)?),
        };
        Ok(Self { storage, scales: Vec::new() })
    }

    /// Scales the points to unit norm. A zero point stays at the origin.
    pub fn normalise_points<I: Simd>(&mut self, simd: I, cpu: CpuContext<'_>) -> Result<()> {
        let points = self.as_view();
        let mut scales = vec![0.0; points.rows()];
        let partition = Partition::from_work(points.rows(), points.rows() * points.cols() * 8);
        cpu.map_chunks(partition.zip_chunks(&mut scales, 1), |(rows, scales)| {
            with_view!(points, points => vectorised!(simd, for (i, scale) in rows.zip(scales) {
                let point = (points.row(i), 1.0);
                let norm = match reduce_point_pair::<I, Product>(simd, point, point) {
                    squared_norm if (1e-280..1e280).contains(&squared_norm) => squared_norm.sqrt(),
                    _ => point.0.iter().fold(0.0, |norm, x| x.to_f64().hypot(norm)),
                };
                *scale = if norm == 0.0 { 0.0 } else { 1.0 / norm };
            }));
            Ok(())
        })?;
        self.scales = scales;
        Ok(())
    }

    #[inline(always)]
    fn as_view(&self) -> View<'_> {
        match &self.storage {
            PointStorage::Borrowed(view) => *view,
            PointStorage::F32(matrix) => matrix.into(),
            PointStorage::F64(matrix) => matrix.into(),
        }
    }

    #[inline(always)]
    pub fn get_scale(&self, i: usize) -> f64 {
        self.scales.get(i).copied().unwrap_or(1.0)
    }

    pub fn read_point(&self, i: usize, out: &mut [f64]) {
        let scale = self.get_scale(i);
        with_view!(self.as_view(), points => {
            out.iter_mut().zip(points.row(i)).for_each(|(out, x)| *out = scale * x.to_f64())
        });
    }

    /// The weighted mean. It is accumulated relative to one of the points, so identical points centre to exactly zero.
    /// Every coordinate contributes, so this is also the check for NaN and infinity.
    pub fn compute_mean<I: Simd>(&self, simd: I, weights: &[f64], cpu: CpuContext<'_>) -> Result<Vec<f64>> {
        let (points, pivot) = (self.as_view(), argmax(weights));
        let mut mean = vec![0.0; points.cols()];
        self.read_point(pivot, &mut mean);
        let partition = Partition::from_work(points.rows(), points.rows() * points.cols() * 8);
        let partials = cpu.map_chunks(partition.iter_ranges(), |rows| {
            let weighted = rows.map(|i| (i, weights[i], self.get_scale(i)));
            Ok(with_view!(points, points => compute_weighted_sum(simd, points, weighted, &mean)))
        })?;
        let total: f64 = partials.iter().map(|(_, weight)| weight).sum();
        for (sum, _) in partials {
            mean.iter_mut().zip(sum).for_each(|(mean, sum)| *mean += sum / total);
        }
        if mean.iter().all(|x| x.is_finite()) { Ok(mean) } else { Err(build_cost_range_error()) }
    }

    /// Writes `point - centre` to `out` for each of `rows`, contiguously.
    pub fn centre_points<I: Simd, T: Real>(
        &self,
        simd: I,
        rows: impl ExactSizeIterator<Item = usize>,
        [centre, direction]: [&[f64]; 2],
        out: &mut [T],
    ) -> Vec<CentredPointTerms> {
        let mut terms = Vec::with_capacity(rows.len());
        with_view!(self.as_view(), points => vectorised!(simd, with_dimension!(centre.len(), d => {
            for (i, out) in rows.zip(out.chunks_exact_mut(d)) {
                let point = (&points.row(i)[..d], self.get_scale(i));
                terms.push(centre_point(simd, point, &centre[..d], &direction[..d], out));
            }
        })));
        terms
    }

    /// `Σ w (p - centre)(p - centre)ᵀ`, row-major.
    pub fn compute_covariance<I: Simd>(&self, simd: I, weights: &[f64], centre: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; centre.len().pow(2)];
        with_view!(self.as_view(), points => vectorised!(simd, with_dimension!(centre.len(), d => {
            let (sums, centre) = (&mut sums[..d * d], &centre[..d]);
            for (i, weight) in weights.iter().enumerate() {
                let (point, scale) = (&points.row(i)[..d], self.get_scale(i));
                for (k, sums) in sums.chunks_exact_mut(d).enumerate() {
                    let factor = weight * (scale * point[k].to_f64() - centre[k]);
                    for l in 0..d {
                        sums[l] += factor * (scale * point[l].to_f64() - centre[l]);
                    }
                }
            }
        })));
        sums
    }

    /// `Σ_k P(self[i][k], other[j][k])`, in f64.
    #[inline(always)]
    pub fn compute_pairwise<I: Simd, P: PairwiseOp>(&self, simd: I, i: usize, other: &Self, j: usize) -> f64 {
        with_view!(self.as_view(), x => with_view!(other.as_view(), y => {
            reduce_point_pair::<I, P>(simd, (x.row(i), self.get_scale(i)), (y.row(j), other.get_scale(j)))
        }))
    }
}

/// `Σ w (scale · p - pivot)` and `Σ w`, over the `(row, w, scale)` of `weighted`.
fn compute_weighted_sum<I: Simd, S: Real>(
    simd: I,
    points: MatrixView<'_, S>,
    weighted: impl Iterator<Item = (usize, f64, f64)>,
    pivot: &[f64],
) -> (Vec<f64>, f64) {
    let (mut sum, mut total) = (vec![0.0; pivot.len()], 0.0);
    vectorised!(simd, {
        with_dimension!(pivot.len(), d => {
            for (i, weight, scale) in weighted {
                for ((sum, x), pivot) in sum[..d].iter_mut().zip(&points.row(i)[..d]).zip(&pivot[..d]) {
                    *sum += weight * (scale * x.to_f64() - pivot);
                }
                total += weight;
            }
        })
    });
    (sum, total)
}

#[inline(always)]
fn centre_point<I: Simd, S: Real, T: Real>(
    simd: I,
    (point, scale): (&[S], f64),
    centre: &[f64],
    direction: &[f64],
    out: &mut [T],
) -> CentredPointTerms {
    let step = 2 * I::F64::LANES;
    let vectorised_len = point.len() / step * step;
    let (mut squared_norm, mut projection) = (0.0, 0.0);
    if vectorised_len > 0 {
        let mut sums = [[simd.splat(0.0f64); 2]; 2];
        let inputs =
            point.chunks_exact(step).zip(centre.chunks_exact(step)).zip(direction.chunks_exact(step));
        for (((x, centre), direction), out) in inputs.zip(out.chunks_exact_mut(step)) {
            for (half, [squared_norm, projection]) in sums.iter_mut().enumerate() {
                let k = half * I::F64::LANES;
                let centred = simd.load_as_f64(&x[k..]) * simd.splat(scale) - simd.load(&centre[k..]);
                simd.store_from_f64(centred, &mut out[k..]);
                (*squared_norm, *projection) = (
                    centred.mul_add(centred, *squared_norm),
                    centred.mul_add(simd.load(&direction[k..]), *projection),
                );
            }
        }
        (squared_norm, projection) =
            ((sums[0][0] + sums[1][0]).reduce_sum(), (sums[0][1] + sums[1][1]).reduce_sum());
    }
    for k in vectorised_len..point.len() {
        let centred = scale * point[k].to_f64() - centre[k];
        out[k] = T::from_f64(centred);
        (squared_norm, projection) = (squared_norm + centred * centred, projection + centred * direction[k]);
    }
    CentredPointTerms { squared_norm, projection }
}

#[inline(always)]
fn reduce_point_pair<I: Simd, P: PairwiseOp>(
    simd: I,
    (x, x_scale): (&[impl Real], f64),
    (y, y_scale): (&[impl Real], f64),
) -> f64 {
    let step = 4 * I::F64::LANES;
    let zero = simd.splat(0.0f64);
    let (mut sums, mut tail) = ([zero; 4], zero);
    let (x, y) = (x.chunks_exact(step), y.chunks_exact(step));
    for (x, y) in x.remainder().iter().zip(y.remainder()) {
        tail = P::accumulate(tail, simd.splat(x_scale * x.to_f64()), simd.splat(y_scale * y.to_f64()));
    }
    for (x, y) in x.zip(y) {
        for (k, sum) in sums.iter_mut().enumerate() {
            let (x, y) =
                (simd.load_as_f64(&x[k * I::F64::LANES..]), simd.load_as_f64(&y[k * I::F64::LANES..]));
            *sum = P::accumulate(*sum, x * simd.splat(x_scale), y * simd.splat(y_scale));
        }
    }
    // Every lane of `tail` holds the same sum.
    tail.mul_add(tail.splat_like(1.0 / I::F64::LANES as f64), (sums[0] + sums[1]) + (sums[2] + sums[3]))
        .reduce_sum()
}
