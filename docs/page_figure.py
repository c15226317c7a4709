"""Draw the README's picture of index.html, from the shipped example and starter files.

It needs the test extra, and Chromium on the PATH.

    python docs/page_figure.py
"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import sample
from x2hdr_assets import ASSETS

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def main() -> None:
    inputs = [ASSETS / "example.dng", *(ASSETS / f"starter/{name}.exr" for name in ("hall", "lobby", "night", "park"))]
    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        if sample.main(["--raw", *map(str, inputs), "--out", out]):
            raise SystemExit(1)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        tab = browser.new_page(viewport={"width": 1280, "height": 720}, device_scale_factor=1.25)
        tab.goto(Path(out, "index.html").as_uri())
        tab.get_by_text("Brightest").wait_for()
        tab.locator("#frame").click(position={"x": 205, "y": 127})  # the wipe then cuts through a lamp
        tab.screenshot(path=Path(__file__).parent / "figures/page.jpg", quality=88)


if __name__ == "__main__":
    main()
