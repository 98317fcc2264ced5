import pytest

from l2norm import spec
from l2norm.native import cpu
from runtime_tests.parity.measure import DIRECTIONS


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(params=spec.TYPES)
def type_name(request):
    return request.param


@pytest.fixture(params=DIRECTIONS)
def direction(request):
    return request.param
