//! The convergence test, and the ways in which the host continues a solve after it has read an iterate.

use super::state::Controller;
use crate::backend::sinkhorn::commands::Command;
use crate::backend::sinkhorn::record::SolveStatus;

/// The lowest marginal error that refinement can require, over `tol` and absolutely. Weights are rarely known to more
/// digits.
const MIN_RELATIVE_REFINED_ERROR: f64 = 1e-5;
const MIN_REFINED_ERROR: f64 = 1e-10;

/// The result of [`Controller::refine`].
pub(crate) enum Refinement {
    CommandsQueued,
    /// The marginal error is at its lowest useful value already.
    AtMinimumError,
    IterationLimit,
}

impl Controller {
    /// Updates the error scale, and returns whether the last stage meets its tolerance with all error bounds added.
    pub(super) fn check_convergence(&mut self) -> bool {
        let stats = self.stats;
        self.error_scale = self.config.totals.compute_error_scale(&stats, self.get_stage_eps());
        self.stage == 0
            && stats.error + stats.truncation + stats.rounding + self.estimate_potential_rounding(&stats)
                <= self.get_stage_tolerance()
    }

    /// Whether the next evaluation is likely to be the last, and so should be certified.
    pub(super) fn is_nearly_converged(&self) -> bool {
        self.stage == 0 && self.stats.error < 1.5 * self.get_stage_tolerance()
    }

    /// If f32 cannot resolve the `transport_cost` of fixed iterations, queues the last evaluation again in f64 and
    /// returns `true`.
    pub fn repeat_if_imprecise(&mut self, transport_cost: f64, commands: &mut Vec<Command<'_>>) -> bool {
        let (config, stats) = (&self.config, &self.stats);
        let is_imprecise = config.is_fixed
            && !stats.is_f64
            && stats.rounding * config.final_eps > config.tol * transport_cost.abs() * 8.0;
        if is_imprecise {
            (self.use_f64, self.iterations) = (true, self.iterations - 1);
            self.phase = self.evaluate(false, commands);
        }
        is_imprecise
    }

    /// Continues to a lower marginal error, because the estimated errors of the results are `excess` times too large.
    pub fn refine(&mut self, excess: f64, commands: &mut Vec<Command<'_>>) -> Refinement {
        let stats = &self.stats;
        let error = (stats.error + stats.truncation + stats.rounding).min(self.refined_tolerance);
        let min_error = (MIN_RELATIVE_REFINED_ERROR * self.config.tol).max(MIN_REFINED_ERROR);
        if error <= min_error {
            return Refinement::AtMinimumError;
        }
        if self.count_remaining_iterations() == 0 {
            self.termination = SolveStatus::IterationLimit;
            return Refinement::IterationLimit;
        }
        // The margin of 0.6 usually saves another round. A few columns may account for the excess and converge sooner
        // than the rest, so one round lowers the tolerance by at most 100.
        self.refined_tolerance = (error * (0.6 / excess).max(0.01)).max(min_error);
        self.is_recovering = false;
        self.reset_progress();
        self.phase = self.evaluate(false, commands);
        Refinement::CommandsQueued
    }
}
