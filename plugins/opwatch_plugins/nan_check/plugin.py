"""The hooks: what is checked when."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from opwatch import ConfigError, hookimpl
from opwatch.plugin import Context, GradientNorms, Pass, Step
from opwatch_plugins.nan_check.advisories import Advisories
from opwatch_plugins.nan_check.config import NanCheckConfig
from opwatch_plugins.nan_check.crashes import Crashes
from opwatch_plugins.nan_check.damage import Damage, DamageCheck
from opwatch_plugins.nan_check.diagnosis import Diagnosis
from opwatch_plugins.nan_check.judge import Judge
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.reporter import Reporter
from opwatch_plugins.nan_check.scope import Scope
from opwatch_plugins.nan_check.tags import Tags
from opwatch_plugins.nan_check.tracer import Tracer

THOROUGH_EVERY = 100  # steps between checks of optimizer state and frozen parameters


class NanCheck:
    """Finds the op in which a NaN or an infinity that does damage was born."""

    Config = NanCheckConfig

    def __init__(self, config: NanCheckConfig, context: Context) -> None:
        self._config, self._context = config, context
        max_bytes = int(config.bundle_mb * 2**20)
        scope = self._scope = Scope(config)
        check = self._check = DamageCheck(context, watches_losses=not config.only_ruin)
        ledger = self._ledger = Ledger(context, config.strict, max_bytes)
        any_output = check.before_update if config.strict else None
        tags = self._tags = Tags(context, ledger, any_output)
        tracer = Tracer(context, scope, tags, ledger, check.after_update)
        diagnosis = Diagnosis(context, check, tags, ledger, scope)
        reporter = Reporter(context, max_bytes)
        self._diagnosis = diagnosis
        self._crashes = Crashes(context, diagnosis, reporter)
        self._judge = Judge(config, context, check, ledger, diagnosis, reporter)
        self._advisories = Advisories(check, ledger, diagnosis, reporter)

        self._steps = self._checks = self._passes = 0  # the last two count within a step
        self._updating: list[Optimizer] = []
        self._step: Step | None = None  # the one in progress
        self._alarmed, self._globs_untried = False, scope.is_narrowed
        self._updated_in: int | None = None
        self._hooks: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        context.want_ops(self._traces, views=False)
        context.want_rewinds(config.mode == "replay" or config.action == "skip")
        context.want_inputs(config.mode == "replay")
        # The tracer's own methods, since a call in between would cost every op.
        self.on_op, self.before_write = tracer.on_op, tracer.before_write

    @hookimpl
    def on_start(self) -> None:
        self._hook_optimizers()

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        self._step, self._alarmed = step, False
        self._checks = self._passes = 0
        self._updating = []
        if self._config.covers(step.index) and self._is_thorough(early=True):
            self._check.meet()
            weights = self._context.named_parameters().values()
            self._ledger.flow.weight_shapes = {tuple(p.shape) for p in weights if not is_lazy(p)}

    @hookimpl
    def before_update(self, step: Step) -> None:
        config, check, ledger = self._config, self._check, self._ledger
        if not config.covers(step.index):
            return
        if config.action == "skip" and step.updates_in_backward:
            raise ConfigError(
                f"{self._context.name}: action: skip cannot work with an optimizer that updates "
                "during backward, since some weights have changed before a bad gradient shows"
            )
        optimizers = self._optimizers_to_check(step)
        self._checks += 1
        if step.optimizer is not None and step.optimizer not in self._updating:
            self._updating.append(step.optimizer)
            if step.optimizer not in self._hooks:
                self._hook_optimizers()
        passes, self._passes = step.passes[self._passes :], len(step.passes)
        check.watch_step(passes, optimizers[1:], first=self._checks == 1)
        if step.optimizer is None:  # the loop updates by hand, at a time of its own
            check.watch_update([], thorough=False)
        ledger.settle(wait=False)
        norms = step.gradient_norms()
        decide = partial(self._decide, step, passes, optimizers, norms, self._updated_in)
        step.check(check.flag(norms), decide, withholds=self._always_withholds(step))

    @hookimpl
    def on_evaluation(self, outputs: list[Tensor]) -> None:
        if self._config.covers(self._context.step):
            passes = [self._context.current_pass]
            self._advisories.evaluation(outputs, passes, self._traces(self._context.step))
            if self._config.strict and self._step is None:
                self._advisories.warn(self._judge.strict_verdict(None), "during evaluation")
            if self._step is None:
                self._ledger.generation += 1

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._step = None
        if not self._config.covers(step.index):
            return
        judge, ledger, traced = self._judge, self._ledger, self._traces(step.index)
        try:
            if judge.replay is not None and step.replaying:
                judge.traced(step, [])  # it never got as far as the first time
            self._advisories.scaled |= step.loss_scale is not None
            if judge.reported_step != step.index:
                self._alarmed |= self._advisories.dropped_losses(step, traced)
            self._check_weights(step, traced)
        finally:
            self._advisories.step_ended(step.index, healthy=not self._alarmed)
            if not self._alarmed:
                judge.warnings_in_a_row = 0
            if traced and self._is_thorough(early=True):
                named = self._context.named_parameters() | self._context.named_buffers()
                self._tags.trust(list(named.values()))
            ledger.generation += 1
            if not traced or (self._alarmed and step.skipped):
                ledger.restart()
            if self._globs_untried and (step.forwards or step.passes):  # not just a data pass
                self._globs_untried = False
                self._warn_of_globs()
            self._steps += 1
            self._updating = []

    @hookimpl
    def on_exception(self, error: Exception, tensors: list[Tensor]) -> None:
        """A check in PyTorch or in the loop may trip over a NaN before any update is due."""
        judge, index = self._judge, self._context.step
        if judge.replay is None and self._config.covers(index) and not self._alarmed:
            earlier = [] if self._step is None else self._step.forwards
            passes = list(dict.fromkeys([*earlier, self._context.current_pass]))
            traced, judge.rerunning = self._traces(index), True
            try:
                self._crashes.explain(error, tensors, passes, traced)
            finally:
                judge.rerunning = False

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        for handle in self._hooks.values():
            handle.remove()
        try:
            self._finish(error)
        finally:
            self._tags.remove()

    def _finish(self, error: BaseException | None) -> None:
        self._judge.give_up_replay(raising=error is None)
        if error is None:
            if self._steps:
                self._check_alone()
            if self._config.strict and (verdict := self._judge.strict_verdict(None)):
                self._judge.conclude(None, verdict, [])
            self._ledger.settle(wait=True)
            self._advisories.step_ended(self._context.step, healthy=self._step is None)

    def _traces(self, step: int) -> bool:
        judge = self._judge
        again = judge.rerunning or (judge.replay is not None and judge.replay.step == step)
        chosen = self._config.mode == "every_op" or again or step in judge.armed
        return chosen and self._config.covers(step)

    def _is_thorough(self, early: bool = False) -> bool:
        """Early on, models and optimizers are still being found."""
        return (early and self._steps < 2) or self._steps % THOROUGH_EVERY == 0

    def _optimizers_to_check(self, step: Step) -> list[Optimizer]:
        if step.optimizer is None:
            return []
        if self._config.action != "skip" or step.loss_scale is not None or self._checks:
            return [step.optimizer]
        # After the first update it would be too late to skip for a later optimizer's gradients.
        return list(dict.fromkeys([step.optimizer, *self._context.optimizers]))

    def _always_withholds(self, step: Step) -> bool:
        """Whether any alarm ends in a skip or an error, and its diagnosis can wait for a step."""
        is_traced = self._traces(step.index) or self._traces(step.index + 1)
        may_go_on = self._config.action == "warn" or self._judge.seeks_buffer
        return not (is_traced or may_go_on or self._scope.is_narrowed)

    def _decide(
        self,
        step: Step,
        passes: Sequence[Pass],
        optimizers: list[Optimizer],
        norms: GradientNorms,
        updated_in: int | None,
        alarmed: bool,
    ) -> None:
        check, judge, traced = self._check, self._judge, self._traces(step.index)
        replay = judge.replay if step.replaying else None
        if not alarmed and (replay is None or self._checks < replay.checks):
            if self._ledger.careful and traced:
                self._ledger.settle(wait=True)  # the scans came before the flag, so they are in
                self._ledger.careful = False
            if self._config.only_ruin and not step.captured:
                self._advisories.unharmed_by_loss(step, passes, traced)
            return
        updated_in = updated_in if check.after_update.is_raised() else None
        self._alarmed |= not step.decided_late
        self._advisories.troubled.add(step.index)
        check.clear()
        if step.captured:
            judge.captured(
                step, check.inspect(check.of_step(step, optimizers)) or self._bad_weights()
            )
            return
        if step.decided_late:
            judge.late(
                step, self._bad_weights(), check.lost_gradients(norms), optimizers, updated_in
            )
            return
        damage = [*self._bad_weights(), *check.inspect(check.of_step(step, optimizers))]
        if traced:
            judge.traced(step, damage)
        else:
            judge.untraced(step, damage, optimizers, updated_in, self._checks)

    def _bad_weights(self) -> list[Damage]:
        check = self._check
        damage = check.inspect([*check.parameters(), *check.state()])
        if damage and self._updated_in is not None:
            self._advisories.troubled.add(self._updated_in)
        known, self._judge.let_through = self._judge.let_through, False
        for each in damage if known else ():
            check.give_up(each)
        return [] if known else damage

    def _check_weights(self, step: Step, traced: bool) -> None:
        """Where it would cost a wait or a collective, the answer is read with the next step's."""
        check = self._check
        if not self._updating:
            with_gradients = any(each.grad_enabled for each in step.forwards)
            if with_gradients and not (step.passes or self._context.optimizers):
                self._updated_in = step.index  # by hand, if at all, from `autograd.grad`
                self._check_alone()
            return
        if self._alarmed and step.skipped and self._config.action == "skip":
            stuck = check.inspect(check.buffers())  # they were bad before the step began
            step.check(bool(stuck), lambda bad: self._ruined(None, stuck, traced) if bad else None)
        self._updated_in = step.index
        if self._is_thorough() or not traced or self._scope.is_narrowed:
            check.watch_update(self._updating, self._is_thorough())
        is_free = not check.after_update.is_on_gpu and self._context.world_size == 1
        if self._judge.let_through or is_free:
            step.check(check.after_update.is_raised(), partial(self._after_update, step, traced))
        self._ledger.close()

    def _after_update(self, step: Step, traced: bool, alarmed: bool) -> None:
        if alarmed:
            self._alarmed = True
            self._check.after_update.clear()
            self._ruined(step, self._bad_weights(), traced)
        self._judge.let_through = False

    def _ruined(self, step: Step | None, damage: list[Damage], traced: bool) -> None:
        if traced:
            verdict = self._diagnosis.traced(damage, [], scaled=False)
        else:
            verdict = self._diagnosis.untraced(damage, [], self._updated_in)
        self._judge.conclude(step, verdict, damage)

    def _check_alone(self, optimizer: Optimizer | None = None) -> None:
        """Before weights or state are saved, which one rank may do by itself."""
        last = self._updated_in
        due = self._config.covers(self._context.step) or last == self._context.step - 1
        if due and (damage := self._bad_weights()):
            self._check.after_update.clear()
            self._ruined(None, damage, last is not None and self._traces(last))

    def _hook_optimizers(self) -> None:
        for optimizer in self._context.optimizers:
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_state_dict_pre_hook(self._check_alone)

    def _warn_of_globs(self) -> None:
        for option, glob in self._scope.unmatched(self._context.module_paths()):
            message = f"{option}: {glob!r} has matched nothing in the first step"
            self._context.log.warning("selector_unmatched", selector=glob, message=message)
