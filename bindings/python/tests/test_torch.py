"""The PyTorch losses. With WASSERKERN_TEST_DEVICE=cuda they run on CUDA tensors, or fail."""

import gc
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import wasserkern as wk
from support import DEVICE
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradcheck
from wasserkern._losses import LossBatch, PendingStatus
from wasserkern._native import LossSolver

TIGHT_OPTIONS = {"eps": 0.7, "tol": 1e-12}


def sample_tensor(*shape, seed=0, dtype=torch.float64):
    values = np.random.default_rng([seed, *shape]).uniform(0.2, 2, shape)
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=True)


def to_numpy(tensor):
    return tensor.numpy(force=True)


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("cost", ["sqeuclidean", "euclidean", "l1", "cosine"])
@pytest.mark.parametrize("debias", [False, True])
def test_point_and_weight_gradients(cost, debias):
    loss = wk.torch.SinkhornLoss(debias=debias, cost=cost, **TIGHT_OPTIONS)
    inputs = sample_tensor(4, 2), sample_tensor(3, 2), sample_tensor(4), sample_tensor(3)
    assert gradcheck(lambda x, y, a, b: loss(x, y, a / a.sum(), b / b.sum()), inputs)


@pytest.mark.parametrize("rho", [1.5, (None, 0.8)])
def test_unbalanced_gradients_with_broadcast_batch(rho):
    inputs = sample_tensor(2, 1, 3, 2), sample_tensor(2, 2, 2), sample_tensor(3), sample_tensor(2, 2)
    loss = wk.torch.SinkhornLoss(rho=rho, **TIGHT_OPTIONS)
    assert loss(*inputs).shape == (2, 2)
    assert gradcheck(loss, inputs)


@pytest.mark.parametrize("name", ["sinkhorn", "sinkhorn_divergence"])
def test_batch_matches_single_solves(name):
    x, y = (
        sample_tensor(3, 30, 4),
        sample_tensor(3, 20, 4).detach() * torch.arange(1, 4, device=DEVICE)[:, None, None],
    )
    expected = [
        getattr(wk, name)(x, y, tol=1e-9).value for x, y in zip(to_numpy(x), to_numpy(y), strict=True)
    ]
    assert_close(getattr(wk.torch, name)(x, y, tol=1e-9), expected, 1e-7)


def test_cost_matrix_gradient_equals_plan():
    c = sample_tensor(2, 5, 4)
    wk.torch.sinkhorn_matrix(c.mT, **TIGHT_OPTIONS).sum().backward()
    plans = np.stack([wk.sinkhorn_matrix(c, **TIGHT_OPTIONS).plan() for c in to_numpy(c)])
    assert_close(c.grad, plans)
    plan = wk.torch.sinkhorn_plan(c, **TIGHT_OPTIONS)
    assert_close(plan, plans)
    assert not plan.requires_grad


@pytest.mark.parametrize("name", ["wdwd", "log_squared"])
def test_regularised_losses(name):
    c, loss = sample_tensor(2, 4, 3), getattr(wk.torch, name)
    assert_close(loss(c[1], 0.3), getattr(wk, name)(to_numpy(c[1]), 0.3).value)
    assert gradcheck(lambda c: loss(c, 0.3), c)


def test_conditional_softmax():
    x, y, costs, prior_points = (
        sample_tensor(5, 2),
        sample_tensor(4, 2),
        sample_tensor(4),
        sample_tensor(5, 3).detach(),
    )
    labels = torch.tensor([0, 1, 0, 1, 1], device=DEVICE)
    for targets, options in (
        (y, {"prior": sample_tensor(5, 4).detach(), "cost": "log1p"}),
        (y, {"labels": (labels, labels[:4]), "student_t": (prior_points, prior_points[:4])}),
        (y, {"neighbours": labels[:, None] + torch.arange(2, device=DEVICE)}),
        (None, {"labels": labels, "student_t": prior_points}),
    ):
        numpy_options = {
            name: tuple(map(to_numpy, v))
            if isinstance(v, tuple)
            else v
            if isinstance(v, str)
            else to_numpy(v)
            for name, v in options.items()
        }
        expected = wk.conditional_softmax(
            to_numpy(x), None if targets is None else to_numpy(y), 0.5, **numpy_options
        )
        assert_close(wk.torch.conditional_softmax(x, targets, 0.5, **options), expected.values)
        assert gradcheck(
            lambda x, y, options=options: wk.torch.conditional_softmax(x, y, 0.5, **options), (x, targets)
        )
    batch = sample_tensor(2, 5, 2), y, costs
    assert gradcheck(lambda x, y, costs: wk.torch.conditional_softmax(x, y, 0.5, target_costs=costs), batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_low_precision_dtypes_and_non_contiguous_strides(dtype):
    x, y = sample_tensor(6, 80, dtype=dtype), sample_tensor(30, 3, dtype=dtype).detach()
    points = x.T[::2, :3]
    loss = wk.torch.SinkhornLoss(eps=0.1, tol=1e-4)(points, y)
    (3 * loss).backward()
    expected = wk.sinkhorn_divergence(to_numpy(points.double()), to_numpy(y.double()), eps=0.1, tol=1e-9)
    assert (loss.dtype, loss.shape, x.grad.dtype) == (torch.float32, (), dtype)
    assert_close(loss, expected.value, 1e-5)
    assert_close(x.grad.double().T[::2, :3], 3 * expected.gradients()[0], 1e-4 + 0.3 * torch.finfo(dtype).eps)


def test_input_mutation_before_backward_raises():
    x, prior = sample_tensor(5, 2), sample_tensor(4).detach()
    for loss, mutated in (
        (lambda: wk.torch.sinkhorn(x, x[:4]), x),
        (lambda: wk.torch.conditional_softmax(x, x[:4], 1, prior).sum(), prior),
    ):
        value = loss()
        mutated.detach().add_(1)
        with pytest.raises(RuntimeError, match="inplace operation"):
            value.backward()


def test_errors_name_invalid_argument():
    x, y = sample_tensor(2, 5, 2).detach(), sample_tensor(4, 2).detach()
    x_with_nan = x.clone()
    x_with_nan[1, 3, 1] = torch.nan
    for call, message in (
        (lambda: wk.torch.sinkhorn(x_with_nan, y), r"problem 1: x\[3, 1\]: is NaN"),
        (lambda: wk.torch.conditional_softmax(y, x_with_nan[1], 1), r"y\[3, 1\]: is NaN"),
        (lambda: wk.torch.wdwd(x_with_nan[1], 1), r"c\[3, 1\]: is NaN"),
        (lambda: wk.torch.sinkhorn(x, y[0]), "y: expected at least 2 dimensions"),
        (lambda: wk.torch.sinkhorn(x, y[:0]), "y: is empty"),
        (lambda: wk.torch.sinkhorn(x[:0], y), "the batch is empty"),
        (lambda: wk.torch.sinkhorn(x, y.expand(3, 4, 2)), "do not broadcast"),
        (lambda: wk.torch.sinkhorn(x, to_numpy(y)), "y: expected a tensor"),
        (lambda: wk.torch.sinkhorn(x, None), "y: expected a tensor"),
        (lambda: wk.torch.sinkhorn(x, y.to("meta")), "y: it is on meta"),
        (lambda: wk.torch.sinkhorn(x, y, torch.ones(4)), "a: has 4 entries for 5"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(wk.NotConverged) as raised:
        wk.torch.sinkhorn(x, y, max_iterations=1)
    assert pickle.loads(pickle.dumps(raised.value)).last.f.shape == (5,)


def test_check_status_accepts_only_sinkhorn_results():
    x = sample_tensor(2, 3, 5, 2)
    for result in wk.torch.sinkhorn(x, x), wk.torch.sinkhorn_plan(x, fixed_iterations=3):
        wk.torch.check_status(result)
        for other in result.sum(), None:
            with pytest.raises(ValueError, match="result: expected the tensor"):
                wk.torch.check_status(other)


def test_pending_status_holds_its_inputs_weakly(monkeypatch):
    """Only a GPU leaves a call pending, so this builds the status of a failed call directly."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    x, y = sample_tensor(2, 6, 4).detach().clone(), sample_tensor(2, 3, 2).detach()
    x[1, 4, 3] = torch.nan
    batch = LossBatch.allocate(LossSolver(False, {}), None, [x[:, 1:, 1::2], y, *[None] * 4])
    with pytest.raises(ValueError, match="is NaN"):
        batch.solve(None)
    status = PendingStatus(batch)
    del batch
    with pytest.raises(ValueError, match=r"^problem 1: x\[3, 1\]: is NaN"):
        status.check()
    del x
    gc.collect()
    with pytest.raises(ValueError, match=r"^problem 1: an input was invalid"):
        status.check()


SOLVERS = {
    "sinkhorn": lambda x, y, *weights, **options: wk.torch.sinkhorn(x, y, *weights, **options),
    "divergence": lambda x, y, *weights, **options: wk.torch.SinkhornLoss(**options)(x, y, *weights),
    "matrix": lambda x, y, *weights, **options: wk.torch.sinkhorn_matrix(x @ y.mT, *weights, **options),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
def test_half_precision_weights_are_scaled_to_their_total(solve, dtype):
    x, y = sample_tensor(2, 4, 2), sample_tensor(3, 2)
    exact = [torch.full((count,), 1 / count, dtype=torch.float64, device=DEVICE) for count in (4, 3)]
    for dtypes in (dtype, dtype), (torch.float64, dtype):
        rounded = [
            weights.to(dtype, copy=True).requires_grad_()
            for weights, dtype in zip(exact, dtypes, strict=True)
        ]
        assert abs(rounded[1].double().sum() - 1) > 2e-4
        results = []
        for weights in rounded, [weights.clone().requires_grad_() for weights in exact]:
            values = solve(x, y, *weights, **TIGHT_OPTIONS)
            results.append([values, *torch.autograd.grad(values.sum(), [x, *weights])])
        for actual, expected in zip(*results, strict=True):
            tolerance = 1e-9 if actual.dtype == torch.float64 else 2 * torch.finfo(dtype).eps
            assert_close(actual.double(), to_numpy(expected), tolerance)
    with pytest.raises(ValueError, match=r"b sums to 1\.0[23]"):
        solve(x, y, None, (1.03 * exact[1]).to(dtype))


def test_int64_tensors_and_lists_promote_to_float64():
    x, y = (2**40 + torch.tensor(values, device=DEVICE)[:, None] for values in ([0, 1], [2, 3]))
    assert_close(wk.torch.sinkhorn_divergence(x, y, **TIGHT_OPTIONS), 4)
    assert_close(wk.torch.conditional_softmax(x, y, 0), [4, 1])
    assert wk.torch.wdwd(x.int(), 1).dtype == torch.float64
    assert wk.torch.wdwd(x.short(), 1).dtype == torch.float32
    with pytest.raises(ValueError, match=r"x: integers from 2\^53"):
        wk.torch.sinkhorn(x * 2**13, y)
    x, y, a = sample_tensor(3, 2), sample_tensor(4, 2), [0.1, 0.2, 0.7]
    assert_close(
        wk.torch.sinkhorn(x, y, a, **TIGHT_OPTIONS),
        wk.sinkhorn(to_numpy(x), to_numpy(y), a, **TIGHT_OPTIONS).value,
        1e-12,
    )


def test_negative_bit_is_resolved():
    x, y = sample_tensor(5, 2), sample_tensor(4, 2)
    negated, weights = torch._neg_view(x), torch._neg_view(sample_tensor(5).detach())
    assert negated.is_neg()
    for loss in (
        partial(wk.torch.sinkhorn, **TIGHT_OPTIONS),
        partial(wk.torch.conditional_softmax, lam=1),
        lambda c, _: wk.torch.sinkhorn_matrix(c, **TIGHT_OPTIONS),
        lambda c, _: wk.torch.wdwd(c, 1),
    ):
        actual, expected = loss(negated, y), loss(-x, y)
        assert_close(actual, to_numpy(expected))
        grad_output = weights if actual.ndim else None
        assert_close(
            torch.autograd.grad(actual, x, grad_output)[0],
            to_numpy(
                torch.autograd.grad(expected, x, None if grad_output is None else weights.resolve_neg())[0]
            ),
        )
    assert wk.sinkhorn(negated.detach(), to_numpy(y)).value == wk.sinkhorn(-to_numpy(x), to_numpy(y)).value


class WrapperTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, template):
        return torch.Tensor._make_wrapper_subclass(
            cls, template.shape, dtype=template.dtype, device=template.device
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


@pytest.mark.parametrize(
    "call",
    [
        lambda t, x: wk.torch.sinkhorn(t, x),
        lambda t, x: wk.torch.sinkhorn(x, x, t),
        lambda t, x: wk.torch.sinkhorn_plan(t),
        lambda t, x: wk.torch.log_squared(t, 1),
        lambda t, x: wk.torch.conditional_softmax(x, x, 1, t),
        lambda t, x: wk.torch.conditional_softmax(x, x, 1, neighbours=t),
        lambda t, x: wk.sinkhorn_matrix(t),
    ],
)
def test_tensors_without_storage_raise(call):
    x = sample_tensor(3, 3).detach()
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for tensor in WrapperTensor(x), FakeTensorMode().from_tensor(x), freed, x.to("meta"), x.to_sparse():
        with pytest.raises(ValueError, match=r"no readable storage|it is on meta|dense tensor"):
            call(tensor, x)
    for transform in torch.func.grad, torch.func.functionalize, torch.vmap:
        with pytest.raises(ValueError, match=r"no readable storage|prior: it requires grad"):
            transform(lambda t: call(t, x))(x.expand(2, 3, 3) if transform is torch.vmap else x)


def test_subclasses_with_storage_are_accepted():
    class NamedTensor(torch.Tensor):
        pass

    x, y = sample_tensor(5, 2).detach(), sample_tensor(4, 2)
    for subclass_tensor in x.as_subclass(NamedTensor), torch.nn.Parameter(x):
        assert_close(wk.torch.sinkhorn(subclass_tensor, y), to_numpy(wk.torch.sinkhorn(x, y)))


def test_masked_weights_raise():
    with pytest.raises(ValueError, match=r"a\[1\]: is masked"):
        wk.torch.sinkhorn(sample_tensor(2, 2), sample_tensor(3, 2), np.ma.array([0.5, 0.5], mask=[0, 1]))


def test_warm_start_applies_to_each_problem():
    x, y = sample_tensor(2, 6, 2), sample_tensor(5, 2)
    solutions = [wk.sinkhorn(points, to_numpy(y), **TIGHT_OPTIONS) for points in to_numpy(x)]
    f, g = (torch.tensor(np.stack([getattr(s, name) for s in solutions]), device=DEVICE) for name in "fg")
    options = TIGHT_OPTIONS | {"tol": 1e-9, "max_iterations": 3}
    with pytest.raises(wk.NotConverged):
        wk.torch.sinkhorn(x, y, **options)
    for warm_start in solutions, [(s.f, s.g) for s in solutions], (f, g):
        assert_close(wk.torch.sinkhorn(x, y, warm_start=warm_start, **options), [s.value for s in solutions])
    c = torch.cdist(x[0], y).square()
    for warm_start in solutions[0], (solutions[0].f, list(solutions[0].g)):
        assert_close(wk.torch.sinkhorn_plan(c, warm_start=warm_start, **options), solutions[0].plan())
    for solve, warm_start in (wk.torch.sinkhorn_divergence, solutions), (wk.torch.sinkhorn, 1.0):
        with pytest.raises(ValueError, match="warm_start"):
            solve(x, y, warm_start=warm_start)


def test_device_accepts_torch_device():
    x, y = sample_tensor(5, 2), sample_tensor(4, 2)
    for device in x.device, torch.device(DEVICE), torch.device(DEVICE, 0):
        for call in (
            lambda **options: wk.torch.sinkhorn(x, y, **options),
            lambda **options: wk.torch.conditional_softmax(x, y, 1, **options).sum(),
            lambda **options: wk.torch.wdwd(x, 1, **options),
        ):
            assert_close(
                torch.autograd.grad(call(device=device), x)[0], to_numpy(torch.autograd.grad(call(), x)[0])
            )
        assert wk.sinkhorn(to_numpy(x), to_numpy(y), device=device).device.startswith(DEVICE)
    for call in (
        partial(wk.Dense, to_numpy(x)),
        partial(wk.log_squared, to_numpy(x), 1),
        partial(wk.nearest_neighbours, to_numpy(x), 1),
        partial(wk.sign_product, to_numpy(x), 1),
        partial(wk.rademacher_linear, to_numpy(x), 1),
        partial(wk.conditional_softmax, to_numpy(x), None, 1),
    ):
        call(device=x.device)
        with pytest.raises(ValueError, match='device: "meta"'):
            call(device=torch.device("meta"))


def test_labels_on_the_device_match_host_labels(monkeypatch):
    # Without a GPU, CPU tensors take the path of CUDA ones.
    monkeypatch.setattr(wk.torch, "is_cuda_tensor", lambda _: True)
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(n, 3, generator=generator).to(DEVICE).requires_grad_() for n in (7, 5))
    classes = torch.tensor([0, 1, 2, 1, 0, 2, 1], device=DEVICE)

    def evaluate(targets, labels):
        values = wk.torch.conditional_softmax(x, targets, 0.5, labels=labels)
        return values, *torch.autograd.grad(values.sum(), x)

    for labels in (classes + 2**60, classes.to(torch.int8) - 1, classes / 3, classes > 0):
        host_labels = labels.numpy(force=True)
        torch.testing.assert_close(evaluate(None, labels), evaluate(None, host_labels))
        torch.testing.assert_close(
            evaluate(y, (labels, labels[2:])), evaluate(y, (host_labels, host_labels[2:]))
        )
    with pytest.raises(ValueError, match="labels"):
        evaluate(None, classes / classes)
