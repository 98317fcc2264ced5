"""Layers of text models that PyTorch runs in kernels of their own."""

import pytest
import torch
from torch import nn

from l2norm import L2NormError
from l2norm.training import Trainer
from runtime_tests.training.models import assert_follows
from runtime_tests.training.routes import export_summed


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.EmbeddingBag(6, 3, padding_idx=1)
        self.sum = nn.EmbeddingBag(6, 3, mode="sum", include_last_offset=True)
        self.rows = nn.EmbeddingBag(6, 3)

    def forward(self, ids, offsets):
        with_end = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        y = self.mean(ids, offsets) + self.sum(ids, with_end, ids / 4)
        return (y + self.rows(torch.stack([ids, 5 - ids], 1)).mean(0)).sin()


def test_embedding_bags(tmp_path):
    model, ids = Bags(), torch.tensor([1, 4, 0, 1, 4, 4, 5])
    axes = {"input_0": {0: "ids"}, "input_1": {0: "bags"}}
    export_summed(model, (ids[:5], torch.tensor([0, 2, 3])), tmp_path, dynamic_axes=axes)
    trainer = Trainer(tmp_path)
    for offsets in [0], [0, 1, 1, 5, 7]:  # The second has empty bags, and one of padding alone.
        assert_follows(trainer, model, ids, torch.tensor(offsets))
    for offsets in [1, 2], [0, 3, 2], [0, 8]:
        with pytest.raises(L2NormError, match="a bag's offsets"):
            trainer.step(ids, offsets)


class OnFrozenEncoder(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()

    def forward(self, x, is_padding):
        return super().forward(self.encoder(x, src_key_padding_mask=is_padding)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_in_evaluation_mode_with_a_padding_mask(tmp_path):
    model, x = OnFrozenEncoder(), torch.randn(3, 5, 4)
    is_padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    export_summed(model, (x, is_padding), tmp_path)
    assert torch.backends.mha.get_fastpath_enabled()
    assert_follows(Trainer(tmp_path), model, x[1:], is_padding[1:])
