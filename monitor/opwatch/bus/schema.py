"""What each op reads and writes, worked out once from its schema."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch

Slot = tuple[int, str]  # an argument's position and name

_SEQUENCES = (list, tuple)
_is_tensor = type.__instancecheck__.__get__(Tensor)  # `isinstance`, in a form that `map` takes
_UNMARKED_VIEWS = {"aten._unsafe_view", "aten.set_", "_c10d_functional.wait_tensor"}
_UNMARKED_WRITES = dict.fromkeys(
    [
        "aten.native_batch_norm",
        "aten.cudnn_batch_norm",
        "aten.batch_norm_update_stats",
        "aten.batch_norm_gather_stats",
        "aten.batch_norm_gather_stats_with_counts",
    ],
    ("running_mean", "running_var"),
)
_OVERWRITES_SELF = {
    *("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "resize_", "resize_as_"),
    *("normal_", "uniform_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_"),
    "geometric_",
}
_UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
# Ops that return working memory for their backward, padding and all, and how many results
# before it are real.
_REAL_RESULTS = {
    "_ctc_loss": 1,
    "_cudnn_ctc_loss": 1,
    "_cudnn_rnn": 3,
    "mkldnn_rnn_layer": 3,
    "_thnn_fused_lstm_cell": 2,
    "_thnn_fused_gru_cell": 1,
    "log_sigmoid_forward": 1,
    "_flash_attention_forward": 1,
    "_efficient_attention_forward": 1,
    "flex_attention": 1,
}
# Common ops whose kernels make no conjugate or negative view, so that they can be called as they
# are, which saves microseconds. Views and elementwise ops need no entry.
_SELF_CONTAINED = {
    *("mm", "addmm", "bmm", "_to_copy", "copy_", "cat", "sum", "mean", "fill_", "zero_", "zeros"),
    *("embedding", "embedding_dense_backward", "slice_backward", "select_backward"),
    *("convolution", "convolution_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"),
    *("native_batch_norm", "native_batch_norm_backward", "native_dropout", "gelu_backward"),
    *("native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"),
}
# The kernels of these call ops that autocast changes, as a custom op's may. With each is the
# outer op whose autocast rule, on a device where it has one, switches autocast off for them.
_REACHED_THROUGH = {
    "_trilinear": "aten::bilinear",
    "affine_grid_generator": "aten::affine_grid_generator",
    "linalg_pinv": "aten::pinverse",
}
_FUSED_OPTIMIZERS = ("adam", "adamw", "sgd", "adagrad")
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem"}


class Schema:
    """What holds for every call of one overload of an op. It can be a dict's key."""

    def __init__(self, func: Any, name: str | None = None) -> None:
        schema = _torch.schema_of(func)
        if schema is None:
            namespace, _, base = (name or f"higher_order.{func.name()}").partition(".")
            #: The overload's name.
            self.overload = ""
        else:
            namespace, _, base = schema.name.partition("::")
            self.overload = schema.overload_name
        self.name = f"{namespace}.{base}"
        arguments = [] if schema is None else schema.arguments
        returns = [] if schema is None else schema.returns
        tags = getattr(func, "tags", ())

        #: Whether PyTorch tags it as elementwise.
        self.pointwise = torch.Tag.pointwise in tags
        self.draws = torch.Tag.nondeterministic_seeded in tags
        #: Whether other ranks fill its outputs in later.
        self.collective = namespace in _COLLECTIVE_NAMESPACES and self.name not in _UNMARKED_VIEWS
        #: Whether its outputs hold garbage.
        self.uninitialised = base in _UNINITIALISED or self.name == "fsdp.all_gather_copy_in"
        #: Whether it takes lists, in which element i depends only on element i of the others.
        self.per_tensor = base.startswith(("_foreach_", "_amp_foreach_")) or (
            base.startswith("_fused_") and base.rstrip("_").endswith(_FUSED_OPTIMIZERS)
        )
        #: If not None, how many of the outputs are results. The rest is working memory.
        self.results = 1 if base.startswith("_scaled_dot_product_") else _REAL_RESULTS.get(base)
        if base.endswith("_backward"):
            self.results = None

        unmarked = _UNMARKED_WRITES.get(self.name, ())
        slots = list(enumerate(arguments))
        written = [(i, a) for i, a in slots if _is_written(a) or a.name in unmarked]
        aliasing = any(r.alias_info and not r.alias_info.is_write for r in returns)
        self.view = self.name in _UNMARKED_VIEWS or (
            (aliasing or torch.Tag.inplace_view in tags) and not self.uninitialised
        )
        #: Truthy if it writes to an argument.
        self.writes: tuple[Slot, ...] = tuple((i, a.name) for i, a in written)
        self._returns_writes = bool(returns) and all(_is_written(r) for r in returns)
        self._writes_first = [at for at, _ in self.writes] == [0] and _is_always_given(arguments[0])
        self._may_not_write = bool(unmarked)
        self._training = next(((i, a.name) for i, a in slots if a.name == "training"), None)

        unread = {i for i, a in written if a.is_out}
        shape_only = base.endswith("_like") or base.startswith("new_")
        if base in _OVERWRITES_SELF or shape_only:
            unread.add(0)
        if self.name in ("fsdp.chunk_cat", "fsdp.split_with_sizes_copy"):
            unread.update(i for i, _ in written)
        #: The arguments whose values go into the outputs: tensors, lists of them, and scalars.
        self.reads: tuple[Slot, ...] = tuple(
            (i, a.name) for i, a in slots if i not in unread and _holds_values(a)
        )
        #: If only scalars follow them, how many of those arguments lead the call. Otherwise 0.
        self.leading_reads = _count_leading(self.reads, arguments)
        self.opaque = schema is None  # any argument may hold tensors
        self.native = namespace == "aten"  # Its kernel runs none of the user's Python.
        simple = self.view or self.pointwise or self.per_tensor or self.uninitialised
        if self.opaque or (self.native and (simple or base in _SELF_CONTAINED)):
            self.call = _torch.entry_of(func)
        else:
            outer = _REACHED_THROUGH.get(base) if self.native else func.name()
            self.call = _torch.as_outside_modes(func, outer)

    @staticmethod
    @cache
    def stand_in(name: str) -> Schema:
        """For work that is no op of PyTorch's."""
        return Schema(None, name)

    def call_unseen(self, *args: Any, **kwargs: Any) -> Any:
        """Unwatched, no `__torch_function__` sees the ops that PyTorch calls, as in backward."""
        with _torch.no_torch_function():
            return self.call(*args, **kwargs)

    def outputs(self, result: Any, written: list[Tensor]) -> list[Tensor]:
        """The returned tensors, then those that were written and not returned."""
        if written and (result is None or (result is written[0] and len(written) == 1)):
            return written
        found = flatten(result if type(result) is tuple else (result,))
        if written and not (self._returns_writes and len(found) == len(self.writes)):
            returned = set(map(id, found))
            found += [tensor for tensor in written if id(tensor) not in returned]
        return found

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if self._writes_first and _is_tensor(args[0]):
            return [args[0]]
        if self._may_not_write and self._training and not args[self._training[0]]:
            return []
        return flatten(pick(self.writes, args, kwargs))


def pick(slots: Iterable[Slot], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    count = len(args)
    return [args[at] if at < count else kwargs.get(name) for at, name in slots]


def flatten(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if _is_tensor(value):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += value if all(map(_is_tensor, value)) else flatten(value)
    return found


def _count_leading(reads: tuple[Slot, ...], arguments: list[Any]) -> int:
    count = sum(at == number for number, (at, _) in enumerate(reads))
    return 0 if any("Tensor" in str(arguments[at].type) for at, _ in reads[count:]) else count


def _is_always_given(argument: Any) -> bool:
    """The dispatcher leaves out the last positional arguments if they have their defaults."""
    return not (argument.kwarg_only or argument.has_default_value())


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _holds_values(argument: Any) -> bool:
    kind = str(argument.type)
    return "Tensor" in kind or "number" in kind or "Scalar" in kind or kind == "float"
