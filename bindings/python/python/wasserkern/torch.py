"""Transport losses for PyTorch, on the CPU or on a GPU's current CUDA stream.

Leading dimensions are a batch, and broadcast. Results are float64 if an input is, and otherwise float32.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _autograd
from ._arrays import convert_array, is_cuda_tensor
from ._conditional import encode_support_and_prior
from ._losses import STATUSES, LossBatch, register_status
from ._native import LossSolver, Solution, SolutionBatch
from ._tensors import (
    NATIVE_DTYPES,
    check_constant,
    convert_vector,
    describe_tensor,
    describe_tensors,
    promote_to_float,
    resolve_device,
)

__all__ = [
    "SinkhornLoss",
    "check_status",
    "conditional_softmax",
    "log_squared",
    "sinkhorn",
    "sinkhorn_divergence",
    "sinkhorn_matrix",
    "sinkhorn_plan",
    "wdwd",
]

_SCALAR_TYPES = {float, int, str, bool, type(None)}


def _broadcast_batch(inputs: list[tuple[str, Tensor | None, int]]) -> tuple[tuple[int, ...], list[Any]]:
    """The broadcast batch shape, and every input with its batch dimensions, if any, flattened into one.

    Each input has a name, and a number of trailing dimensions that are not batch dimensions.
    """
    batch_shapes = {}
    for name, tensor, core_ndim in inputs:
        if tensor is not None and tensor.ndim != core_ndim:
            shape = tuple(tensor.shape)
            if len(shape) < core_ndim:
                raise ValueError(f"{name}: expected at least {core_ndim} dimensions, got shape {shape}")
            batch_shapes[name] = shape[:-core_ndim]
    if not batch_shapes:
        return (), [tensor for _, tensor, _ in inputs]
    distinct_shapes = set(batch_shapes.values())
    try:
        batch_shape = (
            np.broadcast_shapes(*distinct_shapes) if len(distinct_shapes) > 1 else distinct_shapes.pop()
        )
    except ValueError:
        raise ValueError(f"the batch shapes do not broadcast: {batch_shapes}") from None
    if 0 in batch_shape:
        raise ValueError(f"the batch is empty: {batch_shapes}")

    def flatten_batch(name: str, tensor: Tensor, core_ndim: int) -> Tensor:
        # Each view would add a node to the backward pass.
        if batch_shapes.get(name) != batch_shape:
            tensor = tensor.expand(*batch_shape, *tensor.shape[-core_ndim:])
        return tensor.flatten(0, len(batch_shape) - 1) if len(batch_shape) > 1 else tensor

    return batch_shape, [
        None if tensor is None else flatten_batch(name, tensor, core_ndim)
        for name, tensor, core_ndim in inputs
    ]


def _check_constants(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if type(value) not in _SCALAR_TYPES:
            check_constant(name, value)


def _get_potentials(warm_start: Any) -> tuple[Any, Any]:
    """f and g from a Solution, from a pair, or from a list with one of those for each problem."""
    if isinstance(warm_start, Solution | SolutionBatch):
        return warm_start.f, warm_start.g
    if isinstance(warm_start, list | tuple) and warm_start:
        item_types = (Solution, tuple) if isinstance(warm_start, list) else Solution
        if all(isinstance(item, item_types) for item in warm_start):
            f, g = zip(*map(_get_potentials, warm_start), strict=True)
            return [convert_array("warm_start", item) for item in f], [
                convert_array("warm_start", item) for item in g
            ]
        if len(warm_start) == 2 and all(item is not None for item in warm_start):
            return warm_start[0], warm_start[1]
    raise ValueError("warm_start: expected a Solution, a pair (f, g), or a list with one for each problem")


def _convert_loss_vector(name: str, value: Any, x: Tensor, allows_half: bool) -> Tensor:
    """Weights or a potential, in a dtype that the kernels read, and on the host or on the GPU of x."""
    vector = convert_vector(name, value)
    if vector.is_complex():
        raise ValueError(f"{name}: expected real numbers, got dtype {vector.dtype}")
    if vector.dtype not in NATIVE_DTYPES or not (allows_half or vector.element_size() > 2):
        vector = vector.double()
    return (vector if vector.is_cpu else vector.to(x.device)).resolve_neg()


class _LossCall:
    """The validated arguments of a Sinkhorn function. Without `has_points`, x is a cost matrix.

    `inputs` are those of `LossBatch`. `x` is the first of them before it is broadcast.
    """

    __slots__ = ("batch_shape", "inputs", "requested_device", "solver", "x")

    def __init__(
        self,
        has_points: bool,
        x: Tensor,
        y: Tensor | None,
        a: Any,
        b: Any,
        debias: bool,
        options: dict[str, Any],
    ) -> None:
        x_name = "x" if has_points else "c"
        if x is None or (has_points and y is None):
            raise ValueError(f"{x_name if x is None else 'y'}: expected a tensor, got None")
        _check_constants(options)
        options = options.copy()
        warm_start, self.requested_device = options.pop("warm_start", None), options.pop("device", None)
        if warm_start is not None and debias:
            raise ValueError("warm_start: the divergence does not support it; use sinkhorn, or debias=False")
        x, y = promote_to_float(x=x, y=y) if has_points else promote_to_float(c=x, y=None)
        inputs = [
            (x_name, x, 2),
            ("y", y, 2),
            ("a", None if a is None else _convert_loss_vector("a", a, x, True), 1),
            ("b", None if b is None else _convert_loss_vector("b", b, x, True), 1),
        ]
        if warm_start is not None:
            for name, potential in zip(
                ("warm_start[0]", "warm_start[1]"), _get_potentials(warm_start), strict=True
            ):
                inputs.append((name, _convert_loss_vector(name, potential, x, False), 1))
        self.batch_shape, self.inputs = _broadcast_batch(inputs)
        if warm_start is None:
            self.inputs += None, None
        self.x, self.solver = x, LossSolver(debias, options)

    def compute_values(self) -> Tensor:
        batch, (x, y, a, b, _, _) = (
            LossBatch.allocate(self.solver, self.requested_device, self.inputs),
            self.inputs,
        )
        values: Tensor = x.new_empty(x.shape[:-2])
        status = batch.solve(values)
        if y is None and self.x.shape[:-2].numel() == 1 < values.numel():
            # The gradient of the broadcast cost would have one matrix for each problem.
            x = self.x.reshape(x.shape[1:])
        values = _autograd.Sinkhorn.apply(x, y, a, b, (batch, values))
        return register_status(values.view(self.batch_shape) if len(self.batch_shape) > 1 else values, status)

    def compute_plans(self) -> Tensor:
        c = self.inputs[0]
        plans: Tensor = c.new_empty((*self.batch_shape, *c.shape[-2:]))
        if c.is_cpu and all(tensor is None or tensor.element_size() > 2 for tensor in self.inputs):
            device = resolve_device(c, self.requested_device)
            self.solver.solve_plans(describe_tensors(self.inputs), device, describe_tensor(plans))
            return register_status(plans, None)
        # Only records stay in GPU memory, and only they take half-precision weights.
        batch = LossBatch.allocate(self.solver, self.requested_device, self.inputs)
        status = batch.solve(None)
        batch.compute_gradients(None, [plans, None, None, None])
        return register_status(plans, status)


def sinkhorn(
    x: Tensor, y: Tensor, a: Tensor | None = None, b: Tensor | None = None, **options: Any
) -> Tensor:
    """The `value` of `wasserkern.sinkhorn`, which lists the options. x is ... x n x d, and y is ... x m x d.

    It is differentiable with respect to x, y, a and b. The gradients treat a relative eps as a constant.
    """
    return _LossCall(True, x, y, a, b, False, options).compute_values()


def sinkhorn_divergence(
    x: Tensor, y: Tensor, a: Tensor | None = None, b: Tensor | None = None, **options: Any
) -> Tensor:
    """sinkhorn(x, y) - sinkhorn(x, x) / 2 - sinkhorn(y, y) / 2, which is zero for equal point clouds."""
    return _LossCall(True, x, y, a, b, True, options).compute_values()


def sinkhorn_matrix(c: Tensor, a: Tensor | None = None, b: Tensor | None = None, **options: Any) -> Tensor:
    """`sinkhorn` under the costs c, ... x n x m. Its gradient with respect to c is the plan.

    A c without batch dimensions is shared by a batch of weights, with no copy for each problem.
    """
    return _LossCall(False, c, None, a, b, False, options).compute_values()


def sinkhorn_plan(c: Tensor, a: Tensor | None = None, b: Tensor | None = None, **options: Any) -> Tensor:
    """The plan of `sinkhorn_matrix`, detached from the autograd graph."""
    return _LossCall(False, c, None, a, b, False, options).compute_plans()


def check_status(result: Tensor) -> None:
    """Waits for the Sinkhorn function that returned `result`, and raises its error if it failed.

    On CUDA tensors, a call with `fixed_iterations` or in a CUDA graph does not wait, and gives NaN on
    failure. After a replay, this reports on that replay. The error describes the inputs as they are now.
    """
    if id(result) not in STATUSES:
        raise ValueError(
            "result: expected the tensor that a Sinkhorn function returned, not one computed from it"
        )
    if (status := STATUSES[id(result)][0]) is not None:
        status.check()


class SinkhornLoss(torch.nn.Module):
    """`sinkhorn_divergence`, or without `debias`, `sinkhorn`. A batch gives one loss for each problem."""

    def __init__(self, eps: float | None = None, debias: bool = True, **options: Any) -> None:
        super().__init__()
        self.debias, self.options = debias, {"eps": eps, **options}

    def forward(self, x: Tensor, y: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        return _LossCall(True, x, y, a, b, self.debias, self.options).compute_values()

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value!r}" for name, value in {"debias": self.debias, **self.options}.items()
        )


def _copy_scalar(value: Any) -> Any:
    """A Python number in place of a tensor or an array, which could change before the backward pass."""
    return value.item() if isinstance(value, Tensor | np.ndarray) else value


def _convert_support(support: Any) -> list[Tensor | None]:
    """The two index arrays from `encode_support_and_prior`, as tensors to save."""
    if support is None:
        return [None, None]
    return [torch.from_numpy(indices.view(np.int32)) for indices in support[1:]]


def _convert_device_labels(labels: Any, x: Tensor, has_targets: bool) -> list[Tensor] | None:
    """The labels of x and y as the bits of float64 copies, if they are 1-D tensors on the GPU of x."""
    pair = labels if has_targets else (labels, labels)
    if not (is_cuda_tensor(x) and isinstance(pair, tuple | list) and len(pair) == 2):
        return None
    for side in pair:
        if not isinstance(side, Tensor) or side.ndim != 1 or side.device != x.device or side.is_complex():
            return None
    joined = torch.cat([pair[0].detach(), pair[1].detach()])
    if joined.dtype in (torch.int64, torch.uint64):
        # float64 would merge distinct labels above 2**53, so each is replaced by its rank.
        joined = joined.view(torch.int64)
        joined = torch.searchsorted(joined.sort().values, joined)
    return list(joined.double().view(torch.int64).split([len(side) for side in pair]))


def _convert_prior(prior: Any, device: torch.device) -> list[Tensor | None]:
    """The one or two arrays of a prior from `encode_support_and_prior`, as tensors to save."""
    if prior is None:
        return [None, None]
    kind, first, second = prior
    if kind == "edges":
        weights = convert_vector("neighbour_prior", first)
        return [weights.to(device if weights.is_cuda else None, torch.float64, copy=True), None]
    if kind == "student_t":
        return [*promote_to_float(device, student_t=first), *promote_to_float(device, student_t=second)]
    return [*promote_to_float(device, prior=first), None]


def conditional_softmax(
    x: Tensor,
    y: Tensor | None,
    lam: float,
    prior: Tensor | None = None,
    *,
    labels: Any = None,
    neighbours: Any = None,
    neighbour_prior: Any = None,
    student_t: Tensor | tuple[Tensor, Tensor] | None = None,
    cost: str = "euclidean",
    r: float | None = None,
    target_costs: Tensor | None = None,
    normalize: bool = True,
    device: str | torch.device | None = None,
) -> Tensor:
    """The `values` of `wasserkern.conditional_softmax`, differentiable with respect to x, y and target_costs.

    Those three may be a batch, whose problems share the other arguments.
    """
    _check_constants(
        {"lam": lam, "r": r, "prior": prior, "student_t": student_t, "neighbour_prior": neighbour_prior}
    )
    x, y, target_costs = promote_to_float(x=x, y=y, target_costs=target_costs)
    batch_shape, inputs = _broadcast_batch([("x", x, 2), ("y", y, 2), ("target_costs", target_costs, 1)])
    sizes = x.shape[-2], None if y is None else y.shape[-2]
    device_labels = _convert_device_labels(labels, x, y is not None) if neighbours is None else None
    support, encoded_prior = encode_support_and_prior(
        sizes, prior, None if device_labels else labels, neighbours, neighbour_prior, student_t
    )
    has_lists, prior_kind = (
        support is not None and support[0],
        None if encoded_prior is None else encoded_prior[0],
    )
    lam, r = _copy_scalar(lam), _copy_scalar(r)
    settings = _autograd.ConditionalSettings(lam, (cost, r), has_lists, prior_kind, normalize, device)
    constants = [*(device_labels or _convert_support(support)), *_convert_prior(encoded_prior, x.device)]
    values: Tensor = _autograd.ConditionalSoftmax.apply(*inputs, constants, settings)
    return values.view(*batch_shape, -1) if len(batch_shape) > 1 else values


def _compute_regularised_loss(
    c: Tensor, is_wdwd: bool, lam: float, device: str | torch.device | None
) -> Tensor:
    check_constant("lam", lam)
    if c is None:
        raise ValueError("c: expected a tensor, got None")
    batch_shape, (costs,) = _broadcast_batch([("c", promote_to_float(c=c)[0], 2)])
    costs = costs if batch_shape else costs.unsqueeze(0)
    values: Tensor = _autograd.Regularised.apply(costs, is_wdwd, lam, device)[0]
    return values.view(batch_shape)


def wdwd(c: Tensor, lam: float, *, device: str | torch.device | None = None) -> Tensor:
    """The `value` of `wasserkern.wdwd`. Its gradient with respect to c is the plan."""
    return _compute_regularised_loss(c, True, lam, device)


def log_squared(c: Tensor, lam: float, *, device: str | torch.device | None = None) -> Tensor:
    """The `value` of `wasserkern.log_squared`. Its gradient with respect to c is the plan."""
    return _compute_regularised_loss(c, False, lam, device)
