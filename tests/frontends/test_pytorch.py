"""PyTorch modules, compiled directly."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch import nn

import mlx_kiln as kiln
from tests.support import assert_close
from tests.weights.networks import small_unet, unet_inputs


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.head, self.gain = nn.Linear(8, 8), 2.0
        self.body[1].running_mean.normal_()
        self.eval()

    def forward(self, image, extras=None, flip=False):
        if image.shape[-1] % 2:
            image = nn.functional.pad(image, (0, 1))
        y = self.gain * self.head(self.body(image).movedim(1, -1))
        y = y + extras["shift"] if extras else y
        return {"y": -y if flip else y, "more": (y.mean(), None)}


def assert_agrees(compiled, module, *positional, **named):
    result, expected = compiled(*positional, **named), module(*positional, **named)
    assert result.keys() == expected.keys() and result["more"][1] is None
    assert_close(result["y"], expected["y"].detach(), 1e-5)


def test_every_size_and_kind_of_call_shares_the_weights(tmp_path):
    module = Network()
    compiled = kiln.compile(module, kernels="stock")
    assert compiled.weights.keys() == module.state_dict().keys() and compiled.gain == 2
    images = [torch.randn(1, 3, 4, 4), torch.randn(2, 3, 3, 5)]
    assert_agrees(compiled, module, images[0])
    assert_agrees(compiled, module, images[1], {"shift": torch.randn(8)}, flip=True)
    first, second = (
        {*each.plans.first_stages[0].program.weights} for each in compiled._runner._traced()
    )
    assert {"body.0.weight", "head.weight"} <= {weight.name for weight in first & second}
    assert "body.0/Conv" in {name for step in compiled.plan().steps for name in step.nodes}
    compiled.save(tmp_path / "network.kiln")
    assert_agrees(kiln.compile(tmp_path / "network.kiln"), module, images[0])


def test_it_follows_the_module_and_an_update_leaves_the_module_alone(monkeypatch):
    module, image = Network(), torch.randn(1, 3, 4, 4)
    compiled = kiln.compile(module, kernels="stock")
    compiled(image.numpy())
    with monkeypatch.context() as patch:
        patch.delattr(torch.export, "export")
        module.load_state_dict({name: x + 1 for name, x in module.state_dict().items()})
        assert_agrees(compiled, module, image)
        module.head.weight.data *= 2
        assert_agrees(compiled, module, image)
        twin = copy.deepcopy(module)
        twin.head.bias.data += 3
        compiled.update({"head.bias": twin.head.bias})
        assert_agrees(compiled, twin, image)
        assert not torch.equal(module.head.bias, twin.head.bias)
    module.gain = twin.gain = 3.0
    assert_agrees(compiled, twin, image)


def test_an_exported_program():
    module, image = Network(), torch.randn(1, 3, 4, 4)
    compiled = kiln.compile(torch.export.export(module, (image,)), kernels="stock")
    assert_agrees(compiled, module, image)
    assert "head.weight" in compiled.weights
    with pytest.raises(kiln.UnsupportedError, match="PyTorch cannot export"):
        compiled(torch.randn(1, 3, 6, 6))


def test_a_module_in_training_mode_is_refused():
    with pytest.raises(kiln.UnsupportedError, match="training mode"):
        kiln.compile(Network().train())(torch.randn(2, 3, 4, 4))


def test_pickling_keeps_an_update():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    compiled = kiln.compile(module).update({"bias": np.array([5.0, 6.0])})
    expected = x @ module.weight.detach().T + torch.tensor([5.0, 6.0])
    assert_close(pickle.loads(pickle.dumps(compiled))(x), expected, 1e-5)


def test_pytorch_is_not_imported_for_other_models():
    script = "import sys, mlx_kiln; mlx_kiln.compile(abs); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_unet_runs_at_sizes_that_take_different_branches():
    unet = small_unet()
    compiled = kiln.compile(unet)
    for size in ((8, 8), (7, 5)):
        inputs = unet_inputs(*size)
        assert_close(compiled(*inputs).sample, unet(*inputs).sample.detach(), 1e-4)


def test_a_write_to_a_weight_that_is_stored_channels_last():
    module, x = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last), torch.randn(1, 4, 3, 3)
    compiled = kiln.compile(module, kernels="stock")
    compiled(x)
    module.weight.data += 1
    assert_close(compiled(x), module(x).detach(), 1e-5)


class Streaming(nn.Module):
    def forward(self, x, cache=None, remember=False):
        if cache is not None:
            cache.append(x)
        if remember:
            self.last = 2 * x
        return SimpleNamespace(keys=[x + 1])


def test_state_is_returned_or_refused_and_never_lost_in_silence():
    compiled, x = kiln.compile(Streaming(), kernels="stock"), torch.randn(3)
    assert_close(compiled(x).keys[0], x + 1, 1e-6)
    with pytest.raises(kiln.UnsupportedError, match="changes a list"):
        compiled(x, [])
    with pytest.warns(UserWarning, match="stores a result in 'last'"):
        assert_close(compiled(x, remember=True).keys[0], x + 1, 1e-6)
    assert not hasattr(compiled.original, "last")
    with pytest.raises(kiln.UnsupportedError, match="writes to its argument 'input'"):
        kiln.compile(nn.ReLU(inplace=True))(x)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count, self.counts, self.is_first = function, 0, [0], True
        self.register_buffer("total", torch.zeros(()))

    def forward(self, *inputs):
        return self.function(self, *inputs)


CHANGES = {
    "count": lambda m: setattr(m, "count", m.count + 1),
    "counts.0": lambda m: m.counts.__setitem__(0, m.counts[0] + 1),
    "new": lambda m: setattr(m, "new", getattr(m, "new", 0) + 1),
    "total": lambda m: setattr(m, "total", m.total + 1),
    "is_first": lambda m: setattr(m, "is_first", False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_changes_itself_warns_and_is_left_as_it_was(name):
    module = Applying(lambda m, x: CHANGES[name](m) or 2 * x)
    with pytest.warns(UserWarning, match=f"changes '{name}'"):
        assert kiln.compile(module)(torch.ones(1)).item() == 2
    assert (module.count, module.counts, module.total.item(), module.is_first) == (0, [0], 0, True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_module_that_notes_its_inputs_size_keeps_no_state():
    module = Applying(lambda m, x: setattr(m, "count", len(x)) or m.count * x)
    assert kiln.compile(module)(torch.ones(3)).tolist() == [3] * 3


HIDDEN = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 1, 1]]).logical_not()
MISEXPORTED = {
    "squeeze of a long axis": (lambda _, x: (2 * x).squeeze(1).squeeze((0, 2)), ()),
    "logsigmoid": (lambda _, x: nn.functional.logsigmoid(100 * x), ()),
    **{
        f"a wholly masked row, by {mask.dtype}": (
            lambda _, x, mask: nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask),
            (mask,),
        )
        for mask in (~HIDDEN, torch.zeros(3, 3).masked_fill(HIDDEN, -torch.inf))
    },
}


@pytest.mark.parametrize(("function", "others"), MISEXPORTED.values(), ids=MISEXPORTED)
def test_ops_whose_meaning_the_exporter_would_change(function, others):
    module, x = Applying(function), torch.linspace(-2, 2, 24).reshape(1, 2, 3, 4)
    assert_close(kiln.compile(module)(x, *others), module(x, *others), 1e-5)


def test_no_gradient_passes_a_detach_even_after_saving(tmp_path):
    def straight_through(module, x):
        return x * (x + (x.round() - x).detach()) + module.total.detach() * x.long().detach()

    module, x = Applying(straight_through), torch.linspace(-2, 2, 6, requires_grad=True)
    module(x).sum().backward()
    model, values = kiln.compile(module), mx.array(x.detach().numpy())
    assert_close(model(values), module(x).detach(), 1e-6)
    model.save(tmp_path / "model.kiln")
    for each in (model, kiln.compile(tmp_path / "model.kiln")):
        assert_close(mx.grad(lambda x, each=each: each(x).sum())(values), x.grad, 1e-6)


def detaching_in_place(module, x):
    y = x * 2
    y.detach_()
    return y * x


def writing_through_a_detach(module, x):
    y = x * 2
    y.detach()[1:].add_(1)
    return y * x


def writing_to_a_detached_result(module, x):
    return (x * 2).detach().add_(1) * x


def detaching_in_a_branch(module, x):
    return torch.cond(x.sum() > 0, lambda x: x * x.detach(), lambda x: x * 2, (x,))


def detaching_a_branch(module, x):
    return x * torch.cond(module.total.sum() > 0, lambda x: x * 2, lambda x: x * 3, (x,)).detach()


@pytest.mark.parametrize(
    "function",
    [
        detaching_in_place,
        writing_through_a_detach,
        writing_to_a_detached_result,
        detaching_in_a_branch,
        detaching_a_branch,
    ],
)
def test_other_spellings_of_detach(function):
    module, x = Applying(function), torch.linspace(1, 2, 6, requires_grad=True)
    module(x).sum().backward()
    model, values = kiln.compile(module), mx.array(x.detach().numpy())
    assert_close(model(values), module(x).detach(), 1e-6)
    assert_close(mx.grad(lambda x: model(x).sum())(values), x.grad, 1e-6)


def test_an_average_pools_divisor_is_refused_and_not_dropped():
    with pytest.raises(kiln.UnsupportedError, match="divisor_override"):
        kiln.compile(nn.AvgPool2d(2, divisor_override=1))(torch.ones(1, 1, 2, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_refused_by_name():
    with pytest.raises(kiln.UnsupportedError, match="TorchScript"):
        kiln.compile(torch.jit.script(nn.Linear(2, 2)))(torch.ones(2))
