"""Runs with many workers."""

from types import SimpleNamespace

from playwright.sync_api import expect

from tests.pages.browsing import chart, check_accessibility, of_kind, traces, until
from tests.pages.reports import MadeRun
from trainmon.reports.incidents import IncidentReport, Origin
from trainmon.reports.stats import StatsReport


def test_the_slow_one_of_256_workers_stands_out_and_charts_show_all_or_their_mean(server, visit):
    first = MadeRun(server)
    page = visit(first.url)
    expect(page.locator("[data-tab=workers]")).to_be_hidden()
    page.goto("about:blank")
    reports = []
    collector = SimpleNamespace(url=server.url, post=reports.append)
    for rank in range(256):
        waiting = 0.9 if rank == 200 else 0.1
        times = {"trainmon/step_time": [waiting + 0.1] * 2, "trainmon/data_time": [waiting] * 2}
        worker = MadeRun(collector, first.id, worker=rank) if rank else first
        # With a diagnosis of their own, the server need not make one for each.
        worker.log({"loss": [rank, rank + 2], **times}).diagnose()
    server.post(*reports)

    page.goto(f"{first.url}?across=mean")
    loss = chart(page, "loss")
    assert of_kind(loss, "line")[0]["y"] == [127.5, 129.5]
    assert [edge["y"] for edge in of_kind(loss, "band")] == [[0, 2], [255, 257]]
    page.get_by_label("Charts show").select_option(label="All workers")
    until(loss, "plot.data.filter(t => t.meta === 'line').length === 8")
    drawn = {line["name"]: line["y"] for line in of_kind(loss, "line")}
    assert (drawn["loss, worker 0"], drawn["loss, worker 255"]) == ([0, 2], [255, 257])
    expect(loss).to_contain_text("The range of 256 workers, and 7 that stand out")

    page.locator("[data-tab=workers]").click()
    expect(page.locator("#tiles")).to_contain_text("worker 200800 ms more outside the model")
    waits = traces(chart(page, "Median step time"))[0]["y"]
    assert [rank for rank, seconds in enumerate(waits) if seconds > 0.5] == [200]
    rows = page.locator("#table tbody tr")
    expect(rows).to_have_count(50)
    expect(rows.first.get_by_role("link")).to_have_text("200")
    check_accessibility(page)
    page.get_by_role("button", name="Show all 256").click()
    expect(rows).to_have_count(256)
    page.locator("#ranks").get_by_role("link", name="200").click()
    assert of_kind(chart(page, "loss"), "line")[0]["y"] == [200, 202]
    page.close()
    server.api.delete(f"runs/{first.id}")  # The server would go on comparing its workers.


def test_the_mean_of_workers_takes_in_each_ones_gpu_whatever_its_number_or_moment(server, visit):
    first = MadeRun(server, started=1e9)
    for rank, figure in enumerate([10, 20, 90]):
        worker = MadeRun(server, first.id, worker=rank, started=1e9) if rank else first
        # The last one is gone for good after its second report.
        for beat in [0, 5] if rank == 2 else [0, 5, 60]:
            system = {f"gpu/{rank}/utilization": figure}
            worker.post(StatsReport, system=system, time=1e9 + beat + rank)
    page = visit(f"{first.url}/system")
    busy = chart(page, "GPU utilisation")
    expect(busy.locator(".legend")).to_have_text("GPU 010%")
    page.get_by_label("Charts show").select_option(label="Mean and range")
    expect(busy.locator(".legend")).to_have_text("GPU15%")
    mean = of_kind(busy, "line")[0]
    assert (mean["x"], mean["y"]) == ([0, 1, 2, 5, 6, 7, 60, 61], [40] * 6 + [15] * 2)
    assert [edge["y"] for edge in of_kind(busy, "band")] == [[10] * 8, [90] * 6 + [20] * 2]


def test_a_nan_leads_to_the_rank_that_it_came_from(server, visit):
    first = MadeRun(server)
    second = MadeRun(server, first.id, worker=1)
    origin = Origin(source="unknown", value="nan", phase="backward")
    for worker, loss, said in (second, "nan", "Born here."), (first, 1, "It came from elsewhere."):
        worker.log({"loss": [1, loss, "nan"]})
        worker.diagnose({"code": "non_finite", "step": 1, "layer": "head", "message": said})
        worker.post(IncidentReport, step=1, trigger="gradients", message=said, origin=origin)
    for worker in first, second:
        worker.end(status="finished")

    page = visit(first.url, width=375)
    expect(page.locator(".finding-message")).to_have_text(
        ["The first non-finite value came from rank 1.", "Born here.", "It came from elsewhere."]
    )
    page.get_by_role("link", name="Open the incident").first.click()
    expect(page.locator("#incident .banner")).to_contain_text("Born here.")
    expect(page.locator("[data-tab=incident]")).to_be_in_viewport()
    page.get_by_role("link", name="Model", exact=True).click()
    expect(page.locator("#map").get_by_role("link")).to_have_text("worker 0")
