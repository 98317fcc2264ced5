"""The oracle: the operators in plain NumPy at higher precision, and the contract's error measures.

This is the one deliberate second copy of the maths. It shares nothing with the kernels.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from l2norm.errors import L2NormError
from l2norm.spec import Attributes, axis_span, collapse

# The most ULP that a kernel's forward result may be off. A scale adds one rounding.
FORWARD_ULP = {"float32": 4, "float64": 6, "float16": 1, "bfloat16": 1}
GRADIENT_ROUNDOFFS = 20
COSINE_ROUNDOFFS = 8


def _rows(tensor: np.ndarray, attributes: Attributes, like: np.ndarray) -> np.ndarray:
    """Widened to outer x inner x length: NumPy sums a contiguous last axis pairwise."""
    wide = np.longdouble if like.dtype == np.float64 else np.float64
    blocks = tensor.reshape(collapse(like.shape, attributes.axes))
    with np.errstate(invalid="ignore"):
        return np.ascontiguousarray(blocks.transpose(0, 2, 1), dtype=wide)


def _tensor(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    return rows.transpose(0, 2, 1).reshape(like.shape)


def _norm(rows: np.ndarray) -> np.ndarray:
    """Scaled by the largest magnitude, so that no square leaves the range."""
    peak = np.abs(rows).max(axis=-1, keepdims=True, initial=0)
    peak = np.where(np.isfinite(peak) & (peak > 0), peak, 1)
    return peak * np.sqrt(np.square(rows / peak).sum(axis=-1, keepdims=True))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator == 0, 0, numerator / denominator)


class _Row(NamedTuple):
    x: np.ndarray
    n: np.ndarray
    d: np.ndarray
    scale: np.ndarray


def _measure(x: np.ndarray, attributes: Attributes, scale: np.ndarray | None) -> _Row:
    rows = _rows(x, attributes, x)
    n = np.hypot(_norm(rows), np.sqrt(rows.dtype.type(attributes.sum_epsilon)))
    d = np.maximum(n, attributes.min_norm) + attributes.norm_epsilon
    return _Row(rows, n, d, np.ones(1) if scale is None else scale.ravel().astype(rows.dtype))


@np.errstate(all="ignore")
def forward(x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None) -> np.ndarray:
    """Y, unrounded."""
    row = _measure(x, attributes, scale)
    return _tensor(_divide(row.x, row.d) * row.scale, x)


@np.errstate(all="ignore")
def gradient(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None
) -> np.ndarray:
    """dX, unrounded."""
    row = _measure(x, attributes, scale)
    upstream = _rows(dy, attributes, x) * row.scale
    along = (upstream * _divide(row.x, row.n)).sum(axis=-1, keepdims=True)
    along = np.where((row.n < attributes.min_norm) | (row.n == 0), 0, along)
    return _tensor(_divide(upstream - _divide(row.x, row.d) * along, row.d), x)


def _by_scale_element(rows: np.ndarray, scale: np.ndarray) -> np.ndarray:
    by_position = np.ascontiguousarray(rows.transpose(2, 0, 1))
    return by_position.reshape(scale.size, rows.size // max(scale.size, 1))


def _scale_terms(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> np.ndarray:
    """One row of terms for each element of dS."""
    terms = _rows(dy, attributes, x) * _rows(forward(x, attributes), attributes, x)
    return _by_scale_element(terms, scale)


@np.errstate(all="ignore")
def scale_gradient(
    dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> np.ndarray:
    """dS, unrounded."""
    return _scale_terms(dy, x, attributes, scale).sum(axis=1).reshape(scale.shape)


@np.errstate(all="ignore")
def cosine_similarity(
    a: np.ndarray,
    b: np.ndarray,
    attributes: Attributes,
    min_product: float = 0.0,
    keepdims: bool = False,
) -> np.ndarray:
    """C, unrounded. The axes count in the broadcast rank, and do not broadcast themselves."""
    rank = max(a.ndim, b.ndim)
    span = axis_span(attributes.axes, rank)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    if a.shape[span.start : span.stop] != b.shape[span.start : span.stop]:
        raise L2NormError("A and B must have equal extents on the normalised axes")

    def rows_and_d(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row = _measure(x, attributes, None)
        others = x.shape[: span.start] + x.shape[span.stop :]
        return row.x.reshape(*others, row.x.shape[-1]), row.d.reshape(others)

    (a_rows, a_d), (b_rows, b_d) = rows_and_d(a), rows_and_d(b)
    c = _divide((a_rows * b_rows).sum(axis=-1), np.maximum(a_d * b_d, min_product))
    return np.expand_dims(c, tuple(span)) if keepdims else c


def _difference(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """|actual - exact|. NaN must meet NaN, and infinity stands for all past the largest value."""
    info = ml_dtypes.finfo(actual.dtype)
    wide, largest = actual.astype(exact.dtype), float(info.max)
    wide = np.where(np.isinf(wide), np.sign(wide) * np.maximum(np.abs(exact), largest), wide)
    difference = np.nan_to_num(np.abs(wide - exact), nan=np.inf, posinf=np.inf)
    return np.where((wide == exact) | (np.isnan(wide) & np.isnan(exact)), 0, difference)


@np.errstate(all="ignore")
def ulp_error(actual: np.ndarray, exact: np.ndarray, slack: float = 0) -> float:
    """The largest error beyond `slack`, in units in the last place of `actual`'s type."""
    info = ml_dtypes.finfo(actual.dtype)
    magnitude = np.clip(np.nan_to_num(np.abs(exact)), float(info.smallest_normal), float(info.max))
    ulp = np.ldexp(exact.dtype.type(1), np.frexp(magnitude)[1] - 1 - info.nmant)
    return float(((_difference(actual, exact) - slack) / ulp).max(initial=0))


def _working_type(dtype: np.dtype) -> np.finfo:
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


def forward_error(
    y: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray | None = None
) -> float:
    """The largest error in ULP. As in Y·S, a scale may magnify the step of a subnormal Y."""
    largest_scale = 0 if scale is None else float(np.abs(scale).max(initial=0))
    slack = largest_scale * float(_working_type(x.dtype).smallest_subnormal) * 4
    return ulp_error(y, forward(x, attributes, scale), slack)


def _share_of_bound(
    difference: np.ndarray, exact: np.ndarray, size: np.ndarray, dtype: np.dtype
) -> float:
    """The worst row's error over its bound; `size` is what the rounding errors scale with."""
    info = ml_dtypes.finfo(dtype)
    roundoff = float(info.eps) / 2
    bound = GRADIENT_ROUNDOFFS * min(roundoff, 2.0**-24) * size
    if dtype.itemsize == 2:
        bound = bound + roundoff * _norm(exact)
    error = _norm(np.maximum(difference - float(info.smallest_subnormal), 0))
    share = np.nan_to_num(np.where(error == 0, 0, error / bound), nan=np.inf, posinf=np.inf)
    return float(share.max(initial=0))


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
    row = _measure(x, attributes, scale)
    exact = _rows(gradient(dy, x, attributes, scale), attributes, x)
    actual = _rows(dx, attributes, x).astype(dx.dtype)
    size = _divide(_norm(_rows(dy, attributes, x) * row.scale), row.d)
    finite = np.isfinite(exact).all(axis=-1)
    if np.isfinite(actual[~finite]).all(axis=-1).any():
        return np.inf
    difference = _difference(actual[finite], exact[finite])
    return _share_of_bound(difference, exact[finite], size[finite], dx.dtype)


@np.errstate(all="ignore")
def scale_gradient_error(
    dscale: np.ndarray, dy: np.ndarray, x: np.ndarray, attributes: Attributes, scale: np.ndarray
) -> float:
    """As `gradient_error`, for each element of dS, with sum(|dy·y|) in place of ‖dy‖/d."""
    terms = _scale_terms(dy, x, attributes, scale)
    exact = terms.sum(axis=1, keepdims=True)
    # A term may lose a subnormal step of the working type, in y and again in the product.
    steps = _by_scale_element(np.abs(_rows(dy, attributes, x)) + 1, scale)
    size = np.abs(terms) + steps * _working_type(x.dtype).smallest_normal
    actual, finite = dscale.reshape(-1, 1), np.isfinite(exact[:, 0])
    if np.isfinite(actual[~finite]).any():
        return np.inf
    difference = _difference(actual[finite], exact[finite])
    size = size[finite].sum(axis=1, keepdims=True)
    return _share_of_bound(difference, exact[finite], size, dscale.dtype)


@np.errstate(all="ignore")
def cosine_error(
    c: np.ndarray, a: np.ndarray, b: np.ndarray, attributes: Attributes, min_product: float = 0.0
) -> float:
    """The largest error as a share of the contract's bound: at most 1 meets it."""
    exact = cosine_similarity(a, b, attributes, min_product).reshape(c.shape)
    bound = np.full_like(exact, COSINE_ROUNDOFFS * float(_working_type(c.dtype).eps) / 2)
    if c.dtype.itemsize == 2:
        bound += float(ml_dtypes.finfo(c.dtype).eps) / 2 * np.nan_to_num(np.abs(exact))
    return float((_difference(c, exact) / bound).max(initial=0))
