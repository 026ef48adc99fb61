"""Launching, watching and analysing real steps, in a browser."""

import json
import re
import tarfile
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import Scenario, load_plan
from tests.api.serving import serving
from tests.web.browsing import LAPTOP, PATIENCE_MS, Dashboard, text_file
from tests.worker_traces import worker_trace

pytestmark = pytest.mark.browser

SMALLEST = {
    "model": {"layers": 1, "hidden": 16, "heads": 2, "vocab": 256},
    "device": {"base": "cpu"},  # A preset would be profiled first.
    "seq_len": 32,
    "micro_batches": 2,
}


@pytest.fixture
def client(server, token):
    server.client.headers["Authorization"] = f"Bearer {token}"
    yield server.client
    del server.client.headers["Authorization"]


@pytest.fixture
def own_page(tab):
    """A page for another server, which may go away."""
    page = tab.context.browser.new_page(viewport=LAPTOP)
    page.set_default_timeout(PATIENCE_MS)
    yield page
    page.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run_count(client):
    return len(client.get("/v1/runs?limit=500").json()["items"])


def post_run(client, scenario, **request):
    plan_id = client.post("/v1/plans", json=scenario).json()["id"]
    return client.post("/v1/runs", json={"plan_id": plan_id} | request).json()["id"]


def test_a_rehearsal_runs_once_and_says_what_it_ran(dashboard, page, client):
    dashboard.open(model="llama3-70b", device="cpu", pp=2, view="runs")
    before = run_count(client)
    expect(page.locator(".expected")).to_contain_text(re.compile("takes about .* (hours|days)"))
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    press(page, "Rehearse")
    assert re.match("This rehearsal takes about .* (hours|days)", questions[0])

    dashboard.open(model="llama3-8b", pp=2, micro_batches=3, seq_len=512, plan="1F1B")
    predicted = dashboard.row("1F1B").first.inner_text()
    press(page, "Run")
    page.get_by_label("Steps").fill("4")
    page.get_by_role("button", name="Rehearse").dblclick(delay=150)
    expect(page.locator(".run .chart h3")).to_have_text(["Measured", "Predicted"])
    assert run_count(client) == before + 1
    findings = page.locator(".run .findings").first.inner_text()
    assert re.search(r"against ([\d.]+ ms) predicted", findings)[1] in predicted
    assert "GiB" not in dashboard.chart("Measured").inner_text()
    assert "GiB" in dashboard.chart("Predicted").inner_text()
    page.get_by_text("Log", exact=True).click()
    expect(page.locator(".run pre")).to_contain_text("step")

    run = dashboard.address()["run"]
    dashboard.open(model="gpt2", view="runs", run=run)
    facts = page.locator(".run-facts")
    expect(facts).to_contain_text("rehearsal · llama3-8b · pp 2 · batch 3 · 1F1B")
    listed = page.locator(".run-list tr.best").inner_text()
    assert listed.split("\t")[:7] == [
        run,
        "succeeded",
        "rehearsal",
        "llama3-8b",
        "pp 2",
        "3",
        "1F1B",
    ]
    facts.get_by_role("link").click()
    dashboard.settle()
    expect(page.locator(".facts:visible")).to_contain_text("llama3-8b")
    assert dashboard.field("seq_len").input_value() == "512"

    dashboard.open(pp=2, view="runs", run="<b id=mine>")
    expect(page.locator(".run")).to_contain_text("This service has no run <b id=mine>.")


def test_a_fine_tune_on_dropped_data_is_resumed_downloaded_and_deleted(dashboard, page, client):
    dashboard.open(**SMALLEST, lora_rank=2, view="runs")
    page.get_by_text("Training options").click()
    assert not page.get_by_label("Pack samples").is_visible()
    lines = "\n".join(json.dumps({"text": f"rank {rank} is busy"}) for rank in range(200))
    page.locator("[name=data-file]").set_input_files(text_file("<i>notes.jsonl", lines))
    page.get_by_label("Pack samples").check()
    page.get_by_label("Export the model").check()
    typed = {"Or validate on a share": "0.1", "Validate every": "2", "Learning rate": "-1"}
    for label, text in (typed | {"Steps": "4", "Name": "<b id=mine>"}).items():
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Train")
    expect(page.get_by_label("Learning rate")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Learning rate").fill("0.01")
    press(page, "Train")

    def ended():
        expect(page.locator(".run .status")).to_have_text(re.compile("succeeded|failed"))
        run = client.get(f"/v1/runs/{dashboard.address()['run']}").json()
        assert run["error"] is None
        return run

    expect(page.locator(".run-facts")).to_contain_text("<i>notes.jsonl · val_share 0.1 · pack")
    first = ended()
    assert "LoRA rank 2" in page.locator(".run-facts").inner_text()
    assert page.locator(".run h3").first.inner_text() == "<b id=mine>"
    curves = "plot => plot.data.map(({x, y}) => x.map((step, index) => [step, y[index]]))"
    expect(page.locator(".run .progress")).to_contain_text("step 4 of 4")
    dashboard.next_frame()
    losses, val_losses = page.locator(".run .curves .plot").first.evaluate(curves)
    assert [loss for _, loss in losses] == first["result"]["losses"]
    assert val_losses == first["result"]["val_losses"]
    assert [step for step, _ in val_losses] == [2, 4]
    with page.expect_download() as started:
        press(page, "Download the model")
    with tarfile.open(started.value.path()) as archive:
        assert any(name.endswith(".safetensors") for name in archive.getnames())

    page.get_by_label("to step").fill("6")
    press(page, "Resume")
    expect(page.locator(".run-facts")).to_contain_text(f"resume {first['id']}")
    second = ended()
    assert (second["result"]["first_step"], second["result"]["steps"]) == (5, 6)

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.locator(".run-facts")).to_contain_text(f"{first['id']} · Open")
    expect(page.locator(".run-facts")).not_to_contain_text("resume")
    assert client.get(f"/v1/runs/{second['id']}").status_code == 404


def test_a_run_posted_over_rest_appears_and_shows_its_timelines_though_it_diverged(
    dashboard, page, client
):
    dashboard.open(pp=2, view="runs")
    post_run(client, SMALLEST, steps=8, lr=1e12, clip_norm=0, name="too eager")
    page.get_by_role("button", name="too eager").click()
    expect(page.locator(".run .status")).to_have_text("failed")
    expect(page.locator(".run .findings .bad")).to_contain_text("diverged")
    expect(page.locator(".run .chart h3")).to_have_text(["Measured", "Predicted"])


def test_watching_outlasts_a_killed_server_and_cancel_keeps_its_run(own_page, tmp_path):
    page, status = own_page, own_page.locator(".run .status")
    with serving(tmp_path) as first:
        dashboard = Dashboard(page, first.url)
        dashboard.open(
            pp=1, micro_batches=1, costs={"forward_ms": 30_000, "backward_ms": 50_000}, view="runs"
        )
        page.get_by_label("Steps").fill("3")
        press(page, "Rehearse")
        expect(page.locator(".run .progress")).to_contain_text(
            "80 seconds a step, and about 4 minutes"
        )
        expect(status).to_have_text("running")
        first.process.kill()
        expect(page.locator("#offline")).to_be_visible()
    with serving(tmp_path, "--port", str(urlsplit(first.url).port)) as second:
        expect(status).to_have_text("interrupted")
        expect(page.locator(".run-list .status")).to_have_text("interrupted")
        expect(page.locator("#offline")).to_be_hidden()

        press(page, "Rehearse")
        press(page, "Cancel")
        expect(status).to_have_text("cancelled")
        run = second.client.get(f"/v1/runs/{dashboard.address()['run']}").json()
        assert run["status"] == "cancelled"


@pytest.mark.slurm
def test_a_slurm_job_shows_its_id_and_why_it_waits(slurm, own_page, tmp_path):
    with serving(tmp_path, "--launcher", "slurm", "--sbatch-option=--hold") as server:
        Dashboard(own_page, server.url).open(pp=1, view="runs")
        press(own_page, "Rehearse")
        job = own_page.locator(".run .job")
        expect(job).to_contain_text("JobHeld")
        job_id = re.match(r"Slurm job (\d+) is pending", job.inner_text())[1]
        assert slurm.state(job_id) == "PENDING"
        press(own_page, "Cancel")
        expect(job).to_contain_text(f"Slurm job {job_id} has ended")


def test_a_plan_too_large_for_this_machine_is_refused_with_the_commands_to_use(dashboard, page):
    dashboard.open(model="gpt2", pp=2, dp=512, view="runs")
    page.get_by_role("button", name="Train").click()
    expect(page.locator(".refusal pre").first).to_contain_text("torchrun")
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as started:
        page.locator(".refusal .menu").get_by_text("plan", exact=True).click()
    assert load_plan(started.value.path()).scenario.dp == 512

    dashboard.open(model="llama3-70b", device="cpu", view="runs")
    page.get_by_label("Verify").check()
    press(page, "Train")
    expect(page.locator(".refusal .bad")).to_contain_text("free")


def test_a_dropped_trace_is_explained_and_its_times_can_be_compared(dashboard, page):
    dashboard.open(pp=2, view="runs")

    def upload(name, text):
        page.locator("input[name=traces]").set_input_files(text_file(name, text))

    upload("<b id=mine>.json", "[]")
    expect(page.locator(".trace p.bad")).to_be_visible()
    assert page.locator(".trace h3").first.inner_text() == "<b id=mine>.json"
    assert page.locator("#mine").count() == 0

    traced = Scenario(pp=3, micro_batches=4, costs={"forward_ms": [10, 10, 30], "backward_ms": 20})
    upload("trace.json", json.dumps(worker_trace([traced, traced], steps=2)))
    expect(page.locator(".trace .chart h3")).to_have_text(["Measured", "Replayed"])
    findings = page.locator(".trace .findings").inner_text()
    assert "every replica" in findings
    for caption in page.locator(".trace figcaption").all_inner_texts():
        assert re.search(r"([\d.]+ ms) a step", caption)[1] in findings
    page.get_by_role("button", name="Compare schedules on these times").click()
    dashboard.settle()
    assert dashboard.field("costs.forward_ms").input_value() == "10, 10, 30"
    assert dashboard.verdict().startswith("Pick")
