"""Listens to PyTorch's functions that clip gradients, under whatever name the loop calls them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch
from opwatch.bus.source import Site, find_site
from opwatch.discovery.optimizers import parameters_of
from opwatch.distributed.groups import is_distributed
from opwatch.drivers.protocol import Core
from opwatch.steps.clips import Clip


class Clipping:
    def __init__(self, core: Core) -> None:
        #: The one that has scaled a loss most recently.
        self.scaler: torch.amp.GradScaler | None = None
        self._core = core
        self._of_fsdp1 = WeakIdKeyDictionary()  # the models' generation, and what it clips
        self._inside = False  # `clip_grad_norm_` calls `clip_grads_with_norm_`

    def install(self, undo: ExitStack) -> None:
        for function in utils.clip_grad_norm_, utils.clip_grads_with_norm_, utils.clip_grad_value_:
            if (cell := _torch.clip_cell(function)) is not None:
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = self._around(cell.cell_contents)

    def _around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(original).parameters)

        @_torch.never_compiled
        def listened(*args: Any, **kwargs: Any) -> Any:
            step = self._core.machine.step
            if self._inside or not (self._core.is_watching and step and step.passes):
                return original(*args, **kwargs)
            self._inside = True
            try:
                return self._clip(original, args, dict(zip(names, args, strict=False)), kwargs)
            finally:
                self._inside = False

        @_torch.run_while_tracing
        def traced() -> bool:
            self._core.models.clips_unseen = True
            return True

        @_torch.not_compiled_itself
        def clip(*args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_compiling() and traced()
            return (original if is_traced else listened)(*args, **kwargs)

        return clip

    def _clip(
        self,
        original: Callable[..., Any],
        args: tuple[Any, ...],
        named: dict[str, Any],
        kwargs: dict[str, Any],
    ) -> Any:
        core, given = self._core, named | kwargs
        listed = given.get("parameters", ())
        parameters = [listed] if isinstance(listed, Tensor) else list(listed)
        if not parameters:  # PyTorch has a warning for an empty generator
            return original(*args, **kwargs)
        args, kwargs = args[1:], {key: each for key, each in kwargs.items() if key != "parameters"}
        by_value, norm = "clip_value" in given, given.get("total_norm")
        gives_l2 = not by_value and float(given.get("norm_type", 2)) == 2
        if not gives_l2 and core.measures_gradients and not _torch.is_shard(parameters[0]):
            with core.bus.suspended():
                norm = utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        with core.tape.lifted():
            result = original(parameters, *args, **kwargs)
        shards, limit = core.models.shards, given["clip_value" if by_value else "max_norm"]
        if gives_l2 and norm is None:  # Of an engine's shards it gives only this rank's norm.
            is_partial = shards.holds(parameters[0]) and is_distributed()
            norm = None if is_partial else result
        with core.bus.suspended():
            site = find_site(sys._getframe(), None)
            core.tape.clipped(original, parameters, (args, kwargs), result, site)
            if not any(engine.hides_gradients for engine in core.models.engines):
                self._note(shards.shown(parameters), limit, norm, self._is_scaled(parameters), site)
        return result

    def by_fsdp1(self, original: Any, fsdp: Any, max_norm: float, norm_type: float = 2.0) -> Any:
        """A rerun could not repeat its collective, so it is not recorded."""
        core, self._inside = self._core, True
        try:
            with core.tape.lifted():
                norm = original(fsdp, max_norm, norm_type)
        finally:
            self._inside = False
        if core.machine.step is not None and core.machine.step.passes:
            generation, shown = self._of_fsdp1.get(fsdp, (None, []))
            with core.bus.suspended():
                if generation != core.models.generation:
                    shown = core.models.shards.shown(list(fsdp.parameters()))
                    self._of_fsdp1[fsdp] = core.models.generation, shown
                is_scaled = self._is_scaled(fsdp.parameters())
                l2 = norm if float(norm_type) == 2 else None
                self._note(shown, max_norm, l2, is_scaled, find_site(sys._getframe(), None))
        return norm

    def _note(
        self, shown: list[Tensor], limit: Any, norm: Any, is_scaled: bool, site: Site
    ) -> None:
        """Inside a suspension."""
        assert self._core.machine.step is not None
        last = self._core.machine.step.passes[-1]
        scale = last.loss_scale if is_scaled else None
        last.clips.append(Clip(shown, limit, _torch.whole_value(norm), scale, site))

    def _is_scaled(self, parameters: Iterable[Tensor]) -> bool:
        if self.scaler is None or not self.scaler.is_enabled():
            return False
        unscaled = _torch.unscaled_optimizers(self.scaler)
        found = self._core.optimizers.found()
        done = {id(p) for each in found if id(each) in unscaled for p in parameters_of(each)}
        # An optimizer that is not among those found is a wrapper of one that is.
        is_wrapped = not unscaled <= set(map(id, found))
        return not is_wrapped and done.isdisjoint(map(id, parameters))
