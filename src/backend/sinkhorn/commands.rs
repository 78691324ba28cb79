//! The commands that a device executes on a loaded problem, and their results.

use super::problem::CostStatistics;
use super::semi_dual::{Iterate, SemiDualRequest, SemiDualStats, VectorId};
use crate::error::{Error, Result};

/// The curvature pairs that L-BFGS keeps. More save few iterations, and each costs four passes over a vector.
pub(crate) const HISTORY_LEN: usize = 6;

/// One operation on one problem. The vector arguments of a command that writes a vector must differ.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Command<'a> {
    /// Sets [`CommandResults::cost_statistics`], with a matrix's finite entries clamped to
    /// [`MAX_COST`](crate::geometry::MAX_COST) in magnitude. Unless `exact`, a small sample is enough.
    ComputeCostStatistics { exact: bool },
    /// If the cost is a squared distance, writes the potential of the map that translates and scales one point cloud
    /// onto the other. Otherwise it does nothing.
    InitializePotential(VectorId),
    /// Copies from the host.
    Upload(VectorId, &'a [f64]),
    /// Sets [`CommandResults::vector`].
    Download(VectorId),
    /// Sets [`CommandResults::stats`].
    EvaluateSemiDual(SemiDualRequest),
    /// Copies the row softmins of the last evaluation. The problem must be square.
    CopyRowSoftmins(VectorId),
    /// `y = alpha · x + beta · y`. With `beta = 0`, `y` is not read.
    Axpby { alpha: f64, x: VectorId, beta: f64, y: VectorId },
    /// `y *= x`, element by element.
    Multiply { x: VectorId, y: VectorId },
    /// `y += value` in every element.
    AddScalar { value: f64, y: VectorId },
    /// `out = x · y`.
    Dot { x: VectorId, y: VectorId, out: ScalarId },
    /// `out = max |x|`.
    MaxAbs { x: VectorId, out: ScalarId },
    /// Sets [`CommandResults::iterate`] from the last evaluation, which used these vectors. More may follow.
    ReadIterate { potential: VectorId, gradient: VectorId },
}

impl Command<'_> {
    /// `y = alpha · x`.
    pub fn assign_scaled(y: VectorId, alpha: f64, x: VectorId) -> Self {
        Self::Axpby { alpha, x, beta: 0.0, y }
    }

    /// `y += alpha · x`.
    pub fn add_scaled(y: VectorId, alpha: f64, x: VectorId) -> Self {
        Self::Axpby { alpha, x, beta: 1.0, y }
    }
}

/// A field of [`Scalars`].
#[derive(Debug, Clone, Copy)]
pub(crate) enum ScalarId {
    Slope,
    DirectionNorm,
    HistoryProduct(usize),
}

/// The results of vector reductions. Each field keeps its value until a command writes it again.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Scalars {
    /// The dot product of the search direction and a gradient.
    pub slope: f64,
    /// The largest magnitude in the search direction.
    pub direction_norm: f64,
    /// A dot product for each L-BFGS pair, oldest first.
    pub history_products: [f64; HISTORY_LEN],
}

impl Scalars {
    pub fn set(&mut self, id: ScalarId, value: f64) {
        match id {
            ScalarId::Slope => self.slope = value,
            ScalarId::DirectionNorm => self.direction_norm = value,
            ScalarId::HistoryProduct(index) => self.history_products[index] = value,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct CommandResults {
    pub scalars: Scalars,
    pub vector: Vec<f64>,
    pub cost_statistics: CostStatistics,
    pub stats: SemiDualStats,
    pub iterate: Iterate,
}

/// The pending commands of one problem, and the results of the executed ones.
#[derive(Default)]
pub(crate) struct CommandList<'a> {
    pub commands: Vec<Command<'a>>,
    pub results: CommandResults,
    /// The error of the first command that failed. The rest were skipped.
    pub error: Option<Error>,
}

impl CommandList<'_> {
    /// Records `error`, and discards the pending commands.
    pub fn abort(&mut self, error: Error) {
        self.commands.clear();
        self.error = Some(error);
    }
}

/// Problems that are resident on a device.
pub(crate) trait LoadedBatch {
    /// Executes and clears each problem's commands. A problem without any is skipped.
    fn execute(&mut self, lists: &mut [CommandList<'_>]);
}

impl dyn LoadedBatch + '_ {
    /// Executes commands on a batch of one problem.
    pub fn execute_single(&mut self, commands: &[Command<'_>]) -> Result<CommandResults> {
        let mut lists = [CommandList { commands: commands.to_vec(), ..CommandList::default() }];
        self.execute(&mut lists);
        let [CommandList { results, error, .. }] = lists;
        error.map_or(Ok(results), Err)
    }
}
