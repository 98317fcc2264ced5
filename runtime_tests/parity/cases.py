"""The one table of cases: type x shape and axes x epsilon form x scale, and pairs for cosines."""

import itertools
import math
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from l2norm import reference, spec
from runtime_tests.native.cosine_abi import describe_cosine
from runtime_tests.parity import values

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

# A's shape, B's and the axes, which count in the longer of the two.
PAIR_LAYOUTS = [
    *((shape, shape, axes) for shape, axes in LAYOUTS),
    ((9, 384), (384,), (1,)),
    ((7,), (3, 5, 7), (2,)),
    ((4, 1, 33), (6, 33), (-1,)),
    ((2, 19, 3, 7), (19, 1, 1), (1,)),
    ((4, 5, 1), (3, 4, 5, 6), (-3, -2)),
    ((5, 1), (5, 1), (-1,)),
    # ONNX Runtime 1.19 does not reduce the negative axes of an empty tensor.
    ((0, 8), (8,), (1,)),
    ((2, 5, 0), (5, 1), (1,)),
    ((3, 0), (3, 0), (1,)),
    ((0,), (2, 3, 0), (2,)),
]
# A's shape and B's, for all pairs.
ALL_PAIRS_LAYOUTS = [
    ((1, 384), (19, 384)),
    ((70, 33), (5, 33)),
    ((21, 7), (53, 7)),
    ((2, 1, 3, 40), (4, 6, 40)),
    ((3, 9, 130), (3, 1, 130)),
    ((4, 1), (2, 5, 1)),
    ((0, 8), (3, 8)),
]
MIN_PRODUCTS = (0.0, float(np.float32(1e-8)), 0.0, 0.0, 2.5)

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


@dataclass(frozen=True)
class Pair:
    """A case of CosineSimilarity."""

    type: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]
    axes: tuple[int, ...] = (-1,)
    form: str = "none"
    min_product: float = 0.0
    keepdims: int = 0
    # For an input that is narrower than `type`, which is the result's.
    a_type: str | None = None
    b_type: str | None = None

    op = spec.COSINE
    dtype = Case.dtype

    @property
    def input_types(self):
        return self.a_type or self.type, self.b_type or self.type

    @property
    def attributes(self):
        own = {"min_product": self.min_product, "keepdims": self.keepdims}
        return spec.CosineAttributes(self.axes, **EPSILON_FORMS[self.form], **own)

    @property
    def problem(self):
        shapes = self.a_shape, self.b_shape
        return describe_cosine(self.input_types[0], *shapes, self.attributes, self.min_product)

    @property
    def length(self):
        return spec.collapse(max(self.a_shape, self.b_shape, key=len), self.axes)[1]

    @property
    def result_shape(self):
        return (
            np.zeros(np.broadcast_shapes(self.a_shape, self.b_shape), bool)
            .any(self.axes, keepdims=bool(self.keepdims))
            .shape
        )

    def make(self, kind="ordinary"):
        """A and B. Of equal shapes, they are the x and dy that the kind relates to each other."""
        rank = max(len(self.a_shape), len(self.b_shape))
        kind = kind if math.prod(self.a_shape + self.b_shape) else "ordinary"
        (_, a), (dy, b) = (
            _tensors(type_name, (1,) * (rank - len(shape)) + shape, self.axes, kind)
            for type_name, shape in zip(self.input_types, (self.a_shape, self.b_shape), strict=True)
        )
        b = dy if self.a_shape == self.b_shape else b
        return a.reshape(self.a_shape), b.reshape(self.b_shape)

    def error(self, c, a, b):
        return reference.cosine_error(c, a, b, self.attributes, self.min_product)


class AllPairs(Pair):
    """A case of PairwiseCosineSimilarity."""

    op = spec.PAIRWISE

    @property
    def attributes(self):
        return spec.PairwiseAttributes(**EPSILON_FORMS[self.form], min_product=self.min_product)

    @property
    def result_shape(self):
        leading = np.broadcast_shapes(self.a_shape[:-2], self.b_shape[:-2])
        return *leading, self.a_shape[-2], self.b_shape[-2]

    def error(self, c, a, b):
        return reference.pairwise_cosine_error(c, a, b, self.attributes, self.min_product)


def _tensors(type_name, shape, axes, kind):
    """dy and x. Integers are float32 values that were magnified and then clipped."""
    if type_name in spec.TYPES:
        return values.make(Case(type_name, shape, axes), kind)[:2]
    limits = np.iinfo(type_name)
    return [
        (np.nan_to_num(tensor).clip(-9, 9) * 70).clip(limits.min, limits.max).astype(type_name)
        for tensor in _tensors("float32", shape, axes, kind)
    ]


CASES = [
    Case(type_name, shape, axes, form, scale)
    for type_name, (shape, axes), form, scale in itertools.product(
        spec.TYPES, LAYOUTS, EPSILON_FORMS, SCALES
    )
]


def sample(type_name, count=None, direction="forward"):
    """That type's cases, or `count` that step through layouts, forms and scales together."""
    if direction == "cosine":
        steps = map(itertools.cycle, (PAIR_LAYOUTS, EPSILON_FORMS, MIN_PRODUCTS))
        numbered = zip(range(count or len(PAIR_LAYOUTS) * len(EPSILON_FORMS)), *steps, strict=False)
        return [
            Pair(type_name, *layout, form, min_product, (i + i // 6) % 2)
            for i, layout, form, min_product in numbered
        ]
    if direction == "pairwise":
        steps = map(itertools.cycle, (ALL_PAIRS_LAYOUTS, EPSILON_FORMS, MIN_PRODUCTS))
        chosen = zip(
            range(count or len(ALL_PAIRS_LAYOUTS) * len(EPSILON_FORMS)), *steps, strict=False
        )
        return [AllPairs(type_name, *shapes, (-1,), *settings) for _, shapes, *settings in chosen]
    if count is None:
        return [case for case in CASES if case.type == type_name]
    forms, start = list(EPSILON_FORMS), 2 * list(spec.TYPES).index(type_name)
    return [
        Case(type_name, *LAYOUTS[i % len(LAYOUTS)], forms[(i + i // 6) % 6], SCALES[i % 3])
        for i in range(start, start + count)
    ]
