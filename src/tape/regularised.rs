//! `wdwd` and `log_squared` as tape nodes. The plan is the gradient of the optimal value in the cost.

use super::custom::DeviceOperation;
use super::transport::apply_chain_rule;
use super::{Tape, Var};
use crate::array::{Dtype, Tensor};
use crate::backend::{Input, Map};
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::transport::regularised::{Workspace, solve_log_squared, solve_wdwd, solve_wdwd_on_device};

#[derive(Clone, Copy, PartialEq)]
enum Regulariser {
    Wdwd,
    LogSquared,
}

#[derive(Clone, Copy, PartialEq)]
enum OutputKind {
    Value,
    Plan,
}

impl Tape {
    /// The `value` of [`wdwd`](crate::wdwd).
    pub fn wdwd(&mut self, c: Var, lambda: f64) -> Result<Var> {
        self.record_regularised(Regulariser::Wdwd, c, lambda, OutputKind::Value)
    }

    /// The plan of [`wdwd`](crate::wdwd). No gradient propagates through it.
    pub fn wdwd_plan(&mut self, c: Var, lambda: f64) -> Result<Var> {
        self.record_regularised(Regulariser::Wdwd, c, lambda, OutputKind::Plan)
    }

    /// The `value` of [`log_squared`](crate::log_squared).
    pub fn log_squared(&mut self, c: Var, lambda: f64) -> Result<Var> {
        self.record_regularised(Regulariser::LogSquared, c, lambda, OutputKind::Value)
    }

    /// The plan of [`log_squared`](crate::log_squared). No gradient propagates through it.
    pub fn log_squared_plan(&mut self, c: Var, lambda: f64) -> Result<Var> {
        self.record_regularised(Regulariser::LogSquared, c, lambda, OutputKind::Plan)
    }

    fn record_regularised(
        &mut self,
        regulariser: Regulariser,
        c: Var,
        lambda: f64,
        output_kind: OutputKind,
    ) -> Result<Var> {
        Error::check_positive("lambda", lambda)?;
        let (plan_shape, (workspace, value)) = (self.shape(c)?, Default::default());
        let shape = if output_kind == OutputKind::Plan { plan_shape } else { (1, 1) };
        let operation = RegularisedOp { regulariser, lambda, output_kind, workspace, value };
        self.record_device_operation(operation, &[c], shape)
    }
}

struct RegularisedOp {
    regulariser: Regulariser,
    lambda: f64,
    output_kind: OutputKind,
    workspace: Workspace,
    /// The value of a solve that runs on the device.
    value: Tensor,
}

impl DeviceOperation for RegularisedOp {
    fn name(&self) -> &'static str {
        if self.regulariser == Regulariser::Wdwd { "wdwd" } else { "log_squared" }
    }

    fn is_differentiable(&self) -> bool {
        self.output_kind != OutputKind::Plan
    }

    fn forward(&mut self, inputs: &[&Tensor], runtime: &Runtime<'_>) -> Result<Map<'_>> {
        let (c, backend, workspace) = (inputs[0].view(), runtime.backend(), &mut self.workspace);
        let value: Input<'_> = match (self.regulariser, backend.get_wdwd_solver()) {
            (Regulariser::Wdwd, Some(solver)) => {
                workspace.plan.ensure_shape_on(backend, c.shape(), Dtype::F64)?;
                self.value.ensure_shape_on(backend, (1, 1), Dtype::F64)?;
                let outputs = [workspace.plan.as_output(), self.value.as_output()];
                solve_wdwd_on_device(solver, runtime, c, self.lambda, outputs)?;
                self.value.view().into()
            }
            (regulariser, _) => {
                let solve = if regulariser == Regulariser::Wdwd { solve_wdwd } else { solve_log_squared };
                // A host search reads each pass's result, and its intermediate values need not be finite.
                let mut runtime = runtime.clone();
                runtime.deferred = false;
                solve(&runtime, c, self.lambda, workspace)?.value.into()
            }
        };
        let plan = self.workspace.plan.view();
        Ok(if self.output_kind == OutputKind::Plan {
            Map::copy(plan, plan.shape())
        } else {
            Map::copy(value, (1, 1))
        })
    }

    fn backward<'a>(&'a mut self, _: &[&Tensor], gradient: &'a Tensor, _: usize) -> Result<Map<'a>> {
        Ok(apply_chain_rule(self.workspace.plan.view(), gradient))
    }
}
