"""The events of `balance`, for the manual and the tests. Not public, nor used to log."""

from typing import Literal

from pydantic import BaseModel, Field

from opwatch.plugin import WarningEvent


class BatchPlanned(BaseModel):
    """A batch is planned. The first rank of each data group logs it."""

    event: Literal["balance"]
    level: Literal["info"]
    strategy: str = Field(description="The option `strategy`.")
    training: bool = Field(description="False for `training=False`.")
    position: int = Field(description="The batch's place in its window.")
    ranks: list[int] = Field(
        description="The group's global ranks. Sizes, costs and weights have an entry for each."
    )
    sizes_before: list[int] = Field(description="Sample counts, as the loaders gave them.")
    sizes_after: list[int] = Field(description="After the moves, without borrowed samples.")
    costs_before: list[float] = Field(
        description="Costs. Without `length` or `mask`, every length is 1."
    )
    costs_after: list[float] = Field(description="After the moves.")
    weights: list[float] = Field(description="Each rank's `loss_weight`.")
    borrowed: list[int] = Field(description="The ranks that borrow.")
    samples_moved: int = Field(description="The samples that change hands.")
    bytes_moved: int = Field(description="Their bytes, with borrowed samples but no headers.")


class WeightUnread(WarningEvent):
    """A weight was not 1, and the loop had never read `loss_weight`."""

    event: Literal["balance_weight_unread"]


class Accumulation(WarningEvent):
    """An update took more or fewer batches than their window has."""

    event: Literal["balance_accumulation"]


class NoTokens(WarningEvent):
    """No rank has a valid token in a window, so all weights are 0."""

    event: Literal["balance_no_tokens"]


class Constant(WarningEvent):
    """Samples moved, and a constant differs between ranks."""

    event: Literal["balance_constant"]


class Obstacle(WarningEvent):
    """Samples could not move if they had to."""

    event: Literal["balance_obstacle"]


class Late(WarningEvent):
    """A loop that looked like evaluation trained the model, so its first step was not balanced."""

    event: Literal["balance_late"]


class Stranded(BaseModel):
    """The plugin broke this rank's process groups to [free it](balance.md#failures)."""

    event: Literal["balance_stranded"]
    level: Literal["error"]
    message: str
