import json
import re
from collections import Counter
from itertools import combinations

import numpy as np
import plotly.graph_objects as go
import pytest
from pytest import approx

from pipeloom.simulator import Scenario, simulate
from pipeloom.web.assets import STATIC_DIR
from pipeloom.web.figures.frontier import Point, frontier_figure
from pipeloom.web.figures.lanes import Bar
from pipeloom.web.figures.style import STYLES
from pipeloom.web.figures.timeline import Window, timeline_chart
from tests.random_plans import random_plan

THEME = (STATIC_DIR / "theme.css").read_text()
COSTS = {"p2p_ms": 0.5, "optimizer_ms": 2, "activation_gib": 1}


def timeline_of(**keys):
    return simulate(Scenario(**{"pp": 4, "micro_batches": 8, "costs": COSTS} | keys)).timeline


def bars_of(lane):
    return [Bar(*row) for row in lane["bars"]]


def time_by_style(lane):
    total_ms = Counter()
    for bar in bars_of(lane):
        total_ms[bar.style] += bar.end_ms - bar.start_ms
    return total_ms


def named(chart, name):
    return [trace for trace in chart["figure"]["data"] if trace["name"] == name]


@pytest.mark.parametrize("seed", range(12))
def test_jobs_and_idle_time_tile_each_ranks_row(seed):
    timeline = simulate(random_plan(seed)).timeline
    for lane, busy_ms in zip(timeline_chart(timeline)["lanes"][::2], timeline.busy_ms, strict=True):
        bars = bars_of(lane)
        edges = [0, *(ms for bar in bars for ms in bar[:2]), timeline.step_ms]
        assert edges[::2] == approx(edges[1::2], abs=1e-6)
        busy = (ms for style, ms in time_by_style(lane).items() if not style.startswith("idle"))
        assert sum(busy) == approx(busy_ms, abs=1e-5)


def test_a_paired_backward_is_drawn_around_its_wait_for_the_forward():
    timeline = simulate(Scenario(model="gpt2", pp=4, tp=2, tp_overlap="paddle")).timeline
    assert any(span.stall for spans in timeline.jobs for span in spans)
    chart = timeline_chart(timeline)
    assert "pair" in chart["legend"]
    for lane in chart["lanes"][::2]:
        assert sum(time_by_style(lane).values()) == approx(timeline.step_ms)


def test_the_number_of_traces_does_not_grow_with_the_timeline():
    small, large = (timeline_chart(timeline_of(pp=pp, micro_batches=8 * pp)) for pp in (4, 16))
    assert len(small["figure"]["data"]) == len(large["figure"]["data"]) <= 12
    assert {trace.get("type", "scatter") for trace in large["figure"]["data"]} == {"scatter"}


def test_plotly_accepts_every_attribute():
    text = json.dumps(timeline_chart(timeline_of(schedule="ZBV"), capacity_gib=5)["figure"])
    assert all(f"--{name}:" in THEME for name in re.findall(r"var\(--([\w-]+)\)", text))
    assert len(go.Figure(json.loads(re.sub(r"var\(--[\w-]+\)", "#000000", text))).data) == 4


def test_merging_narrow_bars_keeps_each_styles_total_time():
    timeline = timeline_of(micro_batches=200, schedule="ZBH1")
    whole, merged = timeline_chart(timeline), timeline_chart(timeline, max_jobs=240)
    assert whole["detailed"] and not merged["detailed"]
    for exact, coarse in zip(whole["lanes"], merged["lanes"], strict=True):
        assert time_by_style(coarse) == approx(time_by_style(exact))
    assert sum(len(lane["bars"]) for lane in merged["lanes"]) < 400
    assert merged["memory"] == whole["memory"]


def test_a_window_of_a_large_timeline_has_every_job_in_it():
    timeline = timeline_of(micro_batches=200)
    chart = timeline_chart(timeline, Window(300.2, 320.2), max_jobs=240)
    drawn = {bar.detail.split(":")[0] for lane in chart["lanes"] for bar in bars_of(lane)}
    spans = [span for spans in timeline.jobs for span in spans]
    inside = {str(span.job) for span in spans if span.end_ms > 300.2 and span.start_ms < 320.2}
    assert chart["detailed"]
    assert drawn & {str(span.job) for span in spans} == inside


def test_memory_curves_peak_at_4_3_2_1_under_the_capacity_line():
    chart = timeline_chart(timeline_of(), capacity_gib=6)
    peaks = Counter()
    for trace in named(chart, "memory"):
        for rank, gib in zip(trace["customdata"], trace["y"], strict=True):
            peaks[rank] = max(peaks[rank], gib or 0)
    assert peaks == {0: 4, 1: 3, 2: 2, 3: 1}
    assert [shape["y0"] for shape in chart["figure"]["layout"]["shapes"]] == [6]
    assert not named(timeline_chart(timeline_of(costs={})), "memory")


def test_the_critical_path_of_one_micro_batch_goes_down_and_back_up():
    chart = timeline_chart(timeline_of(pp=3, micro_batches=1, costs={}))
    [path] = named(chart, "critical")
    levels = sorted(set(path["y"]))
    assert path["x"] == [0, 1, 1, 2, 2, 5, 5, 7, 7, 9]
    assert [levels.index(y) for y in path["y"][::2]] == [0, 1, 2, 1, 0]


def test_a_label_reaches_plotly_as_text():
    figure = frontier_figure([Point(0, "1", "<a href='x'>R&D</a>", 1.0, 1.0)], [], usable_gib=2)
    assert "&lt;a href='x'&gt;R&amp;D&lt;/a&gt;" in figure["data"][1]["hovertext"][0]


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
COLOUR_BLINDNESS = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
LINEAR_RGB_TO_XYZ = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])


@pytest.mark.parametrize("kind", COLOUR_BLINDNESS)
def test_the_jobs_colours_stay_apart_under_colour_blindness(kind):
    def seen_as_lab(style):
        [code] = re.findall(rf"--{STYLES[style].colour}: #(\w+);", THEME)
        linear = (np.array([*bytes.fromhex(code)]) / 255) ** 2.2
        x, y, z = np.cbrt(LINEAR_RGB_TO_XYZ @ np.clip(COLOUR_BLINDNESS[kind] @ linear, 0, 1))
        return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])

    jobs = ("forward", "backward", "input_grad", "weight_grad", "pair")
    distances = {
        (one, other): np.linalg.norm(seen_as_lab(one) - seen_as_lab(other))
        for one, other in combinations(jobs, 2)
    }
    # A difference of 2.3 is just noticeable.
    assert {pair: far for pair, far in distances.items() if far < 15} == {}
