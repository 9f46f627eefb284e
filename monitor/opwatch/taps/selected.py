"""A plugin's standing request for tensors, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opwatch.batches.batch import Batch
from opwatch.bus.dispatch import Owner
from opwatch.errors import ConfigError
from opwatch.taps.selector import ROOT, Selector
from opwatch.tensors.containers import children, dotted
from opwatch.tensors.tree import tensors_in

MODULE_KINDS = ("input", "module", "grad")


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Selected:
    """What the function of a `watch` or a `transform` is given."""

    #: The live tensor; with `#pick` or `batch:`, whatever is there. Copy what you keep.
    value: Any
    #: Like `module` and `module:h.0.mlp`.
    kind: str
    name: str
    #: Counts from 0 for each name, in each step.
    call: int
    #: The `Batch` that it belongs to.
    batch: Batch | None
    #: False in evaluation.
    training: bool
    #: Whether a checkpoint is computing this call again. Only transforms see such calls.
    recomputed: bool = False
    #: For transforms, the tensor's dotted key within the module's arguments or output.
    key: str = ""
    #: The function gets another value at once, so it can leave this one to be read with that.
    followed: bool = False


@dataclass(eq=False)
class Tap:
    owner: Owner
    selector: Selector
    function: Callable[[Selected], Any]
    when: Callable[[int], bool] | None
    ragged: bool = False
    observes: bool = False
    #: It can run from inside a compiled graph. For a transform, this is its `Gradient`.
    in_graph: bool | str = False
    fired: bool = False
    reported: bool = False
    missed: bool = False  # it was due in a step that gave it nothing
    lacking: str | None = None  # why a value did not have the part that earlier ones had

    @property
    def plugin(self) -> str:
        return self.owner.key


ByKind = dict[str, list[Tap]]


def name_of(kind: str, path: str, key: str = "") -> str:
    return f"{kind}:{path or ROOT}#{key}" if key else f"{kind}:{path or ROOT}"


def parts(tap: Tap, path: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """The dotted key, name and value of each part of `value` that `tap` selects."""
    kind, pick = tap.selector.kind, tap.selector.pick
    if pick is not None:
        key, part = _picked(tap, path, value)
        if part is not None:
            yield key, name_of(kind, path, pick), part
        return
    found = list(tensors_in(value))
    for key, tensor in found:
        yield key, name_of(kind, path, key if len(found) > 1 else ""), tensor


def follow(value: Any, pick: str) -> tuple[str | None, Any]:
    """The dotted key and the part that `pick` leads to; or None, and the value that lacks it."""
    key = ""
    for word in pick.split("."):
        items = {str(name): item for name, item in (children(value) or {}).items()}
        if word not in items and word.isdecimal() and int(word) < len(items):
            word = list(items)[int(word)]
        if word not in items:
            return None, value
        key, value = dotted(key, word), items[word]
    return key, value


def _picked(tap: Tap, path: str, value: Any) -> tuple[str, Any]:
    pick = tap.selector.pick or ""
    if isinstance(value, Tensor) and pick == "0":
        return "", value  # modules return a tensor or a tuple, depending on their version
    key, value = follow(value, pick)
    if key is not None:
        return key, value
    if any(sign in tap.selector.glob for sign in "*?["):
        return "", None  # other modules that the glob covers may have it
    names = ", ".join(map(str, children(value) or ()))
    has = f"it has {names}" if names else f"it is a {type(value).__name__}"
    problem = f"{tap.plugin}: {name_of(tap.selector.kind, path)} has no #{pick}; {has}"
    if not (tap.observes and tap.fired):
        raise ConfigError(problem)
    tap.lacking = problem
    return "", None
