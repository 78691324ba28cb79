//! The interfaces between the Sinkhorn solver and a device.
//!
//! | Interface | Role |
//! |---|---|
//! | [`Controller`] | Chooses the [`Command`]s of each iteration from the scalars of the previous one |
//! | [`LoadedProblem`] | Executes commands on the vectors and costs that a device holds |
//! | [`CostOperator`] | The part of that which depends on the geometry, for a backend with host vectors |
//! | [`DeviceSolver`] | Whole solves and their gradients, on a device that runs the controller itself |
//! | [`ScalingSolver`] | Matrix scaling on a stored kernel, for fixed iterations and for tiny problems |
//! | [`SpatialKernels`] | The sorted point clouds and coarse levels of a multiscale solve, on such a device |
//! | [`LoadedPlan`], [`PlanOperator`] | Reductions and products of a solved plan |
//! | [`MarginalPenalty`] | The constraint or penalty on one marginal |

mod commands;
mod controller;
mod cost_operator;
mod device_solver;
mod lbfgs;
mod marginals;
mod plan;
mod problem;
mod record;
mod scaling;
mod semi_dual;
mod settings;
mod spatial_order;
mod unfused;
mod vectors;

#[cfg(feature = "cuda")]
pub(crate) use commands::HISTORY_LEN;
#[cfg(any(test, feature = "cuda"))]
pub(crate) use commands::ScalarId;
pub(crate) use commands::{Command, CommandResults, LoadedProblem};
pub(crate) use controller::{
    Controller, ControllerConfig, Event, Initialization, MAX_WARM_START_ERROR, Refinement, STAGE_RATIO,
};
pub(crate) use cost_operator::{CostOperator, HostProblem};
pub(crate) use device_solver::{
    Accuracy, DeviceProblem, DeviceSolver, GradientOutputs, LevelHints, SolveOutputs,
};
pub(crate) use marginals::{Gauge, MarginalPenalty, MarginalTotals};
pub(crate) use plan::{Axis, ImplicitPlan, LoadedPlan, PlanOperator, PlanReduction};
pub(crate) use problem::{
    CostStatistics, MAX_TRUNCATION_DIMENSION, ProblemDescriptor, build_cost_range_error,
};
pub(crate) use record::{LossSummary, RecordLayout, SolveStatus, TermSummary};
pub(crate) use scaling::{
    MAX_LANE_ENTRIES, ScaledIterate, ScalingProblem, ScalingSolver, can_scale_to_tolerance,
};
pub(crate) use semi_dual::*;
pub(crate) use settings::{Eps, IterationLimit, Settings};
#[cfg(feature = "cuda")]
pub(crate) use spatial_order::SpatialKernels;
pub(crate) use spatial_order::{
    CellMerge, CloudSummary, DUPLICATE_DEPTH, OrderedCloud, RowGather, SortedClouds,
};
pub(crate) use unfused::{LogPlan, LogSumExpKernel, UnfusedOperator};
pub(crate) use vectors::{HostVectors, Vectors};
