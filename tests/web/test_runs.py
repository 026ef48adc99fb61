"""Launching, watching and analysing real steps, in a browser."""

import json

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import Scenario, load_plan
from tests.worker_traces import worker_trace

pytestmark = pytest.mark.browser


def test_a_rehearsal_shows_measured_over_predicted(dashboard, page):
    dashboard.open(pp=2, micro_batches=3, costs={"forward_ms": 5, "backward_ms": 10}, plan="1F1B")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_label("Steps").fill("4")
    page.get_by_role("button", name="Rehearse").click()
    expect(page.locator(".run .chart h3")).to_have_text(["Measured", "Predicted"])
    expect(page.locator(".run .findings")).to_contain_text("against 60 ms predicted")
    expect(page.locator(".run-list tr.best")).to_contain_text("succeeded")
    page.get_by_text("Log", exact=True).click()
    expect(page.locator(".run pre")).to_contain_text("step")


def test_the_loss_arrives_step_by_step_until_the_run_is_cancelled(dashboard, page):
    described = {"base": "cpu"}  # A preset would be profiled first.
    dashboard.open(model="tiny", device=described, seq_len=16, micro_batches=1, view="runs")
    page.get_by_label("Steps").fill("100000")
    page.get_by_role("button", name="Train").click()
    expect(page.locator(".run")).to_contain_text("of 100000 · loss")
    loss_curve = page.locator(".curves .plot").first
    expect(loss_curve.locator(".point").nth(4)).to_be_attached()
    # An untrained model guesses evenly among 256 tokens.
    assert loss_curve.evaluate("plot => plot.data[0].y[0]") == pytest.approx(5.55, abs=0.3)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".run .status")).to_have_text("cancelled")


def test_a_plan_too_large_for_this_machine_is_refused_with_the_commands_to_use(dashboard, page):
    dashboard.open(model="gpt2", pp=2, dp=512, view="runs")
    page.get_by_role("button", name="Train").click()
    expect(page.locator(".refusal pre").first).to_contain_text("torchrun")
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as started:
        page.locator(".refusal .menu").get_by_text("plan", exact=True).click()
    assert load_plan(started.value.path()).scenario.dp == 512


def test_a_dropped_trace_is_explained_and_its_times_can_be_compared(dashboard, page):
    dashboard.open(pp=2, view="runs")

    def upload(name, text):
        file = {"name": name, "mimeType": "application/json", "buffer": text.encode()}
        page.locator("input[name=traces]").set_input_files(file)

    upload("<b id=mine>.json", "[]")
    expect(page.locator(".trace .bad")).to_be_visible()
    assert page.locator(".trace h3").first.inner_text() == "<b id=mine>.json"
    assert page.locator("#mine").count() == 0

    traced = Scenario(pp=3, micro_batches=4, costs={"forward_ms": [10, 10, 30], "backward_ms": 20})
    upload("trace.json", json.dumps(worker_trace([traced])))
    expect(page.locator(".trace .chart h3")).to_have_text(["Measured", "Replayed"])
    page.get_by_role("button", name="Compare schedules on these times").click()
    dashboard.settle()
    assert dashboard.field("costs.forward_ms").input_value() == "10, 10, 30"
    assert dashboard.verdict().startswith("Pick")
