"""Real plugins, put together in a test, that record what the monitor shows them."""

import dataclasses
import inspect

import torch
from torch import nn

import opwatch
from opwatch.config import PluginEntry, load_config


def monitor_with(plugins, model=None, optimizer=None, config=None, **options):
    """A monitor of the classes in `plugins`, by key, after those that `config` names."""
    settings = load_config(config or {})
    entries = {key: PluginEntry(key, key, cls, None) for key, cls in plugins.items()}
    settings = settings.model_copy(update={"plugins": settings.plugins | entries})
    return opwatch.Monitor(settings, model, optimizer, **options)


def plugin_that(request):
    """A plugin class that only calls `request(context)` at the start."""

    class Requester:
        def __init__(self, config, context):
            request(context)

    return Requester


@dataclasses.dataclass
class SeenOp:
    name: str
    phase: str
    module: str | None
    source: str | None
    forward: str | None
    outputs: list


class Ops:
    def __init__(self, config, context):
        self.seen = []

    @opwatch.hookimpl
    def on_op(self, op):
        forward = op.forward and op.forward.name
        self.seen.append(SeenOp(op.name, op.phase, op.module, op.source, forward, op.outputs))

    def named(self, name, phase=None):
        return [op for op in self.seen if op.name == name and phase in (None, op.phase)]


class Story:
    """Every hook but `on_op`, as a list of short words."""

    def __init__(self, config, context):
        self.context, self.words, self.steps = context, [], []

    @opwatch.hookimpl
    def on_step_begin(self, step):
        self.words.append(f"{'again' if step.replaying else 'begin'} {step.index}")

    @opwatch.hookimpl
    def on_batch(self, batch):
        name = batch.ids[0] if batch.ids else batch.data if type(batch.data) is int else "?"
        self.words.append(f"{'batch' if self.context.training else 'eval'} {name}")

    @opwatch.hookimpl
    def before_update(self, step):
        self.words.append("update")

    @opwatch.hookimpl
    def on_step_end(self, step):
        self.words.append(f"{'skipped' if step.skipped else 'end'} {step.index}")
        self.steps.append([batch.ids and batch.ids[0] for batch in step.batches])

    @property
    def text(self):
        return ", ".join(self.words)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return self.fc(x).tanh()


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def small_run(device="cpu"):
    torch.manual_seed(0)
    model = Net().to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def learn(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def numbered_batches(count, first=0):
    """Each has three samples, whose ids start at ten times its number."""
    return [
        {"id": torch.arange(3) + 10 * number, "x": torch.randn(3, 4)}
        for number in range(first, first + count)
    ]


def line_of(function, text):
    """`file:line` of the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    offset = next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + offset}"
