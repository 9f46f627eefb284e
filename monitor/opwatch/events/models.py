"""The core's events, for the manual and the tests. Not public, nor used to log."""

from typing import Any, Literal

from pydantic import BaseModel, Field

Phase = Literal["forward", "backward", "optimizer", "input"]


class Common(BaseModel):
    """Every event has these."""

    event: str = Field(description="The event's name.")
    schema_version: Literal[1] = Field(description="New events and new fields do not raise it.")
    run_id: str = Field(description="The same for every rank and attempt of a run folder.")
    attempt: int = Field(description="0 for the folder's first run, and higher for each later one.")
    timestamp: str = Field(description="ISO 8601, in UTC.")
    level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        description="From `warning` up, the event also appears on stderr."
    )
    rank: int = Field(description="The process's global rank; 0 in a single process.")
    step: int = Field(description="The step that the event is about, counted from 0.")
    plugin: str | None = Field(description="The plugin's key in the config, or null for the core.")


class WarningEvent(BaseModel):
    """A Pydantic model with the `level` and `message` of every warning, for subclassing."""

    level: Literal["warning"]
    message: str


class Start(BaseModel):
    """The monitor is entered."""

    event: Literal["start"]
    level: Literal["info"]
    config: dict[str, Any] = Field(description="The config, with every default filled in.")
    script: str | None = Field(description="The script, without its arguments.")
    working_dir: str = Field(description="The working directory.")
    versions: dict[str, str | None] = Field(
        description="Of `opwatch`, `python`, `torch`, `cuda` and `cupy`."
    )
    devices: list[dict[str, Any]] = Field(
        description="As in [`opwatch devices`](cli.md#devices), without free memory."
    )
    devices_error: str = Field("", description="Why the driver did not answer.")
    cuda_visible_devices: str | None = Field(description="The variable `CUDA_VISIBLE_DEVICES`.")
    world_size: int = Field(description="The number of ranks.")
    tf32: dict[str, bool] = Field(description="Whether `matmul` and `cudnn` may round to TF32.")


class Step(BaseModel):
    """A [step](monitor.md#steps) ends."""

    event: Literal["step"]
    level: Literal["info"]
    duration_s: float = Field(description="The step's length in seconds.")
    data_wait_s: float | None = Field(
        description="Seconds spent fetching the step's batches, if that was seen."
    )
    loss: float | None = Field(
        description="The sum of what this rank passed to `backward()`, without GradScaler's scale. "
        "Passes that failed, or whose gradients were cleared before the update, are left out."
    )
    skipped: bool = Field(description="Whether the update was withheld.")
    lr: float | None = Field(
        None, description="The learning rate of the first group of the step's first optimizer."
    )
    grad_norm: float | None = Field(
        None,
        description="The L2 norm of the gradients before PyTorch's functions clipped them, without "
        "GradScaler's scale. Null unless such a call or a plugin measures the whole of it.",
    )


class End(BaseModel):
    """The monitor leaves."""

    event: Literal["end"]
    level: Literal["info"]
    steps: int = Field(description="How many steps have ended in this attempt.")
    error: str | None = Field(
        description="The first line of the exception that ended the run, or `SIGTERM`."
    )
    source: str | None = Field(
        None, description="`file:line` in your code at which that exception or signal came."
    )


class ConfigChanged(BaseModel):
    """The rank takes up a change by [`opwatch set`](live.md#changing-what-is-recorded)."""

    event: Literal["config_changed"]
    level: Literal["info"]
    message: str
    change: str = Field(description="Its name, the same on all ranks.")
    overrides: list[str] = Field(description="What was asked for. Empty if one is taken back.")
    touched: list[str] = Field(description="The keys of the plugins added, changed or removed.")
    plugins: dict[str, Any] = Field(description="All plugins and their options, from `step` on.")


class Nonfinite(BaseModel):
    """A plugin has a finding. `NonFiniteError.finding` has these fields, `step` and `rank`."""

    event: Literal["nonfinite"]
    level: Literal["warning", "error"]
    message: str
    phase: Phase = Field(description="Where in the step the value was born.")
    kind: Literal["nan", "inf"] = Field(description="`inf` is of either sign.")
    op: str | None = Field(
        description="Like `aten.div`. Null for an input, or where the step could not be run again."
    )
    forward_op: str | None = Field(
        description="In backward, the op that was being differentiated. `module` and `source` are "
        "then its."
    )
    module: str | None = Field(
        description="The innermost submodule, or the owner of a bad parameter. Null outside any."
    )
    source: str | None = Field(description="`file:line` in your code.")
    library_source: str | None = Field(
        description="`file:line` in the installed library that your code called."
    )
    cause: str | None = Field(description="The likely cause, in words.")
    tensor: str | None = Field(
        description="The name of the parameter or buffer, or a [selector](selectors.md) such as "
        "`batch:images`."
    )
    dtype: str | None = Field(description="Of the tensor at the birth.")
    shape: list[int] = Field(description="Of that tensor.")
    counts: dict[str, int] = Field(description="Its numbers of `nan`, `posinf` and `neginf`.")
    indices: list[list[int]] = Field(description="Where its first three bad elements are.")
    values: list[float] = Field(description="Those elements.")
    path: list[dict[str, str | None]] = Field(
        description="Up to 12 ops from the birth to the damage, each with `op`, `phase`, `module` "
        "and `source`."
    )
    damage: list[str] = Field(
        description="Up to 20 ruined tensors: `loss`, `output`, or `param_grad:`, `buffer:`, "
        "`param:` or `state:` and a name."
    )
    batch: int | None = Field(description="Which of the step's batches, from 0.")
    samples: list[int | str] = Field(
        description="The samples that went bad first, by `sample_id` or else by row."
    )
    contents: list[str] = Field(description="Their `sample_content`.")
    whole_batch: bool = Field(
        description="The samples could not be narrowed down, so all are listed."
    )
    named_by: Literal["id", "row"] | None = Field(None, description="What `samples` holds.")
    dataset_indices: list[int] = Field(
        [], description="The samples' [indices in the data set](batches.md#naming-a-sample)."
    )
    dataset: str | None = Field(None, description="The data set that those count, in words.")
    spans: list[dict[str, int | str | None]] = Field(
        [],
        description="Up to 8 bad documents or texts, each with `row`, `dataset_index`, the `start` "
        "and `stop` of a packed document's tokens, and the beginning of the decoded `text`.",
    )
    note: str | None = Field(description="Anything else, such as why there is no op.")
    action: Literal["raise", "skip", "warn"] = Field(description="What was done.")
    occurrences: int = Field(description="How often this fault has come.")
    bundle: str | None = Field(description="The folder of its [bundle](nan_check.md#bundles).")


class Problem(BaseModel, extra="allow"):
    """Something finite is wrong with the training. It is `info` if it is probably meant."""

    event: Literal["problem"]
    level: Literal["warning", "info"]
    message: str
    kind: str = Field(description="Like `bad_sample`. Each plugin's page lists its kinds.")
    advice: str = Field(description="What to change.")
    evidence: dict[str, Any] | None = Field(description="The numbers behind it.")
    samples: list[int | str] = Field(description="The samples to blame, worst first.")
    named_by: Literal["id", "index", "row"] | None = Field(
        description="What `samples` holds: each `sample_id`, else each index in the data set, else "
        "each row in the batch."
    )
    parameters: list[str] = Field(description="Every name in full, as `named_parameters()` has it.")
    module: str | None = Field(description="The path of the module that it is about.")
    source: str | None = Field(description="`file:line` in your code.")
    action: Literal["warn", "skip", "raise"] = Field(description="What was done.")


class SelectorUnmatched(WarningEvent):
    """A plugin's [selector](selectors.md) or glob, or a sample key, has matched nothing."""

    event: Literal["selector_unmatched"]
    selector: str = Field(description="The selector or glob.")


class PluginDisabled(WarningEvent):
    """A plugin with `on_error: disable` has [failed](plugins.md#when-a-plugin-fails)."""

    event: Literal["plugin_disabled"]
    level: Literal["warning", "info"] = Field(  # type: ignore[assignment]
        description="`info` if the warning is another rank's, or is `unsupported`."
    )
    hook: str = Field(description="Where it failed.")
    error: str = Field(description="The exception's type and text.")
    traceback: str = Field(description="Its traceback.")


class Unsupported(WarningEvent):
    """The [set-up](limits.md#refused-setups) rules out plugins that have `on_error: disable`."""

    event: Literal["unsupported"]


class UncertainBatch(WarningEvent):
    """It is unclear [which batch is current](batches.md#which-batch-is-current)."""

    event: Literal["uncertain_batch"]


class CompiledValuesMissed(WarningEvent):
    """Plugins miss a module inside [compiled code](selectors.md#compiled-models)."""

    event: Literal["compiled_values_missed"]


class CompiledRunsEagerly(WarningEvent):
    """A plugin first makes [compiled code](selectors.md#compiled-models) run eagerly."""

    event: Literal["compiled_runs_eagerly"]


class SampleLossesStopped(WarningEvent):
    """Measuring [each sample's loss](spike_check.md#each-samples-loss) has failed for good."""

    event: Literal["sample_losses_stopped"]


class RequestIgnored(WarningEvent):
    """A plugin asked to skip a step whose update had been applied."""

    event: Literal["request_ignored"]


class WithheldInVain(WarningEvent):
    """Under [`decide: late`](monitor.md#deciding-late), a harmless update was withheld."""

    event: Literal["withheld_in_vain"]


class StateNotRestored(WarningEvent):
    """A step is [skipped](monitor.md#skips), but some state cannot be put back."""

    event: Literal["state_not_restored"]


class RanksUnwatched(WarningEvent):
    """[Some ranks have no monitor](distributed.md#ranks-without-a-monitor)."""

    event: Literal["ranks_unwatched"]


class OptimizerUnwatched(WarningEvent):
    """Something has replaced an optimizer's `step()`, so that its updates cannot be followed."""

    event: Literal["optimizer_unwatched"]


class StateUnused(WarningEvent):
    """`load_state_dict()` was given the state of a plugin that is absent or lacks that hook."""

    event: Literal["state_unused"]


class StateMissing(WarningEvent):
    """A [trainer](trainers.md) resumes from a checkpoint that lacks a plugin's or rank's state."""

    event: Literal["state_missing"]


class StateNotSaved(WarningEvent):
    """A plugin's state is left out of a [trainer](trainers.md)'s checkpoint, lest it not load."""

    event: Literal["state_not_saved"]


class Sigterm(WarningEvent):
    """The process got [SIGTERM](events.md#the-run-folder)."""

    event: Literal["sigterm"]


class EventsLost(WarningEvent):
    """The disk takes events again, after it has refused some."""

    event: Literal["events_lost"]
    count: int = Field(description="How many were lost.")


class LogRestarted(WarningEvent):
    """The rank's file was deleted or moved. The new one begins with a copy of `start`."""

    event: Literal["log_restarted"]
