"""Reading the stacked timelines, in a browser."""

import pytest
from playwright.sync_api import expect
from pytest import approx

pytestmark = pytest.mark.browser

# Under 1F1B the step takes 41 ms. Rank 0 runs 0F0 to 0F3 in the first 4 ms, and 0B0 from 13 to 15.
# Read from a copy, since Chromium warns of repeated reads from one canvas.
LAST_RANKS_FIRST_PIXEL = """canvas => {
    const copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(canvas, -2, -80);
    return `rgb(${copy.getImageData(0, 0, 1, 1).data.slice(0, 3).join(", ")})`;
}"""
WITH_TRANSFERS = {"pp": 4, "micro_batches": 8, "costs": {"p2p_ms": 0.5, "activation_gib": 1}}
RANK_0, SENDS_OF_RANK_0 = 8, 20  # Pixels below a chart's top.


def test_hovering_anywhere_on_a_bar_explains_it(dashboard, page):
    dashboard.open(**WITH_TRANSFERS, show="1F1B")
    tooltip = page.get_by_role("tooltip")
    for time_ms, y_px, words in [
        (13.1, 2, "0B0: stage 0, micro-batch 0"),
        (14.9, 15, "2 ms · 13 ms to 15 ms · rank 0"),
        (8, RANK_0, "a neighbour has not computed the input yet"),
        (12.75, RANK_0, "the input is on the link"),
        (2.25, SENDS_OF_RANK_0, "activation of micro-batch 1 to rank 1"),
    ]:
        page.mouse.move(*dashboard.point("1F1B", time_ms, y_px))
        assert words in tooltip.inner_text()
    page.mouse.move(0, 0)
    assert tooltip.is_hidden()


def test_the_table_toggles_timelines_and_they_zoom_together(dashboard, page):
    dashboard.open(**WITH_TRANSFERS, show="1F1B,FThenB")
    dashboard.row("ZBH1").get_by_role("checkbox").check()
    dashboard.settle()
    dashboard.row("FThenB").get_by_role("checkbox").uncheck()
    dashboard.settle()
    assert dashboard.titles() == ["ZBH1", "1F1B"]
    assert dashboard.ranges() == [[0, 41]] * 2

    start, end = (dashboard.point("1F1B", time_ms, RANK_0) for time_ms in (10, 20))
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()
    assert dashboard.ranges() == [approx([10, 20], abs=0.1)] * 2
    assert page.locator(".followed").count() == 0
    page.mouse.dblclick(*start)
    assert dashboard.ranges() == [[0, 41]] * 2


def test_a_click_follows_one_micro_batch_in_every_timeline(dashboard, page):
    dashboard.open(**WITH_TRANSFERS, show="1F1B,ZBV")
    page.mouse.click(*dashboard.point("1F1B", 2.5, RANK_0))
    # Four stages run F and B; eight run F, I and W.
    expect(dashboard.chart("1F1B").locator(".overlay text")).to_have_text(["2"] * 8)
    expect(dashboard.chart("ZBV").locator(".overlay text")).to_have_text(["2"] * 24)
    page.get_by_role("group", name="Timelines").press("]")
    expect(dashboard.chart("1F1B").locator(".overlay text")).to_have_text(["3"] * 8)
    page.keyboard.press("Escape")
    expect(page.locator(".followed")).to_have_count(0)

    page.get_by_role("spinbutton", name="Follow").fill("7")
    expect(page.locator(".following")).to_have_count(2)
    dashboard.type("micro_batches", "7")
    expect(page.locator(".following")).to_have_count(0)


def test_a_large_timeline_comes_by_window_and_numbers_appear_as_they_fit(dashboard, page):
    dashboard.open(pp=2, micro_batches=2200, virtual_stages=3, show="LoopedBFS")
    chart = dashboard.chart("LoopedBFS")
    expect(chart).to_contain_text("narrow jobs merged")
    assert chart.locator(".overlay text").count() == 0

    page.get_by_role("group", name="Timelines").focus()
    for key in "+" * 9:
        page.keyboard.press(key)
    expect(chart).not_to_contain_text("narrow jobs merged")
    expect(chart.locator(".overlay text").nth(20)).to_be_visible()
    [(start_ms, end_ms)] = dashboard.ranges()
    page.keyboard.press("ArrowRight")
    assert dashboard.ranges()[0][0] == approx(start_ms + (end_ms - start_ms) / 4)
    page.keyboard.press("0")
    expect(chart).to_contain_text("narrow jobs merged")


def test_figures_follow_the_theme_and_the_critical_path_can_be_hidden(dashboard, page):
    dashboard.open(**WITH_TRANSFERS, show="1F1B")
    plot = dashboard.chart("1F1B").locator(".plot")

    def painted(theme):
        """Return the colour of the last rank's warm-up, which must be the legend's."""
        expect(page.locator("html")).to_have_attribute("data-theme", theme)
        dashboard.next_frame()
        swatch = page.locator(".stack:visible .legend li", has_text="Warm-up").locator(".swatch")
        pixel = dashboard.chart("1F1B").locator(".bars").evaluate(LAST_RANKS_FIRST_PIXEL)
        assert pixel == swatch.evaluate("swatch => getComputedStyle(swatch).backgroundColor")
        return pixel

    light = painted("light")
    page.emulate_media(color_scheme="dark")
    assert painted("dark") != light
    page.get_by_role("button", name="Light").click()
    assert painted("light") == light

    names = "plot => plot.data.map(({name}) => name)"
    assert "critical" in plot.evaluate(names)
    page.get_by_role("checkbox", name="Critical path").uncheck()
    dashboard.next_frame()
    assert "critical" not in plot.evaluate(names)
