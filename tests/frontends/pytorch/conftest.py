from collections import Counter

import pytest
import torch

from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.setup import Setup


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def counts(monkeypatch):
    """How many "plans" were made, and how many "runs" of any there were."""
    found = Counter()

    def count(owner, method, key):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *x: found.update([key]) or original(*x))

    count(Setup, "compiled", "plans")
    count(Plans, "run", "runs")
    count(Halves, "backward", "runs")
    return found
