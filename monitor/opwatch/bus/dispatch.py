"""The dispatch mode that shows ops to plugins, and its switch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.bus.calls import Calls
from opwatch.bus.collector import Collector
from opwatch.bus.locator import Locator
from opwatch.bus.op import Op
from opwatch.bus.schema import Schema
from opwatch.bus.suspension import Suspension

OpHook = Callable[[Op], None]
_schemas: dict[int, Schema] = {}  # by the id of the op, whose own hash runs Python code
_kept_ops: list[Any] = []
_getframe, _has_torch_function = sys._getframe, _torch.has_torch_function


class Owner(Protocol):
    """The plugin that a listener or a tap belongs to."""

    key: str

    @property
    def failure(self) -> Exception | None:
        """What disabled it."""

    def failed(self, hook: str, error: Exception) -> None:
        """Raise what the loop is to see, or return with the plugin disabled."""


@dataclass(frozen=True, eq=False, slots=True)
class Listener:
    on_op: OpHook
    before_write: OpHook | None = None
    views: bool = True
    when: Callable[[int], bool] | None = None
    owner: Owner | None = None

    @property
    def enabled(self) -> bool:
        return self.owner is None or self.owner.failure is None

    def failed(self, hook: str, error: Exception) -> None:
        if self.owner is None:
            raise error
        self.owner.failed(hook, error)


class Bus(_torch.DispatchMode):
    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self.calls, self.locator, self.collector = calls, Locator(calls), Collector()
        self.suspended = Suspension(calls.thread, self)
        #: If set, it is shown each generator that an op is about to draw from.
        self.before_draw: Callable[[torch.Generator], None] | None = None
        self._for_ops: tuple[Listener, ...] = ()
        self._for_views: tuple[Listener, ...] = ()
        self._before_write: tuple[tuple[Listener, OpHook], ...] = ()
        self._probed = False

    @property
    def active(self) -> bool:
        return self.suspended.mode_is_on

    def configure(
        self, listeners: Sequence[Listener], module_values: bool, probed: bool = False
    ) -> None:
        """Show ops to `listeners` from now on. Compiled code would hide ops and module values.

        With `probed`, module values are wanted that probes can take from inside compiled code.
        """
        self._show_to(listeners)
        wanted = bool(self._for_ops or self.before_draw)
        if wanted != self.active:
            self.calls.locating = wanted
            self.suspended.switch_mode(wanted)
            if wanted:
                self.locator.restart()
                self.collector.postpone()
            else:
                self.collector.resume()
        self._probed, self.calls.eager = probed, wanted or module_values
        self.calls.detailed = self.calls.eager or probed
        self.calls.stance.hold(self.calls.detailed)

    def drop_disabled(self) -> None:
        """Unlike `configure`, this is safe inside an op."""
        self._show_to(self._for_ops)

    def _show_to(self, listeners: Sequence[Listener]) -> None:
        self._for_ops = tuple(each for each in listeners if each.enabled)
        self._for_views = tuple(each for each in self._for_ops if each.views)
        self._before_write = tuple((e, e.before_write) for e in self._for_ops if e.before_write)

    @contextmanager
    def lent(
        self, listeners: Sequence[Listener], before_draw: Callable[[torch.Generator], None]
    ) -> Iterator[None]:
        """From inside a suspension, run eagerly and show ops to `listeners` alone."""
        before, was_eager, probed = self._for_ops, self.calls.eager, self._probed
        self.before_draw = before_draw
        self.configure(listeners, module_values=True)
        self.locator.restart()
        try:
            with self.suspended.lifted():
                yield
        finally:
            self.before_draw = None
            self.configure((), was_eager)
            self.configure(before, was_eager, probed)

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """Inside a suspension, keep what is announced from the listeners too."""
        before, self._for_ops = self._for_ops, ()
        try:
            yield
        finally:
            self._for_ops = before

    def announce(self, name: str, source: Tensor, result: Tensor) -> None:
        """Show work that was done out of sight as one op. Call it inside a suspension."""
        if self.active and self._for_ops:
            schema = Schema.stand_in(name)
            place = self.locator.locate(name, _getframe(1), [result])
            op = Op(schema, place, (source,), {}, result, [result])
            with torch.no_grad(), _torch.no_transforms():
                for listener in self._for_ops:
                    try:
                        listener.on_op(op)
                    except Exception as error:
                        listener.failed("on_op", error)

    def __torch_dispatch__(
        self,
        func: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        schema = _schemas.get(id(func)) or _learn(func)
        if kwargs is None:
            kwargs = {}
        if types and not schema.opaque:
            if _torch.FakeTensor in types:
                return func(*args, **kwargs)
            if any(map(_torch.has_own_dispatch, types)):
                return NotImplemented  # the subclass goes first; we see the ops that it runs
        if schema.draws and self.before_draw is not None:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, torch.Generator):
                    self.before_draw(argument)
        call = schema.call_unseen if _has_torch_function(args) and schema.native else schema.call
        listeners = self._for_views if schema.view else self._for_ops
        if not listeners:
            return call(*args, **kwargs)

        op, written = None, schema.written(args, kwargs) if schema.writes else []
        if schema.writes and self._before_write and not schema.view:
            place = self.locator.locate(schema.name, _getframe().f_back, written)
            op = Op(schema, place, args, kwargs, None, written)
            for listener, hook in self._before_write:
                try:
                    hook(op)
                except Exception as error:
                    listener.failed("before_write", error)
        result = call(*args, **kwargs)
        if type(result) is Tensor and not written:
            outputs = [result]
        else:
            outputs = schema.outputs(result, written)
            if outputs and isinstance(outputs[0], _torch.FakeTensor):
                return result
        if op is None:
            place = self.locator.locate(schema.name, _getframe().f_back, outputs)
            op = Op(schema, place, args, kwargs, result, outputs)
        else:
            op.result, op.outputs = result, outputs
            listeners = self._for_ops  # One may have failed since.
        for listener in listeners:
            try:
                listener.on_op(op)
            except Exception as error:
                listener.failed("on_op", error)
        return result


def _learn(func: Any) -> Schema:
    _kept_ops.append(func)  # so that its id stays its own
    schema = _schemas[id(func)] = Schema(func)
    return schema
