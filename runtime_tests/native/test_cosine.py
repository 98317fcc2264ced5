"""CosineSimilarity's contract, through the C ABI. The first test checks the oracle itself."""

import dataclasses
import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from l2norm import L2NormError, native, reference, spec
from l2norm.native import cpu
from runtime_tests import builds
from runtime_tests.native import cosines, hosts
from runtime_tests.native.cosine_abi import cosine_function
from runtime_tests.native.cosines import Pair
from runtime_tests.parity import values
from runtime_tests.parity.cases import EPSILON_FORMS

WIDEST = cosines.kernel(cpu.instruction_sets()[0])


def test_the_oracle_agrees_with_pytorch():
    a, b = Pair("float64", (4, 1, 7, 3), (5, 7, 1), (2,)).make("zero rows")
    expected = torch.cosine_similarity(torch.tensor(a), torch.tensor(b), 2, eps=2.0)
    attributes = spec.Attributes((2,), min_norm=2.0)
    np.testing.assert_allclose(reference.cosine_similarity(a, b, attributes), expected, atol=1e-15)
    assert reference.cosine_similarity(a, b, attributes, keepdims=True).shape == (4, 5, 1, 3)


@pytest.mark.parametrize(
    ("a", "b", "form", "min_product", "expected"),
    [
        ([3, 4], [4, 3], "none", 0, 0.96),
        ([3, 4], [4, 3], "none", 48, 0.5),
        ([0.15, 0.2], [-3, -4], "wide_min_norm", 0, -0.5),
        ([0, 0], [4, 3], "none", 0, 0),
        ([3e37, 4e37], [4 * 2.0**-149, 3 * 2.0**-149], "none", 0, 0.96),
        ([3e-30, 4e-30], [4e21, 3e21], "none", 4.8e-8, 0.5),
        ([0, 0], [np.nan, 3], "none", 1e-8, np.nan),
        ([1, np.inf], [4, 3], "none", 0, np.nan),
        ([], [], "none", 0, 0),
    ],
)
def test_known_values(a, b, form, min_product, expected):
    a, b = np.float32(a), np.float32(b)
    pair = Pair("float32", a.shape, b.shape, (0,), form, min_product)
    for c in (WIDEST(pair, a, b), reference.cosine_similarity(a, b, pair.attributes, min_product)):
        np.testing.assert_allclose(c, expected, rtol=3e-7)


def test_every_tail_and_every_broadcast(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    cosines.assert_contract(run, cosines.every_tail(type_name), ["parallel", "any magnitude"])
    cosines.assert_contract(run, cosines.every_broadcast(type_name), ["zero rows"])


def test_an_overflow_in_one_segment_is_not_taken_for_nan(type_name):
    pairs = [Pair(type_name, shape, shape, (1,)) for shape in [(2, 70_001), (2, 300, 9)]]
    cosines.assert_contract(WIDEST, pairs, ["huge"])


def test_every_kind_of_value_on_either_side(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    kinds = itertools.product(values.KINDS, repeat=2)
    settings = itertools.cycle(itertools.product(EPSILON_FORMS, [0, 0, 0, 1e-16, 1e30]))
    layouts = [((15, 1, 70), (6, 70), (2,)), ((6, 11, 10), (3, 1, 11, 10), (2,))]
    for (a_kind, b_kind), layout in itertools.product(kinds, layouts):
        for setting in [("none", 0), next(settings)]:
            pair = Pair(type_name, *layout, *setting)
            a, b = pair.make(a_kind)[0], pair.make(b_kind)[1]
            assert cosines.error_of(run, pair, a, b) <= 1, (pair, a_kind, b_kind)


@pytest.mark.parametrize("type_name", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3000, 16), (3000, 32), (1500, 256), (1, 64, 3000)], ids=str)
def test_roundings_that_all_push_one_way(instruction_set, type_name, shape):
    """After a dominant first term, each addition rounds the squares up and the dot product down."""
    pair, rng = Pair(type_name, shape, shape, (1,)), np.random.default_rng(0)
    half_ulp = np.finfo(type_name).eps / 2
    shares = rng.choice([1, 1 / 2, 1 / 4, 1 / 8], (shape[0], 1, *shape[2:]))
    a = np.sqrt(half_ulp * shares * rng.uniform(1, 1.02, shape)).astype(type_name)
    b = -a
    a[:, 0], b[:, 0] = 1 + rng.random((2, *a[:, 0].shape)) * 1e-3
    assert cosines.error_of(cosines.kernel(instruction_set), pair, a, b) <= 1


def test_no_result_lies_past_one(type_name):
    pair = Pair(type_name, (2000, 50), (2000, 50))
    a, _ = pair.make()
    for factor in (1.7, -1.7):
        assert np.abs(WIDEST(pair, a, (a * factor).astype(a.dtype))).max() == 1


@pytest.mark.parametrize("kind", ["parallel", "constant"])
def test_a_row_of_three_million(kind):
    cosines.assert_contract(WIDEST, [Pair("float32", (3 * 10**6,), (3 * 10**6,))], [kind])


def test_epsilons_of_any_magnitude(instruction_set, type_name, monkeypatch):
    rng = np.random.default_rng(0)
    for index in range(60):
        limit = 1023 if index % 3 == 0 or type_name == "float64" else 150
        sizes = np.ldexp(rng.uniform(0.5, 1, 4), rng.integers(-limit - 50, limit, 4))
        *epsilons, min_product = (sizes * (rng.random(4) < 0.4)).tolist()
        monkeypatch.setitem(EPSILON_FORMS, "drawn", dict(zip(spec.EPSILONS, epsilons, strict=True)))
        shape = (40, 11, 1 + index % 2)
        pair = Pair(type_name, shape, shape, (1,), "drawn", min_product)
        cosines.assert_contract(cosines.kernel(instruction_set), [pair], ["any magnitude", "tiny"])


def test_threads_do_not_change_a_bit(type_name):
    for pair in cosines.threaded(type_name):
        a, b = pair.make("parallel")
        for name in cpu.instruction_sets():
            expected = cosines.kernel(name)(pair, a, b)
            assert reference.cosine_error(expected, a, b, pair.attributes, pair.min_product) <= 1
            for threads in (2, 3):
                pool = hosts.thread_pool(threads)
                assert cosines.kernel(name, pool)(pair, a, b).tobytes() == expected.tobytes(), pair
                assert pool.calls, pair


def test_neither_order_nor_broadcasting_changes_a_bit(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    for pair in cosines.every_broadcast(type_name)[::3]:
        a, b = pair.make()
        expected = run(pair, a, b).tobytes()
        for first, second in [(b, a), map(np.ascontiguousarray, np.broadcast_arrays(a, b))]:
            other = dataclasses.replace(pair, a_shape=first.shape, b_shape=second.shape)
            assert run(other, first, second).tobytes() == expected, pair


@pytest.mark.parametrize(("wide", "narrow"), cosines.MIXTURES)
def test_a_narrower_input(instruction_set, wide, narrow):
    run = cosines.kernel(instruction_set, hosts.thread_pool(2))
    pairs = cosines.every_tail(wide)[::9] + cosines.every_broadcast(wide)[::9]
    for index, pair in enumerate(cosines.narrowed(pairs, narrow)):
        a, b = pair.make(["zero rows", "any magnitude", "not finite"][index % 3])
        place = hosts.PLACEMENTS[index % len(hosts.PLACEMENTS)]
        assert cosines.error_of(run, pair, place(a), place(b)) <= 1, pair


@pytest.mark.parametrize(("wide", "narrow"), [("float32", "int8"), ("float64", "float16")])
def test_absorbing_a_cast_does_not_change_a_bit(wide, narrow):
    run = cosines.kernel(cpu.instruction_sets()[0], hosts.thread_pool(2))
    for pair, side in itertools.product(cosines.threaded(wide), ["a_type", "b_type"]):
        mixed = dataclasses.replace(pair, **{side: narrow})
        a, b = mixed.make()
        assert run(mixed, a, b).tobytes() == run(pair, a.astype(wide), b.astype(wide)).tobytes()


def test_guard_pages_odd_addresses_and_a_result_over_an_input(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    for pair in cosines.every_tail(type_name)[::3]:
        a, b = pair.make("zero rows")
        expected = run(pair, a, b)
        for place in hosts.PLACEMENTS:
            assert run(pair, *map(place, (a, b, -expected))).tobytes() == expected.tobytes(), pair
    for pair, side in zip(cosines.threaded(type_name)[:6], itertools.cycle([0, 1])):
        tensors = pair.make()
        expected = run(pair, *tensors)
        over = tensors[side].reshape(-1)[-expected.size :]
        assert run(pair, *tensors, over).tobytes() == expected.tobytes(), pair


PEAK_GROWTH = """
import itertools, resource, numpy as np
from runtime_tests.native import cosines, hosts
x, c = np.ones((2, 1 << 24), np.float32)
run = cosines.kernel(cosines.cpu.instruction_sets()[0], hosts.thread_pool(2))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for shape in [(1, 1 << 24), (1 << 22, 4), (1, 2, 1 << 23), (1, 1 << 19, 32)]:
    run(cosines.Pair("float32", shape, shape, (1,)), x, x, c)
run(cosines.Pair("float32", (64, 1, 384), (512, 384)), x, x, c)
for shape in [(1 << 16, 256), (1 << 20, 16)]:
    for query in (shape, shape[1:]):
        run(cosines.Pair("float32", shape, query, a_type="int8"), x, x, c)
for queries, rows, length in [(1, 1 << 16, 256), (100, 1 << 16, 256), (9, 1 << 20, 16)]:
    for shapes in itertools.permutations([(queries, length), (rows, length)]):
        run(cosines.AllPairs("float32", *shapes), x, x, c)
        run(cosines.AllPairs("float32", *shapes, b_type="int8"), x, x, c)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_no_allocation_grows_with_the_inputs():
    kibibytes = int(builds.run(sys.executable, "-c", PEAK_GROWTH, cwd=builds.ROOT))
    assert kibibytes < 4096, "tensors of 64 MiB"


@pytest.mark.parametrize("shapes", [((0, 4), (1, 4)), ((3, 1, 4), (0, 4)), ((3, 0), (0,))], ids=str)
def test_empty_inputs(shapes):
    pair = Pair("bfloat16", *shapes)
    c = WIDEST(pair, *(np.empty(shape, ml_dtypes.bfloat16) for shape in shapes))
    assert c.tobytes() == bytes(c.nbytes)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "changes", "cause"),
    [
        ((2, 4), (2, 1), {}, "equal extents on the normalised axes"),
        ((2, 4), (4,), {"first_axis": 0}, "equal extents on the normalised axes"),
        ((2, 4), (3, 4), {}, "do not broadcast"),
        ((2**40, 1, 1), (2**40, 1), {}, "64 bits"),
        ((2, 4), (-1, 4), {}, "negative"),
        ((2, 4), (4,), {"axis_count": 2}, "out of range"),
        ((2, 4), (4,), {"b_shape": None}, "shape is null"),
        ((2, 4), (4,), {"type": 7}, "type must be"),
        ((2, 4), (4,), {"type": spec.COSINE_INPUT_TYPES["int8"]}, "in one input int8"),
        ((2, 4), (4,), {"min_product": -1.0}, "min_product"),
        ((2, 4), (4,), {"min_norm": np.nan}, "min_norm"),
        ((2, 4), (4,), {}, "pointer is null"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(a_shape, b_shape, changes, cause):
    problem = Pair("float32", a_shape, b_shape).problem
    for field, value in changes.items():
        setattr(problem, field, value)
    with pytest.raises(L2NormError, match=cause):
        native.check(cosine_function()(problem, None, None, None, None))
