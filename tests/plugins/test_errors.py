"""A plugin's exception, with on_error: raise and disable."""

import pickle
import sys
import traceback
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.probes import Net, Ops, Story, learn, numbered_batches, small_run
from helpers.support import read_events
from opwatch import ConfigError, OpwatchError, PluginError, _torch, hookimpl
from opwatch.hosting.registry import HOOKS

WATCH, TRANSFORM = "the watch of module:head", "the transform of module:blocks.0"
#: Each place in which a plugin's code runs, with the step in which the tests make it fail.
PLACES = {
    **dict.fromkeys([*HOOKS, WATCH, TRANSFORM, "when"], 1),
    **dict.fromkeys(["__init__", "on_start", "load_state_dict"], 0),
    "on_close": 3,
}
del PLACES["stats_for_loggers"]  # it needs a trainer, so test_hugging_face.py makes it fail
del PLACES["on_exception"]  # it needs the loop to fail


def failing_in(place, error=None):
    class Everywhere:
        visits = []  # noqa: RUF012

        def __init__(self, config, context):
            self.context = context
            context.watch("module:head", lambda selected: self.visit(WATCH))
            context.transform("module:blocks.0", lambda s: self.visit(TRANSFORM) or s.value)
            context.want_ops(lambda index: self.visit("when") or True)
            self.visit("__init__")

        def visit(self, here):
            self.visits.append(here)
            if here == place and self.context.step >= PLACES[place]:
                self.visits.append("failure")
                raise error or KeyError("oops")

        @hookimpl
        def wrap_batches(self, batches):
            for batch in batches:
                self.visit("wrap_batches")
                yield batch

        @hookimpl
        def state_dict(self):
            return self.visit("state_dict") or {}

    for hook in HOOKS.keys() - vars(Everywhere).keys():
        setattr(Everywhere, hook, hookimpl(lambda self, hook=hook: self.visit(hook)))
    return Everywhere


def optional(plugin_class):
    return {"use": plugin_class, "on_error": "disable"}


def train(plugins, after_step=lambda: None, saves=False):
    model, optimizer = small_run()
    batches = numbered_batches(3)
    config = {"run_dir": "run", "sample_id": "id", "plugins": plugins}
    monitor = opwatch.Monitor(config, model, optimizer)
    monitor.load_state_dict({"version": 1, "step": 0, "plugins": {"mine": {}}})
    with monitor:
        for batch in monitor.batches(batches):
            learn(model, optimizer, batch["x"])
            after_step()
            with torch.no_grad():
                model.eval()(batch["x"])
            model.train()
            if saves:
                monitor.state_dict()
    return monitor, torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize("place", PLACES)
def test_an_exception_names_the_plugin_the_hook_and_the_step(place):
    with pytest.raises(PluginError) as caught:
        train({"mine": {"use": failing_in(place)}}, saves=place == "on_checkpoint")
    error, step = caught.value, PLACES[place]
    assert str(error) == f"the plugin 'mine' failed in {place} at step {step}: KeyError: 'oops'"
    assert (error.plugin, error.hook, error.step) == ("mine", place, step)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "visit"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert not _torch.dispatch_modes()


@pytest.mark.parametrize("place", PLACES)
def test_training_goes_on_without_a_disabled_plugin(place):
    plugin, modes = failing_in(place), []
    monitor, weights = train(
        {"mine": optional(plugin), "story": {"use": Story}},
        lambda: modes.append(bool(_torch.dispatch_modes())),
        saves=place == "on_checkpoint",
    )
    [event] = [e for e in read_events("run") if e["level"] != "info"]
    assert (event["event"], event["plugin"]) == ("plugin_disabled", "mine")
    assert (event["hook"], event["step"]) == (place, PLACES[place])
    assert event["error"] == "KeyError: 'oops'"
    assert "in visit\n" in event["traceback"]
    afterwards = plugin.visits[plugin.visits.index("failure") + 1 :]
    assert afterwards == ([] if place in ("__init__", "on_close") else ["on_close"])
    assert modes[1:] == [place == "on_close"] * 2
    assert "mine" not in monitor.state_dict()["plugins"]

    unharmed, expected = train({"story": {"use": Story}})
    assert monitor.plugin("story").words == unharmed.plugin("story").words
    assert torch.equal(weights, expected)


def test_a_plugin_that_was_never_made_cannot_be_had():
    monitor, _ = train({"mine": optional(failing_in("__init__"))})
    with pytest.raises(PluginError, match="failed in __init__"):
        monitor.plugin("mine")


def test_another_plugin_misses_no_op():
    def ops(**first):
        monitor, _ = train({**first, "ops": {"use": Ops}})
        return [op.name for op in monitor.plugin("ops").seen]

    class Brittle:
        def __init__(self, config, context): ...

        @hookimpl
        def on_op(self, op):
            assert op.phase == "forward"

    assert ops(brittle=optional(Brittle)) == ops()
    assert read_events("run", "plugin_disabled")[0]["error"].startswith("AssertionError")


def test_the_guard_adds_no_call_to_an_op():
    class Callers:
        def __init__(self, config, context):
            self.names = set()

        @hookimpl
        def on_op(self, op):
            self.names.add(sys._getframe(1).f_code.co_name)

    monitor, _ = train({"mine": optional(Callers)})
    assert monitor.plugin("mine").names == {"__torch_dispatch__"}


def test_a_disabled_plugin_is_closed_with_its_failure_when_the_step_ends():
    class Closing(failing_in(WATCH)):
        @hookimpl
        def on_close(self, error):
            self.closed = self.context.step, error.hook
            raise error

    monitor, _ = train({"mine": optional(Closing)})
    assert monitor.plugin("mine").closed == (1, WATCH)
    assert len(read_events("run", "plugin_disabled")) == 1


def out_of_memory():
    try:
        torch.empty(1 << 60, dtype=torch.uint8)
    except RuntimeError as error:
        return error


@pytest.mark.parametrize("place", ["on_op", "on_step_end", "wrap_batches", TRANSFORM])
@pytest.mark.parametrize("on_error", ["raise", "disable"])
def test_errors_that_a_loop_knows_by_type_stay_what_they_are(place, on_error):
    noted = [torch.OutOfMemoryError("CUDA"), MemoryError(), out_of_memory(), ConfigError("wrong")]
    noted += [OpwatchError("no disk")] if on_error == "raise" else []
    for error in [*noted, KeyboardInterrupt(), SystemExit(1)]:
        with pytest.raises(type(error)) as caught:
            train({"mine": {"use": failing_in(place, error), "on_error": on_error}})
        assert caught.value is error
    for error in noted:
        assert error.__notes__ == [f"raised by the plugin 'mine' in {place} at step 1"]
    assert not read_events("run", "plugin_disabled")


def test_a_plugin_that_gives_up_on_purpose_is_disabled():
    train({"mine": optional(failing_in(WATCH, OpwatchError("no disk")))})
    assert read_events("run", "plugin_disabled")[0]["error"] == "OpwatchError: no disk"


@pytest.mark.parametrize("mode", ["every_op", "replay"])
def test_a_finding_stops_the_run_even_with_disable(mode):
    class DiesInReplay:
        def __init__(self, config, context): ...

        @hookimpl
        def on_step_begin(self, step):
            assert not step.replaying

    model, optimizer = small_run()
    plugins = {"nan_check": {"mode": mode, "on_error": "disable"}, "mine": optional(DiesInReplay)}
    monitor = opwatch.Monitor({"plugins": plugins}, model, optimizer)
    with pytest.raises(opwatch.NonFiniteError), monitor:
        for x in monitor.batches([torch.ones(2, 4), -torch.ones(2, 4)]):
            optimizer.zero_grad()
            model(x.sqrt()).sum().backward()
            optimizer.step()
    disabled = [event["plugin"] for event in read_events(monitor.run_dir, "plugin_disabled")]
    assert disabled == (["mine"] if mode == "replay" else [])


@pytest.mark.parametrize("method", ["check", "replay"])
def test_a_steps_callbacks_are_guarded(method, device):
    class Deciding:
        def __init__(self, config, context): ...

        @hookimpl
        def before_update(self, step):
            if method == "check":  # on a GPU it is decided after the hook has returned
                step.check(torch.ones((), device=device), lambda is_set: 1 / 0)
            else:
                assert step.replay(otherwise=lambda: 1 / 0)

    def one_step(plugin):
        model = Net().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with opwatch.Monitor({"plugins": {"mine": plugin}}, model, optimizer) as monitor:
            batches = monitor.batches(torch.ones(2, 3, 4, device=device))
            learn(model, optimizer, next(batches))
        return read_events(monitor.run_dir, "plugin_disabled")

    with pytest.raises(PluginError, match="at step 0: ZeroDivisionError") as caught:
        one_step({"use": Deciding})
    [event] = one_step(optional(Deciding))
    assert caught.value.hook == event["hook"] == f"the callback of step.{method}()"


def wrapping(function):
    class Wrapper:
        def __init__(self, config, context): ...

        @hookimpl
        def wrap_batches(self, batches):
            return function(batches)

    return Wrapper


def peeks(batches):
    next(batches), next(batches)
    raise KeyError


def reverses_threes(batches):
    while group := list(islice(batches, 3)):
        while group:
            assert group[-1].data != 4
            yield group.pop()


def maps_one_behind(batches):
    held = next(batches)
    for batch in batches:
        assert batch.data != 3
        yield held.with_data(held.data + 10)
        held = batch


def drops_odd_ones(batches):
    for batch in batches:
        assert batch.data != 5
        if batch.data % 2 == 0:
            yield batch


def forgets_the_batch(batches):
    return (batch.data for batch in batches)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (peeks, [0, 1, 2, 3, 4, 5, 6]),
        (reverses_threes, [2, 1, 0, 5, 3, 4, 6]),
        (maps_one_behind, [10, 11, 2, 3, 4, 5, 6]),
        (drops_odd_ones, [0, 2, 4, 5, 6]),
        (forgets_the_batch, [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_no_batch_is_lost_or_repeated(function, expected):
    with opwatch.Monitor({"plugins": {"mine": optional(wrapping(function))}}) as monitor:
        assert list(monitor.batches(range(7))) == expected
        assert list(monitor.batches(range(7))) == list(range(7))
    assert len(read_events(monitor.run_dir, "plugin_disabled")) == 1


@pytest.mark.parametrize("on_error", ["raise", "disable"])
def test_a_loaders_error_is_not_the_plugins(on_error):
    plugin = {"use": wrapping(drops_odd_ones), "on_error": on_error}
    monitor = opwatch.Monitor({"plugins": {"a": plugin, "b": plugin}})
    with pytest.raises(ZeroDivisionError), monitor:
        list(monitor.batches(2 // n for n in (1, 0)))
    assert not read_events(monitor.run_dir, "plugin_disabled")


class Checkpointed(Net):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpoint_recomputes_the_transform_that_it_computed(fails):
    class Squares:
        def __init__(self, config, context):
            context.transform("module:blocks.*.fc", lambda selected: selected.value.square())
            context.transform("module:blocks.?", lambda selected: selected.value.sin())
            context.watch("module:head", lambda selected: 1 / (not fails))

    def gradient(model):
        with opwatch.Monitor({"plugins": {"mine": optional(Squares)}}, model) as monitor:
            model(torch.ones(2, 4)).sum().backward()
        assert len(read_events(monitor.run_dir, "plugin_disabled")) == fails
        return model.blocks[0].fc.weight.grad

    plain, checkpointed = Net(), Checkpointed()
    checkpointed.load_state_dict(plain.state_dict())
    assert torch.equal(gradient(plain), gradient(checkpointed))


def one_rank_fails(rank, world):
    def collective(act):
        class Collective:
            def __init__(self, config, context):
                self.context = context

            @hookimpl
            def before_update(self, step):
                act(self.context, step)

        return Collective

    def outcome(plugin):
        model, optimizer = small_run()
        model = nn.parallel.DistributedDataParallel(model)
        try:
            with opwatch.Monitor({"plugins": {"mine": plugin}}, model, optimizer) as monitor:
                for x in monitor.batches(torch.full((3, 2, 4), float(rank)), training=True):
                    learn(model, optimizer, x)
        except ConfigError as error:
            return str(error)
        torch.distributed.barrier()
        disabled = read_events(monitor.run_dir, "plugin_disabled")
        return [event["rank"] for event in disabled], model.module.head.weight.tolist()

    return [
        outcome(optional(collective(lambda context, step: 1 / rank))),
        outcome(optional(collective(lambda context, step: context.process_group()))),
        outcome({"use": "balance", "on_error": "disable"}),
    ]


def test_ranks_go_on_or_refuse_together():
    first, second = run_ranks(2, one_rank_fails)
    assert first == second
    assert first[0][0] == [0]
    for refusal in first[1:]:
        assert refusal.startswith("mine: on_error: disable cannot work on several ranks")


def test_state_that_a_plugin_cannot_take_back_says_why():
    class OnlySaves:
        def __init__(self, config, context): ...
        @opwatch.hookimpl
        def state_dict(self):
            return {"seen": 1}

    with opwatch.Monitor({"run_dir": "run", "plugins": {"mine": {"use": OnlySaves}}}) as monitor:
        monitor.load_state_dict(monitor.state_dict())
    [warning] = read_events("run", "state_unused")
    assert warning["message"].endswith("'mine' is unused: it has no load_state_dict hook")


def test_a_failure_in_on_exception_leaves_the_loops_own_error():
    class Fails:
        def __init__(self, config, context):
            pass

        @hookimpl
        def on_exception(self):
            raise KeyError("oops")

    with pytest.raises(ZeroDivisionError, match="'mine' failed in on_exception"):
        train({"mine": {"use": Fails}}, after_step=lambda: 1 / 0)
