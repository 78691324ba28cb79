//! The conversion between a [record](RecordLayout) and a [`Solution`] or an error.

use crate::array::Dtype;
use crate::backend::sinkhorn::{RecordLayout, SolveStatus, TermSummary, build_cost_range_error};
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;

impl Solution {
    pub(crate) fn from_record(record: &[f64], layout: RecordLayout, term: usize) -> Self {
        let summary: TermSummary = bytemuck::cast_slice(&record[layout.get_summary_range(term)])[0];
        let TermSummary { value, transport_cost, marginal_error, eps, min_divergence, .. } = summary;
        let [f, g] = layout.get_potential_ranges(term).map(|range| record[range].to_vec());
        Self {
            f,
            g,
            value,
            transport_cost,
            marginal_error,
            eps,
            iterations: summary.iterations as usize,
            precision: if summary.needs_f64 == 0.0 { Dtype::F32 } else { Dtype::F64 },
            global_totals: None,
            min_divergence,
        }
    }

    /// Writes the summary and the potentials of `term`.
    pub(crate) fn write_record(&self, record: &mut [f64], layout: RecordLayout, term: usize) {
        let &Self { value, transport_cost, marginal_error, eps, min_divergence, .. } = self;
        let (iterations, needs_f64) = (self.iterations as f64, f64::from(self.precision == Dtype::F64));
        let summary =
            TermSummary { value, transport_cost, marginal_error, eps, iterations, needs_f64, min_divergence };
        record[layout.get_summary_range(term)].copy_from_slice(bytemuck::cast_slice(&[summary]));
        for (range, potential) in layout.get_potential_ranges(term).into_iter().zip([&self.f, &self.g]) {
            record[range].copy_from_slice(potential);
        }
    }
}

/// The error of a solve that ended in `status`, which is not [`SolveStatus::Completed`]. `record` is on the host, as are
/// the weights and the warm start of `problem`.
pub(in crate::transport) fn build_status_error(
    problem: &Problem<'_>,
    status: SolveStatus,
    (record, layout): (&[f64], RecordLayout),
    tol: f64,
    runtime: &Runtime<'_>,
) -> Error {
    let loss: crate::backend::sinkhorn::LossSummary =
        bytemuck::cast_slice(&record[RecordLayout::LOSS_SUMMARY])[0];
    let term = (loss.last_term as usize).min(layout.count_terms() - 1);
    let last = Solution::from_record(record, layout, term);
    let error = match status {
        SolveStatus::Completed | SolveStatus::InvalidInput => {
            problem.build_balanced_marginals(None).err().unwrap_or_else(build_cost_range_error)
        }
        SolveStatus::EpsOutOfRange => return super::cost_scale::build_eps_range_error(last.eps),
        _ => build_convergence_error(problem, status, last, tol, runtime).unwrap_or_else(|error| error),
    };
    problem.diagnose_error(error, None, runtime)
}

/// [`Error::NotConverged`] with the cause that `status` and the input suggest.
pub(super) fn build_convergence_error(
    problem: &Problem<'_>,
    status: SolveStatus,
    last: Solution,
    tol: f64,
    runtime: &Runtime<'_>,
) -> Result<Error> {
    let cause = match status {
        SolveStatus::IterationLimit if last.marginal_error <= tol => {
            "max_iterations was reached before the estimated errors of the results met tol"
        }
        SolveStatus::IterationLimit => "max_iterations was reached",
        _ if problem.with_host_geometry(runtime, |geometry| geometry.has_forbidden_pairs())? => {
            "the forbidden pairs may leave no plan with these marginals"
        }
        SolveStatus::Stalled => "the marginal error has stalled; raise eps or tol",
        _ => "f64 cannot resolve these costs at this eps and tol; raise either",
    };
    Ok(Error::NotConverged { last: Box::new(last), tol, cause })
}
