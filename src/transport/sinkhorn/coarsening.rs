//! The rules that choose the levels of a multiscale solve, on the host and on a device.

use std::ops::ControlFlow;

use super::normalised::count_annealing_stages;
use crate::backend::sinkhorn::{CostStatistics, IterationLimit, STAGE_RATIO, Settings};
use crate::error::Result;
use crate::geometry::{Cost, Geometry, PointClouds};
use crate::observer::{Observer, Progress};
use crate::runtime::Runtime;
use crate::transport::truncation::find_truncatable_clouds;

/// A coarser level has at most one in this many of the pairs, so that all coarse levels cost little beside the finest.
const MIN_COARSENING_FACTOR: f64 = 16.0;
/// The ratio between consecutive cell sizes that are tried.
const CELL_SIZE_RATIO: f64 = 1.4;
/// A coarse level's tolerance over the caller's. Below 1, it leaves the finer level a margin for discretisation error.
const COARSE_TOLERANCE_FACTOR: f64 = 0.6;
/// The tolerance that is enough to judge a start.
pub(super) const MAX_COARSE_TOLERANCE: f64 = 0.05;
const MAX_COARSE_ITERATIONS: usize = 500;

/// The point clouds, if a multiscale solve of them is faster than a dense one.
pub(super) fn find_suitable_clouds<'a>(
    geometry: Geometry<'a>,
    runtime: &Runtime<'_>,
) -> Option<PointClouds<'a>> {
    find_truncatable_clouds(geometry, runtime.get_tuning_limits().min_multiscale_pairs)
}

/// The cell size over which a potential at `eps` is nearly linear: the blur radius of the kernel.
fn estimate_cell_size(cost: Cost, eps: f64, statistics: CostStatistics) -> f64 {
    match cost {
        Cost::SqEuclidean | Cost::Cosine => 1.5 * eps.sqrt(),
        Cost::Euclidean | Cost::L1 => 2.0 * (eps * statistics.deviation).sqrt(),
    }
}

/// The finest grid whose cells have fewer pairs than `level` by [`MIN_COARSENING_FACTOR`], and the annealing stage whose
/// blur covers them. `group_by_cell` returns the groups for a cell size, and their number on each side.
pub(super) fn select_coarse_grid<G>(
    level: PointClouds<'_>,
    (eps, statistics): (f64, CostStatistics),
    group_by_cell: impl Fn(f64) -> Result<(G, [usize; 2])>,
) -> Result<Option<(G, i32)>> {
    let pair_count = level.x.rows() as f64 * level.y.rows() as f64;
    let try_cell_size = |step: i32| -> Result<_> {
        let cell_size = estimate_cell_size(level.cost, eps, statistics) * CELL_SIZE_RATIO.powi(step);
        let (groups, [n, m]) = group_by_cell(cell_size)?;
        Ok((MIN_COARSENING_FACTOR * n as f64 * m as f64 <= pair_count).then_some(groups))
    };
    // `eps` grows as the square of the cell size.
    let get_stage =
        |step: i32| (CELL_SIZE_RATIO.powi(2 * step).log(STAGE_RATIO) - 0.3).ceil().max(0.0) as i32;
    let max_stage = count_annealing_stages(eps, statistics, level.into()) + 2;
    match try_cell_size(0)? {
        Some(groups) => {
            let mut finer_groups = (-12..0).rev().map_while(|step| try_cell_size(step).transpose());
            Ok(Some((finer_groups.try_fold(groups, |_, finer| finer)?, 0)))
        }
        None => (1..)
            .take_while(|&step| get_stage(step) <= max_stage)
            .find_map(|step| Some(try_cell_size(step).transpose()?.map(|groups| (groups, get_stage(step)))))
            .transpose(),
    }
}

/// The annealing stages that remain on a level after a coarser one has completed `coarse_stage`.
pub(super) fn get_next_stage(coarse_stage: i32) -> i32 {
    (coarse_stage - 1).max(0)
}

pub(super) fn build_coarse_settings(settings: Settings) -> Settings {
    let tol = (COARSE_TOLERANCE_FACTOR * settings.tol).clamp(1e-3, MAX_COARSE_TOLERANCE);
    Settings { tol, limit: IterationLimit::AtMost(MAX_COARSE_ITERATIONS), ..settings }
}

/// Coarse iterations are not the caller's, so its observer is only polled.
pub(super) fn build_polling_observer(observer: Option<&dyn Observer>) -> impl Observer {
    move |_: Progress| {
        observer.map_or(ControlFlow::Continue(()), |observer| observer.observe(Progress::Working))
    }
}
