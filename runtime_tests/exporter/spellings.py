"""How models write L2 normalisation in PyTorch, what is awkward, and what only resembles it."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cosine_similarity, linear, normalize

from runtime_tests.exporter.modules import Function, norm, squares

ROWS, TOKENS, HEADS, MAPS = (3, 16), (3, 5, 16), (3, 2, 5, 8), (3, 8, 4, 5)


class Spelling(NamedTuple):
    model: nn.Module
    shape: tuple[int, ...]
    epsilons: dict[str, float]
    axes: tuple[int, ...] = (-1,)
    sites: int = 1


def _in_place(x):
    y = x + 1.0
    y /= norm(y)
    return y


def _ssd(x, weight):
    y = torch.div(x, squares(x, 1).sqrt() + 1e-10)
    return weight.unsqueeze(0).unsqueeze(2).unsqueeze(3).expand_as(y) * y


def _between_casts(x):
    y = x.half().float()
    return (y * torch.rsqrt(squares(y) + 1e-6)).half().float()


def _tensorflow(x):
    return x * torch.rsqrt(torch.maximum(x.square().sum(-1, keepdim=True), torch.tensor(1e-12)))


_CLAMP = {"min_norm": 1e-12}
SPELLINGS = {
    "normalize_last": Spelling(Function(lambda x: normalize(x, dim=-1)), ROWS, _CLAMP),
    "normalize_heads": Spelling(Function(lambda x: normalize(x, dim=-1)), HEADS, _CLAMP),
    "normalize_channels": Spelling(Function(normalize), MAPS, _CLAMP, (1,)),
    "normalize_two_axes": Spelling(
        Function(lambda x: normalize(x, dim=(-2, -1))), MAPS, _CLAMP, (-2, -1)
    ),
    "netvlad": Spelling(
        Function(lambda x: normalize(normalize(x, dim=2).flatten(1))), TOKENS, _CLAMP, sites=2
    ),
    "maximum": Spelling(
        Function(lambda x: x / torch.maximum(norm(x), torch.tensor(1e-8))), ROWS, {"min_norm": 1e-8}
    ),
    "scale_over_norm": Spelling(
        Function(lambda x: x * (8**0.5 / norm(x).clamp_min(1.19e-7))), HEADS, {"min_norm": 1.19e-7}
    ),
    "wan": Spelling(
        Function(lambda x, gain: normalize(x) * 8**0.5 * gain + 0.0, (8, 1, 1, 1)),
        (3, 8, 2, 4, 5),
        _CLAMP,
        (1,),
    ),
    "torchvision_ssd": Spelling(
        Function(lambda x, gain: gain.view(1, -1, 1, 1) * normalize(x), (8,)), MAPS, _CLAMP, (1,)
    ),
    "cosine_similarity": Spelling(
        Function(lambda x: cosine_similarity(x, x.flip(-1) + 1, dim=-1)),
        ROWS,
        {"min_norm": 1e-8},
    ),
    "divide": Spelling(Function(lambda x: x / x.norm(p=2, dim=-1, keepdim=True)), ROWS, {}),
    "divide_in_place": Spelling(Function(_in_place), ROWS, {}),
    "frobenius": Spelling(Function(lambda x: x / norm(x)), TOKENS, {}),
    "power_of_a_half": Spelling(Function(lambda x: x / squares(x) ** 0.5), ROWS, {}),
    "unsqueezed_norm": Spelling(
        Function(lambda x: x.div(torch.norm(x, p=2, dim=1).unsqueeze(1))), MAPS, {}, (1,)
    ),
    "reciprocal": Spelling(Function(lambda x: x * (1.0 / norm(x))), ROWS, {}),
    "added_to_norm": Spelling(
        Function(lambda x: x / (torch.linalg.norm(x, dim=-1, keepdim=True) + 1e-6)),
        TOKENS,
        {"norm_epsilon": 1e-6},
    ),
    "added_and_expanded": Spelling(
        Function(lambda x: x / (norm(x, 1) + 1e-6).expand_as(x)), MAPS, {"norm_epsilon": 1e-6}, (1,)
    ),
    "ssd": Spelling(Function(_ssd, (8,)), MAPS, {"norm_epsilon": 1e-10}, (1,)),
    "rsqrt": Spelling(
        Function(lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)),
        HEADS,
        {"sum_epsilon": 1e-6},
    ),
    "between_casts": Spelling(Function(_between_casts), TOKENS, {"sum_epsilon": 1e-6}),
    "added_to_sum": Spelling(
        Function(lambda x: x / torch.sqrt(x.square().sum(1, keepdim=True) + 1e-10)),
        MAPS,
        {"sum_epsilon": 1e-10},
        (1,),
    ),
    "tensorflow": Spelling(Function(_tensorflow), ROWS, {"min_norm": 1e-6}),
}


def _shared_norm(x):
    shared = norm(x).clamp_min(1e-12)
    return x / shared + x.flip(-1) / shared


def _in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda t: normalize(t, dim=-1), lambda t: t * 2.0, (x,))


def _cosine_head(x, weight):
    return linear(normalize(x), normalize(weight))


def _mixed_precision(x):
    return (x.half() / norm(x.half().float()).clamp_min(1e-4).half()).float()


# Real normalisations, to be fused correctly or refused with a reason.
TRAPS = {
    "two_epsilons": (Function(lambda x: x / ((squares(x) + 0.1).sqrt() + 0.1)), ROWS),
    "norm_is_an_output": (Function(lambda x: (x / (length := norm(x)), length)), ROWS),
    "shared_norm": (Function(_shared_norm), ROWS),
    "same_input_twice": (Function(lambda x: normalize(x) + normalize(x, eps=0.5)), ROWS),
    "small_weight": (Function(_cosine_head, (10, 16)), ROWS),
    "large_weight": (Function(_cosine_head, (1000, 16)), ROWS),
    "weight_norm": (
        nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 4, 3), dim=2).eval(),
        TOKENS,
    ),
    "all_axes": (Function(lambda x: x / x.norm()), ROWS),
    "non_adjacent_axes": (Function(lambda x: normalize(x, dim=(1, 3))), MAPS),
    "learned_epsilon": (Function(lambda x, epsilon: x / (norm(x) + epsilon), (1,)), ROWS),
    "tiny_added_epsilon": (Function(lambda x: x / (norm(x) + 1e-12)), ROWS),
    "mixed_precision": (Function(_mixed_precision), ROWS),
    "where_guard": (Function(lambda x: x / torch.where(norm(x) == 0, 1.0, norm(x))), ROWS),
    "in_a_branch": (Function(_in_a_branch), ROWS),
    "detached_norm": (Function(lambda x: x / norm(x).detach()), ROWS),
}


def _global_response_norm(x):
    return x * (norm(x, (1, 2)) / (norm(x, (1, 2)).mean(-1, keepdim=True) + 1e-6))


NEAR_MISSES = {
    "l1": (Function(lambda x: normalize(x, p=1)), ROWS),
    "l_infinity": (Function(lambda x: normalize(x, p=float("inf"))), ROWS),
    "rms_norm": (
        Function(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        TOKENS,
    ),
    "other_tensor": (Function(lambda x: x / norm(x + 1.0)), ROWS),
    "no_root": (Function(lambda x: x / (squares(x) + 1e-6)), ROWS),
    "upside_down": (Function(lambda x: norm(x) / x), ROWS),
    "broadcast_along_the_wrong_axis": (Function(lambda x: x / x.norm(dim=-1)), (4, 4)),
    "clamped_on_both_sides": (Function(lambda x: x / norm(x).clamp(1e-6, 2.0)), ROWS),
    "vector_epsilon": (Function(lambda x, epsilon: x / (norm(x) + epsilon), (16,)), ROWS),
    "growing_expand": (Function(lambda x: x / norm(x).unsqueeze(0).expand(2, -1, -1, 16)), TOKENS),
    "global_response_norm": (Function(_global_response_norm), MAPS),
}
