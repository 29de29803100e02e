"""The report in a real browser."""

import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")


def test_it_asks_for_nothing_fits_a_phone_and_follows_the_theme(evaluated):
    playwright = pytest.importorskip("playwright.sync_api")
    address = (evaluated[0] / "report.html").as_uri()
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"], timeout=0).new_page()
        page.set_default_timeout(300_000)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))  # bad SVG, or a blocked load
        page.goto(address)
        assert page.title().endswith("embedsmith")
        for width in (320, 700, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            plot, line = (page.locator(each).first.bounding_box() for each in (".plot > svg", "polyline"))
            assert line["width"] == pytest.approx(plot["width"], abs=12)

        def ink(**media):
            page.emulate_media(**media)
            return page.evaluate("getComputedStyle(document.body).color")

        assert ink(color_scheme="light") != ink(color_scheme="dark")
        assert ink(color_scheme="dark", media="print") == ink(color_scheme="light", media="screen")
        assert (requests, complaints) == ([address], [])
