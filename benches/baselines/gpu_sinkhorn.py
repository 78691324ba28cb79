"""Sinkhorn against FlashSinkhorn, in f32.

Both take CUDA tensors, wasserkern through `wk.torch`. Each time includes one final synchronisation.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import point_clouds
import torch
import wasserkern as wk
from flash_sinkhorn.sinkhorn_solvers import sinkhorn_flashstyle_alternating, sinkhorn_flashstyle_symmetric
from gpu_timing import GpuTimer, print_summary
from problem import Problem, compute_cost_std
from report import format_milliseconds, format_target_status, print_table
from triton.runtime.autotuner import Autotuner

TOL = 1e-3
SEARCH_TIMEOUT_SECONDS, QUICK_SEARCH_TIMEOUT_SECONDS = 8, 1
"""Timeout of the search for a baseline's required iteration count."""

BATCH_TARGET_SECONDS = 2e-3
"""The target for 256 problems of 256 points, with their gradients."""

Solve = Callable[[int], tuple[Any, Any]]
"""Maps an iteration count to the potentials."""


def _build_problem(n: int, d: int, relative_eps: float, seed: int = 0) -> Problem:
    rng = np.random.default_rng(seed)
    x, y = (point_clouds.sample_mixture(rng, n, d).astype(np.float32) for _ in range(2))
    # Centring reduces cancellation in the baseline's expansion |x|^2 + |y|^2 - 2 x.y.
    x, y = x - x.mean(axis=0), y - x.mean(axis=0)
    return Problem(x, y, relative_eps * compute_cost_std(x, y), TOL)


def _compute_device_marginal_error(timer: GpuTimer, problem: Problem, potentials: tuple[Any, Any]) -> float:
    """Equivalent to `problem.compute_marginal_error`, on the device."""
    arrays = (problem.x, problem.y, *potentials)
    x, y, f, g = (torch.as_tensor(array).to(timer.device, torch.float64) for array in arrays)
    (n, m), error, column_sums = problem.shape, 0.0, torch.zeros_like(g)
    f, g = f - x.square().sum(1), g - y.square().sum(1)
    for x_block, f_block in zip(x.split((1 << 27) // m), f.split((1 << 27) // m), strict=True):
        plan = torch.addmm(g, x_block, y.T, alpha=2).add_(f_block[:, None]).div_(problem.eps).exp_()
        error += float((plan.sum(1) / m - 1).abs().sum()) / n
        column_sums += plan.sum(0)
    error += float((column_sums / n - 1).abs().sum()) / m
    return error if np.isfinite(error) else np.inf


def _prepare_baselines(timer: GpuTimer, problem: Problem, tf32: bool = False) -> list[Solve]:
    """Returns the alternating solver, and the symmetric solver with eps annealed by factors of 2."""
    x, y = timer.create_tensor(problem.x), timer.create_tensor(problem.y)
    operands = (x, y, *(torch.full((n,), 1 / n, device=timer.device) for n in problem.shape))
    options = {"allow_tf32": tf32, "autotune": not (tf32 or timer.is_dry_run or timer.is_quick)}
    halvings = int(np.log2(compute_cost_std(problem.x, problem.y) / problem.eps))
    annealing_schedule = [problem.eps * 2**k for k in range(halvings, 0, -1)]
    baselines: list[Solve] = [
        lambda iteration_count: sinkhorn_flashstyle_alternating(
            *operands, eps=problem.eps, n_iters=iteration_count, **options
        ),
        lambda iteration_count: sinkhorn_flashstyle_symmetric(
            *operands,
            eps_list=annealing_schedule + [problem.eps] * iteration_count,
            last_extrapolation=False,
            **options,
        ),
    ]
    for solve in baselines:
        solve(1)
    return baselines


def _iterate_sizes(sizes: list[int]) -> Iterator[int]:
    """Yields `sizes`. The last reuses the previous Triton configurations: autotuning would take minutes."""
    yield from sizes[:-1]
    with ExitStack() as patches:
        for autotuner in gc.get_objects():
            if type(autotuner) is Autotuner and hasattr(autotuner, "best_config"):
                patches.enter_context(mock.patch.object(autotuner, "configs", [autotuner.best_config]))
        yield sizes[-1]


def _measure_time_to_tolerance(timer: GpuTimer, problem: Problem, solve: Solve) -> tuple[float, str]:
    """Returns the time of the smallest iteration count that reaches TOL, bisected to within 12.5%, and "".

    If the search times out, returns the time of the largest count known to be insufficient, and ">".
    """
    timeout_seconds = QUICK_SEARCH_TIMEOUT_SECONDS if timer.is_quick else SEARCH_TIMEOUT_SECONDS
    low, high, deadline = 0, math.inf, time.monotonic() + timeout_seconds
    while high - low > max(1, low // 8):
        if time.monotonic() > deadline and low > 0:
            return timer.measure_min_time(partial(solve, low)), ">"
        iteration_count = max(4, 2 * low) if high == math.inf else int(low + high) // 2
        low, high = (
            (iteration_count, high)
            if _compute_device_marginal_error(timer, problem, solve(iteration_count)) > TOL
            else (low, iteration_count)
        )
    return timer.measure_min_time(partial(solve, int(high))), ""


def _measure_baseline_time(timer: GpuTimer, problem: Problem) -> tuple[float, str]:
    """Times the faster method, given its required iteration count."""
    return min(
        _measure_time_to_tolerance(timer, problem, solve) for solve in _prepare_baselines(timer, problem)
    )


def _prepare_solve(timer: GpuTimer, problem: Problem) -> Callable[..., Any]:
    """wasserkern's value as a function of its remaining options."""
    x, y = timer.create_tensor(problem.x), timer.create_tensor(problem.y)
    return partial(wk.torch.sinkhorn, x, y, eps=problem.eps, device="cuda")


def _validate_value(timer: GpuTimer, problem: Problem, value: float, solution: Any) -> None:
    """`wk.torch` returns no potentials, so its `value` is compared with that of a validated `solution`."""
    if not abs(value - solution.value) <= TOL * abs(solution.value):
        raise ArithmeticError(f"value {value} differs from {solution.value} at shape {problem.shape}")
    error = _compute_device_marginal_error(timer, problem, (solution.f.copy(), solution.g.copy()))
    if not error <= TOL:
        raise ArithmeticError(f"marginal error {error:.1e} exceeds {TOL} at shape {problem.shape}")


def _measure_iteration_time(timer: GpuTimer, solve: Callable[[int], object], iteration_count: int) -> float:
    solve(2 * iteration_count)
    short_seconds, long_seconds = (
        timer.measure_min_time(partial(solve, iterations))
        for iterations in (iteration_count, 2 * iteration_count)
    )
    return max(long_seconds - short_seconds, 1e-9) / iteration_count


def report_single(timer: GpuTimer, d: int) -> None:
    sizes = [40] if timer.is_dry_run else [1000, 10_000] if timer.is_quick else [1000, 10_000, 100_000]
    relative_eps_values = [1.0] if timer.is_dry_run else [0.05, 0.01]
    ratios: list[float] = []

    def generate_iteration_rows() -> Iterator[list[str]]:
        for n in _iterate_sizes(sizes):
            problem, iteration_count = _build_problem(n, d, 0.05), {1000: 100, 10_000: 10}.get(n, 2)
            compute_value = _prepare_solve(timer, problem)

            def solve(iteration_count: int, compute_value: Callable[..., Any] = compute_value) -> object:
                return compute_value(fixed_iterations=iteration_count)

            wasserkern_seconds = _measure_iteration_time(timer, solve, iteration_count)
            f32_seconds, tf32_seconds = (
                min(
                    _measure_iteration_time(timer, baseline, iteration_count)
                    for baseline in _prepare_baselines(timer, problem, tf32)
                )
                for tf32 in (False, True)
            )
            ratios.append(f32_seconds / wasserkern_seconds)
            yield [
                str(n),
                *map(format_milliseconds, (f32_seconds, tf32_seconds, wasserkern_seconds)),
                f"{f32_seconds / wasserkern_seconds:.2f}x",
            ]

    def generate_solve_rows() -> Iterator[list[str]]:
        for n, relative_eps in (
            (n, relative_eps) for n in _iterate_sizes(sizes) for relative_eps in relative_eps_values
        ):
            problem = _build_problem(n, d, relative_eps)
            solve = _prepare_solve(timer, problem)
            solution = wk.sinkhorn(problem.x, problem.y, eps=problem.eps, device="cuda")
            _validate_value(timer, problem, float(solve()), solution)
            wasserkern_seconds, (baseline_seconds, bound_prefix) = (
                timer.measure_min_time(solve),
                _measure_baseline_time(timer, problem),
            )
            ratios.append(baseline_seconds / wasserkern_seconds)
            yield [
                str(n),
                str(relative_eps),
                bound_prefix + format_milliseconds(baseline_seconds),
                format_milliseconds(wasserkern_seconds),
                f"{bound_prefix}{baseline_seconds / wasserkern_seconds:.2f}x",
            ]

    print_table(
        f"One iteration, d = {d}",
        ["n", "Baseline, ms", "Baseline in TF32, untuned, ms", "wasserkern, ms", "Speed-up"],
        generate_iteration_rows(),
    )
    print_summary(f"Sinkhorn per iteration, d = {d}", ratios, 2)
    ratios.clear()
    print_table(
        f"To an error of {TOL}, d = {d}",
        ["n", "eps / cost std", "Baseline, ms", "wasserkern, ms", "Speed-up"],
        generate_solve_rows(),
    )
    print_summary(f"Sinkhorn to the same error, d = {d}", ratios, 10)


def _measure_batch_times(timer: GpuTimer, problems: list[Problem]) -> list[float]:
    """wasserkern's times for the values, for those and their gradients, and for both as a CUDA graph."""
    arrays = np.stack([p.x for p in problems]), np.stack([p.y for p in problems])
    x, y = (timer.create_tensor(array).requires_grad_() for array in arrays)
    solve = partial(wk.torch.sinkhorn, x, y, eps=problems[0].eps, device="cuda")
    solutions = wk.sinkhorn_batch(*arrays, eps=problems[0].eps, device="cuda")
    for problem, value, solution in zip(problems, solve().tolist(), solutions, strict=True):
        _validate_value(timer, problem, value, solution)
    grad_output = x.new_ones(len(problems))

    def compute_gradients() -> Any:
        return torch.autograd.grad(solve(), (x, y), grad_output)

    actual, expected = compute_gradients()[0][-1].numpy(force=True), solutions[-1].gradient_x()
    if not np.linalg.norm(actual - expected) <= 50 * TOL * np.linalg.norm(expected):
        raise ArithmeticError(f"the gradient in x differs from that of the solution at d = {x.shape[-1]}")
    return [
        timer.measure_min_time(run)
        for run in (solve, compute_gradients, timer.capture_graph(compute_gradients))
    ]


def report_batch(timer: GpuTimer) -> None:
    """The baseline has no batched solver, so its time is extrapolated from `sample_size` problems."""
    problem_count, n, relative_eps = (3, 20, 1.0) if timer.is_dry_run else (256, 256, 0.05)
    sample_size = 1 if timer.is_dry_run else 2 if timer.is_quick else 8
    ratios: list[float] = []
    gradient_seconds: dict[int, float] = {}

    def generate_rows() -> Iterator[list[str]]:
        for d in (3, 64):
            problems = [_build_problem(n, d, relative_eps, seed) for seed in range(problem_count)]
            problems = [Problem(p.x, p.y, problems[0].eps, TOL) for p in problems]
            value_seconds, gradient_seconds[d], graph_seconds = _measure_batch_times(timer, problems)
            baseline_seconds = (
                problem_count
                * sum(_measure_baseline_time(timer, problem)[0] for problem in problems[:sample_size])
                / sample_size
            )
            ratios.append(baseline_seconds / value_seconds)
            yield [
                str(d),
                *map(format_milliseconds, (baseline_seconds, value_seconds)),
                f"{ratios[-1]:.1f}x",
                *map(format_milliseconds, (gradient_seconds[d], graph_seconds)),
            ]

    print_table(
        f"{problem_count} problems of {n} points",
        ["d", "Baseline, ms", "wasserkern, ms", "Speed-up", "With gradients, ms", "As a CUDA graph, ms"],
        generate_rows(),
    )
    print_summary("A batch of small problems", ratios, 20)
    for d, seconds in gradient_seconds.items():
        target_status = format_target_status(seconds <= BATCH_TARGET_SECONDS)
        print(
            f"- The batch with gradients, d = {d}: {format_milliseconds(seconds)} ms. "
            f"Target {BATCH_TARGET_SECONDS * 1e3:g} ms: {target_status}.",
            flush=True,
        )
