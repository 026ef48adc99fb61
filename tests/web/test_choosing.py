"""From a question to a plan on disk, in a browser: overlap, search, sweep and downloads."""

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import Scenario, load_plan, make_plan
from pipeloom.simulator.formats.targets import TARGETS, export

pytestmark = pytest.mark.browser

SMALL = {"model": "gpt2", "pp": 2, "tp": 2, "micro_batches": 4}


def click_marker(page, marker):
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()


def test_the_overlap_view_shows_three_ways_to_run_a_pair(dashboard, page):
    dashboard.open(**SMALL, view="overlap")
    assert dashboard.titles()[:3] == ["No overlap", "Paddle's cuts", "Pipeloom's cuts"]
    assert "AR" in dashboard.chart("No overlap").locator("text").all_text_contents()
    dashboard.row("Paddle's cuts").get_by_role("button").click()
    dashboard.settle()
    assert dashboard.address()["view"] == "compare"
    assert dashboard.field("tp_overlap").input_value() == "paddle"


def test_a_click_on_the_frontier_opens_that_plan(dashboard, page):
    dashboard.open(**SMALL, view="search", keep="tp")
    frontier = page.locator(".plot:visible .trace").last
    mark = frontier.locator(".textpoint").last.text_content()
    found = page.locator("tbody tr:visible", has=page.locator("td.mark", has_text=mark)).first
    step = found.locator("td", has_text=" ms").inner_text()
    click_marker(page, frontier.locator(".point").last)
    dashboard.settle()

    schedule = page.locator("select[aria-label=Plan]:visible").input_value()
    assert dashboard.chart(schedule).locator("figcaption").inner_text().count(step) == 1
    page.go_back()
    dashboard.settle()
    assert dashboard.address()["view"] == "search"
    assert dashboard.field("micro_batches").input_value() == "4"


def test_a_sweep_shows_where_the_winner_changes(dashboard, page):
    dashboard.open(pp=4, micro_batches=8, costs={"activation_gib": 1})
    dashboard.go_to("Sweep")
    page.get_by_role("button", name="Link speed").click()
    dashboard.settle()
    winners = page.locator(".plot:visible .annotation-text").all_text_contents()
    assert len(set(winners)) > 1
    page.locator("tbody tr:visible").last.get_by_role("button").press("Enter")
    dashboard.settle()
    assert dashboard.field("costs.p2p_ms").input_value() == "2"
    assert dashboard.verdict().startswith(f"Pick {winners[-1]}:")


def test_the_chosen_plan_downloads_in_every_format_that_can_hold_it(dashboard, page):
    llama = SMALL | {"model": "llama3-8b", "seq_len": 1024}  # torchtitan cannot build GPT-2.
    dashboard.open(**llama, show="")
    plan = make_plan(Scenario(**llama))
    picker = page.locator("select[aria-label=Plan]:visible")

    def download(target):
        if not page.locator(".menu:visible").count():
            page.get_by_role("button", name="Download").click()
        with page.expect_download() as started:
            page.locator(".menu:visible strong").get_by_text(target, exact=True).click()
        return started.value.path()

    picker.select_option("1F1B")
    assert load_plan(download("plan")).programs == plan.programs
    for target in TARGETS:
        text, notes = export(plan, target)
        assert download(target).read_text() == text
        expect(page.locator(".menu:visible .notes p")).to_have_text(notes)

    page.keyboard.press("Escape")
    picker.select_option("ZBV")
    page.get_by_role("button", name="Download").click()
    expect(page.locator(".menu:visible button", has_text="megatron").first).to_be_disabled()


def test_auto_is_solved_once_and_that_plan_is_drawn_and_downloaded(dashboard, page, server, token):
    dashboard.open(pp=2, micro_batches=3, schedule="auto", auto_budget_s=0, show="", plan="Auto")
    newest = server.client.get("/v1/plans?limit=1", headers={"Authorization": f"Bearer {token}"})
    [stored] = newest.json()["items"]
    assert stored["schedule"] == "Auto"
    with page.expect_request("**/v1/views/timeline") as drawing:
        dashboard.row("Auto").get_by_role("checkbox").check()
    assert drawing.value.post_data_json["plan_id"] == stored["id"]
    expect(dashboard.chart("Auto")).to_contain_text("lower bound")
    page.get_by_role("button", name="Download").click()
    with page.expect_request(f"**/v1/plans/{stored['id']}/export?to=plan"), page.expect_download():
        page.locator(".menu strong").get_by_text("plan", exact=True).click()
