"""Sees module calls, through `nn.Module.__call__` itself.

Module hooks would not do: they change what Dynamo compiles, keep `nn.TransformerEncoder` off its
fast path, and travel with copies and pickles of the model.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any, Protocol

import torch
from torch import nn

from opwatch import _torch
from opwatch.bus.headroom import with_headroom
from opwatch.bus.source import LEAF_CODE, NOWHERE, Site, find_site
from opwatch.bus.suspension import ThreadState
from opwatch.discovery.models import Member, Models

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: The attribute in which a module holds what compiled code is to do at its calls.
PROBE = "_opwatch_probe"
RUNS_EAGERLY = "compiled code runs eagerly in the steps where a plugin needs its ops or modules"


class RootListener(Protocol):
    """Is told of each outermost call. It gets back what `forward_began` returned."""

    def forward_began(self, module: nn.Module, arguments: Arguments) -> Any: ...

    def forward_ended(self, token: Any, output: Any) -> None: ...

    def forward_failed(self, token: Any, error: BaseException) -> None: ...


class Interceptor(Protocol):
    def around(
        self, member: Member, invoke: Callable[..., Any], module: nn.Module, arguments: Arguments
    ) -> Any: ...


class Gate(Protocol):
    """Stands around each call that no other is running, in backward too."""

    def open(self) -> bool:
        """Whether `close` is to follow the call."""

    def close(self) -> None: ...


class Calls:
    """The stack of running modules. Only the outermost call costs anything, unless `detailed`."""

    def __init__(self, models: Models) -> None:
        self.models = models
        #: For each call, its module's path, its site, and any code from `LEAF_CODE`.
        self.stack: list[tuple[str | None, Site, CodeType | None]] = []
        self.detailed = False  # follow every call that is not inside a graph
        self.eager = False  # and let no graph run
        self.locating = False  # and find the line of each
        self.stance = _torch.EagerStance()
        self.gate: Gate | None = None
        #: A module whose call has been intercepted at the compile wrapper around it.
        self.claimed: nn.Module | None = None
        self.interceptor: Interceptor | None = None
        self._rerun_site: Site | None = None  # where the call that is being rerun was first made
        self.thread = ThreadState()
        #: The id of the thread that trains, or 0 while no monitor is attached.
        self.training_thread = 0

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.training_thread

    @contextmanager
    def passing(self, passes: bool) -> Iterator[None]:
        """Hide this thread's module calls, or show them again."""
        before, self.thread.passing = self.thread.passing, passes
        try:
            yield
        finally:
            self.thread.passing = before

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """If calls are followed, let no graph run, and so none be compiled, meanwhile."""
        before, was_held, self.eager = self.eager, self.stance.held, self.detailed
        self.stance.hold(self.detailed)
        try:
            yield
        finally:
            self.eager = before
            self.stance.hold(was_held)

    @contextmanager
    def from_site(self, site: Site | None, is_root: bool) -> Iterator[None]:
        """For a rerun, whose ops are to have the line that the loop made the call at."""
        if is_root:
            self._rerun_site = site
        else:
            self.stack.append((None, site or NOWHERE, None))
        try:
            yield
        finally:
            self._rerun_site = None
            if not is_root:
                self.stack.pop()

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The search for an op's line stops at this file, and takes the site on the stack."""
        return function(*args, **kwargs)

    def replacement(self, original: Callable[..., Any], roots: RootListener) -> Callable[..., Any]:
        """What stands in for `nn.Module.__call__`. Compiled code keeps it after we have left."""
        calls, thread, stack, models = self, self.thread, self.stack, self.models
        is_compiling, swap_compiler = torch.compiler.is_compiling, _torch.swap_compiler
        is_dynamo = torch.compiler.is_dynamo_compiling
        is_pytorchs = _torch.is_pytorchs_call(original)
        compiled_call, plain_call = _torch.compiled_call, _torch.plain_call

        # PyTorch's profiler takes this frame for the original's, and crashes unless it has `self`.
        @_torch.not_compiled_itself
        def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo():
                probe = self.__dict__.get(PROBE)
                if probe is not None and _torch.is_traced_to_run():
                    return probe.trace(original, self, args, kwargs)
                return original(self, *args, **kwargs)
            if thread.passing and is_pytorchs and compiled_call(self) is None:
                return plain_call(self)(*args, **kwargs)  # Most calls, and no frame is added.
            if thread.passing or is_compiling():
                return original(self, *args, **kwargs)
            runner = run_detailed if calls.detailed and not stack else run
            # After a graph break, Dynamo would compile our own work along with the module's.
            if (compiler := swap_compiler(None)) is None:
                return runner(original, self, args, kwargs)
            try:
                invoke = partial(_torch.call_with_compiler, compiler, original)
                return runner(invoke, self, args, kwargs)
            finally:
                swap_compiler(compiler)

        def run(
            invoke: Callable[..., Any],
            module: nn.Module,
            args: tuple[Any, ...],
            kwargs: dict[str, Any],
        ) -> Any:
            in_backward = _torch.current_node() is not None
            if not in_backward and threading.get_ident() != self.training_thread:
                return invoke(module, *args, **kwargs)
            outermost = not stack and not in_backward
            if outermost and _torch.is_tracing():
                return invoke(module, *args, **kwargs)
            member = models.members.get(id(module)) or models.register(module, outermost)
            if member is None or not (outermost or self.detailed) or module is self.claimed:
                return invoke(module, *args, **kwargs)

            token = roots.forward_began(module, (args, kwargs)) if outermost else None
            gate = None if stack or thread.suspended else self.gate
            closing = gate if gate is not None and gate.open() else None
            site, claimed, target = NOWHERE, self.claimed, module
            if self.locating:
                site = find_site(sys._getframe(2), stack[-1][1] if stack else None)
                if outermost and self._rerun_site is not None:
                    site = self._rerun_site
            stack.append((member.label, site, LEAF_CODE.get(type(module))))
            if not self.detailed:
                thread.passing = True
            elif member.wrapper and (inner := _torch.uncompiled(module, self.eager)) is not module:
                member = models.members[id(inner)]
                if self.eager:
                    module = target = inner
                elif not member.wrapper:
                    self.claimed = target = inner
            try:
                try:
                    if self.interceptor is None or (self.detailed and member.wrapper):
                        output = invoke(module, *args, **kwargs)
                    else:
                        bound = partial(invoke, module)
                        output = self.interceptor.around(member, bound, target, (args, kwargs))
                finally:
                    stack.pop()
                    thread.passing, self.claimed = False, claimed
                    if closing is not None:
                        closing.close()
            except BaseException as error:
                if token is not None:
                    roots.forward_failed(token, error)
                raise
            if token is not None:
                roots.forward_ended(token, output)
            return output

        run_detailed = with_headroom(run)
        return __call__
