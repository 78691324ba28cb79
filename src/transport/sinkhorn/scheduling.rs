//! The choice of a solver for each problem on the host, and the division of a batch into tasks.
//!
//! The choice depends only on the problem, and no solver lets problems affect each other. So a result has the same bits
//! in any batch.

use rayon::prelude::*;

use super::coarsening::find_suitable_clouds;
use super::driver::solve_single;
use super::multiscale;
use super::scaling::{ScalingGroup, solve_by_scaling};
use super::solver::Sinkhorn;
use super::support::{Support, ValidatedMatrix, solve_on_support};
use crate::backend::sinkhorn::Settings;
use crate::error::Result;
use crate::observer::Progress;
use crate::runtime::Runtime;
use crate::solution::Solution;
use crate::transport::problem::Problem;

/// In a batch, problems of up to this many entries are solved concurrently, each on one thread. A larger one is better
/// served by all threads.
const MAX_CONCURRENT_ENTRIES: usize = 1 << 20;
/// The entries of a task of small problems, which amortise its buffers.
const TASK_ENTRIES: usize = 1 << 15;
/// The limit on the problems of a task.
const MAX_TASK_LEN: usize = 512;
/// A multiple of every lane count.
const TASK_ALIGNMENT: usize = 16;

/// Whether the problems of a batch, of `entry_count` entries each, run concurrently.
pub(in crate::transport) fn is_concurrent(entry_count: usize, batch_len: usize) -> bool {
    batch_len > 1 && entry_count <= MAX_CONCURRENT_ENTRIES
}

/// The problems of each task, among `count` of one [`ScalingGroup`]. A task exponentiates a shared cost once.
pub(in crate::transport) fn choose_task_len(entry_count: usize, count: usize, shares_cost: bool) -> usize {
    let len = match TASK_ENTRIES / entry_count.max(1) {
        len @ TASK_ALIGNMENT.. => len.next_multiple_of(TASK_ALIGNMENT),
        _ if shares_cost && is_concurrent(entry_count, count) => count.div_ceil(rayon::current_num_threads()),
        _ if shares_cost => count,
        len => len,
    };
    len.clamp(1, MAX_TASK_LEN)
}

/// Solves one problem, on the threads that `runtime` allows.
pub(super) fn solve_problem<'a>(
    problem: &Problem<'a>,
    settings: Settings,
    validated: &ValidatedMatrix<'a>,
    runtime: &Runtime<'_>,
) -> Result<Solution> {
    if let Some(clouds) = find_suitable_clouds(problem.geometry, runtime) {
        return multiscale::solve(problem, clouds, settings, runtime);
    }
    let solve_dense = |problem: &Problem<'_>| match ScalingGroup::find(problem, settings, runtime) {
        Some(_) => solve_group(&[problem], settings, runtime).remove(0),
        None => solve_single(problem, settings, runtime),
    };
    solve_on_support(problem, validated, runtime, &solve_dense).unwrap_or_else(|| solve_dense(problem))
}

/// Solves problems of one [`ScalingGroup`], and in the log domain those that scaling declines.
fn solve_group(
    problems: &[&Problem<'_>],
    settings: Settings,
    runtime: &Runtime<'_>,
) -> Vec<Result<Solution>> {
    let solve_declined =
        |problem| runtime.notify(Progress::Working).and_then(|()| solve_single(problem, settings, runtime));
    match solve_by_scaling(problems, settings, runtime) {
        Ok(solutions) => solutions
            .into_iter()
            .zip(problems)
            .map(|(solution, problem)| solution.map_or_else(|| solve_declined(problem), Ok))
            .collect(),
        Err(error) => vec![Err(error); problems.len()],
    }
}

/// [`Sinkhorn::solve_batch`] for a backend without a solver of its own.
pub(super) fn solve_batch(solver: &Sinkhorn<'_>, problems: &[Problem<'_>]) -> Vec<Result<Solution>> {
    let (settings, validated) = (solver.settings, ValidatedMatrix::new());
    let find_group = |problem| {
        ScalingGroup::find(problem, settings, &solver.runtime).filter(|_| !Support::is_worthwhile(problem))
    };
    let mut entries: Vec<_> = problems.iter().map(find_group).zip(0usize..).collect();
    entries.sort_unstable();
    let count_entries = |task: &[(_, usize)]| problems[task[0].1].geometry.count_entries();
    let tasks =
        entries.chunk_by(|(first, _), (second, _)| first.is_some() && first == second).flat_map(|group| {
            let [first, last] =
                [group[0].1, group[group.len() - 1].1].map(|index| problems[index].geometry.as_matrix());
            let shares_cost = first.zip(last).is_some_and(|(first, last)| first.is_same_view(last));
            group.chunks(choose_task_len(count_entries(group), group.len(), shares_cost))
        });
    let (concurrent, sequential): (Vec<_>, Vec<_>) =
        tasks.partition(|task| is_concurrent(count_entries(task), problems.len()));

    let run_task = |task: &[(Option<ScalingGroup>, usize)], runtime: &Runtime<'_>| {
        // A cancelled batch must not go on to load each remaining problem.
        match (runtime.notify(Progress::Working), task[0]) {
            (Err(error), _) => vec![Err(error); task.len()],
            (Ok(()), (None, index)) => vec![solve_problem(&problems[index], settings, &validated, runtime)],
            _ => solve_group(
                &task.iter().map(|&(_, index)| &problems[index]).collect::<Vec<_>>(),
                settings,
                runtime,
            ),
        }
    };
    let serial_runtime = solver.runtime.with_parallelism(false);
    let mut task_results: Vec<_> = match &concurrent[..] {
        [] => Vec::new(),
        tasks => tasks.par_iter().with_max_len(1).map(|task| run_task(task, &serial_runtime)).collect(),
    };
    task_results.extend(sequential.iter().map(|task| {
        let runtime = solver.get_runtime_for(&problems[task[0].1]);
        runtime.install(|| run_task(task, &runtime))
    }));

    let mut results: Vec<_> = problems.iter().map(|_| None).collect();
    let indices = concurrent.iter().chain(&sequential).copied().flatten();
    indices
        .zip(task_results.into_iter().flatten())
        .for_each(|(&(_, index), result)| results[index] = Some(result));
    results.into_iter().map(|result| result.expect("every problem is in one task")).collect()
}
