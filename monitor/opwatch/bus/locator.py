"""Gives each op its phase, module and line, and leads a backward op to its forward op."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.calls import Calls
from opwatch.bus.op import Place
from opwatch.bus.source import find_site, own_site

KEPT_NODES = 200_000
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__


class Locator:
    def __init__(self, calls: Calls) -> None:
        self.updating = False  # an optimizer is stepping
        self.in_backward = False  # also while its final callbacks run, outside any node
        self._calls = calls
        self._stack = calls.stack
        # Autograd numbers its nodes; those below `_ends[i]` were made by `_places[i]` or earlier.
        self._ends: list[int] = []
        self._places: list[Place | None] = []
        self._last_end = self._step_start = 0
        # Autograd's own threads count from zero again, so nodes made there are marked instead.
        self._unmarked: tuple[weakref.ref[Tensor], Place] | None = None
        self._marked_any = False

    def restart(self) -> None:
        """Ops ran unseen: their nodes lead nowhere."""
        self._add_nodes(_torch.next_node_number(), None)

    def next_step(self) -> None:
        """Forget all but the last step; a graph may be differentiated one step late."""
        del self._ends[: self._step_start], self._places[: self._step_start]
        self._places[:1] = [None] * min(len(self._places), 1)
        self._step_start = max(len(self._ends) - 1, 0)

    def locate(self, name: str, frame: FrameType | None, outputs: list[Tensor]) -> Place:
        node = _torch.current_node()
        if node is not None and not self.updating:
            return self._locate_in_backward(name, node, frame, outputs)
        module, site, leaf_code = self._stack[-1] if self._stack else (None, None, None)
        if site is None or frame is None or frame.f_code is not leaf_code:
            site = find_site(frame, site)
        if self.updating or self.in_backward:
            return Place(name, "optimizer" if self.updating else "backward", None, site, None)
        place = Place(name, "forward", module, site, None)
        if (end := _torch.next_node_number()) != self._last_end:
            self._add_nodes(end, place)
        return place

    def _add_nodes(self, end: int, place: Place | None) -> None:
        if len(self._ends) >= KEPT_NODES:
            self._step_start = KEPT_NODES // 2
            self.next_step()
        self._ends.append(end)
        self._places.append(place)
        self._last_end = end

    def _locate_in_backward(
        self, name: str, node: Any, frame: FrameType | None, outputs: list[Tensor]
    ) -> Place:
        if self._unmarked is not None:
            self._mark()
        recording = torch.is_grad_enabled()
        caller = _recomputing_frame(frame) if recording or self._stack else None
        if caller is not None:
            module, enclosing = self._stack[-1][:2] if self._stack else (self._owner(caller), None)
            place = Place(name, "forward", module, find_site(frame, enclosing), None)
            place.recomputed = True
        elif (forward := self._forward_of(node)) is not None:
            site = own_site(frame) or forward._site
            place = Place(name, "backward", forward.module, site, forward)
        else:
            leaf = getattr(node, "variable", None)
            module = None if leaf is None else self._calls.models.owner(leaf)
            place = Place(name, "backward", module, find_site(frame, None), None)
        if recording or caller is not None:
            if not self._calls.on_training_thread():
                self._unmarked = (weakref.ref(outputs[0]), place) if outputs else None
            elif (end := _torch.next_node_number()) != self._last_end:
                self._add_nodes(end, place)
        return place

    def _forward_of(self, node: Any) -> Place | None:
        if self._marked_any and (marked := node.metadata.get("opwatch")) is not None:
            return marked  # type: ignore[no-any-return]
        at = bisect_right(self._ends, _torch.node_number(node))
        return self._places[at] if at < len(self._places) else None

    def _mark(self) -> None:
        """An output gets its node only after its op has returned, so this runs one op late."""
        assert self._unmarked is not None
        (ref, place), self._unmarked = self._unmarked, None
        if (output := ref()) is not None and output.grad_fn is not None:
            output.grad_fn.metadata["opwatch"] = place  # type: ignore[index]
            self._marked_any = True

    def _owner(self, frame: FrameType) -> str | None:
        """The module whose method was given to `checkpoint`."""
        module = frame.f_locals.get("self")
        member = (
            self._calls.models.members.get(id(module)) if isinstance(module, nn.Module) else None
        )
        return None if member is None else member.label


def _recomputing_frame(frame: FrameType | None) -> FrameType | None:
    """The frame that a checkpoint called to recompute activations, if `frame` is below one."""
    below = frame
    while frame is not None:
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            return None
        if code.co_filename == _CHECKPOINT_FILE and code.co_name in ("recompute_fn", "backward"):
            return below
        below, frame = frame, frame.f_back
    return None
