"""The hooks: what is measured when, and when it is read."""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch import ConfigError, OpwatchError, hookimpl
from opwatch.plugin import Context, ModelCall, Pass, ReadoutQueue, Step
from opwatch_plugins.spike_check.config import SpikeCheckConfig
from opwatch_plugins.spike_check.divergence import BLOCK
from opwatch_plugins.spike_check.judge import Judge
from opwatch_plugins.spike_check.layers import Layers
from opwatch_plugins.spike_check.signals import Signals, highest_rate
from opwatch_plugins.spike_check.store import Store
from opwatch_plugins.spike_check.track import Assessment, Track

STATE_VERSION = 1
MOST_SKIPS = 10  # in a row, whichever signal or rank asks for them
_MOST_PENDING = 4  # updates that the host may be ahead of the GPU
_HIDDEN_AFTER = 3  # steps


class SpikeCheck:
    """Names the samples behind a spike, and warns of a divergence while all values are finite."""

    Config = SpikeCheckConfig

    def __init__(self, config: SpikeCheckConfig, context: Context) -> None:
        self._config, self._context = config, context
        acts = self.changes_training = config.action != "warn"
        #: Whether an update waits for the verdict. Else steps are judged once their numbers arrive.
        self._decides = acts or (config.prove and not context.decides_late)
        self._judge, self._layers = Judge(config, context), Layers(context)
        self._store = Store(context, config.samples_mb * 2**20)
        self._pending = ReadoutQueue[tuple[Signals, Track, Assessment | None]](_MOST_PENDING)
        self._tracks = weakref.WeakKeyDictionary[Optimizer, Track]()
        self._loaded: dict[str, Track] = {}  # until an optimizer claims them
        self._updated: list[Optimizer] = []  # in this step
        self._last_pass = -1
        self._batches = -1, 0  # a step, and how many of its passes are stored
        self._hidden: int | None = 0  # steps without samples' losses; None once that is settled
        context.want_sample_losses()
        context.want_rollback(False)
        context.want_rewinds(self._decides)
        context.want_inputs(self._decides and config.prove)

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        self._updated = []
        if not step.replaying:
            self._layers.begin(step.index)

    @hookimpl
    def before_forward(self, call: ModelCall) -> None:
        self._judge.shifts.before_forward(call)

    @hookimpl
    def before_update(self, step: Step) -> None:
        self._layers.end()
        optimizer = step.optimizer
        if step.updates_in_backward and self._config.action == "skip":
            raise ConfigError(
                f"{self._context.name}: action: skip cannot work with an optimizer that updates "
                "during backward, since some weights have changed before a spike shows"
            )
        if step.replaying or step.updates_in_backward or optimizer in self._updated:
            return
        track, signals = self._track_of(optimizer), Signals(step.index, self._new_passes(step))
        signals.total, signals.norms = step.total_norm(), step.gradient_norms()
        self._judge.shifts.before_update(signals)
        is_sampled = not track.updates % BLOCK
        track.updates += 1
        if optimizer is not None:
            self._updated.append(optimizer)
            signals.lr = highest_rate(optimizer)
            signals.update = track.update_size.measure(optimizer, begins=is_sampled)
        if is_sampled and signals.total is not None:
            signals.reads_layers = True
            signals.norms.start_reading()
        if not self._decides or step.captured:
            self._pending.put((signals, track, None), signals)
            self._read()
            return
        self._read(wait=True)  # They arrived with the last update's flags.
        is_late = self._context.decides_late
        found = track.limits(signals) if is_late else track.assess(signals)
        if step.skips_in_a_row >= MOST_SKIPS:
            found.loss_limit = found.norm_limit = math.inf
        decide = partial(self._decide, step, found, track, is_late)
        step.check(_flag(found, is_late), decide, withholds=is_late)

    @hookimpl
    def after_update(self, optimizer: Optimizer) -> None:
        self._judge.shifts.after_update(optimizer)

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._layers.end()
        if step.updates_in_backward and (passes := self._new_passes(step)):
            signals = Signals(step.index, passes)
            self._pending.put((signals, self._track_of(None), None), signals)
            self._read()

    @hookimpl
    def on_checkpoint(self) -> None:
        self._read(wait=True)
        self._store.flush()

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        try:
            self._layers.end()
            self._read(wait=error is None or isinstance(error, OpwatchError))
            self._layers.read(wait=error is None)
            self._judge.finish()
        finally:
            self._judge.shifts.close()
            self._store.close()

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "tracks": {name: track.state_dict() for name, track in self._judge.tracks.items()},
            "named": list(self._judge.reporter.named),
            "layers": self._layers.state_dict(),
        }

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise OpwatchError(
                f"the saved state of spike_check has version {state.get('version')!r}, "
                f"and this opwatch reads version {STATE_VERSION}"
            )
        self._read(wait=True)
        tracks = self._judge.tracks = {name: Track(self._judge.shifts) for name in state["tracks"]}
        for name, track in tracks.items():
            track.load_state_dict(state["tracks"][name])
        self._loaded = dict(tracks)
        self._tracks.clear()
        self._judge.reporter.named = dict.fromkeys(state["named"])
        self._layers.load_state_dict(state["layers"])

    def _decide(
        self, step: Step, found: Assessment, track: Track, is_late: bool, is_raised: bool
    ) -> None:
        signals = found.signals
        if is_late:  # The verdict must be the device's, so the limits stay as they were.
            limits, found = found, track.assess(signals)
            found.loss_limit, found.norm_limit = limits.loss_limit, limits.norm_limit
        if is_raised:
            self._keep(signals)
            self._judge.together(step, found, track)
        else:  # The GPU may be idle now, so the rest waits for the next backward.
            self._pending.put((signals, track, found), signals)

    def _read(self, wait: bool = False) -> None:
        for signals, track, found in self._pending.take(wait):
            self._keep(signals)
            self._judge.alone(found or track.assess(signals), track)
        self._layers.read(wait=False)

    def _keep(self, signals: Signals) -> None:
        before = self._batches[1] if self._batches[0] == signals.step else 0
        self._batches = signals.step, before + len(signals.passes)
        for of_pass, losses in signals.samples:
            self._store.add(signals.step, before + signals.passes.index(of_pass), losses)
        if self._hidden is not None and signals.passes:
            self._hidden = None if signals.samples else self._hidden + 1
            if self._hidden == _HIDDEN_AFTER:
                self._hidden = None
                message = (
                    "each sample's loss cannot be read from this loss, which may be fused, chunked "
                    "or without an axis of samples. The checks use the signals of the whole step"
                )
                self._context.log.info("sample_losses_hidden", message=message)

    def _new_passes(self, step: Step) -> list[Pass]:
        passes = [each for each in step.passes if each.number > self._last_pass]
        self._last_pass = passes[-1].number if passes else self._last_pass
        return [p for p in passes if not (p.dropped or (p.batch is not None and p.batch.borrowed))]

    def _track_of(self, optimizer: Optimizer | None) -> Track:
        """A new optimizer, as for the next fold, starts afresh. A saved track goes by a name."""
        tracks, shifts = self._judge.tracks, self._judge.shifts
        if optimizer is None:
            return tracks.get("") or tracks.setdefault("", Track(shifts))
        if (track := self._tracks.get(optimizer)) is None:
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            named = self._context.named_parameters().items()
            name = next((name for name, p in named if id(p) in own), "")
            track = self._tracks[optimizer] = tracks[name] = self._loaded.pop(name, Track(shifts))
        return track


def _flag(found: Assessment, is_late: bool) -> Tensor | bool:
    """Whether the step needs a closer look. What is not finite is left to nan_check."""
    signals = found.signals
    if not is_late and (found.loss_spikes or found.far):
        return True
    norm = None if signals.total is None else signals.total.value
    pairs = [
        (norm, min([found.norm_limit, *(() if is_late else found.borderline.values())])),
        (signals.loss_on_device() if is_late else None, found.loss_limit),
    ]
    known = [
        (value.double(), limit) for value, limit in pairs if value is not None and limit < math.inf
    ]
    flags = [(value > limit) & (value < math.inf) for value, limit in known]
    if not flags:
        return False
    flag = flags[0] if len(flags) == 1 else torch.logical_or(flags[0], flags[1].to(flags[0].device))
    return flag.float() if flag.is_cuda else bool(flag)
