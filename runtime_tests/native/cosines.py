"""Cases for the two cosine operators, and their kernels behind the C ABI."""

import dataclasses
import itertools

import numpy as np

from l2norm import native, spec
from l2norm.native import cpu
from runtime_tests.native.cosine_abi import function_for
from runtime_tests.parity.cases import EPSILON_FORMS, AllPairs, Pair

# Each type of result, with each narrower type of input.
MIXTURES = [
    mixture
    for mixture in itertools.combinations(spec.COSINE_INPUT_TYPES, 2)
    if mixture[0] in spec.TYPES
]


def _pairs(type_name, layouts, case=Pair):
    settings = zip(itertools.cycle(EPSILON_FORMS), itertools.cycle([0, 0, 1e-8, 0, 2.5]))
    return [case(type_name, *layout, *next(settings)) for layout in layouts]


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


def _all_pairs(type_name, shapes):
    """In both orders, since either input may be the table."""
    orders = [(*order, (-1,)) for a, b in shapes for order in [(a, b), (b, a)]]
    return _pairs(type_name, orders, AllPairs)


def every_tile(type_name):
    """Each remainder of a vector, of a run and of a tile, for few queries and for many."""
    shapes = [((1 + n % 3, n), (1 + n % 23, n)) for n in [*range(1, 70), 255, 256, 1031, 2049]]
    shapes += [((n, 130), (n + 6, 130)) for n in range(1, 20)]
    shapes += [((9 + n, 1 + n % 21), (45 + n, 1 + n % 21)) for n in range(50)]
    shapes += [((50, 420), (61, 420)), ((140, 257), (150, 257)), ((3, 16), (1100, 16))]
    return _all_pairs(type_name, shapes)


def every_batch(type_name):
    """Each of three leading axes is whole, broadcast in A or broadcast in B."""
    shapes, sizes = (
        [],
        itertools.cycle([(1, 1, 5), (3, 18, 9), (1, 7, 70), (2, 3, 200), (17, 1, 3)]),
    )
    for ways in itertools.product("=ab", repeat=3):
        for n, m, length in itertools.islice(sizes, 2):
            a, b = (
                [1 if way == side else size for way, size in zip(ways, (2, 3, 4), strict=True)]
                for side in "ab"
            )
            shapes.append(((*a, n, length), (*itertools.dropwhile(lambda x: x == 1, b), m, length)))
    return _all_pairs(type_name, shapes)


def threaded_searches(type_name):
    """Threads share the table, the queries too, the batches, or the table of each batch."""
    shapes = [((2, 97), (3100, 97)), ((100, 24), (1100, 24)), ((9, 8200), (11, 8200))]
    shapes += [((150, 3, 70), (150, 8, 70)), ((2, 30, 9), (2, 1500, 9))]
    return _all_pairs(type_name, shapes)


def narrowed(pairs, type_name):
    """Two cases with a narrow A, then two with a narrow B, and so on."""
    sides = itertools.cycle(["a_type", "a_type", "b_type", "b_type"])
    return [dataclasses.replace(pair, **{next(sides): type_name}) for pair in pairs]


def kernel(instruction_set, pool=None):
    """A function of the pair, A, B and, if given, the array to write."""

    def run(pair, a, b, c=None):
        c = np.full(pair.result_shape, 77, pair.dtype) if c is None else c
        pointers = (tensor.ctypes.data for tensor in (a, b, c))
        cpu.use_instruction_set(instruction_set)
        try:
            native.check(function_for(pair)(pair.problem, *pointers, pool))
        finally:
            cpu.use_instruction_set(cpu.instruction_sets()[0])
        return c

    return run


def error_of(run, pair, a, b):
    return pair.error(run(pair, a, b), a, b)


def assert_contract(run, pairs, kinds):
    errors = {
        (pair, kind): error_of(run, pair, *pair.make(kind)) for pair in pairs for kind in kinds
    }
    assert errors
    assert not [item for item in errors.items() if not item[1] <= 1][:10]
