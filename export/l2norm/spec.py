"""The operators' names and attributes. Users' files hold these, so they do not change."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from l2norm.errors import L2NormError

DOMAIN = "ai.l2norm"
VERSION = 1
# What ONNX Runtime writes, in a file that it optimised, for each custom domain that it has loaded.
_ANY_VERSION = 1000

FORWARD = "L2Normalization"
GRADIENT = "L2NormalizationGrad"
SCALED_FORWARD = "ScaledL2Normalization"
SCALED_GRADIENT = "ScaledL2NormalizationGrad"
COSINE = "CosineSimilarity"
PAIRWISE = "PairwiseCosineSimilarity"
COSINES = (COSINE, PAIRWISE)

EPSILONS = ("sum_epsilon", "min_norm", "norm_epsilon")
CLAMPS = ("min_norm", "min_product")
# The metadata in which an export lists the tiny epsilons that it kept from the PyTorch program.
KEPT_EPSILONS = "ai.l2norm.kept_epsilons"

# Type name -> its number in ONNX's TensorProto.DataType and in the C ABI.
TYPES = {"float32": 1, "float16": 10, "float64": 11, "bfloat16": 16}
# What either input of a cosine operator may hold, from the widest to the narrowest.
COSINE_INPUT_TYPES = {
    **{name: TYPES[name] for name in ("float64", "float32", "float16", "bfloat16")},
    "int8": 3,
    "uint8": 2,
}


@dataclass(frozen=True)
class Attributes:
    """y = x / (max(sqrt(sum(x²) + sum_epsilon), min_norm) + norm_epsilon), summed over `axes`."""

    axes: tuple[int, ...] = (-1,)
    sum_epsilon: float = 0.0
    min_norm: float = 0.0
    norm_epsilon: float = 0.0

    def __post_init__(self) -> None:
        if not self.axes:
            raise L2NormError("axes must not be empty")
        for name, value in zip(EPSILONS, self.epsilons, strict=True):
            if not 0 <= value < math.inf:
                raise L2NormError(f"{name} must be finite and not negative, got {value}")

    @property
    def epsilons(self) -> tuple[float, float, float]:
        """The three epsilons, in the order of `EPSILONS`."""
        return self.sum_epsilon, self.min_norm, self.norm_epsilon


@dataclass(frozen=True)
class ProductAttributes(Attributes):
    """c = sum(a·b) / max(d(a)·d(b), min_product), where d is the denominator of `Attributes`."""

    min_product: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.min_product < math.inf:
            raise L2NormError(
                f"min_product must be finite and not negative, got {self.min_product}"
            )


@dataclass(frozen=True)
class CosineAttributes(ProductAttributes):
    """Those of `CosineSimilarity`, which pairs rows by broadcasting."""

    keepdims: int = 0


@dataclass(frozen=True)
class PairwiseAttributes(ProductAttributes):
    """Those of `PairwiseCosineSimilarity`, whose rows always lie along the last axis."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if tuple(self.axes) != (-1,):
            raise L2NormError(f"axes must be [-1] for all pairs, got {list(self.axes)}")


def cosine_type(a: int, b: int) -> int:
    """C's type, from those of A and B: the wider one, which must be one of `TYPES`."""
    order = list(COSINE_INPUT_TYPES.values())
    if a in order and b in order and (wider := min(a, b, key=order.index)) in TYPES.values():
        return wider
    raise L2NormError(
        f"A and B must each be one of {', '.join(COSINE_INPUT_TYPES)}, and not both integers"
    )


def is_widening(source: int, target: int) -> bool:
    """Whether a cosine operator can absorb this Cast, if its other input has the target type."""
    order = list(COSINE_INPUT_TYPES.values())
    return (
        target in TYPES.values()
        and source in order[order.index(target) + 1 :]
        and (source, target) != (TYPES["bfloat16"], TYPES["float16"])
    )


def named_epsilons(attributes: Attributes) -> dict[str, float]:
    """Those of `EPSILONS`, then a cosine's min_product."""
    return {n: getattr(attributes, n) for n in (*EPSILONS, *CLAMPS) if hasattr(attributes, n)}


def describe_epsilons(attributes: Attributes) -> str:
    """Those that are set, as text."""
    epsilons = named_epsilons(attributes).items()
    return " ".join(f"{name}={value:g}" for name, value in epsilons if value) or "no epsilon"


def broadcast_shape(
    a: Sequence[Any], b: Sequence[Any], key: Callable[[Any], Any] = lambda size: size
) -> tuple[Any, ...]:
    """For sizes that may be symbolic. Sizes with one key are equal, and None is unknown."""

    def larger(x: Any, y: Any) -> Any:
        if key(x) == key(y) or 1 in (x, y):
            return y if x == 1 else x
        return next((size for size in (x, y) if isinstance(size, int)), None)

    return tuple(larger(*pair) for pair in zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]


def _cosine_shape(shapes: Sequence[Any], attributes: CosineAttributes) -> list[Any]:
    if None in shapes:
        return [None]
    shape = broadcast_shape(*shapes)
    span = axis_span(attributes.axes, len(shape))
    kept = (1,) * len(span) if attributes.keepdims else ()
    return [(*shape[: span.start], *kept, *shape[span.stop :])]


def _pairwise_shape(shapes: Sequence[Any], _: PairwiseAttributes) -> list[Any]:
    if None in shapes:
        return [None]
    a, b = shapes
    if min(len(a), len(b)) < 2:
        raise L2NormError("A and B must each have rank 2 or more")
    return [(*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-2])]


class Operator(NamedTuple):
    """A row of the table that adapters, fallbacks and test back ends read."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # From the inputs' shapes, whose sizes may be symbolic. A shape is None if its rank is unknown.
    output_shapes: Callable[[Sequence[Any], Any], list[Any]]
    gradient: str | None = None
    attributes: type[Attributes] = Attributes
    has_cuda_kernel: bool = True


# S holds one value, or one per position along the normalised axes, in row-major order.
OPERATORS = {
    FORWARD: Operator(("X",), ("Y",), lambda shapes, _: [shapes[0]], GRADIENT),
    GRADIENT: Operator(("dY", "X"), ("dX",), lambda shapes, _: [shapes[1]]),
    SCALED_FORWARD: Operator(("X", "S"), ("Y",), lambda shapes, _: [shapes[0]], SCALED_GRADIENT),
    SCALED_GRADIENT: Operator(("dY", "X", "S"), ("dX", "dS"), lambda shapes, _: [*shapes[1:]]),
    COSINE: Operator(
        ("A", "B"), ("C",), _cosine_shape, attributes=CosineAttributes, has_cuda_kernel=False
    ),
    PAIRWISE: Operator(
        ("A", "B"), ("C",), _pairwise_shape, attributes=PairwiseAttributes, has_cuda_kernel=False
    ),
}


CUDA_OPERATORS = [name for name, operator in OPERATORS.items() if operator.has_cuda_kernel]


def check_version(version: int) -> None:
    """Refuse a model that imports a later version of our domain."""
    if VERSION < version != _ANY_VERSION:
        raise L2NormError(
            f"the model uses version {version} of {DOMAIN}, and this release knows "
            f"version {VERSION}: upgrade l2norm"
        )


def axis_span(axes: Sequence[int], rank: int) -> range:
    """The normalised axes as positions in a tensor of this rank."""
    if rank == 0:
        raise L2NormError("the input has rank 0, so it has no axis to normalise")
    if not all(-rank <= axis < rank for axis in axes):
        raise L2NormError(f"axes {list(axes)} are out of range for rank {rank}")
    positions = sorted(axis % rank for axis in axes)
    span = range(positions[0], positions[-1] + 1)
    if positions != list(span):
        raise L2NormError(f"axes {list(axes)} must be adjacent and distinct")
    return span


def collapse(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, int, int]:
    """The shape as the kernels see it: outer, length, inner."""
    span = axis_span(axes, len(shape))
    return (
        math.prod(shape[: span.start]),
        math.prod(shape[span.start : span.stop]),
        math.prod(shape[span.stop :]),
    )
