//! The differential test of the two controllers: the device's replays the statistics that the host's has received.

use std::collections::BTreeSet;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::commands::{self, CostStatistics, VectorAddresses};
use crate::array::{Dtype, MatrixView};
use crate::backend::sinkhorn::{
    self as host, Command, Controller, Event, Initialization, MarginalPenalty, ProblemDescriptor,
};
use crate::backend::{Context, TransportKernels};
use crate::cpu::{Cpu, Isa};
use crate::cuda::Cuda;
use crate::cuda::driver::{DevicePtr, LaunchConfig, LaunchContext};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::geometry::{Cost, Geometry};

pub(in crate::cuda) const REPLAY_LAYOUTS: &[TypeLayout] =
    &[MarginalTotals::LAYOUT, ControllerConfig::LAYOUT, ReplayStep::LAYOUT, ReplayArgs::LAYOUT];

mirror_struct! {
    struct MarginalTotals { row_total: f64, column_total: f64, row_rho: f64, column_rho: f64 }
}

mirror_struct! {
    struct ControllerConfig {
        final_eps: f64,
        tol: f64,
        totals: MarginalTotals,
        cost_statistics: CostStatistics,
        machine_epsilon: f64,
        divergence: f64,
        column_count: usize,
        iteration_limit: usize,
        annealing_stage_count: i64,
        is_fixed: usize,
        is_symmetric: usize,
        starts_from_kernel: usize,
    }
}

mirror_struct! {
    struct ReplayStep { results: commands::CommandResults, excess: f64 }
}

mirror_struct! {
    struct ReplayArgs {
        config: ControllerConfig,
        initialization: i64,
        step_count: usize,
        vectors: DevicePtr,
        softmins: DevicePtr,
        steps: DevicePtr,
        lists: DevicePtr,
    }
}

/// The controllers only compute these addresses.
const VECTORS: VectorAddresses =
    VectorAddresses { first: DevicePtr(1 << 20), len: POINT_COUNT, softmins: DevicePtr(8) };
const POINT_COUNT: usize = 24;

/// What the host's controller received and queued in one solve.
struct Recording {
    args: ReplayArgs,
    steps: Vec<ReplayStep>,
    lists: Vec<commands::CommandList>,
    /// The rare transitions that the solve took.
    transitions: BTreeSet<String>,
}

fn convert_config(config: &host::ControllerConfig) -> ControllerConfig {
    let host::MarginalTotals { row_total, column_total, row_penalty, column_penalty } = config.totals;
    let host::CostStatistics { mean, deviation, interaction } = config.cost_statistics;
    ControllerConfig {
        final_eps: config.final_eps,
        tol: config.tol,
        totals: MarginalTotals {
            row_total,
            column_total,
            row_rho: row_penalty.rho(),
            column_rho: column_penalty.rho(),
        },
        cost_statistics: CostStatistics { mean, deviation, interaction },
        machine_epsilon: config.machine_epsilon,
        divergence: config.divergence,
        column_count: config.column_count,
        iteration_limit: config.iteration_limit,
        annealing_stage_count: config.annealing_stage_count.into(),
        is_fixed: config.is_fixed.into(),
        is_symmetric: config.is_symmetric.into(),
        starts_from_kernel: config.starts_from_kernel.into(),
    }
}

fn convert_results(results: &host::CommandResults) -> commands::CommandResults {
    let host::SemiDualStats { row_value, column_value, error, truncation, rounding, is_f64 } = results.stats;
    let mut converted = commands::CommandResults {
        stats: commands::SemiDualStats {
            row_value,
            column_value,
            error,
            truncation,
            rounding,
            is_f64: is_f64.into(),
        },
        transport_cost: results.iterate.transport_cost,
        ..Default::default()
    };
    converted.scalars[..2].copy_from_slice(&[results.scalars.slope, results.scalars.direction_norm]);
    converted.scalars[2..].copy_from_slice(&results.scalars.history_products);
    converted
}

fn pick<T: Copy>(rng: &mut Xoshiro256PlusPlus, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// Solves a random problem on the CPU. Distant clusters with uneven weights make plateaus and rejected steps likely.
fn record_solve(seed: u64) -> Recording {
    let rng = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    let (gap, is_fixed, is_symmetric) = (pick(rng, &[0.0, 3.0, 300.0]), seed % 7 == 1, seed % 7 == 2);
    let [x, y] = [(); 2].map(|()| {
        (0..2 * POINT_COUNT)
            .map(|index| rng.random::<f32>() + gap * (index / POINT_COUNT) as f32)
            .collect::<Vec<_>>()
    });
    let (a, mut b) =
        (vec![1.0 / POINT_COUNT as f64; POINT_COUNT], vec![1.0 / POINT_COUNT as f64; POINT_COUNT]);
    let imbalance = if is_symmetric { 0.0 } else { pick(rng, &[0.0, 2e-3, 2e-2]) };
    (b[0], b[POINT_COUNT - 1]) = (b[0] + imbalance, b[POINT_COUNT - 1] - imbalance);
    let [x, y] = [&x, if is_symmetric { &x } else { &y }]
        .map(|points| MatrixView::new(points, POINT_COUNT, 2).unwrap().into());
    let row_penalty = MarginalPenalty::from_rho(pick(rng, &[None, None, None, Some(0.01), Some(5.0)]));
    let column_penalty =
        if is_symmetric { row_penalty } else { pick(rng, &[row_penalty, MarginalPenalty::Exact]) };
    let descriptor = ProblemDescriptor {
        geometry: Geometry::Points { x, y, cost: pick(rng, &[Cost::SqEuclidean, Cost::L1]) },
        a: &a,
        b: &b,
        unscaled_a: &a,
        row_penalty,
        column_penalty,
        precision: Dtype::F32,
        vector_count: Controller::VECTOR_COUNT,
        is_ordered: false,
    };
    let cpu = Cpu::new(Isa::best());
    let mut loaded = cpu.load_problem(descriptor, Context::default()).unwrap();
    let (initialization, code) = pick(
        rng,
        &[(Initialization::Cold, -2), (Initialization::Warm, -1), (Initialization::Coarse { stage: 1 }, 1)],
    );
    let row_total = pick(rng, &[1.0, 40.0]);
    let config = host::ControllerConfig {
        final_eps: pick(rng, &[1.0, 0.03, 1e-3, 1e-9]),
        tol: pick(rng, &[0.05, 1e-3, 1e-4]),
        totals: host::MarginalTotals {
            row_total,
            column_total: row_total * pick(rng, &[1.0, 1.00001]),
            row_penalty,
            column_penalty,
        },
        cost_statistics: loaded
            .compute_results(&[Command::ComputeCostStatistics { exact: true }])
            .unwrap()
            .cost_statistics,
        machine_epsilon: Dtype::F32.epsilon(),
        divergence: pick(rng, &[f64::INFINITY, 1e-3]),
        column_count: POINT_COUNT,
        iteration_limit: pick(rng, if is_fixed { &[1, 2, 6] } else { &[4, 300, 300] }),
        annealing_stage_count: pick(rng, &[0, 3]),
        is_fixed,
        is_symmetric,
        starts_from_kernel: is_fixed && code == -2,
    };

    let args = ReplayArgs { config: convert_config(&config), initialization: code, ..ReplayArgs::default() };
    let mut recording =
        Recording { args, steps: Vec::new(), lists: Vec::new(), transitions: BTreeSet::new() };
    let (commands, mut results, mut refinement_count) = (&mut Vec::new(), host::CommandResults::default(), 0);
    let mut controller = Controller::start(config, initialization, commands);
    loop {
        let mut converted = commands::CommandList::default();
        commands.iter().for_each(|&command| converted.push(command, VECTORS, DevicePtr::default()));
        recording.lists.push(converted);
        let is_recovering = commands.iter().any(|command| matches!(command, Command::AddScalar { .. }));
        for (name, is_taken) in [("recovery", is_recovering), ("f64", converted.request.use_f64 != 0)] {
            recording.transitions.extend(is_taken.then(|| name.to_owned()));
        }
        if commands.is_empty() || loaded.execute(commands, &mut results).is_err() {
            recording.transitions.insert(format!("{:?}", controller.termination));
            return recording;
        }
        commands.clear();
        let mut step = ReplayStep { results: convert_results(&results), excess: 0.0 };
        if controller.advance(&results.stats, &results.scalars, commands) == Event::IterateReady
            && !controller.repeat_if_imprecise(results.iterate.transport_cost, commands)
            && !(is_fixed || controller.has_failed() || refinement_count == 2)
        {
            (step.excess, refinement_count) = (pick(rng, &[1.5, 1e3]), refinement_count + 1);
            controller.refine(step.excess, commands);
        }
        recording.steps.push(step);
    }
}

fn replay_on_device(cuda: &Cuda, recording: &Recording) -> crate::Result<Vec<commands::CommandList>> {
    let mut ctx = LaunchContext::begin(cuda, Context::default())?;
    let mut lists = vec![commands::CommandList::default(); recording.lists.len()];
    let args = ReplayArgs {
        step_count: recording.steps.len(),
        vectors: VECTORS.first,
        softmins: VECTORS.softmins,
        steps: ctx.stage_slice(&recording.steps)?,
        lists: ctx.stage_slice(&lists)?,
        ..recording.args
    };
    let config = LaunchConfig::for_blocks(1).with_min_shared_bytes(crate::cuda::team::STATE_BYTES);
    ctx.launch_kernel(Module::ReplayController, c"replay_controller", config, &args)?;
    ctx.copy_to_host(args.lists, &mut lists)?;
    ctx.finish().map(|_| lists)
}

/// The exact fields and the real numbers of a list.
fn split_fields(list: &commands::CommandList) -> (Vec<u64>, Vec<f64>) {
    let request = list.request;
    let addresses = [request.potential, request.gradient, request.preconditioner, request.direct_update];
    let mut words = addresses.map(|address| address.0).to_vec();
    words.extend([request.curvature, request.use_f64, request.unscaled_rows].map(|flag| flag as u64));
    let mut reals = vec![request.eps, request.accuracy, request.negligible_mass];
    for command in &list.commands[..list.len] {
        words.extend([bytemuck::cast(command.opcode), command.scalar_index as u64, command.x.0, command.y.0]);
        reals.extend([command.alpha, command.beta]);
    }
    (words, reals)
}

#[test]
#[ignore = "needs a GPU or the emulator; scripts/test-cuda runs it"]
fn device_controller_matches_host() {
    let (cuda, mut transitions) = (Cuda::open(0).unwrap(), BTreeSet::new());
    for seed in 0..300 {
        let recording = record_solve(seed);
        for (step, (actual, expected)) in
            replay_on_device(&cuda, &recording).unwrap().iter().zip(&recording.lists).enumerate()
        {
            let [(words, reals), (expected_words, expected_reals)] = [actual, expected].map(split_fields);
            assert_eq!(words, expected_words, "seed {seed}, step {step}");
            // The recursion of L-BFGS cancels, so its coefficients are compared relative to the largest.
            let scale = expected_reals[3..].iter().fold(0.0, |max, real| real.abs().max(max));
            for (index, (real, expected)) in reals.into_iter().zip(expected_reals).enumerate() {
                let tolerance = 1e-6 * if index < 3 { expected } else { scale };
                assert!(
                    (real - expected).abs() <= tolerance,
                    "seed {seed}, step {step}: {real} is not {expected}"
                );
            }
        }
        transitions.extend(recording.transitions);
    }
    assert_eq!(
        Vec::from_iter(transitions),
        ["Completed", "IterationLimit", "RoundingLimit", "f64", "recovery"]
    );
}
