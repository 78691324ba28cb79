//! Batches of Sinkhorn losses and their gradients, for training loops. Every array may stay in device memory.
//!
//! A backend with its own solver runs a batch through [`MultiscaleSolver`]. Any other runs it through [`host`].

mod description;
mod host;
mod matrix_plans;

pub use description::Loss;
pub(super) use host::HostLoss;

use super::sinkhorn::Sinkhorn;
use super::sinkhorn::device_multiscale::MultiscaleSolver;
use super::sinkhorn::record::build_status_error;
use crate::array::{Destination, Dtype, MatrixView, Output, View};
use crate::backend::sinkhorn::{DeviceProblem, GradientOutputs, SolveOutputs, SolveStatus};
use crate::error::{Error, Result};
use crate::runtime::{Device, Runtime};

/// Whether [`Sinkhorn::solve_losses`] has waited for its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// Every solve has succeeded.
    Completed,
    /// The solves are enqueued on the GPU's stream. [`Sinkhorn::check_losses`] reads their status.
    Pending,
}

/// The first failure of a batch.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}{error}", index.map(|index| format!("problem {index}: ")).unwrap_or_default())]
#[non_exhaustive]
pub struct BatchError {
    /// The loss that failed. It is `None` if the cause is common to the batch.
    pub index: Option<usize>,
    /// The cause.
    pub error: Error,
}

impl BatchError {
    /// The failure of problem `index`.
    pub fn at_index(index: usize, error: Error) -> Self {
        Self { index: Some(index), error }
    }
}

impl From<Error> for BatchError {
    fn from(error: Error) -> Self {
        Self { index: None, error }
    }
}

/// The gradients that [`Sinkhorn::compute_loss_gradients`] writes. Each holds that of every loss, one after another.
#[derive(Debug, Default)]
pub struct LossGradients<'a> {
    /// In the points `x`. For a cost matrix, it is the gradient in that, which is the plan.
    pub x: Option<Destination<'a>>,
    /// In the points `y`.
    pub y: Option<Destination<'a>>,
    /// In the weights `a`.
    pub a: Option<Destination<'a>>,
    /// In the weights `b`.
    pub b: Option<Destination<'a>>,
}

impl<'o> Sinkhorn<'o> {
    /// Solves a batch of losses of any sizes, and writes one element of `values` for each.
    ///
    /// `records` receives each loss's [`Loss::count_record_elements`] elements of f64, one after another. A record's
    /// first element is 0 if and only if its solve has succeeded. The others are opaque.
    ///
    /// On a GPU the call waits once, and more for a long or multiscale solve. It does not wait if every output is in
    /// device memory, and either the iterations are fixed or the stream is being captured.
    /// A failed loss then has a NaN value and NaN gradients.
    ///
    /// ```
    /// use wasserkern::{Loss, LossGradients, MatrixView, Sinkhorn};
    ///
    /// // Translating a point cloud by t costs t², and has the gradient -2 t / n.
    /// let x = MatrixView::column(&[0.0, 1.0]);
    /// let losses = [&[2.0, 3.0], &[3.0, 4.0]].map(|y| Loss::points(x, MatrixView::column(y)).debias(true));
    /// let mut records = vec![0.0; losses.iter().map(Loss::count_record_elements).sum()];
    /// let (mut values, mut gradient) = ([0.0f32; 2], [0.0f32; 4]);
    ///
    /// let solver = Sinkhorn::new().eps(1.0).tol(1e-6);
    /// solver.solve_losses(&losses, records.as_mut_slice().into(), Some(values.as_mut_slice().into()))?;
    /// let outputs = LossGradients { x: Some(gradient.as_mut_slice().into()), ..Default::default() };
    /// solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs)?;
    /// assert!((values[1] - 9.0).abs() < 1e-4 && (gradient[2] + 3.0).abs() < 1e-4);
    /// # Ok::<(), wasserkern::BatchError>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Self::solve`], for the first loss that fails. Shapes and options are validated even if the call does
    /// not wait.
    pub fn solve_losses(
        &self,
        losses: &[Loss<'_>],
        records: Destination<'_>,
        values: Option<Destination<'_>>,
    ) -> Result<Completion, BatchError> {
        self.check_batch(losses)?;
        let mut records = self.check_output("records", records, count_record_elements(losses), Dtype::F64)?;
        let values =
            values.map(|values| self.check_output("values", values, losses.len(), Dtype::F32)).transpose()?;
        if losses.is_empty() {
            return Ok(Completion::Completed);
        }
        let outputs = SolveOutputs { records: records.reborrow(), values };
        let Some(device_solver) = MultiscaleSolver::new(&self.runtime) else {
            return host::solve_losses(&self.to_synchronous(), losses, outputs)
                .map(|()| Completion::Completed);
        };
        let problems = collect_problems(losses);
        match device_solver.solve_problems(&problems, self.settings, outputs)? {
            Some(statuses) => {
                self.report_failure(losses, statuses, records.view()).map(|()| Completion::Completed)
            }
            None => Ok(Completion::Pending),
        }
    }

    /// Writes the gradients of the values that [`Self::solve_losses`] computed for the same `losses`, with `eps` held
    /// constant. Each is multiplied by its element of the column `grad_output`, in which NaN and infinity propagate.
    ///
    /// On a GPU the call does not wait if every output is in device memory.
    pub fn compute_loss_gradients(
        &self,
        losses: &[Loss<'_>],
        records: MatrixView<'_, f64>,
        grad_output: Option<View<'_>>,
        LossGradients { x, y, a, b }: LossGradients<'_>,
    ) -> Result<(), BatchError> {
        self.check_gradient_inputs(losses, records, grad_output)?;
        if let Some(index) =
            losses.iter().position(|loss| y.is_some() && loss.0.geometry.as_point_clouds().is_none())
        {
            let error = Error::invalid("y", "a gradient in y needs point clouds, not a cost matrix");
            return Err(BatchError::at_index(index, error));
        }
        let mut lengths = [0usize; 4];
        for loss in losses {
            for (len, (rows, cols)) in lengths.iter_mut().zip(loss.get_gradient_shapes()) {
                *len = len.saturating_add(rows.saturating_mul(cols));
            }
        }
        let check = |name, out: Option<_>, len| {
            out.map(|out| self.check_output(name, out, len, Dtype::F32)).transpose()
        };
        let outputs = [
            check("gradient_x", x, lengths[0])?,
            check("gradient_y", y, lengths[1])?,
            check("gradient_a", a, lengths[2])?,
            check("gradient_b", b, lengths[3])?,
        ];
        if losses.is_empty() || outputs.iter().all(Option::is_none) {
            return Ok(());
        }
        let Some(device_solver) = MultiscaleSolver::new(&self.runtime) else {
            return host::compute_gradients(
                &self.to_synchronous(),
                losses,
                records.into(),
                grad_output,
                outputs,
            );
        };
        let (problems, [x, y, a, b]) = (collect_problems(losses), outputs);
        let outputs = GradientOutputs { geometry: [x, y], weights: [a, b] };
        Ok(device_solver.compute_gradients(&problems, records.into(), grad_output, outputs)?)
    }

    /// Waits for a [pending](Completion::Pending) call of [`Self::solve_losses`], or for a replay of its CUDA graph, and
    /// returns the error that it would have returned if it had waited.
    ///
    /// The inputs of a failed loss are read to find the invalid entry, so they must not have changed.
    pub fn check_losses(&self, losses: &[Loss<'_>], records: MatrixView<'_, f64>) -> Result<(), BatchError> {
        self.check_batch(losses)?;
        self.check_records(losses, records)?;
        let Some(first) = losses.first() else { return Ok(()) };
        let (runtime, record_len) = (&self.to_synchronous().runtime, first.count_record_elements());
        // Records of one length are the rows of a matrix, whose first column holds the statuses.
        let statuses = if losses.iter().all(|loss| loss.count_record_elements() == record_len) {
            runtime.copy_to_host(records.step_rows(record_len).into())?.into_vec()
        } else {
            let records = runtime.copy_to_host(records.into())?;
            iter_record_starts(losses).map(|start| records.as_slice()[start]).collect()
        };
        self.report_failure(losses, statuses.into_iter().map(SolveStatus::from_f64), records.into())
    }

    /// Writes the plan of a solved `loss`, or NaN if it failed.
    pub(crate) fn write_loss_plan(
        &self,
        loss: Loss<'_>,
        record: MatrixView<'_, f64>,
        out: Destination<'_>,
    ) -> Result<()> {
        match self.runtime.backend().get_device_solver() {
            Some(solver) => solver.write_plan(&loss.0, record.into(), out.0, self.runtime.context()),
            None => host::write_plan(&self.to_synchronous(), &loss, record.into(), out),
        }
    }

    /// The device that [`Self::device`] has set.
    pub fn get_device(&self) -> &Device {
        &self.runtime.device
    }

    /// The same options on the device of `runtime`, deferred if that is.
    pub(crate) fn on_runtime(&self, runtime: &Runtime<'_>) -> Self {
        let mut solver = self.clone().device(runtime.device.clone());
        solver.runtime.deferred = runtime.deferred;
        solver
    }

    fn to_synchronous(&self) -> Self {
        let mut solver = self.clone();
        solver.runtime.deferred = false;
        solver
    }

    /// Fails with the error of the first loss whose status is not [`SolveStatus::Completed`].
    fn report_failure(
        &self,
        losses: &[Loss<'_>],
        statuses: impl IntoIterator<Item = SolveStatus>,
        records: View<'_>,
    ) -> Result<(), BatchError> {
        let mut results = statuses.into_iter().zip(iter_record_starts(losses)).enumerate();
        let Some((index, (status, start))) =
            results.find(|(_, (status, _))| *status != SolveStatus::Completed)
        else {
            return Ok(());
        };
        let (runtime, layout) = (&self.to_synchronous().runtime, losses[index].0.get_record_layout());
        let record = runtime.copy_to_host(records.slice_rows(start..start + layout.count_elements()))?;
        let copy = HostLoss::new(&losses[index], runtime)?;
        let error = build_status_error(
            &copy.build_problem(),
            status,
            (record.as_slice(), layout),
            self.get_tol(),
            runtime,
        );
        Err(BatchError::at_index(index, error))
    }

    fn check_batch(&self, losses: &[Loss<'_>]) -> Result<(), BatchError> {
        self.settings.validate()?;
        losses.iter().enumerate().try_for_each(|(index, loss)| {
            let result =
                loss.check_arguments().and_then(|()| self.check_memory("losses", loss.reads_device_memory()));
            result.map_err(|error| BatchError::at_index(index, error))
        })
    }

    fn check_gradient_inputs(
        &self,
        losses: &[Loss<'_>],
        records: MatrixView<'_, f64>,
        grad_output: Option<View<'_>>,
    ) -> Result<(), BatchError> {
        self.check_batch(losses)?;
        self.check_records(losses, records)?;
        Ok(grad_output.map_or(Ok(()), |column| self.check_column("grad_output", column, losses.len()))?)
    }

    fn check_memory(&self, name: &'static str, is_on_device: bool) -> Result<()> {
        if is_on_device && !self.runtime.device.is_gpu() {
            return Err(Error::invalid(
                name,
                format!("is in GPU memory, but the device is {}", self.runtime.device),
            ));
        }
        Ok(())
    }

    fn check_column(&self, name: &'static str, column: View<'_>, len: usize) -> Result<()> {
        self.check_memory(name, column.is_on_device())?;
        match column.shape() {
            shape if shape == (len, 1) => Ok(()),
            (rows, cols) => Err(Error::invalid(name, format!("is {rows} x {cols}; it must be {len} x 1"))),
        }
    }

    fn check_records(&self, losses: &[Loss<'_>], records: MatrixView<'_, f64>) -> Result<()> {
        self.check_column("records", records.into(), count_record_elements(losses))?;
        match records.strides().0 {
            1 => Ok(()),
            stride => {
                Err(Error::invalid("records", format!("has row stride {stride}; it must be contiguous")))
            }
        }
    }

    fn check_output<'d>(
        &self,
        name: &'static str,
        out: Destination<'d>,
        len: usize,
        min_dtype: Dtype,
    ) -> Result<Output<'d>> {
        self.check_memory(name, out.0.is_on_device())?;
        out.into_named_output(name, (len, 1), min_dtype)
    }
}

fn count_record_elements(losses: &[Loss<'_>]) -> usize {
    losses.iter().fold(0, |len, loss| len.saturating_add(loss.count_record_elements()))
}

fn iter_record_starts(losses: &[Loss<'_>]) -> impl Iterator<Item = usize> {
    losses.iter().scan(0, |start, loss| Some(std::mem::replace(start, *start + loss.count_record_elements())))
}

fn collect_problems<'a>(losses: &[Loss<'a>]) -> Vec<DeviceProblem<'a>> {
    losses.iter().map(|loss| loss.0).collect()
}
