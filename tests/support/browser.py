"""Headless Chromium, for tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

FLAGS = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
# A busy machine takes this long over a page that an idle one draws in two seconds.
PATIENCE_MS = 120_000


@contextmanager
def chromium():
    """A window of a laptop's size. Skips the test where there is no browser, except in CI."""
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*FLAGS.split(), "--disable-gpu"])
        yield browser.new_context(viewport={"width": 1366, "height": 768}, offline=True)


def open_page(browser, path):
    """The page, and a list that gains whatever it logs, throws, alerts or requests."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)

    def on_request(request):
        if request.url != path.as_uri() and not request.url.startswith(("data:", "blob:")):
            problems.append(request.url)

    def on_dialog(dialog):
        problems.append(dialog.message)
        dialog.dismiss()

    page.on("request", on_request)
    page.on("dialog", on_dialog)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.goto(path.as_uri())
    return page, problems
