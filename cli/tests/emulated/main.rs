//! Tests that need the emulator: kernel mutations, driver failures, and traces of the backend's driver calls.

#[cfg(target_os = "linux")]
mod compilation;
#[cfg(target_os = "linux")]
mod libraries;

use std::process::{Command, Output};

/// Runs the CLI with these environment variables. Returns whether it succeeded, and its stdout and stderr.
fn run_cli(arguments: &[&str], environment: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wasserkern"));
    let Output { status, stdout, stderr } =
        command.args(arguments).envs(environment.iter().copied()).output().unwrap();
    let output = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert!(matches!(status.code(), Some(0..=2)) && !output.contains("panicked"), "{status}: {output}");
    (status.success(), output)
}

#[track_caller]
fn assert_cli_fails(arguments: &[&str], environment: &[(&str, &str)], expected_message: &str) {
    let (succeeded, output) = run_cli(arguments, environment);
    assert!(
        !succeeded && output.contains(expected_message),
        "expected a failure with {expected_message:?}: {output}"
    );
}

#[test]
fn missing_gpu_is_an_error_on_any_machine() {
    assert_cli_fails(&["sinkhorn", "--device", "cuda:4096"], &[], "cuda:4096: ");
}

const SOLVE_ARGUMENTS: [&str; 5] = ["sinkhorn", "--device", "cuda", "--fixed-iterations", "1"];

fn build_check_arguments(check_filter: &str) -> [&str; 6] {
    ["check", "--device", "cuda", "--quick", "--only", check_filter]
}

/// Replaces the first `original` in each kernel file, and expects `wasserkern check` to fail with `expected_message`.
#[track_caller]
fn assert_mutation_detected(check_filter: &str, [original, mutation]: [&str; 2], expected_message: &str) {
    let cache = tempfile::tempdir().unwrap();
    let environment = [
        ("EMULATOR_FIND", original),
        ("EMULATOR_MUTATION", mutation),
        ("WASSERKERN_CACHE", cache.path().to_str().unwrap()),
    ];
    assert_cli_fails(&build_check_arguments(check_filter), &environment, expected_message);
}

/// The emulator's trace of a check that must pass.
fn collect_trace(check_filter: &str, environment: &[(&str, &str)]) -> Vec<String> {
    let (succeeded, output) =
        run_cli(&build_check_arguments(check_filter), &[environment, &[("EMULATOR_TRACE", "1")]].concat());
    assert!(succeeded, "{output}");
    output.lines().filter_map(|line| line.strip_prefix("emulator: ").map(String::from)).collect()
}

#[test]
#[ignore = "needs the emulator"]
fn every_check_passes() {
    let (succeeded, output) = run_cli(&build_check_arguments(""), &[]);
    assert!(succeeded && output.matches(" ok").count() == 18, "{output}");
}

#[test]
#[ignore = "needs the emulator"]
fn wrong_index_is_detected() {
    assert_mutation_detected(
        "dense f64",
        ["lane % 8 + lane / 16 * 8", "lane % 4 + lane / 16 * 8"],
        "1 of 1 checks failed",
    );
    assert_mutation_detected(
        "dense f64",
        ["if (i >= x.rows) {", "if (i > x.rows) {"],
        "pack_operands: an access is outside",
    );
}

#[test]
#[ignore = "needs the emulator"]
fn missing_barrier_or_wait_is_detected() {
    assert_mutation_detected(
        "dense f64",
        ["__syncthreads();  // This stage", "//"],
        "matmul_64x64: two threads have a data race",
    );
    assert_mutation_detected(
        "dense f64",
        ["wait_copies<NUM_STAGES - 2>", "wait_copies<NUM_STAGES - 1>"],
        "before its copy was waited for",
    );
    assert_mutation_detected(
        "wdwd",
        ["__syncthreads();\n        return combine", "return combine"],
        "map_elements: two threads have a data race",
    );
    assert_mutation_detected(
        "wdwd",
        ["if (size <= 32) {", "if (size <= 32 || lane >= 96) {"],
        "barrier is divergent",
    );
}

#[test]
#[ignore = "needs the emulator"]
fn wrong_launch_argument_is_detected() {
    let padded_kernel = "struct PaddedArgs : PackArgs { i64 padding; };\nKERNEL(pack_operands, PaddedArgs,";
    assert_mutation_detected(
        "dense f64",
        ["KERNEL(pack_operands, PackArgs,", padded_kernel],
        "the arguments have the wrong size",
    );
    assert_mutation_detected(
        "dense f64",
        ["2, 2, 2, 6>", "2, 2, 2, 7>"],
        "outside the launch's shared memory",
    );
}

#[test]
#[ignore = "needs the emulator"]
fn layout_mismatch_fails_to_compile() {
    for (mutation, assertion) in [
        (["i64 accumulate, relu;", "i64 accumulate, relu, padding;"], "the size of MatmulArgs is"),
        (["i64 accumulate, relu;", "i64 relu, accumulate;"], "the offset of MatmulArgs::accumulate is"),
        (["i64 accumulate, relu;", "double accumulate, relu;"], "IS_DOUBLE<decltype(MatmulArgs::relu)> is"),
        (["BF16, F16, U32", "F16, BF16, U32"], "the value of ElementType::BF16 is"),
    ] {
        assert_mutation_detected("dense f64", mutation, &format!("static assertion failed: {assertion}"));
    }
}

#[test]
#[ignore = "needs the emulator"]
fn error_names_the_unmet_requirement() {
    assert_cli_fails(
        &SOLVE_ARGUMENTS,
        &[("EMULATOR_CAPABILITY", "70")],
        "the GPU is sm_70, but the kernels require sm_75",
    );
    assert_cli_fails(&SOLVE_ARGUMENTS, &[("EMULATOR_GPU_COUNT", "0")], "no CUDA-capable device");
    assert_cli_fails(
        &["sinkhorn", "--device", "cuda:1"],
        &[],
        "GPU ordinal 1 is out of range: the device count is 1",
    );
    for bytes in ["1000", "4250000"] {
        assert_cli_fails(&SOLVE_ARGUMENTS, &[("EMULATOR_MEMORY", bytes)], "bytes for data on the GPU");
    }
    assert_mutation_detected(
        "dense f64",
        ["struct PackArgs {", "struct {{"],
        "cannot compile gemm/matmul.cu for sm_90",
    );
}

#[test]
#[ignore = "needs the emulator"]
fn oldest_and_newest_gpus_are_accepted() {
    for capability in ["75", "120"] {
        let events = collect_trace("wdwd", &[("EMULATOR_CAPABILITY", capability)]);
        assert!(events.iter().any(|event| event.starts_with("launch")), "{events:?}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn second_run_uses_kernel_cache() {
    let directory = tempfile::tempdir().unwrap();
    let cache = directory.path().join("cache");
    let count_compilations = || {
        let events = collect_trace("wdwd", &[("WASSERKERN_CACHE", cache.to_str().unwrap())]);
        events.iter().filter(|event| event.starts_with("compile")).count()
    };
    assert_eq!([count_compilations(), count_compilations()], [1, 0]);
}

#[test]
#[ignore = "needs the emulator"]
fn repeated_training_step_is_one_graph_with_resident_data() {
    let events = collect_trace("training step", &[]);
    let last_graph = events.iter().rposition(|event| event.starts_with("graph")).unwrap();
    let previous_graph = events[..last_graph].iter().rposition(|event| event.starts_with("graph")).unwrap();
    let step: Vec<_> = events[previous_graph..last_graph]
        .iter()
        .map(|event| event.split_once(' ').unwrap_or((event, "0")))
        .collect();
    let find_max = |kind| {
        step.iter().filter(|event| event.0 == kind).map(|event| event.1.parse::<usize>().unwrap()).max()
    };
    assert!(step.iter().all(|(kind, _)| !["launch", "allocation"].contains(kind)), "{step:?}");
    assert!(
        find_max("graph") > Some(20) && find_max("download") <= Some(32) && find_max("upload") < Some(4096),
        "{step:?}"
    );
}

#[test]
#[ignore = "needs the emulator"]
fn small_problem_takes_one_launch_per_iteration() {
    let events = collect_trace("sinkhorn d=3", &[]);
    let count_events = |name| events.iter().filter(|event| *event == name).count();
    // The solve's last launch is its second `compute_moments`.
    let end = (0..events.len()).filter(|&index| events[index] == "launch compute_moments").nth(1).unwrap();
    // Ten iterations, the first column scaling, the point statistics, the cost statistics and the final iterate.
    assert_eq!(events[..end].iter().filter(|event| *event == "launch run_stages").count(), 14);
    assert_eq!(count_events("launch run_pass"), 0);
}
