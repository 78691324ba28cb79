//! The cases that `check` runs through the public API. A size is `[n, m, d]`: rows, columns and dimension.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use wasserkern::tape::{Axis, Mlp, Optimizer, Tape};
use wasserkern::{
    Conditional, Cost, Device, Matrix, PairCost, Precision, Prior, Problem, Real, Result, Runtime, Sinkhorn,
    Support, View, log_squared, nearest_neighbours, sign_product, wdwd,
};

const SINKHORN_ITERATIONS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum RunMode {
    Compare,
    /// Omits the outputs whose copy to the host would dominate the timing.
    Time,
}

/// Runs a kernel and returns its output arrays.
type KernelRunner = Box<dyn FnMut() -> Result<Vec<Vec<f64>>>>;
type RunnerFactory = Box<dyn Fn(&Device, [usize; 3], RunMode) -> Result<KernelRunner>>;

pub struct CheckCase {
    pub name: String,
    /// Maximum relative error against the reference.
    pub tolerance: f64,
    /// A small size, and a larger one that selects different launch configurations.
    pub comparison_sizes: [[usize; 3]; 2],
    /// Upper limit on the size at which the kernel is timed.
    pub max_size: [usize; 3],
    pub unit: &'static str,
    /// The work of one run at a size, in `unit`.
    pub count_work: fn([f64; 3]) -> f64,
    pub build_runner: RunnerFactory,
}

impl CheckCase {
    /// A case whose work is n × m pairs.
    fn new(
        name: &str,
        tolerance: f64,
        d: usize,
        max_size: usize,
        build_runner: impl Fn(&Device, [usize; 3], RunMode) -> Result<KernelRunner> + 'static,
    ) -> Self {
        let (comparison_sizes, max_size) = ([[75, 41, d], [530, 141, d]], [max_size, max_size, d]);
        Self {
            name: name.into(),
            tolerance,
            comparison_sizes,
            max_size,
            unit: "pairs",
            count_work: |[n, m, _]| n * m,
            build_runner: Box::new(build_runner),
        }
    }
}

pub fn list_cases() -> Vec<CheckCase> {
    let tolerance = |precision| if precision == Precision::F64 { 1e-12 } else { 1e-5 };
    let mut cases: Vec<_> = Precision::ALL
        .map(|precision| CheckCase {
            comparison_sizes: [[130, 135, 300], [2050, 1700, 70]],
            unit: "FLOP",
            count_work: |[n, m, d]| 2.0 * n * m * d,
            ..CheckCase::new(
                &format!("dense {precision}"),
                tolerance(precision),
                1024,
                8192,
                move |device, size, mode| build_dense_runner(device, size, mode, precision),
            )
        })
        .into();
    cases.push(CheckCase {
        comparison_sizes: [[75, 41, 20], [300, 130, 70]],
        max_size: [8192, 4096, 784],
        unit: "FLOP",
        count_work: |[n, m, d]| 4.0 * n * m * (d + 15.0),
        ..CheckCase::new("training step", 1e-4, 0, 0, build_training_step_runner)
    });
    cases.extend([
        create_sinkhorn_case::<f32>("sinkhorn d=3", 1e-4, 3, 65536, Some(Cost::SqEuclidean)),
        create_sinkhorn_case::<f32>("sinkhorn d=64", 1e-4, 64, 32768, Some(Cost::SqEuclidean)),
        create_sinkhorn_case::<f32>("sinkhorn l1", 1e-4, 8, 32768, Some(Cost::L1)),
        create_sinkhorn_case::<f64>("sinkhorn f64", 1e-11, 16, 16384, Some(Cost::Cosine)),
        create_sinkhorn_case::<f32>("sinkhorn matrix", 1e-4, 1, 8192, None),
        CheckCase::new("conditional d=10", 1e-4, 10, 32768, |device, size, _| {
            build_conditional_runner(device, size, false)
        }),
        CheckCase::new("conditional d=64", 1e-4, 64, 32768, |device, size, _| {
            build_conditional_runner(device, size, false)
        }),
        CheckCase {
            count_work: |[n, ..]| 20.0 * n,
            ..CheckCase::new("conditional lists", 1e-4, 10, 1 << 18, |device, size, _| {
                build_conditional_runner(device, size, true)
            })
        },
        CheckCase::new("neighbours", 1e-12, 64, 32768, build_neighbours_runner),
        CheckCase {
            max_size: [65536, 8192, 784],
            unit: "FLOP",
            count_work: |[n, m, d]| 2.0 * n * m * d,
            ..CheckCase::new("signs", 1e-5, 70, 0, build_signs_runner)
        },
        CheckCase {
            comparison_sizes: [[25, 14, 1], [130, 41, 1]],
            ..CheckCase::new("wdwd", 1e-9, 1, 2048, |device, size, _| {
                build_regularised_runner(device, size, true)
            })
        },
        CheckCase {
            comparison_sizes: [[25, 14, 1], [130, 41, 1]],
            ..CheckCase::new("log_squared", 1e-9, 1, 2048, |device, size, _| {
                build_regularised_runner(device, size, false)
            })
        },
    ]);
    cases
}

fn create_sinkhorn_case<T: Real>(
    name: &str,
    tolerance: f64,
    d: usize,
    max_size: usize,
    cost: Option<Cost>,
) -> CheckCase {
    CheckCase {
        count_work: |[n, m, _]| n * m * SINKHORN_ITERATIONS as f64,
        ..CheckCase::new(name, tolerance, d, max_size, build_sinkhorn_runner::<T>(cost))
    }
}

/// Entries are uniform in [-1, 1).
fn generate_uniform_matrix<T: Real>(seed: u64, rows: usize, cols: usize) -> Result<Matrix<T>> {
    let mut rng = SmallRng::seed_from_u64(seed);
    Matrix::from_vec((0..rows * cols).map(|_| T::from_f64(rng.random_range(-1.0..1.0))).collect(), rows, cols)
}

fn copy_entries(view: View<'_>) -> Result<Vec<f64>> {
    view.to_matrix().map(Matrix::into_vec)
}

/// Uses a tape, so that the operands stay on the device.
fn build_dense_runner(
    device: &Device,
    [n, m, d]: [usize; 3],
    mode: RunMode,
    precision: Precision,
) -> Result<KernelRunner> {
    let mut tape = Tape::new(device.clone(), precision);
    let [x, w, bias] = [(1, n, d), (2, m, d), (3, 1, m)]
        .map(|(seed, rows, cols)| tape.constant(&generate_uniform_matrix::<f64>(seed, rows, cols)?));
    let mut y = tape.dense(x?, w?, Some(bias?), true)?;
    if mode == RunMode::Time {
        let row = tape.indices(1)?;
        tape.set_indices(row, &[0])?;
        y = tape.gather(y, row)?;
    }
    Ok(Box::new(move || Ok(vec![copy_entries(tape.evaluate(y)?)?])))
}

/// Covers forward and backward matrix multiplication, element-wise kernels, gather and both optimisers. The comparison
/// takes enough steps to replay a CUDA graph.
fn build_training_step_runner(device: &Device, [n, m, d]: [usize; 3], mode: RunMode) -> Result<KernelRunner> {
    let mut tape = Tape::new(device.clone(), Precision::F32);
    let (x, row_indices, labels) =
        (tape.constant(&generate_uniform_matrix::<f32>(1, n, d)?)?, tape.indices(n)?, tape.indices(n)?);
    tape.set_indices(row_indices, &(0..n).map(|i| (i * i % n) as u32).collect::<Vec<_>>())?;
    tape.set_indices(labels, &(0..n).map(|i| (i % 10) as u32).collect::<Vec<_>>())?;
    let (network, noisy) = (Mlp::new(&mut tape, &[d, m, 10], 0)?, tape.noise(x, 0.1, 0)?);
    let logits = network.forward(&mut tape, noisy)?;
    let gathered = tape.gather(logits, row_indices)?;
    let (entropy, squares) = (tape.cross_entropy(gathered, labels)?, tape.dot(logits, logits, Axis::All)?);
    let penalty = tape.scale(squares, 0.01 / n as f64)?;
    let loss = tape.add(entropy, penalty)?;
    let mut optimizers = [Optimizer::adam_with(1e-3, [0.9, 0.999], 1e-3), Optimizer::sgd(1e-2, 0.9)];
    Ok(Box::new(move || {
        if mode == RunMode::Time {
            return Ok(vec![vec![tape.step(loss, &mut optimizers[0])?]]);
        }
        let losses = (0..8).map(|step| tape.step(loss, &mut optimizers[step / 6])).collect::<Result<_>>()?;
        Ok(vec![losses, copy_entries(tape.value(network.layers[1].w)?)?])
    }))
}

/// Runs a fixed number of Sinkhorn iterations on point clouds, or on a cost matrix if `cost` is `None`. The comparison
/// also covers the plan, its product, the matches and the gradient.
fn build_sinkhorn_runner<T: Real>(
    cost: Option<Cost>,
) -> impl Fn(&Device, [usize; 3], RunMode) -> Result<KernelRunner> {
    move |device, [n, m, d], mode| {
        let (x, y) = (
            generate_uniform_matrix::<T>(1, n, if cost.is_some() { d } else { m })?,
            generate_uniform_matrix::<T>(2, m, d)?,
        );
        let solver =
            Sinkhorn::new().device(device.clone()).relative_eps(0.2).fixed_iterations(SINKHORN_ITERATIONS);
        Ok(Box::new(move || {
            let problem = cost.map_or(Problem::matrix(&x), |cost| Problem::points(&x, &y).cost(cost));
            let solution = solver.solve(&problem)?;
            let mut outputs = vec![
                vec![solution.eps],
                vec![solution.transport_cost],
                [&solution.f[..], &solution.g].concat(),
            ];
            if mode == RunMode::Compare {
                let coupling = solver.coupling(&problem, &solution)?;
                outputs.extend(
                    [coupling.plan()?, coupling.apply(&y)?, coupling.matches(3)?.mass].map(Matrix::into_vec),
                );
                outputs.extend(cost.map(|_| coupling.gradient_y()).transpose()?.map(Matrix::into_vec));
            }
            Ok(outputs)
        }))
    }
}

/// Covers the values and the gradients of conditional transport.
fn build_conditional_runner(
    device: &Device,
    [n, m, d]: [usize; 3],
    has_target_lists: bool,
) -> Result<KernelRunner> {
    let (runtime, x, y) = (
        Runtime::new(device.clone()),
        generate_uniform_matrix::<f32>(1, n, d)?,
        generate_uniform_matrix::<f32>(2, m, d)?,
    );
    let starts: Vec<u32> = (0..=n as u32).map(|i| 20 * i).collect();
    let targets: Vec<u32> = (0..20 * n).map(|edge| (edge * 7919 % m) as u32).collect();
    Ok(Box::new(move || {
        let mut problem: Conditional<View<'_>, &[u32]> = Conditional::between(&x, &y, 1.0);
        if has_target_lists {
            let prior = Prior::StudentT { x: (&x).into(), y: (&y).into(), cost: PairCost::default() };
            problem = problem.support(Support::Lists { starts: &starts, targets: &targets }).prior(prior);
        }
        let gradients = problem.gradients(&runtime, None)?;
        Ok(vec![
            problem.values(&runtime)?,
            gradients.x.into_vec(),
            gradients.y.into_vec(),
            gradients.target_costs,
        ])
    }))
}

fn build_neighbours_runner(device: &Device, [n, m, d]: [usize; 3], _: RunMode) -> Result<KernelRunner> {
    let (runtime, queries, points) = (
        Runtime::new(device.clone()),
        generate_uniform_matrix::<f32>(1, n, d)?,
        generate_uniform_matrix::<f32>(2, m, d)?,
    );
    Ok(Box::new(move || {
        let found = nearest_neighbours(&runtime, &points, Some((&queries).into()), 10)?;
        Ok(vec![found.indices.as_slice().iter().map(|&j| j.into()).collect(), found.distances.into_vec()])
    }))
}

fn build_signs_runner(device: &Device, [n, m, d]: [usize; 3], _: RunMode) -> Result<KernelRunner> {
    let (runtime, x) = (Runtime::new(device.clone()), generate_uniform_matrix::<f32>(1, n, d)?);
    Ok(Box::new(move || Ok(vec![sign_product(&runtime, &x, 0, 0..m as u64)?.into_vec()])))
}

fn build_regularised_runner(device: &Device, [n, m, _]: [usize; 3], is_wdwd: bool) -> Result<KernelRunner> {
    let (runtime, c, lambda) =
        (Runtime::new(device.clone()), generate_uniform_matrix::<f32>(1, n, m)?, 1.0 / (n * m) as f64);
    Ok(Box::new(move || {
        let solution =
            if is_wdwd { wdwd(&runtime, &c, 4.0 * lambda) } else { log_squared(&runtime, &c, 0.1 * lambda) }?;
        Ok(vec![vec![solution.value], solution.plan.into_vec()])
    }))
}
