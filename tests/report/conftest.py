import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
            ignore_default_args=["--hide-scrollbars"],
        )


@pytest.fixture
def visit(browser):
    """Opens an address in a new tab. An error in any page fails the test."""
    errors, context = [], browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.on("weberror", lambda event: errors.append(event.error.stack))

    def opened(address, size=(1280, 720)):
        page = context.new_page()
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.goto(address)
        return page

    yield opened
    context.close()
    assert errors == []
