"""What a plugin may import, besides `opwatch`'s own names. Each loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opwatch._torch import dispatch_modes as dispatch_modes
    from opwatch._torch import process_groups as process_groups
    from opwatch._torch import raw_stream as raw_stream
    from opwatch._torch import tensor_hooks as tensor_hooks
    from opwatch._torch import tensor_version as tensor_version
    from opwatch.batches.batch import Batch as Batch
    from opwatch.batches.batch import Layout as Layout
    from opwatch.batches.rows import Rows as Rows
    from opwatch.batches.samples import Sample as Sample
    from opwatch.bundle.writer import OpCall as OpCall
    from opwatch.bundle.writer import save_bundle as save_bundle
    from opwatch.bus.listener import OpListener as OpListener
    from opwatch.bus.op import Op as Op
    from opwatch.bus.op import Place as Place
    from opwatch.events.models import WarningEvent as WarningEvent
    from opwatch.files.parquet_parts import ParquetParts as ParquetParts
    from opwatch.files.spool import Quota as Quota
    from opwatch.files.spool import Spool as Spool
    from opwatch.finding import Finding as Finding
    from opwatch.gpu.facts import resident_blocks as resident_blocks
    from opwatch.gpu.kernel import Kernel as Kernel
    from opwatch.gpu.readout import Readout as Readout
    from opwatch.gpu.readout import ReadoutQueue as ReadoutQueue
    from opwatch.gpu.schedule import Schedule as Schedule
    from opwatch.gpu.slots import Slots as Slots
    from opwatch.gpu.structs import cuda_struct as cuda_struct
    from opwatch.hosting.context import Context as Context
    from opwatch.hosting.relay import Relay as Relay
    from opwatch.losses.baseline import Baseline as Baseline
    from opwatch.losses.samples import SampleLosses as SampleLosses
    from opwatch.recovery.trial import ModelCall as ModelCall
    from opwatch.scan.alarm import Alarm as Alarm
    from opwatch.scan.norms import GradientNorms as GradientNorms
    from opwatch.scan.scanner import Scanner as Scanner
    from opwatch.scan.scanner import ScanResults as ScanResults
    from opwatch.scan.tally import Tally as Tally
    from opwatch.steps.clips import Clip as Clip
    from opwatch.steps.clips import TotalNorm as TotalNorm
    from opwatch.steps.passes import Pass as Pass
    from opwatch.steps.step import Step as Step
    from opwatch.taps.checkpoints import CheckpointLog as CheckpointLog
    from opwatch.taps.graph_function import GraphFunction as GraphFunction
    from opwatch.taps.selected import Selected as Selected
    from opwatch.taps.selector import Selector as Selector
    from opwatch.tensors.containers import is_keyed_jagged as is_keyed_jagged
    from opwatch.tensors.graph import LossGraph as LossGraph
    from opwatch.tensors.plain import plain_tensor as plain_tensor
    from opwatch.tensors.strides import merged_axes as merged_axes
    from opwatch.tensors.tree import map_tensors as map_tensors
    from opwatch.tensors.tree import tensors_in as tensors_in

_HOMES = {
    "Alarm": "scan.alarm",
    "Baseline": "losses.baseline",
    "Batch": "batches.batch",
    "CheckpointLog": "taps.checkpoints",
    "Clip": "steps.clips",
    "Context": "hosting.context",
    "Finding": "finding",
    "GradientNorms": "scan.norms",
    "GraphFunction": "taps.graph_function",
    "Kernel": "gpu.kernel",
    "Layout": "batches.batch",
    "LossGraph": "tensors.graph",
    "ModelCall": "recovery.trial",
    "Op": "bus.op",
    "OpCall": "bundle.writer",
    "OpListener": "bus.listener",
    "ParquetParts": "files.parquet_parts",
    "Pass": "steps.passes",
    "Place": "bus.op",
    "Quota": "files.spool",
    "Readout": "gpu.readout",
    "ReadoutQueue": "gpu.readout",
    "Relay": "hosting.relay",
    "Rows": "batches.rows",
    "Sample": "batches.samples",
    "SampleLosses": "losses.samples",
    "ScanResults": "scan.scanner",
    "Scanner": "scan.scanner",
    "Schedule": "gpu.schedule",
    "Selected": "taps.selected",
    "Selector": "taps.selector",
    "Slots": "gpu.slots",
    "Spool": "files.spool",
    "Step": "steps.step",
    "Tally": "scan.tally",
    "TotalNorm": "steps.clips",
    "WarningEvent": "events.models",
    "cuda_struct": "gpu.structs",
    "dispatch_modes": "_torch",
    "is_keyed_jagged": "tensors.containers",
    "map_tensors": "tensors.tree",
    "merged_axes": "tensors.strides",
    "plain_tensor": "tensors.plain",
    "process_groups": "_torch",
    "raw_stream": "_torch",
    "resident_blocks": "gpu.facts",
    "save_bundle": "bundle.writer",
    "tensor_hooks": "_torch",
    "tensor_version": "_torch",
    "tensors_in": "tensors.tree",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opwatch.plugin' has no attribute {name!r}")
    return getattr(import_module(f"opwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
