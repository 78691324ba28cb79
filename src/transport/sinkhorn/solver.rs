//! The public solver: its builder and its entry points.

use super::device::solve_on_device;
use super::device_multiscale::MultiscaleSolver;
use super::driver::solve_single;
use super::scheduling;
use super::support::ValidatedMatrix;
use crate::backend::sinkhorn::{Eps, IterationLimit, Settings};
use crate::error::Result;
use crate::observer::Observer;
use crate::runtime::{Device, Runtime};
use crate::solution::Solution;
use crate::transport::problem::Problem;

/// The log-domain Sinkhorn solver. Annealing, L-BFGS acceleration and promotion to f64 need no settings.
///
/// Large problems run on the current rayon pool, and give the same bits on any number of threads. Keep a solver for
/// repeated solves: its [`Device`] recycles scratch memory.
#[derive(Clone)]
pub struct Sinkhorn<'o> {
    pub(in crate::transport) settings: Settings,
    pub(in crate::transport) runtime: Runtime<'o>,
}

impl Default for Sinkhorn<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Sinkhorn<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sinkhorn")
            .field("settings", &self.settings)
            .field("device", &self.runtime.device)
            .finish_non_exhaustive()
    }
}

impl<'o> Sinkhorn<'o> {
    /// A solver with the defaults, on the CPU.
    pub fn new() -> Self {
        let settings = Settings {
            eps: Eps::Relative(0.05),
            tol: 1e-3,
            limit: IterationLimit::AtMost(100_000),
            starts_from_zero: false,
        };
        Self { settings, runtime: Runtime::default() }
    }

    /// Sets the regularisation, in the cost's own units.
    pub fn eps(mut self, eps: f64) -> Self {
        self.settings.eps = Eps::Absolute(eps);
        self
    }

    /// Sets the regularisation as a fraction of the cost's standard deviation, without outliers and large penalties.
    /// The default is 0.05.
    pub fn relative_eps(mut self, fraction: f64) -> Self {
        self.settings.eps = Eps::Relative(fraction);
        self
    }

    /// Sets the marginal error to reach. The solve also continues until the estimated relative error is below
    /// `10 · tol` for values, costs and divergences, and `50 · tol` for their gradients. The default is 1e-3.
    pub fn tol(mut self, tol: f64) -> Self {
        self.settings.tol = tol;
        self
    }

    /// Fails with [`Error::NotConverged`](crate::Error::NotConverged) after this many iterations. The default is
    /// 100,000.
    pub fn max_iterations(mut self, iterations: usize) -> Self {
        self.settings.limit = IterationLimit::AtMost(iterations);
        self
    }

    /// Starts from `exp(-C / eps)` or the warm start's plan, scales the columns to `b` and then the rows to `a` this
    /// many times, and returns the result whatever its error.
    pub fn fixed_iterations(mut self, iterations: usize) -> Self {
        self.settings.limit = IterationLimit::Exactly(iterations);
        self
    }

    /// Starts fixed iterations from `b[j] exp(-C[i][j] / eps)`, with its rows scaled to `a`.
    #[cfg(feature = "models")]
    pub(crate) fn start_from_zero(mut self) -> Self {
        self.settings.starts_from_zero = true;
        self
    }

    /// Sets where the kernels run.
    pub fn device(mut self, device: Device) -> Self {
        self.runtime.device = device;
        self
    }

    /// Reports progress to `observer`, which can also cancel.
    pub fn observer(self, observer: &'o dyn Observer) -> Self {
        Self { runtime: self.runtime.observer(observer), ..self }
    }

    /// Solves one problem.
    ///
    /// # Errors
    /// Bad input names its argument and index. Missing the tolerance is
    /// [`Error::NotConverged`](crate::Error::NotConverged).
    pub fn solve(&self, problem: &Problem<'_>) -> Result<Solution> {
        let runtime = &self.get_runtime_for(problem);
        match MultiscaleSolver::new(runtime) {
            Some(_) => solve_single(problem, self.settings, runtime),
            None => runtime.install(|| {
                scheduling::solve_problem(problem, self.settings, &ValidatedMatrix::new(), runtime)
            }),
        }
    }

    /// Solves problems of any sizes. Each result has the same bits as from [`Self::solve`].
    ///
    /// ```
    /// use wasserkern::{MatrixView, Problem, Sinkhorn};
    ///
    /// let x = MatrixView::column(&[0.0, 1.0]);
    /// let problems = [&[2.0], &[f64::NAN]].map(|y| Problem::points(x, MatrixView::column(y)));
    /// let results = Sinkhorn::new().solve_batch(&problems);
    /// assert!(results[0].as_ref().is_ok_and(|solution| (solution.transport_cost - 2.5).abs() < 1e-9));
    /// assert!(results[1].is_err());
    /// ```
    pub fn solve_batch(&self, problems: &[Problem<'_>]) -> Vec<Result<Solution>> {
        let runtime = &self.runtime.with_parallelism(false);
        let Some(solver) = MultiscaleSolver::new(runtime).filter(|_| !problems.is_empty()) else {
            return scheduling::solve_batch(self, problems);
        };
        let results = solve_on_device(solver, &problems.iter().collect::<Vec<_>>(), self.settings, runtime);
        results.into_iter().map(|result| result.map(|[solution]| solution)).collect()
    }

    /// The solutions of the three terms of each divergence, if the backend's own solver takes all of them.
    pub(in crate::transport) fn solve_terms_on_device(
        &self,
        problems: &[Problem<'_>],
    ) -> Option<Vec<Result<[Solution; 3]>>> {
        let has_point_clouds = problems.iter().all(|problem| problem.geometry.as_point_clouds().is_some());
        let solver = MultiscaleSolver::new(&self.runtime).filter(|_| has_point_clouds)?;
        Some(solve_on_device(solver, &problems.iter().collect::<Vec<_>>(), self.settings, &self.runtime))
    }

    /// The runtime for all work on `problem`. It stays on the calling thread if the problem is small or on a GPU.
    pub(in crate::transport) fn get_runtime_for(&self, problem: &Problem<'_>) -> Runtime<'o> {
        self.runtime
            .with_parallelism(!problem.is_small() && self.runtime.get_tuning_limits().uses_thread_pool)
    }

    pub(in crate::transport) fn get_tol(&self) -> f64 {
        self.settings.tol
    }
}
