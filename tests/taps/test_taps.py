import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.probes import Block, Net, learn, monitor_with, numbered_batches, plugin_that, small_run
from helpers.support import read_events
from opwatch.plugin import Selector


def watching(selectors, model, optimizer=None, when=None):
    seen = []

    def request(context):
        for selector in selectors:
            context.watch(selector, seen.append, when)

    return monitor_with({"probe": plugin_that(request)}, model, optimizer), seen


def test_every_kind_of_selector_fires_in_execution_order():
    model, optimizer = small_run()
    names = [
        *("batch:x", "input:blocks.0", "op:aten.tanh", "module:blocks.0", "op:aten.tanh"),
        *("module:.", "loss", "grad:head", "param_grad:head.bias", "param:head.bias"),
    ]
    monitor, seen = watching(dict.fromkeys(reversed(names)), model, optimizer)
    with monitor:
        for batch in monitor.batches(numbered_batches(1)):
            loss = learn(model, optimizer, batch["x"])
    assert [each.name for each in seen] == names
    assert seen[6].value == loss
    torch.testing.assert_close(seen[7].value, 2 * seen[5].value / 3)


def test_parts_of_a_structured_value_are_named_and_picked():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return {"loss": x.sum(), "logits": x}

    model = Pair()
    monitor, seen = watching(["module:.", "module:.#1", "module:.#loss"], model)
    with monitor:
        model(torch.ones(2))
    assert [(each.name, each.value.dim()) for each in seen] == [
        ("module:.#loss", 0),
        ("module:.#logits", 1),
        ("module:.#1", 1),
        ("module:.#loss", 0),
    ]
    monitor, _ = watching(["module:.#logit"], model)
    with pytest.raises(opwatch.ConfigError, match="it has loss, logits"), monitor:
        model(torch.ones(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_call_keeps_its_number_and_is_watched_once(device, reentrant):
    block, changed, seen = Block().to(device), [], []

    def change(selected):
        changed.append((selected.call, selected.recomputed))
        return selected.value * (selected.call + 2)

    def request(context):
        context.transform("input:fc", change)
        context.watch("module:fc", seen.append)
        context.watch("grad:fc", seen.append)

    def twice(x):
        return block(block(x))

    x = torch.randn(3, 4, device=device, requires_grad=True)
    expected = torch.autograd.grad(block(block(block(block(x * 2) * 3) * 4) * 5).sum(), x)[0]
    with monitor_with({"probe": plugin_that(request)}, block):
        half = checkpoint(twice, x, use_reentrant=reentrant)
        checkpoint(twice, half, use_reentrant=reentrant).sum().backward()
    assert [call for call, again in changed if again] == [2, 3, 0, 1]
    assert [each.call for each in seen] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert torch.equal(x.grad, expected)


def test_a_transformed_parameter_is_replaced_only_inside_forward():
    model = nn.MultiheadAttention(4, 1)  # reads out_proj.weight without calling out_proj
    x = torch.randn(3, 4)
    zeroed = plugin_that(lambda c: c.transform("param:out_proj.weight", lambda s: s.value * 0))
    with monitor_with({"probe": zeroed}, model):
        output, _ = model(x, x, x)
        assert isinstance(model.out_proj.weight, nn.Parameter)
    assert not output.any()


def test_modules_are_patched_only_while_a_parameter_transform_is_due():
    (model, optimizer), original, patched = small_run(), nn.Module.__getattr__, []
    due = plugin_that(lambda c: c.transform("param:*", lambda s: s.value, lambda step: step != 2))
    with monitor_with({"probe": due}, model, optimizer):
        for _ in range(4):
            patched.append(nn.Module.__getattr__ is not original)
            learn(model, optimizer, torch.randn(3, 4))
    assert patched == [True, True, False, True] and nn.Module.__getattr__ is original


def test_a_compiled_model_gives_its_modules_when_due_and_stays_compiled():
    (model, optimizer), runs = small_run(), []

    def backend(graph, inputs):
        return lambda *args: runs.append(len(seen)) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    monitor, seen = watching(["module:head"], compiled, optimizer, when=lambda step: step == 1)
    with monitor:
        for _ in range(3):
            learn(compiled, optimizer, torch.randn(3, 4))
    assert ([each.name for each in seen], runs) == (["module:head"], [0, 1])
    assert len(read_events(monitor.run_dir, "compiled_runs_eagerly")) == 1


def test_a_selector_that_matches_nothing_is_told_of():
    model, optimizer = small_run()
    monitor, _ = watching(["module:haed"], model)
    with pytest.raises(opwatch.ConfigError, match="the nearest is 'module:head'"), monitor:
        pass
    monitor, _ = watching(["module:haed"], None)
    with monitor:
        for _ in range(2):
            learn(model, optimizer, torch.randn(3, 4))
    (event,) = read_events(monitor.run_dir, "selector_unmatched")
    assert (event["plugin"], event["selector"]) == ("probe", "module:haed")


def test_paths_leave_wrappers_out():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Net()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    monitor, seen = watching(["module:blocks.?", "module:*.fc"], model)
    with monitor:
        model(torch.randn(3, 4)).sum().backward()
    paths = ["blocks.0.fc", "blocks.0", "blocks.1.fc", "blocks.1"]
    assert [each.name for each in seen] == [f"module:{path}" for path in paths]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("head", "needs a kind"),
        ("modul:head", "did you mean 'module'"),
        ("param:", "names nothing"),
        ("loss:x", "takes nothing"),
        ("param:w#0", "`#` picks from"),
    ],
)
def test_a_bad_selector_says_why(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        Selector.parse(text)


@pytest.mark.parametrize(
    "lazy", [lambda: nn.LazyLinear(3), lambda: nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d]
)
def test_a_lazy_module_initializes_its_own_parameters_and_not_their_replacements(lazy):
    def first_call(plugins):
        torch.manual_seed(0)
        model = nn.Sequential(lazy())
        with monitor_with(plugins, model):
            output = model(torch.arange(16.0).view(2, 2, 4))
        return model[0].weight, output

    doubles = plugin_that(lambda context: context.transform("param:*", lambda s: 2 * s.value))
    (plain, once), (weight, twice) = first_call({}), first_call({"probe": doubles})
    assert torch.equal(weight, plain)
    assert torch.allclose(twice, 2 * once)
