"""A back end for any build of runner.cc."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np

from l2norm import spec
from runtime_tests import builds
from runtime_tests.parity.backends import Backend
from runtime_tests.parity.backends.c_abi import problem_of

SOURCE = Path(__file__).parent
FORWARD, GRADIENT, COSINE, PAIRWISE = range(4)


class Runner(Backend):
    def __init__(self, process):
        self.process = process

    def _call(self, computation, problem, inputs, like):
        tensors = [tensor.tobytes() for tensor in inputs if tensor is not None]
        self.process.stdin.write(b"".join([np.int64(computation).tobytes(), problem, *tensors]))
        self.process.stdin.flush()
        return [None if tensor is None else self._read(tensor) for tensor in like]

    def _read(self, like):
        reply = self.process.stdout.read(like.nbytes)
        assert len(reply) == like.nbytes, "the runner stopped: see the captured stderr"
        return np.frombuffer(reply, like.dtype).reshape(like.shape)

    def forward(self, case):
        return lambda x, scale: self._call(FORWARD, problem_of(case), [x, scale], [x])[0]

    def gradient(self, case):
        return lambda dy, x, scale: self._call(
            GRADIENT, problem_of(case), [dy, x, scale], [x, scale]
        )

    def cosine(self, pair, a, b):
        c = np.empty(pair.result_shape, pair.dtype)
        b_type = spec.COSINE_INPUT_TYPES[b.dtype.name]
        sizes = np.int64([b_type, *a.shape, *b.shape, a.nbytes, b.nbytes, c.nbytes])
        computation = COSINE if pair.op == spec.COSINE else PAIRWISE
        return self._call(computation, pair.problem, [sizes, a, b], [c])[0]


def linked(compiler, library, program):
    """A runner for a library that is already built."""
    plugin = builds.ROOT / "plugin"
    flags = "-std=c++17", "-pthread", f"-I{plugin}", f"-I{plugin}/core"
    inputs = SOURCE / "runner.cc", library
    builds.run(*compiler, *flags, *inputs, f"-Wl,-rpath,{library.parent}", "-o", program)
    return program


@contextlib.contextmanager
def started(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Runner(process)
    assert process.returncode == 0, "the runner failed: see the captured stderr"
