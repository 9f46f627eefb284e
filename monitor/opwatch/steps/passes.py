"""One forward and backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from opwatch import _torch
from opwatch.batches.arrangement import Arrangement, Evidence
from opwatch.batches.batch import Batch
from opwatch.batches.samples import Sample
from opwatch.bus.calls import Arguments
from opwatch.bus.moves import RowMoves
from opwatch.gpu.readout import Readout
from opwatch.losses.measuring import Measurement, Measurer
from opwatch.losses.samples import SampleLosses
from opwatch.steps.clips import Clip
from opwatch.steps.recording import Recording
from opwatch.tensors.tree import tensors_in

_numbers = itertools.count()


class Loss(NamedTuple):
    """What a `backward()` starts from."""

    roots: Sequence[Tensor]
    #: Those of the call of `torch.autograd.backward`.
    arguments: Arguments
    #: GradScaler's scale, if one is in use, and whether `roots` still include it.
    scale: Tensor | None = None
    scaled: bool = False
    #: It may be made of scaled gradients, as with a gradient penalty.
    follows_scale: bool = False


class Pass:
    """What happens up to and including one `backward()`.

    Its model calls are recorded only while some plugin has `before_update`.
    """

    def __init__(self, before: Pass | None) -> None:
        #: Grows from pass to pass.
        self.number = next(_numbers)
        #: Its `Batch`, or None.
        self.batch: Batch | None = None
        #: The number of samples; until the model is called, that of the pass before.
        self.size: int | None = None if before is None else before.size
        #: A copy of what was given to `backward()`, or its sum if that was no scalar.
        self.loss: Tensor | None = None
        #: GradScaler's scale, if one is in use.
        self.loss_scale: Tensor | None = None
        #: Whether the loss may be made of scaled gradients, as with a gradient penalty.
        self.loss_follows_scale = False
        #: Those of the tensors given to `backward()` that hold one number.
        self.scalar_losses: list[Tensor] = []
        #: Whether the loop zeroed its gradients without applying them.
        self.dropped = False
        #: Whether the loop has looked at a `.grad` since the backward, other than to clip or
        #: unscale. None if its own calls were not followed, as they are where steps may be rerun.
        self.gradients_read: bool | None = None
        #: The calls that clipped gradients between its backward and the next.
        self.clips: list[Clip] = []
        #: The number of outermost model calls so far.
        self.call_count = 0
        self.recording = Recording()
        self._loss_is_scaled = False
        self._readout: Readout | None = None
        self._measurement: Measurement | None = None
        self._evidence = Evidence()
        self._arrangement: Arrangement | None = None
        self._sized_by: int | None = None  # the call that gave `size`, if no batch did
        self._has_trained = False

    @property
    def arguments(self) -> Arguments | None:
        """The first model call's `(args, kwargs)`."""
        return self.recording.calls[0].arguments if self.recording.calls else None

    @property
    def grad_enabled(self) -> bool:
        """Whether any model call had gradients on."""
        return any(call.grad_enabled for call in self.recording.calls)

    @property
    def can_rerun(self) -> bool:
        """Whether the inputs of all its model calls were kept, or can be computed again."""
        calls = self.recording.calls
        is_cut = any(source.is_cut for call in calls for source in call.sources)
        return not (self.recording.released or is_cut) and all(c.has_arguments for c in calls)

    @property
    def fields(self) -> dict[str, Any]:
        """The batch's fields, or else the tensors that the model was called with."""
        if self.batch is not None and self.batch.fields:
            return self.batch.fields
        calls = self.recording.calls[self._sized_by or 0 :]
        args, kwargs = (calls[0].arguments if calls else self.arguments) or ((), {})
        return dict(tensors_in(dict(enumerate(args)) | kwargs))

    def unscaled_loss(self) -> Tensor:
        """`loss` without GradScaler's scale."""
        assert self.loss is not None
        scale = self.loss_scale if self._loss_is_scaled else None
        return self.loss if scale is None else self.loss / scale

    def loss_value(self) -> float | None:
        """The unscaled loss as a float. This waits for the GPU."""
        return None if self._readout is None else float(self._readout.wait().item().real)

    def samples(self) -> list[Sample]:
        """A `Sample` for each of its samples. This and `samples_at` wait for the GPU."""
        return self._arranged().all()

    def samples_at(
        self,
        shape: Sequence[int],
        elements: Sequence[range],
        *,
        field: str | None = None,
        trains: bool = True,
        related: Iterable[Sequence[int]] = (),
    ) -> list[Sample | None] | None:
        """The `Sample` that holds each of `elements`, which are ranges of row-major indices.

        `shape` is that of a tensor of this pass. A range gets None unless it is established to lie
        in one sample, and the result is None if `shape` shows no axis of samples.

        `field` says that the tensor is that field. With `trains=False` it may belong to a call
        without gradients. `related` takes the shapes of tensors computed from it, which may put its
        axes in doubt.
        """
        shapes = list(map(tuple, related))
        return self._arranged().samples_at(tuple(shape), elements, field, trains, shapes)

    def sample_losses(self, exact: bool = False) -> SampleLosses | None:
        """After its backward, if a plugin wants them and the loss shows them.

        It waits for the forward pass, unless `losses_arrived`. With `exact` the names come as from
        `samples()`, which waits for all queued work, and the samples have their texts.
        """
        if self._measurement is None:
            return None
        return self._measurement.read(exact, self.size or 0, self._arranged)

    @property
    def losses_arrived(self) -> bool:
        """Whether `loss_value()` and `sample_losses()` would not wait for the GPU."""
        return self.loss_is_read and (self._measurement is None or self._measurement.ready())

    def _arranged(self) -> Arrangement:
        if self._arrangement is None:
            self._arrangement = Arrangement(self._evidence, self.batch, self.size or 0)
        return self._arrangement

    # The runtime's side

    def work_on(
        self,
        batch: Batch | None,
        arguments: Arguments | None,
        moves: RowMoves,
        module: nn.Module | None = None,
    ) -> None:
        """`module` is called for `batch`, or without `arguments` a backward is."""
        if is_first := not self.call_count or self.batch is not batch:
            size = None if batch is None else batch.size
            self.batch, self.size = batch, size if arguments else size or self.size
            self._evidence, self._has_trained = Evidence(moves.permuted), False
        self._arrangement = None
        if arguments is None:
            return
        call = self._evidence.add_call(module, arguments)
        if call is not None and (batch is None or batch.size is None):
            # The call that trains counts, and not a rollout before it or a target after it.
            rows = call.first.shape[0]
            trains = call.builds_graph and rows > 1
            takes_data = call.first.values is not None or not self._has_trained
            if is_first or self.size is None or (trains and takes_data and rows != self.size):
                self.size, self._sized_by = rows, self.call_count
            self._has_trained |= trains
        self.call_count += 1

    def take_loss(self, loss: Loss) -> None:
        self.loss_scale, self._loss_is_scaled = loss.scale, loss.scaled
        self.loss_follows_scale = loss.follows_scale
        parts = [part for root in loss.roots if (part := _local(root)) is not None]
        if parts:
            self.scalar_losses = [part for part in parts if part.numel() == 1]
            sums = [part.sum() if part.dim() else part.clone() for part in parts]
            self.loss = sum((each.to(sums[0].device) for each in sums[1:]), sums[0])
            self._readout = Readout.of(self.unscaled_loss())

    def measure(self, measurer: Measurer, roots: Sequence[Tensor]) -> None:
        self._measurement = measurer.measure(roots, self._evidence, self.batch)

    def leave_out(
        self, measurer: Measurer, samples: Sequence[Sample], roots: Sequence[Tensor]
    ) -> bool:
        return measurer.leave_out(roots, self._arranged(), samples)

    @property
    def loss_is_read(self) -> bool:
        """Whether `loss_value()` would return at once."""
        return self._readout is None or self._readout.ready()

    def release(self, batch: Batch | None) -> None:
        """Let go of the model's inputs, and keep `batch` in place of the one that it had."""
        self._evidence.shrink(self.batch)
        self._arrangement = None
        self.recording.release_inputs()
        self.batch = batch


def _local(root: Tensor) -> Tensor | None:
    stored = _torch.stored_values(root)
    return None if stored is None else stored.detach()
