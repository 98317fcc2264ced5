"""The oracle: the operators in plain NumPy at higher precision, and the contract's error measures.

This is the one deliberate second copy of the maths. It shares nothing with the kernels.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from l2norm.errors import L2NormError
from l2norm.spec import Attributes, axis_span, collapse
from l2norm.wide import Wide, matmul_transposed

# The most ULP that a kernel's forward result may be off. A scale adds one rounding.
FORWARD_ULP = {"float32": 4, "float64": 6, "float16": 1, "bfloat16": 1}
GRADIENT_ROUNDOFFS = 20
COSINE_ROUNDOFFS = 8

# A `Wide` for float64 data, and else a float64 array. No square or quotient leaves their range.
_Exact = Any


def _widened(values: np.ndarray, dtype: np.dtype) -> _Exact:
    return Wide.of(values) if dtype == np.float64 else values.astype(np.float64)


def _as_rows(tensor: np.ndarray, attributes: Attributes) -> np.ndarray:
    """Outer x inner x length: NumPy sums a contiguous last axis pairwise."""
    blocks = tensor.reshape(collapse(tensor.shape, attributes.axes))
    return np.ascontiguousarray(blocks.transpose(0, 2, 1))


def _rows(tensor: np.ndarray, attributes: Attributes, like: np.ndarray) -> _Exact:
    return _widened(_as_rows(tensor.reshape(like.shape), attributes), like.dtype)


def _tensor(rows: _Exact, like: np.ndarray) -> np.ndarray:
    return np.asarray(rows).transpose(0, 2, 1).reshape(like.shape)


def _norm(rows: _Exact, sum_epsilon: float = 0) -> _Exact:
    return np.sqrt((rows * rows).sum(axis=-1, keepdims=True) + sum_epsilon)


def _divide(numerator: _Exact, denominator: _Exact) -> _Exact:
    return np.where(denominator == 0, 0, numerator / denominator)


class _Row(NamedTuple):
    x: _Exact
    n: _Exact
    d: _Exact


def _measure(x: np.ndarray, attributes: Attributes) -> _Row:
    rows = _rows(x, attributes, x)
    n = _norm(rows, attributes.sum_epsilon)
    return _Row(rows, n, np.maximum(n, attributes.min_norm) + attributes.norm_epsilon)


def _scaled(rows: _Exact, scale: np.ndarray | None) -> _Exact:
    return rows if scale is None else rows * scale.ravel().astype(np.float64)


@np.errstate(all="ignore")
def forward_rows(x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None) -> _Exact:
    """Y, unrounded, as outer x inner x length."""
    row = _measure(x, attributes)
    return _scaled(_divide(row.x, row.d), scale)


@np.errstate(all="ignore")
def forward(x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None) -> np.ndarray:
    """Y, in float64."""
    return _tensor(forward_rows(x, attributes, scale), x)


def _gradient(upstream: _Exact, row: _Row, attributes: Attributes) -> _Exact:
    along = _divide((upstream * row.x).sum(axis=-1, keepdims=True), row.n * row.d)
    along = np.where(row.n < attributes.min_norm, 0, along)
    return _divide(upstream - row.x * along, row.d)


@np.errstate(all="ignore")
def gradient(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None
) -> np.ndarray:
    """dX, in float64."""
    upstream = _scaled(_rows(dy, attributes, x), scale)
    return _tensor(_gradient(upstream, _measure(x, attributes), attributes), x)


def _by_scale_element(rows: _Exact, scale: np.ndarray) -> _Exact:
    by_position = rows.transpose(2, 0, 1).copy()
    return by_position.reshape(scale.size, math.prod(rows.shape) // max(scale.size, 1))


def _scale_terms(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> _Exact:
    """One row of terms for each element of dS."""
    return _by_scale_element(_rows(dy, attributes, x) * forward_rows(x, attributes), scale)


@np.errstate(all="ignore")
def scale_gradient(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> np.ndarray:
    """dS, in float64."""
    return np.asarray(_scale_terms(dy, x, attributes, scale).sum(axis=1)).reshape(scale.shape)


def _alike(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A cosine's inputs, such that both become a `Wide` or neither does."""
    if np.float64 in (a.dtype, b.dtype):
        return a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    return a, b


def _cosines(a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float) -> _Exact:
    a, b = _alike(a, b)
    rank = max(a.ndim, b.ndim)
    span = axis_span(attributes.axes, rank)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    if a.shape[span.start : span.stop] != b.shape[span.start : span.stop]:
        raise L2NormError("A and B must have equal extents on the normalised axes")

    def rows_and_d(x: np.ndarray) -> tuple[_Exact, _Exact]:
        row = _measure(x, attributes)
        others = x.shape[: span.start] + x.shape[span.stop :]
        return row.x.reshape(*others, row.x.shape[-1]), row.d.reshape(others)

    (a_rows, a_d), (b_rows, b_d) = rows_and_d(a), rows_and_d(b)
    return _divide((a_rows * b_rows).sum(axis=-1), np.maximum(a_d * b_d, min_product))


@np.errstate(all="ignore")
def cosine_similarity(
    a: np.ndarray,
    b: np.ndarray,
    attributes: Attributes,
    min_product: float = 0.0,
    keepdims: bool = False,
) -> np.ndarray:
    """C, in float64. The axes count in the broadcast rank, and do not broadcast themselves."""
    c = np.asarray(_cosines(a, b, attributes, min_product))
    span = axis_span(attributes.axes, max(a.ndim, b.ndim))
    return np.expand_dims(c, tuple(span)) if keepdims else c


def _all_pairs(a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float) -> _Exact:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise L2NormError("A and B must each have rank 2 or more, and equal last extents")
    a, b = _alike(a, b)
    (a_rows, _, a_d), (b_rows, _, b_d) = _measure(a, attributes), _measure(b, attributes)
    a_rows, b_rows = a_rows.reshape(a.shape), b_rows.reshape(b.shape)
    dots = (
        matmul_transposed(a_rows, b_rows)
        if a.dtype == np.float64
        else a_rows @ b_rows.swapaxes(-1, -2)
    )
    product = a_d.reshape(*a.shape[:-1], 1) * b_d.reshape(*b.shape[:-2], 1, b.shape[-2])
    return _divide(dots, np.maximum(product, min_product))


@np.errstate(all="ignore")
def pairwise_cosine_similarity(
    a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float = 0.0
) -> np.ndarray:
    """C as […, N, M], in float64, from A as […, N, D] and B as […, M, D]."""
    return np.asarray(_all_pairs(a, b, attributes, min_product))


def _difference(actual: np.ndarray, exact: _Exact) -> _Exact:
    """|actual - exact|. NaN must meet NaN, and infinity stands for all past the largest value."""
    largest = float(ml_dtypes.finfo(actual.dtype).max)
    actual = actual.astype(np.float64)
    overflows = np.isinf(actual) & (np.sign(actual) * np.asarray(exact) >= largest)
    agrees = overflows | (np.isnan(actual) & np.isnan(exact))
    return np.where(agrees, 0, abs(exact - actual.clip(-largest, largest)))


def _worst(errors: _Exact) -> float:
    """An error that is NaN counts as infinite."""
    return float(np.nan_to_num(np.asarray(errors).max(initial=0), nan=np.inf, posinf=np.inf))


@np.errstate(all="ignore")
def ulp_error(actual: np.ndarray, exact: _Exact, slack: float = 0) -> float:
    """The largest error beyond `slack`, in units in the last place of `actual`'s type."""
    info = ml_dtypes.finfo(actual.dtype)
    magnitude = np.nan_to_num(np.abs(np.asarray(exact)))
    magnitude = magnitude.clip(float(info.smallest_normal), float(info.max))
    ulp = np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - info.nmant)
    difference = _difference(actual, exact)
    return _worst((difference - slack if slack else difference) / ulp)


def _working_type(dtype: np.dtype) -> np.finfo:
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


@np.errstate(all="ignore")
def forward_error(
    y: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None
) -> float:
    """The largest error in ULP. As in Y·S, a scale may magnify the step of a subnormal Y."""
    largest_scale = 0 if scale is None else float(np.abs(scale).max(initial=0))
    slack = largest_scale * float(_working_type(x.dtype).smallest_subnormal) * 4
    return ulp_error(_as_rows(y, attributes), forward_rows(x, attributes, scale), slack)


def _share_of_bound(actual: np.ndarray, exact: _Exact, size: _Exact) -> float:
    """The worst row's error over its bound; `size` is what the rounding errors scale with."""
    info = ml_dtypes.finfo(actual.dtype)
    finite = np.isfinite(exact).all(axis=-1)
    if np.isfinite(actual[~finite]).all(axis=-1).any():
        return np.inf
    roundoff = float(info.eps) / 2
    bound = GRADIENT_ROUNDOFFS * min(roundoff, 2.0**-24) * size
    if actual.dtype.itemsize == 2:
        bound = bound + roundoff * _norm(exact)
    beyond_a_step = _difference(actual, exact) - float(info.smallest_subnormal)
    error = _norm(np.maximum(beyond_a_step, 0))
    return _worst(np.where(error == 0, 0, error / bound)[finite])


@np.errstate(all="ignore")
def gradient_error(
    dx: np.ndarray,
    dy: np.ndarray,
    x: np.ndarray,
    attributes: Attributes,
    scale: np.ndarray | None = None,
) -> float:
    """The worst row's error as a share of the contract's bound: at most 1 meets it.

    A row whose exact gradient is not finite has no bound, but must not come out finite.
    """
    row = _measure(x, attributes)
    upstream = _scaled(_rows(dy, attributes, x), scale)
    exact = _gradient(upstream, row, attributes)
    return _share_of_bound(_as_rows(dx, attributes), exact, _divide(_norm(upstream), row.d))


@np.errstate(all="ignore")
def scale_gradient_error(
    dscale: np.ndarray, dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> float:
    """As `gradient_error`, for each element of dS, with sum(|dy·y|) in place of ‖dy‖/d."""
    terms = _scale_terms(dy, x, attributes, scale)
    # A term may lose a subnormal step of the working type, in y and again in the product.
    steps = _by_scale_element(abs(_rows(dy, attributes, x)), scale).sum(axis=1) + terms.shape[1]
    size = abs(terms).sum(axis=1) + steps * float(_working_type(x.dtype).smallest_normal)
    return _share_of_bound(dscale.reshape(-1, 1), terms.sum(axis=1, keepdims=True), size[:, None])


def pairwise_roundoffs(length: int) -> int:
    """The bound for all pairs, whose terms are summed in runs, as in a matrix product."""
    return 20 + min(length, 128) + length // 64


def _cosine_error(c: np.ndarray, exact: _Exact, roundoffs: int) -> float:
    exact = exact.reshape(c.shape)
    bound = roundoffs * float(_working_type(c.dtype).eps) / 2
    if c.dtype.itemsize == 2:
        bound += float(ml_dtypes.finfo(c.dtype).eps) / 2 * np.nan_to_num(np.abs(exact))
    return _worst(_difference(c, exact) / bound)


@np.errstate(all="ignore")
def cosine_error(
    c: np.ndarray, a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float = 0.0
) -> float:
    """The largest error as a share of the contract's bound: at most 1 meets it."""
    return _cosine_error(c, _cosines(a, b, attributes, min_product), COSINE_ROUNDOFFS)


@np.errstate(all="ignore")
def pairwise_cosine_error(
    c: np.ndarray, a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float = 0.0
) -> float:
    """As `cosine_error`, for all pairs."""
    roundoffs = pairwise_roundoffs(a.shape[-1])
    return _cosine_error(c, _all_pairs(a, b, attributes, min_product), roundoffs)
