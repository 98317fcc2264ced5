"""Finds weights that share memory, which a graph cannot. One tensor under two names is fine."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from l2norm.errors import L2NormError


def refuse_shared_memory(weights: Mapping[str, Tensor], changing: Collection[str]) -> None:
    neighbours = defaultdict(list)
    for name, weight in weights.items():
        if not weight.is_sparse and weight.data_ptr():
            neighbours[weight.untyped_storage().data_ptr()].append((name, _addresses(weight)))
    for group in neighbours.values():
        for (name, array), (other, second) in itertools.combinations(group, 2):
            if (name in changing or other in changing) and np.shares_memory(array, second):
                raise L2NormError(
                    f"{name!r} and {other!r} share their memory, and a step would update them "
                    "apart: keep one of them, and take its view in forward"
                )


def _addresses(weight: Tensor) -> np.ndarray:
    """An array over the same addresses, for any type and device. It must never be read."""
    interface = {
        "version": 3,
        "data": (weight.data_ptr(), True),
        "typestr": f"|V{weight.itemsize}",
        "shape": tuple(weight.shape),
        "strides": tuple(stride * weight.itemsize for stride in weight.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
