"""Start the Chromium on the PATH, without network access."""

import shutil
from contextlib import contextmanager

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
NAVIGATION_TIMEOUT_MS = 120_000
ARGUMENTS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-quic"]


@contextmanager
def open_browser_page():
    """Yield a page of a headless browser that is offline."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=ARGUMENTS) as browser,
    ):
        page = browser.new_context(offline=True).new_page()
        page.set_default_navigation_timeout(NAVIGATION_TIMEOUT_MS)
        yield page
