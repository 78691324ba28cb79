//! Multiscale solves (Schmitzer, 2019) of large, low-dimensional point clouds, on a backend that the host controls.
//!
//! The points are put in spatial order, so that the backend can truncate the kernel. The solve starts from the solution
//! of a coarser level, which is found recursively. Only the finest level, on the caller's points, decides termination.

use super::coarsening::{MAX_COARSE_TOLERANCE, find_suitable_clouds, get_next_stage, select_coarse_grid};
use super::driver::{solve_coarse_problem, solve_single};
use super::normalised::NormalisedProblem;
use crate::array::View;
use crate::backend::sinkhorn::{
    Accuracy, Command, Controller, CostStatistics, ImplicitPlan, LevelHints, STAGE_RATIO, SemiDualRequest,
    Settings,
};
use crate::error::{Error, Result};
use crate::geometry::{Cost, PointClouds, find_invalid_point};
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;
use crate::transport::truncation::ClusteredPlan;
use crate::transport::truncation::groups::{GridClustering, PointGroups, WeightedCloud, with_host_points};

/// The multiply-adds of one pass below which a level anneals from a cold start, which is cheaper than coarsening it.
const MIN_COARSENED_WORK: usize = if cfg!(fuzzing) { 4096 } else { 20_000_000 };

/// The rows and the columns at one resolution.
type Level = [WeightedCloud; 2];

/// Potentials on a level, and the annealing stages that remain after theirs.
struct WarmStart {
    potentials: [Vec<f64>; 2],
    stage: i32,
}

/// What all levels of one solve have in common.
struct Hierarchy<'a> {
    settings: Settings,
    runtime: &'a Runtime<'a>,
    /// The caller's problem, for its penalties.
    problem: &'a Problem<'a>,
    cost: Cost,
    cost_statistics: CostStatistics,
}

/// `clouds` is the geometry of `problem`.
pub(super) fn solve(
    problem: &Problem<'_>,
    PointClouds { x, y, cost }: PointClouds<'_>,
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Result<Solution> {
    settings.validate()?;
    let [a, b] = problem.build_balanced_marginals(None)?;
    let merge_duplicates = |name, points: View<'_>, weights: &[f64]| {
        with_host_points(runtime, points, |points| {
            match find_invalid_point(name, points, cost, Some(weights)) {
                Some(error) => Err(error),
                None => WeightedCloud::from_distinct_points(points, weights, cost, runtime.get_observer()),
            }
        })
    };
    let (x, y) =
        runtime.join(|| merge_duplicates("x", x, &a.weights), || merge_duplicates("y", y, &b.weights));
    let ((x, rows), (y, columns)) = (x?, y?);
    let level = [x, y];

    let select =
        |groups: &PointGroups, values: &[f64]| groups.representatives.iter().map(|&i| values[i]).collect();
    let warm_start = problem
        .warm_start
        .map(|(f, g)| WarmStart { potentials: [select(&rows, f), select(&columns, g)], stage: 0 });
    let mut hierarchy =
        Hierarchy { settings, runtime, problem, cost, cost_statistics: CostStatistics::default() };
    let (eps, mut warm_start) = hierarchy.resolve_eps_and_warm_start(&level, warm_start)?;
    if warm_start.is_none() && !settings.has_fixed_iterations() {
        warm_start = hierarchy.compute_warm_start(&level, eps)?;
    }

    let restore_order = |solution: &mut Solution| {
        for (groups, potential) in [(&rows, &mut solution.f), (&columns, &mut solution.g)] {
            let merged = std::mem::replace(potential, vec![0.0; groups.group_indices.len()]);
            groups.broadcast(&merged, potential);
        }
    };
    let count_rows =
        || rows.sum_weights(&a.weights.iter().map(|&weight| f64::from(weight > 0.0)).collect::<Vec<_>>());
    let row_counts = settings.has_fixed_iterations().then(count_rows);
    let finest = hierarchy.build_level_problem(&level, Some(eps), warm_start.as_ref());
    let finest = Problem { accuracy: problem.accuracy, row_counts: row_counts.as_deref(), ..finest };
    let mut result = solve_single(&finest, settings, runtime);
    match &mut result {
        Ok(solution) => restore_order(solution),
        Err(Error::NotConverged { last, .. }) => restore_order(last),
        Err(_) => {}
    }
    result
}

impl Hierarchy<'_> {
    fn build_level_problem<'l>(
        &self,
        [x, y]: &'l Level,
        eps: Option<f64>,
        warm_start: Option<&'l WarmStart>,
    ) -> Problem<'l> {
        let geometry = PointClouds { x: x.points.view(), y: y.points.view(), cost: self.cost }.into();
        Problem {
            geometry,
            a: Some(&x.weights),
            b: Some(&y.weights),
            row_penalty: self.problem.row_penalty,
            column_penalty: self.problem.column_penalty,
            warm_start: warm_start.map(|WarmStart { potentials: [f, g], .. }| (&f[..], &g[..])),
            eps,
            accuracy: Accuracy::default(),
            row_counts: None,
            unreduced: None,
            level: LevelHints {
                is_ordered: find_suitable_clouds(geometry, self.runtime).is_some(),
                initial_stage: warm_start.map(|start| start.stage),
            },
        }
    }

    /// Computes the cost's statistics. Returns `eps`, and the caller's warm start if its marginal error is low enough.
    fn resolve_eps_and_warm_start(
        &mut self,
        level: &Level,
        warm_start: Option<WarmStart>,
    ) -> Result<(f64, Option<WarmStart>)> {
        let problem = self.build_level_problem(level, self.problem.eps, warm_start.as_ref());
        let problem = NormalisedProblem::new(&problem, self.settings, None)?;
        let mut loaded = self.runtime.backend().load_problem(problem.describe(2), self.runtime.context())?;
        self.cost_statistics = loaded.compute_results(&[problem.request_cost_statistics()])?.cost_statistics;
        let eps = problem.resolve_eps(self.cost_statistics, self.runtime)?;
        let is_usable = match problem.warm_start.filter(|_| !self.settings.has_fixed_iterations()) {
            Some(g) => {
                let request = SemiDualRequest::for_gradient(eps, MAX_COARSE_TOLERANCE);
                let commands = [Command::Upload(request.potential, g), Command::EvaluateSemiDual(request)];
                let stats = loaded.compute_results(&commands)?.stats;
                let rounding = problem.get_totals().estimate_potential_rounding(&stats, eps);
                Controller::is_warm_start_usable(stats.error, rounding, self.settings.tol)
            }
            None => true,
        };
        drop(loaded);
        Ok((eps, warm_start.filter(|_| is_usable)))
    }

    /// The next coarser level, and the annealing stage whose blur covers its cells.
    fn coarsen_level(&self, level: &Level, eps: f64) -> Result<Option<(Level, i32)>> {
        let prepare = |cloud| GridClustering::new(cloud, self.cost, self.runtime.get_observer());
        let [x, y] = [prepare(&level[0])?, prepare(&level[1])?];
        let group_by_cell = |cell_size| {
            let (x, y) = self.runtime.join(|| x.group_by_cell(cell_size), || y.group_by_cell(cell_size));
            let groups = [x?, y?];
            let counts = groups.each_ref().map(|groups| groups.representatives.len());
            Ok((groups, counts))
        };
        let clouds = PointClouds { x: level[0].points.view(), y: level[1].points.view(), cost: self.cost };
        let selected = select_coarse_grid(clouds, (eps, self.cost_statistics), group_by_cell)?;
        let Some(([rows, columns], stage)) = selected else { return Ok(None) };
        let (x, y) = self.runtime.join(|| x.merge_groups(&rows), || y.merge_groups(&columns));
        Ok(Some(([x?, y?], stage)))
    }

    /// A warm start from a coarser level, unless annealing on this one is faster.
    fn compute_warm_start(&self, level: &Level, eps: f64) -> Result<Option<WarmStart>> {
        let fine = self.build_level_problem(level, None, None);
        if fine.geometry.estimate_work() < MIN_COARSENED_WORK {
            return Ok(None);
        }
        let Some((coarse, stage)) = self.coarsen_level(level, eps)? else { return Ok(None) };
        // A symmetric problem converges in a few iterations from any start.
        if stage > 0 && NormalisedProblem::new(&fine, self.settings, None)?.is_symmetric {
            return Ok(None);
        }
        let eps = eps * STAGE_RATIO.powi(stage);
        let Some(solution) = self.solve_coarse_level(&coarse, eps)? else { return Ok(None) };

        // The side that the solver updates gets the softmin against the other side's coarse potential.
        let side = usize::from(!fine.geometry.prefers_transpose());
        let (rows, columns, g) = (&level[side], &coarse[1 - side], [&solution.g, &solution.f][side]);
        let clouds = PointClouds { x: rows.points.view(), y: columns.points.view(), cost: self.cost };
        let (a, b, precision) = (&rows.weights[..], &columns.weights[..], solution.precision);
        let plan = ImplicitPlan { geometry: clouds.into(), a, b, f: a, g, eps, precision, is_ordered: true };
        let softmins = ClusteredPlan { plan, clouds, runtime: self.runtime, truncation_tolerance: 1e-3 }
            .compute_softmins()?;
        let mut potentials = level.each_ref().map(|cloud| vec![0.0; cloud.weights.len()]);
        let damping = [fine.row_penalty, fine.column_penalty][side].compute_damping(eps);
        potentials[side] = softmins.into_iter().map(|softmin| softmin / damping).collect();
        let stage = get_next_stage(stage);
        Ok(potentials[side].iter().all(|g| g.is_finite()).then_some(WarmStart { potentials, stage }))
    }

    fn solve_coarse_level(&self, level: &Level, eps: f64) -> Result<Option<Solution>> {
        let warm_start = self.compute_warm_start(level, eps)?;
        let problem = self.build_level_problem(level, Some(eps), warm_start.as_ref());
        solve_coarse_problem(&problem, self.settings, self.runtime)
    }
}
