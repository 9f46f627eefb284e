"""The page, in Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from opwatch.analysis.report import layers, page, series
from recorded_runs import HOSTILE, line, step_line, train, write_run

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
def show(browser, cli):
    """Opens a run's page offline. No error, dialog or request may come while it is open."""
    context, trouble = browser.new_context(offline=True), []

    def show(run_dir):
        status, _, err = cli("report", run_dir, "--html", "page.html")
        assert status == 0, err
        tab = context.new_page()
        tab.on("pageerror", trouble.append)
        tab.on("dialog", trouble.append)
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("request", lambda asked: asked.url.startswith("http") and trouble.append(asked.url))
        tab.goto(Path("page.html").absolute().as_uri())
        tab.wait_for_selector("body[data-drawn]", timeout=120_000)
        return tab

    yield show
    context.close()
    assert trouble == []


def traces(tab, chart):
    return tab.evaluate(f"document.getElementById('{chart}-chart').data")


def sections(tab):
    return [section.get_attribute("id") for section in tab.locator("section").all()]


def test_the_page_of_a_failed_run(show, failed_run, ask):
    tab = show(failed_run)
    every = ["timeline", "findings", "warnings", "layers", "histograms", "quantization", "balance"]
    assert sections(tab) == every
    assert "step 8 on rank 1" in tab.inner_text("#verdict")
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
    tab.fill("#name-filter", "no such name")
    tab.check("#timeline-log")


def test_only_sections_with_data(show):
    assert sections(show(train("plain", {}))) == ["timeline"]
    assert sections(show(train("stats", {"tensor_stats": {}}))) == ["timeline", "layers"]


def record(step, tensor, size=1.0, **fields):
    values = {"min": -size, "max": size, "mean": 0, "std": size, "l2": size, "numel": 9}
    values |= {"num_nan": 0, "num_inf": 0, "histogram_start": int(size), "histogram": [9]}
    place = {"name": f"t{tensor}", "kind": "module", "position": tensor, "training": True}
    return line("tensor_stats", step, plugin="s", **place, **values | fields)


def test_thinning_hides_no_spike(show, monkeypatch):
    monkeypatch.setattr(series, "STRETCHES", 20)
    for name, value in {"CELLS": 30, "HISTOGRAMS": 12, "MOST_TENSORS": 3}.items():
        monkeypatch.setattr(layers, name, value)
    losses = {(777, 9): 50.0, (333, 4): 0.01}
    events = [step_line(s, losses.get((s, r), 1.0), rank=r) for s in range(900) for r in range(10)]
    sizes = {(411, 4): 64.0, (13, 4): 1 / 64, (5, 5): 8.0}
    events += [record(s, t, sizes.get((s, t), 1.0)) for s in range(900) for t in range(6)]
    tab = show(write_run("run", [*events, record(899, 2, num_nan=1, rank=3)]))

    highest, lowest, *_ = traces(tab, "timeline")
    assert len(highest["x"]) <= 40
    assert highest["x"][highest["y"].index(50)] == 777
    assert lowest["x"][lowest["y"].index(0.01)] == 333
    assert "3 of 6 tensors" in tab.inner_text("#layers")
    tab.select_option("#colouring", "linear")
    values, broken = traces(tab, "layers")
    assert values["z"][1] == [1 / 64, 1, 1, 1, 64, 1, 1, 1, 1, 1]
    assert broken["z"][0] == [None] * 9 + [1]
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
