"""Keeps the monitor's own work, and that of plugins and loaders, out of the monitor's sight."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from opwatch import _torch

_POLL_S = 0.0005


class Liftable(Protocol):
    def lift(self) -> None: ...

    def lower(self) -> None: ...


class ThreadState(threading.local):
    #: Nothing that this thread does is taken for the loop's.
    suspended = False
    #: Its module calls pass straight through: it is suspended, or only outermost calls matter.
    passing = False
    #: The dispatch mode goes on its stack when the suspension ends.
    holds_mode = False
    #: The function mode, which only the training thread has.
    tape: Liftable | None = None


class Suspension:
    """`with suspension():` stands around each place where the runtime calls out.

    It holds for the entering thread alone. Plugins' code runs only inside it, `on_op` aside, so
    another thread can use `exclusive` to read their state.
    """

    def __init__(self, thread: ThreadState, mode: _torch.DispatchMode) -> None:
        self.thread, self.mode = thread, mode
        self.mode_is_on = False
        # A list, whose appends and pops need no lock. One would cost every watched module.
        self.entered: list[None] = []
        self.excluding = False
        self.exclusion = threading.Lock()

    def __call__(self, differentiable: bool = False) -> _Entry:
        """The work stays out of `torch.func` transforms too, unless it is `differentiable`."""
        return _Entry(self, differentiable)

    def switch_mode(self, on: bool) -> None:
        """Call it on the training thread."""
        self.mode_is_on = on
        if self.thread.suspended:
            self.thread.holds_mode = on
        elif on:
            _torch.add_mode(self.mode)
        else:
            _torch.remove_mode(self.mode)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """From inside a suspension, let the monitor see what runs."""
        thread = self.thread
        thread.suspended = thread.passing = False
        if self.mode_is_on:
            _torch.add_mode(self.mode)
        try:
            yield
        finally:
            _torch.remove_mode(self.mode)
            thread.suspended = thread.passing = True

    def admit(self) -> None:
        self.entered.append(None)
        while self.excluding:
            self.entered.pop()
            with self.exclusion:
                self.entered.append(None)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside a suspension, for a wait that may depend on a thread that needs `exclusive`."""
        self.entered.pop()
        try:
            yield
        finally:
            self.admit()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """For a thread that does not train: wait until the others are outside, and keep them so."""
        if self.thread.suspended:
            yield
            return
        while True:
            with self.exclusion:
                self.excluding = True
                try:
                    if not self.entered:
                        with _Entry(self, differentiable=False, waits=False):
                            yield
                        return
                finally:
                    self.excluding = False
            time.sleep(_POLL_S)


class _Entry:
    """A class, since a generator costs several microseconds at each watched module."""

    __slots__ = (
        "_differentiable",
        "_guard",
        "_outermost",
        "_owner",
        "_tape",
        "_waits",
        "_was_passing",
    )

    def __init__(self, owner: Suspension, differentiable: bool, waits: bool = True) -> None:
        self._owner, self._differentiable, self._waits = owner, differentiable, waits

    def __enter__(self) -> None:
        owner, thread = self._owner, self._owner.thread
        self._outermost = not thread.suspended
        if self._outermost:
            if self._waits:
                owner.admit()
            else:
                owner.entered.append(None)
            self._was_passing = thread.passing
            thread.suspended = thread.passing = True
            thread.holds_mode = owner.mode_is_on and _torch.remove_mode(owner.mode)
            self._tape = thread.tape if _torch.current_node() is None else None
            if self._tape is not None:
                self._tape.lift()
        self._guard: Any = None if self._differentiable else _torch.no_transforms()
        if self._guard is not None:
            self._guard.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._guard is not None:
            self._guard.__exit__(None, None, None)
        if self._outermost:
            owner, thread = self._owner, self._owner.thread
            thread.suspended, thread.passing = False, self._was_passing
            if thread.holds_mode and owner.mode_is_on:
                _torch.add_mode(owner.mode)
            if self._tape is not None:
                self._tape.lower()
            owner.entered.pop()
