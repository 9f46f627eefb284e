"""The monitor of one `train()` or `fit()`, driven by what the trainer says it is doing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from opwatch import monitor as monitors
from opwatch.batches.batch import Batch
from opwatch.batches.draws import RecentDraws
from opwatch.config import RunConfig
from opwatch.drivers.guessing import GuessingDriver
from opwatch.drivers.trainer import TrainerDriver
from opwatch.errors import ConfigError, NonFiniteError
from opwatch.events.writer import Event
from opwatch.hosting.relay import Entry, Relay
from opwatch.integrations._saving import State
from opwatch.monitor import Monitor


class Session:
    """`publish` gets a step's index and its entry, on rank 0 alone.

    Given a monitor that is running, it only borrows that, and the loggers get nothing but what
    a plugin's relay holds for them.
    """

    def __init__(
        self,
        config: RunConfig | Monitor,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        step: int,
        publish: Callable[[int, Entry], None],
        draws: RecentDraws,
    ) -> None:
        self._is_borrowed = isinstance(config, Monitor)
        if not isinstance(config, Monitor):
            config = Monitor(config, model, list(optimizers), start_step=step)
        self.monitor, self.runtime = config, config._runtime
        self._driver, self._draws = TrainerDriver(self.runtime), draws
        self.undo = ExitStack()  # of what the callback changes in the trainer
        self._publish, self._relay = publish, Relay(self.runtime.relays)
        self._published_at = step
        self._first_step = 0  # what the monitor calls the trainer's step 0
        self._checked = False

    def start(self) -> None:
        runtime = self.runtime
        if self._is_borrowed:
            self._take_over()
        else:
            for guard, _ in runtime.host.having("wrap_batches"):
                raise ConfigError(
                    f"{guard.key} changes the batches, which a trainer's callback only sees once "
                    "the trainer has fetched them. Use it in a loop of your own, with "
                    "monitor.batches()"
                )
            runtime.driver = self._driver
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
            # After an error the other ranks may never answer.
            self._send(statistics=True, together=error is None)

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

    def batch_of(self, data: Any, drawn: Any) -> Batch:
        """`drawn` is what the loader gave, and `data` what the plugins should see of it."""
        batch = Batch(data, self.runtime.layout)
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
                for step, entry in entries.items() if is_first else ():
                    self._publish(max(step - self._first_step, 0), entry)

    def _missing(self, batch: Batch) -> dict[str, str]:
        named = {"sample_id": batch.layout.sample_id, "sample_content": batch.layout.sample_content}
        return {setting: key for setting, key in named.items() if key and key not in batch.fields}


def refuse_second_monitor() -> None:
    if monitors._attached:
        raise ConfigError(
            "OpwatchCallback starts a monitor of its own, and one is already watching this "
            "process. Start the script with python instead of `opwatch run`, and outside any "
            "`with Monitor(...)`; or remove the callback"
        )


def decoder_of(processor: Any) -> Callable[[list[int]], str] | None:
    """A tokenizer's `decode`, also of one inside a processor."""
    return getattr(getattr(processor, "tokenizer", processor), "decode", None)
