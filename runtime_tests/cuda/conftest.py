import pytest

from runtime_tests.parity.backends.cuda import Cuda, Emulated


@pytest.fixture(params=[Emulated, pytest.param(Cuda, marks=pytest.mark.gpu)])
def kernels(request):
    """The same test runs on the emulator and, where there is one, on a GPU."""
    backend = request.param()
    if reason := backend.unavailable():
        pytest.skip(reason)
    return backend
