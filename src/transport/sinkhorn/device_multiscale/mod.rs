//! Multiscale solves and truncated gradients of large, low-dimensional point clouds, on a device that runs the controller
//! itself. The points are sorted there, and the host reads only a few scalars for each level.

mod gradients;
mod hierarchy;
mod level;

use hierarchy::Hierarchy;
use level::Level;

use super::coarsening::find_suitable_clouds;
use crate::array::{Dtype, Output};
use crate::backend::Context;
use crate::backend::sinkhorn::{DeviceProblem, DeviceSolver, Settings, SolveOutputs, SolveStatus};
use crate::error::Result;
use crate::geometry::PointClouds;
use crate::runtime::Runtime;

/// The methods of a [`DeviceSolver`], with the same contracts. They sort the problems that gain from it.
#[derive(Clone, Copy)]
pub(in crate::transport) struct MultiscaleSolver<'a> {
    solver: &'a dyn DeviceSolver,
    runtime: &'a Runtime<'a>,
}

impl<'a> MultiscaleSolver<'a> {
    /// `None` unless the backend has a [`DeviceSolver`].
    pub fn new(runtime: &'a Runtime<'a>) -> Option<Self> {
        Some(Self { solver: runtime.backend().get_device_solver()?, runtime })
    }

    /// The point clouds, if truncation makes one of the problem's terms faster.
    fn find_sortable_clouds<'p>(&self, problem: &DeviceProblem<'p>) -> Option<PointClouds<'p>> {
        let clouds @ PointClouds { x, y, cost } = problem.geometry.as_point_clouds()?;
        let is_suitable =
            |x, y| find_suitable_clouds(PointClouds { x, y, cost }.into(), self.runtime).is_some();
        let has_suitable_term =
            is_suitable(x, y) || (problem.is_divergence && (is_suitable(x, x) || is_suitable(y, y)));
        (has_suitable_term && x.rows().max(y.rows()) <= i32::MAX as usize).then_some(clouds)
    }

    /// Each sortable problem with its point clouds, and the runs of other problems between them.
    fn split_batch<'p>(
        &self,
        problems: &'p [DeviceProblem<'p>],
    ) -> impl Iterator<Item = (&'p [DeviceProblem<'p>], Option<PointClouds<'p>>)> {
        let is_dense = |problem: &DeviceProblem<'_>| self.find_sortable_clouds(problem).is_none();
        let runs = problems.chunk_by(move |left, right| is_dense(left) && is_dense(right));
        runs.map(|run| (run, self.find_sortable_clouds(&run[0])))
    }

    /// See [`DeviceSolver::solve_problems`]. A sorted solve that may wait does so a few times for each level.
    pub fn solve_problems(
        &self,
        problems: &[DeviceProblem<'_>],
        settings: Settings,
        SolveOutputs { mut records, mut values }: SolveOutputs<'_>,
    ) -> Result<Option<Vec<SolveStatus>>> {
        let mut statuses = Some(Vec::new());
        for (run, clouds) in self.split_batch(problems) {
            let outputs = SolveOutputs {
                records: records.split_off_front(count_record_elements(run)),
                values: values.as_mut().map(|values| values.split_off_front(run.len())),
            };
            let run_statuses = match clouds {
                Some(clouds) => self.solve_sorted(&run[0], clouds, settings, outputs)?,
                None => self.solver.solve_problems(run, settings, outputs, self.runtime.context())?,
            };
            statuses = statuses.zip(run_statuses).map(|(mut statuses, run_statuses)| {
                statuses.extend(run_statuses);
                statuses
            });
        }
        Ok(statuses)
    }

    fn solve_sorted(
        &self,
        problem: &DeviceProblem<'_>,
        clouds: PointClouds<'_>,
        settings: Settings,
        SolveOutputs { records, values }: SolveOutputs<'_>,
    ) -> Result<Option<Vec<SolveStatus>>> {
        let (backend, context) = (self.runtime.backend(), self.runtime.context());
        let is_on_device = records.is_on_device() && values.iter().all(Output::is_on_device);
        let may_wait = !(is_on_device
            && (settings.has_fixed_iterations() || context.deferred || backend.is_capturing()?));
        let context = Context { deferred: context.deferred && !may_wait, ..context };

        let sorted = self.solver.sort_clouds(clouds, problem.weights, context)?;
        let hierarchy = may_wait.then(|| Hierarchy::new(*self, problem, &sorted, settings)).transpose()?;
        let level = match &hierarchy {
            Some(hierarchy) => hierarchy.build_finest_level()?,
            None => Level::new(sorted.clouds.clone(), clouds.cost),
        };
        let mut warm_start = problem
            .warm_start
            .map(|potentials| level.gather_warm_start(self, potentials, context))
            .transpose()?;
        if let Some(hierarchy) = hierarchy.as_ref().filter(|_| !settings.has_fixed_iterations()) {
            warm_start = hierarchy.choose_warm_start(&level, warm_start)?;
        }
        let mut finest = level.build_problem(problem, warm_start.as_ref());
        finest.level.is_ordered = self.find_sortable_clouds(&finest).is_some();
        finest.row_counts = level.clouds[0].support_counts.filter(|_| settings.has_fixed_iterations());

        let layout = finest.get_record_layout();
        let mut record = backend.allocate_zeros((layout.count_elements(), 1), Dtype::F64)?;
        let outputs = SolveOutputs { records: record.as_output(), values };
        let statuses = self.solver.solve_problems(&[finest], settings, outputs, context)?;
        self.solver
            .gather_rows(level.scatter_record(record.view(), layout.is_divergence, records), context)?;
        if may_wait && statuses.is_none() {
            let status = self.runtime.copy_to_host(record.view().slice_rows(0..1))?.as_slice()[0];
            return Ok(Some(vec![SolveStatus::from_f64(status)]));
        }
        Ok(statuses)
    }
}

fn count_record_elements(problems: &[DeviceProblem<'_>]) -> usize {
    problems.iter().map(|problem| problem.get_record_layout().count_elements()).sum()
}
