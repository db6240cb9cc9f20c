"""The way from a user's own modules to the steps, in the plan's text and in the page."""

import re
import warnings
from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import mlx_kiln as kiln
from mlx_kiln.report.comparison import under_mx_compile
from mlx_kiln.report.text import in_units
from tests.frontends.onnx.support import Sketch
from tests.report.browsing import PICKED, assert_picked, open_pass, report_of, step_row
from tests.report.models import HOSTILE, decoder, ones

SHAPE, LIMIT = (1, 64, 64, 32), "20MiB"
SLOWEST = "up_blocks.1.upsampler.conv"


class Residual(nn.Module):
    def __init__(self, channels, outputs):
        super().__init__()
        self.norm = nn.GroupNorm(8, channels, pytorch_compatible=True)
        self.conv = nn.Conv2d(channels, outputs, 1)

    def __call__(self, x):
        planes = x.transpose(0, 3, 1, 2)  # as ports of PyTorch models hand tensors on
        return self.conv(nn.silu(self.norm(planes.transpose(0, 2, 3, 1))))


class Upsampler(nn.Module):
    def __init__(self, channels, mode):
        super().__init__()
        self.resize = nn.Upsample(2, mode)
        self.conv = nn.Conv2d(channels, channels, 5, padding=2)

    def __call__(self, x):
        return self.conv(self.resize(x))


class UpBlock(nn.Module):
    def __init__(self, channels, outputs):
        super().__init__()
        self.upsampler, self.resnet = Upsampler(channels, "nearest"), Residual(channels, outputs)

    def __call__(self, x):
        return self.resnet(self.upsampler(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_blocks = [UpBlock(32, 128), UpBlock(128, 8)]

    def __call__(self, x):
        for block in self.up_blocks:
            x = block(x)
        return x.reshape(1, -1, 8)


@pytest.fixture(scope="module")
def split():
    return kiln.compile(Decoder(), target="metal", memory_limit=LIMIT)


@pytest.fixture(scope="module")
def plan(split):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the limit is tight
        return split.plan(SHAPE)


@pytest.fixture(scope="module")
def report(split, plan, tmp_path_factory):
    split.report(path := tmp_path_factory.mktemp("layers") / "page.html", SHAPE)
    return path.as_uri()


def written(model, folder, *arguments):
    model.report(folder / "page.html", *arguments)
    return (folder / "page.html").as_uri()


def layer_row(page, path):
    return page.locator("#list .module").filter(has=page.locator(f'.title:text-is("{path}")'))


def test_a_split_layer_counts_all_its_strips_and_says_which_are_made_again(plan):
    own = [step for step in plan.steps if step.layer == SLOWEST and step.op == "conv"]
    assert plan.layers[0].name == SLOWEST
    assert plan.layers[0].seconds > max(step.seconds for step in plan.steps)
    assert sum(layer.seconds for layer in plan.layers) == pytest.approx(
        sum(step.seconds for step in plan.steps)
    )
    # Its result cannot be stored, so it is made once for the norm's statistics and once more.
    sweeps = defaultdict(list)
    for step in own:
        first, last, count = re.match(r"strips? (\d+)(?: to (\d+))? of (\d+)", step.part).groups()
        sweeps[step.part.endswith("recomputed"), count] += range(int(first), int(last or first) + 1)
    assert [is_again for is_again, _ in sweeps] == [False, True]
    assert all(numbers == list(range(1, int(n) + 1)) for (_, n), numbers in sweeps.items())


def test_a_whole_layer_has_no_part():
    steps = kiln.compile(Decoder(), target="metal").plan(SHAPE).steps
    assert {step.part for step in steps} == {""}
    assert [step.layer for step in steps if step.op == "conv"][::2] == [
        "up_blocks.0.upsampler.conv",
        SLOWEST,
    ]


def test_the_text_starts_with_the_layers_and_fits_a_terminal(plan):
    lines = str(plan).splitlines()
    assert max(map(len, lines)) <= 100
    assert "limit of 20.0 MiB" in lines[1]
    assert next(x for x in lines[:8] if "%" in x).startswith(SLOWEST)
    hostile = str(kiln.compile(decoder(name=HOSTILE * 3), target="metal").plan())
    assert max(map(len, hostile.splitlines())) <= 100
    assert "\x1b" not in hostile


def test_layers_of_pytorch_and_of_a_file_with_plain_names():
    layers = [torch.nn.Conv2d(8, 8, 3), torch.nn.Sequential(torch.nn.BatchNorm2d(8))]
    model = kiln.compile(torch.nn.Sequential(*layers).eval(), target="metal")
    assert model.plan(torch.ones(1, 8, 64, 64)).layers[0].name == "0"
    file = decoder()
    conv = next(node for node in file.graph.node if node.op_type == "Conv")
    weight = next(x for x in file.graph.initializer if x.name == conv.input[1])
    weight.name = conv.input[1] = "head.proj.weight"
    assert "head.proj" in [x.name for x in kiln.compile(file, target="metal").plan().layers]


def test_the_page_opens_on_the_slowest_layer_and_goes_down_to_its_steps(visit, report, plan):
    page, slowest = visit(report), plan.layers[0]
    amount = f"{1000 * slowest.seconds:.1f} ms"
    first = page.locator("aside .pair").first
    assert first.text_content() == f"{SLOWEST}{amount} over {slowest.steps} steps"
    expect(layer_row(page, SLOWEST)).to_be_in_viewport()
    assert layer_row(page, SLOWEST).locator(".time").first.inner_text() == amount
    assert page.locator("#list .module .title").first.inner_text() == "up_blocks.1"
    layer_row(page, SLOWEST).click()
    expect(page.locator("#list .step:not(.module)")).not_to_have_count(0)
    page.keyboard.press("ArrowDown")
    number = next(n for n, step in enumerate(plan.steps, 1) if step.layer == SLOWEST)
    assert_picked(page, "number", str(number))
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(layer_row(page, SLOWEST)).to_have_attribute("aria-expanded", "false")
    open_pass(page, "plan")
    assert_picked(page, "where", re.compile(f"^{SLOWEST}, strip"))


def test_a_search_opens_the_way_to_a_layer(visit, report):
    page = visit(report)
    expect(layer_row(page, "up_blocks.0.resnet.conv")).to_have_count(0)
    page.keyboard.type("/0.resnet.conv")
    expect(layer_row(page, "up_blocks.0.resnet.conv")).to_be_in_viewport()


def test_a_row_has_its_layer_and_strip_and_the_header_has_the_limit(visit, report, plan):
    number, step = next((n, x) for n, x in enumerate(plan.steps, 1) if "recomputed" in x.part)
    page = visit(f"{report}#plan?at=plan.{number}")
    assert_picked(page, "where", f"{step.layer}, {step.part}")
    assert "memory limit20.0 MiB" in page.text_content("header")


def test_the_tallest_bar_is_the_slowest_step(visit, report, plan):
    page = visit(f"{report}#plan")
    tallest = page.evaluate(
        """() => {
          const canvas = document.getElementById("time"), {width, height} = canvas;
          const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
          return (data.findIndex((x, i) => i % 4 === 3 && x > 128) - 3) / 4 % width;
        }"""
    )
    page.click("#time", position={"x": tallest + 1, "y": 20})
    picked = plan.steps[int(page.inner_text(f"{PICKED} .number")) - 1]
    assert picked.seconds == pytest.approx(max(step.seconds for step in plan.steps), rel=0.02)


def test_launches_are_counted_alike_on_both_sides(visit, tmp_path):
    """On a Mac, MLX's Winograd convolution is one op, but five launches."""
    layer = nn.Conv2d(256, 256, 3, padding=1, bias=False)
    stock = kiln.compile(layer, target="metal", kernels="stock").plan((1, 64, 64, 256))
    assert (count := sum(step.launches for step in stock.steps)) >= 5
    page = visit(written(kiln.compile(layer, target="metal"), tmp_path, (1, 64, 64, 256)))
    assert f"stock {count} " in page.inner_text("#figures > div:has-text('launches')")


def test_a_step_has_one_gain_and_it_is_that_of_its_times(visit, report, plan):
    number = next(n for n, step in enumerate(plan.steps, 1) if step.layer == SLOWEST and step.flops)
    page = visit(f"{report}#plan?at=plan.{number}")
    (gain,) = re.findall(r"([\d.]+)[x\u00d7](?!\w)", page.inner_text("aside").split("METAL")[0])
    times = page.locator("aside tr:has-text('time') td").all_inner_texts()[1:]
    ours, stock = (float(x.split()[0]) * (1e3 if "ms" in x else 1) for x in times)
    assert float(gain) == pytest.approx(stock / ours, rel=0.1)


def test_every_node_leads_to_a_step_that_holds_it_or_says_what_became_of_it(visit, report, plan):
    page = visit(f"{report}#import")
    seen = page.evaluate(
        """(picked) => itemsAt(0).map((node) => {
          preview({view: "plan", at: placeOfItem(node)});
          const number = Number(document.querySelector(`${picked} .number`).textContent);
          const fate = document.querySelector("aside .fate");
          const links = [...(fate?.querySelectorAll("a") ?? [])].map((a) => a.textContent);
          return [node.sources.at(-1), number, fate?.textContent ?? "", links];
        })""",
        PICKED,
    )
    worked = {name for step in plan.steps if step.launches for name in step.nodes}
    assert len(worked & {name for name, *_ in seen}) > 20
    for name, number, fate, links in seen:
        step = plan.steps[number - 1]
        if name in worked:
            assert name in step.nodes, name
            continue
        assert re.search("removed it|is a view|is an input", fate), name
        linked = [plan.steps[int(re.match(r"step (\d+)", text)[1]) - 1] for text in links]
        assert linked
        assert all(each.launches for each in linked), name
        assert name in step.nodes or step.layer in [each.layer for each in linked], name


def test_a_removed_node_and_a_view_lead_to_the_steps_that_do_the_work(visit, tmp_path):
    sketch = Sketch()
    x = sketch.input(ones(64, 64))
    kept = sketch.op("Identity", sketch.op("MatMul", x, ones(64, 64)))
    other = sketch.op("Softmax", x)
    flat = sketch.op("Reshape", sketch.op("Concat", kept, other, axis=0), np.int64([-1, 32]))
    sketch.op("MatMul", flat, ones(32, 8))
    address = report_of(sketch.model(), tmp_path)
    page = visit(f"{address}#import")
    page.locator("#list .node", has_text="onnx.Identity").click()
    assert re.search(r"The pass \w+ removed it.*from step \d+. matmul", page.text_content(".fate"))
    open_pass(page, "plan")
    assert_picked(page, "title", re.compile("concat"))
    assert "removed it" in page.text_content(".fate")
    open_pass(page, "import")
    page.locator("#list .node", has_text="onnx.Reshape").click()
    assert "is a view" in page.text_content(".fate")
    page.locator(".fate p", has_text="read in").get_by_role("link").click()
    assert_picked(page, "result", "f32[256,8]")


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_traced_interpolation_says_why_it_is_not_folded(visit, tmp_path, mode):
    page = visit(written(kiln.compile(Upsampler(32, mode), target="metal"), tmp_path, SHAPE))
    layer_row(page, "conv").click()
    expect(page.locator("aside .miss")).to_contain_text("only a nearest one is a pure gather")


def test_page_down_in_a_kernel_scrolls_it(visit, report, plan):
    number = next(n for n, step in enumerate(plan.steps, 1) if step.op == "conv" and step.kernels)
    page = visit(f"{report}#plan?at=plan.{number}")
    page.locator("aside pre").first.click(position={"x": 20, "y": 5})
    before = page.evaluate("details.scrollTop")
    page.keyboard.press("PageDown")
    page.wait_for_function(f"() => details.scrollTop > {before} + 100")
    assert page.inner_text(f"{PICKED} .number") == str(number)


def test_back_after_a_search_shows_the_selection(visit, report, plan):
    page = visit(f"{report}#plan")
    step_row(page, 1).click()
    page.keyboard.type(f"/{plan.steps[-1].results[-1]}")
    expect(page.locator(PICKED)).not_to_be_in_viewport()
    page.go_back()
    assert_picked(page, "number", "1")


def test_segments_their_runs_and_what_mlx_kept(visit, tmp_path):
    conv = nn.Conv2d(8, 8, 3, padding=1)
    mx.eval(conv.parameters())

    def decode(chunks):
        frames = []
        for chunk in chunks:
            mx.eval(frame := nn.silu(conv(chunk)))
            frames.append(frame)
        return mx.linalg.qr(frames[0].reshape(-1, 8), stream=mx.cpu)

    chunks = [mx.full((1, 16, 16, 8), float(n)) for n in range(3)]
    mx.eval(chunks)
    with warnings.catch_warnings(action="ignore", category=kiln.FallbackWarning):
        (model := kiln.compile(decode))(chunks)
    plan = model.plan()
    assert [segment.runs for segment in plan.segments] == [3]
    assert sum(step.flops for step in plan.steps) == 3 * 2 * 16 * 16 * 8 * 8 * 9
    assert "(x3)" in plan.summary()
    details = visit(written(model, tmp_path)).text_content("aside")
    assert "3 runs" in details
    assert re.search(r"MLX runs \d+% of the work: ", details)


def test_what_pytorch_kept(visit, tmp_path):
    class Factored(torch.nn.Linear):
        def forward(self, x):
            return torch.linalg.qr(super().forward(x))[0].exp()

    with warnings.catch_warnings(action="ignore", category=kiln.FallbackWarning):
        address = written(kiln.compile(Factored(8, 8), target="metal"), tmp_path, torch.ones(8, 8))
    assert re.search(r"PyTorch runs \S*qr", visit(address).text_content("aside"))


def test_a_gradient_has_a_report_of_both_its_halves(visit, tmp_path):
    model = kiln.compile(Residual(8, 8))
    mx.eval(mx.grad(lambda x: model(x).sum())(mx.ones((1, 8, 8, 8))))
    plan, page = model.plan(), visit(written(model, tmp_path))
    assert len(plan.segments) == 2
    assert f"→ {len(plan.steps)}" in page.text_content("header")
    assert in_units(plan.peak_bytes) in page.text_content("header")


def test_stock_mlx_is_priced_once_for_each_run_of_a_segment():
    model = kiln.compile(lambda x: mx.exp(x) * x + 1, target="metal", kernels="stock")
    (stage,), _ = model._runner.planned({"x": (64, 64)})
    once, thrice = (under_mx_compile([stage] * runs).steps for runs in (1, 3))
    assert sum(step.launches for step in once) == 1
    assert sum(step.launches for step in thrice) == 3
    assert sum(x.bytes_moved for x in thrice) == 3 * sum(x.bytes_moved for x in once)
