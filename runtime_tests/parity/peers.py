"""What users run today, for the printed matrix only: nothing is promised of these."""

import numpy as np

from l2norm.bench import models
from runtime_tests.parity.backends import Backend
from runtime_tests.parity.backends.onnx_file import OnnxRuntime


class PyTorch(Backend):
    name = "peer: F.normalize"
    is_kernel = False

    def covers(self, case):
        return case.scale is None and case.form in ("min_norm", "wide_min_norm")

    def _apply(self, case, x):
        from torch.nn.functional import normalize

        return normalize(x, dim=case.axes, eps=case.attributes.min_norm)

    def forward(self, case):
        from runtime_tests.parity.backends.pytorch import to_array, to_tensor

        return lambda x, _: to_array(self._apply(case, to_tensor(x)), x.dtype)

    def gradient(self, case):
        from runtime_tests.parity.backends.pytorch import to_array, to_tensor

        def run(dy, x, _):
            leaf = to_tensor(x).requires_grad_()
            self._apply(case, leaf).backward(to_tensor(dy))
            return to_array(leaf.grad, x.dtype), None

        return run


class PyTorchCosine(Backend):
    name = "peer: F.cosine_similarity"
    is_kernel = False
    directions = ("cosine",)

    def covers(self, pair):
        return len(pair.axes) == 1 and "min_norm" in pair.form and not pair.min_product

    def cosine(self, pair):
        from torch import cosine_similarity

        from runtime_tests.parity.backends.pytorch import to_array, to_tensor

        def run(a, b):
            c = cosine_similarity(to_tensor(a), to_tensor(b), *pair.axes, pair.attributes.min_norm)
            return to_array(c, a.dtype).reshape(pair.result_shape)

        return run


class PyTorchAllPairs(Backend):
    name = "peer: F.normalize(a) @ F.normalize(b).mT"
    is_kernel = False
    directions = ("pairwise",)
    covers = PyTorchCosine.covers

    def cosine(self, pair):
        from torch.nn.functional import normalize

        from runtime_tests.parity.backends.pytorch import to_array, to_tensor

        def run(a, b):
            u, v = (normalize(to_tensor(x), dim=-1, eps=pair.attributes.min_norm) for x in (a, b))
            return to_array(u @ v.mT, a.dtype)

        return run


class StandardOps(Backend):
    is_kernel = False
    types = ("float32", "float16", "float64")  # neither loads in bfloat16
    directions = ("forward",)

    def __init__(self, name, covers, build):
        self.name, self.covers, self.build = f"peer: {name}", covers, build

    def forward(self, case):
        model = self.build(np.empty(case.shape, case.dtype), case)
        run = OnnxRuntime(is_kernel=False).load(model, case)
        return lambda x, _: run({"X": x})[0]


PEERS = [
    PyTorch(),
    PyTorchCosine(),
    PyTorchAllPairs(),
    StandardOps(
        "the stock export",
        PyTorch().covers,
        lambda x, case: models.exported_chain(x, case.attributes),
    ),
    StandardOps(
        "LpNormalization",
        lambda case: case.scale is None and case.form == "none" and len(case.axes) == 1,
        lambda x, case: models.lp_normalization(x, case.axes[0]),
    ),
]
