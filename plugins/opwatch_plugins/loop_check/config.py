"""The options of `loop_check`."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator

Kind = Literal[
    "parameter_not_in_optimizer",
    "optimizer_holds_stale_parameter",
    "no_gradient",
    "zero_gradient",
    "update_rounds_to_zero",
    "learning_rate_vanished",
    "gradients_not_zeroed",
    "gradients_discarded",
    "clipped_while_scaled",
    "training_in_eval_mode",
    "evaluating_in_train_mode",
    "loss_broadcast",
    "double_softmax",
    "repeated_samples",
    "replicas_differ",
    "recomputation_differs",
]
KINDS: tuple[Kind, ...] = get_args(Kind)


class LoopCheckConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ignore: list[str] = Field(
        [],
        description="[Kinds](loop_check.md#kinds) to leave out. `kind:glob` leaves out only the "
        "parameters and modules that the glob matches.",
    )

    @field_validator("ignore")
    @classmethod
    def _names_kinds(cls, entries: list[str]) -> list[str]:
        for entry in entries:
            kind, colon, glob = entry.partition(":")
            if kind not in KINDS:
                close = get_close_matches(kind, KINDS, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"they are {', '.join(KINDS)}"
                raise ValueError(f"{kind!r} is no kind of problem; {hint}")
            if colon and not glob.strip():
                raise ValueError(f"{entry!r} lacks a glob after its colon")
        return entries
