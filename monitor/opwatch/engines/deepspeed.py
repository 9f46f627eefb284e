"""DeepSpeed's engine. All of its private names that opwatch uses are in this file."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opwatch import _torch, patching
from opwatch.engines.engine import Engine, Piece, Place

MODULE = "deepspeed.runtime.engine"
#: The engine's methods that reduce the gradients after a backward, and that make an update.
REDUCE, UPDATE = "_backward_epilogue", "_take_model_step"
OLDEST = (0, 20)
PIPELINE = "DeepSpeed's pipeline parallelism"


class _Part(NamedTuple):
    """Where a parameter's values are on this rank."""

    parameter: Any
    #: The number of its flat buffer. None for a parameter that the engine does not train.
    buffer: int | None
    offset: int
    start: int
    length: int
    group: Any


class Zero(Engine):
    """Stage 0, where nothing is sharded, and the base of the others."""

    name = "DeepSpeed"
    gathers_weights = False

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        #: `engine.backward()` is running; the last backward came through that. It divides the loss
        #: by the number of batches in a step. After `loss.backward()`, a hook on the output does.
        self.in_own_backward = self.divides_loss = False
        self._runs: list[tuple[int, int | None, int, int]] = []  # each piece's id, buffer and run
        self._again: dict[int, Tensor] | None = None  # a rerun's gradients, by their parameter's id

    @property
    def _engine(self) -> Any:
        return self.module()

    @property
    def _optimizer(self) -> Any:
        return self._engine.optimizer

    @property
    def basic_optimizer(self) -> Any:
        """The one inside the engine's own. None if the engine does not train."""
        return self._engine.basic_optimizer

    @property
    def was_applied(self) -> bool:
        """Whether the last update has changed the weights."""
        return bool(self._engine.was_step_applied())

    @cached_property
    def _has_muon(self) -> bool:
        """Its updates take the gradients' place before the engine measures those."""
        return "muon" in type(self.basic_optimizer).__name__.lower()

    # Where things are

    def _groups(self) -> list[list[Any]]:
        """The parameters of each flat buffer, or of each group where there are no buffers."""
        optimizer = self._optimizer
        if self.basic_optimizer is None:
            return []
        return getattr(optimizer, "fp16_groups", None) or [
            group["params"] for group in optimizer.param_groups
        ]

    def _masters(self) -> list[Tensor]:
        """What the optimizer steps: one for each of `_groups`, unless a subclass says otherwise."""
        return [p for group in self.basic_optimizer.param_groups for p in group["params"]]

    def _parts(self) -> Iterator[_Part]:
        is_flat, number = hasattr(self._optimizer, "fp32_groups_flat"), 0
        for group in self._groups():
            offset = 0
            for parameter in group:
                yield _Part(parameter, number, offset, 0, parameter.numel(), None)
                offset, number = (
                    (offset + parameter.numel(), number) if is_flat else (0, number + 1)
                )
            number += is_flat

    def _memory(self, part: _Part, masters: list[Tensor]) -> Tensor:
        assert part.buffer is not None
        return masters[part.buffer]

    def pieces(self) -> Iterator[Piece]:
        places: dict[int, list[Place]] = {}
        for module in self._engine.modules():
            for name, parameter in _torch.own_parameters(module).items():
                places.setdefault(id(parameter), []).append((id(module), name))
        masters, self._runs = self._masters() if self._groups() else [], []
        for part in self._parts():
            parameter, memory = part.parameter, self._memory(part, masters)
            self._runs.append((id(parameter), part.buffer, part.offset, part.length))
            is_whole = part.offset == 0 and part.length == memory.numel()
            values = memory.detach()
            yield Piece(
                places=places.get(id(parameter), [(id(parameter), "")]),  # a loss's weight, say
                known_as=(id(parameter),),
                values=values if is_whole else values.narrow(0, part.offset, part.length),
                shape=getattr(parameter, "ds_shape", parameter.shape),
                strides=None,
                start=part.start,
                group=part.group if part.group and dist.get_world_size(part.group) > 1 else None,
                requires_grad=parameter.requires_grad,
                holder=id(memory),
                offset=part.offset,
            )

    def marks(self) -> Any:
        groups = self._groups()
        trained = [p.requires_grad for group in groups for p in group]
        return trained, list(map(Tensor.data_ptr, self._masters() if groups else ()))

    def stands_for(self, optimizer_id: int) -> list[list[Tensor]] | None:
        is_ours = self.module() is not None and optimizer_id == id(self.basic_optimizer)
        return self._groups() if is_ours else None

    def gradients(self) -> list[Tensor | None]:
        if self._again is not None:
            return [self._again.get(key) for key, *_ in self._runs]
        return self._gradients()

    def _gradients(self) -> list[Tensor | None]:
        return [p.grad for group in self._groups() for p in group]

    def _cut(self, buffers: list[Any]) -> list[Tensor | None]:
        found = [(None if at is None else buffers[at], run) for _, at, *run in self._runs]
        return [None if flat is None else flat.narrow(0, *run) for flat, run in found]

    # What the engine would work out in its update, asked for before it

    def loss_scale(self) -> Tensor | None:
        """Of its own scaler. Under `torch_autocast` it has a GradScaler, like any loop."""
        if not self._engine.fp16_enabled():
            return None
        scale, device = float(self._optimizer.loss_scale), self._engine.device
        return torch.full((), scale, dtype=torch.float32, device=device)

    def finds_overflow(self, undo: ExitStack) -> bool:
        """Takes all ranks. Until `undo` closes, the update is given the answer instead."""
        return bool(self._once(undo, "has_overflow"))

    def whole_norm(self, undo: ExitStack) -> Tensor | None:
        """The same for the gradients' norm on all ranks, with the loss scale, if it takes them."""
        return None

    def _once(self, undo: ExitStack, method: str) -> Any:
        answer = getattr(self._optimizer, method)()
        undo.callback(patching.replace(self._optimizer, method, lambda *args, **kwargs: answer))
        return answer

    # Withholding

    @contextmanager
    def withholding(self) -> Iterator[None]:
        """The engine's update goes as after an overflow, but the loss scale stays as it is."""
        optimizer = self._optimizer
        with _replaced(optimizer, step=_nothing, overflow=True):
            yield
        if hasattr(optimizer, "overflow"):  # Accelerate reads it afterwards.
            optimizer.overflow = True

    # Reruns

    def set_aside(self, undo: ExitStack) -> None:
        """The engine's hooks would add the rerun's gradients to the loop's, so ours stand in."""
        self._again, parts = {}, {id(part.parameter): part for part in self._parts()}
        undo.callback(setattr, self, "_again", None)
        for parameter in (part.parameter for part in parts.values()):
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        quiet: dict[str, Any] = {"_backward_prologue": _nothing}
        if self.divides_loss:
            quiet["_backward_prologue_per_tensor"] = lambda gradient: gradient
        undo.enter_context(_replaced(self.module(), **quiet))
        undo.enter_context(_replaced(self._optimizer, **self._hooks(partial(self._take, parts))))

    def _hooks(self, take: Any) -> dict[str, Any]:
        """What to put in the place of the methods that the optimizer's gradient hooks call."""
        return {}

    def rerun_backward_ended(self) -> None:
        """Ranks may have used different parameters, so each takes all, in the same order."""
        parts = {id(part.parameter): part for part in self._parts()}
        for part in (part for part in parts.values() if part.parameter.requires_grad):
            self._take(parts, part.parameter)

    @torch.no_grad()
    def _take(self, parts: dict[int, _Part], parameter: Tensor, *_: Any) -> None:
        """Average a gradient over the ranks, and keep only this rank's part of it."""
        assert self._again is not None
        part, engine = parts[id(parameter)], self._engine
        group = part.group or engine.data_parallel_group
        whole = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        whole, parameter.grad = whole.reshape(-1) / dist.get_world_size(group), None
        dist.all_reduce(whole, group=group)
        own = whole[part.start : part.start + part.length].clone()
        own = own.to(self._memory(part, self._masters()).device)
        earlier = self._again.get(id(parameter))
        self._again[id(parameter)] = own if earlier is None else earlier.add_(own)


class _Stage1And2(Zero):
    """Each rank has a run of each group's elements, so most parameters lie on one rank alone."""

    hides_gradients = True

    def _groups(self) -> list[list[Any]]:
        return self._optimizer.bit16_groups  # type: ignore[no-any-return]

    def _masters(self) -> list[Tensor]:
        return self._optimizer.single_partition_of_fp32_groups  # type: ignore[no-any-return]

    def _parts(self) -> Iterator[_Part]:
        for number, group in enumerate(self._groups()):
            for parameter in group:
                offset = start = length = 0
                if (mapping := parameter._hp_mapping) is not None:
                    offset = int(mapping.hp_fragment_address.start)
                    start = int(mapping.lp_fragment_address.start)
                    length = int(mapping.lp_fragment_address.numel)
                yield _Part(parameter, number, offset, start, length, parameter._dp_group)

    def _gradients(self) -> list[Tensor | None]:
        optimizer = self._optimizer
        if optimizer.cpu_offload:
            optimizer._wait_for_offload_copies()
            return self._cut([master.grad for master in self._masters()])
        # A list of tensors that would make up the partition if they were joined.
        starting: list[dict[int, Tensor]] = []
        for number in range(len(self._masters())):
            offset = 0
            starting.append({})
            for each in optimizer.averaged_gradients.get(number) or ():
                starting[-1][offset] = each
                offset += each.numel()
        found: list[Tensor | None] = []
        for _, buffer, offset, length in self._runs:
            own = starting[buffer or 0].get(offset)  # Without values, its offset is 0.
            found.append(own if own is None or length else own.new_empty(0))
        return found

    def whole_norm(self, undo: ExitStack) -> Tensor | None:
        if not self._optimizer.compute_grad_norm or self._has_muon:
            return None
        return torch.as_tensor(self._once(undo, "scaled_global_norm"))

    @contextmanager
    def withholding(self) -> Iterator[None]:
        checks = {"has_overflow": lambda *args: True, "_update_scale": _nothing}
        with _replaced(self._optimizer, check_grad_overflow=True, **checks):
            yield

    def _hooks(self, take: Any) -> dict[str, Any]:
        at_once = self._optimizer.partition_gradients  # The whole of them would not fit.
        return _UNCOUNTED | {"process_gradients": take if at_once else _nothing}

    def rerun_backward_ended(self) -> None:
        if not self._optimizer.partition_gradients:
            super().rerun_backward_ended()


class _Bfloat16(_Stage1And2):
    """Stage 1 with gradients that are accumulated in float32."""

    def _groups(self) -> list[list[Any]]:
        return self._optimizer.bf16_groups  # type: ignore[no-any-return]

    def _masters(self) -> list[Tensor]:
        return self._optimizer.fp32_groups_flat_partition  # type: ignore[no-any-return]

    def _gradients(self) -> list[Tensor | None]:
        return self._cut(self._optimizer.fp32_groups_gradient_flat_partition)

    def whole_norm(self, undo: ExitStack) -> Tensor | None:
        """Each rank has all of the gradients."""
        buffers = self._optimizer.fp32_groups_gradients_flat
        return torch.nn.utils.get_total_norm(buffers)

    def withholding(self) -> Any:
        return Zero.withholding(self)

    def _hooks(self, take: Any) -> dict[str, Any]:
        return {"accumulate_hp_grads_and_remove_lp": _nothing}

    def rerun_backward_ended(self) -> None:
        Zero.rerun_backward_ended(self)


class _Stage3(Zero):
    """Each rank has a run of each parameter's elements, frozen ones too."""

    gathers_weights = hides_gradients = True

    def _groups(self) -> list[list[Any]]:
        return [] if self.basic_optimizer is None else self._optimizer.fp16_groups

    def _masters(self) -> list[Tensor]:
        return self._optimizer.fp32_partitioned_groups_flat  # type: ignore[no-any-return]

    def _parts(self) -> Iterator[_Part]:
        trained: dict[int, tuple[Any, int | None, int]] = {}
        for number, group in enumerate(self._groups()):
            offset = 0
            for parameter in group:
                trained[id(parameter)] = parameter, number, offset
                offset += parameter.partition_numel()
        sharded = (p for p in self._engine.parameters() if hasattr(p, "ds_id"))
        every = {id(p): (p, None, 0) for p in sharded} | trained
        for parameter, buffer, offset in every.values():
            size, ranks = parameter.partition_numel(), parameter.ds_process_group
            ranks = ranks or dist.group.WORLD
            start = min(size * dist.get_rank(ranks), parameter.ds_numel)  # The last are padded.
            length = min(size, parameter.ds_numel - start)
            yield _Part(parameter, buffer, offset, start, length, ranks)

    def _memory(self, part: _Part, masters: list[Tensor]) -> Tensor:
        return part.parameter.ds_tensor if part.buffer is None else masters[part.buffer]

    def stands_for(self, optimizer_id: int) -> list[list[Tensor]] | None:
        if (buffers := super().stands_for(optimizer_id)) is None:
            return None
        groups: list[list[Tensor]] = [[] for _ in self.basic_optimizer.param_groups]
        for number, parameters in enumerate(buffers):
            groups[self._optimizer.sub_group_to_group_id[number]] += parameters
        return groups

    def _gradients(self) -> list[Tensor | None]:
        if not self._groups():
            return [None] * len(self._runs)
        if self._optimizer.offload_optimizer:
            return self._cut([master.grad for master in self._masters()])
        found: dict[int, Tensor] = {}
        for number, group in enumerate(self._groups()):
            gradients = self._optimizer.averaged_gradients.get(number) or ()
            found |= zip(map(id, group), gradients, strict=False)
        return [found[key][:length] if key in found else None for key, _, _, length in self._runs]

    def whole_norm(self, undo: ExitStack) -> Tensor | None:
        if self._has_muon:
            return None
        combine = sys.modules["deepspeed.runtime.utils"].combine_grad_norm_groups
        return torch.as_tensor(combine(self._once(undo, "_get_norm_groups")))

    @contextmanager
    def withholding(self) -> Iterator[None]:
        optimizer = self._optimizer

        def check(update_scale: bool = True) -> None:
            optimizer.overflow = True

        checks = {"_overflow_check_and_loss_scale_update": check, "_update_scale": _nothing}
        with _replaced(optimizer, **checks):
            yield

    def _hooks(self, take: Any) -> dict[str, Any]:
        return _UNCOUNTED | {"reduce_ready_partitions_and_remove_grads": take}

    def rerun_backward_ended(self) -> None:
        if self._groups():
            self._optimizer.parameter_offload.release_backward_leftovers()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


# With these the optimizer counts its hooks, to know when a backward is over.
_UNCOUNTED: dict[str, Any] = dict.fromkeys(
    ("reenter_backward_if_needed", "update_hook_state_and_maybe_run_epilogue"), _nothing
)
_BY_OPTIMIZER: dict[str, type[Zero]] = {
    "DeepSpeedZeroOptimizer": _Stage1And2,
    "BF16_Optimizer": _Bfloat16,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
    "DeepSpeedZeRoOffload": _Stage3,  # It has no optimizer, as for a reference model.
}


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(patching.replace(owner, name, value))
        yield


def is_engine(module: nn.Module) -> bool:
    loaded = sys.modules.get(MODULE)
    return isinstance(module, getattr(loaded, "DeepSpeedEngine", ()))


def is_in_use(engine: Any) -> bool:
    """Whether it has been built, and not destroyed."""
    return "optimizer" in vars(engine) and not vars(engine).get("_destroyed")


def follow(engine: Any) -> Zero:
    """For one that `unsupported` has nothing against."""
    if not engine.zero_optimization_stage() or engine.optimizer is None:
        return Zero(engine)
    return _BY_OPTIMIZER[type(engine.optimizer).__name__](engine)


def unsupported(engine: Any) -> str | None:
    """What the engine does that opwatch cannot follow, in the user's words."""
    version = sys.modules["deepspeed"]
    if (version.__version_major__, version.__version_minor__) < OLDEST:
        return f"DeepSpeed {version.__version__}; upgrade it to {OLDEST[0]}.{OLDEST[1]} or later"
    stage, kind = engine.zero_optimization_stage(), type(engine.optimizer).__name__
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    if engine.pipeline_parallelism:
        return PIPELINE
    if any(each is not None and each.device == "nvme" for each in offloads):
        return "DeepSpeed's offload to NVMe; offload to the CPU"
    if engine.is_deepcompile_enabled():
        return "DeepSpeed's DeepCompile"
    if engine.zenflow:
        return "DeepSpeed's ZenFlow"
    if stage and engine.optimizer is not None and kind not in _BY_OPTIMIZER:
        return f"DeepSpeed's {kind}"
    if not stage and engine.fp16_enabled() and engine.basic_optimizer is not None:
        return "DeepSpeed's float16 without ZeRO; use stage 1"
    return None


def basic_optimizer(given: Any) -> Any:
    """PyTorch's optimizer inside what `deepspeed.initialize` returns; else `given` itself."""
    is_wrapper = type(given).__module__.startswith("deepspeed.runtime.")
    return getattr(given, "optimizer", given) if is_wrapper else given
