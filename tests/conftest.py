from types import SimpleNamespace

import hypothesis
import mlx.core as mx
import pytest

from mlx_kiln.codegen.variant import VARIANTS
from mlx_kiln.compiler import accounts, choice, plan_cache, rates, tuning
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.ir import OPS
from mlx_kiln.ir.verify import verify
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.setup import Setup
from mlx_kiln.passes import pipeline
from mlx_kiln.runtime import targets
from tests import metal_routes


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="every exported model, and downloads")
    parser.addoption("--exports", help="a folder in which to keep exported models between runs")
    parser.addoption("--rewrite", action="store_true", help="update the golden files")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    hypothesis.settings.register_profile(
        "seeded",
        max_examples=10 if config.getoption("--slow") else 1,  # each test multiplies this
        derandomize=True,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True, scope="session")
def verify_after_every_pass():
    def verifying(run):
        def verified(*arguments):
            result, (*_, graph, _) = run(*arguments), arguments
            verify(result)
            assert [out.type for out in result.outputs] == [out.type for out in graph.outputs]
            return result

        return verified

    with pytest.MonkeyPatch.context() as patch:
        for passes in (pipeline.NORMALISING, choice.CHOOSING):
            for name, run in passes.items():
                patch.setitem(passes, name, verifying(run))
        yield


@pytest.fixture(autouse=True, scope="session")
def plan_afresh():
    """Tests patch the compiler, so a plan from an earlier one would prove nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_cache, "is_usable", lambda: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def plan_by_the_table():
    """On a GPU, what a test expects must not depend on timings, and every plan runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accounts, "may_choose", lambda _: False)
        patch.setattr(rates, "is_for_this_gpu", lambda _: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def full_float32_on_a_gpu():
    """Plain MLX gives many of the expected values, and there it would shorten their products."""
    with targets.with_tf32(targets.available() == ["host"]):
        yield


@pytest.fixture
def stored_plans(monkeypatch, tmp_path):
    """Plans are cached as usual, in this folder."""
    monkeypatch.setattr(plan_cache, "is_usable", lambda: True)
    monkeypatch.setattr(plan_cache, "_SHELF", str(tmp_path / "plans"))
    return tmp_path / "plans"


@pytest.fixture
def remembered(monkeypatch):
    """Timings and verdicts go into this dict, which starts empty, and not into the disk cache."""
    entries = {}

    def remember(shelf, key, make):
        return entries[key] if key in entries else entries.setdefault(key, make())

    for module in (first_use, tuning):
        monkeypatch.setattr(module, "cached", remember)
    return entries


@pytest.fixture
def untried(monkeypatch, remembered):
    """This machine's target is treated as Metal is, with verdicts of its own."""
    monkeypatch.setattr(first_use, "UNTRIED_TARGETS", set(targets.available()))
    return remembered


@pytest.fixture
def own_registry(monkeypatch):
    """Variants that a test registers are gone after it."""
    for op in OPS:
        monkeypatch.setitem(VARIANTS, op, dict(VARIANTS[op]))


@pytest.fixture
def golden(request):
    """Compares text with a file in `golden/` beside the test, or with --rewrite writes the file."""

    def compare(name, text):
        path = request.path.parent / "golden" / name
        if request.config.getoption("--rewrite"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), "if this is meant, run pytest --rewrite"

    return compare


@pytest.fixture(autouse=True, scope="session")
def refuse_unequal_padding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "conv_general", metal_routes.refusing_unequal_padding)
        yield


@pytest.fixture
def counts(monkeypatch):
    """The graphs that have been planned, and the number of times that any plan has run."""
    seen, compiled, run = SimpleNamespace(plans=[], runs=0), Setup.compiled, Plans.run

    def planning(setup, graph, *rest):
        seen.plans.append(graph)
        return compiled(setup, graph, *rest)

    def running(*arguments):
        seen.runs += 1
        return run(*arguments)

    monkeypatch.setattr(Setup, "compiled", planning)
    monkeypatch.setattr(Plans, "run", running)
    return seen
