//! Annealing, L-BFGS, line search and termination for one problem, as plain state and a pure transition function.
//!
//! [`Controller::advance`] reads the scalars of the commands that it queued last, and queues the next ones. It holds no
//! reference, so every shard runs the same steps. `kernels/sinkhorn/solver/controller.cuh` is its device version.
//!
//! Each annealing stage maximises the concave semi-dual along L-BFGS directions. A step is accepted only if the
//! objective increased. After repeated rejections the history is dropped for a plain Sinkhorn step, which always
//! ascends.

mod line_search;
mod state;
mod termination;

pub(crate) use state::{Controller, ControllerConfig, STAGE_RATIO};
use state::{INITIAL_STEP_LIMIT, PREVIOUS_STAGE, Phase};
pub(crate) use termination::Refinement;

use super::commands::{Command, ScalarId, Scalars};
use super::record::SolveStatus;
use super::semi_dual::{SemiDualRequest, SemiDualStats};

/// A warm start with a larger marginal error converges more slowly than annealing from a cold start.
pub(crate) const MAX_WARM_START_ERROR: f64 = 0.2;
/// The solve has stalled after this many iterations without progress, plus as many as it took to make the last.
const MAX_STALLED_ITERATIONS: usize = 2000;
/// Iterations without progress after which the solve anneals again. Ordinary solves gain 10% in far fewer.
const PLATEAU_ITERATIONS: usize = 60;
/// Progress is a marginal error below this fraction of the stage's lowest.
const PROGRESS_RATIO: f64 = 0.9;

/// The origin of the potential in [`Controller::INITIAL_POTENTIAL`].
#[derive(Clone, Copy)]
pub(crate) enum Initialization {
    /// Zeros.
    Cold,
    /// The caller's warm start, which is dropped if its marginal error is too large.
    Warm,
    /// A coarser level's solution, for the given number of remaining annealing stages.
    Coarse { stage: i32 },
}

/// What the host must do after a transition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    /// Execute the queued commands, and advance again.
    CommandsQueued,
    /// Accept the iterate that has been read, or continue with [`Controller::refine`].
    IterateReady,
    /// Fail: the objective is not finite even in f64.
    NonFinite,
}

impl Controller {
    /// Queues the first evaluation.
    pub fn start(
        config: ControllerConfig,
        initialization: Initialization,
        commands: &mut Vec<Command<'_>>,
    ) -> Self {
        let mut controller = Self::new(config);
        controller.phase = match initialization {
            Initialization::Cold => controller.start_cold(commands),
            Initialization::Coarse { stage } => {
                controller.stage = stage;
                controller.evaluate(stage == 0, commands)
            }
            Initialization::Warm if config.is_fixed || config.iteration_limit == 1 => {
                controller.evaluate(true, commands)
            }
            Initialization::Warm => {
                // At a poor start the update would be slow to compute, and then discarded.
                let request = controller.build_request(controller.current, false);
                commands.push(Command::EvaluateSemiDual(SemiDualRequest { update: None, ..request }));
                Phase::ValidateWarmStart
            }
        };
        controller
    }

    /// The transition function. `stats` and `scalars` are the results of the commands that were queued last.
    pub fn advance(
        &mut self,
        stats: &SemiDualStats,
        scalars: &Scalars,
        commands: &mut Vec<Command<'_>>,
    ) -> Event {
        self.phase = match self.phase {
            Phase::ValidateWarmStart => self.validate_warm_start(stats, commands),
            Phase::Evaluate => {
                self.lbfgs.update_projections(&scalars.history_products);
                self.choose_next_step(stats, commands)
            }
            Phase::CompleteDirection => {
                let direction = self.lbfgs.direction;
                self.lbfgs.run_second_loop(&scalars.history_products, commands);
                commands.extend([
                    Command::Dot { x: direction, y: self.current.gradient, out: ScalarId::Slope },
                    Command::MaxAbs { x: direction, out: ScalarId::DirectionNorm },
                ]);
                Phase::StartLineSearch
            }
            Phase::StartLineSearch => self.start_line_search(scalars, commands),
            Phase::TestStep => match self.accept_step(stats, scalars, commands) {
                true => self.choose_next_step(stats, commands),
                false => self.backtrack(stats, scalars, commands),
            },
            Phase::ReadIterate => return Event::IterateReady,
            Phase::Failed => Phase::Failed,
        };
        if self.phase == Phase::Failed { Event::NonFinite } else { Event::CommandsQueued }
    }

    fn start_cold(&mut self, commands: &mut Vec<Command<'_>>) -> Phase {
        if !self.config.is_fixed && !self.config.is_symmetric {
            self.stage = self.config.annealing_stage_count;
            // Under a weak penalty mass stays where it is, which the zero potential approximates better.
            if self.config.totals.get_min_rho() > self.config.cost_statistics.mean {
                commands.push(Command::InitializePotential(self.current.g));
            }
        }
        self.evaluate(false, commands)
    }

    /// Whether a warm start with the marginal error `error` is better than a cold one. It is not if `rounding`, the error
    /// from rounding its potentials to f64, exceeds `tolerance`.
    pub fn is_warm_start_usable(error: f64, rounding: f64, tolerance: f64) -> bool {
        error + rounding * MAX_WARM_START_ERROR / tolerance <= MAX_WARM_START_ERROR
    }

    fn validate_warm_start(&mut self, stats: &SemiDualStats, commands: &mut Vec<Command<'_>>) -> Phase {
        let rounding = self.estimate_potential_rounding(stats);
        let is_usable = Self::is_warm_start_usable(stats.error, rounding, self.get_stage_tolerance());
        self.count_iteration(stats);
        if !is_usable {
            commands.push(Command::assign_scaled(self.current.g, 0.0, PREVIOUS_STAGE));
            return self.start_cold(commands);
        }
        if stats.error + stats.rounding <= self.get_stage_tolerance() {
            // There is no update yet, so any further step must begin with a new evaluation.
            self.stats = *stats;
            return if self.check_convergence() {
                self.read_iterate(commands)
            } else {
                self.evaluate(true, commands)
            };
        }
        self.evaluate(false, commands)
    }

    /// Takes `stats` as those of the current point, and either terminates or queues the next step.
    fn choose_next_step(&mut self, stats: &SemiDualStats, commands: &mut Vec<Command<'_>>) -> Phase {
        let is_finite = (stats.row_value + stats.column_value + stats.error).is_finite();
        let tolerance = self.get_stage_tolerance();
        let is_near_noise = stats.error < (4.0 * stats.rounding).max(tolerance) || self.config.is_fixed;
        let is_noisy = stats.rounding > tolerance / 4.0 && is_near_noise;
        if !stats.is_f64 && (is_noisy || !is_finite) {
            self.use_f64 = true;
            return self.evaluate(self.stage == 0, commands);
        }
        if !is_finite {
            return Phase::Failed;
        }
        self.stats = *stats;
        if std::mem::take(&mut self.needs_first_scaling) {
            return self.take_plain_step(commands);
        }
        self.count_iteration(stats);
        if stats.error < PROGRESS_RATIO * self.best_error {
            (self.best_error, self.best_iteration) = (stats.error, self.iterations);
        }
        let is_at_limit = self.count_remaining_iterations() == 0;
        if self.config.is_fixed {
            return if is_at_limit { self.read_iterate(commands) } else { self.take_plain_step(commands) };
        }
        if self.check_convergence() {
            self.termination = SolveStatus::Completed;
            return self.read_iterate(commands);
        }
        if self.has_failed() {
            return self.read_iterate(commands);
        }
        if is_at_limit {
            self.termination = SolveStatus::IterationLimit;
            return self.read_iterate(commands);
        }

        // The convergence check has updated the error scale.
        let tolerance = self.get_stage_tolerance();
        if (is_noisy && stats.rounding > tolerance / 2.0)
            || self.estimate_potential_rounding(stats) > self.config.tol / 3.0
        {
            self.termination = SolveStatus::RoundingLimit;
        } else if self.iterations > 2 * self.best_iteration + MAX_STALLED_ITERATIONS {
            self.termination = SolveStatus::Stalled;
        }
        let is_limited_by_truncation =
            self.stage == 0 && stats.error < tolerance / 2.0 && stats.truncation > tolerance / 4.0;
        let is_plateau =
            self.iterations > self.best_iteration + PLATEAU_ITERATIONS && !self.config.is_symmetric;
        if self.has_failed() || is_limited_by_truncation {
            self.evaluate(true, commands)
        } else if self.stage > 0 && (stats.error <= tolerance || (self.is_recovering && is_plateau)) {
            self.start_next_stage(commands)
        } else if is_plateau && !self.is_recovering {
            self.start_recovery(commands)
        } else if self.config.is_symmetric {
            self.take_averaged_step(commands)
        } else if self.force_plain_step || self.count_remaining_iterations() == 1 {
            self.take_plain_step(commands)
        } else {
            self.lbfgs.run_first_loop(self.current.gradient, self.current.preconditioner, commands);
            Phase::CompleteDirection
        }
    }

    /// Anneals again, with every stage solved to the final tolerance. A plateau means that a mass below the stages'
    /// usual tolerance must cross a gap, and that the potentials on its two sides are many `eps` from allowing that.
    /// If every stage resolves this mass, they are never more than a few of that stage's `eps` away.
    fn start_recovery(&mut self, commands: &mut Vec<Command<'_>>) -> Phase {
        self.lbfgs.clear_history();
        (self.is_recovering, self.has_previous_stage) = (true, false);
        (self.step_limit, self.step_scale) = (INITIAL_STEP_LIMIT, 1.0);
        // By Chebyshev's inequality, a mass of `tolerance` lies at most `deviation / √tolerance` away. The limit of 22
        // stages keeps the potentials within about `1e11 · eps`, where f64 resolves them.
        let max_gap = self.config.cost_statistics.deviation / self.get_stage_tolerance().sqrt();
        self.stage = (max_gap / self.config.final_eps).log(STAGE_RATIO).ceil().clamp(1.0, 22.0) as i32;
        self.reset_progress();
        self.evaluate(false, commands)
    }

    fn start_next_stage(&mut self, commands: &mut Vec<Command<'_>>) -> Phase {
        let (g, saved_g) = (self.current.g, self.trial.g);
        if self.is_recovering {
            // A constant in `g` as large as the first stage's `eps` would cancel the digits of the last stage.
            commands.push(Command::AddScalar { value: -self.stats.column_value, y: g });
        }
        commands.push(Command::assign_scaled(saved_g, 1.0, g));
        if self.has_previous_stage {
            // The potential is nearly linear in eps, so it is extrapolated from the last two stages.
            let factor = 1.0 / STAGE_RATIO;
            commands.push(Command::Axpby { alpha: -factor, x: PREVIOUS_STAGE, beta: 1.0 + factor, y: g });
        }
        commands.push(Command::assign_scaled(PREVIOUS_STAGE, 1.0, saved_g));
        (self.stage, self.has_previous_stage, self.step_limit) = (self.stage - 1, true, INITIAL_STEP_LIMIT);
        self.reset_progress();
        self.evaluate(false, commands)
    }

    /// `g = (g + f) / 2`, the symmetric update of Feydy et al. (2019). It halves the error at any `eps`.
    fn take_averaged_step(&mut self, commands: &mut Vec<Command<'_>>) -> Phase {
        let alpha = 0.5 / (1.0 + self.get_stage_eps() / self.config.totals.get_min_rho());
        commands.extend([
            Command::CopyRowSoftmins(self.trial.g),
            Command::Axpby { alpha, x: self.trial.g, beta: 0.5, y: self.current.g },
        ]);
        self.evaluate(self.is_nearly_converged(), commands)
    }

    /// Sinkhorn's update. It overwrites the preconditioner.
    fn take_plain_step(&mut self, commands: &mut Vec<Command<'_>>) -> Phase {
        let (point, eps) = (self.current, self.get_stage_eps());
        commands.extend([
            Command::Multiply { x: point.gradient, y: point.preconditioner },
            Command::add_scaled(point.g, eps, point.preconditioner),
            Command::add_scaled(point.g, eps, point.direct_update),
        ]);
        self.force_plain_step = false;
        self.evaluate(self.is_nearly_converged(), commands)
    }

    fn read_iterate(&self, commands: &mut Vec<Command<'_>>) -> Phase {
        commands.push(Command::ReadIterate { potential: self.current.g, gradient: self.current.gradient });
        Phase::ReadIterate
    }
}
