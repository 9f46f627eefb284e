"""Tells from a tensor's `quant_stats` that little of it is left, and what would cure that."""

from __future__ import annotations

from typing import Any

from opwatch_plugins.fake_quant.rule import Rule

WRECKED_DB = 6.0  # the error is half as large as the values
MOSTLY_FLUSHED = 0.9
# A few outliers can carry the ratio. Above this one, what was flushed may be a softmax's tail.
HARMLESS_DB = 20.0
OFTEN_CLIPPED = 0.05


def is_wrecked(rule: Rule, stats: dict[str, Any]) -> bool:
    if rule.select.kind == "grad" and rule.rounding == "stochastic":
        return bool(stats["snr_db"] < WRECKED_DB and stats["clipped_fraction"] > OFTEN_CLIPPED)
    flushed = stats["flushed_fraction"] > MOSTLY_FLUSHED
    matters = rule.is_weight or stats["snr_db"] < HARMLESS_DB
    return bool(stats["snr_db"] < WRECKED_DB or (flushed and matters))


def describe(rule: Rule, wrecked: list[dict[str, Any]]) -> str:
    """`wrecked` has the worst tensor first."""
    worst, others = wrecked[0], len(wrecked) - 1
    clipped = worst["clipped_fraction"] > max(OFTEN_CLIPPED, worst["flushed_fraction"])
    if clipped:
        loss = f"{worst['clipped_fraction']:.0%} of its values are clipped"
    else:
        loss = f"{worst['flushed_fraction']:.0%} of its values become zero"
    return (
        f"wrecks {worst['name']}{f' and {others} more' if others else ''}: {loss}, at a "
        f"signal-to-noise ratio of {worst['snr_db']:.1f} dB. {_cure(rule, clipped)}"
    )


def _cure(rule: Rule, clipped: bool) -> str:
    if clipped and not rule.stateless:
        return "Its scale lags behind its values: set dynamic: true, or a later freeze_step"
    wider = "more bits" if rule.format == "int" else "a wider format"
    if rule.select.kind == "grad":
        return f"Set rounding: stochastic, which keeps small gradients on average, or use {wider}"
    if rule.blocked:
        return f"Use {wider}, or leave it out with skip: true"
    if rule.group_size is not None:
        zero_point = " or symmetric: false" if rule.format == "int" and rule.symmetric else ""
        return f"Use {wider}, a smaller group_size{zero_point}"
    if rule.axis is None and rule.is_weight:
        return (
            "One scale serves the whole tensor: set a group_size such as 64, or give each output "
            "its own with axis (0 for nn.Linear, 1 for GPT-2's Conv1D)"
        )
    return f"Too many values share a scale: set a group_size such as 64, or use {wider}"
