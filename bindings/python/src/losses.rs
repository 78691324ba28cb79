//! A batch of Sinkhorn losses for `wasserkern.torch`. Every tensor is read or written in place.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use wasserkern::{BatchError, Completion, Loss, LossGradients, MatrixView, Sinkhorn};

use crate::array::{StridedBatch, TensorDescriptor, to_tensor_destination};
use crate::device::parse_device;
use crate::error::make_value_error;
use crate::options::SolverOptions;
use crate::solution::convert_batch_error;
use crate::threads;
use crate::types::Object;

/// x, y, a, b, and the warm start f and g. Without y, x is a cost matrix.
type InputDescriptors = [Option<TensorDescriptor>; 6];

struct LossInputs {
    x: StridedBatch,
    y: Option<StridedBatch>,
    weights: [Option<StridedBatch>; 2],
    warm_start: Option<(StridedBatch, StridedBatch)>,
}

impl LossInputs {
    fn new([x, y, a, b, f, g]: &InputDescriptors) -> PyResult<Self> {
        let to_batch = |name, tensor: &Option<TensorDescriptor>, item_ndim| {
            tensor.as_ref().map(|tensor| tensor.to_batch(name, item_ndim)).transpose()
        };
        let name = if y.is_some() { "x" } else { "c" };
        Ok(Self {
            x: to_batch(name, x, 2)?.ok_or_else(|| make_value_error(name, "expected a tensor, got None"))?,
            y: to_batch("y", y, 2)?,
            weights: [to_batch("a", a, 1)?, to_batch("b", b, 1)?],
            warm_start: to_batch("warm_start", f, 1)?.zip(to_batch("warm_start", g, 1)?),
        })
    }
}

/// The options of a loss. It holds no array, so autograd's context may keep it.
#[pyclass(frozen, module = "wasserkern._native")]
pub struct LossSolver {
    options: SolverOptions,
    debias: bool,
}

impl LossSolver {
    fn build_loss<'a>(&self, inputs: &'a LossInputs, index: usize) -> PyResult<Loss<'a>> {
        let (x, [rho_a, rho_b]) = (inputs.x.get_view(index)?, self.options.settings.rho);
        let loss = match &inputs.y {
            Some(y) => Loss::points(x, y.get_view(index)?),
            None => self.options.check_no_cost().map(|()| Loss::matrix(x))?,
        };
        let [a, b] =
            inputs.weights.each_ref().map(|weights| weights.as_ref().map(|batch| batch.get_operand(index)));
        let loss = loss
            .debias(self.debias)
            .cost(self.options.cost.unwrap_or_default())
            .weights(a.transpose()?, b.transpose()?)
            .unbalanced(rho_a, rho_b);
        match &inputs.warm_start {
            Some((f, g)) => Ok(loss.warm_start(f.get_view(index)?, g.get_view(index)?)),
            None => Ok(loss),
        }
    }

    /// Runs `task` on the losses of `inputs`. An error has its problem's index if the batch has more than one.
    fn run_task<T: Send>(
        &self,
        inputs: &InputDescriptors,
        device: &Object<'_>,
        task: impl FnOnce(&Sinkhorn<'_>, &[Loss<'_>]) -> Result<T, BatchError> + Send,
    ) -> PyResult<T> {
        let (py, inputs, device) = (device.py(), LossInputs::new(inputs)?, parse_device(Some(device))?);
        let losses = (0..inputs.x.count_items()).map(|index| self.build_loss(&inputs, index));
        let losses = losses.collect::<PyResult<Vec<_>>>()?;
        let solver = self.options.solver.clone().device(device.clone());
        let is_small = matches!(&losses[..], [loss] if loss.is_small());
        threads::run_solver(py, &solver, is_small, |solver| task(solver, &losses))?
            .map_err(|failure| convert_batch_error(py, failure, losses.len(), &device))
    }
}

fn get_records(records: &StridedBatch) -> PyResult<MatrixView<'_, f64>> {
    records.get_view(0)?.typed().ok_or_else(|| make_value_error("records", "expected float64"))
}

#[pymethods]
impl LossSolver {
    #[new]
    fn new(debias: bool, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        Ok(Self { options: SolverOptions::parse(Some(options))?, debias })
    }

    /// The length of one problem's record.
    fn count_record_elements(&self, n: usize, m: usize) -> usize {
        let [x, y] = [n, m].map(|rows| MatrixView::<f32>::new(&[], rows, 0).expect("it has no elements"));
        Loss::points(x, y).debias(self.debias).count_record_elements()
    }

    /// Returns whether the solves are pending: enqueued on a GPU, with no status read.
    fn solve(
        &self,
        inputs: InputDescriptors,
        records: TensorDescriptor,
        device: &Object<'_>,
        values: Option<TensorDescriptor>,
    ) -> PyResult<bool> {
        let records = to_tensor_destination("records", &records)?;
        let values = values.as_ref().map(|values| to_tensor_destination("values", values)).transpose()?;
        let completion =
            self.run_task(&inputs, device, |solver, losses| solver.solve_losses(losses, records, values))?;
        Ok(completion == Completion::Pending)
    }

    /// Writes the gradients in x, y, a and b to those `outputs` that are not None.
    fn compute_gradients(
        &self,
        inputs: InputDescriptors,
        records: TensorDescriptor,
        device: &Object<'_>,
        grad_output: Option<TensorDescriptor>,
        outputs: [Option<TensorDescriptor>; 4],
    ) -> PyResult<()> {
        let records = records.to_batch("records", 1)?;
        let grad_output = grad_output.map(|tensor| tensor.to_column("grad_output")).transpose()?;
        let (records, grad_output) =
            (get_records(&records)?, grad_output.as_ref().map(|column| column.get_view(0)).transpose()?);
        let [x, y, a, b] = outputs
            .each_ref()
            .map(|out| out.as_ref().map(|out| to_tensor_destination("outputs", out)).transpose());
        let outputs = LossGradients { x: x?, y: y?, a: a?, b: b? };
        self.run_task(&inputs, device, |solver, losses| {
            solver.compute_loss_gradients(losses, records, grad_output, outputs)
        })
    }

    /// Writes the gradient in the cost matrix that all problems share.
    fn compute_shared_cost_gradient(
        &self,
        inputs: InputDescriptors,
        records: TensorDescriptor,
        device: &Object<'_>,
        grad_output: TensorDescriptor,
        out: TensorDescriptor,
    ) -> PyResult<()> {
        let (records, grad_output) = (records.to_batch("records", 1)?, grad_output.to_column("grad_output")?);
        let (records, grad_output) = (get_records(&records)?, grad_output.get_view(0)?);
        let out = to_tensor_destination("out", &out)?;
        self.run_task(&inputs, device, |solver, losses| {
            solver.compute_shared_cost_gradient(losses, records, Some(grad_output), out)
        })
    }

    /// Solves for the plans alone. Every tensor must be float32 or float64, and in host memory.
    fn solve_plans(
        &self,
        inputs: InputDescriptors,
        device: &Object<'_>,
        plans: TensorDescriptor,
    ) -> PyResult<()> {
        self.options.check_no_cost()?;
        let (py, inputs, device) = (device.py(), LossInputs::new(&inputs)?, parse_device(Some(device))?);
        let weights = inputs.weights.map(|weights| weights.map(StridedBatch::stack_vectors));
        let [a, b] = weights.each_ref().map(|rows| rows.as_ref().map(|rows| rows.get_view(0)).transpose());
        let start = inputs.warm_start.map(|(f, g)| [f, g].map(StridedBatch::stack_vectors));
        let [rho_a, rho_b] = self.options.settings.rho;
        let mut batch = inputs.x.as_matrix_batch()?.weights(a?, b?).unbalanced(rho_a, rho_b);
        if let Some([f, g]) = &start {
            batch = batch.warm_start(f.get_view(0)?, g.get_view(0)?);
        }
        let (solver, plans) =
            (self.options.solver.clone().device(device.clone()), to_tensor_destination("plans", &plans)?);
        threads::run_solver(py, &solver, batch.is_small(), |solver| solver.solve_plans(&batch, plans))?
            .map_err(|failure| convert_batch_error(py, failure, inputs.x.count_items(), &device))
    }

    /// Raises the error of a pending solve.
    fn check_status(
        &self,
        inputs: InputDescriptors,
        records: TensorDescriptor,
        device: &Object<'_>,
    ) -> PyResult<()> {
        let records = records.to_batch("records", 1)?;
        let records = get_records(&records)?;
        self.run_task(&inputs, device, |solver, losses| solver.check_losses(losses, records))
    }
}
