"""What plugins are shown in the place of the parameters that an engine has taken over.

Each is an `nn.Parameter` over this rank's part of the engine's own memory, and stays the same
object for the whole run. While plugins are asked about an update, its `grad` is that part's.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opwatch import _torch
from opwatch.engines.engine import Engine, Piece
from opwatch.engines.fsdp1 import FlatUnit


class _Entry:
    """One engine, with a shard for each of its pieces."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.marks: Any = None
        self.pieces: list[Piece] = []  # without their values
        self.shards: list[nn.Parameter] = []

    def bind(self) -> None:
        earlier = {piece.places[0]: s for piece, s in zip(self.pieces, self.shards, strict=True)}
        self.pieces, self.shards = [], []
        for piece in self.engine.pieces():
            values, shard = _shaped(piece.values, piece), earlier.get(piece.places[0])
            if shard is None:
                shard = nn.Parameter(values, requires_grad=False)
                shard.grad_dtype = None  # Master weights are wider than their gradients.
            shard.data, shard.requires_grad = values, piece.requires_grad
            self.pieces.append(piece := piece._replace(values=_NOTHING))
            self.shards.append(shard)
            _mark(shard, piece)
        if isinstance(self.engine, FlatUnit):
            weakref.finalize(self.engine.memory(), _release, weakref.ref(self)).atexit = False

    def release(self) -> None:
        self.marks = None
        for shard in self.shards:
            shard.grad, shard.data = None, shard.new_empty(0)


_NOTHING = torch.empty(0, device="meta")


class Shards:
    """`changed` is called when an engine has come or gone."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._entries: dict[int, _Entry] = {}  # by the id of the engine's module
        self._by_place: dict[int, dict[str, nn.Parameter]] = {}
        self._by_id: dict[int, list[nn.Parameter]] = {}
        self._by_holder: dict[int, list[tuple[nn.Parameter, int]]] = {}
        self._pieces: dict[int, Piece] = {}  # by the id of the shard

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, engine: Engine) -> None:
        """It replaces earlier engines of the same parameters, such as one made to evaluate."""
        key, places = id(module := engine.module()), {each.places[0] for each in engine.pieces()}
        for other, entry in list(self._entries.items()):
            if any(piece.places[0] in places for piece in entry.pieces):
                self.remove(other)
        self._entries[key] = _Entry(engine)
        weakref.finalize(module, _remove, weakref.ref(self), key).atexit = False
        self.update()
        self._changed()

    def remove(self, key: int) -> None:
        """`key` is the id of the engine's module."""
        if (entry := self._entries.pop(key, None)) is not None:
            entry.release()
            self._index()
            self._changed()

    def engine_of(self, module: nn.Module) -> Engine | None:
        entry = self._entries.get(id(module))
        return None if entry is None else entry.engine

    def engines(self, modules: Iterable[int] | None = None) -> list[Engine]:
        """Those that hold a parameter of a module with one of these ids; by default, all."""
        wanted = None if modules is None else set(modules)
        return [
            entry.engine
            for entry in self._each()
            if wanted is None or any(piece.places[0][0] in wanted for piece in entry.pieces)
        ]

    def update(self) -> None:
        """Follow the engines' memory, if it has moved."""
        moved = False
        for entry in self._each():
            if (marks := entry.engine.marks()) != entry.marks:
                with _torch.no_dispatch(), _torch.no_torch_function(), _torch.outside_inference():
                    entry.bind()
                entry.marks, moved = marks, True
        if moved:
            self._index()

    def release(self, module: nn.Module) -> None:
        """The engine is about to move its memory, and must be able to free the old."""
        if (entry := self._entries.get(id(module))) is not None:
            entry.release()

    # Finding shards

    def holds(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._by_id

    def holds_place(self, module: nn.Module, name: str) -> bool:
        return name in self._by_place.get(id(module), ())

    def table_of(self, module: nn.Module) -> dict[str, Any]:
        """The module's own parameters, as plugins see them."""
        own = _torch.own_parameters(module)
        if not self._entries:
            return own
        shards = self._by_place.get(id(module), {})
        return shards | {n: p for n, p in own.items() if not (n in shards or self.holds(p))}

    def shown(self, parameters: list[Tensor]) -> list[Tensor]:
        """A flat parameter becomes several."""
        if not self._entries:
            return parameters
        return [each for p in parameters for each in self._by_id.get(id(p), (p,))]

    def held_in(self, holder: Tensor) -> list[tuple[nn.Parameter, int]] | None:
        """The shards in a tensor that an optimizer keeps state for, each with its offset."""
        return self._by_holder.get(id(holder))

    # Gradients

    def show_gradients(self) -> None:
        self.update()
        for entry in self._each():
            found = entry.engine.gradients()
            for shard, piece, gradient in zip(entry.shards, entry.pieces, found, strict=True):
                fits = gradient is None or gradient.shape == shard.shape
                shard.grad = gradient if fits else _shaped(gradient, piece)  # type: ignore[arg-type]

    def gradient_of(self, parameter: Tensor, scale: Tensor | None) -> Tensor:
        """Of any parameter, without the loss scale. A shard's is marked as a shard."""
        gradient = parameter.grad
        assert gradient is not None
        if (piece := self._pieces.get(id(parameter))) is None:
            return gradient if scale is None else gradient / scale
        # In half precision, what the scale has lifted would be lost again.
        own = gradient.detach() if scale is None else gradient.float() / scale.to(gradient.device)
        _mark(own, piece)
        return own

    def hide_gradients(self) -> None:
        """So that the engine can free them."""
        for entry in self._each():
            for shard in entry.shards:
                shard.grad = None

    def set_aside(self, undo: ExitStack, engines: Iterable[Engine]) -> None:
        """For a rerun, whose gradients `show_gradients` gives until `undo` closes."""
        for entry in self._each():
            for shard in entry.shards:
                undo.callback(setattr, shard, "grad", shard.grad)
        for engine in engines:
            engine.set_aside(undo)

    def _each(self) -> Iterator[_Entry]:
        """Keeps each one's module alive meanwhile, since garbage may be collected at any time."""
        for entry in list(self._entries.values()):
            if (_module := entry.engine.module()) is not None:
                yield entry

    def _index(self) -> None:
        self._by_place, self._by_id, self._by_holder, self._pieces = {}, {}, {}, {}
        for entry in self._each():
            for piece, shard in zip(entry.pieces, entry.shards, strict=True):
                self._pieces[id(shard)] = piece
                for module, name in piece.places:
                    self._by_place.setdefault(module, {})[name] = shard
                for known in set(piece.known_as):
                    self._by_id.setdefault(known, []).append(shard)
                self._by_holder.setdefault(piece.holder, []).append((shard, piece.offset))


def _shaped(flat: Tensor, piece: Piece) -> Tensor:
    """With the parameter's shape, if it is all of it."""
    if flat.numel() != math.prod(piece.shape):
        return flat
    if piece.strides is None or flat.shape == piece.shape:
        return flat.reshape(piece.shape)
    return flat.as_strided(piece.shape, piece.strides)


def _mark(part: Tensor, piece: Piece) -> None:
    """Give it what a DTensor has. It must be the same on all ranks, whatever part they hold."""
    if piece.group is not None:
        whole = partial(_gather, weakref.ref(part), piece)
        vars(part).update(whole_shape=piece.shape, full_tensor=whole)


def _gather(part: weakref.ref[Tensor], piece: Piece) -> Tensor:
    """Adding up bytes keeps every bit, since only one rank has any for each element."""
    own: Any = part()
    on_gpu = "nccl" in dist.get_backend_config(piece.group)
    whole = own.new_zeros(math.prod(piece.shape), device="cuda" if on_gpu else own.device)
    mine = whole[piece.start : piece.start + own.numel()]
    _shaped(mine, piece).copy_(own.detach())
    dist.all_reduce(whole.view(torch.uint8), group=piece.group)
    return _shaped(whole, piece)


def _release(entry: weakref.ref[_Entry]) -> None:
    if (alive := entry()) is not None:
        alive.release()


def _remove(shards: weakref.ref[Shards], key: int) -> None:
    if (alive := shards()) is not None:
        alive.remove(key)
