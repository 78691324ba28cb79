//! Element-wise passes and reductions in f64 over matrices of the cost's shape.

use super::solver::{Workspace, check_arguments, check_costs};
use crate::array::{Dtype, Tensor, View};
use crate::backend::{Formula, Input, Map, ReduceOp};
use crate::error::Result;
use crate::geometry::MAX_COST;
use crate::runtime::Runtime;

pub(super) struct ElementwiseOps<'a> {
    pub runtime: &'a Runtime<'a>,
    pub shape: (usize, usize),
}

impl<'a> ElementwiseOps<'a> {
    /// Checks the arguments, and gives the workspace the shape of `c`.
    pub fn new(
        runtime: &'a Runtime<'a>,
        c: View<'_>,
        lambda: f64,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        check_arguments(c, lambda)?;
        workspace
            .temporaries
            .iter_mut()
            .chain([&mut workspace.plan])
            .try_for_each(|tensor| tensor.ensure_shape_on(runtime.backend(), c.shape(), Dtype::F64))?;
        let ops = Self { runtime, shape: c.shape() };
        let squared_norm = ops.dot(c, c)?;
        if squared_norm.is_nan() || squared_norm > MAX_COST * MAX_COST {
            check_costs(runtime, c)?;
        }
        Ok(ops)
    }

    pub fn build_map<'i>(&self, formula: Formula, inputs: [Input<'i>; 3]) -> Map<'i> {
        Map::new(formula, inputs, self.shape)
    }

    pub fn write(&self, formula: Formula, inputs: [Input<'_>; 3], out: &mut Tensor) -> Result<()> {
        self.runtime
            .backend()
            .map(&self.build_map(formula, inputs), out.as_output(), self.runtime.context())
            .map(drop)
    }

    pub fn reduce(&self, map: Map<'_>, out_shape: (usize, usize), out: &mut [f64]) -> Result<()> {
        self.runtime.backend().map(&Map { out_shape, ..map }, out.into(), self.runtime.context()).map(drop)
    }

    /// `Σ a b`.
    pub fn dot<'i>(&self, a: impl Into<Input<'i>>, b: impl Into<Input<'i>>) -> Result<f64> {
        let mut sum = [0.0];
        self.reduce(self.build_map(Formula::MulAdd, [a.into(), b.into(), 0.0.into()]), (1, 1), &mut sum)?;
        Ok(sum[0])
    }

    /// The minima of `a` along each axis that is 1 in `out_shape`.
    pub fn compute_minima(&self, a: View<'_>, out_shape: (usize, usize), out: &mut [f64]) -> Result<()> {
        self.reduce(
            Map { scale: -1.0, reduce_op: ReduceOp::Max, ..Map::copy(a, self.shape) },
            out_shape,
            out,
        )?;
        out.iter_mut().for_each(|min| *min = -*min);
        Ok(())
    }

    pub fn compute_min(&self, a: View<'_>) -> Result<f64> {
        let mut min = [0.0];
        self.compute_minima(a, (1, 1), &mut min)?;
        Ok(min[0])
    }

    /// Sets `w = W0(scale · base + shift)` where `base` is positive and zero elsewhere, `e = exp(-w)`, and
    /// `derivative = e / (1 + w)`, the derivative of `W0` (Corless et al., 1996).
    pub fn evaluate_lambert_w(
        &self,
        base: View<'_>,
        [scale, shift]: [f64; 2],
        [w, e, derivative]: [&mut Tensor; 3],
    ) -> Result<()> {
        self.write(Formula::Lambert, [base.into(), scale.into(), shift.into()], w)?;
        self.write(Formula::Exp, [1.0.into(), 0.0.into(), w.view().into()], e)?;
        self.write(Formula::DivSum, [e.view().into(), w.view().into(), 1.0.into()], derivative)
    }
}
