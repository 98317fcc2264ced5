"""The CPU kernels through the C ABI, on each instruction set that this machine can run."""

import numpy as np

from l2norm import native
from l2norm.native import cpu
from runtime_tests.native.cosine_abi import function_for
from runtime_tests.parity.backends import Backend
from runtime_tests.parity.cases import Pair


def address(array):
    return None if array is None else array.ctypes.data


def problem_of(case):
    if isinstance(case, Pair):
        return case.problem
    scale_count = case.scale_shape[0] if case.scale else 0
    return native.describe(case.type, case.shape, case.attributes, scale_count)


def poisoned_like(array):
    """An output in which a missed element shows."""
    return None if array is None else np.full_like(array, 77)


class CAbi(Backend):
    directions = ("forward", "gradient", "cosine", "pairwise")

    def __init__(self, instruction_set, pool=None, allocate=poisoned_like):
        self.name = f"C ABI, {instruction_set}"
        self.instruction_set, self.pool, self.allocate = instruction_set, pool, allocate

    def call(self, function, case, *tensors):
        cpu.use_instruction_set(self.instruction_set)
        try:
            native.check(function(problem_of(case), *map(address, tensors), self.pool))
        finally:
            cpu.use_instruction_set(cpu.instruction_sets()[0])

    def forward(self, case):
        def run(x, scale):
            y = self.allocate(x)
            self.call(cpu.library().l2norm_cpu_forward, case, x, scale, y)
            return y

        return run

    def gradient(self, case):
        def run(dy, x, scale):
            dx, dscale = self.allocate(x), poisoned_like(scale)
            self.call(cpu.library().l2norm_cpu_backward, case, dy, x, scale, dx, dscale)
            return dx, dscale

        return run

    def cosine(self, pair):
        def run(a, b):
            c = self.allocate(np.empty(pair.result_shape, pair.dtype))
            self.call(function_for(pair), pair, a, b, c)
            return c

        return run


BACKENDS = [CAbi(name) for name in cpu.instruction_sets()] if native.find_library("l2norm") else []
