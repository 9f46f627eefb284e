"""The page, in Chromium."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.live_runs import served
from helpers.recorded_runs import HOSTILE, line, record, step_line, train, write_run
from helpers.support import ROOT, read_events
from helpers.webhooks import wait_for, webhook
from opwatch.analysis.report import layers, lines, page, series, verdict

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None and not os.environ.get("OPWATCH_NEEDS_BROWSER"):
        pytest.skip("needs Chromium or Chrome on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens an address. No error, dialog or request for another site may come while it is open."""
    contexts, trouble = [], []

    def visit(address, **options):
        contexts.append(browser.new_context(offline=address.startswith("file"), **options))
        tab = contexts[-1].new_page()
        tab.set_default_timeout(120_000)
        tab.on("pageerror", trouble.append)
        tab.on("dialog", trouble.append)
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        own = (address, "blob:", "data:")
        tab.on("request", lambda asked: asked.url.startswith(own) or trouble.append(asked.url))
        tab.goto(address)
        tab.wait_for_selector("body[data-drawn]")
        return tab

    yield visit
    for context in contexts:
        context.close()
    assert trouble == []


@pytest.fixture
def show(visit, cli):
    def show(run_dir, **options):
        status, _, err = cli("report", run_dir, "--html", "page.html")
        assert status == 0, err
        return visit(Path("page.html").absolute().as_uri(), **options)

    return show


def traces(tab, chart):
    return tab.evaluate(f"document.getElementById('{chart}-chart').data")


def named(tab, chart="timeline"):
    return {trace["name"]: trace for trace in traces(tab, chart)}


def ranges(tab):
    """The first and last step of each chart that has steps on its x axis."""
    each = "charts => charts.map((chart) => chart.layout.xaxis.range)"
    return {(low + 0.5, high - 0.5) for low, high in tab.eval_on_selector_all(".by-step", each)}


def drag(tab, chart, start, stop):
    """Across these shares of its width."""
    plot = tab.locator(f"#{chart}-chart .nsewdrag").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    tab.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    tab.mouse.down()
    tab.mouse.move(box["x"] + stop * box["width"], box["y"] + box["height"] / 2, steps=3)
    tab.mouse.up()


def sections(tab):
    return [section.get_attribute("id") for section in tab.locator("section").all()]


def test_the_page_of_a_failed_run(show, failed_run, ask):
    tab = show(failed_run)
    every = ["timeline", "findings", "warnings", "layers", "histograms", "quantization", "balance"]
    assert sections(tab) == every
    assert "step 8 on rank 1" in tab.inner_text("#verdict")
    assert "Samples: =</script><b>x</b>" in tab.inner_text("#verdict")
    assert "recorded_runs.py:" in tab.inner_text("#findings table")
    marks = {trace["name"]: trace["x"] for trace in traces(tab, "timeline")}
    assert (marks["finding"], marks["warning"][0], marks["rank 1"]) == ([8], 6, [*range(8)])
    assert traces(tab, "load")[1]["y"] == [4, 4]
    assert traces(tab, "quantization")[0]["hovertext"][0].startswith("param:head.weight (int3)")

    assert tab.locator("img").count() == 0
    for place in "#findings", "#layers-chart", "#quantization-chart":
        assert ("<b>x</b>" if place == "#findings" else "=alert(1)>") in tab.text_content(place)

    tab.select_option("#statistic", "l2")
    tab.select_option("#colouring", "linear")
    tab.select_option("#kind", "param")
    tab.fill("#name-filter", "HEAD.w")
    query = "SELECT l2 FROM stats WHERE name = 'param:head.weight' AND rank = 0 ORDER BY step"
    expected = [l2 for (l2,) in ask(failed_run, query)]
    assert traces(tab, "layers")[0]["z"][0][:8] == pytest.approx(expected, rel=1e-3)
    tab.click("#layers-chart .nsewdrag", force=True)
    tab.wait_for_function("() => tensor.selectedOptions[0].text === 'param:head.weight'")
    assert sum(traces(tab, "histogram")[0]["y"]) == 8


def test_only_sections_with_data(show):
    assert sections(show(train("plain", {}))) == ["timeline"]
    assert sections(show(train("stats", {"tensor_stats": {}}))) == ["timeline", "layers"]


def test_thinning_hides_no_spike(show, monkeypatch):
    monkeypatch.setattr(series, "STRETCHES", 40)
    monkeypatch.setattr(lines, "NEAR", 0)
    for name, value in {"CELLS": 30, "HISTOGRAMS": 12, "MOST_TENSORS": 3, "NEAR": 1}.items():
        monkeypatch.setattr(layers, name, value)
    losses = {(777, 9): 50.0, (333, 4): 0.01}
    events = [step_line(s, losses.get((s, r), 1.0), rank=r) for s in range(900) for r in range(10)]
    sizes = {(411, 4): 64.0, (13, 4): 1 / 64, (5, 5): 8.0}
    events += [record(s, t, sizes.get((s, t), 1.0)) for s in range(900) for t in range(6)]
    tab = show(write_run("run", [*events, record(899, 2, num_nan=1, rank=3)]))

    highest, lowest, *_ = traces(tab, "timeline")
    assert len(highest["x"]) <= 42
    assert highest["x"][highest["y"].index(50)] == 777
    assert lowest["x"][lowest["y"].index(0.01)] == 333
    assert "3 of 6 tensors" in tab.inner_text("#layers")
    tab.select_option("#colouring", "linear")
    values, broken = traces(tab, "layers")
    assert values["z"][1] == [1 / 64, 1, 1, 64, 1, 1, 1]
    assert broken["z"][0] == [None] * 6 + [1]
    tab.select_option("#tensor", label="t4")
    tab.fill("#record", "1")
    assert tab.inner_text("#record-label").startswith("411 ")


def test_a_page_over_the_limit_loses_detail(cli, monkeypatch):
    events = [line("nonfinite", s, level="error", note=HOSTILE * 20) for s in range(300)]
    write_run("run", events)
    cli("report", "run", "--html", "full.html")
    monkeypatch.setattr(page, "MOST_BYTES", Path("full.html").stat().st_size - 100_000)
    cli("report", "run", "--html", "less.html")
    assert Path("less.html").stat().st_size < page.MOST_BYTES
    assert " of 300." in Path("less.html").read_text()


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """20,000 steps, with a NaN at step 12,345."""
    events = [step_line(s, "nan" if s == 12_345 else 2 + math.sin(s)) for s in range(20_000)]
    events += [record(s, 0, 1 + s % 7) for s in range(20_000)]
    events += [record(s, 1, 1 + s % 5, name="module:h.1.mlp") for s in range(0, 20_000, 5)]
    events += [record(19_999, 2, name="grad:h.1.mlp.fc[0]", kind="grad")]
    return write_run(tmp_path_factory.mktemp("long"), events)


def test_one_range_of_steps_for_all_charts(show, long_run):
    tab = show(long_run)
    assert ranges(tab) == {(0, 19_999)}
    for chart in "timeline", "layers":
        ((first, last),) = ranges(tab)
        drag(tab, chart, 0.25, 0.75)
        tab.wait_for_function(f"() => document.getElementById('from').valueAsNumber > {first}")
        (zoomed,) = ranges(tab)
        quarter = (last - first) / 4
        assert zoomed == pytest.approx((first + quarter, last - quarter), abs=quarter / 20)
    tab.check("#timeline-log")
    tab.select_option("#statistic", "l2")
    tab.select_option("#colouring", "log")
    tab.select_option("#tensor", "module:h.1.mlp")
    tab.fill("#name-filter", "mlp")
    assert ranges(tab) == {zoomed}

    tab.focus("#layers-chart")
    for key, shown in {
        "End": (19_980, 19_999),
        "ArrowLeft": (19_970, 19_989),
        "-": (19_960, 19_999),
        "+": (19_970, 19_989),
        "ArrowRight": (19_980, 19_999),
        "Home": (0, 19_999),
    }.items():
        tab.keyboard.press(key)
        assert ranges(tab) == {shown}, key
    for field, step in ("#from", "500"), ("#to", "900"):
        tab.fill(field, step)
        tab.press(field, "Enter")
    assert ranges(tab) == {(500, 900)}
    tab.locator("#timeline-chart .nsewdrag").first.dblclick(force=True, delay=20)
    tab.wait_for_function("() => document.getElementById('from').value === '0'")


def test_each_step_is_shown_near_a_failure_and_at_the_end(show, long_run, monkeypatch):
    monkeypatch.setattr(series, "STRETCHES", 100)
    tab = show(long_run)
    for button, shown in ("last 20", range(19_980, 20_000)), ("failure", range(12_326, 12_351)):
        tab.get_by_role("button", name=button).click()
        loss = traces(tab, "timeline")[0]
        assert loss["x"] == [*shown]
        for chart in "layers", "history":
            assert traces(tab, chart)[0]["x"] == [step - 0.5 for step in (*shown, shown.stop)]
        for chart in "timeline", "layers", "history":
            ticks = tab.locator(f"#{chart}-chart .xtick text").all_text_contents()
            assert set() < {*ticks} - {""} <= {f"{step:,}" for step in shown}
    assert [step for step, y in zip(shown, loss["y"], strict=True) if y is None] == [12_345]
    assert tab.locator("#timeline-chart .subplot.xy .js-line").count() == 2  # with a gap between

    tab.select_option("#tensor", "t0")
    tab.fill("#record", "6")
    for tensor, step in ("t0", 12_332), ("module:h.1.mlp", 12_330), ("t0", 12_332):
        tab.select_option("#tensor", tensor)
        assert tab.inner_text("#record-label").startswith(f"{step} ")


def test_the_name_filter(show):
    names = ["module:h.1.mlp", "module:h.2.mlp", "grad:h.12.mlp.fc[0]", "param:head"]
    tab = show(write_run("run", [record(0, at, name=name) for at, name in enumerate(names)]))
    for typed, passing in {
        "MLP": [0, 1, 2],
        "*.mlp": [0, 1],
        "h.?.*": [0, 1],
        "module:h.[!1].mlp": [1],
        "fc[0]": [2],
        "grad:*": [2],
    }.items():
        tab.fill("#name-filter", typed)
        shown = [row[0].partition("<br>")[0] for row in traces(tab, "layers")[0]["text"]]
        assert shown == [names[at] for at in passing], typed
    for typed in "h.3.*", "[z-a](":
        tab.fill("#name-filter", typed)
        assert tab.inner_text("#layers-message") == f"No tensor matches “{typed}”."
        assert tab.is_hidden("#layers-chart")
    tab.fill("#name-filter", "")
    assert (tab.is_visible("#layers-chart"), tab.is_visible("#layers-message")) == (True, False)


def test_the_gravest_findings_come_first(show, monkeypatch):
    monkeypatch.setattr(verdict, "MOST_LISTED", 20)
    monkeypatch.setattr(page, "MOST_FINDINGS", 10)
    events = [line("nonfinite", s, level="warning", action="warn") for s in range(30)]
    events += [
        line("nonfinite", s, level="error", action="skip", samples=[s]) for s in range(30, 60)
    ]
    events += [line("nonfinite", 60, level="error", action="raise")]
    tab = show(write_run("run", events))
    assert "Samples: 30" in tab.inner_text("#verdict")
    titles = tab.locator("#findings summary b").all_text_contents()
    assert [int(title.split()[1]) for title in titles] == [30, 60, *range(31, 39)]


def test_a_resumed_run_shows_each_attempts_own_data(show):
    events = [step_line(s, 9.0 if s > 110 else 2.0) for s in range(125)]
    events += [record(s, 0, num_nan=int(s == 125)) for s in range(126)]
    events += [line("nonfinite", 125, level="error", action="raise"), line("end", 125, error="NaN")]
    events += [step_line(s, 1.0, attempt=1) for s in range(100, 150)]
    events += [record(s, 0, attempt=1) for s in range(100, 150)]
    tab = show(write_run("run", events))
    assert "Attempt 1 resumed at step 100, and has no failure" in tab.inner_text("#verdict")
    drawn = named(tab)
    assert (drawn["resumed"]["x"], "finding" in drawn) == ([100], False)
    assert traces(tab, "timeline")[0]["y"] == [2] * 100 + [1] * 50
    assert drawn["before a resume"]["x"] == [*range(100, 125)]
    assert not any(traces(tab, "layers")[1]["z"][0])

    tab.select_option("#attempt", label="attempt 0 alone")
    assert named(tab)["finding"]["x"] == [125]
    assert traces(tab, "timeline")[0]["y"] == [2] * 111 + [9] * 14
    assert traces(tab, "layers")[1]["z"][0][-2:] == [None, 1]


def test_a_killed_run_is_not_called_healthy(show):
    tab = show(write_run("run", [step_line(s) for s in range(42)]))
    assert tab.get_attribute("#verdict", "class") == "neutral"
    assert "Its last step is 41" in tab.inner_text("#verdict")
    assert "No failure" not in tab.inner_text("#verdict")


def test_a_phone(show, failed_run):
    tab = show(failed_run, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    widths = "all => all.map((each) => each.getBoundingClientRect().width)"
    assert min(tab.eval_on_selector_all(".nsewdrag", widths)) > 200
    assert (
        min(tab.eval_on_selector_all("#findings td:last-child, #warnings td:last-child", widths))
        > 300
    )

    chart = tab.locator("#timeline-chart .nsewdrag").first
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    before, box, scrolled = ranges(tab), chart.bounding_box(), tab.evaluate("scrollY")
    touch = tab.context.new_cdp_session(tab)
    x, y = box["x"] + 200, box["y"] + 100
    assert y < 800
    for at, kind in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [{"x": x - 15 * at, "y": y - 40 * at}] * (kind != "touchEnd")
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    tab.wait_for_function(f"() => scrollY > {scrolled} + 100")
    assert ranges(tab) == before


def test_the_dark_theme(show):
    def brightness(selector, style):
        colour = tab.eval_on_selector(selector, f"it => getComputedStyle(it).{style}")
        return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3

    tab = show(write_run("run", [step_line(0), step_line(1)]), color_scheme="dark")
    papers = [("body", "backgroundColor"), (".main-svg", "backgroundColor")]
    inks = [("h1", "color"), (".xtick text", "fill")]
    assert max(brightness(*each) for each in papers) < 50 < 200 < min(brightness(*i) for i in inks)
    tab.emulate_media(color_scheme="light")
    tab.wait_for_function(
        "() => document.querySelector('.by-step').layout.paper_bgcolor === '#fff'"
    )
    assert max(brightness(*each) for each in inks) < 50 < 200 < min(brightness(*p) for p in papers)


def test_a_served_page_grows_and_keeps_what_the_reader_chose(visit):
    harmless = [line("nonfinite", step, level="warning") for step in (3, 4)]
    write_run("run", [*map(step_line, range(100)), *harmless])
    with served("run") as server:
        tab = visit(server.url)
        assert sections(tab) == ["timeline", "findings", "warnings"]
        drag(tab, "timeline", 0.2, 0.6)
        tab.wait_for_function("() => document.getElementById('from').valueAsNumber > 0")
        tab.check("#timeline-log")
        tab.locator("#findings summary").last.click()
        (zoomed,) = ranges(tab)

        problem = {
            "kind": "bad_sample",
            "message": HOSTILE,
            "advice": "Drop it.",
            "samples": ["s7"],
        }
        events = [*map(step_line, range(100, 150)), *(record(step, 0) for step in range(150))]
        events += [line("problem", 120, level="warning", plugin="p", **problem)]
        write_run("run", [*events, line("nonfinite", 130, level="warning")])
        tab.wait_for_selector("#histogram-chart .main-svg")
        assert sections(tab)[2:] == ["problems", "warnings", "layers", "histograms"]
        assert (ranges(tab), tab.is_checked("#timeline-log")) == ({zoomed}, True)
        assert tab.eval_on_selector_all("details", "all => all.map((it) => it.open)") == [1, 1, 0]
        assert "Its last step is 149" in tab.inner_text("#verdict")
        for words in "<b>x</b>", "advice: Drop it.", "samples: s7":
            assert words in tab.inner_text("#problems")
        tab.get_by_role("button", name="all").click()
        assert ranges(tab) == {(0, 149)}
        tab.close()


def test_from_an_alert_to_layer_statistics_without_a_restart(visit, cli):
    Path("watch.yaml").write_text(
        "{run_dir: run, sample_id: id, sample_content: text, plugins: {spike_check: , notify: }}"
    )
    script = ROOT / "tests/live/unchanged_job.py"
    command = [sys.executable, "-m", "opwatch", "run", "-c", "watch.yaml", script]
    with webhook() as hook, subprocess.Popen(command) as job:
        try:
            wait_for(lambda: hook.bodies or job.poll() is not None, 200)
            [alert] = hook.bodies[0]["alerts"]
            assert (alert["kind"], alert["step"]) == ("bad_sample", 125)
            assert alert["samples"] == ["doc-2000"]
            assert "private" not in str(hook.bodies)
            with served("run") as server:
                tab = visit(server.url)
                assert "doc-2000" in tab.inner_text("#verdict")
                assert "layers" not in sections(tab)
                status, said, err = cli("set", "run", "plugins.tensor_stats.select=[module:*]")
                assert (status, "tensor_stats is added from step" in said) == (0, True), err
                tab.wait_for_selector("#layers-chart .main-svg")
                assert "module:1" in tab.inner_text("#layers-chart")
                assert "still running" in tab.inner_text("h1")
                tab.close()
        finally:
            Path("done").touch()
    assert job.returncode == 0
    [changed] = read_events("run", "config_changed")
    assert read_events("run", "tensor_stats")[0]["step"] == changed["step"]
