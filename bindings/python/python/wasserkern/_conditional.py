"""Conditional-softmax transport: validates its support and prior, and encodes them for the native module."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arrays import convert_array, is_cuda_tensor
from ._native import Conditional

_RowLists = NDArray[Any] | Sequence[ArrayLike]
_Indices = NDArray[np.uint32]


def conditional_softmax(
    x: ArrayLike,
    y: ArrayLike | None,
    lam: float,
    prior: ArrayLike | None = None,
    *,
    labels: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    neighbours: _RowLists | None = None,
    neighbour_prior: _RowLists | None = None,
    student_t: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    cost: Literal["euclidean", "sqeuclidean", "l1", "cosine", "log1p"] = "euclidean",
    r: float | None = None,
    target_costs: ArrayLike | None = None,
    normalize: bool = True,
    copy: bool = True,
    device: Any = "cpu",
) -> Conditional:
    """F[i] = -lam ln sum_j q[i, j] exp(-c[i, j] / lam), from the points x to the targets y.

    With y=None the targets are x itself, and a point is never its own target. lam may be 0 or inf.

    prior: q, with one weight per target or per pair. The default is uniform, and 0 forbids a move.
    labels: restricts each point to its own class. A pair (of x, of y), or one array if y is None.
    neighbours: restricts each point to a list of targets. An n x k array, or n lists of any lengths.
    neighbour_prior: q, laid out like `neighbours`.
    student_t: q = 1 / (1 + squared distance) between these points. A pair, or one array if y is None.
    cost, r: c = distance ** r. r defaults to 2 for "euclidean", else 1. "log1p" is ln(1 + |x - y|^2).
    target_costs: one more term of c for each target.
    normalize: whether each row of q is scaled to sum to 1.
    copy: whether the result copies the points. If not, its methods raise once they change.
    """
    support, encoded_prior = encode_support_and_prior(
        (_count_points(x), None if y is None else _count_points(y)),
        prior,
        labels,
        neighbours,
        neighbour_prior,
        student_t,
    )
    return Conditional(x, y, lam, (cost, r), target_costs, support, encoded_prior, normalize, copy, device)


def encode_support_and_prior(
    sizes: tuple[int, int | None],
    prior: Any,
    labels: Any,
    neighbours: Any,
    neighbour_prior: Any,
    student_t: Any,
) -> tuple[tuple[bool, _Indices, _Indices] | None, tuple[str, Any, Any] | None]:
    """The support and the prior, as `Conditional` takes them. `sizes` is (n, m), with m None if y is None."""
    n, m = sizes
    if labels is not None and neighbours is not None:
        raise ValueError("labels: pass either labels or neighbours, not both")
    if sum(value is not None for value in (prior, neighbour_prior, student_t)) > 1:
        raise ValueError("prior: pass at most one of prior, neighbour_prior and student_t")
    support = None
    if labels is not None:
        support = (False, *_encode_label_pair(*_parse_pair("labels", labels, m is None)))
    if neighbours is not None:
        starts, targets = _encode_neighbours(neighbours, n, n if m is None else m)
        support = (True, starts, targets)

    encoded_prior: tuple[str, ArrayLike, ArrayLike | None] | None = None
    if prior is not None:
        encoded_prior = ("explicit", prior, None)
    if student_t is not None:
        encoded_prior = ("student_t", *_parse_pair("student_t", student_t, m is None))
    if neighbour_prior is not None:
        prior_starts, edge_weights = _flatten_lists("neighbour_prior", neighbour_prior, keeps_device=True)
        if neighbours is None or not np.array_equal(prior_starts, starts):
            raise ValueError("neighbour_prior: expected one weight for each entry of neighbours")
        encoded_prior = ("edges", edge_weights, None)
    return support, encoded_prior


def _count_points(points: Any) -> int:
    """`len(points)`, or 0 for an unsized object, which the native module then rejects."""
    try:
        return len(points)
    except TypeError:
        return 0


def _parse_pair(name: str, value: Any, is_y_none: bool) -> tuple[Any, Any]:
    if is_y_none:
        return value, value
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name}: with targets y, expected a pair (of x, of y)")
    return value[0], value[1]


def _encode_label_pair(x_labels: ArrayLike, y_labels: ArrayLike) -> tuple[_Indices, _Indices]:
    """Maps labels of any dtype to class indices, with one mapping for x and y."""
    arrays = [convert_array("labels", x_labels)]
    arrays.append(arrays[0] if y_labels is x_labels else convert_array("labels", y_labels))
    if any(array.ndim != 1 for array in arrays):
        raise ValueError(f"labels: expected 1-D arrays, got shapes {arrays[0].shape} and {arrays[1].shape}")
    all_labels = np.concatenate(arrays)
    if all_labels.dtype.kind == "f" and np.isnan(all_labels).any():
        raise ValueError("labels: NaN is not a label")
    if not (all_labels.dtype.kind in "iu" and _is_in_range(all_labels, 2**32)):
        try:
            all_labels = np.unique(all_labels, return_inverse=True)[1]
        except TypeError as error:
            raise ValueError(f"labels: {error}") from None
    class_indices = all_labels.astype(np.uint32)
    return class_indices[: len(arrays[0])], class_indices[len(arrays[0]) :]


def _is_in_range(integers: NDArray[Any], bound: int) -> bool:
    return bool(integers.size == 0 or 0 <= integers.min() <= integers.max() < bound)


def _flatten_lists(name: str, lists: Any, keeps_device: bool = False) -> tuple[_Indices, NDArray[Any]]:
    """The CSR layout of `lists`: the start offsets, and the concatenated entries.

    With `keeps_device`, the entries of a 2-D CUDA tensor remain a tensor.
    """
    if getattr(lists, "ndim", None) == 2:
        array = lists if keeps_device and is_cuda_tensor(lists) else convert_array(name, lists)
        return np.arange(len(array) + 1, dtype=np.uint32) * np.uint32(array.shape[1]), array.ravel()
    rows = [convert_array(name, row) for row in lists] if np.iterable(lists) else []
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name}: expected a 2-D array, or one list for each point")
    flat = np.concatenate([np.empty(0, np.uint8), *(row for row in rows if row.size)])
    return np.cumsum([0, *map(len, rows)], dtype=np.uint32), flat


def _encode_neighbours(neighbours: _RowLists, n: int, m: int) -> tuple[_Indices, _Indices]:
    starts, targets = _flatten_lists("neighbours", neighbours)
    if len(starts) != n + 1:
        raise ValueError(f"neighbours: expected one list for each of the {n} points, got {len(starts) - 1}")
    if targets.dtype.kind not in "iu" or not _is_in_range(targets, m):
        raise ValueError(f"neighbours: expected row indices of the {m} targets, from 0 to {m - 1}")
    return starts, targets.astype(np.uint32)
