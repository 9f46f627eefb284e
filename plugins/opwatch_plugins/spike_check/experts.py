"""Counts the tokens that each router sends to each of its experts."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from opwatch.plugin import Context, Readout

OPS = ("topk", "max.dim", "argmax")
STARVED = 0.05  # of an even share
LONG = 50  # steps
_FEWEST_READINGS, _FEWEST_DUE = (
    5,
    100,
)  # The second is of tokens that an even share would have been.
_MOST_EXPERTS = 4096
_ROUTER, _EXPERTS = re.compile("rout|gat|switch", re.I), re.compile("expert", re.I)


class Mixture(NamedTuple):
    path: str
    router: str
    #: A list of modules, or the module whose tensors have a slice for each expert.
    experts: str
    size: int


class Call(NamedTuple):
    #: The mixtures that it may be of. Only compiled code leaves several.
    among: list[Mixture]
    is_direct: bool
    readout: Readout


class Experts:
    def __init__(self, context: Context) -> None:
        #: After how many steps it wants its next reading, if that is urgent.
        self.every: int | None = None
        self._context = context
        self._mixtures: dict[int, list[Mixture]] = {}  # by their number of experts
        #: For each router and starved expert: since which step, readings, tokens had and due.
        self._starved: dict[str, dict[int, list[float]]] = {}
        self._reported: dict[str, list[int]] = {}

    def hear(
        self, op: str, given: dict[str, Any], result: Any, running: Callable[[], str]
    ) -> list[Call]:
        scores = given["self"]
        if scores.dim() < 2 or given["dim"] not in (-1, scores.dim() - 1):
            return []
        size = scores.shape[-1]
        if not (scores.is_floating_point() and 1 < size <= _MOST_EXPERTS):
            return []
        if size not in self._mixtures:
            self._mixtures[size] = _mixtures(self._context.named_modules(), size)
        if not self._mixtures[size]:
            return []
        path, mixtures = running(), self._mixtures[size]
        own = [each for each in mixtures if path in (each.path, each.router)]
        inside = [each for each in mixtures if op == "topk" and _is_inside(each.path, path)]
        chosen = result if op == "argmax" else result[1]
        return [Call(own[:1] or inside, bool(own), Readout.of(chosen))] if own or inside else []

    def see(self, step: int, calls: list[Call]) -> None:
        direct = [(call.among[0], call) for call in calls if call.is_direct]
        among = calls[0].among if calls else []
        if not direct and calls and len(calls) % len(among) == 0:
            direct = [(among[n % len(among)], c) for n, c in enumerate(calls) if c.among == among]
        loads: dict[Mixture, Any] = {}
        for mixture, call in direct:
            counts = np.bincount(call.readout.wait().numpy().ravel(), minlength=mixture.size)
            loads[mixture] = loads.get(mixture, 0) + counts
        self.every = None
        found = [(m, lost) for m, load in loads.items() if (lost := self._follow(step, m, load))]
        if found:
            mixture, lost = max(found, key=lambda each: len(each[1]))
            self._report(step, mixture, lost, loads[mixture], [each.router for each, _ in found])

    def _follow(self, step: int, mixture: Mixture, load: Any) -> list[int]:
        """The experts that have starved for long, if that is news."""
        even, before = float(load.mean()), self._starved.get(mixture.router, {})
        starved = self._starved[mixture.router] = {}
        for expert in np.flatnonzero(load <= max(4 * STARVED * even, 1)).tolist():
            since, readings, had, due = before.get(expert, (step, 0, 0, 0))
            if had + load[expert] <= STARVED * (due + even):
                starved[expert] = [since, readings + 1, had + int(load[expert]), due + even]
        lost = [
            expert
            for expert, (since, readings, _, due) in starved.items()
            if step - since >= LONG and readings >= _FEWEST_READINGS and due >= _FEWEST_DUE
        ]
        known = self._reported.get(mixture.router, [])
        if len(starved) > 2 * len(known) and even >= 4:
            self.every = 10
        if len(lost) <= 2 * len(known):
            return []
        self._reported[mixture.router] = lost
        return lost

    def _report(
        self, step: int, mixture: Mixture, lost: list[int], load: Any, routers: list[str]
    ) -> None:
        since = int(max(self._starved[mixture.router][each][0] for each in lost))
        shares, others = (load / load.sum()).tolist(), len(routers) - 1
        listed = ", ".join(map(str, lost[:16])) + (", ..." if lost[16:] else "")
        message = (
            f"{mixture.router} has sent almost no tokens to {len(lost)} of its {mixture.size} "
            f"experts ({listed}) since step {since}; the busiest gets {max(shares):.0%}"
        )
        holder = dict(self._context.named_modules())[mixture.experts]
        is_list = isinstance(holder, nn.ModuleList | nn.ModuleDict)
        parts = [m for n, m in enumerate(holder.children()) if n in lost] if is_list else [holder]
        own = {id(p) for part in parts for p in part.parameters() if is_list or p.dim() > 2}
        self._context.report_problem(
            "expert_collapse",
            message + (f", and likewise in {others} more" if others else ""),
            "Add a load-balancing loss or raise its weight, or lower the router's learning rate",
            # A trained mixture has a few experts that narrow data never needs.
            level="warning" if 8 * len(lost) >= mixture.size else "info",
            step=step,
            module=mixture.router,
            parameters=[n for n, p in self._context.named_parameters().items() if id(p) in own],
            evidence={"experts": lost, "since": since, "shares": shares, "routers": routers},
        )

    def state_dict(self) -> dict[str, Any]:
        return {"starved": self._starved, "reported": self._reported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._starved, self._reported = state["starved"], state["reported"]


def _mixtures(modules: list[tuple[str, nn.Module]], size: int) -> list[Mixture]:
    """Modules with a weight that gives `size` scores, and as many experts.

    A classifier with as many classes as layers has those shapes too, so a name must agree.
    """
    found = []
    for path, module in modules:
        parts = [("", module), *module.named_children()]
        holders = [name for name, part in parts if _holds_experts(name, part, size)]
        routers = [
            (name, f"{name}.{weight}")
            for name, part in (parts if holders else ())
            if not (name and name in holders)
            for weight, p in part.named_parameters(recurse=bool(name))
            if p.dim() == 2 and size in p.shape and weight.count(".") < 2
        ]
        named = [name for name, weight in routers if _ROUTER.search(weight)]
        if routers and (named or any(map(_EXPERTS.search, holders))):
            holder = max(holders, key=lambda name: bool(_EXPERTS.search(name)))
            router = (named or [routers[0][0]])[0]
            found.append(Mixture(path, _joined(path, router), _joined(path, holder), size))
    return [m for m in found if not any(o is not m and _is_inside(o.path, m.path) for o in found)]


def _holds_experts(name: str, part: nn.Module, size: int) -> bool:
    if name and isinstance(part, nn.ModuleList | nn.ModuleDict):
        return len(part) == size
    is_named = bool(_EXPERTS.search(name))
    weights = part.parameters(recurse=is_named)
    return any(
        len(p) == size if p.dim() > 2 else is_named and p.numel() % size == 0 for p in weights
    )


def _joined(path: str, name: str) -> str:
    return ".".join(filter(None, (path, name)))


def _is_inside(path: str, outer: str) -> bool:
    return not outer or path.startswith(f"{outer}.")
