"""The operator in PyTorch. Importing this registers `torch.ops.l2norm`."""

from l2norm.errors import needs_extra

with needs_extra("torch"):
    from l2norm.torch.functional import normalize
    from l2norm.torch.module import L2Normalization

__all__ = ["L2Normalization", "normalize"]
