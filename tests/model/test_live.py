"""A compiled MLX module or function: how it is called, and how it follows its original."""

import copy
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten, tree_map

import mlx_kiln as kiln
from tests.frontends.mlx.modules import (
    Block,
    Decoder,
    assert_same,
    checked,
    held_bytes,
    mlp,
    normal,
    ops_of,
    seeded,
)
from tests.support import assert_close, without_a_gpu

IMAGE, ROWS = normal(1, 6, 5, 8), normal(3, 64)


def test_one_line_replaces_a_method():
    vae = seeded(Decoder())
    expected = vae.decode(IMAGE)
    vae.decode = kiln.compile(vae.decode, precision="mixed")
    assert_close(vae.decode(IMAGE), expected, 3e-3)
    assert_close(vae.decode(latent=IMAGE), expected, 3e-3)
    assert vae.decode.inputs["latent"].shape == (1, 6, 5, 8)
    nodes = {name for step in vae.decode.plan().steps for name in step.nodes}
    assert {"blocks.1.conv/Convolution", "blocks.1/Add", "head/AddMM"} <= nodes


@pytest.mark.parametrize("mode", [True, False])
def test_a_norm_takes_its_affine_and_activation(mode):
    steps = checked(seeded(Block(pytorch_compatible=mode)), IMAGE).plan().steps
    assert any({"group_norm", "silu"} <= {*step.ops} for step in steps)


@dataclass
class Settings:
    shift: mx.array
    steps: int = 2


class Pair(NamedTuple):
    first: mx.array
    label: str


class Holder:
    def __init__(self, value):
        self.value = value


def test_nested_arguments_and_results_and_one_run_of_the_code_for_each_call():
    calls = []

    def function(x, extras, *rest, settings, flip=False):
        calls.append(x.shape)
        y = (x + extras["a"][1]) * settings.steps + settings.shift + sum(rest)
        return {"pair": Pair(-y if flip else y, "text"), "more": [None, 3, (x,)]}, Holder(y)

    compiled, x = kiln.compile(function), normal(4)
    kinds = [(x, False, 2), (x + 1, False, 2), (x, True, 2), (x, False, 2.0), (x[:1], False, 2)]
    results = [
        compiled(y, {"a": (0, y)}, y, 1.5, settings=Settings(y, steps), flip=flip)
        for y, flip, steps in kinds * 2
    ]
    assert len(calls) == 10
    for (tree, held), (y, flip, steps) in zip(results, kinds * 2, strict=True):
        expected = function(y, {"a": (0, y)}, y, 1.5, settings=Settings(y, steps), flip=flip)
        assert_same((tree, held.value), (expected[0], expected[1].value))
        assert isinstance(tree["pair"], Pair) and isinstance(held, Holder)


def test_a_function_that_reads_an_argument_is_saved_once_that_is_static(tmp_path):
    def tower(x, grid):
        height, width = grid.tolist()
        return x.reshape(height, width).sum(0)

    x, grids, path = normal(12), [mx.array([3, 4]), np.array([6, 2])], tmp_path / "tower.kiln"
    with pytest.raises(kiln.UnsupportedError, match="name it in `static`"):
        checked(tower, x, grids[0]).save(path)
    for static in ("grid", [1]):
        compiled = kiln.compile(tower, static=static)
        expected = [compiled(x, grid) for grid in grids]
        assert_same(expected, [tower(x, grid) for grid in grids])
        compiled.save(path)
        assert_same([kiln.compile(path)(x, grid) for grid in grids], expected)
    with pytest.raises(kiln.InputError, match="no argument 'gird'"):
        kiln.compile(tower, static=["gird"])


@pytest.mark.parametrize(
    "how",
    [
        {"size": (6, 10)},
        {"scale_factor": 0.6, "mode": "bicubic", "antialias": True},
        {"size": 7, "mode": "bilinear", "align_corners": True},
    ],
    ids=str,
)
def test_a_resize_is_compiled_and_saved_with_its_caller(how, tmp_path):
    x = normal(1, 2, 5, 9)
    expected = 2 * torch.nn.functional.interpolate(torch.tensor(np.array(x)).exp(), **how).numpy()
    compiled = kiln.compile(lambda x: 2 * kiln.resize(mx.exp(x), **how))
    assert_close(compiled(x), expected, 1e-5)
    assert "add" not in ops_of(compiled) and compiled.plan().stages == 1
    compiled.save(tmp_path / "resize.kiln")
    assert_close(kiln.compile(tmp_path / "resize.kiln")(x), expected, 1e-5)


def test_the_functions_own_error_is_raised_as_it_is():
    with pytest.raises(ValueError, match="addmm"):
        kiln.compile(mlp())(normal(3, 5))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up, self.scale = base, normal(64, 2), normal(2, 64, seed=1), 0.1

    def __call__(self, x):
        return self.base(x) + self.scale * (x @ self.down) @ self.up


def in_place(module):
    module.layers[0].weight *= 2
    module.layers[2].bias[3] = 5.0


CHANGES = [
    lambda m: m.update(tree_map(lambda x: x + 0.01, m.parameters())),
    lambda m: m.load_weights([("layers.2.weight", normal(64, 64) / 8)], strict=False),
    in_place,
    lambda m: m.layers.__setitem__(1, nn.Tanh()),
    lambda m: m.layers.__setitem__(0, Lora(m.layers[0])),
    lambda m: setattr(m.layers[0], "scale", 0.3),
    lambda m: m.layers.append(nn.ReLU()),
    lambda m: m.layers[2].pop("bias"),
    nn.quantize,
]


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__, lambda m: lambda x: m(x)])
def test_it_follows_every_change(wrap):
    module = mlp()
    compiled = kiln.compile(wrap(module), kernels="stock")
    last = compiled(ROWS)
    compiled(ROWS[:2])
    for change in CHANGES:
        change(module)
        for x in (ROWS[:2], ROWS):
            assert_same(compiled(x), module(x))
        assert not mx.allclose(last, last := module(ROWS))


def test_it_follows_a_module_that_is_an_argument_and_a_closures_number():
    factor = 2.0
    compiled, module = kiln.compile(lambda module, x: factor * module(x)), mlp()
    compiled(module, ROWS)
    in_place(module)
    assert_same(compiled(module, ROWS), 2 * module(ROWS))
    factor = 3.0
    assert_same(compiled(module, ROWS), 3 * module(ROWS))


def test_it_follows_a_key_that_is_renamed():
    gains = {"idle": 3.0}
    compiled = kiln.compile(lambda x: gains.get("active", 1.0) * x)
    assert compiled(mx.ones(2)).tolist() == [1, 1]
    gains["active"] = gains.pop("idle")
    assert compiled(mx.ones(2)).tolist() == [3, 3]


def test_it_follows_an_item_from_one_list_to_the_next_and_a_key_that_is_an_array():
    block = Block()
    block._skipped, block._kept, block._gains = [0], [], {mx.ones(2): 2}
    compiled = kiln.compile(lambda x: (len(block._skipped) + sum(block._gains.values())) * x)
    assert compiled(mx.ones(1)).item() == 3
    block._kept.append(block._skipped.pop())
    assert compiled(mx.ones(1)).item() == 2
    block._gains[mx.zeros(2)] = block._gains.popitem()[1]
    assert compiled(mx.ones(1)).item() == 2


def test_a_compiled_module_has_the_modules_length_and_is_true_even_if_empty():
    assert len(kiln.compile(nn.Linear(2, 2))) == 2
    assert kiln.compile(nn.ReLU())


def test_a_compiled_module_stands_in_its_parents_tree():
    parent = nn.Sequential(mlp(), nn.Linear(64, 64))
    twin, names = copy.deepcopy(parent), [name for name, _ in tree_flatten(parent.parameters())]
    compiled = parent.layers[0] = kiln.compile(parent.layers[0])
    assert isinstance(compiled, kiln.Model) and len(compiled.layers) == 3
    assert [name for name, _ in tree_flatten(parent.parameters())] == names
    for change in (lambda m: m.update(tree_map(mx.negative, m.parameters())), nn.quantize):
        for module in (parent, twin):
            change(module)
        assert_same(parent(ROWS), twin(ROWS))
    assert_same(kiln.compile(parent)(ROWS), twin(ROWS))


def test_attributes_and_updates_reach_the_module():
    block = seeded(Block())
    compiled = checked(block, IMAGE)
    compiled.scale = 2.0
    compiled.update({"conv": {"bias": mx.ones(8)}}).update({"norm.bias": np.full(8, 3.0)})
    assert (block.scale, block.conv.bias[0].item(), block.norm.bias.dtype) == (2, 1, mx.float32)
    assert_same(compiled(IMAGE), block(IMAGE))
    assert compiled.weights["conv.weight"].shape == (8, 3, 3, 8)


def test_a_module_that_cannot_be_called_has_its_methods_compiled():
    vae = seeded(Decoder())
    compiled = kiln.compile(vae)
    assert_same(compiled.decode(IMAGE), vae.decode(IMAGE))
    assert compiled.latent_channels == 8 and compiled.decode.plan().steps
    with pytest.raises(kiln.InputError, match="decode"):
        compiled(IMAGE)


def test_weights_are_shared_and_old_ones_are_let_go():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.MultiHeadAttention(512, 4)

        def __call__(self, x):
            return self.inner(x, x, x)

    module, x = Attention(), normal(1, 4, 512)
    mx.eval(module.parameters(), x)
    before, compiled = held_bytes(), checked(module, x)
    mx.eval(compiled(x[:, :3]))
    module.update(tree_map(mx.negative, module.parameters()))
    mx.eval(compiled(x))
    assert held_bytes() - before < module.inner.key_proj.weight.nbytes / 4


def test_an_argument_that_is_assigned_to_changes_as_it_would():
    def function(x):
        x += 1
        return 2 * x

    x = mx.zeros(3)
    assert kiln.compile(function)(x).tolist() == [2] * 3 and x.tolist() == [1] * 3


def test_an_array_that_is_given_twice_and_assigned_to_changes_in_both_places():
    def function(x, y):
        x += 1
        return 2 * y

    compiled, x = kiln.compile(function), mx.zeros(3)
    assert compiled(mx.zeros(3), x).tolist() == [0] * 3
    assert compiled(x, x).tolist() == [2] * 3 and x.tolist() == [1] * 3


def test_a_model_that_keeps_state_is_compiled_and_is_saved_once_it_stops(tmp_path):
    norm, twin = nn.BatchNorm(8), nn.BatchNorm(8)
    compiled = kiln.compile(norm)
    for _ in range(3):
        assert_same(compiled(IMAGE), twin(IMAGE))
    with pytest.raises(kiln.UnsupportedError, match="keeps state"):
        compiled.save(path := tmp_path / "norm.kiln")
    assert_same(norm.parameters(), twin.parameters())
    compiled.eval(), twin.eval()
    assert_same(compiled(IMAGE), twin(IMAGE))
    compiled.save(path)
    assert_same(kiln.compile(path)(IMAGE), twin(IMAGE))


@pytest.mark.parametrize("make", [list, lambda: Holder([])], ids=["list", "object"])
def test_a_cache_that_is_an_argument_grows_as_it_would(make, tmp_path):
    def step(x, cache):
        seen = getattr(cache, "value", cache)
        seen.append(x)
        return mx.stack(seen).sum(0)

    compiled, cache = kiln.compile(step), make()
    assert [compiled(mx.array(1.0), cache).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(kiln.UnsupportedError, match="cannot be saved"):
        compiled.save(tmp_path / "step.kiln")
    assert [x.item() for x in getattr(cache, "value", cache)] == [1] * 6


def test_a_table_that_the_first_call_makes_is_no_state():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self._table = None

        def __call__(self, x):
            self.last_shape = x.shape
            if self._table is None:
                self._table = mx.arange(x.shape[-1]) * 0.5
            return x + self._table

    compiled = kiln.compile(Lazy())
    for _ in range(2):
        assert_same(compiled(ROWS), ROWS + mx.arange(64) * 0.5)
    assert compiled.inputs


def test_gradients_with_respect_to_inputs():
    block = seeded(Block())

    def loss(x):
        return (block(x) * mx.stop_gradient(x)).square().sum()

    for x in (IMAGE, IMAGE + 1):  # MLX marks an evaluated array and a lazy one differently
        assert_same(mx.grad(kiln.compile(loss))(x), mx.grad(loss)(x), 1e-4)
    compiled = kiln.compile(lambda held: loss(held.value))
    assert_same(mx.grad(lambda x: compiled(Holder(x)))(IMAGE), mx.grad(loss)(IMAGE), 1e-4)
    assert_same(
        mx.compile(mx.grad(lambda x: compiled(Holder(x))))(IMAGE), mx.grad(loss)(IMAGE), 1e-4
    )


def test_a_gradient_inside_the_function_is_compiled_and_not_cut_by_an_eval():
    def loss(x):
        mx.eval(y := mx.sin(x) * x)
        return y.sum() * y.max().item()

    assert "cos" in ops_of(checked(mx.grad(loss), ROWS))


def test_gradients_with_respect_to_weights_come_from_the_original():
    module = mlp()
    compiled = checked(module, ROWS)
    expected = nn.value_and_grad(module, lambda: module(ROWS).square().sum())()
    assert_same(nn.value_and_grad(module, lambda: compiled(ROWS).square().sum())(), expected)
    assert_same(compiled(ROWS), module(ROWS))


@pytest.mark.filterwarnings("ignore::mlx_kiln.errors.FallbackWarning")
def test_it_works_under_the_apps_own_mx_compile():
    block = seeded(Block())
    compiled = kiln.compile(block)
    assert_same(mx.compile(lambda x: compiled(x) + 1)(IMAGE), block(IMAGE) + 1)


@without_a_gpu
def test_options_work(tmp_path):
    vae, image, seen = seeded(Decoder()), normal(1, 96, 64, 8), []
    whole = kiln.compile(vae.decode).plan(image.shape).to_dict()["peak_bytes"]
    options = {"memory_limit": whole * 3 // 4, "dump_dir": tmp_path, "keep_float32": ["blocks.0"]}
    compiled = checked(vae.decode, image, progress=lambda *done: seen.append(done), **options)
    assert compiled.plan({"latent": image.shape}).to_dict()["peak_bytes"] <= whole * 3 // 4
    assert "blocks.1.conv/Convolution" in next(tmp_path.glob("*import*")).read_text()
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]


def test_calibration():
    module = mlp()
    module.layers[0].weight *= 3e4
    module.layers[2].weight /= 3e4
    compiled = kiln.compile(module, precision="float16")
    assert not mx.isfinite(compiled(4 * ROWS)).all()
    assert_close(compiled.calibrate({"x": 4 * ROWS}).model(4 * ROWS), module(4 * ROWS), 5e-3)


def test_a_saved_model_takes_the_calls_that_were_traced(tmp_path):
    block = seeded(Block())

    def function(x, repeats, gain=1.0):
        y = gain * block(x)
        return Pair(y, "text"), {"tiled": [mx.repeat(y, int(repeats.sum()), 0)]}

    compiled = kiln.compile(function, static="repeats")
    with pytest.raises(kiln.InputError, match="nothing has been traced"):
        compiled.save(path := tmp_path / "traced.kiln")
    calls = [(IMAGE, mx.array([1])), (IMAGE, mx.array([2])), (IMAGE[:, :4], mx.array([1]), 3.0)]
    for call in calls:
        compiled.plan(*call)
    block.conv.weight *= 2
    compiled.save(path)
    for saved in (kiln.compile(path), pickle.loads(pickle.dumps(kiln.compile(path)))):
        for call in calls:
            pair, tree = function(*call)
            assert_same(saved(*call), (tuple(pair), tree))
    assert saved.inputs["x"].shape == (1, None, 5, 8)
    assert list(saved.run({"x": IMAGE[:, :4]})) == ["output.0.0", "output.1.tiled.0"]
    with pytest.raises(kiln.InputError, match=r"(?s)not traced.*x=f32\[1,4,5,8\].*gain=3.0"):
        saved(IMAGE[:, :3], mx.array([1]))
    block.conv.bias += 1
    saved.update({"block.conv.bias": block.conv.bias})
    assert_same(saved(*calls[0])[1], function(*calls[0])[1])


def test_pickling():
    vae = seeded(Decoder())
    expected = vae.decode(IMAGE)
    vae.decode = kiln.compile(vae.decode, kernels="stock")
    block = kiln.compile(vae.blocks[0])
    decode, twin, own = pickle.loads(pickle.dumps((vae.decode, vae, block)))
    assert_same([decode(IMAGE), twin.decode(IMAGE), own(IMAGE)], [expected, expected, block(IMAGE)])
    assert "kernels='stock'" in repr(decode) and "Decoder.decode" in repr(decode)


def test_an_exported_function_is_refused_by_name(tmp_path):
    mx.export_function(str(tmp_path / "f.mlxfn"), mx.exp, IMAGE)
    with pytest.raises(kiln.ModelError, match=r"is an \.mlxfn file"):
        kiln.compile(tmp_path / "f.mlxfn")
