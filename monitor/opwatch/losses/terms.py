"""The elements that a loss function, a mean or a sum has reduced to one number."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

CLASS_WEIGHTS = "pos_weight", "weight"  # arguments of loss functions
KEPT_WHOLE = 1 << 20  # elements of a matrix, which may be one for each token


@dataclass(frozen=True)
class Term:
    """It holds at most two axes of the elements, and so nothing of the size of logits."""

    #: What reduced it, such as `mean` or `nll_loss_forward`.
    op: str
    #: Of the elements. `values` are their sums over the axes that it lacks.
    shape: tuple[int, ...]
    values: Tensor
    #: How many elements count in each of `values`, if the loss function ignores some.
    counted: Tensor | None
    is_mean: bool
    #: Of a classifier, whose hard examples have far higher losses than the rest.
    is_categorical: bool = False
    #: The largest of the weights that the loss function gives to classes, if it has any.
    heaviest: Tensor | None = None

    @classmethod
    def of(
        cls,
        op: str,
        elements: Tensor,
        counted: Tensor | None,
        is_mean: bool,
        is_categorical: bool = False,
    ) -> Term:
        shape = tuple(elements.shape)
        kept = 1 if math.prod(shape[:2]) > KEPT_WHOLE else 2
        if axes := tuple(range(kept, len(shape))):
            elements = elements.sum(axes, dtype=torch.float32)
            counted = None if counted is None else counted.sum(axes)
        return cls(op, shape, elements.detach(), counted, is_mean, is_categorical)

    @property
    def is_hand_written(self) -> bool:
        """Its sign and its mask are then not known from the op."""
        return self.op.startswith(("mean", "sum"))

    def unflattened(self, origin: tuple[int, ...] | None) -> Term:
        """With the axes of `origin`, a tensor that it was computed from, if it has merged them."""
        if origin is None or len(self.shape) != 1:
            return self
        shape = next((s for s in (origin, origin[:-1]) if math.prod(s) == self.shape[0]), ())
        if len(shape) < 2:
            return self
        counted = None if self.counted is None else self.counted.reshape(shape)
        made = Term.of(self.op, self.values.reshape(shape), counted, self.is_mean)
        return replace(made, is_categorical=self.is_categorical, heaviest=self.heaviest)


@dataclass(frozen=True)
class Weighted:
    """A term with its place in a loss."""

    term: Term
    #: What it is multiplied by, as far as that is known without a backward.
    factor: float = 1.0
    #: It is divided by something, such as the number of tokens, before it joins other terms.
    is_divided: bool = False
    #: For a term that has one value for each sequence, the losses of the tokens that it is made of.
    tokens: Term | None = None
