"""What each kind of comparison gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

from opwatch.analysis.database import Row

# The order within a step. Parameters and buffers are recorded after the update.
_STAGES = {"batch": 0, "loss": 2, "grad": 3, "param_grad": 4, "param": 5, "buffer": 6}


@dataclass(frozen=True)
class Tolerance:
    """Two numbers are alike within `atol + rtol * magnitude`. `exact` asks for the same bits."""

    rtol: float
    atol: float
    exact: bool


def stage(kind: str | None) -> int:
    return _STAGES.get(kind or "", 1)


@dataclass
class Outcome:
    source: str
    compared: int = 0
    first: Row | None = None
    tensors: dict[str, Row] = field(default_factory=dict)  # those that differ
    notes: list[str] = field(default_factory=list)
    _first_order: tuple[float, ...] = ()

    def count(self, name: str, differing: int, first_step: int, largest: float, at: int) -> None:
        new = {"name": name, "source": self.source, "differing": 0, "first_step": first_step}
        tensor = self.tensors.setdefault(name, new | {"largest": largest, "largest_step": at})
        tensor["differing"] += differing
        tensor["first_step"] = min(tensor["first_step"], first_step)
        if largest > tensor["largest"]:
            tensor.update(largest=largest, largest_step=at)

    def offer(self, difference: Row, *order: float) -> None:
        """`order` places it within its step. An evaluation logged at a step came before it."""
        whole = (difference["step"], difference["training"], *order)
        if self.first is None or whole < self._first_order:
            self.first, self._first_order = {"source": self.source} | difference, whole
