import mlx.core as mx
import pytest

from tests import simulated_cuda


@pytest.fixture(params=["own tile", "Hopper's tile"])
def any_tile(request, monkeypatch):
    """Runs a test on this machine's matrix tile, and on the simulator's copy of Hopper's."""
    if request.param == "Hopper's tile":
        if mx.is_available(mx.gpu):
            pytest.skip("it stands in for a GPU")
        simulated_cuda.install(monkeypatch)
