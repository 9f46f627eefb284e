"""Measures what quantizing each tensor alone does to the model's result."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor, nn

from opwatch.plugin import Context, ModelCall
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource
from opwatch_plugins.fake_quant.config import FakeQuantConfig, SweepOptions
from opwatch_plugins.fake_quant.harm import Harm, Unquantized
from opwatch_plugins.fake_quant.observers import Observers
from opwatch_plugins.fake_quant.scheme import QuantizerError
from opwatch_plugins.fake_quant.stats import StepTally, Totals, new_tally
from opwatch_plugins.fake_quant.targets import Target


@dataclass
class _Measured:
    """One tensor, over the batches."""

    record: StepTally
    harms: list[Harm] = field(default_factory=list)


@dataclass
class _Model:
    """One model's sweep."""

    calls_left: int
    losses: list[float | None] = field(default_factory=list)  # one for each batch that counted
    tensors: dict[str, _Measured] = field(default_factory=dict)
    forward_passes: int = 0
    is_logged: bool = False


class Sweep:
    """Before each of a model's first calls, runs it once unquantized and once for each tensor."""

    def __init__(self, config: FakeQuantConfig, context: Context, observers: Observers) -> None:
        self._config, self._context, self._observers = config, context, observers
        self._options = config.sweep if isinstance(config.sweep, SweepOptions) else SweepOptions()
        self._models: WeakKeyDictionary[nn.Module, _Model] = WeakKeyDictionary()
        self._all: list[_Model] = []
        #: While it is set, the plugin's transforms are to call `transform` instead.
        self.running = False
        self._met: dict[str, tuple[Target, torch.device]] = {}
        self._alone: StepTally | None = None  # of the one tensor that is being quantized

    @property
    def has_work(self) -> bool:
        return not self._all or any(model.calls_left for model in self._all)

    def before_forward(self, call: ModelCall) -> None:
        if (model := self._models.get(call.module)) is None:
            model = self._models[call.module] = _Model(self._options.batches)
            self._all.append(model)
        # A lazy module's first call creates its weights, which no run of ours may do.
        if not model.calls_left or any(map(nn.parameter.is_lazy, call.module.parameters())):
            return
        model.calls_left -= 1
        self.running = True
        try:
            self._measure(call, model)
        except Exception as error:  # the model may not bear another call, or lack memory
            sharded = any(hasattr(each, "to_local") for each in call.module.parameters())
            if sharded or isinstance(error, QuantizerError):
                raise  # other ranks would wait for this one's shards, or a rule is wrong
            model.calls_left = 0
            self._warn(f"{type(error).__name__}: {error}".partition("\n")[0])
        finally:
            self.running, self._met, self._alone = False, {}, None
        if not model.calls_left:
            self._log(model)

    def transform(self, target: Target, x: Tensor) -> Tensor:
        if (record := self._alone) is None:
            if x.numel():
                self._met.setdefault(target.name, (target, x.device))
            return x
        if target.name != record.name:
            return x
        with target.named_in_errors():
            state = self._observers.in_evaluation(target)
            call = QuantizerCall(target.rule, ScaleSource.FROZEN, state, tally=record.tally)
            record.calls += 1
            record.elements += x.numel()
            return call.run(x)

    def close(self) -> None:
        """Log the models that had fewer calls than were wanted."""
        for model in self._all:
            self._log(model)

    def _measure(self, call: ModelCall, model: _Model) -> None:
        result = call.run_aside()
        model.forward_passes += 1
        if not self._met:
            model.calls_left = 0
            return
        unquantized, harms = Unquantized(call, result, self._options.logits), {}
        del result
        number = self._options.batches - model.calls_left
        title = f"{self._context.name}: sweeping batch {number} of {self._options.batches}"
        # An unusable batch is run like any other, since ranks that share shards must keep in step.
        is_usable = unquantized.is_usable
        with Progress(console=Console(stderr=True), disable=self._context.rank != 0) as bar:
            for target, device in bar.track(list(self._met.values()), description=escape(title)):
                record = StepTally(target.name, target.number, target.rule, new_tally(device))
                if is_usable:
                    record = model.tensors.setdefault(target.name, _Measured(record)).record
                self._alone = record
                harms[target.name] = unquantized.compare(call.run_aside())
                model.forward_passes += 1
        if not is_usable:
            self._warn(f"the unquantized result of batch {number} is empty or not finite")
            return
        model.losses.append(unquantized.loss)
        for name, harm in harms.items():
            model.tensors[name].harms.append(harm)

    def _warn(self, problem: str) -> None:
        message = f"the sweep lacks batches, because {problem}"
        self._context.log.warning("quant_sweep_incomplete", message=message)

    def _log(self, model: _Model) -> None:
        if model.is_logged or not model.losses:
            return
        model.is_logged, log = True, self._context.log
        for measured in model.tensors.values():
            if measured.harms and measured.record.calls:
                log.info("quant_sweep", **_fields(measured))
        log.info(
            "quant_sweep_end",
            batches=len(model.losses),
            forward_passes=model.forward_passes,
            loss=_mean(model.losses),
            rules=[rule.as_written() for rule in self._config.rules],
        )
        model.tensors.clear()


def _fields(measured: _Measured) -> dict[str, Any]:
    record = measured.record
    stats = record.fields(Totals(*record.tally.tolist()))
    means = map(_mean, zip(*measured.harms, strict=True))
    return {
        **{key: stats[key] for key in ("name", "rule", "format", "bits", "snr_db")},
        "elements": record.elements // record.calls,
        "batches": len(measured.harms),
        **dict(zip(Harm._fields, means, strict=True)),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.mean(known) if known else None
