"""A call that writes, draws or returns views has eager PyTorch's gradients and state."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import Applying, assert_same, noise, stock


def layers(function):
    module = Applying(function, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    module.register_buffer("table", noise(4))
    return module.train()


def assert_like_eager(module, step):
    """Return the compiled model. Its second step runs the gradient's own forward pass."""
    twin, found = copy.deepcopy(module), []
    for each in (model := stock(module), twin):
        torch.manual_seed(1)
        inputs = [noise(5, 4, seed=seed).requires_grad_() for seed in range(2)]
        for x in inputs:
            step(each, x)
        gradients = [x.grad for x in (*inputs, *each.parameters())]
        found.append([gradients, each.state_dict(), torch.rand(2)])
    assert_same(*found, 1e-4)
    return model


def once(model, x):
    model(x).sin().sum().backward()


def twice(model, x):
    (model(x) * model(2 * x)).sum().backward()


def writing_after_reading(own, x):
    y = own.linear(x) * own.table
    own.table.data.mul_(2)
    return y


def writing_before_reading(own, x):
    own.table.data = own.table * 2
    return own.linear(x) * own.table


def clamping_what_is_saved(own, x):
    y = own.linear(x).sigmoid()
    y.data.clamp_(0.4, 0.6)
    return 2 * y


def in_a_checkpoint(is_reentrant):
    return lambda own, x: checkpoint(own.norm, own.linear(x), use_reentrant=is_reentrant)


@pytest.mark.parametrize(
    "function",
    [
        writing_after_reading,
        writing_before_reading,
        clamping_what_is_saved,
        in_a_checkpoint(False),
        in_a_checkpoint(True),
    ],
)
def test_a_write_that_the_backward_pass_reads_or_repeats(function):
    with pytest.warns(kiln.FallbackWarning, match="writes to a tensor"):
        assert_like_eager(layers(function), twice)


def test_a_recurrent_layers_dropout():
    module = Applying(lambda own, x: own.layers(x)[0], layers=nn.GRU(4, 2, 2, dropout=0.5))
    with pytest.warns(kiln.FallbackWarning, match="recurrent"):
        assert_like_eager(module.train(), once)


def test_a_codebook_that_no_gradient_reads_is_updated_by_a_joint_graph():
    def quantised(own, x):
        y = own.linear(x)
        nearest = own.table[(y * own.table).argmax(1), None]
        own.table.data = 0.9 * own.table + y.detach().mean(0)
        return y + (nearest - y).detach()

    assert assert_like_eager(layers(quantised), twice)._runner.planner.joints


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])
def test_a_batch_norm_is_evaluated_and_then_trained_before_one_backward_pass(mode):
    def step(model, x):
        evaluated = model.eval()(x)
        with mode():
            trained = model.train()(2 * x)
        (evaluated * trained).sum().backward()

    assert_like_eager(layers(lambda own, x: own.norm(own.linear(x))), step)


def test_a_write_in_place_between_the_passes_is_refused_only_where_eager_refuses_it():
    def step(model, x):
        y = x * x
        y += model(y)
        torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].sum().backward()

    assert_like_eager(nn.Sequential(nn.Tanh(), nn.Linear(4, 4)), step)
    for model in (module := nn.Linear(4, 4), stock(module)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(model, noise(5, 4).requires_grad_())


def test_a_write_through_data_to_a_result_that_the_gradient_reads():
    def step(model, x):
        (y := model(x)).data.clamp_(0.4, 0.6)
        y.sum().backward()

    assert_like_eager(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()), step)


def test_a_weight_that_is_frozen_between_the_passes_of_one_step():
    def step(model, x):
        y, is_second = model.requires_grad_()(x), x is not first.setdefault(model, x)
        model.requires_grad_(is_second)
        y.sum().backward()

    first = {}
    assert_like_eager(nn.Linear(4, 4), step)


def test_a_checkpoint_around_the_model_takes_the_gradient_of_its_second_run():
    module = nn.utils.spectral_norm(nn.Linear(4, 4))
    assert_like_eager(module, lambda f, x: checkpoint(f, x, use_reentrant=False).sum().backward())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_frozen_arguments_gives_no_gradient():
    module = layers(lambda own, x: x * checkpoint(own.linear, x.detach(), use_reentrant=True))
    assert_like_eager(module, once)


def test_a_module_that_turns_gradients_on():
    def function(own, x):
        scale = x.sum()
        with torch.enable_grad():
            return own.linear(x) * scale

    assert_like_eager(layers(function), lambda model, x: once(torch.no_grad()(model), x))


@pytest.mark.parametrize(
    "first",
    [
        lambda own, x: functional.dropout(own.linear(x)) * torch.bernoulli(x.detach().sigmoid()),
        lambda own, x: own.linear(x.relu_()),
        lambda own, x: own.linear(x).sin().chunk(2),
    ],
    ids=["draws", "written argument", "views"],
)
def test_an_unread_result_a_retained_graph_and_a_gradient_penalty(first, counts):
    def step(model, x):
        loss = model(x * 2)[0][0].sin().sum()
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    assert_like_eager(layers(lambda own, x: (first(own, x), own.norm(x))), step)
    assert counts["runs"] >= 4
