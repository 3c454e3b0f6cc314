import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# Only so that a broken test ends.
_GIVE_UP_MILLISECONDS = 180_000


@pytest.fixture(scope="module")
def browser():
    if not (program := os.environ.get("POLICYFUZZ_TEST_BROWSER") or shutil.which("chromium")):
        pytest.skip("chromium is not on the path, and POLICYFUZZ_TEST_BROWSER is not set")
    expect.set_options(timeout=_GIVE_UP_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(program) or program)


@pytest.fixture
def page(browser):
    """No page may break a script, show a dialogue, or ask anything of another machine."""
    with browser.new_context() as context:
        context.set_default_timeout(_GIVE_UP_MILLISECONDS)
        page, troubles = context.new_page(), []
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("console", lambda said: "Security Policy" in said.text and troubles.append(said))
        page.on("request", lambda sent: _is_local(sent.url) or troubles.append(sent.url))
        yield page
    assert not troubles


def _is_local(address):
    return address.partition("://")[2].startswith(("127.0.0.1:", "localhost:"))
