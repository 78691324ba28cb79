//! A batch of cost matrices of one shape, which takes constant time and memory to describe.

mod plans;

use super::loss::Loss;
use super::problem::Problem;
use crate::array::{MatrixView, Real, View, with_view};
use crate::error::{Error, Result};

/// Cost matrices of one shape in host memory, for [`Sinkhorn::solve_plans`](crate::Sinkhorn::solve_plans).
///
/// Weights and warm starts are matrices with one row for each problem, or with one row that all problems share.
#[derive(Debug, Clone, Copy)]
pub struct MatrixBatch<'a> {
    first: View<'a>,
    /// The elements from one matrix to the next.
    stride: usize,
    count: usize,
    weights: [Option<View<'a>>; 2],
    rho: [Option<f64>; 2],
    warm_start: Option<[View<'a>; 2]>,
}

impl<'a> MatrixBatch<'a> {
    /// Splits the rows of `c` into `count` matrices.
    pub fn stacked(c: impl Into<View<'a>>, count: usize) -> Result<Self> {
        let c = c.into();
        let batch = Self::shared(c, count)?;
        if !c.rows().is_multiple_of(count) {
            return Err(Error::invalid(
                "c",
                format!("has {} rows, which is not a multiple of count = {count}", c.rows()),
            ));
        }
        let rows = c.rows() / count;
        Ok(Self { first: c.slice_rows(0..rows), stride: rows * with_view!(c, c => c.strides().0), ..batch })
    }

    /// `count` problems under the same cost `c`, which is not copied.
    pub fn shared(c: impl Into<View<'a>>, count: usize) -> Result<Self> {
        let first = c.into();
        check_host_memory("c", first)?;
        first.check_not_empty("c")?;
        if count == 0 {
            return Err(Error::invalid("count", "is 0; a batch needs at least one problem"));
        }
        Ok(Self { first, stride: 0, count, weights: [None; 2], rho: [None; 2], warm_start: None })
    }

    /// Views entry `(i, j)` of matrix `k` at `data[k * strides[0] + i * strides[1] + j * strides[2]]`.
    pub fn strided<T: Real>(
        data: &'a [T],
        [count, rows, cols]: [usize; 3],
        strides: [usize; 3],
    ) -> Result<Self> {
        let view_from = |start: usize| {
            MatrixView::strided(data.get(start..).unwrap_or_default(), rows, cols, strides[1], strides[2])
        };
        // The last matrix must fit too.
        view_from(count.saturating_sub(1).saturating_mul(strides[0]))?;
        Ok(Self { stride: strides[0], ..Self::shared(view_from(0)?, count)? })
    }

    /// See [`Problem::weights`].
    pub fn weights(self, a: Option<View<'a>>, b: Option<View<'a>>) -> Self {
        Self { weights: [a, b], ..self }
    }

    /// See [`Problem::unbalanced`].
    pub fn unbalanced(self, rho_a: Option<f64>, rho_b: Option<f64>) -> Self {
        Self { rho: [rho_a, rho_b], ..self }
    }

    /// See [`Problem::warm_start`].
    pub fn warm_start(self, f: impl Into<View<'a>>, g: impl Into<View<'a>>) -> Self {
        Self { warm_start: Some([f.into(), g.into()]), ..self }
    }

    /// The number of problems, and the rows and columns of each.
    pub fn shape(&self) -> [usize; 3] {
        [self.count, self.first.rows(), self.first.cols()]
    }

    /// The cost matrix of problem `index`.
    ///
    /// # Panics
    /// If `index` is out of range.
    #[inline]
    pub fn get_costs(&self, index: usize) -> View<'a> {
        assert!(index < self.count, "index out of range");
        self.first.advance(index * self.stride)
    }

    /// Whether it is one problem that [is small](Problem::is_small).
    pub fn is_small(&self) -> bool {
        self.count == 1 && Problem::matrix(self.first).is_small()
    }

    /// The weights and the warm start that are given, each with its name.
    fn iter_vectors(&self) -> impl Iterator<Item = (&'static str, View<'a>)> {
        let ([a, b], [f, g]) = (self.weights, self.warm_start.map_or([None; 2], |start| start.map(Some)));
        [("a", a), ("b", b), ("f", f), ("g", g)].into_iter().filter_map(|(name, rows)| Some((name, rows?)))
    }

    fn check_arguments(&self) -> Result<()> {
        for (name, rows) in self.iter_vectors() {
            check_host_memory(name, rows)?;
            rows.check_not_empty(name)?;
            if ![1, self.count].contains(&rows.rows()) {
                let reason = format!(
                    "has {} rows; it must have 1, or one for each of the {} problems",
                    rows.rows(),
                    self.count
                );
                return Err(Error::invalid(name, reason));
            }
        }
        self.get_loss(0).check_arguments()
    }

    /// Whether the problems differ in nothing but their costs.
    fn shares_vectors(&self) -> bool {
        self.iter_vectors()
            .all(|(_, rows)| rows.rows() == 1 || with_view!(rows, rows => rows.strides().0) == 0)
    }

    fn get_loss(&self, index: usize) -> Loss<'a> {
        let select_column = |rows: View<'a>| {
            let row = index.min(rows.rows() - 1);
            rows.slice_rows(row..row + 1).transposed()
        };
        let [a, b] = self.weights.map(|weights| weights.map(|rows| select_column(rows).into()));
        let loss = Loss::matrix(self.get_costs(index)).weights(a, b).unbalanced(self.rho[0], self.rho[1]);
        self.warm_start.map_or(loss, |[f, g]| loss.warm_start(select_column(f), select_column(g)))
    }
}

fn check_host_memory(name: &'static str, view: View<'_>) -> Result<()> {
    match view.is_on_device() {
        true => Err(Error::invalid(
            name,
            "is in GPU memory; a MatrixBatch is in host memory, so use solve_losses",
        )),
        false => Ok(()),
    }
}
