//! The solver's options.

use crate::array::Dtype;
use crate::error::{Error, Result};

/// Below this `tol`, f32 sums are too coarse, and the solve starts in f64.
const MIN_F32_TOLERANCE: f64 = 2e-5;

/// The regularisation as the caller gave it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Eps {
    Absolute(f64),
    /// A fraction of the cost's standard deviation, without outliers.
    Relative(f64),
}

impl Eps {
    pub fn is_relative(self) -> bool {
        matches!(self, Self::Relative(_))
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum IterationLimit {
    AtMost(usize),
    Exactly(usize),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub eps: Eps,
    pub tol: f64,
    pub limit: IterationLimit,
    /// Whether fixed iterations start from the plan of `g = 0`, as a warm start would, and not from the kernel.
    pub starts_from_zero: bool,
}

impl Settings {
    pub fn has_fixed_iterations(&self) -> bool {
        matches!(self.limit, IterationLimit::Exactly(_))
    }

    /// The precision in which a solve starts, for inputs of `dtype`.
    pub fn get_initial_precision(&self, dtype: Dtype) -> Dtype {
        if self.tol < MIN_F32_TOLERANCE { Dtype::F64 } else { dtype }
    }

    pub fn validate(&self) -> Result<()> {
        let eps = match self.eps {
            Eps::Absolute(eps) => ("eps", eps),
            Eps::Relative(fraction) => ("relative_eps", fraction),
        };
        for (name, value) in [eps, ("tol", self.tol)] {
            Error::check_positive(name, value)?;
        }
        match self.limit {
            IterationLimit::AtMost(0) => Err(Error::invalid("max_iterations", "must be at least 1")),
            IterationLimit::Exactly(0) => Err(Error::invalid("fixed_iterations", "must be at least 1")),
            _ => Ok(()),
        }
    }
}
