"""The kernels inside someone else's process: odd buffers, odd modes, and sizes past 32 bits."""

import functools
import itertools
import sys

import numpy as np
import pytest
import torch

from l2norm import L2NormError, reference
from l2norm.native import cpu
from runtime_tests import builds
from runtime_tests.native import hosts, shapes
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import CAbi
from runtime_tests.parity.cases import Case

WIDEST = cpu.instruction_sets()[0]


def test_guard_pages_and_unaligned_buffers(instruction_set, type_name, direction):
    for case in shapes.every_tail(type_name)[::2]:
        tensors = values.make(case, "zero rows")
        expected = hosts.outputs(CAbi(instruction_set), case, direction, *tensors)
        for place in hosts.PLACEMENTS:
            moved = (None if tensor is None else place(tensor) for tensor in tensors)
            backend = CAbi(instruction_set, allocate=place)
            assert hosts.outputs(backend, case, direction, *moved) == expected, case


def call(backend, case, direction, inputs, outputs):
    """`inputs` maps dy, x and scale to arrays."""
    if direction == "forward":
        function, tensors = cpu.library().l2norm_cpu_forward, [inputs["x"], inputs["scale"]]
    else:
        function, tensors = cpu.library().l2norm_cpu_backward, list(inputs.values())
        outputs = [*outputs, None][:2]
    backend.call(function, case, *tensors, *outputs)


def assert_overlays_change_no_bit(backend, case, direction, tensors):
    expected = hosts.outputs(backend, case, direction, *tensors)
    for offset, overlay in enumerate(hosts.overlays(case, direction)):
        copies = (None if tensor is None else hosts.placed(tensor, offset) for tensor in tensors)
        inputs = dict(zip(("dy", "x", "scale"), copies, strict=True))
        outputs = [
            inputs[name] if name else hosts.placed(like, offset)
            for name, like in zip(overlay, tensors[1:], strict=False)
        ]
        call(backend, case, direction, inputs, outputs)
        assert [out.tobytes() for out in outputs] == expected, (case, overlay)


def test_outputs_over_inputs(instruction_set, type_name, direction):
    backend = CAbi(instruction_set, hosts.thread_pool(2))
    for case in shapes.every_tail(type_name)[::7] + shapes.threaded(type_name)[::2]:
        assert_overlays_change_no_bit(backend, case, direction, hosts.with_careful_rows(case))
    for length, kind in itertools.product([1, 37, 70_001], ["ordinary", "huge"]):
        row = Case(type_name, (length,), scale="each")
        assert_overlays_change_no_bit(backend, row, direction, values.make(row, kind))


@pytest.mark.parametrize("case", shapes.streamed("float32")[1::3], ids=str)
def test_careful_rows_in_an_output_large_enough_to_stream(case):
    tensors = hosts.with_careful_rows(case)
    assert_overlays_change_no_bit(CAbi(WIDEST), case, "forward", tensors)


@pytest.mark.parametrize("name", ["dy", "x", "scale"])
@pytest.mark.parametrize("shift", [-30, 0, 1, 100])
def test_an_output_that_partly_overlaps_an_input(direction, name, shift):
    case = Case("float32", (300, 50), scale="each")
    inputs = dict(zip(("dy", "x", "scale"), values.make(case), strict=True))
    [expected, *_] = hosts.outputs(CAbi(WIDEST), case, direction, *inputs.values())
    memory = np.zeros(len(expected) + 200, np.uint8)
    moved = np.ndarray(inputs[name].shape, case.dtype, memory, 50)
    moved[...] = inputs[name]
    out = np.ndarray(case.shape, case.dtype, memory, 50 + shift)
    call(CAbi(WIDEST), case, direction, inputs | {name: moved}, [out])
    assert out.tobytes() == expected


def test_flush_to_zero_changes_nothing_and_is_kept(type_name, direction):
    case = Case(type_name, (600, 257))
    tensors = values.make(case, "subnormal")
    expected = hosts.outputs(CAbi(WIDEST), case, direction, *tensors)
    flush = functools.partial(torch.set_flush_denormal, True)
    smallest = np.finfo(np.float32).smallest_subnormal
    try:
        flush()
        for pool in (None, hosts.thread_pool(2, initializer=flush)):
            assert hosts.outputs(CAbi(WIDEST, pool), case, direction, *tensors) == expected
        assert (smallest * np.float32(1)).tobytes() == bytes(4)
    finally:
        torch.set_flush_denormal(False)


def test_a_pool_that_drops_tasks_is_an_error():
    case = Case("float32", (1000, 512))
    backend = CAbi(WIDEST, hosts.pool_of(lambda count, run: run(0, count - 1)))
    with pytest.raises(L2NormError, match="did not run every task"):
        backend.forward(case)(values.make(case)[1], None)


PEAK_GROWTH = """
import resource, numpy as np
from runtime_tests.native import hosts
from runtime_tests.parity.backends.c_abi import CAbi, cpu
from runtime_tests.parity.cases import Case
dy, x, out = np.ones((3, 1 << 25), np.float32)
backend = CAbi(cpu.instruction_sets()[0], hosts.thread_pool(2), allocate=lambda _: out)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for shape in [(1, 1 << 25), (1 << 23, 4), (1, 2, 1 << 24), (1, 1 << 20, 32)]:
    case = Case("float32", shape, (1,), scale="one")
    backend.forward(case)(x, dy[:1])
    backend.gradient(case)(dy, x, dy[:1])
    backend.forward(case)(out, dy[:1])
    backend.gradient(case)(dy, out, dy[:1])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_no_allocation_grows_with_the_tensor():
    kibibytes = int(builds.run(sys.executable, "-c", PEAK_GROWTH, cwd=builds.ROOT))
    assert kibibytes < 4096, "tensors of 128 MiB"


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**21 + 9, 1024), (1, 2**31 + 9), (1, 5, 2**29 + 1)])
def test_more_than_two_billion_elements(shape):
    case = Case("float16", shape, (1,))
    x = np.ones(shape, np.float16)
    x.reshape(-1)[-1] = 60_000
    last_row = np.sqrt(shape[1] - 1 + 60_000**2)
    backend = CAbi(WIDEST, hosts.thread_pool(2), allocate=np.zeros_like)
    y = backend.forward(case)(x, None).reshape(-1)
    first = 1 / last_row if shape[0] == 1 and len(shape) == 2 else shape[1] ** -0.5
    assert reference.ulp_error(y[[0, -1]], np.array([first, 60_000 / last_row])) <= 1
    assert np.count_nonzero(y.view(np.uint16)) == y.size
