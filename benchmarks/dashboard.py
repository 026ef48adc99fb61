"""How long a user waits for a timeline of pp 16 × 256 micro-batches, in Chromium without a GPU.

Each time runs from the user's action to the painted frame. It includes the simulation, building
the figure, sending it and drawing it. Starts its own server on a free loopback port.

    python benchmarks/dashboard.py
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.api.serving import serving
from tests.web.browsing import LAPTOP, PATIENCE_MS, Dashboard, chromium

SCENARIO = {"model": "llama3-70b", "pp": 16, "tp": 8}
MICRO_BATCHES, ROUNDS = 256, 3

FIRST = "Edit to the first timeline (1F1B, 8,192 jobs)"
TICKED = "Ticking ZBV in the table (24,576 jobs)"
ZOOMED = "Zooming both"
WHOLE = "Edit to the table of all eleven schedules"
EXAMPLE = "Edit to the whole view, on the opening example"
TARGETS_S = {FIRST: 2.0, TICKED: 1.5, WHOLE: 3.0}
# With 4 micro-batches a step is under a second, and with 256 above ten.
SHOWS_A_LONG_STEP = "document.querySelector('.chart .plot')?.layout?.xaxis.range[1] > 5000"


def painted(dashboard: Dashboard, selector: str) -> None:
    dashboard.page.wait_for_selector(selector, state="attached")
    dashboard.next_frame()


def one_round(dashboard: Dashboard, index: int, record: Callable[[str, float], None]) -> None:
    page = dashboard.page
    # Another network rate each round, so that no worker has the answer in its cache.
    rate = 400 - index
    dashboard.open(**SCENARIO, inter_node_gbit_s=rate, micro_batches=4, show="1F1B")

    began = time.perf_counter()
    dashboard.field("micro_batches").fill(str(MICRO_BATCHES))
    # The two are made side by side. Should the table come first, its time here is too long.
    page.wait_for_function(SHOWS_A_LONG_STEP)
    dashboard.next_frame()
    record(FIRST, began)
    painted(dashboard, f".result:not(.stale) .facts:has-text('{MICRO_BATCHES} micro-batches')")
    record(WHOLE, began)

    dashboard.settle()
    dashboard.next_frame()
    began = time.perf_counter()
    dashboard.row("ZBV").get_by_role("checkbox").click()
    painted(dashboard, ".chart:has(h3:text-is('ZBV')) .seams")
    record(TICKED, began)

    began = time.perf_counter()
    page.get_by_role("button", name="Zoom in").click()
    dashboard.next_frame()
    record(ZOOMED, began)
    page.get_by_role("button", name="Fit", exact=True).click()

    dashboard.open()
    began = time.perf_counter()
    dashboard.type("inter_node_gbit_s", str(rate))
    record(EXAMPLE, began)


def main() -> None:
    seconds: defaultdict[str, list[float]] = defaultdict(list)

    def record(name: str, began: float) -> None:
        seconds[name].append(time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder, serving(folder) as server, chromium() as browser:
        page = browser.new_page(viewport=LAPTOP)
        page.set_default_timeout(PATIENCE_MS)
        for index in range(ROUNDS):
            one_round(Dashboard(page, server.url), index, record)

    print(f"Median of {ROUNDS} rounds")
    for name, times in seconds.items():
        verdict = ""
        if target_s := TARGETS_S.get(name):
            verdict = f"target ≤ {target_s:g} s: {'met' if median(times) <= target_s else 'MISSED'}"
        print(f"{name:<50}{median(times):6.2f} s  {verdict}")


if __name__ == "__main__":
    main()
