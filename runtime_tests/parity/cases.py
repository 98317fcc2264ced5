"""The one table of cases: type x shape and axes x epsilon form x scale."""

import itertools
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from l2norm import spec

# Float32 numbers, as an ONNX attribute holds them.
EPSILON_FORMS = {
    name: {key: float(np.float32(value)) for key, value in epsilons.items()}
    for name, epsilons in {
        "none": {},
        "min_norm": {"min_norm": 1e-12},
        "wide_min_norm": {"min_norm": 0.5},
        "norm_epsilon": {"norm_epsilon": 1e-6},
        "sum_epsilon": {"sum_epsilon": 1e-6},
        "all": {"sum_epsilon": 0.01, "min_norm": 0.5, "norm_epsilon": 0.125},
    }.items()
}

LAYOUTS = [
    ((9, 384), (-1,)),
    ((3, 5, 7), (2,)),
    ((2, 19, 3, 7), (1,)),
    ((3, 4, 5, 6), (-2, -1)),
    ((33, 40), (0,)),
    ((2, 3, 4, 9), (1, 2)),
    ((1031,), (0,)),
]

SCALES = (None, "one", "each")


@dataclass(frozen=True)
class Case:
    type: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] = (-1,)
    form: str = "none"
    scale: str | None = None

    def __str__(self):
        shape, axes = "x".join(map(str, self.shape)), ",".join(map(str, self.axes))
        return f"{self.type}-{shape}@{axes}-{self.form}" + (f"-{self.scale}" if self.scale else "")

    @property
    def dtype(self):
        return np.dtype(ml_dtypes.bfloat16 if self.type == "bfloat16" else self.type)

    @property
    def attributes(self):
        return spec.Attributes(self.axes, **EPSILON_FORMS[self.form])

    @property
    def extents(self):
        """Outer, length, inner."""
        return spec.collapse(self.shape, self.axes)

    @property
    def scale_shape(self):
        return {None: None, "one": (1,), "each": (self.extents[1],)}[self.scale]

    def generator(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self} {purpose}".encode()))


CASES = [
    Case(type_name, shape, axes, form, scale)
    for type_name, (shape, axes), form, scale in itertools.product(
        spec.TYPES, LAYOUTS, EPSILON_FORMS, SCALES
    )
]


def sample(type_name, count=None):
    """That type's cases, or `count` that step through layouts, forms and scales together."""
    if count is None:
        return [case for case in CASES if case.type == type_name]
    forms, start = list(EPSILON_FORMS), 2 * list(spec.TYPES).index(type_name)
    return [
        Case(type_name, *LAYOUTS[i % len(LAYOUTS)], forms[(i + i // 6) % 6], SCALES[i % 3])
        for i in range(start, start + count)
    ]
