"""What the compiler traces at a module that has a probe. It puts `graph_ops` into the graph.

Dynamo traces only the walk over a value's containers. The rest runs as plain Python on the tracer's
tensors. Nothing here may depend on a path or a step: Dynamo would guard on it, and compile again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.taps import graph_ops, outlines
from opwatch.taps.graph_ops import Gradient
from opwatch.taps.outlines import Picks
from opwatch.tensors.containers import children, is_keyed_jagged, rebuild

#: Each is told why a probe is left out of a graph, and whether eager code would do better.
on_left_out: list[Callable[[str, bool], None]] = []
# These compile their functions themselves, and lose gradients if they are made to run eagerly.
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")


class Wanted(NamedTuple):
    """The picks of the selectors of one kind at one module."""

    watched: Picks = ()
    changed: Picks = ()
    gradient: Gradient = "straight_through"


def call(
    probe: Any,
    invoke: Callable[..., Any],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    inputs, outputs, gradients = probe.inputs, probe.outputs, probe.gradients
    if (inputs is None and outputs is None and gradients is None) or not _can_probe():
        return invoke(module, *args, **kwargs)
    visit = graph_ops.enter(probe.handle)
    if inputs is not None:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        given = _with(given, _at_value(visit, "input", _plain(given), *inputs))
        args = tuple(given[place] for place in range(len(args)))
        kwargs = {name: given[name] for name in kwargs}
    output = invoke(module, *args, **kwargs)
    if outputs is not None:
        output = _with(output, _at_value(visit, "module", _plain(output), *outputs))
    if gradients is not None and torch.is_grad_enabled():
        passed = [each for each in args[:1] if isinstance(each, Tensor)]
        watched, changed, _ = gradients
        output = _with(output, _at_gradients(visit, _plain(output), passed, watched, changed))
    return output


def read(probe: Any, attribute: str, value: Tensor) -> Tensor:
    """What `module.attribute` gives in place of the parameter `value`."""
    if attribute not in probe.parameters or not _can_probe():
        return value
    return _at_parameter(probe.handle, f"{attribute} {_running_call()}", value, probe.gradient)


@_torch.run_while_tracing
def _can_probe() -> bool:
    if (operator := _torch.allow_effects()) is not None:
        _leave_out(f"it is called inside {operator}", operator not in _CONTROL_FLOW)
    return operator is None


@_torch.run_while_tracing
def _running_call() -> str:
    return str(_torch.inlined_call_number("__call__"))


def _leave_out(why: str, eager_helps: bool = True) -> None:
    for listener in on_left_out:
        listener(why, eager_helps)


def _plain(value: Any) -> Any:
    """`value` as dicts, lists, tensors, None and the marks of `outlines`."""
    if value is None or isinstance(value, Tensor):
        return value
    if type(value) is list:
        return [_plain(item) for item in value]
    if (items := children(value)) is None:
        return outlines.JAGGED if is_keyed_jagged(value) else outlines.OTHER
    return {str(name): _plain(item) for name, item in items.items()}


def _with(value: Any, replacements: tuple[Tensor | None, ...]) -> Any:
    """`replacements` is empty, or has an entry for each tensor, which is None if that stays."""
    changed = _changed(value, list(replacements)) if len(replacements) else None
    return value if changed is None else changed


def _changed(value: Any, replacements: list[Tensor | None]) -> Any:
    if isinstance(value, Tensor):
        return replacements.pop(0)
    items, any_changed = children(value) or {}, False
    for name in list(items):
        if (item := _changed(items[name], replacements)) is not None:
            items[name], any_changed = item, True
    if not any_changed:
        return None
    if type(value) is dict:
        return items
    if dataclasses.is_dataclass(value) and isinstance(value, Mapping):
        return type(value)(**items)  # Dynamo cannot copy the outputs of Hugging Face's models.
    return rebuild(value, items)


@_torch.traced_below_dynamo
def _at_value(
    visit: Tensor, kind: str, value: Any, watched: Picks, changed: Picks, gradient: Gradient
) -> tuple[Tensor | None, ...]:
    tensors, outline = outlines.flatten(value)
    if not _is_readable(tensors, outline, watched + changed):
        return ()
    replacements: list[Tensor | None] = [None] * len(tensors)
    for index in outlines.picked(outline, changed):
        if not tensors[index].is_floating_point():
            continue  # A replacement is always a copy, which would hide a write to a counter.
        note = outlines.note(kind, outline, [index])
        tensors[index] = replacements[index] = graph_ops.replace(
            visit, note, tensors[index], gradient
        )
    if watched:
        shown = outlines.picked(outline, watched)
        graph_ops.show(visit, outlines.note(kind, outline, shown), [tensors[i] for i in shown])
    return tuple(replacements) if changed else ()


@_torch.traced_below_dynamo
def _at_gradients(
    visit: Tensor, value: Any, passed: list[Tensor], watched: Picks, changed: Picks
) -> tuple[Tensor | None, ...]:
    tensors, outline = outlines.flatten(value)
    if not _is_readable(tensors, outline, watched + changed):
        return ()
    replacements: list[Tensor | None] = [None] * len(tensors)
    to_change = outlines.picked(outline, changed)
    for index in outlines.picked(outline, watched + changed):
        tensor = tensors[index]
        if not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        if tensor.requires_grad:
            # The gradient of a graph's input, or of a view, can go round the tensor and its hooks.
            is_own_view = _torch.is_view(tensor) and not any(tensor is each for each in passed)
            if tensor.is_leaf or is_own_view:
                tensor = tensor.clone()
            note = outlines.note("grad", outline, [index])
            tensor.register_hook(partial(_at_gradient, visit, note, index in to_change))
        replacements[index] = tensor
    return tuple(replacements)


def _at_gradient(visit: Tensor, note: str, changes: bool, gradient: Tensor | None) -> Tensor | None:
    if gradient is not None:
        if changes:
            gradient = graph_ops.replace(visit, note, gradient, "straight_through")
        graph_ops.show(visit, note, [gradient])
    return gradient


@_torch.traced_below_dynamo
def _at_parameter(handle: Tensor, note: str, value: Tensor, gradient: Gradient) -> Tensor:
    readable = _is_readable([value], 0, (None,))
    return graph_ops.replace(handle, note, value, gradient) if readable else value


def _is_readable(tensors: list[Tensor], outline: Any, picks: Picks) -> bool:
    chosen = [tensors[index] for index in outlines.picked(outline, picks)]
    if outlines.picks_more_than_tensors(outline, picks):
        _leave_out("a selected value is not a tensor")
    elif not all(map(_torch.is_plain_in_graph, chosen)):
        _leave_out("a selected tensor is of a subclass such as DTensor, or is under torch.func")
    else:
        return True
    return False
