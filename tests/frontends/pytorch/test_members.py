"""A `Model`'s members, on one that was compiled from PyTorch."""

import copy
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch import nn

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import Applying, Network, assert_same, noise, stock
from tests.support import assert_close
from tests.weights.networks import adapter


def nodes_of(plan):
    return {name for step in plan.steps for name in step.nodes}


def test_what_it_says_of_itself():
    module = Network()
    model = stock(module)
    assert model.weights.keys() == module.state_dict().keys() and model.gain == 2
    assert "not traced yet" in repr(model)
    planned = model.plan((1, 3, 4, 4))
    assert {"body.0/convolution", "head/linear"} <= nodes_of(planned)
    assert model.run({"image": noise(2, 3, 4, 4)}).keys() == {"output.y", "output.more.0"}
    assert nodes_of(model.plan()) == nodes_of(planned)
    assert model.inputs["image"].shape == (None, 3, 4, 4)
    assert model.outputs["output.y"].shape == (None, 4, 4, 8)


def test_planning_changes_nothing():
    def function(module, x, cache):
        module.last, cache[0] = x + 1, module.norm(x)
        return x.sum(0)

    module, cache = Applying(function, norm=nn.BatchNorm1d(3)).train(), [None]
    assert stock(module).plan(noise(4, 3), cache).steps
    assert cache == [None] and not hasattr(module, "last") and module.norm.num_batches_tracked == 0


def test_a_saved_model_takes_every_call_so_far_and_needs_no_pytorch(tmp_path):
    module, path = Network(), tmp_path / "network.kiln"
    model, calls = (
        stock(module),
        [[noise(1, 3, 4, 4)], [noise(2, 3, 3, 5), {"shift": noise(8)}, True]],
    )
    model(*calls[0]), model.plan(*calls[1])
    model.save(path)
    saved = kiln.compile(path)
    assert {"body.0.weight", "body.1.running_mean"} <= saved.weights.keys()
    for call in calls:
        assert_close(saved(*call)["y"], module(*call)["y"].detach(), 1e-5)
    tensors, changes = adapter({"head": (8, 8), "body.0": (8, 3, 3, 3)})
    saved.apply_lora(tensors, strict=True)
    for name, change in changes.items():
        module.get_submodule(name).weight.data += torch.tensor(change)
    assert_close(saved(*calls[0])["y"], module(*calls[0])["y"].detach(), 1e-5)
    script = f"""import sys, numpy, mlx_kiln
mlx_kiln.compile({str(path)!r})(numpy.ones((1, 3, 4, 4)))
sys.exit('torch' in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


PRODUCTS = {
    "linear": (lambda x, w: nn.functional.linear(x, w), False),
    "addmm, as in GPT-2": (lambda x, w: torch.addmm(x[0], x, w), True),
    "matmul": (lambda x, w: x @ (w * 2), True),
    "joined and cut": (lambda x, w: x @ torch.cat([w, w], 1)[:, 1:6], True),
    "permuted": (lambda x, w: x @ w.T, False),
    "turned twice": (lambda x, w: nn.functional.linear(x, w.t().transpose(-1, 0)), False),
    "turned": (lambda x, w: nn.functional.linear(x, w.t()), True),
}


@pytest.mark.filterwarnings("error:no product shows")
@pytest.mark.parametrize(("product", "is_by_inputs"), PRODUCTS.values(), ids=PRODUCTS)
@torch.no_grad()
def test_an_adapter_finds_a_saved_square_weights_layout(product, is_by_inputs, tmp_path):
    module = Applying(lambda m, x: product(x, m.layer.weight), layer=nn.Linear(4, 4))
    model, (tensors, changes), x = stock(module), adapter({"layer": (4, 4)}), noise(2, 4)
    model.plan(x)
    model.save(tmp_path / "model.kiln")
    saved = stock(tmp_path / "model.kiln")
    saved.apply_lora(tensors, strict=True)
    module.layer.weight += torch.tensor(changes["layer"].T if is_by_inputs else changes["layer"])
    assert_close(saved(x), module(x), 1e-5)


@torch.no_grad()
def test_an_adapter_on_a_saved_tied_head_leaves_the_embedding_alone(tmp_path):
    module = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    module[1].weight, ids = module[0].weight, torch.tensor([1, 5])
    model, (tensors, changes) = stock(module), adapter({"1": (6, 4)})
    model.plan(ids)
    model.save(tmp_path / "model.kiln")
    saved = stock(tmp_path / "model.kiln")
    saved.apply_lora(tensors, strict=True)
    module[1].weight = nn.Parameter(module[1].weight + torch.tensor(changes["1"]).float())
    assert_close(saved(ids), module(ids), 1e-5)


def test_a_file_that_the_last_release_saved_from_a_module():
    module = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Linear(4, 3))
    for index, weight in enumerate(module.parameters()):
        weight.data = torch.sin(torch.arange(weight.numel()) + index).reshape(weight.shape)
    x, saved = noise(1, 2, 3, 3), kiln.compile(Path(__file__).parents[1] / "version_2/pytorch.kiln")
    expected = 2 * module[2](nn.functional.silu(module[:2](x)).movedim(1, -1))
    assert_close(saved(x, gain=2.0)["y"], expected.detach(), 1e-5)
    assert_close(mx.grad(lambda x: saved(x, gain=2.0)["held"].sum())(mx.array(x.numpy())), x, 1e-6)


def test_a_saved_model_keeps_a_detach(tmp_path):
    model, x = stock(Applying(lambda _, x: x * x.detach())), mx.array([1.0, 2.0])
    model(x)
    model.save(tmp_path / "model.kiln")
    assert mx.grad(lambda x: stock(tmp_path / "model.kiln")(x).sum())(x).tolist() == [1, 2]


UNSAVABLE = {
    "aten.lgamma runs only in PyTorch": Applying(lambda _, x: x.lgamma() * 2),
    "changes 'running_mean'|changes 'num_batches_tracked'": nn.BatchNorm1d(3),
    "cannot export this call as one graph": Applying(lambda _, x: x * 2 if x.sum() > 0 else -x),
}


@pytest.mark.parametrize("reason", UNSAVABLE)
def test_what_no_file_can_hold_is_refused_by_name(reason, tmp_path):
    model = stock(UNSAVABLE[reason])
    model(noise(4, 3))
    with pytest.raises(kiln.UnsupportedError, match=reason):
        model.save(tmp_path / "model.kiln")


def test_state_is_not_lost_in_silence_on_saving(tmp_path):
    model = stock(Applying(lambda _, x, cache: cache.append(x) or x * 2))
    model(noise(2), [])
    with pytest.raises(kiln.UnsupportedError, match=r"changes 'arg1\.0'"):
        model.save(tmp_path / "model.kiln")
    model = stock(Applying(lambda m, x: setattr(m, "count", m.count + 1) or x * 2, count=0))
    model(noise(2))
    with pytest.warns(UserWarning, match="changes 'count'"):
        model.save(tmp_path / "model.kiln")


@pytest.mark.filterwarnings("error:the module changes")
def test_an_exported_program(tmp_path):
    module, image = Network(), noise(1, 3, 4, 4)
    model = stock(torch.export.export(module, (image,)))
    assert_same(model(image), module(image))
    assert "head.weight" in model.weights and model.left_to_pytorch == {}
    model.save(tmp_path / "network.kiln")
    assert_close(stock(tmp_path / "network.kiln")(image)["y"], module(image)["y"].detach(), 1e-5)
    with pytest.raises(kiln.InputError, match=r"image.size\(\)\[2\] == 4"):
        model(noise(1, 3, 6, 6))


@torch.no_grad()
def test_an_update_leaves_the_module_alone_and_keeps_the_plan(counts):
    module, image = Network(), noise(1, 3, 4, 4)
    model, twin = stock(module), copy.deepcopy(module)
    model(image)
    twin.head.bias.data += 3
    assert_same(model.update({"head.bias": twin.head.bias})(image), twin(image))
    assert not torch.equal(module.head.bias, twin.head.bias) and counts["plans"] == 1
    module.head.bias.data += 1
    assert_same(model(image), module(image))


def test_an_adapter_reaches_every_part_and_unties_its_layer():
    def function(module, ids):
        x = module.embedding(ids)
        torch._dynamo.graph_break()
        return module.head(x) + torch.linalg.det(module.head.weight[:4])

    module = Applying(function, embedding=nn.Embedding(6, 4), head=nn.Linear(4, 6))
    twin, ids, (tensors, changes) = (
        copy.deepcopy(module),
        torch.tensor([1, 5]),
        adapter({"head": (6, 4)}),
    )
    module.head.weight = module.embedding.weight
    twin.head.weight.data = twin.embedding.weight + torch.tensor(changes["head"]).float()
    model = stock(module)
    plain = model(ids)
    model.apply_lora(tensors, strict=True)
    assert_same(model(ids), twin(ids), 1e-4)
    assert module.head.weight is module.embedding.weight
    model.remove_lora()
    assert torch.equal(model(ids), plain)


class Breaking(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return nn.functional.linear(x, self.weight * 1e3) / 1e3


def test_keep_float32_names_a_module_wherever_the_graph_breaks():
    module, x = nn.Sequential(Breaking(32, 32), Breaking(32, 32)), noise(2, 32)
    x = 1e3 * x
    assert not stock(module, precision="float16", keep_float32=["0"])(x).isfinite().all()
    assert_same(stock(module, precision="float16", keep_float32=["0", "1"])(x), module(x), 1e-3)
    with pytest.raises(kiln.InputError, match="no node or module 'decoder'"):
        stock(module, precision="float16", keep_float32=["decoder"])(x)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Breaking(32, 32), nn.Sequential(Breaking(32, 32))

    def forward(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self.encoder(x)

    def decode(self, x):
        return self.decoder(x)


@pytest.mark.parametrize("name", ["decoder", "decoder.0", "0"])
def test_keep_float32_may_name_the_other_half_of_an_autoencoder(name):
    module, x = Autoencoder(), 1e3 * noise(2, 32)
    model = stock(module, precision="float16", keep_float32=[name])
    assert not model.encode(x).isfinite().all()
    assert_same(model.decode(x), module.decode(x), 1e-3)


def test_a_misspelt_node_is_refused_by_the_half_that_runs_its_module():
    model = stock(Autoencoder(), precision="float16", keep_float32=["decoder.0/lineer"])
    assert model.encode(noise(2, 32)).isfinite().all()
    with pytest.raises(kiln.InputError, match=r"Did you mean 'decoder\.0/linear'"):
        model.decode(noise(2, 32))


def test_an_autoencoder_that_was_only_decoded_says_where_its_plan_is():
    model = stock(Autoencoder())
    model.decode(noise(2, 32))
    with pytest.raises(kiln.InputError, match=r"`model\.decode`, ask that model"):
        model.plan()
    assert "linear" in nodes_of(model.decode.plan())


def test_calibration_finds_what_overflows():
    module, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), 1e6 * noise(2, 32)
    calibration = stock(module, precision="float16").calibrate({"input": x})
    assert "0/linear" in calibration.reasons and isinstance(calibration.model, nn.Module)
    assert_close(np.array(calibration.model(x)), module(x).detach(), 1e-3)


def test_a_table_made_from_numbers_is_folded_in_a_plan_and_in_a_file(tmp_path):
    module = Applying(lambda _, x: x * torch.tensor([1.0, 2.0, 3.0]).lgamma())
    model, x = stock(module), noise(3)
    assert len(model.plan(x).steps) == 1 and model.left_to_pytorch == {}
    model.save(tmp_path / "table.kiln")
    assert_close(kiln.compile(tmp_path / "table.kiln")(x), module(x), 1e-6)
