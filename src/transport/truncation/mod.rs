//! Kernel truncation (Schmitzer, 2019) for reductions of a large plan between low-dimensional point clouds.
//!
//! The points are put in spatial order. Each cluster of rows is then reduced densely against its active columns: those
//! that a bound cannot show to be negligible for it. A device that sorts the points also finds the active
//! columns itself, within one pass.

mod device_sort;
pub(super) mod groups;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::Zeroable;
use groups::{PointGroups, gather_points, with_host_points};

use crate::array::{Dtype, MatrixView, Output, View, allocate_zeroed};
use crate::backend::Map;
use crate::backend::sinkhorn::{ImplicitPlan, LoadedPlan, MAX_TRUNCATION_DIMENSION, PlanReduction};
use crate::error::Result;
use crate::geometry::{Geometry, PointClouds};
use crate::runtime::Runtime;

/// The fewest points on each side for truncation. A shorter side has too few clusters to skip any.
const MIN_POINT_COUNT: usize = if cfg!(fuzzing) { 8 } else { 512 };

/// The point clouds, if they are low-dimensional and have at least `min_pairs` pairs.
pub(super) fn find_truncatable_clouds(geometry: Geometry<'_>, min_pairs: u64) -> Option<PointClouds<'_>> {
    let (n, m) = geometry.shape();
    let is_large = n.min(m) >= MIN_POINT_COUNT && (n as u64).saturating_mul(m as u64) >= min_pairs;
    geometry.as_point_clouds().filter(|clouds| is_large && clouds.x.cols() <= MAX_TRUNCATION_DIMENSION)
}

/// Loads a plan on the backend, with truncation if it is large enough for that to be faster.
pub(super) fn load_plan<'a>(plan: ImplicitPlan<'a>, runtime: &'a Runtime<'a>) -> Box<dyn LoadedPlan + 'a> {
    match find_truncatable_clouds(plan.geometry, runtime.get_tuning_limits().min_truncated_pairs) {
        Some(clouds) => Box::new(TruncatedPlan { plan, clouds, runtime }),
        None => runtime.backend().load_plan(plan, runtime.context()),
    }
}

fn reduce_dense(
    plan: &ImplicitPlan<'_>,
    reduction: PlanReduction<'_>,
    runtime: &Runtime<'_>,
) -> Result<Vec<f64>> {
    runtime.backend().load_plan(*plan, runtime.context()).reduce(reduction)
}

/// It skips only what [`PlanReduction::Mean`] allows. Each reduction sorts the points again.
pub(crate) struct TruncatedPlan<'a> {
    pub plan: ImplicitPlan<'a>,
    /// The plan's geometry.
    pub clouds: PointClouds<'a>,
    pub runtime: &'a Runtime<'a>,
}

impl LoadedPlan for TruncatedPlan<'_> {
    fn reduce(&mut self, reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        let (PointClouds { x, y, cost }, runtime) = (self.clouds, self.runtime);
        if matches!(reduction, PlanReduction::Entries(_)) {
            return reduce_dense(&self.plan, reduction, runtime);
        }
        // Duplicates of a point are merged, unless they compete for a rank.
        let is_top_k = matches!(reduction, PlanReduction::TopK { .. });
        if let Some(solver) = runtime.backend().get_device_solver()
            && !is_top_k
            && x.rows().max(y.rows()) <= i32::MAX as usize
        {
            let ([x, y], groups) = device_sort::sort_distinct_points(solver, self.clouds, runtime)?;
            return self.reduce_sorted([x.points, y.points], groups, self.clouds.y, reduction);
        }
        let observer = runtime.get_observer();
        let sort_points = |points: View<'_>| {
            let mut groups = if is_top_k {
                PointGroups::from_singletons(points)
            } else {
                PointGroups::from_duplicates(points, observer)?
            };
            groups.sort_spatially(points, cost, observer).map(|points| (points, groups))
        };
        with_host_points(runtime, x, |x| {
            with_host_points(runtime, y, |y| {
                let (rows, columns) = runtime.join(|| sort_points(x), || sort_points(y));
                let ((sorted_x, rows), (sorted_y, columns)) = (rows?, columns?);
                self.reduce_sorted([sorted_x.view(), sorted_y.view()], [rows, columns], y, reduction)
            })
        })
    }
}

impl TruncatedPlan<'_> {
    /// `x` and `y` have a point of each group, in spatial order. Only `TopK` reads `unsorted_y`, which must then be in host
    /// memory.
    fn reduce_sorted(
        &self,
        [x, y]: [View<'_>; 2],
        [rows, columns]: [PointGroups; 2],
        unsorted_y: View<'_>,
        reduction: PlanReduction<'_>,
    ) -> Result<Vec<f64>> {
        let (plan, cost, runtime) = (&self.plan, self.clouds.cost, self.runtime);
        let (g, weights) = merge_potentials(&columns, plan);
        // The row weights set the centre of the points. On the host, each cluster has its own.
        let a = &if x.is_on_device() { rows.sum_weights(plan.a) } else { vec![1.0; x.rows()] };
        let b = &columns.sum_weights(&weights);
        let f = &select_values(plan.f, &rows.representatives);
        let sorted_clouds = PointClouds { x, y, cost };
        let sorted_plan =
            ImplicitPlan { geometry: sorted_clouds.into(), a, b, f, g: &g, is_ordered: true, ..*plan };
        let clusters = ClusteredPlan {
            plan: sorted_plan,
            clouds: sorted_clouds,
            runtime,
            truncation_tolerance: plan.precision.epsilon() * (-reduction.get_range_bits()).exp2(),
        };

        let mut softmins = vec![0.0; plan.a.len()];
        match reduction {
            PlanReduction::Softmins => rows.broadcast(&clusters.compute_softmins()?, &mut softmins),
            PlanReduction::Mean { values, range_bits, out } => {
                let means = columns.compute_means(values, &weights, runtime.get_observer())?;
                let reduce: ReduceCluster<'_, f64> = &|cluster, out| {
                    let values = gather_points((&means).into(), cluster.active_columns, Dtype::F64)?;
                    cluster.reduce(PlanReduction::Mean { values: values.view(), range_bits, out })
                };
                clusters.reduce_clusters(values.cols(), reduce)?.scatter(&rows, &mut softmins, out);
            }
            PlanReduction::Gradient(out) => {
                let reduce: ReduceCluster<'_, f64> =
                    &|cluster, out| cluster.reduce(PlanReduction::Gradient(out.into()));
                let results = clusters.reduce_clusters(x.cols(), reduce)?;
                if let Output::Device { len, .. } = out {
                    let mut host_out = vec![0.0; len];
                    results.scatter(&rows, &mut softmins, &mut host_out);
                    let copy = Map::copy(View::from(MatrixView::column(&host_out)), (len, 1));
                    runtime.backend().map(&copy, out, runtime.context())?;
                } else {
                    results.scatter(&rows, &mut softmins, out.elements());
                }
            }
            PlanReduction::TopK { k, out } => {
                let reduce: ReduceCluster<'_, (usize, f64)> = &|cluster, out| {
                    let candidates = select_values(&columns.representatives, cluster.active_columns);
                    cluster.find_top_k((plan, unsorted_y), candidates, out)
                };
                clusters.reduce_clusters(k, reduce)?.scatter(&rows, &mut softmins, out);
                for (row, &a) in out.chunks_exact_mut(k).zip(plan.a) {
                    row.iter_mut().for_each(|(_, mass)| *mass = if a > 0.0 { a * *mass } else { 0.0 });
                }
            }
            PlanReduction::Entries(_) => unreachable!("the dense plan is never truncated"),
        }
        Ok(softmins)
    }
}

/// The largest potential of each group of columns, and the column weights that give the same plan with it.
fn merge_potentials(columns: &PointGroups, plan: &ImplicitPlan<'_>) -> (Vec<f64>, Vec<f64>) {
    let members = || {
        let terms = columns.group_indices.iter().zip(plan.b).zip(plan.g);
        terms.map(|((&group, &b), &g)| (group as usize, b, g))
    };
    let mut maxima = vec![f64::MIN; columns.representatives.len()];
    members().filter(|&(_, b, _)| b > 0.0).for_each(|(group, _, g)| maxima[group] = g.max(maxima[group]));
    let compute_weight = |(group, b, g): (usize, f64, f64)| {
        if b > 0.0 { b * ((g - maxima[group]) / plan.eps).exp() } else { 0.0 }
    };
    let weights = members().map(compute_weight).collect();
    (maxima.into_iter().map(|g| if g == f64::MIN { 0.0 } else { g }).collect(), weights)
}

pub(super) fn select_values<T: Copy>(values: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| values[index]).collect()
}

/// The dense block of a cluster of rows and its active columns.
struct Cluster<'a> {
    plan: ImplicitPlan<'a>,
    clouds: PointClouds<'a>,
    active_columns: &'a [usize],
    runtime: &'a Runtime<'a>,
}

impl Cluster<'_> {
    fn reduce(&self, reduction: PlanReduction<'_>) -> Result<Vec<f64>> {
        reduce_dense(&self.plan, reduction, self.runtime)
    }

    /// The top entries among `candidates`, which index the columns `y` of `full_plan`. If a truncated entry could be
    /// among them, all of its columns are ranked instead.
    fn find_top_k(
        &self,
        (full_plan, y): (&ImplicitPlan<'_>, View<'_>),
        mut candidates: Vec<usize>,
        out: &mut [(usize, f64)],
    ) -> Result<Vec<f64>> {
        let k = out.len() / self.clouds.x.rows();
        let rank_columns = |y: View<'_>, b: &[f64], g: &[f64], out: &mut [(usize, f64)]| {
            let geometry = PointClouds { y, ..self.clouds }.into();
            let plan = ImplicitPlan { geometry, b, g, is_ordered: false, ..self.plan };
            reduce_dense(&plan, PlanReduction::TopK { k, out }, self.runtime)
        };
        if candidates.len() >= k {
            // In the caller's order, so that ties go to its lower column.
            candidates.sort_unstable();
            let [b, g] = [full_plan.b, full_plan.g].map(|values| select_values(values, &candidates));
            let softmins = rank_columns(gather_points(y, &candidates, y.dtype())?.view(), &b, &g, out)?;
            let bound_truncated_entry =
                |i: usize| 2.0 * full_plan.precision.epsilon() * self.plan.compute_row_mass(i, softmins[i]);
            if out.chunks_exact(k).enumerate().all(|(i, row)| row[k - 1].1 > bound_truncated_entry(i)) {
                out.iter_mut().for_each(|(column, _)| *column = candidates[*column]);
                return Ok(softmins);
            }
        }
        rank_columns(y, full_plan.b, full_plan.g, out)
    }
}

/// Writes a cluster's rows of the output, and returns their softmins.
type ReduceCluster<'r, T> = &'r (dyn Fn(&Cluster<'_>, &mut [T]) -> Result<Vec<f64>> + Sync);

/// A reduction's results for the merged rows, in spatial order.
struct SortedResults<T> {
    softmins: Vec<f64>,
    outputs: Vec<T>,
}

impl<T: Copy> SortedResults<T> {
    fn scatter(self, rows: &PointGroups, softmins: &mut [f64], out: &mut [T]) {
        rows.broadcast(&self.softmins, softmins);
        rows.broadcast(&self.outputs, out);
    }
}

/// A plan whose points are in spatial order. In device memory, they are one cluster, whose pass the device truncates.
pub(super) struct ClusteredPlan<'a> {
    pub plan: ImplicitPlan<'a>,
    /// The plan's geometry.
    pub clouds: PointClouds<'a>,
    pub runtime: &'a Runtime<'a>,
    /// The largest fraction of a row's sum that may be skipped.
    pub truncation_tolerance: f64,
}

impl ClusteredPlan<'_> {
    pub fn compute_softmins(&self) -> Result<Vec<f64>> {
        let reduce: ReduceCluster<'_, ()> = &|cluster, _| cluster.reduce(PlanReduction::Softmins);
        Ok(self.reduce_clusters(0, reduce)?.softmins)
    }

    /// The output has `row_len` elements for each row.
    fn reduce_clusters<T: Copy + Zeroable + Send>(
        &self,
        row_len: usize,
        reduce: ReduceCluster<'_, T>,
    ) -> Result<SortedResults<T>> {
        let PointClouds { x, y, cost } = self.clouds;
        let mut outputs = allocate_zeroed(x.rows(), row_len, "the result")?;
        if x.is_on_device() {
            let (&Self { plan, clouds, runtime, .. }, active_columns) = (self, &Vec::from_iter(0..y.rows()));
            let softmins = reduce(&Cluster { plan, clouds, active_columns, runtime }, &mut outputs)?;
            return Ok(SortedResults { softmins, outputs });
        }
        let results = Mutex::new(SortedResults { softmins: vec![0.0; x.rows()], outputs });
        // The clusters already run in parallel.
        let runtime = &self.runtime.with_parallelism(false);
        let visit = |rows: Range<usize>, active_columns: &[usize]| {
            let y = gather_points(y, active_columns, y.dtype())?;
            let clouds = PointClouds { x: x.slice_rows(rows.clone()), y: y.view(), cost };
            // Row weights only set the centre and scale the mass, and all of a cluster's may be zero.
            let (a, f) = (&vec![1.0; rows.len()], &self.plan.f[rows.clone()]);
            let [b, g] = &[self.plan.b, self.plan.g].map(|values| select_values(values, active_columns));
            let plan = ImplicitPlan { geometry: clouds.into(), a, b, f, g, ..self.plan };
            let mut out = allocate_zeroed(rows.len(), row_len, "the result")?;
            let softmins = reduce(&Cluster { plan, clouds, active_columns, runtime }, &mut out)?;
            let mut results = results.lock().unwrap_or_else(PoisonError::into_inner);
            results.softmins[rows.clone()].copy_from_slice(&softmins);
            results.outputs[rows.start * row_len..rows.end * row_len].copy_from_slice(&out);
            Ok(())
        };
        self.runtime.visit_row_clusters(&self.plan, self.truncation_tolerance, visit)?;
        Ok(results.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}
