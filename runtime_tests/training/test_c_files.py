"""The C trainer reads what `numpy.load` reads, and keeps users' files."""

import io
import re
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from l2norm.training import Trainer
from runtime_tests.training.c_program import saved
from runtime_tests.training.stored import TARGET, V2, X

FOLDER = V2 / "frozen"
CHECKPOINT = FOLDER / "after_5_steps.npz"
BATCH = {"input_0": X.numpy(), "target_0": TARGET.numpy()}


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError("a pipe cannot seek")


def through_a_pipe(path):
    np.savez(pipe := Pipe(), **BATCH)
    path.write_bytes(pipe.getvalue())


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def npy_with_header(text):
    def encode(array):
        header = text.format(*array.shape).encode()
        return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + array.tobytes()

    return encode


def archive_of(encode, earlier=(), comment=b""):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.comment = comment
            for entry in [*earlier, *((f"{name}.npy", encode(x)) for name, x in BATCH.items())]:
                archive.writestr(*entry)

    return write


WRITERS = {
    "pipe": through_a_pipe,
    "npy_2": archive_of(lambda x: npy(x, (2, 0))),
    "npy_3": archive_of(lambda x: npy(x, (3, 0))),
    "other_order": archive_of(
        npy_with_header('{{"shape":({},{}),"fortran_order" : False, "descr": "<f4"}}\n')
    ),
    "long_header": archive_of(
        npy_with_header("{{'descr':'=f4','fortran_order':False,'shape':({},{})}}" + " " * 4000)
    ),
    "written_twice": archive_of(npy, earlier=[("input_0.npy", npy(np.zeros_like(X.numpy())))]),
    "with_notes": archive_of(npy, earlier=[("notes.txt", b"mine")], comment=b"a batch"),
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_it_reads_what_numpy_reads(program, tmp_path):
    paths = [tmp_path / f"{name}.npz" for name in WRITERS]
    for path, write in zip(paths, WRITERS.values(), strict=True):
        write(path)
        with np.load(path) as archive:
            np.testing.assert_equal({name: archive[name] for name in BATCH}, BATCH)
    expected = Trainer(FOLDER, CHECKPOINT).evaluate(X, TARGET)
    assert program.evaluate(FOLDER, CHECKPOINT, *paths) == pytest.approx([expected] * len(paths))


def test_what_it_cannot_read_is_named(program, tmp_path):
    causes = {
        "little-endian": saved(tmp_path / "big.npz", {"input_0": X.numpy().astype(">f4")}),
        "booleans, integers": saved(tmp_path / "text.npz", {"input_0": "text"}),
        "not a file": tmp_path,
    }
    printed = program.error("train", FOLDER, tmp_path / "checkpoint.npz", *causes.values())
    for cause, path in causes.items():
        assert re.search(f"{path}: .*{cause}", printed)


def test_predict_overwrites_only_outputs(program, tmp_path):
    checkpoint, inputs = Path(shutil.copy(CHECKPOINT, tmp_path)), saved(tmp_path / "x.npz", BATCH)
    for target in checkpoint, tmp_path / ".." / tmp_path.name / checkpoint.name, inputs:
        before = target.read_bytes()
        assert "would overwrite" in program.error("predict", FOLDER, checkpoint, inputs, target)
        assert target.read_bytes() == before
    np.testing.assert_equal(*(program.predict(FOLDER, checkpoint, inputs) for _ in range(2)))
