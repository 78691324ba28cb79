//! The transport solvers as tape nodes. The backward pass treats the optimal plan as a constant, which by the envelope
//! theorem gives the gradient of the optimal value.

use super::custom::DeviceOperation;
use super::node::Shape;
use super::{Tape, Var};
use crate::array::{Destination, Dtype, MatrixView, Tensor, View};
use crate::backend::{Formula, Map};
use crate::error::{Error, Result};
use crate::geometry::Cost;
use crate::runtime::{Device, Runtime};
use crate::transport::{Completion, Loss, LossGradients, Sinkhorn};

/// A Sinkhorn [`Problem`](crate::Problem) whose data is on a tape.
#[derive(Debug, Clone, Copy)]
pub struct Transport {
    /// The slots `[x, y, a, b]` for point clouds, or `[c, None, a, b]` for a cost matrix.
    inputs: [Option<Var>; 4],
    cost: Cost,
    rho: (Option<f64>, Option<f64>),
}

impl Transport {
    /// Transport from the points in the rows of `x` to those in the rows of `y`.
    pub fn points(x: Var, y: Var) -> Self {
        Self { inputs: [Some(x), Some(y), None, None], cost: Cost::default(), rho: (None, None) }
    }

    /// Transport with the cost matrix `c`.
    pub fn matrix(c: Var) -> Self {
        Self { inputs: [Some(c), None, None, None], ..Self::points(c, c) }
    }

    /// See [`Loss::cost`].
    pub fn cost(self, cost: Cost) -> Self {
        Self { cost, ..self }
    }

    /// See [`Loss::weights`]. `a` and `b` are column vectors.
    pub fn weights(self, a: Option<Var>, b: Option<Var>) -> Self {
        Self { inputs: [self.inputs[0], self.inputs[1], a, b], ..self }
    }

    /// See [`Loss::unbalanced`].
    pub fn unbalanced(self, rho_a: Option<f64>, rho_b: Option<f64>) -> Self {
        Self { rho: (rho_a, rho_b), ..self }
    }

    /// Maps a node's input list, which omits absent inputs, back to the four slots of `self.inputs`.
    fn assign_slots<T: Copy>(&self, inputs: &[T]) -> [Option<T>; 4] {
        let mut inputs = inputs.iter().copied();
        self.inputs.map(|slot| slot.and_then(|_| inputs.next()))
    }
}

/// The output of a transport node.
#[derive(Clone, Copy, PartialEq)]
enum OutputKind {
    Value,
    Divergence,
    Plan,
}

impl OutputKind {
    fn get_shape(self, plan_shape: Shape) -> Shape {
        if self == Self::Plan { plan_shape } else { (1, 1) }
    }
}

impl Tape {
    /// The Sinkhorn `value`, differentiable with respect to the points or the cost matrix, and the weights. An `eps`
    /// derived from `relative_eps` is treated as a constant.
    pub fn sinkhorn(&mut self, solver: &Sinkhorn<'static>, transport: Transport) -> Result<Var> {
        self.record_sinkhorn(solver, transport, OutputKind::Value)
    }

    /// The Sinkhorn divergence between two point clouds.
    pub fn sinkhorn_divergence(&mut self, solver: &Sinkhorn<'static>, transport: Transport) -> Result<Var> {
        self.record_sinkhorn(solver, transport, OutputKind::Divergence)
    }

    /// The Sinkhorn plan. No gradient propagates through it.
    pub fn sinkhorn_plan(&mut self, solver: &Sinkhorn<'static>, transport: Transport) -> Result<Var> {
        self.record_sinkhorn(solver, transport, OutputKind::Plan)
    }

    fn record_sinkhorn(
        &mut self,
        solver: &Sinkhorn<'static>,
        transport: Transport,
        output_kind: OutputKind,
    ) -> Result<Var> {
        let mut shapes = [None; 4];
        for (shape, input) in shapes.iter_mut().zip(transport.inputs) {
            *shape = input.map(|input| self.shape(input)).transpose()?;
        }
        let shape = infer_plan_shape(shapes)?;
        let derivative_shapes = std::array::from_fn(|slot| {
            let requires_grad =
                transport.inputs[slot].is_some_and(|input| self.nodes[input.index].requires_grad);
            shapes[slot].filter(|_| requires_grad)
        });
        let (record, value, plan, derivatives, has_derivatives) = Default::default();
        let (solver, device) = (solver.clone(), self.runtime.device.clone());
        let node = SinkhornOp {
            solver,
            device,
            transport,
            output_kind,
            plan_shape: shape,
            derivative_shapes,
            record,
            value,
            plan,
            derivatives,
            has_derivatives,
        };
        let inputs: Vec<_> = transport.inputs.into_iter().flatten().collect();
        self.record_device_operation(node, &inputs, output_kind.get_shape(shape))
    }
}

/// Validates the shapes of a [`Transport`]'s inputs, and returns the shape of its plan.
fn infer_plan_shape([x, y, a, b]: [Option<Shape>; 4]) -> Result<Shape> {
    let x = x.unwrap_or_default();
    if let Some(y) = y {
        Error::check_shapes(x.1 == y.1, "sinkhorn, for x and y", x, y)?;
    }
    let plan = y.map_or(x, |y| (x.0, y.0));
    for (weights, len) in [(a, plan.0), (b, plan.1)] {
        let (expected, shape) = ((len, 1), weights.unwrap_or((len, 1)));
        Error::check_shapes(
            shape == expected,
            "sinkhorn requires one weight for each point",
            shape,
            expected,
        )?;
    }
    Ok(plan)
}

/// The chain rule for a scalar node: its `derivative` times the `1 × 1` upstream `gradient`.
pub(super) fn apply_chain_rule<'a>(derivative: View<'a>, gradient: &'a Tensor) -> Map<'a> {
    Map::new(Formula::MulAdd, [derivative.into(), gradient.view().into(), 0.0.into()], derivative.shape())
}

/// A Sinkhorn node. Its inputs, its record and its results stay in the tape's memory.
struct SinkhornOp {
    /// On the runtime of the last forward pass.
    solver: Sinkhorn<'static>,
    device: Device,
    transport: Transport,
    output_kind: OutputKind,
    plan_shape: Shape,
    /// For each slot of [`Transport::inputs`], the shape of its derivative if that is required.
    derivative_shapes: [Option<Shape>; 4],
    record: Tensor,
    value: Tensor,
    plan: Tensor,
    derivatives: [Tensor; 4],
    /// Whether `derivatives` belongs to the current `record`.
    has_derivatives: bool,
}

fn view_record(record: &Tensor) -> MatrixView<'_, f64> {
    record.view().typed().expect("a record is f64")
}

impl SinkhornOp {
    fn build_loss<'a>(&self, inputs: &[&'a Tensor]) -> Loss<'a> {
        let Transport { cost, rho: (rho_a, rho_b), .. } = self.transport;
        let (x, [_, y, a, b]) =
            (inputs[0].view(), self.transport.assign_slots(inputs).map(|input| input.map(Tensor::view)));
        let loss = y.map_or(Loss::matrix(x), |y| Loss::points(x, y));
        loss.debias(self.output_kind == OutputKind::Divergence)
            .cost(cost)
            .weights(a.map(Into::into), b.map(Into::into))
            .unbalanced(rho_a, rho_b)
    }

    /// Computes all required derivatives in one call, once for each forward pass.
    fn update_derivatives(&mut self, loss: Loss<'_>) -> Result<()> {
        if self.has_derivatives {
            return Ok(());
        }
        let mut outputs = [const { None }; 4];
        for ((out, derivative), shape) in
            outputs.iter_mut().zip(&mut self.derivatives).zip(self.derivative_shapes)
        {
            let Some(shape) = shape else { continue };
            derivative.ensure_shape_on(self.device.backend(), shape, Dtype::F64)?;
            *out = Some(Destination(derivative.as_output()));
        }
        let [x, y, a, b] = outputs;
        self.solver
            .compute_loss_gradients(&[loss], view_record(&self.record), None, LossGradients { x, y, a, b })
            .map_err(|failure| failure.error)?;
        self.has_derivatives = true;
        Ok(())
    }
}

impl DeviceOperation for SinkhornOp {
    fn name(&self) -> &'static str {
        "sinkhorn"
    }

    fn is_differentiable(&self) -> bool {
        self.output_kind != OutputKind::Plan
    }

    /// A deferred solve that fails gives NaN, on which the tape repeats the pass synchronously.
    fn forward(&mut self, inputs: &[&Tensor], runtime: &Runtime<'_>) -> Result<Map<'_>> {
        let (losses, backend) = ([self.build_loss(inputs)], runtime.backend());
        (self.solver, self.has_derivatives) = (self.solver.on_runtime(runtime), false);
        self.record.ensure_shape_on(backend, (losses[0].count_record_elements(), 1), Dtype::F64)?;
        self.value.ensure_shape_on(backend, (1, 1), Dtype::F64)?;
        let (record, value) = (Destination(self.record.as_output()), Destination(self.value.as_output()));
        let completion =
            self.solver.solve_losses(&losses, record, Some(value)).map_err(|failure| failure.error)?;
        if completion == Completion::Pending && !runtime.deferred {
            self.solver.check_losses(&losses, view_record(&self.record)).map_err(|failure| failure.error)?;
        }
        if self.output_kind != OutputKind::Plan {
            return Ok(Map::copy(self.value.view(), (1, 1)));
        }
        self.plan.ensure_shape_on(backend, self.plan_shape, Dtype::F64)?;
        self.solver.write_loss_plan(
            losses[0],
            view_record(&self.record),
            Destination(self.plan.as_output()),
        )?;
        Ok(Map::copy(self.plan.view(), self.plan_shape))
    }

    fn backward<'a>(
        &'a mut self,
        inputs: &[&Tensor],
        gradient: &'a Tensor,
        input_index: usize,
    ) -> Result<Map<'a>> {
        self.update_derivatives(self.build_loss(inputs))?;
        let slots = self.transport.assign_slots(&[0, 1, 2, 3]);
        let slot_index = slots.iter().position(|&input| input == Some(input_index)).unwrap_or(0);
        Ok(apply_chain_rule(self.derivatives[slot_index].view(), gradient))
    }
}
