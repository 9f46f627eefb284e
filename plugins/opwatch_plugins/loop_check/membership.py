"""Parameters that get gradients, and that no optimizer will ever move."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Size, Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import LossGraph, Step
from opwatch_plugins.loop_check.graph import after_trained, inputs_of, stem
from opwatch_plugins.loop_check.probes import checksum_of, is_shard, size_of
from opwatch_plugins.loop_check.reporter import NAMES, owner_of
from opwatch_plugins.loop_check.run import Check, Run, Weights, is_learning, parameters_of

_UPDATES = 3  # within these, a weight that something else trains has moved
#: What people call the parts of a model that they do not mean to train.
FIXED_PART = re.compile(
    r"teacher|(^|[._])(ema|ref|old|target|momentum)([._]|$)|reference|frozen|pretrained|backbone|"
    r"perceptual|vgg|lpips",
    re.IGNORECASE,
)
_ADAPTER = re.compile(r"lora|adapter|prompt|prefix|ia3|(^|\.)(up|down|a|b)(\.|$)", re.IGNORECASE)


@dataclass
class _Trial:
    """Parameters outside every optimizer, with the checksums of their values and gradients."""

    step: int
    source: str | None
    #: Their ids, by their names.
    parameters: dict[str, int]
    first: list[Tensor]
    latest: list[Tensor]
    updates: int = 0
    #: The ids of those that work on what trained ones have computed, if a graph has shown it.
    downstream: set[int] | None = None


class Membership(Check):
    """Hand-written updates and master copies move weights too, so values have the last word."""

    kinds = ("parameter_not_in_optimizer", "optimizer_holds_stale_parameter")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trial: _Trial | None = None
        self._tried: set[tuple[str, int]] = set()
        #: By the id of an optimizer, the ids and shapes of the tensors that no model in use has.
        self._stale: dict[int, dict[int, Size]] = {}
        self._examined = 0, 0  # a step, and how many of its updates

    def is_resting(self) -> bool:
        return self._trial is None

    def before_backward(self, graph: LossGraph) -> None:
        if (trial := self._trial) is not None and trial.updates < 2:
            found = after_trained(graph, self.run.weights.held)
            if self.context.engine or any(map(is_shard, self.run.weights.held.values())):
                found = None  # the graph has gathered copies of the parameters
            trial.downstream = None if found is None else found | (trial.downstream or set())

    def before_update(self, step: Step) -> None:
        optimizer, trial = step.optimizer, self._trial
        if optimizer is None or not (trial or self.run.looks_at(optimizer)):
            return
        count = self._examined[1] if self._examined[0] == step.index else 0
        self._examined = step.index, count + 1
        if count > 3:  # there may be an optimizer for each parameter
            return
        weights = self.run.weights
        if trial is None:
            self._begin(step.index, weights)
        elif is_learning(optimizer) and not count:
            trial.updates += 1
            if trial.updates in (2, _UPDATES):
                trial.latest = _checksums(self._find(trial))
        if self._trial is not None:
            self._stale[id(optimizer)] = self._without_model(optimizer)
        if trial is not None and trial.updates == _UPDATES:
            self.finish()

    def finish(self) -> None:
        trial, self._trial = self._trial, None
        if trial is not None and trial.latest:
            judge = partial(self._judge, trial, self._find(trial))
            self.read_later([*trial.first, *trial.latest], judge)

    def _find(self, trial: _Trial) -> list[Tensor | None]:
        """Its parameters, with None for each that the models no longer have."""
        weights = self.run.weights
        present = {id(p): p for _, p in (*weights.named.items(), *_unregistered(weights))}
        return list(map(present.get, trial.parameters.values()))

    def _begin(self, step: int, weights: Weights) -> None:
        everything = weights.named | dict(_unregistered(weights))
        outside = {
            name: p
            for name, p in everything.items()
            if id(p) not in weights.held and p.requires_grad and (name, id(p)) not in self._tried
            if p.is_leaf and p.grad is not None
        }
        self._tried.update((name, id(p)) for name, p in outside.items())
        if outside and not has_master_copies(weights, self.context.world_size):
            keys = {name: id(p) for name, p in outside.items()}
            self._stale = {}
            first = _checksums(list(outside.values()))
            self._trial = _Trial(step, self.context.source(), keys, first, [])

    def _without_model(self, optimizer: Optimizer) -> dict[int, Size]:
        """An old model may still be alive, but then none of its parameters has a gradient."""
        models = (list(model.parameters()) for model in self.context.models)
        in_use = {id(p) for own in models if any(p.grad is not None for p in own) for p in own}
        idle = (p for p in parameters_of(optimizer) if p.requires_grad and p.grad is None)
        return {id(p): p.shape for p in idle if id(p) not in in_use}

    def _judge(self, trial: _Trial, found: list[Tensor | None], checksums: list[Tensor]) -> None:
        weights, half = self.run.weights, len(checksums) // 2
        same = list(map(torch.equal, checksums[:half], checksums[half:]))
        stuck = {
            name: p
            for at, (name, p) in enumerate(zip(trial.parameters, found, strict=True))
            if p is not None and id(p) not in weights.held and p.requires_grad
            if same[2 * at] and len(checksums[2 * at])
            # A gradient that never changes is left over from an earlier stage.
            if not (same[2 * at + 1] and len(checksums[2 * at + 1]))
        }
        stale = {key: shape for each in self._stale.values() for key, shape in each.items()}
        if replaced := _replacements(stuck, list(stale.values())):
            self.run.explained.update(stale)
            self.report(
                "optimizer_holds_stale_parameter",
                f"the optimizer holds tensors that the model no longer uses, and not {NAMES}, "
                "which replaced them and will never change",
                "Build the optimizer after replacing, resizing, tying or copying parameters.",
                cause=tuple(replaced),
                step=trial.step,
                parameters=replaced,
                source=trial.source,
                evidence={"stale_shapes": [list(each) for each in stale.values()][:16]},
            )
        by_model: dict[int, dict[str, Tensor]] = {}
        for name in (name for name in stuck if name not in replaced):
            model = id(lineage[-1]) if (lineage := weights.lineage(stuck[name])) else 0
            by_model.setdefault(model, {})[name] = stuck[name]
        for group in by_model.values():
            meant = self._probably_frozen(trial, group)
            self._report(trial, {n: p for n, p in group.items() if n not in meant}, False)
            self._report(trial, {n: p for n, p in group.items() if n in meant}, True)

    def _probably_frozen(self, trial: _Trial, group: dict[str, Tensor]) -> set[str]:
        """Of one model's parameters, those that look left out on purpose."""
        weights, size = self.run.weights, sum(map(size_of, group.values()))
        if not (lineage := weights.lineage(next(iter(group.values())))):
            return set()
        own: list[tuple[str, Tensor]]
        own = [(weights.names.get(id(p), ""), p) for p in lineage[-1].parameters()]
        if self.context.engine:
            own = list(weights.named.items())
        trained = {name: p for name, p in own if id(p) in weights.held and p.requires_grad}
        all_trained = [p for p in weights.held.values() if p.requires_grad]
        tunes_little = bool(trained) and (
            all(_ADAPTER.search(name) or p.dim() < 2 for name, p in trained.items())
        )
        knows_freezing = any(not p.requires_grad for _, p in own)
        if (tunes_little and not knows_freezing) or size >= 3 * sum(map(size_of, all_trained)):
            return set(group)
        if not trained and (
            FIXED_PART.search(type(lineage[-1]).__name__)
            or Counter(p.shape for _, p in own) == Counter(p.shape for p in all_trained)
        ):
            return set(group)
        order = [name for name, _ in own]
        first = min((order.index(name) for name in trained), default=len(order))
        later = set(order[first:])
        tables = (each.weight for each in lineage[-1].modules() if isinstance(each, nn.Embedding))
        trained_table = max((size_of(p) for p in tables if id(p) in weights.held), default=0)
        meant = set()
        for name, p in group.items():
            owner = weights.lineage(p)[0]
            downstream = name in later if trial.downstream is None else id(p) in trial.downstream
            inside = f"{owner_of(name)}.".lstrip(".")
            is_whole = not any(each.startswith(inside) for each in trained)
            # Of several embeddings, a small one such as that of positions is forgotten.
            downstream |= isinstance(owner, nn.Embedding) and size_of(p) < trained_table
            if name not in self.run.once_frozen and (
                (is_whole and not downstream)
                or FIXED_PART.search(name)
                or (not owner.training and (lineage[-1].training or not trained))
            ):
                meant.add(name)
        return meant

    def _report(self, trial: _Trial, group: dict[str, Tensor], meant: bool) -> None:
        if not group:
            return
        advice = "Pass them to the optimizer, or call requires_grad_(False) if they are to stay."
        if meant:
            advice = "If they are to stay fixed, requires_grad_(False) saves their gradients' cost."
        elif not self.run.weights.named.keys() >= group.keys():
            advice = (
                "So that parameters() finds them, keep layers in nn.ModuleList or nn.ModuleDict, "
                "and call to() on the model and not on a parameter."
            )
        elif not self.run.once_frozen.isdisjoint(group):
            advice = "After unfreezing them, pass them to optimizer.add_param_group()."
        self.report(
            "parameter_not_in_optimizer",
            f"gradients are computed for {NAMES}, which no optimizer holds and nothing changes",
            advice,
            cause=tuple(group),
            meant=meant,
            step=trial.step,
            parameters=list(group),
            source=trial.source,
            evidence={
                "elements": sum(map(size_of, group.values())),
                "updates_unchanged": trial.updates,
            },
        )


def has_master_copies(weights: Weights, world_size: int) -> bool:
    """Whether the optimizers train copies or shards, as mixed-precision engines have them do."""
    foreign = (p for key, p in weights.held.items() if key not in weights.names)
    copied = sum(p.numel() for p in foreign if p.grad is not None)
    outside = (p for p in weights.named.values() if p.requires_grad and id(p) not in weights.held)
    return 0 < sum(p.numel() for p in outside) <= 2 * world_size * copied


def _checksums(parameters: list[Tensor | None]) -> list[Tensor]:
    return [checksum_of(each) for p in parameters for each in (p, None if p is None else p.grad)]


def _unregistered(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """What `parameters()` does not find: those in plain lists and dicts, or behind a `to()`."""
    for path, module in weights.modules.values():
        for field, value in vars(module).items():
            if (moved := _moved(value)) is not None and id(moved) not in weights.names:
                yield f"{path}.{field}".lstrip("."), moved
            if type(value) not in (list, tuple, dict) or field.startswith("_") or len(value) > 1024:
                continue
            for key, item in value.items() if type(value) is dict else enumerate(value):
                prefix = f"{path}.{field}.{key}".lstrip(".")
                found = [(prefix, item)] if isinstance(item, nn.Parameter) else []
                if isinstance(item, nn.Module) and item.training:
                    found = list(item.named_parameters(prefix))
                yield from ((name, p) for name, p in found if id(p) not in weights.names)


def _moved(value: object) -> nn.Parameter | None:
    """The parameter of which it is a copy in another dtype or on another device."""
    node = value.grad_fn if type(value) is Tensor else None
    if node is None or stem(node.name()) != "tocopy":
        return None
    leaf = getattr(inputs_of(node)[0], "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) else None


def _replacements(stuck: dict[str, Tensor], stale: list[Size]) -> list[str]:
    """Those that took a stale tensor's place: of its shape, or else resized along one axis."""
    found: set[str] = set()
    for differing in (0, 1):
        for name in reversed(stuck):
            shape = stuck[name].shape
            like = (each for each in stale if len(each) == len(shape))
            old = next((e for e in like if sum(map(int.__ne__, e, shape)) == differing), None)
            if old is not None and name not in found:
                stale.remove(old)
                found.add(name)
    return [name for name in stuck if name in found]
