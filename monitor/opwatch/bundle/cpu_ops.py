"""Runs a recorded op on the CPU, also where the GPU had an op of its own for the job."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from opwatch import _torch
from opwatch.bus.schema import Schema
from opwatch.errors import OpwatchError


def on_cpu(name: str, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    namespace, _, base = name.partition(".")
    try:
        func = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    except AttributeError:
        raise OpwatchError(f"{name} is unknown here: import the package that defines it") from None
    schema = _torch.schema_of(func)
    names = [] if schema is None else [argument.name for argument in schema.arguments]
    if schema is None or "filename" in names:
        raise OpwatchError(f"{name} is not an op on tensors alone, so it is not rerun")
    named = dict(zip(names, args, strict=False)) | kwargs
    if base.startswith("_scaled_dot_product_") and "for_cpu" not in base:
        return _attention(named)
    if base == "cudnn_batch_norm":
        return torch.native_batch_norm(*args)
    if base == "cudnn_batch_norm_backward":
        data, gradient, *statistics, eps, _ = args
        wanted = [True] * 3
        backward = torch.ops.aten.native_batch_norm_backward
        return backward(gradient, data, *statistics, True, eps, wanted)
    if named.get("half_to_float"):  # softmax
        return func(args[0].float(), args[1], False)
    try:
        result = func(*args, **kwargs)
    except NotImplementedError as error:
        raise OpwatchError(f"{name} cannot run on the CPU; its inputs are in `args`") from error
    return Schema(func).written(args, kwargs) if result is None else result


def _attention(named: dict[str, Any]) -> Any:
    """Forward or backward, without dropout."""
    gradient = next((value for key, value in named.items() if key.startswith("grad_out")), None)
    inputs = [named[key].requires_grad_(gradient is not None) for key in ("query", "key", "value")]
    with torch.enable_grad():
        output = F.scaled_dot_product_attention(
            inputs[0],
            inputs[1],
            inputs[2],
            named.get("attn_bias"),
            is_causal=named.get("is_causal", False),
            scale=named.get("scale"),
            enable_gqa=True,
        )
    return (output,) if gradient is None else torch.autograd.grad(output, inputs, gradient)
