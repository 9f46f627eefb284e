"""The hooks: which check hears of what, and when a step's ops are watched."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from opwatch import OpwatchError, hookimpl
from opwatch.plugin import Batch, Context, LossGraph, ModelCall, Op, Step
from opwatch_plugins.loop_check.clipping import Clipping
from opwatch_plugins.loop_check.config import LoopCheckConfig
from opwatch_plugins.loop_check.discarded import Discarded, OneOfSeveral
from opwatch_plugins.loop_check.gradients import Gradients
from opwatch_plugins.loop_check.graph import inputs_of, is_compiled
from opwatch_plugins.loop_check.losses import Losses
from opwatch_plugins.loop_check.membership import Membership
from opwatch_plugins.loop_check.modes import Modes
from opwatch_plugins.loop_check.rates import Rates
from opwatch_plugins.loop_check.recomputation import Recomputation
from opwatch_plugins.loop_check.remade import Remade
from opwatch_plugins.loop_check.repeats import Repeats, StaleInput
from opwatch_plugins.loop_check.replicas import Replicas
from opwatch_plugins.loop_check.reporter import Reporter
from opwatch_plugins.loop_check.reused import FlatNotZeroed, NotZeroed, NotZeroedByHand
from opwatch_plugins.loop_check.rounding import Rounding
from opwatch_plugins.loop_check.run import Check, Run
from opwatch_plugins.loop_check.stalled import NoBackward, NoUpdate
from opwatch_plugins.loop_check.table import Table

CHECKS = (
    *(Table, Membership, Gradients, Rounding, Rates, Clipping),
    *(NotZeroed, FlatNotZeroed, NotZeroedByHand, Discarded, OneOfSeveral),
    *(NoBackward, NoUpdate, Remade, Modes, Losses, Repeats, StaleInput, Replicas, Recomputation),
)
_EARLY_STEPS = 8  # in these the core follows the loop's own calls, as a rerun needs
_FIRST_GRAPHS, _GRAPHS_A_STEP = 8, 3
_MAX_WATCHED_STEPS = 3


class LoopCheck:
    """Finds the bugs of a training loop that raise no error and leave every value finite."""

    Config = LoopCheckConfig
    changes_training = False

    def __init__(self, config: LoopCheckConfig, context: Context) -> None:
        self._context, reporter = context, Reporter(context, config.ignore)
        self._run = Run(context, reporter)
        self._checks: list[Check] = [
            each(self._run) for each in CHECKS if not each.kinds or reporter.wants(*each.kinds)
        ]
        self._awake = list(self._checks)
        self._methods: dict[str, list[tuple[Check, Callable[..., None]]]] = {}
        self._hearing_ops: list[Any] = []
        self._watched_steps = self._graphs = self._graphs_in_step = 0
        self._saw_compiled_graph = self._has_rerun = self._is_replay = False
        context.want_ops(lambda step: bool(self._hearing_ops))
        context.want_inputs(True)

    @hookimpl
    def wrap_batches(self, batches: Iterator[Batch], training: bool | None) -> None:
        self._tell("wrap_batches", batches, training)

    @hookimpl
    def on_step_begin(self, step: Step) -> None:
        self._is_replay = step.replaying

    @hookimpl
    def on_batch(self, batch: Batch) -> None:
        self._tell("on_batch", batch)

    @hookimpl
    def before_forward(self, call: ModelCall) -> None:
        self._tell("before_forward", call)

    @hookimpl
    def before_backward(self, graph: LossGraph) -> None:
        run = self._run
        run.forget_weights()  # this pass may have called a model for the first time
        if run.arriving:
            self._deliver()
        is_due = self._graphs < _FIRST_GRAPHS or (run.looking and run.steps >= 16)
        if is_due and self._graphs_in_step < _GRAPHS_A_STEP:
            self._read(graph)
        self._tell("before_backward", graph)

    @hookimpl
    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        self._tell("before_zero_grad", owner)

    @hookimpl
    def before_update(self, step: Step) -> None:
        self._run.forget_weights()  # a sharding engine swaps parameters during backward
        if (optimizer := step.optimizer) is not None and self._run.looks_at(optimizer):
            self._wake(self._checks)
        self._tell("before_update", step)
        if self._has_rerun or self._hearing_ops or self._is_replay:
            return
        # On several ranks a rerun must not depend on one rank's data: it may hold collectives.
        is_asked = bool(self._run.wanting_ops) and self._context.world_size == 1
        if self._saw_compiled_graph or (is_asked and self._context.ran_compiled):
            self._rerun(step)

    @hookimpl
    def after_update(self, optimizer: Optimizer) -> None:
        self._tell("after_update", optimizer)
        self._run.count_update(optimizer)

    @hookimpl
    def on_op(self, op: Op) -> None:
        for check in self._hearing_ops:
            self._call(check, check.on_op, op)

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        run, self._is_replay, self._graphs_in_step = self._run, False, 0
        self._tell("on_step_end", step)
        if self._hearing_ops:
            self._stop_hearing()
        if run.arriving:
            self._deliver()
        if run.wanting_ops and not self._context.ran_compiled:
            if self._watched_steps < _MAX_WATCHED_STEPS:
                self._watched_steps += 1
                self._hearing_ops = [each for each in self._checks if each in run.wanting_ops]
            run.wanting_ops.clear()
        run.count_step()
        self._wake(self._checks if run.looking else [e for e in self._awake if not e.is_resting()])
        if run.steps == _EARLY_STEPS:
            self._context.want_rewinds(False)
            self._context.want_inputs(False)

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        self._is_replay = False
        self._run.forget_weights()
        with suppress(RuntimeError):  # the error may have taken the GPU with it
            self._stop_hearing()
            if error is None:
                self._tell("before_finish")
            self._deliver(wait=error is None)
            if error is not None and not isinstance(error, KeyboardInterrupt):
                # What the rest of the run would have shown is not known.
                self._checks = [each for each in self._checks if not each.kinds]
            self._wake(self._checks)
            self._tell("finish")
            self._deliver(wait=error is None or isinstance(error, KeyboardInterrupt))
        self._checks = []
        self._wake([])
        self._run.forget_weights()

    def _wake(self, checks: list[Check]) -> None:
        """These alone get hooks from now on."""
        if checks != self._awake:
            self._awake, self._methods = list(checks), {}

    def _tell(self, hook: str, *arguments: Any) -> None:
        if (methods := self._methods.get(hook)) is None:
            having = (each for each in self._awake if hasattr(each, hook))
            methods = self._methods[hook] = [(each, getattr(each, hook)) for each in having]
        if not self._is_replay:
            for check, method in methods:
                self._call(check, method, *arguments)

    def _call(self, check: Check, method: Callable[..., None], *arguments: Any) -> None:
        """A check that fails is left out from then on. The others, and training, go on."""
        try:
            method(*arguments)
        except OpwatchError:  # such as a missing CuPy, which the core reports once for all plugins
            raise
        except Exception as error:
            if check in self._checks:
                self._checks.remove(check)
                self._wake(self._checks)
                self._hearing_ops = [each for each in self._hearing_ops if each is not check]
                why = f"the check failed with {type(error).__name__}: {error}".partition("\n")[0]
                self._run.reporter.left_out(check.kinds, why, traceback.format_exc())

    def _deliver(self, wait: bool = False) -> None:
        for check, arrival, copies in self._run.arriving.take(wait):
            if check in self._checks:
                self._call(check, arrival, copies.wait())

    def _read(self, graph: LossGraph) -> None:
        self._graphs += 1
        self._graphs_in_step += 1
        names, held, nodes = self._run.weights.names, self._run.weights.held, list(graph.nodes())
        for node in nodes:
            # A compiled graph takes every parameter that it reads, with a gradient or without.
            hides = is_compiled(node)
            self._saw_compiled_graph |= hides
            for parent in inputs_of(node):
                leaf = id(getattr(parent, "variable", None))
                if (name := names.get(leaf)) is not None:
                    self._run.reached[name] = self._run.reached.get(name, False) or not hides
                elif leaf in held:
                    self._run.reached_unnamed.add(leaf)
        self._tell("read_graph", graph, nodes)

    def _rerun(self, step: Step) -> None:
        """Watching the ops of a real step would make compiled code run eagerly."""
        self._has_rerun = True
        checks = [each for each in self._checks if hasattr(each, "on_op")]
        if not checks:
            return
        why = step.why_no_rerun
        is_tied = self._context.world_size > 1 and not self._is_plain_ddp()
        if why is None and (is_tied or self._context.engine):
            why = "it would need the other ranks"
        if why is None:
            self._hearing_ops = checks
            try:
                with step.rerun() as rerun:
                    why = rerun.error
                    if why is None and not rerun.complete:
                        why = "the loss is computed where a rerun cannot follow"
            except (torch.OutOfMemoryError, OpwatchError) as error:  # for what it sets aside
                why = f"{type(error).__name__}: {error}".partition("\n")[0]
            finally:
                self._stop_hearing()
        self._run.wanting_ops.clear()
        if why is not None:
            self._run.reporter.left_out(
                (*Losses.kinds, *Recomputation.kinds),
                f"compiled code hides its ops, and the step cannot be run again eagerly: {why}",
            )

    def _is_plain_ddp(self) -> bool:
        modules = self._context.named_modules()
        is_plain = all(type(p) is nn.Parameter for p in self._run.weights.named.values())
        syncs = any(isinstance(module, nn.SyncBatchNorm) for _, module in modules)
        return bool(self._context.ddps) and is_plain and not syncs

    def _stop_hearing(self) -> None:
        hearing, self._hearing_ops = self._hearing_ops, []
        for check in hearing:
            self._call(check, check.ops_over)
