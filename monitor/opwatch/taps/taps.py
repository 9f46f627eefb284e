"""Every plugin's watches and transforms, and the moments at which they fire."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from opwatch.batches.batch import Batch
from opwatch.batches.stream import Current
from opwatch.bus.calls import Arguments
from opwatch.bus.dispatch import Bus, Listener
from opwatch.bus.op import Op
from opwatch.discovery.models import Member
from opwatch.taps import transforms, watches
from opwatch.taps.numbering import Call, Numbering
from opwatch.taps.parameters import Parameters
from opwatch.taps.probes import Probes, Warn
from opwatch.taps.selected import MODULE_KINDS, ByKind, Tap, name_of, parts
from opwatch.taps.selector import ROOT


class Taps:
    def __init__(self, bus: Bus, current: Current, warn: Warn) -> None:
        self.listeners: list[Listener] = []  # for `op:` watches
        #: Taps are due inside the model that only eager code can serve; that probes can.
        self.need_eager = self.need_probes = False
        self._bus, self._models, self._current = bus, bus.calls.models, current
        self._watching: ByKind = defaultdict(list)
        self._changing: ByKind = defaultdict(list)
        self._by_path: dict[str, tuple[ByKind, ByKind]] = {}
        self._numbering = Numbering()
        self._until_next_step = ExitStack()
        self._parameters = Parameters(bus, current, lambda: self._numbering)
        self._probes = Probes(bus, self._numbered, self._parameters, warn)

    def plan(self, index: int, watching_any: Sequence[Tap], changing_any: Sequence[Tap]) -> None:
        """Pick the taps that are due in step `index`."""
        self._until_next_step.close()
        self._numbering = Numbering()
        watching, changing = _due(watching_any, index), _due(changing_any, index)
        if _listed(watching, changing) != _listed(self._watching, self._changing):
            self._by_path = {}
        self._watching, self._changing = watching, changing
        on_modules = [tap for kind in MODULE_KINDS for tap in watching[kind]]
        changes = any(changing.values())
        probed = [t for t in (*watching_any, *changing_any) if t.in_graph and _is_inside(t)]
        probed = probed if self._probes.suffice else []
        self._probes.plan(probed)
        inside = [tap for tap in self.due() if _is_inside(tap)]
        self.need_eager = any(tap not in probed for tap in inside)
        self.need_probes = any(tap in probed for tap in inside)
        self._parameters.probed = any(tap.selector.kind == "param" for tap in probed)
        self.listeners = [Listener(self._on_op)] if watching["op"] else []
        self._bus.calls.interceptor = self if changes or on_modules else None
        self._parameters.replace(changing["param"])

    def due(self) -> list[Tap]:
        return _listed(self._watching, self._changing)

    def close(self) -> None:
        self._until_next_step.close()
        self._probes.plan([])
        self._parameters.probed = False
        self._parameters.replace([])

    @contextmanager
    def rerunning(self) -> Iterator[None]:
        before = self._watching, self._by_path, self._numbering
        self._watching, self._by_path, self._numbering = defaultdict(list), {}, Numbering()
        try:
            yield
        finally:
            self._watching, self._by_path, self._numbering = before

    @contextmanager
    def only_transforms_of(self, plugin: str) -> Iterator[None]:
        """For a call that is that plugin's own, and so neither training nor anyone else's."""
        changing, training = self._changing, self._current.training
        own = {kind: [t for t in taps if t.plugin == plugin] for kind, taps in changing.items()}
        self._changing, self._current.training = defaultdict(list, own), False
        self._parameters.replace(self._changing["param"])
        try:
            with self.rerunning(), self._bus.calls.eagerly():
                yield
        finally:
            self._changing, self._current.training = changing, training
            self._parameters.replace(changing["param"])

    # Modules

    def evaluation_call(self) -> None:
        self._numbering.restart_evaluation()

    def around(
        self, member: Member, invoke: Callable[..., Any], module: nn.Module, arguments: Arguments
    ) -> Any:
        path, bus, (args, kwargs) = member.path, self._bus, arguments
        if (due := self._numbered(path)) is None:
            return self._parameters.invoke(invoke, module, args, kwargs)
        watching, changing, call = due
        if "input" in watching or "input" in changing:
            given = self._pass("input", path, dict(enumerate(args)) | kwargs, call)
            args = tuple(map(given.__getitem__, range(len(args))))
            kwargs = kwargs and {name: given[name] for name in kwargs}
        output = self._parameters.invoke(invoke, module, args, kwargs)
        if "module" in watching or "module" in changing:
            output = self._pass("module", path, output, call)
        if "grad" in watching or "grad" in changing:
            with bus.suspended(differentiable=True):
                first = Call(call.number, call.batch, call.training)
                changes = changing.get("grad", ())
                transforms.change_gradients(
                    changes, path, output, first, bus, self._until_next_step
                )
                for tap in watching.get("grad", ()):
                    self._hook(tap, path, output, partial(self._show_gradient, call=first))
        return output

    def _numbered(self, path: str) -> tuple[ByKind, ByKind, Call] | None:
        watching, changing = self._by_path.get(path) or self._match(path)
        if not (watching or changing):
            return None
        call = self._numbering.call(path, self._current.batch, self._current.training)
        return watching, changing, call

    def _pass(self, kind: str, path: str, value: Any, call: Call) -> Any:
        (watching, changing), bus = self._by_path[path], self._bus
        value = transforms.change_parts(changing.get(kind, ()), path, value, call, bus)
        if kind in watching and not call.recomputed:
            with bus.suspended():
                watches.show_parts(watching[kind], path, value, call)
        return value

    def _hook(self, tap: Tap, path: str, output: Any, act: Callable[[Tap, str, Any], Any]) -> None:
        for _, name, part in parts(tap, path, output):
            if isinstance(part, Tensor) and part.requires_grad:
                handle = part.register_hook(
                    lambda grad, name=name: None if grad is None else act(tap, name, grad)
                )
                if part.is_leaf:  # its hooks outlive the graph
                    self._until_next_step.enter_context(handle)

    def _show_gradient(self, tap: Tap, name: str, gradient: Tensor, call: Call) -> None:
        with self._bus.suspended():
            watches.show(tap, name, gradient, call)

    def _match(self, path: str) -> tuple[ByKind, ByKind]:
        def matching(taps: ByKind) -> ByKind:
            found = {k: [t for t in taps[k] if t.selector.matches(path)] for k in MODULE_KINDS}
            return {kind: each for kind, each in found.items() if each}

        self._by_path[path] = matching(self._watching), matching(self._changing)
        return self._by_path[path]

    # Everything else. The runtime calls these inside a suspension.

    def on_batch(self, batch: Batch) -> None:
        if taps := self._watching["batch"]:
            watches.show_named(taps, batch.fields, self._number, {})

    def on_loss(self, loss: Callable[[], Tensor | None], pick: str | None = None) -> None:
        taps = [tap for tap in self._watching["loss"] if tap.selector.pick == pick]
        if taps and (value := loss()) is not None:
            name = str(taps[0].selector)
            call = self._number(name)
            for tap in taps:
                watches.show(tap, name, value, call)

    @property
    def watch_gradients(self) -> bool:
        return bool(self._watching["param_grad"])

    def before_update(self, weights: Callable[[], Sequence[Tensor]], scale: Any) -> None:
        """`weights` gives those of the update. Their gradients include `scale`, if any."""
        if taps := self._watching["param_grad"]:
            shown, updated = self._models.shown(buffers=False), set(map(id, weights()))
            having = {
                path: weight
                for path, weight in shown.named.items()
                if id(weight) in updated and weight.grad is not None
            }
            read = partial(self._models.shards.gradient_of, scale=scale)
            watches.show_named(taps, having, self._number, shown.other_paths, read)

    def after_update(self) -> None:
        for kind in ("param", "buffer"):
            if taps := self._watching[kind]:
                shown = self._models.shown(buffers=kind == "buffer")
                watches.show_named(taps, shown.named, self._number, shown.other_paths)

    def _on_op(self, op: Op) -> None:
        taps = [tap for tap in self._watching["op"] if tap.selector.matches(op.name)]
        if taps and not op.schema.uninitialised and not op.schema.collective:
            with self._bus.suspended():
                call = self._number(name_of("op", op.name))
                watches.show_parts(taps, op.name, op.outputs[: op.schema.results], call)

    def _number(self, name: str) -> Call:
        return self._numbering.next(name, self._current.batch, self._current.training)


def _is_inside(tap: Tap) -> bool:
    """The root's values can be watched from outside a compiled model."""
    return not tap.observes or (tap.selector.kind in MODULE_KINDS and tap.selector.glob != ROOT)


def _due(taps: Sequence[Tap], index: int) -> ByKind:
    due: ByKind = defaultdict(list)
    for tap in taps:
        if tap.when is None or tap.when(index):
            due[tap.selector.kind].append(tap)
    return due


def _listed(*tables: ByKind) -> list[Tap]:
    return [tap for table in tables for kind in sorted(table) for tap in table[kind]]
