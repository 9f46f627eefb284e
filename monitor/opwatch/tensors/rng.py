"""The state of the global random generators."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class RandomState:
    cpu: torch.Tensor
    cuda: dict[int, torch.Tensor]
    python: tuple[Any, ...]
    numpy: tuple[Any, ...]

    @classmethod
    def now(cls) -> RandomState:
        in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        cuda = {index: torch.cuda.default_generators[index].get_state() for index in in_use}
        numpy: Any = np.random.get_state()
        return cls(torch.get_rng_state(), cuda, random.getstate(), numpy)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for index, state in self.cuda.items():
            torch.cuda.default_generators[index].set_state(state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    def same_as(self, other: RandomState) -> bool:
        return (
            torch.equal(self.cpu, other.cpu)
            and all(torch.equal(s, other.cuda.get(i, s)) for i, s in self.cuda.items())
            and self.python == other.python
            and self.numpy[2:] == other.numpy[2:]
            and np.array_equal(self.numpy[1], other.numpy[1])
        )
