//! Losses whose solves the host controls, on [`Sinkhorn::solve_batch`], [`Sinkhorn::divergence_batch`] and
//! [`Coupling`](crate::Coupling). Their weights and potentials are copied to the host.

use rayon::prelude::*;

use super::{BatchError, Loss};
use crate::array::{Destination, Matrix, MatrixView, Operand, Output, Precision, View};
use crate::backend::sinkhorn::{LossSummary, RecordLayout, SolveOutputs, SolveStatus};
use crate::backend::{Context, Formula, Input, Map, Matmul, Rhs};
use crate::error::Result;
use crate::observer::Progress;
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::{Divergence, Problem, Sinkhorn, WeightTotal};

/// A loss with f64 copies of its weights, equalised, and of its warm start.
pub(in crate::transport) struct HostLoss<'a> {
    loss: &'a Loss<'a>,
    weights: [Option<Vec<f64>>; 2],
    warm_start: Option<[Vec<f64>; 2]>,
}

impl<'a> HostLoss<'a> {
    pub fn new(loss: &'a Loss<'a>, runtime: &Runtime<'_>) -> Result<Self> {
        let (mut weights, mut totals) = ([None, None], [WeightTotal::UNIFORM; 2]);
        for ((copy, total), column) in weights.iter_mut().zip(&mut totals).zip(loss.0.weights) {
            let Some(column) = column else { continue };
            *total = WeightTotal::new(copy.insert(copy_column(column, runtime)?), column.get_precision());
        }
        let rho = loss.0.penalties.map(|penalty| Some(penalty.rho()));
        WeightTotal::equalize(totals, weights.each_mut().map(Option::as_deref_mut), rho);
        let warm_start = match loss.0.warm_start {
            Some([f, g]) => Some([copy_column(f.into(), runtime)?, copy_column(g.into(), runtime)?]),
            None => None,
        };
        Ok(Self { loss, weights, warm_start })
    }

    pub fn build_problem(&self) -> Problem<'_> {
        let ([a, b], [row_penalty, column_penalty]) = (&self.weights, self.loss.0.penalties);
        let warm_start = self.warm_start.as_ref().map(|[f, g]| (&f[..], &g[..]));
        Problem { row_penalty, column_penalty, warm_start, ..Problem::new(self.loss.0.geometry) }
            .weights(a.as_deref(), b.as_deref())
    }
}

/// A host copy in f64 of a column that may be in device memory.
fn copy_column(column: Operand<'_>, runtime: &Runtime<'_>) -> Result<Vec<f64>> {
    if let Operand::Real(view) = column {
        return runtime.copy_to_host(view).map(Matrix::into_vec);
    }
    let len = column.shape().0;
    if !column.is_on_device() {
        return Ok((0..len).map(|i| column.get(i, 0)).collect());
    }
    // Of the kernels that write a matrix, only the matrix product reads half precision. In f64 it is exact.
    let matmul = Matmul::new(column, Rhs::Plain(MatrixView::column(&[1.0f64]).into()), Precision::F64);
    let mut copy = vec![0.0; len];
    runtime.backend().matmul(&matmul, copy.as_mut_slice().into(), None, Context::default())?;
    Ok(copy)
}

fn run_map(map: &Map<'_>, out: Output<'_>, runtime: &Runtime<'_>) -> Result<()> {
    runtime.backend().map(map, out, runtime.context()).map(drop)
}

fn fill_with_nan(out: Output<'_>, runtime: &Runtime<'_>) -> Result<()> {
    run_map(&Map::copy(f64::NAN, (1, out.len())), out, runtime)
}

/// Copies `values` to host or device memory.
pub(super) fn write_column(values: &[f64], mut out: Output<'_>, runtime: &Runtime<'_>) -> Result<()> {
    if out.is_on_device() {
        return run_map(&Map::copy(View::from(MatrixView::column(values)), (values.len(), 1)), out, runtime);
    }
    for (index, &value) in values.iter().enumerate() {
        out.write(index, value, false);
    }
    Ok(())
}

fn write_record(record: &mut [f64], layout: RecordLayout, value: f64, terms: &[&Solution]) -> f64 {
    let summary = LossSummary { status: f64::from(SolveStatus::Completed as u8), last_term: 0.0, value };
    record[RecordLayout::LOSS_SUMMARY].copy_from_slice(bytemuck::cast_slice(&[summary]));
    terms.iter().enumerate().for_each(|(term, solution)| solution.write_record(record, layout, term));
    value
}

/// `None` if the solve has failed.
pub(super) fn read_value(record: &[f64]) -> Option<f64> {
    let summary: LossSummary = bytemuck::cast_slice(&record[RecordLayout::LOSS_SUMMARY])[0];
    (SolveStatus::from_f64(summary.status) == SolveStatus::Completed).then_some(summary.value)
}

/// Every output is written. A failed loss's record and value are NaN.
pub(super) fn solve_losses(
    solver: &Sinkhorn<'_>,
    losses: &[Loss<'_>],
    outputs: SolveOutputs<'_>,
) -> Result<(), BatchError> {
    let runtime = &solver.runtime;
    let copies = losses.iter().map(|loss| HostLoss::new(loss, runtime)).collect::<Result<Vec<_>>>()?;
    let select_problems = |is_divergence| -> Vec<_> {
        let selected = copies.iter().filter(|copy| copy.loss.0.is_divergence == is_divergence);
        selected.map(HostLoss::build_problem).collect()
    };
    let mut solutions = solver.solve_batch(&select_problems(false)).into_iter();
    let mut divergences = match &select_problems(true)[..] {
        [problem] => vec![solver.divergence(problem)],
        problems => solver.divergence_batch(problems),
    }
    .into_iter();

    let mut records = Matrix::<f64>::zeroed(outputs.records.len(), 1, "the records")?;
    let (mut remaining, mut values, mut first_error) = (records.as_mut_slice(), Vec::new(), None);
    for (index, loss) in losses.iter().enumerate() {
        let layout = loss.0.get_record_layout();
        let record = remaining.split_off_mut(..layout.count_elements()).expect("the length is validated");
        let value = if layout.is_divergence {
            let divergence = divergences.next().expect("each divergence has a result");
            divergence.map(|Divergence { value, xy, xx, yy, .. }| {
                write_record(record, layout, value, &[&xy, &xx, &yy])
            })
        } else {
            let solution = solutions.next().expect("each problem has a result");
            solution.map(|solution| write_record(record, layout, solution.value, &[&solution]))
        };
        values.push(value.unwrap_or_else(|error| {
            first_error.get_or_insert(BatchError::at_index(index, error));
            record.fill(f64::NAN);
            f64::NAN
        }));
    }
    write_column(records.as_slice(), outputs.records, runtime)?;
    outputs.values.map_or(Ok(()), |out| write_column(&values, out, runtime))?;
    first_error.map_or(Ok(()), Err)
}

pub(super) fn write_plan(
    solver: &Sinkhorn<'_>,
    loss: &Loss<'_>,
    record: View<'_>,
    out: Destination<'_>,
) -> Result<()> {
    let (copy, record) = (HostLoss::new(loss, &solver.runtime)?, solver.runtime.copy_to_host(record)?);
    if read_value(record.as_slice()).is_none() {
        return fill_with_nan(out.0, &solver.runtime);
    }
    let solution = Solution::from_record(record.as_slice(), loss.0.get_record_layout(), 0);
    solver.coupling(&copy.build_problem(), &solution)?.plan_into(out)
}

/// The gradients of one loss, with its part of each output.
struct GradientJob<'a, 'o> {
    loss: &'a Loss<'a>,
    record: &'a [f64],
    grad_output: f64,
    outputs: [Option<Output<'o>>; 4],
}

pub(super) fn compute_gradients(
    solver: &Sinkhorn<'_>,
    losses: &[Loss<'_>],
    records: View<'_>,
    grad_output: Option<View<'_>>,
    mut outputs: [Option<Output<'_>>; 4],
) -> Result<(), BatchError> {
    let runtime = &solver.runtime;
    let copy = records.is_on_device().then(|| runtime.copy_to_host(records)).transpose()?;
    let mut records = copy.as_ref().map_or_else(|| records.elements(), Matrix::as_slice);
    let grad_output = grad_output.map(|column| runtime.copy_to_host(column)).transpose()?;
    let mut jobs = Vec::new();
    for (index, loss) in losses.iter().enumerate() {
        let lengths = loss.get_gradient_shapes().map(|(rows, cols)| rows * cols);
        jobs.push((
            index,
            GradientJob {
                loss,
                record: records.split_off(..loss.count_record_elements()).expect("the length is validated"),
                grad_output: grad_output.as_ref().map_or(1.0, |column| column.as_slice()[index]),
                outputs: std::array::from_fn(|k| {
                    outputs[k].as_mut().map(|out| out.split_off_front(lengths[k]))
                }),
            },
        ));
    }
    solver.run_batch_jobs(jobs, |job| job.run(solver))
}

impl Sinkhorn<'_> {
    /// Runs one job for each listed problem, concurrently on the CPU, and returns the first failure.
    pub(in crate::transport) fn run_batch_jobs<J: Send>(
        &self,
        jobs: Vec<(usize, J)>,
        run: impl Fn(J) -> Result<()> + Sync,
    ) -> Result<(), BatchError> {
        // A small problem's pass does not poll the observer itself.
        let find_failure = |(index, job)| {
            let error = self.runtime.notify(Progress::Working).and_then(|()| run(job)).err()?;
            Some(BatchError::at_index(index, error))
        };
        let failures: Vec<_> = if jobs.len() > 1 && self.runtime.get_tuning_limits().uses_thread_pool {
            jobs.into_par_iter().filter_map(find_failure).collect()
        } else {
            jobs.into_iter().filter_map(find_failure).collect()
        };
        failures.into_iter().next().map_or(Ok(()), Err)
    }
}

impl GradientJob<'_, '_> {
    fn run(self, solver: &Sinkhorn<'_>) -> Result<()> {
        let Self { loss, record, grad_output, outputs } = self;
        let copy = HostLoss::new(loss, &solver.runtime)?;
        let (problem, layout) = (copy.build_problem(), loss.0.get_record_layout());
        let runtime = &solver.get_runtime_for(&problem);
        let Some(value) = read_value(record) else {
            return outputs.into_iter().flatten().try_for_each(|out| fill_with_nan(out, runtime));
        };
        let [mut x, mut y, a, b] = outputs;
        let geometry = [&mut x, &mut y].map(|out| out.as_mut().map(|out| Destination(out.reborrow())));
        let read_term = |term| Solution::from_record(record, layout, term);
        let weight_gradients = if layout.is_divergence {
            let [xy, xx, yy] = std::array::from_fn(read_term);
            let divergence = Divergence { value, eps: xy.eps, xy, xx, yy };
            solver.divergence_gradients_into(&problem, &divergence, geometry)?
        } else {
            write_value_gradients(solver, &problem, &read_term(0), geometry)?
        };
        for out in [x, y].into_iter().flatten().filter(|_| grad_output != 1.0) {
            // Adding -0 keeps the sign of a zero.
            let inputs = [Input::Current, grad_output.into(), (-0.0).into()];
            run_map(&Map::new(Formula::MulAdd, inputs, (1, out.len())), out, runtime)?;
        }
        for (mut gradient, out) in weight_gradients.into_iter().zip([a, b]) {
            let Some(out) = out else { continue };
            gradient.iter_mut().for_each(|entry| *entry *= grad_output);
            write_column(&gradient, out, runtime)?;
        }
        Ok(())
    }
}

/// Writes the requested gradients in the points or the cost matrix, and returns those in `a` and `b`.
fn write_value_gradients(
    solver: &Sinkhorn<'_>,
    problem: &Problem<'_>,
    solution: &Solution,
    [x, y]: [Option<Destination<'_>>; 2],
) -> Result<[Vec<f64>; 2]> {
    let coupling = solver.coupling(problem, solution)?;
    match x {
        Some(x) if problem.geometry.as_point_clouds().is_some() => coupling.gradient_x_into(x)?,
        Some(c) => solver.write_matrix_plan(problem, solution, c.0)?,
        None => {}
    }
    y.map_or(Ok(()), |y| coupling.gradient_y_into(y))?;
    Ok([coupling.gradient_a(), coupling.gradient_b()])
}
