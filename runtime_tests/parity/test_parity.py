import pytest

from runtime_tests.parity import backends, cases
from runtime_tests.parity.measure import assert_promise_kept

CELLS = [
    pytest.param(
        backend,
        type_name,
        direction,
        id=f"{backend.name}-{type_name}-{direction}",
        marks=[getattr(pytest.mark, name) for name in backend.markers],
    )
    for backend in backends.discover()
    for type_name in backend.types
    for direction in backend.directions
]


@pytest.mark.parametrize(("backend", "type_name", "direction"), CELLS)
def test_back_end_keeps_its_promise(backend, type_name, direction):
    if "gpu" in backend.markers and (reason := backend.unavailable()):
        pytest.skip(reason)
    assert_promise_kept(backend, cases.sample(type_name, backend.case_count, direction), direction)
