"""The kernels inside someone else's process: odd buffers, odd modes, and sizes past 32 bits."""

import functools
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
PLACEMENTS = [
    functools.partial(hosts.guarded, at_end=True),
    functools.partial(hosts.guarded, at_end=False),
    functools.partial(hosts.placed, offset=1),
]


def test_guard_pages_and_unaligned_buffers(instruction_set, type_name, direction):
    for case in shapes.every_tail(type_name)[::2]:
        tensors = values.make(case, "zero rows")
        expected = hosts.outputs(CAbi(instruction_set), case, direction, *tensors)
        for place in PLACEMENTS:
            moved = (None if tensor is None else place(tensor) for tensor in tensors)
            backend = CAbi(instruction_set, allocate=place)
            assert hosts.outputs(backend, case, direction, *moved) == expected, case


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
