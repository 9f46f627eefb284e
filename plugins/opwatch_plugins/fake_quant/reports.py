"""Decides which calls are tallied, and logs `quant_stats` and `quant_tensor_wrecked` from them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opwatch.plugin import Context, Readout, ReadoutQueue, Schedule, Step
from opwatch_plugins.fake_quant import wrecks
from opwatch_plugins.fake_quant.config import FakeQuantConfig
from opwatch_plugins.fake_quant.stats import StepTally, Totals, new_tally
from opwatch_plugins.fake_quant.targets import Target


class Reports:
    """Until a training call comes, the records are evaluation's, in case none ever does."""

    def __init__(self, config: FakeQuantConfig, context: Context) -> None:
        self._config, self._context = config, context
        self.schedule = Schedule(config.start_step, every_steps=config.every_steps)
        self.has_trained = False
        self._has_tallied = False
        self._records: dict[str, StepTally] = {}
        self._arriving = ReadoutQueue[tuple[int, bool, list[StepTally], Readout]]()
        self._wrecking_rules: set[int] = set()

    def tally(self, target: Target, x: Tensor, training: bool) -> Tensor | None:
        """What this call is to add to, if it counts."""
        if training:
            self._note_training()
        # The first step is looked at for wrecked tensors, even if it is not reported.
        wanted = self.schedule(self._context.step) or not self._has_tallied
        if not (wanted and training == self.has_trained and x.numel()):
            return None
        if (record := self._records.get(target.name)) is None:
            record = StepTally(target.name, target.number, target.rule, new_tally(x.device))
            self._records[target.name] = record
        elif target.rule.is_weight:
            return None
        record.calls += 1
        record.elements += x.numel()
        return record.tally

    def begin_step(self) -> None:
        if self.has_trained:
            self._records.clear()

    def end_step(self, step: Step) -> None:
        if step.passes:
            self._note_training()
        if self.has_trained:
            self._start_readouts(step.index, self.schedule(step.index))
        self.log(wait=False)

    def close(self) -> None:
        if not self.has_trained:
            self._start_readouts(self._context.step, self._config.every_steps is not None)
        self.log(wait=True)

    def log(self, *, wait: bool) -> None:
        for step, reported, records, readout in self._arriving.take(wait):
            rows = zip(records, readout.wait().tolist(), strict=True)
            stats = [record.fields(Totals(*row)) for record, row in rows]
            for fields in stats if reported else ():
                self._context.log.info("quant_stats", step=step, **fields)
            if self._config.apply:
                self._warn_of_wrecks(step, stats)

    def _note_training(self) -> None:
        if not self.has_trained:
            self.has_trained, self._records = True, {}

    def _start_readouts(self, step: int, reported: bool) -> None:
        """One copy to the host for each device that holds tallies."""
        records, self._records = self._records.values(), {}
        for device in dict.fromkeys(record.tally.device for record in records):
            local = [record for record in records if record.tally.device == device]
            readout = Readout.of(torch.stack([record.tally for record in local]))
            self._arriving.put((step, reported, local, readout), readout)
            self._has_tallied = True

    def _warn_of_wrecks(self, step: int, stats: list[dict[str, Any]]) -> None:
        """Once for each rule."""
        rules = self._config.rules
        wrecked = [each for each in stats if wrecks.is_wrecked(rules[each["rule"]], each)]
        wrecked.sort(key=lambda each: each["snr_db"])
        for number in sorted({each["rule"] for each in wrecked} - self._wrecking_rules):
            self._wrecking_rules.add(number)
            own, rule = [each for each in wrecked if each["rule"] == number], rules[number]
            self._context.log.warning(
                "quant_tensor_wrecked",
                step=step,
                rule=number,
                names=[each["name"] for each in own],
                message=f"rule {number} ({rule.select}) {wrecks.describe(rule, own)}",
            )
