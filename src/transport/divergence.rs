//! The Sinkhorn divergence of Feydy et al. (2019) and Séjourné et al. (2019):
//! `value(x, y) - value(x, x) / 2 - value(y, y) / 2 + eps / 2 · (Σa - Σb)²`.
//!
//! It can be far smaller than its terms. So each term reports the smallest divergence that it resolves, and is solved
//! further while that exceeds the current estimate.

use super::problem::Problem;
use super::sinkhorn::Sinkhorn;
use crate::array::View;
use crate::backend::sinkhorn::Accuracy;
use crate::error::{Error, Result};
use crate::geometry::{Cost, PointClouds};
use crate::solution::Solution;

/// A divergence, and the solutions of its three terms.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Divergence {
    /// `xy.value - xx.value / 2 - yy.value / 2 + eps / 2 · (Σa - Σb)²`.
    pub value: f64,
    /// The absolute regularisation of all three solves. A relative one is taken from the cost between `x` and `y`.
    pub eps: f64,
    /// From `x` to `y`.
    pub xy: Solution,
    /// From `x` to itself.
    pub xx: Solution,
    /// From `y` to itself.
    pub yy: Solution,
}

pub(super) fn get_point_clouds<'a>(problem: &Problem<'a>) -> Result<([View<'a>; 2], Cost)> {
    match problem.geometry.as_point_clouds() {
        Some(PointClouds { x, y, cost }) => Ok(([x, y], cost)),
        None => Err(Error::invalid("c", "a divergence needs point clouds, not a cost matrix")),
    }
}

/// The symmetric problems: each point cloud against itself.
pub(super) fn build_symmetric_problems<'a>(problem: &Problem<'a>, eps: f64) -> Result<[Problem<'a>; 2]> {
    let ([x, y], cost) = get_point_clouds(problem)?;
    Ok([(x, problem.a), (y, problem.b)].map(|(points, weights)| Problem {
        geometry: PointClouds { x: points, y: points, cost }.into(),
        a: weights,
        b: weights,
        warm_start: None,
        eps: Some(eps),
        accuracy: Accuracy { transport_cost: false, divergence: Some(f64::INFINITY), ..Accuracy::default() },
        ..*problem
    }))
}

/// Solves a list of problems.
type SolveAll<'s> = &'s dyn Fn(&[Problem<'_>]) -> Vec<Result<Solution>>;

/// If `divergence / (eps · mass)` is below this, the symmetric problems' potentials nearly solve the xy problem.
const MAX_PERTURBATION: f64 = 1e-4;

/// The three solves of one divergence, in the order xy, xx, yy.
struct DivergenceTerms<'a> {
    problems: [Problem<'a>; 3],
    solutions: [Solution; 3],
    mass_term: f64,
    /// The total of `a`.
    mass: f64,
}

impl<'a> DivergenceTerms<'a> {
    fn new(problem: &Problem<'a>, mut solutions: [Solution; 3]) -> Result<Self> {
        let (eps, [a, b]) = (solutions[0].eps, problem.build_marginals()?);
        let [xx, yy] = build_symmetric_problems(problem, eps)?;
        if problem.is_symmetric([&a, &b]) {
            // The terms are one problem, and cancel exactly.
            solutions = std::array::repeat(Solution { min_divergence: 0.0, ..solutions[0].clone() });
        }
        let problems = [Problem { eps: Some(eps), ..*problem }, xx, yy];
        Ok(Self { problems, solutions, mass_term: eps / 2.0 * (a.total - b.total).powi(2), mass: a.total })
    }

    fn compute_value(&self) -> f64 {
        let [xy, xx, yy] = &self.solutions;
        xy.value - (xx.value / 2.0 + yy.value / 2.0) + self.mass_term
    }

    /// The terms that do not resolve the current estimate, each with the problem that continues its solve.
    fn find_unresolved(&self) -> impl Iterator<Item = (usize, Problem<'_>)> {
        let (value, [xy, xx, yy]) = (self.compute_value(), &self.solutions);
        let is_unresolved = move |solution: &Solution| solution.min_divergence > value.abs();
        let is_perturbation = self.problems[0].row_penalty == self.problems[0].column_penalty
            && value < MAX_PERTURBATION * xy.eps * self.mass;
        // A perturbation starts from the other two terms, so it waits for them.
        let first_index = usize::from(is_perturbation && (is_unresolved(xx) || is_unresolved(yy)));
        (first_index..3).filter(move |&index| is_unresolved(&self.solutions[index])).map(move |index| {
            let (problem, last) = (self.problems[index], &self.solutions[index]);
            let is_perturbation = is_perturbation && index == 0;
            let start = if is_perturbation { (&xx.f[..], &yy.g[..]) } else { (&last.f[..], &last.g[..]) };
            // The estimate will change, so the factor of 2 usually saves another round.
            let accuracy =
                Accuracy { divergence: Some(value.abs() / 2.0), is_perturbation, ..problem.accuracy };
            (index, Problem { warm_start: Some(start), accuracy, ..problem })
        })
    }

    fn into_divergence(self) -> Divergence {
        let (value, [xy, xx, yy]) = (self.compute_value(), self.solutions);
        Divergence { value, eps: xy.eps, xy, xx, yy }
    }
}

/// Continues the solves that do not resolve their divergences, and returns whether there were any. Each round at least
/// halves a term's `min_divergence`, which becomes 0 at the solver's lowest marginal error.
fn refine_terms(batch: &mut [Result<DivergenceTerms<'_>>], solve: SolveAll<'_>) -> bool {
    let (mut indices, mut problems) = (Vec::new(), Vec::new());
    for (batch_index, terms) in batch.iter().enumerate() {
        for (term_index, problem) in terms.iter().flat_map(DivergenceTerms::find_unresolved) {
            indices.push((batch_index, term_index));
            problems.push(problem);
        }
    }
    if problems.is_empty() {
        return false;
    }
    for ((batch_index, term_index), result) in indices.into_iter().zip(solve(&problems)) {
        match (&mut batch[batch_index], result) {
            (Ok(terms), Ok(solution)) => {
                let iterations = terms.solutions[term_index].iterations + solution.iterations;
                terms.solutions[term_index] = Solution { iterations, ..solution };
            }
            (terms @ Ok(_), Err(error)) => *terms = Err(error),
            (Err(_), _) => {}
        }
    }
    true
}

impl Sinkhorn<'_> {
    /// The divergence between the two point clouds of `problem`. Every option applies to all three solves.
    ///
    /// ```
    /// use wasserkern::{MatrixView, Problem, Sinkhorn};
    ///
    /// // Translating a point cloud by 2 costs 4, at any eps.
    /// let problem = Problem::points(MatrixView::column(&[0.0, 1.0]), MatrixView::column(&[2.0, 3.0]));
    /// let solver = Sinkhorn::new().eps(1.0).tol(1e-6);
    /// let divergence = solver.divergence(&problem)?;
    /// assert!((divergence.value - 4.0).abs() < 1e-5);
    /// assert!((solver.divergence_gradients(&problem, &divergence)?.x.row(0)[0] + 2.0).abs() < 1e-5);
    /// # Ok::<(), wasserkern::Error>(())
    /// ```
    pub fn divergence(&self, problem: &Problem<'_>) -> Result<Divergence> {
        let solve_sequentially: SolveAll<'_> =
            &|problems| problems.iter().map(|problem| self.solve(problem)).collect();
        get_point_clouds(problem)
            .and_then(|_| self.compute_divergences(&[*problem], solve_sequentially).remove(0))
    }

    /// Many divergences, concurrently as in [`Self::solve_batch`].
    pub fn divergence_batch(&self, problems: &[Problem<'_>]) -> Vec<Result<Divergence>> {
        self.compute_divergences(problems, &|problems| self.solve_batch(problems))
    }

    fn compute_divergences(&self, problems: &[Problem<'_>], solve: SolveAll<'_>) -> Vec<Result<Divergence>> {
        if let Some(results) = self.solve_terms_on_device(problems) {
            let build_divergence = |(problem, terms): (_, Result<_>)| {
                DivergenceTerms::new(problem, terms?).map(DivergenceTerms::into_divergence)
            };
            return problems.iter().zip(results).map(build_divergence).collect();
        }
        let accuracy = Accuracy { divergence: Some(f64::INFINITY), ..Accuracy::default() };
        let problems: Vec<_> = problems.iter().map(|&problem| Problem { accuracy, ..problem }).collect();
        let cross_terms = problems.iter().zip(solve(&problems));
        let cross_terms: Vec<_> = cross_terms
            .map(|(problem, xy)| xy.and_then(|xy| Ok((build_symmetric_problems(problem, xy.eps)?, xy))))
            .collect();
        let mut symmetric =
            solve(&cross_terms.iter().flatten().flat_map(|(symmetric, _)| *symmetric).collect::<Vec<_>>())
                .into_iter();
        let build_terms = |(problem, cross_terms): (_, Result<(_, Solution)>)| {
            let (_, xy) = cross_terms?;
            let [xx, yy] = std::array::from_fn(|_| {
                symmetric.next().expect("each divergence has two symmetric problems")
            });
            DivergenceTerms::new(problem, [xy, xx?, yy?])
        };
        let mut batch: Vec<_> = problems.iter().zip(cross_terms).map(build_terms).collect();
        while refine_terms(&mut batch, solve) {}
        batch.into_iter().map(|terms| terms.map(DivergenceTerms::into_divergence)).collect()
    }
}
