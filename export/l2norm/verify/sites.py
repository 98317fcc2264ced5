"""Each normalisation on its own, on rows of every size.

A model's inputs cannot make a row deep inside it tiny, so its outputs hide a wrong epsilon.
"""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm import reference, spec
from l2norm.graph import Site, add_functions, node_attributes, our_nodes
from l2norm.verify.backends import Backend
from l2norm.verify.files import Runnable
from l2norm.verify.measure import relative_error
from l2norm.verify.results import Check

ROW_LENGTH = 24
# Powers of ten at which the fallback's float32 squares stay in range.
_FALLBACK_DECADES = range(-15, 16)


def forward_nodes(model: ir.Model) -> dict[ir.Node, Site]:
    forward = (spec.FORWARD, spec.SCALED_FORWARD)
    return {node: Site.of(node) for node in our_nodes(model) if node.op_type in forward}


def distinct(sites: list[Site]) -> list[Site]:
    """One site for each type and set of epsilons."""
    return list({(site.dtype, site.attributes.epsilons): site for site in sites}.values())


def probe_rows(site: Site, decades: range = _FALLBACK_DECADES) -> np.ndarray:
    """A zero row, and one for each power of ten that the site's type can hold."""
    info = ml_dtypes.finfo(dtype_of(site))
    sizes = [10.0**decade for decade in decades]
    sizes = [0, *(s for s in sizes if float(info.smallest_subnormal) <= s <= float(info.max))]
    row = np.random.default_rng(0).uniform(-1, 1, ROW_LENGTH)
    return np.outer(sizes, row).astype(info.dtype)


def error_on_rows(y: np.ndarray, x: np.ndarray, site: Site) -> float:
    floor = float(ml_dtypes.finfo(x.dtype).smallest_normal)
    return relative_error(y, reference.forward(x, on_last_axis(site)), floor, axis=-1)


def limit(site: Site) -> float:
    return max(2 * float(ml_dtypes.finfo(dtype_of(site)).eps), 2e-6)


class Probe:
    """One site as a model of its own, with rows of every size for it."""

    def __init__(self, site: Site, model: ir.Model, scratch: Path) -> None:
        self._site, self._x = site, probe_rows(site)
        self._file = Runnable.write(_alone(site, model, self._x.shape), scratch)

    def check(self, name: str, backend: Backend) -> Check:
        ((y,),) = self._file.run(backend, [{"x": self._x}])[0].values()
        case = f"zero to large rows, {self._site.dtype}, {self._site.epsilons}"
        error = error_on_rows(y, self._x, self._site)
        return Check(name, case, error, limit(self._site))


def _alone(site: Site, source: ir.Model, shape: tuple[int, ...]) -> ir.Model:
    """A model of this one node on the last axis, with the fallback that `source` carries."""
    dtype = ir.DataType.from_numpy(dtype_of(site))
    x, y = (ir.val(name, dtype, shape) for name in "xy")
    attributes = node_attributes(on_last_axis(site), dtype)
    node = ir.node(spec.FORWARD, [x], attributes, domain=spec.DOMAIN, outputs=[y])
    opsets = {"": source.opset_imports[""], spec.DOMAIN: spec.VERSION}
    graph = ir.Graph([x], [y], nodes=[node], opset_imports=opsets, name="site")
    model = ir.Model(graph, ir_version=source.ir_version)
    add_functions(model)
    model.functions.update(
        {k: source.functions[k] for k in model.functions if k in source.functions}
    )
    return model


def on_last_axis(site: Site) -> spec.Attributes:
    return replace(site.attributes, axes=(-1,))


def dtype_of(site: Site) -> np.dtype:
    return np.dtype(site.dtype if site.dtype in spec.TYPES else "float32")
