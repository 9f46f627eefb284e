"""How the ranks agree on a change through the run folder, without a collective or a wait.

The command opens a ballot. Each rank makes the new plugins, and votes for a step that it will not
begin before there is a decision. Once all have agreed, the decision is the latest of those steps. A
rank that reaches its own step first decides against. Only the first decision counts.
"""

from __future__ import annotations

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

FOLDER = ".changes"  # no plugin's key starts with a dot
MOST_BYTES = 1 << 16


class Request(BaseModel):
    schema_version: Literal[1] = 1
    overrides: list[str] = []
    #: In place of `overrides`, the name of the last change, which is to be taken back.
    undoes: str | None = None
    #: How long a rank gives the others to vote.
    lead_s: float = Field(gt=0, le=1e6)


class Answer(BaseModel):
    """A vote or the decision. With neither field, a rank could not wait for the others."""

    step: int | None = None
    refusal: str | None = None


class Ballot:
    def __init__(self, folder: Path) -> None:
        self.name, self._folder = folder.name, folder

    @classmethod
    def open(cls, run_dir: Path, attempt: int, request: Request) -> Self:
        folder = run_dir / FOLDER / f"{attempt:03d}-{time.time_ns()}"
        folder.parent.mkdir(exist_ok=True)
        _publish(folder, "request.json", request)
        return cls(folder)

    @classmethod
    def all(cls, run_dir: Path, attempt: int) -> list[Self]:
        """The oldest first."""
        try:
            names = os.listdir(run_dir / FOLDER)  # noqa: PTH208 (a job asks twice a second)
        except OSError:
            return []
        own = sorted(name for name in names if name.startswith(f"{attempt:03d}-"))
        return [cls(run_dir / FOLDER / name) for name in own]

    def request(self) -> Request:
        return Request.model_validate_json(_read(self._folder / "request.json"))

    def vote(self, rank: int, answer: Answer) -> None:
        _publish(self._folder / f"rank-{rank}", "answer.json", answer)

    def missing(self, world_size: int) -> list[int]:
        voted = {path.name for path in self._folder.iterdir()}
        return [rank for rank in range(world_size) if f"rank-{rank}" not in voted]

    def count(self, world_size: int) -> None:
        """Decide for the change, if every rank has voted."""
        if not self.missing(world_size):
            votes = (self._answer(f"rank-{rank}") for rank in range(world_size))
            steps = [vote.step for vote in votes if vote and vote.step is not None]
            if len(steps) == world_size:
                self.decide(Answer(step=max(steps)))

    def decide(self, proposal: Answer) -> Answer:
        """The decision, which is `proposal` unless another came first."""
        with suppress(OSError):
            _publish(self._folder / "decision", "answer.json", proposal)
        return self.decision() or Answer(refusal=proposal.refusal)

    def decision(self) -> Answer | None:
        return self._answer("decision")

    def _answer(self, name: str) -> Answer | None:
        with suppress(OSError, ValueError):
            return Answer.model_validate_json(_read(self._folder / name / "answer.json"))
        return None


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2 * MOST_BYTES)


def _publish(folder: Path, name: str, content: BaseModel) -> None:
    """Renaming a folder is atomic, needs no lock, and fails if a full one has the name."""
    draft = folder.with_name(f".{secrets.token_hex(8)}")
    draft.mkdir()
    try:
        (draft / name).write_text(content.model_dump_json(), encoding="utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
