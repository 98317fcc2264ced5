"""On-device personalisation: an ArcFace head on MiniLM embeddings learns one user's commands.

    python -m examples.personalise prepare FOLDER    on a workstation: needs sentence-transformers
    python -m examples.personalise train FOLDER      on the device: needs no PyTorch

`prepare` downloads MiniLM (90 MB). The commands below were written and labelled by a model.
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import l2norm

# Four commands to learn from, then two to test on.
COMMANDS = {
    "lights": [
        "it is too dark in here",
        "switch on the lamp",
        "make it cosy",
        "I cannot see my book",
        "brighten the kitchen",
        "a bit cosier please",
    ],
    "heating": [
        "I am freezing",
        "turn up the thermostat",
        "sweater weather",
        "my feet are like ice",
        "it is cold in the bedroom",
        "I need a sweater",
    ],
    "music": [
        "play some jazz",
        "it is too quiet in here",
        "time to cook",
        "put on my playlist",
        "I want to hear a song",
        "I am starting to cook dinner",
    ],
}
TAUGHT, EMBEDDING_SIZE, STEPS = 4, 384, 100


def prepare(folder: Path) -> None:
    import torch

    from examples import minilm
    from examples.arcface import CosineHead, arcface_loss

    torch.manual_seed(0)
    head = CosineHead(EMBEDDING_SIZE, len(COMMANDS))
    report = l2norm.training.export_step(
        head,
        torch.randn(2, EMBEDDING_SIZE),
        folder,
        loss=arcface_loss,
        optimizer=torch.optim.AdamW(head.parameters(), lr=0.02),
        targets=torch.tensor([0, 1]),
    )
    print(report)
    embedder = minilm.Embedder()
    minilm.export(embedder, folder / "minilm.onnx")
    embedder.model.tokenizer.save_pretrained(folder)


def embed(folder: Path, sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokens = tokenizer.encode_batch(sentences)
    feeds = {
        "input_ids": np.array([row.ids for row in tokens]),
        "attention_mask": np.array([row.attention_mask for row in tokens]),
    }
    return l2norm.ort.session(folder / "minilm.onnx").run(None, feeds)[0]


def train(folder: Path) -> None:
    embeddings = embed(folder, [command for group in COMMANDS.values() for command in group])
    labels, positions = np.divmod(np.arange(len(embeddings)), len(embeddings) // len(COMMANDS))
    taught = positions < TAUGHT
    trainer = l2norm.training.Trainer(folder)

    def score() -> str:
        right = trainer.predict(embeddings[~taught])[0].argmax(axis=1) == labels[~taught]
        return f"{right.sum()} of {len(right)} unseen commands right"

    print(f"before: {score()}")
    losses = [trainer.step(embeddings[taught], labels[taught]) for _ in range(STEPS)]
    print(f"after: {score()}; loss {losses[0]:.2f} -> {losses[-1]:.4f}")
    trainer.save(folder / "checkpoint.npz")
    trainer.export_for_inference(folder / "head.onnx")


if __name__ == "__main__":
    stages = {"prepare": prepare, "train": train}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=stages)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    stages[arguments.stage](arguments.folder)
