"""Converts other libraries' arrays and devices for the native module, without importing those libraries."""

import sys
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """`isinstance`, for a class that has no instances unless its module has been imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_bfloat16(value: Any) -> bool:
    return _is_instance(value, "torch", "Tensor") and value.dtype == sys.modules["torch"].bfloat16


def is_cuda_tensor(value: Any) -> bool:
    """Whether `value` is a dense real CUDA tensor."""
    is_dense = _is_instance(value, "torch", "Tensor") and value.layout == sys.modules["torch"].strided
    return is_dense and value.is_cuda and not value.is_complex()


def convert_array(name: str, value: Any) -> NDArray[Any]:
    """`numpy.asarray` that raises rather than drop a mask or a gradient. Errors name the argument."""
    if _is_instance(value, "torch", "Tensor"):
        from ._tensors import convert_constant

        return convert_constant(name, value)
    check_unmasked(name, value)
    try:
        if _is_instance(value, "pandas", "DataFrame"):
            return _convert_frame(value)
        array = np.asarray(value)
        if array.dtype == object and getattr(getattr(value, "dtype", None), "kind", None) == "b":
            # A nullable boolean column with a missing value. Other nullable columns give NaN by themselves.
            array = value.to_numpy(np.float32, na_value=np.nan)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name}: {error}") from None
    return array


def check_unmasked(name: str, value: Any) -> None:
    """Raises if `value` is a masked array with a masked entry, or a list that holds one."""
    masked_type = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked_type is None:
        return
    if isinstance(value, list | tuple):
        if any(issubclass(item_type, masked_type) for item_type in set(map(type, value))):
            for index, item in enumerate(value):
                check_unmasked(f"{name}[{index}]", item)
    elif isinstance(value, masked_type) and np.ma.is_masked(value):
        indices = np.unravel_index(np.ma.getmaskarray(value).argmax(), value.shape)
        entry = f"{name}[{', '.join(map(str, indices))}]" if indices else name
        raise ValueError(f"{entry}: is masked; drop the masked entries, or replace them with .filled(value)")


def _convert_frame(frame: Any) -> NDArray[Any]:
    """Converts a frame to the common dtype of its columns, where `numpy.asarray` would give dtype object."""
    dtypes = list(frame.dtypes)
    if len(set(dtypes)) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return np.asarray(frame)
    columns = [convert_array(f"column {label!r}", column) for label, column in frame.items()]
    for label, column in zip(frame.columns, columns, strict=True):
        if column.dtype.kind not in "biuf":
            raise ValueError(f"column {label!r}: expected real numbers, got dtype {column.dtype}")
    return np.stack(columns).T


def get_column_names(value: Any) -> list[Any] | None:
    """The column names of a pandas or Polars frame or an Arrow table, and None for any other input."""
    attribute = next((name for name in ("column_names", "columns") if hasattr(type(value), name)), None)
    return None if attribute is None else list(getattr(value, attribute))


def align_columns(name: str, value: Any, expected_names: list[Any]) -> tuple[Any, list[int] | None]:
    """`value` with its columns in the order of `expected_names`, and their indices in it if any has moved.

    Columns pair by position unless a name is at different indices on the two sides.
    """
    names = get_column_names(value)
    if names is None or len(names) != len(expected_names):
        return value, None
    indices = {label: index for index, label in enumerate(names)}
    pairs = zip(expected_names, names, strict=True)
    moved_names = [expected for expected, actual in pairs if expected != actual and expected in indices]
    if not moved_names:
        return value, None
    if len(indices) < len(names) or Counter(names) != Counter(expected_names):
        raise ValueError(
            f"{name}: column {moved_names[0]!r} is at another index in the other frame, and the remaining "
            "names differ or repeat; select the same columns, or call .to_numpy() to pair them by position"
        )
    order = [indices[label] for label in expected_names]
    return convert_array(name, value)[:, order], order


def get_device_name(device: Any) -> str:
    """The name of a `torch.device` or of "cuda", as the native module parses it."""
    if not isinstance(device, str) and not _is_instance(device, "torch", "device"):
        raise ValueError(f"device: expected a name or a torch.device, got {device!r}")
    name, cuda = str(device).lower(), getattr(sys.modules.get("torch"), "cuda", None)
    if name == "cuda" and cuda is not None and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"
    return "cpu" if name.startswith("cpu:") else name
