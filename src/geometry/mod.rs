//! The source of a problem's costs: two point clouds with a cost function, or a given matrix.
//!
//! Only this module and the backends match on the variants of [`Geometry`]. Solvers use its methods.

mod cost;
pub(crate) mod spatial_order;
mod validation;

pub use cost::Cost;
use cost::evaluate_pair;
pub(crate) use validation::find_invalid_point;

use crate::array::{Dtype, Matrix, Real, Tensor, View, with_view};
use crate::error::Result;

/// The largest coordinate accepted: the variance of squared distances must fit in f64.
pub(crate) const MAX_COORDINATE: f64 = 1e70;
/// The largest cost whose square can be summed in f64.
pub(crate) const MAX_COST: f64 = 1e140;
/// The time of one exponential and its share of the reductions, in multiply-adds.
const EXPONENTIAL_WORK: usize = 16;

/// An `n × m` cost, not necessarily stored.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Geometry<'a> {
    Points { x: View<'a>, y: View<'a>, cost: Cost },
    Matrix(View<'a>),
}

/// The coordinates of a geometry that has them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PointClouds<'a> {
    pub x: View<'a>,
    pub y: View<'a>,
    pub cost: Cost,
}

/// A copy of some of the rows and columns of a geometry.
pub(crate) enum GatheredGeometry {
    Points { x: Tensor, y: Tensor, cost: Cost },
    Matrix(Tensor),
}

impl GatheredGeometry {
    pub fn view(&self) -> Geometry<'_> {
        match self {
            Self::Points { x, y, cost } => Geometry::Points { x: x.view(), y: y.view(), cost: *cost },
            Self::Matrix(c) => Geometry::Matrix(c.view()),
        }
    }
}

impl<'a> From<PointClouds<'a>> for Geometry<'a> {
    fn from(PointClouds { x, y, cost }: PointClouds<'a>) -> Self {
        Self::Points { x, y, cost }
    }
}

impl<'a> Geometry<'a> {
    pub fn from_matrix(c: View<'a>) -> Self {
        Self::Matrix(c)
    }

    /// The points, for the algorithms that need coordinates: divergences, position gradients and multiscale solves.
    pub fn as_point_clouds(&self) -> Option<PointClouds<'a>> {
        match *self {
            Self::Points { x, y, cost } => Some(PointClouds { x, y, cost }),
            Self::Matrix(_) => None,
        }
    }

    /// The stored costs, for the algorithms that need every entry in memory.
    pub fn as_matrix(&self) -> Option<View<'a>> {
        match *self {
            Self::Points { .. } => None,
            Self::Matrix(c) => Some(c),
        }
    }

    /// Copies the listed `rows` and `columns`, neither of them empty, from host memory.
    pub fn gather(&self, rows: &[usize], columns: &[usize]) -> Result<GatheredGeometry> {
        match *self {
            Self::Points { x, y, cost } => {
                let coordinates: Vec<usize> = (0..x.cols()).collect();
                let (x, y) = (x.gather_block(rows, &coordinates)?, y.gather_block(columns, &coordinates)?);
                Ok(GatheredGeometry::Points { x, y, cost })
            }
            Self::Matrix(c) => c.gather_block(rows, columns).map(GatheredGeometry::Matrix),
        }
    }

    pub fn get_cost_function(&self) -> Option<Cost> {
        self.as_point_clouds().map(|clouds| clouds.cost)
    }

    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Points { x, y, .. } => (x.rows(), y.rows()),
            Self::Matrix(c) => c.shape(),
        }
    }

    /// The caller's arrays, each with the name of its argument.
    pub fn iter_inputs(&self) -> impl Iterator<Item = (&'static str, View<'a>)> + use<'a> {
        let inputs = match *self {
            Self::Points { x, y, .. } => [Some(("x", x)), Some(("y", y))],
            Self::Matrix(c) => [Some(("c", c)), None],
        };
        inputs.into_iter().flatten()
    }

    /// The same geometry over copies of [`Self::iter_inputs`].
    pub fn with_inputs<'b>(&self, inputs: &'b [Matrix<f64>]) -> Geometry<'b> {
        match *self {
            Self::Points { cost, .. } => {
                Geometry::Points { x: (&inputs[0]).into(), y: (&inputs[1]).into(), cost }
            }
            Self::Matrix(_) => Geometry::Matrix((&inputs[0]).into()),
        }
    }

    /// The highest precision of the inputs.
    pub fn dtype(&self) -> Dtype {
        self.iter_inputs().fold(Dtype::F32, |dtype, (_, input)| dtype.max(input.dtype()))
    }

    pub fn is_on_device(&self) -> bool {
        self.iter_inputs().any(|(_, input)| input.is_on_device())
    }

    /// Whether `C = Cᵀ` is known without reading the cost.
    pub fn is_symmetric(&self) -> bool {
        self.as_point_clouds().is_some_and(|PointClouds { x, y, .. }| x.equals(y))
    }

    /// Whether entries may be negative, infinite, or finite penalties of any size. Otherwise they are distances.
    pub fn has_arbitrary_entries(&self) -> bool {
        matches!(self, Self::Matrix(_))
    }

    /// Whether a solve is faster on the transpose. The solver's vectors have one element for each column.
    pub fn prefers_transpose(&self) -> bool {
        let (n, m) = self.shape();
        match self {
            Self::Points { .. } => m > n,
            // Strided reads are slow, and only a very lopsided matrix makes up for them.
            Self::Matrix(c) if c.has_contiguous_rows() => m > 32 * n,
            Self::Matrix(_) => n <= 32 * m,
        }
    }

    /// The approximate multiply-adds of one entry in one pass, its exponential included.
    pub fn estimate_work_per_entry(&self) -> usize {
        match self {
            Self::Points { x, .. } => x.cols().saturating_add(EXPONENTIAL_WORK),
            Self::Matrix(_) => EXPONENTIAL_WORK,
        }
    }

    /// The approximate multiply-adds of one pass.
    pub fn estimate_work(&self) -> usize {
        self.count_entries().saturating_mul(self.estimate_work_per_entry())
    }

    /// `n · m`, saturated.
    pub fn count_entries(&self) -> usize {
        let (n, m) = self.shape();
        n.saturating_mul(m)
    }

    /// The approximate number of floats that a solve keeps on a device.
    pub fn estimate_device_elements(&self) -> usize {
        let (n, m) = self.shape();
        let stored_entries = if matches!(self, Self::Matrix(_)) { self.count_entries() } else { 0 };
        (n + m).saturating_mul(self.estimate_work_per_entry()).saturating_add(stored_entries)
    }

    /// `C[i][j]` for each index pair, from host memory.
    pub fn evaluate_costs(&self, pairs: &[[u32; 2]]) -> Vec<f64> {
        let indices = pairs.iter().map(|pair| pair.map(|index| index as usize));
        match *self {
            Self::Points { x, y, cost } => with_view!(x, x => with_view!(y, y => {
                indices.map(|[i, j]| evaluate_pair(cost, (x, i), (y, j))).collect()
            })),
            Self::Matrix(c) => with_view!(c, c => indices.map(|[i, j]| c.get(i, j).to_f64()).collect()),
        }
    }

    pub fn transposed(self) -> Self {
        match self {
            Self::Points { x, y, cost } => Self::Points { x: y, y: x, cost },
            Self::Matrix(c) => Self::Matrix(c.transposed()),
        }
    }
}
