"""The PyTorch losses within autograd: missing derivatives, saved tensors, and loss scaling."""

import gc
import weakref

import numpy as np
import pytest
import torch
import wasserkern as wk
from support import DEVICE
from torch.autograd import forward_ad, grad, gradgradcheck
from torch.autograd.functional import hvp, jvp
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

OPTIONS = {"eps": 0.7, "tol": 1e-9}
# Each is a function of one 4 x 4 tensor, which serves as every input that has a gradient.
LOSSES = {
    "sinkhorn": lambda t: wk.torch.sinkhorn(t[:3], t[1:], **OPTIONS),
    "divergence": lambda t: wk.torch.SinkhornLoss(**OPTIONS)(t.view(2, 4, 2), t[1:, :2]).sum(),
    "weights": lambda t: wk.torch.sinkhorn(
        *[torch.eye(4, device=DEVICE).to(t)] * 2, t[0], t[1], rho=1, **OPTIONS
    ),
    "matrix": lambda t: wk.torch.sinkhorn_matrix(t, **OPTIONS),
    "conditional": lambda t: wk.torch.conditional_softmax(
        t, t[1:], 0.5, t.detach()[:, 1:], target_costs=t[0, 1:]
    ).sum(),
    "student t": lambda t: wk.torch.conditional_softmax(
        t, None, 0.5, student_t=t.detach(), labels=[0, 0, 1, 1]
    ).sum(),
    "neighbour prior": lambda t: wk.torch.conditional_softmax(
        t, t, 0.5, neighbours=[[0, 1]] * 4, neighbour_prior=t.detach()[:, :2]
    ).sum(),
    "wdwd": lambda t: wk.torch.wdwd(t, 0.3),
    "log_squared": lambda t: wk.torch.log_squared(t, 0.3),
}
parametrize_losses = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.fixture
def leaf(rng):
    return torch.tensor(rng.uniform(0.2, 2, (4, 4)), device=DEVICE, requires_grad=True)


@parametrize_losses
def test_second_derivatives_raise(loss, leaf):
    (first_derivative,) = grad(loss(leaf), leaf, create_graph=True)
    assert_close(first_derivative, grad(loss(leaf), leaf)[0])
    for differentiate_twice in (
        lambda: (first_derivative.square().sum() + leaf.sum()).backward(),
        lambda: hvp(lambda t: loss(t) + t.pow(3).sum(), leaf, torch.ones_like(leaf)),
        lambda: gradgradcheck(loss, leaf),
    ):
        with pytest.raises(RuntimeError, match="no second derivatives"):
            differentiate_twice()


@pytest.mark.parametrize("name", ["divergence", "weights", "matrix", "wdwd"])
def test_gradient_is_differentiable_with_respect_to_grad_output(name, leaf):
    loss, direction = LOSSES[name], leaf.detach().sin()
    assert_close(jvp(loss, leaf, direction)[1], (grad(loss(leaf), leaf)[0] * direction).sum())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("eps", lambda x, t: wk.torch.sinkhorn(x, x, eps=t[0, 0])),
        ("eps", lambda x, t: wk.torch.SinkhornLoss(eps=t[0, 0])(x, x)),
        ("eps", lambda x, t: wk.torch.sinkhorn_plan(x, eps=t[0, 0])),
        ("relative_eps", lambda x, t: wk.torch.sinkhorn_matrix(x, relative_eps=t[0, 0])),
        ("rho", lambda x, t: wk.torch.sinkhorn_divergence(x, x, rho=t[0, 0])),
        ("rho", lambda x, t: wk.torch.sinkhorn(x, x, rho=(None, t[0, 0]))),
        ("warm_start", lambda x, t: wk.torch.sinkhorn(x, x, warm_start=(t[0], t[1]))),
        ("a", lambda x, t: wk.torch.sinkhorn(x, x, list(t[0].cpu()), rho=1)),
        ("lam", lambda x, t: wk.torch.wdwd(x, t[0, 0])),
        ("lam", lambda x, t: wk.torch.log_squared(x, t[0, 0])),
        ("lam", lambda x, t: wk.torch.conditional_softmax(x, x, t[0, 0])),
        ("r", lambda x, t: wk.torch.conditional_softmax(x, x, 1, r=t[0, 0])),
        ("prior", lambda x, t: wk.torch.conditional_softmax(x, x, 1, t)),
        ("student_t", lambda x, t: wk.torch.conditional_softmax(x, x, 1, student_t=(x, t))),
        (
            "neighbour_prior",
            lambda x, t: wk.torch.conditional_softmax(
                x, x, 1, neighbours=[[0]] * 4, neighbour_prior=t[:, :1]
            ),
        ),
        (
            "neighbour_prior",
            lambda x, t: wk.torch.conditional_softmax(
                x, x, 1, neighbours=[[0]] * 4, neighbour_prior=list(t[:, :1])
            ),
        ),
        ("y", lambda x, t: wk.sinkhorn(x, t)),
    ],
)
def test_non_differentiable_argument_that_requires_grad_raises(name, call, leaf):
    x = leaf.detach()
    with pytest.raises(ValueError, match=rf"^{name}(\[\d\])?: it requires grad"):
        call(x, leaf)
    with forward_ad.dual_level(), pytest.raises(ValueError, match=rf"^{name}(\[\d\])?: it requires grad"):
        call(x, forward_ad.make_dual(x, x))
    call(x, x)
    with torch.no_grad():
        call(x, leaf)


@parametrize_losses
def test_backward_frees_the_inputs(loss, leaf):
    activations = leaf * 1
    storage = weakref.ref(activations.untyped_storage())
    value = loss(activations)
    del activations
    value.backward(retain_graph=True)
    expected = 2 * leaf.grad
    value.backward()
    assert_close(leaf.grad, expected)
    gc.collect()
    assert storage() is None


@parametrize_losses
def test_backward_reads_only_tensors_from_saved_tensor_hooks(loss, leaf):
    activations = leaf * 1
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        value = loss(activations)
    activations.detach().copy_(leaf.detach().flip(0, 1))
    assert_close(grad(value, leaf)[0], grad(loss(leaf), leaf)[0])


@parametrize_losses
def test_checkpointing_and_offloading_preserve_gradient(loss, leaf):
    (expected,) = grad(loss(leaf), leaf)
    with save_on_cpu():
        offloaded = loss(leaf)
    for value in offloaded, *(checkpoint(loss, leaf, use_reentrant=flag) for flag in (False, True)):
        leaf.grad = None
        value.backward()
        assert_close(leaf.grad, expected)


def test_records_and_weights_survive_hooks_that_round_floats(leaf):
    # The points are exact in bfloat16. The weights and the potentials are not.
    x = leaf.detach().bfloat16().double().requires_grad_()
    a = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64, device=DEVICE, requires_grad=True)

    def pack(tensor):
        return tensor.dtype, tensor.bfloat16() if tensor.is_floating_point() else tensor

    with saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        value = wk.torch.sinkhorn(x, x[1:], a, **OPTIONS)
    expected = grad(wk.torch.sinkhorn(x, x[1:], a, **OPTIONS), [x, a])
    assert_close(grad(value, [x, a]), expected, rtol=0, atol=0)


def test_backward_ignores_mutation_of_copied_arguments(leaf):
    a, rho, lam = np.full(4, 0.25), torch.tensor(1.0), torch.tensor(0.5)
    neighbours, prior = np.array([[0, 1]] * 4, np.uint32), np.ones((4, 2))

    def compute_loss():
        neighbour_loss = wk.torch.conditional_softmax(
            leaf, leaf, lam, neighbours=neighbours, neighbour_prior=prior
        )
        return neighbour_loss.sum() + wk.torch.sinkhorn(leaf, leaf[1:], a, rho=rho)

    value, (expected,) = compute_loss(), grad(compute_loss(), leaf)
    for argument in a, rho, lam, neighbours, prior[:, 0]:
        argument += 1
    assert_close(grad(value, leaf)[0], expected)


@parametrize_losses
@pytest.mark.parametrize("grad_output", [torch.inf, torch.nan])
def test_non_finite_grad_output_propagates(loss, leaf, grad_output):
    (loss(leaf) * grad_output).backward()
    assert not leaf.grad.isfinite().all()


def test_only_rows_with_large_grad_output_overflow(leaf):
    x, y = leaf.float(), leaf.float() + 10
    values = wk.torch.conditional_softmax(x, y, 1)
    (expected,) = grad(values.sum(), x, retain_graph=True)
    for grad_output in 3e38, torch.inf:
        grad_x, grad_y = grad(
            values, [x, y], x.new_tensor([grad_output, 1e30, 1e30, 1e30]), retain_graph=True
        )
        assert not grad_x[0].isfinite().any()
        assert not grad_y.isfinite().all()
        assert_close(grad_x[1:], 1e30 * expected[1:], rtol=1e-4, atol=0)


def test_grad_scaler_skips_overflowing_step(leaf):
    weights = leaf.detach().float().requires_grad_()
    optimizer, scaler = torch.optim.SGD([weights], 0.1), torch.amp.GradScaler(DEVICE, init_scale=2.0**17)
    is_updated = []
    for _ in range(8):
        optimizer.zero_grad()
        scaler.scale(wk.torch.conditional_softmax(weights, None, 1).half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        is_updated.append(not torch.equal(weights, leaf.float()))
    assert (is_updated[0], is_updated[-1]) == (False, True)
    assert weights.isfinite().all()
