"""Replaces selected tensors, above autograd so that gradients flow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from opwatch.bus.dispatch import Bus
from opwatch.errors import OpwatchError
from opwatch.taps import checkpoints
from opwatch.taps.numbering import Call
from opwatch.taps.selected import Selected, Tap, name_of, parts
from opwatch.tensors.containers import dotted
from opwatch.tensors.tree import map_tensors, tensors_in

KINDS = ("module", "input", "param", "grad")


def change(tap: Tap, name: str, key: str, tensor: Tensor, call: Call, bus: Bus) -> Tensor:
    # A checkpoint must recompute what it computed, so there a disabled plugin finishes its step.
    if tap.owner.failure and not call.recomputed and checkpoints.region() is None:
        return tensor
    tap.fired = True
    selected = Selected(
        tensor,
        tap.selector.kind,
        name,
        call.number,
        call.batch,
        call.training,
        call.recomputed,
        key,
    )
    with bus.suspended(differentiable=True):
        try:
            result = tap.function(selected)
            if not isinstance(result, Tensor):
                raise OpwatchError(
                    f"{tap.plugin}: the transform of {name} returned {type(result).__name__}, "
                    "not a tensor"
                )
        except Exception as error:
            tap.owner.failed(f"the transform of {name}", error)
            return tensor
        if result is not tensor:
            bus.announce(f"opwatch.{tap.plugin}", tensor, result)
    return result


def change_parts(taps: Iterable[Tap], path: str, value: Any, call: Call, bus: Bus) -> Any:
    for tap in taps:
        if tap.selector.pick is None and isinstance(value, Tensor):
            value = change(tap, name_of(tap.selector.kind, path), "", value, call, bus)
        elif (only := _only_entry(tap, value)) is not None:
            key, tensor = only
            value = {
                key: change(tap, name_of(tap.selector.kind, path), str(key), tensor, call, bus)
            }
        else:
            changed = {
                key: change(tap, name, key, tensor, call, bus)
                for key, name, tensor in tensors_of(tap, path, value)
            }
            value = map_tensors(value, changed.get)
    return value


def change_gradients(
    taps: Iterable[Tap], path: str, output: Any, call: Call, bus: Bus, until_next_step: ExitStack
) -> None:
    def hook(tap: Tap, name: str, key: str, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else change(tap, name, key, gradient, call, bus)

    for tap in taps:
        for key, name, tensor in tensors_of(tap, path, output):
            if tensor.requires_grad:
                handle = tensor.register_hook(partial(hook, tap, name, key))
                if tensor.is_leaf:  # its hooks outlive the graph
                    until_next_step.enter_context(handle)


def tensors_of(tap: Tap, path: str, value: Any) -> Iterator[tuple[str, str, Tensor]]:
    """Like `parts`, but a pick that holds several tensors gives each of them."""
    if (only := _only_entry(tap, value)) is not None:
        yield str(only[0]), name_of(tap.selector.kind, path), only[1]
        return
    for key, name, part in parts(tap, path, value):
        for inner, tensor in tensors_in(part):
            yield (dotted(key, inner), f"{name}.{inner}", tensor) if inner else (key, name, tensor)


def _only_entry(tap: Tap, value: Any) -> tuple[Any, Tensor] | None:
    """Most modules take one tensor, and the general walk is slow."""
    if tap.selector.pick is None and type(value) is dict and len(value) == 1:
        [(key, only)] = value.items()
        return (key, only) if isinstance(only, Tensor) else None
    return None
