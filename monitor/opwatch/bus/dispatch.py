"""The dispatch mode that shows ops to plugins, and its switch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.bus.calls import Calls
from opwatch.bus.collector import Collector
from opwatch.bus.locator import Locator
from opwatch.bus.op import Op
from opwatch.bus.schema import Schema
from opwatch.hosting.guard import Guard

OpHook = Callable[[Op], None]
_schemas: dict[int, Schema] = {}  # by the id of the op, whose own hash runs Python code
_kept_ops: list[Any] = []


@dataclass(eq=False, slots=True)
class Listener:
    on_op: OpHook
    before_write: OpHook | None = None
    views: bool = True
    when: Callable[[int], bool] | None = None
    guard: Guard | None = None

    @property
    def enabled(self) -> bool:
        return self.guard is None or self.guard.failure is None

    def failed(self, hook: str, error: Exception) -> None:
        if self.guard is None:
            raise error
        self.guard.failed(hook, error)


class Bus(_torch.DispatchMode):
    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self.locator, self.collector = Locator(calls), Collector()
        self.active = False
        self._calls = calls
        self._for_ops: tuple[Listener, ...] = ()
        self._for_views: tuple[Listener, ...] = ()
        self._before_write: tuple[tuple[Listener, OpHook], ...] = ()
        self._eager: ExitStack | None = None

    def configure(self, listeners: Sequence[Listener], module_values: bool) -> None:
        """Show ops to `listeners` from now on. Compiled code would hide ops and module values."""
        self._show_to(listeners)
        if bool(self._for_ops) != self.active:
            self.active = self._calls.locating = bool(self._for_ops)
            if self.active:
                self.locator.restart()
                self.collector.postpone()
                _torch.add_mode(self)
            else:
                _torch.remove_mode(self)
                self.collector.resume()
        self._calls.detailed = self.active or module_values
        if self._calls.detailed and self._eager is None:
            self._eager = ExitStack()
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        elif not self._calls.detailed and self._eager is not None:
            self._eager.close()
            self._eager = None

    def refresh(self) -> None:
        """Leave out the plugins that have been disabled. Unlike `configure`, safe inside an op."""
        self._show_to(self._for_ops)

    def _show_to(self, listeners: Sequence[Listener]) -> None:
        self._for_ops = tuple(each for each in listeners if each.enabled)
        self._for_views = tuple(each for each in self._for_ops if each.views)
        self._before_write = tuple((e, e.before_write) for e in self._for_ops if e.before_write)

    def paused(self, differentiable: bool = False) -> _Pause:
        """Keep the monitor's own ops and module calls, and a loader's, out of sight.

        They stay out of `torch.func` transforms too, unless they are to be `differentiable`.
        """
        return _Pause(self, self._calls, differentiable)

    @contextmanager
    def lent(self, listeners: Sequence[Listener], module_values: bool) -> Iterator[None]:
        """From inside a pause, show ops to `listeners` alone."""
        calls = self._calls
        before, was_active, was_detailed = self._for_ops, self.active, calls.detailed
        was_idle, calls.idle, self.active = calls.idle, False, False
        self.configure(listeners, module_values)
        try:
            yield
        finally:
            self.configure((), was_detailed)
            self._show_to(before)
            self.active, calls.locating, calls.idle = was_active, was_active, was_idle
            if was_active:
                self.collector.postpone()

    def announce(self, name: str, source: Tensor, result: Tensor) -> None:
        """Show work that was done out of sight as one op. Call it inside a pause."""
        if self.active:
            schema = Schema.stand_in(name)
            place = self.locator.locate(name, sys._getframe(1), [result])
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
        if not (self._for_views if schema.view else self._for_ops):
            return schema.call(*args, **kwargs)

        place = None
        if schema.writes and self._before_write and not schema.view:
            written = schema.written(args, kwargs)
            place = self.locator.locate(schema.name, sys._getframe().f_back, written)
            coming = Op(schema, place, args, kwargs, None, written)
            for listener, hook in self._before_write:
                try:
                    hook(coming)
                except Exception as error:
                    listener.failed("before_write", error)
        result = schema.call(*args, **kwargs)
        if type(result) is Tensor and not schema.writes:
            outputs = [result]
        else:
            outputs = schema.outputs(args, kwargs, result)
            if outputs and isinstance(outputs[0], _torch.FakeTensor):
                return result
        if place is None:
            place = self.locator.locate(schema.name, sys._getframe().f_back, outputs)
        op = Op(schema, place, args, kwargs, result, outputs)
        for listener in self._for_views if schema.view else self._for_ops:
            try:
                listener.on_op(op)
            except Exception as error:
                listener.failed("on_op", error)
        return result


class _Pause:
    """A class, since a generator costs several microseconds at each watched module."""

    __slots__ = ("_bus", "_calls", "_differentiable", "_plain", "_was_idle", "_was_on")

    def __init__(self, bus: Bus, calls: Calls, differentiable: bool) -> None:
        self._bus, self._calls, self._differentiable = bus, calls, differentiable

    def __enter__(self) -> None:
        self._was_on = self._bus.active and _torch.remove_mode(self._bus)
        self._was_idle, self._calls.idle = self._calls.idle, True
        self._plain = None if self._differentiable else _torch.no_transforms()
        if self._plain is not None:
            self._plain.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._plain is not None:
            self._plain.__exit__(None, None, None)
        self._calls.idle = self._was_idle
        if self._was_on and self._bus.active:
            _torch.add_mode(self._bus)


def _learn(func: Any) -> Schema:
    _kept_ops.append(func)  # so that its id stays its own
    schema = _schemas[id(func)] = Schema(func)
    return schema
