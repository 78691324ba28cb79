//! The gradients of a value or a divergence in its points, and those of a divergence in its weights.

use super::coupling::Coupling;
use super::divergence::{Divergence, build_symmetric_problems, get_point_clouds};
use super::problem::Problem;
use super::sinkhorn::Sinkhorn;
use super::sinkhorn::device_multiscale::MultiscaleSolver;
use crate::array::{Destination, Dtype, Matrix, MatrixView, Output, View, allocate_zeroed};
use crate::backend::sinkhorn::{Axis, PlanReduction, build_cost_range_error};
use crate::backend::{Finiteness, Formula, Input, Map};
use crate::error::{Error, Result};

/// The gradients of a divergence, with `eps` held constant.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Gradients {
    /// In the points `x`.
    pub x: Matrix<f64>,
    /// In the points `y`.
    pub y: Matrix<f64>,
    /// In the weights `a`.
    pub a: Vec<f64>,
    /// In the weights `b`.
    pub b: Vec<f64>,
}

impl Sinkhorn<'_> {
    /// The gradients of a divergence of `problem`, in memory linear in `n + m`.
    pub fn divergence_gradients(&self, problem: &Problem<'_>, divergence: &Divergence) -> Result<Gradients> {
        let [x, y] = get_point_clouds(problem)?
            .0
            .map(|points| Matrix::zeroed(points.rows(), points.cols(), "the gradient"));
        let (mut x, mut y) = (x?, y?);
        let outputs = [Some((&mut x).into()), Some((&mut y).into())];
        let [a, b] = self.divergence_gradients_into(problem, divergence, outputs)?;
        Ok(Gradients { x, y, a, b })
    }

    /// Writes the gradients in `x` and `y` that are requested, and returns those in `a` and `b`.
    pub fn divergence_gradients_into(
        &self,
        problem: &Problem<'_>,
        divergence: &Divergence,
        outputs: [Option<Destination<'_>>; 2],
    ) -> Result<[Vec<f64>; 2]> {
        let [xx, yy] = build_symmetric_problems(problem, divergence.eps)?;
        let xy = self.coupling(problem, &divergence.xy)?;
        let (xx, yy) = (self.coupling(&xx, &divergence.xx)?, self.coupling(&yy, &divergence.yy)?);
        write_point_gradients(&[&xy, &xx, &yy], outputs)?;
        let [a, b] = problem.build_marginals()?;
        let mass_term = divergence.eps * (a.total - b.total);
        Ok([(xy.gradient_a(), xx, mass_term), (xy.gradient_b(), yy, -mass_term)].map(
            |(mut gradient, symmetric, mass_term)| {
                for (gradient, (a, b)) in
                    gradient.iter_mut().zip(symmetric.gradient_a().into_iter().zip(symmetric.gradient_b()))
                {
                    *gradient += mass_term - (a + b) / 2.0;
                }
                gradient
            },
        ))
    }
}

/// One pass of a gradient: that of a term in the points along its `axis`, times `coefficient`.
struct GradientPass {
    term: usize,
    axis: Axis,
    coefficient: f64,
}

/// The passes whose sum is the gradient in the points along `axis` of the first term.
fn list_passes(terms: &[&Coupling<'_>], axis: Axis) -> impl Iterator<Item = GradientPass> {
    // A point cloud is both sides of its symmetric problem. With equal penalties, the two gradients are equal.
    let has_equal_penalties = terms[0].problem.row_penalty == terms[0].problem.column_penalty;
    let (symmetric_count, coefficient) = if has_equal_penalties { (1, -1.0) } else { (2, -0.5) };
    let term = 1 + axis as usize;
    let symmetric_passes = [axis, axis.opposite()].map(|axis| GradientPass { term, axis, coefficient });
    let symmetric_passes =
        symmetric_passes.into_iter().take(if terms.len() > 1 { symmetric_count } else { 0 });
    std::iter::once(GradientPass { term: 0, axis, coefficient: 1.0 }).chain(symmetric_passes)
}

const AXES: [Axis; 2] = [Axis::Rows, Axis::Columns];

/// Writes the requested gradients in `x` and `y`. `terms` is one value, or the xy, xx and yy of a divergence.
pub(super) fn write_point_gradients(
    terms: &[&Coupling<'_>],
    outputs: [Option<Destination<'_>>; 2],
) -> Result<()> {
    let mut checked = [None, None];
    for (axis, out) in AXES.into_iter().zip(outputs).filter_map(|(axis, out)| Some((axis, out?))) {
        let shape = terms[0].get_points(axis, "a gradient in the positions")?.shape();
        checked[axis as usize] = Some(out.into_output(shape, Dtype::F32)?);
    }
    if let Some(solver) = select_device_solver(terms).filter(|_| checked.iter().any(Option::is_some)) {
        return write_on_device(solver, terms, checked);
    }
    for (axis, mut out) in AXES.into_iter().zip(checked).filter_map(|(axis, out)| Some((axis, out?))) {
        list_passes(terms, axis).try_for_each(|pass| run_pass(terms[pass.term], &pass, out.reborrow()))?;
    }
    Ok(())
}

/// `None` for a shard, whose weights are a part of their totals.
fn select_device_solver<'c>(terms: &[&'c Coupling<'_>]) -> Option<MultiscaleSolver<'c>> {
    MultiscaleSolver::new(&terms[0].runtime)
        .filter(|_| terms.iter().all(|term| term.solution.global_totals.is_none()))
}

/// Runs every pass in one backend call, and then checks each one's marginal.
fn write_on_device(
    solver: MultiscaleSolver<'_>,
    terms: &[&Coupling<'_>],
    outputs: [Option<Output<'_>>; 2],
) -> Result<()> {
    let problem = terms[0].problem.to_device_problem(terms.len() > 1);
    let layout = problem.get_record_layout();
    let mut record = allocate_zeroed(layout.count_elements(), 1, "the potentials")?;
    for (index, term) in terms.iter().enumerate() {
        term.solution.write_record(&mut record, layout, index);
    }
    let mut softmins = allocate_zeroed(record.len(), 1, "the softmins")?;
    let requested_axes: Vec<_> = AXES.into_iter().filter(|&axis| outputs[axis as usize].is_some()).collect();
    let finiteness = solver.compute_gradients_and_softmins(&problem, &record, outputs, &mut softmins)?;
    for GradientPass { term, axis, .. } in
        requested_axes.into_iter().flat_map(|axis| list_passes(terms, axis))
    {
        let softmins = &mut softmins[layout.get_potential_ranges(term)[axis as usize].clone()];
        if softmins.iter().any(|softmin: &f64| softmin.is_nan()) {
            return Err(terms[term].diagnose_error(build_cost_range_error()));
        }
        terms[term].convert_to_masses(axis, softmins)?;
    }
    check_finite(finiteness)
}

/// Writes the pass of the first term to `out`, or adds that of another.
fn run_pass(coupling: &Coupling<'_>, pass: &GradientPass, mut out: Output<'_>) -> Result<()> {
    let (backend, context) = (coupling.runtime.backend(), coupling.runtime.context());
    let shape = coupling.get_points(pass.axis, "a gradient in the positions")?.shape();
    // A host output in f64 can hold the means itself.
    let mut temporary = None;
    let means = match &mut out {
        Output::F64(out) if pass.term == 0 => {
            out.fill(0.0);
            Output::F64(out)
        }
        _ => temporary.insert(backend.allocate_zeros(shape, Dtype::F64)?).as_output(),
    };
    let masses = coupling.load().reduce(pass.axis, Dtype::F32, PlanReduction::Gradient(means))?;
    let means = temporary.as_ref().map_or(Input::Current, |means| means.view().into());
    let inputs = [means, View::from(MatrixView::column(&masses)).into(), 0.0.into()];
    let map = Map {
        scale: pass.coefficient,
        accumulate: pass.term > 0,
        ..Map::new(Formula::MulAdd, inputs, shape)
    };
    check_finite(backend.map(&map, out, context)?)
}

fn check_finite(finiteness: Finiteness) -> Result<()> {
    match finiteness {
        Finiteness::Finite => Ok(()),
        Finiteness::NonFinite => {
            Err(Error::NotFinite { operation: "a gradient", advice: "scale the input down, or use f64" })
        }
    }
}
