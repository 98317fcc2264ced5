"""Shapes that reach each row of the launch table in plugin/cuda/plan.cc."""

import dataclasses
import itertools

from l2norm import spec
from runtime_tests.parity.cases import EPSILON_FORMS, SCALES, Case

# Lengths in packs. Each leaves the last pack or chunk of its table row part full.
_CONTIGUOUS = (2, 7, 13, 29, 61, 97, 255, 300, 769, 2048, 2500, 8300)
_ACROSS = (3, 7, 15, 30, 33, 100, 256, 300, 700, 2100)
_STRIDED = (3, 5, 16, 20, 60, 140, 530)


@dataclasses.dataclass(frozen=True)
class WithEpsilon(Case):
    value: float = 0

    @property
    def attributes(self):
        return spec.Attributes(self.axes, **{self.form: self.value})


def _shapes(pack):
    for packs in _CONTIGUOUS:
        rows = max(3, 600 // packs)
        yield rows, packs * pack, 1
        yield rows, packs * pack - 1, 1
    for packs in _ACROSS:
        yield (3 if packs < 300 else 1), packs, pack * (max(5, 50 // packs) if packs > 3 else 45)
    for packs in _STRIDED:
        yield (
            (1, packs * pack - 1, 35)
            if packs > 100
            else (max(2, 60 // packs), packs * pack - 1, 19)
        )
    # Long rows with few neighbours get larger teams.
    yield 2, 2100, pack
    yield 2, 530 * pack, 3


def table_cases(type_name):
    """Outer x length x inner, stepping through the scales and the epsilon forms."""
    pack = 16 // Case(type_name, ()).dtype.itemsize
    forms = itertools.cycle(list(EPSILON_FORMS)[:5])
    scales = itertools.cycle(SCALES)
    return [Case(type_name, shape, (1,), next(forms), next(scales)) for shape in _shapes(pack)]
