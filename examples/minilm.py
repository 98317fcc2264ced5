"""Export pretrained MiniLM with its normalisation as one node, then run and time it.

Needs `pip install sentence-transformers`, and downloads the model (90 MB).
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sentence_transformers import SentenceTransformer

import l2norm
from l2norm.bench.timing import time_interleaved

SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping.", "Interest rates rose again."]


class Embedder(torch.nn.Module):
    """Token ids to unit-length sentence embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        self.eval()

    def tokenize(self, sentences: list[str]) -> dict[str, torch.Tensor]:
        tokens = self.model.tokenizer(sentences, padding=True, return_tensors="pt")
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        return self.model(features)["sentence_embedding"]


def export(model: Embedder, path: Path) -> l2norm.Report:
    tokens = model.tokenize(SENTENCES)
    same = torch.export.Dim.AUTO
    return l2norm.export(
        model,
        tuple(tokens.values()),
        path,
        dynamic_shapes=({0: "batch", 1: "tokens"}, {0: same, 1: same}),
        output_names=["embedding"],
    )


def compare(folder: Path) -> None:
    model = Embedder()
    tokens = model.tokenize(SENTENCES)
    expected = model(**tokens).detach().numpy()
    path = folder / "minilm.onnx"
    print(export(model, path))
    sessions = {
        "with the kernel": l2norm.ort.session(path),
        "without the library": onnxruntime.InferenceSession(path),
    }
    feeds = {name: tensor.numpy() for name, tensor in tokens.items()}
    calls = {name: partial(session.run, None, feeds) for name, session in sessions.items()}
    for name, timing in time_interleaved(calls).items():
        error = np.abs(calls[name]()[0] - expected).max()
        print(f"{name}: error against PyTorch {error:.1e}, {timing.median * 1e3:.2f} ms")

    (embeddings,) = calls["with the kernel"]()
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    # The sessions end before the folder does: Windows cannot delete weights that are mapped.
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name))
