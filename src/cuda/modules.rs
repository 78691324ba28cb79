//! The kernels' source files, and the variants in which each is compiled.

use super::cost_tile::{CostKernelKind, CostTiling};
use super::driver::ErrorFlags;
use super::mirror::TypeLayout;
use super::{conditional, elementwise, matmul, matrix, panel, points, signs, sinkhorn, team, top_k, wdwd};
use crate::array::{Dtype, Precision};
use crate::backend::sinkhorn::MAX_LOG_MASS_RATIO;
use crate::geometry::{MAX_COORDINATE, MAX_COST};

#[derive(Clone, Copy)]
pub(super) struct SourceFile {
    /// Relative to `kernels/`, as `#include` names it.
    pub path: &'static str,
    text: &'static str,
    /// The mirrors of the types that the file defines.
    layouts: &'static [TypeLayout],
}

impl SourceFile {
    /// The file's text, followed by its layout assertions.
    pub fn generate_source(&self) -> String {
        self.text.to_owned() + &self.layouts.iter().map(TypeLayout::format_assertions).collect::<String>()
    }
}

macro_rules! include_source {
    ($path:literal, $layouts:expr) => {
        SourceFile { path: $path, text: include_str!(concat!("../../kernels/", $path)), layouts: $layouts }
    };
}

pub(super) const HEADERS: &[SourceFile] = &[
    include_source!("common/ptx.cuh", &[]),
    include_source!("common/ptx_sm75.cuh", &[]),
    include_source!("common/ptx_sm80.cuh", &[]),
    include_source!("common/ptx_sm90.cuh", &[]),
    include_source!("common/base.cuh", &[ErrorFlags::LAYOUT]),
    include_source!("common/lambert.cuh", &[]),
    include_source!("common/matrix.cuh", matrix::LAYOUTS),
    include_source!("common/point_extent.cuh", &[points::PointExtent::LAYOUT]),
    include_source!("common/thread_group.cuh", &[]),
    include_source!("gemm/direct.cuh", &[]),
    include_source!("gemm/epilogue.cuh", matmul::EPILOGUE_LAYOUTS),
    include_source!("gemm/formats.cuh", &[]),
    include_source!("gemm/mainloop_sm80.cuh", &[]),
    include_source!("ops/conditional_softmax.cuh", conditional::LAYOUTS),
    include_source!("ops/conditional_tile.cuh", conditional::TILE_LAYOUTS),
    include_source!("gemm/mainloop_sm90.cuh", &[]),
    include_source!("sinkhorn/cost_tile.cuh", super::cost_tile::LAYOUTS),
    include_source!("common/team.cuh", &[team::TeamArgs::LAYOUT]),
    include_source!("common/partition.cuh", &[]),
    include_source!("sinkhorn/points.cuh", points::CLOUD_LAYOUTS),
    include_source!("sinkhorn/problem.cuh", sinkhorn::PROBLEM_LAYOUTS),
    include_source!("sinkhorn/record.cuh", sinkhorn::RECORD_LAYOUTS),
    include_source!("sinkhorn/load.cuh", &[]),
    include_source!("sinkhorn/truncation.cuh", &[]),
    include_source!("sinkhorn/pass.cuh", &[]),
    include_source!("sinkhorn/plan_job.cuh", sinkhorn::PLAN_JOB_LAYOUTS),
    include_source!("sinkhorn/plan_pass.cuh", &[]),
    include_source!("sinkhorn/plan_operands.cuh", &[]),
    include_source!("sinkhorn/plan_outputs.cuh", &[]),
    include_source!("sinkhorn/solver/commands.cuh", sinkhorn::COMMAND_LAYOUTS),
    include_source!("sinkhorn/solver/evaluator.cuh", &[]),
    include_source!("sinkhorn/solver/marginals.cuh", &[]),
    include_source!("sinkhorn/solver/lbfgs.cuh", &[]),
    include_source!("sinkhorn/solver/controller.cuh", &[]),
    include_source!("sinkhorn/solver/cost_scale.cuh", &[]),
    include_source!("sinkhorn/solver/connectivity.cuh", &[]),
    include_source!("sinkhorn/solver/accuracy.cuh", sinkhorn::ACCURACY_LAYOUTS),
    include_source!("sinkhorn/solver/solution.cuh", &[]),
    include_source!("sinkhorn/solver/divergence.cuh", &[]),
];

/// One variant of a `.cu` file: the unit of compilation and loading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Module {
    Points,
    SpatialOrder,
    Matmul(Precision),
    Elementwise(Dtype),
    ConditionalDense(Dtype),
    ConditionalLists(Dtype),
    Labels,
    Wdwd,
    TopK(Dtype),
    Signs(Dtype),
    Solver(CostTiling),
    #[cfg(test)]
    ReplayController,
    Plan(CostTiling),
    Panel(CostTiling),
}

impl Module {
    pub fn get_source_file(self) -> SourceFile {
        match self {
            Self::Matmul(_) => include_source!("gemm/matmul.cu", matmul::LAYOUTS),
            Self::SpatialOrder => {
                include_source!("sinkhorn/spatial_order.cu", sinkhorn::SPATIAL_ORDER_LAYOUTS)
            }
            Self::Points => include_source!("sinkhorn/points.cu", points::LAYOUTS),
            Self::Solver(_) => include_source!("sinkhorn/solver/solver.cu", sinkhorn::SOLVER_LAYOUTS),
            #[cfg(test)]
            Self::ReplayController => {
                include_source!("sinkhorn/solver/replay_controller.cu", sinkhorn::tests::REPLAY_LAYOUTS)
            }
            Self::Plan(_) => include_source!("sinkhorn/plan.cu", sinkhorn::PLAN_LAYOUTS),
            Self::Panel(_) => include_source!("sinkhorn/panel.cu", panel::LAYOUTS),
            Self::Elementwise(_) => include_source!("ops/elementwise.cu", elementwise::LAYOUTS),
            Self::ConditionalDense(_) => {
                include_source!("ops/conditional_dense.cu", conditional::DENSE_LAYOUTS)
            }
            Self::ConditionalLists(_) => {
                include_source!("ops/conditional_lists.cu", conditional::LIST_LAYOUTS)
            }
            Self::Labels => include_source!("ops/labels.cu", conditional::LABEL_LAYOUTS),
            Self::Wdwd => include_source!("ops/wdwd.cu", wdwd::LAYOUTS),
            Self::TopK(_) => include_source!("ops/top_k.cu", top_k::LAYOUTS),
            Self::Signs(_) => include_source!("ops/signs.cu", signs::LAYOUTS),
        }
    }

    /// The `NAME=value` macro definitions that select the variant.
    pub fn list_defines(self) -> Vec<String> {
        let define_real = |dtype| format!("REAL={}", if dtype == Dtype::F32 { "float" } else { "double" });
        let define_tiling = |CostTiling { dtype, kind }| {
            let kind = match kind {
                CostKernelKind::TensorCore => "TENSOR_CORE",
                CostKernelKind::Simt => "SIMT",
                CostKernelKind::CostMatrix => "COST_MATRIX",
            };
            vec![define_real(dtype), format!("COST_KERNEL={kind}")]
        };
        match self {
            Self::Points | Self::SpatialOrder => vec![format!("MAX_COORDINATE={MAX_COORDINATE:e}")],
            Self::Matmul(precision) => {
                let format = match precision {
                    Precision::F32 => "SPLIT_TF32",
                    Precision::Tf32 => "PLAIN_TF32",
                    Precision::Bf16 => "PLAIN_BF16",
                    Precision::F16 => "PLAIN_F16",
                    Precision::F64 => "PLAIN_F64",
                };
                vec![format!("FORMAT={format}")]
            }
            Self::Elementwise(dtype)
            | Self::ConditionalDense(dtype)
            | Self::ConditionalLists(dtype)
            | Self::TopK(dtype)
            | Self::Signs(dtype) => vec![define_real(dtype)],
            Self::Labels => Vec::new(),
            Self::Wdwd => vec![define_real(Dtype::F64)],
            #[cfg(test)]
            Self::ReplayController => Vec::new(),
            Self::Solver(tiling) | Self::Plan(tiling) => {
                let limits = [
                    format!("MAX_COORDINATE={MAX_COORDINATE:e}"),
                    format!("MAX_COST={MAX_COST:e}"),
                    format!("MAX_LOG_MASS_RATIO={MAX_LOG_MASS_RATIO:e}"),
                ];
                define_tiling(tiling).into_iter().chain(limits).collect()
            }
            Self::Panel(tiling) => define_tiling(tiling),
        }
    }

    #[cfg(test)]
    pub fn list_all() -> Vec<Self> {
        let mut modules = vec![Self::Points, Self::SpatialOrder, Self::Labels, Self::Wdwd];
        modules.extend(Precision::ALL.map(Self::Matmul));
        for dtype in [Dtype::F32, Dtype::F64] {
            modules.extend(
                [Self::Elementwise, Self::ConditionalDense, Self::ConditionalLists, Self::TopK, Self::Signs]
                    .map(|module| module(dtype)),
            );
            for kind in [CostKernelKind::TensorCore, CostKernelKind::Simt, CostKernelKind::CostMatrix] {
                modules.extend(
                    [Self::Solver, Self::Plan, Self::Panel].map(|module| module(CostTiling { dtype, kind })),
                );
            }
        }
        modules
    }
}
