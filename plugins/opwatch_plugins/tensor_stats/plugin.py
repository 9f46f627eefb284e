"""The `tensor_stats` plugin: scan during a step, and read the results once they have arrived."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwatch import OpwatchError, hookimpl
from opwatch.plugin import (
    Context,
    Readout,
    ReadoutQueue,
    Schedule,
    Selected,
    Step,
    plain_tensor,
    tensors_in,
)
from opwatch_plugins.tensor_stats import row
from opwatch_plugins.tensor_stats.config import TensorStatsConfig
from opwatch_plugins.tensor_stats.layers import LayerChecks
from opwatch_plugins.tensor_stats.output import Output
from opwatch_plugins.tensor_stats.records import Records
from opwatch_plugins.tensor_stats.scanner import Scans, StatsScanner
from opwatch_plugins.tensor_stats.trends import LossTrend, Symptom, Trend

STATE_VERSION = 1
MOST_PENDING = 8  # readouts that the host may be ahead of the GPU
_OF_THE_MODEL = ("param", "param_grad", "buffer")  # the other kinds depend on this rank's batch


@dataclass(frozen=True)
class _Pending:
    step: int
    first_position: int
    training: bool
    scans: Scans
    loss_scale: Readout | None = None
    finished: bool = False  # a whole step of training
    applied: bool = False


class TensorStats:
    """Statistics of selected tensors in one pass each, with early warnings."""

    Config = TensorStatsConfig

    def __init__(self, config: TensorStatsConfig, context: Context) -> None:
        self._config, self._context = config, context
        context.want_inputs(False)
        self._scanners = {
            training: StatsScanner(context, config.histogram, config.fingerprint)
            for training in (True, False)
        }
        self._step: Step | None = None
        self._output = Output(config, context)
        self._loss_trend = LossTrend()
        self._layers = LayerChecks(self._must_move, lambda: context.rank)
        self._trends: dict[str, Trend] = {"loss": self._loss_trend, **self._layers.norms}
        self._pending = ReadoutQueue[_Pending](MOST_PENDING)
        self._evaluated = 0  # records of evaluation since the last step ended
        self._under_way = False  # A step has ended, so the run is worth more than its statistics.
        self._is_followed = False  # the last value that was seen
        self._unreadable: set[str] = set()
        self._selected_by: dict[str, int] = {}
        is_due = Schedule(every_steps=config.every_steps)
        for number, selector in enumerate(config.select):
            context.watch(selector, partial(self._see, number), is_due, in_graph=True)

    def _see(self, selector: int, selected: Selected) -> None:
        if self._is_followed and not selected.followed:
            self._scanners[selected.training].flush()
        self._is_followed = selected.followed
        if not (selected.training or self._config.evaluation):
            return
        if (
            selected.batch is not None
            and selected.batch.borrowed
            and selected.kind not in _OF_THE_MODEL
        ):
            return
        if self._selected_by.setdefault(selected.name, selector) != selector:
            return  # selectors may overlap
        name, value = selected.name, selected.value
        if isinstance(value, torch.Tensor):
            self._scan(selected, name, value)
        elif hasattr(type(value), "lengths") and hasattr(type(value), "values"):
            self._scan(selected, name, value.values())  # It is one of TorchRec's jagged tensors.
        elif tensors := list(tensors_in(value)):
            for key, tensor in tensors:
                self._scan(selected, f"{name}{'.' if '#' in name else '#'}{key}", tensor)
        elif not (isinstance(value, list | tuple) and not value):
            self._cannot_read(name, f"a {type(value).__name__} is not a tensor")

    def _scan(self, selected: Selected, name: str, tensor: torch.Tensor) -> None:
        scanner, values = self._scanners[selected.training], None
        try:
            values = plain_tensor(tensor)
            scanner.add(name, selected, tensor, values)
        except Exception as error:
            # A readable tensor is refused for want of CuPy, or by too low a memory cap.
            if values is not None and isinstance(error, OpwatchError) and not self._under_way:
                raise
            self._cannot_read(name, str(error))

    def _cannot_read(self, name: str, why: str) -> None:
        if name not in self._unreadable:
            self._unreadable.add(name)
            message = f"{name} gets no statistics: {why}"
            self._context.log.warning("tensor_stats_unreadable", name=name, message=message)

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        if self._step is not None and self._step.index != step.index:
            # Another plugin raised at the last step's end, before this one's hook ran.
            self._end_training(finished=False, applied=False)
        self._step = step
        if step.replaying:
            self._scanners[True].collect()

    @hookimpl
    def on_evaluation(self) -> None:
        self._end_evaluation()
        if self._step is None:  # the log is muted while a step is rewound
            self._read()

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._end_evaluation()
        self._evaluated, self._under_way = 0, True
        loss = _own_loss(step) if self._config.warnings else None
        if loss is not None and (symptom := self._loss_trend.see(loss)):
            self._warn([symptom], step.index)
        self._end_training(finished=True, applied=not step.skipped)
        self._read()

    @hookimpl
    def stats_for_loggers(self) -> list[dict[str, Any]]:
        return self._output.take_unlogged()

    @hookimpl
    def on_checkpoint(self) -> None:
        self._read(wait=True)
        self._output.flush()

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        try:
            self._end_evaluation()
            self._end_training(finished=False, applied=False)  # a step that raised is kept
            self._read(wait=True)
        finally:
            self._output.close()

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        """How the run began. A resumed run would otherwise take its converged state for that."""
        first = {name: [*trend.baseline.first] for name, trend in self._trends.items()}
        return {"version": STATE_VERSION, "first": first}

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise OpwatchError(
                f"the saved state of tensor_stats has version {state.get('version')!r}, "
                f"and this opwatch reads version {STATE_VERSION}"
            )
        for name, first in state["first"].items():
            self._trends[name].baseline.first = [*first]

    def _end_training(self, finished: bool, applied: bool) -> None:
        step, self._step = self._step, None
        index = self._context.step if step is None else step.index
        if len(self._scanners[True]):
            scans, scale = self._scanners[True].collect(), None if step is None else step.loss_scale
            loss_scale = None if scale is None else Readout.of(scale)
            pending = _Pending(index, 0, True, scans, loss_scale, finished, applied)
            self._pending.put(pending, scans, *filter(None, [loss_scale]))

    def _end_evaluation(self) -> None:
        if len(self._scanners[False]):
            scans = self._scanners[False].collect()
            self._pending.put(_Pending(self._context.step, self._evaluated, False, scans), scans)
            self._evaluated += len(scans.sources)

    def _read(self, wait: bool = False) -> None:
        for done in self._pending.take(wait):
            self._report(done)

    def _report(self, done: _Pending) -> None:
        sources, rows = done.scans.sources, done.scans.rows()
        statistics = row.statistics(rows, sources.numel)
        loss_scale = None if done.loss_scale is None else float(done.loss_scale.wait())
        where = (done.step, done.first_position, done.training, loss_scale)
        records = Records(*where, sources, rows, statistics, self._config.fingerprint)
        self._output.put(records)
        if self._config.warnings and done.finished:
            symptoms = self._layers.see(records, done.applied, self._loss_trend.converged)
            self._warn(symptoms, done.step)

    def _warn(self, symptoms: Iterable[Symptom], step: int) -> None:
        for symptom in symptoms:
            self._context.log.warning("early_warning", step=step, **vars(symptom))

    def _must_move(self) -> set[str]:
        groups = [group for each in self._context.optimizers for group in each.param_groups]
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        return {
            f"param:{name}"
            for name, p in self._context.named_parameters().items()
            if optimized and p.requires_grad
            # A bias that a normalization cancels gets a gradient too small to move it.
            if not (id(p) in optimized and p.dim() < 2 and p.dtype.itemsize >= 4)
        }


def _own_loss(step: Step) -> float | None:
    """Without the weight that a rank gains when others run out of samples."""
    losses = [
        loss / (1 if each.batch is None else max(each.batch.weight, 1))
        for each in step.passes
        if not (each.batch is not None and each.batch.borrowed)
        and (loss := each.loss_value()) is not None
    ]
    return sum(losses) if losses else None
