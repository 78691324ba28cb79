//! Custom operations: nodes that implement their own forward and backward passes.

use super::node::{Op, Shape};
use super::{Tape, Var};
use crate::array::{Dtype, Output, Tensor, View};
use crate::backend::{Finiteness, Map};
use crate::error::{Error, Result};
use crate::runtime::Runtime;

/// The capacity of the stack arrays that pass inputs to an operation without allocating.
const MAX_INPUTS: usize = 8;

/// A user-defined operation for [`Tape::custom`]. Its outputs are row-major f64, which the tape rounds to its dtype.
///
/// ```
/// use wasserkern::tape::{Operation, Tape};
/// use wasserkern::{Device, MatrixView, Precision, Result, View};
///
/// struct Sine;
///
/// impl Operation for Sine {
///     fn name(&self) -> &'static str {
///         "sine"
///     }
///
///     fn shape(&self, _inputs: &[(usize, usize)]) -> Result<(usize, usize)> {
///         Ok((1, 1))
///     }
///
///     fn forward(&mut self, inputs: &[View], out: &mut [f64]) -> Result<()> {
///         out[0] = inputs[0].get(0, 0).sin();
///         Ok(())
///     }
///
///     fn backward(&mut self, inputs: &[View], gradient: View, _index: usize, out: &mut [f64]) -> Result<()> {
///         out[0] = gradient.get(0, 0) * inputs[0].get(0, 0).cos();
///         Ok(())
///     }
/// }
///
/// let mut tape = Tape::new(Device::cpu(), Precision::F64);
/// let x = tape.parameter(MatrixView::column(&[0.0]))?;
/// let y = tape.custom(Sine, &[x])?;
/// tape.backward(y)?;
/// assert_eq!(tape.gradient(x)?.get(0, 0), 1.0);
/// # Ok::<(), wasserkern::Error>(())
/// ```
pub trait Operation: Send + 'static {
    /// The operation's name in error messages.
    fn name(&self) -> &'static str;

    /// Returns the output shape, or an error if the shapes of `inputs` are incompatible.
    fn shape(&self, inputs: &[(usize, usize)]) -> Result<(usize, usize)>;

    /// Writes the result to the zero-initialised `out`.
    fn forward(&mut self, inputs: &[View<'_>], out: &mut [f64]) -> Result<()>;

    /// Writes the gradient with respect to `inputs[input_index]` to the zero-initialised `out`, given the upstream
    /// `gradient`. It is called after [`Self::forward`] on the same inputs, once for each input that requires a
    /// gradient.
    fn backward(
        &mut self,
        inputs: &[View<'_>],
        gradient: View<'_>,
        input_index: usize,
        out: &mut [f64],
    ) -> Result<()>;

    /// If false, no gradient propagates through the operation, and [`Self::backward`] is never called.
    fn is_differentiable(&self) -> bool {
        true
    }
}

/// An operation whose data may stay on the device. Each pass returns a [`Map`] that writes its result.
pub(super) trait DeviceOperation: Send {
    fn name(&self) -> &'static str;
    fn is_differentiable(&self) -> bool;
    fn forward(&mut self, inputs: &[&Tensor], runtime: &Runtime<'_>) -> Result<Map<'_>>;
    fn backward<'a>(
        &'a mut self,
        inputs: &[&Tensor],
        gradient: &'a Tensor,
        input_index: usize,
    ) -> Result<Map<'a>>;
}

pub(super) struct CustomOp {
    pub operation: Box<dyn DeviceOperation>,
    pub inputs: Vec<Var>,
}

impl Tape {
    /// Records `operation` on one to eight inputs. It runs on the host, whatever the tape's device.
    pub fn custom(&mut self, operation: impl Operation, inputs: &[Var]) -> Result<Var> {
        if !(1..=MAX_INPUTS).contains(&inputs.len()) {
            return Err(Error::invalid(
                "inputs",
                format!("has length {}; an operation takes 1 to {MAX_INPUTS} inputs", inputs.len()),
            ));
        }
        let shape =
            operation.shape(&inputs.iter().map(|&input| self.shape(input)).collect::<Result<Vec<_>>>()?)?;
        let result = Tensor::zeroed(shape, Dtype::F64)?;
        self.record_device_operation(
            HostOperation { operation, result, gradients: Default::default() },
            inputs,
            shape,
        )
    }

    pub(super) fn record_device_operation(
        &mut self,
        operation: impl DeviceOperation + 'static,
        inputs: &[Var],
        shape: Shape,
    ) -> Result<Var> {
        self.push_node(
            Op::Custom(Box::new(CustomOp { operation: Box::new(operation), inputs: inputs.to_vec() })),
            shape,
        )
    }
}

impl CustomOp {
    /// Copies the inputs to the stack, so that the caller can release its borrow without allocating.
    pub fn copy_inputs(&self) -> [Option<Var>; MAX_INPUTS] {
        std::array::from_fn(|input_index| self.inputs.get(input_index).copied())
    }

    fn get_input_tensors<'v>(&self, values: &'v [Tensor]) -> [&'v Tensor; MAX_INPUTS] {
        self.copy_inputs().map(|input| &values[input.unwrap_or(self.inputs[0]).index])
    }

    pub fn forward(
        &mut self,
        values: &[Tensor],
        out: Output<'_>,
        runtime: &Runtime<'_>,
    ) -> Result<Finiteness> {
        let inputs = &self.get_input_tensors(values)[..self.inputs.len()];
        runtime.backend().map(&self.operation.forward(inputs, runtime)?, out, runtime.context())
    }

    pub fn backward<'a>(
        &'a mut self,
        values: &[Tensor],
        gradient: &'a Tensor,
        input_index: usize,
    ) -> Result<Map<'a>> {
        let inputs = &self.get_input_tensors(values)[..self.inputs.len()];
        self.operation.backward(inputs, gradient, input_index)
    }
}

/// Adapts an [`Operation`] to [`DeviceOperation`], and owns the host buffers for its outputs.
struct HostOperation<O> {
    operation: O,
    result: Tensor,
    gradients: [Tensor; MAX_INPUTS],
}

impl<O: Operation> DeviceOperation for HostOperation<O> {
    fn name(&self) -> &'static str {
        self.operation.name()
    }

    fn is_differentiable(&self) -> bool {
        self.operation.is_differentiable()
    }

    fn forward(&mut self, inputs: &[&Tensor], _: &Runtime<'_>) -> Result<Map<'_>> {
        self.operation
            .forward(&get_host_views(inputs)?[..inputs.len()], fill_with_zeros(&mut self.result))?;
        Ok(Map::copy(self.result.view(), self.result.shape()))
    }

    fn backward<'a>(
        &'a mut self,
        inputs: &[&Tensor],
        gradient: &'a Tensor,
        input_index: usize,
    ) -> Result<Map<'a>> {
        let out = &mut self.gradients[input_index];
        out.ensure_shape(inputs[input_index].shape(), Dtype::F64)?;
        self.operation.backward(
            &get_host_views(inputs)?[..inputs.len()],
            gradient.view_on_host()?,
            input_index,
            fill_with_zeros(out),
        )?;
        Ok(Map::copy(out.view(), out.shape()))
    }
}

fn get_host_views<'v>(inputs: &[&'v Tensor]) -> Result<[View<'v>; MAX_INPUTS]> {
    let mut views = [inputs[0].view(); MAX_INPUTS];
    for (view, input) in views.iter_mut().zip(inputs) {
        *view = input.view_on_host()?;
    }
    Ok(views)
}

fn fill_with_zeros(tensor: &mut Tensor) -> &mut [f64] {
    let elements = tensor.as_output().elements();
    elements.fill(0.0);
    elements
}
