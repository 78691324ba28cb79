//! Both point clouds at one resolution, and the permutations between their order and the caller's.

use super::MultiscaleSolver;
use crate::array::{Dtype, MatrixView, Output, Tensor, View};
use crate::backend::Context;
use crate::backend::sinkhorn::{DeviceProblem, LevelHints, OrderedCloud, RecordLayout, RowGather};
use crate::error::Result;
use crate::geometry::{Cost, PointClouds};

pub(super) struct Level {
    /// The rows and the columns.
    pub clouds: [OrderedCloud; 2],
    cost: Cost,
}

/// Potentials on a level, in device memory.
pub(super) struct WarmStart {
    /// Each side's potential, as a tensor and its first row there. `None` is zero.
    pub potentials: [Option<(Tensor, usize)>; 2],
    /// See [`LevelHints::initial_stage`].
    pub stage: Option<i32>,
}

pub(super) fn view_zeros(len: usize) -> View<'static> {
    MatrixView::column(&[0.0f64]).broadcast((len, 1)).into()
}

impl Level {
    pub fn new(clouds: [OrderedCloud; 2], cost: Cost) -> Self {
        Self { clouds, cost }
    }

    pub fn get_point_clouds(&self) -> PointClouds<'_> {
        PointClouds { x: self.clouds[0].points, y: self.clouds[1].points, cost: self.cost }
    }

    /// `problem` on this level's points.
    pub fn build_problem<'l>(
        &'l self,
        problem: &DeviceProblem<'_>,
        warm_start: Option<&'l WarmStart>,
    ) -> DeviceProblem<'l> {
        let view_potential = |start: &'l WarmStart, side: usize| {
            let len = self.clouds[side].points.rows();
            start.potentials[side]
                .as_ref()
                .map_or(view_zeros(len), |(tensor, first)| tensor.view().slice_rows(*first..first + len))
        };
        let &DeviceProblem { penalties, is_divergence, eps, accuracy, .. } = problem;
        DeviceProblem {
            geometry: self.get_point_clouds().into(),
            weights: self.clouds.each_ref().map(|cloud| cloud.weights),
            penalties,
            warm_start: warm_start.map(|start| [0, 1].map(|side| view_potential(start, side))),
            is_divergence,
            eps,
            row_counts: None,
            level: LevelHints { is_ordered: true, initial_stage: warm_start.and_then(|start| start.stage) },
            accuracy,
        }
    }

    /// The caller's warm start on this level.
    pub fn gather_warm_start(
        &self,
        solver: &MultiscaleSolver<'_>,
        potentials: [View<'_>; 2],
        context: Context<'_>,
    ) -> Result<WarmStart> {
        let allocate = |cloud: &OrderedCloud| {
            solver.runtime.backend().allocate_zeros((cloud.points.rows(), 1), Dtype::F64)
        };
        let mut tensors = [allocate(&self.clouds[0])?, allocate(&self.clouds[1])?];
        let gathers =
            tensors.iter_mut().zip(potentials).zip(&self.clouds).map(|((tensor, source), cloud)| RowGather {
                source,
                indices: Some(cloud.source_indices),
                out: tensor.as_output(),
            });
        solver.solver.gather_rows(gathers.collect(), context)?;
        Ok(WarmStart { potentials: tensors.map(|tensor| Some((tensor, 0))), stage: None })
    }

    /// The gathers that put the caller's `record` in this level's order.
    pub fn gather_record<'g>(
        &self,
        record: View<'g>,
        is_divergence: bool,
        out: Output<'g>,
    ) -> Vec<RowGather<'g>> {
        let shape = self.clouds.each_ref().map(|cloud| cloud.target_indices.rows()).into();
        let indices = self.clouds.each_ref().map(|cloud| cloud.source_indices);
        permute_record(record, RecordLayout { shape, is_divergence }, indices, out)
    }

    /// The gathers that put this level's `record` in the caller's order.
    pub fn scatter_record<'g>(
        &self,
        record: View<'g>,
        is_divergence: bool,
        out: Output<'g>,
    ) -> Vec<RowGather<'g>> {
        let shape = self.clouds.each_ref().map(|cloud| cloud.points.rows()).into();
        let indices = self.clouds.each_ref().map(|cloud| cloud.target_indices);
        permute_record(record, RecordLayout { shape, is_divergence }, indices, out)
    }
}

/// Copies the summaries, and gathers each potential with the `indices` of its point cloud.
fn permute_record<'g>(
    record: View<'g>,
    layout: RecordLayout,
    indices: [View<'g>; 2],
    mut out: Output<'g>,
) -> Vec<RowGather<'g>> {
    let summary_len = layout.get_potential_ranges(0)[0].start;
    let mut gathers = vec![RowGather {
        source: record.slice_rows(0..summary_len),
        indices: None,
        out: out.split_off_front(summary_len),
    }];
    for (term, sides) in [[0, 1], [0, 0], [1, 1]].into_iter().enumerate().take(layout.count_terms()) {
        for (range, side) in layout.get_potential_ranges(term).into_iter().zip(sides) {
            let out = out.split_off_front(indices[side].rows());
            gathers.push(RowGather { source: record.slice_rows(range), indices: Some(indices[side]), out });
        }
    }
    gathers
}
