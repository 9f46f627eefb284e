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

    __slots__ = ("_site", "forward", "module", "name", "phase", "recomputed")

    def __init__(
        self, name: str, phase: Phase, module: str | None, site: Site, forward: Place | None
    ) -> None:
        #: Like `aten.div`, without the overload.
        self.name = name
        #: `forward`, `backward` or `optimizer`. Recomputation under a checkpoint is `forward`.
        self.phase = phase
        #: The innermost submodule's path, or None. In backward it is the forward op's.
        self.module = module
        self._site = site
        #: In backward, the `Place` of the op that is being differentiated.
        self.forward = forward
        #: It is a forward op that an activation checkpoint runs again, during backward.
        self.recomputed = False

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
        #: The `Schema` of its overload.
        self.schema = schema
        #: Its `Place`, and that one's members.
        self.place = place
        #: The call itself.
        self.args = args
        self.kwargs = kwargs
        self.result = result
        #: Every tensor that it returned or wrote: in place, through `out=`, or as a fused op.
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
        """The tensors, lists and scalars whose values go into the outputs, so no `out=`."""
        schema = self.schema
        if schema.leading_reads and not self.kwargs:
            return self.args[: schema.leading_reads]
        return self.inputs if schema.opaque else pick(schema.reads, self.args, self.kwargs)
