"""Sees module calls, through `nn.Module.__call__` itself.

Module hooks would not do: they change what Dynamo compiles, keep `nn.TransformerEncoder` off its
fast path, and travel with copies and pickles of the model.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Protocol

import torch
from torch import nn

from opwatch import _torch
from opwatch.bus.source import LEAF_CODE, NOWHERE, Site, find_site
from opwatch.bus.suspension import ThreadState
from opwatch.discovery.models import Member, Models

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class RootListener(Protocol):
    """Is told of each outermost call. It gets back what `forward_began` returned."""

    def forward_began(self, module: nn.Module, arguments: Arguments) -> Any: ...

    def forward_ended(self, token: Any, output: Any) -> None: ...

    def forward_failed(self, token: Any, error: BaseException) -> None: ...


class Interceptor(Protocol):
    def around(
        self, member: Member, invoke: Callable[..., Any], module: nn.Module, arguments: Arguments
    ) -> Any: ...


class Calls:
    """The stack of running modules. Only the outermost call costs anything, unless `detailed`."""

    def __init__(self, models: Models) -> None:
        self.models = models
        #: For each call, its module's path, its site, and any code from `LEAF_CODE`.
        self.stack: list[tuple[str | None, Site, CodeType | None]] = []
        self.detailed = False  # follow every call, which only eager code allows
        self.locating = False  # and find the line of each
        self.interceptor: Interceptor | None = None
        self.rerun_site: Site | None = None  # where the call that is being rerun was first made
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

    def replacement(self, original: Callable[..., Any], roots: RootListener) -> Callable[..., Any]:
        """What stands in for `nn.Module.__call__`. Compiled code keeps it after we have left."""
        thread, stack, models = self.thread, self.stack, self.models
        is_compiling, hidden = torch.compiler.is_compiling, _torch.never_compiled
        began, ended = hidden(roots.forward_began), hidden(roots.forward_ended)
        failed, register = hidden(roots.forward_failed), hidden(models.register)

        @_torch.not_compiled_itself
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.passing:
                return original(module, *args, **kwargs)
            return run(module, args, kwargs)

        @_torch.not_compiled_itself
        def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            in_backward = _torch.current_node() is not None
            if not in_backward and threading.get_ident() != self.training_thread:
                return original(module, *args, **kwargs)
            outermost = not stack and not in_backward
            if outermost and _torch.is_tracing():
                return original(module, *args, **kwargs)
            member = models.members.get(id(module)) or register(module, outermost)
            if member is None or not (outermost or self.detailed):
                return original(module, *args, **kwargs)

            token = began(module, (args, kwargs)) if outermost else None
            site = NOWHERE
            if self.locating:
                site = find_site(sys._getframe(2), stack[-1][1] if stack else None)
                if outermost and self.rerun_site is not None:
                    site = self.rerun_site
            stack.append((member.label, site, LEAF_CODE.get(type(module))))
            if not self.detailed:
                thread.passing = True
            elif member.wrapper and (inner := _torch.uncompiled(module)) is not module:
                module, member = inner, models.members[id(inner)]
            try:
                try:
                    if self.interceptor is None or (self.detailed and member.wrapper):
                        output = original(module, *args, **kwargs)
                    else:
                        output = self.interceptor.around(member, original, module, (args, kwargs))
                finally:
                    stack.pop()
                    thread.passing = False
            except BaseException as error:
                if token is not None:
                    failed(token, error)
                raise
            if token is not None:
                ended(token, output)
            return output

        return __call__
