"""A view turns one of the page's requests into JSON that is ready to show.

The service runs views in its workers. They are the dashboard's own, not part of the REST interface.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.web.figures.style import Json
from pipeloom.web.views.compare import compare_view, timeline_view
from pipeloom.web.views.form import choices_view, form_view
from pipeloom.web.views.inference import inference_view, inference_window_view
from pipeloom.web.views.measured import run_view, trace_view
from pipeloom.web.views.overlap import overlap_view
from pipeloom.web.views.search import search_view
from pipeloom.web.views.size import size_view
from pipeloom.web.views.sweep import sweep_view

VIEWS: dict[str, Callable[[Scenario, Mapping[str, Any]], Json]] = {
    "choices": choices_view,
    "form": form_view,
    "compare": compare_view,
    "timeline": timeline_view,
    "overlap": overlap_view,
    "search": search_view,
    "sweep": sweep_view,
    "size": size_view,
    "inference": inference_view,
    "inference-window": inference_window_view,
}

# Those that can show a stored plan in place of making one from the scenario.
PLAN_VIEWS = {"compare": compare_view, "timeline": timeline_view}

__all__ = ["PLAN_VIEWS", "VIEWS", "run_view", "trace_view"]
