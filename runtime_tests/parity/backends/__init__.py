"""One module per family of back ends, each with a list `BACKENDS`.

A module imports its framework inside its methods, since not every environment has it.
"""

import importlib
import pkgutil

from l2norm import spec


class Backend:
    name = ""
    # Kernels are held to the contract on every kind of value; the rest to the fallback's promise.
    is_kernel = True
    types = tuple(spec.TYPES)
    directions = ("forward", "gradient")
    # Cases per type, for a back end that is slow to prepare one. None runs the whole table.
    case_count = None
    # Names of the pytest markers of its cells.
    markers = ()

    def unavailable(self):
        """Why it cannot run here, or None. Only cells marked `gpu` may skip for that reason."""

    def covers(self, case):
        """False for a case that a peer cannot express. Our own back ends cover every case."""
        return True

    def forward(self, case):
        """A function (x, scale) -> y on NumPy arrays. `scale` is None if the case has none."""
        raise NotImplementedError

    def gradient(self, case):
        """A function (dy, x, scale) -> (dx, dscale). `dscale` is None if `scale` is."""
        raise NotImplementedError

    def cosine(self, pair):
        """A function (a, b) -> c, if "cosine" is among its directions."""
        raise NotImplementedError

    def pairwise(self, pair):
        """The same for all pairs. The case names its operator."""
        return self.cosine(pair)


def discover():
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    return [backend for name in names for backend in importlib.import_module(name).BACKENDS]
