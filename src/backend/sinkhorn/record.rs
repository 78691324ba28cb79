//! The layout of a solve's results as one array of f64, which can stay in device memory.
//!
//! A record is a [`LossSummary`], a [`TermSummary`] for each term, and then each term's `f` and `g`. The terms of a
//! divergence are xy, xx and yy; any other problem has only the first.

use std::ops::Range;

/// How a solve ended. A record holds it as an f64.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SolveStatus {
    /// The tolerance was met, or the fixed iterations were taken.
    Completed,
    IterationLimit,
    Stalled,
    /// The rounding error in f64 is too close to the tolerance.
    RoundingLimit,
    /// A weight, a total, a warm start, a point or a cost is invalid or out of range. The host finds out which.
    InvalidInput,
    /// `relative_eps` gives an `eps` that is not a normal number.
    EpsOutOfRange,
}

impl SolveStatus {
    /// Any number that is not a status gives [`Self::InvalidInput`].
    pub fn from_f64(code: f64) -> Self {
        [Self::Completed, Self::IterationLimit, Self::Stalled, Self::RoundingLimit, Self::EpsOutOfRange]
            .into_iter()
            .find(|&status| f64::from(status as u8) == code)
            .unwrap_or(Self::InvalidInput)
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct LossSummary {
    /// A [`SolveStatus`].
    pub status: f64,
    /// The index of the term that `status` describes.
    pub last_term: f64,
    /// The value, or the divergence. It is NaN unless the solve has completed.
    pub value: f64,
}

/// The scalars of a [`Solution`](crate::Solution).
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct TermSummary {
    pub value: f64,
    pub transport_cost: f64,
    pub marginal_error: f64,
    pub eps: f64,
    pub iterations: f64,
    /// 1 if the plan needs f64, and otherwise 0.
    pub needs_f64: f64,
    pub min_divergence: f64,
}

// SAFETY: both are `repr(C)`, and consist of f64 fields only.
unsafe impl bytemuck::Zeroable for LossSummary {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for LossSummary {}
// SAFETY: as above.
unsafe impl bytemuck::Zeroable for TermSummary {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for TermSummary {}

/// The ranges of a record's parts, in elements. Shapes and potentials are in the caller's orientation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecordLayout {
    pub shape: (usize, usize),
    pub is_divergence: bool,
}

impl RecordLayout {
    pub const LOSS_SUMMARY: Range<usize> = 0..size_of::<LossSummary>() / size_of::<f64>();

    pub fn count_terms(self) -> usize {
        if self.is_divergence { 3 } else { 1 }
    }

    pub fn get_summary_range(self, term: usize) -> Range<usize> {
        let len = size_of::<TermSummary>() / size_of::<f64>();
        let start = Self::LOSS_SUMMARY.end + term * len;
        start..start + len
    }

    /// The ranges of `f` and `g`.
    pub fn get_potential_ranges(self, term: usize) -> [Range<usize>; 2] {
        let (n, m) = self.shape;
        let (offset, f_len, g_len) = [(0, n, m), (n + m, n, n), (3 * n + m, m, m)][term];
        let start = self.get_summary_range(self.count_terms()).start + offset;
        [start..start + f_len, start + f_len..start + f_len + g_len]
    }

    pub fn count_elements(self) -> usize {
        self.get_potential_ranges(self.count_terms() - 1)[1].end
    }
}
