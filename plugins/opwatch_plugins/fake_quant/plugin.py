"""The `fake_quant` plugin: applies rules to the tensors of a running model."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from opwatch import ConfigError, hookimpl
from opwatch.plugin import Context, ModelCall, Selected, Step
from opwatch_plugins.fake_quant import weights
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource, in_graph
from opwatch_plugins.fake_quant.compressed import CompressedModel, has_model, require_library
from opwatch_plugins.fake_quant.compressed_rules import clips_elsewhere
from opwatch_plugins.fake_quant.config import COMPRESSED, FakeQuantConfig
from opwatch_plugins.fake_quant.export import Exporter
from opwatch_plugins.fake_quant.observers import Observers
from opwatch_plugins.fake_quant.reports import Reports
from opwatch_plugins.fake_quant.rule import Rule
from opwatch_plugins.fake_quant.scheme import QuantizerError
from opwatch_plugins.fake_quant.sweep import Sweep
from opwatch_plugins.fake_quant.targets import Target, Targets


class FakeQuant:
    """Trains in low precision, and reports what each tensor loses."""

    Config = FakeQuantConfig

    def __init__(self, config: FakeQuantConfig, context: Context) -> None:
        self.config, self.context = config, context
        context.want_inputs(False)
        self._targets = Targets(config, context)
        self._observers = Observers(config.freeze_step, context)
        self._reports = Reports(config, context)
        self._sweep = Sweep(config, context, self._observers) if config.sweep else None
        self._replaying = False
        self._idle_rules = {index for index, rule in enumerate(config.rules) if not rule.skip}
        self._rules_with_masks: set[int] = set()
        self._used: dict[tuple[str, int], QuantizerCall] = {}  # this step's calls, ready to repeat
        self._inexact_rules = [i for i, rule in enumerate(config.rules) if clips_elsewhere(rule)]
        self._export_unchecked = config.export == COMPRESSED
        self._undo = ExitStack()
        self._group: dist.ProcessGroup | None = None
        # Measuring alone costs nothing between reports, unless an observer has to keep up.
        has_history = any(rule.observer != "abs_max" for rule in config.rules)
        self._always = (
            config.apply or has_history or config.export or config.freeze_step is not None
        )
        for index, rule in enumerate(config.rules):
            transform = partial(self._transform, index)
            context.transform(rule.select, transform, self._is_due, in_graph=in_graph(rule))

    def export(
        self,
        path: str | PathLike[str] | None = None,
        format: Literal["safetensors", "compressed-tensors"] = "safetensors",
    ) -> Path:
        """Write scales and quantized weights, as evaluation would use them now.

        That is one safetensors file, or with compressed-tensors a folder that `transformers`
        loads. Rank 0 writes. Where parameters are sharded, every rank must call this.
        """
        if format not in ("safetensors", COMPRESSED):
            raise ConfigError(f"format must be safetensors or {COMPRESSED}, not {format!r}")
        name = COMPRESSED if format == COMPRESSED else "quantized.safetensors"
        path = self.context.plugin_dir / name if path is None else Path(path)
        writes = self.context.rank == 0
        if format == COMPRESSED:
            self._compressed().save(path, self._observers.in_evaluation, writes)
            return path
        export = Exporter()
        for target, weight in self._targets.weights():
            with target.named_in_errors():
                state = self._observers.in_evaluation(target)
                export.add_weight(target.name, target.rule, state, weight)
        for observed in filter(None, map(self._targets.find, self._observers.names)):
            if not observed.rule.is_weight:
                with observed.named_in_errors():
                    state = self._observers.in_evaluation(observed)
                export.add_scale(observed.name, observed.rule, state)
        if writes:
            export.write(path)
        return path

    def bake(self) -> list[str]:
        """Overwrite the selected weights with the values that evaluation would use now.

        Returns their names. Where parameters are sharded, every rank must call this.
        """
        selected, states = self._targets.weights(), []
        for target, weight in selected:  # first, so that an error leaves every weight as it was
            with target.named_in_errors():
                weights.check_bakeable(target.rule, weight)
                states.append(self._observers.in_evaluation(target))
        for (target, weight), state in zip(selected, states, strict=True):
            with target.named_in_errors():
                self._observers.hold_baked(target, weights.bake(target.rule, state, weight))
        self._used.clear()
        return [target.name for target, _ in selected]

    @hookimpl
    def on_start(self) -> None:
        self._refuse_engine()
        if self.config.export == COMPRESSED:
            require_library()
        if (path := self.config.export_path) and path.exists():
            wanted = "folder" if self.config.export == COMPRESSED else "file"
            if path.is_dir() != (wanted == "folder"):
                raise ConfigError(
                    f"{self.context.name}: the export is a {wanted}, and {path} is not"
                )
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
        self._check_export()
        self._replaying = step.replaying
        self._used.clear()
        self._reports.begin_step()
        if self.config.share_scales and self._group is None:
            self._group = self.context.process_group()

    @hookimpl
    def before_forward(self, call: ModelCall) -> None:
        self._refuse_engine()
        self._check_export()
        if self._sweep and self.context.step >= self.config.start_step and not self._replaying:
            self._sweep.before_forward(call)

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._replaying = False
        self._used.clear()
        if step.passes and not step.skipped:
            self._observers.release_baked()
        self._reports.end_step(step)

    @hookimpl
    def on_checkpoint(self) -> None:
        self._reports.log(wait=True)

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        self._undo.close()
        self._reports.close()
        if self._sweep:
            self._sweep.close()
        if error is None and self._targets.met:
            self._warn_of_idle_rules()
        elif error is None and (start := self.config.start_step) >= max(self.context.step, 1):
            message = f"nothing was quantized, because the run ended before start_step {start}"
            self.context.log.warning("quant_not_started", message=message)
        if self.config.export and error is None:
            format: Any = COMPRESSED if self.config.export == COMPRESSED else "safetensors"
            try:
                path = self.export(self.config.export_path, format)
                self.context.log.info("quant_export", path=path)
            except OSError as problem:  # the script has yet to save its model
                message = f"the run has finished, but its export was not written: {problem}"
                self.context.log.warning("quant_export_failed", message=message)

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return self._observers.state_dict()

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._observers.load_state_dict(state)

    def _is_due(self, step: int) -> bool:
        reports = self._reports
        sweeps = self._sweep and self._sweep.has_work
        wanted = self._always or sweeps or reports.schedule(step) or not reports.has_trained
        return bool(wanted and step >= self.config.start_step)

    def _refuse_engine(self) -> None:
        if engine := self.context.engine:
            raise ConfigError(
                f"{self.context.name}: fake_quant does not support {engine}, whose flat buffers "
                "cut a weight's rows and groups apart. Use DDP or FSDP2 (fully_shard)"
            )

    def _check_export(self) -> None:
        """As soon as there is a model, so that no training is spent on what cannot be saved."""
        if self._export_unchecked and has_model(self.context):
            self._export_unchecked = False
            self._compressed()

    def _compressed(self) -> CompressedModel:
        model = CompressedModel(self._targets, self.context)
        while self._inexact_rules:
            problem = "clips one level higher than the exported model: set narrow_range: false"
            self._warn("quant_export_inexact", self._inexact_rules.pop(0), problem)
        return model

    def _warn(self, event: str, index: int, problem: str) -> None:
        message = f"rule {index} ({self.config.rules[index].select}) {problem}"
        self.context.log.warning(event, rule=index, message=message)

    def _warn_of_idle_rules(self) -> None:
        cause = "no floating-point tensor that it matches got past the rules above it"
        for index in sorted(self._idle_rules):
            self._warn("quant_rule_unused", index, f"quantized nothing: {cause}")

    def _warn_of_mask(self, target: Target) -> None:
        """A scale frozen on unpadded batches is zero, and would wipe out later masks."""
        if self.config.apply and target.number not in self._rules_with_masks:
            self._rules_with_masks.add(target.number)
            advice = "end the selector with #0 to take the first tensor alone"
            problem = f"also quantizes {target.name}: {advice}"
            self._warn("quant_mask_selected", target.number, problem)

    def _transform(self, index: int, selected: Selected) -> Tensor:
        x: Tensor = selected.value
        if (target := self._targets.take(index, selected)) is None:
            return x
        if self._sweep and self._sweep.running:
            return self._sweep.transform(target, x)
        self._idle_rules.discard(index)
        if "mask" in selected.key and target.rule.select.pick is None:
            self._warn_of_mask(target)
        first_time = selected.training and not selected.recomputed
        try:
            call = self._plan(target, selected)
            if self.config.apply:
                x = call.run(x)
            elif first_time or call.tally is not None:
                call.look(x)
        except QuantizerError as error:
            raise target.error(error) from None
        self._observers.keep(target, call)
        if first_time:
            self._used.setdefault((target.name, _call_number(target.rule, selected)), call.again())
        return x

    def _plan(self, target: Target, selected: Selected) -> QuantizerCall:
        name, rule, x = target.name, target.rule, selected.value
        # If this step has made the call before, a checkpoint or a rerun is now repeating it.
        if selected.training and (first := self._used.get((name, _call_number(rule, selected)))):
            return first.again()
        call = self._observers.call(target, x.device, selected.training and not selected.recomputed)
        # A borrowed batch repeats another rank's sample, and its gradients are all zero.
        borrowed = not rule.is_weight and selected.batch is not None and selected.batch.borrowed
        if borrowed and rule.select.kind == "grad":
            call.source = ScaleSource.TENSOR
        shares = self._group and rule.select.kind in ("input", "module")
        if shares and call.source is ScaleSource.OBSERVER:
            call.share = partial(dist.all_reduce, op=dist.ReduceOp.MAX, group=self._group)
        if not (borrowed or selected.recomputed):
            call.tally = self._reports.tally(target, x, selected.training)
        return call


def _call_number(rule: Rule, selected: Selected) -> int:
    """However often a step uses a weight, it adds one value to an observer's history."""
    return 0 if rule.is_weight and rule.observer != "abs_max" else selected.call
