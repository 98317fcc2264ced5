"""PairwiseCosineSimilarity's contract, through the C ABI."""

import dataclasses
import itertools

import numpy as np
import pytest

from l2norm import L2NormError, native, reference, spec
from l2norm.native import cpu
from runtime_tests.native import cosines, hosts
from runtime_tests.native.cosine_abi import function_for
from runtime_tests.parity import values
from runtime_tests.parity.cases import EPSILON_FORMS, AllPairs

WIDEST = cosines.kernel(cpu.instruction_sets()[0])
# Few queries and many, as A and as B. Each takes its own path on every instruction set.
PATHS = [((2, 70), (13, 70)), ((13, 70), (2, 70)), ((11, 5), (19, 5)), ((19, 5), (11, 5))]


def test_known_values():
    a = np.float32([[3, 4], [0, 0], [3e37, 4e37], [np.inf, 1]])
    b = np.float32([[4, 3], [-3 * 2.0**-149, -4 * 2.0**-149], [np.nan, 0]])
    expected = [[0.96, -1, np.nan], [0, 0, np.nan], [0.96, -1, np.nan], [np.nan] * 3]
    pair = AllPairs("float32", a.shape, b.shape)
    for c in (WIDEST(pair, a, b), reference.pairwise_cosine_similarity(a, b, pair.attributes)):
        np.testing.assert_allclose(c, expected, rtol=3e-7)
    clamped = dataclasses.replace(pair, min_product=48)
    np.testing.assert_allclose(WIDEST(clamped, a, b)[::2, 0], [0.5, 0.96], rtol=3e-7)


def test_every_tile_and_every_batch(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    cosines.assert_contract(run, cosines.every_tile(type_name), ["zero rows"])
    cosines.assert_contract(run, cosines.every_batch(type_name), ["any magnitude"])


def test_every_kind_of_value_on_either_side(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    kinds = itertools.product(values.KINDS, repeat=2)
    settings = itertools.cycle(itertools.product(EPSILON_FORMS, [0, 0, 0, 1e-16, 1e30]))
    for index, (a_kind, b_kind) in enumerate(kinds):
        for shapes, setting in itertools.product(
            PATHS[index % 2 :: 2], [("none", 0), next(settings)]
        ):
            pair = AllPairs(type_name, *shapes, (-1,), *setting)
            a, b = pair.make(a_kind)[0], pair.make(b_kind)[1]
            assert cosines.error_of(run, pair, a, b) <= 1, (pair, a_kind, b_kind)


@pytest.mark.parametrize(("wide", "narrow"), cosines.MIXTURES)
def test_a_narrower_input(instruction_set, wide, narrow):
    run = cosines.kernel(instruction_set)
    pairs = cosines.narrowed(cosines.every_tile(wide) + cosines.every_batch(wide), narrow)
    for index, pair in enumerate(pairs[::11]):
        a, b = pair.make(["zero rows", "any magnitude", "not finite"][index % 3])
        place = hosts.PLACEMENTS[index % len(hosts.PLACEMENTS)]
        assert cosines.error_of(run, pair, place(a), place(b)) <= 1, pair


@pytest.mark.parametrize("narrow", ["float16", "bfloat16", "int8", "uint8"])
def test_absorbing_a_cast_does_not_change_a_bit(instruction_set, narrow):
    run = cosines.kernel(instruction_set)
    for queries in [*range(1, 14), 150]:
        pair = AllPairs("float32", (queries, 133), (151, 133), b_type=narrow)
        a, b = pair.make()
        widened = run(dataclasses.replace(pair, b_type=None), a, b.astype(np.float32))
        assert run(pair, a, b).tobytes() == widened.tobytes(), pair


@pytest.mark.parametrize("shape", [(2, 70), (300, 11)], ids=str)
def test_no_result_lies_past_one(instruction_set, type_name, shape):
    rows = AllPairs(type_name, (300, shape[1]), shape).make()[0]
    run, pair = cosines.kernel(instruction_set), AllPairs(type_name, shape, (600, shape[1]))
    table = np.concatenate([rows * 1.7, rows * -1.7]).astype(rows.dtype)
    scores = [run(pair, queries, table) for queries in rows.reshape(-1, *shape)]
    assert (np.min(scores), np.max(scores)) == (-1, 1)


@pytest.mark.parametrize("kind", ["ordinary", "one dominant", "constant"])
@pytest.mark.parametrize(
    ("queries", "lengths"), [(4, [384]), (2, [20_000]), (100, [384]), (60, range(12, 21))], ids=str
)
def test_it_is_as_accurate_as_a_matrix_product(instruction_set, queries, lengths, kind):
    """The product sums in plain order. It is exact on constant rows of 16, so lengths vary."""
    errors = []
    for length in lengths:
        pair = AllPairs("float32", (queries, length), (max(queries, 40), length))
        a, b = map(np.abs, pair.make(kind))
        exact = reference.pairwise_cosine_similarity(a, b, pair.attributes)
        u, v = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        product = np.array([np.cumsum(row * v, axis=1)[:, -1] for row in u])
        errors.append(
            [
                np.abs(c - exact).max()
                for c in (cosines.kernel(instruction_set)(pair, a, b), product)
            ]
        )
    ours, theirs = np.max(errors, axis=0)
    assert ours <= theirs + 2 * np.finfo(np.float32).eps


def test_epsilons_of_any_magnitude(instruction_set, type_name, monkeypatch):
    rng = np.random.default_rng(0)
    for index in range(60):
        limit = 1023 if index % 3 == 0 or type_name == "float64" else 150
        sizes = np.ldexp(rng.uniform(0.5, 1, 4), rng.integers(-limit - 50, limit, 4))
        *epsilons, min_product = (sizes * (rng.random(4) < 0.4)).tolist()
        monkeypatch.setitem(EPSILON_FORMS, "drawn", dict(zip(spec.EPSILONS, epsilons, strict=True)))
        pair = AllPairs(type_name, *PATHS[index % 4], (-1,), "drawn", min_product)
        cosines.assert_contract(cosines.kernel(instruction_set), [pair], ["any magnitude", "tiny"])


def test_threads_do_not_change_a_bit(type_name):
    for pair in cosines.threaded_searches(type_name):
        a, b = pair.make("zero rows")
        assert cosines.error_of(WIDEST, pair, a, b) <= 1, pair
        for name in cpu.instruction_sets():
            expected = cosines.kernel(name)(pair, a, b)
            for threads in (2, 3):
                pool = hosts.thread_pool(threads)
                assert cosines.kernel(name, pool)(pair, a, b).tobytes() == expected.tobytes(), pair
                assert pool.calls, pair


def test_a_row_s_scores_do_not_depend_on_its_place_or_neighbours(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    for shapes in PATHS:
        pair = AllPairs(type_name, *shapes, min_product=0.5)
        a, b = pair.make("any magnitude")
        backwards = run(pair, a[::-1].copy(), b[::-1].copy())
        assert run(pair, a, b).tobytes() == backwards[::-1, ::-1].tobytes(), pair


def test_guard_pages_odd_addresses_and_a_result_over_an_input(instruction_set, type_name):
    run = cosines.kernel(instruction_set)
    for pair in cosines.every_tile(type_name)[::3]:
        a, b = pair.make("zero rows")
        expected = run(pair, a, b)
        for place in hosts.PLACEMENTS:
            assert run(pair, *map(place, (a, b, -expected))).tobytes() == expected.tobytes(), pair
    for pair in cosines.threaded_searches(type_name)[:2]:
        tensors = pair.make()
        expected = run(pair, *tensors)
        over = max(tensors, key=np.size).reshape(-1)[-expected.size :]
        assert run(pair, *tensors, over).tobytes() == expected.tobytes(), pair


@pytest.mark.parametrize(
    "shapes", [((0, 4), (3, 4)), ((2, 4), (0, 3, 4)), ((3, 0), (2, 0))], ids=str
)
def test_empty_inputs(shapes):
    c = WIDEST(AllPairs("float32", *shapes), *(np.empty(shape, np.float32) for shape in shapes))
    assert c.tobytes() == bytes(c.nbytes)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "changes", "cause"),
    [
        ((2, 4), (4,), {}, "rank 2 or more"),
        ((2, 4), (2, 1), {}, "equal extents"),
        ((2, 1, 4), (3, 1, 4), {}, "do not broadcast"),
        ((2**40, 1), (2**40, 1), {}, "64 bits"),
        ((2, 4), (-1, 4), {}, "negative"),
        ((2, 4), (3, 4), {"first_axis": 0}, "last axis alone"),
        ((2, 4), (3, 4), {"axis_count": 2}, "out of range"),
        ((2, 4), (3, 4), {"a_shape": None}, "shape is null"),
        ((2, 4), (3, 4), {"type": 7}, "type must be"),
        ((2, 4), (3, 4), {"min_product": -1.0}, "min_product"),
        ((2, 4), (3, 4), {}, "pointer is null"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(a_shape, b_shape, changes, cause):
    pair = AllPairs("float32", a_shape, b_shape)
    problem = pair.problem
    for field, value in changes.items():
        setattr(problem, field, value)
    with pytest.raises(L2NormError, match=cause):
        native.check(function_for(pair)(problem, None, None, None, None))
