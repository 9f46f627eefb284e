"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from opwatch.batches.draws import LOOKAHEAD, RecentDraws
from opwatch.config import ConfigSource, load_config
from opwatch.errors import ConfigError, OpwatchError
from opwatch.hosting.relay import Entry
from opwatch.integrations._changed import ChangedBatches
from opwatch.integrations._columns import Carrier, is_carried, prompts_in, unload
from opwatch.integrations._saving import State, saved_state
from opwatch.integrations._session import Session, decoder_of, refuse_second_monitor
from opwatch.integrations._wrapping import wrap
from opwatch.monitor import Monitor

__all__ = ["OpwatchCallback"]

_STATE_FILE = "opwatch-{rank:03d}.pt"
_ADVICE = (
    "Give each sample of the dataset that column, or have the collator add it. A Trainer that "
    "builds its own DataLoader also needs remove_unused_columns=False and a collator that keeps it"
)


class OpwatchCallback(TrainerCallback):
    """Watches each `train()`. `config` is the path of a YAML file, a dict, or left out.

    Pass it in `Trainer(callbacks=[...])`. For `trainer.add_callback()`, also give it `trainer`.
    """

    def __init__(self, config: ConfigSource = None, trainer: Trainer | None = None) -> None:
        #: The monitor of the training in progress, or else of the last one.
        self.monitor: Monitor | None = None
        self._config = load_config(config)
        self._trainer: Any = None  # while it trains
        self._session: Session | None = None
        self._resumed_from: str | None = None
        self._running: Monitor | None = None  # one that it borrows, in place of making its own
        self._changed: ChangedBatches | None = None
        self._loader: Any = None  # of the training in progress
        self._dataset: str | None = None  # the user's name for what that draws from
        if trainer is not None:
            self._bind(trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        frame = inspect.currentframe()  # no event names the trainer
        while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
            frame = frame.f_back
        if frame is not None:
            self._bind(frame.f_locals["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if trainer is None:
            raise ConfigError(
                "OpwatchCallback needs its trainer: pass it in Trainer(callbacks=[...]), or call "
                "trainer.add_callback(OpwatchCallback(config, trainer))"
            )
        # Trainer fetches all the batches of a step before it trains on any.
        trained_on = getattr(self._loader, "dataset", None)
        kept = args.gradient_accumulation_steps + LOOKAHEAD
        session = Session(
            self._running or self._config,
            trainer.model_wrapped,
            [trainer.optimizer],
            state.global_step,
            self._log,
            RecentDraws(kept, lambda dataset: dataset is trained_on),
            on_all_ranks=True,
        )
        session.start(args.gradient_accumulation_steps)
        self._session, self.monitor = session, session.monitor
        session.undo.callback(wrap(trainer, "training_step", self._training_step))
        session.undo.callback(wrap(trainer, "save_model", self._save_model))
        if session.changes_batches:
            self._changed = ChangedBatches(trainer, session, has_length(self._loader))
        if self._resumed_from is not None:
            session.resume(_read(self._resumed_from, args.process_index), self._resumed_from)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None:
            log_every = int(state.logging_steps) if args.logging_strategy == "steps" else 0
            self._session.reached(state.global_step, log_every)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is not None and args.logging_strategy == "epoch":
            self._session.publish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session and args.load_best_model_at_end and state.best_model_checkpoint:
            # An export must not pair the best weights with the last step's observers.
            best = state.best_model_checkpoint
            self._session.resume(_read(best, args.process_index), best)
        self._stop(None)

    def _bind(self, trainer: Trainer) -> None:
        """Callbacks hear of neither exceptions, batches nor the checkpoint that is resumed."""

        def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self not in trainer.callback_handler.callbacks:
                return original(*args, **kwargs)
            return self._train(trainer, original, args, kwargs)

        wrap(trainer, "_inner_training_loop", train)
        # For good: Trainer may keep an evaluation loader, whose batches still carry ids.
        wrap(trainer, "prediction_step", self._prediction_step)

    def _train(self, trainer: Any, loop: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._trainer is trainer:  # it was bound twice
            return loop(*args, **kwargs)
        if self._running is None:
            refuse_second_monitor()
        # First, so that the last entries go out before the loggers close.
        trainer.callback_handler.callbacks.sort(key=lambda callback: callback is not self)
        with ExitStack() as undo:
            undo.callback(setattr, self, "_trainer", None)
            undo.push(lambda kind, error, traceback: self._stop(error))
            self._trainer, self._resumed_from = trainer, kwargs.get("resume_from_checkpoint")
            undo.callback(setattr, self, "_loader", None)
            if self._keys:
                undo.callback(wrap(trainer, "get_train_dataloader", self._loader_with_ids))
                undo.callback(wrap(trainer, "get_eval_dataloader", self._loader_with_ids))
            undo.callback(wrap(trainer, "get_train_dataloader", self._train_loader))
            return loop(*args, **kwargs)

    @property
    def _keys(self) -> list[str]:
        return list(filter(None, (self._config.sample_id, self._config.sample_content)))

    def _train_loader(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = self._loader = original(*args, **kwargs)
        drawn, given = getattr(loader, "dataset", None), self._trainer.train_dataset
        # Dropping columns makes a new data set with the same rows.
        rows = getattr(given, "num_rows", None)
        alike = rows is not None and getattr(drawn, "num_rows", None) == rows
        self._dataset = "trainer.train_dataset" if drawn is given or alike else None
        return loader

    def _why_lost(self, key: str) -> str | None:
        """None if nothing shows that the user's data ever had `key`."""
        trainer = self._trainer
        columns = getattr(trainer.train_dataset, "column_names", None)
        has_column = key.partition(".")[0] in (columns or ())
        from_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
        if from_trl and getattr(trainer.args, "packing", False):
            why = "packing joins the samples and drops their other columns"
        elif from_trl and columns and not has_column:
            why = f"once TRL has prepared the data set, its columns are {', '.join(columns)}"
        elif issubclass(type(self._loader), DataLoaderDispatcher):
            return (
                "the samples lack it, or the collator packs the samples, or it is too long. "
                "Batches that Accelerate dispatches cannot carry it then, so pass "
                "accelerator_config={'dispatch_batches': False} to TrainingArguments"
            )
        elif has_column:
            why = "the trainer builds its own DataLoader, or its collator gives no mapping"
        else:
            return None
        return f"{why}. Samples are named by their index in trainer.train_dataset"

    def _stop(self, error: BaseException | None) -> None:
        session, self._session, self._changed = self._session, None, None
        if session is not None:
            session.stop(error)

    def _loader_with_ids(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, keys = self._trainer, (self._config.sample_id, self._config.sample_content)
        hidden: set[str] = set()
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            columns = {name for key in keys if key for name in (key, key.partition(".")[0])}
            hidden = columns - set(trainer._signature_columns)
        collator, kept = trainer.data_collator, trainer._signature_columns
        carrier = trainer.data_collator = Carrier(collator, *keys, hidden)
        if hidden:
            trainer._signature_columns = [*kept, *sorted(hidden)]
        try:
            loader = original(*args, **kwargs)
        finally:
            trainer.data_collator, trainer._signature_columns = collator, kept
        carrier.dispatched = issubclass(type(loader), DataLoaderDispatcher)
        return loader

    def _training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._session is not None
        trainer, as_drawn = self._trainer, is_carried(inputs)
        changed = None if self._changed is None else self._changed.take_up(inputs)
        batch = self._session.batch_of(unload(inputs, self._keys), inputs, changed)
        batch.origin = replace(
            batch.origin,
            dataset=self._dataset,
            decode=decoder_of(trainer.processing_class),
            prompts=prompts_in(inputs),
            labels_as_drawn=as_drawn,
        )
        self._session.train_on(batch, trainer.state.global_step, _ADVICE, self._why_lost)
        loss = original(model, inputs, *args, **kwargs)
        self._session.end_training()
        return loss

    def _prediction_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        session, batch = self._session, unload(inputs, self._keys)
        if session is None:
            return original(model, inputs, *args, **kwargs)
        session.evaluate_on(batch)
        try:
            return original(model, inputs, *args, **kwargs)
        finally:
            session.end_evaluation()

    def _save_model(
        self, original: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Every checkpoint starts here. `on_save` comes only after older ones are deleted."""
        assert self.monitor is not None
        original(output_dir, *args, **kwargs)
        if output_dir is not None and Path(output_dir).name.startswith(PREFIX_CHECKPOINT_DIR):
            path = Path(output_dir, _STATE_FILE.format(rank=self._trainer.args.process_index))
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(saved_state(self.monitor), path)

    def _log(self, step: int, entry: Entry, on_all_ranks: bool) -> None:
        """Not through `trainer.log`, which would fill the console and every checkpoint."""
        trainer = self._trainer
        state = copy.copy(trainer.state)
        state.global_step = step + 1  # where Trainer logs that step's loss
        handler = copy.copy(trainer.callback_handler)
        handler.callbacks = [each for each in handler.callbacks if not _is_console(each)]
        if not on_all_ranks:  # One of the user's may wait for the other ranks.
            handler.callbacks = [each for each in handler.callbacks if _is_built_in(each)]
        logs = {**entry.scalars, **entry.texts}
        handler.on_log(trainer.args, state, copy.copy(trainer.control), logs)


class _Lent(OpwatchCallback):
    """Under `opwatch run`, whose monitor outlasts the training."""

    def __init__(self, monitor: Monitor, trainer: Trainer) -> None:
        super().__init__(monitor._config, trainer)
        self._running = monitor


def lend(monitor: Monitor, trainer: Any) -> None:
    """Have `monitor` follow a trainer that is about to train, unless that has a callback."""
    has_callback = any(isinstance(e, OpwatchCallback) for e in trainer.callback_handler.callbacks)
    # An older Trainer's loop is left to the guesses for any script.
    if not has_callback and hasattr(trainer, "processing_class"):
        trainer.add_callback(_Lent(monitor, trainer))


def _is_console(callback: TrainerCallback) -> bool:
    in_notebook = type(callback).__name__ == "NotebookProgressCallback"
    return in_notebook or isinstance(callback, PrinterCallback | ProgressCallback)


def _is_built_in(callback: TrainerCallback) -> bool:
    return bool(type(callback).on_log.__module__.startswith("transformers."))


def _read(checkpoint: str, rank: int) -> list[State | None]:
    """The states of the ranks up to `rank`. Only its own is read, and rank 0's."""
    states: list[State | None] = [None] * (rank + 1)
    for each in {0, rank}:
        if (path := Path(checkpoint, _STATE_FILE.format(rank=each))).exists():
            try:
                states[each] = torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:  # torch raises many kinds for a damaged file
                raise OpwatchError(
                    f"cannot read {path}. Resume from another checkpoint, or delete the file to "
                    f"start the plugins afresh ({type(error).__name__}: {error})"
                ) from error
    return states
