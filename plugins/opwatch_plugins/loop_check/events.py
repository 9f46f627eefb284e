"""The events of `loop_check`, for the manual and the tests. Not public, nor used to log."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class TrainedParameters(BaseModel):
    """[What is trained](loop_check.md#what-is-trained) and what is not. Rank 0 logs it once."""

    event: Literal["trained_parameters"]
    level: Literal["info"]
    message: str
    trained: int = Field(description="The number of values in parameters that are trained.")
    total: int = Field(description="That in all parameters.")
    modules: list[dict[str, Any]] = Field(
        description="Rows with `module`, `state` (`trained`, `frozen` or `not in optimizer`), "
        "`tensors`, `elements` and `dtypes`. A `*` in `module` stands for any layer's number."
    )


class ChecksLeftOut(BaseModel):
    """Some checks are not made, and training goes on. It is a warning if one has failed."""

    event: Literal["checks_left_out"]
    level: Literal["warning", "info"]
    message: str
    kinds: list[str] = Field(description="The kinds of problem that may go unnoticed.")
    traceback: str | None = Field(description="That of the failure, if there was one.")
