//! The host loop that runs a controller against a loaded problem.
//!
//! It also does what the controller leaves to the host: choosing `eps`, reporting progress, estimating the errors of
//! the results, and building the solution or the error.

use super::accuracy::{Evaluation, estimate_errors};
use super::coarsening::{build_coarse_settings, build_polling_observer};
use super::device::solve_on_device;
use super::device_multiscale::MultiscaleSolver;
use super::normalised::{FinalIterate, NormalisedProblem};
use super::record::build_convergence_error;
use super::row_sample::solve_row_sample;
use crate::array::Dtype;
use crate::backend::sinkhorn::{
    Command, CommandResults, Controller, ControllerConfig, Event, Initialization, Iterate, LoadedProblem,
    MAX_WARM_START_ERROR, Refinement, Settings, SolveStatus, build_cost_range_error,
};
use crate::error::{Error, Result};
use crate::observer::Progress;
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;

pub(super) fn solve_single(
    problem: &Problem<'_>,
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Result<Solution> {
    if let Some(solver) = MultiscaleSolver::new(runtime) {
        return solve_on_device(solver, &[problem], settings, runtime).remove(0).map(|[solution]| solution);
    }
    let normalised = NormalisedProblem::new(problem, settings, None)?;
    let descriptor = normalised.describe(Controller::VECTOR_COUNT);
    let loaded = runtime.backend().load_problem(descriptor, runtime.context());
    loaded
        .and_then(|mut loaded| {
            let config = configure_controller(&normalised, &mut *loaded, runtime)?;
            let sampled_start = solve_row_sample(&normalised, &config, runtime)?;
            let start = match &sampled_start {
                Some(g) => (Initialization::Coarse { stage: 0 }, Some(&g[..])),
                None => get_start(&normalised),
            };
            iterate_from(&normalised, config, start, &mut *loaded, runtime)
        })
        .and_then(|iterate| build_result(problem, &normalised, iterate, runtime))
        .map_err(|error| problem.diagnose_error(error, None, runtime))
}

/// Solves a coarse version of a problem with the `settings` of the fine one. Only a warm start depends on the result,
/// so a numerical failure is left for the fine solve to report.
pub(super) fn solve_coarse_problem(
    problem: &Problem<'_>,
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Result<Option<Solution>> {
    let poll_observer = build_polling_observer(runtime.get_observer());
    match solve_single(problem, build_coarse_settings(settings), &runtime.clone().observer(&poll_observer)) {
        Ok(solution) => Ok(Some(solution)),
        Err(Error::NotConverged { last, .. }) => {
            Ok(Some(*last).filter(|last| last.marginal_error < MAX_WARM_START_ERROR))
        }
        Err(Error::Invalid { .. } | Error::InvalidEntry { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Executes the controller's commands on `loaded`, until the solve has terminated.
pub(super) fn run_controller(
    problem: &NormalisedProblem<'_>,
    loaded: &mut dyn LoadedProblem,
    runtime: &Runtime<'_>,
) -> Result<FinalIterate> {
    let config = configure_controller(problem, loaded, runtime)?;
    iterate_from(problem, config, get_start(problem), loaded, runtime)
}

fn configure_controller(
    problem: &NormalisedProblem<'_>,
    loaded: &mut dyn LoadedProblem,
    runtime: &Runtime<'_>,
) -> Result<ControllerConfig> {
    let statistics = loaded.compute_results(&[problem.request_cost_statistics()])?.cost_statistics;
    problem.configure_controller(statistics, runtime)
}

/// The origin of the first potential, and its values unless it is a cold start.
type Start<'g> = (Initialization, Option<&'g [f64]>);

fn get_start<'g>(problem: &NormalisedProblem<'g>) -> Start<'g> {
    let initialization = match (problem.warm_start, problem.level.initial_stage) {
        (None, _) => Initialization::Cold,
        (Some(_), None) => Initialization::Warm,
        (Some(_), Some(stage)) => Initialization::Coarse { stage },
    };
    (initialization, problem.warm_start)
}

fn iterate_from(
    problem: &NormalisedProblem<'_>,
    config: ControllerConfig,
    (initialization, potential): Start<'_>,
    loaded: &mut dyn LoadedProblem,
    runtime: &Runtime<'_>,
) -> Result<FinalIterate> {
    let (commands, mut results) = (&mut Vec::with_capacity(32), CommandResults::default());
    commands.extend(potential.map(|g| Command::Upload(Controller::INITIAL_POTENTIAL, g)));
    let mut controller = Controller::start(config, initialization, commands);
    loop {
        loaded.execute(commands, &mut results)?;
        commands.clear();
        let previous_iterations = controller.iterations;
        let event = controller.advance(&results.stats, &results.scalars, commands);
        if controller.iterations > previous_iterations {
            runtime.notify(Progress::Iteration {
                iterations: controller.iterations,
                eps: controller.last_eps,
                target_eps: config.final_eps,
                marginal_error: controller.last_error,
            })?;
        }
        let iterate = match event {
            Event::CommandsQueued => continue,
            Event::NonFinite => return Err(build_cost_range_error()),
            Event::IterateReady => std::mem::take(&mut results.iterate),
        };
        if let Some(min_divergence) = accept_or_refine(problem, &mut controller, &iterate, commands, runtime)?
        {
            return Ok(FinalIterate {
                iterate,
                stats: controller.stats,
                eps: config.final_eps,
                iterations: controller.iterations,
                termination: controller.termination,
                precision: if controller.stats.is_f64 { Dtype::F64 } else { Dtype::F32 },
                negligible_mass: controller.get_negligible_mass(),
                min_divergence,
            });
        }
    }
}

/// Returns [`Solution::min_divergence`] if the solve ends at `iterate`. Otherwise it queues more commands.
fn accept_or_refine(
    problem: &NormalisedProblem<'_>,
    controller: &mut Controller,
    iterate: &Iterate,
    commands: &mut Vec<Command<'_>>,
    runtime: &Runtime<'_>,
) -> Result<Option<f64>> {
    if controller.repeat_if_imprecise(iterate.transport_cost, commands) {
        return Ok(None);
    }
    let config = &controller.config;
    if config.is_fixed || controller.has_failed() {
        return Ok(Some(0.0));
    }
    let evaluation = Evaluation {
        iterate,
        stats: &controller.stats,
        eps: config.final_eps,
        cost_statistics: config.cost_statistics,
    };
    let estimate = estimate_errors(problem, &evaluation, runtime)?;
    if estimate.excess <= 1.0 {
        return Ok(Some(estimate.min_divergence));
    }
    Ok(match controller.refine(estimate.excess, commands) {
        Refinement::CommandsQueued => None,
        // A divergence that is not known yet may still require a better start.
        Refinement::AtMinimumError if problem.accuracy.divergence == Some(f64::INFINITY) => {
            Some(estimate.min_divergence)
        }
        Refinement::AtMinimumError | Refinement::IterationLimit => Some(0.0),
    })
}

/// The solution, or [`Error::NotConverged`] with it.
pub(super) fn build_result(
    problem: &Problem<'_>,
    normalised: &NormalisedProblem<'_>,
    iterate: FinalIterate,
    runtime: &Runtime<'_>,
) -> Result<Solution> {
    let (termination, tol) = (iterate.termination, normalised.settings.tol);
    let solution = normalised.build_solution(iterate, runtime)?;
    match termination {
        SolveStatus::Completed if (solution.value + solution.transport_cost).is_finite() => Ok(solution),
        SolveStatus::Completed => Err(build_cost_range_error()),
        _ => Err(build_convergence_error(problem, termination, solution, tol, runtime)?),
    }
}
