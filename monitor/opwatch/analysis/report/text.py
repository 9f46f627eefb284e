"""The verdict on one screen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opwatch.analysis.database import Row
from opwatch.analysis.report import samples, sweep, trained, wording
from opwatch.analysis.report.problems import gravest_first, is_meant
from opwatch.analysis.wording import aligned, counted, one_line, ranges

SHOWN = 5  # of each list
SHOWN_AFTER = 3  # of the warnings after the first failure


def render(verdict: Row) -> str:
    title = f"{one_line(verdict['run_dir'])} {wording.headline(verdict)}"
    sections = (
        [title, *_labelled(wording.facts(verdict))],
        _failure(verdict),
        _problems(verdict),
        _probably_meant(verdict),
        samples.lines(verdict["worst_samples"], SHOWN),
        _warnings(verdict),
        trained.lines(verdict["parameters"]),
        [*sweep.lines(verdict["sweeps"])] or _quantization(verdict["quantization"]),
        (f"note: {one_line(notice, 500)}" for notice in verdict["notices"][:SHOWN]),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _labelled(rows: Mapping[str, str]) -> list[str]:
    return [f"  {label:9}{one_line(text)}" for label, text in rows.items()]


def _failure(verdict: Row) -> Iterator[str]:
    if (failure := verdict["first_failure"]) is None:
        yield one_line(wording.trouble(verdict) or "No failure is on record.")
        return
    finding = failure["finding"]
    what = wording.finding_title(finding) if finding else failure["message"]
    yield f"First failure, at {wording.place(failure, verdict)}: {one_line(what)}"
    if finding:
        rows = wording.finding_facts(finding, verdict, 3)
        hops = [str(hop["op"]) for hop in finding["path"] or () if hop]
        if hops[1:]:
            rows["path"] = " > ".join([*hops[:3], "...", *hops[-2:]] if hops[6:] else hops)
        yield from _labelled({k: v for k, v in rows.items() if k not in ("first", "library")})
    elif failure["type"] == "loss" and not verdict["finding_count"]:
        yield "  The plugin nan_check names the op that a NaN or an infinity comes from."
    if later := verdict["later_failure"]:
        what = wording.finding_title(later["finding"]) if later["finding"] else later["message"]
        yield f"  Then, at {wording.place(later, verdict)}: {one_line(what)}"
    if others := verdict["finding_count"] - bool(finding):
        rest = [each for each in verdict["findings"] if not wording.is_first_failure(each, verdict)]
        steps = [each["step"] for each in rest if each["step"] is not None]
        yield f"  {counted(others, 'other finding')}, at step {ranges(steps)}"


def _problems(verdict: Row) -> Iterator[str]:
    shown = [each for each in gravest_first(verdict["problems"]) if not is_meant(each)][:SHOWN]
    if shown:
        others = verdict["problem_count"] - len(shown)
        yield f"Problems ({others:,} more are in the view `problems`)" if others else "Problems"
    for each in shown:
        head = f"{wording.problem_place(each, verdict)}: {each['message']}"
        yield f"  {one_line(head, 400)} [{one_line(each['kind'], 60)}]"
        for label, text in wording.problem_lines(each, verdict).items():
            yield f"    {label:9}{one_line(text, 400)}"


def _probably_meant(verdict: Row) -> Iterator[str]:
    if meant := [each for each in gravest_first(verdict["problems"]) if is_meant(each)]:
        yield "Probably meant" + f" ({SHOWN_AFTER} of {len(meant):,})" * bool(meant[SHOWN_AFTER:])
        yield from aligned(
            [
                ["", wording.problem_place(each, verdict), one_line(each["message"], 160)]
                for each in meant[:SHOWN_AFTER]
            ]
        )


def _warnings(verdict: Row) -> Iterator[str]:
    before = [warning for warning in verdict["warnings"] if warning["before_failure"]]
    after = [warning for warning in verdict["warnings"] if not warning["before_failure"]]
    title = "Warnings before it" if verdict["first_failure"] else "Warnings"
    yield from _latest(title, before, SHOWN, verdict)
    # A run that skips goes on long after its first failure, and may lose a plugin or a dump there.
    yield from _latest("Warnings after it", after, SHOWN_AFTER, verdict)


def _latest(title: str, warnings: list[Row], shown: int, verdict: Row) -> Iterator[str]:
    if warnings:
        earlier = sum(warning["count"] for warning in warnings[:-shown])
        yield f"{title} ({earlier:,} earlier ones are in --json)" if earlier else title
        cells = [wording.warning_cells(warning, verdict) for warning in warnings[-shown:]]
        yield from aligned([["", where, one_line(what, 160)] for where, what in cells])


def _quantization(layers: list[Row]) -> Iterator[str]:
    if layers:
        yield f"Quantization loses most in ({min(SHOWN, len(layers))} of {len(layers)})"
        rows = [
            [
                "",
                one_line(layer["name"], 80),
                one_line(wording.quant_format(layer)),
                f"SNR {layer['snr_db']:.1f} dB",
                f"{layer['clipped_fraction'] or 0:.2%} clipped",
                f"{layer['flushed_fraction'] or 0:.2%} flushed",
            ]
            for layer in layers[:SHOWN]
        ]
        yield from aligned(rows, right=(3, 4, 5))
