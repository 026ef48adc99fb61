"""Sizes, differences, inference and dropped files, in a browser and against the library."""

import json

import pytest
from playwright.sync_api import expect

from pipeloom.simulator import Scenario, diff, simulate, simulate_inference, size
from pipeloom.simulator.base.wording import amount, duration
from pipeloom.simulator.results.difference import signed
from tests.web.browsing import text_file

pytestmark = pytest.mark.browser

MEGATRON = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 1024 \\
  --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024 --vocab-size 50304 \\
  --micro-batch-size 2 --global-batch-size 64 --pipeline-model-parallel-size 4 --bf16"""


def press(dashboard, name):
    dashboard.page.get_by_role("button", name=name, exact=True).click()
    dashboard.settle()


def test_a_point_of_the_days_against_gpus_opens_its_plan(dashboard, page):
    keys = {"model": "gpt2", "tokens": "100B", "gpu_hour_price": 2, "global_batch_size": 16}
    found = size(Scenario(**keys), [1, 4], days=3)
    dashboard.open(**keys, pp=2, view="size", counts="1, 4", days="3")
    assert dashboard.verdict() == found.verdict
    plots = page.locator(".size .plot")
    assert plots.evaluate_all("plots => plots.map((plot) => plot.data[1].y)") == [
        [getattr(result, key) for result in found.sizes] for key in ("days", "cost")
    ]

    page.get_by_label("GPU counts").fill("1.5")
    expect(page.locator("#problem")).to_contain_text("whole counts")
    expect(page.locator(".size .result")).to_have_attribute("inert", "")
    page.get_by_label("GPU counts").fill("1, 4")
    dashboard.settle()
    plots.first.locator(".point").last.click(force=True)
    expect(page.locator(".facts:visible")).to_contain_text("4 × h100")
    cells = dashboard.row(found.sizes[1].schedule).first.locator("td").all_inner_texts()
    assert amount(found.sizes[1].days) in cells


def test_a_pinned_plan_stays_in_the_link_and_is_diffed_against_the_panels(dashboard, page):
    keys = {"model": "gpt2", "pp": 2, "micro_batches": 4}
    dashboard.open(**keys, plan="ZBH1", view="diff")
    press(dashboard, "Pin this plan")
    expect(page.locator(".diff")).to_contain_text("This is the pinned plan")
    dashboard.type("seq_len", "512")
    page.locator(".diff").get_by_label("Plan", exact=True).select_option("FThenB")
    page.reload()
    dashboard.settle()
    found = diff(
        Scenario(**keys, schedule="ZBH1"), Scenario(**keys, seq_len=512, schedule="FThenB")
    )
    assert dashboard.verdict() == found.verdict
    assert dashboard.row("seq_len").inner_text().split("\t") == ["seq_len", "1024", "512"]
    totals = dashboard.row("total").first.inner_text().split("\t")[1:4]
    assert totals == [
        *map(duration, (found.a.step_ms, found.b.step_ms)),
        signed(found.step_ms, duration),
    ]
    press(dashboard, "Unpin")
    assert "pin" not in dashboard.address()


def test_inference_shows_its_times_and_offers_the_best_micro_batch_size(dashboard, page):
    keys = {"model": "gpt2", "mode": "inference", "pp": 2, "prompt_len": 16, "new_tokens": 3}
    result = simulate_inference(Scenario(**keys, micro_batches=8))
    dashboard.open(**keys, micro_batches=8)
    shown = page.locator(".figures dd")
    assert shown.all_inner_texts()[:3] == [
        duration(result.time_to_first_token_ms),
        duration(result.time_per_token_ms),
        f"{result.tokens_per_s:,.0f}",
    ]
    last = result.timeline.jobs[0][-1]
    page.mouse.move(*dashboard.point("Generation", (last.start_ms + last.end_ms) / 2, 10))
    expect(page.locator(".tooltip")).to_contain_text("Micro-batch 7, new token 3")
    press(dashboard, "Use that size")
    assert shown.nth(2).inner_text() == f"{result.best_tokens_per_s:,.0f}"


def test_each_kind_of_dropped_file_is_put_to_its_use(dashboard, page):
    def drop(name, text, key):
        """Wait until the file has a name in the URL, and return that."""
        before = dashboard.address().get(key)
        page.locator("input[name=files]").set_input_files(text_file(name, text))
        page.wait_for_function(
            "([key, before]) => new URLSearchParams(location.hash.slice(1)).get(key) !== before",
            arg=[key, before],
        )
        dashboard.settle()
        return dashboard.address()[key]

    def shows_step_of(**keys):
        dashboard.go_to("Compare")
        expected = duration(simulate(Scenario(**keys)).step_ms)
        expect(page.locator(".schedules")).to_contain_text(expected)
        dashboard.go_to("Files")

    keys = {"model": "gpt2", "pp": 2, "micro_batches": 2}
    dashboard.open(**keys, view="files")
    assert drop("lab.yaml", "base: v100", "device") == "lab.yaml"
    # Other content under the same name must not change what earlier links show.
    assert drop("lab.yaml", "base: h200", "device") == "lab-2.yaml"
    shows_step_of(**keys, device="h200")

    drop("<b id=mine>.csv", "0F0,0B0\n1F0,1B0\n2F0,2B0\n", "schedule")
    shows_step_of(model="gpt2", device="h200", pp=3, micro_batches=1)
    assert page.locator("#mine").count() == 0

    drop("train.sh", f"{MEGATRON} --optimizer-cpu-offload", "import")
    expect(page.locator(".import .bad")).to_contain_text("--optimizer-cpu-offload")
    press(dashboard, "Import what can be priced")
    expect(page.locator(".import .notes")).to_contain_text("--optimizer-cpu-offload")
    press(dashboard, "Open this scenario")
    expect(page.locator(".facts:visible")).to_contain_text("24 layers of width 1,024")
    assert dashboard.field("pp").input_value() == "4"

    dashboard.open(**keys, view="files")
    measured = [keys | {"pp": pp} for pp in (1, 2, 3)]
    times_ms = [1.3 * simulate(Scenario(**each)).step_ms for each in measured]
    rows = [{"scenario": each, "measured_step_ms": ms} for each, ms in zip(measured, times_ms)]
    drop("runs.jsonl", "\n".join(map(json.dumps, rows)), "calibrate")
    expect(page.locator(".calibration")).to_contain_text("Step time was 23.1% off")
    with page.expect_download() as started:
        page.locator(".calibration").get_by_role("button", name="Download").click()
    device = json.loads(started.value.path().read_text())
    assert simulate(Scenario(**keys, device=device)).step_ms == pytest.approx(times_ms[1], rel=0.1)
    page.get_by_role("button", name="Use the calibrated device").click()
    expect(page.locator(".facts:visible")).to_contain_text("calibrated")
    shows_step_of(**keys, device=device)

    page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_event("load"):
        page.get_by_label("Delete lab.yaml").click()
    expect(page.locator(".file-list")).to_contain_text("lab-2.yaml")
    expect(page.locator(".file-list")).not_to_contain_text("lab.yaml")
