"""Replaces what `module.weight` gives inside forward calls. The parameter is never touched."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch, patching
from opwatch.batches.stream import Current
from opwatch.bus.calls import PROBE
from opwatch.bus.dispatch import Bus
from opwatch.discovery.models import Models
from opwatch.taps import checkpoints, transforms
from opwatch.taps.numbering import Call, Numbering
from opwatch.taps.selected import Tap, name_of

# These look a parameter up to manage it, not to compute with it.
_MANAGERS = ("torch.distributed.", "torch.nn.modules.module", "accelerate.")


@dataclass(slots=True)
class _Frame:
    """A running module call, and the parameters replaced in it."""

    module: nn.Module
    mode: object
    replaced: dict[str, Tensor]
    #: The reads inside graphs, by the number of the inlined call that made them, and by name.
    inlined: dict[tuple[int, str], Call] = field(default_factory=dict)


def _mode() -> object:
    """A replacement holds only while this stays the same: a checkpoint must make its own."""
    return checkpoints.region(), torch.is_grad_enabled()


class Parameters:
    """Parameters are read through `__getattr__`, also where their owner is never called."""

    def __init__(self, bus: Bus, current: Current, numbering: Callable[[], Numbering]) -> None:
        self._bus, self._models = bus, bus.calls.models
        self._current, self._numbering = current, numbering
        #: Probes read parameters, so compiled code must find the patch in every step.
        self.probed = False
        self._taps: list[Tap] = []
        self._frames: list[_Frame] = []
        self._wanted: dict[tuple[int, str], tuple[str, list[Tap]]] = {}
        self._attributes: set[str] = set()  # the last words of the wanted paths
        self._matched: list[Tap] = []
        self._unpatch: patching.Undo | None = None
        self._generation: int | None = None

    def replace(self, taps: list[Tap]) -> None:
        """Let `taps` change parameters from now on. With none, `nn.Module` is as it was."""
        patches = bool(taps or self.probed)
        # Patching empties Python's caches for every module class, so it is not done at each step.
        if patches and self._unpatch is None:
            self._unpatch = patching.replace(nn.Module, "__getattr__", self._replacement())
        elif self._unpatch is not None and not patches:
            self._unpatch()
            self._unpatch = None
        if taps and taps != self._matched:
            self._matched, self._generation = taps, None
        self._taps = taps

    def _replacement(self) -> Callable[..., Any]:
        original, thread, models = nn.Module.__getattr__, self._bus.calls.thread, self._models

        is_compiling, is_dynamo = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling

        @_torch.not_compiled_itself
        def __getattr__(module: nn.Module, name: str) -> Any:
            value = original(module, name)
            if is_dynamo():
                probe = module.__dict__.get(PROBE)
                if probe is not None and _torch.is_traced_to_run():
                    return probe.trace_read(name, value)
                return value
            unwanted = self._generation == models.generation and name not in self._attributes
            if unwanted or thread.passing or not (self._taps and isinstance(value, nn.Parameter)):
                return value
            compiler = _torch.swap_compiler(None)
            try:
                return value if is_compiling() else self._read(module, name, value)
            finally:
                _torch.swap_compiler(compiler)

        return __getattr__

    def invoke(
        self, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if not self._taps:
            return function(*args, **kwargs)
        self._frames.append(_Frame(module, _mode(), {}))
        try:
            return function(*args, **kwargs)
        finally:
            self._frames.pop()

    def _read(self, module: nn.Module, attribute: str, value: Tensor) -> Tensor:
        frame = self._frames[-1] if self._frames else None
        # A checkpointed function, unlike a module, is recomputed outside any call.
        if frame is None and not (_torch.current_node() is not None and torch.is_grad_enabled()):
            return value
        if (wanted := self._selected(module, attribute)) is None:
            return value
        name, taps = wanted
        reads = f"read {name}"  # counted apart from the parameter's watches
        if frame is None and not self._numbering().is_checkpointed(reads):
            return value
        if sys._getframe(2).f_globals.get("__name__", "").startswith(_MANAGERS):
            return value
        at_rest = _torch.is_distributed(value) and (frame is None or frame.module is not module)
        if at_rest or nn.parameter.is_lazy(value):  # FSDP2's shard; a lazy module's stand-in
            return value
        if _torch.is_initializing(module):  # its first values must go into the parameter itself
            return value
        replaced = frame.replaced if frame is not None and frame.mode == _mode() else {}
        if name not in replaced:
            call = self._numbering().call(reads, self._current.batch, self._current.training)
            for tap in taps:
                value = transforms.change(tap, name, "", value, call, self._bus)
            replaced[name] = value
        return replaced[name]

    def read_in_graph(
        self, module: nn.Module, attribute: str, reader: int, value: Tensor
    ) -> Tensor:
        """A graph cannot keep a replacement, so a call's second read repeats its first."""
        if not self._taps or (wanted := self._selected(module, attribute)) is None:
            return value
        name, taps = wanted
        earlier = self._frames[-1].inlined if self._frames else {}
        if (call := earlier.get((reader, name))) is None or _torch.current_node() is not None:
            current = self._current
            call = self._numbering().call(f"read {name}", current.batch, current.training)
            earlier[reader, name] = Call(call.number, call.batch, call.training, recomputed=True)
        for tap in taps:
            value = transforms.change(tap, name, "", value, call, self._bus)
        return value

    def _selected(self, module: nn.Module, attribute: str) -> tuple[str, list[Tap]] | None:
        if self._generation != self._models.generation:
            self._wanted = selected_parameters(self._models, self._taps)
            self._generation = self._models.generation
            self._attributes = {attribute for _, attribute in self._wanted}
        return self._wanted.get((id(module), attribute))


def selected_parameters(
    models: Models, taps: list[Tap]
) -> dict[tuple[int, str], tuple[str, list[Tap]]]:
    """By its module's id and its attribute: a parameter's name, and the taps that select it.

    A parameter has one name, and is selected by that or by any of its paths.
    """
    if not taps:
        return {}
    names = {id(tensor): path for path, tensor in models.parameters().items()}
    places: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for member in list(models.members.values()):
        if not member.wrapper and (module := member.ref()) is not None:
            for attribute, tensor in _torch.own_parameters(module).items():
                if id(tensor) in names:
                    path = f"{member.path}.{attribute}".lstrip(".")
                    places[names[id(tensor)]][id(module), attribute] = path
    wanted: dict[tuple[int, str], tuple[str, list[Tap]]] = {}
    for name, paths in places.items():
        spellings = (name, *paths.values())
        if matching := [tap for tap in taps if any(map(tap.selector.matches, spellings))]:
            wanted |= dict.fromkeys(paths, (name_of("param", name), matching))
    return wanted
