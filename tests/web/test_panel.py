"""Editing the scenario, in a browser."""

import json

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import Scenario, compare
from pipeloom.web.views.form import EXAMPLE
from tests.web.browsing import Dashboard

pytestmark = pytest.mark.browser

WITH_TRANSFERS = {"pp": 4, "micro_batches": 8, "costs": {"p2p_ms": 0.5}}


def verdict_of(**keys):
    return compare(Scenario(**keys)).verdict


def test_it_asks_for_the_token_and_opens_on_the_example(page, server, token):
    page.goto(server.url)
    page.get_by_label("Bearer token").fill("not-the-right-one")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token was refused.")).to_be_visible()
    page.get_by_label("Bearer token").fill(token)
    page.keyboard.press("Enter")
    dashboard = Dashboard(page, server.url)
    dashboard.settle()

    assert dashboard.verdict() == verdict_of(**EXAMPLE)
    assert dashboard.field("model").input_value() == EXAMPLE["model"]
    headings = set(page.locator("th:visible").all_inner_texts())
    assert headings >= {"Step", "Bubble", "MFU", "Tokens/s", "Headroom"}
    assert token not in page.url
    too_wide = "boxes => boxes.filter((box) => box.scrollWidth > box.clientWidth).length"
    assert page.locator("body, main, aside, .scrolls").evaluate_all(too_wide) == 0


def test_edits_update_the_view_and_the_url_holds_them(dashboard, page):
    dashboard.open(**WITH_TRANSFERS)
    expect(dashboard.row("1F1B")).to_contain_text("41 ms")
    dashboard.field("p2p_overlap").uncheck()
    expect(dashboard.row("1F1B")).to_contain_text("42.5 ms")
    dashboard.type("costs.forward_ms", "1, 1, 1, 2")
    dashboard.type("slow_ranks", "1: 1.5")
    dashboard.field("micro_batches").press("ArrowUp")
    page.reload()
    dashboard.settle()

    costs = {"p2p_ms": 0.5, "forward_ms": [1, 1, 1, 2]}
    edited = {"micro_batches": 9, "p2p_overlap": False, "slow_ranks": {1: 1.5}, "costs": costs}
    assert dashboard.verdict() == verdict_of(pp=4, **edited)
    assert dashboard.field("slow_ranks").input_value() == "1: 1.5"


def test_an_error_shows_beside_its_field_and_keeps_the_last_good_view(dashboard, page):
    dashboard.open(model="gpt2", pp=2, dp=23)
    verdict, titles = dashboard.verdict(), dashboard.titles()
    dashboard.type("global_batch_size", "32")
    beside = page.locator("label:has([name=global_batch_size]) + .field-problem")
    assert "Use 23 or 46" in beside.inner_text()
    assert (dashboard.verdict(), dashboard.titles()) == (verdict, titles)

    dashboard.type("global_batch_size", "<b id=mine>")
    assert "<b id=mine>" in beside.inner_text() and page.locator("#mine").count() == 0
    dashboard.type("global_batch_size", "46")
    assert beside.is_hidden() and page.locator("#problem").is_hidden()
    assert dashboard.verdict() == verdict_of(model="gpt2", pp=2, dp=23, micro_batches=2)


def test_an_error_at_the_panels_foot_is_scrolled_into_view(dashboard, page):
    dashboard.open(model="gpt2", pp=2, slow_links={"5": 2})
    expect(page.locator("#problem-slow_links")).to_be_in_viewport()


def test_a_misspelt_key_in_a_link_is_named_and_can_be_removed(dashboard, page):
    dashboard.open(pp=2, micro_batchs=3)
    assert "Did you mean 'micro_batches'?" in page.locator("#problem").inner_text()
    page.get_by_title("Remove micro_batchs").click()
    dashboard.settle()
    assert dashboard.verdict() == verdict_of(pp=2)


def test_a_late_reply_never_replaces_a_newer_one(dashboard, page):
    dashboard.open(**WITH_TRANSFERS)
    # The next reply is read whole and held back, so that aborting its request cannot stop it.
    page.evaluate("""() => {
      const fetch = window.fetch;
      window.fetch = async (url, options) => {
        window.fetch = fetch;
        const reply = await (await fetch(url, options)).json();
        await new Promise((resolve) => (window.release = resolve));
        return { ok: true, json: async () => reply };
      };
    }""")
    dashboard.field("micro_batches").fill("2")
    while not page.evaluate("'release' in window"):
        dashboard.next_frame()
    dashboard.type("micro_batches", "6")
    page.evaluate("release()")
    dashboard.row("ZBH1").get_by_role("checkbox").click()
    dashboard.settle()
    assert dashboard.verdict() == verdict_of(**WITH_TRANSFERS | {"micro_batches": 6})


def test_a_dropped_config_becomes_the_model_and_survives_a_turn_with_direct_costs(dashboard, page):
    dashboard.open(model="gpt2", pp=2, recompute="full", show="")
    config = {"model_type": "gpt2", "n_layer": 6, "n_embd": 96, "n_head": 4, "vocab_size": 512}

    def drop(text):
        files = page.evaluate_handle(
            "text => { const files = new DataTransfer();"
            "files.items.add(new File([text], 'small.json')); return files; }",
            text,
        )
        page.locator("aside .drop").dispatch_event("drop", {"dataTransfer": files})

    drop(json.dumps(config | {"n_positions": 64}))
    expect(page.locator(".facts:visible")).to_contain_text("small.json")
    with_model, verdict = dashboard.address(), dashboard.verdict()

    page.get_by_role("button", name="Direct costs").click()
    expect(page.locator(".facts:visible")).to_contain_text("Direct costs")
    assert dashboard.field("recompute").is_hidden()
    page.reload()
    page.get_by_role("button", name="Model", exact=True).click()
    dashboard.settle()
    assert (dashboard.address(), dashboard.verdict()) == (with_model, verdict)
    assert dashboard.field("model").locator("option:checked").inner_text() == "small.json"
    for _ in range(3):
        page.go_back()
    expect(dashboard.field("model")).to_have_value("gpt2")


def test_when_nothing_fits_one_click_applies_the_remedy(dashboard, page):
    dashboard.open(model="gpt2", pp=2, micro_batch_size=32, memory_gib=8)
    assert dashboard.verdict().startswith("No schedule fits")
    page.get_by_role("button", name="Make it fit").click()
    dashboard.settle()
    assert dashboard.verdict().startswith("Pick")


def test_doubtful_text_is_asked_about_and_each_error_stands_by_its_field(dashboard, page):
    dashboard.open(pp=4, micro_batches=8, costs={"forward_ms": 2}, show="1F1B")

    def errors():
        shown = page.locator(".field-problem[id]:visible").all()
        return {
            each.get_attribute("id").removeprefix("problem-"): each.inner_text() for each in shown
        }

    dashboard.field("costs.forward_ms").fill("1,5")
    dashboard.field("slow_ranks").fill("2: 1.5, 2: 3")
    dashboard.field("costs.optimizer_ms").fill("[]")
    dashboard.type("costs.backward_ms", "2, 2, 3")
    found = errors()
    assert "1.5 or the list 1, 5?" in found.pop("costs.forward_ms")
    assert "Rank 2 is given twice" in found.pop("slow_ranks")
    assert "list is empty" in found.pop("costs.optimizer_ms")
    assert "has 3 entries" in found.pop("costs.backward_ms") and not found

    for key in ("slow_ranks", "costs.optimizer_ms"):
        dashboard.field(key).fill("")
    dashboard.field("costs.forward_ms").fill("1,1,1,2")
    dashboard.field("costs.backward_ms").fill("3")
    dashboard.type("costs.backward_input_ms", "2")
    assert "give both halves or neither" in errors()["costs.backward_ms"]
    dashboard.type("costs.backward_weight_ms", "1.5")
    costs = {"backward_ms": 3, "backward_input_ms": 2, "backward_weight_ms": 1.5}
    costs["forward_ms"] = [1, 1, 1, 2]
    assert dashboard.verdict() == verdict_of(pp=4, micro_batches=8, costs=costs)

    dashboard.field("micro_batches").focus()
    page.mouse.click(*dashboard.point("1F1B", 1, 60))
    [whole] = dashboard.ranges()
    page.keyboard.press("+")
    assert dashboard.ranges() != [whole]
    page.keyboard.press("0")
    assert dashboard.ranges() == [whole] and dashboard.field("micro_batches").input_value() == "8"
    page.get_by_label("Follow").first.fill("99")
    expect(page.get_by_text("There is no micro-batch 99.")).to_be_visible()


def test_values_that_nobody_typed_follow_the_model_and_fields_follow_the_keys(dashboard, page):
    dashboard.open(show="")

    def choose(key, value):
        dashboard.field(key).select_option(value)
        dashboard.settle()

    choose("model", "qwen2.5-7b")
    assert dashboard.field("tp").input_value() == "4" and dashboard.verdict().startswith("Pick")
    assert dashboard.field("ep").is_hidden() and dashboard.field("cp_exchange").is_hidden()

    dashboard.field("tp").fill("2")
    dashboard.field("tokens").fill("1B")
    choose("model", "tiny-moe")
    assert [dashboard.field(key).input_value() for key in ("tp", "ep")] == ["2", "4"]
    dashboard.field("ep_overlap").wait_for()
    choose("recompute", "some parts")
    page.get_by_label("experts", exact=True).check()
    dashboard.type("gpu_hour_price", "2")
    assert json.loads(dashboard.address()["recompute"]) == ["attention", "experts"]
    assert {"Error", "Days", "Cost"} <= set(page.locator("th:visible").all_inner_texts())
    expect(page.locator(".schedules .legend")).to_contain_text("Expert-parallel")
    expect(page.locator(".rank-bars .fit")).to_have_text(["safe"] * 4)

    training = dashboard.address()
    page.get_by_role("button", name="Inference").click()
    dashboard.settle()
    assert dashboard.field("prompt_len").is_visible() and dashboard.field("recompute").is_hidden()
    page.get_by_role("button", name="Model", exact=True).click()
    dashboard.settle()
    assert dashboard.address() == training
