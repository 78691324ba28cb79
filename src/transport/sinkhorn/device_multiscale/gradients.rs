//! Truncated gradients: the points are sorted, and the gradients are put back in the caller's order.

use super::level::Level;
use super::{MultiscaleSolver, count_record_elements};
use crate::array::{Dtype, MatrixView, Output, Tensor, View, allocate_zeroed};
use crate::backend::Finiteness;
use crate::backend::sinkhorn::{DeviceProblem, GradientOutputs, RowGather};
use crate::error::Result;
use crate::geometry::PointClouds;

/// The gradients in both sides' points or weights, in spatial order, each with the caller's output for it.
struct SortedGradients<'o>([Option<(Tensor, Output<'o>)>; 2]);

impl<'o> SortedGradients<'o> {
    fn allocate(
        solver: &MultiscaleSolver<'_>,
        outputs: [Option<Output<'o>>; 2],
        width: usize,
    ) -> Result<Self> {
        let allocate = |out: Output<'o>| {
            solver
                .runtime
                .backend()
                .allocate_zeros((out.len() / width, width), out.dtype())
                .map(|tensor| (tensor, out))
        };
        let [first, second] = outputs.map(|out| out.map(allocate).transpose());
        Ok(Self([first?, second?]))
    }

    fn as_outputs(&mut self) -> [Option<Output<'_>>; 2] {
        self.0.each_mut().map(|gradient| gradient.as_mut().map(|(tensor, _)| tensor.as_output()))
    }

    fn scatter(&mut self, level: &Level) -> Vec<RowGather<'_>> {
        let gathers = self.0.iter_mut().zip(&level.clouds).filter_map(|(gradient, cloud)| {
            let (tensor, out) = gradient.as_mut()?;
            Some(RowGather {
                source: tensor.view(),
                indices: Some(cloud.target_indices),
                out: out.reborrow(),
            })
        });
        gathers.collect()
    }
}

/// Removes the part of each output that belongs to `problems`.
fn split_off_outputs<'o>(
    outputs: &mut GradientOutputs<'o>,
    problems: &[DeviceProblem<'_>],
) -> GradientOutputs<'o> {
    let split_off_pair = |pair: &mut [Option<Output<'o>>; 2],
                          get_lens: fn(&DeviceProblem<'_>) -> [usize; 2]| {
        [0, 1].map(|side| {
            let len = problems.iter().map(|problem| get_lens(problem)[side]).sum();
            pair[side].as_mut().map(|out| out.split_off_front(len))
        })
    };
    GradientOutputs {
        geometry: split_off_pair(&mut outputs.geometry, |problem| match problem.geometry.as_point_clouds() {
            Some(PointClouds { x, y, .. }) => [x, y].map(|points| points.rows() * points.cols()),
            None => [problem.geometry.count_entries(), 0],
        }),
        weights: split_off_pair(&mut outputs.weights, |problem| problem.geometry.shape().into()),
    }
}

impl MultiscaleSolver<'_> {
    fn sort_level(&self, problem: &DeviceProblem<'_>, clouds: PointClouds<'_>) -> Result<Level> {
        let sorted = self.solver.sort_clouds(clouds, problem.weights, self.runtime.context())?;
        Ok(Level::new(sorted.clouds, clouds.cost))
    }

    /// See [`DeviceSolver::compute_gradients`](crate::backend::sinkhorn::DeviceSolver::compute_gradients).
    pub fn compute_gradients(
        &self,
        problems: &[DeviceProblem<'_>],
        records: View<'_>,
        grad_output: Option<View<'_>>,
        mut outputs: GradientOutputs<'_>,
    ) -> Result<()> {
        let (mut problem_range, mut element_range) = (0..0, 0..0);
        for (run, clouds) in self.split_batch(problems) {
            problem_range = problem_range.end..problem_range.end + run.len();
            element_range = element_range.end..element_range.end + count_record_elements(run);
            let records = records.slice_rows(element_range.clone());
            let grad_output = grad_output.map(|column| column.slice_rows(problem_range.clone()));
            let outputs = split_off_outputs(&mut outputs, run);
            // The gradients in the weights take no pass over the plan.
            match clouds.filter(|_| outputs.geometry.iter().any(Option::is_some)) {
                Some(clouds) => {
                    self.compute_sorted_gradients(&run[0], clouds, records, grad_output, outputs)?
                }
                None => self.solver.compute_gradients(
                    run,
                    records,
                    grad_output,
                    outputs,
                    self.runtime.context(),
                )?,
            }
        }
        Ok(())
    }

    fn compute_sorted_gradients(
        &self,
        problem: &DeviceProblem<'_>,
        clouds: PointClouds<'_>,
        record: View<'_>,
        grad_output: Option<View<'_>>,
        outputs: GradientOutputs<'_>,
    ) -> Result<()> {
        let (level, context) = (self.sort_level(problem, clouds)?, self.runtime.context());
        let mut sorted_record = self.runtime.backend().allocate_zeros(record.shape(), Dtype::F64)?;
        self.solver.gather_rows(
            level.gather_record(record, problem.is_divergence, sorted_record.as_output()),
            context,
        )?;
        let mut geometry = SortedGradients::allocate(self, outputs.geometry, clouds.x.cols())?;
        let mut weights = SortedGradients::allocate(self, outputs.weights, 1)?;
        let outputs = GradientOutputs { geometry: geometry.as_outputs(), weights: weights.as_outputs() };
        let problems = [level.build_problem(problem, None)];
        self.solver.compute_gradients(&problems, sorted_record.view(), grad_output, outputs, context)?;
        let mut gathers = geometry.scatter(&level);
        gathers.extend(weights.scatter(&level));
        self.solver.gather_rows(gathers, context)
    }

    /// See [`DeviceSolver::compute_gradients_and_softmins`](crate::backend::sinkhorn::DeviceSolver::compute_gradients_and_softmins).
    /// Here `softmins` has the layout of the whole record.
    pub fn compute_gradients_and_softmins(
        &self,
        problem: &DeviceProblem<'_>,
        record: &[f64],
        outputs: [Option<Output<'_>>; 2],
        softmins: &mut [f64],
    ) -> Result<Finiteness> {
        let (context, start) =
            (self.runtime.context(), problem.get_record_layout().get_potential_ranges(0)[0].start);
        let Some(clouds) = self.find_sortable_clouds(problem) else {
            return self.solver.compute_gradients_and_softmins(
                problem,
                record,
                outputs,
                &mut softmins[start..],
                context,
            );
        };
        let (level, is_divergence) = (self.sort_level(problem, clouds)?, problem.is_divergence);
        let mut sorted_record: Vec<f64> = allocate_zeroed(record.len(), 1, "the potentials")?;
        let mut sorted_softmins: Vec<f64> = allocate_zeroed(record.len(), 1, "the softmins")?;
        let record = MatrixView::column(record).into();
        self.solver.gather_rows(
            level.gather_record(record, is_divergence, sorted_record.as_mut_slice().into()),
            context,
        )?;
        let mut gradients = SortedGradients::allocate(self, outputs, clouds.x.cols())?;
        let finiteness = self.solver.compute_gradients_and_softmins(
            &level.build_problem(problem, None),
            &sorted_record,
            gradients.as_outputs(),
            &mut sorted_softmins[start..],
            context,
        )?;
        let mut gathers = gradients.scatter(&level);
        gathers.extend(level.scatter_record(
            MatrixView::column(&sorted_softmins).into(),
            is_divergence,
            softmins.into(),
        ));
        self.solver.gather_rows(gathers, context).map(|()| finiteness)
    }
}
