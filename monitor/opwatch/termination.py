"""SIGTERM, as in preemption: write out what is buffered, then let the signal take its course."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from signal import SIGTERM
from types import FrameType
from typing import Any

from opwatch import patching
from opwatch.bus.suspension import Suspension

# Together they stay under the 30 s that torchrun, Slurm and Kubernetes leave before SIGKILL.
STUCK_S = 1.0  # until a main thread that has not run the handler counts as stuck
ENTER_S = 3.0  # for the plugins' running hooks to return
WRITE_S = 15.0
END_S = 7.0


class Termination:
    """Our handler stays in front of the script's, which `signal.signal` only records meanwhile.

    The writing is done on another thread, since the signal may interrupt a hook, and since each
    wait needs a limit.
    """

    def __init__(
        self,
        suspension: Suspension,
        write_out: Callable[[], None],
        log_end: Callable[[], None],
    ) -> None:
        self.has_come = False
        self._suspension, self._write_out, self._log_end = suspension, write_out, log_end
        self._signal, self._getsignal = signal.signal, signal.getsignal
        self._scripts: Any = signal.SIG_DFL
        self._handled_at = -float("inf")
        self._deferred: list[threading.Thread] = []
        self._sent_again = 0
        self._undo: ExitStack | None = None

    def install(self) -> None:
        """Python allows a handler only on the main thread, and cannot call one that C has set."""
        found = self._getsignal(SIGTERM)
        if threading.current_thread() is not threading.main_thread() or found is None:
            return
        self._undo = undo = ExitStack()
        self._record(self._signal, SIGTERM, found)
        undo.callback(self._step_aside)
        undo.callback(patching.wrap_method(signal, "signal", self._record))
        undo.callback(patching.wrap_method(signal, "getsignal", self._recorded))
        self._listen(undo)
        _installed.append(self)
        undo.callback(_installed.clear)

    def remove(self) -> None:
        """A signal that is still in hand takes its course first."""
        for thread in self._deferred:
            thread.join()
        undo, self._undo = self._undo, None
        if undo is not None:
            with suppress(ValueError):  # left on another thread; the handler then only passes on
                undo.close()

    # The script's view

    def _record(self, original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
        if signalnum != SIGTERM:
            return original(signalnum, handler)
        # Child processes inherit SIG_IGN, and the call itself refuses what is no handler.
        stays_behind = handler == signal.SIG_DFL or callable(handler)
        before = self._as_seen(original(SIGTERM, self._handle if stays_behind else handler))
        self._scripts = handler
        return before

    def _recorded(self, original: Callable[[int], Any], signalnum: int) -> Any:
        return self._as_seen(original(signalnum))

    def _as_seen(self, handler: Any) -> Any:
        return self._scripts if handler == self._handle else handler

    def _step_aside(self) -> None:
        if self._is_in_front():
            self._signal(SIGTERM, self._scripts)

    def _is_in_front(self) -> bool:
        """Code that held `signal.signal` from before may replace our handler, and then call it."""
        return bool(self._getsignal(SIGTERM) == self._handle)

    # The signal

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self._handled_at = time.monotonic()
        if self._sent_again:
            self._sent_again -= 1
            self._pass_on(frame)
        elif self._undo is not None and self._suspension.thread.suspended:
            self._deferred.append(_started(self._settle_and_send_again))
        else:
            try:
                self._settle()
            finally:
                self._pass_on(frame)

    def _settle_and_send_again(self) -> None:
        self._settle()
        self._sent_again += 1
        signal.pthread_kill(threading.main_thread().ident or 0, SIGTERM)

    def _settle(self) -> None:
        """Write out. If the script has no handler, log the end too and do not return."""
        self.has_come, entered = True, threading.Event()
        # The default does nothing to a container's first process.
        is_fatal = self._scripts == signal.SIG_DFL and self._is_in_front() and os.getpid() != 1

        def write() -> None:
            with self._suspension.exclusive():
                entered.set()
                try:
                    self._write_out()
                finally:
                    if is_fatal:  # here, so that no step follows the end
                        self._die()

        writer = _started(write)
        if entered.wait(ENTER_S):
            writer.join(WRITE_S)
        if is_fatal:
            self._die()

    def _die(self) -> None:
        _started(self._log_end).join(END_S)
        # Unlike `signal.signal`, this works on any thread.
        ctypes.pythonapi.PyOS_setsig(int(SIGTERM), None)
        os.kill(os.getpid(), SIGTERM)

    def _pass_on(self, frame: FrameType | None) -> None:
        def leave(original: Callable[[int], None], status: int) -> None:
            _started(self._log_end).join(END_S)
            original(status)

        if callable(self._scripts):
            put_back = patching.wrap_method(os, "_exit", leave)
            try:
                self._scripts(SIGTERM, frame)
            finally:
                put_back()

    # A main thread that is stuck

    def _listen(self, undo: ExitStack) -> None:
        """A handler runs only between bytecodes, so it would not end a rank in a hung collective.

        The wakeup descriptor tells of the signal at once. There is one, and asyncio may have it.
        """
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        undo.callback(os.close, reading)
        undo.callback(os.close, writing)
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
            return
        listener = _started(lambda: self._back_up(reading))

        def stop() -> None:
            if listener.is_alive():  # not in a forked child
                os.write(writing, b"\0")
                listener.join()
            if (now := signal.set_wakeup_fd(-1)) != writing:
                signal.set_wakeup_fd(now)

        undo.callback(stop)

    def _back_up(self, reading: int) -> None:
        while 0 not in (signals := os.read(reading, 256)):
            if SIGTERM in signals:
                came = time.monotonic()
                while self._handled_at < came - STUCK_S and self._is_in_front():
                    if time.monotonic() > came + STUCK_S:
                        self._settle()
                        break
                    time.sleep(0.02)


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="opwatch-sigterm", daemon=True)
    thread.start()
    return thread


_installed: list[Termination] = []
_forking = threading.local()


def _before_fork() -> None:
    """Until a child has let go of the descriptor, a signal to it would look like its parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM]) if _installed else None


def _after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    for termination in _installed[:]:
        termination.remove()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
