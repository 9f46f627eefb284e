"""What the plugin keeps of each tensor between calls, and where a call's scales come from."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwatch.plugin import Context
from opwatch_plugins.fake_quant import checkpoint, noise
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource
from opwatch_plugins.fake_quant.quantizer import check_state
from opwatch_plugins.fake_quant.targets import Target


class Observers:
    def __init__(self, freeze_step: int | None, context: Context) -> None:
        self._freeze_step, self._context = freeze_step, context
        self._states: dict[str, Tensor] = {}
        self._streams: dict[str, Tensor] = {}
        self._unchecked: set[str] = set()  # loaded states that have not met their rule yet
        # Baked weights would be rounded a second time if they were scaled by their new values.
        self._baked: dict[str, Tensor | None] = {}
        self._empty = partial(context.empty, purpose="an observer's state")

    @property
    def names(self) -> list[str]:
        return list(self._states)

    def call(self, target: Target, device: torch.device, training: bool) -> QuantizerCall:
        """Give it to `keep` once it has run."""
        name, rule = target.name, target.rule
        if name in self._baked:
            return QuantizerCall(rule, ScaleSource.FROZEN, self._baked[name])
        source = self._source(target, training)
        call = QuantizerCall(rule, source, self._state(target), empty=self._empty)
        if training and rule.rounding == "stochastic":
            # Replicas of a weight round alike. Other tensors differ from rank to rank.
            rank = "" if rule.is_weight else self._context.rank
            call.stream = self._stream(name, device)
            call.key = noise.key_of(f"{target.plugin} {name} {rank}")
        return call

    def keep(self, target: Target, call: QuantizerCall) -> None:
        if call.state is not None and target.name not in self._baked:
            self._states[target.name] = call.state

    def in_evaluation(self, target: Target) -> Tensor | None:
        """The state that evaluation would use now, or None for the tensor's own scales."""
        if target.name in self._baked:
            return self._baked[target.name]
        own = self._source(target, training=False) is ScaleSource.TENSOR
        return None if own else self._state(target)

    def hold_baked(self, target: Target, state: Tensor | None) -> None:
        self._baked[target.name] = state

    def release_baked(self) -> None:
        self._baked.clear()

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.pack(self._states, self._streams)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._states, self._streams = checkpoint.unpack(saved)
        self._unchecked = set(self._states)

    def _state(self, target: Target) -> Tensor | None:
        if target.name in self._unchecked:
            check_state(self._states[target.name], target.rule, "state")
            self._unchecked.discard(target.name)
        return self._states.get(target.name)

    def _stream(self, name: str, device: torch.device) -> Tensor:
        if name not in self._streams:
            with torch.inference_mode(False):
                self._streams[name] = torch.zeros((), dtype=torch.int64, device=device)
        self._streams[name] = noise.moved(self._streams[name], device)
        return self._streams[name]

    def _source(self, target: Target, training: bool) -> ScaleSource:
        rule = target.rule
        frozen = self._freeze_step is not None and self._context.step >= self._freeze_step
        if rule.stateless:
            return ScaleSource.TENSOR
        if training:
            kept = frozen and target.name in self._states
            return ScaleSource.FROZEN if kept else ScaleSource.OBSERVER
        # A weight has moved since its last forward pass, and the next would scale it anew.
        follows = rule.is_weight and rule.observer == "abs_max" and not frozen
        return ScaleSource.TENSOR if follows else ScaleSource.FROZEN
