//! The reuse of a solve's stored cost by the reductions of its plan.

use super::*;
use crate::{Loss, LossGradients, Problem, Sinkhorn, Solution};

fn create_solver(cpu: &Arc<Cpu>) -> Sinkhorn<'static> {
    Sinkhorn::new().device(Device(cpu.clone())).relative_eps(0.1)
}

/// Every reduction that may read the cache, on both axes.
fn run_reductions(solver: &Sinkhorn<'_>, problem: &Problem<'_>, solution: &Solution) -> Vec<Vec<f64>> {
    let coupling = solver.coupling(problem, solution).unwrap();
    // Values in f64 would promote the product, and an f32 cost does not serve that.
    let [f, g] =
        [&solution.f, &solution.g].map(|potential| potential.iter().map(|&x| x as f32).collect::<Vec<_>>());
    let matrices = [
        coupling.gradient_y(),
        coupling.gradient_x(),
        coupling.plan(),
        coupling.apply(MatrixView::column(&g)),
        coupling.apply_transposed(MatrixView::column(&f)),
        coupling.barycentric_map(),
        coupling.matches(2).map(|matches| matches.mass),
    ];
    matrices.into_iter().map(|matrix| matrix.unwrap().into_vec()).collect()
}

fn draw_point_clouds(seed: u64, [n, m, d]: [usize; 3]) -> [TestMatrix; 2] {
    let mut rng = StdRng::seed_from_u64(seed);
    [n, m].map(|rows| TestMatrix::new(&mut rng, [rows, d], Layout::RowMajor))
}

#[test]
fn cached_cost_gives_the_bits_of_a_recomputed_one() {
    let cases = [
        (Cost::SqEuclidean, [40, 135, 49], Dtype::F32),
        (Cost::Cosine, [70, 37, 48], Dtype::F64),
        (Cost::Euclidean, [67, 67, 50], Dtype::F32),
        (Cost::L1, [35, 50, 51], Dtype::F32),
    ];
    for (isa, (cost, shape, dtype)) in Isa::available().flat_map(|isa| cases.map(|case| (isa, case))) {
        let ([x, y], cpu) = (draw_point_clouds(1, shape), Arc::new(Cpu::new(isa)));
        let a: Vec<_> = (1..=shape[0]).map(|i| i as f64 / 7.0).collect();
        let b = vec![a.iter().sum::<f64>() / shape[1] as f64; shape[1]];
        let problem = Problem::points(x.view(dtype), y.view(dtype)).cost(cost);
        let problem =
            if cost == Cost::SqEuclidean { problem } else { problem.weights(Some(&a[..]), Some(&b[..])) };
        let solution = create_solver(&cpu).solve(&problem).unwrap();
        let cached = run_reductions(&create_solver(&cpu), &problem, &solution);
        assert_eq!(cpu.count_cache_misses(), 0, "{isa}, {cost}");
        let recomputed = run_reductions(&create_solver(&Arc::new(Cpu::new(isa))), &problem, &solution);
        assert_eq!(cached, recomputed, "{isa}, {cost}");
    }
}

#[test]
fn cached_cost_is_not_used_for_other_points() {
    let ([x, y], cpu) = (draw_point_clouds(2, [60, 40, 48]), Arc::new(Cpu::new(Isa::best())));
    let solver = create_solver(&cpu);
    let problem = Problem::points(x.view(Dtype::F32), y.view(Dtype::F32)).cost(Cost::Euclidean);
    let solution = solver.solve(&problem).unwrap();
    // The centre is the mean of `y`, so every other centred point is unchanged.
    let mut moved = x.view(Dtype::F32).to_matrix::<f32>().unwrap();
    moved.as_mut_slice()[59 * 48 + 47] += 1e-3;
    let problem = Problem::points(&moved, y.view(Dtype::F32)).cost(Cost::Euclidean);
    let expected = run_reductions(&create_solver(&Arc::new(Cpu::new(Isa::best()))), &problem, &solution);
    assert_eq!(run_reductions(&solver, &problem, &solution), expected);
}

#[test]
fn cache_grows_to_a_batch_of_divergences() {
    let (cpu, point_clouds) =
        (Arc::new(Cpu::new(Isa::best())), [3, 4].map(|seed| draw_point_clouds(seed, [36, 35, 48])));
    let solver = create_solver(&cpu);
    let losses = point_clouds
        .each_ref()
        .map(|[x, y]| Loss::points(x.view(Dtype::F32), y.view(Dtype::F32)).debias(true));
    let (mut records, mut gradient) =
        (vec![0.0; 2 * losses[0].count_record_elements()], vec![0.0f32; 2 * 35 * 48]);
    let mut count_step_misses = || {
        let initial_count = cpu.count_cache_misses();
        solver.solve_losses(&losses, records.as_mut_slice().into(), None).unwrap();
        let outputs = LossGradients { y: Some(gradient.as_mut_slice().into()), ..Default::default() };
        solver.compute_loss_gradients(&losses, MatrixView::column(&records), None, outputs).unwrap();
        cpu.count_cache_misses() - initial_count
    };
    // On one thread, no access is contended.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let miss_counts: [_; 3] = pool.install(|| std::array::from_fn(|_| count_step_misses()));
    assert!(miss_counts[0] > 0 && miss_counts[2] == 0, "{miss_counts:?}");
}
