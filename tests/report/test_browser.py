import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import pyro_eavae as ea

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH, or in CHROMIUM")
def test_a_report_shows_whole_in_a_browser_without_the_network(trained, twin, tmp_path):
    awkward = shutil.copytree(trained.path, "<img src=x> $a_{$")
    report = ea.analyze([trained, twin, ea.load(awkward)], only=[1, 2, 3, 10])
    (tmp_path / "alone.html").write_text(report.html(), encoding="utf-8")
    address, requests, problems = (tmp_path / "alone.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", problems.append)
        page.on("pageerror", problems.append)
        page.goto(address)
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            shown = page.evaluate("[...document.images].map(i => i.complete && i.naturalWidth > 0 && i.width > 200)")
            assert shown == [True] * sum(len(section.images) for section in report.sections)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert "<img src=x> $a_{$" in page.inner_text("body")
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert problems == []
