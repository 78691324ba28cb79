//! The CPU's Sinkhorn kernels: the fused evaluation of the semi-dual, and the reductions of a solved plan.
//!
//! All of them work on blocks of rows of *scores*, the base-2 logits `bias[j] - softmax_scale_log2 · C[i][j]` with
//! `softmax_scale_log2 = log2(e) / eps`. A *segment* is one SIMD vector of consecutive columns. Columns are sorted
//! spatially and padded to `padded_cols`, so that at a small `eps` a row's mass lies in few segments, and the others
//! can be truncated with a bound on their total (Schmitzer, 2019).
//!
//! | Layer | Modules |
//! |---|---|
//! | Entry points | [`operator`], [`plan`], [`statistics`] |
//! | Reductions of a plan | [`plan_cost`], [`plan_products`], [`plan_segments`], [`plan_wide`] |
//! | One evaluation | [`evaluator`], [`storage`], [`column_scaling`], [`pass`], [`accumulator`], [`column_update`] |
//! | Passes over the kernel | [`dense`], [`low_dimension`], [`sparse`], [`narrow`], [`clustered`] |
//! | Storage formats | [`candidates`], [`segment_matrix`], [`quantisation`] |
//! | Scores and bounds | [`cost_tiles`], [`scores`], [`point_cloud`], [`row_ops`], [`truncation`] |

mod accumulator;
mod candidates;
mod clustered;
mod column_scaling;
mod column_update;
mod cost_tiles;
mod dense;
mod evaluator;
mod low_dimension;
mod narrow;
mod operator;
mod pass;
mod plan;
mod plan_cost;
mod plan_products;
mod plan_segments;
mod plan_wide;
mod point_cloud;
mod quantisation;
mod row_ops;
mod scores;
mod segment_matrix;
mod sparse;
mod statistics;
mod storage;
mod truncation;
mod vectors;

pub(crate) use operator::FusedOperator;
pub(crate) use plan::{ClusterVisitor, CpuPlan, visit_row_clusters};

use super::context::CpuContext;
use super::simd::{Simd, Vector};
use crate::error::Result;
use crate::geometry::{Geometry, spatial_order};

/// The permutation of the columns: spatial order for unsorted points, unless they fill too few segments to gain from
/// it. That takes more segments in a higher dimension.
fn compute_column_order<I: Simd>(
    geometry: Geometry<'_>,
    is_ordered: bool,
    cpu: CpuContext<'_>,
) -> Result<Vec<usize>> {
    match geometry {
        Geometry::Points { y, .. } if !is_ordered && y.rows() > I::F32::LANES * y.cols().clamp(16, 40) => {
            spatial_order::compute_order(y, I::F32::LANES, cpu.context.observer)
        }
        _ => Ok((0..geometry.shape().1).collect()),
    }
}

/// `len` rounded up to a whole number of panels, in both f32 and f64.
fn pad_len<I: Simd>(len: usize) -> usize {
    len.next_multiple_of(2 * I::F32::LANES)
}

/// `values` in the given order, padded with `padding`.
fn permute_and_pad<I: Simd>(values: &[f64], order: &[usize], padding: f64) -> Vec<f64> {
    let mut out = Vec::with_capacity(pad_len::<I>(order.len()));
    out.extend(order.iter().map(|&j| values[j]));
    out.resize(pad_len::<I>(order.len()), padding);
    out
}
