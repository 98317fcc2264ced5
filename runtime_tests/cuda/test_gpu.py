"""What only hardware can show: streams, graph capture, Triton's code and very large tensors."""

import pytest
import torch

from l2norm import reference, spec
from l2norm.torch import normalize
from runtime_tests.parity.backends import pytorch
from runtime_tests.parity.backends.cuda import why_no_gpu
from runtime_tests.parity.cases import Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept

DEVICE = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(why_no_gpu()), reason=str(why_no_gpu()))]
# In registers, across rows, and split over blocks through the workspace.
every_route = pytest.mark.parametrize("shape", [(512, 768), (4, 96, 40), (3, 200_000)], ids=str)


def operands(shape):
    """dy, x and a scale."""
    return [torch.randn(size, device=DEVICE) for size in (shape, shape, shape[1])]


def step(dy, x, scale):
    x, scale = x.detach().requires_grad_(), scale.detach().requires_grad_()
    y = normalize(x, scale=scale)
    return y.detach(), *torch.autograd.grad(y, (x, scale), dy)


@every_route
def test_a_side_stream_orders_the_kernels_after_its_earlier_work(shape):
    inputs = operands(shape)
    expected, late = step(*inputs), [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        actual = step(*late)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_route
def test_a_captured_graph_replays_on_new_values(shape):
    inputs, graph = operands(shape), torch.cuda.CUDAGraph()
    step(*inputs)
    with torch.cuda.graph(graph):
        captured = step(*inputs)
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_contract_holds_under_torch_compile(type_name, direction):
    backend = pytorch.Compiled()
    backend.device = DEVICE
    assert_promise_kept(backend, [Case(type_name, (9, 301), (1,), "min_norm", "each")], direction)


@pytest.mark.parametrize("shape", [(2**24 + 3, 128, 1), (1, 16, 2**27 + 8)], ids=str)
def test_more_than_two_billion_elements(shape):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("it needs 20 GiB of free GPU memory")
    dy, x = (torch.randn(shape, dtype=torch.float16, device=DEVICE) for _ in range(2))
    y = normalize(x.requires_grad_(), eps=0)
    tensors = y, *torch.autograd.grad(y, x, dy), dy, x
    attributes = spec.Attributes((1,))
    for end in (slice(3), slice(-3, None)):
        y, dx, dy, x = (tensor.detach()[end, :, end].cpu().numpy() for tensor in tensors)
        assert reference.forward_error(y, x, attributes) <= 1
        assert reference.gradient_error(dx, dy, x, attributes) <= 1
    del tensors
    torch.cuda.empty_cache()
