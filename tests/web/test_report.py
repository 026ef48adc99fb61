import pytest

from pipeloom.simulator import Scenario, compare
from pipeloom.web.report import comparison_report
from tests.web.browsing import Dashboard

pytestmark = pytest.mark.browser


def opened(page, comparison, folder):
    file = folder / "report.html"
    file.write_text(comparison_report(comparison), encoding="utf-8")
    page.context.set_offline(True)
    page.goto(file.as_uri())
    page.wait_for_selector(".overlay text")
    return Dashboard(page, file.as_uri())


def test_the_report_draws_and_zooms_from_one_file_offline(page, tmp_path):
    comparison = compare(Scenario(pp=4, micro_batches=8, costs={"p2p_ms": 0.5}))
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    report = opened(page, comparison, tmp_path)
    assert report.verdict() == comparison.verdict
    assert set(report.titles()) == {comparison.results[0].schedule, "1F1B", "Eager1F1B", "FThenB"}

    report.row("LoopedBFS").get_by_role("checkbox").check()
    page.get_by_label("Zoom in").click()
    assert report.ranges() == [[10.25, 30.75]] * 5
    assert [url for url in requested if not url.startswith("data:")] == [report.url]


def test_a_file_name_that_looks_like_markup_stays_text(page, tmp_path):
    folder = tmp_path / "<!--<script><"
    folder.mkdir()
    schedule = folder / "script><b id=mine>$data.csv"
    schedule.write_text("0F0,0B0\n1F0,1B0\n")
    report = opened(page, compare(Scenario(schedule=schedule), [str(schedule)]), tmp_path)
    assert report.titles() == [str(schedule)]
    assert str(schedule) in report.verdict()
    assert page.locator("#mine").count() == 0
