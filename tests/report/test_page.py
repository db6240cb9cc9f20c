"""Drives the page in headless Chromium, by clicks and keys, and reads what it then shows."""

import html
import json
import re
import shutil
import subprocess

import pytest

from mlx_kiln.compiler.plan import planned
from mlx_kiln.report.page import Timing, write_page
from tests.frontends.onnx.support import Sketch
from tests.report.models import HOSTILE, decoder, inspected, ones

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND")
DRIVER = """<script>
const seen = {errors: []};
addEventListener("error", (event) => seen.errors.push(event.message));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((x) => x.textContent);
const click = (selector, text) => all(selector).find((x) => x.textContent.includes(text)).click();
const press = (key, on = window) =>
  on.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
</script><script>STEPS</script><script>
document.body.replaceChildren(document.createElement("output"));
document.body.firstChild.textContent = JSON.stringify(seen);
</script>"""

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")


def drive(page, steps):
    with page.open("a") as file:
        file.write(DRIVER.replace("STEPS", steps))
    profile = f"--user-data-dir={page.parent / 'profile'}"
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1400,900", profile]
    command = [CHROMIUM, *flags, *OFFLINE, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.S)[1]))
    assert seen.pop("errors") == []
    return seen


def test_it_refers_to_nothing_else_and_holds_names_only_escaped(tmp_path):
    write_page(tmp_path / "a.html", HOSTILE, inspected(decoder(name=HOSTILE)))
    text = (tmp_path / "a.html").read_text()
    assert set(re.findall(r"\w+://[\w./]+", text)) == {"http://www.w3.org/2000/svg"}  # a namespace
    assert not re.search(r"<(img|link|iframe)|<script[^>]* src|url\(|@import|innerHTML", text)
    assert text.count("</script>") == 2


@needs_chromium
def test_a_visit(tmp_path):
    model = decoder("linear")
    model.graph.node[1].name = HOSTILE
    inspection = inspected(model, thresholds={"group_norm.fused_elements": 300})
    timings = dict.fromkeys(planned(inspection.stages[0].program), Timing(0.002, 0.003))
    write_page(tmp_path / "a.html", HOSTILE, inspection, timings, Timing(0.5, 1.5))
    seen = drive(
        tmp_path / "a.html",
        """
        seen.header = texts("header")[0];
        seen.steps = texts(".row b");
        click(".miss", "the Resize is linear");
        seen.missed = texts(".row.marked b");
        click(".row", "conv");
        seen.conv = texts("aside")[0];
        press("ArrowDown");
        seen.norm = texts("aside")[0];
        click("nav button", "raise_norms");
        press("ArrowRight");
        seen.change = [texts("#heading"), texts(".row.removed b"), texts(".row.added b")];
        seen.followed = texts(".row.marked b");
        seen.painted = all("footer canvas").map((canvas) => canvas.getContext("2d")
          .getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean));
        click("nav button", "fuse");
        click(".row.added", "group_norm silu");
        seen.fused = texts("aside")[0];
        click("nav button", "import");
        click(".row", "onnx.Conv");
        seen.markup = [texts("h1")[0], all("img").length];
        """,
    )
    assert all(text in seen["header"] for text in (HOSTILE, "500.0 ms", "1.5 s"))
    assert seen["steps"] == seen["missed"] + ["group_norm silu"]
    assert seen["missed"] == ["resample", "conv"]
    assert all(x in seen["conv"] for x in (HOSTILE, "[[kernel]] void", "2.0 ms (stock: 3.0 ms)"))
    assert all(x in seen["norm"] for x in ("Sigmoid", "fused_elements300", "default is 32,768"))
    assert seen["change"] == [["raise_activations"], ["sigmoid", "mul"], ["silu"]]
    assert {"sigmoid", "silu"} <= set(seen["followed"])
    assert seen["fused"] == seen["norm"]
    assert seen["painted"] == [True, True]
    assert seen["markup"] == [HOSTILE, 0]


@needs_chromium
def test_5000_nodes_need_only_the_rows_in_sight(tmp_path):
    sketch = Sketch()
    x = sketch.input(ones(4, 8))
    for _ in range(1250):
        normal = sketch.op("Softmax", x)
        x = sketch.op("Add", x, sketch.op("Mul", normal, sketch.op("Sigmoid", normal)))
    write_page(tmp_path / "a.html", "large", inspected(sketch.model(), kernels="stock"))
    seen = drive(
        tmp_path / "a.html",
        """
        seen.elements = ["plan", "import", "specialise", "raise_activations"]
          .map((name) => (click("nav button", name), all("*").length));
        const search = document.getElementById("search");
        search.value = "sigmoid_4997";
        press("Enter", search);
        seen.found = [texts(".row.picked b"), texts(".row.marked b")];
        """,
    )
    assert max(seen["elements"]) < 1000
    assert seen["found"] == [["sigmoid"], ["silu"]]
