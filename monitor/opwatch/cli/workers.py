"""Has the workers that a script starts watch themselves, into the script's run folder."""

from __future__ import annotations

import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.multiprocessing

from opwatch import monitor as monitors
from opwatch import patching
from opwatch.cli.orders import Orders
from opwatch.distributed.launch import Launch, new_name
from opwatch.errors import StoppedByCheck
from opwatch.events.writer import Event
from opwatch.integrations._lending import watching
from opwatch.monitor import Monitor

_TRAINED, _RAISED = range(2)


class Workers:
    """`leave` ends the parent's own monitor, once its workers turn out to do the training."""

    def __init__(self, orders: Orders, monitor: Monitor, leave: Callable[[], None]) -> None:
        self._orders, self._runtime, self._leave = orders, monitor._runtime, leave
        self._news: list[Any] = []  # for each call of `spawn`, memory that its workers write to
        self._process = os.getpid()

    @property
    def trained(self) -> bool:
        return any(each[_TRAINED] for each in self._news)

    @property
    def raised(self) -> bool:
        """Whether a finding has stopped one."""
        return any(each[_RAISED] for each in self._news)

    @contextmanager
    def followed(self) -> Iterator[None]:
        spawn = import_module("torch.multiprocessing.spawn")
        with ExitStack() as undo:
            for owner, name, handler in (
                (spawn, "start_processes", self._spawn),
                (torch.multiprocessing, "start_processes", self._spawn),
                (spawn.ProcessContext, "join", self._join),
                (subprocess.Popen, "__init__", self._open),
            ):
                patched = self._patched(getattr(owner, name), handler)
                undo.callback(patching.replace(owner, name, patched))
            yield

    def _patched(self, original: Callable[..., Any], handler: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() != self._process:  # a forked child's own children are not followed
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        return patched

    # torch.multiprocessing

    def _spawn(
        self, original: Any, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any
    ) -> Any:
        """Each call's workers are an attempt of their own."""
        self._news.append(news := multiprocessing.RawArray("b", 2))
        own = self._runtime.events.settle()
        name, number = own.name if own.unique else new_name(), own.round + len(self._news)
        launch = Launch(name, world_size=nprocs, round=number)
        # While they run, what the parent does without a backward is no step.
        self._runtime.driver.had_backward = True
        return original(_Followed(fn, self._orders, launch, news), args, nprocs, *more, **options)

    def _join(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if self.trained and self._runtime.is_watching:
                self._leave()

    # A script that starts itself again for each further rank, as Lightning does

    def _open(self, original: Any, process: Any, args: Any, *more: Any, **options: Any) -> None:
        variables = options.get("env") or {}
        is_rank = variables.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))
        if is_rank and isinstance(args, list | tuple) and _runs_this_script(list(map(str, args))):
            orders = replace(self._orders, launch=self._runtime.events.launch_name)
            args = [args[0], "-m", "opwatch", "run", *args[1:]]
            options["env"] = {**variables, **orders.as_variables()}
        original(process, args, *more, **options)


def _runs_this_script(command: list[str]) -> bool:
    main = sys.modules["__main__"]
    match command:
        case [sys.executable, "-m", name, *_]:
            return main.__spec__ is not None and name == main.__spec__.name
        case [sys.executable, path, *_]:
            return Path(path).resolve() == Path(main.__file__ or "").resolve()
    return False


@dataclass(frozen=True)
class _Followed:
    """Stands for the function that was given to `spawn`."""

    function: Callable[..., Any]
    orders: Orders
    launch: Launch
    news: Any

    def __call__(self, index: int, *args: Any) -> Any:
        monitor = self.orders.monitor(replace(self.launch, rank=index))
        runtime = monitor._runtime

        def note(event: Event) -> None:
            self.news[_TRAINED] |= runtime.driver.had_backward

        def give_way() -> None:
            self.news[_TRAINED] = True
            runtime.events.withdraw()
            watched.close()

        runtime.events.subscribers.append(note)
        try:
            with ExitStack() as watched:
                watched.enter_context(watching(monitor))
                watched.enter_context(monitors.giving_way(give_way))
                result = self.function(index, *args)
                if runtime.machine.step is None:  # A worker that had other work leaves no trace.
                    runtime.events.withdraw()
                return result
        except StoppedByCheck:
            self.news[_RAISED] = True
            raise
