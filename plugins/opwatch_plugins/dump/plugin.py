"""The `dump` plugin: when fields and parameters are taken, and by which rank."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.distributed as dist

from opwatch import hookimpl
from opwatch.plugin import Batch, Context, Selected, Step
from opwatch_plugins.dump.columns import dense
from opwatch_plugins.dump.config import DumpConfig
from opwatch_plugins.dump.fields import Fields
from opwatch_plugins.dump.gaps import Gaps
from opwatch_plugins.dump.gather import Copier
from opwatch_plugins.dump.records import Parameter
from opwatch_plugins.dump.writer import Writer


class Dump:
    """Writes chosen samples' tensors, and parameters, to Parquet or Paddle's text format."""

    Config = DumpConfig

    def __init__(self, config: DumpConfig, context: Context) -> None:
        self._config, self._context = config, context
        context.want_inputs(False)
        self._is_due = config.schedule()
        self._copier = Copier(context.empty)
        self._gaps = Gaps(context)
        self._fields = Fields(config, context, self._copier, self._gaps)
        self._writer = Writer(config, context)
        self._params: set[str] = set()  # dumped in this step
        self._warned_of_ids = False
        for name, selector in config.fields.items():
            see = partial(self._see_field, name)
            context.watch(selector, see, self._wants_fields, ragged=True, in_graph=True)
        for glob in config.params:
            # This goes on after the dump has stopped, since the ranks gather shards together.
            context.watch(f"param:{glob}", self._see_parameter, self._is_due)

    def _wants_fields(self, step: int) -> bool:
        return self._is_due(step) and not self._writer.stopped

    def _see_field(self, name: str, selected: Selected) -> None:
        # Ranks in different data groups see the same samples, so one group writes them.
        group = self._context.data_group
        if group is None or 0 in dist.get_process_group_ranks(group):
            self._fields.see(name, selected)

    def _see_parameter(self, selected: Selected) -> None:
        name = selected.name.removeprefix("param:")
        if name in self._params:
            return
        if not self._params:
            self._put_fields()
        self._params.add(name)
        tensor: Any = selected.value
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.full_tensor()
        if self._context.rank != 0 or self._writer.stopped:
            return
        try:
            values = dense(tensor)
            snapshot = self._copier.snapshot(values[None])
        except Exception as error:
            problem = f"the parameter {name} cannot be dumped: {error}"
            self._gaps.raise_if_early(problem, error)
            self._gaps.add(selected.name, problem)
            return
        dtype = str(tensor.dtype).removeprefix("torch.")
        device, shape = tensor.device.index or 0, tuple(values.shape)
        # One at a time, so that the queue's bound holds for a model of any size.
        self._writer.put([Parameter(self._context.step, name, device, dtype, shape, snapshot)])

    @hookimpl
    def on_hand_over(self, batch: Batch) -> None:
        if self._config.fields:
            # The fields are found now, since a loop often pops the ids before `model(**batch)`.
            _ = batch.fields

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        last = self._fields.step
        if last is not None and last.index != step.index:  # another plugin raised at its end
            self._end_step()
        self._fields.step = step
        if step.replaying:
            self._fields.take(step.index, training=True)
            self._fields.reset_batch_count(training=True)

    @hookimpl
    def on_batch(self, batch: Batch) -> None:
        self._writer.put(self._fields.take(self._context.step, training=False))
        if self._fields.step is None:  # the log is muted while a step is rewound
            self._writer.check()
            self._gaps.warn()

    @hookimpl
    def on_evaluation(self) -> None:
        batch = self._context.batch
        if batch is None or batch.size is None:  # no next batch will say that this one is over
            self._writer.put(self._fields.take(self._context.step, training=False))

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._end_step()

    @hookimpl
    def on_checkpoint(self) -> None:
        # Trainers evaluate just before they save, and do not do so again when they resume.
        self._writer.put(self._fields.take(self._context.step, training=False))
        self._writer.flush()

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        self._gaps.under_way |= error is not None  # No error of the dump may replace the run's.
        try:
            self._end_step()  # A step that raised is the one that people want to see.
        finally:
            counts = self._writer.close()
        self._copier.release(wait=True)
        self._context.log.info(
            "dump_summary",
            **counts,
            left_out=self._gaps.count,
            batches_without_ids=self._fields.without_ids,
        )

    def _put_fields(self) -> None:
        take, step, now = self._fields.take, self._fields.step, self._context.step
        trained = take(now if step is None else step.index, training=True)
        self._writer.put([*take(now, training=False), *trained])

    def _end_step(self) -> None:
        self._put_fields()
        self._params.clear()
        self._fields.step = None
        for training in (True, False):
            self._fields.reset_batch_count(training)
        self._copier.release()
        self._gaps.under_way = True
        self._gaps.warn()
        self._writer.check()
        if self._fields.without_ids and not self._warned_of_ids:
            self._warned_of_ids = True
            self._context.log.warning(
                "dump_without_ids",
                message="mode: hash dumps nothing of a batch whose ids are not known; "
                "take the batches from monitor.batches(), and use each in turn",
            )
