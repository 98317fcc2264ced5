"""The op as a module."""

from torch import Tensor, nn

from l2norm.torch.functional import Dims, normalize


class L2Normalization(nn.Module):
    """`normalize` with fixed arguments.

    `scale` is learned if it is an `nn.Parameter`, and a buffer if it is any other tensor.
    """

    def __init__(
        self,
        dim: Dims = 1,
        eps: float = 1e-12,
        *,
        sum_epsilon: float = 0.0,
        norm_epsilon: float = 0.0,
        scale: Tensor | float | None = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.eps = eps
        self.sum_epsilon = sum_epsilon
        self.norm_epsilon = norm_epsilon
        is_buffer = isinstance(scale, Tensor) and not isinstance(scale, nn.Parameter)
        self.scale = nn.Buffer(scale) if is_buffer else scale  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return normalize(
            input,
            dim=self.dim,
            eps=self.eps,
            sum_epsilon=self.sum_epsilon,
            norm_epsilon=self.norm_epsilon,
            scale=self.scale,
        )

    def extra_repr(self) -> str:
        names = "dim", "eps", "sum_epsilon", "norm_epsilon"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
