"""examples/c/training beside `Trainer`: on x86-64 with the sanitizers, and on emulated ARM64."""

import re
import resource
import shutil
import signal
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from l2norm.training import Trainer, state_files, step_format
from runtime_tests import arm64, builds
from runtime_tests.training import stored
from runtime_tests.training.c_program import SOURCE, Program, build_example, saved

STEPS = 6


class Mixed(nn.Module):
    """Inputs of every kind, two outputs, buffers, dropout, frozen layers, a non-ASCII name."""

    def __init__(self):
        super().__init__()
        self.wörter, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.dropout, self.centres = nn.Dropout(0.25), nn.Parameter(torch.randn(3, 4))
        self.gain = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        self.frozen = nn.Sequential(nn.Linear(4, 80), nn.Linear(80, 4)).requires_grad_(False)

    def forward(self, x, ids, mask, temperature):
        features = self.norm(self.frozen(x)) + (self.wörter(ids) * mask[..., None]).sum(1)
        features = self.dropout(features)
        scores = F.linear(F.normalize(features), F.normalize(self.centres)) / temperature
        return scores, features[:, 0].double() * self.gain


def mixed_loss(outputs, labels, values):
    return F.cross_entropy(outputs[0], labels) + F.mse_loss(outputs[1], values)


def mixed_batch(seed):
    random, size = np.random.default_rng(seed), 5 + seed % 3
    return {
        "input_0": random.normal(size=(size, 4)).astype(np.float32),
        "input_1": random.integers(7, size=(size, 2), dtype=np.int32),
        "input_2": random.random((size, 2)) < 0.7,
        "input_3": np.array(0.5, np.float32),
        "target_0": random.integers(3, size=size),
        "target_1": random.normal(size=size),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("step"), Mixed()
    *inputs, labels, values = map(torch.from_numpy, mixed_batch(0).values())
    first, *others = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": others}], lr=0.02)
    l2norm.training.export_step(
        model, inputs, folder, loss=mixed_loss, optimizer=optimizer, targets=(labels, values)
    )
    return folder


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    return [saved(folder / f"{seed}.npz", mixed_batch(seed)) for seed in range(STEPS)]


def take_steps(trainer, seeds):
    return [trainer.step(*mixed_batch(seed).values()) for seed in seeds]


def in_ort_format(folder, target, library):
    """A folder with no .onnx file, made as the manual says."""
    options = ["--optimization_style", "Fixed", "--output_dir", target]
    options += ["--custom_op_library", l2norm.ort.library_path()] * bool(library)
    converter = "onnxruntime.tools.convert_onnx_models_to_ort"
    builds.run(sys.executable, "-m", converter, folder, *options)
    shutil.copy(folder / step_format.INITIAL_STATE, target)
    assert ("ai.l2norm;" in (target / "required_operators.config").read_text()) == bool(library)
    return target


def assert_trains_as_trainer(program, files, folder, batches, scratch, rtol):
    """`files` is `folder`, or its copy in another format."""
    trainer, unbroken, resumed = Trainer(folder), scratch / "unbroken.npz", scratch / "resumed.npz"
    losses = program.train(files, unbroken, *batches)
    np.testing.assert_allclose(losses, take_steps(trainer, range(STEPS)), rtol)

    halves = [program.train(files, resumed, *half) for half in (batches[:2], batches[2:])]
    assert [*halves[0], *halves[1]] == losses
    assert resumed.read_bytes() == unbroken.read_bytes()

    assert Trainer(folder, resumed).steps == STEPS
    expected = trainer.predict(*list(mixed_batch(1).values())[:4])
    for ours, theirs in zip(program.predict(files, resumed, batches[1]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol, 10 * rtol, strict=True)


@pytest.mark.parametrize("is_ort", [False, True], ids=["onnx", "ort"])
@pytest.mark.parametrize("has_library", [True, False], ids=["kernels", "fallback"])
def test_it_trains_resumes_and_predicts(has_library, is_ort, program, folder, batches, tmp_path):
    program = program.using(*["--library", l2norm.ort.library_path()] * has_library)
    files = in_ort_format(folder, tmp_path / "ort", has_library) if is_ort else folder
    rtol = 0 if has_library and not is_ort else 1e-5
    program = program.using(*["--ort"] * is_ort)
    assert_trains_as_trainer(program, files, folder, batches, tmp_path, rtol)


@pytest.mark.arm
def test_it_does_so_on_arm64(headers, folder, batches, tmp_path):
    example = build_example(tmp_path, headers, arm64.onnx_runtime(tmp_path), **arm64.GCC)
    program = Program(*arm64.emulator(tmp_path), example)
    # Unoptimised, which builds several times faster. The kernels' own ARM64 test is optimised.
    ours = builds.cmake_build(builds.ROOT, tmp_path / "ours", CMAKE_BUILD_TYPE="None", **arm64.GCC)
    [library] = ours.rglob("libl2norm_ort.so")

    files = in_ort_format(folder, tmp_path / "ort", library)
    with_kernels = program.using("--ort", "--library", library)
    assert_trains_as_trainer(with_kernels, files, folder, batches, tmp_path, 1e-5)
    losses = program.train(folder, tmp_path / "fallback.npz", *batches)
    np.testing.assert_allclose(losses, take_steps(Trainer(folder), range(STEPS)), 1e-5)


APP = """cmake_minimum_required(VERSION 3.25)
project(app C)
{add}
add_executable(app main.c)
target_link_libraries(app PRIVATE {libraries})
"""


@pytest.mark.parametrize("is_installed", [True, False], ids=["installed", "subdirectory"])
def test_an_app_adds_it_as_the_manual_says(is_installed, headers, tmp_path):
    [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    runtime = shutil.copy(runtime, tmp_path / "libonnxruntime.so.1")
    found = {"ONNXRUNTIME_INCLUDE_DIR": headers, "ONNXRUNTIME_LIBRARY": runtime}
    if is_installed:
        only_it = {"L2NORM_CPU": "OFF", "L2NORM_TRAINER": "ON", "CMAKE_BUILD_TYPE": "None"}
        ours = builds.cmake_build(builds.ROOT, tmp_path / "ours", **only_it, **found)
        builds.run("cmake", "--install", ours, "--prefix", tmp_path / "prefix")
        add = f'find_package(l2norm REQUIRED)\ninclude_directories("{headers}")'
        text = APP.format(add=add, libraries=f'l2norm::l2norm_trainer "{runtime}"')
    else:
        text = APP.format(add=f'add_subdirectory("{SOURCE}" example)', libraries="trainer")
    (tmp_path / "CMakeLists.txt").write_text(text)
    shutil.copy(SOURCE / "main.c", tmp_path)
    built = builds.cmake_build(
        tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=tmp_path / "prefix", **found
    )
    batch = saved(tmp_path / "batch.npz", {"input_0": stored.X, "target_0": stored.TARGET})
    losses = Program(built / "app").train(stored.V1 / "step", tmp_path / "state.npz", batch)
    assert losses == pytest.approx(stored.twin_losses(1))


def _array_offsets(path):
    contents = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            start = entry.header_offset + 30
            start += sum(struct.unpack_from("<2H", contents, start - 4))
            yield start + 10 + struct.unpack_from("<H", contents, start + 8)[0]


def test_checkpoints_pass_both_ways(program, folder, batches, tmp_path):
    program = program.using("--library", l2norm.ort.library_path())
    trainer, checkpoint = Trainer(folder), tmp_path / "checkpoint.npz"
    take_steps(trainer, range(2))
    trainer.save(checkpoint)
    assert {offset % 64 for offset in _array_offsets(checkpoint)} == {0}

    trainer.learning_rates = 0.25
    losses = program.using("--rate", "0.25").train(folder, checkpoint, *batches[2:4])
    assert losses == take_steps(trainer, range(2, 4))
    assert {offset % 64 for offset in _array_offsets(checkpoint)} == {0}
    np.testing.assert_equal(dict(Trainer(folder, checkpoint).state), dict(trainer.state))


def test_version_1_files_train(program, tmp_path):
    batch = saved(tmp_path / "batch.npz", {"input_0": stored.X, "target_0": stored.TARGET})
    checkpoint = shutil.copy(stored.V1 / "step" / "after_5_steps.npz", tmp_path)
    losses = program.train(stored.V1 / "step", checkpoint, *[batch] * 5)
    np.testing.assert_allclose(losses, stored.twin_losses(10)[5:], rtol=1e-5)


def test_a_failed_step_leaves_the_state_as_it_was(program, folder, batches, tmp_path):
    good = mixed_batch(0)
    causes = {
        "target_1: its size 'batch' is 1": {**good, "target_1": good["target_1"][:1]},
        "input_3: it must have 0 axes": {**good, "input_3": np.float32([0.5])},
        "target_1: the batch has no": {name: good[name] for name in list(good)[:-1]},
        "data type": {**good, "input_0": good["input_0"].astype(np.float64)},
        "C order": {**good, "input_0": np.asfortranarray(good["input_0"])},
        "Non-zero status": {**good, "target_0": good["target_0"] + 10**7},
        "step/loss: it is not finite": {**good, "input_0": good["input_0"] * np.nan},
    }
    bad = [saved(tmp_path / f"{index}.npz", batch) for index, batch in enumerate(causes.values())]
    printed = program.error("train", folder, tmp_path / "bad.npz", batches[0], *bad, batches[1])
    for path, cause in zip(bad, causes, strict=True):
        assert re.search(f"{path}: .*{cause}", printed)
    program.train(folder, tmp_path / "good.npz", *batches[:2])
    assert (tmp_path / "bad.npz").read_bytes() == (tmp_path / "good.npz").read_bytes()


def test_a_failed_save_keeps_the_earlier_checkpoint(program, folder, batches, tmp_path):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    checkpoint = Path(shutil.copy(folder / step_format.INITIAL_STATE, tmp_path))
    printed = program.error("train", folder, checkpoint, batches[0], preexec_fn=fill_the_disk)
    assert f"{checkpoint}: cannot write it: File too large" in printed
    assert list(tmp_path.iterdir()) == [checkpoint]
    assert checkpoint.read_bytes() == (folder / step_format.INITIAL_STATE).read_bytes()


def test_a_damaged_or_foreign_checkpoint_is_named_and_kept(program, folder, batches, tmp_path):
    whole = (folder / step_format.INITIAL_STATE).read_bytes()
    arrays, path = dict(np.load(folder / step_format.INITIAL_STATE)), tmp_path / "checkpoint.npz"
    weights = arrays["state/centres"]

    def assert_refused(cause, contents=None):
        path.write_bytes(contents := path.read_bytes() if contents is None else contents)
        assert re.search(f"{path}: .*{cause}", program.error("train", folder, path, batches[0]))
        assert path.read_bytes() == contents

    assert_refused("damaged", whole[:-1])
    assert_refused("damaged", whole.replace(weights.tobytes(), (-weights).tobytes()))
    assert_refused("another model", (stored.V1 / "step" / "after_5_steps.npz").read_bytes())
    assert_refused("not a state", batches[0].read_bytes())
    saved(path, {**arrays, "state/centres": weights.reshape(4, 3)})
    assert_refused("'state/centres' has another type or shape")
    saved(path, {**arrays, "l2norm_state_version": 3})
    assert_refused("newer")
    np.savez_compressed(path, **arrays)
    assert_refused("compressed")


def test_no_damage_to_a_file_crashes_a_reader_or_changes_an_array(program, tmp_path):
    state, original = {"weight": np.float32([[3, 4]])}, tmp_path / "original.npz"
    state_files.write_state(state_files.StateFile(state, 0), original)
    whole, paths = original.read_bytes(), []
    for index, byte in enumerate(whole):
        for damaged in whole[:index], whole[:index] + bytes([byte ^ 0x41]) + whole[index + 1 :]:
            paths.append(path := tmp_path / f"{len(paths)}.npz")
            path.write_bytes(damaged)
            try:
                read = state_files.read_state(path).arrays
            except l2norm.L2NormError:
                continue
            # An array that has lost its name is missed when the state is loaded.
            np.testing.assert_equal(read, state if read else {})
    printed = program.error("train", stored.V1 / "step", tmp_path / "checkpoint.npz", *paths)
    assert f"skipped {len(paths)} of" in printed
    for index in range(0, len(paths), 2):
        assert f"/{index}.npz: it is damaged" in printed
