"""Sets aside what a rerun would change, so that the loop finds everything as it left it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.source import is_users_class, is_users_file
from opwatch.discovery.models import Models
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import tensors_in

_MAX_STATE_BYTES = 16 * 2**20  # a larger tensor on a module is taken for a constant


def set_gradients_aside(undo: ExitStack, parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def keep_attributes(undo: ExitStack, models: Models, parameters: Iterable[Tensor]) -> None:
    """Hooks and models note things on modules and parameters, as Opacus does each gradient."""
    helpers: dict[int, object] = {}  # such as a schedule that `forward` advances
    hooks = []
    for module in models.modules():
        hooks += _torch.module_hooks(module)
        _keep(undo, module, _torch.own_attributes)
        held = _torch.own_attributes(module).values()
        helpers |= {id(each): each for each in held if _is_helper(each)}
    for parameter in parameters:
        hooks += _torch.tensor_hooks(parameter)
        _keep(undo, parameter, vars)
    reached = {id(each): each for hook in hooks for each in _reached_by(hook)}
    _keep_contents(undo, reached.values(), if_tensors=True)  # A hook's log stays as it is.
    for helper in (helpers | {k: v for k, v in reached.items() if _is_helper(v)}).values():
        _keep(undo, helper, vars)


def _reached_by(hook: object) -> list[object]:
    """What a hook of the user's can note things in: its object, arguments and outer variables."""
    if isinstance(hook, partial):
        return [*hook.args, *hook.keywords.values(), *_reached_by(hook.func)]
    if isinstance(hook, MethodType):
        return [hook.__self__, *_reached_by(hook.__func__)]
    if not isinstance(hook, FunctionType):
        return [hook]
    if not is_users_file(hook.__code__.co_filename):
        return []
    found = [*map(hook.__globals__.get, hook.__code__.co_names), *(hook.__defaults__ or ())]
    for cell in hook.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    return found


def _is_helper(value: object) -> bool:
    kind = type(value)
    is_plain = not issubclass(kind, nn.Module | Tensor | type) and kind.__dictoffset__ != 0
    return is_plain and is_users_class(kind)


def _keep(undo: ExitStack, owner: Any, attributes: Callable[[Any], dict[str, Any]]) -> None:
    saved = dict(attributes(owner))
    _keep_contents(undo, saved.values())

    def put_back() -> None:
        for name in attributes(owner).keys() - saved.keys():
            del vars(owner)[name]
        vars(owner).update(saved)

    undo.callback(put_back)


def _keep_contents(undo: ExitStack, held: Collection[Any], if_tensors: bool = False) -> None:
    contents = [(each, each.copy()) for each in held if type(each) in (list, dict)]
    values = [(each, each.clone()) for each in held if _may_be_state(each)]

    def put_back() -> None:
        for tensor, copy in values:
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
        for container, items in contents:
            if if_tensors and next(tensors_in([container, items]), None) is None:
                continue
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
