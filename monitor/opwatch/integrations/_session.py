"""The monitor of one `train()` or `fit()`, driven by what the trainer says it is doing."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from torch import nn
from torch.optim import Optimizer

from opwatch import monitor as monitors
from opwatch.batches.batch import Batch
from opwatch.batches.draws import RecentDraws
from opwatch.config import RunConfig
from opwatch.distributed.groups import is_distributed
from opwatch.distributed.roll_call import all_come
from opwatch.drivers.guessing import GuessingDriver
from opwatch.drivers.trainer import TrainerDriver
from opwatch.errors import ConfigError, NonFiniteError, SpikeError
from opwatch.events.writer import Event
from opwatch.hosting.relay import Entry, Relay
from opwatch.integrations._saving import State
from opwatch.monitor import Monitor

#: How long a rank that has failed waits to see whether all have.
AFTER_ERROR_S = 3.0


class Session:
    """`publish` gets a step's index, its entry, and whether all ranks get the same call now.

    Only rank 0 gets any, unless they are wanted `on_all_ranks` and those can be reached. Given a
    monitor that is running, it only borrows that, and the loggers get nothing but what a plugin's
    relay holds for them.
    """

    def __init__(
        self,
        config: RunConfig | Monitor,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        step: int,
        publish: Callable[[int, Entry, bool], None],
        draws: RecentDraws,
        on_all_ranks: bool = False,
    ) -> None:
        self._is_borrowed = isinstance(config, Monitor)
        if not isinstance(config, Monitor):
            config = Monitor(config, model, list(optimizers), start_step=step)
        self.monitor, self.runtime, self._model = config, config._runtime, model
        self._driver, self._draws = TrainerDriver(self.runtime), draws
        self.undo = ExitStack()  # of what the callback changes in the trainer
        self._publish, self._relay = publish, Relay(self.runtime.relays)
        self._on_all_ranks = on_all_ranks
        self._published_at = self._step = step
        self._first_step = 0  # what the monitor calls the trainer's step 0
        self._checked = False

    def start(self, accumulation: int) -> None:
        runtime = self.runtime
        if self._is_borrowed:
            self._take_over()
        else:
            runtime.driver, self._driver.accumulation = self._driver, accumulation
            runtime.events.subscribers.append(self._see)
            self.monitor.__enter__()
        self.undo.enter_context(self._draws.listening())

    def _see(self, event: Event) -> None:
        if (event.name, event.plugin) != ("step", None):  # the trainer logs its own
            self._relay.see(self.runtime.events.line(event))

    def _take_over(self) -> None:
        """After earlier training the steps count on, so that no two have the same number."""
        runtime, step = self.runtime, self._published_at
        with runtime.bus.suspended():
            if runtime.machine.step is not None and runtime.machine.step.updated:
                runtime.end_step()
            if runtime.driver.had_backward:
                self._first_step = max(runtime.machine.index - step, 0)
            # Lightning hides the calls of its wrapper, which is what ties the ranks together.
            runtime.models.register(self._model, outermost=True)
            runtime.go_to(self._first_step + step)
        self._driver.had_backward = runtime.driver.had_backward
        runtime.driver, runtime.feed.leaves_loaders = self._driver, True
        runtime.relays.has_trainer = True

    def _hand_back(self, error: BaseException | None) -> None:
        runtime = self.runtime
        try:
            if error is None:
                with runtime.bus.suspended():
                    self._driver.finish()
        finally:
            runtime.driver, runtime.feed.leaves_loaders = GuessingDriver(runtime), False
            runtime.relays.has_trainer = False
            runtime.driver.had_backward = self._driver.had_backward

    def stop(self, error: BaseException | None) -> None:
        try:
            with self.undo:
                if self._is_borrowed:
                    self._hand_back(error)
                else:
                    self.monitor.__exit__(None, error, None)
        except BaseException as late:
            error = late
            raise
        finally:
            if isinstance(error, NonFiniteError) and error.finding.rank != self.runtime.events.rank:
                told = {"event": "nonfinite", "level": "error", "message": str(error.finding)}
                self._relay.see(told | {"step": error.finding.step})
            # After an error the other ranks may never answer. Most findings stop them all.
            is_shared = isinstance(error, SpikeError) or (
                isinstance(error, NonFiniteError) and self._on_all_ranks
            )
            together = error is None or (is_shared and self.all_come("stop", AFTER_ERROR_S))
            self._send(statistics=True, together=together)

    def all_come(self, purpose: str, patience: float) -> bool:
        """Whether every rank gets here at this step, so that a collective would be answered."""
        if not is_distributed() or self.runtime.agreement.obstacle:
            return False
        return all_come(f"{self.runtime.events.launch_round}/{purpose}/{self._step}", patience)

    # Checkpoints

    def resume(self, states: Sequence[State | None], checkpoint: str) -> None:
        """Take this rank's from the saved state of each rank. The step stays the trainer's."""
        runtime, rank = self.runtime, self.runtime.events.rank
        state = states[rank] if rank < len(states) else None
        if state is None and states and (state := states[0]) is not None:
            message = f"{checkpoint} has no state of opwatch for rank {rank}, which takes rank 0's"
            runtime.warn_once("state_missing", message)
        if state is not None:
            self.load(state)
        saved = {} if state is None else state["plugins"]
        with runtime.bus.suspended():
            fresh = [key for key in runtime.host.state() if key not in saved]
        if fresh:
            runtime.warn_once(
                "state_missing",
                f"{checkpoint} has no state of {', '.join(fresh)}: it was saved without "
                "OpwatchCallback, with another config, or after plugin_disabled or "
                f"state_not_saved. From step {runtime.machine.index} they start afresh, so the "
                "run may differ from an uninterrupted one",
            )

    def load(self, state: State) -> None:
        is_state = isinstance(state, Mapping)  # if not, the monitor says so
        self.monitor.load_state_dict(
            {**state, "step": self.runtime.machine.index} if is_state else state
        )

    # Batches and steps

    @property
    def changes_batches(self) -> bool:
        """Whether a plugin wants the batches before the trainer has them."""
        return not self._is_borrowed and self.runtime.feed.changes_batches()

    def changed(self, batches: Iterator[Any], has_length: bool) -> Iterator[Batch]:
        """One epoch's batches, as the plugins make them."""
        if has_length:
            raise ConfigError(
                "a plugin changes the batches, and the trainer counts on the length of its loader. "
                "Use an iterable data set without a length, or monitor.batches() in your own loop"
            )
        return self.undo.enter_context(closing(self.runtime.feed.through_plugins(batches)))

    def batch_of(self, data: Any, drawn: Any, changed: Batch | None = None) -> Batch:
        """`drawn` is what the loader gave, and `data` what the plugins should see of it."""
        batch = Batch(data, self.runtime.layout) if changed is None else changed.with_data(data)
        batch.origin = self._draws.origin_of(drawn)
        return batch

    def train_on(
        self, batch: Batch, step: int, advice: str, why_lost: Callable[[str], str | None]
    ) -> None:
        """For a key that the config names in vain, there is a warning if `why_lost` explains it.

        Otherwise the config is wrong, and `advice` says how to get the key into the batches.
        """
        for setting, key in () if self._checked else self._missing(batch).items():
            if (why := why_lost(key)) is None:
                keys = ", ".join(map(repr, batch.fields)) or "none"
                raise ConfigError(
                    f"{setting} is {key!r}, which is not in the trainer's batches (their keys: "
                    f"{keys}). {advice}"
                )
            self.runtime.labels.excuse(setting, why)
        self._checked = True
        with self.runtime.bus.suspended():
            self._driver.training_began(batch, self._first_step + step)

    def end_training(self) -> None:
        """Other callbacks may call the model now, say to draw samples, even in training mode."""
        self._driver.training_ended()

    def evaluate_on(self, data: Any) -> None:
        """An evaluation set need not have ids."""
        batch = Batch(data, self.runtime.layout)
        with self.runtime.bus.suspended():
            self._driver.evaluation_began(batch._without_ids() if self._missing(batch) else batch)

    def end_evaluation(self) -> None:
        self._driver.evaluation_ended()

    def reached(self, step: int, log_every: int) -> None:
        """The trainer has counted `step` updates, on every rank. 0 means it logs at no step."""
        self._step = step
        with self.runtime.bus.suspended():
            self._driver.reached(self._first_step + step)
        if log_every and step // log_every > self._published_at // log_every:
            self._published_at = step
            self.publish()
        elif self._relay.has_alerts and self.runtime.events.world_size == 1:
            self._send(statistics=False, together=False)

    def publish(self) -> None:
        """Every rank must call this, since a finding is logged by its own rank alone."""
        self._send(statistics=True, together=True)

    def _send(self, statistics: bool, together: bool) -> None:
        runtime, is_first = self.runtime, self.runtime.events.rank == 0
        relays, share = [self._relay], runtime.agreement.share if together else None
        if self._is_borrowed:
            relays, share = [each for each in runtime.relays.all if each.for_trainer], None
        with runtime.bus.suspended():
            for relay in relays:
                entries = relay.take(statistics and is_first, share)
                # A callback may reduce what it is given, so each rank needs the same calls.
                if everywhere := together and self._on_all_ranks and self._all_answer():
                    entries = _decoded(runtime.agreement.from_first(_encoded(entries)))
                is_whole = everywhere or runtime.events.world_size == 1
                for step, entry in entries.items() if everywhere or is_first else ():
                    self._publish(max(step - self._first_step, 0), entry, is_whole)

    def _all_answer(self) -> bool:
        agreement = self.runtime.agreement
        return agreement.is_answered() and len(agreement.ranks) == self.runtime.events.world_size

    def _missing(self, batch: Batch) -> dict[str, str]:
        named = {"sample_id": batch.layout.sample_id, "sample_content": batch.layout.sample_content}
        return {setting: key for setting, key in named.items() if key and key not in batch.fields}


def _encoded(entries: Mapping[int, Entry]) -> str:
    return json.dumps([[step, each.scalars, each.texts] for step, each in entries.items()])


def _decoded(text: str) -> dict[int, Entry]:
    return {step: Entry(scalars, texts) for step, scalars, texts in json.loads(text)}


def refuse_second_monitor() -> None:
    if monitors.is_taken():
        raise ConfigError(
            "OpwatchCallback starts a monitor of its own, and one is already watching this "
            "process. Start the script with python instead of `opwatch run`, and outside any "
            "`with Monitor(...)`; or remove the callback"
        )


def decoder_of(processor: Any) -> Callable[[list[int]], str] | None:
    """A tokenizer's `decode`, also of one inside a processor."""
    return getattr(getattr(processor, "tokenizer", processor), "decode", None)
