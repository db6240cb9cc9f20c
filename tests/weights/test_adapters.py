"""LoRA adapters, against PEFT's own outputs and against weights merged in float64."""

import copy
import json
import pickle

import mlx.core as mx
import mlx.nn
import numpy as np
import onnxruntime
import peft
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

import mlx_kiln as kiln
from tests.frontends.mlx import modules
from tests.support import assert_close
from tests.weights.networks import (
    SPELLINGS,
    Mixed,
    adapter,
    exported,
    merged,
    seeded,
    small_unet,
    unet_inputs,
)

X = torch.randn(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LAYERS = ["first", "second", "pair.1", "mlp.0", "mlp.2"]


def with_peft(module, folder, layers, **config):
    torch.manual_seed(3)
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=layers, **config)
    adapted = peft.get_peft_model(copy.deepcopy(module), settings).eval().requires_grad_(False)
    for weight in (x for name, x in adapted.named_parameters() if "lora_B" in name):
        weight.normal_(0, 0.2)
    adapted.save_pretrained(folder)
    return adapted


def through(frontend, module, *inputs, **options):
    source = (
        module if frontend == "PyTorch" else exported(module, *inputs, dynamo=frontend == "dynamo")
    )
    return kiln.compile(source, **options)


@pytest.mark.parametrize("frontend", ["ONNX", "dynamo", "PyTorch"])
def test_pefts_adapter_gives_pefts_outputs_and_comes_off_again(frontend, tmp_path):
    module = seeded(Mixed())
    adapted = with_peft(module, tmp_path, LAYERS, use_rslora=True, alpha_pattern={"pair.1": 7})
    model = through(frontend, module, X, kernels="stock")
    applied = model.apply_lora(tmp_path)
    assert (sorted(applied.layers), applied.unmatched) == (sorted(LAYERS), ())
    assert_close(model(X), adapted(X), 1e-5)
    model.remove_lora(tmp_path)
    np.testing.assert_array_equal(model(X), through(frontend, module, X, kernels="stock")(X))


@pytest.mark.slow
@pytest.mark.parametrize("frontend", ["ONNX", "dynamo", "PyTorch"])
def test_pefts_adapter_for_a_unet(frontend, tmp_path):
    unet, inputs = small_unet(), unet_inputs(8, 8)
    layers = (
        "to_q to_k to_v to_out.0 proj_in net.0.proj net.2 conv1 conv conv_shortcut time_emb_proj"
    )
    adapted = with_peft(unet, tmp_path, layers.split())
    model = through(frontend, unet, *inputs)
    model.apply_lora(tmp_path / "adapter_model.safetensors", strict=True)
    result = model(*inputs)
    assert_close(result.sample if frontend == "PyTorch" else result, adapted(*inputs).sample, 1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_several_at_once_with_scales_through_updates_and_saving(spelling, tmp_path):
    module = seeded(Mixed())
    shapes = {path: module.get_submodule(path).weight.shape for path in LAYERS}
    (first, one), (second, other) = (
        adapter(shapes, spelling),
        adapter(shapes, spelling, 1, alpha=4.0),
    )
    save_file(first, path := tmp_path / "style.safetensors")
    model = through("ONNX", module, X, kernels="stock")
    model.apply_lora(path, 0.1)
    model.apply_lora(second, -0.3, name="second")
    model.apply_lora(path, 0.7)
    assert model.loras == {str(path): 0.7, "second": -0.3}
    model.update(seeded(module, seed=5).state_dict()).save(tmp_path / "merged.kiln")
    expected = merged(module, (0.7, one), (-0.3, other))(X.double())
    assert_close(kiln.compile(tmp_path / "merged.kiln")(X), expected, 1e-5)
    model = pickle.loads(pickle.dumps(model))
    model.remove_lora("second")
    assert_close(model(X), merged(module, (0.7, one))(X.double()), 1e-5)


def test_keys_that_match_nothing_are_listed_and_a_wrong_adapter_changes_nothing():
    model = through("ONNX", seeded(Mixed()), X, kernels="stock")
    before, (right, _) = model(X), adapter({"mlp.0": (12, 8)})
    foreign, _ = adapter({"nowhere": (3, 3)})
    wrong = {
        "no layer of the model matches the adapter's 'lora_unet_nowhere": foreign,
        r"a weight of \[8, 12\], and 'mlp.0' has \[12, 8\]": adapter({"mlp.0": (8, 12)})[0],
        "lacks its up weight": {key: x for key, x in right.items() if "lora_up" not in key},
        "dora_scale' is no part of a plain LoRA": right | {"lora_unet_mlp_0.dora_scale": X},
    }
    for message, tensors in wrong.items():
        with pytest.raises(kiln.KilnError, match=message):
            model.apply_lora(tensors)
    with pytest.raises(kiln.InputError, match="nowhere"):
        model.apply_lora(right | foreign, strict=True)
    np.testing.assert_array_equal(model(X), before)
    with pytest.warns(UserWarning, match="nowhere"):
        assert set(model.apply_lora(right | foreign).unmatched) == foreign.keys()


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_on_packed_onnx_weights(form):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    module, x = seeded(torch.nn.Sequential(torch.nn.Linear(64, 48))), torch.randn(1, 3, 64)
    proto = exported(module, x, input_names=["x"], opset_version=20)
    quantiser = MatMulNBitsQuantizer(proto, block_size=32, quant_format=QuantFormat[form])
    quantiser.process()
    proto, (tensors, changes) = quantiser.model.model, adapter({"0": (48, 64)})
    (plain,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    model = kiln.compile(proto)
    before = model(x)
    with pytest.raises(kiln.InputError, match=r"\[64, 48\], and '0' has \[48, 64\]"):
        model.apply_lora(adapter({"0": (64, 48)})[0])
    model.apply_lora(tensors, 0.5)
    assert_close(model(x) - before, 0.5 * x.numpy() @ changes["0"].T, 1e-4)
    assert_close(before, plain, 1e-2)  # onnxruntime may round the activations to 8 bits
    assert "quantised_matmul" in modules.ops_of(model)
    model.remove_lora()
    np.testing.assert_array_equal(model(x), before)


def test_on_an_mlx_module_with_float_and_packed_weights():
    layers = mlx.nn.Sequential(mlx.nn.Conv2d(4, 64, (3, 2)), mlx.nn.Linear(64, 8))
    module, x = modules.seeded(layers), modules.normal(1, 5, 5, 4)
    mlx.nn.quantize(module)
    tensors, changes = adapter({"layers.0": (64, 4, 3, 2), "layers.1": (8, 64)})
    plain, model = copy.deepcopy(module), kiln.compile(module)
    model.apply_lora(tensors)
    conv, linear = (mx.array(change) for change in changes.values())
    for _ in range(2):
        hidden = plain.layers[0](x) + mx.conv2d(x, conv.transpose(0, 2, 3, 1))
        for adapted in (model, module, twin := pickle.loads(pickle.dumps(model))):
            assert_close(adapted(x), plain.layers[1](hidden) + hidden @ linear.T, 1e-5)
        plain.layers[0].weight *= 2
        model.update({"layers.0.weight": plain.layers[0].weight})
    model.remove_lora()
    np.testing.assert_array_equal(module(x), plain(x))
    assert type(module.layers[1]) is mlx.nn.QuantizedLinear
    twin.remove_lora()
    plain.layers[0].weight /= 2
    assert_close(twin(x), plain(x), 1e-5)


def saved_by_mlx_lm(folder, tensors, **config):
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    mx.save_safetensors(str(folder / "0000100_adapters.safetensors"), {"earlier": mx.zeros(1)})
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 20.0}} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("is_packed", [False, True])
def test_mlx_lms_folder(is_packed, tmp_path):
    module, x = modules.seeded(mlx.nn.Sequential(mlx.nn.Linear(64, 64))), modules.normal(3, 64)
    if is_packed:
        mlx.nn.quantize(module)
    a, b = modules.normal(64, 4) / 8, modules.normal(4, 64) / 8
    tensors, model = {"layers.0.lora_a": a, "layers.0.lora_b": b}, kiln.compile(module)
    expected = module(x) + 10 * x @ a @ b
    model.apply_lora(saved_by_mlx_lm(tmp_path, tensors), scale=0.5, strict=True)
    assert_close(model(x), expected, 1e-5)
    with pytest.warns(UserWarning, match="no adapter_config.json"):
        model.apply_lora(tensors)
    with pytest.raises(kiln.UnsupportedError, match="DoRA"):
        model.apply_lora(saved_by_mlx_lm(tmp_path, tensors, fine_tune_type="dora"))
    with pytest.raises(kiln.UnsupportedError, match="experts"):
        model.apply_lora(saved_by_mlx_lm(tmp_path, {key: x[None] for key, x in tensors.items()}))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(6, 4), torch.nn.Linear(4, 6, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.mark.parametrize("frontend", ["ONNX", "PyTorch", "MLX"])
def test_a_head_is_adapted_without_the_embedding_that_is_tied_to_it(frontend):
    module, ids = seeded(Tied()), torch.tensor([[1, 5, 2]])
    if frontend == "MLX":
        twin = mlx.nn.Sequential(mlx.nn.Embedding(6, 4), mlx.nn.Linear(4, 6, bias=False))
        twin.layers[0].weight = twin.layers[1].weight = mx.array(module.head.weight.numpy())
        model, path = kiln.compile(twin), "layers.1"
    else:
        model, path = through(frontend, module, ids), "head"
    tensors, changes = adapter({path: (6, 4)})
    model.apply_lora(tensors)
    expected = module(ids).numpy() + module.table(ids).numpy() @ changes[path].T
    assert_close(model(mx.array(ids.numpy())), expected, 1e-5)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(6, 6), torch.nn.GroupNorm(1, 3)

    def forward(self, x):
        return self.norm(self.layer(self.norm(self.layer(x))))


def test_a_layer_that_runs_twice_changes_both_times():
    model, tuned = through("ONNX", seeded(Twice()), X, kernels="stock"), seeded(Twice(), seed=1)
    assert_close(model.update(tuned.state_dict())(X), tuned(X), 1e-5)
    tensors, changes = adapter({"layer": (6, 6)})
    model.apply_lora(tensors)
    assert_close(model(X), merged(tuned, (1, changes))(X.double()), 1e-5)


def test_a_layer_with_a_norm_folded_in_is_refused(tmp_path):
    module = seeded(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)))
    through("dynamo", module, X).save(tmp_path / "model.kiln")
    with pytest.raises(kiln.UnsupportedError, match="folded a batch norm"):
        kiln.compile(tmp_path / "model.kiln").apply_lora(adapter({"0": (4, 3, 1, 1)})[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2])
def test_floats_that_mlx_does_not_read_and_diffusers_alphas(dtype, tmp_path):
    module = seeded(torch.nn.Sequential(torch.nn.Linear(6, 5)))
    down, up = torch.randn(2, 6).to(dtype), torch.randn(5, 2).to(dtype)
    tensors = {"unet.0.lora_A.weight": down, "unet.0.lora_B.weight": up}
    settings = '{"unet.lora_alpha": 1, "unet.alpha_pattern": {"^0": 6}}'
    save_file(tensors, path := tmp_path / "a.safetensors", {"lora_adapter_metadata": settings})
    model = through("ONNX", module, X, kernels="stock")
    model.apply_lora(path)
    assert_close(model(X), module(X) + 3 * X @ (up.float() @ down.float()).T, 1e-5)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(kiln.ModelError, match="truncated"):
        model.apply_lora(path)


def test_a_square_weight_that_is_stored_by_inputs_and_cast():
    class Layer(mlx.nn.Module):
        def __call__(self, x):
            return x @ self.weight

    module, x = mlx.nn.Sequential(Layer()), modules.normal(2, 4)
    module.layers[0].weight = mx.zeros((4, 4), mx.float16)
    (tensors, changes), model = adapter({"layers.0": (4, 4)}), kiln.compile(module)
    model.apply_lora(tensors)
    assert_close(model(x), np.array(x) @ changes["layers.0"].T, 2e-3)
    module.layers[0] = mlx.nn.Sequential(module.layers[0])
    model.remove_lora()
    assert not model(x).any()


def test_a_layer_that_the_module_reads_through_its_own_copy_is_refused():
    class Joined(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = mlx.nn.Linear(4, 3), mlx.nn.Linear(4, 3)
            self._both = mx.concatenate([self.a.weight, self.b.weight])

        def __call__(self, x):
            return x @ self._both.T

    (model := kiln.compile(Joined())).apply_lora(adapter({"a": (3, 4)})[0])
    for _ in range(2):
        with pytest.raises(kiln.UnsupportedError, match="cannot act on 'a'"):
            model(modules.normal(2, 4))


def test_a_weight_that_the_user_replaces_is_theirs_and_loses_its_adapter():
    module, x = mlx.nn.Sequential(mlx.nn.Linear(4, 3, bias=False)), modules.normal(2, 4)
    (model := kiln.compile(module)).apply_lora(adapter({"layers.0": (3, 4)})[0])
    model(x)
    module.layers[0].weight = weight = modules.normal(3, 4)
    with pytest.warns(UserWarning, match="no longer changes 'layers.0'"):
        assert_close(model(x), x @ weight.T, 1e-5)
    model.remove_lora()
    assert module.layers[0].weight is weight


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_square_weight_that_a_branch_reads_by_inputs(is_captured):
    weight = numpy_helper.from_array(np.eye(4, dtype=np.float32), "layer.weight")

    def ends(*names):
        return [helper.make_tensor_value_info(x, TensorProto.FLOAT, (2, 4)) for x in names]

    def body(node, weights=()):
        return helper.make_graph([node], "body", [], ends(*node.output), weights)

    product = helper.make_node("MatMul", ["x", "layer.weight"], ["product"])
    branches = {
        "then_branch": body(product, [] if is_captured else [weight]),
        "else_branch": body(helper.make_node("Neg", ["x"], ["negated"])),
    }
    choice = helper.make_node("If", ["wanted"], ["y"], **branches)
    inputs = [*ends("x"), helper.make_tensor_value_info("wanted", TensorProto.BOOL, ())]
    graph = helper.make_graph([choice], "model", inputs, ends("y"), [weight][:is_captured])
    model, (tensors, changes) = kiln.compile(helper.make_model(graph)), adapter({"layer": (4, 4)})
    model.apply_lora(tensors, strict=True)
    x = np.array(modules.normal(2, 4))
    assert_close(model(x, np.array(True)), x + x @ changes["layer"].T, 1e-5)


class Square(torch.nn.Module):
    def __init__(self, product):
        super().__init__()
        self.weight, self.product = torch.nn.Parameter(torch.zeros(4, 4)), product

    def forward(self, x):
        return self.product(x, self.weight)


SQUARE_PRODUCTS = {
    "cast like": lambda x, w: x @ w.type_as(x),
    "transposed": lambda x, w: torch.nn.functional.linear(x, w.t()),
    "einsum by inputs": lambda x, w: torch.einsum("bi,io->bo", x, w),
    "einsum by outputs": lambda x, w: torch.einsum("bi,oi->bo", x, w),
    "from the left": lambda x, w: (w @ x.t()).t(),
}


@pytest.mark.parametrize("product", SQUARE_PRODUCTS.values(), ids=SQUARE_PRODUCTS)
def test_a_square_weights_layout_is_that_of_the_product_that_reads_it(product):
    x, (tensors, changes) = np.array(modules.normal(2, 4)), adapter({"0": (4, 4)})
    model = kiln.compile(torch.nn.Sequential(Square(product)), kernels="stock")
    model.apply_lora(tensors, strict=True)
    assert_close(model(x), x @ changes["0"].T, 1e-5)


def test_a_square_weight_that_no_product_reads_gives_a_warning():
    model = kiln.compile(torch.nn.Sequential(Square(lambda x, w: x[:, None] * w)))
    x, (tensors, changes) = np.array(modules.normal(2, 4)), adapter({"0": (4, 4)})
    with pytest.warns(UserWarning, match="layout of '0'"):
        model.apply_lora(tensors)
    assert_close(model(x), x[:, None] * changes["0"], 1e-5)
