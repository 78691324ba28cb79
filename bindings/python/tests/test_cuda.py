"""Runs on a GPU or the emulator. The CUDA driver API provides the external device memory and stream."""

import ctypes
import math
import pickle
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest
import wasserkern as wk
from support import DEVICE
from wasserkern._native import ConditionalSolver, CudaArray, CudaStream, LossSolver, Shard, regularised_into

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU or the emulator")
TIGHT_OPTIONS = {"eps": 0.7, "tol": 1e-9}


def load_driver():
    """The emulator is libcuda.so. A driver without its development files provides only libcuda.so.1."""
    try:
        return ctypes.CDLL("libcuda.so")
    except OSError:
        return ctypes.CDLL("libcuda.so.1")


class CudaDriver:
    def __init__(self):
        wk.sinkhorn([0.0], [1.0], device="cuda")
        self.library, self.stream_handle, self.allocations, context = (
            load_driver(),
            c_void_p(),
            {},
            c_void_p(),
        )
        self.call_driver("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call_driver("cuCtxPushCurrent_v2", context)
        self.call_driver("cuStreamCreate", byref(self.stream_handle), 1)
        self.stream = CudaStream("cuda:0", self.stream_handle.value)

    def call_driver(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0

    def copy_to_device(self, array):
        """Copies asynchronously, so only work that is enqueued later on the same stream sees the values."""
        address = c_void_p()
        self.call_driver("cuMemAlloc_v2", byref(address), c_size_t(array.nbytes))
        self.call_driver(
            "cuMemcpyHtoDAsync_v2",
            address,
            c_void_p(array.ctypes.data),
            c_size_t(array.nbytes),
            self.stream_handle,
        )
        strides = [stride // array.itemsize for stride in array.strides]
        # Batches and half precision are only for `describe`, so any key identifies them.
        is_matrix = array.ndim <= 2 and array.itemsize >= 4
        device_array = (
            CudaArray(address.value, array.shape, strides, array.itemsize, array) if is_matrix else object()
        )
        self.allocations[device_array] = address, array
        return device_array

    def allocate_output(self, *shape, dtype=np.float64):
        """Fills the buffer with NaN, so that an entry which is never written fails the comparison."""
        return self.copy_to_device(np.full(shape, np.nan, dtype))

    def describe(self, device_array):
        """The descriptor that `LossSolver` takes."""
        if device_array is None:
            return None
        address, array = self.allocations[device_array]
        strides = [stride // array.itemsize for stride in array.strides]
        return address.value, array.shape, strides, array.dtype.name, True

    def download(self, device_array):
        address, host_array = self.allocations[device_array]
        self.call_driver(
            "cuMemcpyDtoHAsync_v2",
            c_void_p(host_array.ctypes.data),
            address,
            c_size_t(host_array.nbytes),
            self.stream_handle,
        )
        self.call_driver("cuStreamSynchronize", self.stream_handle)
        return host_array

    def assert_close(self, device_array, expected):
        np.testing.assert_allclose(
            self.download(device_array), expected, rtol=1e-6, atol=1e-7, equal_nan=False
        )


@pytest.fixture(scope="module")
def gpu():
    return CudaDriver()


class DeviceLosses:
    """A `LossSolver` with its inputs and its records in device memory."""

    def __init__(self, gpu, inputs, debias, options):
        self.gpu, self.solver = gpu, LossSolver(debias, options)
        descriptors = [gpu.describe(array) for array in [*inputs, *[None] * (6 - len(inputs))]]
        (*batch_shape, n, m), y = descriptors[0][1], descriptors[1]
        length = self.solver.count_record_elements(n, m if y is None else y[1][-2])
        records = gpu.allocate_output(length * math.prod(batch_shape))
        self.arguments = descriptors, gpu.describe(records), gpu.stream

    def solve(self, values=None):
        return self.solver.solve(*self.arguments, self.gpu.describe(values))

    def compute_gradients(self, grad_output, *outputs):
        outputs = [self.gpu.describe(out) for out in [*outputs, *[None] * (4 - len(outputs))]]
        self.solver.compute_gradients(*self.arguments, self.gpu.describe(grad_output), outputs)

    def check_status(self):
        self.solver.check_status(*self.arguments)


def test_sinkhorn_losses(gpu, point_clouds, weights):
    (x, y), (a, b), factors = point_clouds, weights, np.array([1.0, -3.0])
    b = np.append(b[1:] / b[1:].sum(), 0)
    batch = np.asfortranarray([x, x + 1]), np.array([y, y]), np.array([a, a]), np.array([b, b])
    losses = DeviceLosses(gpu, [gpu.copy_to_device(array) for array in batch], True, TIGHT_OPTIONS)
    expected = [wk.sinkhorn_divergence(*problem, **TIGHT_OPTIONS) for problem in zip(*batch, strict=True)]
    values, outputs = gpu.allocate_output(2), [gpu.allocate_output(*array.shape) for array in batch]
    outputs[0] = gpu.allocate_output(2, 23, 3, dtype=np.float32)
    assert not losses.solve(values)
    losses.compute_gradients(gpu.copy_to_device(factors), *outputs)
    gpu.assert_close(values, [divergence.value for divergence in expected])
    for index, output in enumerate(outputs):
        gpu.assert_close(
            output, [factor * item.gradients()[index] for factor, item in zip(factors, expected, strict=True)]
        )

    plan = gpu.allocate_output(23, 3)
    losses = DeviceLosses(gpu, [gpu.copy_to_device(x), None, gpu.copy_to_device(a)], False, TIGHT_OPTIONS)
    losses.solve()
    losses.compute_gradients(None, plan)
    gpu.assert_close(plan, wk.sinkhorn_matrix(x, a, **TIGHT_OPTIONS).plan())


def test_half_precision_weights_in_device_memory(gpu, point_clouds):
    x, y = point_clouds
    a, values = np.full(23, 1 / 23, np.float16), gpu.allocate_output(1)
    points = [gpu.copy_to_device(x), gpu.copy_to_device(y)]
    DeviceLosses(gpu, [*points, gpu.copy_to_device(a)], False, TIGHT_OPTIONS).solve(values)
    gpu.assert_close(values, wk.sinkhorn(x, y, **TIGHT_OPTIONS).value)
    a[5] = -0.25
    with pytest.raises(ValueError, match=r"^a\[5\]: is -0\.25"):
        DeviceLosses(gpu, [*points, gpu.copy_to_device(a)], False, TIGHT_OPTIONS).solve(values)


def test_fixed_iterations_report_failure_later(gpu, point_clouds):
    (x, y), options = point_clouds, {"eps": 0.7, "fixed_iterations": 5}
    batch = np.array([x, x]), np.array([y, y])
    batch[1][1, 4, 1] = np.inf
    losses = DeviceLosses(gpu, [gpu.copy_to_device(array) for array in batch], False, options)
    values, gradient = gpu.copy_to_device(np.zeros(2)), gpu.copy_to_device(np.zeros((2, 23, 3)))
    assert losses.solve(values)
    losses.compute_gradients(None, gradient)
    with pytest.raises(ValueError, match=r"^problem 1: y\[4, 1\]: is inf"):
        losses.check_status()
    expected = wk.sinkhorn(x, y, **options)
    for output, first_item in (values, expected.value), (gradient, expected.gradient_x()):
        np.testing.assert_allclose(gpu.download(output)[0], first_item, atol=1e-7, equal_nan=False)
        assert np.isnan(gpu.download(output)[1]).all()


def test_scratch_memory_comes_from_the_allocator(gpu, point_clouds):
    addresses, freed_addresses = [], []

    def allocate(size_in_bytes):
        addresses.append(gpu.describe(gpu.allocate_output(size_in_bytes // 8))[0])
        return addresses[-1]

    def solve(*allocator):
        return wk.sinkhorn(*point_clouds, device=CudaStream("cuda:0", gpu.stream_handle.value, allocator))

    def interrupt(_):
        raise KeyboardInterrupt

    assert solve(allocate, freed_addresses.append).value == wk.sinkhorn(*point_clouds, device="cuda").value
    assert addresses
    assert sorted(freed_addresses) == sorted(addresses)
    with pytest.raises(MemoryError, match="on the GPU"):
        solve(lambda _: None, freed_addresses.append)
    for allocator in (interrupt, freed_addresses.append), (allocate, interrupt):
        with pytest.raises(KeyboardInterrupt):
            solve(*allocator)


def test_conditional_and_regularised_losses(gpu, point_clouds):
    x, y = point_clouds
    x, y = np.array([x, 2 * x]), np.array([y, y + 1])
    inputs = gpu.describe(gpu.copy_to_device(x)), gpu.describe(gpu.copy_to_device(y)), None
    solver, values = (
        ConditionalSolver(0.5, ("euclidean", None), None, None, True, None),
        gpu.allocate_output(2, 23),
    )
    solver.compute_values(inputs, gpu.stream, gpu.describe(values))
    expected = [wk.conditional_softmax(*problem, 0.5) for problem in zip(x, y, strict=True)]
    gpu.assert_close(values, [item.values for item in expected])
    weights, outputs = (
        x[..., 0].copy(),
        [gpu.allocate_output(2, *shape) for shape in ((23, 3), (17, 3), (17,))],
    )
    solver.compute_gradients(
        inputs, gpu.stream, gpu.describe(gpu.copy_to_device(weights)), [gpu.describe(out) for out in outputs]
    )
    for index, output in enumerate(outputs):
        gpu.assert_close(
            output, [item.gradients(row)[index] for item, row in zip(expected, weights, strict=True)]
        )

    plans, expected = gpu.allocate_output(2, 23, 3), [wk.wdwd(c, 0.1) for c in x]
    values = regularised_into(True, inputs[0], 0.1, gpu.describe(plans), gpu.stream)
    assert values == pytest.approx([item.value for item in expected])
    gpu.assert_close(plans, [item.plan() for item in expected])


def test_error_names_non_finite_entry(gpu, point_clouds):
    x, y = point_clouds
    y[4, 1] = np.inf
    x, y = gpu.copy_to_device(x), gpu.copy_to_device(y)
    with pytest.raises(ValueError, match=r"y\[4, 1\]"):
        DeviceLosses(gpu, [x, y], False, {}).solve()
    with pytest.raises(ValueError, match=r"y\[4, 1\]"):
        ConditionalSolver(0.5, ("l1", None), None, None, True, None).compute_values(
            (gpu.describe(x), gpu.describe(y), None), gpu.stream, gpu.describe(gpu.allocate_output(23))
        )


def test_null_address_raises():
    with pytest.raises(ValueError, match="address is 0"):
        CudaArray(0, (3, 2), (2, 1), 4, None)


def test_solution_over_gpu_memory_pickles_and_checks_version_counter(gpu, rng):
    class VersionedArray(np.ndarray):
        _version = 0

    c = rng.random((9, 7)).view(VersionedArray)
    solution = Shard(gpu.copy_to_device(c), None, None, None, device=gpu.stream, **TIGHT_OPTIONS).solve(
        lambda *_: None
    )
    restored = pickle.loads(pickle.dumps(solution))
    assert restored.device == "cuda:0"
    np.testing.assert_allclose(restored.plan(), wk.sinkhorn_matrix(c, **TIGHT_OPTIONS).plan(), rtol=1e-6)
    c._version += 1
    with pytest.raises(ValueError, match="c: it was modified after the solve"):
        solution.plan()


def test_cuda_matches_cpu(point_clouds):
    x, y = point_clouds
    assert wk.sinkhorn(x, y, device="cuda").device == "cuda:0"
    for compute in (
        lambda device: wk.sinkhorn(x[::-1], y, device=device, **TIGHT_OPTIONS).plan(),
        lambda device: [s.value for s in wk.sinkhorn_batch([x, y], [y, y], device=device, **TIGHT_OPTIONS)],
        lambda device: wk.sinkhorn_matrix([x, x + x**2], device=device, **TIGHT_OPTIONS).plan(),
        lambda device: wk.sinkhorn_plan(x[:5], np.full((2, 5), 0.2), fixed_iterations=3, device=device),
        lambda device: wk.Dense(y, precision="tf32", device=device)(x),
        lambda device: wk.conditional_softmax(x, y, 0.5, device=device).values,
        lambda device: wk.wdwd(x, 0.1, device=device).plan(),
        lambda device: wk.nearest_neighbours(x, 3, device=device)[0],
    ):
        np.testing.assert_allclose(compute("cuda"), compute("cpu"), rtol=1e-5, atol=1e-7, equal_nan=False)
