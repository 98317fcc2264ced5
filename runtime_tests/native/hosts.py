"""Thread pools and buffers as a host might supply them to the C ABI."""

import ctypes
import functools
import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from l2norm.native import cpu
from runtime_tests.parity import values

TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, TASK, ctypes.c_void_p)


def pool_of(parallel_for):
    """`parallel_for(count, run)` calls `run(begin, end)`."""

    @PARALLEL_FOR
    def callback(context, count, task, argument):
        parallel_for(count, lambda begin, end: task(begin, end, argument))

    pool = cpu.ThreadPool(ctypes.cast(callback, ctypes.c_void_p))
    pool.callback = callback
    return pool


def thread_pool(threads, initializer=None):
    """Runs the tasks last first, and counts its uses in `calls`."""

    def parallel_for(count, run):
        pool.calls += 1
        with ThreadPoolExecutor(threads, initializer=initializer) as executor:
            list(executor.map(lambda index: run(index, index + 1), reversed(range(count))))

    pool = pool_of(parallel_for)
    pool.calls = 0
    return pool


def placed(array, offset):
    """A copy that starts `offset` bytes past a cache line."""
    raw = np.empty(array.nbytes + 128 + offset, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded(array, at_end):
    """A copy that touches an inaccessible page, at its end or at its start."""
    page = mmap.PAGESIZE
    body = -(-array.nbytes // page) * page
    raw = np.frombuffer(mmap.mmap(-1, body + 2 * page), np.uint8)
    for guard in (raw.ctypes.data, raw.ctypes.data + page + body):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page + (body - array.nbytes if at_end else 0)
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


PLACEMENTS = [
    functools.partial(guarded, at_end=True),
    functools.partial(guarded, at_end=False),
    functools.partial(placed, offset=1),
    functools.partial(placed, offset=8),
]


def overlays(case, direction):
    """Each way to bind the outputs over inputs of their size. None is a buffer of its own."""
    one_row = case.scale and case.scale_shape[0] == math.prod(case.shape)
    tensors = ["x"] if direction == "forward" else ["x", "dy"]
    first = [*tensors, *(["scale"] if one_row else [])]
    if direction == "forward" or not case.scale:
        return [(name,) for name in first]
    second = ["scale", *(tensors if one_row else [])]
    return [(dx, ds) for dx in [None, *first] for ds in [None, *second] if dx != ds]


def with_careful_rows(case):
    """dy, x and the scale. Some rows are too small or too large for the fast path."""
    dy, x, scale = values.make(case)
    extreme = values.make(case, "any magnitude")[1]
    outer, _, inner = case.extents
    chosen = case.generator("careful").random((outer, 1, inner)) < 0.3
    x = np.where(chosen, extreme.reshape(case.extents), x.reshape(case.extents))
    return dy, x.reshape(case.shape), scale


def outputs(backend, case, direction, dy, x, scale):
    """The bits of every output."""
    if direction == "forward":
        return [backend.forward(case)(x, scale).tobytes()]
    return [out.tobytes() for out in backend.gradient(case)(dy, x, scale) if out is not None]
