"""Cases for CosineSimilarity, and its kernel behind the C ABI."""

import itertools

import numpy as np

from l2norm import native, reference
from l2norm.native import cpu
from runtime_tests.native.cosine_abi import cosine_function
from runtime_tests.parity.cases import EPSILON_FORMS, Pair


def _pairs(type_name, layouts):
    settings = zip(itertools.cycle(EPSILON_FORMS), itertools.cycle([0, 0, 1e-8, 0, 2.5]))
    return [Pair(type_name, *layout, *next(settings)) for layout in layouts]


def every_tail(type_name):
    """Each remainder of a vector and of a run, in both layouts, row by row and against a query."""
    layouts = []
    for length in [*range(1, 140), 255, 256, 384, 1031]:
        rows = (1 + length % 19, length)
        layouts += [(rows, rows, (1,)), (rows, (length,), (1,))]
    for inner in range(2, 40):
        maps = (2, 1 + inner % 19, inner)
        layouts += [(maps, maps, (1,)), ((2, maps[1], 1), maps, (1,))]
    return _pairs(type_name, layouts)


def every_broadcast(type_name):
    """Each of four axes is whole, broadcast in A or broadcast in B. Leading ones are left out."""
    layouts = []
    for index, ways in enumerate(itertools.product("=ab", repeat=4)):
        for position, normalised in [(4, [37]), (index % 4, [5]), (2, [3, 2])][index % 2 :]:
            shapes = []
            for side in "ab":
                shape = [
                    1 if way == side else size for way, size in zip(ways, (2, 3, 4, 9), strict=True)
                ]
                shape[position:position] = normalised
                shapes.append(tuple(itertools.dropwhile(lambda size: size == 1, shape)))
            end = position - 4
            layouts.append((*shapes, tuple(range(end - len(normalised), end))))
    return _pairs(type_name, layouts)


def threaded(type_name):
    """Several tasks, blocks or segments each."""
    shapes = [(3100, 97), (1, 300_001), (9, 33_000), (2, 70, 2100), (1, 17_001, 17), (9, 3100, 9)]
    layouts = [(shape, shape, (1,)) for shape in shapes]
    layouts += [(shape, (1, shape[1], 1)[: len(shape)], (1,)) for shape in shapes]
    return _pairs(type_name, [*layouts, ((40, 1, 64), (150, 64), (-1,))])


def kernel(instruction_set, pool=None):
    """A function of the pair, A, B and, if given, the array to write."""

    def run(pair, a, b, c=None):
        c = np.full(pair.result_shape, 77, a.dtype) if c is None else c
        pointers = (tensor.ctypes.data for tensor in (a, b, c))
        cpu.use_instruction_set(instruction_set)
        try:
            native.check(cosine_function()(pair.problem, *pointers, pool))
        finally:
            cpu.use_instruction_set(cpu.instruction_sets()[0])
        return c

    return run


def error_of(run, pair, a, b):
    return reference.cosine_error(run(pair, a, b), a, b, pair.attributes, pair.min_product)


def assert_contract(run, pairs, kinds):
    errors = {
        (pair, kind): error_of(run, pair, *pair.make(kind)) for pair in pairs for kind in kinds
    }
    assert errors
    assert not [item for item in errors.items() if not item[1] <= 1][:10]
