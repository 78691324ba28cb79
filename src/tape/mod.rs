//! A minimal autograd tape, which records once and replays.
//!
//! Recording an operation only validates shapes. [`Tape::evaluate`], [`Tape::backward`] and [`Tape::step`] execute the
//! nodes that their target depends on. Buffers are allocated on first use and reused by later replays.
//!
//! ```
//! use wasserkern::tape::{Mlp, Optimizer, Tape};
//! use wasserkern::{Device, MatrixView, Precision};
//!
//! let mut tape = Tape::new(Device::cpu(), Precision::F32);
//! let (x, labels) = (tape.input(4, 2)?, tape.indices(4)?);
//! let logits = Mlp::new(&mut tape, &[2, 16, 2], 0)?.forward(&mut tape, x)?;
//! let loss = tape.cross_entropy(logits, labels)?;
//!
//! tape.set(x, MatrixView::new(&[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], 4, 2)?)?;
//! tape.set_indices(labels, &[0, 1, 1, 0])?;
//! let mut adam = Optimizer::adam(0.05);
//! for _ in 0..100 {
//!     tape.step(loss, &mut adam)?;
//! }
//! assert!(tape.evaluate(loss)?.get(0, 0) < 0.01);
//! # Ok::<(), wasserkern::Error>(())
//! ```

mod backward;
mod composite;
mod custom;
mod forward;
mod layers;
mod node;
mod operations;
mod optimizer;
mod regularised;
mod rules;
mod transport;

use std::sync::atomic::{AtomicU32, Ordering};

pub use custom::Operation;
pub use layers::{Linear, Mlp};
use node::{IndexList, Node, Op, Shape};
pub use operations::Axis;
pub use optimizer::Optimizer;
pub use transport::Transport;

use crate::array::{Operand, Precision, Tensor, View, allocate_zeroed};
use crate::backend::{Context, Map};
use crate::error::{Error, Result};
use crate::runtime::{Device, Runtime};

/// A handle to a matrix on a tape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Var {
    tape_id: u32,
    index: usize,
}

/// A handle to a list of `u32` on a tape: labels, row indices or offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Indices {
    tape_id: u32,
    index: usize,
}

/// A recorded computation, with its parameters, values and gradients.
///
/// Storage is f32, or f64 under [`Precision::F64`]. Under the reduced precisions, dense layers round their operands on
/// load, and the f32 weights remain the master copy.
pub struct Tape {
    id: u32,
    runtime: Runtime<'static>,
    precision: Precision,
    nodes: Vec<Node>,
    /// `values` and `gradients` are indexed like `nodes`. Each tensor is allocated on first use.
    values: Vec<Tensor>,
    gradients: Vec<Tensor>,
    index_lists: Vec<IndexList>,
    /// The name of the first operation that produced NaN or infinity in the last replay.
    first_non_finite_op: Option<&'static str>,
}

impl std::fmt::Debug for Tape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tape({} nodes, {} on {})", self.nodes.len(), self.precision, self.runtime.device)
    }
}

impl Tape {
    /// Creates an empty tape. It runs on the current rayon pool; results are bitwise identical for any thread count.
    pub fn new(device: Device, precision: Precision) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            runtime: Runtime::new(device.with_private_stream()),
            precision,
            nodes: Vec::new(),
            values: Vec::new(),
            gradients: Vec::new(),
            index_lists: Vec::new(),
            first_non_finite_op: None,
        }
    }

    /// Records a `rows × cols` input, which has no gradient. [`Self::set`] assigns its value.
    pub fn input(&mut self, rows: usize, cols: usize) -> Result<Var> {
        self.push_node(Op::Input, (rows, cols))
    }

    /// Records an input initialised to `values`.
    pub fn constant<'a>(&mut self, values: impl Into<View<'a>>) -> Result<Var> {
        self.record_leaf(Op::Input, values.into())
    }

    /// Records a trainable matrix initialised to `values`. [`Self::step`] updates it.
    pub fn parameter<'a>(&mut self, values: impl Into<View<'a>>) -> Result<Var> {
        self.record_leaf(Op::Parameter, values.into())
    }

    /// Records a list of `len` indices. [`Self::set_indices`] assigns its entries.
    pub fn indices(&mut self, len: usize) -> Result<Indices> {
        self.index_lists.push(IndexList { entries: allocate_zeroed(len, 1, "indices")?, is_set: false });
        Ok(Indices { tape_id: self.id, index: self.index_lists.len() - 1 })
    }

    /// Copies `values` into an input or a parameter. If the copy fails, an input is left unset and a parameter
    /// unchanged.
    pub fn set<'a>(&mut self, var: Var, values: impl Into<View<'a>>) -> Result<()> {
        let (values, shape, dtype) = (values.into(), self.shape(var)?, self.precision.dtype());
        Error::check_shapes(values.shape() == shape, "set", shape, values.shape())?;
        let node = &mut self.nodes[var.index];
        let mut tensor = match node.op {
            Op::Input => {
                node.is_set = false;
                std::mem::take(&mut self.values[var.index])
            }
            Op::Parameter => Tensor::default(),
            _ => {
                let reason =
                    format!("is the result of {}; only an input or a parameter can be set", node.op.name());
                return Err(Error::invalid("var", reason));
            }
        };
        tensor.ensure_shape_on(self.runtime.backend(), shape, dtype)?;
        // Copy in parallel only on a pool thread: dispatching one copy to the pool costs more than it saves.
        let parallel = rayon::current_thread_index().is_some();
        let context = Context { parallel, ..self.runtime.context() };
        if !self.runtime.backend().map(&Map::copy(values, shape), tensor.as_output(), context)?.is_finite() {
            Operand::from(values).check_finite("values", dtype.into())?;
        }
        (self.values[var.index], node.is_set) = (tensor, true);
        Ok(())
    }

    /// Copies `entries` into an index list. Each operation checks their bounds when it executes.
    pub fn set_indices(&mut self, indices: Indices, entries: &[u32]) -> Result<()> {
        let len = self.count_indices(indices)?;
        Error::check_shapes(entries.len() == len, "set_indices", (len, 1), (entries.len(), 1))?;
        let list = &mut self.index_lists[indices.index];
        list.entries.copy_from_slice(entries);
        list.is_set = true;
        Ok(())
    }

    /// Returns the `(rows, cols)` of `var`.
    pub fn shape(&self, var: Var) -> Result<(usize, usize)> {
        self.check_owner(var.tape_id)?;
        Ok(self.nodes[var.index].shape)
    }

    /// Returns the value of `var` as of its last assignment, optimiser update or evaluation.
    pub fn value(&self, var: Var) -> Result<View<'_>> {
        self.check_owner(var.tape_id)?;
        let value = self.nodes[var.index].is_set.then(|| self.values[var.index].view_on_host());
        value.ok_or_else(|| Error::invalid("var", "has not been set or evaluated"))?
    }

    /// Returns the gradient of the loss with respect to `parameter`, from the last [`Self::backward`] or
    /// [`Self::step`].
    pub fn gradient(&self, parameter: Var) -> Result<View<'_>> {
        self.check_owner(parameter.tape_id)?;
        let gradient = self.nodes[parameter.index]
            .is_parameter_with_gradient()
            .then(|| self.gradients[parameter.index].view_on_host());
        gradient.ok_or_else(|| {
            Error::invalid(
                "parameter",
                "has no gradient: it is not a parameter that the last loss depends on",
            )
        })?
    }

    fn count_indices(&self, indices: Indices) -> Result<usize> {
        self.check_owner(indices.tape_id)?;
        Ok(self.index_lists[indices.index].entries.len())
    }

    fn check_owner(&self, tape_id: u32) -> Result<()> {
        if tape_id == self.id { Ok(()) } else { Err(Error::invalid("var", "belongs to another tape")) }
    }

    fn record_leaf(&mut self, op: Op, values: View<'_>) -> Result<Var> {
        let var = self.push_node(op, values.shape())?;
        self.set(var, values).map(|()| var)
    }

    /// Appends a node. The caller has validated the inputs of `op`.
    fn push_node(&mut self, op: Op, shape @ (rows, cols): Shape) -> Result<Var> {
        if rows.checked_mul(cols).is_none_or(|len| len == 0) {
            return Err(Error::invalid("shape", format!("{} cannot be {rows} x {cols}", op.name())));
        }
        let mut requires_grad = matches!(op, Op::Parameter);
        op.for_each_differentiable_input(|input| requires_grad |= self.nodes[input.index].requires_grad);
        self.nodes.push(Node::new(op, shape, requires_grad));
        self.values.push(Tensor::default());
        self.gradients.push(Tensor::default());
        Ok(Var { tape_id: self.id, index: self.nodes.len() - 1 })
    }
}
