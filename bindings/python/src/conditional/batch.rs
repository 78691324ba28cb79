//! A batch of conditional softmaxes for `wasserkern.torch`. Every tensor is read or written in place.

use pyo3::prelude::*;
use wasserkern::Runtime;

use super::options::{ConditionalOptions, ConditionalProblem, CostArgument, PriorArgument, SupportArgument};
use crate::array::{StridedBatch, TensorDescriptor, split_tensor_destination};
use crate::device::parse_device;
use crate::retained::Retention;
use crate::threads;
use crate::types::Object;

/// x, y and the target costs.
type InputDescriptors = (TensorDescriptor, Option<TensorDescriptor>, Option<TensorDescriptor>);

/// The arguments that the problems share, for one forward or backward pass.
#[pyclass(frozen, module = "wasserkern._native")]
pub struct ConditionalSolver {
    options: ConditionalOptions,
    /// The labels of x and y, as floats. They replace the support.
    label_columns: Option<[TensorDescriptor; 2]>,
}

impl ConditionalSolver {
    fn run_task(
        &self,
        (x, y, target_costs): &InputDescriptors,
        device: &Object<'_>,
        task: impl FnOnce(&[ConditionalProblem<'_>], &Runtime<'_>) -> wasserkern::Result<()> + Send,
    ) -> PyResult<()> {
        let (py, x) = (device.py(), x.to_batch("x", 2)?);
        let y = y.as_ref().map(|y| y.to_batch("y", 2)).transpose()?;
        let target_costs =
            target_costs.as_ref().map(|costs| costs.to_batch("target_costs", 1)).transpose()?;
        let [y, target_costs] =
            [&y, &target_costs].map(|batch| batch.as_ref().map(StridedBatch::collect_views).transpose());
        let (x, y, target_costs) =
            (x.collect_views()?, y?.unwrap_or_default(), target_costs?.unwrap_or_default());
        let labels = self.label_columns.iter().flatten().map(|labels| labels.to_column("labels"));
        let labels = labels.collect::<PyResult<Vec<_>>>()?;
        let build_problem = |index: usize| {
            let problem = self.options.build_problem(
                py,
                x[index],
                y.get(index).copied(),
                target_costs.get(index).copied(),
            )?;
            let [x, y] = &labels[..] else { return Ok(problem) };
            Ok(problem.label_columns(x.get_view(0)?, y.get_view(0)?))
        };
        let problems = (0..x.len()).map(build_problem).collect::<PyResult<Vec<_>>>()?;
        let multiply_adds = self.options.estimate_work(x[0], y.first().copied());
        threads::run_kernel(py, &parse_device(Some(device))?, multiply_adds, |runtime| {
            task(&problems, runtime)
        })
    }
}

#[pymethods]
impl ConditionalSolver {
    #[new]
    fn new(
        lam: f64,
        cost: CostArgument,
        support: Option<SupportArgument<'_>>,
        prior: Option<PriorArgument<'_>>,
        normalize: bool,
        label_columns: Option<[TensorDescriptor; 2]>,
    ) -> PyResult<Self> {
        let options = ConditionalOptions::parse(lam, cost, support, prior, normalize, Retention::Transient)?;
        Ok(Self { options, label_columns })
    }

    fn compute_values(
        &self,
        inputs: InputDescriptors,
        device: &Object<'_>,
        values: TensorDescriptor,
    ) -> PyResult<()> {
        let values = split_tensor_destination("values", &values, inputs.0.to_batch("x", 2)?.count_items())?;
        self.run_task(&inputs, device, |problems, runtime| {
            problems.iter().zip(values).try_for_each(|(problem, out)| problem.values_into(runtime, out))
        })
    }

    /// Writes the gradients of sum(weights * values) in x, in the targets and in the target costs.
    fn compute_gradients(
        &self,
        inputs: InputDescriptors,
        device: &Object<'_>,
        weights: TensorDescriptor,
        outputs: [TensorDescriptor; 3],
    ) -> PyResult<()> {
        let weights = weights.to_batch("weights", 1)?;
        let weights = weights.collect_views()?;
        let [x, y, costs] =
            outputs.each_ref().map(|out| split_tensor_destination("outputs", out, weights.len()));
        let outputs = x?.zip(y?).zip(costs?);
        self.run_task(&inputs, device, |problems, runtime| {
            problems.iter().zip(weights).zip(outputs).try_for_each(|((problem, weights), ((x, y), costs))| {
                problem.gradients_into(runtime, weights, [x, y, costs])
            })
        })
    }
}
