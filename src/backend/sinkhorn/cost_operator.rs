//! The geometry-dependent part of a solve, and the command interpreter that pairs it with host vectors.

use super::commands::{Command, CommandResults, LoadedProblem};
use super::problem::CostStatistics;
use super::semi_dual::{Iterate, SemiDualRequest, SemiDualStats, VectorId};
use super::vectors::Vectors;
use crate::error::Result;

/// The [`Command`]s that read one problem's cost.
///
/// [`UnfusedOperator`](super::UnfusedOperator) derives them from a geometry's row and column log-sum-exp. The CPU
/// backend overrides that with one fused pass, and a sharded solve wraps a backend in all-reduces.
pub(crate) trait CostOperator {
    type Vectors: Vectors;

    fn compute_statistics(&mut self, exact: bool) -> Result<CostStatistics>;

    fn initialize_potential(&mut self, vectors: &mut Self::Vectors, g: VectorId) -> Result<()>;

    fn evaluate_semi_dual(
        &mut self,
        vectors: &mut Self::Vectors,
        request: &SemiDualRequest,
    ) -> Result<SemiDualStats>;

    /// `<P, C>` of the last evaluation.
    fn compute_transport_cost(&mut self) -> Result<f64>;

    /// The row softmins of the last evaluation.
    fn get_row_softmins(&self) -> &[f64];
}

/// A problem whose commands run on the host, one at a time.
pub(crate) struct HostProblem<O: CostOperator> {
    pub operator: O,
    pub vectors: O::Vectors,
}

impl<O: CostOperator> HostProblem<O> {
    fn execute_command(&mut self, command: Command<'_>, results: &mut CommandResults) -> Result<()> {
        let Self { operator, vectors } = self;
        match command {
            Command::ComputeCostStatistics { exact } => {
                results.cost_statistics = operator.compute_statistics(exact)?;
            }
            Command::InitializePotential(g) => operator.initialize_potential(vectors, g)?,
            Command::EvaluateSemiDual(request) => {
                results.stats = operator.evaluate_semi_dual(vectors, &request)?;
            }
            Command::CopyRowSoftmins(y) => vectors.upload(y, operator.get_row_softmins()),
            Command::Upload(y, values) => vectors.upload(y, values),
            Command::Download(x) => results.vector = vectors.download(x),
            Command::Axpby { alpha, x, beta, y } => vectors.axpby(alpha, x, beta, y),
            Command::Multiply { x, y } => vectors.multiply(x, y),
            Command::AddScalar { value, y } => vectors.add_scalar(value, y),
            Command::Dot { x, y, out } => results.scalars.set(out, vectors.dot(x, y)),
            Command::MaxAbs { x, out } => results.scalars.set(out, vectors.compute_max_abs(x)),
            Command::ReadIterate { potential, gradient } => {
                results.iterate = Iterate {
                    transport_cost: operator.compute_transport_cost()?,
                    row_softmin: operator.get_row_softmins().to_vec(),
                    g: vectors.download(potential),
                    residual: vectors.download(gradient),
                };
            }
        }
        Ok(())
    }
}

impl<O: CostOperator> LoadedProblem for HostProblem<O> {
    fn execute(&mut self, commands: &[Command<'_>], results: &mut CommandResults) -> Result<()> {
        commands.iter().try_for_each(|&command| self.execute_command(command, results))
    }
}
