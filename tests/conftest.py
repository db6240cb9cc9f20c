import pytest

from mlx_kiln.ir.verify import verify
from mlx_kiln.passes import pipeline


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
