//! The kernels of entropic and conditional-softmax transport.

use super::conditional::{Conditional, ConditionalPass};
use super::device::{Context, Finiteness};
use super::sinkhorn::{
    DeviceSolver, ImplicitPlan, LoadedPlan, LoadedProblem, ProblemDescriptor, ScalingSolver,
};
use super::wdwd::WdwdSolver;
use crate::array::View;
use crate::error::Result;
use crate::geometry::Geometry;

pub(crate) trait TransportKernels {
    /// `None` if the host must run the controller, through [`Self::load_problem`].
    fn get_device_solver(&self) -> Option<&dyn DeviceSolver> {
        None
    }

    /// `None` if every problem must be solved in the log domain.
    fn get_scaling_solver(&self) -> Option<&dyn ScalingSolver> {
        None
    }

    /// Loads a problem onto the device. An invalid entry may be reported only by its first command.
    fn load_problem<'a>(
        &'a self,
        problem: ProblemDescriptor<'a>,
        context: Context<'a>,
    ) -> Result<Box<dyn LoadedProblem + 'a>>;

    /// Loads a solved plan onto the device. The work is done by its first reduction.
    fn load_plan<'a>(&'a self, plan: ImplicitPlan<'a>, context: Context<'a>) -> Box<dyn LoadedPlan + 'a>;

    /// `C[i][j]` in f64, for each index pair.
    fn evaluate_costs(
        &self,
        geometry: Geometry<'_>,
        pairs: &[[u32; 2]],
        _context: Context<'_>,
    ) -> Result<Vec<f64>> {
        Ok(geometry.evaluate_costs(pairs))
    }

    /// `None` if the host must run the root search, with element-wise passes.
    fn get_wdwd_solver(&self) -> Option<&dyn WdwdSolver> {
        None
    }

    /// One pass of conditional-softmax transport. A non-finite input also gives [`Finiteness::NonFinite`].
    fn conditional_softmax(
        &self,
        problem: &Conditional<View<'_>, &[u32]>,
        pass: ConditionalPass<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness>;
}
