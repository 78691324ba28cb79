//! The description of one loss, and the checks that read none of its entries.

use crate::array::{Operand, View};
use crate::backend::sinkhorn::{Accuracy, DeviceProblem, LevelHints, MarginalPenalty};
use crate::error::{Error, Result};
use crate::geometry::{Cost, Geometry, PointClouds};
use crate::transport::divergence::get_point_clouds;
use crate::transport::problem::{Problem, check_length, check_penalty};

/// The value or the divergence of a transport problem, for [`Sinkhorn::solve_losses`](crate::Sinkhorn::solve_losses).
///
/// Unlike a [`Problem`], it takes its weights and its warm start as columns in host or device memory.
#[derive(Clone, Copy)]
pub struct Loss<'a>(pub(super) DeviceProblem<'a>);

impl std::fmt::Debug for Loss<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loss")
            .field("shape", &self.0.geometry.shape())
            .field("is_divergence", &self.0.is_divergence)
            .finish_non_exhaustive()
    }
}

impl<'a> Loss<'a> {
    /// The value of [`Problem::points`].
    pub fn points(x: impl Into<View<'a>>, y: impl Into<View<'a>>) -> Self {
        Self::new(Problem::points(x, y).geometry)
    }

    /// The value of [`Problem::matrix`].
    pub fn matrix(c: impl Into<View<'a>>) -> Self {
        Self::new(Geometry::from_matrix(c.into()))
    }

    fn new(geometry: Geometry<'a>) -> Self {
        Self(DeviceProblem {
            geometry,
            weights: [None; 2],
            penalties: [MarginalPenalty::Exact; 2],
            warm_start: None,
            is_divergence: false,
            eps: None,
            row_counts: None,
            level: LevelHints::default(),
            accuracy: Accuracy::default(),
        })
    }

    /// With `true`, the loss is the [divergence](crate::Sinkhorn::divergence), which needs point clouds.
    pub fn debias(self, is_divergence: bool) -> Self {
        Self(DeviceProblem { is_divergence, ..self.0 })
    }

    /// See [`Problem::cost`].
    pub fn cost(self, cost: Cost) -> Self {
        Self(DeviceProblem { geometry: Problem::new(self.0.geometry).cost(cost).geometry, ..self.0 })
    }

    /// See [`Problem::weights`]. Half-precision weights are [equalised](crate::WeightTotal::equalize).
    pub fn weights(self, a: Option<Operand<'a>>, b: Option<Operand<'a>>) -> Self {
        Self(DeviceProblem { weights: [a, b], ..self.0 })
    }

    /// See [`Problem::unbalanced`].
    pub fn unbalanced(self, rho_a: Option<f64>, rho_b: Option<f64>) -> Self {
        Self(DeviceProblem { penalties: [rho_a, rho_b].map(MarginalPenalty::from_rho), ..self.0 })
    }

    /// See [`Problem::warm_start`].
    pub fn warm_start(self, f: impl Into<View<'a>>, g: impl Into<View<'a>>) -> Self {
        Self(DeviceProblem { warm_start: Some([f.into(), g.into()]), ..self.0 })
    }

    /// The length of its record, which is linear in `n + m`.
    pub fn count_record_elements(&self) -> usize {
        self.0.get_record_layout().count_elements()
    }

    /// Whether every term [is small](Problem::is_small).
    pub fn is_small(&self) -> bool {
        let is_small = |geometry| Problem::new(geometry).is_small();
        let clouds = self.0.geometry.as_point_clouds().filter(|_| self.0.is_divergence);
        is_small(self.0.geometry)
            && clouds.is_none_or(|PointClouds { x, y, cost }| {
                [x, y].into_iter().all(|x| is_small(PointClouds { x, y: x, cost }.into()))
            })
    }

    /// The shapes of the gradients in `x`, `y`, `a` and `b`. A cost matrix has no `y`.
    pub(super) fn get_gradient_shapes(&self) -> [(usize, usize); 4] {
        let (n, m) = self.0.geometry.shape();
        let [x, y] = self
            .0
            .geometry
            .as_point_clouds()
            .map_or([(n, m), (0, 0)], |clouds| [clouds.x.shape(), clouds.y.shape()]);
        [x, y, (n, 1), (m, 1)]
    }

    pub(super) fn reads_device_memory(&self) -> bool {
        let DeviceProblem { geometry, weights, warm_start, .. } = &self.0;
        geometry.is_on_device()
            || weights.iter().flatten().any(Operand::is_on_device)
            || warm_start.iter().flatten().any(View::is_on_device)
    }

    /// Validates the shapes and the penalties.
    pub(in crate::transport) fn check_arguments(&self) -> Result<()> {
        let DeviceProblem { geometry, weights: [a, b], penalties: [row_penalty, column_penalty], .. } =
            self.0;
        geometry.check_shapes()?;
        if self.0.is_divergence {
            get_point_clouds(&Problem::new(geometry))?;
        }
        check_penalty("rho_a", row_penalty)?;
        check_penalty("rho_b", column_penalty)?;
        let (n, m) = geometry.shape();
        let [f, g] =
            self.0.warm_start.map_or([None; 2], |potentials| potentials.map(|view| Some(view.into())));
        for (name, column, len) in [("a", a, n), ("b", b, m), ("f", f, n), ("g", g, m)] {
            match column.map(|column| column.shape()) {
                Some((rows, 1)) => check_length(name, rows, len)?,
                Some((rows, cols)) => {
                    return Err(Error::invalid(name, format!("is {rows} x {cols}; it must be {len} x 1")));
                }
                None => {}
            }
        }
        Ok(())
    }
}
