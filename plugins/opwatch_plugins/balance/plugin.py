"""The hooks: which loops are balanced, and which weight belongs to the batch in hand."""

from __future__ import annotations

import inspect
import traceback
from collections import deque
from collections.abc import Iterator
from itertools import count
from weakref import WeakSet

import torch
import torch.distributed as dist

from opwatch import ConfigError, OpwatchError, hookimpl
from opwatch.plugin import Batch, Context, Step, process_groups
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.link import Link
from opwatch_plugins.balance.loop import Loop
from opwatch_plugins.balance.severing import sever
from opwatch_plugins.balance.solo import Solo
from opwatch_plugins.balance.watchdog import Position, Watchdog


class Balance:
    """Uneven ranks finish together, use every sample once, and get the right gradient."""

    Config = BalanceConfig

    def __init__(self, config: BalanceConfig, context: Context) -> None:
        self._config, self._context = config, context
        context.want_inputs(False)
        self._link: Link | None = None
        self._watchdog: Watchdog | None = None
        self._numbers = count()
        self._open: dict[int, int] = {}  # balanced loops under way -> the steps before each
        self._left: int | None = None  # the last loop, if this rank left it early
        self._steps = 0
        self._windows: deque[int] = deque()  # the lengths of those that no update has used yet
        self._solos: WeakSet[Solo] = WeakSet()
        self._held = Batch(None)
        self._weight_read = self._seen_training_mode = False
        self._passing_through = self._misjudged = False
        self._warned: set[str] = set()

    @property
    def loss_weight(self) -> float:
        """What to multiply this rank's mean loss by, for the batch in hand."""
        self._weight_read = True
        return self._held.weight

    @property
    def borrowed(self) -> bool:
        """Whether the batch in hand is another rank's sample, which must not be counted."""
        return self._held.borrowed

    @property
    def ends_window(self) -> bool:
        """Whether to update after the batch in hand: every `accumulation` batches, and the last."""
        for solo in self._solos:
            solo.look_past(self._held)
        return self._held.ends_window

    @hookimpl
    def on_start(self) -> None:
        if (accumulation := self._context.accumulation) is not None:
            self._config = self._config.model_copy(update={"accumulation": accumulation})
            self._weight_read = True  # The trainer's callback applies it.
        self._refuse_trainer()
        self._note_training_mode()

    @hookimpl
    def wrap_batches(
        self, batches: Iterator[Batch], training: bool | None
    ) -> Iterator[Batch] | None:
        self._refuse_trainer()
        distributed = dist.is_available() and dist.is_initialized()
        if distributed and dist.get_world_size(self._context.data_group) > 1:
            return self._iterate(batches, training)
        if training is False or self._config.accumulation == 1:
            return None
        self._solos.add(solo := Solo(batches, self._config.accumulation))
        return solo

    @hookimpl
    def on_hand_over(self, batch: Batch) -> None:
        self._hold(batch)

    @hookimpl
    def on_batch(self, batch: Batch) -> None:
        self._hold(batch)  # a loop that fetches ahead is not at the batch last handed over

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        if not self._steps:
            self._refuse_trainer()
            self._note_training_mode()

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._steps += 1
        if self._link is not None:
            self._link.raise_if_broken()  # an aborted NCCL group raises nothing itself
        if self._passing_through and step.losses:
            self._misjudged = True
            self._warn(
                "balance_late",
                "a loop that began like evaluation trains the model, and its first step was not "
                "balanced. Pass training=True to batches(), or call model.train() before the loop",
            )
        self._check_use_of_weight(step)

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        if self._link is None or self._watchdog is None:
            return
        self._watchdog.stop()
        if self._left is None or not isinstance(error, RuntimeError):
            return
        if self._link.failure is not None:
            raise OpwatchError(self._link.failure) from error
        # One of the model's own collectives broke, and its error names only a socket.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            self._link.attendance.answer_roll_call()
            sever(process_groups())
            raise OpwatchError(self._link.explain_absence(self._left)) from error

    def _iterate(self, batches: Iterator[Batch], training: bool | None) -> Iterator[Batch]:
        outer = self._held if self._open else None
        try:
            if training is None and self._looks_like_evaluation():
                self._misjudged = False
                for batch in batches:
                    self._passing_through = True
                    yield batch
                    if self._misjudged:
                        break
                else:
                    return
            yield from self._balanced(batches, training)
        finally:
            self._passing_through = False
            if outer is not None:  # back to the batch of the loop around this one
                self._held = outer

    def _balanced(self, batches: Iterator[Batch], training: bool | None) -> Iterator[Batch]:
        if self._link is None or self._watchdog is None:
            self._link = Link(self._context, self._config.timeout)
            self._watchdog = Watchdog(self._context, self._link)
        link, watchdog, number = self._link, self._watchdog, next(self._numbers)
        self._open[number], self._left = self._steps, None
        loop = Loop(self._config, self._context, link, number, training, self._warn)
        outer, watchdog.position = watchdog.position, Position(number, 0)
        try:
            for window in loop.run(batches):
                self._passing_through = False
                if training is not False:
                    self._windows.append(len(window))
                while window:
                    yield window.pop(0)
                    link.raise_if_broken()
        except BaseException:
            self._left = number
            link.leave(number, self._steps - self._open[number])
            raise
        finally:
            stepped = self._steps > self._open.pop(number)
            if training is not False and (self._left == number or not stepped):
                self._windows.clear()
            watchdog.position = outer if outer is not None and outer.loop in self._open else None

    def _hold(self, batch: Batch) -> None:
        self._held = batch
        if self._watchdog is not None and self._open and not self._passing_through:
            number = max(self._open)
            self._watchdog.position = Position(number, self._steps - self._open[number])

    def _looks_like_evaluation(self) -> bool:
        """Evaluation may run on one rank alone, so this has to be settled without asking others."""
        if not torch.is_grad_enabled() or any(self._steps > n for n in self._open.values()):
            return True
        # A model that was never in training mode, such as a pretrained one, may train as it is.
        return not self._note_training_mode() and self._seen_training_mode

    def _note_training_mode(self) -> bool:
        """Whether a module that owns a trained parameter is in training mode. Wrappers may lag."""
        groups = (g for optimizer in self._context.optimizers for g in optimizer.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        modules = [module for model in self._context.models for module in model.modules()]
        owners = [m for m in modules if any(id(p) in trained for p in m.parameters(recurse=False))]
        training = any(module.training for module in owners or modules)
        self._seen_training_mode |= training
        return training or not modules

    def _check_use_of_weight(self, step: Step) -> None:
        batches = step.batches
        planned = self._windows.popleft() if self._windows and batches else len(batches)
        weighted = any(batch.weight != 1 for batch in batches)
        if weighted and not self._weight_read:
            self._warn(
                "balance_weight_unread",
                "loss_weight is not 1, but the loop never read it, so the gradient is misweighted. "
                f'Multiply the loss by monitor.plugin("{self._context.name}").loss_weight',
            )
        # Without an optimizer every batch is a step, and zipped loops share their steps.
        misaligned = len(batches) != planned and (weighted or self._config.accumulation > 1)
        if misaligned and self._context.optimizers and len(self._open) <= 1:
            self._warn(
                "balance_accumulation",
                f"an update took {len(batches)} batches, but their loss_weight is for a window of "
                f"{planned} (accumulation is {self._config.accumulation}). Update whenever "
                f'monitor.plugin("{self._context.name}").ends_window is true',
            )

    def _warn(self, event: str, text: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._context.log.warning(event, message=text)

    def _refuse_trainer(self) -> None:
        if self._context.accumulation is not None:
            return
        frames = traceback.walk_stack(inspect.currentframe())
        if any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames):
            raise ConfigError(
                "balance cannot run under Hugging Face's Trainer without OpwatchCallback, which "
                "weights the losses for it. Pass the callback, or remove balance from the config"
            )
