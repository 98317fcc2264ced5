"""Whole models for the benchmarks. MiniLM is pretrained; the others have random weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks.files import Example
from l2norm.demo import FEATURE_MAPS, NetVLAD


class DescriptorHead(nn.Conv2d):
    """A unit-length descriptor for every pixel, as keypoint networks end."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.normalize(super().forward(input), dim=1)


def descriptors() -> Example:
    return DescriptorHead(64, 128, kernel_size=1).eval(), (torch.randn(1, 64, 240, 320),)


def _convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.ReLU())


class SuperPoint(nn.Module):
    """The layer sizes of DeTone et al. (2018): a shared encoder, keypoints and descriptors."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in ((1, 64), (64, 64), (64, 128), (128, 128)):
            layers += [_convolution(before, after), _convolution(after, after), nn.MaxPool2d(2)]
        self.encoder = nn.Sequential(*layers[:-1])
        self.keypoints = nn.Sequential(_convolution(128, 256), nn.Conv2d(256, 65, 1))
        self.descriptors = nn.Sequential(_convolution(128, 256), DescriptorHead(256, 256, 1))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.encoder(image)
        return self.keypoints(features).softmax(dim=1), self.descriptors(features)


def superpoint() -> Example:
    return SuperPoint().eval(), (torch.randn(1, 1, 240, 320),)


class CosineResNet(nn.Module):
    """ResNet-18, whose logits are the scaled cosines between its features and 1,000 centres."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        config.layer_type = "basic"
        self.backbone = transformers.ResNetModel(config)
        self.centres = nn.Parameter(torch.randn(1000, 512))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = functional.normalize(self.backbone(image).pooler_output.flatten(1))
        return 30 * functional.linear(features, functional.normalize(self.centres))


def resnet18() -> Example:
    return CosineResNet().eval(), (torch.randn(1, 3, 224, 224),)


class AnomalyMap(nn.Module):
    """Where a student's feature maps depart from its teacher's, summed over three scales."""

    def forward(self, *maps: torch.Tensor) -> torch.Tensor:
        pairs = zip(maps[::2], maps[1::2], strict=True)
        distances = (1 - functional.cosine_similarity(*pair)[:, None] for pair in pairs)
        resized = [functional.interpolate(d, size=256, mode="bilinear") for d in distances]
        return resized[0] + resized[1] + resized[2]


def anomaly_map() -> Example:
    shapes = [(1, 256, 64, 64), (1, 512, 32, 32), (1, 1024, 16, 16)]
    return AnomalyMap().eval(), tuple(torch.randn(shape) for shape in shapes for _ in range(2))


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
# Only `whole_models` times these.
MORE_MODELS = {build.__name__: build for build in (anomaly_map, superpoint, resnet18)}
