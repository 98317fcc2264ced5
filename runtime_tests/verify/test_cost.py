"""What `verify` takes grows no faster than the model."""

import cProfile
import pstats
import subprocess
import sys

import onnx
import pytest

from runtime_tests.verify.pairs import assert_proven, verified
from runtime_tests.verify.test_fused_files import chain, fused, parse

MEASURE = """
import sys
from pathlib import Path
from l2norm.bench import memory
from l2norm.verify import verify
memory._RUNS = 1
files = list(map(Path, sys.argv[1:]))
verify(*files, sizes=["n=1"])
print(memory.added_megabytes(lambda: lambda: verify(*files, sizes=["n=256"]), mapped=False))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured on Linux")
def test_memory_is_a_few_maps_however_many_the_model_passes_through(tmp_path):
    """One run holds three or four of them."""
    layers = " ".join(f"{chain(f'x{n}', f'u{n}')} x{n + 1} = Neg(u{n})" for n in range(8))
    model = parse(layers, x="T[n, 8, 256] x0", y="T[n, 8, 256] x8")
    files = tmp_path / "fused.onnx", tmp_path / "model.onnx"
    for saved, file in zip((fused(model), model), files, strict=True):
        onnx.save(saved, file)
    # glibc otherwise keeps freed blocks of this size, which larger maps would not be kept in.
    command = ["env", "MALLOC_MMAP_THRESHOLD_=131072", sys.executable, "-c", MEASURE, *files]
    megabytes = float(subprocess.run(command, capture_output=True, check=True).stdout)
    assert megabytes < 12 * (256 * 8 * 256 * 4 / 1e6)


def cosines(count, prefix):
    def layer(n):
        z, u, v, p, s = (f"{prefix}{name}{n}" for name in "zuvps")
        return f"""{z} = Sin(x{n}) {chain(f"x{n}", u, scale=1)} {chain(z, v, scale=1)}
            {p} = Mul({u}, {v}) {s} = ReduceSum({p}, last) x{n + 1} = Add(x{n}, {s})"""

    body = f"last = Constant<value_ints = [-1]>() {' '.join(map(layer, range(count)))}"
    return parse(body, x="T[2, 8] x0", y=f"T[2, 8] x{count}")


def test_each_further_cosine_takes_as_many_calls():
    """Under other names, so that each node has to be searched for."""

    def calls(count):
        models = fused(cosines(count, "a")), cosines(count, "b")
        with cProfile.Profile() as profile:
            assert_proven(verified(*models))
        return pstats.Stats(profile).total_calls

    calls(1)  # imports
    few, more, most = map(calls, (4, 8, 20))
    assert (most - more) / 12 < 1.05 * (more - few) / 4
