"""Follows some parameters through one step's ops, to tell where their graph is cut."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opwatch.plugin import Op, Place
from opwatch_plugins.loop_check.graph import stem
from opwatch_plugins.loop_check.probes import values_of

Reason = Literal["detach", "no_grad", "checkpoint", "function", "discrete", "item"]


@dataclass(frozen=True)
class Cut:
    reason: Reason
    op: str
    module: str | None
    source: str | None


class _Flow(NamedTuple):
    """Which parameters have gone into a tensor, as bits: with a graph, and past each cut."""

    live: int
    cuts: dict[Cut, int]


class Cuts:
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._bits = {name: 1 << at for at, name in enumerate(parameters)}
        # By address, since a rerun under DDP has other parameters with the same memory.
        self._by_address = {_address(p): self._bits[name] for name, p in parameters.items()}
        self._by_address.pop(0, None)
        self._flows = WeakIdKeyDictionary()
        self._used = self._differentiated = 0
        self._users: dict[int, tuple[Place, int]] = {}  # by the id of an op's place
        #: The cuts whose results have joined a graph again, and all that the loop has made.
        self._joined: dict[Cut, int] = {}
        self._made: dict[Cut, int] = {}
        self._without_graph: Cut | None = None  # of the stretch of ops without gradients
        self._last: Place | None = None

    def is_used(self, name: str) -> bool:
        return bool(self._used & self._bits.get(name, 0))

    def is_differentiated(self, name: str) -> bool:
        return bool(self._differentiated & self._bits.get(name, 0))

    def cut_of(self, name: str) -> Cut | None:
        """None unless one cut is established."""
        for table in self._joined, self._made:
            if found := [cut for cut, bits in table.items() if bits & self._bits.get(name, 0)]:
                return found[0] if table is self._joined or len(found) == 1 else None
        return None

    def on_op(self, op: Op) -> None:
        if op.phase == "backward":
            self._differentiated |= self._users.get(id(op.forward), (None, 0))[1]
        if op.phase != "forward":
            return
        inputs, with_gradients = op.inputs, torch.is_grad_enabled()
        last, self._last = self._last, op.place
        if with_gradients:
            self._without_graph = None
        live, cuts = self._flow_into(op, inputs)
        if not (live or cuts):
            return
        name = stem(op.name)
        builds_graph = with_gradients and name != "detach" and any(t.requires_grad for t in inputs)
        if builds_graph:
            for each, bits in cuts.items():
                self._joined[each] = self._joined.get(each, 0) | bits
            cuts = {}
        for each, bits in cuts.items():
            if each.reason == "detach":  # No forward op reads what autograd has detached.
                self._made[each] = self._made.get(each, 0) | bits
        outputs: list[Tensor | None] = [*op.outputs] or [None]
        for output in outputs:
            cut = self._cut(op, name, output, with_gradients) if live else None
            if cut is not None:
                # Autograd itself detaches what an op has saved, straight after that op.
                is_autograds = last and (last.module, last.source) == (cut.module, cut.source)
                if cut.reason != "detach" or not is_autograds or stem(last.name) == "detach":  # type: ignore[union-attr]
                    self._made[cut] = self._made.get(cut, 0) | live * (len(op.outputs) < 2)
            if output is not None and not isinstance(output, nn.Parameter):
                own = cuts if cut is None else cuts | {cut: cuts.get(cut, 0) | live}
                self._flows[output] = _Flow(0 if cut else live, own)

    def _flow_into(self, op: Op, inputs: list[Tensor]) -> _Flow:
        live, cuts = 0, dict[Cut, int]()
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter):
                if bit := self._by_address.get(_address(tensor), 0):
                    live, self._used = live | bit, self._used | bit
                    bits = self._users.get(id(op.place), (None, 0))[1]
                    self._users[id(op.place)] = op.place, bits | bit
            elif (flow := self._flows.get(tensor)) is not None:
                live |= flow.live
                for cut, bits in flow.cuts.items():
                    # An autograd Function gives its result a graph only when it returns.
                    if cut.reason in ("checkpoint", "function") and tensor.grad_fn is not None:
                        live |= bits
                    else:
                        cuts[cut] = cuts.get(cut, 0) | bits
        return _Flow(live, cuts)

    def _cut(self, op: Op, name: str, output: Tensor | None, with_gradients: bool) -> Cut | None:
        if not with_gradients:
            self._without_graph = self._without_graph or _why_no_gradients(op)
            return self._without_graph
        reason: Reason = "detach"
        if output is None:
            reason = "item"
        elif not (output.is_floating_point() or output.is_complex()):
            reason = "discrete"
        elif name != "detach":
            return None
        return Cut(reason, op.name, op.module, op.source)


def _address(parameter: Tensor) -> int:
    return values_of(parameter).data_ptr()


def _why_no_gradients(op: Op) -> Cut:
    reason: Reason = "no_grad"
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module == "torch.utils.checkpoint":
            reason = "checkpoint"
        elif module == "torch.autograd.function" and reason == "no_grad":
            reason = "function"
        elif reason != "no_grad" and not module.startswith(("torch.", "opwatch")):
            return Cut(reason, op.name, None, f"{frame.f_code.co_filename}:{line}")
    return Cut(reason, op.name, op.module, op.source)
