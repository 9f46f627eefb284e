"""Every plugin's watches and transforms, and the moments at which they fire."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.batches.batch import Batch
from opwatch.bus.calls import Arguments
from opwatch.bus.dispatch import Listener
from opwatch.bus.op import Op
from opwatch.discovery.models import Member
from opwatch.discovery.optimizers import parameters_of
from opwatch.errors import ConfigError
from opwatch.steps.passes import Pass
from opwatch.taps import transforms, watches
from opwatch.taps.numbering import Call, Numbering
from opwatch.taps.parameters import Parameters
from opwatch.taps.selected import Tap, name_of, parts
from opwatch.taps.selector import ROOT
from opwatch.text import nearest

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker

_MODULE_KINDS = ("input", "module", "grad")
ByKind = dict[str, list[Tap]]


class Taps:
    def __init__(self, tracker: Tracker) -> None:
        self.watches: list[Tap] = []
        self.transforms: list[Tap] = []
        self.listeners: list[Listener] = []  # for `op:` watches
        self.need_modules = False
        self._tracker = tracker
        self._watching: ByKind = defaultdict(list)
        self._changing: ByKind = defaultdict(list)
        self._by_path: dict[str, tuple[ByKind, ByKind]] = {}
        self._numbering = Numbering()
        self._until_next_step = ExitStack()
        self._parameters = Parameters(tracker, lambda: self._numbering)

    def plan(self, index: int) -> None:
        """Pick the taps that are due in step `index`."""
        self._until_next_step.close()
        self._numbering = Numbering()
        watching, changing = _due(self.watches, index), _due(self.transforms, index)
        if _listed(watching, changing) != _listed(self._watching, self._changing):
            self._by_path = {}
        self._watching, self._changing = watching, changing
        on_modules = [tap for kind in _MODULE_KINDS for tap in watching[kind]]
        changes = any(changing.values())
        # The root's values can be had from outside a compiled model.
        self.need_modules = changes or any(tap.selector.glob != ROOT for tap in on_modules)
        self.listeners = [Listener(self._on_op)] if watching["op"] else []
        self._tracker.calls.interceptor = self if changes or on_modules else None
        self._parameters.replace(changing["param"])

    def remove(self, plugin: str) -> None:
        """From the next `plan` on. Until then, the plugin's guard keeps its taps from firing."""
        self.watches = [tap for tap in self.watches if tap.plugin != plugin]
        self.transforms = [tap for tap in self.transforms if tap.plugin != plugin]

    def close(self) -> None:
        self._until_next_step.close()
        self._parameters.replace([])

    @contextmanager
    def rerunning(self) -> Iterator[None]:
        before = self._watching, self._by_path, self._numbering
        self._watching, self._by_path, self._numbering = defaultdict(list), {}, Numbering()
        try:
            yield
        finally:
            self._watching, self._by_path, self._numbering = before

    # Modules

    def evaluation_call(self) -> None:
        self._numbering.restart_evaluation()

    def around(
        self, member: Member, invoke: Callable[..., Any], module: nn.Module, arguments: Arguments
    ) -> Any:
        path, bus, (args, kwargs) = member.path, self._tracker.bus, arguments
        watching, changing = self._by_path.get(path) or self._match(path)
        if not (watching or changing):
            return self._parameters.invoke(invoke, module, args, kwargs)
        call = self._numbering.call(path, self._tracker.batch, self._tracker.training)
        if "input" in watching or "input" in changing:
            given = self._pass("input", path, dict(enumerate(args)) | kwargs, call)
            args = tuple(map(given.__getitem__, range(len(args))))
            kwargs = kwargs and {name: given[name] for name in kwargs}
        output = self._parameters.invoke(invoke, module, args, kwargs)
        if "module" in watching or "module" in changing:
            output = self._pass("module", path, output, call)
        if "grad" in watching or "grad" in changing:
            with bus.paused(differentiable=True):
                first = Call(call.number, call.batch, call.training)
                changes = changing.get("grad", ())
                transforms.change_gradients(
                    changes, path, output, first, bus, self._until_next_step
                )
                for tap in watching.get("grad", ()):
                    self._hook(tap, path, output, partial(self._show_gradient, call=first))
        return output

    def _pass(self, kind: str, path: str, value: Any, call: Call) -> Any:
        (watching, changing), bus = self._by_path[path], self._tracker.bus
        value = transforms.change_parts(changing.get(kind, ()), path, value, call, bus)
        if kind in watching and not call.recomputed:
            with bus.paused():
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
        with self._tracker.bus.paused():
            watches.show(tap, name, gradient, call)

    def _match(self, path: str) -> tuple[ByKind, ByKind]:
        def matching(taps: ByKind) -> ByKind:
            found = {k: [t for t in taps[k] if t.selector.matches(path)] for k in _MODULE_KINDS}
            return {kind: each for kind, each in found.items() if each}

        self._by_path[path] = matching(self._watching), matching(self._changing)
        return self._by_path[path]

    # Everything else. The bus is paused.

    def on_batch(self, batch: Batch) -> None:
        if taps := self._watching["batch"]:
            watches.show_named(taps, batch.fields, self._number, {})

    def on_loss(self, current: Pass) -> None:
        if (taps := self._watching["loss"]) and current.loss is not None:
            call, loss = self._number("loss"), current.unscaled_loss()
            for tap in taps:
                watches.show(tap, "loss", loss, call)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if taps := self._watching["param_grad"]:
            own = None if optimizer is None else {id(p) for p in parameters_of(optimizer)}
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            tied = self._tracker.models.other_paths(buffers=False)
            for path, parameter in self._tracker.models.parameters().items():
                gradient = parameter.grad if own is None or id(parameter) in own else None
                if gradient is not None and watches.wanting(taps, path, tied):
                    value = gradient if scale is None else gradient / scale
                    watches.show_named(taps, {path: value}, self._number, tied)

    def after_update(self) -> None:
        models = self._tracker.models
        for kind, tensors in ("param", models.parameters), ("buffer", models.buffers):
            if taps := self._watching[kind]:
                tied = models.other_paths(buffers=kind == "buffer")
                watches.show_named(taps, tensors(), self._number, tied)
        for tap in _listed(self._watching, self._changing):
            if not (tap.fired or tap.reported or tap.guard.failure):
                tap.missed = True
                if self._is_telling(tap):
                    self._report(tap)

    def _on_op(self, op: Op) -> None:
        taps = [tap for tap in self._watching["op"] if tap.selector.matches(op.name)]
        if taps and not op.schema.uninitialised and not op.schema.collective:
            with self._tracker.bus.paused():
                call = self._number(name_of("op", op.name))
                watches.show_parts(taps, op.name, op.outputs[: op.schema.results], call)

    def _number(self, name: str) -> Call:
        return self._numbering.next(name, self._tracker.batch, self._tracker.training)

    # Selectors that match nothing

    def check_names(self) -> None:
        """With the models given, a misspelt path is known at the start."""
        for tap in (*self.watches, *self.transforms) if self._tracker.models.given else ():
            names = self._names(tap)
            if names is not None and not any(map(tap.selector.matches, names)):
                raise ConfigError(self._complaint(tap))

    def _is_telling(self, tap: Tap) -> bool:
        """Whether this step should have fired `tap`, unlike one of a pass over the data alone."""
        tracker = self._tracker
        step = tracker.step
        worked = step is not None and bool(step.forwards or step._stepped)
        return worked and (tracker.models.in_use or self._names(tap) is None)

    def report_unused(self) -> None:
        models = self._tracker.models
        # Paths prove nothing once the model is gone, or in a script that never got to work.
        judged = models.in_use or (self._tracker.steps_ended and not models.any_found)
        for tap in (*self.watches, *self.transforms):
            names = self._names(tap) if judged else None
            unmatched = names is not None and not any(map(tap.selector.matches, names))
            if (unmatched or tap.missed) and not (tap.fired or tap.reported):
                self._report(tap)

    def _report(self, tap: Tap) -> None:
        tap.reported = True
        fields = {"selector": str(tap.selector), "message": self._complaint(tap)}
        self._tracker.events.logger(tap.plugin).warning("selector_unmatched", **fields)

    def _complaint(self, tap: Tap) -> str:
        names, selector = self._names(tap), tap.selector
        if names is None and selector.kind == "batch" and self._tracker.batch is not None:
            names = list(self._tracker.batch.fields)
        models = self._tracker.models
        gone = selector.kind != "batch" and models.any_found and not models.in_use
        if names is None or gone or any(map(selector.matches, names)):
            return f"{tap.plugin}: the selector {str(selector)!r} got no tensor in its first step"
        close = nearest(selector.glob, [name or ROOT for name in names], cutoff=0)
        hint = "" if close is None else f"; the nearest is '{selector.kind}:{close}'"
        return f"{tap.plugin}: the selector {str(selector)!r} matches nothing{hint}"

    def _names(self, tap: Tap) -> list[str] | None:
        models, kind = self._tracker.models, tap.selector.kind
        if kind in _MODULE_KINDS:
            return models.paths()
        if kind in ("param", "param_grad", "buffer"):
            return models.tensor_paths(buffers=kind == "buffer")
        return None


def _due(taps: list[Tap], index: int) -> ByKind:
    due: ByKind = defaultdict(list)
    for tap in taps:
        if tap.when is None or tap.when(index):
            due[tap.selector.kind].append(tap)
    return due


def _listed(*tables: ByKind) -> list[Tap]:
    return [tap for table in tables for kind in sorted(table) for tap in table[kind]]
