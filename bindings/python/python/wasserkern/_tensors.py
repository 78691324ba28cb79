"""PyTorch's tensors and streams, as the native module takes them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._arrays import convert_array
from ._native import CudaArray, CudaStream

# Every integer of a smaller magnitude is exact in float64.
_MAX_EXACT_INTEGER = 2**53
# The dtypes that the native module reads in place.
NATIVE_DTYPES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}


def check_readable(name: str, tensor: Tensor) -> None:
    """Raises unless the kernels can read the tensor's values through its address and strides."""
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name}: it is on {tensor.device}; move it to the CPU or a CUDA device")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{name}: expected a dense tensor, got a sparse, nested or quantized one")
    try:
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if not is_wrapper and (tensor.untyped_storage().data_ptr() or not tensor.numel()):
            return
    except RuntimeError:  # The wrappers of torch.func have no storage.
        pass
    raise ValueError(
        f"{name}: this {type(tensor).__name__} has no readable storage; pass a plain tensor, "
        "not a fake tensor, a wrapper subclass or the argument of a torch.func transform"
    )


def check_constant(name: str, value: Any) -> None:
    """Raises if autograd expects a derivative with respect to `value`, or to an item of it."""
    if isinstance(value, Tensor):
        if (value.requires_grad and torch.is_grad_enabled()) or unpack_dual(value).tangent is not None:
            raise ValueError(
                f"{name}: it requires grad, but this call is not differentiable with respect to it; "
                f"pass {name}.detach()"
            )
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        for index, item in enumerate(value):
            check_constant(f"{name}[{index}]", item)


def convert_constant(name: str, tensor: Tensor) -> NDArray[Any]:
    """A tensor that gets no gradient, as a NumPy array."""
    check_readable(name, tensor)
    check_constant(name, tensor)
    array: NDArray[Any] = to_numpy(tensor)
    return array


def convert_vector(name: str, value: Any) -> Tensor:
    """Returns a tensor unchanged. Other input becomes a float64 CPU tensor, but float16 keeps its dtype."""
    if isinstance(value, Tensor):
        check_readable(name, value)
        return value
    check_constant(name, value)
    array = convert_array(name, value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name}: expected real numbers, got dtype {array.dtype}")
    return torch.from_numpy(array.astype(np.float16 if array.dtype.char == "e" else np.float64, order="C"))


def promote_to_float(device: torch.device | None = None, /, **tensors: Tensor | None) -> list[Any]:
    """The tensors in float32 if that is exact for their dtypes, or else in float64.

    All must be on one device, which is `device` if that is given. None stays None, and negative bits
    are resolved.
    """
    dtype = torch.float32
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        check_readable(name, tensor)
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name}: it is on {tensor.device}, but another input is on {device}")
        if tensor.dtype is torch.float32:
            continue
        if tensor.is_complex():
            raise ValueError(f"{name}: expected real numbers, got dtype {tensor.dtype}")
        is_float, item_size = tensor.is_floating_point(), tensor.element_size()
        if item_size > (4 if is_float else 2):
            dtype = torch.float64
        if not is_float and item_size == 8 and (tensor.double().abs() >= _MAX_EXACT_INTEGER).any():
            raise ValueError(f"{name}: integers from 2^53 up are not exact in f64; pass floats to round them")
    return [
        tensor
        if tensor is None or (tensor.dtype is dtype and not tensor.is_neg())
        else tensor.to(dtype).resolve_neg()
        for tensor in tensors.values()
    ]


def as_native_array(tensor: Tensor | None) -> Any:
    """A zero-copy view for the native module, of a tensor from `promote_to_float`."""
    if tensor is None or tensor.is_cpu:
        return to_numpy(tensor)
    # A tensor whose negative bit is set stores the negation of its values.
    tensor = tensor.detach().resolve_neg()
    return CudaArray(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size(), tensor)


def describe_tensor(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
    """A whole batch for the native module, optionally reinterpreted as a `dtype` of the same size.

    The tensor must be readable, have no negative bit, and stay alive during the native call.
    """
    if tensor is None:
        return None
    name = NATIVE_DTYPES.get(dtype or tensor.dtype) or str(tensor.dtype)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), name, not tensor.is_cpu


def describe_tensors(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [tensor if tensor is None else describe_tensor(tensor) for tensor in tensors]


def to_numpy(value: Any) -> Any:
    """Converts a tensor to a NumPy array on the host, and returns any other value unchanged."""
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


@lru_cache(maxsize=256)
def _wrap_stream(device_index: int, handle: int) -> CudaStream:
    """A stream of PyTorch's, with scratch memory from its caching allocator."""

    def allocate(size_in_bytes: int) -> int | None:
        try:
            address: int = torch.cuda.caching_allocator_alloc(size_in_bytes, device_index, handle)
        except torch.cuda.OutOfMemoryError:
            return None
        return address

    return CudaStream(f"cuda:{device_index}", handle, (allocate, torch.cuda.caching_allocator_delete))


def resolve_device(tensor: Tensor, requested: Any = None) -> Any:
    """A CUDA tensor's current stream, or for a CPU tensor the `requested` device."""
    if tensor.is_cpu:
        return "cpu" if requested is None else requested
    if requested is not None and str(requested).lower() not in ("cuda", str(tensor.device)):
        raise ValueError(f"device: expected {tensor.device}, where the input tensors are, got {requested}")
    device_index = tensor.get_device()
    return _wrap_stream(device_index, torch.cuda.current_stream(device_index).cuda_stream)
