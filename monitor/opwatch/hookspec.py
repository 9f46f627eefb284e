"""A plugin implements the hooks that it needs, and marks each with `@opwatch.hookimpl`.

It may leave out any argument, and later releases may add some. Hooks run in the order of the
config, mostly on the [training thread](architecture.md#threads). No plugin sees a hook's own ops.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from opwatch.batches.batch import Batch
    from opwatch.bus.op import Op
    from opwatch.recovery.trial import ModelCall
    from opwatch.steps.step import Step
    from opwatch.tensors.graph import LossGraph

hookimpl = pluggy.HookimplMarker("opwatch")
hookspec = pluggy.HookspecMarker("opwatch")


@hookspec
def on_start() -> None:
    """The monitor is attached. The script may not have built its model or process group yet."""


@hookspec
def on_exception(error: Exception, tensors: list[Tensor]) -> None:
    """`error` is about to end the run, maybe on this rank alone. The monitor is still attached.

    `tensors` are the variables of the code that raised it. If the hook fails, that becomes a note
    on `error`.
    """


@hookspec
def on_close(error: BaseException | None) -> None:
    """The monitor is leaving, because of `error` if there is one. A step may be unfinished."""


@hookspec
def wrap_batches(batches: Iterator[Batch], training: bool | None) -> Iterator[Batch] | None:
    """`monitor.batches()` was called. Return the iterator to go on with, or None to keep it.

    `training` is the caller's argument: None leaves it to be inferred. With another iterator,
    `len(monitor.batches(...))` raises, unless that has `keeps_count = True`.
    """


@hookspec
def on_hand_over(batch: Batch) -> None:
    """The loop is about to get `batch`, on the thread that asked. Fires again in a rewound step."""


@hookspec
def on_step_begin(step: Step) -> None:
    """A step begins. A rewound step begins again, with `step.replaying` set."""


@hookspec
def on_batch(batch: Batch) -> None:
    """`batch` becomes the one that the model works on. Do not change it."""


@hookspec
def before_forward(call: ModelCall) -> None:
    """The loop is about to make an outermost model call, in training or evaluation.

    Do not change its arguments or keep `call`. A call inside compiled code does not fire it.
    """


@hookspec
def on_op(op: Op) -> None:
    """An op has run. Fires below autograd, and in a CUDA backward on one of autograd's threads.

    Do not change the tensors, and do not keep them or `op`: that would keep activations alive.
    """


@hookspec
def before_write(op: Op) -> None:
    """An op is about to overwrite `op.outputs`. Fires only for a plugin with `on_op`."""


@hookspec
def on_evaluation(outputs: list[Tensor]) -> None:
    """A model was called for evaluation and returned these tensors. Do not change them."""


@hookspec
def before_backward(graph: LossGraph) -> None:
    """The loop's `backward()` is about to run through `graph`. Keeping it keeps activations."""


@hookspec
def before_zero_grad(owner: Optimizer | nn.Module) -> None:
    """The loop has called `owner.zero_grad()`. A call inside compiled code does not fire it."""


@hookspec
def before_update(step: Step) -> None:
    """The gradients of `step.optimizer` are final, and the plugin may still withhold the update.

    Fires for each optimizer of the step, or in a run without one after each backward.
    """


@hookspec
def after_update(optimizer: Optimizer) -> None:
    """`optimizer` has applied an update. Under `decide: late` the device may have withheld it."""


@hookspec
def on_step_end(step: Step) -> None:
    """A step is over, applied or skipped. Fires once, however often the step ran."""


@hookspec
def on_event(event: dict[str, Any]) -> None:
    """This rank has logged `event`, which is the line of its log. Do not change what it holds.

    Fires on the thread that logged it, for `start` before `on_start`, and for `end` after
    `on_close`. What a plugin logs from this hook goes only to the other plugins' `on_event`.
    """


@hookspec
def stats_for_loggers() -> Iterable[Mapping[str, Any]] | None:
    """Loggers are about to be fed. Return the latest statistics that are in no event, each once.

    A record has `step`, `name` and the other fields that a `_stats` event would have. Fires only
    on rank 0, under a trainer's callback or a plugin with a `Relay`, and maybe after `on_close`.
    """


@hookspec
def on_checkpoint() -> None:
    """`monitor.state_dict()` was called, or SIGTERM came. Write out the finished steps' records.

    Fires before `state_dict`, at any point between `on_start` and `on_close`, and maybe on one
    rank alone. Undoing a step does not fire it.
    """


@hookspec
def state_dict() -> dict[str, Any] | None:
    """Return the state to save in a checkpoint, or to go back to when a step is undone.

    It holds tensors and plain values. It may be asked for at every step; the monitor copies it.
    """


@hookspec
def load_state_dict(state: dict[str, Any]) -> None:
    """Take back what `state_dict` returned."""
