"""The places in PyTorch where the monitor listens. All are put back when it leaves."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as on_post_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as on_pre_step
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch
from opwatch.steps.tracker import Tracker


def replace(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


class Patches:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._unscaled = WeakIdKeyDictionary()  # what GradScaler returned -> the loss and the scale
        # If it has scaled anything since the last backward: the scale, and the first node after.
        self._scaling: tuple[Tensor, int] | None = None

    def install(self, undo: ExitStack) -> None:
        tracker = self._tracker
        self._discover(undo)
        replace(undo, nn.Module, "__call__", tracker.calls.replacement())
        for owner, name, listener in (
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaler_step),
            (Optimizer, "zero_grad", self._zero_grad),
            (nn.Module, "zero_grad", self._zero_grad),
        ):
            replace(undo, owner, name, self._around(getattr(owner, name), listener))
        for owner, name in _torch.tracers():
            replace(undo, owner, name, self._around(getattr(owner, name), self._unwatched))
        undo.enter_context(on_pre_step(self._if_ours(tracker.updates.before_step)))
        undo.enter_context(on_post_step(self._if_ours(tracker.updates.after_step)))

    def _discover(self, undo: ExitStack) -> None:
        models, optimizers = self._tracker.models, self._tracker.optimizers
        if not (models.given and optimizers.given):
            gc.collect()  # a model that is already garbage is not the run's
            for each in gc.get_objects():
                if issubclass(type(each), nn.Module) and not models.given:
                    models.note(each)
                elif issubclass(type(each), Optimizer):
                    optimizers.note(each)
            for optimizer in optimizers.given:
                optimizers.find_owners(optimizer)

        def built(original: Callable[..., None], optimizer: Optimizer, *a: Any, **k: Any) -> None:
            original(optimizer, *a, **k)
            optimizers.note(optimizer)

        replace(undo, Optimizer, "__init__", self._around(Optimizer.__init__, built))
        for handle in (
            module_hooks.register_module_module_registration_hook(
                _eager_only(lambda module, name, child: models.note(module, child))
            ),
            module_hooks.register_module_parameter_registration_hook(
                _eager_only(lambda module, name, _: models.note_tensor(module, name, False))
            ),
            module_hooks.register_module_buffer_registration_hook(
                _eager_only(lambda module, name, _: models.note_tensor(module, name, True))
            ),
        ):
            undo.enter_context(handle)

    def _is_ours(self) -> bool:
        tracker = self._tracker
        on_thread = threading.get_ident() == tracker.calls.thread
        return tracker.attached and (on_thread or _torch.current_node() is not None)

    def _if_ours(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return _torch.never_compiled(lambda *args: hook(*args) if self._is_ours() else None)

    def _around(self, original: Any, listener: Callable[..., Any]) -> Any:
        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._is_ours() and not self._tracker.is_rerun:
                return listener(original, *args, **kwargs)
            return original(*args, **kwargs)

        return _torch.never_compiled(patched)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        locator = self._tracker.bus.locator
        if locator.in_backward:  # a reentrant checkpoint's
            return original(tensors, *args, **kwargs)
        if not isinstance(tensors, Tensor | list | tuple | torch.autograd.graph.GradientEdge):
            tensors = tuple(tensors)
        given = [tensors] if isinstance(tensors, Tensor) else tensors
        roots = [root for root in given if isinstance(root, Tensor)]
        (scale, since), self._scaling = self._scaling or (None, None), None
        factor = scale
        if len(roots) == 1 and roots[0] in self._unscaled:
            (roots[0], scale), factor = self._unscaled[roots[0]], None
            node = roots[0].grad_fn
            if node is not None and since is not None and _torch.node_number(node) >= since:
                self._tracker.current_pass.loss_follows_scale = True
        self._tracker.backwards.before_backward(roots, scale, factor)
        del roots, given
        locator.in_backward = True
        try:
            value = original(tensors, *args, **kwargs)
        finally:
            locator.in_backward = False
        self._tracker.backwards.after_backward()
        return value

    def _scale(self, original: Any, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        result = original(scaler, outputs)
        if (scale := _torch.scale_of(scaler)) is not None:
            with self._tracker.bus.paused():
                scale = scale.clone()  # `update()` changes it in place
            self._scaling = scale, self._scaling[1] if self._scaling else _torch.next_node_number()
            if torch.is_tensor(result):
                self._unscaled[result] = outputs, scale
        return result

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
        updates = self._tracker.updates
        before = updates.count
        result = original(scaler, optimizer, *a, **k)
        if updates.count == before and scaler.is_enabled():
            updates.refused_by_scaler(optimizer)
        return result

    def _zero_grad(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
        self._tracker.backwards.gradients_zeroed(owner)
        original(owner, *args, **kwargs)

    def _unwatched(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A trace would record the plugins' work, and they would take its runs for training."""
        with self._tracker.bus.paused(differentiable=True):
            return original(*args, **kwargs)


def _eager_only(hook: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    """A compiled forward that assigns to a buffer runs these hooks, and must not break there."""
    hidden = _torch.never_compiled(hook)

    def eager(module: Any, name: str, value: Any) -> None:
        if not torch.compiler.is_compiling():
            hidden(module, name, value)

    return eager
