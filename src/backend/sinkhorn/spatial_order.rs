//! Point clouds in spatial order on a device, and their coarser levels.

use std::any::Any;
use std::sync::Arc;

use crate::array::{Operand, Output, View};
use crate::backend::Context;
use crate::error::Result;
use crate::geometry::PointClouds;

/// The depth whose cells are the runs of exact duplicates. A cell of a lower depth is a box with `2^-depth` of the root
/// cube's volume, down to the resolution of the sort keys.
pub(crate) const DUPLICATE_DEPTH: usize = 64;

/// What the host needs to know of a sorted point cloud to choose its levels.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct CloudSummary {
    /// The side of the root cube. Distant outliers lie outside it, and belong to the nearest cells.
    pub root_size: f64,
    /// NaN if a weight is negative.
    pub total_weight: f64,
    /// A weighted sum of the coordinates.
    pub checksum: f64,
    /// The number of cells of each depth that have points.
    pub cell_counts: [f64; DUPLICATE_DEPTH + 1],
}

// SAFETY: it is `repr(C)`, and consists of f64 fields only.
unsafe impl bytemuck::Zeroable for CloudSummary {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for CloudSummary {}

/// Points in spatial order. Its views are of device memory, and are valid while it lives.
#[derive(Clone)]
pub(crate) struct OrderedCloud {
    pub points: View<'static>,
    /// `None` is uniform.
    pub weights: Option<Operand<'static>>,
    /// If points have been merged, the number of positive weights that each represents.
    pub support_counts: Option<View<'static>>,
    /// For each of its points, the index of one of the caller's that it represents.
    pub source_indices: View<'static>,
    /// For each of the caller's points, the index of the one that represents it.
    pub target_indices: View<'static>,
    pub _memory: Arc<dyn Any>,
}

/// The result of [`SpatialKernels::sort_clouds`]. Weights keep their precision.
pub(crate) struct SortedClouds {
    pub clouds: [OrderedCloud; 2],
    /// A [`CloudSummary`] in each of two rows.
    pub summaries: View<'static>,
    /// The backend's record of where each cloud's cells start.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub cell_boundaries: [u64; 2],
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub is_cosine: bool,
}

/// The cells of one depth, of one of two [`SortedClouds`].
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct CellMerge {
    pub side: usize,
    pub depth: usize,
    /// From [`CloudSummary::cell_counts`].
    pub cell_count: usize,
    /// The factor of the merged weights.
    pub weight_scale: f64,
}

/// `out[i] = source[indices[i]]`, or a copy without `indices`. The indices are those of an [`OrderedCloud`].
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct RowGather<'a> {
    pub source: View<'a>,
    pub indices: Option<View<'a>>,
    pub out: Output<'a>,
}

/// No method waits for the device, except to write an output on the host. Invalid points and weights give invalid ones
/// in the sorted clouds and among their merged duplicates, for the solver to report.
pub(crate) trait SpatialKernels {
    /// Sorts both clouds, so that consecutive points are close. Each has fewer than 2³¹ points, in at most
    /// [`MAX_TRUNCATION_DIMENSION`](super::MAX_TRUNCATION_DIMENSION) dimensions. Equal clouds get the same order.
    fn sort_clouds(
        &self,
        clouds: PointClouds<'_>,
        weights: [Option<Operand<'_>>; 2],
        context: Context<'_>,
    ) -> Result<SortedClouds>;

    /// Replaces the points of each cell by their centre of mass, with the sum of their weights in f64.
    fn merge_cells(
        &self,
        sorted: &SortedClouds,
        merge: CellMerge,
        context: Context<'_>,
    ) -> Result<OrderedCloud>;

    fn gather_rows(&self, gathers: Vec<RowGather<'_>>, context: Context<'_>) -> Result<()>;
}
