"""A rule in the terms of compressed-tensors, or why that format cannot express it."""

from __future__ import annotations

from typing import Any

import torch

from opwatch_plugins.fake_quant.rule import Rule


def why_not(rule: Rule) -> str | None:
    """Whatever the model. Gradients are no part of a saved model, so their rules all pass."""
    if rule.skip or rule.select.kind == "grad":
        return None
    if not rule.dequantize:
        return "a loaded model always dequantizes: leave dequantize out"
    if rule.format == "fp8_e5m2":
        return "the format's fp8 is E4M3: use fp8_e4m3"
    if rule.width > 8:
        return f"the format's integers have at most 8 bits, not {rule.width}"
    if rule.group is not None and rule.axis not in (None, -1, 1 if rule.is_weight else -1):
        return "the format's groups and blocks run along the last axis: leave axis out"
    if rule.is_weight:
        by_input = rule.group is None and rule.axis not in (None, 0, -2)
        return "the format's channels are a layer's outputs: use axis: 0" if by_input else None
    if rule.group is None and rule.axis is not None:
        return "the format has no scale for each channel of an activation: leave axis out"
    if rule.microscaled:
        return "the library picks other exponents for an activation's blocks: use fp8_e4m3 or nvfp4"
    if rule.format == "nvfp4":
        return "the format stores nvfp4's scale for the tensor: leave dynamic out" * rule.dynamic
    if rule.group is not None and not rule.stateless:
        return "the format scales an activation's groups by their own values: leave observer out"
    if rule.stateless and rule.format == "int" and rule.symmetric:
        return (
            "the library finds another scale for symmetric integers at run time: "
            "set symmetric: false, or use fp8_e4m3"
        )
    return None


def clips_elsewhere(rule: Rule) -> bool:
    """Whether the loaded model has the lowest integer for this activation, and the rule has not."""
    is_activation = rule.select.kind in ("input", "module") and not rule.skip
    return is_activation and rule.format == "int" and rule.lowest == -rule.highest


def arguments_of(rule: Rule, width: int | None) -> dict[str, Any]:
    """Those of the library's `QuantizationArgs`. `width` is an activation's last axis."""
    arguments: dict[str, Any] = {
        "num_bits": rule.width,
        "type": "int" if rule.format == "int" else "float",
        "symmetric": rule.symmetric,
        "dynamic": not rule.is_weight and rule.stateless,
    }
    if rule.group is None:
        return arguments | {"strategy": "tensor" if rule.axis is None else "channel"}
    if rule.group == width and not rule.blocked:
        return arguments | {"strategy": "token"}
    arguments |= {"strategy": "group", "group_size": rule.group}
    if rule.microscaled:
        arguments["scale_dtype"] = torch.uint8
    elif rule.blocked:
        arguments |= {"strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
        arguments["dynamic"] = not rule.is_weight and "local"
    return arguments
