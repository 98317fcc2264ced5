"""Naming the files that users give by mistake, from their first bytes."""

import re

from l2norm.errors import L2NormError

HEAD_BYTES = 64

_CHECKPOINTS = {
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or .pt2 file",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint",
    rb'.{4}\x00{4}\{"': "a safetensors checkpoint, which holds no graph",
    rb"\x89HDF": "an HDF5 checkpoint",
    rb"GGUF": "a GGUF checkpoint",
}
_OTHERS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself: run git lfs pull",
    rb"[^\x08].{3}ORTM": "in ONNX Runtime's .ort format: use the file that it was made from",
    rb"\s*<(!DOCTYPE|!doctype|html)": "a web page, not a model: download the raw file",
}


def refuse_other_kinds(head: bytes, advice_for_a_checkpoint: str) -> None:
    for kinds, advice in (_CHECKPOINTS, f": {advice_for_a_checkpoint}"), (_OTHERS, ""):
        for signature, kind in kinds.items():
            if re.match(signature, head, re.DOTALL):
                raise L2NormError(f"it is {kind}{advice}")
