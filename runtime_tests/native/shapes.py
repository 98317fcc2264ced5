"""Shapes that reach every branch of the CPU kernels."""

import itertools
import math

from runtime_tests.parity.cases import EPSILON_FORMS, SCALES, Case


def _cases(type_name, shapes):
    """Axis 1 of each shape. Five forms and three scales go through all their pairs."""
    forms = itertools.cycle(list(EPSILON_FORMS)[:5])
    return [
        Case(type_name, shape, (1,), form, scale)
        for shape, form, scale in zip(shapes, forms, itertools.cycle(SCALES))
    ]


def every_tail(type_name):
    """Each remainder of the vector width and of a run, along rows, across them and between them."""
    lengths = [*range(1, 290), *range(505, 530), 1023, 1024, 1025]
    return [
        *_cases(type_name, [(1 + length % 19, length) for length in lengths]),
        *_cases(type_name, [(2, 1 + inner % 19, inner) for inner in range(2, 70)]),
        *(Case(type_name, (rows, length)) for rows in (7, 137) for length in (16, 32, 48, 64, 128)),
        *small_slabs(type_name),
    ]


def joined(type_name):
    """Without a scale, several short rows, or all of a ragged slab, are written as one span."""
    shapes = [(37, length) for length in (8, 9, 15, 17, 31, 100, 127, 129, 255, 256, 257)]
    shapes += [(2, 19, inner) for inner in (2, 3, 7, 9, 15, 17, 33, 49, 1021, 1025)]
    return [Case(type_name, shape, (1,), "min_norm") for shape in [*shapes, (1, 1100, 5)]]


def small_slabs(type_name):
    """Shapes that are transposed in batches: whole tiles, ragged ones, and a short last batch."""
    slabs = [(1, 1), (2, 1), (3, 1), (4, 1), (7, 1), (1, 2), (2, 2), (3, 2), (4, 4), (3, 17)]
    slabs += [(67, 3), (256, 2)]
    return _cases(type_name, [(count, *slab) for slab in slabs for count in (8, 37, 100)])


def threaded(type_name):
    """Several tasks, tiles or segments each, with and without a scale."""
    shapes = [(1500, 97), (1, 150_001), (9, 33_000), (2, 70, 1100), (1, 9001, 17), (9, 2100, 9)]
    shapes += [(24_001, 3, 2)]
    return [Case(type_name, shape, (1,), "min_norm", scale) for shape in shapes for scale in SCALES]


def streamed(type_name):
    """Outputs that are stored past the cache: spans of whole cache lines, and ragged ones."""
    elements = (21 << 20) // Case(type_name, (1,)).dtype.itemsize
    rests = [(64,), (1001,), (300_007,), (24, 4096), (9, 1031), (17,), (530, 37), (43,), (9, 520)]
    scales = [None, "each", None, "each", None, None, None, "each", "one"]
    return [
        Case(type_name, (-(-elements // math.prod(rest)), *rest), (1,), "min_norm", scale)
        for rest, scale in zip(rests, scales, strict=True)
    ]
