"""PyTorch's names for weights that an exporter has computed, and not only renamed."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from benchmarks.zoo_models import Call
from tests.support import assert_close
from tests.weights.networks import adapter, exported, merged, seeded

X = torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(0))


def computing(kind, formula, *sizes, **options):
    subclass = type("Computing", (kind,), {"forward": formula})
    return lambda: subclass(*sizes, **options)


def equalised(self, x):
    return functional.linear(x, self.weight * 0.25, self.bias)


LINEAR = {
    "a factor": computing(nn.Linear, equalised, 8, 8),
    "no bias": computing(nn.Linear, equalised, 8, 8, bias=False),
    "on a matrix": computing(nn.Linear, lambda s, x: equalised(s, x[0])[None], 8, 8),
    "after a reshape": computing(nn.Linear, lambda s, x: equalised(s, x.view(2, 2, 8)), 8, 8),
    "after traced sizes": computing(
        nn.Linear, lambda s, x: equalised(s, x.view(len(x), x.shape[1], -1)), 8, 8
    ),
    "after a slice": computing(nn.Linear, lambda s, x: equalised(s, x[:, 1:]), 8, 8),
    "its bias too": computing(
        nn.Linear, lambda s, x: functional.linear(x, s.weight / 3, s.bias * 2), 8, 8
    ),
}
OTHERS = {
    "a convolution": computing(nn.Conv1d, lambda s, x: functional.conv1d(x, s.weight * 2), 4, 4, 1),
    "a layer norm": computing(
        nn.LayerNorm, lambda s, x: functional.layer_norm(x, (8,), 1 + s.weight, s.bias), 8
    ),
    "a group norm": computing(
        nn.GroupNorm, lambda s, x: functional.group_norm(x, 2, 1 + s.weight, s.bias), 2, 4
    ),
    "a batch norm": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
}
OLDER = [{}, {"input_names": ["x"], "output_names": ["y"]}]


def check_own_values_are_refused(layer, **export):
    module = seeded(nn.Sequential(layer()))
    model = kiln.compile(exported(module, X, **export), kernels="stock")
    with pytest.raises(kiln.UnsupportedError, match=r"'0\..*folded"):
        model.update(module.state_dict(), strict=False)
    assert_close(model(X), module(X), 1e-5)
    return model


@pytest.mark.parametrize("export", OLDER, ids=["unnamed", "named"])
@pytest.mark.parametrize("name", [*LINEAR, *OTHERS])
def test_a_state_dict_is_refused(name, export):
    check_own_values_are_refused((LINEAR | OTHERS)[name], **export)


@pytest.mark.parametrize("name", ["no bias", "a group norm", "a batch norm"])
def test_a_state_dict_is_refused_after_the_newer_exporter(name):
    model = check_own_values_are_refused((LINEAR | OTHERS)[name], dynamo=True)
    before = model(X)
    model.update(
        {name: torch.zeros(x.shape) for name, x in model.weights.items() if len(x.shape) > 1}
    )
    assert (model(X) != before).any()


@pytest.mark.parametrize("export", OLDER, ids=["unnamed", "named"])
@pytest.mark.parametrize("name", LINEAR)
def test_an_adapter_is_refused_also_after_saving(name, export, tmp_path):
    module = seeded(nn.Sequential(LINEAR[name]()))
    kiln.compile(exported(module, X, **export)).save(tmp_path / "model.kiln")
    with pytest.raises(kiln.UnsupportedError, match=r"'0\.weight'.*folded"):
        kiln.compile(tmp_path / "model.kiln").apply_lora(adapter({"0": (8, 8)})[0])


@pytest.mark.parametrize("export", OLDER, ids=["unnamed", "named"])
def test_plain_layers_take_any_values(export):
    module = seeded(nn.Sequential(nn.Linear(8, 8, bias=False), nn.GELU(), nn.Linear(8, 8)))
    model = kiln.compile(exported(module, X, **export), kernels="stock")
    module[0].weight *= 2
    assert_close(model.update({"0.weight": module[0].weight})(X), module(X), 1e-5)


@pytest.mark.parametrize("name", ["after a reshape", "after traced sizes"])
def test_an_adapter_is_refused_for_the_one_scaled_layer_among_plain_ones(name):
    module = seeded(nn.Sequential(nn.Linear(8, 8), LINEAR[name]()))
    model = kiln.compile(exported(module, X), kernels="stock")
    with pytest.raises(kiln.UnsupportedError, match=r"'1\.weight'.*folded"):
        model.apply_lora(adapter({"1": (8, 8)})[0])
    tensors, changes = adapter({"0": (8, 8)})
    model.apply_lora(tensors)
    assert_close(model(X), merged(module, (1, changes))(X.double()), 1e-5)


def test_a_fine_tuning_shows_a_factor_that_the_file_does_not():
    module = seeded(nn.Sequential(nn.Linear(8, 8), LINEAR["after a slice"]()))
    model = kiln.compile(exported(module, X), kernels="stock")
    tuned = {name: x + 0.03 * torch.randn(x.shape) for name, x in module.state_dict().items()}
    with pytest.raises(kiln.UnsupportedError, match=r"'1\.weight'.*folded"):
        model.update(tuned)


def test_a_vision_transformer_takes_an_adapter_for_each_layer():
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    vit = Dinov2Model(Dinov2Config(num_hidden_layers=1, **sizes))
    module, x = seeded(Call(vit, lambda m, x: m(x)[0])), torch.randn(1, 3, 8, 8)
    layers = {name: m.weight.shape for name, m in module.named_modules() if type(m) is nn.Linear}
    tensors, changes = adapter(layers)
    model = kiln.compile(exported(module, x), kernels="stock")
    model.apply_lora(tensors, strict=True)
    assert_close(model(x), merged(module, (1, changes))(x.double()), 1e-5)


def test_a_factor_that_is_left_in_the_graph_applies_to_an_adapter_too():
    module = seeded(nn.Sequential(LINEAR["a factor"]()))
    model = kiln.compile(exported(module, X, do_constant_folding=False), kernels="stock")
    tensors, changes = adapter({"0": (8, 8)})
    model.update(module.state_dict()).apply_lora(tensors)
    assert_close(model(X), merged(module, (1, changes))(X.double()), 1e-5)
