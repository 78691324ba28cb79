//! The arguments of a conditional softmax other than its points and target costs. A batch shares them.

use numpy::PyReadonlyArray1;
use numpy::prelude::*;
use pyo3::prelude::*;
use wasserkern::{PairCost, Prior, Support, View};

use crate::array::to_real_array;
use crate::columns::ColumnNames;
use crate::cuda::CudaArray;
use crate::error::to_exception;
use crate::retained::{RetainedArray, Retention};
use crate::types::Object;

pub type ConditionalProblem<'a> = wasserkern::Conditional<View<'a>, &'a [u32]>;
/// The cost's name, and r.
pub type CostArgument = (String, Option<f64>);
/// `(true, starts, targets)` for neighbour lists in CSR layout, or `(false, x_labels, y_labels)` for class indices.
pub type SupportArgument<'py> = (bool, PyReadonlyArray1<'py, u32>, PyReadonlyArray1<'py, u32>);
/// The kind of prior, and its one or two arrays.
pub type PriorArgument<'py> = (String, Object<'py>, Option<Object<'py>>);

pub struct ConditionalOptions {
    pub lambda: f64,
    pub cost: CostArgument,
    pub support: Support<Vec<u32>>,
    prior: Prior<RetainedArray>,
    pub normalise: bool,
}

fn parse_prior(
    (kind, first, second): PriorArgument<'_>,
    retention: Retention,
) -> PyResult<Prior<RetainedArray>> {
    let retain = |name, object: &Object<'_>| RetainedArray::new(name, object, &[1, 2], retention);
    if kind == "student_t" {
        let (second, _) =
            ColumnNames::new(&first)?.align_columns("student_t", second.as_ref().unwrap_or(&first))?;
        let (x, y) = (retain("student_t", &first)?, retain("student_t", &second)?);
        return Ok(Prior::StudentT { x, y, cost: PairCost::default() });
    }
    if kind == "edges" {
        return retain("neighbour_prior", &first).map(Prior::Edges);
    }
    let (prior, dimension_count) = match first.cast_exact::<CudaArray>() {
        Ok(array) => (first.clone(), array.get().shape.len()),
        Err(_) => {
            to_real_array("prior", &first, &[1, 2]).map(|array| (array.clone().into_any(), array.ndim()))?
        }
    };
    match dimension_count {
        1 => retain("prior", &prior).map(Prior::Targets),
        _ => RetainedArray::new("prior", &prior, &[2], retention.without_copy()).map(Prior::Pairs),
    }
}

impl ConditionalOptions {
    pub fn parse(
        lambda: f64,
        cost: CostArgument,
        support: Option<SupportArgument<'_>>,
        prior: Option<PriorArgument<'_>>,
        normalise: bool,
        retention: Retention,
    ) -> PyResult<Self> {
        let support = match support {
            None => Support::All,
            Some((false, x, y)) => Support::Labels { x: x.to_vec()?, y: y.to_vec()? },
            Some((true, starts, targets)) => {
                Support::Lists { starts: starts.to_vec()?, targets: targets.to_vec()? }
            }
        };
        let prior = prior.map_or(Ok(Prior::Uniform), |prior| parse_prior(prior, retention))?;
        Ok(Self { lambda, cost, support, prior, normalise })
    }

    /// The prior's kind and arrays, as in a [`PriorArgument`].
    pub fn get_prior(&self) -> Option<(&'static str, &RetainedArray, Option<&RetainedArray>)> {
        match &self.prior {
            Prior::Uniform => None,
            Prior::Targets(q) | Prior::Pairs(q) => Some(("explicit", q, None)),
            Prior::Edges(q) => Some(("edges", q, None)),
            Prior::StudentT { x, y, .. } => Some(("student_t", x, Some(y))),
        }
    }

    pub fn build_problem<'a>(
        &'a self,
        py: Python<'a>,
        x: View<'a>,
        y: Option<View<'a>>,
        target_costs: Option<View<'a>>,
    ) -> PyResult<ConditionalProblem<'a>> {
        let mut problem = match y {
            Some(y) => ConditionalProblem::between(x, y, self.lambda),
            None => ConditionalProblem::within(x, self.lambda),
        };
        let cost = PairCost::named(&self.cost.0, self.cost.1).map_err(|error| to_exception(&error))?;
        problem = problem.cost(cost).support(match &self.support {
            Support::All => Support::All,
            Support::Labels { x, y } => Support::Labels { x, y },
            Support::Lists { starts, targets } => Support::Lists { starts, targets },
        });
        problem = problem.prior(match &self.prior {
            Prior::Uniform => Prior::Uniform,
            Prior::Targets(q) => Prior::Targets(q.view(py)?),
            Prior::Pairs(q) => Prior::Pairs(q.view(py)?),
            Prior::Edges(q) => Prior::Edges(q.view(py)?),
            Prior::StudentT { x, y, cost } => Prior::StudentT { x: x.view(py)?, y: y.view(py)?, cost: *cost },
        });
        if let Some(costs) = target_costs {
            problem = problem.target_costs(costs);
        }
        Ok(if self.normalise { problem } else { problem.unnormalised() })
    }

    /// The multiply-adds of one pass: for each pair, d for the cost and 16 for the softmax.
    pub fn estimate_work(&self, x: View<'_>, y: Option<View<'_>>) -> usize {
        let pair_count = match &self.support {
            Support::Lists { targets, .. } => targets.len(),
            _ => x.rows().saturating_mul(y.unwrap_or(x).rows()),
        };
        pair_count.saturating_mul(x.cols() + 16)
    }
}
