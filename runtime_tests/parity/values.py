"""The kinds of value. Each makes x and dy as rows in float64, given the type's limits."""

import ml_dtypes
import numpy as np


def _ordinary(rng, x, dy, limits):
    return x, dy


def _zero_rows(rng, x, dy, limits):
    x[::2], dy[::3] = 0, 0
    return x, dy


def _around_the_clamp(rng, x, dy, limits):
    norms = np.resize([0.3, 0.7, 5e-4, 0.49, 3.0], (len(x), 1))
    return x / np.linalg.norm(x, axis=1, keepdims=True) * norms, dy


def _parallel(rng, x, dy, limits):
    """dy along x: the gradient's two terms cancel."""
    return x, x + dy * 1e-3


def _one_dominant(rng, x, dy, limits):
    """Every addition rounds against the first element."""
    x = np.abs(x) * np.sqrt(float(limits.eps))
    x[:, :1] = 1 + rng.random((len(x), 1)) * 1e-2
    return x, dy


def _constant(rng, x, dy, limits):
    """Every addition rounds the same way."""
    return np.broadcast_to(x[:, :1], x.shape), np.broadcast_to(dy[:, :1], x.shape)


def _huge(rng, x, dy, limits):
    return rng.uniform(-1, 1, x.shape) * float(limits.max), dy


def _tiny(rng, x, dy, limits):
    return x * float(limits.smallest_normal) ** 0.55, dy


def _subnormal(rng, x, dy, limits):
    return np.round(x * 5) * float(limits.smallest_subnormal), dy * float(limits.smallest_normal)


def _any_magnitude(rng, x, dy, limits):
    """Rows of x and of dy at independent exponents from the whole range."""
    low, high = limits.minexp - limits.nmant, limits.maxexp - 3
    return (np.ldexp(rows.clip(-4, 4), rng.integers(low, high, (len(x), 1))) for rows in (x, dy))


def _not_finite(rng, x, dy, limits):
    for start, value in enumerate([np.nan, np.inf, -np.inf]):
        x[start::5, rng.integers(x.shape[1])] = value
    return x, dy


# Float32 holds the squares of these, so a plain chain of operators can be right on them.
MODERATE = {
    "ordinary": _ordinary,
    "zero rows": _zero_rows,
    "around the clamp": _around_the_clamp,
    "parallel": _parallel,
    "one dominant": _one_dominant,
    "constant": _constant,
}
KINDS = MODERATE | {
    "huge": _huge,
    "tiny": _tiny,
    "subnormal": _subnormal,
    "any magnitude": _any_magnitude,
    "not finite": _not_finite,
}


def make(case, kind="ordinary"):
    """dy, x and the scale (or None), in the case's type and shape."""
    rng = case.generator(kind)
    outer, length, inner = case.extents
    normal = rng.standard_normal((2, outer * inner, length))
    x, dy = (
        rows.reshape(outer, inner, length)
        .transpose(0, 2, 1)
        .reshape(case.shape)
        .astype(case.dtype, order="C")
        for rows in KINDS[kind](rng, *normal, ml_dtypes.finfo(case.dtype))
    )
    if case.scale is None:
        return dy, x, None
    scale = rng.uniform(0.5, 20, case.scale_shape) * rng.choice([-1, 1], case.scale_shape)
    return dy, x, scale.astype(case.dtype)
