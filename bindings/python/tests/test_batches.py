"""Batches of cost matrices, a cost that they share, and the Python work of a batched call."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import wasserkern as wk
from support import DEVICE
from torch.autograd import gradcheck
from wasserkern import _losses

assert_close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-12, equal_nan=False)
ATTRIBUTES = "f", "g", "value", "transport_cost", "marginal_error", "iterations", "eps"


@pytest.mark.parametrize("options", [{}, {"fixed_iterations": 3, "eps": 0.1}, {"rho": 2.0}])
@pytest.mark.parametrize("layout", ["stacked", "transposed", "shared", "broadcast"])
def test_batch_matches_single_solves(rng, layout, options):
    c, a, b = rng.random((3, 6, 5)), rng.dirichlet(np.ones(6), 3), rng.dirichlet(np.ones(5))
    c = {"transposed": np.asfortranarray(c), "shared": c[0], "broadcast": np.broadcast_to(c[0], c.shape)}.get(
        layout, c
    )
    expected = [wk.sinkhorn_matrix((c[k] if c.ndim == 3 else c).copy(), a[k], b, **options) for k in range(3)]
    plans, solved = [solution.plan() for solution in expected], wk.sinkhorn_matrix(c, a, b, **options)
    for batch in solved, pickle.loads(pickle.dumps(solved)):
        assert isinstance(batch, wk.SolutionBatch)
        for name in ATTRIBUTES:
            assert_close(getattr(batch, name), [getattr(solution, name) for solution in expected])
        assert_close(batch.plan(), plans)
        assert_close([solution.plan() for solution in batch], plans)
        assert (len(batch), batch[-1].value, batch.plan(np.float32).dtype) == (3, batch.value[2], np.float32)
    assert_close(wk.sinkhorn_plan(c, a, b, **options), plans)
    assert_close(wk.sinkhorn_plan((c[1] if c.ndim == 3 else c).copy(), a[1], b, **options), plans[1])


def test_warm_start_resumes_batch(rng):
    c = rng.random((3, 4, 7))
    start, expected = wk.sinkhorn_matrix(c, fixed_iterations=2), wk.sinkhorn_plan(c, fixed_iterations=5)
    assert_close(wk.sinkhorn_matrix(c, fixed_iterations=3, warm_start=start).plan(), expected)
    assert_close(wk.sinkhorn_plan(c, fixed_iterations=3, warm_start=(start.f, start.g)), expected)
    assert_close(wk.torch.sinkhorn_plan(torch.tensor(c), fixed_iterations=3, warm_start=start), expected)


def test_half_precision_weights_are_equalised_for_each_problem(rng):
    c, a = rng.random((4, 30, 3)), rng.dirichlet(np.ones(30), 4).astype(np.float16)
    assert_close(
        wk.sinkhorn_matrix(c, a).value,
        [wk.sinkhorn_matrix(*problem).value for problem in zip(c, a, strict=True)],
    )


@pytest.mark.parametrize("solve", [wk.sinkhorn_matrix, wk.sinkhorn_plan])
def test_batch_errors_name_their_cause(rng, solve):
    c = rng.random((3, 4, 5))
    with pytest.raises(ValueError, match=r"^a: its batch dimension is 2; it must be 1 or 3"):
        solve(c, np.full((2, 4), 0.25))
    with pytest.raises(ValueError, match=r"b: has 4 entries for 5 points"):
        solve(c, None, np.full((3, 4), 0.25))
    with pytest.raises(ValueError, match=r"^c: the batch is empty"):
        solve(c[:0])
    with pytest.raises(ValueError, match=r"^c: is empty"):
        solve(c[:, :0])
    with pytest.raises(wk.NotConverged, match=r"^problem 0: ") as failure:
        solve(c, max_iterations=1)
    assert failure.value.last.f.shape == (4,)
    c[2, 1, 3] = np.nan
    with pytest.raises(ValueError, match=r"^problem 2: c\[1, 3\]: is NaN"):
        solve(c, eps=1, fixed_iterations=2)


def test_batch_detects_modified_costs(rng):
    c = rng.random((3, 4, 5))
    batch = wk.sinkhorn_matrix(c)
    c[1, 2, 3] += 1
    for read in batch.plan, lambda: batch[0]:
        with pytest.raises(ValueError, match="c: it was modified"):
            read()


def test_torch_plans_match_numpy_for_strided_batch(rng):
    c, a = rng.random((3, 2, 7, 6), np.float32), rng.dirichlet(np.ones(6), (3, 1))
    tensor, options = torch.tensor(c, device=DEVICE).mT, {"eps": 0.1, "fixed_iterations": 4}
    expected = wk.sinkhorn_plan(c.reshape(6, 7, 6).transpose(0, 2, 1), np.repeat(a[:, 0], 2, 0), **options)
    for view, plans in (tensor, expected), (tensor[:, 1], expected[1::2]):
        actual = wk.torch.sinkhorn_plan(view, a if view.ndim == 4 else a[:, 0], **options)
        assert_close(actual.cpu().reshape(plans.shape), plans, rtol=1e-4)


@pytest.mark.parametrize("shape", [(4, 3), (1, 4, 3)])
def test_shared_cost_gradient(rng, shape, monkeypatch):
    # On a GPU, the six plans are then added in two parts.
    monkeypatch.setattr(_losses, "_MAX_PLAN_ENTRIES", 48)
    c, a = (
        torch.tensor(rng.uniform(0.2, 1, size), device=DEVICE, requires_grad=True)
        for size in (shape, (2, 3, 4))
    )

    def compute_losses(c, a):
        return wk.torch.sinkhorn_matrix(c, a / a.sum(-1, keepdim=True), eps=0.5, tol=1e-12)

    assert gradcheck(compute_losses, (c, a))
    first, second = (
        torch.autograd.grad(compute_losses(c, a).sum(), c, create_graph=flag)[0] for flag in (False, True)
    )
    assert_close(first.cpu(), second.detach().cpu())


def test_shared_cost_gradient_allocates_no_plan_for_each_problem():
    c, a = torch.rand(50, 40, requires_grad=True), torch.rand(64, 50).softmax(-1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        wk.torch.sinkhorn_matrix(c, a, eps=0.5).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 8 * c.nbytes


BATCHED_CALLS = {
    "divergence": lambda x: wk.torch.sinkhorn_divergence(x, x[0] + 1),
    "matrix": lambda x: wk.torch.sinkhorn_matrix(x),
    "shared": lambda x: wk.torch.sinkhorn_matrix(x[0], x[..., 0].softmax(-1)),
    "plan": lambda x: x * wk.torch.sinkhorn_plan(x, fixed_iterations=2),
    "conditional": lambda x: wk.torch.conditional_softmax(x, x[0] + 1, 0.5),
    "wdwd": lambda x: wk.torch.wdwd(x, 0.1),
    "numpy": lambda x: x * torch.from_numpy(wk.sinkhorn_matrix(x.detach()).plan()),
}


@pytest.mark.parametrize("call", BATCHED_CALLS.values(), ids=BATCHED_CALLS)
def test_python_calls_do_not_depend_on_batch_size(call):
    def count_calls(batch_size):
        x, events = torch.rand(batch_size, 4, 3, requires_grad=True), []
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            call(x).sum().backward()
        finally:
            sys.setprofile(None)
        return len(events)

    count_calls(2)  # The first call imports modules.
    assert count_calls(100) < count_calls(2) + 50


def test_first_call_imports_no_other_package():
    """An import, such as that of SymPy by `torch.broadcast_shapes`, would take longer than the call."""
    program = """
import sys, torch, wasserkern as wk
x, y = torch.rand(2, 1, 4, 3, requires_grad=True), torch.rand(3, 5, 3)
(2 * x).sum().backward()
before = set(sys.modules)
for loss in (
    wk.torch.SinkhornLoss()(x, y),
    wk.torch.sinkhorn_matrix(x[0, 0], y[:, :4, 0].softmax(-1)),
    wk.torch.sinkhorn_plan(x, fixed_iterations=2) * x,
    wk.torch.conditional_softmax(x, y, 0.5),
    wk.torch.wdwd(x, 0.1),
):
    loss.sum().backward()
print(sorted(name for name in set(sys.modules) - before if not name.startswith("wasserkern")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
