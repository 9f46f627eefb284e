"""The likely cause of a birth, in plain words."""

from __future__ import annotations

import torch

from opwatch_plugins.nan_check.values import MOVED, NAN, REMOTE, UNCHECKED, UNSET, Origin

_LOGS = ("log", "log2", "log10", "xlogy")
_OF_NAN = {
    **dict.fromkeys(_LOGS, "log of a negative number"),
    **dict.fromkeys(("sqrt", "rsqrt"), "square root of a negative number"),
    **dict.fromkeys(("div", "addcdiv"), "zero divided by zero"),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), "an argument outside -1 to 1"),
    **dict.fromkeys(("fmod", "remainder"), "remainder of a division by zero"),
    **dict.fromkeys(("mean", "mse_loss", "smooth_l1_loss"), "mean of no elements"),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), "variance of too few elements"),
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss2d_forward"), "every label is ignored, so the mean is 0/0"
    ),
    "log1p": "log of a negative number",
    "acosh": "an argument below 1",
    "logit": "an argument outside 0 to 1",
    "pow": "a negative number raised to a fractional power",
}
_OF_INFINITY = {
    **dict.fromkeys((*_LOGS, "log1p"), "log of zero"),
    **dict.fromkeys(("atanh", "erfinv"), "an argument of exactly 1 or -1"),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss"), "a target is too long for its input"),
    "logit": "an argument of exactly 0 or 1",
}
_OF_POLES = {
    "rsqrt": "division by the square root of zero",
    "pow": "zero raised to a negative power",
}
_SLOPES = {
    **dict.fromkeys(("aten.sqrt", "aten.rsqrt", "aten.log", "aten.pow", "aten.std"), "zero"),
    **dict.fromkeys(("aten.acos", "aten.asin"), "1 and -1"),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cause_of(origin: Origin) -> str:
    if origin.sort is UNSET:
        return "uninitialised memory, or the output of a kernel that is no PyTorch op"
    if origin.sort is REMOTE:
        return "the value came from another rank, or a sum over the ranks overflowed"
    if origin.sort is UNCHECKED:
        return "born in this op or an earlier one, which the config leaves out"
    if origin.is_written:
        what = "a NaN" if origin.kind == NAN else "an infinity"
        return f"the code spells out {what} here, or passes one as a Python number"
    if origin.turned is not None:
        return _after_mask(origin, origin.turned)
    if origin.sort is MOVED:
        return "a constant too large for the dtype, or memory changed by something that is no op"
    return _slope(origin) or (_nan(origin) if origin.kind == NAN else _infinity(origin))


def _slope(origin: Origin) -> str | None:
    forward = origin.place and origin.place.forward
    if forward is None or forward.name not in _SLOPES or origin.pole is False:
        return None
    if origin.kind == NAN and origin.rule.base != "div":
        return None
    name = forward.name.removeprefix("aten.")
    return f"division by zero: the slope of {name} is infinite at {_SLOPES[forward.name]}"


def _nan(origin: Origin) -> str:
    cause = _OF_NAN.get(origin.rule.base)
    if cause is None:
        dtype = dtype_name(origin.dtype)
        inside = f"{dtype} overflow or a division by zero inside the op"
        return "an argument outside the op's domain" if origin.rule.pointwise else inside
    in_update = origin.place is not None and origin.place.phase == "optimizer"
    if in_update and origin.dtype is torch.float16 and origin.rule.divisor is not None:
        return f"{cause}: the optimizer's eps rounds to zero in float16"
    return cause


def _infinity(origin: Origin) -> str:
    overflow = f"{dtype_name(origin.dtype)} overflow"
    if cause := _OF_INFINITY.get(origin.rule.base):
        return cause
    if origin.rule.divisor is None or origin.pole is False:
        return overflow
    pole = _OF_POLES.get(origin.rule.base, "division by zero")
    return pole if origin.pole else f"{pole}, or {overflow}"


def _after_mask(origin: Origin, mask: Origin) -> str:
    base = origin.rule.base
    if origin.kind == NAN and "softmax" in base:
        what = "softmax over a row that is masked out entirely"
    elif base.startswith("nll_loss"):
        what = "the label's class is masked out"
    elif origin.kind == NAN and base == "mul":
        what = "zero times a masked-out (infinite) value"
    elif origin.kind == NAN and base in ("add", "sub", "rsub"):
        what = "one masked-out (infinite) value minus another"
    else:
        what = "a masked-out (infinite) value is used as a number"
    source = None if mask.is_input or mask.place is None else mask.place.source
    return what if source is None else f"{what}; the infinity comes from {source}"
