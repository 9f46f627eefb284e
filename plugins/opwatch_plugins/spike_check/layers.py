"""Listens to attention and to routers in a few steps, more often while either looks worrying."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from opwatch.plugin import Context, OpListener, ReadoutQueue
from opwatch_plugins.spike_check import attention, experts

_EARLY = 200  # steps
_EARLY_EVERY, _EVERY, _UNUSED_EVERY = 10, 50, 500
_MOST_CALLS = 512  # in a step


class Layers:
    """Only rank 0 listens, since all ranks have the same weights."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._attention, self._experts = attention.Attention(context), experts.Experts(context)
        self._listener = OpListener((*attention.OPS, *experts.OPS), self._hear)
        self._pending = ReadoutQueue[tuple[int, list[attention.Call], list[experts.Call]]](2)
        self._logits: list[attention.Call] = []
        self._choices: list[experts.Call] = []
        self._paths: dict[int, str] = {}
        self._step: int | None = None  # the one that is being listened to
        self._last = -_UNUSED_EVERY
        self._samples, self._is_used, self._has_failed = 0, False, False

    def begin(self, step: int) -> None:
        self.end()
        every = _EARLY_EVERY if self._samples < _EARLY // _EARLY_EVERY else _EVERY
        every = every if self._is_used or self._samples < 2 else _UNUSED_EVERY
        every = min(every, self._attention.every or every, self._experts.every or every)
        if not (0 <= step - self._last < every or self._context.rank or self._has_failed):
            self._step = self._last = step
            self._samples += 1
            self._listener.start()

    def end(self) -> None:
        if self._step is not None:
            self._listener.stop()
            readouts = [each.readout for each in self._logits] + [e.readout for e in self._choices]
            self._is_used |= bool(readouts)
            self._pending.put((self._step, self._logits, self._choices), *readouts)
            self._step, self._logits, self._choices, self._paths = None, [], [], {}
            self._attention.forget()

    def read(self, wait: bool) -> None:
        for step, logits, choices in self._pending.take(wait):
            self._attention.see(step, logits)
            self._experts.see(step, choices)

    def _hear(self, op: str, arguments: dict[str, Any], result: Any) -> None:
        is_full = len(self._logits) + len(self._choices) >= _MOST_CALLS
        if self._has_failed or is_full or not self._context.training:
            return
        try:
            if op in experts.OPS:
                self._choices += self._experts.hear(op, arguments, result, self._running)
            else:
                self._logits += self._attention.hear(op, arguments, result, self._running)
        except Exception as error:  # It would surface in the loop's own op.
            self._has_failed = True
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            message = f"attention logits and routers are no longer checked, for {op}: {why}"
            self._context.log.warning("layers_unread", message=message)

    def _running(self) -> str:
        """The path of the innermost module whose `forward` is on Python's stack."""
        self._paths = self._paths or {id(m): path for path, m in self._context.named_modules()}
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "forward":
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module) and id(owner) in self._paths:
                    return self._paths[id(owner)]
            frame = frame.f_back
        return ""

    def state_dict(self) -> dict[str, Any]:
        return {"attention": self._attention.state_dict(), "experts": self._experts.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attention.load_state_dict(state["attention"])
        self._experts.load_state_dict(state["experts"])
