"""Models, batches and losses for the training step's benchmark. All weights are random."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.arcface import CosineHead, arcface_loss

CLASSES = 100


class Task(NamedTuple):
    model: nn.Module
    x: Tensor
    labels: Tensor
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Gate(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input * super().forward(input)


class Encoder(nn.Module):
    def __init__(self, words: int, length: int, width: int, depth: int, **options: Any) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        layer = partial(nn.TransformerEncoderLayer, width, width // 32, 4 * width, batch_first=True)
        self.layers = nn.Sequential(*(layer(**options) for _ in range(depth)))
        self.head = CosineHead(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return 16 * self.head(self.layers(self.words(tokens) + self.positions).mean(1))


class SentenceClassifier(nn.Module):
    """A cosine head on the mean of a BERT's tokens. Token 0 is padding."""

    def __init__(self, bert: nn.Module, width: int) -> None:
        super().__init__()
        self.bert, self.head = bert, CosineHead(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).long()
        states = self.bert(input_ids=tokens, attention_mask=mask).last_hidden_state
        return 16 * self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class LowRankAdapter(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


def _convolution(ins: int, outs: int, taps: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(ins, outs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outs))


def _classifier(layers: list[nn.Module], width: int, *batch: int) -> Task:
    pool = nn.AdaptiveAvgPool2d(1) if len(batch) == 4 else nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, pool, nn.Flatten(), CosineHead(width, CLASSES))
    return Task(model, torch.randn(batch), torch.randint(CLASSES, batch[:1]))


def cosine_head(batch: int, size: int, classes: int) -> Task:
    x, labels = torch.randn(batch, size), torch.randint(classes, (batch,))
    return Task(CosineHead(size, classes), x, labels, arcface_loss)


def resnet(batch: int, side: int, bottleneck: bool = False) -> Task:
    """ResNet-18, or ResNet-26 with its bottleneck blocks."""
    layers, ins = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for block, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride, outs = 2 if block in (2, 4, 6) else 1, 4 * width if bottleneck else width
        if bottleneck:
            body = [_convolution(ins, width, 1), nn.ReLU(), _convolution(width, width, 3, stride)]
        else:
            body = [_convolution(ins, width, 3, stride)]
        body += [nn.ReLU(), _convolution(width, outs, 1 if bottleneck else 3)]
        shortcut = None if ins == outs else _convolution(ins, outs, 1, stride)
        layers += [Residual(*body, shortcut=shortcut), nn.ReLU()]
        ins = outs
    return _classifier(layers, ins, batch, 3, side, side)


def mobilenet(batch: int, side: int) -> Task:
    """MobileNetV2."""
    layers, ins = [_convolution(3, 32, 3, 2), nn.ReLU6()], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = ins if outs == 16 else 6 * ins
            body = [] if wide == ins else [_convolution(ins, wide, 1), nn.ReLU6()]
            body += [_convolution(wide, wide, 3, stride, wide), nn.ReLU6()]
            body += [_convolution(wide, outs, 1)]
            layers += [Residual(*body)] if ins == outs else body
            ins = outs
    layers += [_convolution(ins, 1280, 1), nn.ReLU6()]
    return _classifier(layers, 1280, batch, 3, side, side)


def gated_depthwise(batch: int, side: int) -> Task:
    """EfficientNet's block: 5x5 depthwise filters, SiLU, and squeeze and excitation."""
    layers, ins = [_convolution(3, 24, 3, 2), nn.SiLU()], 24
    for outs, stride in (24, 1), (40, 2), (40, 1), (80, 2), (80, 1), (112, 2):
        wide = 4 * ins
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, ins // 4, 1), nn.SiLU()
        body = [_convolution(ins, wide, 1), nn.SiLU(), _convolution(wide, wide, 5, stride, wide)]
        body += [nn.SiLU(), Gate(*squeeze, nn.Conv2d(ins // 4, wide, 1), nn.Sigmoid())]
        body += [_convolution(wide, outs, 1)]
        layers += [Residual(*body)] if ins == outs else body
        ins = outs
    return _classifier(layers, ins, batch, 3, side, side)


def plain_convolutions(batch: int, side: int) -> Task:
    """As in VGG: biases and max pooling, with no batch normalisation."""
    layers: list[nn.Module] = []
    for ins, outs in (3, 32), (32, 64), (64, 128):
        layers += [nn.Conv2d(ins, outs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outs, outs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return _classifier(layers, 128, batch, 3, side, side)


def audio(batch: int, length: int) -> Task:
    layers: list[nn.Module] = []
    for ins, outs, taps, gap in (40, 128, 5, 1), (128, 128, 3, 2), (128, 128, 3, 3):
        layers += [nn.Conv1d(ins, outs, taps, dilation=gap), nn.ReLU(), nn.BatchNorm1d(outs)]
    return _classifier(layers, 128, batch, 40, length)


def transformer(batch: int, words: int, length: int, *sizes: int, **options: Any) -> Task:
    tokens, labels = torch.randint(words, (batch, length)), torch.randint(CLASSES, (batch,))
    return Task(Encoder(words, length, *sizes, **options), tokens, labels)


def minilm(batch: int, length: int, depth: int = 6, has_lora: bool = False) -> Task:
    """The frozen architecture of all-MiniLM-L6-v2. LoRA adapts its queries and values."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    bert = BertModel(BertConfig.from_dict({"num_hidden_layers": depth, **sizes}))
    bert.requires_grad_(False).eval()
    for layer in bert.encoder.layer if has_lora else ():
        attention = layer.attention.self
        attention.query, attention.value = map(LowRankAdapter, (attention.query, attention.value))
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    tokens = torch.randint(1, 30_000, (batch, length)) * (torch.arange(length) < lengths)
    return Task(SentenceClassifier(bert, 384), tokens, torch.randint(CLASSES, (batch,)))


def frozen(build: Callable[..., Task], *sizes: int, **options: Any) -> Task:
    """Only the cosine head is trained."""
    task = build(*sizes, **options)
    for layer in task.model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        task.model(task.x)  # With their first statistics, deep activations would vanish.
    task.model.requires_grad_(False).eval()
    for layer in task.model.modules():
        if isinstance(layer, CosineHead):
            layer.requires_grad_(True)
    return task


GROUPS: dict[str, dict[str, Callable[[], Task]]] = {
    "tuned": {
        "Cosine head, 64 x 512 x 10,000": partial(cosine_head, 64, 512, 10_000),
        "Head on ResNet-18, 4 x 224²": partial(frozen, resnet, 4, 224),
        "Head on MobileNetV2, 4 x 224²": partial(frozen, mobilenet, 4, 224),
        "Head on MiniLM, 16 x 32 tokens": partial(minilm, 16, 32),
    },
    # These were timed only after the step was tuned.
    "held out": {
        "Cosine head, 32 x 384 x 1,000": partial(cosine_head, 32, 384, 1000),
        "Cosine head, 1 x 384 x 10,000": partial(cosine_head, 1, 384, 10_000),
        "Head on ResNet-26, 6 x 112²": partial(frozen, resnet, 6, 112, bottleneck=True),
        "Head on gated 5x5 depthwise, 12 x 80²": partial(frozen, gated_depthwise, 12, 80),
        "Head on dilated 1-D, 16 x 200": partial(frozen, audio, 16, 200),
        "Head on 3-layer MiniLM, 4 x 128 tokens": partial(minilm, 4, 128, depth=3),
    },
    "adapters": {"MiniLM with LoRA, 16 x 32 tokens": partial(minilm, 16, 32, has_lora=True)},
    "whole": {
        "Whole ResNet-18, 16 x 64²": partial(resnet, 16, 64),
        "Whole MobileNetV2, 8 x 96²": partial(mobilenet, 8, 96),
        "Whole plain convolutions, 32 x 32²": partial(plain_convolutions, 32, 32),
        "Whole transformer, 4 x 128 wide, 16 x 64 tokens": partial(
            transformer, 16, 5000, 64, 128, 4, dropout=0.0, activation="gelu"
        ),
        "Whole transformer with dropout, 3 x 256 wide, 8 x 128 tokens": partial(
            transformer, 8, 8000, 128, 256, 3, norm_first=True
        ),
    },
}
