//! Whole solves and their gradients on a device that runs the controller itself.

use super::marginals::MarginalPenalty;
use super::record::{RecordLayout, SolveStatus};
use super::settings::Settings;
use super::spatial_order::SpatialKernels;
use crate::array::{Operand, Output, View};
use crate::backend::{Context, Finiteness};
use crate::error::Result;
use crate::geometry::Geometry;

/// A problem as the caller gave it, in host or device memory. Shapes and penalties are validated; entries are not.
#[derive(Clone, Copy)]
pub(crate) struct DeviceProblem<'a> {
    pub geometry: Geometry<'a>,
    /// Columns. `None` is uniform. Half-precision weights are equalised as by `WeightTotal::equalize`.
    pub weights: [Option<Operand<'a>>; 2],
    pub penalties: [MarginalPenalty; 2],
    /// `f` and `g`, as columns.
    pub warm_start: Option<[View<'a>; 2]>,
    pub is_divergence: bool,
    /// An absolute `eps` that overrides that of the settings.
    pub eps: Option<f64>,
    /// If duplicate rows have been merged, a column with the number of positive weights that each row represents.
    pub row_counts: Option<View<'a>>,
    pub level: LevelHints,
    pub accuracy: Accuracy,
}

impl DeviceProblem<'_> {
    pub fn get_record_layout(&self) -> RecordLayout {
        RecordLayout { shape: self.geometry.shape(), is_divergence: self.is_divergence }
    }
}

/// The results that a solve must resolve, beyond its marginals.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Accuracy {
    /// Whether `transport_cost` must be accurate, and with it `value` and its gradients.
    pub transport_cost: bool,
    /// The magnitude of a divergence that has this value as a term; infinite until it is known.
    pub divergence: Option<f64>,
    /// Set if the divergence is far below `eps`, and the solve starts from the potentials of the symmetric terms.
    pub is_perturbation: bool,
}

impl Default for Accuracy {
    fn default() -> Self {
        Self { transport_cost: true, divergence: None, is_perturbation: false }
    }
}

/// What a multiscale solve knows about one of its levels.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct LevelHints {
    /// See [`ProblemDescriptor::is_ordered`](super::ProblemDescriptor::is_ordered).
    pub is_ordered: bool,
    /// Set if the warm start needs no validation: the annealing stages that remain after its own.
    pub initial_stage: Option<i32>,
}

/// The outputs of [`DeviceSolver::solve_problems`], in host or device memory.
pub(crate) struct SolveOutputs<'a> {
    /// Each problem's [record](RecordLayout), one after another, in f64.
    pub records: Output<'a>,
    /// Each problem's [`LossSummary::value`](super::LossSummary::value).
    pub values: Option<Output<'a>>,
}

/// The gradients to write. Each holds that of every problem, one after another, in row-major order.
#[derive(Default)]
pub(crate) struct GradientOutputs<'a> {
    /// In `x` and `y`. For a cost matrix, the first is the plan.
    pub geometry: [Option<Output<'a>>; 2],
    /// In `a` and `b`.
    pub weights: [Option<Output<'a>>; 2],
}

pub(crate) trait DeviceSolver: SpatialKernels {
    /// Solves the problems in shared launches, and returns their statuses.
    ///
    /// It returns `None` without waiting for the device if every output is in device memory, and the iterations are
    /// fixed, the call is deferred, or the stream is being captured. A failed problem's value is then NaN.
    fn solve_problems(
        &self,
        problems: &[DeviceProblem<'_>],
        settings: Settings,
        outputs: SolveOutputs<'_>,
        context: Context<'_>,
    ) -> Result<Option<Vec<SolveStatus>>>;

    /// Writes the gradients of the values in `records`, each times its element of the column `grad_output`, or else 1.
    ///
    /// It does not wait for the device if every output is in device memory. A failed problem's gradients are NaN, and
    /// NaN or infinity in `grad_output` propagates.
    fn compute_gradients(
        &self,
        problems: &[DeviceProblem<'_>],
        records: View<'_>,
        grad_output: Option<View<'_>>,
        outputs: GradientOutputs<'_>,
        context: Context<'_>,
    ) -> Result<()>;

    /// Writes the row-major plan of a problem that is not a divergence, and waits as [`Self::compute_gradients`] does.
    fn write_plan(
        &self,
        problem: &DeviceProblem<'_>,
        record: View<'_>,
        out: Output<'_>,
        context: Context<'_>,
    ) -> Result<()>;

    /// Writes one problem's gradients in `x` and `y`, with one wait, and returns whether they are finite.
    ///
    /// `softmins` has the layout of the record's potentials. Each pass over a term writes the softmins of its rows there,
    /// which give the plan's marginal. They are NaN if an input is invalid.
    fn compute_gradients_and_softmins(
        &self,
        problem: &DeviceProblem<'_>,
        record: &[f64],
        outputs: [Option<Output<'_>>; 2],
        softmins: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness>;
}
