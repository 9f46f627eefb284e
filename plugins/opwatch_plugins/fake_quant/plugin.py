"""The `fake_quant` plugin: applies rules to the tensors of a running model."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opwatch import hookimpl
from opwatch.plugin import Context, Readout, ReadoutQueue, Schedule, Selected, Step
from opwatch_plugins.fake_quant import checkpoint
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource
from opwatch_plugins.fake_quant.config import FakeQuantConfig, Rule
from opwatch_plugins.fake_quant.export import Exporter
from opwatch_plugins.fake_quant.quantizer import check_state
from opwatch_plugins.fake_quant.scheme import QuantizerError
from opwatch_plugins.fake_quant.stats import StepTally, Totals, new_tally


class FakeQuant:
    """Trains in low precision, and reports what each tensor loses."""

    Config = FakeQuantConfig

    def __init__(self, config: FakeQuantConfig, context: Context) -> None:
        self.config, self.context = config, context
        context.want_inputs(False)
        self._rule_of: dict[str, int] = {}
        self._states: dict[str, Tensor] = {}
        self._unchecked: set[str] = set()  # loaded states that have not met their rule yet
        self._idle_rules = {index for index, rule in enumerate(config.rules) if not rule.skip}
        self._rules_with_masks: set[int] = set()
        self._used: dict[tuple[str, int], QuantizerCall] = {}  # this step's calls, ready to repeat
        self._records: dict[str, StepTally] = {}
        self._arriving = ReadoutQueue[tuple[int, list[StepTally], Readout]]()
        self._reports = Schedule(config.start_step, every_steps=config.every_steps)
        self._empty = partial(context.empty, purpose="an observer's state")
        self._undo = ExitStack()
        self._group: dist.ProcessGroup | None = None
        # Measuring alone costs nothing between reports, unless an observer has to keep up.
        no_history = all(rule.observer == "abs_max" for rule in config.rules)
        idle = not config.apply and no_history and config.freeze_step is None and not config.export
        when = self._reports if idle else Schedule(config.start_step)
        for index, rule in enumerate(config.rules):
            context.transform(rule.select, partial(self._transform, index), when)

    def export(self, path: str | PathLike[str] | None = None) -> Path:
        """Write scales and quantized weights, as evaluation would use them now, to safetensors.

        Rank 0 writes. Where parameters are sharded, every rank must call this.
        """
        export = Exporter()
        weights = {f"param:{path}": p for path, p in self.context.named_parameters().items()}
        for name in dict.fromkeys([*weights, *self._states]):
            index = self._rule_of.get(name, self.config.first_match(name))
            if index is None or (rule := self.config.rules[index]).skip:
                continue
            try:
                own = self._source(name, rule, training=False) is ScaleSource.TENSOR
                state = None if own else self._state(name, rule)
                if name not in weights:
                    export.add_scale(name, rule, state)
                elif weights[name].is_floating_point():
                    export.add_weight(name, rule, state, weights[name])
            except QuantizerError as error:
                raise self._named(error, index, name) from None
        path = self.context.plugin_dir / "quantized.safetensors" if path is None else Path(path)
        if self.context.rank == 0:
            export.write(path)
        return path

    @hookimpl
    def on_start(self) -> None:
        for index, rule in enumerate(self.config.rules):
            for option in rule.idle_options():
                problem = f"sets {option}, which its observer, {rule.observer}, does not use"
                self._warn("quant_option_unused", index, problem)
        if self.config.apply and any(
            r.select.kind in ("input", "module") for r in self.config.rules
        ):
            # In evaluation, nn.TransformerEncoderLayer would not call the modules inside it.
            mha = torch.backends.mha
            self._undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        self._used.clear()
        self._records.clear()
        if self.config.share_scales and self._group is None:
            self._group = self.context.process_group()

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._start_readouts(step.index)
        self._records.clear()
        self._used.clear()
        self._report(wait=False)

    @hookimpl
    def on_checkpoint(self) -> None:
        self._report(wait=True)

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        self._undo.close()
        self._report(wait=True)
        if error is None and self._rule_of:
            self._warn_of_idle_rules()
        elif error is None and (start := self.config.start_step) >= max(self.context.step, 1):
            message = f"nothing was quantized, because the run ended before start_step {start}"
            self.context.log.warning("quant_not_started", message=message)
        if self.config.export and error is None:
            try:
                self.context.log.info("quant_export", path=self.export())
            except OSError as problem:  # the script has yet to save its model
                message = f"the run has finished, but its export was not written: {problem}"
                self.context.log.warning("quant_export_failed", message=message)

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return checkpoint.pack(self._states)

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states = checkpoint.unpack(state)
        self._unchecked = set(self._states)

    def _start_readouts(self, step: int) -> None:
        """One copy to the host for each device that holds tallies."""
        records = self._records.values()
        for device in dict.fromkeys(record.tally.device for record in records):
            local = [record for record in records if record.tally.device == device]
            readout = Readout.of(torch.stack([record.tally for record in local]))
            self._arriving.put((step, local, readout), readout)

    def _report(self, *, wait: bool) -> None:
        for step, records, readout in self._arriving.take(wait):
            for record, row in zip(records, readout.wait().tolist(), strict=True):
                self.context.log.info("quant_stats", step=step, **record.fields(Totals(*row)))

    def _warn(self, event: str, index: int, problem: str) -> None:
        message = f"rule {index} ({self.config.rules[index].select}) {problem}"
        self.context.log.warning(event, rule=index, message=message)

    def _warn_of_idle_rules(self) -> None:
        cause = "no floating-point tensor that it matches got past the rules above it"
        for index in sorted(self._idle_rules):
            self._warn("quant_rule_unused", index, f"quantized nothing: {cause}")

    def _warn_of_mask(self, index: int, name: str) -> None:
        """A scale frozen on unpadded batches is zero, and would wipe out later masks."""
        if self.config.apply and index not in self._rules_with_masks:
            self._rules_with_masks.add(index)
            advice = "end the selector with #0 to take the first tensor alone"
            self._warn("quant_mask_selected", index, f"also quantizes {name}: {advice}")

    def _transform(self, index: int, selected: Selected) -> Tensor:
        x: Tensor = selected.value
        # A tensor's name must not depend on the selector, or on what else its module returned.
        name = selected.name.partition("#")[0]
        name = name if selected.key in ("", "0") else f"{name}#{selected.key}"
        rule = self.config.rules[index]
        if self._rule_of.setdefault(name, index) != index or rule.skip:
            return x
        if not x.is_floating_point():  # token ids and masks, among a module's inputs
            return x
        if x.is_meta:  # a dry run, for shapes
            return x
        self._idle_rules.discard(index)
        if "mask" in selected.key and rule.select.pick is None:
            self._warn_of_mask(index, name)
        try:
            call = self._plan(name, index, selected)
            if self.config.apply:
                x = call.run(x)
            elif selected.training and not selected.recomputed:
                call.look(x)
        except QuantizerError as error:
            raise self._named(error, index, name) from None
        if call.state is not None:
            self._states[name] = call.state
        if selected.training and not selected.recomputed:
            self._used.setdefault((name, _call_number(rule, selected)), call.again())
        return x

    def _plan(self, name: str, index: int, selected: Selected) -> QuantizerCall:
        rule, x = self.config.rules[index], selected.value
        # If this step has made the call before, a checkpoint or a rerun is now repeating it.
        if selected.training and (first := self._used.get((name, _call_number(rule, selected)))):
            return first.again()
        training = selected.training and not selected.recomputed
        source = self._source(name, rule, training)
        # A borrowed batch repeats another rank's sample, and its gradients are all zero.
        borrowed = not rule.is_weight and selected.batch is not None and selected.batch.borrowed
        if borrowed and rule.select.kind == "grad":
            source = ScaleSource.TENSOR
        call = QuantizerCall(rule, source, self._state(name, rule), empty=self._empty)
        if (
            source is ScaleSource.OBSERVER
            and self._group
            and rule.select.kind in ("input", "module")
        ):
            call.share = partial(dist.all_reduce, op=dist.ReduceOp.MAX, group=self._group)
        counted = borrowed or (rule.is_weight and name in self._records)
        if training and self._reports(self.context.step) and x.numel() and not counted:
            call.tally = self._tally(name, index, x)
        return call

    def _named(self, error: QuantizerError, index: int, name: str) -> QuantizerError:
        place = f"plugins.{self.context.name}.rules.{index} ({self.config.rules[index].select})"
        return QuantizerError(f"{place} cannot quantize {name}: {error}")

    def _state(self, name: str, rule: Rule) -> Tensor | None:
        if name in self._unchecked:
            check_state(self._states[name], rule, "state")
            self._unchecked.discard(name)
        return self._states.get(name)

    def _source(self, name: str, rule: Rule, training: bool) -> ScaleSource:
        freeze_step = self.config.freeze_step
        frozen = freeze_step is not None and self.context.step >= freeze_step
        if rule.stateless:
            return ScaleSource.TENSOR
        if training:
            return ScaleSource.FROZEN if frozen and name in self._states else ScaleSource.OBSERVER
        # A weight has moved since its last forward pass, and the next would scale it anew.
        follows = rule.is_weight and rule.observer == "abs_max" and not frozen
        return ScaleSource.TENSOR if follows else ScaleSource.FROZEN

    def _tally(self, name: str, index: int, x: Tensor) -> Tensor:
        if name not in self._records:
            self._records[name] = StepTally(
                name, index, self.config.rules[index], new_tally(x.device)
            )
        record = self._records[name]
        record.calls += 1
        record.elements += x.numel()
        return record.tally


def _call_number(rule: Rule, selected: Selected) -> int:
    """However often a step uses a weight, it adds one value to an observer's history."""
    return 0 if rule.is_weight and rule.observer != "abs_max" else selected.call
