"""The watched models, and the paths of their modules, parameters and buffers."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opwatch import _torch
from opwatch.discovery.index import Slot, TensorIndex
from opwatch.engines import deepspeed
from opwatch.engines.engine import Engine
from opwatch.engines.fsdp1 import FlatUnit
from opwatch.engines.shards import Shards
from opwatch.tensors.rng import Generator, is_generator

_REFUSED = {
    "DataParallel": "nn.DataParallel, whose replicas run on threads; use DistributedDataParallel",
    "PipelineModule": deepspeed.PIPELINE,
}


def _unsupported(module: nn.Module) -> Iterator[str]:
    for kind in type(module).__mro__:
        if kind.__name__ in _REFUSED and kind.__module__.startswith(("torch.", "deepspeed.")):
            yield _REFUSED[kind.__name__]
    if deepspeed.is_engine(module) and (what := deepspeed.unsupported(module)):
        yield what


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := _torch.wrapped_by(module)) is not None:
        module = inner
    return module


def to_call_again(module: nn.Module) -> nn.Module:
    """Without wrappers, but for an engine, which gathers or casts for the module inside it."""
    while not (_torch.is_fsdp1(module) or deepspeed.is_engine(module)):
        if (inner := _torch.wrapped_by(module)) is None:
            break
        module = inner
    return module


class Member:
    """A module of a watched model, or a wrapper around one."""

    __slots__ = ("label", "path", "ref", "wrapper")

    def __init__(self, ref: weakref.ref[nn.Module], path: str, wrapper: bool) -> None:
        self.ref, self.path, self.wrapper = ref, path, wrapper
        self.label = path or None


class Models:
    """Holds modules weakly. With none given, a model is watched from its first use."""

    def __init__(self, given: Sequence[nn.Module], refuse: Callable[[str], None]) -> None:
        #: Is told of a set-up that opwatch does not support. It may return, and let training go on.
        self.refuse = refuse
        self.given = list(given)
        self.members: dict[int, Member] = {}
        self.generation = 0  # grows whenever the set of modules may have changed
        self.any_found = False  # even if it has been garbage-collected since
        self.compiled = False  # some module is compiled
        self.ran_compiled = False  # or some model has been called from compiled code
        self.clips_unseen = False  # compiled code clips their gradients
        self.shards = Shards(self._stale)
        self._engines: tuple[int, list[Engine]] = -1, []
        self._shown: tuple[TensorIndex, TensorIndex] | None = None  # with the index it came from
        self.saw_compiled_call = False  # of any function, a loss or an optimizer's too
        self._ddps = WeakIdKeyDictionary()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._parents: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._alive: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._tables: dict[bool, list[tuple[str, weakref.ref[nn.Module]]]] = {}
        self._indexes: dict[bool, TensorIndex] = {}
        self._owners: dict[int, str] = {}
        self._written = WeakIdKeyDictionary()  # a module -> the names of such parameters
        self._generators: tuple[int, list[Generator]] = -1, []
        for model in given:
            self._add_root(model)

    def note(self, module: nn.Module, child: nn.Module | None = None) -> None:
        """`module` exists, and holds `child` or the children that it has now."""
        self._alive[id(module)] = module
        for each in _torch.own_children(module).values() if child is None else (child,):
            if each is not None:
                if id(each) not in self._parents:
                    weakref.finalize(each, self._parents.pop, id(each), None).atexit = False
                parents = self._parents.setdefault(id(each), [])
                parents[:] = [*(p for p in parents if p() is not None), weakref.ref(module)]
        if child is not None and id(module) in self.members:
            self._stale()

    def note_tensor(self, module: nn.Module, name: str, is_buffer: bool) -> None:
        """`module` is being given a parameter or buffer."""
        self._alive[id(module)] = module
        table = _torch.own_buffers(module) if is_buffer else _torch.own_parameters(module)
        if name not in table and id(module) in self.members:
            self._stale()

    def register(self, module: nn.Module, outermost: bool) -> Member | None:
        """Place a module that is being called and has no path yet."""
        inner = unwrap(module)
        if outermost:
            for what in _unsupported(inner):
                self.refuse(what)
        if id(inner) not in self.members:
            top = self._top(inner)
            if id(top) in self.members or id(unwrap(top)) in self.members:
                self._refresh()
            elif outermost and not self.given and _has_state(top):
                self._add_root(top)
        if inner is not module and (member := self.members.get(id(inner))) is not None:
            self._notice_units(module)
            self._add(module, member.path)
        return self.members.get(id(module))

    def adopt_owners(self, parameters: Sequence[Tensor]) -> None:
        """Watch the models that own `parameters`, though none has been seen to be called."""
        known = {id(p) for p in self.parameters().values()}
        if not self.given and (wanted := {id(p) for p in parameters} - known):
            for top in self._candidates():
                if any(id(p) in wanted for p in top.parameters()):
                    self._add_root(top)

    @property
    def ddps(self) -> list[nn.Module]:
        """Each DistributedDataParallel around a watched model."""
        return list(self._ddps) if self._ddps else []

    def find_ddps(self) -> list[nn.Module]:
        """With those that have never been called, because the loop calls the module inside."""
        kind = nn.parallel.DistributedDataParallel
        parents = (ref() for key in list(self.members) for ref in self._parents.get(key, ()))
        return list(dict.fromkeys([*self.ddps, *(p for p in parents if isinstance(p, kind))]))

    @property
    def engines(self) -> list[Engine]:
        """Those that hold parameters of the watched models."""
        if not self.shards:
            return []
        self._table(buffers=False)
        if self._engines[0] != self.generation:
            self._engines = self.generation, self.shards.engines(self.members)
        return self._engines[1]

    @property
    def in_use(self) -> bool:
        return any(root() is not None for root in self._roots)

    def all(self) -> list[nn.Module]:
        """The watched models; before any is known, those that might be."""
        roots = [model for root in self._roots if (model := root()) is not None]
        return roots or self._candidates()

    def paths(self) -> list[str]:
        self._table(buffers=False)
        return list(dict.fromkeys(member.path for member in self.members.values()))

    def parameters(self) -> dict[str, Tensor]:
        return self._index(buffers=False).named.copy()

    def shown_parameters(self) -> dict[str, Tensor]:
        """What plugins see: the model's own names, and shards for what an engine holds."""
        return self.shown(buffers=False).named.copy()

    def shown(self, buffers: bool) -> TensorIndex:
        """The buffers, or the `shown_parameters`. Do not change it."""
        if buffers or not self.shards:
            return self._index(buffers)
        self.shards.update()
        real = self._index(buffers=False)
        if self._shown is None or self._shown[0] is not real:
            self._shown = real, TensorIndex(self._own_tables(buffers=False))
        return self._shown[1]

    def buffers(self, written_parameters: bool = False) -> dict[str, Tensor]:
        buffers = self._index(buffers=True).named.copy()
        if written_parameters and (written := {id(each) for *_, each in self._written_slots()}):
            buffers |= {name: p for name, p in self.parameters().items() if id(p) in written}
        return buffers

    def note_written(self, module: nn.Module, name: str) -> None:
        """The forward pass writes this frozen parameter."""
        self._written.setdefault(module, set()).add(name)
        self.generation += 1

    def is_written(self, module: nn.Module, name: str) -> bool:
        return name in self._written.get(module, ())

    def _written_slots(self) -> Iterator[Slot]:
        for module, names in self._written.items():
            table = _torch.own_parameters(module)
            yield from ((table, name, table[name]) for name in sorted(names & table.keys()))

    def tensor_paths(self, buffers: bool) -> list[str]:
        """All that selects a tensor: its name in `parameters` or `buffers`, and each path."""
        tables = self._own_tables(buffers)
        paths = [
            p + name for p, table in tables for name, t in table.items() if t is not None or buffers
        ]
        return [*paths, *self.shown(buffers).other_paths]

    def buffer_slots(self) -> list[Slot]:
        """With the frozen parameters that the forward pass writes. Do not change the list."""
        slots = self._index(buffers=True).slots
        return [*slots, *self._written_slots()] if self._written else slots

    def modules(self) -> list[nn.Module]:
        self._table(buffers=False)
        found = (member.ref() for member in list(self.members.values()) if not member.wrapper)
        return [module for module in found if module is not None]

    def generators(self, afresh: bool = False) -> list[Generator]:
        """The random generators that modules hold as attributes."""
        if afresh or self._generators[0] != self.generation:
            values = (value for module in self.modules() for value in vars(module).values())
            found = {id(value): value for value in values if is_generator(value)}
            self._generators = self.generation, list(found.values())
        return self._generators[1]

    def owner(self, parameter: Tensor) -> str | None:
        if id(parameter) not in self._owners:
            self._owners = {id(p): name.rpartition(".")[0] for name, p in self.parameters().items()}
        return self._owners.setdefault(id(parameter), "") or None

    def _own_tables(self, buffers: bool) -> list[tuple[str, dict[str, Any]]]:
        """Each module's prefix, with its buffers or its parameters as plugins see them."""
        own = _torch.own_buffers if buffers else self.shards.table_of
        modules = [(prefix, ref()) for prefix, ref in self._table(buffers)]
        return [(prefix, own(module)) for prefix, module in modules if module is not None]

    def _index(self, buffers: bool) -> TensorIndex:
        modules = self._table(buffers)
        if (index := self._indexes.get(buffers)) is None or not index.is_current():
            own = _torch.own_buffers if buffers else _torch.own_parameters
            alive = ((prefix, module) for prefix, ref in modules if (module := ref()) is not None)
            index = TensorIndex((prefix, own(module)) for prefix, module in alive)
            self._indexes[buffers] = index
        return index

    def _forget(self, key: int) -> None:
        """A module is gone, and its tensors must be free to go too."""
        self.members.pop(key, None)
        self._indexes, self._shown = {}, None

    def _table(self, buffers: bool) -> list[tuple[str, weakref.ref[nn.Module]]]:
        if not self._tables:
            self._refresh()
        return self._tables[buffers]

    def _stale(self) -> None:
        self._tables = {}

    def _refresh(self) -> None:
        self._roots = [root for root in self._roots if root() is not None]
        self.generation += 1
        for root in self._roots:
            if (model := root()) is not None:
                self._notice_units(model)
        self.members.clear()
        self._tables, self._indexes = {False: [], True: []}, {}
        for root in self._roots:
            if (model := root()) is not None:
                self._add(model, "")

    def _add_root(self, model: nn.Module) -> None:
        self.any_found = True
        self._notice_units(self._top(model))
        inside = {id(module) for module in model.modules()}
        if not self.given:  # a part that was used before the whole
            self._roots = [root for root in self._roots if id(root()) not in inside]
        self._roots.append(weakref.ref(model if self.given else unwrap(model)))
        self._refresh()

    def _notice_units(self, model: nn.Module) -> None:
        for module in model.modules() if _torch.FSDP1 in sys.modules else ():
            if _torch.has_flat_parameter(module) and self.shards.engine_of(module) is None:
                self.shards.add(FlatUnit(module))

    def _add(self, module: nn.Module, path: str) -> None:
        key = id(module)
        if key in self.members:
            return
        for what in _unsupported(module):
            self.refuse(what)
        inner = _torch.wrapped_by(module)
        ref = weakref.ref(module, lambda _: self._forget(key))
        self.members[key] = Member(ref, path, wrapper=inner is not None)
        self.compiled |= _torch.is_compiled(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self._ddps[module] = None
        if inner is not None:
            self._add(inner, path)
            return
        prefix = f"{path}." if path else ""
        for buffers, own in (False, _torch.own_parameters), (True, _torch.own_buffers):
            if self._tables and (own(module) or (not buffers and self.shards.table_of(module))):
                self._tables[buffers].append((prefix, ref))
        for name, child in _torch.own_children(module).items():
            if child is not None:
                self._add(child, prefix + name)

    def _top(self, module: nn.Module) -> nn.Module:
        seen = {id(module)}
        while id(module) not in self.members:
            parents = (ref() for ref in self._parents.get(id(module), ()))
            holders = [
                parent
                for parent in parents
                if parent is not None
                and id(parent) not in seen
                and any(child is module for child in _torch.own_children(parent).values())
            ]
            if not holders:
                break
            module = next((p for p in holders if id(p) in self.members), holders[0])
            seen.add(id(module))
        return module

    def _candidates(self) -> list[nn.Module]:
        modules = [m for m in self._alive.values() if _torch.own_children(m) or _is_built(m)]
        return [unwrap(m) for m in modules if self._top(m) is m and _has_state(m)]


def _is_built(module: nn.Module) -> bool:
    return hasattr(module, "training")


def _has_state(module: nn.Module) -> bool:
    return any(_torch.own_parameters(m) or _torch.own_buffers(m) for m in module.modules())
