"""`l2norm.torch.normalize`, eager and compiled, and the formula that other devices get."""

from unittest import mock

import numpy as np

from runtime_tests.parity.backends import Backend


def to_tensor(array):
    import torch

    if array is None:
        return None
    bits = torch.tensor(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def to_array(tensor, dtype):
    import torch

    if tensor is None:
        return None
    integers = getattr(torch, f"int{8 * tensor.itemsize}")
    return np.asarray(tensor.detach().cpu().view(integers)).view(dtype)


def normalizer(case):
    """The case as a user would write it."""
    from l2norm.torch import normalize

    sum_epsilon, eps, norm_epsilon = case.attributes.epsilons
    axes = case.axes

    def call(x, scale=None):
        return normalize(
            x, dim=axes, eps=eps, sum_epsilon=sum_epsilon, norm_epsilon=norm_epsilon, scale=scale
        )

    return call


class Eager(Backend):
    name = "PyTorch op"
    device = "cpu"

    def function(self, case):
        return normalizer(case)

    def tensors(self, *arrays):
        return [to_tensor(array).to(self.device) for array in arrays if array is not None]

    def leaves(self, *arrays):
        return [tensor.requires_grad_() for tensor in self.tensors(*arrays)]

    def forward(self, case):
        function = self.function(case)
        return lambda x, scale: to_array(function(*self.leaves(x, scale)), case.dtype)

    def gradient(self, case):
        function = self.function(case)

        def run(dy, x, scale):
            leaves = self.leaves(x, scale)
            function(*leaves).backward(*self.tensors(dy))
            dx, dscale, *_ = [to_array(leaf.grad, case.dtype) for leaf in leaves] + [None]
            return dx, dscale

        return run


class Compiled(Eager):
    name = "PyTorch op, compiled"
    case_count = 3

    def function(self, case):
        import torch

        torch.compiler.reset()
        return torch.compile(normalizer(case), fullgraph=True, dynamic=False)


def _without_kernel(run):
    return mock.patch("l2norm.torch.kernels._has_kernel", mock.Mock(return_value=False))(run)


class Formula(Eager):
    name = "PyTorch op, device with no kernel"
    is_kernel = False
    case_count = 18

    def forward(self, case):
        return _without_kernel(super().forward(case))

    def gradient(self, case):
        return _without_kernel(super().gradient(case))


BACKENDS = [Eager(), Compiled(), Formula()]
