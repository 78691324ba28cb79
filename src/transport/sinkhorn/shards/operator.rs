//! The cost operator of a sharded problem.
//!
//! The backend evaluates the local rows as a problem of their own. The global column sums are the mean of the local
//! ones, weighted by each process's mass. The solver's vectors stay on the host, with the same bits in every process.

use crate::backend::sinkhorn::{
    Command, CommandResults, Controller, CostOperator, CostStatistics, HostProblem, HostVectors,
    LoadedProblem, ProblemDescriptor, SemiDualRequest, SemiDualStats, VectorId, softmin,
};
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::transport::problem::build_infeasible_column_error;
use crate::transport::process_group::{ProcessGroup, Reduce, hash_values};
use crate::transport::sinkhorn::normalised::NormalisedProblem;

/// The backend's two vectors.
const POTENTIAL: VectorId = 0;
const GRADIENT: VectorId = 1;

pub(super) struct ShardOperator<'a> {
    problem: &'a NormalisedProblem<'a>,
    descriptor: ProblemDescriptor<'a>,
    group: &'a ProcessGroup<'a>,
    runtime: &'a Runtime<'a>,
    /// An error from loading is deferred like that of a command.
    local_problem: Result<Box<dyn LoadedProblem + 'a>>,
    /// This process's fraction of the mass in the last evaluation.
    mass_fraction: f64,
    /// Set by [`CostOperator::compute_transport_cost`]. Only a symmetric solve needs them sooner, and no shard is one.
    row_softmins: Vec<f64>,
}

impl<'a> ShardOperator<'a> {
    pub fn load(
        problem: &'a NormalisedProblem<'a>,
        group: &'a ProcessGroup<'a>,
        runtime: &'a Runtime<'a>,
    ) -> HostProblem<Self> {
        let descriptor = problem.describe(Controller::VECTOR_COUNT);
        let operator = Self {
            problem,
            descriptor,
            group,
            runtime,
            local_problem: runtime.backend().load_problem(problem.describe(2), runtime.context()),
            mass_fraction: group.weight_fraction,
            row_softmins: Vec::new(),
        };
        HostProblem { operator, vectors: HostVectors::new(&descriptor) }
    }

    /// Executes commands on the local rows. An error is deferred, and the results' vectors still have their lengths.
    fn execute_locally(&mut self, commands: &[Command<'_>]) -> CommandResults {
        let local_problem = self.local_problem.as_mut().map_err(|error| error.clone());
        let results = local_problem.and_then(|problem| problem.compute_results(commands));
        let mut results = self.group.defer_error(results).unwrap_or_default();
        results.vector.resize(self.descriptor.b.len(), 0.0);
        results.iterate.row_softmin.resize(self.descriptor.a.len(), 0.0);
        results
    }

    fn read_local_iterate(&mut self) -> CommandResults {
        self.execute_locally(&[Command::ReadIterate { potential: POTENTIAL, gradient: GRADIENT }])
    }

    /// Recomputes `ln(t / c)` by log-sum-exp for each column whose sum is too small for `t - gradient` to resolve.
    fn resolve_underflowed_columns(
        &mut self,
        request: &SemiDualRequest,
        (g, row_value): (&[f64], f64),
        columns: &mut [[f64; 3]],
    ) -> Result<()> {
        let ProblemDescriptor { a, b, row_penalty, column_penalty, geometry, .. } = self.descriptor;
        let (eps, resolution) = (request.eps, request.accuracy.clamp(1e-6, 1e-2));
        let has_underflowed =
            |&j: &usize| matches!(columns[j], [t, c, _] if t > request.negligible_mass && c < resolution * t);
        let underflowed_columns: Vec<usize> = (0..b.len()).filter(has_underflowed).collect();
        if underflowed_columns.is_empty() {
            return Ok(());
        }
        let mut f = self.read_local_iterate().iterate.row_softmin;
        for (f, &a) in f.iter_mut().zip(a) {
            *f = match a > 0.0 && f.is_finite() {
                true if request.unscaled_rows => row_value - eps * (a * self.group.weight_fraction).ln(),
                true => *f + eps * (row_value - *f) / (row_penalty.rho() + eps),
                false => 0.0,
            };
        }
        let softmins = self.problem.compute_column_softmins(&underflowed_columns, &f, eps, self.runtime)?;
        for (j, softmin) in underflowed_columns.into_iter().zip(softmins) {
            if softmin == f64::INFINITY && column_penalty.is_exact() && geometry.has_arbitrary_entries() {
                return Err(build_infeasible_column_error(j));
            }
            columns[j][2] = (columns[j][0] / b[j]).ln() + (softmin - g[j]) / eps;
        }
        Ok(())
    }
}

impl CostOperator for ShardOperator<'_> {
    type Vectors = HostVectors;

    fn compute_statistics(&mut self, exact: bool) -> Result<CostStatistics> {
        let local = self.execute_locally(&[Command::ComputeCostStatistics { exact }]).cost_statistics;
        let mean = self.group.reduce_mean(local.mean)?;
        let deviation = self.group.reduce_mean(local.deviation.powi(2) + (local.mean - mean).powi(2))?.sqrt();
        // The local rows may be a small region of the point cloud, so their interaction term is not representative.
        Ok(CostStatistics { mean, deviation, interaction: deviation })
    }

    fn initialize_potential(&mut self, vectors: &mut HostVectors, g: VectorId) -> Result<()> {
        let local =
            self.execute_locally(&[Command::InitializePotential(GRADIENT), Command::Download(GRADIENT)]);
        let terms = local.vector.iter().map(|g| self.group.weight_fraction * g);
        vectors.0[g] = self.group.all_reduce(Reduce::Sum, terms)?;
        Ok(())
    }

    fn evaluate_semi_dual(
        &mut self,
        vectors: &mut HostVectors,
        request: &SemiDualRequest,
    ) -> Result<SemiDualStats> {
        let ProblemDescriptor { a, b, row_penalty, column_penalty, .. } =
            self.descriptor.for_request(request);
        let (g, group) = (&vectors.0[request.potential], self.group);
        let local_request = SemiDualRequest {
            potential: POTENTIAL,
            gradient: GRADIENT,
            update: None,
            curvature: false,
            ..*request
        };
        let CommandResults { vector: gradient, stats: local, .. } = self.execute_locally(&[
            Command::Upload(POTENTIAL, g),
            Command::EvaluateSemiDual(local_request),
            Command::Download(GRADIENT),
        ]);

        let (temperature, mut row_value) = (row_penalty.rho() + request.eps, None);
        self.mass_fraction = group.weight_fraction;
        if !row_penalty.is_exact() {
            let mut local_value = local.row_value;
            if request.unscaled_rows {
                // A process then counts by its number of rows, not by their weight.
                let row_count = a.iter().filter(|&&a| a > 0.0).count() as f64;
                local_value -= request.eps * (row_count / group.weight_fraction).ln();
            }
            let value = row_value.insert(group.reduce_softmins(&[local_value], temperature)?[0]);
            self.mass_fraction *= ((*value - local_value) / temperature).exp();
        }
        let weighted = gradient.into_iter().chain([local.row_value, local.truncation, local.rounding]);
        let state_hash = hash_values(g.iter().copied().chain([request.eps]));
        let message =
            weighted.map(|local| self.mass_fraction * local).chain([f64::from(local.is_f64), state_hash]);
        let message = group.all_reduce(Reduce::Sum, message)?;
        let (gradient, &[mean_row_value, truncation, rounding, f64_count, hash_sum]) =
            message.split_last_chunk().expect("the message ends in its scalars");
        if hash_sum != group.process_count * state_hash {
            let reason = "the processes fell out of step; they need one build, and an all-reduce that gives each the \
                          same bits";
            return Err(Error::Shards { reason: reason.into() });
        }

        let rho_b = column_penalty.rho();
        let (row_value, column_value) = (row_value.unwrap_or(mean_row_value), softmin(g, b, rho_b));
        let build_column = |j: usize| {
            let t = if b[j] > 0.0 { b[j] * ((column_value - g[j]) / rho_b).exp() } else { 0.0 };
            let c = (t - gradient[j]).clamp(0.0, f64::INFINITY);
            [t, c, (t / c).ln()]
        };
        let mut columns: Vec<_> = (0..b.len()).map(build_column).collect();
        let is_finite = (row_value + gradient.iter().sum::<f64>()).is_finite();
        let request = SemiDualRequest { update: request.update.filter(|_| is_finite), ..*request };
        if request.update.is_some() {
            self.resolve_underflowed_columns(&request, (g, row_value), &mut columns)?;
        }
        let error = vectors.write_gradient_and_update(&self.descriptor, &request, &columns, None)?;
        let is_f64 = f64_count == group.process_count;
        Ok(SemiDualStats { row_value, column_value, error, truncation, rounding, is_f64 })
    }

    fn compute_transport_cost(&mut self) -> Result<f64> {
        let iterate = self.read_local_iterate().iterate;
        self.row_softmins = iterate.row_softmin;
        Ok(self.group.all_reduce(Reduce::Sum, [self.mass_fraction * iterate.transport_cost])?[0])
    }

    fn get_row_softmins(&self) -> &[f64] {
        &self.row_softmins
    }
}
