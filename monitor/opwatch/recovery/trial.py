"""Lets a plugin make a model call of its own, on the inputs of the one that is about to run."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from opwatch.bus.calls import Arguments
from opwatch.bus.dispatch import Bus
from opwatch.discovery.models import to_call_again, unwrap
from opwatch.gpu.budget import Budget
from opwatch.recovery import aside
from opwatch.recovery.snapshot import BufferSnapshot
from opwatch.taps.taps import Taps
from opwatch.tensors.tree import map_tensors, tensors_in


class ModelCall:
    """An outermost call of a watched module. It is valid only during `before_forward`."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        plugin: str,
        bus: Bus,
        taps: Taps,
        budget: Budget,
    ) -> None:
        self._module, self._arguments, self._plugin = module, arguments, plugin
        self._bus, self._taps, self._budget = bus, taps, budget

    @property
    def module(self) -> nn.Module:
        """The model, without wrappers."""
        return unwrap(self._module)

    @property
    def arguments(self) -> Arguments:
        """Its `(args, kwargs)`. Do not change them."""
        return self._arguments

    def run_aside(self) -> Any:
        """Make the call on a copy of its arguments, without gradients, and return its result.

        Only the model's own hooks and this plugin's transforms run, with `training` false. Buffers,
        modules' attributes and random generators are put back. With shards, every rank must do
        this.
        """
        models = self._bus.calls.models
        with ExitStack() as undo:
            buffers = BufferSnapshot(models, self._budget)
            buffers.take()
            undo.callback(buffers.restore)
            aside.keep_attributes(undo, models, ())
            aside.keep_generators(undo, models)
            # Autocast would keep weights that were cast without gradients, for the loop's call.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            undo.enter_context(torch.no_grad())
            args, kwargs = self._copied_arguments()
            undo.enter_context(self._bus.unheard())
            undo.enter_context(self._taps.only_transforms_of(self._plugin))
            undo.enter_context(self._bus.calls.passing(False))
            return to_call_again(self._module)(*args, **kwargs)

    def _copied_arguments(self) -> Arguments:
        """A model may overwrite its inputs, or add to a cache of keys and values among them."""
        models = self._bus.calls.models
        shared = {id(each): each for each in (*models.modules(), *models.parameters().values())}
        clones = {id(tensor): tensor.clone() for _, tensor in tensors_in(self._arguments)}
        arguments = copy.deepcopy(self._arguments, clones | shared)
        devices = None if self._module is self.module else getattr(self._module, "device_ids", None)
        if devices:  # as DDP would
            arguments = map_tensors(arguments, lambda _, tensor: tensor.to(devices[0]))
        return arguments
