"""The places in PyTorch where the monitor listens, and what each reports to the driver."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.cuda import CUDAGraph
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch, patching
from opwatch.bus.calls import Arguments
from opwatch.drivers import loaders
from opwatch.drivers.clipping import Clipping
from opwatch.drivers.deepspeed import DeepSpeedDriver
from opwatch.drivers.driver import Driver
from opwatch.drivers.feed import Feed, LoaderBatches
from opwatch.drivers.graphs import Graphs
from opwatch.drivers.protocol import Core
from opwatch.drivers.updates import Updates
from opwatch.engines import deepspeed
from opwatch.steps.passes import Loss


class Patches:
    """All are put back when `undo` closes, but for one that someone else has patched again."""

    def __init__(
        self, core: Core, driver: Callable[[], Driver], feed: Feed, undo: ExitStack
    ) -> None:
        self._core, self._driver, self._feed, self._undo = core, driver, feed, undo
        self._suspended = core.bus.suspended
        self._updates = Updates(core, driver, undo)
        self._graphs = Graphs(core, driver)
        self._clipping = Clipping(core)
        self._watches_loaders = False
        self._unscaled = WeakIdKeyDictionary()  # what GradScaler returned -> the loss and the scale
        # If it has scaled anything since the last backward: the scale, and the first node after.
        self._scaling: tuple[Tensor, int] | None = None

    def install(self) -> None:
        self._discover()
        call = self._core.bus.calls.replacement(nn.Module.__call__, self)
        self._undo.callback(patching.replace(nn.Module, "__call__", call))
        self._undo.enter_context(register_optimizer_step_pre_hook(self._updates.intercept))
        for patch in PATCHES:
            if patch.handler is not None:
                owner, _, name = patch.target.rpartition(".")
                self._wrap(resolve_name(owner), name, functools.partial(patch.handler, self))
        self._clipping.install(self._undo)
        self._undo.callback(patching.replace(*_torch.swaps_despite_weak_references()))
        engines = _torch.FSDP1, _torch.SHARDED_SCALER, deepspeed.MODULE
        self._undo.callback(patching.when_imported(engines, self._patch_engine))
        self._undo.callback(loaders.note_indices())
        self._undo.callback(loaders.note_draws())
        end = functools.partialmethod(
            _with_original, self._graphs.capture_end, CUDAGraph.capture_end
        )
        self._undo.callback(patching.replace(CUDAGraph, "capture_end", end))
        for replacement in _torch.before_compiled(self._before_compiled):
            self._undo.callback(patching.replace(*replacement))
        for owner, name in _torch.tracers():
            self._wrap(owner, name, self._trace)

    def watch_loaders(self) -> None:
        if not self._watches_loaders:
            self._watches_loaders = True
            self._wrap(torch.utils.data.DataLoader, "__iter__", self._iterate)

    def _patch_engine(self, loaded: ModuleType) -> None:
        if loaded.__name__ == deepspeed.MODULE:
            listener = DeepSpeedDriver(self._core, self._driver, self._updates, self._note_scaled)
            listener.install(loaded, self._wrap)
        elif loaded.__name__ == _torch.FSDP1:
            self._wrap(loaded.FullyShardedDataParallel, "clip_grad_norm_", self._clipping.by_fsdp1)
        else:
            self._wrap(loaded.ShardedGradScaler, "scale", self._scale)
            self._wrap(loaded.ShardedGradScaler, "update", self._scaler_update)

    def _before_compiled(self) -> None:
        self._core.models.saw_compiled_call = True
        self._core.tape.yield_to_compiled()

    def _wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._core.is_watching:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        hidden = _torch.never_compiled(patched)

        @functools.wraps(original, updated=())
        @_torch.not_compiled_itself
        def traceable(*args: Any, **kwargs: Any) -> Any:
            return (original if torch.compiler.is_compiling() else hidden)(*args, **kwargs)

        # Seeing gradients cleared is not worth a break in a compiled graph.
        self._undo.callback(
            patching.replace(owner, name, traceable if name == "zero_grad" else hidden)
        )

    # Models and optimizers

    def _discover(self) -> None:
        models, optimizers = self._core.models, self._core.optimizers
        if not (models.given and optimizers.given):
            gc.collect()  # a model that is already garbage is not the run's
            for each in gc.get_objects():
                if issubclass(type(each), nn.Module) and not models.given:
                    models.note(each)
                elif issubclass(type(each), Optimizer):
                    optimizers.note(each)
            for optimizer in optimizers.given:
                optimizers.find_owners(optimizer)
        for handle in (
            module_hooks.register_module_module_registration_hook(
                _eager_only(lambda module, name, child: models.note(module, child))
            ),
            module_hooks.register_module_parameter_registration_hook(
                _eager_only(
                    lambda module, name, _: models.note_tensor(module, name, False),
                    # FSDP1 takes its parameters off their modules and puts them back in each pass.
                    unless=models.shards.holds_place,
                )
            ),
            module_hooks.register_module_buffer_registration_hook(
                _eager_only(lambda module, name, _: models.note_tensor(module, name, True))
            ),
        ):
            self._undo.enter_context(handle)

    def _build_optimizer(self, original: Any, optimizer: Optimizer, *a: Any, **k: Any) -> None:
        original(optimizer, *a, **k)
        self._core.optimizers.note(optimizer)
        self._core.tape.forget_set_up()

    def _load(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._core.tape.forget_set_up()
        return self._untaped(original, *args, **kwargs)

    # Forward

    def forward_began(self, module: nn.Module, arguments: Arguments) -> Any:
        if not self._core.is_watching or self._core.machine.busy:
            return None
        with self._core.bus.collector.catching_up(), self._suspended():
            return self._driver().forward_began(module, arguments)

    def forward_ended(self, token: Any, output: Any) -> None:
        with self._suspended():
            self._driver().forward_ended(token, output)

    def forward_failed(self, token: Any, error: BaseException) -> None:
        with self._suspended():
            self._core.forward_failed(token, error)

    def _trace(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A trace would record the plugins' work, and they would take its runs for training."""
        with self._suspended(differentiable=True):
            return original(*args, **kwargs)

    def _iterate(self, original: Any, loader: Any) -> Any:
        batches = original(loader)
        inside_model = self._core.bus.calls.thread.passing
        return batches if inside_model else LoaderBatches(self._feed, batches, None)

    # Backward

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        core, locator = self._core, self._core.bus.locator
        is_nested = locator.in_backward or _torch.current_node() is not None
        if is_nested or core.machine.busy:  # a reentrant checkpoint's, say
            return original(tensors, *args, **kwargs)
        if not isinstance(tensors, Tensor | list | tuple | torch.autograd.graph.GradientEdge):
            tensors = tuple(tensors)
        try:
            with self._suspended():
                self._driver().backward_began(self._loss_of(tensors, args, kwargs))
            locator.in_backward = True
            value = original(tensors, *args, **kwargs)
        except BaseException:
            with self._suspended():
                core.backward_failed()
                self._driver().update_given_up()
            raise
        finally:
            locator.in_backward = False
        with self._suspended():
            self._driver().backward_ended()
            if core.rewinds:
                self._updates.watch_wrappers()
        return value

    def _loss_of(self, tensors: Any, args: Any, kwargs: Any) -> Loss:
        arguments = (tensors, *args), kwargs
        given = [tensors] if isinstance(tensors, Tensor) else tensors
        roots = [root for root in given if isinstance(root, Tensor)]
        (scale, since), self._scaling = self._scaling or (None, None), None
        if len(roots) != 1 or roots[0] not in self._unscaled:
            return Loss(roots, arguments, scale, scaled=scale is not None)
        root, scale = self._unscaled[roots[0]]
        made_since = None not in (root.grad_fn, since) and _torch.node_number(root.grad_fn) >= since  # type: ignore[operator]
        return Loss([root], arguments, scale, follows_scale=made_since)

    def _zero_grad(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
        with self._suspended():
            self._driver().gradients_zeroed(owner)
            self._core.zero_grad_called(owner)
        self._untaped(original, owner, *args, **kwargs)

    def _untaped(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._core.tape.lifted():
            return original(*args, **kwargs)

    # CUDA graphs

    def _capture_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._core.bus.calls.stack or self._core.machine.busy or _torch.is_inside_compiled():
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        self._graphs.capture_begin(original, *args, **kwargs)

    def _replay(self, original: Any, graph: Any) -> None:
        self._graphs.replay(original, graph)

    # GradScaler

    def _scale(self, original: Any, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        result, self._clipping.scaler = original(scaler, outputs), scaler
        if (scale := _torch.scale_of(scaler)) is not None:
            with self._suspended():
                scale = scale.clone()  # `update()` changes it in place
            self._note_scaled(outputs, result, scale)
        return result

    def _note_scaled(self, loss: Any, scaled: Any, scale: Tensor) -> None:
        self._scaling = scale, self._scaling[1] if self._scaling else _torch.next_node_number()
        if torch.is_tensor(scaled):
            self._unscaled[scaled] = loss, scale

    def _scaler_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._updates.scaler_step(original, *args, **kwargs)

    def _scaler_update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._driver().update_given_up()


def _with_original(owner: Any, handler: Callable[..., Any], original: Any) -> Any:
    """For the end of a capture, which comes while nothing is being watched."""
    return handler(original, owner)


def _eager_only(
    hook: Callable[[Any, str, Any], None], unless: Callable[[Any, str], bool] | None = None
) -> Callable[[Any, str, Any], None]:
    """A compiled forward that assigns to a buffer runs these hooks, and must not break there."""
    hidden = _torch.never_compiled(hook)

    def eager(module: Any, name: str, value: Any) -> None:
        if not (torch.compiler.is_compiling() or (unless and unless(module, name))):
            hidden(module, name, value)

    return eager


class Patch(NamedTuple):
    target: str
    purpose: str
    #: What is called in its place, with the original first. None for one that is installed by hand.
    handler: Callable[..., Any] | None = None
    when: str = "always"


#: Everything that the monitor changes in PyTorch or Python. The manual's table is written from it.
PATCHES = (
    Patch("torch.nn.Module.__call__", "Sees model calls, and the values of modules."),
    Patch("torch.autograd.backward", "Sees each backward and its loss.", Patches._backward),
    Patch("torch.Tensor.backward", "Takes the function mode off first.", Patches._untaped),
    Patch("torch.compile", "Its functions take the function mode off when they are called."),
    Patch("torch.optim.Optimizer.__init__", "Finds optimizers.", Patches._build_optimizer),
    Patch(
        "torch.optim.Optimizer.step",
        "A global hook gets inside each class's `step`, to ask first and to leave an update out.",
    ),
    Patch("torch.nn.Module.load_state_dict", "Lets go of the checkpoint.", Patches._load),
    Patch("torch.optim.Optimizer.load_state_dict", "Lets go of the checkpoint.", Patches._load),
    Patch("torch.utils.swap_tensors", "Accepts parameters that the monitor refers to weakly."),
    Patch("torch.optim.Optimizer.zero_grad", "Sees gradients cleared.", Patches._zero_grad),
    Patch("torch.nn.Module.zero_grad", "Sees gradients cleared.", Patches._zero_grad),
    Patch("torch.nn.utils.clip_grad*", "Learns the gradients' norm from before they are clipped."),
    Patch("torch.amp.GradScaler.scale", "Learns the loss scale.", Patches._scale),
    Patch("torch.amp.GradScaler.step", "Sees the updates that it refuses.", Patches._scaler_step),
    Patch("torch.amp.GradScaler.update", "Sees an update left out.", Patches._scaler_update),
    Patch(
        "torch.cuda.CUDAGraph.capture_begin",
        "The loop's own capture runs unwatched.",
        Patches._capture_begin,
    ),
    Patch("torch.cuda.CUDAGraph.capture_end", "Ends that."),
    Patch("torch.cuda.CUDAGraph.replay", "Sees an update that was captured.", Patches._replay),
    Patch("torch.nn.Module.register_*", "Global hooks find new modules, parameters and buffers."),
    Patch("torch.jit.trace", "It and the other tracers and exporters run unwatched."),
    Patch("next(loader)", "Notes the indices of each batch that a DataLoader makes."),
    Patch(
        "FullyShardedDataParallel.clip_grad_norm_",
        "Learns the gradients' norm.",
        when="once FSDP1 is imported",
    ),
    Patch("ShardedGradScaler", "The same as for GradScaler.", when="once it is imported"),
    Patch(
        "DeepSpeedEngine",
        "Finds engines, and sees their loss scale and their updates.",
        when="once DeepSpeed is imported",
    ),
    Patch("torch.utils.data.DataLoader.__iter__", "Sees batches.", when="after `watch_loaders()`"),
    Patch(
        "wrapper.step",
        "A skip also leaves out the rest of a wrapper such as Lookahead.",
        when="if a plugin may skip",
    ),
    Patch(
        "torch.nn.Module.__getattr__",
        "Replaces weights.",
        when="while a `param:` transform is due, or has a probe",
    ),
    Patch(
        "TorchFunctionMode",
        "Records the loop's own calls outside its models, for a rerun.",
        when="if a plugin may rerun",
    ),
    Patch(
        "aten.mean, aten.sum, aten.*_loss",
        "A kernel in the dispatcher keeps what a loss is reduced from.",
        when="if a plugin wants samples' losses",
    ),
    Patch(
        "OutputGraph.call_user_compiler",
        "Has each compiled graph also return that.",
        when="if a plugin wants samples' losses",
    ),
    Patch(
        "aten.index, aten.index_select, aten.sort, aten.topk",
        "A kernel in the dispatcher notices rows that are permuted.",
        when="in the first three passes, if a plugin may name samples",
    ),
    Patch("TorchDispatchMode", "Sees ops.", when="while a plugin wants ops"),
    Patch(
        "gc.set_threshold", "Holds collections back within a pass.", when="while a plugin wants ops"
    ),
    Patch(
        "torch.compiler.set_stance",
        "Runs compiled code eagerly.",
        when="while a plugin wants ops, or inner modules that no probe reaches",
    ),
    Patch(
        "module._opwatch_probe",
        "Has Dynamo put ops that call the taps into the module's graph.",
        when="if a plugin selects the module with `in_graph`",
    ),
)
