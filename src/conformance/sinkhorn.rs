//! The commands of a Sinkhorn solve.

use proptest::prelude::*;
use rand::RngExt;

use super::{
    CONTEXT, Layout, ProblemShape, TestProblem, assert_l1_distance, build_proptest_config, generate_shapes,
    generate_unordered_shapes, list_sinkhorn_backends,
};
use crate::array::{Dtype, MatrixView};
use crate::backend::Backend;
use crate::backend::sinkhorn::{
    Command, CommandResults, LoadedProblem, MarginalPenalty, ProblemDescriptor, ScalarId, SemiDualRequest,
    VectorId,
};
use crate::geometry::{Cost, Geometry};
use crate::reference::Reference;

const POTENTIAL: VectorId = 0;
const GRADIENT: VectorId = 1;
const PRECONDITIONER: VectorId = 2;
const DIRECT_UPDATE: VectorId = 3;

fn describe_problem(instance: &TestProblem, [rho_a, rho_b]: [f64; 2]) -> ProblemDescriptor<'_> {
    let (geometry, TestProblem { a, b, shape, .. }) = (instance.to_geometry(), instance);
    ProblemDescriptor {
        geometry,
        a,
        b,
        row_penalty: MarginalPenalty::from_rho(Some(rho_a)),
        column_penalty: MarginalPenalty::from_rho(Some(rho_b)),
        precision: shape.dtype,
        unscaled_a: &[],
        vector_count: 4,
        is_ordered: shape.is_ordered,
    }
}

fn execute_commands(loaded: &mut dyn LoadedProblem, commands: &[Command<'_>]) -> CommandResults {
    loaded.compute_results(commands).unwrap()
}

fn download_vector(loaded: &mut dyn LoadedProblem, vector: VectorId) -> Vec<f64> {
    execute_commands(loaded, &[Command::Download(vector)]).vector
}

/// The results, the gradient and Sinkhorn's update at each of `potentials` in turn.
fn evaluate_potentials(
    backend: &dyn Backend,
    problem: ProblemDescriptor<'_>,
    request: SemiDualRequest,
    potentials: &[Vec<f64>],
) -> Vec<(CommandResults, [Vec<f64>; 2])> {
    let loaded = &mut *backend.load_problem(problem, CONTEXT).unwrap();
    let evaluate_potential = |g: &Vec<f64>| {
        let apply_preconditioner = Command::Multiply { x: GRADIENT, y: PRECONDITIONER };
        let add_direct_update = Command::add_scaled(PRECONDITIONER, 1.0, DIRECT_UPDATE);
        let results = execute_commands(
            loaded,
            &[
                Command::Upload(POTENTIAL, g),
                Command::EvaluateSemiDual(request),
                apply_preconditioner,
                add_direct_update,
                Command::ReadIterate { potential: POTENTIAL, gradient: GRADIENT },
            ],
        );
        (results, [GRADIENT, PRECONDITIONER].map(|vector| download_vector(loaded, vector)))
    };
    potentials.iter().map(evaluate_potential).collect()
}

fn generate_penalties() -> impl Strategy<Value = [f64; 2]> {
    prop::array::uniform2(prop_oneof![Just(f64::INFINITY), 0.3..10.0])
}

/// A certified evaluation that writes Sinkhorn's plain update.
fn build_request(eps: f64, accuracy: f64) -> SemiDualRequest {
    SemiDualRequest {
        update: Some([PRECONDITIONER, DIRECT_UPDATE]),
        certify: true,
        negligible_mass: 1e-12,
        ..SemiDualRequest::for_gradient(eps, accuracy)
    }
}

fn multiply_elements(values: &[f64], weights: &[f64]) -> Vec<f64> {
    values.iter().zip(weights).map(|(value, weight)| value * weight).collect()
}

/// Changes `b` and `g` so that the plan stays the same, and its column sums are within 1% of `b`.
fn move_near_solution(instance: &mut TestProblem, rho_a: f64) {
    let request = build_request(instance.eps, 1e-13);
    let potentials = [instance.g.clone()];
    let (_, [gradient, _]) = evaluate_potentials(
        &Reference,
        describe_problem(instance, [rho_a, f64::INFINITY]),
        request,
        &potentials,
    )
    .remove(0);
    let TestProblem { b, g, eps, rng, .. } = instance;
    let perturb = |(b, gradient): (&f64, f64)| (b - gradient).max(1e-6 * b) * rng.random_range(0.99..1.01);
    let sums: Vec<f64> = b.iter().zip(gradient).map(perturb).collect();
    let total: f64 = sums.iter().sum();
    for ((b, g), sum) in b.iter_mut().zip(g).zip(sums).filter(|((b, _), _)| **b > 0.0) {
        (*g, *b) = (*g + *eps * (*b * total / sum).ln(), sum / total);
    }
}

/// Checks the evaluations of L-BFGS iterations: uncertified, with the Hessian's diagonal, and on a kernel that may be
/// stale. Returns whether every backend's last update used the diagonal where that made a difference.
fn check_curvature_evaluations(shape: ProblemShape, rho_a: f64, accuracy: f64) -> bool {
    let mut instance = TestProblem::new(shape);
    move_near_solution(&mut instance, rho_a);
    let potentials = [0.0, 30.0, 0.01, 0.02].map(|max_step| {
        instance.g.iter().map(|g| g + max_step * instance.eps * instance.rng.random::<f64>()).collect()
    });
    let problem = describe_problem(&instance, [rho_a, f64::INFINITY]);
    let request =
        SemiDualRequest { curvature: true, certify: false, ..build_request(instance.eps, accuracy) };
    let [expected, plain] = [true, false].map(|curvature| {
        evaluate_potentials(&Reference, problem, SemiDualRequest { curvature, ..request }, &potentials)
    });
    let uses_diagonal = |backend: std::sync::Arc<dyn Backend>| {
        let mut is_used = false;
        for (index, (results, [gradient, step])) in
            evaluate_potentials(&*backend, problem, request, &potentials).iter().enumerate()
        {
            let (stats, (reference, [expected_gradient, expected_step])) = (results.stats, &expected[index]);
            let bound = instance.compute_rounding_bound(shape.dtype) + stats.truncation;
            assert_l1_distance("the gradient", gradient, expected_gradient, bound);
            let row_values = [stats, reference.stats].map(|stats| [stats.row_value / instance.eps]);
            assert_l1_distance("the row term", &row_values[0], &row_values[1], bound);
            // A backend may omit the diagonal if rows are flat. The diagonal amplifies errors by up to `1 / error`.
            let is_close = |expected: &[f64]| {
                let (actual, expected) =
                    (multiply_elements(step, problem.b), multiply_elements(expected, problem.b));
                let distance: f64 =
                    actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).abs()).sum();
                distance
                    <= 0.05 * expected.iter().map(|step| step.abs()).sum::<f64>()
                        + 4.0 * bound / stats.error.min(1.0)
            };
            let matches = [expected_step, &plain[index].1[1]].map(|step| is_close(step));
            // Columns underflow at the second potential, and an evaluation does not resolve their diagonal.
            assert!(index == 1 || matches.contains(&true), "step {index} on {}", backend.get_name());
            is_used = matches == [true, false];
        }
        is_used
    };
    // Counting runs the assertions on every backend.
    list_sinkhorn_backends().map(uses_diagonal).filter(|is_used| !is_used).count() == 0
}

/// A GPU streams the row points or keeps them resident, by their dimension, while a block iterates over column tiles.
#[test]
fn long_rows_match_reference_in_every_dimension_range() {
    for d in [9, 32, 40, 64, 90, 100, 128, 140] {
        let (cost, dtype, layout) = (Some(Cost::SqEuclidean), Dtype::F32, Layout::RowMajor);
        let shape = ProblemShape {
            seed: 1,
            n: 70,
            m: 1500,
            d,
            cost,
            dtype,
            layout,
            relative_eps: 0.01,
            is_ordered: false,
        };
        let instance = TestProblem::new(shape);
        let (problem, request) =
            (describe_problem(&instance, [f64::INFINITY; 2]), build_request(instance.eps, 1e-2));
        let evaluate = |backend: &dyn Backend| {
            evaluate_potentials(backend, problem, request, std::slice::from_ref(&instance.g)).remove(0)
        };
        let (_, [expected, _]) = evaluate(&Reference);
        for backend in list_sinkhorn_backends() {
            let (CommandResults { stats, .. }, [gradient, _]) = evaluate(&*backend);
            assert!(!stats.is_f64);
            assert_l1_distance("the gradient", &gradient, &expected, stats.rounding + stats.truncation);
        }
    }
}

/// `curvature_evaluations_match_reference` would also pass on a backend that never used the diagonal.
#[test]
fn concentrated_plans_use_hessian_diagonal() {
    for (cost, m, d) in [(Some(Cost::SqEuclidean), 40, 16), (Some(Cost::L1), 9, 3), (None, 50, 1)] {
        let (dtype, layout) = (Dtype::F64, Layout::RowMajor);
        let shape = ProblemShape {
            seed: 1,
            n: 60,
            m,
            d,
            cost,
            dtype,
            layout,
            relative_eps: 0.004,
            is_ordered: false,
        };
        assert!(check_curvature_evaluations(shape, f64::INFINITY, 1e-9), "{shape:?}");
    }
}

/// The properties would also pass on a backend that truncated nothing.
#[test]
fn ordered_point_clouds_truncate_mass_within_reported_bound() {
    let truncates_mass = |backend: &dyn Backend, shape: ProblemShape| {
        let instance = TestProblem { g: vec![0.0; shape.m], ..TestProblem::new(shape) };
        let commands = [Command::EvaluateSemiDual(SemiDualRequest::for_gradient(instance.eps, 0.05))];
        let [stats, expected] = [backend, &Reference].map(|backend| {
            execute_commands(
                &mut *backend.load_problem(describe_problem(&instance, [f64::INFINITY; 2]), CONTEXT).unwrap(),
                &commands,
            )
            .stats
        });
        let truncated_fraction = (stats.row_value - expected.row_value) / instance.eps;
        assert!(
            2.0 * truncated_fraction <= stats.truncation,
            "{truncated_fraction} for {stats:?} on {shape:?}"
        );
        truncated_fraction > 10.0 * stats.rounding
    };
    for cost in Cost::ALL {
        // A GPU's tiles are large, so it truncates only points on a curve, where the tiles are compact.
        let curve_dimension = if cost == Cost::Cosine { 2 } else { 1 };
        let curves = [0.03, 0.1, 0.01, 0.003].map(|relative_eps| (2048, 1024, curve_dimension, relative_eps));
        let shapes =
            [(256, 2500, 2, 0.003)].into_iter().chain(curves).map(|(n, m, d, relative_eps)| ProblemShape {
                seed: 1,
                n,
                m,
                d,
                cost: Some(cost),
                dtype: Dtype::F64,
                layout: Layout::RowMajor,
                relative_eps,
                is_ordered: true,
            });
        for backend in super::list_backends() {
            assert!(shapes.clone().any(|shape| truncates_mass(&*backend, shape)), "{cost}");
        }
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn certified_evaluations_match_reference(
        shape in generate_shapes(),
        rho in generate_penalties(),
        accuracy in prop_oneof![Just(1e-13), Just(1e-4)],
        use_f64 in prop::bool::weighted(0.2),
    ) {
        let mut instance = TestProblem::new(shape);
        // The second potential is near enough to reuse a stored kernel, and the third is not.
        let potentials = [0.0, 2.0, 150.0].map(|max_step| {
            let step = max_step * instance.eps.min(0.01);
            instance.g.iter().map(|g| g + step * instance.rng.random::<f64>()).collect()
        });
        let (problem, eps) = (describe_problem(&instance, rho), instance.eps);
        let request = SemiDualRequest { use_f64, ..build_request(eps, accuracy) };
        let expected = evaluate_potentials(&Reference, problem, request, &potentials);
        for backend in list_sinkhorn_backends() {
            for (actual, (reference, [gradient, step])) in evaluate_potentials(&*backend, problem, request, &potentials).iter().zip(&expected) {
                let (CommandResults { stats, iterate, .. }, [actual_gradient, actual_step]) = actual;
                prop_assert!(stats.truncation <= accuracy / 8.0 && (stats.is_f64 || !use_f64));
                let bound = instance.compute_rounding_bound(shape.dtype) + stats.truncation;
                assert_l1_distance("the gradient", actual_gradient, gradient, bound);
                assert_l1_distance("the error", &[stats.error], &[reference.stats.error], bound);
                assert_l1_distance("the row term", &[stats.row_value / eps], &[reference.stats.row_value / eps], bound);
                assert_l1_distance("the column term", &[stats.column_value], &[reference.stats.column_value], 1e-12);
                let cost = reference.iterate.transport_cost;
                assert_l1_distance("the cost", &[iterate.transport_cost], &[cost], bound * cost.max(1.0));
                prop_assert_eq!((&iterate.g, &iterate.residual), (&reference.iterate.g, actual_gradient));
                let softmins = [iterate, &reference.iterate].map(|iterate| multiply_elements(&iterate.row_softmin, problem.a));
                assert_l1_distance("the softmins", &softmins[0], &softmins[1], 4.0 * eps * bound);
                // Columns that are far from their targets, or have underflowed, get their step to a few percent.
                assert_l1_distance("the step", &multiply_elements(actual_step, problem.b), &multiply_elements(step, problem.b), 0.05 + bound);
                // The solver's termination test relies on the backend's own estimates.
                let estimated_error = stats.rounding + stats.truncation + instance.compute_rounding_bound(Dtype::F64);
                assert_l1_distance("the gradient, against the backend's estimate", actual_gradient, gradient, estimated_error);
            }
        }
    }

    #[test]
    fn curvature_evaluations_match_reference(shape in generate_shapes(), rho in generate_penalties(), accuracy in prop_oneof![Just(1e-9), Just(1e-3)]) {
        // The Hessian of a single column is zero.
        check_curvature_evaluations(ProblemShape { m: shape.m + 1, ..shape }, rho[0], accuracy);
    }

    #[test]
    fn unscaled_evaluations_match_reference(shape in generate_shapes(), rho in generate_penalties()) {
        let instance = TestProblem::new(shape);
        let unscaled_a = vec![1.0 / shape.n as f64; shape.n];
        let problem = ProblemDescriptor { unscaled_a: &unscaled_a, ..describe_problem(&instance, rho) };
        let request = SemiDualRequest { unscaled_rows: true, ..build_request(instance.eps, 1e-20) };
        let potentials = [vec![0.0; shape.m]];
        let (_, [expected_gradient, expected_step]) = evaluate_potentials(&Reference, problem, request, &potentials).remove(0);
        for backend in list_sinkhorn_backends() {
            let (_, [gradient, step]) = evaluate_potentials(&*backend, problem, request, &potentials).remove(0);
            let bound = instance.compute_rounding_bound(shape.dtype);
            assert_l1_distance("the gradient", &gradient, &expected_gradient, bound);
            assert_l1_distance("the step", &multiply_elements(&step, problem.b), &multiply_elements(&expected_step, problem.b), 4.0 * bound);
        }
    }

    #[test]
    fn forbidden_rows_and_columns_match_reference(shape in generate_unordered_shapes(), rho in prop::array::uniform2(0.3..10.0)) {
        let shape = ProblemShape { cost: None, n: shape.n + 1, m: shape.m + 1, ..shape };
        let instance = TestProblem::new(shape);
        let Geometry::Matrix(c) = instance.to_geometry() else { unreachable!() };
        let get_entry = |(i, j)| if i == 0 || j == 1 { f64::INFINITY } else { c.get(i, j) };
        let entries: Vec<f64> = (0..shape.n * shape.m).map(|index| get_entry((index / shape.m, index % shape.m))).collect();
        let geometry = Geometry::Matrix(MatrixView::new(&entries, shape.n, shape.m).unwrap().into());
        let problem = ProblemDescriptor { geometry, precision: Dtype::F64, ..describe_problem(&instance, rho) };
        let (request, potentials) = (build_request(instance.eps, 1e-13), [instance.g.clone()]);
        let (_, [expected_gradient, expected_step]) = evaluate_potentials(&Reference, problem, request, &potentials).remove(0);
        for backend in list_sinkhorn_backends() {
            let (_, [gradient, step]) = evaluate_potentials(&*backend, problem, request, &potentials).remove(0);
            assert_l1_distance("the gradient", &gradient, &expected_gradient, instance.compute_rounding_bound(Dtype::F64));
            assert_l1_distance("the forbidden column's step", &step[1..2], &expected_step[1..2], 1e-9 * expected_step[1]);
        }
    }

    #[test]
    fn initial_potentials_match_reference(shape in generate_unordered_shapes()) {
        let instance = TestProblem::new(ProblemShape { n: shape.n + 1, m: shape.m + 1, d: shape.d + 1, ..shape });
        let initialize_potential = |backend: &dyn Backend| {
            let loaded = &mut *backend.load_problem(describe_problem(&instance, [f64::INFINITY; 2]), CONTEXT).unwrap();
            execute_commands(loaded, &[Command::InitializePotential(POTENTIAL), Command::Download(POTENTIAL)]).vector
        };
        let expected = initialize_potential(&Reference);
        for backend in list_sinkhorn_backends() {
            assert_l1_distance("the initial potential", &initialize_potential(&*backend), &expected, 1e-9);
        }
    }

    #[test]
    fn row_softmins_match_reference(shape in generate_shapes()) {
        let instance = TestProblem::new(ProblemShape { m: shape.n, ..shape });
        let compute_softmins = |backend: &dyn Backend| {
            let loaded = &mut *backend.load_problem(describe_problem(&instance, [f64::INFINITY; 2]), CONTEXT).unwrap();
            let evaluate = Command::EvaluateSemiDual(SemiDualRequest::for_gradient(instance.eps, 1e-13));
            execute_commands(loaded, &[Command::Upload(POTENTIAL, &instance.g), evaluate, Command::CopyRowSoftmins(PRECONDITIONER), Command::Download(PRECONDITIONER)]).vector
        };
        let expected = compute_softmins(&Reference);
        for backend in list_sinkhorn_backends() {
            let bound = 4.0 * instance.eps * instance.compute_rounding_bound(shape.dtype) * shape.n as f64;
            assert_l1_distance("the softmins", &compute_softmins(&*backend), &expected, bound);
        }
    }

    #[test]
    fn evaluated_costs_match_reference(shape in generate_unordered_shapes()) {
        let instance = TestProblem::new(shape);
        let pairs: Vec<_> = (0..shape.n).map(|i| [i as u32, (7 * i % shape.m) as u32]).collect();
        let evaluate = |backend: &dyn Backend| backend.evaluate_costs(instance.to_geometry(), &pairs, CONTEXT).unwrap();
        for backend in super::list_backends() {
            assert_l1_distance("the costs", &evaluate(&*backend), &evaluate(&Reference), 1e-11);
        }
    }

    #[test]
    fn cost_statistics_match_reference(shape in generate_unordered_shapes()) {
        let instance = TestProblem::new(shape);
        let compute_statistics = |backend: &dyn Backend| {
            let loaded = &mut *backend.load_problem(describe_problem(&instance, [f64::INFINITY; 2]), CONTEXT).unwrap();
            let statistics = execute_commands(loaded, &[Command::ComputeCostStatistics { exact: true }]).cost_statistics;
            [statistics.mean, statistics.deviation]
        };
        let expected = compute_statistics(&Reference);
        for backend in list_sinkhorn_backends() {
            assert_l1_distance("the cost statistics", &compute_statistics(&*backend), &expected, 64.0 * shape.dtype.epsilon() * expected[0].max(1.0));
        }
    }

    #[test]
    fn vector_commands_match_reference(shape in generate_unordered_shapes(), beta in -2.0..2.0, alpha in -2.0..2.0) {
        let instance = TestProblem::new(shape);
        let run_commands = |backend: &dyn Backend| {
            let loaded = &mut *backend.load_problem(describe_problem(&instance, [f64::INFINITY; 2]), CONTEXT).unwrap();
            let commands = [
                Command::Upload(0, &instance.g),
                Command::Upload(1, &instance.b),
                Command::Axpby { alpha, x: 1, beta, y: 0 },
                Command::AddScalar { value: alpha, y: 0 },
                Command::assign_scaled(2, alpha, 0),
                Command::Multiply { x: 1, y: 2 },
                Command::Dot { x: 0, y: 2, out: ScalarId::Slope },
                Command::Download(2),
                Command::MaxAbs { x: 0, out: ScalarId::DirectionNorm },
            ];
            let CommandResults { scalars, vector, .. } = execute_commands(loaded, &commands);
            [vec![scalars.slope, scalars.direction_norm], vector].concat()
        };
        let expected = run_commands(&Reference);
        for backend in list_sinkhorn_backends() {
            assert_l1_distance("the vectors", &run_commands(&*backend), &expected, 1e-12);
        }
    }
}
