//! The controller's state, and the quantities that follow from it.

use crate::backend::sinkhorn::commands::Command;
use crate::backend::sinkhorn::lbfgs::Lbfgs;
use crate::backend::sinkhorn::marginals::MarginalTotals;
use crate::backend::sinkhorn::problem::CostStatistics;
use crate::backend::sinkhorn::record::SolveStatus;
use crate::backend::sinkhorn::semi_dual::{CERTIFIED_RESOLUTION, SemiDualRequest, SemiDualStats, VectorId};

/// Each annealing stage's `eps` is this many times the next one's (Schmitzer, 2019).
pub(crate) const STAGE_RATIO: f64 = 3.0;
/// The marginal error at which a stage before the last ends. The change of `eps` would undo a lower one.
const STAGE_TOLERANCE: f64 = 0.02;
/// The first limit on the largest element of a step, in units of `eps`. It doubles after each accepted step that it cut.
pub(super) const INITIAL_STEP_LIMIT: f64 = 4.0;
/// The vector with the previous stage's solution. It is zero until the first stage ends.
pub(super) const PREVIOUS_STAGE: VectorId = 8;

/// The constants of one solve.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(crate) struct ControllerConfig {
    pub final_eps: f64,
    pub tol: f64,
    pub totals: MarginalTotals,
    pub cost_statistics: CostStatistics,
    /// The machine epsilon of the precision in which the solve starts.
    pub machine_epsilon: f64,
    /// The magnitude of a divergence that has this value as a term; infinite if there is none, or it is not known yet.
    pub divergence: f64,
    pub column_count: usize,
    pub iteration_limit: usize,
    /// The stages before the last, from a cold start.
    pub annealing_stage_count: i32,
    /// Whether to take exactly `iteration_limit` plain steps, and ignore `tol`.
    pub is_fixed: bool,
    /// Whether to keep `f = g`. It excludes `is_fixed`.
    pub is_symmetric: bool,
    /// Whether the first of the fixed iterations sets [`SemiDualRequest::unscaled_rows`].
    pub starts_from_kernel: bool,
}

/// The transition that the queued commands lead to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Phase {
    /// They evaluate the warm start.
    ValidateWarmStart,
    /// They evaluate the current point.
    Evaluate,
    /// They run the first loop of L-BFGS.
    CompleteDirection,
    /// They run the second loop, and measure the direction.
    StartLineSearch,
    /// They evaluate the trial point.
    TestStep,
    ReadIterate,
    /// There are none.
    Failed,
}

/// A potential, and the outputs of its evaluation.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(super) struct PointVectors {
    pub g: VectorId,
    pub gradient: VectorId,
    pub preconditioner: VectorId,
    pub direct_update: VectorId,
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(super) struct LineSearch {
    pub step_length: f64,
    /// The directional derivative at the current point.
    pub initial_slope: f64,
    pub rejection_count: u32,
    /// Whether `step_limit` shortened the step.
    pub is_clipped: bool,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(crate) struct Controller {
    pub config: ControllerConfig,
    /// At the current point.
    pub stats: SemiDualStats,
    /// Evaluations so far, rejected steps included.
    pub iterations: usize,
    /// The `eps` and the marginal error of the last counted evaluation, for progress reports.
    pub last_eps: f64,
    pub last_error: f64,
    /// `Completed` until a failure is detected.
    pub termination: SolveStatus,
    pub(super) phase: Phase,
    /// The annealing stages that remain after the current one.
    pub(super) stage: i32,
    pub(super) current: PointVectors,
    pub(super) trial: PointVectors,
    pub(super) lbfgs: Lbfgs,
    pub(super) line_search: LineSearch,
    pub(super) step_limit: f64,
    /// A factor on the whole step. It grows on a plateau, where L-BFGS finds no curvature.
    pub(super) step_scale: f64,
    /// See [`MarginalTotals::compute_error_scale`].
    pub(super) error_scale: f64,
    /// The marginal error that the accuracy of the results requires; infinite until `tol` has proved too large.
    pub(super) refined_tolerance: f64,
    /// The marginal error at the stage's last progress, and the iteration of that.
    pub(super) best_error: f64,
    pub(super) best_iteration: usize,
    pub(super) has_previous_stage: bool,
    pub(super) force_plain_step: bool,
    pub(super) use_f64: bool,
    /// Set once the solve anneals again for the current tolerance, which every stage must then meet.
    pub(super) is_recovering: bool,
    /// Set until the evaluation that gives the first column scaling of fixed iterations.
    pub(super) needs_first_scaling: bool,
}

impl Controller {
    pub const VECTOR_COUNT: usize = PREVIOUS_STAGE + 1 + Lbfgs::VECTOR_COUNT;
    /// The vector that a warm start is uploaded to, before [`Self::start`].
    pub const INITIAL_POTENTIAL: VectorId = 0;

    pub(super) fn new(config: ControllerConfig) -> Self {
        let reserve_vectors =
            |g| PointVectors { g, gradient: g + 1, preconditioner: g + 2, direct_update: g + 3 };
        Self {
            config,
            stats: SemiDualStats { error: f64::INFINITY, ..SemiDualStats::default() },
            iterations: 0,
            last_eps: config.final_eps,
            last_error: f64::INFINITY,
            termination: SolveStatus::Completed,
            phase: Phase::Evaluate,
            stage: 0,
            current: reserve_vectors(Self::INITIAL_POTENTIAL),
            trial: reserve_vectors(Self::INITIAL_POTENTIAL + 4),
            lbfgs: Lbfgs::new(PREVIOUS_STAGE + 1),
            line_search: LineSearch::default(),
            step_limit: INITIAL_STEP_LIMIT,
            step_scale: 1.0,
            error_scale: 1.0,
            refined_tolerance: f64::INFINITY,
            best_error: f64::INFINITY,
            best_iteration: 0,
            has_previous_stage: false,
            force_plain_step: false,
            use_f64: false,
            is_recovering: false,
            needs_first_scaling: config.is_fixed,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.termination != SolveStatus::Completed
    }

    pub(super) fn get_stage_eps(&self) -> f64 {
        self.config.final_eps * STAGE_RATIO.powi(self.stage)
    }

    /// The marginal error at which the current stage ends.
    pub(super) fn get_stage_tolerance(&self) -> f64 {
        let tol = self.config.totals.subtract_total_mismatch(self.config.tol);
        if self.stage > 0 && !self.is_recovering {
            return tol.max(STAGE_TOLERANCE);
        }
        // Refinement stops at a small multiple of the rounding error in f64.
        let stats = &self.stats;
        let rounding =
            if stats.is_f64 { stats.rounding + self.estimate_potential_rounding(stats) } else { 0.0 };
        (tol / self.error_scale).min(self.refined_tolerance.max(8.0 * rounding))
    }

    /// The marginal error that rounding the current potentials would cause at the final `eps`.
    pub(super) fn estimate_potential_rounding(&self, stats: &SemiDualStats) -> f64 {
        self.config.totals.estimate_potential_rounding(stats, self.get_stage_eps())
            * STAGE_RATIO.powi(self.stage)
    }

    /// See [`SemiDualRequest::accuracy`]. Fixed iterations truncate only what rounding would lose.
    fn get_evaluation_accuracy(&self) -> f64 {
        let config = &self.config;
        if config.is_fixed {
            return 16.0 * config.machine_epsilon * CERTIFIED_RESOLUTION;
        }
        // Truncated mass raises the value by `eps` times that mass, which must be small beside a divergence.
        let divergence = config.divergence / config.totals.row_total;
        let value_accuracy = (10.0 * config.tol * divergence / config.final_eps).max(1e-14);
        self.get_stage_tolerance().min(self.refined_tolerance).min(value_accuracy).clamp(1e-18, 0.05)
    }

    /// Columns with less mass than this add up to at most a thousandth of the final tolerance.
    pub fn get_negligible_mass(&self) -> f64 {
        1e-3 * self.get_evaluation_accuracy().min(self.config.tol).min(1e-3) / self.config.column_count as f64
    }

    pub(super) fn count_remaining_iterations(&self) -> usize {
        self.config.iteration_limit.saturating_sub(self.iterations)
    }

    pub(super) fn count_iteration(&mut self, stats: &SemiDualStats) {
        self.iterations += 1;
        (self.last_eps, self.last_error) = (self.get_stage_eps(), stats.error);
    }

    pub(super) fn reset_progress(&mut self) {
        (self.best_error, self.best_iteration) = (f64::INFINITY, self.iterations);
    }

    pub(super) fn build_request(&self, point: PointVectors, certify: bool) -> SemiDualRequest {
        let (config, remaining_iterations) = (&self.config, self.count_remaining_iterations());
        SemiDualRequest {
            potential: point.g,
            gradient: point.gradient,
            update: (!config.is_symmetric).then_some([point.preconditioner, point.direct_update]),
            curvature: !self.force_plain_step && !config.is_fixed && remaining_iterations > 2,
            eps: self.get_stage_eps(),
            accuracy: self.get_evaluation_accuracy(),
            certify: certify || config.is_fixed || remaining_iterations <= 1,
            use_f64: self.use_f64,
            negligible_mass: self.get_negligible_mass(),
            unscaled_rows: self.needs_first_scaling && config.starts_from_kernel,
        }
    }

    /// Queues an evaluation of the current point. The last evaluation of a solve is always at the final `eps`.
    pub(super) fn evaluate(&mut self, certify: bool, commands: &mut Vec<Command<'_>>) -> Phase {
        if self.count_remaining_iterations() <= 1 || self.has_failed() {
            self.stage = 0;
        }
        commands.push(Command::EvaluateSemiDual(self.build_request(self.current, certify)));
        self.lbfgs.request_projections(self.current.gradient, commands);
        Phase::Evaluate
    }
}
