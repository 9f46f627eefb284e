"""The callback for Lightning, under either of its names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from opwatch import _torch, patching
from opwatch.batches.batch import Batch
from opwatch.batches.draws import RecentDraws
from opwatch.config import ConfigSource, load_config
from opwatch.discovery.models import to_call_again
from opwatch.distributed import attendance
from opwatch.drivers import loaders
from opwatch.errors import ConfigError, OpwatchError
from opwatch.hosting.relay import Entry
from opwatch.integrations._changed import ChangedFetcher
from opwatch.integrations._saving import State, saved_state
from opwatch.integrations._session import AFTER_ERROR_S, Session, decoder_of, refuse_second_monitor
from opwatch.integrations._wrapping import wrap
from opwatch.monitor import Monitor
from opwatch.runtime import Runtime

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Each package's Trainer takes only its own Callback.
    _names = [n for n in ("lightning.pytorch", "pytorch_lightning") if find_spec(n.split(".")[0])]
    _bases = tuple(import_module(name).Callback for name in _names or ["lightning.pytorch"])
    Callback = type("Callback", _bases, {})

__all__ = ["OpwatchCallback"]

_VERSION = 1
_STEP = "_opwatch_step"
_NO_BATCHES = "A training_step that takes dataloader_iter shows its batches to no callback"
_ADVICE = "Have the dataset and its collate_fn put it in the batch that training_step is given"


class OpwatchCallback(Callback):
    """Watches each `fit()`. `config` is the path of a YAML file, a dict, or left out."""

    def __init__(self, config: ConfigSource = None) -> None:
        #: The monitor of the training in progress, or else of the last one.
        self.monitor: Monitor | None = None
        load_config(config)  # a mistake shows now; a spawned rank reads it for itself
        self._config = config
        self._session: Session | None = None
        self._loaded: list[State | None] | None = None  # by rank, from a checkpoint
        self._running: Monitor | None = None  # one that it borrows, in place of making its own
        self._stop_noting: patching.Undo | None = None
        self._latest: Session | None = None  # on several ranks, and also once it has stopped
        self._changed: Batch | None = None  # the batch in hand, if a plugin has made it
        self._shows_training = self._shows_validation = True  # the steps are given batches

    def __getstate__(self) -> dict[str, Any]:
        """For the strategies that spawn, and for copies of a module that holds its trainer."""
        live = "monitor", "_session", "_latest", "_changed", "_running", "_stop_noting"
        return vars(self) | dict.fromkeys(live)

    # Checkpoints

    @property
    def state_key(self) -> str:
        return "opwatch"

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves rank 0's answer. It mostly asks every rank, but may ask one alone."""
        if self._loaded is not None or self.monitor is None:
            return {"version": _VERSION, "ranks": self._loaded} if self._loaded else {}
        mine, session = saved_state(self.monitor), self._latest
        states: list[State | None] = [mine]
        if session is not None and session.all_come("checkpoint", _patience()):
            states *= dist.get_world_size()
            with session.runtime.bus.suspended():
                dist.all_gather_object(states, mine)
        elif session is not None:
            states[:0] = [None] * session.runtime.events.rank
        return {"version": _VERSION, "ranks": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _VERSION:
            raise OpwatchError(
                f"the checkpoint holds opwatch's state in version {state_dict['version']}, and "
                f"this opwatch reads up to {_VERSION}; upgrade it"
            )
        self._loaded = state_dict["ranks"]

    # Training

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._loaded = None
            if self._running is None:
                refuse_second_monitor()
                self._stop_noting = loaders.note_indices()  # workers start before the training

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        undo, self._stop_noting = self._stop_noting, None
        if undo is not None:
            undo()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._running is None:
            refuse_second_monitor()  # there may be two callbacks
        step, earlier = trainer.global_step, self.monitor
        config, log = self._running or load_config(self._config), partial(_log, trainer)
        session = Session(config, trainer.model, trainer.optimizers, step, log, RecentDraws())
        session.start(trainer.accumulate_grad_batches)
        self._session, self.monitor = session, session.monitor
        self._latest = session if trainer.world_size > 1 else None
        self._shows_training = _takes_batches(pl_module.training_step)
        self._shows_validation = _takes_batches(pl_module.validation_step)
        strategy, runtime = trainer.strategy, session.runtime
        session.undo.callback(wrap(strategy, "_forward_redirection", partial(_redirect, runtime)))
        if runtime.host.plan.records and pl_module.automatic_optimization and self._shows_training:
            recorded = partial(_record_step, runtime, strategy)
            session.undo.callback(wrap(strategy, "training_step", recorded))
        if session.changes_batches:
            session.undo.callback(wrap(trainer.fit_loop.epoch_loop, "run", self._run_epoch))
            session.undo.callback(wrap(strategy, "backward", self._weighted_backward))
            session.undo.callback(setattr, self, "_changed", None)
        loaded, self._loaded = self._loaded, None
        if trainer.ckpt_path is not None:
            session.resume(loaded or [], str(trainer.ckpt_path))
        elif step and earlier not in (None, session.monitor):  # the same trainer goes on
            session.load(earlier.state_dict())

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session is None:
            return
        advice = _ADVICE if self._shows_training else _NO_BATCHES
        data = batch if self._shows_training else None
        shown = self._session.batch_of(data, data, self._changed)
        shown.origin = replace(
            shown.origin, decode=decoder_of(getattr(pl_module, "tokenizer", None))
        )
        self._session.train_on(shown, trainer.global_step, advice, lambda key: None)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.end_training()
            self._session.reached(trainer.global_step, trainer.log_every_n_steps)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session is not None:
            self._session.evaluate_on(batch if self._shows_validation else None)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.end_evaluation()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            self._stop(exception)
        finally:
            self.teardown(trainer, pl_module, "fit")

    def _run_epoch(self, original: Callable[..., Any], fetcher: Any) -> None:
        assert self._session is not None
        if not self._shows_training:
            raise ConfigError(f"{_NO_BATCHES}, so no plugin can change them")
        original(ChangedFetcher(fetcher, self._session, partial(setattr, self, "_changed")))

    def _weighted_backward(
        self, original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        weight = 1 if self._changed is None else self._changed.weight
        return original(loss if weight == 1 else loss * weight, *args, **kwargs)

    def _stop(self, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.stop(error)


class _Lent(OpwatchCallback):
    """Under `opwatch run`, whose monitor outlasts the training."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor._config)
        self._running = monitor


def lend(monitor: Monitor, trainer: Any) -> None:
    """Have `monitor` follow a trainer that is about to fit, unless that has a callback."""
    has_callback = any(isinstance(each, OpwatchCallback) for each in trainer.callbacks)
    if trainer.state.fn == "fit" and not has_callback:
        trainer.callbacks.insert(0, _Lent(monitor))


def _patience() -> float:
    """Rank 0 writes the file, and is often the slowest, so the others wait as long as it takes."""
    if sys.exception() is not None:
        return AFTER_ERROR_S
    if dist.is_initialized() and dist.get_rank():
        return _torch.timeout_of(dist.group.WORLD).total_seconds()
    return attendance.PATIENCE_S


def _takes_batches(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" not in inspect.signature(step).parameters


def _redirect(
    runtime: Runtime, redirect: Any, wrapper: Any, module: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    """Under DDP, Lightning passes a step off as `forward`. Show only the calls inside it."""
    calls, method = runtime.bus.calls, getattr(module, name)
    was_passing = calls.thread.passing

    def step(*args: Any, **kwargs: Any) -> Any:
        delattr(module, _STEP)
        with calls.passing(was_passing):
            return method(*args, **kwargs)

    setattr(module, _STEP, step)
    try:
        with calls.passing(True):
            return redirect(wrapper, module, _STEP, *args, **kwargs)
    finally:
        vars(module).pop(_STEP, None)


def _record_step(
    runtime: Runtime, strategy: Any, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Lets a rerun cover `training_step`, which joins the modules and computes the loss."""
    again = partial(_step_again, strategy, original)
    with runtime.recording_whole(strategy.lightning_module, (args, kwargs), again) as loss:
        output = original(*args, **kwargs)
        loss.append(_loss_of(output))
    return output


def _step_again(strategy: Any, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = strategy.lightning_module
    log_again = wrap(module, "log", lambda *args, **kwargs: None)
    try:
        if _torch.wrapped_by(to_call_again(strategy.model)):  # An engine gathers the weights.
            return _loss_of(training_step(*args, **kwargs))
        with strategy.precision_plugin.train_step_context():
            return _loss_of(module.training_step(*args, **kwargs))
    finally:
        log_again()


def _loss_of(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _log(trainer: Any, step: int, entry: Entry, on_all_ranks: bool) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(dict(entry.scalars), step)
        for tag, text in entry.texts.items():
            if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
                add_text(tag, text, step)
        logger.save()
