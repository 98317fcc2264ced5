from pathlib import Path

import pytest

from l2norm.bench import chart, comparison, machine, timing
from l2norm.bench.peer import CHAIN, FALLBACK, KERNEL
from l2norm.bench.whole_model import UNFUSED
from runtime_tests.cli.running import chain, error_of, run, run_json, write, write_fused

BENCH = ("bench", "--seconds", 0)
MACHINE = machine.describe()


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    """Importing the other frameworks, naming the processor and idling take seconds."""
    monkeypatch.setattr(comparison, "installed_frameworks", list)
    monkeypatch.setattr(machine, "describe", lambda: MACHINE)
    monkeypatch.setattr(timing, "_wait_for_idle_threads", lambda: None)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-5)


@pytest.mark.parametrize(("write_model", "first"), [(write, "as given"), (write_fused, UNFUSED)])
def test_a_model(write_model, first):
    result = run_json(*BENCH, write_model("model.onnx"), "--size", "n=5")
    names = [entry["name"] for entry in result["entries"]]
    assert names[:3] == [first, "fused, without the library", "fused, with the kernel"]
    for entry in result["entries"]:
        assert 0 < entry["low"] <= entry["median"] <= entry["high"]
        assert entry["difference"] < 1e-6
        low, high = entry["relative_range"]
        assert low <= entry["relative_time"] <= high
        assert entry["verdict"] in ("faster", "slower", "no measurable change")
    printed = run(*BENCH, "model.onnx").stdout
    assert "model.onnx, nodes of l2norm: 1, 1 thread" in printed
    assert ("add --against ORIGINAL" in printed) == (first == UNFUSED)


def test_the_original_itself_is_run_whatever_its_names():
    """Its outputs differ, and it holds a tensor of 16 MB that the fused file does not."""
    signature = "(float[n, 8] a) => (float[n, 8] b)"
    body = f"""{chain("a", "u")} k = Constant<value_ints=[512, 1, 1]>() e = Expand(u, k)
        m = ReduceMax<axes=[0], keepdims=0>(e) b = Add(m, m)"""
    files = write_fused("fused.onnx"), "--against", write("original.onnx", body, signature)
    original, *fused = run_json(*BENCH, *files, "--size", "n=1024")["entries"][:3]
    assert original["name"] == "original"
    assert original["peak_megabytes"] > 16
    assert 0 < original["share"] < 1
    for entry in fused:
        assert entry["difference"] == pytest.approx(0.5)
        assert entry["peak_megabytes"] < 8
        assert entry["share"] == 1


def test_a_model_with_no_normalisation_has_no_share_of_it():
    model = write("model.onnx", "l2norm = Exp(x) y = Sin(l2norm)")
    entries = run_json(*BENCH, model, "--size", "n=9999")["entries"]
    assert [entry["share"] for entry in entries[:3]] == [0, 0, 0]


def test_a_wrong_original_is_refused():
    fused = write_fused("fused.onnx")
    assert "no original" in error_of(*BENCH, fused, "--against", fused)
    two = write("two.onnx", "y = Add(x, z)", "(float[n, 8] x, float[n, 8] z) => (float[n, 8] y)")
    assert "another model" in error_of(*BENCH, fused, "--against", two)
    wide = write("wide.onnx", None, "(float[n, 9] x) => (float[n, 9] y)")
    assert "cannot run 'wide.onnx'" in error_of(*BENCH, fused, "--against", wide)
    Path(wide).rename("wide.png")
    assert "cannot write" in error_of(*BENCH, fused, "--against", "wide.png", "--chart", "wide.png")


@pytest.mark.parametrize(
    "flags",
    ["", "--gradient", "--type bfloat16 --threads 2", "--cosine", "--cosine --other 8x1"],
)
def test_a_shape(flags):
    result = run_json(*BENCH, "--shape", "2x8x3", "--axes", "1", *flags.split())
    assert (result["shape"], result["axes"]) == ([2, 8, 3], [1])
    assert result["gradient"] == ("--gradient" in flags)
    ours, *others = result["entries"]
    assert ours["role"] == "ours"
    assert ours["error"] <= 4
    assert all(entry["error"] <= 4 for entry in others if entry["role"] != "floor")
    assert {"fallback", "floor"} <= {entry["role"] for entry in others}


@pytest.mark.parametrize("table", ["float32", "float16", "bfloat16", "int8", "uint8"])
@pytest.mark.parametrize("flags", ["--cosine --other 1x24", "--all-pairs --other 3x24"])
def test_queries_against_a_table(flags, table):
    result = run_json(*BENCH, "--shape", "600x24", "--table-type", table, *flags.split())
    errors = {entry["name"]: entry["error"] for entry in result["entries"]}
    assert max(errors[name] for name in (KERNEL, FALLBACK, CHAIN)) <= 1


def test_a_chart_whose_title_is_an_odd_name():
    run(*BENCH, Path(write("model.onnx")).rename("$\\x$\x1b.onnx"), "--chart", "speed.svg")
    drawing = Path("speed.svg").read_text()
    assert "fused, with the kernel" in drawing
    assert r"$\x$\x1b.onnx" in drawing


def test_a_chart_that_fails_leaves_the_old_one(monkeypatch):
    def fill_the_disk(path, *_):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(chart, "save_bars", fill_the_disk)
    Path("speed.png").write_text("kept")
    assert "No space" in error_of(*BENCH, "--shape", "2x8", "--chart", "speed.png")
    assert [file.read_text() for file in Path().iterdir()] == ["kept"]


@pytest.mark.parametrize("name", ["speed", "speed.txt", "missing/speed.png", "folder.png"])
def test_a_bad_chart_is_refused_before_the_model_is_read(name):
    Path("folder.png").mkdir()
    assert repr(name) in error_of(*BENCH, "absent.onnx", "--chart", name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either a model or --shape"),
        ("model.onnx --shape 2x8", "either a model or --shape"),
        ("model.onnx --type float16", "go with --shape"),
        ("model.onnx --size x=2x7", "cannot run 'model.onnx'"),
        ("model.onnx --size n=2 --inputs x.npz", "either those or a file"),
        ("--shape 2x8 --size n=2", "go with a model"),
        ("--shape 2x8 --against model.onnx", "go with a model"),
        ("--shape 2x8 --other 1x8", "goes with --cosine"),
        ("--shape 2x8 --cosine --other 2x1", "on the normalised axes"),
        ("--shape 2x8 --cosine --gradient", "no gradient"),
        ("--shape 2x8 --table-type int8", "goes with --cosine or --all-pairs"),
        ("--shape 2x8 --cosine --table-type float64", "float16, bfloat16, int8, uint8"),
        ("--shape 2x8 --all-pairs --other 2x7", "as long as"),
        ("--shape 2x8 --all-pairs --axes 0", "last axis"),
        ("--shape 999999x8 --all-pairs", "limit"),
        ("--shape 2x", "integers"),
        ("--shape 0x8", "1 or more"),
        ("--shape 99999x99999", "limit"),
        ("--shape 2x8 --axes 2", "out of range"),
        ("--shape 2x8 --type int8", "float32"),
    ],
)
def test_bad_arguments_get_one_message(arguments, cause):
    write("model.onnx")
    assert cause in error_of(*BENCH, *arguments.split())
