"""A request takes effect or gets a warning, and the monitor shares the process politely."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.probes import Story, learn, monitor_with, numbered_batches, plugin_that, small_run
from helpers.support import read_events


def plugin(request=lambda context: None, **hooks):
    members = {name: opwatch.hookimpl(hook) for name, hook in hooks.items()}
    return type("Plugin", (plugin_that(request),), members)


def run(plugins, count=2):
    model, optimizer = small_run()
    with monitor_with(plugins, model, optimizer) as monitor:
        for batch in monitor.batches(numbered_batches(count)):
            learn(model, optimizer, batch["x"])
    changed = not torch.equal(model.head.weight, small_run()[0].head.weight)
    return monitor, changed, [event["skipped"] for event in read_events(monitor.run_dir, "step")]


def test_a_skip_after_the_update_gets_a_warning_and_is_not_believed():
    seen = []
    late = plugin(on_step_end=lambda self, step: seen.append(step.skip() or step.skipped))
    monitor, changed, skipped = run({"late": late})
    assert changed and seen == skipped == [False, False]
    [warning] = read_events(monitor.run_dir, "request_ignored")
    assert warning["message"].startswith("late called step.skip()")


def test_a_skip_before_the_update_takes_effect_and_says_what_it_cannot_put_back():
    monitor, changed, skipped = run({"early": plugin(on_step_begin=lambda self, step: step.skip())})
    assert not changed and skipped == [True, True]
    assert len(read_events(monitor.run_dir, "state_not_restored")) == 1


def test_standing_requests_that_come_late_hold_from_the_next_step():
    contexts, watched, with_ops = [], [], set()

    def ask(self, step):
        if step.index == 1:
            contexts[0].watch("loss", lambda selected: watched.append(contexts[0].step))
            contexts[0].want_ops(lambda index: index == 3)

    late = plugin(
        contexts.append, on_step_begin=ask, on_op=lambda self, op: with_ops.add(contexts[0].step)
    )
    run({"late": late}, count=5)
    assert (watched, with_ops) == ([2, 3, 4], {0, 1, 3})


@pytest.mark.parametrize("rolled_back", [True, False])
def test_a_plugin_can_keep_its_state_through_a_skip(rolled_back):
    def count_and_skip(self, step):
        self.count = getattr(self, "count", 0) + 1
        step.skip()

    counter = plugin(
        lambda context: context.want_rollback(rolled_back),
        before_update=count_and_skip,
        state_dict=lambda self: {"count": getattr(self, "count", 0)},
        load_state_dict=lambda self, state: vars(self).update(state),
    )
    monitor, *_ = run({"counter": counter})
    assert monitor.state_dict()["plugins"]["counter"] == {"count": 0 if rolled_back else 2}


def test_tryfirst_and_trylast_come_before_the_order_of_the_config():
    order = []

    def named(name, **marks):
        hook = opwatch.hookimpl(**marks)(lambda self: order.append(name))
        return type("Plugin", (plugin_that(bool),), {"on_start": hook})

    run({"a": named("a", trylast=True), "b": named("b"), "c": named("c", tryfirst=True)})
    assert order == ["c", "b", "a"]


def test_a_loss_that_the_loop_changes_after_backward_stays_as_it_was_given():
    (model, optimizer), seen = small_run(), []
    reader = plugin(before_update=lambda self, step: seen.append(step.losses[0].item()))
    with monitor_with({"reader": reader}, model, optimizer):
        (loss := model(torch.randn(3, 4)).square().mean()).backward()
        given = loss.item()
        loss *= 4
        optimizer.step()
    assert seen == [given]


def two_checks(rank, world):
    answers, collectives, all_reduce = [], [], dist.all_reduce

    def checker(name, raised_on):
        def before_update(self, step):
            flag = (step.index, rank) == raised_on
            step.check(flag, lambda raised: answers.append(name) or step.skip() if raised else None)

        return plugin(before_update=before_update)

    model = nn.parallel.DistributedDataParallel(small_run()[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    dist.all_reduce = lambda *args: collectives.append(None) or all_reduce(*args)
    config = {"plugins": {"nan_check": {"mode": "replay"}}}
    with monitor_with({"a": checker("a", (1, 0)), "b": checker("b", (2, 1))}, config=config):
        for batch in numbered_batches(4):
            learn(model, optimizer, batch["x"])
    return answers, len(collectives)


def test_the_ranks_agree_on_all_plugins_flags_in_one_collective():
    assert run_ranks(2, two_checks) == [(["a", "b"], 4)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("skips", [False, True])
def test_two_flags_on_the_device_hold_one_fused_update_back(skips):
    def checker(raised_in):
        def before_update(self, step):
            flag = torch.full((), float(step.index == raised_in), device="cuda")
            step.check(flag, lambda raised: step.skip() if raised and skips else None)

        return plugin(before_update=before_update)

    def train(items):
        model = small_run("cuda")[0]
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for x in items:
            learn(model, optimizer, x)
        return model.state_dict()

    items = torch.randn(5, 3, 4, device="cuda")
    expected = train(items[[0, 1, 4]] if skips else items)
    with monitor_with({"a": checker(2), "b": checker(3)}):
        torch.testing.assert_close(train(items), expected, rtol=0, atol=0)


def test_state_dict_on_another_thread_is_never_torn_and_blinds_nothing():
    watched, done, states = [], threading.Event(), []

    class Pair:
        def __init__(self, config, context):
            self.pair = [0, 0]
            context.watch("module:.", self.count)

        def count(self, selected):
            self.pair[0] += 1
            done.wait(0.001)
            self.pair[1] += 1
            watched.append(selected.call)

        @opwatch.hookimpl
        def state_dict(self):
            return {"pair": self.pair}

    def save():
        while not done.wait(0.0002):
            states.append(monitor.state_dict()["plugins"]["pair"]["pair"])

    model, optimizer = small_run()
    with monitor_with({"pair": Pair}, model, optimizer) as monitor:
        (saver := threading.Thread(target=save)).start()
        for batch in monitor.batches(numbered_batches(50)):
            learn(model, optimizer, batch["x"])
            done.wait(0.001)
        done.set()
        saver.join()
    assert watched == [0] * 50
    assert states and all(first == second for first, second in states)


def test_a_loaders_own_thread_may_call_state_dict_while_the_loop_waits_for_it():
    def loader():
        for batch in numbered_batches(2):
            (saver := threading.Thread(target=monitor.state_dict, daemon=True)).start()
            saver.join(20)
            assert not saver.is_alive()
            yield batch

    with monitor_with({"story": Story}) as monitor:
        assert len(list(monitor.batches(loader()))) == 2


def test_watching_loaders_twice_keeps_ids():
    model, optimizer = small_run()
    loader = torch.utils.data.DataLoader(numbered_batches(2), batch_size=None)
    with monitor_with({"story": Story}, model, optimizer, {"sample_id": "id"}) as monitor:
        monitor.watch_loaders()
        monitor.watch_loaders()
        for batch in loader:
            learn(model, optimizer, batch["x"])
    assert monitor.plugin("story").steps == [[0], [10]]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.autograd, "backward"), (nn.Module, "__call__"), (nn.Module, "__getattr__")],
)
def test_leaving_keeps_a_patch_that_was_made_over_ours(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, vars(owner)[name])
    (model, optimizer), twin, calls = small_run(), small_run(), []
    doubler = plugin(lambda context: context.transform("param:*", lambda each: each.value * 2))
    with monitor_with({"doubler": doubler, "story": Story}, model, optimizer) as monitor:
        ours = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: calls.append(None) or ours(*args, **kwargs))
    x = torch.randn(3, 4)
    loss = learn(model, optimizer, x)
    assert calls and not monitor.plugin("story").words
    monkeypatch.undo()
    assert loss == learn(*twin, x)


@pytest.mark.parametrize("how", ["set inside", "block around", "block across the end"])
def test_leaving_keeps_the_scripts_compile_stance(how):
    def stance():
        return torch._dynamo.eval_frame._stance.stance

    monitor = opwatch.Monitor({"plugins": {"nan_check": None}})
    with torch.compiler.set_stance("eager_on_recompile" if how == "block around" else "default"):
        with monitor:
            assert stance() == "force_eager"
            if how != "block around":
                theirs = torch.compiler.set_stance("eager_on_recompile")
        assert stance() == "eager_on_recompile"
        if how == "block across the end":
            theirs.__exit__(None, None, None)
            assert stance() == "default"


def test_a_part_that_goes_missing_under_way_is_a_warning():
    class Changing(nn.Linear):
        def forward(self, x):
            return {"y" if len(x) == 3 else "z": super().forward(x)}

    model, seen = Changing(4, 1), []
    watcher = plugin(lambda context: context.watch("module:.#y", seen.append))
    with monitor_with({"watcher": watcher}, model) as monitor:
        for x in monitor.batches([torch.ones(rows, 4) for rows in (3, 2, 2, 3)]):
            sum(model(x).values()).sum().backward()
    [warning] = read_events(monitor.run_dir, "selector_unmatched")
    assert len(seen) == 2 and "has no #y; it has z" in warning["message"]
