"""Sets aside what a rerun would change, so that the loop finds everything as it left it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.source import is_users_class
from opwatch.discovery.models import Models
from opwatch.tensors.rng import RandomState

_MAX_STATE_BYTES = 16 * 2**20  # a larger tensor on a module is taken for a constant


def set_gradients_aside(undo: ExitStack, parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def keep_attributes(undo: ExitStack, models: Models, parameters: Iterable[Tensor]) -> None:
    """Hooks and models note things on modules and parameters, as Opacus does each gradient."""
    helpers: dict[int, object] = {}  # such as a schedule that `forward` advances
    for module in models.modules():
        _keep(undo, module, _torch.own_attributes)
        held = _torch.own_attributes(module).values()
        helpers |= {id(each): each for each in held if _is_helper(each)}
    for helper in helpers.values():
        _keep(undo, helper, vars)
    for parameter in parameters:
        _keep(undo, parameter, vars)


def _is_helper(value: object) -> bool:
    kind = type(value)
    is_plain = not issubclass(kind, nn.Module | Tensor | type) and kind.__dictoffset__ != 0
    return is_plain and is_users_class(kind)


def _keep(undo: ExitStack, owner: Any, attributes: Callable[[Any], dict[str, Any]]) -> None:
    saved = dict(attributes(owner))
    contents = [(each, each.copy()) for each in saved.values() if type(each) in (list, dict)]
    values = [(each, each.clone()) for each in saved.values() if _may_be_state(each)]

    def put_back() -> None:
        for tensor, copy in values:
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
        for name in attributes(owner).keys() - saved.keys():
            del vars(owner)[name]
        vars(owner).update(saved)
        for container, items in contents:
            container.clear()
            container.extend(items) if type(container) is list else container.update(items)

    undo.callback(put_back)


def _may_be_state(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    if not plain or value.requires_grad or value.is_inference() or value.is_meta:
        return False
    is_freed = value.untyped_storage().nbytes() < value.nbytes  # as FSDP1 leaves its views
    return bool(not is_freed and value.is_contiguous() and value.nbytes <= _MAX_STATE_BYTES)


def keep_generators(undo: ExitStack, models: Models) -> Callable[[torch.Generator], None]:
    """Returns what keeps any other generator too, if it is called before each draw."""

    def before_draw(generator: torch.Generator) -> None:
        undo.callback(generator.set_state, generator.get_state())

    undo.callback(RandomState.now(models.generators(afresh=True)).restore)
    return before_draw


def use_stand_ins(undo: ExitStack, models: Models) -> dict[int, nn.Parameter]:
    """Give the modules other parameters with the same memory, and pass their gradients on.

    DDP hooks each parameter's gradient accumulator, and would count the rerun's as the next step's.
    Hooks that follow accumulation would run once more too.
    """
    stand_ins: dict[int, nn.Parameter] = {}
    for module in models.modules():
        table = _torch.own_parameters(module)
        for name, parameter in table.items():
            is_plain = type(parameter) is nn.Parameter and not models.shards.holds(parameter)
            if is_plain and parameter.requires_grad:
                if id(parameter) not in stand_ins:
                    stand_ins[id(parameter)] = _stand_in(undo, parameter)
                undo.callback(table.__setitem__, name, parameter)
                table[name] = stand_ins[id(parameter)]
    return stand_ins


def _stand_in(undo: ExitStack, parameter: nn.Parameter) -> nn.Parameter:
    stand_in = nn.Parameter(parameter.detach())
    vars(stand_in).update(vars(parameter))
    for hook in _torch.tensor_hooks(parameter):
        stand_in.register_hook(hook)
    undo.callback(lambda: setattr(parameter, "grad", stand_in.grad))
    return stand_in
