"""On-device personalisation: an ArcFace head on MiniLM embeddings learns one user's commands.

    python -m examples.personalise prepare FOLDER    on a workstation: needs sentence-transformers
    python -m examples.personalise train FOLDER      on the device: needs no PyTorch

`prepare` downloads MiniLM (90 MB). `train` is a whole loop, with a schedule, clipping,
accumulation, validation and early stopping. Stop it at any time, and the next call resumes.
The commands below were written and labelled by a model.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import l2norm
from l2norm.training import Trainer

# Four commands to learn from, two to validate on, and two to test on.
COMMANDS = {
    "lights": [
        "it is too dark in here",
        "switch on the lamp",
        "make it cosy",
        "I cannot see my book",
        "the room is gloomy",
        "cosy mood please",
        "brighten the kitchen",
        "a bit cosier please",
    ],
    "heating": [
        "I am freezing",
        "turn up the thermostat",
        "sweater weather",
        "my feet are like ice",
        "warm the house up",
        "where is my woolly sweater",
        "it is cold in the bedroom",
        "I need a sweater",
    ],
    "music": [
        "play some jazz",
        "it is too quiet in here",
        "time to cook",
        "put on my playlist",
        "some background tunes",
        "cooking time",
        "I want to hear a song",
        "I am starting to cook dinner",
    ],
}
TAUGHT, VALIDATED, EMBEDDING_SIZE = 4, 2, 384
RATE, EPOCHS, PATIENCE = 0.02, 60, 5
BATCH, BATCHES_PER_STEP = 3, 2
STEPS_PER_EPOCH = len(COMMANDS) * TAUGHT // (BATCH * BATCHES_PER_STEP)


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
        optimizer=torch.optim.AdamW(head.parameters(), lr=RATE),
        targets=torch.tensor([0, 1]),
        max_grad_norm=1.0,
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


def run_epoch(trainer: Trainer, embeddings: np.ndarray, labels: np.ndarray) -> None:
    """The order and the rates follow from the step count, so a resumed run has the same."""
    order = np.random.default_rng(trainer.steps).permutation(len(labels))
    for *earlier, last in order.reshape(STEPS_PER_EPOCH, BATCHES_PER_STEP, BATCH):
        progress = trainer.steps / (EPOCHS * STEPS_PER_EPOCH)
        trainer.learning_rates = RATE * (1 + math.cos(math.pi * progress)) / 2
        for rows in earlier:
            trainer.accumulate(embeddings[rows], labels[rows])
        trainer.step(embeddings[last], labels[last])


def train(folder: Path, last_epoch: int) -> None:
    embeddings = embed(folder, [command for group in COMMANDS.values() for command in group])
    labels, positions = np.divmod(np.arange(len(embeddings)), len(embeddings) // len(COMMANDS))
    parts = np.digitize(positions, [TAUGHT, TAUGHT + VALIDATED])
    taught, validation, test = ((embeddings[parts == i], labels[parts == i]) for i in range(3))
    trainer, latest, best = Trainer(folder), folder / "latest.npz", folder / "best.npz"

    def score() -> str:
        right = trainer.predict(test[0])[0].argmax(axis=1) == test[1]
        return f"{right.sum()} of {len(right)} unseen commands right"

    print(f"before: {score()}")
    if not latest.exists():
        trainer.save(best)
        trainer.save(latest)
    trainer.load(best)
    lowest_loss, best_epoch = trainer.evaluate(*validation), trainer.steps // STEPS_PER_EPOCH
    trainer.load(latest)

    for epoch in range(trainer.steps // STEPS_PER_EPOCH + 1, min(last_epoch, EPOCHS) + 1):
        if epoch > best_epoch + PATIENCE:
            print(f"stopping early: epoch {best_epoch} was the best")
            break
        run_epoch(trainer, *taught)
        print(f"epoch {epoch}: validation loss {(loss := trainer.evaluate(*validation)):.4f}")
        if loss < lowest_loss:
            lowest_loss, best_epoch = loss, epoch
            trainer.save(best)
        trainer.save(latest)

    trainer.load(best)
    print(f"after: {score()}")
    trainer.export_for_inference(folder / "head.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["prepare", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--until", type=int, default=EPOCHS, help="the epoch to pause after")
    arguments = parser.parse_args()
    if arguments.stage == "prepare":
        prepare(arguments.folder)
    else:
        train(arguments.folder, arguments.until)
