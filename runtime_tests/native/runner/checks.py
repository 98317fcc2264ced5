"""The kernels' contract, in whichever build a runner's command starts."""

import pytest

from l2norm import spec
from runtime_tests import builds
from runtime_tests.native import cosines, runner, shapes
from runtime_tests.parity import cases
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept

# qemu's name for a processor -> its widest instruction set, and the next one.
OLDER_X86 = {"qemu64": ("baseline", "avx2"), "Haswell": ("avx2", "avx512")}
on_older_x86 = pytest.mark.parametrize("processor", OLDER_X86)


def check_cosines(backend, everything):
    for type_name in spec.TYPES:
        pairs = cosines.threaded(type_name)[::3] + cosines.threaded_searches(type_name)[::3]
        if everything:
            pairs += cosines.every_tail(type_name)[::3] + cosines.every_broadcast(type_name)[::3]
            pairs += cosines.every_tile(type_name)[::5] + cosines.every_batch(type_name)[::5]
        cosines.assert_contract(backend.cosine, pairs, ["zero rows"])
    if everything:
        check_mixtures(backend)


def check_mixtures(backend):
    for index, (wide, narrow) in enumerate(cosines.MIXTURES):
        pairs = cosines.narrowed(cosines.every_tail(wide) + cosines.every_tile(wide), narrow)
        cosines.assert_contract(backend.cosine, pairs[index::29], ["any magnitude", "not finite"])


def check_kernels(*command, everything=True):
    with runner.started(*command) as backend:
        check_cosines(backend, everything)
        for type_name in spec.TYPES:
            for direction in DIRECTIONS:
                threaded = shapes.threaded(type_name)[direction == "forward" :: 2]
                assert_promise_kept(backend, threaded, direction, ["zero rows"])
                if everything:
                    assert_promise_kept(backend, cases.sample(type_name, 21), direction)
                    tails = shapes.every_tail(type_name)
                    assert_promise_kept(backend, tails, direction, ["zero rows"])
    # Only aligned outputs stream, and a runner's first call is aligned.
    for case in shapes.streamed("float32")[1::3]:
        with runner.started(*command) as backend:
            assert_promise_kept(backend, [case], "forward", ["ordinary"])


def check_sample(*command):
    """Fewer cases, for a slow emulator."""
    kinds = ["zero rows", "any magnitude", "not finite"]
    with runner.started(*command) as backend:
        check_mixtures(backend)
        for type_name in spec.TYPES:
            pairs = cosines.every_broadcast(type_name)[::5] + cosines.every_batch(type_name)[::7]
            cosines.assert_contract(backend.cosine, pairs, kinds)
            for direction in DIRECTIONS:
                chosen = [*cases.sample(type_name, 6), *shapes.threaded(type_name)[4::7]]
                assert_promise_kept(backend, chosen, direction, kinds)


def check_older_x86(processor, *program):
    """qemu64 has no AVX, and the emulator ends a program that uses what its processor lacks."""
    command = "qemu-x86_64", "-cpu", processor, *program
    widest, too_wide = OLDER_X86[processor]
    builds.run(*command, widest, input="")
    with pytest.raises(AssertionError, match="cannot run that instruction set"):
        builds.run(*command, too_wide, input="")
    check_sample(*command)
