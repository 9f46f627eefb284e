"""Early warnings about single tensors, from the statistics of one step after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.records import Records
from opwatch_plugins.tensor_stats.sources import Mask, Sources
from opwatch_plugins.tensor_stats.trends import NormTrend, Symptom

PATIENCE = 5  # recorded steps in a row: a layer that starts at zero is not dead
UNCHANGED_STEPS = 10
VANISHED_SHARE, VANISHED_RMS, EXPLODED_RMS = 1e-6, 1e-10, 1e4
FLOAT16_MAX = 65504.0
TIGHT = FLOAT16_MAX / 4


class Streaks:
    """Names a tensor once, when all its calls have met a condition for `patience` steps."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._lengths: dict[str, int] = {}
        self._reported: set[str] = set()

    def see(self, names: NDArray[Any], among: Mask, met: Mask) -> list[str]:
        meeting = names[among & met].tolist()
        if not meeting and not self._lengths:
            return []
        broken = set(names[among & ~met].tolist())
        self._lengths = {name: n for name, n in self._lengths.items() if name not in broken}
        passed = broken | self._reported
        fresh = [name for name in dict.fromkeys(meeting) if name not in passed]
        self._lengths |= {name: self._lengths.get(name, 0) + 1 for name in fresh}
        due = [name for name in fresh if self._lengths[name] >= self._patience]
        self._reported.update(due)
        return due


class LayerChecks:
    def __init__(self, must_move: Callable[[], set[str]], rank: Callable[[], int]) -> None:
        """`must_move` names the parameters that cannot stay as they are in a healthy run."""
        self._must_move, self._rank = must_move, rank
        self.norms = {"param_grad": NormTrend(), "grad": NormTrend()}
        self._dead, self._vanished = Streaks(PATIENCE), Streaks(PATIENCE)
        self._exploded, self._tight = Streaks(1), Streaks(1)
        self._first_sizes: dict[str, float] = {}
        self._first_rows: dict[str, tuple[bytes, int] | None] = {}  # None: settled either way

    def see(self, records: Records, applied: bool, converged: bool) -> Iterator[Symptom]:
        with np.errstate(all="ignore"):
            yield from self._gradients(records, converged)
            yield from self._dead_layers(records, converged)
            yield from self._headroom(records)
        if applied:
            yield from self._unchanged(records)

    def _gradients(self, records: Records, converged: bool) -> Iterator[Symptom]:
        step, stats, scale = records.sources, records.statistics, records.loss_scale
        if scale is not None and (stats["num_inf"] + stats["num_nan"])[step.of(*self.norms)].any():
            return  # a GradScaler finds its scale by overflowing
        l2 = np.where(stats["num_inf"] > 0, np.inf, stats["l2"])
        l2 = np.where(step.of("grad"), l2 / (scale or 1), l2)
        rms = l2 / np.sqrt(step.numel)
        vanished, rose = np.zeros(len(l2), bool), False
        for kind, trend in self.norms.items():
            if not (mask := step.of(kind) & step.floats).any():
                continue
            symptom = trend.see(
                float(np.linalg.norm(l2[mask])), step.names[mask][l2[mask].argmax()]
            )
            if symptom and not rose:
                rose = True
                yield symptom
            # Some biases have no gradient but rounding noise, so vectors prove nothing.
            if (mask & step.matrices).any() and not converged:
                largest = rms[mask & step.matrices].max()
                vanished |= mask & (rms > 0) & (rms < VANISHED_SHARE * largest)
        weights = step.of("param_grad") & step.matrices
        vanished |= weights & (rms > 0) & (rms < VANISHED_RMS) & (not converged)
        if (names := self._exploded.see(step.names, weights, rms > EXPLODED_RMS)) and not rose:
            value = float(rms[weights].max())
            message = f"gradients are as large as {value:.3g} (root mean square) in {_list(names)}"
            yield Symptom("exploding_gradients", message, names, value)
        if names := self._vanished.see(step.names, step.of(*self.norms) & step.matrices, vanished):
            value = float(rms[vanished].min())
            message = f"gradients stay as small as {value:.3g} (root mean square) in {_list(names)}"
            yield Symptom("vanishing_gradients", message, names, value)

    def _dead_layers(self, records: Records, converged: bool) -> Iterator[Symptom]:
        step, zeros = records.sources, records.statistics["num_zero"]
        # What a module returns beside its result, such as T5's position bias, may be all zeros.
        among = step.results
        if not converged:
            among = among | (step.of("param_grad") & step.matrices & self._conclusive(step))
        if names := self._dead.see(step.names, among, zeros == step.numel):
            message = f"nothing but zeros for {PATIENCE} recorded steps in {_list(names)}"
            yield Symptom("dead_layer", message, names)

    def _headroom(self, records: Records) -> Iterator[Symptom]:
        step, stats = records.sources, records.statistics
        among = step.floats & ~step.of("loss", "batch")
        if records.loss_scale is not None:  # it keeps gradients near the limit on purpose
            among &= ~step.of("grad", "param_grad", "op")
        low = stats["min"]
        # An attention mask adds the lowest number of its dtype, or something like -1e9.
        masked = np.where(step.half, low < -0.99 * FLOAT16_MAX, low <= -1e9)
        sizes = np.fmax(stats["max"], np.where(masked, 0, -low))
        tight = among & (sizes > TIGHT)
        # A wider dtype is in no danger yet, so it must have grown to this size.
        for at in np.flatnonzero(tight & ~step.half):
            tight[at] = sizes[at] > 4 * self._first_sizes.get(step.names[at], np.inf)
        if not self._first_sizes.keys() >= set(step.names.tolist()):
            for name, size in zip(step.names.tolist(), sizes.tolist(), strict=True):
                self._first_sizes.setdefault(name, size)
        if names := self._tight.see(step.names, tight, tight):
            value = float(sizes[tight].max())
            message = f"values reach {value:.5g} in {_list(names)}; float16 ends at 65504"
            yield Symptom("float16_headroom", message, names, value, FLOAT16_MAX)

    def _unchanged(self, records: Records) -> Iterator[Symptom]:
        step, names = records.sources, []
        for at in np.flatnonzero(step.of("param") & step.floats & self._conclusive(step)).tolist():
            name = step.names[at]
            if name in self._first_rows and self._first_rows[name] is None:
                continue
            words = records.rows[at, : row.FIRST_BIN].tobytes()
            first, steps = self._first_rows.get(name) or (words, 0)
            waiting = words == first and steps < UNCHANGED_STEPS
            self._first_rows[name] = (first, steps + 1) if waiting else None
            if words == first and not waiting:
                names.append(name)
        must_move = self._must_move() if names else set()
        if names := [name for name in names if name in must_move]:
            message = f"no change over {UNCHANGED_STEPS} recorded updates in {_list(names)}"
            yield Symptom("unchanged_parameter", message, names)

    def _conclusive(self, step: Sources) -> Mask | bool:
        """A later shard of an embedding may hold nothing but rows that are never looked up."""
        return step.whole if self._rank() else True


def _list(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
