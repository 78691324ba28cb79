//! A conditional-softmax problem. It is generic over how it refers to its data, so that the tape can record one.

use std::convert::Infallible;

use crate::array::{Dtype, Output, View};
use crate::error::Error;
use crate::geometry::Cost;

/// The cost of a pair of points.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum PairCost {
    /// A distance to a positive power `r`. The default is the Euclidean distance, squared.
    Power(Cost, f64),
    /// `ln(1 + |x - y|²)`.
    LogOnePlusSquare,
}

impl Default for PairCost {
    fn default() -> Self {
        Self::Power(Cost::Euclidean, 2.0)
    }
}

/// The term that is summed over a pair's coordinates.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CoordinateSum {
    Squares,
    AbsoluteDifferences,
    /// Squares, once the points are scaled to the norm `√½`.
    NormalisedSquares,
}

/// The function from that sum to the cost.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CostTransform {
    Power(f64),
    LogOnePlus,
}

impl PairCost {
    /// `"log1p"`, or the name of a [`Cost`] to the power `r`. That defaults to 2 for `"euclidean"`, and otherwise to 1.
    pub fn named(name: &str, r: Option<f64>) -> Result<Self, Error> {
        match (name.parse(), name.eq_ignore_ascii_case("log1p")) {
            (Ok(cost), _) => {
                Ok(Self::Power(cost, r.unwrap_or(if cost == Cost::Euclidean { 2.0 } else { 1.0 })))
            }
            (_, true) if r.is_none_or(|r| r == 1.0) => Ok(Self::LogOnePlusSquare),
            (_, true) => Err(Error::invalid("r", "must be 1 or unset if cost is \"log1p\"")),
            (Err(Error::Invalid { reason, .. }), _) => Err(Error::invalid("cost", reason + ", log1p")),
            (Err(error), _) => Err(error),
        }
    }

    pub(crate) fn decompose(self) -> (CoordinateSum, CostTransform) {
        match self {
            Self::Power(Cost::Euclidean, r) => (CoordinateSum::Squares, CostTransform::Power(r / 2.0)),
            Self::Power(Cost::SqEuclidean, r) => (CoordinateSum::Squares, CostTransform::Power(r)),
            Self::Power(Cost::L1, r) => (CoordinateSum::AbsoluteDifferences, CostTransform::Power(r)),
            Self::Power(Cost::Cosine, r) => (CoordinateSum::NormalisedSquares, CostTransform::Power(r)),
            Self::LogOnePlusSquare => (CoordinateSum::Squares, CostTransform::LogOnePlus),
        }
    }
}

/// The targets to which each row may be transported. `L` refers to a list of `u32`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Support<L> {
    /// Every target.
    All,
    /// The targets with the row's label.
    Labels {
        /// One label for each row.
        x: L,
        /// One label for each target.
        y: L,
    },
    /// Row `i` has the targets `targets[starts[i]..starts[i + 1]]`.
    Lists {
        /// `n + 1` non-decreasing offsets, from 0 to the length of `targets`.
        starts: L,
        /// The concatenated lists of target indices.
        targets: L,
    },
}

/// The weights `q` on each row's support. Zero forbids a pair. `M` refers to a matrix.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Prior<M> {
    /// Equal weights.
    Uniform,
    /// A column with one weight for each target.
    Targets(M),
    /// An `n × m` matrix.
    Pairs(M),
    /// A column with one weight for each entry of [`Support::Lists`].
    Edges(M),
    /// `1 / (1 + cost)` between another pair of point clouds, such as the inputs whose embeddings are `x` and `y`.
    StudentT {
        /// One point for each row.
        x: M,
        /// One point for each target.
        y: M,
        /// Their cost.
        cost: PairCost,
    },
}

/// Conditional-softmax transport from the rows of `x` to the targets `y`: half a Sinkhorn iteration.
///
/// ```text
/// c[i][j] = cost(x[i], y[j]) + target_costs[j]
/// F[i]    = -lambda ln Σ_j q[i][j] exp(-c[i][j] / lambda)
/// p[i][j] = q[i][j] exp((F[i] - c[i][j]) / lambda)
/// ```
///
/// `lambda = 0` is the hard minimum, and `lambda = ∞` is the mean under `q`. A row with an empty support, such as a
/// singleton class, has `F = 0` and no gradient. Over [`View`]s it is evaluated directly; over
/// [`Var`](crate::tape::Var)s it is a node for a tape.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Conditional<M, L> {
    pub(crate) x: M,
    pub(crate) y: M,
    /// Whether `y` is `x`, and target `i` is excluded from the support of row `i`.
    pub(crate) within: bool,
    pub(crate) lambda: f64,
    pub(crate) cost: PairCost,
    pub(crate) target_costs: Option<M>,
    pub(crate) support: Support<L>,
    /// The labels of the rows and of the targets, with [`Support::All`]. Only a GPU backend receives them.
    pub(crate) label_columns: Option<[M; 2]>,
    pub(crate) prior: Prior<M>,
    pub(crate) normalise: bool,
    /// The `x`, `y` and `target_costs` from which `p` is computed, if they differ from the ones above.
    pub(crate) frozen: Option<(M, M, Option<M>)>,
}

impl<M: Copy, L: Copy> Conditional<M, L> {
    /// From the `n` points `x` to the `m` points `y`.
    pub fn between(x: impl Into<M>, y: impl Into<M>, lambda: f64) -> Self {
        Self {
            x: x.into(),
            y: y.into(),
            within: false,
            // This turns -0 into 0.
            lambda: lambda + 0.0,
            cost: PairCost::default(),
            target_costs: None,
            support: Support::All,
            label_columns: None,
            prior: Prior::Uniform,
            normalise: true,
            frozen: None,
        }
    }

    /// From each point of `x` to the others. A point is never its own target.
    pub fn within(x: impl Into<M>, lambda: f64) -> Self {
        let x = x.into();
        Self { within: true, ..Self::between(x, x, lambda) }
    }

    /// Sets the cost of a pair.
    pub fn cost(self, cost: PairCost) -> Self {
        Self { cost, ..self }
    }

    /// Adds a column with one cost for each target.
    pub fn target_costs(self, costs: impl Into<M>) -> Self {
        Self { target_costs: Some(costs.into()), ..self }
    }

    /// Restricts the targets of each row.
    pub fn support(self, support: Support<L>) -> Self {
        Self { support, label_columns: None, ..self }
    }

    /// Sets the prior, which is a constant for gradients.
    pub fn prior(self, prior: Prior<M>) -> Self {
        Self { prior, ..self }
    }

    /// Disables the scaling of each row's prior to a sum of 1. A uniform prior then has the weight 1.
    pub fn unnormalised(self) -> Self {
        Self { normalise: false, ..self }
    }

    /// Takes `p` from these earlier copies of the points and target costs. The value is then `Σ_j p[i][j] c[i][j]`,
    /// and gradients hold `p` fixed, with no need to store it.
    pub fn frozen(self, x: impl Into<M>, y: impl Into<M>, target_costs: Option<M>) -> Self {
        Self { frozen: Some((x.into(), y.into(), target_costs)), ..self }
    }

    /// The same problem, with every reference to data converted.
    pub(crate) fn convert<N, K>(
        &self,
        mut convert_matrix: impl FnMut(M) -> N,
        mut convert_list: impl FnMut(L) -> K,
    ) -> Conditional<N, K> {
        let Ok(converted) =
            self.try_convert::<_, _, Infallible>(|m| Ok(convert_matrix(m)), |l| Ok(convert_list(l)));
        converted
    }

    pub(crate) fn try_convert<N, K, E>(
        &self,
        mut convert_matrix: impl FnMut(M) -> Result<N, E>,
        mut convert_list: impl FnMut(L) -> Result<K, E>,
    ) -> Result<Conditional<N, K>, E> {
        let Self { within, lambda, cost, normalise, .. } = *self;
        let support = match self.support {
            Support::All => Support::All,
            Support::Labels { x, y } => Support::Labels { x: convert_list(x)?, y: convert_list(y)? },
            Support::Lists { starts, targets } => {
                Support::Lists { starts: convert_list(starts)?, targets: convert_list(targets)? }
            }
        };
        let prior = match self.prior {
            Prior::Uniform => Prior::Uniform,
            Prior::Targets(q) => Prior::Targets(convert_matrix(q)?),
            Prior::Pairs(q) => Prior::Pairs(convert_matrix(q)?),
            Prior::Edges(q) => Prior::Edges(convert_matrix(q)?),
            Prior::StudentT { x, y, cost } => {
                Prior::StudentT { x: convert_matrix(x)?, y: convert_matrix(y)?, cost }
            }
        };
        let label_columns = match self.label_columns {
            Some([x, y]) => Some([convert_matrix(x)?, convert_matrix(y)?]),
            None => None,
        };
        let mut convert_inputs = |(x, y, costs): (M, M, Option<M>)| {
            Ok((convert_matrix(x)?, convert_matrix(y)?, costs.map(&mut convert_matrix).transpose()?))
        };
        let frozen = self.frozen.map(&mut convert_inputs).transpose()?;
        let (x, y, target_costs) = convert_inputs((self.x, self.y, self.target_costs))?;
        Ok(Conditional {
            x,
            y,
            within,
            lambda,
            cost,
            target_costs,
            support,
            label_columns,
            prior,
            normalise,
            frozen,
        })
    }
}

impl<'a> Conditional<View<'a>, &[u32]> {
    /// Sets the support as [`Support::Labels`] does, from columns of finite numbers. They may be in device memory.
    pub fn label_columns(self, x: impl Into<View<'a>>, y: impl Into<View<'a>>) -> Self {
        Self { support: Support::All, label_columns: Some([x.into(), y.into()]), ..self }
    }

    /// The type that costs are evaluated in.
    pub(crate) fn dtype(&self) -> Dtype {
        self.x.dtype().max(self.y.dtype())
    }
}

/// The outputs of one pass. Outputs have the points' type, or f64.
pub(crate) enum ConditionalPass<'a> {
    /// One value for each row.
    Values(Output<'a>),
    /// `p`, into a zeroed buffer: one entry for each of [`Support::Lists`], or else `n × m`.
    Plan(Output<'a>),
    /// The gradients of `Σ weights[i] F[i]` in `x`, `y` and the target costs.
    Gradients { weights: View<'a>, x: Output<'a>, y: Output<'a>, target_costs: Option<Output<'a>> },
}

/// A backend's error for a row whose prior is zero on all of its non-empty support.
pub(crate) fn build_zero_prior_error(row: usize) -> Error {
    Error::invalid("prior", format!("is zero for every target of row {row}"))
}
