from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, final, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import device as _TorchDevice
from typing_extensions import Unpack

__version__: str

_Float64Array: TypeAlias = NDArray[np.float64]
_Device: TypeAlias = str | _TorchDevice | None
_WarmStart: TypeAlias = Solution | tuple[ArrayLike, ArrayLike]
# The address, the shape, the strides in elements, the dtype, and whether the tensor is on a GPU.
_TensorDescriptor: TypeAlias = tuple[int, Sequence[int], Sequence[int], str, bool]

class _Options(TypedDict, total=False):
    eps: float | None
    relative_eps: float | None
    rho: float | tuple[float | None, float | None] | None
    tol: float | None
    max_iterations: int | None
    fixed_iterations: int | None
    device: _Device

class _PointCloudOptions(_Options, total=False):
    cost: Literal["sqeuclidean", "euclidean", "l1", "cosine"] | None
    copy: bool

class NotConverged(RuntimeError):
    last: Solution

@final
class Solution:
    @property
    def f(self) -> _Float64Array: ...
    @property
    def g(self) -> _Float64Array: ...
    @property
    def value(self) -> float: ...
    @property
    def transport_cost(self) -> float: ...
    @property
    def marginal_error(self) -> float: ...
    @property
    def iterations(self) -> int: ...
    @property
    def eps(self) -> float: ...
    @property
    def precision(self) -> Literal["f32", "f64"]: ...
    @property
    def device(self) -> str: ...
    def plan(self, dtype: DTypeLike | None = None) -> NDArray[np.floating[Any]]: ...
    def apply(self, v: ArrayLike) -> _Float64Array: ...
    def apply_transposed(self, v: ArrayLike) -> _Float64Array: ...
    def barycentric_map(self) -> _Float64Array: ...
    def matches(self, k: int = 1) -> tuple[NDArray[np.intp], _Float64Array]: ...
    def gradient_x(self) -> _Float64Array: ...
    def gradient_y(self) -> _Float64Array: ...
    def gradient_a(self) -> _Float64Array: ...
    def gradient_b(self) -> _Float64Array: ...

@final
class SolutionBatch:
    @property
    def f(self) -> _Float64Array: ...
    @property
    def g(self) -> _Float64Array: ...
    @property
    def value(self) -> _Float64Array: ...
    @property
    def transport_cost(self) -> _Float64Array: ...
    @property
    def marginal_error(self) -> _Float64Array: ...
    @property
    def iterations(self) -> NDArray[np.intp]: ...
    @property
    def eps(self) -> _Float64Array: ...
    @property
    def device(self) -> str: ...
    def plan(self, dtype: DTypeLike | None = None) -> NDArray[np.floating[Any]]: ...
    def __len__(self) -> int: ...
    @overload
    def __getitem__(self, index: int, /) -> Solution: ...
    @overload
    def __getitem__(self, index: slice, /) -> list[Solution]: ...
    def __iter__(self) -> Iterator[Solution]: ...

@final
class Divergence:
    @property
    def value(self) -> float: ...
    @property
    def eps(self) -> float: ...
    @property
    def xy(self) -> Solution: ...
    @property
    def xx(self) -> Solution: ...
    @property
    def yy(self) -> Solution: ...
    def gradients(self) -> tuple[_Float64Array, _Float64Array, _Float64Array, _Float64Array]: ...

def sinkhorn(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    warm_start: _WarmStart | None = None,
    **options: Unpack[_PointCloudOptions],
) -> Solution: ...
def sinkhorn_matrix(
    c: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    warm_start: _WarmStart | SolutionBatch | None = None,
    **options: Unpack[_Options],
) -> Solution | Any: ...  # A batch gives a SolutionBatch.
def sinkhorn_plan(
    c: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    warm_start: _WarmStart | SolutionBatch | None = None,
    **options: Unpack[_Options],
) -> NDArray[np.floating[Any]]: ...
def sinkhorn_batch(
    x: Iterable[ArrayLike],
    y: Iterable[ArrayLike],
    a: Iterable[ArrayLike | None] | None = None,
    b: Iterable[ArrayLike | None] | None = None,
    *,
    warm_start: Iterable[_WarmStart | None] | None = None,
    **options: Unpack[_PointCloudOptions],
) -> list[Solution]: ...
def sinkhorn_divergence(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    **options: Unpack[_PointCloudOptions],
) -> Divergence: ...

@final
class Dense:
    def __new__(
        cls,
        w: ArrayLike,
        b: ArrayLike | None = None,
        relu: bool = True,
        precision: Literal["f32", "tf32", "bf16", "f16", "f64"] = "f32",
        device: _Device = None,
    ) -> Dense: ...
    def __call__(self, x: ArrayLike) -> NDArray[np.floating[Any]]: ...
    @property
    def precision(self) -> str: ...

@final
class Conditional:
    def __new__(
        cls,
        x: ArrayLike,
        y: ArrayLike | None,
        lam: float,
        cost: tuple[str, float | None],
        target_costs: ArrayLike | None,
        support: tuple[bool, NDArray[np.uint32], NDArray[np.uint32]] | None,
        prior: tuple[str, ArrayLike, ArrayLike | None] | None,
        normalize: bool,
        copy: bool,
        device: _Device | CudaStream,
    ) -> Conditional: ...
    @staticmethod
    def _restore(
        arguments: tuple[Any, ...],
        device: _Device | CudaStream,
        values: _Float64Array,
        y_order: list[int] | None,
    ) -> Conditional: ...
    @property
    def values(self) -> _Float64Array: ...
    def plan(self, dtype: DTypeLike | None = None) -> NDArray[np.floating[Any]]: ...
    def listed_plan(self) -> _Float64Array: ...
    def gradients(
        self, weights: ArrayLike | None = None
    ) -> tuple[_Float64Array, _Float64Array, _Float64Array]: ...
    def anchors(self, weights: ArrayLike | None = None) -> tuple[_Float64Array, _Float64Array]: ...

@final
class Regularised:
    @property
    def value(self) -> float: ...
    @property
    def transport_cost(self) -> float: ...
    @property
    def iterations(self) -> int: ...
    def plan(self, dtype: DTypeLike | None = None) -> NDArray[np.floating[Any]]: ...

def wdwd(c: ArrayLike, lam: float, *, device: _Device = None) -> Regularised: ...
def log_squared(c: ArrayLike, lam: float, *, device: _Device = None) -> Regularised: ...
def sample_weights(losses: ArrayLike, lam: float, prior: ArrayLike | None = None) -> _Float64Array: ...
def nearest_neighbours(
    points: ArrayLike, k: int, queries: ArrayLike | None = None, *, device: _Device = None
) -> tuple[NDArray[np.uint32], _Float64Array]: ...

@final
class Estimate:
    @property
    def mean(self) -> float: ...
    @property
    def standard_error(self) -> float: ...
    @property
    def draws(self) -> int: ...

def rademacher_linear(
    x: ArrayLike,
    outputs: int,
    radius: float = 1.0,
    draws: int = 100,
    seed: int = 0,
    *,
    norm: Literal["frobenius", "spectral"] = "frobenius",
    bias: float = 0.0,
    device: _Device = None,
) -> Estimate: ...
def sign_product(
    x: ArrayLike, count: int, seed: int = 0, *, first: int = 0, device: _Device = None
) -> _Float64Array: ...

# The remaining names are internal to the package.

_EncodedLabels: TypeAlias = tuple[list[str], NDArray[np.intp], str | None]
_SecondView: TypeAlias = NDArray[Any] | _EncodedLabels
_Float32Array: TypeAlias = NDArray[np.float32]
_AllReduce: TypeAlias = Callable[[_Float64Array, str], None]

@final
class Model:
    def __new__(cls, bytes: bytes) -> Model: ...
    @staticmethod
    def load(path: str | PathLike[str]) -> Model: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    @property
    def kind(self) -> str: ...
    @property
    def preset(self) -> str: ...
    @property
    def input_count(self) -> int: ...
    @property
    def dimension(self) -> int: ...
    @property
    def columns(self) -> list[str]: ...
    @property
    def label_names(self) -> list[str]: ...
    @property
    def label_dtype(self) -> str | None: ...
    @property
    def second_columns(self) -> list[str]: ...
    @property
    def id_columns(self) -> list[int]: ...
    @property
    def second_id_columns(self) -> list[int]: ...
    @property
    def recipe(self) -> str: ...
    @property
    def anchors(self) -> _Float32Array | None: ...
    @property
    def history(self) -> list[dict[str, float]]: ...
    def transform(self, x: ArrayLike, set_sizes: list[int] | None, device: str) -> _Float32Array: ...
    def predict(self, x: ArrayLike, set_sizes: list[int] | None, device: str) -> NDArray[np.uint32]: ...
    def predict_probabilities(
        self, x: ArrayLike, set_sizes: list[int] | None, device: str
    ) -> _Float32Array: ...
    def transform_y(self, y: _SecondView, device: str) -> _Float32Array: ...
    def predict_x(self, y: _SecondView, device: str) -> _Float64Array: ...
    def predict_y(self, x: ArrayLike, device: str) -> _Float64Array: ...
    def find_matches(
        self, queries: _Float32Array, candidates: _Float32Array, k: int, device: str
    ) -> tuple[NDArray[np.uint32], _Float32Array]: ...
    def compute_bound_report(
        self,
        x: ArrayLike,
        held_out: ArrayLike | None,
        encoded_labels: Sequence[_EncodedLabels | None],
        options: tuple[float, int, int],
        device: str,
    ) -> str: ...

def fit_embedding(
    x: ArrayLike,
    y: _EncodedLabels | None,
    second_source: tuple[ArrayLike, _EncodedLabels] | None,
    parameters: dict[str, Any],
) -> Model: ...
def fit_clustering(x: ArrayLike, parameters: dict[str, Any]) -> Model: ...
def fit_sets(x: ArrayLike, set_sizes: list[int], y: _EncodedLabels, parameters: dict[str, Any]) -> Model: ...
def fit_pairing(
    x: ArrayLike, y: _SecondView, paired_x: ArrayLike, paired_y: _SecondView, parameters: dict[str, Any]
) -> Model: ...

@final
class CudaArray:
    def __new__(
        cls, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int, owner: object
    ) -> CudaArray: ...

@final
class CudaStream:
    def __new__(
        cls,
        device_name: str,
        handle: int,
        allocator: tuple[Callable[[int], int | None], Callable[[int], object]] | None = None,
    ) -> CudaStream: ...

@final
class LossSolver:
    def __new__(cls, debias: bool, options: dict[str, Any]) -> LossSolver: ...
    def count_record_elements(self, n: int, m: int) -> int: ...
    def solve(
        self,
        inputs: Sequence[_TensorDescriptor | None],
        records: _TensorDescriptor,
        device: _Device | CudaStream,
        values: _TensorDescriptor | None,
    ) -> bool: ...
    def compute_gradients(
        self,
        inputs: Sequence[_TensorDescriptor | None],
        records: _TensorDescriptor,
        device: _Device | CudaStream,
        grad_output: _TensorDescriptor | None,
        outputs: Sequence[_TensorDescriptor | None],
    ) -> None: ...
    def compute_shared_cost_gradient(
        self,
        inputs: Sequence[_TensorDescriptor | None],
        records: _TensorDescriptor,
        device: _Device | CudaStream,
        grad_output: _TensorDescriptor,
        out: _TensorDescriptor,
    ) -> None: ...
    def solve_plans(
        self,
        inputs: Sequence[_TensorDescriptor | None],
        device: _Device | CudaStream,
        plans: _TensorDescriptor,
    ) -> None: ...
    def check_status(
        self,
        inputs: Sequence[_TensorDescriptor | None],
        records: _TensorDescriptor,
        device: _Device | CudaStream,
    ) -> None: ...

@final
class ConditionalSolver:
    def __new__(
        cls,
        lam: float,
        cost: tuple[str, float | None],
        support: tuple[bool, NDArray[np.uint32], NDArray[np.uint32]] | None,
        prior: tuple[str, Any, Any] | None,
        normalize: bool,
        label_columns: Sequence[_TensorDescriptor] | None,
    ) -> ConditionalSolver: ...
    def compute_values(
        self,
        inputs: tuple[_TensorDescriptor | None, ...],
        device: _Device | CudaStream,
        values: _TensorDescriptor,
    ) -> None: ...
    def compute_gradients(
        self,
        inputs: tuple[_TensorDescriptor | None, ...],
        device: _Device | CudaStream,
        weights: _TensorDescriptor,
        outputs: Sequence[_TensorDescriptor],
    ) -> None: ...

def regularised_into(
    is_wdwd: bool, c: _TensorDescriptor, lam: float, plans: _TensorDescriptor, device: _Device | CudaStream
) -> list[float]: ...

@final
class Shard:
    def __new__(
        cls, x: Any, y: Any, a: Any, b: Any, *, warm_start: _WarmStart | None = None, **options: Any
    ) -> Shard: ...
    def solve(self, all_reduce: _AllReduce) -> Solution: ...
    @staticmethod
    def abort(all_reduce: _AllReduce) -> None: ...
