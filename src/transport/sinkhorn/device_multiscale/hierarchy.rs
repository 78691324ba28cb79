//! The coarse levels of one solve, which give the finest level its warm start.

use super::MultiscaleSolver;
use super::level::{Level, WarmStart, view_zeros};
use crate::array::{Dtype, Operand, Tensor};
use crate::backend::sinkhorn::{
    Accuracy, CellMerge, CloudSummary, CostStatistics, DUPLICATE_DEPTH, DeviceProblem, Eps, IterationLimit,
    MAX_WARM_START_ERROR, OrderedCloud, RecordLayout, STAGE_RATIO, Settings, SolveOutputs, SolveStatus,
    SortedClouds, TermSummary,
};
use crate::backend::{Context, Map};
use crate::error::Result;
use crate::geometry::{Cost, Geometry};
use crate::transport::sinkhorn::coarsening::{
    MAX_COARSE_TOLERANCE, build_coarse_settings, build_polling_observer, find_suitable_clouds,
    get_next_stage, select_coarse_grid,
};
use crate::transport::truncation::find_truncatable_clouds;

/// The most cells on each side of the level that estimates the scale of the cost.
const MAX_ESTIMATION_CELLS: f64 = 400.0;

pub(super) struct Hierarchy<'a> {
    solver: MultiscaleSolver<'a>,
    /// The caller's problem.
    problem: &'a DeviceProblem<'a>,
    sorted: &'a SortedClouds,
    summaries: [CloudSummary; 2],
    settings: Settings,
    cost: Cost,
}

/// A solve that only a warm start depends on. A numerical failure is left for the finest level to report.
struct AuxiliarySolve {
    status: SolveStatus,
    record: Tensor,
    layout: RecordLayout,
}

/// What the coarse levels have in common.
#[derive(Clone, Copy)]
struct Coarsening {
    statistics: CostStatistics,
    /// The factors of each side's weights.
    weight_scales: [f64; 2],
}

/// The side whose potential the solver updates, and reads from a warm start.
fn get_updated_side(level: &Level) -> usize {
    usize::from(!Geometry::from(level.get_point_clouds()).prefers_transpose())
}

impl<'a> Hierarchy<'a> {
    /// Waits for the sort.
    pub fn new(
        solver: MultiscaleSolver<'a>,
        problem: &'a DeviceProblem<'a>,
        sorted: &'a SortedClouds,
        settings: Settings,
    ) -> Result<Self> {
        let summaries = solver.runtime.copy_to_host(sorted.summaries)?;
        let summaries = [0, 1].map(|side| bytemuck::cast_slice(summaries.row(side))[0]);
        let cost = problem.geometry.get_cost_function().expect("only point clouds are sorted");
        Ok(Self { solver, problem, sorted, summaries, settings, cost })
    }

    fn count_cells(&self, side: usize, depth: usize) -> usize {
        self.summaries[side].cell_counts[depth] as usize
    }

    fn merge_cells(&self, side: usize, depth: usize, weight_scale: f64) -> Result<OrderedCloud> {
        let merge = CellMerge { side, depth, cell_count: self.count_cells(side, depth), weight_scale };
        self.solver.solver.merge_cells(self.sorted, merge, Context::default())
    }

    fn build_coarse_level(&self, depths: [usize; 2], weight_scales: [f64; 2]) -> Result<Level> {
        let [x, y] = [0, 1].map(|side| self.merge_cells(side, depths[side], weight_scales[side]));
        Ok(Level::new([x?, y?], self.cost))
    }

    /// The distinct points. Duplicates of a point have one potential, so merging them changes nothing.
    pub fn build_finest_level(&self) -> Result<Level> {
        let mut clouds = self.sorted.clouds.clone();
        // Fixed iterations depend on the count of each row, and a problem has those of only one side.
        if self.settings.has_fixed_iterations() && self.problem.is_divergence {
            return Ok(Level::new(clouds, self.cost));
        }
        for (side, cloud) in clouds.iter_mut().enumerate() {
            // The solver equalises half-precision weights, but not their sums in f64.
            let is_half = matches!(cloud.weights, Some(Operand::Bf16(_) | Operand::F16(_)));
            let has_duplicates = self.count_cells(side, DUPLICATE_DEPTH) < cloud.points.rows();
            if has_duplicates && !is_half && self.has_finite_warm_start(side)? {
                *cloud = self.merge_cells(side, DUPLICATE_DEPTH, 1.0)?;
            }
        }
        Ok(Level::new(clouds, self.cost))
    }

    /// Merging keeps one potential of each point's duplicates, and must not hide an invalid one from the solver.
    fn has_finite_warm_start(&self, side: usize) -> Result<bool> {
        let Some(potential) = self.problem.warm_start.map(|potentials| potentials[side]) else {
            return Ok(true);
        };
        let backend = self.solver.runtime.backend();
        let mut copy = backend.allocate_zeros(potential.shape(), Dtype::F64)?;
        Ok(backend
            .map(&Map::copy(potential, potential.shape()), copy.as_output(), Context::default())?
            .is_finite())
    }

    /// The caller's warm start if its marginal error is low enough, and otherwise that of the coarse levels, if any.
    pub fn choose_warm_start(
        &self,
        finest: &Level,
        warm_start: Option<WarmStart>,
    ) -> Result<Option<WarmStart>> {
        let settings =
            Settings { tol: MAX_COARSE_TOLERANCE, limit: IterationLimit::AtMost(1), ..self.settings };
        if warm_start.is_some() {
            let solve = self.run_solve(finest.build_problem(self.problem, warm_start.as_ref()), settings)?;
            if solve.status == SolveStatus::InvalidInput || self.is_usable(&solve)? {
                return Ok(warm_start);
            }
        }
        if !self.is_coarsened(finest) {
            return Ok(None);
        }
        // Balanced totals may differ by the rounding of half-precision weights, which coarse levels do not show.
        let is_balanced = self.problem.penalties.iter().all(|penalty| penalty.is_exact());
        let common_total = self.summaries[get_updated_side(finest)].total_weight;
        let weight_scales =
            self.summaries.map(|summary| if is_balanced { common_total / summary.total_weight } else { 1.0 });
        let Some(scale) = self.estimate_cost_scale(weight_scales)? else { return Ok(None) };
        let eps = match self.problem.eps.map_or(self.settings.eps, Eps::Absolute) {
            Eps::Absolute(eps) => eps,
            Eps::Relative(fraction) => fraction * scale,
        };
        if !eps.is_normal() {
            return Ok(None);
        }
        let statistics = CostStatistics { mean: scale, deviation: scale, interaction: scale };
        self.compute_warm_start(finest, eps, Coarsening { statistics, weight_scales })
    }

    /// A smaller level anneals from a cold start, because the latency of its iterations exceeds their work. The threshold
    /// is below that of the whole solve, which must also pay for the sort.
    fn is_coarsened(&self, level: &Level) -> bool {
        let min_pairs = self.solver.runtime.get_tuning_limits().min_multiscale_pairs / 2;
        find_truncatable_clouds(level.get_point_clouds().into(), min_pairs).is_some()
    }

    /// The scale that a relative `eps` multiplies, on a small level. The finest level computes its own.
    fn estimate_cost_scale(&self, weight_scales: [f64; 2]) -> Result<Option<f64>> {
        let depths = self.summaries.map(|summary| {
            summary.cell_counts[..DUPLICATE_DEPTH].partition_point(|&count| count <= MAX_ESTIMATION_CELLS) - 1
        });
        let level = self.build_coarse_level(depths, weight_scales)?;
        let settings = Settings {
            eps: Eps::Relative(1.0),
            limit: IterationLimit::Exactly(1),
            ..build_coarse_settings(self.settings)
        };
        let solve =
            self.run_solve(DeviceProblem { eps: None, ..level.build_problem(self.problem, None) }, settings)?;
        (solve.status == SolveStatus::Completed)
            .then(|| self.read_summary(&solve).map(|summary| summary.eps))
            .transpose()
    }

    /// A warm start from a coarser level, unless annealing on this one is faster.
    fn compute_warm_start(
        &self,
        level: &Level,
        eps: f64,
        coarsening: Coarsening,
    ) -> Result<Option<WarmStart>> {
        if !self.is_coarsened(level) {
            return Ok(None);
        }
        let clouds = level.get_point_clouds();
        let select_depths = |cell_size: f64| {
            let depths = self.summaries.map(|summary| {
                let depth = clouds.x.cols() as f64 * (summary.root_size / cell_size).log2();
                (depth.round() as usize).min(DUPLICATE_DEPTH - 1)
            });
            Ok((depths, [0, 1].map(|side| self.count_cells(side, depths[side]))))
        };
        let Some((depths, stage)) = select_coarse_grid(clouds, (eps, coarsening.statistics), select_depths)?
        else {
            return Ok(None);
        };
        // A symmetric problem converges in a few iterations from any start.
        let ([row_penalty, column_penalty], [rows, columns]) = (self.problem.penalties, &self.summaries);
        if stage > 0 && row_penalty == column_penalty && rows == columns {
            return Ok(None);
        }
        let (coarse, eps) =
            (self.build_coarse_level(depths, coarsening.weight_scales)?, eps * STAGE_RATIO.powi(stage));
        let (warm_start, settings) =
            (self.compute_warm_start(&coarse, eps, coarsening)?, build_coarse_settings(self.settings));
        let problem =
            DeviceProblem { eps: Some(eps), ..coarse.build_problem(self.problem, warm_start.as_ref()) };
        let solve = self.run_solve(problem, settings)?;
        if !self.is_usable(&solve)? {
            return Ok(None);
        }

        // One iteration ends with the softmin of its rows against the other side's coarse potential.
        let side = get_updated_side(level);
        let mixed = Level::new([level.clouds[side].clone(), coarse.clouds[1 - side].clone()], self.cost);
        let g = solve.record.view().slice_rows(solve.layout.get_potential_ranges(0)[1 - side].clone());
        let problem = DeviceProblem {
            penalties: [side, 1 - side].map(|side| self.problem.penalties[side]),
            warm_start: Some([view_zeros(mixed.clouds[0].points.rows()), g]),
            eps: Some(eps),
            ..mixed.build_problem(self.problem, None)
        };
        let extension =
            self.run_solve(problem, Settings { limit: IterationLimit::Exactly(1), ..settings })?;
        let mut potentials = [None, None];
        potentials[side] = Some((extension.record, extension.layout.get_potential_ranges(0)[0].start));
        Ok((extension.status == SolveStatus::Completed)
            .then_some(WarmStart { potentials, stage: Some(get_next_stage(stage)) }))
    }

    /// Solves the xy term of `problem`, and waits for it.
    fn run_solve(&self, problem: DeviceProblem<'_>, settings: Settings) -> Result<AuxiliarySolve> {
        let MultiscaleSolver { solver, runtime } = self.solver;
        let mut problem = DeviceProblem { is_divergence: false, accuracy: Accuracy::default(), ..problem };
        problem.level.is_ordered = find_suitable_clouds(problem.geometry, runtime).is_some();
        let layout = problem.get_record_layout();
        let mut record = runtime.backend().allocate_zeros((layout.count_elements(), 1), Dtype::F64)?;
        let observer = build_polling_observer(runtime.get_observer());
        let context = Context { observer: runtime.get_observer().and(Some(&observer)), ..Context::default() };
        let mut value = [0.0f64];
        let outputs = SolveOutputs { records: record.as_output(), values: Some(value.as_mut_slice().into()) };
        let statuses = solver.solve_problems(&[problem], settings, outputs, context)?;
        Ok(AuxiliarySolve { status: statuses.expect("a call with a host output waits")[0], record, layout })
    }

    fn read_summary(&self, solve: &AuxiliarySolve) -> Result<TermSummary> {
        let summary = self
            .solver
            .runtime
            .copy_to_host(solve.record.view().slice_rows(solve.layout.get_summary_range(0)))?;
        Ok(bytemuck::cast_slice(summary.as_slice())[0])
    }

    fn is_usable(&self, solve: &AuxiliarySolve) -> Result<bool> {
        match solve.status {
            SolveStatus::Completed => Ok(true),
            SolveStatus::InvalidInput | SolveStatus::EpsOutOfRange => Ok(false),
            _ => Ok(self.read_summary(solve)?.marginal_error < MAX_WARM_START_ERROR),
        }
    }
}
