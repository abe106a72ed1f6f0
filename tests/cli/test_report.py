import csv
import math
import shutil
from pathlib import Path

import pytest
from cli_support import (
    STORED_RUN,
    curve,
    json_of,
    skip_line,
    spikeguard,
    write_exclusions,
    write_log,
)
from guarded_toy import Toy
from report_page import Page, start_browser


@pytest.fixture(scope="module")
def browser():
    with start_browser() as driver:
        yield driver


@pytest.fixture
def report(browser):
    def draw(log, *flags):
        spikeguard("report", log, "--out", "page.html", *flags)
        return Page(browser, "page.html")

    yield draw
    assert browser.get_log("browser") == []


def places(points):
    return [x for x, _ in points]


def test_the_page_shows_what_replay_and_tune_find(report):
    loss = curve(800, {200: 3, 500: math.nan})
    write_log("log.csv", loss, grad_norm=curve(800, {300: 20}, seed=1))
    write_exclusions("x.jsonl", skip_line(200), {"type": "exclude", "first": 600, "last": 649})
    page = report("log.csv", "--excluded", "x.jsonl")

    assert page.script("return performance.getEntriesByType('resource')") == []
    assert page.texts("#signals h3") == ["loss", "grad_norm"]
    traces, spike = page.traces(), json_of("replay", "log.csv")["events"][0]
    assert dict(traces["value"]) == pytest.approx({i: v for i, v in enumerate(loss) if i != 500})
    for name in ("expected", "limit"):
        assert dict(traces[name])[200] == pytest.approx(spike[name])
    assert traces["spike"] == [(200, loss[200])]
    assert places(traces["non finite"]) == [500]
    assert places(page.traces(1)["spike"]) == [300]
    assert set(places(traces["excluded"])) == {199.5, 200.5, 599.5, 649.5, None}
    assert page.texts("#incidents tbody td:nth-child(2)") == ["200", "300", "500"]
    assert "51 batches are excluded" in page.texts("#exclusions p")[0]
    assert len(page.find("#tuning .main-svg .scatterlayer .trace")) == 2 * (7 + 2)
    assert page.texts("#tuning td").count("<- chosen") == 2


def test_hover_zoom_and_the_switches(report):
    loss = curve(1000, {400: 1000})
    page = report(write_log("log.csv", loss, grad_norm=curve(1000, seed=1)), "--no-tuning")
    assert not page.find("#tuning")[0].is_displayed()
    details = page.hover(400, loss[400])
    assert all(part in details for part in ("step 400: spike", "limit 3.", "action: skip"))

    whole = page.axis("xaxis")["range"]
    page.mouse_at(600, 500).click_and_hold().move_by_offset(50, 0).move_by_offset(50, 0).perform()
    page.mouse_at(800, 500).release().perform()
    page.wait(lambda: page.axis("xaxis", 1)["range"] == pytest.approx([600, 800], abs=5))
    assert page.axis("yaxis")["range"][1] < 5

    page.find("#reset")[0].click()
    assert page.axis("xaxis")["range"] == whole
    page.find("#log-scale")[0].click()
    assert page.axis("yaxis")["type"] == "log"
    assert 3 < page.axis("yaxis")["range"][1] < 3.5
    page.find("#fit-ordinary")[0].click()
    assert page.axis("yaxis")["range"][1] < 1

    page.find("#incidents tbody")[0].click()
    assert page.axis("xaxis", 1)["range"] == pytest.approx([370, 430], abs=2)


def test_a_million_steps_draw_few_points_and_drop_no_spike(report):
    loss = curve(1000, noise=0.02) * 1000
    # The last is too small for an event, and must be drawn all the same.
    peaks = {123_457: 9.0, 999_999: 7.0, 500_001: 1.0, 777_777: 3.11}
    for step, value in peaks.items():
        loss[step] = value
    page = report(write_log("log.csv", loss))
    assert "only thresholds" in page.texts("#tuning .note")[-1]
    traces = page.traces()
    assert max(map(len, traces.values())) <= 2000
    assert {step: dict(traces["value"])[step] for step in peaks} == pytest.approx(peaks)
    assert places(traces["spike"]) == [123_457, 999_999]
    page.find("#incidents tbody")[0].click()
    assert set(places(page.traces()["value"])) >= set(range(123_430, 123_485))


def test_thousands_of_incidents_are_marked_and_listed_in_parts(report):
    write_log("log.csv", curve(60_000, dict.fromkeys(range(100, 60_000, 20), math.inf)))
    page = report("log.csv", "--no-tuning")
    assert 900 < len(page.traces()["non finite"]) <= 1000
    assert len(page.find("#incidents tbody")) == 50
    page.find("#incidents button")[0].click()
    assert len(page.find("#incidents tbody")) == 200


def test_names_stay_text(report):
    markup = "</script><!--<img src=x onerror='document.title=1'><a href='x'>&amp; {{plotly}}"
    log = write_log("<b>log.csv", curve(200), **{markup: curve(200, {100: 5})})
    write_exclusions(
        "x.jsonl",
        skip_line(5, host=markup, origin=markup),
        {"type": "exclude", "first": 50, "last": 50, "note": markup},
    )
    page = report(log, "--signal", markup, "--excluded", "x.jsonl")
    assert page.browser.title.startswith("<b>log.csv")
    for selector in ("#signals h3", "#incidents td", "#exclusions td", "#tuning h3"):
        assert markup in page.texts(selector)
    low, high = page.axis("yaxis")["range"]
    assert page.hover(50, low + 0.025 * (high - low)) == f"excluded 50: {markup}"
    assert page.find("img, a, b") == []


def test_direction_marks_and_control_characters_are_spelt_out(report):
    name = "a\u202eb\x9bc"
    log = write_log(f"{name}.csv", curve(200), **{name: curve(200, {100: 5})})
    write_exclusions("x.jsonl", skip_line(5, host=name, origin=name, signal=name))
    page = report(log, "--signal", name, "--excluded", "x.jsonl")
    text = page.browser.title + page.script("return document.querySelector('main').textContent")
    assert r"a\xe2\x80\xaeb\xc2\x9bc" in page.texts("#signals h3")
    assert not {"\u202e", "\x9b"} & set(text + page.texts("h1")[0])


def test_batches_that_were_taken_back_are_not_marked(report):
    write_log("log.csv", curve(300))
    spikeguard("exclude", "x.jsonl", "50", "100-199")
    spikeguard("include", "x.jsonl", "0-119", "150-159", "--note", "<b>mended")
    page = report("log.csv", "--excluded", "x.jsonl", "--no-tuning")
    assert set(places(page.traces()["excluded"])) == {119.5, 149.5, 159.5, 199.5, None}
    assert "<b>mended" in page.texts("#exclusions td")


def test_a_restart_is_drawn_after_the_steps_that_it_repeats(report):
    write_log("log.csv", curve(300, {250: 3}), [*range(200), *range(100, 200)])
    spikeguard("exclude", "x.jsonl", "150")
    page = report("log.csv", "--excluded", "x.jsonl", "--no-tuning")
    traces = page.traces()
    assert places(traces["restart"])[0] == 199.5
    assert places(traces["exclusion"]) == [150, 250]
    assert "step 150: spike" in page.hover(*traces["spike"][0])


def test_a_runs_folder_brings_its_exclusions_along(report):
    shutil.copytree(STORED_RUN, "run")
    page = report("run")
    assert page.axis("xaxis")["title"]["text"] == "batch"
    assert 17 in places(page.traces()["exclusion"])
    assert any("rolled back" in hint for hint in page.texts("#incidents .hint"))
    assert any("from batch 45 to batch 35" in text for text in page.texts("#story .episode"))
    assert "damaged shard" in page.texts("#exclusions td")


def test_values_beyond_single_precision_keep_their_shape(report):
    loss, norms = curve(100, level=1e9), [value * 1e200 for value in curve(100)]
    steps = range(2**40, 2**40 + 100)
    page = report(write_log("log.csv", loss, steps, grad_norm=norms), "--no-tuning")
    assert page.traces(0)["value"] == list(zip(steps, loss, strict=True))
    assert page.traces(1)["value"] == list(zip(steps, norms, strict=True))


@pytest.mark.parametrize("loss", [[2.5], [math.nan] * 30, [0.0] * 30, curve(30, level=-5)])
def test_a_log_with_little_to_draw_still_gives_a_page(report, loss):
    page = report(write_log("log.csv", loss))
    page.find("#log-scale")[0].click()
    assert page.texts("#summary")[0].startswith(f"{len(loss)} step")
    assert page.texts("#tuning .note")


def logged(file, column):
    with open(file, newline="") as rows:
        return {
            int(row["batch"]): float(row[column]) for row in csv.DictReader(rows) if row[column]
        }


def test_a_saved_run_is_told_and_drawn_with_what_it_abandoned(report, browser):
    Toy(rate_from={100: 40}, broken={50: math.nan}).train(recover=True)
    page, told = report("run", "--no-tuning"), json_of("inspect", "run")["story"]
    assert told["text"].startswith(page.texts("#opening")[0])
    assert page.texts("#story .episode") == [each["text"] for each in told["incidents"]]
    assert page.texts("#next code") == [step["command"] for step in told["next_steps"]]
    assert page.texts("#signals h3") == ["loss", "learning rate", "probe", "grad_norm"]

    kept, abandoned = "run/metrics.csv", "run/earlier/abandoned-1.csv"
    loss, rates, probe = map(page.traces, range(3))
    assert dict(loss["value"]) == pytest.approx(logged(kept, "loss"))
    assert dict(loss["abandoned"]) == pytest.approx(logged(abandoned, "loss"))
    assert places(loss["dropped samples"]) == [50]
    first, last = min(places(loss["abandoned"])), max(places(loss["abandoned"]))
    assert dict(rates["cap"]) == pytest.approx(dict.fromkeys(range(first, 260), 0.02))
    for name, rate in {"schedule": 0.8, "abandoned": 0.8, "applied": 0.02}.items():
        assert dict(rates[name])[last - 1] == pytest.approx(rate)
    assert dict(probe["abandoned weights"]) == pytest.approx(logged(abandoned, "probe_loss"))
    assert (last, pytest.approx(logged(abandoned, "probe_older_loss")[last])) in probe[
        "older weights"
    ]

    page.find("#story button")[1].click()
    low, high = page.axis("xaxis", 2)["range"]
    assert 0 < low < first < last < high < 200

    assert page.texts("#samples td")[0] == "403"
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(Path.cwd())}
    )
    page.find("#samples a")[0].click()
    saved = Path("dropped_samples.csv")
    page.wait(lambda: saved.exists() and saved.stat().st_size > 0)
    assert saved.read_text() == spikeguard("inspect", "run", "--samples").stdout


def test_a_return_in_place_moves_its_batches_out_of_the_kept_curve(report):
    Toy(rate_from={100: 40}, is_stream=True).train(recover=True)
    traces = report("run", "--no-tuning").traces()
    assert places(traces["abandoned"]) == json_of("inspect", "run")["batches"]
    assert sorted(places(traces["abandoned"]) + places(traces["value"])) == list(range(260))


def test_a_run_that_gave_up_at_its_start_has_only_abandoned_batches(report):
    Toy(rate_from={0: -50}).train(recover=True, recovery={"max_attempts": 1})
    page = report("run")
    assert page.texts("#opening")[0].startswith("The guard stopped the run")
    assert "abandoned" in page.traces()


def test_a_rate_of_0_gets_an_axis_that_shows_it(report):
    Toy(rate_from={100: 40, 200: 0}).train(recover=True)
    page = report("run", "--no-tuning")
    assert page.axis("yaxis", 1)["type"] == "linear"
    assert page.traces(1)["applied"][-1] == (259, 0)


def test_the_ranks_at_fault_have_a_table(report):
    write_exclusions("x.jsonl", skip_line(5, 3, "a"), skip_line(9, 3, "a"))
    page = report(write_log("log.csv", curve(100)), "--excluded", "x.jsonl", "--no-tuning")
    assert page.texts("#ranks td") == ["3", "a", "2", "0", "loss spike", "5, 9"]


def test_another_programs_log_has_a_story_too(report):
    page = report(write_log("log.csv", curve(300, {100: 9}) + [math.nan] * 5), "--no-tuning")
    assert "was never finite from step 300 on" in page.texts("#opening")[0]
    assert "would have skipped 1 batch" in page.texts("#story .episode")[0]
    assert "A log alone cannot tell" in page.texts("#story > p")[-1]


def test_a_million_batches_with_many_returns_draw_few_points(report):
    def write(path, batches, level):
        noise = curve(1000, level=level, noise=0.02)
        rows = (f"{batch},{batch + 1},{noise[batch % 1000]},,\n" for batch in batches)
        path.write_text("batch,step,loss,events,spikeguard_format\n" + next(rows)[:-1] + "1\n")
        with path.open("a") as file:
            file.writelines(rows)

    Path("run/earlier").mkdir(parents=True)
    write(Path("run/metrics.csv"), range(1_000_000), 3)
    starts = range(10_000, 1_000_000, 10_000)
    for number, start in enumerate(starts, 1):
        write(Path(f"run/earlier/abandoned-{number}.csv"), range(start, start + 1001), 3.01)
    line = {"type": "return", "cause": "state", "reason": "drift", "signal": "loss", "value": 3}
    write_exclusions(
        "run/excluded_batches.jsonl", *(line | {"batch": s + 1000, "to_batch": s} for s in starts)
    )
    page = report("run", "--no-tuning")
    traces = page.traces()
    assert max(map(len, traces.values())) <= 2000
    assert places(traces["drift"]) == [start + 1000 for start in starts]
    assert places(traces["abandoned"]).count(None) == len(starts) - 1
    assert len(page.find("#story li")) == 8
