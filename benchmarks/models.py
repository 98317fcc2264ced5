"""Whole models for the benchmarks. MiniLM is pretrained; the others have random weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from l2norm.demo import FEATURE_MAPS, NetVLAD

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


class DescriptorHead(nn.Conv2d):
    """A unit-length descriptor for every pixel, as keypoint networks end."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.normalize(super().forward(input), dim=1)


def descriptors() -> Example:
    return DescriptorHead(64, 128, kernel_size=1).eval(), (torch.randn(1, 64, 240, 320),)


def netvlad() -> Example:
    return NetVLAD(FEATURE_MAPS[1]).eval(), (torch.randn(FEATURE_MAPS),)


def swinv2() -> Example:
    import transformers

    config = transformers.Swinv2Config(image_size=256, window_size=8)
    return transformers.Swinv2Model(config).eval(), (torch.randn(1, 3, 256, 256),)


def minilm() -> Example:
    from examples.minilm import SENTENCES, Embedder

    model = Embedder()
    return model, tuple(model.tokenize(SENTENCES).values())


MODELS: dict[str, Callable[[], Example]] = {
    build.__name__: build for build in (descriptors, netvlad, swinv2, minilm)
}
