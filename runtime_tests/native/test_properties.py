"""What must hold whatever the oracle says. The first test checks the oracle itself."""

import dataclasses

import numpy as np
import pytest
import torch

from l2norm import reference
from l2norm.native import cpu
from l2norm.wide import Wide
from runtime_tests.native import hosts, shapes
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import CAbi
from runtime_tests.parity.cases import EPSILON_FORMS, Case

WIDEST = CAbi(cpu.instruction_sets()[0])


def random_cases(type_name, count=25):
    rng = np.random.default_rng(0)
    sizes = zip(*(rng.integers(1, high, count).tolist() for high in (20, 700, 40)), strict=True)
    return [
        Case(type_name, (outer, length, inner if inner % 2 else 1), (1,))
        for outer, length, inner in sizes
    ]


@pytest.mark.parametrize("form", EPSILON_FORMS)
def test_gradient_agrees_with_autograd_and_finite_differences(form):
    case = Case("float64", (10, 6), form=form, scale="each")
    dy, x, scale = values.make(case, "around the clamp")
    sum_epsilon, min_norm, norm_epsilon = case.attributes.epsilons
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, scale)]
    norm = (leaves[0].square().sum(-1, keepdim=True) + sum_epsilon).sqrt()
    y = leaves[0] / (norm.clamp_min(min_norm) + norm_epsilon) * leaves[1]
    expected = torch.autograd.grad(y, leaves, torch.tensor(dy))

    kernel = WIDEST.gradient(case)(dy, x, scale)
    arguments = dy, x, case.attributes, scale
    for actual in (kernel, (reference.gradient(*arguments), reference.scale_gradient(*arguments))):
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours.astype(float), theirs, rtol=1e-11)

    step = case.generator("step").standard_normal(x.shape) * np.abs(x) * 1e-6
    ahead, behind = (WIDEST.forward(case)(x + sign * step, scale) for sign in (1, -1))
    slope = ((ahead - behind) * dy).sum(-1) / 2
    np.testing.assert_allclose((kernel[0] * step).sum(-1), slope, rtol=1e-6)


def test_without_epsilon_the_gradient_is_the_textbook_one():
    case = Case("float64", (5, 33))
    dy, x, _ = values.make(case)
    norm = np.linalg.norm(x, axis=-1, keepdims=True)
    y = x / norm
    expected = (dy - y * (dy * y).sum(-1, keepdims=True)) / norm
    np.testing.assert_allclose(WIDEST.gradient(case)(dy, x, None)[0], expected, atol=1e-15)


@pytest.mark.parametrize("type_name", ["float32", "float64"])
def test_unit_norm_scale_invariance_and_orthogonal_gradient(type_name):
    eps = np.finfo(type_name).eps
    for case in random_cases(type_name):
        dy, x, _ = values.make(case)
        y = WIDEST.forward(case)(x, None)
        wide_y = Wide.of(y)
        assert np.asarray(abs((wide_y * y).sum(1) - 1)).max() <= 8 * eps
        assert np.array_equal(WIDEST.forward(case)(x * 1024, None), y)
        np.testing.assert_allclose(WIDEST.forward(case)(x * 2.0**100, None), y, rtol=6 * eps)
        dx, _ = WIDEST.gradient(case)(dy, x, None)
        along_x = np.asarray(abs((Wide.of(dx) * x).sum(1)))
        assert (along_x <= 10 * eps * np.linalg.norm(dy, axis=1)).all()


def test_a_row_has_the_same_bits_whatever_its_neighbours(instruction_set, type_name, direction):
    backend = CAbi(instruction_set)
    long_rows = [Case(type_name, shape, (1,)) for shape in [(3, 40_000, 1), (2, 2500, 5)]]
    for case in random_cases(type_name) + long_rows:
        dy, x, _ = values.make(case)
        crowd = values.make(case, "not finite")[:2]
        crowd[0][-1, :, -1], crowd[1][-1, :, -1] = dy[0, :, 0], x[0, :, 0]
        alone = dataclasses.replace(case, shape=(1, case.shape[1], min(case.shape[2], 2)))
        pair = (np.ascontiguousarray(tensor[:1, :, :2]) for tensor in (dy, x))
        [first], [last] = (
            [np.frombuffer(bits, case.dtype).reshape(on.shape) for bits in run]
            for on, run in [
                (alone, hosts.outputs(backend, alone, direction, *pair, None)),
                (case, hosts.outputs(backend, case, direction, *crowd, None)),
            ]
        )
        assert first[0, :, 0].tobytes() == last[-1, :, -1].tobytes(), case


@pytest.mark.parametrize("shape", [(200, 40, 1), (2, 11, 100), (100, 3, 2)], ids=str)
def test_careful_rows_leave_their_neighbours_alone(instruction_set, type_name, direction, shape):
    case = Case(type_name, shape, (1,), scale="each")
    plain, mixed = values.make(case), hosts.with_careful_rows(case)
    untouched = np.broadcast_to((plain[1] == mixed[1]).all(1, keepdims=True), shape).ravel()
    alone, among = (
        np.frombuffer(hosts.outputs(CAbi(instruction_set), case, direction, *on)[0], case.dtype)
        for on in (plain, mixed)
    )
    assert 0.5 < untouched.mean() < 0.9
    assert alone[untouched].tobytes() == among[untouched].tobytes()


def test_threads_do_not_change_a_bit(type_name, direction):
    for case in shapes.threaded(type_name):
        tensors = values.make(case)
        for name in cpu.instruction_sets():
            expected = hosts.outputs(CAbi(name), case, direction, *tensors)
            for threads in (2, 3):
                backend = CAbi(name, hosts.thread_pool(threads))
                assert hosts.outputs(backend, case, direction, *tensors) == expected, case
                assert backend.pool.calls or (direction == "gradient" and case.scale), case


def test_small_tensors_stay_on_one_thread():
    case, pool = Case("float32", (16, 384)), hosts.thread_pool(2)
    CAbi(cpu.instruction_sets()[0], pool).forward(case)(values.make(case)[1], None)
    assert pool.calls == 0
