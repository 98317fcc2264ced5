"""Search a table of MiniLM embeddings, and time l2norm's export beside the stock one.

python -m examples.search

Needs `pip install sentence-transformers`, and downloads the model (90 MB).
"""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch.nn import functional

import l2norm
from examples.minilm import Embedder
from l2norm.bench.timing import time_interleaved

QUERY = "something cheap to sit on outdoors"
PRODUCTS = [
    " ".join(words)
    for words in itertools.product(
        [
            "budget",
            "luxury",
            "vintage",
            "modern",
            "small",
            "large",
            "folding",
            "handmade",
            "sturdy",
            "light",
        ],
        ["red", "green", "blue", "black", "white", "grey", "yellow", "brown", "pink", "orange"],
        [
            "oak",
            "steel",
            "plastic",
            "glass",
            "leather",
            "bamboo",
            "wool",
            "cotton",
            "marble",
            "wicker",
        ],
        ["chair", "table", "lamp", "shelf", "rug", "mirror", "clock", "basket", "bench", "vase"],
        ["for the garden", "for the office"],
    )
]


class Search(torch.nn.Module):
    """Plain PyTorch: embed a query, and find the rows of the table that are most like it."""

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.embedder = embedder
        self.eval()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, table: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        query = self.embedder(input_ids, attention_mask)
        return tuple(functional.cosine_similarity(query, table).topk(3))


def search(embedder: Embedder, texts: list[str], query: str, folder: Path) -> None:
    print(f"Embedding {len(texts):,} texts")
    table = torch.from_numpy(embedder.model.encode(texts, batch_size=256))
    inputs = {**embedder.tokenize([query]), "table": table}
    # The table is an input with any number of rows, so it can grow without a new export.
    any_size = torch.export.Dim.DYNAMIC
    shapes = ({1: any_size}, {1: any_size}, {0: any_size})
    model, arguments = Search(embedder), tuple(inputs.values())
    stock, fused = folder / "stock.onnx", folder / "fused.onnx"
    torch.onnx.export(model, arguments, stock, dynamic_shapes=shapes, verbose=False)
    print(l2norm.export(model, arguments, fused, dynamic_shapes=shapes))
    sessions = {
        "torch.onnx.export": onnxruntime.InferenceSession(stock),
        "l2norm.export, without the library": onnxruntime.InferenceSession(fused),
        "l2norm.export, with the kernel": l2norm.ort.session(fused),
    }
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    calls = {route: partial(session.run, None, feeds) for route, session in sessions.items()}
    print(f"Searching for {query!r}")
    for route, timing in time_interleaved(calls, seconds=1).items():
        print(f"{route}: {timing.median * 1e3:.2f} ms")
        for score, row in zip(*calls[route](), strict=True):
            print(f"  {score:.3f}  {texts[row]}")


if __name__ == "__main__":
    # The sessions end before the folder does: Windows cannot delete weights that are mapped.
    with tempfile.TemporaryDirectory() as name:
        search(Embedder(), PRODUCTS, QUERY, Path(name))
