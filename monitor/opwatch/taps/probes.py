"""Gives modules their probes, and keeps compiled code compiled wherever probes can serve the taps.

A probe is an attribute of its module. Dynamo guards on it, so a graph always has the ops that the
probe asks for. The ops are there in every step, and do nothing unless a tap is due.
"""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import PROBE, RUNS_EAGERLY
from opwatch.bus.dispatch import Bus
from opwatch.taps import outlines, tracing, transforms, watches
from opwatch.taps.graph_ops import Gradient, Receiver
from opwatch.taps.numbering import Call
from opwatch.taps.parameters import Parameters, selected_parameters
from opwatch.taps.selected import MODULE_KINDS, ByKind, Tap, parts
from opwatch.taps.tracing import Wanted

Warn = Callable[[str, str], None]


class Numberer(Protocol):
    def __call__(self, path: str) -> tuple[ByKind, ByKind, Call] | None:
        """If a module's call has taps due: its watches, its transforms and its number."""


class Probe(Receiver):
    """Dynamo reads the public fields. Layers of one role have equal ones, and share a graph."""

    inputs: Wanted | None = None
    outputs: Wanted | None = None
    gradients: Wanted | None = None
    parameters: tuple[str, ...] = ()
    gradient: Gradient = "straight_through"  # of the parameters' transforms

    def __init__(self, probes: Probes, module: nn.Module, path: str) -> None:
        super().__init__()
        self.handle = self.new_handle()
        self._probes, self._module, self._path = probes, weakref.ref(module), path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy or pickle of the module is not watched.

    def trace(self, invoke: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        return tracing.call(self, invoke, module, args, kwargs)

    def trace_read(self, attribute: str, value: Tensor) -> Tensor:
        return tracing.read(self, attribute, value)

    def enter(self) -> Receiver | None:
        return self._probes.visit(self._module(), self._path)

    def replace(self, note: str, tensor: Tensor) -> Tensor:
        attribute, _, reader = note.partition(" ")
        return self._probes.read(self._module(), attribute, int(reader), tensor)


class _Visit(Receiver):
    """One call of a module inside a graph, from its inputs to its gradients."""

    def __init__(self, bus: Bus, path: str, watching: ByKind, changing: ByKind, call: Call) -> None:
        super().__init__()
        self._bus, self._path, self._watching, self._changing = bus, path, watching, changing
        self._number, self._training, self._recomputed = call.number, call.training, call.recomputed
        # The step keeps a pass's batch until its backward is over, and may then let go of it.
        self._batch = None if call.batch is None else weakref.ref(call.batch)

    def _call(self, kind: str) -> Call:
        batch = None if self._batch is None else self._batch()
        return Call(self._number, batch, self._training, self._recomputed and kind != "grad")

    def show(self, note: str, tensors: list[Tensor]) -> None:
        kind, outline, indices = outlines.read_note(note)
        if kind not in self._watching or (call := self._call(kind)).recomputed:
            return
        value = outlines.filled(outline, dict(zip(indices, tensors, strict=True)))
        with self._bus.suspended():
            if kind != "grad":
                watches.show_parts(self._watching[kind], self._path, value, call)
                return
            for tap in self._watching[kind]:
                for _, name, part in parts(tap, self._path, value):
                    if part is tensors[0]:
                        watches.show(tap, name, part, call)

    def replace(self, note: str, tensor: Tensor) -> Tensor:
        kind, outline, (index,) = outlines.read_note(note)
        if kind not in self._changing:
            return tensor
        value, result, call = outlines.filled(outline, {index: tensor}), tensor, self._call(kind)
        for tap in self._changing[kind]:
            for key, name, part in transforms.tensors_of(tap, self._path, value):
                if part is tensor:
                    result = transforms.change(tap, name, key, result, call, self._bus)
        return result


class Probes:
    def __init__(self, bus: Bus, number: Numberer, parameters: Parameters, warn: Warn) -> None:
        #: False once probes have proved unable to serve this run's compiled code.
        self.suffice = True
        self._bus, self._calls, self._models = bus, bus.calls, bus.calls.models
        self._number, self._parameters, self._warn = number, parameters, warn
        self._taps: list[Tap] = []
        self._generation: int | None = None
        self._probed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # The visits that await a backward, of this step and the last; and the others.
        self._awaiting: deque[list[_Visit]] = deque([[]], maxlen=2)
        self._passing: list[_Visit] = []

    def plan(self, taps: Sequence[Tap]) -> None:
        """Between steps: serve `taps` from now on, whether they are due or not."""
        self._awaiting.append([])
        taps = list(taps) if self.suffice else []
        if taps == self._taps:
            return
        if not self._taps:
            _torch.forget_compiled_code()  # What was traced before we came looks for no probe.
            tracing.on_left_out.append(self._left_out)
        elif not taps:
            tracing.on_left_out.remove(self._left_out)
        self._taps, self._calls.gate = taps, self if taps else None
        self._place()

    # Around each outermost call

    def open(self) -> bool:
        """Let compiled code run. Until now it could have called the model out of sight."""
        self._passing.clear()
        self._models.paths()  # It notices new modules.
        if self._generation != self._models.generation:
            self._place()
        calls = self._calls
        if calls.eager or not calls.stance.held:
            return False
        if _torch.is_called_by_compiled_code(sys._getframe()):
            self._give_up()
            return False
        calls.stance.hold(False)
        # After evaluation, a compiled function may still come to train the model.
        return not _torch.builds_graph()

    def close(self) -> None:
        self._calls.stance.hold(self._calls.detailed)

    def _give_up(self) -> None:
        self.suffice, self._calls.eager = False, self._calls.detailed
        self._warn("compiled_runs_eagerly", RUNS_EAGERLY)

    def _left_out(self, why: str, eager_helps: bool = True) -> None:
        message = f"plugins miss a module inside compiled code, because {why}"
        if eager_helps:
            self.suffice = False  # The graph in hand must go on, so this holds from the next step.
            message += ". From the next step on, compiled code runs eagerly when they need it"
        self._warn("compiled_values_missed", message)

    # Inside a graph

    def visit(self, module: nn.Module | None, path: str) -> _Visit | None:
        if not self._is_heard() or module is self._calls.claimed:
            return None
        if (due := self._number(path)) is None:
            return None
        watching, changing, call = due
        visit = _Visit(self._bus, path, watching, changing, call)
        awaits = call.training and ("grad" in watching or "grad" in changing)
        (self._awaiting[-1] if awaits else self._passing).append(visit)
        return visit

    def read(self, module: nn.Module | None, attribute: str, reader: int, value: Tensor) -> Tensor:
        if module is None or not self._is_heard():
            return value
        return self._parameters.read_in_graph(module, attribute, reader, value)

    def _is_heard(self) -> bool:
        calls = self._calls
        if not calls.detailed or calls.thread.passing:
            return False
        if _torch.current_node() is not None:
            return True
        if threading.get_ident() != calls.training_thread:
            return False
        if not calls.stack:
            self._left_out("a compiled function calls the model, so that its batch is not known")
        return bool(calls.stack)

    # Placing

    def _place(self) -> None:
        for module in list(self._probed.values()):
            vars(module).pop(PROBE, None)
        self._probed.clear()
        models = self._models
        by_role: dict[tuple[type, str], list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in models.modules() if self._taps else ():
            path = models.members[id(module)].path
            by_role[type(module), re.sub(r"\d+", "", path)].append((module, path))
        self._generation = models.generation
        weights: dict[int, list[tuple[str, Tap]]] = defaultdict(list)
        on_weights = [tap for tap in self._taps if tap.selector.kind == "param"]
        for (owner, attribute), (_, taps) in selected_parameters(models, on_weights).items():
            weights[owner] += [(attribute, tap) for tap in taps]
        for alike in by_role.values():
            matching = [t for t in self._taps if any(t.selector.matches(p) for _, p in alike)]
            wanted = [_wanted(matching, kind) for kind in MODULE_KINDS]
            read = [each for module, _ in alike for each in weights[id(module)]]
            for module, path in alike if read or any(wanted) else ():
                probe = vars(module)[PROBE] = Probe(self, module, path)
                probe.inputs, probe.outputs, probe.gradients = wanted
                probe.parameters = tuple(sorted({attribute for attribute, _ in read}))
                probe.gradient = _gradient(tap for _, tap in read)
                self._probed[id(module)] = module


def _wanted(taps: list[Tap], kind: str) -> Wanted | None:
    watching = [tap for tap in taps if tap.selector.kind == kind and tap.observes]
    changing = [tap for tap in taps if tap.selector.kind == kind and not tap.observes]
    if not (watching or changing):
        return None
    watched, changed = (dict.fromkeys(t.selector.pick for t in of) for of in (watching, changing))
    return Wanted(tuple(watched), tuple(changed), _gradient(changing))


def _gradient(taps: Iterable[Tap]) -> Gradient:
    sloped = any(tap.in_graph == "elementwise" for tap in taps)
    return "elementwise" if sloped else "straight_through"
