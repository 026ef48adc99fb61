"""A comparison as one HTML file that needs no server and no network.

It holds the dashboard's own styles, modules and figures, so the two cannot drift apart.
"""

import json
import re
from base64 import b64encode
from collections.abc import Callable
from copy import copy
from string import Template

from pipeloom.simulator.results.comparison import Comparison
from pipeloom.web.assets import STATIC_DIR, plotly_path
from pipeloom.web.figures.timeline import MAX_JOBS_DRAWN
from pipeloom.web.views.compare import comparison_summary, result_chart, shown_by_default

_STYLES = ("theme.css", "base.css", "results.css")
_ENTRY = "report.js"
_IMPORT = re.compile(r'from "\./([\w-]+\.js)"')
_MAX_JOBS_HIDDEN = MAX_JOBS_DRAWN // 5  # Keeps the file small when eleven timelines are large.


def comparison_report(
    comparison: Comparison, progress: Callable[[int, int], None] = lambda *_: None
) -> str:
    """Return the page that `pipeloom compare --html` writes. `progress` is as for `compare`."""
    shown = shown_by_default(comparison)
    charts = []
    for done, result in enumerate(comparison.results):
        progress(done, len(comparison.results))
        max_jobs = MAX_JOBS_DRAWN if result.schedule in shown else _MAX_JOBS_HIDDEN
        charts.append(result_chart(copy(result), max_jobs=max_jobs))  # One timeline at a time.
    scenario = comparison.results[0].scenario.to_dict()
    data = comparison_summary(comparison) | {"charts": charts, "shown": shown, "scenario": scenario}
    return Template(_read("report.html")).substitute(
        styles="\n".join(map(_read, _STYLES)),
        plotly=plotly_path().read_text(encoding="utf-8"),
        modules=_script_json({"imports": _modules(_ENTRY)}),
        data=_script_json(data),
    )


def _modules(entry: str) -> dict[str, str]:
    """Return an import map of a module and all that it imports, each as a data URL."""
    urls: dict[str, str] = {}
    wanted = [entry]
    while wanted:
        name = wanted.pop()
        if name not in urls:
            source = _read(name)
            wanted += _IMPORT.findall(source)
            # A data URL has no folder for "./" to count from, so modules go by their bare names.
            encoded = b64encode(_IMPORT.sub(r'from "\1"', source).encode()).decode()
            urls[name] = f"data:text/javascript;charset=utf-8;base64,{encoded}"
    return urls


def _script_json(value: object) -> str:
    """Return JSON in which no string can close its script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _read(name: str) -> str:
    return (STATIC_DIR / name).read_text(encoding="utf-8")
