"""Shows selected tensors to the plugins that watch them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.bus.headroom import with_headroom
from opwatch.taps.numbering import Call
from opwatch.taps.selected import Selected, Tap, name_of, parts
from opwatch.tensors.containers import is_keyed_jagged
from opwatch.tensors.tree import tensors_in

Tied = Mapping[str, list[str]]


def show(tap: Tap, name: str, value: Any, call: Call, followed: bool = False) -> None:
    """Call it inside a suspension."""
    if tap.owner.failure:
        return
    tap.fired = True
    if isinstance(value, Tensor) and _torch.is_transformed(value):
        value = _torch.stored_values(value)
    selected = Selected(value, tap.selector.kind, name, call.number, call.batch, call.training)
    selected.followed = followed
    was_enabled = torch.is_grad_enabled()
    _torch.set_grad_enabled(False)
    try:
        tap.function(selected)
    except Exception as error:
        tap.owner.failed(f"the watch of {name}", error)
    finally:
        _torch.set_grad_enabled(was_enabled)


def show_parts(taps: Iterable[Tap], path: str, value: Any, call: Call) -> None:
    for tap in taps:
        if type(value) is Tensor and tap.selector.pick is None:
            show(tap, name_of(tap.selector.kind, path), value, call)
        elif tap.ragged and tap.selector.pick is None and tap.selector.kind != "op":
            size = None if call.batch is None else call.batch.size
            found = list(tensors_in(value, whole=partial(_is_ragged, size)))
            for key, part in found:
                show(
                    tap, name_of(tap.selector.kind, path, key if len(found) > 1 else ""), part, call
                )
        else:
            for _, name, part in parts(tap, path, value):
                show(tap, name, part, call)


def _is_ragged(size: int | None, value: Any) -> bool:
    """Whether it holds a part for each sample, and so is shown whole."""
    listed = type(value) is list and len(value) == size and all(map(torch.is_tensor, value))
    return listed or is_keyed_jagged(value)


@with_headroom
def show_named(
    taps: Iterable[Tap],
    values: Mapping[str, Any],
    number: Callable[[str], Call],
    tied: Tied,
    read: Callable[[Any], Any] | None = None,
) -> None:
    """A tensor has one name, and is selected by that or by any of its `tied` paths.

    `read` gives what is shown for a value that is selected.
    """
    due = [
        (path, tap)
        for path in values
        for tap in taps
        if tap.selector.matches(path)
        or (path in tied and any(map(tap.selector.matches, tied[path])))
    ]
    last, current = {tap: path for path, tap in due}, None
    for path, tap in due:
        if path != current:
            current, name = path, name_of(tap.selector.kind, path)
            call, shown = number(name), values[path] if read is None else read(values[path])
        show(tap, name, shown, call, followed=path != last[tap])
