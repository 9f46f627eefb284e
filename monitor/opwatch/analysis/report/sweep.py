"""Ranks the tensors of fake_quant's sweep, and spends a budget of bits on them."""

from __future__ import annotations

import glob
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from opwatch.analysis.database import Database, Row
from opwatch.analysis.report import wording
from opwatch.analysis.wording import aligned, counted, one_line
from opwatch.errors import OpwatchError

SHOWN = 10
UNQUANTIZED_BITS = 16
INTEGER_WIDTHS = (4, 8)  # those that inference kernels have
_MEASURES = {"kl": "KL divergence", "output_error": "the output's relative squared error"}


class Choice(NamedTuple):
    """One precision for a tensor."""

    bits: int
    noise: float  # as a share of the noise under the rule that was swept
    rule: dict[str, Any]


def summarize(database: Database, bits: float | None) -> list[Row]:
    """The latest sweep of each plugin, as a mean over its ranks. `bits` is the budget, if any."""
    ends = database.rows(
        """SELECT plugin, max(attempt) AS attempt, arg_max(data::TEXT, (attempt, timestamp)) AS data
        FROM notable WHERE event = 'quant_sweep_end' AND json_type(data, 'rules') = 'ARRAY'
        GROUP BY plugin ORDER BY plugin"""
    )
    sweeps = [sweep for end in ends if (sweep := _summary(database, end, bits))["tensors"]]
    if bits is not None and not sweeps:
        raise OpwatchError("--bits needs a run with a sweep: set sweep: true under fake_quant")
    return sweeps


def _summary(database: Database, end: Row, bits: float | None) -> Row:
    def number(field: str, kind: str = "DOUBLE") -> str:
        return f"try_cast(data->>'{field}' AS {kind})"

    means = (f"avg({number(f)}) AS {f}" for f in ("kl", "output_error", "loss_change", "snr_db"))
    tensors = database.rows(
        f"""FROM (SELECT data->>'name' AS name, max({number("rule", "INT")}) AS rule,
            max(data->>'format') AS format, max({number("bits", "INT")}) AS bits,
            max({number("elements", "BIGINT")}) AS elements, {", ".join(means)}
        FROM notable WHERE event = 'quant_sweep' AND plugin = ? AND attempt = ? GROUP BY 1)
        WHERE COLUMNS(* EXCLUDE (kl, loss_change)) IS NOT NULL""",
        end["plugin"],
        end["attempt"],
    )
    data = json.loads(end["data"])
    measure = "kl" if all(each["kl"] is not None for each in tensors) else "output_error"
    tensors.sort(key=lambda each: (-each[measure], each["name"]))
    return {
        "plugin": end["plugin"],
        "batches": data["batches"],
        "loss": data["loss"],
        "ranked_by": measure,
        "tensors": tensors,
        "budget": None if bits is None else _budget(tensors, measure, data["rules"], bits),
    }


def _budget(tensors: list[Row], measure: str, rules: list[Row], bits: float) -> Row:
    """Weights are what a model's size is made of. Activations share the budget only without any."""
    tensors = [each for each in tensors if each["name"].startswith("param:")] or tensors
    sizes, harms = ([each[key] for each in tensors] for key in ("elements", measure))
    ladders = [_ladder(each, rules[each["rule"]]) for each in tensors]
    chosen = spend(bits, sizes, harms, ladders)
    widened = [
        {"select": _selector(tensor["name"]), **choice.rule}
        for tensor, choice in zip(tensors, chosen, strict=True)
        if choice.bits > tensor["bits"]
    ]
    spent = sum(size * choice.bits for size, choice in zip(sizes, chosen, strict=True))
    return {
        "bits": bits,
        "average_bits": spent / sum(sizes),
        "widened": len(widened),
        "rules": [*widened, *rules],
    }


def spend(
    bits: float, sizes: Sequence[int], harms: Sequence[float], ladders: Sequence[Sequence[Choice]]
) -> list[Choice]:
    """Climb first where a bit removes most harm, taking harms to add up and to follow the noise."""
    least = sum(size * ladder[0].bits for size, ladder in zip(sizes, ladders, strict=True))
    left = bits * sum(sizes) - least
    if not 0 <= left < math.inf:
        raise OpwatchError(
            f"--bits must be a number of at least {math.ceil(100 * least / sum(sizes)) / 100:g}, "
            "which the swept rules take. For a smaller budget, sweep with fewer bits"
        )
    moves = []
    for at, (size, harm, ladder) in enumerate(zip(sizes, harms, ladders, strict=True)):
        for rung in range(1, len(ladder) if harm > 0 else 0):
            low, high = ladder[rung - 1], ladder[rung]
            cost = size * (high.bits - low.bits)
            moves.append((-harm * (low.noise - high.noise) / cost, rung, at, cost))
    reached = [0] * len(sizes)
    for _, rung, at, cost in sorted(moves):
        if cost <= left and reached[at] == rung - 1:
            reached[at], left = rung, left - cost
    return [ladder[rung] for ladder, rung in zip(ladders, reached, strict=True)]


def _ladder(tensor: Row, rule: Row) -> list[Choice]:
    """The swept precision, then the wider ones. Each bit of mantissa quarters the noise."""
    own, format = tensor["bits"], tensor["format"]
    options = {key: value for key, value in rule.items() if key != "select"}
    ladder = [Choice(own, 1, options)]
    if format == "int":
        wider = [bits for bits in INTEGER_WIDTHS if bits > own]
        ladder += [Choice(bits, 4.0 ** (own - bits), options | {"bits": bits}) for bits in wider]
    elif own < 8:
        blocks = ("bits", "axis", "group_size") if format == "nvfp4" else ("bits",)
        kept = {key: value for key, value in options.items() if key not in blocks}
        wide = "mxfp8" if format == "mxfp4" else "fp8_e4m3"
        ladder.append(Choice(8, 4.0**-2, kept | {"format": wide}))
    if own < UNQUANTIZED_BITS:
        ladder.append(Choice(UNQUANTIZED_BITS, 0, {"skip": True}))
    return ladder


def _selector(name: str) -> str:
    """One that takes this tensor alone."""
    path, _, key = name.partition("#")
    return glob.escape(path) + ("" if name.startswith("param:") else f"#{key or 0}")


def lines(sweeps: list[Row]) -> Iterator[str]:
    for sweep in sweeps:
        tensors, measure = sweep["tensors"], sweep["ranked_by"]
        yield (
            f"Quantized alone, these do most harm ({min(SHOWN, len(tensors))} of {len(tensors)}, "
            f"by {_MEASURES[measure]} on {counted(sweep['batches'], 'call')} of the model)"
        )
        yield from aligned(
            [["", *cells(each, measure)] for each in tensors[:SHOWN]], right=(3, 4, 5)
        )
        if (budget := sweep["budget"]) is None:
            yield "  With --bits N, the report gives rules for an average of N bits."
            continue
        yield (
            f"\nRules for {one_line(sweep['plugin'])}: {budget['average_bits']:.2f} bits on "
            f"average, with {counted(budget['widened'], 'tensor')} made wider\n    rules:"
        )
        for rule in budget["rules"]:
            text = yaml.safe_dump(rule, default_flow_style=True, sort_keys=False, width=math.inf)
            yield f"      - {text.strip()}"


def cells(tensor: Row, measure: str) -> list[str]:
    change = tensor["loss_change"]
    return [
        one_line(tensor["name"], 80),
        one_line(wording.quant_format(tensor)),
        f"{tensor[measure]:.2e}",
        "" if change is None else f"loss {change:+.4f}",
        f"SNR {tensor['snr_db']:.1f} dB",
    ]
