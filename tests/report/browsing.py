"""What the tests of the page do to it, and read from it."""

import re

import onnx
from playwright.sync_api import expect

from mlx_kiln.cli import app

PICKED = '#list [aria-selected="true"]'
CUT = """() => [...document.querySelectorAll("#page :not(svg *, dialog *)")].filter((x) => {
  const {left, right} = x.getBoundingClientRect();
  return x.clientWidth && x.scrollWidth > x.clientWidth + 1 || left < 0 || right > innerWidth + 1;
}).map((x) => x.outerHTML.slice(0, 200))"""

OVERLAPS = """() => [...document.querySelectorAll(".cell, #columns > *")].filter((row) => {
  const boxes = [...row.querySelectorAll("span:not(:empty)")].map((x) => x.getBoundingClientRect());
  return boxes.some((a, i) => boxes.slice(i + 1).some((b) => (
    a.left + 1 < b.right && b.left + 1 < a.right && a.top + 1 < b.bottom && b.top + 1 < a.bottom)));
}).map((row) => row.textContent)"""


def report_of(model, folder, *options):
    onnx.save(model, folder / "model.onnx")
    arguments = [folder / "model.onnx", "--target", "metal", "--html", folder / "page.html"]
    app(["inspect", *map(str, arguments), *options], standalone_mode=False)
    return (folder / "page.html").as_uri()


def open_pass(page, name):
    page.locator("nav a").filter(has_text=re.compile(f"^{name}[ \\d]")).click()
    expect(page.locator("nav [aria-current]")).to_contain_text(name)


def address_of(page):
    return page.evaluate("location.href")  # `page.url` lags behind it


def step_row(page, number):
    return page.locator("#list .step").filter(has=page.locator(f'.number:text-is("{number}")'))


def assert_picked(page, field, text):
    expect(page.locator(f"{PICKED} .{field}")).to_have_text(text)
    expect(page.locator(PICKED)).to_be_in_viewport(ratio=0.9)
