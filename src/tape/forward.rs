//! The forward pass: schedules and executes the nodes that a target depends on.

use super::node::{DenseOp, ElementwiseOp, Node, Op};
use super::rules::ElementwiseFunction;
use super::{Indices, Tape, Var};
use crate::array::{Output, Tensor, View};
use crate::backend::{Conditional, ConditionalPass, Finiteness, Matmul, Rhs};
use crate::error::{Error, Result};

/// A replay with fewer estimated multiply-adds than this runs on the calling thread. The value trades the latency of
/// entering the thread pool against parallel speed-up.
const MIN_PARALLEL_MULTIPLY_ADDS: usize = 1 << 18;

impl Tape {
    /// Computes `var` from the current inputs and parameters.
    ///
    /// # Errors
    /// [`Error::NotFinite`], if the result is not finite. It names the first operation that produced NaN or infinity.
    pub fn evaluate(&mut self, var: Var) -> Result<View<'_>> {
        self.replay_then(var, |_| Ok(()))?;
        self.value(var)
    }

    /// Computes `target`, then calls `continuation`. The thread pool is entered once for the replay, not once per
    /// kernel.
    ///
    /// On a GPU the whole replay is enqueued without synchronisation. If a kernel sets the non-finite flag, the
    /// optimiser's kernels skip their updates. The replay is then repeated with synchronisation after each kernel, to
    /// find whether the non-finite value reaches the result and which operation produced it.
    pub(super) fn replay_then(
        &mut self,
        target: Var,
        mut continuation: impl FnMut(&mut Self) -> Result<()> + Send,
    ) -> Result<()> {
        self.check_owner(target.tape_id)?;
        let use_calling_thread = self.schedule_dependencies(target) < MIN_PARALLEL_MULTIPLY_ADDS
            || !self.runtime.get_tuning_limits().uses_thread_pool;
        self.advance_noise_keys();
        let mut run_replay = || {
            self.runtime.deferred = true;
            let result = self.compute_scheduled_nodes(target).and_then(|()| continuation(self));
            self.runtime.deferred = false;
            // Every caller reads `target`. Its download also fetches the error flags, so the replay waits only once.
            let result = result.and_then(|()| self.value(target).map(drop));
            if self.runtime.backend().synchronize()?.is_finite() {
                return result;
            }
            self.nodes.iter_mut().filter(|node| node.is_scheduled).for_each(Node::invalidate_result);
            self.compute_scheduled_nodes(target).and_then(|()| continuation(self))
        };
        if use_calling_thread || rayon::current_thread_index().is_some() {
            run_replay()
        } else {
            rayon::scope(|_| run_replay())
        }
    }

    /// Increments the replay count in the key of each scheduled noise node, so that it draws new samples.
    fn advance_noise_keys(&mut self) {
        for node in self.nodes.iter().filter(|node| node.is_scheduled) {
            if let Op::Elementwise(ElementwiseOp {
                function: ElementwiseFunction::Noise(_),
                indices: Some(key),
                ..
            }) = node.op
            {
                let replay_count = &mut self.index_lists[key.index].entries[0];
                *replay_count = replay_count.wrapping_add(1);
            }
        }
    }

    fn compute_scheduled_nodes(&mut self, target: Var) -> Result<()> {
        self.first_non_finite_op = None;
        let mut finiteness = Finiteness::Finite;
        for index in 0..=target.index {
            if self.nodes[index].is_scheduled {
                finiteness = self.compute_node(index)?;
            }
        }
        if finiteness.is_finite() { Ok(()) } else { Err(self.build_non_finite_error()) }
    }

    pub(super) fn build_non_finite_error(&self) -> Error {
        let advice = "check the range of its inputs, or lower the learning rate";
        Error::NotFinite { operation: self.first_non_finite_op.unwrap_or("the tape"), advice }
    }

    /// Sets `is_scheduled` on the nodes that `target` depends on, and returns an estimate of their multiply-adds.
    fn schedule_dependencies(&mut self, target: Var) -> usize {
        self.nodes.iter_mut().enumerate().for_each(|(index, node)| node.is_scheduled = index == target.index);
        let mut multiply_adds = 0usize;
        for index in (0..=target.index).rev() {
            let (preceding, [node, ..]) = self.nodes.split_at_mut(index) else { continue };
            if node.is_scheduled {
                node.op.for_each_input(|input| preceding[input.index].is_scheduled = true);
                // Per output element: the inner products, plus a fixed overhead counted in multiply-adds.
                let per_element = match &node.op {
                    Op::Dense(op) => preceding[op.x.index].shape.1 + 16,
                    Op::Conditional(op) => {
                        preceding[op.problem.y.index].shape.0 * (preceding[op.problem.y.index].shape.1 + 32)
                    }
                    _ => 16,
                };
                multiply_adds =
                    multiply_adds.saturating_add((node.shape.0 * node.shape.1).saturating_mul(per_element));
            }
        }
        multiply_adds
    }

    /// Computes the node at `index`, and returns whether its value is finite.
    fn compute_node(&mut self, index: usize) -> Result<Finiteness> {
        let node = &mut self.nodes[index];
        let (rows, cols) = node.shape;
        match node.op {
            Op::Input | Op::Parameter if node.is_set => return Ok(Finiteness::Finite),
            Op::Input | Op::Parameter => {
                return Err(Error::invalid(
                    "input",
                    format!("node {index}, of shape {rows} x {cols}, has not been set"),
                ));
            }
            _ => node.is_set = false,
        }
        let mut value = std::mem::take(&mut self.values[index]);
        value.ensure_shape_on(self.runtime.backend(), (rows, cols), self.precision.dtype())?;
        let finiteness = self.compute_node_into(index, value.as_output());
        (self.values[index], self.nodes[index].is_set) = (value, finiteness.is_ok());
        if matches!(finiteness, Ok(Finiteness::NonFinite)) {
            self.first_non_finite_op.get_or_insert(self.nodes[index].op.name());
        }
        finiteness
    }

    fn compute_node_into(&mut self, index: usize, out: Output<'_>) -> Result<Finiteness> {
        let (backend, context) = (self.runtime.backend(), self.runtime.context());
        let value = |var: Var| self.values[var.index].view();
        match &mut self.nodes[index].op {
            Op::Input | Op::Parameter => Ok(Finiteness::Finite),
            &mut Op::Elementwise(op) => {
                if let (ElementwiseFunction::TakeAlongRows, Some(labels)) = (op.function, op.indices) {
                    self.index_lists[labels.index].get_checked_entries("labels", op.shape.1)?;
                }
                backend.map(&self.build_map(index, &op, op.function.get_rule().value, None), out, context)
            }
            &mut Op::Dense(DenseOp { x, w, transposed, bias, relu, precision }) => {
                let b = Rhs::Plain(if transposed { value(w).transposed() } else { value(w) }.into());
                let matmul = Matmul { bias: bias.map(value), relu, ..Matmul::new(value(x), b, precision) };
                backend.matmul(&matmul, out, None, context)
            }
            Op::Gather { x, rows } => backend.gather(
                value(*x),
                self.index_lists[rows.index].get_checked_entries("rows", value(*x).rows())?,
                out,
                context,
            ),
            Op::Conditional(op) => {
                let recorded = op.problem;
                let problem = self.resolve_conditional(&recorded, |tensor| Ok(tensor.view()))?;
                problem.check_lists()?;
                let finiteness =
                    backend.conditional_softmax(&problem, ConditionalPass::Values(out), context)?;
                if finiteness.is_finite() {
                    return Ok(Finiteness::Finite);
                }
                // The kernel has not written its output, so no later node may execute.
                if self.first_non_finite_op.is_none() {
                    self.resolve_conditional(&recorded, Tensor::view_on_host)?.check_entries()?;
                    self.first_non_finite_op = Some("conditional_softmax");
                }
                Err(self.build_non_finite_error())
            }
            Op::Custom(custom) => match custom.forward(&self.values, out, &self.runtime) {
                // An earlier node produced NaN or infinity: report that node, not this input error.
                Err(_) if self.first_non_finite_op.is_some() => Err(self.build_non_finite_error()),
                result => result,
            },
        }
    }

    /// Replaces the handles in `problem` with their current data, which `view` extracts from each tensor.
    pub(super) fn resolve_conditional(
        &self,
        problem: &Conditional<Var, Indices>,
        view: fn(&Tensor) -> Result<View<'_>>,
    ) -> Result<Conditional<View<'_>, &[u32]>> {
        let get_matrix = |var: Var| view(&self.values[var.index]);
        problem.try_convert(get_matrix, |list| {
            self.index_lists[list.index].get_checked_entries("support", usize::MAX)
        })
    }
}
