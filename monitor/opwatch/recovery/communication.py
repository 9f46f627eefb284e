"""The state of DDP's communication hooks. PowerSGD's would keep a bad gradient for ever."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from opwatch import _torch


class HookSnapshot:
    def __init__(self, ddps: Iterable[nn.Module]) -> None:
        #: The names of the hooks that may keep state which `restore` leaves as it is.
        self.out_of_reach: list[str] = []
        self._saved: list[tuple[Any, dict[Any, Any]]] = []
        for hook, state in (each for ddp in ddps for each in _torch.communication_hooks(ddp)):
            stateless = state is None or isinstance(state, dist.ProcessGroup)
            if stateless and _is_pytorchs(hook):
                continue
            try:
                contents = None if stateless else _copy(_contents(state))
            except Exception:  # copying runs the objects' own code
                contents = None
            if contents is None:
                self.out_of_reach.append(getattr(hook, "__qualname__", type(hook).__name__))
            else:
                self._saved.append((state, contents))

    @property
    def is_empty(self) -> bool:
        return not (self._saved or self.out_of_reach)

    def restore(self) -> None:
        for state, saved in self._saved:
            contents = _copy(saved)
            if isinstance(state, dict):
                state.clear()
                state.update(contents)
            elif isinstance(state, list):
                state[:] = contents.values()
            else:
                for name in _contents(state).keys() - contents.keys():
                    delattr(state, name)
                for name, value in contents.items():
                    setattr(state, name, value)


def _is_pytorchs(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.")


def _contents(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict):
        return state
    if isinstance(state, list):
        return dict(enumerate(state))
    slots = [name for kind in type(state).__mro__ for name in vars(kind).get("__slots__", ())]
    names = slots if slots and not hasattr(state, "__dict__") else [*vars(state), *slots]
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


def _copy(contents: dict[Any, Any]) -> dict[Any, Any]:
    return copy.deepcopy(contents, {id(group): group for group in _torch.process_groups()})
