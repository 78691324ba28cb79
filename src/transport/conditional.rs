//! Conditional-softmax transport: input validation, values, plans, gradients and anchors.

use super::problem::check_weights;
use crate::array::{Destination, Matrix, MatrixView, Real, View};
use crate::backend::{Conditional, ConditionalPass, PairCost, Prior, Support};
use crate::error::{Error, Result};
use crate::geometry::{Cost, find_invalid_point};
use crate::observer::{Progress, for_each_block, notify};
use crate::runtime::Runtime;

/// The gradients of `Σ weights[i] F[i]`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ConditionalGradients {
    /// In the points `x`. For [`Conditional::within`], add the gradient in `y`.
    pub x: Matrix<f64>,
    /// In the targets.
    pub y: Matrix<f64>,
    /// In the target costs. It is also the mass `Σ_i weights[i] p[i][j]` that each target receives.
    pub target_costs: Vec<f64>,
}

/// A problem with shapes in place of its matrices, and lengths in place of its lists.
type ConditionalShapes = Conditional<(usize, usize), usize>;

impl ConditionalShapes {
    /// Validates the shapes and the scalar parameters.
    pub(crate) fn check_shapes(&self) -> Result<()> {
        let (x @ (n, d), y @ (m, _)) = (self.x, self.y);
        for (name, (rows, cols)) in [("x", x), ("y", y)] {
            if rows == 0 || cols == 0 || u32::try_from(rows).is_err() {
                return Err(Error::invalid(
                    name,
                    format!("is {rows} x {cols}; it needs at least 1 column, and 1 to {} rows", u32::MAX),
                ));
            }
        }
        check_lambda(self.lambda)?;
        if !self.normalise && self.lambda.is_infinite() {
            return Err(Error::invalid("lambda", "is infinite, which requires a normalised prior"));
        }
        let check_cost =
            |cost| if let PairCost::Power(_, r) = cost { Error::check_positive("r", r) } else { Ok(()) };
        let check_shape =
            |operation, shape, expected| Error::check_shapes(shape == expected, operation, shape, expected);
        check_cost(self.cost)?;
        Error::check_shapes(y.1 == d, "x and y need the same number of columns", x, y)?;
        for costs in self.target_costs.into_iter().chain(self.frozen.and_then(|(.., costs)| costs)) {
            check_shape("target_costs needs one row for each target", costs, (m, 1))?;
        }
        if let Some((frozen_x, frozen_y, _)) = self.frozen {
            check_shape("the frozen x needs the shape of x", frozen_x, x)?;
            check_shape("the frozen y needs the shape of y", frozen_y, y)?;
        }
        let check_labels = |[x, y]: [(usize, usize); 2]| {
            check_shape("the labels of x need one row for each point", x, (n, 1))?;
            check_shape("the labels of y need one row for each target", y, (m, 1))
        };
        match self.support {
            Support::All => self.label_columns.map_or(Ok(()), check_labels)?,
            Support::Labels { x, y } => check_labels([(x, 1), (y, 1)])?,
            Support::Lists { starts, .. } => {
                check_shape("starts needs one more row than x", (starts, 1), (n + 1, 1))?
            }
        }
        match (self.prior, self.support) {
            (Prior::Uniform, _) => Ok(()),
            (Prior::Targets(q), _) => check_shape("the prior needs one row for each target", q, (m, 1)),
            (Prior::Pairs(q), _) => check_shape("the prior needs one entry for each pair", q, (n, m)),
            (Prior::Edges(q), Support::Lists { targets, .. }) => {
                check_shape("the prior needs one row for each listed target", q, (targets, 1))
            }
            (Prior::Edges(_), _) => Err(Error::invalid("prior", "Prior::Edges requires Support::Lists")),
            (Prior::StudentT { x, y, cost }, _) => {
                check_cost(cost)?;
                check_shape("the prior's x needs one row for each point", x, (n, x.1.max(1)))?;
                check_shape(
                    "the prior's y needs one row for each target, and the same number of columns as its x",
                    y,
                    (m, x.1),
                )
            }
        }
    }
}

impl Conditional<View<'_>, &[u32]> {
    /// `F`, with one value for each row.
    ///
    /// ```
    /// use wasserkern::{Conditional, MatrixView, Runtime};
    ///
    /// let (x, anchors) = (MatrixView::column(&[0.0, 3.0]), MatrixView::column(&[1.0, 5.0]));
    /// let nearest = Conditional::between(x, anchors, 0.0).values(&Runtime::default())?;
    /// assert_eq!(nearest, [1.0, 4.0]);
    /// # Ok::<(), wasserkern::Error>(())
    /// ```
    pub fn values(&self, runtime: &Runtime<'_>) -> Result<Vec<f64>> {
        self.check_arguments()?;
        let mut values = vec![0.0; self.x.rows()];
        self.run_pass(runtime, ConditionalPass::Values((&mut values[..]).into()))?;
        Ok(values)
    }

    /// [`Self::values`] into a caller's memory, which has the points' type or f64.
    pub fn values_into<'o>(&self, runtime: &Runtime<'_>, out: impl Into<Destination<'o>>) -> Result<()> {
        self.check_arguments()?;
        self.run_pass(
            runtime,
            ConditionalPass::Values(out.into().into_output((self.x.rows(), 1), self.dtype())?),
        )
    }

    /// `p`, as an `n × m` matrix. No other method allocates that much memory.
    pub fn plan<T: Real>(&self, runtime: &Runtime<'_>) -> Result<Matrix<T>> {
        self.check_arguments()?;
        let mut plan = Matrix::<T>::zeroed(self.x.rows(), self.y.rows(), "the plan")?;
        let Support::Lists { starts, targets } = self.support else {
            self.run_pass(runtime, ConditionalPass::Plan(plan.as_mut_slice().into()))?;
            return Ok(plan);
        };
        let probabilities = self.listed_plan(runtime)?;
        for (row, offsets) in plan.as_mut_slice().chunks_exact_mut(self.y.rows()).zip(starts.windows(2)) {
            for edge in offsets[0] as usize..offsets[1] as usize {
                let entry = &mut row[targets[edge] as usize];
                *entry = T::from_f64(entry.to_f64() + probabilities[edge]);
            }
        }
        Ok(plan)
    }

    /// `p`, with one entry for each target in [`Support::Lists`].
    pub fn listed_plan(&self, runtime: &Runtime<'_>) -> Result<Vec<f64>> {
        self.check_arguments()?;
        let Support::Lists { targets, .. } = self.support else {
            let name =
                if self.support == Support::All && self.label_columns.is_none() { "All" } else { "Labels" };
            let reason =
                format!("is Support::{name}, but listed_plan() requires Support::Lists; call plan() instead");
            return Err(Error::invalid("support", reason));
        };
        let mut probabilities = vec![0.0; targets.len()];
        self.run_pass(runtime, ConditionalPass::Plan((&mut probabilities[..]).into()))?;
        Ok(probabilities)
    }

    /// The gradients of `Σ weights[i] F[i]`. Without weights, each is 1.
    pub fn gradients(&self, runtime: &Runtime<'_>, weights: Option<&[f64]>) -> Result<ConditionalGradients> {
        self.check_arguments()?;
        let (n, m, d) = (self.x.rows(), self.y.rows(), self.x.cols());
        let weights: View<'_> =
            weights.map_or(MatrixView::column(&[1.0]).broadcast((n, 1)), MatrixView::column).into();
        let (mut x, mut y) = (Matrix::zeroed(n, d, "the gradient")?, Matrix::zeroed(m, d, "the gradient")?);
        let mut target_costs = vec![0.0; m];
        self.gradients_into(
            runtime,
            weights,
            [(&mut x).into(), (&mut y).into(), (&mut target_costs[..]).into()],
        )?;
        Ok(ConditionalGradients { x, y, target_costs })
    }

    /// [`Self::gradients`] in `x`, `y` and the target costs, for a column of weights. The outputs have the points' type
    /// or f64.
    pub fn gradients_into<'w>(
        &self,
        runtime: &Runtime<'_>,
        weights: impl Into<View<'w>>,
        [x, y, target_costs]: [Destination<'_>; 3],
    ) -> Result<()> {
        self.check_arguments()?;
        let (weights, dtype, expected) = (weights.into(), self.dtype(), (self.x.rows(), 1));
        Error::check_shapes(
            weights.shape() == expected,
            "weights needs one row for each point",
            weights.shape(),
            expected,
        )?;
        let (x, y) = (x.into_output(self.x.shape(), dtype)?, y.into_output(self.y.shape(), dtype)?);
        let target_costs = Some(target_costs.into_output((self.y.rows(), 1), dtype)?);
        self.run_pass(runtime, ConditionalPass::Gradients { weights, x, y, target_costs }).map_err(|error| {
            let copy = runtime.copy_to_host(weights);
            copy.and_then(|copy| View::from(&copy).check_finite("weights")).err().unwrap_or(error)
        })
    }

    /// The targets that minimise the squared Euclidean cost under `p`:
    /// `z[j] = Σ_i weights[i] p[i][j] x[i] / Σ_i weights[i] p[i][j]`. Also returns those denominators.
    /// A target that receives no mass is unchanged.
    pub fn anchors(&self, runtime: &Runtime<'_>, weights: Option<&[f64]>) -> Result<(Matrix<f64>, Vec<f64>)> {
        if ![PairCost::default(), PairCost::Power(Cost::SqEuclidean, 1.0)].contains(&self.cost) {
            return Err(Error::invalid(
                "cost",
                "anchors have a closed form only for squared distances; use gradient descent for other costs",
            ));
        }
        weights.map_or(Ok(()), |weights| check_weights("weights", MatrixView::column(weights).into()))?;
        let ConditionalGradients { y: mut anchors, target_costs: masses, .. } =
            self.gradients(runtime, weights)?;
        let y = runtime.copy_to_host(self.y)?;
        for (j, (anchor, &mass)) in
            anchors.as_mut_slice().chunks_exact_mut(self.y.cols()).zip(&masses).enumerate()
        {
            for (k, entry) in anchor.iter_mut().enumerate() {
                // The gradient is `2 mass (y - z)`.
                *entry = y.row(j)[k] - if mass > 0.0 { *entry / (2.0 * mass) } else { 0.0 };
            }
        }
        Ok((anchors, masses))
    }

    fn check_arguments(&self) -> Result<()> {
        self.convert(|view| view.shape(), <[u32]>::len).check_shapes()?;
        self.check_lists()
    }

    pub(crate) fn check_lists(&self) -> Result<()> {
        let Support::Lists { starts, targets } = self.support else { return Ok(()) };
        let first_decrease = starts.windows(2).position(|pair| pair[1] < pair[0]).map(|i| i + 1);
        let has_wrong_end = starts[starts.len() - 1] as usize != targets.len();
        if let Some(i) =
            (starts[0] != 0).then_some(0).or(first_decrease).or(has_wrong_end.then_some(starts.len() - 1))
        {
            return Err(Error::at_row(
                "starts",
                i,
                format!("is {}; offsets must be non-decreasing, from 0 to {}", starts[i], targets.len()),
            ));
        }
        Error::check_indices("targets", targets, self.y.rows())
    }

    fn run_pass(&self, runtime: &Runtime<'_>, pass: ConditionalPass<'_>) -> Result<()> {
        if let Some(columns) = self.label_columns.filter(|_| !runtime.device.is_gpu()) {
            let [x, y] = &convert_labels(columns, runtime)?;
            return self
                .convert(|view| view, |list| list)
                .support(Support::Labels { x, y })
                .run_pass(runtime, pass);
        }
        if runtime.backend().conditional_softmax(self, pass, runtime.context())?.is_finite() {
            return Ok(());
        }
        let mut copies = Vec::new();
        let copy_indices = self.try_convert(
            |view| runtime.copy_to_host(view).map(|copy| copies.push(copy)).map(|()| copies.len() - 1),
            Ok,
        )?;
        copy_indices.convert(|index| View::from(&copies[index]), |list| list).check_entries()?;
        Err(Error::NotFinite {
            operation: "conditional softmax",
            advice: "scale the input down, or pass f64 points",
        })
    }

    /// Fails with the index of the first invalid entry. It scans all inputs, so it runs only after a non-finite result.
    pub(crate) fn check_entries(&self) -> Result<()> {
        let check_points = |name, points, cost| {
            let distance = if let PairCost::Power(distance, _) = cost { distance } else { Cost::Euclidean };
            find_invalid_point(name, points, distance, None).map_or(Ok(()), Err)
        };
        check_points("x", self.x, self.cost)?;
        check_points("y", self.y, self.cost)?;
        self.target_costs.map_or(Ok(()), |costs| costs.check_finite("target_costs"))?;
        self.label_columns.iter().flatten().try_for_each(|labels| labels.check_finite("labels"))?;
        if let Some((x, y, costs)) = self.frozen {
            check_points("frozen x", x, self.cost)?;
            check_points("frozen y", y, self.cost)?;
            costs.map_or(Ok(()), |costs| costs.check_finite("frozen target_costs"))?;
        }
        match self.prior {
            Prior::Uniform => Ok(()),
            Prior::Targets(q) | Prior::Pairs(q) | Prior::Edges(q) => check_weights("prior", q),
            Prior::StudentT { x, y, cost } => {
                check_points("prior x", x, cost).and_then(|()| check_points("prior y", y, cost))
            }
        }
    }
}

/// Replaces each label by the rank of its value among both columns' distinct values.
fn convert_labels(columns: [View<'_>; 2], runtime: &Runtime<'_>) -> Result<[Vec<u32>; 2]> {
    let [x, y] = columns.map(|labels| runtime.copy_to_host(labels));
    let (x, y) = (x?, y?);
    [&x, &y].into_iter().try_for_each(|labels| View::from(labels).check_finite("labels"))?;
    let mut distinct = [x.as_slice(), y.as_slice()].concat();
    distinct.sort_unstable_by(f64::total_cmp);
    distinct.dedup();
    let find_rank = |label: &f64| distinct.partition_point(|other| other < label) as u32;
    Ok([x, y].map(|labels| labels.as_slice().iter().map(find_rank).collect()))
}

fn check_lambda(lambda: f64) -> Result<()> {
    if lambda >= 0.0 {
        Ok(())
    } else {
        Err(Error::invalid("lambda", format!("must be non-negative, not {lambda}")))
    }
}

/// The weights `p[i] ∝ prior[i] exp(-losses[i] / lambda)`, which minimise `Σ p losses + lambda KL(p | prior)`.
///
/// They sum to 1. The prior defaults to uniform; `lambda = ∞` gives the prior, and `lambda = 0` the minimum loss.
pub fn sample_weights(losses: &[f64], prior: Option<&[f64]>, lambda: f64) -> Result<Vec<f64>> {
    Runtime::default().compute_sample_weights(losses, prior, lambda)
}

impl Runtime<'_> {
    /// [`sample_weights`], which this runtime's observer can cancel. It runs on the host.
    pub fn compute_sample_weights(
        &self,
        losses: &[f64],
        prior: Option<&[f64]>,
        lambda: f64,
    ) -> Result<Vec<f64>> {
        let column = |values| View::from(MatrixView::column(values));
        column(losses).check_not_empty("losses")?;
        column(losses).check_finite("losses")?;
        let prior = prior.map_or(MatrixView::column(&[1.0]).broadcast((losses.len(), 1)).into(), column);
        Error::check_shapes(
            prior.rows() == losses.len(),
            "the prior needs one weight for each loss",
            prior.shape(),
            (losses.len(), 1),
        )?;
        notify(self.context().observer, Progress::Working)?;
        check_weights("prior", prior)?;
        check_lambda(lambda)?;
        let has_prior = |i: &usize| prior.get(*i, 0) > 0.0;
        let (len, observer, mut min_loss) = (losses.len(), self.context().observer, f64::INFINITY);
        for_each_block(len, observer, |block| {
            min_loss = block.filter(has_prior).map(|i| losses[i]).fold(min_loss, f64::min)
        })?;
        if min_loss.is_infinite() {
            return Err(Error::invalid("prior", "is zero for every loss"));
        }
        // `(loss - min_loss) / lambda`. Halving avoids overflow, and the branch avoids `0 / 0` at `lambda = 0`.
        let scale_loss = |loss: f64| {
            if loss > min_loss { 2.0 * ((loss / 2.0 - min_loss / 2.0) / lambda.abs()) } else { 0.0 }
        };
        let mut weights = Vec::with_capacity(len);
        for_each_block(len, observer, |block| {
            weights.extend(block.map(|i| prior.get(i, 0).ln() - scale_loss(losses[i])))
        })?;
        let max_logit = weights.iter().copied().fold(f64::MIN, f64::max);
        for_each_block(len, observer, |block| {
            weights[block].iter_mut().for_each(|weight| *weight = (*weight - max_logit).exp())
        })?;
        let total: f64 = weights.iter().sum();
        weights.iter_mut().for_each(|weight| *weight /= total);
        Ok(weights)
    }
}
