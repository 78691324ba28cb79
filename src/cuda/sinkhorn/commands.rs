//! The mirrors of `kernels/sinkhorn/solver/commands.cuh`, and their conversion from and to the host's commands.

use crate::backend::sinkhorn::{self as host, HISTORY_LEN, ScalarId, VectorId};
use crate::cuda::driver::DevicePtr;
use crate::cuda::mirror::TypeLayout;

pub(super) const MAX_COMMANDS: usize = 2 * HISTORY_LEN + 8;

pub(in crate::cuda) const COMMAND_LAYOUTS: &[TypeLayout] = &[
    Opcode::LAYOUT,
    Command::LAYOUT,
    SemiDualRequest::LAYOUT,
    CommandList::LAYOUT,
    CostStatistics::LAYOUT,
    SemiDualStats::LAYOUT,
    CommandResults::LAYOUT,
];

mirror_enum! {
    pub(super) enum Opcode {
        Axpby,
        Multiply,
        AddScalar,
        Dot,
        MaxAbs,
        InitializePotential,
        EvaluateSemiDual,
        ComputeCostStatistics,
        ComputeTransportCost,
    }
}

mirror_struct! {
    pub(super) struct Command {
        pub opcode: Opcode,
        pub scalar_index: usize,
        pub y: DevicePtr,
        pub x: DevicePtr,
        pub alpha: f64,
        pub beta: f64,
    }
}

mirror_struct! {
    pub(super) struct SemiDualRequest {
        pub potential: DevicePtr,
        pub gradient: DevicePtr,
        pub preconditioner: DevicePtr,
        pub direct_update: DevicePtr,
        pub eps: f64,
        pub accuracy: f64,
        pub negligible_mass: f64,
        pub curvature: usize,
        pub use_f64: usize,
        pub unscaled_rows: usize,
    }
}

mirror_struct! {
    pub(super) struct CommandList {
        pub commands: [Command; MAX_COMMANDS],
        pub len: usize,
        pub request: SemiDualRequest,
    }
}

mirror_struct! {
    pub(super) struct SemiDualStats {
        pub row_value: f64,
        pub column_value: f64,
        pub error: f64,
        pub truncation: f64,
        pub rounding: f64,
        pub is_f64: usize,
    }
}

mirror_struct! {
    pub(super) struct CommandResults {
        pub scalars: [f64; 2 + HISTORY_LEN],
        pub cost_statistics: CostStatistics,
        pub stats: SemiDualStats,
        pub transport_cost: f64,
    }
}

mirror_struct! {
    pub(super) struct CostStatistics { pub mean: f64, pub deviation: f64, pub interaction: f64 }
}

pub(super) fn get_scalar_index(id: ScalarId) -> usize {
    match id {
        ScalarId::Slope => 0,
        ScalarId::DirectionNorm => 1,
        ScalarId::HistoryProduct(index) => 2 + index,
    }
}

/// The device memory that the host's commands refer to.
#[derive(Clone, Copy)]
pub(super) struct VectorAddresses {
    pub first: DevicePtr,
    pub len: usize,
    pub softmins: DevicePtr,
}

impl VectorAddresses {
    pub fn get_address(self, id: VectorId) -> DevicePtr {
        self.first + id * self.len * size_of::<f64>()
    }
}

impl CommandList {
    /// Appends the device's part of `command`. `upload` is the device copy of the values of an upload.
    pub fn push(&mut self, command: host::Command<'_>, vectors: VectorAddresses, upload: DevicePtr) {
        let address = |id| vectors.get_address(id);
        let build = |opcode| Command { opcode, ..Command::default() };
        let build_copy = |y, x| Command { y: address(y), x, alpha: 1.0, ..build(Opcode::Axpby) };
        self.commands[self.len] = match command {
            host::Command::Download(_) => return,
            host::Command::Upload(y, _) => build_copy(y, upload),
            host::Command::CopyRowSoftmins(y) => build_copy(y, vectors.softmins),
            host::Command::Axpby { alpha, x, beta, y } => {
                Command { alpha, beta, ..build_copy(y, address(x)) }
            }
            host::Command::Multiply { x, y } => {
                Command { x: address(x), y: address(y), ..build(Opcode::Multiply) }
            }
            host::Command::AddScalar { value, y } => {
                Command { alpha: value, y: address(y), ..build(Opcode::AddScalar) }
            }
            host::Command::Dot { x, y, out } => Command {
                x: address(x),
                y: address(y),
                scalar_index: get_scalar_index(out),
                ..build(Opcode::Dot)
            },
            host::Command::MaxAbs { x, out } => {
                Command { y: address(x), scalar_index: get_scalar_index(out), ..build(Opcode::MaxAbs) }
            }
            host::Command::InitializePotential(y) => {
                Command { y: address(y), ..build(Opcode::InitializePotential) }
            }
            host::Command::ComputeCostStatistics { .. } => build(Opcode::ComputeCostStatistics),
            host::Command::ReadIterate { .. } => build(Opcode::ComputeTransportCost),
            host::Command::EvaluateSemiDual(request) => {
                let [preconditioner, direct_update] = request.update.map_or_default(|ids| ids.map(address));
                self.request = SemiDualRequest {
                    potential: address(request.potential),
                    gradient: address(request.gradient),
                    preconditioner,
                    direct_update,
                    eps: request.eps,
                    accuracy: request.accuracy,
                    negligible_mass: request.negligible_mass,
                    curvature: request.curvature.into(),
                    use_f64: request.use_f64.into(),
                    unscaled_rows: request.unscaled_rows.into(),
                };
                build(Opcode::EvaluateSemiDual)
            }
        };
        self.len += 1;
    }
}

impl CommandResults {
    pub fn get_cost_statistics(&self) -> host::CostStatistics {
        let CostStatistics { mean, deviation, interaction } = self.cost_statistics;
        host::CostStatistics { mean, deviation, interaction }
    }

    pub fn get_stats(&self) -> host::SemiDualStats {
        let SemiDualStats { row_value, column_value, error, truncation, rounding, is_f64 } = self.stats;
        host::SemiDualStats { row_value, column_value, error, truncation, rounding, is_f64: is_f64 != 0 }
    }
}
