"""The solvers as PyTorch operations. By the envelope theorem, their gradients hold the optimal plan fixed.

Every array that a backward pass reads goes through `save_for_backward`, and `ctx` holds only scalars. So
autograd frees the arrays after the pass, detects changes to them, and passes them to saved-tensor hooks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from ._losses import LossBatch
from ._native import ConditionalSolver, regularised_into
from ._tensors import (
    as_native_array,
    check_readable,
    describe_tensor,
    describe_tensors,
    resolve_device,
    to_numpy,
)

_NO_SECOND_DERIVATIVE = "wasserkern.torch has no second derivatives: its gradients cannot be differentiated"
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _FirstDerivative(Function):
    """Connects gradients to `inputs` in the graph, so that differentiating them again raises.

    `once_differentiable` gives zeros there, since its node has no edge to the inputs.
    """

    @staticmethod
    def forward(
        ctx: Any, compute_gradients: Callable[[], Sequence[Tensor | None]], *inputs: Tensor | None
    ) -> Any:
        return tuple(compute_gradients())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> None:
        raise RuntimeError(_NO_SECOND_DERIVATIVE)


def _run_backward(compute_gradients: Callable[[], Sequence[Tensor | None]], *inputs: Tensor | None) -> Any:
    """Calls `compute_gradients`. Under `create_graph`, the results raise if they are differentiated."""
    return (
        _FirstDerivative.apply(compute_gradients, *inputs) if torch.is_grad_enabled() else compute_gradients()
    )


def _view_as_integers(tensor: Tensor | None) -> Tensor | None:
    """The same bits, which survive saved-tensor hooks that store floats in a lower precision."""
    return None if tensor is None else tensor.detach().view(_INTEGER_DTYPES[tensor.element_size()])


def _allocate_gradient(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.element_size() < 4 else None
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def _compute_loss_gradients(
    batch: LossBatch, is_requested: Sequence[bool], grad_output: Tensor | None = None
) -> list[Tensor | None]:
    """The requested gradients of each problem in x, y, a and b."""
    gradients = [_allocate_gradient(batch.inputs[k]) if is_requested[k] else None for k in range(4)]
    batch.compute_gradients(grad_output, gradients)
    return gradients


class Sinkhorn(Function):
    """Connects the `values` that `batch` has computed to its inputs.

    If x lacks the batch dimension of `values`, it is a cost matrix that the problems share.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        result: tuple[LossBatch, Tensor],
    ) -> Tensor:
        batch, values = result
        if not any(ctx.needs_input_grad):
            return values
        ctx.arguments = batch.solver, batch.requested_device
        if a is None and b is None:
            ctx.save_for_backward(batch.records, x, y, a, b)
        else:
            ctx.weight_dtypes = [None if weights is None else weights.dtype for weights in (a, b)]
            # Rounded weights would no longer have equal totals.
            ctx.save_for_backward(batch.records, x, y, a, b, _view_as_integers(a), _view_as_integers(b))
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        records, x, y, a, b, *weight_bits = ctx.saved_tensors
        is_requested, is_shared = ctx.needs_input_grad, x.ndim - 2 < grad_output.ndim
        inputs = [x.expand(len(grad_output), -1, -1) if is_shared else x, y, None, None, None, None]
        for side, bits in enumerate(weight_bits):
            inputs[2 + side] = None if bits is None else bits.view(ctx.weight_dtypes[side])
        solver, requested_device = ctx.arguments
        batch = LossBatch(solver, requested_device, inputs, records.contiguous())

        if torch.is_grad_enabled():
            # The product is a PyTorch operation, so that it is differentiable with respect to `grad_output`.
            # Autograd sums the gradients of a shared cost.
            gradients = _FirstDerivative.apply(
                partial(_compute_loss_gradients, batch, is_requested), x, y, a, b
            )
            return *(
                None if gradient is None else _apply_chain_rule(gradient, grad_output)
                for gradient in gradients
            ), None
        check_readable("grad_output", grad_output)
        grad_output = grad_output.resolve_neg()
        if not (is_shared and is_requested[0]):
            return *_compute_loss_gradients(batch, is_requested, grad_output), None
        gradients = _compute_loss_gradients(batch, (False, *is_requested[1:]), grad_output)
        return batch.compute_shared_cost_gradient(grad_output), *gradients[1:], None


def _apply_chain_rule(gradient: Tensor, grad_output: Tensor) -> Tensor:
    factors = grad_output.to(gradient.device)
    return gradient * factors.reshape(*factors.shape, *[1] * (gradient.ndim - factors.ndim))


class ConditionalSettings(NamedTuple):
    """The scalar arguments of a conditional softmax. `has_lists` and `prior_kind` describe its constants."""

    lam: float
    cost: tuple[str, float | None]
    has_lists: bool
    prior_kind: str | None
    normalize: bool
    device: Any

    def build_solver(self, constants: Sequence[Any]) -> ConditionalSolver:
        """`constants` are the support's two arrays and the prior's two. They must outlive the solver.

        A support in int64 has the bits of float64 labels.
        """
        support = prior = label_columns = None
        if constants[0] is not None and constants[0].dtype == torch.int64:
            label_columns = [describe_tensor(labels, torch.float64) for labels in constants[:2]]
        elif constants[0] is not None:
            first, second = (to_numpy(indices.contiguous()).view(np.uint32) for indices in constants[:2])
            support = self.has_lists, first, second
        if self.prior_kind is not None:
            prior = self.prior_kind, as_native_array(constants[2]), as_native_array(constants[3])
        return ConditionalSolver(self.lam, self.cost, support, prior, self.normalize, label_columns)


class ConditionalSoftmax(Function):
    """x, y and `target_costs` all have the same batch dimension, or none has one."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor | None,
        target_costs: Tensor | None,
        constants: Sequence[Tensor | None],
        settings: ConditionalSettings,
    ) -> Tensor:
        values, inputs = x.new_empty(x.shape[:-1]), (x, y, target_costs)
        settings.build_solver(constants).compute_values(
            tuple(describe_tensors(inputs)), resolve_device(x, settings.device), describe_tensor(values)
        )
        ctx.settings = settings
        ctx.save_for_backward(*inputs, *constants)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, y, target_costs, *constants), settings = ctx.saved_tensors, ctx.settings
        check_readable("grad_output", grad_output)

        def compute_gradients() -> tuple[Tensor | None, ...]:
            inputs, targets = tuple(describe_tensors((x, y, target_costs))), x if y is None else y
            solver, device = settings.build_solver(constants), resolve_device(x, settings.device)
            outputs = [x.new_empty(shape) for shape in (x.shape, targets.shape, targets.shape[:-1])]

            def write_gradients(weights: Tensor) -> None:
                solver.compute_gradients(inputs, device, describe_tensor(weights), describe_tensors(outputs))

            _propagate_non_finite(write_gradients, grad_output.resolve_neg(), outputs)
            grad_x, grad_y, grad_target_costs = outputs
            grad_target_costs = None if target_costs is None else grad_target_costs
            return (
                (grad_x.add_(grad_y), None, grad_target_costs)
                if y is None
                else (grad_x, grad_y, grad_target_costs)
            )

        return *_run_backward(compute_gradients, x, y, target_costs, grad_output), None, None


def _propagate_non_finite(
    write_gradients: Callable[[Tensor], None], grad_output: Tensor, outputs: list[Tensor]
) -> None:
    """Propagates NaN, infinity and overflow from `grad_output` to the outputs, where GradScaler checks."""
    try:
        return write_gradients(grad_output)
    except ValueError:
        # The kernel rejects non-finite values. Retry with |weights| <= 1; any other error recurs below.
        finite_part = grad_output.nan_to_num(0, 0, 0)
    scale = finite_part.abs().amax(-1, keepdim=True).clamp(min=1)
    write_gradients(finite_part / scale)
    # Zero for a finite row. Any other row makes its own gradient and its problem's targets' non-finite.
    non_finite_part = grad_output - finite_part
    total = non_finite_part.sum(-1, keepdim=True)
    outputs[0].mul_(scale[..., None]).add_(non_finite_part[..., None])
    outputs[1].mul_(scale[..., None]).add_(total[..., None])
    outputs[2].mul_(scale).add_(total)


class Regularised(Function):
    """The plans are the gradient. As they are also an output, differentiating them reaches `backward`."""

    @staticmethod
    def forward(
        ctx: Any, c: Tensor, is_wdwd: bool, lam: float, requested_device: Any
    ) -> tuple[Tensor, Tensor]:
        plans, device = c.new_empty(c.shape), resolve_device(c, requested_device)
        values = regularised_into(is_wdwd, describe_tensor(c), lam, describe_tensor(plans), device)
        ctx.save_for_backward(plans)
        ctx.set_materialize_grads(False)
        # The values arrived with each solve's status. Their upload need not wait again.
        return torch.tensor(values, dtype=c.dtype, device="cpu").to(c.device, non_blocking=True), plans

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_plans: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if grad_plans is not None:
            raise RuntimeError(_NO_SECOND_DERIVATIVE)
        return (
            None if grad_output is None else ctx.saved_tensors[0] * grad_output[:, None, None],
            None,
            None,
            None,
        )
