"""A compiled PyTorch module follows every change, and makes those that the module does."""

import copy
import ctypes
import gc

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import mlx_kiln as kiln
from mlx_kiln.frontends.pytorch import snapshots
from mlx_kiln.torch_backend import backend
from tests.frontends.pytorch.modules import Applying, assert_same, noise, stock
from tests.support import assert_close

STRENGTH = 1.0
ROUTES = {
    "kiln.compile": stock,
    "torch.compile": lambda module: torch.compile(
        module, backend=backend, options={"kernels": "stock"}
    ),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Scaled(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.gains, self.table = nn.Linear(4, 4), np.ones(2), torch.ones(4)

    def forward(self, x):
        return self.shifted(self.layer(x) * STRENGTH * float(self.gains[0]) * self.table)

    def shifted(self, x):
        return x + self.shift


@pytest.mark.parametrize("route", ROUTES)
def test_python_state_is_followed(route, monkeypatch):
    module, x = Scaled(), noise(2, 4)
    model = ROUTES[route](module)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "STRENGTH", 2.0),
        lambda: monkeypatch.setattr(Scaled, "shift", 1.0),
        lambda: module.gains.fill(3),
        lambda: module.table.data.mul_(2),
        lambda: module.layer.register_forward_hook(lambda _, x, y: y.relu()),
        lambda: setattr(module, "layer", nn.Tanh()),
        lambda: monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sin()),
        lambda: monkeypatch.setattr(Scaled, "shifted", lambda _, x: -x),
    ):
        change()
        assert_same(model(x), module(x))
    with nn.modules.module.register_module_forward_hook(
        lambda layer, x, y: 2 * y if layer is module.layer else y
    ):
        assert_same(model(x), module(x))
    assert_same(model(x), module(x))


def mapped_from_a_file(values, folder):
    save_file({"weight": values}, folder / "weights.safetensors")
    return load_file(folder / "weights.safetensors")["weight"]


STORAGES = {
    "own": lambda x, _: x,
    "strided": lambda x, _: torch.cat([x, x], 1).chunk(2, 1)[0],
    "transposed": lambda x, _: x.T.contiguous().T,
    "NumPy's": lambda x, _: torch.from_numpy(x.numpy().copy()),
    "shared": lambda x, _: x.share_memory_(),
    "mapped": mapped_from_a_file,
}


@pytest.mark.parametrize("stored", STORAGES.values(), ids=STORAGES)
def test_every_write_to_a_weight_is_followed_with_one_plan(stored, tmp_path, counts):
    module, x = nn.Linear(200, 100), noise(2, 200)
    module.weight = nn.Parameter(stored(noise(100, 200), tmp_path))
    model, lent = stock(module), []
    for change in (
        lambda: None,
        lambda: module.weight.data[99, 7].add_(1),
        lambda: module.weight.mul_(2),
        lambda: lent.append(module.weight.detach().numpy()),
        lambda: lent[0][3].fill(1),
        lambda: setattr(module.weight, "data", stored(noise(100, 200, seed=1), tmp_path)),
    ):
        change()
        for _ in range(2):
            assert_same(model(x), module(x), 1e-4)
    assert counts["plans"] == 1


LOANS = {
    "NumPy": lambda x: x.detach().numpy(),
    "DLPack": np.from_dlpack,
    "DLPack of a view": lambda x: np.from_dlpack(x.detach()[2:]),
    "PyTorch's DLPack": lambda x: torch.from_dlpack(x.data),
}


@pytest.mark.parametrize("lend", LOANS.values(), ids=LOANS)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_write_through_a_view_that_was_lent_calls_ago(lend, has_gradient):
    module, x = nn.Linear(200, 100).requires_grad_(False), noise(2, 200).requires_grad_()
    model, early = stock(module), lend(module.weight)
    with torch.set_grad_enabled(has_gradient):
        model(x)
        late = lend(module.bias)
        for view in (late, early, late):
            _alive = model(x)
            module.bias.data += 1  # which must not part it from its view
            model(x)
            before = module(x).detach()
            view[(3,) * view.ndim] += 1
            assert not torch.equal(module(x), before)
            assert_same(model(x), module(x), 1e-4)


def test_a_weight_that_is_overwritten_through_an_old_raw_pointer():
    module, x = nn.Linear(200, 100), noise(2, 200)
    model, address, new = stock(module), module.weight.data_ptr(), noise(100, 200)
    model(x)
    ctypes.memmove(address, new.data_ptr(), new.nbytes)
    assert_same(model(x), x @ new.T + module.bias, 1e-4)


def test_views_that_pytorch_knows_cost_no_comparison(monkeypatch):
    module, x = nn.Linear(4, 4).requires_grad_(False), noise(2, 4).requires_grad_()
    model, views = stock(module), [module.state_dict(), module.weight[1:]]
    monkeypatch.delattr(snapshots, "_are_identical")
    with torch.enable_grad():
        for _ in range(3):
            model(x).sum().backward()
    del views


def test_a_weight_from_a_file_is_never_compared_and_its_views_still_write_to_it(
    tmp_path, monkeypatch
):
    module, x = nn.Linear(4, 4), noise(2, 4)
    save_file(module.state_dict(), tmp_path / "layer.safetensors")
    module.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=True)
    model, view, compared = stock(module), module.bias.detach(), []
    model(x)
    monkeypatch.setattr(snapshots, "_are_identical", lambda x, _: compared.append(x.shape))
    view += 1
    assert_same(model(x), x @ module.weight.T + view)
    assert compared == [view.shape]


def test_a_device_that_cannot_copy_on_write_as_mps_cannot(monkeypatch, counts):
    monkeypatch.setattr(snapshots, "_COPYING_ON_WRITE", ())
    monkeypatch.delattr(torch, "_lazy_clone")
    module, x = nn.Linear(4, 4), noise(2, 4)
    model = stock(module)
    model(x)
    with monkeypatch.context() as patch:
        patch.delattr(snapshots, "_are_identical")  # which would wait for each weight
        assert_same(model(x), module(x))
    module.weight.data[3, 3] += 1
    assert_same(model(x), module(x))
    assert counts["plans"] == 1


def test_two_models_both_see_a_write():
    module, x = nn.Linear(4, 4), noise(2, 4)
    models = [stock(module), stock(module)]
    for _ in range(2):
        assert_same([model(x) for model in models], [module(x)] * 2)
        module.weight.data += 1


def test_a_module_that_was_made_under_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(4, 4), noise(2, 4)
        model = stock(module)
        for _ in range(4):
            assert_same(model(x), module(x))
            module.weight += 1


def test_like_modules_share_a_graph_and_keep_their_own_weights(counts):
    modules, x = (
        [Applying(lambda m, x: m.layer(x), layer=nn.Linear(4, 4)) for _ in range(3)],
        noise(2, 4),
    )
    for module in modules:
        module.function = modules[0].function
    models = list(map(ROUTES["torch.compile"], modules))
    for _ in range(3):
        assert_same([model(x) for model in models], [module(x) for module in modules])
    assert counts["plans"] == 1


def test_a_weight_that_keeps_changing_is_an_input_until_it_settles():
    module, x = nn.Linear(200, 100, bias=False), noise(2, 200)
    model = stock(module)
    for _ in range(4):
        module.weight += 0.1
        assert_same(model(x), module(x), 1e-4)
    assert model.plan().weight_bytes == 0
    for _ in range(10):
        assert_same(model(x), module(x), 1e-4)
    assert model.plan().weight_bytes == module.weight.nbytes


@pytest.mark.parametrize("route", ROUTES)
def test_weights_are_freed_with_their_module(route):
    gc.collect()
    before, module = (
        mx.get_active_memory(),
        Applying(lambda m, x: m.layer(x), layer=nn.Linear(512, 512)),
    )
    model = ROUTES[route](module)
    for size in (1, 2):
        model(noise(size, 512))
        module.layer.weight.add_(1)
    assert 2**20 <= mx.get_active_memory() - before < 2**21
    del model, module
    gc.collect()
    assert mx.get_active_memory() - before < 2**18


def step(module, x, cache):
    joined = torch.cat([cache[0], x.tanh()], -1)
    cache[0] = joined[..., -2:]
    module.total += x.sum()
    module.last, module.count = module.last + x.mean(), module.count + 1
    return module.conv(joined) + module.total + module.last


@pytest.mark.parametrize("convert", [torch.clone, lambda x: mx.array(x.numpy())])
def test_caches_buffers_and_counters_change_as_in_eager(convert):
    module = Applying(step, conv=nn.Conv1d(2, 2, 3), count=0)
    module.register_buffer("total", torch.zeros(()))
    module.register_buffer("last", torch.zeros(()))
    twin = copy.deepcopy(module)
    model, theirs = stock(module), [torch.zeros(1, 2, 2)]
    ours = [convert(theirs[0])]
    for seed in range(4):
        x = noise(1, 2, 4, seed=seed)
        assert_close(model(convert(x), ours), twin(x, theirs), 1e-5)
        assert type(ours[0]) is type(convert(x))
        assert_close(ours[0], theirs[0], 1e-6)
    assert module.count == 4
    assert_same(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("convert", [torch.tensor, mx.array, np.array])
def test_a_write_to_an_argument_reaches_the_caller(convert):
    x = convert([-1.0, 2.0])
    assert stock(nn.ReLU(inplace=True))(x).tolist() == x.tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:.*overlaps another")
def test_arguments_that_overlap_or_are_the_same():
    module = Applying(lambda _, x, y: x.mul_(2) + y + (x is y))
    model = stock(module)
    for split in (lambda x: (x[:3], x[3:].clone()), lambda x: (x[:3], x[1:4]), lambda x: (x, x)):
        ours, theirs = noise(6), noise(6)
        assert_same([model(*split(ours)), ours], [module(*split(theirs)), theirs])


@pytest.mark.parametrize("route", ROUTES)
def test_many_sizes_and_kinds_of_call_stay_compiled(route, counts):
    model = ROUTES[route](Applying(lambda _, x, name: x.exp() * len(name)))
    for size in range(1, 13):
        assert_same(model(x := noise(size), "a" * size), x.exp() * size)
    assert counts["runs"] == 12


def test_the_last_trace_that_dynamo_allows_gives_a_warning():
    model = stock(Applying(lambda _, x, name: x * len(name)))
    with torch._dynamo.config.patch(accumulated_recompile_limit=2):
        model(noise(2), "a")
        with pytest.warns(kiln.FallbackWarning, match="traced 2 times"):
            model(noise(2), "ab")


def test_a_number_that_only_scales_needs_no_new_plan(counts):
    module = Applying(lambda _, x, scale, step: x * (1 - scale) + step / 10)
    model = stock(module)
    for step in range(2, 8):
        assert_same(model(x := noise(3), step / 7, step), module(x, step / 7, step))
    assert counts["plans"] == 2


def test_a_number_that_an_op_takes_as_such_is_followed():
    module = Applying(lambda _, x, top, count: x.clamp(max=top)[:count] ** top)
    model = stock(module)
    for count in range(2, 6):
        assert_same(model(x := noise(8).abs(), count / 3, count), module(x, count / 3, count))


def test_comparing_a_tensor_with_text_keeps_the_graph_whole(counts):
    """A video decoder's cache holds a tensor, or a word for its first chunk."""
    module = Applying(lambda _, x, cache: x.exp() * (2 if cache == "Rep" else cache))
    model, x = stock(module), noise(3)
    assert_same(model(x, cache := noise(3)), module(x, cache))
    assert counts["runs"] == 1
    assert_same(model(x, "Rep"), module(x, "Rep"))
