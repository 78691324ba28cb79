"""The sections of the Sinkhorn report, with their numeric targets."""

import statistics
from dataclasses import dataclass

import measurements
from baseline_runner import find_fastest
from cases import Case
from report import format_milliseconds, format_target_status, get_device_name, print_table
from timing import BenchmarkResult

MEAN_TARGET = 10
MIN_SPEEDUP_TARGET = 8
MATMUL_RATIO_TARGET = 1.3
ITERATION_TARGET = 3
AVX512_ENTRIES_TARGET = 4e9
SCALING_TARGET = 1.8
MEMORY_TARGET = 500e6


@dataclass(frozen=True)
class CaseComparison:
    case: Case
    wasserkern: BenchmarkResult | None
    baselines: list[BenchmarkResult]
    product_seconds: float
    """The time of x y^T alone."""

    @property
    def wasserkern_seconds(self) -> float | None:
        return self.wasserkern.seconds if self.wasserkern else None

    @property
    def ratio(self) -> float | None:
        best = find_fastest(self.baselines)
        return best[1] / self.wasserkern_seconds if best and self.wasserkern_seconds else None

    def format_status(self) -> str:
        if self.wasserkern is None:
            return ""
        if not self.wasserkern_seconds:
            return f"**missed**: {self.wasserkern.status}, {self.wasserkern.note}"
        if self.ratio is None:
            return "no baseline finished"
        if self.ratio >= MIN_SPEEDUP_TARGET:
            return "met"
        matmul_ratio = self.wasserkern_seconds / self.product_seconds
        status = format_target_status(matmul_ratio <= MATMUL_RATIO_TARGET)
        return f"{status}: {matmul_ratio:.2f}x the matmul time"


def report_comparison(rows: list[CaseComparison], notices: list[str]) -> None:
    def format_row(row: CaseComparison) -> list[str]:
        name, seconds = find_fastest(row.baselines) or ("none", None)
        incorrect = ", ".join(
            baseline.implementation for baseline in row.baselines if baseline.status == "incorrect"
        )
        ratio = "" if row.ratio is None else f"{row.ratio:.1f}x"
        times = map(format_milliseconds, [seconds, row.wasserkern_seconds, row.product_seconds])
        return [row.case.name, name, *times, ratio, row.format_status(), incorrect]

    header = [
        "Case",
        "Fastest correct baseline",
        "Baseline, ms",
        "wasserkern, ms",
        "x·yᵀ alone, ms",
        "Speed-up",
        "Target",
        "Incorrect outputs",
    ]
    print_table("From points to marginal error 1e-3 (f32) or 1e-8 (f64)", header, map(format_row, rows))
    print()
    ratios = {row.case.name: row.ratio for row in rows if row.ratio is not None}
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        failed_count = sum(row.wasserkern is not None and row.wasserkern.status != "ok" for row in rows)
        exclusion_note = f", excluding {failed_count} that wasserkern failed" if failed_count else ""
        print(
            f"- Geometric mean of {len(ratios)} cases{exclusion_note}: **{mean:.1f}x**. "
            f"Target {MEAN_TARGET}x: {format_target_status(mean >= MEAN_TARGET and not failed_count)}."
        )
        worst_case = min(ratios, key=ratios.__getitem__)
        missed_count = sum("missed" in row.format_status() for row in rows)
        minimum_status = f"**missed** in {missed_count}" if missed_count else "met"
        print(
            f"- Minimum: **{ratios[worst_case]:.1f}x** ({worst_case}). The target is {MIN_SPEEDUP_TARGET}x, "
            f"or within {MATMUL_RATIO_TARGET}x of the time of x·yᵀ alone: {minimum_status}."
        )
    crashes = [
        f"{baseline.implementation} crashed on {row.case.name}: {baseline.note}"
        for row in rows
        for baseline in row.baselines
        if baseline.status == "crashed"
    ]
    for notice in (*notices, *crashes):
        print(f"- {notice}")


def report_iteration(seed: int) -> None:
    has_avx512 = "avx512" in get_device_name()

    def measure_row(case: Case) -> list[str]:
        problem = case.build_problem(seed)
        pot_seconds, wasserkern_seconds = (
            measurements.measure_pot_iteration_time(problem),
            measurements.measure_iteration_time(problem, measurements.count_cores()),
        )
        entries_per_second = case.n * case.m / measurements.measure_iteration_time(problem, 1)
        is_met = (
            entries_per_second >= AVX512_ENTRIES_TARGET
            if has_avx512
            else pot_seconds / wasserkern_seconds >= ITERATION_TARGET
        )
        times = format_milliseconds(pot_seconds), format_milliseconds(wasserkern_seconds)
        return [
            case.name,
            *times,
            f"{pot_seconds / wasserkern_seconds:.1f}x",
            f"{entries_per_second:.2e}",
            format_target_status(is_met),
        ]

    target = f"{AVX512_ENTRIES_TARGET:.0e} entries/s" if has_avx512 else f"{ITERATION_TARGET}x"
    header = [
        "Case",
        "POT f32, ms",
        "wasserkern, ms",
        "Speed-up",
        "Entries/s on one core",
        f"Target {target}",
    ]
    print_table("Time per iteration", header, map(measure_row, measurements.ITERATION_CASES))


def report_scaling(seed: int) -> None:
    def measure_row(case: Case) -> list[str]:
        one_thread_seconds, two_thread_seconds = (
            measurements.measure_solve_time(case.build_problem(seed), thread_count) for thread_count in (1, 2)
        )
        times = format_milliseconds(one_thread_seconds), format_milliseconds(two_thread_seconds)
        return [
            case.name,
            *times,
            f"{one_thread_seconds / two_thread_seconds:.2f}x",
            format_target_status(one_thread_seconds / two_thread_seconds >= SCALING_TARGET),
        ]

    header = ["Case", "One thread, ms", "Two threads, ms", "Speed-up", f"Target {SCALING_TARGET}x"]
    print_table("Thread scaling", header, map(measure_row, measurements.SCALING_CASES))


def report_memory(seed: int) -> None:
    peak_bytes, seconds = measurements.measure_peak_memory(measurements.MEMORY_CASE.build_problem(seed))
    header = ["Case", "Seconds", "Peak resident memory, MB", f"Target {MEMORY_TARGET / 1e6:.0f} MB"]
    cells = [
        measurements.MEMORY_CASE.name,
        f"{seconds:.1f}",
        f"{peak_bytes / 1e6:.0f}",
        format_target_status(peak_bytes < MEMORY_TARGET),
    ]
    print_table("Memory for the value and its gradient", header, [cells])
