//! The arguments of `kernels/sinkhorn/solver/solver.cu`, and the device memory of one solve.

use super::workspace::{ProblemDescriptor, Record, StagedProblem};
use crate::array::Dtype;
use crate::backend::sinkhorn::Controller;
use crate::cuda::cost_tile::CostTiling;
use crate::cuda::driver::{BumpAllocator, DevicePtr};
use crate::cuda::matrix::{Matrix, OutputBuffer};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::cuda::team::{STATE_BYTES, TeamArgs, TeamKernel};

pub(in crate::cuda) const ACCURACY_LAYOUTS: &[TypeLayout] = &[Accuracy::LAYOUT];
pub(in crate::cuda) const SOLVER_LAYOUTS: &[TypeLayout] = &[
    RunState::LAYOUT,
    IterationReport::LAYOUT,
    SolveProgress::LAYOUT,
    SolveDescriptor::LAYOUT,
    SolverArgs::LAYOUT,
];

/// `WARM_START` in `controller.cuh`.
pub(super) const WARM_START: i64 = -1;

mirror_enum! {
    pub(super) enum RunState { Running, NeedsF64, Finished }
}

mirror_struct! {
    pub(super) struct IterationReport { pub iterations: f64, pub eps: f64, pub target_eps: f64, pub marginal_error: f64 }
}

mirror_struct! {
    pub(super) struct SolveProgress {
        pub run_state: RunState,
        pub status: u64,
        pub report_count: usize,
        pub last_report: IterationReport,
    }
}

mirror_struct! {
    pub(super) struct Accuracy { transport_cost: usize, is_term: usize, is_perturbation: usize, divergence: f64 }
}

mirror_struct! {
    pub(super) struct SolveDescriptor {
        pub problem: ProblemDescriptor,
        pub warm_start: [Matrix; 2],
        pub row_counts: Matrix,
        pub eps: f64,
        pub relative_eps: f64,
        pub accuracy: Accuracy,
        pub initialization: i64,
        pub is_transposed: usize,
        pub record: Record,
        pub vectors: DevicePtr,
        pub softmins: DevicePtr,
        pub unscaled_weights: DevicePtr,
        pub saved_state: DevicePtr,
    }
}

mirror_struct! {
    pub(super) struct SolverArgs {
        pub team: TeamArgs,
        pub descriptors: DevicePtr,
        pub problem_count: usize,
        pub is_resumed: usize,
        pub tol: f64,
        pub machine_epsilon: f64,
        pub iteration_limit: usize,
        pub is_fixed: usize,
        pub starts_from_zero: usize,
        pub iteration_budget: usize,
        pub progress: DevicePtr,
        pub reports: DevicePtr,
        pub values: OutputBuffer,
        pub value_indices: DevicePtr,
        pub scratch: DevicePtr,
        pub scratch_len: usize,
        pub commands: DevicePtr,
        pub results: DevicePtr,
    }
}

pub(super) fn get_solver_kernel(tiling: CostTiling, architecture: i32) -> TeamKernel {
    let tile_bytes = tiling.get_shared_bytes(architecture);
    TeamKernel { module: Module::Solver(tiling), name: c"solve_problems", tile_bytes }
}

impl SolveDescriptor {
    /// Allocates the memory of a solve. The caller sets `eps`, the warm start, the row counts and the record.
    pub fn allocate(
        allocator: &mut BumpAllocator,
        staged: &StagedProblem<'_>,
        (tiling, team_size): (CostTiling, usize),
        is_transposed: bool,
    ) -> Self {
        let (problem, (n, m)) = (staged.problem, staged.problem.geometry.shape());
        let (row_count, column_count) = match problem.is_divergence {
            true => (n.max(m), n.max(m)),
            false if is_transposed => (m, n),
            false => (n, m),
        };
        let accuracy = problem.accuracy;
        Self {
            problem: staged.allocate_descriptor(allocator, (tiling, team_size)),
            accuracy: Accuracy {
                transport_cost: accuracy.transport_cost.into(),
                is_term: accuracy.divergence.is_some().into(),
                is_perturbation: accuracy.is_perturbation.into(),
                divergence: accuracy.divergence.unwrap_or(f64::INFINITY),
            },
            initialization: problem.level.initial_stage.map_or(WARM_START, i64::from),
            is_transposed: is_transposed.into(),
            vectors: allocator.allocate_vector(Controller::VECTOR_COUNT * column_count, Dtype::F64),
            softmins: allocator.allocate_vector(row_count, Dtype::F64),
            unscaled_weights: allocator.allocate_vector(row_count, Dtype::F64),
            saved_state: allocator.allocate_bytes(STATE_BYTES),
            ..Self::default()
        }
    }
}
