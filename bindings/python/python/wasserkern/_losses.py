"""A batch of Sinkhorn losses over tensors, and the status of one that has not waited for its GPU."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._native import LossSolver
from ._tensors import describe_tensor, describe_tensors, resolve_device

# The entries of the plans that are held at a time, to be added up on a GPU.
_MAX_PLAN_ENTRIES = 1 << 24


class LossBatch:
    """`inputs` is x, y, a, b and the warm start f, g. Without y, x is a cost matrix.

    All have the same batch dimension, or none has one. `records` holds float64 potentials, but its dtype is
    int64, so that it survives saved-tensor hooks that store floats in a lower precision.
    """

    __slots__ = ("inputs", "records", "requested_device", "solver")

    def __init__(
        self, solver: LossSolver, requested_device: Any, inputs: Sequence[Any], records: Tensor
    ) -> None:
        self.solver, self.requested_device = solver, requested_device
        self.inputs, self.records = inputs, records

    @classmethod
    def allocate(cls, solver: LossSolver, requested_device: Any, inputs: Sequence[Any]) -> "LossBatch":
        x, y, shape = inputs[0], inputs[1], inputs[0].shape
        length = solver.count_record_elements(shape[-2], shape[-1] if y is None else y.shape[-2])
        records = x.new_empty(length * shape[0] if len(shape) == 3 else length, dtype=torch.int64)
        return cls(solver, requested_device, inputs, records)

    def _describe_arguments(self) -> tuple[Any, Any, Any]:
        return (
            describe_tensors(self.inputs),
            describe_tensor(self.records, torch.float64),
            resolve_device(self.records, self.requested_device),
        )

    def solve(self, values: Tensor | None) -> "PendingStatus | None":
        is_pending = self.solver.solve(*self._describe_arguments(), describe_tensor(values))
        return PendingStatus(self) if is_pending else None

    def compute_gradients(self, grad_output: Tensor | None, outputs: Sequence[Tensor | None]) -> None:
        """Writes the gradients in x, y, a and b, times `grad_output`, to the `outputs` that are not None."""
        self.solver.compute_gradients(
            *self._describe_arguments(), describe_tensor(grad_output), describe_tensors(outputs)
        )

    def compute_shared_cost_gradient(self, grad_output: Tensor) -> Tensor:
        """The gradient in the cost matrix of all problems. Its memory does not grow with their number."""
        c = self.inputs[0]
        gradient: Tensor = c.new_empty(c.shape[1:])
        arguments = self._describe_arguments()
        if c.is_cpu and not str(arguments[2]).lower().startswith("cuda"):
            self.solver.compute_shared_cost_gradient(
                *arguments, describe_tensor(grad_output), describe_tensor(gradient)
            )
            return gradient
        # A GPU writes many plans in one launch, and does not wait.
        plans = c.new_empty((min(len(c), max(1, _MAX_PLAN_ENTRIES // gradient.numel())), *gradient.shape))
        gradient.zero_()
        for start in range(0, len(c), len(plans)):
            part = slice(start, start + len(plans))
            inputs = [None if tensor is None else tensor[part] for tensor in self.inputs]
            records, out = self.records.view(len(c), -1)[part].flatten(), plans[: len(c) - start]
            batch = LossBatch(self.solver, self.requested_device, inputs, records)
            batch.compute_gradients(grad_output[part], [out, None, None, None])
            gradient += out.sum(0)
        return gradient

    def check_status(self) -> None:
        self.solver.check_status(*self._describe_arguments())


class _WeakTensor:
    """A tensor's layout, with a weak reference to its storage."""

    __slots__ = ("dtype", "layout", "size_in_bytes", "storage")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage, self.size_in_bytes, self.dtype = weakref.ref(storage), storage.nbytes(), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def get_tensor(self) -> Tensor | None:
        """None if the storage has been freed."""
        storage = self.storage()
        if storage is None or storage.nbytes() < self.size_in_bytes:
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class PendingStatus:
    """The records of an enqueued batch. Its inputs are needed only to name an invalid entry."""

    __slots__ = ("batch_size", "captured_storages", "inputs", "records", "solver")

    def __init__(self, batch: LossBatch) -> None:
        self.solver, self.records = batch.solver, batch.records
        self.batch_size = batch.inputs[0].shape[:-2].numel()
        self.inputs = [None if tensor is None else _WeakTensor(tensor) for tensor in batch.inputs]
        # A graph would reuse the memory of a freed intermediate before the end of each replay.
        is_captured = torch.cuda.is_current_stream_capturing()
        self.captured_storages = [weak.storage() for weak in self.inputs if is_captured and weak is not None]

    def check(self) -> None:
        inputs = [None if weak is None else weak.get_tensor() for weak in self.inputs]
        if all(weak is None or tensor is not None for weak, tensor in zip(self.inputs, inputs, strict=True)):
            return LossBatch(self.solver, None, inputs, self.records).check_status()
        statuses = self.records.view(torch.float64).view(self.batch_size, -1)[:, 0].tolist()
        for index, status in enumerate(statuses):
            if status != 0:
                raise ValueError(
                    f"{f'problem {index}: ' if self.batch_size > 1 else ''}an input was invalid or out of "
                    "range; call check_status before the inputs are freed to find the entry"
                )


# By the id of each live result of a Sinkhorn function: its status, or None if its call has waited, and the
# weak reference that removes the entry.
STATUSES: dict[int, tuple[PendingStatus | None, weakref.ref[Tensor]]] = {}


def register_status(result: Tensor, status: PendingStatus | None) -> Tensor:
    """Keeps `status` for as long as `result` is alive, and returns `result`."""
    key = id(result)
    STATUSES[key] = status, weakref.ref(result, partial(STATUSES.pop, key))
    return result
