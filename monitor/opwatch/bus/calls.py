"""Sees module calls, through `nn.Module.__call__` itself.

Module hooks would not do: they change what Dynamo compiles, keep `nn.TransformerEncoder` off its
fast path, and travel with copies and pickles of the model.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

import torch
from torch import nn

from opwatch import _torch
from opwatch.bus.source import LEAF_CODE, NOWHERE, Site, find_site
from opwatch.discovery.models import Member, Models

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class RootListener(Protocol):
    def before_root(self, module: nn.Module, arguments: Arguments) -> Any: ...

    def after_root(self, token: Any, output: Any) -> None: ...


class Interceptor(Protocol):
    def around(
        self, member: Member, invoke: Callable[..., Any], module: nn.Module, arguments: Arguments
    ) -> Any: ...


class Calls:
    """The stack of running modules. Only the outermost call costs anything, unless `detailed`."""

    def __init__(self, models: Models, roots: RootListener) -> None:
        self.models = models
        #: For each call, its module's path, its site, and any code from `LEAF_CODE`.
        self.stack: list[tuple[str | None, Site, CodeType | None]] = []
        self.detailed = False  # follow every call, which only eager code allows
        self.locating = False  # and find the line of each
        self.interceptor: Interceptor | None = None
        self.rerun_site: Site | None = None  # where the call that is being rerun was first made
        self.idle = False  # calls pass straight through
        self.thread = threading.get_ident()
        self._original = nn.Module.__call__
        self._before_root = _torch.never_compiled(roots.before_root)
        self._after_root = _torch.never_compiled(roots.after_root)
        self._meet = _torch.never_compiled(models.meet)

    def replacement(self) -> Callable[..., Any]:
        original, run, is_compiling = self._original, self._run, torch.compiler.is_compiling

        @_torch.not_compiled_itself
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.idle:
                return original(module, *args, **kwargs)
            return run(module, args, kwargs)

        return __call__

    @_torch.not_compiled_itself
    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stack = self.stack
        in_backward = _torch.current_node() is not None
        if not in_backward and threading.get_ident() != self.thread:
            return self._original(module, *args, **kwargs)
        outermost = not stack and not in_backward
        if outermost and _torch.is_tracing():
            return self._original(module, *args, **kwargs)
        member = self.models.members.get(id(module)) or self._meet(module, outermost)
        if member is None or not (outermost or self.detailed):
            return self._original(module, *args, **kwargs)

        token = self._before_root(module, (args, kwargs)) if outermost else None
        site = NOWHERE
        if self.locating:
            site = find_site(sys._getframe(2), stack[-1][1] if stack else None)
            if outermost and self.rerun_site is not None:
                site = self.rerun_site
        stack.append((member.label, site, LEAF_CODE.get(type(module))))
        if not self.detailed:
            self.idle = True
        elif member.wrapper and (inner := _torch.uncompiled(module)) is not module:
            module, member = inner, self.models.members[id(inner)]
        try:
            if self.interceptor is None or (self.detailed and member.wrapper):
                output = self._original(module, *args, **kwargs)
            else:
                output = self.interceptor.around(member, self._original, module, (args, kwargs))
        finally:
            stack.pop()
            self.idle = False
        if outermost:
            self._after_root(token, output)
        return output
