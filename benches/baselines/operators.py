"""Plan reductions, conditional softmax, WDWD and nearest neighbours, against PyTorch implementations."""
# mypy: disable-error-code="import-not-found, import-untyped"

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import point_clouds
from numpy.typing import NDArray
from problem import Array
from report import format_milliseconds, format_target_status, print_table
from timing import CaseSelection, measure_interleaved, run_isolated, time_call

Prepare = Callable[[], Callable[[], list[Any]]]
"""Performs the set-up and returns the function to time, which returns its output arrays."""

CONDITIONAL_TARGET = 5
WDWD_TARGET = 50


def _measure_row(
    name: str, prepare_baseline: Prepare, prepare_wasserkern: Prepare, tolerance: float, target: float | None
) -> list[str]:
    (baseline_seconds, expected), (seconds, actual) = measure_interleaved(
        {"baseline": prepare_baseline, "wasserkern": prepare_wasserkern}
    ).values()
    for expected_array, actual_array in zip(expected, actual, strict=True):
        if not np.abs(expected_array - actual_array).sum() <= tolerance * np.abs(expected_array).sum():
            raise ArithmeticError(f"{name}: the outputs differ by more than {tolerance} in relative L1 norm")
    ratio = baseline_seconds / seconds
    target_status = "" if target is None else f"{target}x: {format_target_status(ratio >= target)}"
    return [
        name,
        format_milliseconds(baseline_seconds),
        format_milliseconds(seconds),
        f"{ratio:.1f}x",
        target_status,
    ]


def _print_comparison(title: str, rows: Iterable[list[str]]) -> None:
    print_table(title, ["Case", "PyTorch, ms", "wasserkern, ms", "Speed-up", "Target"], rows)


@dataclass(frozen=True)
class ConditionalCase:
    x: Array
    y: Array | None
    lam: float
    labels: NDArray[Any] | None = None
    neighbours: NDArray[Any] | None = None
    cost: Any = "euclidean"

    def prepare_wasserkern(self) -> Callable[[], list[Any]]:
        import wasserkern as wk

        def run() -> list[Any]:
            result = wk.conditional_softmax(
                self.x, self.y, self.lam, labels=self.labels, neighbours=self.neighbours, cost=self.cost
            )
            gradient_x, gradient_y, _ = result.gradients()
            return [
                result.values,
                *([gradient_x + gradient_y] if self.y is None else [gradient_x, gradient_y]),
            ]

        return run

    def prepare_pytorch(self) -> Callable[[], list[Any]]:
        """The support mask and the support sizes are precomputed, outside the timed call."""
        import torch

        points = [torch.tensor(array, requires_grad=True) for array in (self.x, self.y) if array is not None]
        x, y = points[0], points[-1]
        support_mask = (
            ~torch.eye(len(x), dtype=torch.bool)
            if self.y is None
            else torch.ones(1, len(y), dtype=torch.bool)
        )
        if self.labels is not None:
            support_mask &= torch.tensor(self.labels[:, None] == self.labels)
        log_prior = (support_mask / support_mask.sum(1, keepdim=True)).log()
        neighbour_indices = None if self.neighbours is None else torch.tensor(self.neighbours.astype(int))

        def run() -> list[Any]:
            if neighbour_indices is None:
                c = torch.addmm((x * x).sum(1, keepdim=True) + (y * y).sum(1), x, y.T, alpha=-2)
            else:
                c = (
                    (
                        x[:, None]
                        - y.index_select(0, neighbour_indices.ravel()).view(*neighbour_indices.shape, -1)
                    )
                    .square()
                    .sum(2)
                )
            c = c.log1p() if self.cost == "log1p" else c
            shift = (
                log_prior
                if neighbour_indices is None
                else torch.tensor(-math.log(neighbour_indices.shape[1]))
            )
            values = -self.lam * torch.add(shift, c, alpha=-1 / self.lam).logsumexp(1)
            return [
                tensor.numpy() for tensor in (values.detach(), *torch.autograd.grad(values.sum(), points))
            ]

        return run


def _sample_points(selection: CaseSelection, n: int, d: int, seed_offset: int = 0) -> Array:
    rng = np.random.default_rng(selection.seed + seed_offset)
    return np.asarray(
        point_clouds.sample_mixture(rng, selection.perturb_size(n), d) / math.sqrt(5 * d), np.float32
    )


def report_conditional(selection: CaseSelection) -> None:
    sample_points, rng = partial(_sample_points, selection), np.random.default_rng(selection.seed)
    batch, small_batch = sample_points(2000, 10), sample_points(128, 10)
    neighbour_indices = (
        np.arange(len(batch))[:, None] + rng.integers(1, len(batch), (len(batch), 10))
    ) % len(batch)
    cases = {
        "all pairs": ConditionalCase(batch, sample_points(2000, 10, 1), 0.5),
        "all pairs, high dimension": ConditionalCase(
            sample_points(1000, 64), sample_points(3000, 64, 1), 0.5
        ),
        "all pairs, very high dimension": ConditionalCase(
            sample_points(500, 256), sample_points(1000, 256, 1), 0.5
        ),
        "all others": ConditionalCase(small_batch, None, 0.5),
        "all others, log1p": ConditionalCase(sample_points(1000, 2), None, 1.0, cost="log1p"),
        "ten classes": ConditionalCase(batch, None, 0.5, labels=rng.integers(10, size=len(batch))),
        "ten anchors": ConditionalCase(batch, sample_points(10, 10, 1), 0.5),
        "ten anchors, full data set": ConditionalCase(
            sample_points(60_000, 10), sample_points(10, 10, 1), 0.5
        ),
        "ten neighbours": ConditionalCase(batch, None, 0.5, neighbours=neighbour_indices),
    }
    named_cases = {f"{label}, {len(case.x)} x {case.x.shape[1]}": case for label, case in cases.items()}
    selected = [(name, case) for name, case in named_cases.items() if selection.includes(name)]
    rows = (
        _measure_row(name, case.prepare_pytorch, case.prepare_wasserkern, 1e-4, CONDITIONAL_TARGET)
        for name, case in selected
    )
    _print_comparison("Conditional softmax, forward and backward", rows)


@dataclass(frozen=True)
class PlanCase:
    """The gradient in x, or the product with one vector, after a solve with the default settings."""

    x: Array
    y: Array
    cost: Any
    is_gradient: bool

    def prepare_wasserkern(self) -> Callable[[], list[Any]]:
        import wasserkern as wk

        solution, v = wk.sinkhorn(self.x, self.y, cost=self.cost), self.y[:, 0]
        return lambda: [solution.gradient_x() if self.is_gradient else solution.apply(v)]

    def prepare_pytorch(self) -> Callable[[], list[Any]]:
        """The potentials, the cost matrix and its autograd graph are computed outside the timed call."""
        import torch
        import wasserkern as wk

        solution = wk.sinkhorn(self.x, self.y, cost=self.cost)
        x, y = torch.tensor(self.x, requires_grad=True), torch.tensor(self.y)
        if self.cost == "sqeuclidean":
            c = torch.addmm((x * x).sum(1, keepdim=True) + (y * y).sum(1), x, y.T, alpha=-2)
        else:
            c = torch.cdist(x, y, 1 if self.cost == "l1" else 2)
        f, g = (torch.tensor(h / solution.eps - math.log(len(h))).float() for h in (solution.f, solution.g))

        def run() -> list[Any]:
            plan = torch.add(g, c.detach(), alpha=-1 / solution.eps).add_(f[:, None]).exp_()
            if not self.is_gradient:
                return [(plan @ y[:, 0]).numpy()]
            return [torch.autograd.grad(c, x, plan, retain_graph=True)[0].numpy()]

        return run


def report_plan_reductions(selection: CaseSelection) -> None:
    def generate_rows() -> Iterator[list[str]]:
        for n, d, cost, is_gradient in [
            (2000, 784, "sqeuclidean", False),
            (2000, 784, "sqeuclidean", True),
            (256, 128, "sqeuclidean", True),
            (2000, 128, "euclidean", True),
            (2000, 128, "l1", True),
        ]:
            x, y = _sample_points(selection, n, d), _sample_points(selection, n, d, 1)
            name = f"{'gradient' if is_gradient else 'apply'}, {len(x)} x {len(y)}, d = {d}, {cost}"
            if selection.includes(name):
                case = PlanCase(x, y, cost, is_gradient)
                yield _measure_row(name, case.prepare_pytorch, case.prepare_wasserkern, 1e-3, None)

    _print_comparison("Reductions of a solved plan, against PyTorch with a stored cost", generate_rows())


def _measure_solve_and_gradient(x: Array, y: Array, cost: Any) -> tuple[str, float, float]:
    """Returns the solve's precision, and the minimum times of a solve and of the first gradient after it."""
    import wasserkern as wk

    times: list[tuple[float, float]] = []
    while len(times) < 2 or np.sum(times) < 0.2:
        solve_seconds, solution = time_call(lambda: wk.sinkhorn(x, y, cost=cost))
        times.append((solve_seconds, time_call(solution.gradient_x)[0]))
    min_solve_seconds, min_gradient_seconds = np.min(times, axis=0)
    return solution.precision, min_solve_seconds, min_gradient_seconds


def report_dimension_scaling(selection: CaseSelection) -> None:
    def generate_rows() -> Iterator[list[str]]:
        for cost, d in product(["sqeuclidean", "cosine", "euclidean", "l1"], [200, 2000, 20_000]):
            x, y = _sample_points(selection, 500, d), _sample_points(selection, 500, d, 1)
            if selection.includes(name := f"{len(x)} x {len(y)}, d = {d}, {cost}"):
                precision, *times = run_isolated(partial(_measure_solve_and_gradient, x, y, cost))
                yield [name, precision, *(f"{1e12 * seconds / (len(x) * y.size):.1f}" for seconds in times)]

    header = ["Case", "Precision", "Solve, ps", "Gradient, ps"]
    print_table("Time for each coordinate of each pair", header, generate_rows())


def _prepare_wasserkern_wdwd(c: Array, lam: float) -> Callable[[], list[Any]]:
    import wasserkern as wk

    return lambda: [wk.wdwd(c, lam).plan()]


def _prepare_pytorch_wdwd(c: Array, lam: float, tol: float) -> Callable[[], list[Any]]:
    """The paper's iteration, for the first multiple of 100 steps within `tol` of the converged plan."""
    import torch

    cost, converged_plan = (
        torch.tensor(c).ravel(),
        torch.tensor(_prepare_wasserkern_wdwd(c.astype(float), lam)()[0]).ravel(),
    )

    def run_iterations(step_count: int, phi: Any) -> Any:
        for _ in range(step_count):
            p = phi.softmax(0)
            phi.mul_(1 - lam).addcmul_(p, cost - p @ cost, value=-1)
        return phi.softmax(0)

    phi, step_count = torch.zeros_like(cost), 100
    while not (run_iterations(100, phi) - converged_plan).abs().sum() <= tol:
        step_count += 100
        if step_count > 100 / lam:
            raise ArithmeticError(f"the reference iteration did not reach tol = {tol} in {step_count} steps")
    return lambda: [run_iterations(step_count, torch.zeros_like(cost)).view(c.shape).numpy()]


def report_wdwd(selection: CaseSelection) -> None:
    x, y = _sample_points(selection, 256, 20), _sample_points(selection, 256, 20, 1)
    c = ((x[:, None] - y) ** 2).sum(axis=2)
    prepare_baseline, prepare_wasserkern = (
        partial(_prepare_pytorch_wdwd, c, 1e-3, 1e-6),
        partial(_prepare_wasserkern_wdwd, c, 1e-3),
    )
    name = f"{len(x)} x {len(y)}, lambda 0.001"
    _print_comparison(
        "WDWD, against the paper's iteration to 1e-6",
        [_measure_row(name, prepare_baseline, prepare_wasserkern, 2e-6, WDWD_TARGET)],
    )


def _prepare_wasserkern_neighbours(points: Array, queries: Array) -> Callable[[], list[Any]]:
    import wasserkern as wk

    return lambda: [wk.nearest_neighbours(points, 5, queries)[1]]


def _prepare_pytorch_neighbours(points: Array, queries: Array) -> Callable[[], list[Any]]:
    import torch

    y, blocks = torch.tensor(points), torch.tensor(queries).split(256)

    def run() -> list[Any]:
        squared_norms = (y * y).sum(1)
        nearest = [
            torch.addmm(squared_norms, x, y.T, alpha=-2).topk(5, largest=False)[0] + (x * x).sum(1)[:, None]
            for x in blocks
        ]
        return [torch.cat(nearest).clamp(min=0).sqrt().numpy()]

    return run


def report_neighbours(selection: CaseSelection) -> None:
    def measure_row(n: int, d: int) -> list[str]:
        pair = _sample_points(selection, n, d), _sample_points(selection, n, d, 1)
        name = f"{len(pair[0])} x {len(pair[1])}, d = {d}"
        return _measure_row(
            name,
            partial(_prepare_pytorch_neighbours, *pair),
            partial(_prepare_wasserkern_neighbours, *pair),
            1e-3,
            None,
        )

    _print_comparison(
        "Five nearest neighbours", (measure_row(n, d) for n, d in [(500, 10), (10_000, 10), (5000, 784)])
    )
