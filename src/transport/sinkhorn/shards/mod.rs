//! Sinkhorn with its rows sharded across processes.

mod operator;

use operator::ShardOperator;

use super::driver::{build_result, run_controller};
use super::normalised::NormalisedProblem;
use super::solver::Sinkhorn;
use crate::backend::sinkhorn::{Eps, IterationLimit};
use crate::error::{Error, Result};
use crate::solution::{GlobalTotals, Solution};
use crate::transport::problem::Problem;
use crate::transport::process_group::{AllReduce, ProcessGroup, Reduce, hash_values};

/// The arguments that must be the same in every process.
const REPLICATED_ARGUMENTS: [&str; 6] = [
    "the columns (y, or the width of c)",
    "the weights b",
    "whether the weights a are given",
    "the cost or rho",
    "eps, tol or the limit on iterations",
    "the warm start's g",
];

type ArgumentHashes = [f64; REPLICATED_ARGUMENTS.len()];

/// Aborts a [`Sinkhorn::solve_shard`] that this process cannot call, so that the others get an error and do not block.
pub fn withdraw(communicator: &dyn AllReduce) {
    let group = ProcessGroup::new(communicator);
    group.defer_error::<()>(Err(Error::Cancelled));
    drop(check_hashes_agree(&group, ArgumentHashes::default()));
}

fn check_hashes_agree(group: &ProcessGroup<'_>, hashes: ArgumentHashes) -> Result<()> {
    let ranges = group.all_reduce(Reduce::Max, hashes.into_iter().flat_map(|hash| [hash, -hash]))?;
    match ranges.as_chunks().0.iter().position(|&[max, negated_min]| max != -negated_min) {
        Some(index) => {
            Err(Error::Shards { reason: format!("the processes differ in {}", REPLICATED_ARGUMENTS[index]) })
        }
        None => Ok(()),
    }
}

impl Sinkhorn<'_> {
    /// Solves a problem whose rows are sharded across processes, which all make this call.
    ///
    /// `shard` has this process's rows of `x` or `c`, with their weights, and all of `y` and `b`. Default weights are
    /// uniform over the rows of all processes. The solution has this process's part of `f`; the rest of it is the same
    /// everywhere. Its [`coupling`](Self::coupling) is this process's rows of the plan, so add `gradient_y` and
    /// `apply_transposed` over the processes. `communicator` is called on this thread.
    ///
    /// ```
    /// use wasserkern::{MatrixView, Problem, Reduce, Sinkhorn};
    ///
    /// // As if a second process had the same rows.
    /// let communicator = |values: &mut [f64], operation: Reduce| {
    ///     values.iter_mut().for_each(|value| *value *= if operation == Reduce::Sum { 2.0 } else { 1.0 });
    ///     Ok(())
    /// };
    /// let shard = Problem::points(MatrixView::column(&[0.0, 5.0]), MatrixView::column(&[1.0, 6.0]));
    /// let solver = Sinkhorn::new();
    /// let solution = solver.solve_shard(&shard, &communicator)?;
    /// assert!((solution.transport_cost - 1.0).abs() < 0.05);
    /// assert!((solver.coupling(&shard, &solution)?.plan::<f64>()?.row(0)[0] - 0.25).abs() < 1e-3);
    /// # Ok::<(), wasserkern::Error>(())
    /// ```
    ///
    /// # Errors
    /// A process that fails or is cancelled gets its own error, and the others get [`Error::Shards`].
    pub fn solve_shard(&self, shard: &Problem<'_>, communicator: &dyn AllReduce) -> Result<Solution> {
        let group = self.create_process_group(shard, communicator)?;
        let runtime = &self.get_runtime_for(shard);
        let problem = NormalisedProblem::new(shard, self.settings, Some(&group))?;
        let mut batch = vec![Ok(ShardOperator::load(&problem, &group, runtime))];
        let observer = group.defer_cancellation(runtime.get_observer());
        let iterate = run_controller(&problem, &mut batch, &runtime.clone().observer(&observer));
        iterate
            .and_then(|iterate| build_result(shard, &problem, iterate, runtime))
            .map_err(|error| shard.diagnose_error(error, Some(group.totals), runtime))
    }

    /// Checks that the processes have shards of one problem, and computes its totals.
    fn create_process_group<'c>(
        &self,
        shard: &Problem<'_>,
        communicator: &'c dyn AllReduce,
    ) -> Result<ProcessGroup<'c>> {
        let mut group = ProcessGroup::new(communicator);
        let validated = self.settings.validate().and_then(|()| {
            let total = shard.build_marginals()?[0].total;
            shard.geometry.check_zero_vectors([shard.a, shard.b])?;
            Ok((total, self.hash_arguments(shard)?))
        });
        let (total, hashes) = group.defer_error(validated).unwrap_or_default();
        check_hashes_agree(&group, hashes)?;
        let row_count = shard.geometry.shape().0 as f64;
        let sums = group.all_reduce(Reduce::Sum, [1.0, row_count, total])?;
        group.process_count = sums[0];
        group.totals = GlobalTotals { row_count: sums[1], row_total: shard.a.map_or(1.0, |_| sums[2]) };
        group.weight_fraction = shard.a.map_or(row_count / sums[1], |_| total / sums[2]);
        Ok(group)
    }

    fn hash_arguments(&self, shard: &Problem<'_>) -> Result<ArgumentHashes> {
        let (y, cost) = match shard.geometry.as_point_clouds() {
            Some(clouds) => (self.runtime.copy_to_host(clouds.y)?.into_vec(), f64::from(clouds.cost as u8)),
            None => (Vec::new(), -1.0),
        };
        let eps = match self.settings.eps {
            Eps::Absolute(eps) => eps,
            Eps::Relative(fraction) => -fraction,
        };
        let limit = match self.settings.limit {
            IterationLimit::AtMost(count) => count as f64,
            IterationLimit::Exactly(count) => -(count as f64),
        };
        Ok([
            hash_values(y.into_iter().chain([shard.geometry.shape().1 as f64])),
            hash_values(shard.b.into_iter().flatten().copied()),
            f64::from(shard.a.is_some()),
            hash_values([cost, shard.row_penalty.rho(), shard.column_penalty.rho()]),
            hash_values([eps, self.settings.tol, limit]),
            hash_values(shard.warm_start.into_iter().flat_map(|(_, g)| g).copied()),
        ])
    }
}
