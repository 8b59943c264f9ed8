"""Headless Chromium. `CHROMIUM` names the binary; without it, the tests skip if PATH has none."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

# It leads to loopback too, but a browser doesn't count it as a secure origin.
PLAIN_HOST = "playground.test"
_FLAGS = [
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    """Close it with its module: until then this thread runs an event loop, and no async test."""
    name = os.environ.get("CHROMIUM")
    if not (name := name or shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH, or CHROMIUM")
    with sync_playwright() as playwright:
        binary = shutil.which(name) or name
        with playwright.chromium.launch(executable_path=binary, args=_FLAGS) as browser:
            yield browser


@contextmanager
def visiting(browser, url, path="", *, prefix="", **options):
    """A page that must not throw, break its content policy or ask for anything but the server.

    With a `prefix`, the page is reached as through a proxy that strips it.
    """
    root = f"{url}{prefix}/"
    asked, faults = [], []

    def strip_prefix(route):
        route.continue_(url=route.request.url.replace(prefix, "", 1))

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        if prefix:
            page.route(f"{root}**", strip_prefix)
            page.route(lambda wanted: not wanted.startswith(root), lambda route: route.abort())
        page.goto(root + path)
        yield page
    assert faults == []
    assert [each for each in asked if not each.startswith(f"{url}/")] == []
