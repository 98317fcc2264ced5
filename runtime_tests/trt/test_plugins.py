"""The Python and C++ plugins take, store and refuse the same things. No engine is built."""

import ctypes
import itertools
import random

import numpy as np
import pytest

from l2norm import spec
from runtime_tests.parity.backends.tensorrt import EMULATED, TYPES, Enqueue
from runtime_tests.parity.cases import Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept
from runtime_tests.trt import hosts

# Engines hold this layout. Format 1 lacked the last field.
DEFAULTS = {
    "format_version": ("INT64", [2]),
    "axes": ("INT64", [-1]),
    "sum_epsilon": ("FLOAT64", [0]),
    "min_norm": ("FLOAT64", [0]),
    "norm_epsilon": ("FLOAT64", [0]),
    "channels_last": ("INT64", [0]),
}


def stored_with(**values):
    return [(name, kind, values.get(name, value)) for name, (kind, value) in DEFAULTS.items()]


def field(name, kind, *values):
    return name, kind, np.array(values, kind.lower())


@pytest.fixture(params=EMULATED, ids=["Python", "C++"])
def plugin(request):
    return request.param


def _create(host_type, emulated, fields):
    return host_type(emulated).create(spec.FORWARD, fields)


def _configure(host_type, emulated, op, axes, type_name, shapes):
    host = host_type(emulated)
    host.create(op, hosts.fields_of(spec.Attributes(axes)))
    return host.configure(type_name, shapes)


def test_fields_survive_cloning_and_serialising(plugin):
    assert plugin.run(_create, []) == stored_with()
    fields = [field("min_norm", "FLOAT64", 1e-300), field("axes", "INT32", 2, -3)]
    assert plugin.run(_create, fields) == stored_with(axes=[2, -3], min_norm=[1e-300])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (field("format_version", "INT64", 3), "needs a newer l2norm"),
        (field("min_nrom", "FLOAT32", 1), "no field named 'min_nrom'"),
        (field("axes", "INT32"), "axes must be 1 to 8 integers"),
        (field("axes", "FLOAT32", 1), "axes must be 1 to 8 integers"),
        (field("min_norm", "INT32", 1), "min_norm must be one float"),
        (field("min_norm", "FLOAT32", 1, 2), "min_norm must be one float"),
        (field("sum_epsilon", "FLOAT32", -1), "sum_epsilon must be finite"),
        (field("norm_epsilon", "FLOAT64", np.nan), "norm_epsilon must be finite"),
    ],
)
def test_a_bad_field_is_logged_with_its_layer(plugin, bad, cause):
    with pytest.raises(hosts.RefusedError, match=f"L2Normalization layer 'site': .*{cause}"):
        plugin.run(_create, [bad])


@pytest.mark.parametrize(
    ("op", "axes", "type_name", "shapes", "cause"),
    [
        (spec.FORWARD, (2,), "float32", [(2, 3)], "out of range"),
        (spec.FORWARD, (0, 2), "float32", [(2, 3, 4)], "adjacent"),
        (spec.FORWARD, (0,), "float32", [()], "rank 0"),
        (spec.FORWARD, (0,), "int32", [(2,)], "must all be float32"),
        (spec.FORWARD, (0,), "float32", [(2,)] * 4, "number of inputs"),
        (spec.SCALED_FORWARD, (1,), "float16", [(2, 3), (2,)], "the scale must hold"),
        (spec.SCALED_FORWARD, (1,), "float16", [(2, 3), (0,)], "the scale must hold"),
        (spec.GRADIENT, (1,), "bfloat16", [(2, 3), (3, 2)], "same shape"),
    ],
)
def test_bad_inputs_are_logged_with_their_layer(plugin, op, axes, type_name, shapes, cause):
    with pytest.raises(hosts.RefusedError, match=f"{op} layer 'site': .*{cause}"):
        plugin.run(_configure, op, axes, type_name, shapes)


def test_the_fields_of_a_format_1_engine_still_load(plugin):
    stored = [
        field("format_version", "INT64", 1),
        field("axes", "INT64", 1),
        *(field(name, "FLOAT64", 0.5) for name in spec.EPSILONS),
    ]
    expected = stored_with(axes=[1], **{name: [0.5] for name in spec.EPSILONS})
    assert plugin.run(_create, stored) == expected


def _formats_taken(host_type, emulated, axes, shape, channels_last):
    host = host_type(emulated)
    fields = [field("axes", "INT32", *axes), field("channels_last", "INT32", channels_last)]
    host.create(spec.FORWARD, fields)
    return {name for name in hosts.FORMATS if host.takes(shape, [name, name])}


@pytest.mark.parametrize(
    ("axes", "shape", "channels_last", "formats"),
    [
        ((1,), (2, 16, 3, 3), 0, "LINEAR HWC HWC8"),
        ((-3,), (2, 19, 3, 3), 0, "LINEAR HWC"),
        ((1,), (2, -1, 3, 3), 0, "LINEAR HWC"),
        ((-4,), (2, 8, 3, 3, 3), 0, "LINEAR DHWC DHWC8"),
        ((1,), (2, 16, 3, 3), 1, "HWC"),
        ((1,), (2, 16, 3, 3, 3), 1, "DHWC"),
        ((1,), (2, 16, 8), 1, "LINEAR"),
        ((-3,), (2, 8, 8, 3, 3), 1, "LINEAR"),
        ((1, 2), (2, 16, 3, 3), 1, "LINEAR"),
    ],
)
def test_channels_last_is_offered_only_for_unpadded_channels(
    plugin, axes, shape, channels_last, formats
):
    assert plugin.run(_formats_taken, axes, shape, channels_last) == set(formats.split())


def _mixtures_taken(host_type, emulated):
    host = host_type(emulated)
    host.create(spec.SCALED_GRADIENT, [field("axes", "INT32", 1)])
    mixtures = itertools.product(["LINEAR", "HWC"], repeat=5)
    return [formats for formats in mixtures if host.takes((2, 8, 3, 3), formats)]


def test_the_scale_is_linear_and_the_other_tensors_share_a_format(plugin):
    expected = [("LINEAR",) * 5, ("HWC", "HWC", "LINEAR", "HWC", "LINEAR")]
    assert plugin.run(_mixtures_taken) == expected


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("type_name", TYPES)
def test_channels_last_keeps_the_contract(plugin, type_name, direction):
    for x_format, case in {
        "HWC": Case(type_name, (2, 19, 2, 3), (1,), "min_norm", "each"),
        "HWC8": Case(type_name, (1, 16, 3, 2), (-3,), "all"),
        "DHWC": Case(type_name, (1, 5, 2, 2, 3), (1,), "none", "one"),
    }.items():
        assert_promise_kept(Enqueue(plugin.host_type, True, x_format), [case], direction)


def test_only_long_rows_ask_for_a_workspace(plugin):
    assert plugin.run(_configure, spec.FORWARD, (1,), "float32", [(10**6, 768)]) == 0
    for direction in DIRECTIONS:
        case = Case("float16", (1, 3000, 8), (1,), scale="each")
        assert_promise_kept(plugin, [case], direction, ["ordinary"])


def _random_field(rng):
    name = rng.choice([*DEFAULTS, *DEFAULTS, "", "Axes", "é%s%n"])
    kind = DEFAULTS[name][0] if name in DEFAULTS and rng.random() < 0.6 else None
    dtype = np.dtype((kind := kind or rng.choice(list(hosts.FIELD_TYPES))).lower())
    count = rng.choice([1, 1, 1, 1, 0, 2, 8, 9, 1000])
    data = np.ones(count, dtype).tobytes() if rng.random() < 0.5 else rng.randbytes(count * 8)
    # One byte in, so that the data is misaligned and ends where its allocation does.
    padded = np.frombuffer(b"\0" + data[: count * dtype.itemsize], np.uint8).copy()
    return name, kind, padded[1:].view(dtype)


def _expected(fields):
    """The stored fields, or None for a refusal."""
    for name, kind, data in fields:
        if name not in DEFAULTS or kind not in (DEFAULTS[name][0], DEFAULTS[name][0][:-2] + "32"):
            return None
        if not 1 <= data.size <= (8 if name == "axes" else 1):
            return None
        if name == "format_version" and data[0] not in (1, 2):
            return None
    values = {name: data.tolist() for name, _, data in fields} | {"format_version": [2]}
    is_valid = all(0 <= values.get(name, [0])[0] < np.inf for name in spec.EPSILONS)
    return stored_with(**values) if is_valid else None


def _fuzz(host_type, emulated, rounds):
    host, rng, accepted = host_type(emulated), random.Random(0), 0
    for _ in range(rounds):
        fields = [_random_field(rng) for _ in range(rng.randint(1, 3))]
        try:
            stored = host.create(rng.choice(spec.CUDA_OPERATORS), fields)
        except hosts.RefusedError:
            stored = None
        assert stored == _expected(fields), fields
        accepted += stored is not None
    return accepted


def test_random_fields_are_read_exactly_or_refused(plugin):
    assert 100 < plugin.run(_fuzz, 3000) < 2900


def _create_malformed():
    host, one = hosts.CppHost(emulated=True), ctypes.pointer(ctypes.c_int64(1))
    data, int64 = ctypes.cast(one, ctypes.c_void_p), hosts.FIELD_TYPES["INT64"]
    fields = [(None, data, int64, 1), (b"axes", None, int64, 1), (b"axes", data, -7, 1)]
    fields += [(b"axes", data, int64, length) for length in (-1, 2**31 - 1)]
    collections = [(ctypes.pointer(hosts.Field(*raw)), 1) for raw in fields]
    for pointer, count in [*collections, (None, 1), (None, -1)]:
        with pytest.raises(hosts.RefusedError, match="layer 'site'"):
            host.create_raw(spec.FORWARD, pointer, count)


@pytest.mark.skipif(not hosts.HEADERS, reason=hosts.NO_HEADERS)
def test_null_pointers_and_wild_lengths_are_refused():
    hosts.emulation.run(_create_malformed)
