import pytest

from mlx_kiln.ir.verify import verify
from mlx_kiln.passes import pipeline
from mlx_kiln.runtime import targets, tuner
from mlx_kiln.runtime.checks import safety


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="every exported model, and downloads")
    parser.addoption("--exports", help="a folder in which to keep exported models between runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True, scope="session")
def verify_after_every_pass():
    def verifying(run):
        def verified(graph, context):
            result = run(graph, context)
            verify(result)
            assert [out.type for out in result.outputs] == [out.type for out in graph.outputs]
            return result

        return verified

    with pytest.MonkeyPatch.context() as patch:
        for name, run in pipeline.PASSES.items():
            patch.setitem(pipeline.PASSES, name, verifying(run))
        yield


@pytest.fixture
def remembered(monkeypatch):
    """Timings and verdicts go into this dict, which starts empty, and not into the disk cache."""
    entries = {}

    def remember(shelf, key, make):
        return entries[key] if key in entries else entries.setdefault(key, make())

    for module in (safety, tuner):
        monkeypatch.setattr(module, "cached", remember)
    return entries


@pytest.fixture
def untried(monkeypatch, remembered):
    """This machine's target is treated as Metal is, with verdicts of its own."""
    monkeypatch.setattr(safety, "UNTRIED_TARGETS", set(targets.available()))
    return remembered
