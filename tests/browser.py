"""Opens the pages in the system's Chromium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def launch_chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@contextmanager
def open_page(browser, url, width=1280):
    """Yield a page. Fail on a console error, a dialog, an external request or horizontal overflow."""
    errors = []
    page = browser.new_page(viewport={"width": width, "height": 900})
    base_url = url.rpartition("/")[0] + "/"
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "request", lambda request: request.url.startswith((base_url, "data:")) or errors.append(request.url)
    )
    page.goto(url)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()
    assert not errors
