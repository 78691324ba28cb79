"""Measures peak FLOP/s, time per iteration, thread scaling and peak memory."""
# mypy: disable-error-code="import-not-found, import-untyped"

import os
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
import solvers
from cases import Case
from problem import Problem
from timing import measure_min_time, run_isolated, time_call

ITERATION_CASES = [Case("mixture", 3, size, size, 0.05) for size in (500, 2000, 8000)]
SCALING_CASES = [Case("mixture", 3, 16_000, 16_000, 0.01), Case("mixture", 64, 8000, 8000, 0.01)]
MEMORY_CASE = Case("mixture", 64, 50_000, 50_000, 0.05)

SHORT_RUN_ITERATIONS, LONG_RUN_ITERATIONS = 10, 50
"""The time per iteration comes from the difference between these two runs, which cancels the set-up time."""


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _time_matmul_flops() -> float:
    size = 3072
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    run_matmul = partial(np.matmul, matrix, matrix.copy(), out=np.empty_like(matrix))
    return 2 * size**3 / min(measure_min_time(run_matmul) for _ in range(3))


def measure_peak_flops() -> float:
    """Returns the f32 FLOP/s of a large NumPy matrix multiplication on all cores."""
    return run_isolated(_time_matmul_flops)


def _time_product(problem: Problem) -> float:
    out = np.empty(problem.shape, problem.x.dtype)
    return measure_min_time(partial(np.matmul, problem.x, problem.y.T, out=out))


def measure_product_seconds(problem: Problem) -> float:
    """Returns the time of NumPy's x y^T on all cores, into an output that is already allocated."""
    return run_isolated(partial(_time_product, problem))


def _time_wasserkern(problem: Problem, thread_count: int, iterations: int | None) -> float:
    os.environ["RAYON_NUM_THREADS"] = str(thread_count)  # Read when the first large solve starts the pool.
    import wasserkern as wk

    run = partial(
        wk.sinkhorn, problem.x, problem.y, eps=problem.eps, tol=problem.tol, fixed_iterations=iterations
    )
    return min(measure_min_time(run) for _ in range(2))


def _time_pot(problem: Problem, iterations: int) -> float:
    run = solvers.prepare_pot(problem, "sinkhorn", "f32", iterations).run
    return min(measure_min_time(run) for _ in range(2))


def measure_solve_time(problem: Problem, thread_count: int, iterations: int | None = None) -> float:
    """Seconds for a solve to tolerance, or for a fixed number of iterations."""
    return run_isolated(partial(_time_wasserkern, problem, thread_count, iterations))


def measure_iteration_time(problem: Problem, thread_count: int) -> float:
    return (
        measure_solve_time(problem, thread_count, LONG_RUN_ITERATIONS)
        - measure_solve_time(problem, thread_count, SHORT_RUN_ITERATIONS)
    ) / (LONG_RUN_ITERATIONS - SHORT_RUN_ITERATIONS)


def measure_pot_iteration_time(problem: Problem) -> float:
    """Seconds per iteration of POT's stored f32 kernel, on all cores."""
    short_seconds, long_seconds = (
        run_isolated(partial(_time_pot, problem, iterations))
        for iterations in (SHORT_RUN_ITERATIONS, LONG_RUN_ITERATIONS)
    )
    return (long_seconds - short_seconds) / (LONG_RUN_ITERATIONS - SHORT_RUN_ITERATIONS)


def _get_peak_resident_bytes() -> int:
    if sys.platform == "linux":  # On Linux, ru_maxrss inherits the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _run_value_and_gradient(problem: Problem) -> tuple[int, float]:
    import wasserkern as wk

    seconds, solution = time_call(partial(wk.sinkhorn, problem.x, problem.y, eps=problem.eps))
    gradient_seconds, gradient = time_call(solution.gradient_x)
    if not (np.isfinite(solution.value) and np.isfinite(gradient).all()):
        raise ArithmeticError("the value or the gradient is not finite")
    return _get_peak_resident_bytes(), seconds + gradient_seconds


def measure_peak_memory(problem: Problem) -> tuple[int, float]:
    """Returns the peak resident bytes of a new process, including interpreter and input, and the seconds."""
    return run_isolated(partial(_run_value_and_gradient, problem), preloaded=False)
