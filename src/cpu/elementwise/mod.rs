//! Element-wise kernels: fused maps with broadcasting and reduction, the optimiser step, level-1 vector operations, and
//! the passes of `wdwd`.

mod formula;
mod input;
mod map;
mod optimizer;
mod vectors;
mod wdwd;

pub(super) use map::run_map;
pub(super) use optimizer::step_optimizer;
pub(super) use vectors::{
    add_assign, axpby, compute_magnitude_stats, compute_max_abs, compute_weighted_softmin, dot,
    is_all_finite, iter_vector_offsets, log2_sum_exp2, multiply,
};
pub(super) use wdwd::solve_wdwd;
