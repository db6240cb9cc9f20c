"""Channel shuffles and pixel unshuffles, against PyTorch."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from tests.support import assert_close
from tests.weights.networks import exported, seeded


def shuffled(x, groups):
    return x.view(x.shape[0], groups, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


def space_to_depth(x):
    """Phases before channels, and other periods down and across."""
    batch, channels, rows, columns = x.shape
    split = x.view(batch, channels, rows // 3, 3, columns // 2, 2)
    return split.permute(0, 5, 3, 1, 2, 4).reshape(batch, 6 * channels, rows // 3, columns // 2)


MOVES = {
    "two groups": (lambda x: shuffled(torch.cat([x, x.tanh()], 1), 2), 24),
    "six groups": (lambda x: shuffled(torch.cat([x, x.tanh()], 1), 6), 24),
    "unshuffle": (lambda x: functional.pixel_unshuffle(x, 2), 48),
    "space to depth": (space_to_depth, 72),
}


class Between(nn.Module):
    def __init__(self, name, groups=1):
        super().__init__()
        self.move, channels = MOVES[name]
        self.first = nn.Conv2d(4, 12, 3, padding=1)
        self.second = nn.Conv2d(channels, 24, 3, padding=1, groups=groups)

    def forward(self, x):
        return self.second(self.move(self.first(x).relu()))


class Unit(nn.Module):
    """Half of the channels pass by, as in ShuffleNet V2."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 6, 1)

    def forward(self, x):
        passing, changing = x.chunk(2, 1)
        return shuffled(torch.cat([passing, self.conv(changing).relu()], 1), 2)


X = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))


def expected(module):
    return copy.deepcopy(module).double()(X.double()).detach().numpy()


def shape_of(step):
    return json.loads(step.results[0].removeprefix("f32"))


def inner_steps(module):
    """Checks the values, and gives the steps from the first convolution to the last."""
    model = kiln.compile(exported(seeded(module), X), kernels="generated")
    assert_close(model(X), expected(module), 1e-5)
    steps = model.plan().steps
    convs = [i for i, step in enumerate(steps) if step.op == "conv"]
    return steps[convs[0] : convs[-1] + 1]


@pytest.mark.parametrize("name", MOVES)
def test_the_next_convolution_needs_no_copy(name):
    assert [step.op for step in inner_steps(Between(name))] == ["conv", "conv"]


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("groups", [3, 24])
def test_a_grouped_convolution_reads_it_channels_last(name, groups):
    steps = inner_steps(Between(name, groups))
    _, rows, columns, _ = shape_of(steps[-1])
    assert all(shape_of(step)[-2:] != [rows, columns] for step in steps)


def test_a_shuffle_with_two_readers_is_stored_by_one_kernel():
    steps = inner_steps(nn.Sequential(nn.Conv2d(4, 12, 1), Unit(), Unit(), Unit(), Unit()))
    assert [step.op for step in steps] == ["conv", *["conv", "elementwise"] * 3, "conv"]


def test_new_weights_take_the_shuffle_too():
    old, new = seeded(Between("unshuffle")), seeded(Between("unshuffle"), seed=1)
    model = kiln.compile(exported(old, X))
    model(X)
    assert_close(model.update(new.state_dict())(X), expected(new), 1e-5)
