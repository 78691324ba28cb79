"""Compares each PTX wrapper on a GPU with its host reference in the emulator.

    compare_ptx_wrappers.py KERNELS_DIRECTORY EMULATOR_DIRECTORY

A GPU runs the wrappers of its own architecture and of each older one.
The GPU's libraries come from the library path. A child process loads the emulator's from its directory.
"""

import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_THREADS = 128
# The values of ARCHITECTURE at which common/ptx.cuh selects another header.
ARCHITECTURES = (75, 80)
Words = NDArray[np.uint32]


def build_cases() -> list[tuple[str, int, Words, float, float]]:
    """Each case's name, wrapper index, input words, absolute tolerance and relative tolerance."""
    rng = np.random.default_rng(0)

    def to_words(values: NDArray[Any]) -> Words:
        return values.view(np.uint32).reshape(BLOCK_THREADS, 16)

    def pack_operands(kind: str, values: NDArray[Any]) -> Words:
        values_f32 = values.astype(np.float32)
        packed: dict[str, NDArray[Any]] = {
            "tf32": values_f32[:, :16].copy(),
            "bf16": (values_f32.view(np.uint32) >> 16).astype(np.uint16),
            "f16": values.astype(np.float16),
        }
        return np.hstack([to_words(packed[kind])[:, :8], values_f32[:, -8:].copy().view(np.uint32)])

    integers, reals = rng.integers(-9, 9, (BLOCK_THREADS, 32)), rng.uniform(-1, 1, (BLOCK_THREADS, 32))
    uniform = rng.uniform(-1, 1, (BLOCK_THREADS, 16))
    exponents, magnitudes = (100 * uniform - 40).astype(np.float32), np.exp2(30 * uniform).astype(np.float32)
    exponents[0] = -np.inf
    cases = [("cp.async and ldmatrix", 0, to_words(magnitudes), 0.0, 0.0)]
    for wrapper, kind in enumerate(("tf32", "bf16", "f16"), 1):
        cases.append((f"mma {kind}, layout", wrapper, pack_operands(kind, integers), 0, 0))
        cases.append((f"mma {kind}, rounding", wrapper, pack_operands(kind, reals), 2e-6, 0))
    return [
        *cases,
        (
            "mma f16, denormals",
            3,
            pack_operands("f16", integers * np.repeat([2.0**-24, 1, 0], [8, 8, 16])),
            0,
            0,
        ),
        ("mma f64", 4, to_words(integers[:, :8].astype(np.float64)), 0, 0),
        ("ex2", 5, to_words(exponents), 0, 5e-7),
        ("sqrt", 6, to_words(magnitudes), 0, 2.5e-7),
        ("cvt f16", 7, to_words(magnitudes), 0, 0),
    ]


def load_library(*names: str) -> Any:
    """Loads the first available library, and returns a function that calls it and raises on an error."""
    try:
        loaded = ctypes.CDLL(names[0])
    except OSError:
        if not names[1:]:
            raise
        return load_library(*names[1:])

    def call_function(name: str, *arguments: object) -> None:
        if status := getattr(loaded, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    return call_function


def run_wrappers(kernels_directory: Path, architecture: int) -> Words | None:
    """Each case's output words, or None if the GPU is older than `architecture`."""
    cuda = load_library("libcuda.so", "libcuda.so.1")
    nvrtc = load_library("libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12")
    context, program, module, kernel, stream = (c_void_p() for _ in range(5))
    device, major, minor, size, source, target = c_int(), c_int(), c_int(), c_size_t(), c_uint64(), c_uint64()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDeviceGetAttribute", byref(major), 75, device)
    cuda("cuDeviceGetAttribute", byref(minor), 76, device)
    if 10 * major.value + minor.value < architecture:
        return None
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxPushCurrent_v2", context)

    text = Path(__file__).with_name("ptx_wrappers.cu").read_bytes()
    paths = list(kernels_directory.glob("common/ptx*.cuh"))
    headers = (c_char_p * len(paths))(*(path.read_bytes() for path in paths))
    names = (c_char_p * len(paths))(*(f"common/{path.name}".encode() for path in paths))
    nvrtc("nvrtcCreateProgram", byref(program), text, b"ptx_wrappers.cu", len(paths), headers, names)
    options = (
        b"-arch=sm_%d%d" % (major.value, minor.value),
        b"-DARCHITECTURE=%d" % architecture,
        b"-default-device",
    )
    nvrtc("nvrtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
    nvrtc("nvrtcGetCUBINSize", program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc("nvrtcGetCUBIN", program, image)
    cuda("cuModuleLoadData", byref(module), image)
    cuda("cuModuleGetFunction", byref(kernel), module, b"run_wrapper")
    cuda("cuStreamCreate", byref(stream), 1)
    cuda("cuMemAlloc_v2", byref(source), c_size_t(64 * BLOCK_THREADS))
    cuda("cuMemAlloc_v2", byref(target), c_size_t(16 * BLOCK_THREADS))

    out = np.zeros((len(build_cases()), BLOCK_THREADS, 4), np.uint32)
    for (_, wrapper, words, *_), result in zip(build_cases(), out, strict=True):
        arguments, size = (c_uint64 * 3)(source.value, target.value, wrapper), c_size_t(24)
        extra = (c_void_p * 5)(1, ctypes.addressof(arguments), 2, ctypes.addressof(size), 0)
        cuda("cuMemcpyHtoDAsync_v2", source, words.tobytes(), c_size_t(words.nbytes), stream)
        cuda("cuLaunchKernel", kernel, 1, 1, 1, BLOCK_THREADS, 1, 1, 16 * BLOCK_THREADS, stream, None, extra)
        cuda("cuMemcpyDtoHAsync_v2", c_void_p(result.ctypes.data), target, c_size_t(result.nbytes), stream)
        cuda("cuStreamSynchronize", stream)
    return out


def count_failures(architecture: int, gpu_results: Words, host_results: Words) -> int:
    """Prints the result of each case."""
    failure_count = 0
    for (name, *_, absolute_tolerance, relative_tolerance), actual, expected in zip(
        build_cases(), gpu_results.view(np.float32), host_results.view(np.float32), strict=True
    ):
        is_close = bool(
            np.isclose(actual, expected, relative_tolerance, absolute_tolerance).all() and expected.any()
        )
        failure_count += not is_close
        status = "ok" if is_close else "FAILED"
        print(f"sm_{architecture}  {name:<24}{status:<8}{(actual == expected).mean():.0%} bit for bit")
    return failure_count


def main() -> None:
    kernels_directory = Path(sys.argv[1])
    if len(sys.argv) == 2:
        # The host references are the same for every architecture.
        host_results = run_wrappers(kernels_directory, ARCHITECTURES[0])
        assert host_results is not None
        sys.stdout.buffer.write(host_results.tobytes())
        return
    emulator_environment = os.environ | {"LD_LIBRARY_PATH": sys.argv[2]}
    child = subprocess.run(
        [sys.executable, *sys.argv[:2]], env=emulator_environment, stdout=subprocess.PIPE, check=True
    )
    host_results, failure_count = np.frombuffer(child.stdout, np.uint32).reshape(-1, BLOCK_THREADS, 4), 0
    for architecture in ARCHITECTURES:
        gpu_results = run_wrappers(kernels_directory, architecture)
        if gpu_results is not None:
            failure_count += count_failures(architecture, gpu_results, host_results)
        elif architecture == ARCHITECTURES[0]:
            sys.exit(f"the GPU is older than sm_{architecture}")
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
