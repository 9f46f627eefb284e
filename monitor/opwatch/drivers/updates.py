"""Stands around each `optimizer.step()`. An update that is withheld is not run at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from opwatch import _torch, patching
from opwatch.discovery.optimizers import find_wrappers, unwrapped
from opwatch.drivers.driver import Driver
from opwatch.drivers.protocol import Core
from opwatch.recovery.controls import OptimizerUpdate, save_wrapper
from opwatch.steps.machine import Decision

_MAX_SEARCHES = 8  # each goes through the whole heap, and some loops build an optimizer a step


class _Withheld(BaseException):
    """Leaves an optimizer's code once its update is withheld. `result` is what `step()` returns."""

    def __init__(self, result: Any) -> None:
        self.result = result


class Updates:
    """The optimizer's own code is compiled as it would be. Ours between it never is."""

    def __init__(self, core: Core, driver: Callable[[], Driver], undo: ExitStack) -> None:
        self._core, self._driver, self._undo = core, driver, undo
        self._suspended, self._locator = core.bus.suspended, core.bus.locator
        self._kinds: set[type] = set()
        self._cells: set[int] = set()
        self._in_step = False  # a wrapper's or a subclass's step calls another
        self._count = 0
        self._wrappers: set[int] = set()
        self._searches = self._optimizers_searched = 0
        self._undo_wrapper: Callable[[], None] | None = None  # of the wrapper that is stepping

    @_torch.never_compiled
    def intercept(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """PyTorch's hook before any step. It cannot cancel that, so it puts us in its way."""
        if type(optimizer) in self._kinds:
            return
        self._kinds.add(type(optimizer))
        cells = _torch.step_cells(type(optimizer))
        if not cells:
            self._core.warn_once(
                "optimizer_unwatched",
                f"the updates of {type(optimizer).__name__} cannot be followed, since something "
                "has replaced its step(). No plugin is asked before them",
            )
        for cell in (each for each in cells if id(each) not in self._cells):
            self._cells.add(id(cell))
            self._undo.callback(_put_back, cell, cell.cell_contents)
            cell.cell_contents = self._around(cell.cell_contents)

    def _around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @_torch.not_compiled_itself
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            closure = args[0] if args else kwargs.get("closure")
            if isinstance(closure, nn.Module):  # as in FedProx, whose step takes the server's model
                closure = None
            if (control := self._open(optimizer, callable(closure))) is None:
                return original(optimizer, *args, **kwargs)
            try:
                try:
                    if not callable(closure) or self._moves_before_closure(control):
                        self._begin(control, None)
                    if callable(closure) and args:
                        args = (self._watched(control, closure), *args[1:])
                    elif callable(closure):
                        kwargs["closure"] = self._watched(control, closure)
                    result = original(optimizer, *args, **kwargs)
                    if self._must_run_again():
                        original(optimizer)
                except _Withheld as leaving:
                    result = leaving.result
            except BaseException:
                self._fail()
                raise
            self._end(result)
            return result

        return step

    @_torch.never_compiled
    def _watched(self, control: OptimizerUpdate, closure: Any) -> Callable[..., Any]:
        @_torch.not_compiled_itself
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._defer()
            loss = closure(*args, **kwargs)
            self._begin(control, loss)
            return loss

        return watched

    @_torch.never_compiled
    def _open(self, optimizer: Optimizer, has_closure: bool) -> OptimizerUpdate | None:
        if self._in_step or not self._core.is_watching:
            return None
        with self._suspended():
            if not self._driver().optimizer_called(optimizer, has_closure):
                return None
            self._core.tape.close()
            control = OptimizerUpdate(optimizer)
            if has_closure and self._core.rewinds:
                control.save_for_closure()
            if self._undo_wrapper is not None:
                control.on_undo(self._undo_wrapper)
        self._count += 1
        self._in_step = self._locator.updating = True
        return control

    @_torch.never_compiled
    def _moves_before_closure(self, control: OptimizerUpdate) -> bool:
        """PyTorch's own optimizers call the closure first. Others may use the gradients in hand."""
        is_pytorchs = type(control.optimizer).__module__.startswith("torch.")
        return not is_pytorchs and self._driver().has_gradients_in_hand()

    @_torch.never_compiled
    def _defer(self) -> None:
        self._locator.updating = False
        with self._suspended():
            self._core.update_deferred()
            self._core.tape.begin_pass()

    @_torch.never_compiled
    def _begin(self, control: OptimizerUpdate, result: Any) -> None:
        self._locator.updating = False
        with self._suspended():
            runs = self._driver().update_began(control)
        if not runs:
            raise _Withheld(result)
        self._locator.updating = True

    @_torch.never_compiled
    def _must_run_again(self) -> bool:
        with self._suspended():
            return self._core.update_queued()

    @_torch.never_compiled
    def _end(self, result: Any) -> None:
        self._in_step = self._locator.updating = False
        step = self._core.machine.step
        if step is None or step.updating is None:  # the optimizer never called its closure
            return
        withheld = step.decision is not Decision.APPLY
        with self._suspended():
            self._driver().update_ended()
        if withheld and self._undo_wrapper is not None:
            raise _Withheld(result)

    @_torch.never_compiled
    def _fail(self) -> None:
        self._in_step = self._locator.updating = False
        with self._suspended():
            self._core.update_failed()
            self._driver().update_given_up()

    @contextmanager
    def by_engine(self) -> Iterator[None]:
        """Around an engine's update, whose own calls of `optimizer.step()` are parts of it."""
        self._in_step = self._locator.updating = True
        try:
            yield
        except BaseException:
            self._fail()
            raise
        self._in_step = self._locator.updating = False

    # GradScaler

    def scaler_step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        before = self._count
        # The scaler must finish its call, so a withheld update goes no further out than this.
        outer, self._undo_wrapper = self._undo_wrapper, None
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._undo_wrapper = outer
        if self._count == before and scaler.is_enabled() and not self._in_step:
            with self._suspended():  # it found an overflow, and never called `optimizer.step()`
                for inner in unwrapped(optimizer):
                    self._driver().report_update(OptimizerUpdate(inner, refused=True))
        return result

    # Optimizers that only wrap another

    def watch_wrappers(self) -> None:
        """So that what they do after the inner step is left out with it."""
        count = self._core.optimizers.count
        if count != self._optimizers_searched and self._searches < _MAX_SEARCHES:
            self._optimizers_searched, self._searches = count, self._searches + 1
            for wrapper in (each for each in find_wrappers() if id(each) not in self._wrappers):
                self._wrappers.add(id(wrapper))
                around = partial(self._wrapper_step, wrapper)
                self._undo.callback(patching.wrap_method(wrapper, "step", around))

    @_torch.not_compiled_itself
    def _wrapper_step(
        self, wrapper: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._enter_wrapper(wrapper):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except _Withheld as leaving:
            return leaving.result
        finally:
            self._undo_wrapper = None

    @_torch.never_compiled
    def _enter_wrapper(self, wrapper: Optimizer) -> bool:
        """Whether it is the outermost."""
        if self._undo_wrapper is not None or self._in_step or not self._core.is_watching:
            return False
        with self._suspended():
            self._undo_wrapper = save_wrapper(wrapper)
        return True


def _put_back(cell: CellType, original: Callable[..., Any]) -> None:
    cell.cell_contents = original
