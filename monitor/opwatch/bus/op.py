"""What `on_op` is shown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from opwatch.bus.schema import Schema, flatten, pick
from opwatch.bus.source import Site, library_line, user_line

Phase = Literal["forward", "backward", "optimizer"]


class Place:
    """Where an op ran. It holds no tensor, so it is safe to keep."""

    __slots__ = ("_site", "forward", "module", "name", "phase")

    def __init__(
        self, name: str, phase: Phase, module: str | None, site: Site, forward: Place | None
    ) -> None:
        self.name = name
        self.phase = phase
        #: The innermost submodule; in backward, that of the forward op. None outside any.
        self.module = module
        self._site = site
        #: In backward, the op that is being differentiated.
        self.forward = forward

    @property
    def source(self) -> str | None:
        """`file:line` in the user's code; in backward, that of the forward op."""
        return user_line(self._site)

    @property
    def library_source(self) -> str | None:
        """`file:line` in the installed library that `source` called, other than PyTorch."""
        return library_line(self._site)


class Op:
    """One call of one op."""

    __slots__ = ("args", "kwargs", "outputs", "place", "result", "schema")

    def __init__(
        self,
        schema: Schema,
        place: Place,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        outputs: list[Tensor],
    ) -> None:
        self.schema = schema
        self.place = place
        self.args = args
        self.kwargs = kwargs
        self.result = result
        #: The tensors that the op returned or wrote in place.
        self.outputs = outputs

    @property
    def name(self) -> str:
        """Like `aten.div`, without the overload."""
        return self.place.name

    @property
    def phase(self) -> Phase:
        return self.place.phase

    @property
    def module(self) -> str | None:
        return self.place.module

    @property
    def source(self) -> str | None:
        return self.place.source

    @property
    def forward(self) -> Place | None:
        return self.place.forward

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor argument."""
        return flatten((*self.args, *self.kwargs.values()))

    def reads(self) -> Sequence[Any]:
        """The tensors, and lists of them, whose values go into the outputs; among them, scalars."""
        schema = self.schema
        if schema.leading_reads and not self.kwargs:
            return self.args[: schema.leading_reads]
        return self.inputs if schema.opaque else pick(schema.reads, self.args, self.kwargs)
