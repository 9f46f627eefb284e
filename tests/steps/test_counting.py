"""Steps are counted right, whenever optimizers step, appear or fail."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import opwatch
from helpers.checking import checked, logged, same_state
from helpers.probes import Net, Story, learn, monitor_with, numbered_batches, small_run
from helpers.support import read_events


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def steps(monitor, field="loss"):
    return [event[field] for event in read_events(monitor.run_dir, "step")]


def data(monitor, count, through_batches):
    items = list(torch.randn(count, 3, 4))
    return monitor.batches(items) if through_batches else items


with_and_without_batches = pytest.mark.parametrize("through_batches", [False, True])


@with_and_without_batches
@pytest.mark.parametrize(("period", "first"), [(2, 0), (2, 1), (3, 2), (100, 99)])
def test_an_optimizer_that_steps_now_and_then(period, first, through_batches):
    critic, actor, expected = nn.Linear(4, 1), nn.Linear(4, 4), []
    for_critic, for_actor = sgd(critic), sgd(actor)
    policy = (lambda x: critic(actor(x))) if period == 2 else actor
    with checked(mode="replay", action="skip") as monitor:
        for at, x in enumerate(data(monitor, 2 * period + 2, through_batches)):
            expected.append(learn(critic, for_critic, x).item())
            if at % period == first:
                expected[-1] += learn(policy, for_actor, x).item()
    assert steps(monitor) == pytest.approx(expected)


def test_once_an_optimizer_has_sat_a_step_out_the_next_forward_begins_the_next_step():
    critic, actor, seen = nn.Linear(4, 1), nn.Linear(4, 4), []
    for_critic, for_actor = sgd(critic), sgd(actor)
    monitor = monitor_with({"story": Story}, [critic, actor], [for_critic, for_actor])
    critic.register_forward_hook(lambda *_: seen.append(monitor.plugin("story").context.step))
    with monitor:
        for at in range(8):
            learn(critic, for_critic, torch.randn(3, 4))
            if at % 3 == 2:
                learn(actor, for_actor, torch.randn(3, 4))
    assert seen[2:] == list(range(2, 8))


@pytest.mark.parametrize("bad", [0, 1, 2, 3])
def test_a_skip_in_a_loop_with_a_generator_that_trains_now_and_then(bad):
    def train(models, items):
        critic, generator = models
        for_critic, for_generator = sgd(critic), sgd(generator)
        for at, x in items:
            learn(critic, for_critic, generator(torch.ones(3, 4)).detach() + x)
            if at == 4:
                learn(critic, for_generator, generator(x))

    def build():
        torch.manual_seed(0)
        return [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), nn.Linear(4, 4)]

    items = list(enumerate(torch.randn(6, 3, 4)))
    items[bad][1][0, 0] = torch.nan
    models, twins = build(), build()
    train(twins, items[:bad] + items[bad + 1 :])
    with checked(models, mode="replay", action="skip") as monitor:
        train(models, items)
    assert same_state(models, twins)
    assert steps(monitor, "skipped") == [at == bad for at in range(6)]


def test_a_skip_holds_back_an_optimizer_that_rarely_steps():
    class Skipper:
        def __init__(self, config, context):
            pass

        @opwatch.hookimpl
        def before_update(self, step):
            if step.index == 100:
                step.skip()

    model = Net()
    often, rarely = sgd(model.blocks), sgd(model.head)
    with monitor_with({"skipper": Skipper}, model, [often, rarely]) as monitor:
        for at, x in enumerate(data(monitor, 101, True)):
            before = model.head.weight.clone()
            learn(model, often, x)
            if at % 100 == 0:
                rarely.step()
                rarely.zero_grad()
    assert torch.equal(before, model.head.weight) and len(steps(monitor)) == 101


@with_and_without_batches
@pytest.mark.parametrize("given", [False, True])
def test_an_optimizer_that_is_built_after_the_first_backward(given, through_batches):
    model, optimizer, expected = Net(), None, []
    with checked(model if given else None, mode="replay", action="skip") as monitor:
        for x in data(monitor, 4, through_batches):
            loss = model(x).square().mean()
            loss.backward()
            optimizer = optimizer or sgd(model)
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
    assert steps(monitor) == expected


@with_and_without_batches
def test_a_second_optimizer_that_is_built_after_the_first_has_stepped(through_batches):
    model, second, expected = Net(), None, []
    first = sgd(model.blocks)
    with checked(model, mode="replay") as monitor:
        for x in data(monitor, 4, through_batches):
            model.zero_grad()
            expected.append(learn(model, first, x).item())
            second = second or sgd(model.head)
            second.step()
    assert steps(monitor) == expected


@pytest.mark.parametrize("monitor_first", [False, True])
def test_the_step_with_which_checkpointing_makes_state_is_none(monitor_first):
    def build():
        model = Net()
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = build()
    with checked(model, optimizer, mode="replay") as monitor:
        get_state_dict(model, optimizer)
        learn(model, optimizer, torch.randn(3, 4))
        (weights, state), own = get_state_dict(model, optimizer), monitor.state_dict()
    assert own["step"] == 1
    model, optimizer = build()
    with checked(model, optimizer, mode="replay") as monitor:
        if monitor_first:
            monitor.load_state_dict(own)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        if not monitor_first:
            monitor.load_state_dict(own)
        loss = learn(model, optimizer, torch.randn(3, 4))
    assert (steps(monitor, "step"), steps(monitor)) == ([1], [loss.item()])


def test_a_warm_up_from_zero_is_a_step():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with checked(model, optimizer) as monitor:
        learn(model, optimizer, torch.randn(3, 4))
    assert len(steps(monitor)) == 1


@with_and_without_batches
def test_a_model_that_is_called_inside_a_compiled_function(through_batches):
    torch.compiler.reset()
    model = Net()
    optimizer = sgd(model)
    loss_of = torch.compile(lambda x: model(x).square().mean(), backend="eager")
    with checked(mode="replay", action="skip") as monitor:
        for at, x in enumerate(data(monitor, 8, through_batches)):
            loss_of(x).backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert steps(monitor, "skipped") == [False] * 4


def by_zero_grad(model, optimizer):
    optimizer.zero_grad()


def by_hand(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


@with_and_without_batches
@pytest.mark.parametrize("clear", [by_zero_grad, by_hand])
def test_gradients_that_are_cleared_between_micro_batches(clear, through_batches):
    (model, optimizer), expected = small_run(), []
    with checked(model, optimizer, mode="replay") as monitor:
        for _epoch in range(2):
            for at, x in enumerate(data(monitor, 10, through_batches)):
                clear(model, optimizer)
                (loss := model(x).square().mean()).backward()
                if at % 4 == 3 or at == 9:
                    optimizer.step()
                    expected.append(loss.item())
    assert steps(monitor) == expected
    assert steps(monitor, "skipped") == [False] * 6


def test_a_loop_that_leaves_out_its_bad_updates_counts_each():
    model, optimizer = small_run()
    items = torch.randn(6, 3, 4)
    items[[0, 2, 3]] = torch.nan
    with checked(model, optimizer, mode="replay") as monitor:
        for x in monitor.batches(items):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            if loss.isfinite():
                optimizer.step()
    assert steps(monitor, "skipped") == [True, False, True, True, False, False]


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_pass_that_raises_and_is_retried_counts_once(where, clears):
    (model, optimizer), expected, failures = small_run(), [], []

    def fail_once(*_):
        if failures:
            raise failures.pop()

    if where == "forward":
        model.head.register_forward_hook(fail_once)
    else:
        model.head.weight.register_hook(fail_once)
    with checked(model, optimizer, mode="replay", action="skip") as monitor:
        for x in data(monitor, 3, True):
            failures.append(torch.OutOfMemoryError())
            with contextlib.suppress(torch.OutOfMemoryError):
                model(x).square().mean().backward()
            if clears:
                optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
    assert (steps(monitor), steps(monitor, "skipped")) == (expected, [False] * 3)


@pytest.mark.parametrize("retries", [False, True])
def test_an_update_that_raises(retries):
    failures = []

    class Flaky(torch.optim.SGD):
        def step(self, closure=None):
            if failures:
                raise failures.pop()
            return super().step()

    model = Net()
    optimizer = Flaky(model.parameters(), 0.01)
    with checked(model, optimizer, mode="replay") as monitor:
        for at, x in enumerate(data(monitor, 3, True)):
            failures += [torch.OutOfMemoryError()] * (at == 0)
            try:
                learn(model, optimizer, x)
            except torch.OutOfMemoryError:
                if retries:
                    optimizer.step()
    assert steps(monitor, "skipped") == [not retries, False, False]
    assert not logged(monitor)


@pytest.mark.parametrize("no_grad", [False, True])
def test_once_a_run_without_an_optimizer_has_trained_other_batches_are_evaluation(no_grad):
    model = Net()
    monitor = monitor_with({"story": Story}, model, config={"sample_id": "id"})
    with monitor:
        for epoch in range(2):
            for batch in monitor.batches(numbered_batches(2, 2 * epoch)):
                model.train()(batch["x"]).sum().backward()
            with torch.set_grad_enabled(not no_grad):
                for batch in monitor.batches(numbered_batches(3, 7)):
                    model.eval()(batch["x"])
    assert monitor.plugin("story").steps == [[0], [10], [20], [30]]


def test_a_loops_own_rare_skips_each_count():
    model, optimizer = small_run()
    with checked(model, optimizer, mode="replay") as monitor:
        for at, x in enumerate(data(monitor, 12, True)):
            model(x).square().mean().backward()
            if at not in (2, 5, 8, 9):
                optimizer.step()
            optimizer.zero_grad()
    assert steps(monitor, "skipped") == [at in (2, 5, 8, 9) for at in range(12)]


def test_a_second_optimizer_at_a_rate_of_zero_is_held_back_too():
    model = Net()
    optimizers = [torch.optim.SGD(part.parameters(), 0.0) for part in (model.blocks, model.head)]
    with checked(model, optimizers, action="skip") as monitor:
        model(torch.full((3, 4), torch.nan)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert steps(monitor, "skipped") == [True] and model.head.weight.isfinite().all()


def test_an_optimizer_in_backward_beside_an_ordinary_one():
    model = Net()
    inside, ordinary = torch.optim.SGD([model.head.weight], 0.01), sgd(model.blocks)
    model.head.weight.register_post_accumulate_grad_hook(lambda _: inside.step())
    with checked(model, [inside, ordinary]) as monitor:
        for x in data(monitor, 4, True):
            learn(model, ordinary, x)
    assert len(steps(monitor)) == 4


def test_the_loop_may_catch_a_loaders_error_and_go_on():
    class Broken(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 2:
                raise OSError("truncated image")
            return torch.full((4,), float(index))

    model, seen = nn.Linear(4, 1), []
    optimizer = sgd(model)
    with checked(model, optimizer) as monitor:
        batches = monitor.batches(torch.utils.data.DataLoader(Broken()))
        for _ in range(5):
            with contextlib.suppress(OSError):
                x = next(batches)
                model(x).mean().backward()
                optimizer.step()
                seen.append(x[0, 0].item())
    assert seen == [0, 1, 3, 4]
    assert len(steps(monitor)) == 4
