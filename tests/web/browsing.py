"""Starts the system's Chromium, and drives the dashboard as a user does."""

import json
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-3d-apis",  # No WebGL, not even in software.
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAPTOP = {"width": 1366, "height": 768}
PATIENCE_MS = 120_000


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def text_file(name, text):
    """Return a file for `set_input_files`."""
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


class Dashboard:
    def __init__(self, page, url):
        self.page = page
        self.url = url

    def open(self, **state):
        texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in state.items()}
        self.page.goto(f"{self.url}/#{urlencode(texts)}")
        self.settle()

    def settle(self):
        self.next_frame()
        self.page.wait_for_selector("main[aria-busy=false]")

    def next_frame(self):
        self.page.evaluate("new Promise(requestAnimationFrame).then(() => new Promise(setTimeout))")

    def field(self, key):
        return self.page.locator(f'aside [name="{key}"]')

    def type(self, key, text):
        self.field(key).fill(text)
        self.settle()

    def go_to(self, title):
        self.page.get_by_role("link", name=title).click()
        self.settle()

    def address(self):
        return dict(parse_qsl(urlsplit(self.page.evaluate("location.href")).fragment))

    def verdict(self):
        return self.page.locator(".verdict h2:visible").inner_text()

    def row(self, text):
        return self.page.locator("tr:visible", has=self.page.get_by_text(text, exact=True))

    def titles(self):
        return self.page.locator(".chart:visible h3").all_inner_texts()

    def chart(self, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        return self.page.locator(".chart:visible", has=heading).first

    def ranges(self):
        """Return each visible chart's time axis."""
        self.next_frame()
        plots = self.page.locator(".chart:visible .plot")
        return plots.evaluate_all("plots => plots.map((plot) => plot.layout.xaxis.range)")

    def point(self, title, time_ms, y_px):
        """Return the window's coordinates of a moment in a chart, `y_px` below its top."""
        chart = self.chart(title)
        chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
        start_ms, end_ms = chart.locator(".plot").evaluate("plot => plot.layout.xaxis.range")
        area = chart.locator(".nsewdrag").first.bounding_box()  # Plotly's own, not the overlay's.
        share = (time_ms - start_ms) / (end_ms - start_ms)
        return area["x"] + share * area["width"], area["y"] + y_px
