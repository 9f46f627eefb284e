"""What the core needs to know of an engine that has taken a model's parameters over."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

#: The id of a module, and the name that it has a parameter under.
Place = tuple[int, str]


class Piece(NamedTuple):
    """This rank's part of one parameter: a run of its elements, in memory order."""

    #: More than one if the parameter is tied.
    places: Sequence[Place]
    #: The ids of the tensors that the script knows it as, or as a part of.
    known_as: Sequence[int]
    #: The flat values, which may be none. They are the master weights, if the engine has those.
    values: Tensor
    #: Of the whole parameter. Without strides it is contiguous.
    shape: Sequence[int]
    strides: Sequence[int] | None
    #: Where `values` begin in the whole, and the ranks that hold the rest. None if none do.
    start: int
    group: Any
    requires_grad: bool
    #: The id of the tensor that the optimizer keeps state for, and where `values` begin in that.
    holder: int
    offset: int


class Engine(ABC):
    """Holds its module weakly, and no parameter, since a parameter's hooks lead back to that."""

    #: As the user knows it.
    name: str
    #: Whether a forward pass takes the other ranks.
    gathers_weights = True
    #: Whether its gradients are out of the reach of the model's `zero_grad()` and of clipping.
    hides_gradients = False

    def __init__(self, module: nn.Module) -> None:
        self.module: weakref.ref[Any] = weakref.ref(module)

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def marks(self) -> Any:
        """Something quick to get that changes whenever `pieces` would."""

    @abstractmethod
    def gradients(self) -> list[Tensor | None]:
        """After a backward, the gradient of each piece's values."""

    @abstractmethod
    def set_aside(self, undo: ExitStack) -> None:
        """For a rerun: start from no gradients, and put the loop's back when `undo` closes."""

    def rerun_backward_ended(self) -> None:  # noqa: B027
        """Do what the engine would after a backward of the loop's."""

    def stands_for(self, optimizer_id: int) -> list[list[Tensor]] | None:
        """For an optimizer whose groups it has filled with its buffers: what they held before."""
        return None
