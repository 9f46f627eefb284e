"""The table of what is trained and what is frozen."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opwatch.plugin import Step
from opwatch_plugins.loop_check.membership import has_master_copies
from opwatch_plugins.loop_check.probes import size_of
from opwatch_plugins.loop_check.reporter import ancestors, any_layer
from opwatch_plugins.loop_check.run import Check, Run

_STEPS = 3  # by then, models and optimizers have been found
_MAX_ROWS = 48


class Table(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._logged = self.context.rank > 0
        self._rows: list[dict[str, Any]] = []

    def is_resting(self) -> bool:
        return self._logged

    def before_update(self, step: Step) -> None:
        """Now, since the model may be gone when the monitor leaves."""
        is_due = self.run.steps in (0, _STEPS - 1) and not (self._rows and step.updates_in_backward)
        if is_due and not self._logged:
            self._rows = self._describe()

    def on_step_end(self, step: Step) -> None:
        if not self._logged and self.run.steps >= _STEPS - 1:
            self.finish()

    def finish(self) -> None:
        if self._logged or not self._rows:
            return
        self._logged, rows = True, self._rows
        total = sum(row["elements"] for row in rows)
        trained = sum(row["elements"] for row in rows if row["state"] == "trained")
        self.context.log.info(
            "trained_parameters",
            message=f"{trained:,} of {total:,} parameters are trained",
            trained=trained,
            total=total,
            modules=rows,
        )

    def _describe(self) -> list[dict[str, Any]]:
        weights, models = self.run.weights, self.context.models
        all_held = not weights.held or has_master_copies(weights, self.context.world_size)
        # Some loops, such as a GAN's, freeze what an optimizer holds for a part of each step.
        stateful = {id(p) for each in self.context.optimizers for p in each.state}
        entries: dict[str, tuple[str, Tensor]] = {}
        for name, p in weights.named.items():
            state = "trained" if all_held or id(p) in weights.held else "not in optimizer"
            if len(models) > 1 and (lineage := weights.lineage(p)):
                name = f"{type(lineage[-1]).__name__}.{name}"
            entries[name] = state if p.requires_grad or id(p) in stateful else "frozen", p
        depth = max((name.count(".") + 1 for name in entries), default=0)
        while len(rows := _rows(entries, depth, 1 + (len(models) > 1))) > _MAX_ROWS and depth:
            depth -= 1
        return rows


def _rows(entries: dict[str, tuple[str, Tensor]], depth: int, least: int) -> list[dict[str, Any]]:
    """Each parameter counts for the outermost module whose parameters all have its state."""
    states: dict[str, set[str]] = {}
    for name, (state, _) in entries.items():
        for path in ancestors(name):
            states.setdefault(path, set()).add(state)
    groups: dict[tuple[str, str], list[tuple[str, Tensor]]] = {}
    for name, (state, p) in entries.items():
        outermost_first = ancestors(name)[::-1][least - 1 :]
        path = next((each for each in outermost_first if len(states[each]) == 1), name)
        path = ".".join(path.split(".")[:depth])
        groups.setdefault((any_layer(path), state), []).append((path, p))
    return [
        {
            "module": pattern if len({path for path, _ in group}) > 1 else group[0][0],
            "state": state,
            "tensors": len(group),
            "elements": sum(size_of(p) for _, p in group),
            "dtypes": sorted({str(p.dtype).removeprefix("torch.") for _, p in group}),
        }
        for (pattern, state), group in groups.items()
    ]
