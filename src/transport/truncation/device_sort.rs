//! The spatial order of a plan's points, from a device that sorts them and truncates its own passes.

use super::groups::PointGroups;
use crate::array::allocate_zeroed;
use crate::backend::Context;
use crate::backend::sinkhorn::{
    CellMerge, CloudSummary, DUPLICATE_DEPTH, DeviceSolver, OrderedCloud, RowGather,
};
use crate::error::Result;
use crate::geometry::PointClouds;
use crate::runtime::Runtime;

/// The distinct points of both sides, in spatial order and in device memory, and the caller's points that each
/// represents. It waits twice, and downloads one index for each point.
pub(super) fn sort_distinct_points(
    solver: &dyn DeviceSolver,
    clouds: PointClouds<'_>,
    runtime: &Runtime<'_>,
) -> Result<([OrderedCloud; 2], [PointGroups; 2])> {
    let context = Context { deferred: false, ..runtime.context() };
    let sorted = solver.sort_clouds(clouds, [None, None], context)?;
    let summaries = runtime.copy_to_host(sorted.summaries)?;
    let mut distinct = sorted.clouds.clone();
    for (side, cloud) in distinct.iter_mut().enumerate() {
        let summary: CloudSummary = bytemuck::cast_slice(summaries.row(side))[0];
        let cell_count = summary.cell_counts[DUPLICATE_DEPTH] as usize;
        if cell_count < cloud.points.rows() {
            let merge = CellMerge { side, depth: DUPLICATE_DEPTH, cell_count, weight_scale: 1.0 };
            *cloud = solver.merge_cells(&sorted, merge, context)?;
        }
    }

    let allocate_indices = |len| allocate_zeroed::<f64>(len, 1, "the order of the points");
    let mut indices = [allocate_indices(clouds.x.rows())?, allocate_indices(clouds.y.rows())?];
    let downloads = distinct.iter().zip(&mut indices).map(|(cloud, out)| RowGather {
        source: cloud.target_indices,
        indices: None,
        out: out.as_mut_slice().into(),
    });
    solver.gather_rows(downloads.collect(), context)?;
    let groups = [0, 1].map(|side| {
        let group_indices: Vec<u32> = indices[side].iter().map(|&group| group as u32).collect();
        let mut representatives = vec![0; distinct[side].points.rows()];
        group_indices.iter().enumerate().for_each(|(i, &group)| representatives[group as usize] = i);
        PointGroups { group_indices, representatives }
    });
    Ok((distinct, groups))
}
