"""The names in the folder that `export_step` writes and `Trainer` reads. Users keep these files."""

import re

VERSION = 2

GRADIENT_MODEL = "gradient_model.onnx"  # (batch, state) -> (loss, gradients, changed buffers)
SUM_MODEL = "sum_model.onnx"  # (gradients, held gradients) -> their sums
UPDATE_MODEL = "update_model.onnx"  # (gradients or their sums, state) -> changed state
EVAL_MODEL = "eval_model.onnx"  # (inputs, state) -> the model's outputs in evaluation mode
LOSS_MODEL = "loss_model.onnx"  # (batch, state) -> the loss in evaluation mode; may be absent
INITIAL_STATE = "initial_state.npz"
# Format 1 has both halves of a step in this graph, and frozen weights in its state.
STEP_MODEL_1 = "step_model.onnx"

# The state is the model's parameters and buffers under their PyTorch names, and the rest under
# names with a slash.
STEPS = "optimizer/steps"
LEARNING_RATES = "optimizer/learning_rates"
HELD_BATCHES = "step/held_batches"  # whose gradients are waiting for the next update
HELD = "held/"  # The sums of those gradients. The state has them only while there are any.

LOSS = "step/loss"
NEXT = "next/"
GRADIENT = "gradient/"

# In each file, that of the frozen weights. Graphs have it in their metadata, in hexadecimal.
FINGERPRINT = "l2norm_fingerprint"
FROZEN_FILES = f"frozen_{'[0-9a-f]' * 16}.npz"

# A node that checks the batch is named for its cause, and ONNX Runtime's error quotes that name.
FAILED_CHECK = re.compile(r"Name:'check \d+: (.*?)' Status Message")


def hexadecimal(fingerprint: int) -> str:
    return f"{fingerprint:016x}"


def frozen_file(fingerprint: int) -> str:
    """Other weights get another name, so no graph can read those of another export."""
    return f"frozen_{hexadecimal(fingerprint)}.npz"
