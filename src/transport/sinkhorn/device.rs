//! Solves on a backend that runs the controller itself, for inputs and solutions on the host.

use super::device_multiscale::MultiscaleSolver;
use super::record::build_status_error;
use crate::array::{MatrixView, View, allocate_zeroed};
use crate::backend::sinkhorn::{DeviceProblem, RecordLayout, Settings, SolveOutputs, SolveStatus};
use crate::error::Result;
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;

impl<'a> Problem<'a> {
    pub(in crate::transport) fn to_device_problem(self, is_divergence: bool) -> DeviceProblem<'a> {
        let to_column = |values: &'a [f64]| View::from(MatrixView::column(values));
        DeviceProblem {
            geometry: self.geometry,
            weights: [self.a, self.b].map(|weights| weights.map(|weights| to_column(weights).into())),
            penalties: [self.row_penalty, self.column_penalty],
            warm_start: self.warm_start.map(|(f, g)| [f, g].map(to_column)),
            is_divergence,
            eps: self.eps,
            row_counts: self.row_counts.map(to_column),
            level: self.level,
            accuracy: self.accuracy,
        }
    }
}

/// The solutions of each problem's `TERM_COUNT` terms: 1 for a value, or 3 for a divergence.
pub(in crate::transport) fn solve_on_device<const TERM_COUNT: usize>(
    solver: MultiscaleSolver<'_>,
    problems: &[&Problem<'_>],
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Vec<Result<[Solution; TERM_COUNT]>> {
    let validate = |problem: &&Problem<'_>| {
        settings.validate()?;
        problem.build_balanced_marginals(None)?;
        problem.geometry.check_zero_vectors([problem.a, problem.b])
    };
    let checks: Vec<_> = problems.iter().map(validate).collect();
    let valid = problems.iter().zip(&checks).filter(|(_, check)| check.is_ok());
    let valid: Vec<_> = valid.map(|(problem, _)| problem.to_device_problem(TERM_COUNT == 3)).collect();
    let element_count = valid.iter().map(|problem| problem.get_record_layout().count_elements()).sum();
    let outcome = allocate_zeroed::<f64>(element_count, 1, "the solutions").and_then(|mut records| {
        let outputs = SolveOutputs { records: records.as_mut_slice().into(), values: None };
        let statuses = solver.solve_problems(&valid, settings, outputs)?;
        Ok((records, statuses.unwrap_or_default()))
    });
    let (mut records, mut statuses) = match &outcome {
        Ok((records, statuses)) => (&records[..], statuses.iter()),
        Err(error) => return checks.into_iter().map(|check| check.and(Err(error.clone()))).collect(),
    };
    let read_record = |(problem, check): (&&Problem<'_>, Result<()>)| {
        check?;
        let layout = RecordLayout { shape: problem.geometry.shape(), is_divergence: TERM_COUNT == 3 };
        let record = records.split_off(..layout.count_elements()).expect("every valid problem has a record");
        match *statuses.next().expect("a call with host outputs waits for the statuses") {
            SolveStatus::Completed => {
                Ok(std::array::from_fn(|term| Solution::from_record(record, layout, term)))
            }
            status => Err(build_status_error(problem, status, (record, layout), settings.tol, runtime)),
        }
    };
    problems.iter().zip(checks).map(read_record).collect()
}
