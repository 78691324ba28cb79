"""Plans after fixed iterations on the shapes that networks use, and batches under one shared cost."""
# mypy: disable-error-code="import-not-found, import-untyped"

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import point_clouds
from measurements import count_cores
from report import format_milliseconds, format_target_status, print_table
from timing import CaseSelection, measure_interleaved, run_isolated

TARGET_MEAN_SPEEDUP, TARGET_MIN_SPEEDUP = 3, 1.5
MAX_PLAN_ERROR = 1e-4
"""The largest L1 distance of a plan from the same iterations in f64, relative to its mass."""
MASK_COST = 1e12
HISTOGRAM_COUNT = 40


@dataclass(frozen=True)
class LayerCase:
    kind: str
    batch_size: int
    n: int
    m: int
    iterations: int
    eps: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.kind} {self.batch_size} x {self.n} x {self.m}, {self.iterations} iterations"


CASES = [
    LayerCase("matching", 1, 1025, 1025, 100),
    LayerCase("matching", 4, 1025, 1025, 100),
    LayerCase("masked", 128, 65, 65, 100),
    *(LayerCase("clustering", 1, n, 3000, 3, 0.05) for n in (64, 256, 4096)),
    LayerCase("clustering", 1, 256, 65_536, 3, 0.05),
    LayerCase("routing", 1, 16_384, 64, 20),
    LayerCase("mixing", 8192, 4, 4, 20),
    LayerCase("mixing", 65_536, 4, 4, 20),
    LayerCase("mixing", 2048, 16, 16, 20),
]


def generate_inputs(case: LayerCase, seed: int) -> tuple[Any, Any, Any]:
    """f32 costs of batch x n x m, and weights with or without the batch dimension."""
    import torch

    torch.manual_seed(seed)
    batch_size, n, m = case.batch_size, case.n, case.m
    if case.kind in ("routing", "mixing"):
        return torch.randn(batch_size, n, m), torch.ones(n), torch.full((m,), n / m)
    x, y = torch.randn(batch_size, n, 32), torch.randn(batch_size, m, 32)
    match_count = min(n, m) // 2
    y[:, :match_count] = x[:, :match_count] + 0.5 * y[:, :match_count]
    c = -torch.nn.functional.normalize(x, dim=-1) @ torch.nn.functional.normalize(y, dim=-1).mT
    if case.kind == "clustering":
        return c, torch.full((n,), 1 / n), torch.full((m,), 1 / m)
    # The last row and column are slack, and can take every point of the other side.
    c *= 16
    c[:, -1, :] = c[:, :, -1] = -8.0
    masked_fraction = 0.25 if case.kind == "masked" else 0.0
    a, b = ((torch.rand(batch_size, size) >= masked_fraction).float() for size in (n, m))
    a[:, -1], b[:, -1] = b[:, :-1].sum(-1), a[:, :-1].sum(-1)
    return c.masked_fill_((a[:, :, None] == 0) | (b[:, None, :] == 0), MASK_COST), a, b


def _select_division(a: Any) -> Callable[[Any, Any], Any]:
    """Division of weights by sums, which is guarded only if a weight is zero."""
    if a.all():
        return lambda weights, sums: weights / sums
    return lambda weights, sums: weights / sums.clamp_min_(1e-30)


def _scale_by_products(case: LayerCase, c: Any, a: Any, b: Any) -> Any:
    """Batched products of a row vector and a matrix."""
    divide, kernel, a, b = _select_division(a), (c * (-1 / case.eps)).exp_(), a[..., None, :], b[..., None, :]
    u = (a > 0).to(c.dtype).expand(len(c), 1, -1)
    for _ in range(case.iterations):
        v = divide(b, u @ kernel)
        u = divide(a, v @ kernel.mT)
    return kernel.mul_(u.mT).mul_(v)


def _scale_each_problem(case: LayerCase, c: Any, a: Any, b: Any) -> Any:
    """Matrix-vector products on one problem at a time, which keeps its kernel in the cache."""
    divide, kernels = _select_division(a), (c * (-1 / case.eps)).exp_()
    for kernel, row_weights, column_weights in zip(
        kernels, a.expand(len(c), -1), b.expand(len(c), -1), strict=True
    ):
        u, transposed = (row_weights > 0).to(c.dtype), kernel.T
        for _ in range(case.iterations):
            v = divide(column_weights, transposed.mv(u))
            u = divide(row_weights, kernel.mv(v))
        kernel.mul_(u[:, None]).mul_(v)
    return kernels


def _normalise_in_place(case: LayerCase, c: Any, a: Any, b: Any, is_batch_last: bool) -> Any:
    """Scales the matrix itself. With the batch as the last axis, PyTorch vectorises across problems."""
    divide, a, b = _select_division(a), a.view(-1, case.n, 1), b.view(-1, 1, case.m)
    row_axis, column_axis = (0, 1) if is_batch_last else (1, 2)
    if is_batch_last:
        c, a, b = (tensor.permute(1, 2, 0).contiguous() for tensor in (c, a, b))
    plan = (c * (-1 / case.eps)).exp_()
    for _ in range(case.iterations):
        plan.mul_(divide(b, plan.sum(row_axis, keepdim=True)))
        plan.mul_(divide(a, plan.sum(column_axis, keepdim=True)))
    return plan.permute(2, 0, 1) if is_batch_last else plan


def _scale_in_log_domain(case: LayerCase, c: Any, a: Any, b: Any) -> Any:
    scores, log_a, log_b = c * (-1 / case.eps), a.log()[..., :, None], b.log()[..., None, :]
    log_u = (a > 0).to(c.dtype).log()[..., :, None]
    for _ in range(case.iterations):
        log_v = log_b - (scores + log_u).logsumexp(-2, keepdim=True)
        log_u = log_a - (scores + log_v).logsumexp(-1, keepdim=True)
    return scores.add_(log_u).add_(log_v).exp_()


def _solve_with_wasserkern(case: LayerCase, c: Any, a: Any, b: Any) -> Any:
    import wasserkern as wk

    return wk.torch.sinkhorn_plan(c, a, b, eps=case.eps, fixed_iterations=case.iterations)


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "wasserkern": _solve_with_wasserkern,
    "bmm": _scale_by_products,
    "mv": _scale_each_problem,
    "in place": partial(_normalise_in_place, is_batch_last=False),
    "batch last": partial(_normalise_in_place, is_batch_last=True),
    "log domain": _scale_in_log_domain,
}


def _find_correct_implementations(case: LayerCase, seed: int) -> list[str]:
    """The log-domain loop is slower than any scaling loop, so it is tried only if none is correct."""
    inputs = generate_inputs(case, seed)
    # These costs neither overflow nor underflow in f64, other than the masks.
    expected = _scale_by_products(case, *(tensor.double() for tensor in inputs))

    def is_correct(name: str) -> bool:
        distances = (expected - IMPLEMENTATIONS[name](case, *inputs)).abs_().sum((1, 2))
        return bool((distances <= MAX_PLAN_ERROR * expected.sum((1, 2))).all())

    if not is_correct("wasserkern"):
        raise ArithmeticError(f"wasserkern's plan is incorrect in case {case.name}")
    names = [
        "bmm",
        "in place",
        *(["mv"] if case.batch_size <= 128 else []),
        *(["batch last"] if case.batch_size >= 128 else []),
    ]
    return ["wasserkern", *(list(filter(is_correct, names)) or filter(is_correct, ["log domain"]))]


def _prepare_layer(name: str, case: LayerCase, seed: int, thread_count: int) -> Callable[[], None]:
    import torch

    os.environ["RAYON_NUM_THREADS"] = str(thread_count)  # Read when the first large solve starts the pool.
    torch.set_num_threads(thread_count)
    inputs = generate_inputs(case, seed)

    def run() -> None:
        with torch.inference_mode():
            IMPLEMENTATIONS[name](case, *inputs)

    return run


def _generate_plan_rows(selection: CaseSelection) -> Iterator[list[str]]:
    speedups: dict[int, list[float]] = {thread_count: [] for thread_count in (1, count_cores())}
    for case in (case for case in CASES if selection.includes(case.name)):
        batch_size, n, m = map(selection.perturb_size, (case.batch_size, case.n, case.m))
        case = replace(case, batch_size=batch_size, n=n, m=m)
        names = run_isolated(partial(_find_correct_implementations, case, selection.seed))
        for thread_count, ratios in speedups.items():
            results = measure_interleaved(
                {name: partial(_prepare_layer, name, case, selection.seed, thread_count) for name in names}
            )
            seconds = results.pop("wasserkern")[0]
            baseline_seconds, baseline = min((result[0], name) for name, result in results.items())
            ratios.append(baseline_seconds / seconds)
            yield [
                case.name,
                str(thread_count),
                baseline,
                *map(format_milliseconds, (baseline_seconds, seconds)),
                f"{ratios[-1]:.1f}x",
                format_target_status(ratios[-1] >= TARGET_MIN_SPEEDUP),
            ]
    for thread_count, ratios in speedups.items():
        if ratios:
            mean = geometric_mean(ratios)
            yield [
                "Geometric mean",
                str(thread_count),
                "",
                "",
                "",
                f"{mean:.1f}x",
                format_target_status(mean >= TARGET_MEAN_SPEEDUP),
            ]


def report_plans(selection: CaseSelection) -> None:
    header = [
        "Case",
        "Threads",
        "Fastest loop",
        "PyTorch, ms",
        "wasserkern, ms",
        "Speed-up",
        "Target 1.5x; mean 3x",
    ]
    print_table("Plans after fixed iterations", header, _generate_plan_rows(selection))


def _prepare_distances(histograms: Any, drops_by_hand: bool, options: dict[str, Any]) -> Callable[[], Any]:
    import wasserkern as wk

    pixels = np.indices((28, 28), np.float32).reshape(2, -1).T / 27
    c = np.square(pixels[:, None] - pixels).sum(-1)
    a, b = (histograms[indices] for indices in np.triu_indices(len(histograms), 1))

    def solve_reduced(a: Any, b: Any) -> Any:
        return wk.sinkhorn_matrix(c[a > 0][:, b > 0], a[a > 0], b[b > 0], **options).transport_cost

    if drops_by_hand:
        return lambda: np.array(list(map(solve_reduced, a, b)))
    return lambda: wk.sinkhorn_matrix(c, a, b, **options).transport_cost


def _generate_shared_cost_rows(selection: CaseSelection) -> Iterator[list[str]]:
    try:
        images = point_clouds.load_mnist(selection.data_directory)[0]
    except FileNotFoundError as error:
        print(f"shared-cost is skipped: {error}", file=sys.stderr)
        return
    chosen = np.random.default_rng(selection.seed).choice(
        images, selection.perturb_size(HISTOGRAM_COUNT), replace=False
    )
    histograms = chosen.astype(np.float64) / chosen.sum(1, dtype=np.float64, keepdims=True)
    cases: list[dict[str, Any]] = [{}, {"eps": 0.01, "fixed_iterations": 50}]
    for options in cases:
        results = measure_interleaved(
            {
                name: partial(_prepare_distances, histograms, name == "by hand", options)
                for name in ("by hand", "wasserkern")
            }
        )
        (baseline_seconds, expected), (seconds, actual) = results.values()
        if not np.allclose(actual, expected, rtol=0.02, atol=0):
            raise ArithmeticError(f"the distances differ with options {options}")
        yield [
            f"{len(actual)} pairs, {options or 'defaults'}",
            *map(format_milliseconds, (baseline_seconds, seconds)),
            f"{baseline_seconds / seconds:.1f}x",
        ]


def report_shared_cost(selection: CaseSelection) -> None:
    header = ["Case", "A loop that drops empty bins, ms", "One batch, ms", "Speed-up"]
    print_table("Pairwise distances of MNIST histograms", header, _generate_shared_cost_rows(selection))
