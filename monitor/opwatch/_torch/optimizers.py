"""Optimizers, GradScaler and clipping."""

from __future__ import annotations

import inspect
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch

_GATED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


# The optimizers that have all their state, each with what that was found for.
_gateable: WeakKeyDictionary[torch.optim.Optimizer, Any] = WeakKeyDictionary()
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def step_cells(kind: type) -> list[CellType]:
    """Where PyTorch's wrappers, which run the hooks of `step()`, keep the functions that they call.

    Every route to an update leads through one, also a reference that a scheduler took earlier.
    """
    cells, seen = [], set()
    pending = [vars(each).get("step") for each in kind.__mro__]
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            closure = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            if function.__code__ is _STEP_WRAPPER:
                cells.append(closure["func"])
            else:  # someone has wrapped the wrapper
                pending += [*inspect.getclosurevars(function).nonlocals.values()]
                pending.append(getattr(function, "__wrapped__", None))
    return cells


def has_step_wrapper(kind: type[torch.optim.Optimizer]) -> bool:
    """False for a class whose instances have never called `Optimizer.__init__`."""
    return hasattr(kind.step, "hooked")


def can_gate(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether a `found_inf` on `device` turns the coming update into one that changes nothing."""
    if type(optimizer) not in _GATED or hasattr(optimizer, "found_inf"):
        return False
    state, groups = optimizer.state, optimizer.param_groups
    if not all(group.get("fused") for group in groups):
        return False
    key = device, len(state), [len(group["params"]) for group in groups]
    if _gateable.get(optimizer) == key:
        return True
    # The optimizer copies the flag to other devices without waiting for it.
    if any(p.device != device for group in groups for p in group["params"]):
        return False
    # A gated first step would still create state, and SGD would leave it uninitialised.
    with_state = (group for group in groups if group.get("momentum", 1))
    lacking = [p for g in with_state for p in g["params"] if p.requires_grad and p not in state]
    if not lacking and all(p.requires_grad for group in groups for p in group["params"]):
        _gateable[optimizer] = key
    return all(p.grad is None for p in lacking)


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale on its device; `get_scale()` would wait for it."""
    return scaler._scale if scaler.is_enabled() else None


def unscaled_optimizers(scaler: torch.amp.GradScaler) -> set[int]:
    """The ids of those whose gradients it has unscaled since its last `update()`."""
    states = scaler._per_optimizer_states
    return {key for key, state in states.items() if state["stage"].name != "READY"}


def clip_cell(function: Any) -> CellType | None:
    """Where a clipping function keeps what it calls. Every imported name leads through it."""
    while isinstance(function, FunctionType):
        if function.__code__.co_name == "_no_grad_wrapper" and function.__closure__:
            return function.__closure__[0]
        function = getattr(function, "__wrapped__", None)
    return None
