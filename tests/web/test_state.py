"""The page never shows, saves or runs another scenario than the panel's, in a browser."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import load_plan

pytestmark = pytest.mark.browser

SMALL = {"model": "gpt2", "pp": 2, "tp": 2, "micro_batches": 4}


@contextmanager
def held_back(page, pattern):
    """Keep the requests that match from the service, until the block ends."""
    held, holding = [], True
    page.route(pattern, lambda route: held.append(route) if holding else route.continue_())
    try:
        yield
    finally:
        holding = False
        for route in held:
            route.continue_()
        page.unroute(pattern)


def result(page):
    return page.locator(".column.result:visible").first


def assert_stale(page, label):
    expect(result(page)).to_have_attribute("inert", "")
    assert label in result(page).evaluate("box => getComputedStyle(box, '::after').content")


def download_plan(page):
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as started:
        page.locator(".menu:visible strong").get_by_text("plan", exact=True).click()
    return load_plan(started.value.path())


def test_actions_wait_for_the_result_of_the_scenario_on_screen(dashboard, page):
    dashboard.open(**SMALL, auto_budget_s=0, show="")
    download = page.locator("button:visible", has_text="Download")
    download.click()
    with held_back(page, "**/v1/plans"):
        dashboard.field("schedule").select_option("Auto")
        expect(download).to_be_disabled()
        expect(page.locator(".menu:visible")).to_have_count(0)
        assert_stale(page, "Working")
    dashboard.settle()
    assert download_plan(page).setup.schedule == "Auto"
    page.keyboard.press("Escape")

    dashboard.field("schedule").select_option("1F1B")
    dashboard.type("dp", "x")
    dashboard.field("model").select_option("tiny")
    dashboard.settle()
    expect(download).to_be_disabled()
    assert_stale(page, "Out of date")
    dashboard.go_to("Runs")
    starters = [page.get_by_role("button", name=name, exact=True) for name in ("Train", "Rehearse")]
    assert not any(button.is_enabled() for button in starters)
    dashboard.type("dp", "")
    assert all(button.is_enabled() for button in starters)
    # In the same turn as the keystroke, before any request has left.
    assert dashboard.field("micro_batches").evaluate("""input => {
      input.value = 6;
      input.dispatchEvent(new Event("input"));
      const buttons = [...document.querySelectorAll("button")];
      return buttons.find((button) => button.textContent === "Rehearse").disabled;
    }""")
    dashboard.go_to("Compare")
    saved = download_plan(page).setup
    assert (saved.model_name, saved.micro_batches) == ("tiny", 6)


def test_a_search_keeps_its_question_and_its_winner_keeps_its_framework(dashboard, page):
    question = {"model": "gpt3-1.3b", "pp": 2, "dp": 4, "global_batch_size": 16}
    dashboard.open(
        view="search", gpus=4, framework="megatron", **question
    )  # As earlier links had it.
    assert dashboard.field("memory_gib").get_attribute("placeholder") == "80"
    dashboard.field("device").select_option("a100-40gb")
    page.get_by_label("pp", exact=True).check()
    page.get_by_label("tp", exact=True).check()
    dashboard.settle()
    assert dashboard.field("memory_gib").get_attribute("placeholder") == "40"
    assert dashboard.field("tp").get_attribute("placeholder") == "1"
    labels = page.locator(".ranking .link").all_inner_texts()
    assert all("tp 1" in label or "tp" not in label for label in labels)
    verdict, facts = dashboard.verdict(), page.locator(".facts:visible").inner_text()
    assert "4 GPUs" in facts and "global batch 16" in facts

    marks = page.locator(".ranking td.mark").all_inner_texts()
    assert marks[0].startswith("1") and any("=" in mark for mark in marks)
    lettered = page.locator(".ranking tr.heading:has-text('If memory is tighter') + tr td.mark")
    assert re.match("[A-Z]", lettered.inner_text())
    expect(page.locator(".near-misses tbody tr").first).to_be_visible()

    page.locator(".ranking .link").first.click()
    dashboard.settle()
    assert set(page.locator(".schedules .name").all_inner_texts()) == {"1F1B", "Interleaved1F1B"}
    assert "among what Megatron" in page.locator(".facts:visible").inner_text()
    dashboard.go_to("Search")
    assert page.locator(".facts:visible").inner_text() == facts and dashboard.verdict() == verdict

    gpus = page.locator("input[name=gpus]")
    gpus.fill("x")
    expect(page.locator("#problem")).to_contain_text("gpus")
    with held_back(page, "**/v1/views/search"):
        gpus.fill("2")  # Without Enter.
        expect(page.locator("#problem")).to_be_hidden()
        assert_stale(page, "Working")
    dashboard.settle()
    assert "2 GPUs" in page.locator(".facts:visible").inner_text()

    busy = {"status": 429, "json": {"detail": "The queue is full."}}
    page.route("**/v1/views/search", lambda route: route.fulfill(**busy), times=1)
    gpus.fill("4")
    page.get_by_role("button", name="Try again").click()
    dashboard.settle()
    assert dashboard.verdict() == verdict


def test_ticks_never_hide_a_new_winner_and_stale_views_are_inert(dashboard, page):
    dashboard.open(pp=4, micro_batches=8, costs={"activation_gib": 1})
    first = page.locator("tr.best .name").inner_text()
    dashboard.row("FThenB").get_by_role("checkbox").uncheck()
    dashboard.type("memory_gib", "3")
    winner = page.locator("tr.best .name").inner_text()
    assert winner != first and winner in dashboard.titles() and "FThenB" not in dashboard.titles()

    with held_back(page, "**/v1/views/compare"):
        dashboard.field("micro_batches").fill("500")
        expect(page.locator(".preview")).to_be_visible()
        dashboard.field("micro_batches").fill("500x")
    dashboard.settle()
    expect(page.get_by_text("Comparing the schedules")).to_be_hidden()

    dashboard.type("micro_batches", "8")
    dashboard.go_to("Sweep")
    dashboard.type("pp", "0")
    assert_stale(page, "Out of date")
    page.locator("tr.opens:visible").first.evaluate("row => row.scrollIntoView({block: 'center'})")
    box = page.locator("tr.opens:visible").first.bounding_box()
    page.mouse.click(box["x"] + 40, box["y"] + 8)
    assert dashboard.address()["view"] == "sweep"


def test_overlap_studies_the_chosen_plan_and_says_when_it_does_not_fit(dashboard, page):
    dashboard.open(**SMALL, schedule="1F1B", memory_gib=0.5, show="", view="overlap")
    picker = page.locator("select[aria-label=Plan]:visible")
    assert picker.input_value() == "1F1B"
    expect(page.locator(".verdict:visible .warning")).to_contain_text("does not fit: 1F1B needs")
    picker.select_option("FThenB")
    dashboard.settle()
    page.get_by_role("button", name="Compare with tp_overlap: paddle").click()
    dashboard.settle()
    assert picker.input_value() == "FThenB" and dashboard.titles() == ["FThenB"]
    page.get_by_role("button", name="Download").click()
    expect(page.locator(".menu:visible .warning")).to_contain_text("does not fit: FThenB needs")


def test_the_page_recovers_when_the_service_is_back(dashboard, page, tolerated):
    tolerated.append("ERR_INTERNET_DISCONNECTED")
    dashboard.open(pp=2, show="")
    page.context.set_offline(True)
    dashboard.field("pp").fill("3")
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    dashboard.settle()
    assert "pp 3" in page.locator(".facts:visible").inner_text()
    expect(page.locator("#offline")).to_be_hidden()
