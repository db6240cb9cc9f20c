"""Seconds for Chromium to open the report of a long model, and to answer a key.

python -m benchmarks.report_page [STEPS ...]
"""

import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import onnx
from playwright.sync_api import sync_playwright

from benchmarks.measure import print_table
from mlx_kiln.cli import app
from mlx_kiln.cli.demo_model import small_decoder

STEPS_A_BLOCK = 4
REPEATS = 5
PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write_report(steps, folder):
    model, report = folder / "model.onnx", folder / "report.html"
    onnx.save(small_decoder(steps // STEPS_A_BLOCK), model)
    with redirect_stdout(StringIO()):
        arguments = ["inspect", str(model), "--target", "metal", "--html", str(report)]
        app(arguments, standalone_mode=False)
    return report


def seconds_until_painted(page, action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def visit(browser, report):
    """A new tab's times, and the number of steps that it lists."""
    with browser.new_page(viewport={"width": 1280, "height": 720}) as page:
        times = [seconds_until_painted(page, page.goto, report.as_uri())]
        page.goto(f"{report.as_uri()}#plan")
        times.append(seconds_until_painted(page, page.keyboard.press, "End"))
        steps = int(page.inner_text('[aria-selected="true"] .number'))
        times.append(seconds_until_painted(page, page.keyboard.press, "ArrowLeft"))
        times.append(
            seconds_until_painted(page, page.goto, f"{report.as_uri()}#fuse?at=import.900")
        )
    return times, steps


def row(browser, steps):
    with tempfile.TemporaryDirectory() as folder:
        report = write_report(steps, Path(folder))
        times, counts = zip(*(visit(browser, report) for _ in range(REPEATS)), strict=True)
        medians = (f"{statistics.median(each):.2f}" for each in zip(*times, strict=True))
        return [f"{counts[0]:,}", f"{report.stat().st_size / 2**20:.1f}", *medians]


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        columns = ["steps", "MiB", "opens, s", "last step", "previous pass", "a link into fuse"]
        print_table(columns, (row(chromium, int(steps)) for steps in sys.argv[1:] or [2000]))
