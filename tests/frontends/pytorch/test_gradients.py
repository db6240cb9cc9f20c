"""Gradients through a compiled PyTorch module are PyTorch's own."""

import copy
from functools import partial

import mlx.core as mx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import Applying, Network, assert_same, noise, stock
from tests.support import assert_close


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def scaled_without_gradient(x):
    with torch.no_grad():
        peak = x.abs().max()
    return x / peak


def writing_through_a_detach(x):
    y = x * 2
    y.detach()[1:].add_(1)
    return y * x


def hiding_a_query(x):
    mask = torch.zeros(2, 2).index_fill(0, torch.tensor(0), torch.finfo(torch.float32).min)
    return (torch.softmax(x @ x.T + mask, -1) @ x) ** 2


def attention(x, mask=None):
    return functional.scaled_dot_product_attention(*[x[None, None]] * 3, mask) ** 2


FUNCTIONS = {
    "no_grad": scaled_without_gradient,
    "custom backward": lambda x: StraightThrough.apply(x * 4) * x,
    "clamp at its bounds": lambda x: x.clamp(0, 1),
    "ties": lambda x: x.abs().max(1).values + x.abs().amax(1),
    "replicated edges": lambda x: functional.pad(x[None], (2, 1), "replicate").sin(),
    "detach": lambda x: x * (x + (x.round() - x).detach()),
    "write through a detach": writing_through_a_detach,
    "hidden query": hiding_a_query,
    "masked attention": lambda x: attention(x, torch.ones(2, 2, dtype=torch.bool).tril()),
    "checkpointed attention": lambda x: checkpoint(attention, x, use_reentrant=False),
    "branch": lambda x: torch.cond(x.sum() > 0, lambda x: x * x.detach(), lambda x: x * 2, (x,)),
    "input itself": lambda x: x.float(),
    "view of an input": lambda x: x.T,
    "resize": lambda x: (
        functional.interpolate(x[None, None], scale_factor=1.5, mode="bicubic") ** 2
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_backward_and_mx_grad(function):
    values = [[0.0, 0.3, 1.0], [-2.0, 2.0, 0.7]]
    ours, theirs = (torch.tensor(values, requires_grad=True) for _ in range(2))
    model = stock(Applying(lambda _, x: function(x)))
    model(ours).sum().backward()
    function(theirs).sum().backward()
    assert_same(ours.grad, theirs.grad)
    assert_close(mx.grad(lambda x: model(x).sum())(mx.array(values)), theirs.grad, 1e-5)


def test_a_gradient_of_a_gradient():
    model, x = stock(Applying(lambda _, x: x**3)), noise(3).requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(first.sum(), x)[0], 6 * x)
    slope = mx.grad(lambda x: model(x).sum())
    assert_close(mx.grad(lambda x: slope(x).sum())(mx.array(x.tolist())), 6 * x.detach(), 1e-5)


def test_an_input_that_was_computed_from_another_and_a_result_that_is_not_read():
    module = Applying(lambda _, x, y: ((x * y).T, x.log()))
    gradients = []
    for call in (stock(module), module):
        x = torch.tensor([[0.0, 2.0]], requires_grad=True)
        call(x, x.exp())[0].mul_(2).sum().backward()
        gradients.append(x.grad)
    assert_same(*gradients)
    model = stock(module)
    assert mx.grad(lambda x: model(x, x)[0].sum())(mx.array([[0.0, 2.0]])).tolist() == [[0, 4]]


def test_a_module_that_turns_gradients_off_leaves_them_off():
    def function(_, x):
        y = x.exp()
        torch.set_grad_enabled(False)
        return y

    with torch.enable_grad():
        assert stock(Applying(function))(noise(2).requires_grad_()).requires_grad
        assert not torch.is_grad_enabled()


def test_a_call_with_gradients_has_the_plan_of_one_without():
    only_y = Applying(lambda own, x: {"y": own.network(x)["y"]}, network=Network())
    model, x = stock(only_y), noise(1, 3, 4, 4)
    assert model(x)["y"].requires_grad
    tracked = model.plan()
    with torch.no_grad():
        assert not model(x)["y"].requires_grad
    assert tracked == model.plan()


def test_only_a_call_with_gradients_is_cut_at_a_result_that_another_reads():
    model, x = stock(Network()), noise(1, 3, 4, 4)
    results = model(x)
    assert len(model.plan().segments) == 2
    (slope,) = torch.autograd.grad(results["more"][0], y := results["y"])
    assert torch.allclose(slope, torch.full_like(y, 1 / y.numel()))
    with torch.no_grad():
        model(x)
    assert len(model.plan().segments) == 1


@pytest.mark.parametrize("has_state", [False, True])
def test_training_follows_the_plain_run(has_state, counts):
    extra = (
        [nn.BatchNorm2d(4), nn.Dropout(0.3)] if has_state else [nn.InstanceNorm2d(4, affine=True)]
    )
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        *extra,
        nn.GELU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 1, 1),
    )
    twin, losses = copy.deepcopy(module), []
    for model in (stock(module), twin):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for seed in range(8):
            optimiser.zero_grad()
            losses.append(loss := (model(noise(3, 2, 4, 4, seed=seed)) - 1).square().mean())
            loss.backward()
            optimiser.step()
    assert_same(losses[:8], losses[8:], 1e-4)
    assert_same(module.state_dict(), twin.state_dict(), 1e-4)
    assert counts["runs"] >= 8 > counts["plans"]


@pytest.mark.parametrize("activation", [nn.GELU, nn.PReLU])
def test_a_backward_pass_does_not_draw_a_dropouts_mask_again(activation):
    module = nn.Sequential(nn.Linear(3, 8), activation(), nn.Dropout(0.5))
    twin, later = copy.deepcopy(module), []
    for model in (stock(module), twin):
        torch.manual_seed(1)
        model(noise(4, 3)).square().sum().backward()
        later.append(torch.rand(4))
    assert torch.equal(*later)
    assert_same([x.grad for x in module.parameters()], [x.grad for x in twin.parameters()], 1e-5)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


@pytest.mark.filterwarnings("ignore::mlx_kiln.FallbackWarning")
@pytest.mark.parametrize("inner", [nn.Sequential, Checkpointed])
def test_a_checkpoint_computes_again_with_the_forward_masks(inner):
    module = Checkpointed(inner(nn.Linear(3, 8), nn.Dropout(0.5)), nn.Linear(8, 8), nn.Dropout(0.5))
    twin, later = copy.deepcopy(module), []
    for model in (stock(module), twin):
        torch.manual_seed(1)
        model(noise(4, 3)).square().sum().backward()
        later.append(torch.rand(4))
    assert_same([x.grad for x in module.parameters()], [x.grad for x in twin.parameters()], 1e-5)
    assert torch.equal(*later)


class Spread(nn.Linear):
    def __init__(self, view):
        super().__init__(4, 4)
        self.view = view

    def forward(self, x):
        return self.view(super().forward(x).tanh())


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:1].expand(3, 4), lambda x: x.flatten().unfold(0, 4, 2)],
    ids=["expanded", "windows"],
)
@pytest.mark.parametrize("last", [torch.sin, torch.lgamma, torch.nn.functional.dropout])
def test_arguments_and_results_whose_elements_share_memory(view, last):
    module = Spread(lambda x: view(last(x)))
    twin, found = copy.deepcopy(module), []
    for model in (stock(module), twin):
        for seed in range(2):  # the second call runs the gradient's own forward pass
            torch.manual_seed(seed)
            x = noise(3, 4, seed=seed).requires_grad_()
            y = model(view(x))
            (y * noise(*y.shape, seed=2)).sum().backward()
            found.append([y.detach(), x.grad])
    assert_same(found[:2], found[2:], 1e-4)
    assert_same(module.weight.grad, twin.weight.grad, 1e-4)


def test_an_lstm_whose_input_needs_no_gradient():
    module, x = nn.LSTM(2, 2), noise(2, 1, 2)
    weights = list(module.parameters())
    assert_same(*(torch.autograd.grad(f(x)[0].sum(), weights) for f in (stock(module), module)))


def test_the_gradient_of_a_number_that_is_put_in_a_tensor():
    model, y = stock(Applying(lambda _, x, y: x.select_scatter(y, 0, 2))), noise().requires_grad_()
    model(noise(5), y).backward(torch.arange(5.0))
    assert y.grad == 2


class Labelled(torch.Tensor):
    pass


def test_an_argument_of_a_subclass():
    module, x = nn.Linear(4, 2), noise(2, 4).as_subclass(Labelled)
    ours, theirs = stock(module)(x), module(x)
    assert type(ours) is Labelled
    assert_same(*(torch.autograd.grad(y.sin().sum(), module.weight) for y in (ours, theirs)))


def test_a_batch_of_cotangents():
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), noise(3).requires_grad_()
    model, expected = stock(module), torch.autograd.functional.jacobian(module, x)
    pull = partial(torch.autograd.grad, model(x), x, retain_graph=True)
    assert_same(pull(torch.eye(2)[0])[0], expected[0], 1e-5)
    assert_same(pull(torch.eye(2), is_grads_batched=True)[0], expected, 1e-5)
    assert_same(torch.vmap(pull)(torch.eye(2))[0], expected, 1e-5)


def test_the_gradient_of_an_updated_weight_reaches_the_modules_own():
    module, x = nn.Linear(3, 2, bias=False), noise(4, 3)
    stock(module).update({"weight": torch.ones(2, 3)})(x).square().sum().backward()
    assert_same(module.weight.grad, 2 * (x.sum(1) @ x).expand(2, 3).contiguous())


def test_jvp_is_refused_and_vmap_works():
    model, x = stock(nn.Tanh()), mx.ones((2, 2))
    with pytest.raises(kiln.UnsupportedError, match="jvp"):
        mx.jvp(model, [x], [x])
    assert mx.allclose(mx.vmap(model)(x), mx.tanh(x))


def test_under_mx_compile_the_call_is_one_graph():
    module, x = Network(), noise(1, 3, 4, 4)
    model = stock(module)
    result = mx.compile(lambda x: model(x)["y"])(mx.array(x.numpy()))
    assert_close(result, module(x)["y"].detach(), 1e-5)


def in_autocast(layers, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layers(x).float()


def beside_chunks(layers, x):
    first, second = x.chunk(2)
    return layers(first) * second[:, :1, :1, :1] / x.shape[-1]


def beside_a_frozen_scale(layers, x):
    with torch.no_grad():
        peak = x.abs().max()
    return layers(x) / peak


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize(
    "around", [lambda layers, x: layers(x), in_autocast, beside_chunks, beside_a_frozen_scale]
)
def test_a_tensor_that_a_hook_keeps_has_its_whole_gradient(around, is_in_place, counts):
    """As Grad-CAM takes it."""
    layers = nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU(is_in_place), nn.Conv2d(3, 2, 1), nn.Tanh())
    module, kept = Applying(lambda own, x: around(own.layers, x), layers=layers), {}
    for index in (0, 2):
        layers[index].register_forward_hook(lambda _, __, y, i=index: kept.update({i: y}))

    def gradients(model, x):
        loss = model(x).sum() + kept[0].sum()
        return torch.autograd.grad(loss, [kept[0], kept[2], layers[0].weight])

    model, tolerance = stock(module), 5e-2 if around is in_autocast else 1e-5
    for side in (4, 5, 6):
        x = noise(2, 2, side, side)
        assert_same(gradients(model, x), gradients(module, x), tolerance)
    assert counts["runs"]


@pytest.mark.parametrize("written", ["weight", "new weight", "argument", "NumPy's array"])
def test_a_write_through_data_between_the_passes_gives_pytorchs_gradient(written, counts):
    def gradients(wrap):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())
        model, found = wrap(module), []
        for step in range(3):
            array = noise(3, 4, seed=step).numpy()
            x = torch.from_numpy(array) if written == "NumPy's array" else torch.tensor(array)
            loss = model(x.requires_grad_()).square().sum()
            if step == 1 and written == "NumPy's array":
                array *= 2
            elif step == 1 and written == "new weight":
                module[2].weight.data = module[2].weight.data * 2
            elif step == 1:
                (module[2].weight if written == "weight" else x).data.mul_(2)
            found.append(torch.autograd.grad(loss, [x, *module.parameters()]))
        return found

    assert_same(gradients(stock), gradients(lambda module: module), 1e-5)
    assert counts["runs"] >= 3


def trained(model, shape):
    """The outputs and gradients of three steps, each on two calls."""
    found, optimiser = [], torch.optim.SGD(model.parameters(), 0.1)
    for seed in range(3):
        optimiser.zero_grad()
        found += [model(3 + noise(*shape, seed=seed + turn)) for turn in (0, 9)]
        (found[-1] * found[-2]).sin().mean().backward()
        found += [weight.grad for weight in model.parameters()]
        optimiser.step()
    return found


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(8), (6, 8)),
        (nn.BatchNorm2d(8, momentum=0.3), (3, 8, 5, 8)),
        (nn.BatchNorm3d(8, affine=False, track_running_stats=False), (2, 8, 2, 3, 8)),
        (nn.InstanceNorm1d(8, track_running_stats=True), (2, 8, 8)),
        (nn.utils.spectral_norm(nn.Linear(8, 8)), (4, 8)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_layer_that_writes_to_its_buffers_trains_as_one_joint_graph(norm, shape):
    module = nn.Sequential(nn.Linear(8, 8), norm, nn.Tanh())
    twin, model = copy.deepcopy(module), stock(module)
    assert_same(trained(model, shape), trained(twin, shape), 1e-4)
    assert_same(module.state_dict(), twin.state_dict(), 1e-4)
    assert model._runner.planner.joints and not model.left_to_pytorch


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool1d(2, 3),
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((3, 1), (1, 2), ceil_mode=True),
        nn.MaxPool3d(2, ceil_mode=True),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
    ids=str,
)
def test_a_pools_gradient_fuses_and_goes_to_the_first_of_equal_maxima(pool):
    x = noise(2, 4, *(7, 8, 5)[: int(type(pool).__name__[-2])]).round()
    x[0, 1, 3] = torch.nan
    dy, model = noise(*pool(x).shape), kiln.compile(pool, kernels="generated")
    assert_same(*(torch.autograd.grad(f(x.requires_grad_()), x, dy) for f in (model, pool)))
    assert "pullback" not in {step.op for step in model.plan().steps}


def test_a_global_pool_of_a_channels_last_image_is_compiled_both_ways():
    module = nn.Sequential(nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Tanh())
    x, model = noise(2, 3, 5, 4).movedim(-1, 1).requires_grad_(), stock(module)
    assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (model, module)))
    assert not model.left_to_pytorch


def test_a_checkpoint_around_a_batch_norm_leaves_pytorchs_statistics():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
    twin = copy.deepcopy(module)
    for model in (stock(module), twin):
        checkpoint(model, noise(4, 8), use_reentrant=False).sum().backward()
    assert_same(module.state_dict(), twin.state_dict())


def test_unusual_arguments_and_one_that_is_resized_later():
    module = nn.Sequential(nn.Tanh(), nn.Linear(4, 4))
    model, growing = stock(module), noise(3, 4)
    negated = torch.complex(growing, growing).conj().imag
    for x in (growing, negated, torch.inference_mode()(noise)(3, 4)):
        losses = [f(x).square().sum() for f in (model, module)]
        assert_same(*(torch.autograd.grad(y, module[1].weight, retain_graph=True) for y in losses))
        assert growing.resize_(30, 4).zero_().resize_(3, 4).sum() == 0
