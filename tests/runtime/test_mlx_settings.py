"""A plan leaves MLX's TF32 as its caller set it, and bounds MLX's cache only while it runs."""

import mlx.core as mx
import pytest
from mlx import nn

import mlx_kiln as kiln
from mlx_kiln.runtime import executor, targets
from tests.runtime.networks import decoder
from tests.support import assert_close

pytestmark = pytest.mark.skipif(targets.available() != ["host"], reason="it plans for an M5")


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.last = nn.Linear(16, 16), nn.Conv2d(16, 16, 3), nn.Linear(16, 8)

    def __call__(self, x):
        return self.last(self.conv(self.first(x) ** 2) ** 2)


@pytest.fixture
def settings_of_products(monkeypatch):
    """TF32 as it stood when each matrix product was submitted, by the rank of its right operand."""
    made, seen, stock_function, submit = [], [], executor.stock_function, executor.submit

    def noting(node):
        def function(*operands):
            made.extend(x.rank for x in node.inputs[1:2] if node.op == "matmul")
            return stock_function(node)(*operands)

        return function

    def submitting(*arguments):
        seen.extend((rank, targets.is_tf32_on()) for rank in made)
        made.clear()
        return submit(*arguments)

    monkeypatch.setattr(executor, "stock_function", noting)
    monkeypatch.setattr(executor, "submit", submitting)
    return seen


@pytest.mark.parametrize("is_on", [True, False])
def test_only_winograd_overrides_the_callers_tf32(settings_of_products, is_on):
    module, x = Mixer(), mx.random.normal((1, 10, 10, 16), key=mx.random.key(0))
    model = kiln.compile(module, chip="M5")
    model._runner.setup.experience.pinned.update(conv="fused_winograd", matmul="stock")
    with targets.with_tf32(is_on):
        assert_close(model(x), module(x), 1e-4)
    assert [on for _, on in settings_of_products] == [is_on, False, is_on]
    assert settings_of_products[1][0] > 2


@pytest.mark.parametrize("is_on", [True, False])
def test_a_backward_pass_has_the_callers_tf32(settings_of_products, is_on):
    layer = nn.Linear(16, 16)
    model = kiln.compile(lambda x: mx.tanh(layer(x)), chip="M5", kernels="stock")
    with targets.with_tf32(is_on):
        mx.eval(mx.grad(lambda x: mx.vmap(model)(x).sum())(mx.ones((2, 80, 16))))
    assert len(settings_of_products) > 1 and {on for _, on in settings_of_products} == {is_on}


def test_a_file_keeps_full_float32(settings_of_products, tmp_path):
    model, x = kiln.compile(nn.Linear(16, 16), chip="M5", kernels="stock"), mx.ones((80, 16))
    model(x)
    model.save(tmp_path / "linear.kiln")
    kiln.compile(tmp_path / "linear.kiln", chip="M5")(x)
    assert settings_of_products == [(2, True), (2, False)]


def test_tf32_is_priced_where_it_is_on_and_the_chip_has_it():
    def seconds(chip, is_on=True, **options):
        with targets.with_tf32(is_on):
            model = kiln.compile(lambda a, b: a @ b, "metal", chip=chip, **options)
        return sum(x.seconds for x in model.plan(*mx.zeros((2, 2048, 2048))).steps)

    assert seconds("M5") < 0.4 * seconds("M5", is_on=False)
    assert seconds("M5", numerics="torch-arm64") == seconds("M5", is_on=False)
    assert seconds("M4") == seconds("M4", is_on=False)


def test_a_limit_bounds_mlxs_buffers_while_a_call_runs(monkeypatch):
    graph, arrays, _ = decoder(16, 16)
    limits, before, submit = [], mx.get_memory_limit(), executor.submit

    def submitting(*arguments):
        limits.append(mx.get_memory_limit() - idle)
        working_sets.append(kiln.compile(graph)._runner.setup.options.limit_bytes)
        return submit(*arguments)

    model, working_sets = kiln.compile(graph, memory_limit="8MiB"), []
    model.run(arrays)
    monkeypatch.setattr(executor, "submit", submitting)
    idle = mx.get_active_memory()
    model.run(arrays)
    assert 7 * 2**20 < min(limits) <= 8 * 2**20
    assert {*working_sets, mx.get_memory_limit()} == {before}

    monkeypatch.setattr(executor, "submit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.run(arrays)
    assert mx.get_memory_limit() == before
