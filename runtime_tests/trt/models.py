"""Small models on which the routes into TensorRT differ: (module, input shapes) by name."""

import functools
import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional

import l2norm


class Normalize(nn.Module):
    def __init__(self, dim, scale_shape=None):
        super().__init__()
        self.dim = dim
        self.scale = scale_shape and nn.Parameter(torch.rand(scale_shape) + 1)

    def forward(self, x):
        y = functional.normalize(x, dim=self.dim)
        return y if self.scale is None else y * self.scale


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        scores = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).transpose(-2, -1)
        return self.out(((scores * 10).softmax(-1) @ v).transpose(1, 2).flatten(2))


class NetVlad(nn.Module):
    def __init__(self):
        super().__init__()
        self.assign, self.centres = nn.Conv2d(128, 64, 1), nn.Parameter(torch.rand(64, 128))

    def forward(self, x):
        x = functional.normalize(x, dim=1)
        weights = self.assign(x).flatten(2).softmax(1)
        residuals = (
            weights @ x.flatten(2).transpose(-2, -1) - weights.sum(-1, keepdim=True) * self.centres
        )
        return functional.normalize(functional.normalize(residuals, dim=2).flatten(1), dim=1)


class Cosine(nn.Module):
    def forward(self, a, b):
        return functional.cosine_similarity(a, b, dim=-1)


class AllPairs(nn.Module):
    def forward(self, a, b):
        return functional.normalize(a) @ functional.normalize(b).T


class CosineHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.centres = nn.Linear(64, 128), nn.Parameter(torch.rand(100, 128))

    def forward(self, x):
        return functional.normalize(self.embed(x)) @ functional.normalize(self.centres).T


def _conv():
    return nn.Conv2d(32, 32, 3, padding=1)


def _vae_block():
    return [Normalize(1, (32, 1, 1)), nn.SiLU(), _conv()]


_IMAGE = (2, 32, 16, 16)
MODELS = {
    "rows alone": lambda: (Normalize(-1), [(64, 384)]),
    "channels alone": lambda: (Normalize(1), [_IMAGE]),
    "between convolutions": lambda: (
        nn.Sequential(_conv(), Normalize(1, (1, 32, 1, 1)), _conv()),
        [_IMAGE],
    ),
    "descriptor head": lambda: (nn.Sequential(_conv(), nn.ReLU(), _conv(), Normalize(1)), [_IMAGE]),
    "VAE block": lambda: (nn.Sequential(*_vae_block(), *_vae_block()), [_IMAGE]),
    "attention": lambda: (Attention(), [(2, 64, 64)]),
    "attention, then one long row": lambda: (
        nn.Sequential(Attention(), nn.Flatten(), Normalize(1)),
        [(2, 512, 64)],
    ),
    "NetVLAD": lambda: (NetVlad(), [(2, 128, 16, 16)]),
    "cosine": lambda: (Cosine(), [(64, 384)] * 2),
    "all pairs": lambda: (AllPairs(), [(8, 384), (100, 384)]),
    "cosine head": lambda: (CosineHead(), [(8, 64)]),
}


@functools.cache
def _exports(name, type_name):
    (module, shapes), dtype = MODELS[name](), getattr(torch, type_name)
    inputs = tuple(torch.rand(shape, dtype=dtype) for shape in shapes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.to(dtype).eval(), inputs, file := io.BytesIO(), dynamo=False)
    stock = onnx.load_from_string(file.getvalue())
    fused, report = l2norm.fuse(stock)
    assert report.sites
    return stock, fused


def export(name, type_name="float16"):
    """Writes stock.onnx and fused.onnx."""
    for model, path in zip(_exports(name, type_name), ("stock.onnx", "fused.onnx"), strict=True):
        onnx.save(model, path)
    return "fused.onnx"
