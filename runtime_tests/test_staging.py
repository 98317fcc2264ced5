"""Files appear whole or not at all, and a killed writer's scratch folder does not stay."""

import subprocess
import sys

import pytest

from l2norm import L2NormError
from l2norm.staging import replacing, staged

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from l2norm.staging import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write_text("half")
    os.kill(os.getpid(), 9)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / "a").write_text("whole")
    (tmp_path / ".l2norm-settings").mkdir()
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "a"], check=False)
    assert len(names(tmp_path)) == 4
    with staged(tmp_path) as scratch:
        (scratch / "b").touch()
    assert names(tmp_path) == [".l2norm-settings", "a", "b"]
    assert (tmp_path / "a").read_text() == "whole"


def test_a_living_writer_is_left_alone(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write_text("first")
        with replacing(tmp_path / "b") as second:
            second.touch()
    assert names(tmp_path) == ["a", "b"]
    assert (tmp_path / "a").read_text() == "first"


def test_one_bad_target_keeps_every_file_out(tmp_path):
    def write():
        with staged(tmp_path) as scratch:
            (scratch / "a").touch()
            (scratch / "b").touch()

    (tmp_path / "b").mkdir()
    with pytest.raises(L2NormError, match="folder"):
        write()
    assert names(tmp_path) == ["b"]


@pytest.mark.parametrize("name", ["absent/a", "file/a", "."])
def test_a_bad_path_fails_before_the_work(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(L2NormError, match="cannot write"), replacing(tmp_path / name):
        pytest.fail("the work began")
    assert names(tmp_path) == ["file"]
