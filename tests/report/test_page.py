"""Drives the page in headless Chromium, by clicks and keys, and reads what it then shows."""

import re

import pytest
from playwright.sync_api import expect

import mlx_kiln as kiln
from mlx_kiln.compiler.plan import plan_rows
from mlx_kiln.report.comparison import under_mx_compile
from mlx_kiln.report.page import Timing, write_page
from mlx_kiln.report.text import in_units
from mlx_kiln.runtime.targets.host import complete_source
from tests.frontends.onnx.support import Sketch
from tests.report.browsing import (
    CUT,
    OVERLAPS,
    PICKED,
    address_of,
    assert_picked,
    open_pass,
    report_of,
    step_row,
)
from tests.report.models import HOSTILE, decoder, inspected, ones, tower

WIDTHS = [(800, 700), (1100, 700), (1280, 720)]
BLOCKS = 17
OFFSET = "(x) => x.getBoundingClientRect().top - x.closest('#list').getBoundingClientRect().top"

at_three_widths = pytest.mark.parametrize("size", WIDTHS, ids=lambda size: str(size[0]))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return report_of(tower(BLOCKS), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def plan():
    return kiln.compile(tower(BLOCKS), target="metal").plan()


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    return report_of(tower(2, 128), tmp_path_factory.mktemp("strips"), "--memory-limit", "6.25MiB")


def test_it_refers_to_nothing_else_and_holds_names_only_escaped(tmp_path):
    write_page(tmp_path / "a.html", HOSTILE, inspected(decoder(name=HOSTILE)))
    text = (tmp_path / "a.html").read_text()
    assert set(re.findall(r"\w+://[\w./]+", text)) == {"http://www.w3.org/2000/svg"}  # a namespace
    assert not re.search(r"<(img|link|iframe)|<script[^>]* src|url\(|@import|innerHTML", text)
    assert text.count("</script>") == 2


@pytest.mark.parametrize("view", ["layers", "plan", "fuse"])
def test_every_width_has_the_same_text_and_cuts_none(visit, report, view):
    page, texts = visit(f"{report}#{view}?at=plan.4"), set()
    for width, height in [*WIDTHS, (360, 740), (1920, 1080)]:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(CUT) == page.evaluate(OVERLAPS) == []
        parts = page.locator("header, nav, #columns, .block:first-child, aside, footer")
        texts.add("".join("".join(parts.all_inner_texts()).split()))
        if width >= 800:
            for part in ("aside h2", PICKED, "#time"):
                expect(page.locator(part)).to_be_in_viewport(ratio=0.9)
    assert len(texts) == 1


@at_three_widths
def test_the_address_holds_the_selection_and_back_undoes_it(visit, report, size):
    page = visit(f"{report}#plan", size)
    step_row(page, 3).click()
    step_row(page, 30).click()
    number, details = page.inner_text(f"{PICKED} .number"), page.inner_text("aside")
    colleague = visit(address_of(page), WIDTHS[0])
    assert_picked(colleague, "number", number)
    assert colleague.inner_text("aside") == details
    open_pass(page, "layout")
    page.go_back()
    assert_picked(page, "number", number)
    page.go_back()
    assert_picked(page, "number", "3")
    page.go_back()
    expect(page.locator("aside h2")).to_have_text("The plan")
    page.go_forward()
    assert_picked(page, "number", "3")


def test_an_address_that_names_nothing_still_opens(visit, report):
    for address in ("#gone?at=plan.999&kernel=constructor", "#plan?at=x.y&find=%", "#fuse"):
        page = visit(report + address)
        expect(page.locator("aside h2")).to_have_text(re.compile("Layers|The plan|fuse"))


def test_a_node_keeps_its_place_from_pass_to_pass(visit, report):
    page = visit(f"{report}#import?find=resnets.78/", WIDTHS[0])
    page.keyboard.press("Enter")
    assert_picked(page, "title", "onnx.Sigmoid")

    def offset():
        return page.eval_on_selector(PICKED, OFFSET)

    start, passes = offset(), page.locator("nav a").count()
    for _ in range(passes - 1):
        page.keyboard.press("ArrowRight")
        assert "resnets.78/" in page.inner_text("aside")
        assert offset() == pytest.approx(start, abs=2)
    open_pass(page, "raise_activations")
    assert_picked(page, "title", "silu")
    open_pass(page, "import")
    assert_picked(page, "title", "onnx.Sigmoid")


def test_a_step_that_ends_in_a_cast_leads_back_to_its_own_nodes(visit, tmp_path):
    sketch = Sketch()
    normal = sketch.op("LayerNormalization", sketch.input(ones(64, 64)), ones(64))
    sketch.op("MatMul", normal, ones(64, 64))
    page = visit(report_of(sketch.model(), tmp_path, "--precision", "mixed") + "#plan")
    page.locator("#list .step", has_text="layer_norm cast").click()
    open_pass(page, "import")
    assert_picked(page, "title", "onnx.LayerNormalization")


def test_with_nothing_picked_the_same_part_stays_in_sight(visit, report):
    page = visit(f"{report}#import")
    name = page.locator("#list .name", has_text="resnets.61/").last
    name.evaluate("(x) => x.closest('.sides').scrollIntoView()")
    for view in ("layout", "fuse", "import"):
        open_pass(page, view)
        expect(name).to_be_in_viewport()


@at_three_widths
def test_strips_are_side_by_side(visit, strips, size):
    page = visit(f"{strips}#fuse", size)
    page.keyboard.press("End")
    rows = page.locator("#list .sides").evaluate_all(
        """(rows) => rows.map((row) => [...row.children].map((side) => [
          side.querySelector(".result")?.textContent, side.getBoundingClientRect().top]))"""
    )
    paired = [(before, after) for before, after in rows if after[0]]
    assert len(paired) > 10
    assert all(before == after for before, after in paired)


@at_three_widths
def test_a_kernel_is_shown_whole_and_copied_by_one_button(visit, tmp_path, size):
    inspection = inspected(decoder(), kernels="generated")
    write_page(tmp_path / "a.html", "model", inspection)
    source = complete_source(inspection.stages[0].program.launches[0])
    page = visit((tmp_path / "a.html").as_uri() + "#plan", size)
    page.locator("#list .step .title", has_text="conv").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == source
    assert page.inner_text("aside pre") == source
    assert page.evaluate(CUT) == []
    page.get_by_role("button", name="Enlarge").click()
    assert visit(address_of(page)).inner_text("dialog pre") == source
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    assert "kernel=" not in address_of(page)


@pytest.mark.parametrize("view", ["plan", "fuse"])
def test_text_on_the_screen_is_found(visit, report, view):
    page = visit(f"{report}#{view}?at=plan.4")
    row = page.locator(f"{PICKED} span").all_inner_texts()
    reason, code = page.inner_text("aside p >> nth=0"), page.inner_text("aside .entry")[:40]
    for text in filter(None, [*row, " ".join(row[:3]).upper(), reason, code]):
        page.fill("#search", text)
        expect(page.locator(PICKED), text).to_have_class(re.compile("found"))
    page.fill("#search", "raise_norms")
    expect(page.locator("#found")).to_have_text("1 place on the page")
    page.fill("#search", "nowhere")
    expect(page.locator("#found")).to_have_text("Not found")


def test_enter_goes_through_every_match_and_typing_is_one_step_back(visit, report, plan):
    page = visit(f"{report}#plan")
    page.keyboard.type("/silu")
    numbers = [n for n, step in enumerate(plan.steps, 1) if "silu" in step.ops]
    assert page.evaluate("history.length") == visit(report).evaluate("history.length") + 1
    for number in [*numbers, numbers[0]]:
        page.keyboard.press("Enter")
        assert page.inner_text(f"{PICKED} .number") == str(number)
    page.keyboard.press("Shift+Enter")
    assert_picked(page, "number", str(numbers[-1]))
    expect(page.locator("#found")).to_have_text(f"{len(numbers)} of {len(numbers)} rows")


@at_three_widths
def test_the_arrow_keys_visit_every_row(visit, report, size):
    page = visit(f"{report}#fuse", size)
    seen = page.evaluate(
        """(picked) => Array.from({length: 45}, () => {
          dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowDown"}));
          const row = document.querySelector(picked).parentNode;
          const [own, box] = [row, row.offsetParent].map((x) => x.getBoundingClientRect());
          const isInSight = own.top >= box.top - 1 && own.bottom <= box.bottom + 1;
          return isInSight && [...document.querySelectorAll("#list .sides")].indexOf(row);
        })""",
        PICKED,
    )
    assert seen == list(range(45))


def test_a_held_key_is_one_step_back(visit, report):
    page = visit(f"{report}#plan?at=plan.1")
    for _ in range(5):
        page.keyboard.down("ArrowDown")
    page.keyboard.up("ArrowDown")
    assert address_of(page).endswith("at=plan.6")
    page.go_back()
    assert_picked(page, "number", "2")


@at_three_widths
def test_a_near_miss_and_the_peak_link_to_their_nodes_and_steps(visit, report, plan, size):
    page = visit(f"{report}#plan", size)
    resample = next(n for n, step in enumerate(plan.steps, 1) if step.op == "resample")
    miss = page.locator(".miss", has_text="the Resize is linear")
    miss.get_by_role("link", name=f"step {resample}. resample").click()
    assert_picked(page, "number", str(resample))
    open_pass(page, "fuse")
    miss.get_by_role("link", name="resnets.1/a_long_name_for_a_layer/Conv").click()
    assert_picked(page, "title", re.compile("^conv"))
    assert page.inner_text("#heading") == "fuse"

    peak = plan.steps[plan.peak_step - 1]
    assert peak.memory_bytes == plan.peak_bytes
    page.locator("header").get_by_role("link", name=f"step {plan.peak_step}").click()
    assert_picked(page, "number", str(plan.peak_step))
    page.keyboard.press("Escape")
    page.locator("aside").get_by_role("link", name=peak.nodes[0]).first.click()
    assert_picked(page, "name", peak.nodes[0])


@at_three_widths
def test_stock_mlx_stands_beside_ours(visit, strips, size):
    model = kiln.compile(tower(2, 128), target="metal", kernels="stock")
    stock = under_mx_compile(model._runner.planned({})[0])
    assert sum(x.bytes_moved for x in stock.steps) < sum(x.bytes_moved for x in model.plan().steps)
    page = visit(f"{strips}#plan", size)
    figures = page.inner_text("#figures")
    assert f"stock {in_units(stock.peak_bytes)}" in figures
    assert f"stock {in_units(sum(step.bytes_moved for step in stock.steps))}" in figures
    assert f"stock {1e6 * sum(step.seconds for step in stock.steps):.0f} µs" in figures
    row = page.locator("#list .step", has_text="conv").first
    row.scroll_into_view_if_needed()
    for name, unit in (("time", "s"), ("moved", "B"), ("memory", "B")):
        expect(page.locator(f"#columns .stock-{name}")).to_be_in_viewport()
        expect(row.locator(f".stock-{name}")).to_have_text(re.compile(rf"^[\d.]+ .*{unit}$"))


def test_measured_times_thresholds_and_names_as_text(visit, tmp_path):
    model = decoder("linear")
    model.graph.node[1].name = HOSTILE
    inspection = inspected(model, thresholds={"group_norm.fused_elements": 300})
    timings = dict.fromkeys(plan_rows(inspection.stages[0].solution), Timing(0.002, 0.003))
    write_page(tmp_path / "a.html", HOSTILE, inspection, timings, Timing(0.5, 1.5))
    page = visit((tmp_path / "a.html").as_uri() + "#plan")
    assert all(x in page.text_content("header") for x in (HOSTILE, "500.0 ms", "stock 1.5 s"))
    page.locator("#list .step .title", has_text="conv").click()
    assert all(x in page.text_content("aside") for x in (HOSTILE, "[[kernel]]", "2.0 ms3.0 ms"))
    page.keyboard.press("ArrowDown")
    norm = page.text_content("aside")
    assert all(x in norm for x in ("Sigmoid", "fused_elements300", "default is 32,768"))
    open_pass(page, "raise_activations")
    assert page.locator(".removed .title").all_inner_texts() == ["sigmoid", "mul"]
    assert page.locator(".added .title").all_inner_texts() == ["silu"]
    open_pass(page, "fuse")
    assert page.text_content("aside") == norm
    page.fill("#search", HOSTILE)
    assert visit(address_of(page)).input_value("#search") == HOSTILE
    assert page.locator("img").count() == 0
    page.click("#memory")
    expect(page.locator("#heading")).to_have_text("The plan")


def test_a_model_with_no_steps(visit, tmp_path):
    sketch = Sketch()
    sketch.op("Identity", sketch.input(ones(4)))
    page = visit(report_of(sketch.model(), tmp_path))
    for key in ["ArrowDown", "End", "n", "ArrowLeft", "ArrowDown", *["ArrowRight"] * 40]:
        page.keyboard.press(key)
    expect(page.locator("aside h2")).to_have_text("The plan")


def test_a_long_model_makes_only_the_rows_near_those_in_sight(visit, tmp_path):
    sketch = Sketch()
    x = sketch.input(ones(4, 8))
    for _ in range(250):
        normal = sketch.op("Softmax", x)
        x = sketch.op("Add", x, sketch.op("Mul", normal, sketch.op("Sigmoid", normal)))
    write_page(tmp_path / "a.html", "large", inspected(sketch.model(), kernels="stock"))
    page = visit(f"{(tmp_path / 'a.html').as_uri()}#raise_activations?find=sigmoid_997")
    page.keyboard.press("Enter")
    assert_picked(page, "title", "sigmoid")
    assert page.locator("#list .sides").count() < 200
