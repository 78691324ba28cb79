"""The PyTorch losses on a GPU: streams, CUDA graphs, synchronisation and the caching allocator."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
import wasserkern as wk
from support import DEVICE
from torch.autograd import grad
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
LOSSES = {
    "value": wk.torch.sinkhorn,
    "divergence": wk.torch.sinkhorn_divergence,
    "matrix": lambda x, y, *weights, **options: wk.torch.sinkhorn_matrix(x @ y.mT, *weights, **options),
}
parametrize_losses = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
# A batch that one block solves for each problem, and a problem that takes the whole GPU.
parametrize_shapes = pytest.mark.parametrize("shape", [(5, 60, 3), (3000, 16)], ids=["small", "large"])


def sample_inputs(shape, seed=0, device="cuda"):
    """x, y and a."""
    generator = torch.Generator().manual_seed(seed)
    x, y, a = (torch.rand(size, generator=generator) for size in (shape, shape, shape[:-1]))
    return [tensor.to(device).requires_grad_() for tensor in (x, y + 0.2, a / a.sum(-1, keepdim=True))]


def compute_results(loss, inputs, **options):
    values = loss(*inputs, **options)
    return [values, *grad(values.sum(), inputs)]


def assert_results_close(actual, expected):
    for actual_item, expected_item in zip(actual, expected, strict=True):
        tolerance = 2e-3 * expected_item.abs().max().item()
        assert_close(actual_item.cpu(), expected_item.cpu(), rtol=0, atol=tolerance)


def capture_graph(run):
    """The graph of `run`, and its static outputs."""
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        outputs = run()
    return graph, outputs


@contextmanager
def assert_no_wait():
    """Fails unless the block ends while a kernel of about half a second, enqueued before it, still runs."""
    event = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    event.record()
    yield
    assert not event.query()


def test_solve_runs_on_current_stream():
    (x, y, _), large_matrix = sample_inputs((300, 3)), torch.ones(8192, 8192, device="cuda")
    expected = wk.torch.sinkhorn(x.double().cpu() + 8192, y.double().cpu())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = wk.torch.sinkhorn(x.double() + (large_matrix @ large_matrix)[0, 0], y.double())
        assert_close(actual.cpu(), expected, rtol=1e-6, atol=1e-6)


@parametrize_shapes
@parametrize_losses
def test_fixed_iterations_do_not_wait(loss, shape):
    inputs, options = sample_inputs(shape), {"fixed_iterations": 20, "relative_eps": 0.3}
    compute_results(loss, inputs, **options)
    with assert_no_wait():
        results = compute_results(loss, inputs, **options)
    wk.torch.check_status(results[0])
    assert_results_close(results, compute_results(loss, sample_inputs(shape, device="cpu"), **options))


def test_warm_start_and_half_precision_weights_do_not_wait():
    x, y, a = sample_inputs((5, 60, 3))
    options = {"eps": 0.1, "fixed_iterations": 3}
    arguments = x, y, a.bfloat16()
    warm_start = x.detach()[..., 0], y.detach()[..., 1]
    wk.torch.sinkhorn(*arguments, warm_start=warm_start, **options)
    with assert_no_wait():
        actual = wk.torch.sinkhorn(*arguments, warm_start=warm_start, **options)
    expected = wk.torch.sinkhorn(*(tensor.cpu() for tensor in arguments), warm_start=warm_start, **options)
    assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_concurrent_streams_do_not_share_scratch_memory():
    batches, options = (
        [sample_inputs((1500, 8), seed) for seed in range(4)],
        {"eps": 0.1, "fixed_iterations": 30},
    )
    expected = [compute_results(wk.torch.sinkhorn, inputs, **options) for inputs in batches]
    torch.cuda.synchronize()
    actual = []
    for inputs in batches:
        with torch.cuda.stream(torch.cuda.Stream()):
            actual.append(
                compute_results(wk.torch.sinkhorn, [t.detach().requires_grad_() for t in inputs], **options)
            )
    torch.cuda.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"fixed_iterations": 20}, {"tol": 1e-4}], ids=["fixed", "converged"])
@parametrize_shapes
@parametrize_losses
def test_graph_replays_on_new_inputs(loss, shape, options):
    inputs, options = sample_inputs(shape), options | {"relative_eps": 0.3}
    graph, outputs = capture_graph(lambda: compute_results(loss, inputs, **options))
    for seed in 1, 2:
        new_inputs = sample_inputs(shape, seed)
        # This call also overwrites any scratch memory that the graph does not own.
        expected = compute_results(loss, new_inputs, **options)
        for tensor, new_tensor in zip(inputs, new_inputs, strict=True):
            tensor.detach().copy_(new_tensor.detach())
        graph.replay()
        wk.torch.check_status(outputs[0])
        assert_results_close(outputs, expected)


def test_status_reports_on_last_replay():
    x, y, a = sample_inputs((3, 40, 2))
    graph, (values, grad_x, *_) = capture_graph(
        lambda: compute_results(lambda x, y, a: wk.torch.sinkhorn(x, 2 * y, a), [x, y, a])
    )
    y.detach()[1, 7, 1] = torch.nan
    graph.replay()
    with pytest.raises(ValueError, match=r"^problem 1: y\[7, 1\]: is NaN"):
        wk.torch.check_status(values)
    assert values.isnan().tolist() == [False, True, False]
    assert grad_x[1].isnan().all()
    assert grad_x[::2].isfinite().all()
    y.detach()[1, 7, 1] = 0.5
    graph.replay()
    wk.torch.check_status(values)
    assert values.isfinite().all()


def test_captured_solve_that_misses_tol_gives_nan():
    x, y, _ = sample_inputs((40, 2))
    wk.torch.sinkhorn(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value = wk.torch.sinkhorn(x, y, max_iterations=2)
    graph.replay()
    assert value.isnan()
    with pytest.raises(wk.NotConverged, match="max_iterations") as raised:
        wk.torch.check_status(value)
    assert raised.value.last.iterations == 2


def test_pending_status_does_not_retain_inputs():
    c = torch.rand(2, 30, 20, device="cuda")
    c[1, 3, 4] = torch.nan
    plans, storage = wk.torch.sinkhorn_plan(c, fixed_iterations=5), weakref.ref(c.untyped_storage())
    assert plans[0].isfinite().all()
    assert plans[1].isnan().all()
    with pytest.raises(ValueError, match=r"^problem 1: c\[3, 4\]: is NaN"):
        wk.torch.check_status(plans)
    del c
    gc.collect()
    assert storage() is None
    with pytest.raises(ValueError, match=r"^problem 1: an input was invalid"):
        wk.torch.check_status(plans)


def test_scratch_memory_comes_from_pytorch():
    x, y, _ = (tensor.detach() for tensor in sample_inputs((20_000, 64)))
    wk.torch.sinkhorn(x[:3000], y[:3000], relative_eps=0.5)
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    wk.torch.sinkhorn(x, y, relative_eps=0.5)
    # The packed points alone are as large as the inputs, and the record is 30 times smaller.
    assert torch.cuda.max_memory_allocated() - initial_bytes > x.nbytes
    assert torch.cuda.memory_allocated() == initial_bytes


def test_weights_on_the_host_get_gradients_on_the_host():
    (x, y, _), (*_, a) = sample_inputs((2, 30, 3)), sample_inputs((2, 30, 3), device="cpu")
    actual = compute_results(wk.torch.sinkhorn, [x, y, a], tol=1e-4)
    assert actual[-1].is_cpu
    assert_results_close(actual, compute_results(wk.torch.sinkhorn, [x.cpu(), y.cpu(), a], tol=1e-4))
