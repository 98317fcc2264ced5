"""Search a table of MiniLM embeddings in one ONNX file, and time that beside FAISS.

python -m examples.search [--rows N]... [--threads N]

Needs `pip install sentence-transformers faiss-cpu`, and downloads the model (90 MB).
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import faiss
import numpy as np
import onnxruntime
import torch
import typer
from torch.nn import functional

import l2norm
from examples.minilm import Embedder
from l2norm.bench.timing import time_interleaved

HITS = 3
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
        scores = functional.normalize(query) @ functional.normalize(table.float()).T
        return tuple(scores[0].topk(HITS))


def export(embedder: Embedder, folder: Path) -> None:
    """The table is an input with any number of rows, so it can grow without a new export."""
    any_size = torch.export.Dim.DYNAMIC
    tokens, table = tuple(embedder.tokenize([QUERY]).values()), torch.ones(5, 384)
    shapes = ({1: any_size}, {1: any_size}, {0: any_size})
    for name, rows in (("float32", table), ("float16", table.half())):
        path = folder / f"{name}.onnx"
        print(l2norm.export(Search(embedder), (*tokens, rows), path, dynamic_shapes=shapes))
    # To compare with:
    stock = partial(torch.onnx.export, verbose=False)
    stock(Search(embedder), (*tokens, table), folder / "stock.onnx", dynamic_shapes=shapes)
    stock(embedder, tokens, folder / "encoder.onnx", dynamic_shapes=shapes[:2])


def searches(
    folder: Path, tokens: dict[str, np.ndarray], table: np.ndarray, threads: int
) -> dict[str, Callable[[], Sequence[Any]]]:
    """Each way to go from the query's tokens to the best scores and their rows."""

    def load(
        name: str, open_session: Callable[..., Any], **inputs: np.ndarray
    ) -> Callable[[], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return partial(open_session(folder / f"{name}.onnx", options).run, None, tokens | inputs)

    encode = load("encoder", onnxruntime.InferenceSession)
    index = faiss.IndexFlatIP(table.shape[1])  # It needs rows of unit length, as these are.
    index.add(table)
    faiss.omp_set_num_threads(threads)
    return {
        "the encoder, then FAISS": lambda: [found[0] for found in index.search(encode()[0], HITS)],
        "torch.onnx.export": load("stock", onnxruntime.InferenceSession, table=table),
        "l2norm.export": load("float32", l2norm.ort.session, table=table),
        "l2norm.export, float16 table": load(
            "float16", l2norm.ort.session, table=table.astype(np.float16)
        ),
    }


def padded(embeddings: np.ndarray, rows: int) -> np.ndarray:
    """Random rows stand in for further texts, which would take long to embed."""
    table = np.random.default_rng(0).standard_normal((rows, embeddings.shape[1]), np.float32)
    faiss.normalize_L2(table)
    table[: len(embeddings)] = embeddings[:rows]
    return table


def compare(calls: dict[str, Callable[[], Sequence[Any]]], texts: Sequence[str]) -> None:
    for route, timing in time_interleaved(calls, seconds=1).items():
        print(f"{route}: {timing.median * 1e3:.2f} ms")
        for score, row in zip(*calls[route](), strict=True):
            print(f"  {score:.3f}  {texts[row] if row < len(texts) else 'a random row'}")


def main(
    rows: Annotated[list[int] | None, typer.Option(min=HITS, help="20,000 and 500,000.")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    embedder = Embedder()
    print(f"Embedding {len(PRODUCTS):,} texts")
    embeddings = embedder.model.encode(PRODUCTS, batch_size=256)
    tokens = {name: tensor.numpy() for name, tensor in embedder.tokenize([QUERY]).items()}
    # The sessions end before the folder does: Windows cannot delete weights that are mapped.
    with tempfile.TemporaryDirectory() as name:
        export(embedder, Path(name))
        for count in rows or (20_000, 500_000):
            print(f"Searching {count:,} rows for {QUERY!r}")
            compare(searches(Path(name), tokens, padded(embeddings, count), threads), PRODUCTS)


if __name__ == "__main__":
    typer.run(main)
