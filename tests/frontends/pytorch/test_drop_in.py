"""A compiled PyTorch module stands wherever the module did."""

import copy
import io
import pickle
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import mlx_kiln as kiln
from mlx_kiln.torch_backend import backend
from tests.frontends.pytorch.modules import Applying, Network, assert_same, noise, stock
from tests.support import assert_close


def test_the_back_end_is_registered_and_takes_options(tmp_path):
    assert entry_points(group="torch_dynamo_backends")["kiln"].load() is backend
    module, x = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()), noise(1, 8, 4, 4)
    options = {"kernels": "generated", "dump_dir": tmp_path}
    assert_same(torch.compile(module, backend="kiln", options=options)(x), module(x))
    assert list(tmp_path.rglob("*.metal"))
    with pytest.raises(Exception, match="there is no option 'kernel'"):
        torch.compile(module, backend="kiln", options={"kernel": "stock"})(x)


def test_tensors_give_tensors_in_the_modules_own_nesting_and_layout():
    module = Network()
    model = stock(module)
    for arguments in ([noise(1, 3, 4, 4)], [noise(2, 3, 3, 5), {"shift": noise(8)}, True]):
        assert_same(model(*arguments), module(*arguments))
    last = noise(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert_same(stock(module.body)(last), module.body(last))
    assert model.left_to_pytorch == {}


@pytest.mark.parametrize("convert", [np.array, mx.array])
def test_other_arrays_give_mlx_arrays(convert):
    module, x = Network(), noise(1, 3, 4, 4)
    result = stock(module)(convert(x.double().numpy()), {"shift": convert(np.ones(8))})
    assert isinstance(result["y"], mx.array) and result["more"][1] is None
    assert_close(result["y"], module(x, {"shift": 1})["y"].detach(), 1e-5)


def test_a_float64_module_gets_numpys_float64():
    module = Applying(lambda m, x: x - m.start, start=torch.tensor([1.7e9], dtype=torch.float64))
    assert stock(module)(1.7e9 + np.arange(3) / 2).tolist() == [0, 0.5, 1]


def test_numpy_reads_a_result_that_has_a_gradient_and_it_saves_as_any_tensor():
    module, x = nn.Linear(3, 2), noise(4, 3)
    result = stock(module)(x)
    assert result.requires_grad
    assert_close(np.array(result), module(x).detach(), 1e-6)
    torch.save(result, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), module(x))


def test_it_is_a_child_like_any_other(counts):
    parent, x = Network(), noise(2, 3, 4, 4)
    twin = copy.deepcopy(parent)
    parent.body = stock(parent.body).eval().to("cpu").requires_grad_(False)
    assert isinstance(parent.body, kiln.Model) and isinstance(parent.body, nn.Sequential)
    assert len(parent.body) == 3 and parent.body[0].in_channels == 3
    assert list(parent.state_dict()) == list(twin.state_dict())
    twin.body[0].bias.data += 1
    parent.load_state_dict(twin.state_dict())
    for change in (nn.Module.eval, nn.Module.double, nn.Module.train):
        change(parent), change(twin)
        x = x.to(parent.head.weight.dtype)
        assert_same(parent(x), twin(x))
    assert counts["runs"] == 3
    assert_same(parent.state_dict(), twin.state_dict())


def test_a_compiled_parent_calls_a_compiled_child(tmp_path):
    parent, x = Network(), noise(1, 3, 4, 4)
    expected = parent(x)
    parent.body = stock(parent.body)
    model = stock(parent)
    assert_same(model(x), expected)
    model.save(tmp_path / "both.kiln")
    assert_close(stock(tmp_path / "both.kiln")(x)["y"], expected["y"].detach(), 1e-5)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def decode(self, latent):
        return SimpleNamespace(sample=self.layer(latent).tanh())


def test_a_method_is_compiled_by_itself_or_as_a_codecs(counts):
    codec, x = Codec(), noise(2, 3)
    expected = codec.decode(x).sample
    assert_same(stock(codec).decode(x).sample, expected)
    codec.decode = stock(codec.decode)
    assert_same(codec.decode(x).sample, expected)
    assert_close(codec.decode(x.numpy()).sample, expected.detach(), 1e-5)
    assert counts["runs"] == 3


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.decoder = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh())

    def decode(self, frames):
        return torch.stack([self.decoder(x) for x in self.first(frames)])


@pytest.mark.parametrize("route", [lambda x: stock(x).decode, lambda x: stock(x.decode)])
def test_a_decoders_plan_serves_each_frame_of_any_clip(route, counts):
    module = Chunked()
    module.decoder.register_forward_hook(lambda _, x, y: 2 * y)
    decode = route(module)
    for clip in (noise(4, 2, 3), noise(6, 2, 3)):
        assert_same(decode(clip), module.decode(clip))
    assert counts == {"plans": 3, "runs": 12}
    assert {"first/linear", "decoder.0/linear"} <= {x for y in decode.plan().steps for x in y.nodes}


def test_results_share_memory_only_where_the_modules_do():
    def function(_, x):
        y = x + 1
        return x.clone(), y, y[1:], x + 1, x[0], torch.zeros(2), torch.zeros(2)

    def after_writes(call):
        results = call(x := noise(3, 2))
        for step, result in enumerate(results):
            result += 10**step
        return x, results

    module = Applying(function)
    model = stock(module)
    for _ in range(2):
        assert_same(after_writes(model), after_writes(module))


def test_an_op_that_we_lack_runs_in_pytorch_between_compiled_parts(counts):
    module = Applying(
        lambda m, x: m.last(m.first(x).cummax(1).values.lgamma() * x),
        first=nn.Linear(4, 4),
        last=nn.Linear(4, 2),
    )
    model, x = stock(module), noise(3, 4)
    assert_same(model(x), module(x), 1e-4)
    assert model.left_to_pytorch.keys() == {"aten.cummax", "aten.lgamma"}
    assert counts["runs"] == model.plan().stages == 2


def test_random_numbers_are_pytorchs_own():
    module = Applying(
        lambda _, x: torch.randn_like(x).exp() * torch.bernoulli(x.sigmoid()) + torch.rand(4)
    )
    results = []
    for call in (stock(module), module):
        torch.manual_seed(3)
        results.append([call(noise(4)), call(noise(4))])
    assert_same(*results)


def test_code_that_reads_values_runs_around_compiled_parts(counts):
    module = Applying(lambda m, x: m.layer(x[x[:, 0] > 0]) * int(x.argmax()), layer=nn.Linear(3, 2))
    model = stock(module)
    for seed in range(3):
        assert_same(model(x := noise(8, 3, seed=seed)), module(x))
    assert counts["runs"] >= 6


def test_autocast_applies_as_in_eager():
    module = Applying(
        lambda m, x: functional.scaled_dot_product_attention(m.layer(x), x, x).softmax(-1),
        layer=nn.Linear(8, 8),
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(stock(module)(x := noise(1, 2, 4, 8)), module(x), 2e-2)


def test_tangents_are_not_dropped():
    module, x = nn.Linear(3, 3).requires_grad_(False), noise(2, 3)
    model = stock(module)
    model(x)
    with forward_ad.dual_level(), pytest.warns(kiln.FallbackWarning, match="forward-mode"):
        dual = forward_ad.make_dual(x, x)
        assert_same(*(forward_ad.unpack_dual(f(dual)).tangent for f in (model, module)))


def test_bad_arguments_are_named():
    with pytest.raises(kiln.InputError, match="same reduction dim"):
        stock(nn.Linear(3, 2))(noise(4, 5))
    model = stock(nn.Embedding(4, 2))
    for index in (-1, 4):
        with pytest.raises(kiln.InputError, match=f"index {index} is out of range"):
            model(torch.tensor([0, index]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_keeps_an_update(duplicate):
    module, x = nn.Linear(4, 2), noise(3, 4)
    twin = duplicate(stock(module).update({"bias": np.array([5.0, 6.0])}))
    assert isinstance(twin, kiln.Model) and twin.weight is not module.weight
    assert_same(twin(x), x @ module.weight.T + torch.tensor([5.0, 6.0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_refused_by_name():
    with pytest.raises(kiln.UnsupportedError, match="TorchScript"):
        kiln.compile(torch.jit.script(nn.Linear(2, 2)))


def test_pytorch_is_not_imported_for_other_models():
    script = "import sys, mlx_kiln; mlx_kiln.compile(abs); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
