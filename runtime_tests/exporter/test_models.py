"""Real architectures, tiny and with random weights, and pretrained MiniLM."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import l2norm
from examples import minilm
from runtime_tests.exporter.modules import assert_matches, fused_nodes, randn, results

TOKENS = torch.randint(3, 99, (2, 8), generator=torch.Generator().manual_seed(1))
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Outputs(nn.Module):
    """A transformers model that returns these fields."""

    def __init__(self, config, *fields):
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.AutoModel.from_config(config)
        self.fields = fields or ("last_hidden_state",)
        self.eval()

    def forward(self, *inputs):
        outputs = self.model(*inputs)
        return tuple(outputs[field] for field in self.fields)


def clip():
    text = {"vocab_size": 100, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config={**TOWER, **text, "pad_token_id": 0},
        vision_config={**TOWER, "image_size": 32, "patch_size": 16},
        projection_dim=16,
    )
    model = Outputs(config, "logits_per_image", "text_embeds", "image_embeds")
    return model, (TOKENS, randn(2, 3, 32, 32))


def swinv2(size=32):
    config = transformers.Swinv2Config(
        image_size=size, patch_size=4, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    return Outputs(config), (randn(2, 3, size, size),)


def swinv2_padded():
    """Padding 10x10 tokens to windows of 4 gives keys that are exactly zero."""
    return swinv2(40)


def qwen3_next():
    config = transformers.Qwen3NextConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        mlp_only_layers=[0, 1],
        layer_types=["linear_attention", "full_attention"],
        use_cache=False,
    )
    return Outputs(config), (TOKENS,)


def convnextv2():
    """Its global response normalisation only resembles ours."""
    config = transformers.ConvNextV2Config(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return Outputs(config), (randn(2, 3, 32, 32),)


SITES = {clip: 2, swinv2: 8, swinv2_padded: 8, qwen3_next: 2, convnextv2: 0}
# PyTorch's TorchScript exporter cannot translate Qwen3-Next.
EXPORTS = [
    (build, dynamo)
    for build in SITES
    for dynamo in (True, False)
    if dynamo or build is not qwen3_next
]


@pytest.mark.parametrize(("build", "use_dynamo"), EXPORTS)
def test_sites_and_results(build, use_dynamo, path):
    model, inputs = build()
    report = l2norm.export(model, inputs, path, dynamo=use_dynamo)
    assert len(report.sites) == len(fused_nodes(path)) == SITES[build]
    assert_matches(path, model, *inputs, tolerance=2e-5)


def test_padded_swinv2_is_finite_in_float16(path, dynamo):
    model, (pixels,) = swinv2_padded()
    expected = model.half().float()(pixels.half().float())[0].detach()
    l2norm.export(model.half(), (pixels.half(),), path, dynamo=dynamo)
    for (actual,) in results(path, pixels.half()):
        np.testing.assert_allclose(actual, expected, atol=2e-2)


def test_minilm_at_two_batch_sizes_and_lengths(path):
    model = minilm.Embedder()
    (site,) = minilm.export(model, path).sites
    assert site.attributes.min_norm == pytest.approx(1e-12, abs=0)
    for sentences in (["Short."], ["One", "A second sentence that is a good deal longer", "Three"]):
        assert_matches(path, model, *model.tokenize(sentences).values(), tolerance=1e-5)
