import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.probes import Net, Story, learn, monitor_with, numbered_batches, small_run
from helpers.support import read_events


def told(model=None, optimizer=None, **options):
    monitor = monitor_with({"story": Story}, model, optimizer, {"sample_id": "id"}, **options)
    return monitor, monitor.plugin("story")


def backward(model, batch):
    model(batch["x"].clone()).square().mean().backward()  # a copy, as `.to(device)` makes


@pytest.mark.parametrize("given", [True, False], ids=["given", "discovered"])
def test_plain_steps_with_their_losses(device, given):
    model, optimizer = small_run(device)
    monitor, story = told(model, optimizer, start_step=5) if given else told(start_step=5)
    with monitor:
        batches = monitor.batches(numbered_batches(2))
        losses = [learn(model, optimizer, batch["x"].to(device)).item() for batch in batches]
    assert story.text == "begin 5, batch 0, update, end 5, begin 6, batch 10, update, end 6"
    steps = read_events(monitor.run_dir, "step")
    assert [(event["step"], event["loss"]) for event in steps] == [(5, losses[0]), (6, losses[1])]
    assert all(event["duration_s"] > 0 for event in steps)


def test_a_step_holds_the_batches_and_the_summed_loss_of_its_window():
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    total = 0.0
    with monitor:
        for at, batch in enumerate(monitor.batches(numbered_batches(4))):
            loss = model(batch["x"]).square().mean() / 2
            loss.backward()
            total += loss.item() * (at < 2)
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert story.steps == [[0, 10], [20, 30]]
    assert read_events(monitor.run_dir, "step")[0]["loss"] == pytest.approx(total)


def test_a_window_that_is_fetched_ahead_pairs_in_order():
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    with monitor:
        batches = monitor.batches(numbered_batches(6))
        for _ in range(2):
            for batch in [next(batches) for _ in range(3)]:
                backward(model, batch)
                assert story.context.batch.data is batch
            optimizer.step()
    assert story.steps == [[0, 10, 20], [30, 40, 50]]
    assert not read_events(monitor.run_dir, "uncertain_batch")


def test_a_fetch_between_forward_and_backward_pairs_in_order_across_epochs():
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    with monitor:
        batches = (b for epoch in range(3) for b in monitor.batches(numbered_batches(2, 2 * epoch)))
        batch = next(batches)
        for _ in range(5):
            loss = model(batch["x"].clone()).sum()
            batch = next(batches)
            loss.backward()
            optimizer.step()
    assert story.steps == [[0], [10], [20], [30], [40]]


@pytest.mark.parametrize("reshape", [False, True], ids=["provable", "unprovable"])
def test_batches_that_the_loop_passes_over_never_lend_their_ids(reshape):
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    with monitor:
        for at, batch in enumerate(monitor.batches(numbered_batches(4))):
            if at != 1:
                learn(model, optimizer, batch["x"] * 2 if reshape else batch["x"].clone())
    assert story.steps == ([[0], [None], [None]] if reshape else [[0], [20], [30]])
    assert len(read_events(monitor.run_dir, "uncertain_batch")) == reshape


@pytest.mark.parametrize("training", [None, False], ids=["inferred", "said"])
@pytest.mark.parametrize("no_grad", [True, False])
def test_evaluation_advances_no_step(training, no_grad):
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    with monitor:
        for batch in monitor.batches(numbered_batches(2)):
            model.eval()
            with torch.set_grad_enabled(not no_grad):
                for held_out in monitor.batches(numbered_batches(2, 7), training):
                    model(held_out["x"].clone())
            learn(model.train(), optimizer, batch["x"].clone())
    assert story.steps == [[0], [10]]
    assert story.words.count("eval 80") == 2
    if no_grad or training is False:
        assert story.text.startswith("eval 70, eval 80, begin 0, batch 0, update, end 0, eval 70")


def test_a_teacher_and_a_reentrant_checkpoint_are_training():
    (model, optimizer), teacher = small_run(), Net().eval()
    monitor, story = told([model, teacher], optimizer)
    with monitor:
        for batch in monitor.batches(numbered_batches(2)):
            with torch.no_grad():
                target = teacher(batch["x"])
            x = batch["x"].clone().requires_grad_()
            (checkpoint(model, x, use_reentrant=True) - target).square().mean().backward()
            optimizer.step()
    assert story.text == "begin 0, batch 0, update, end 0, begin 1, batch 10, update, end 1"


def test_a_step_ends_after_its_last_optimizer_even_one_that_steps_now_and_then():
    critic, generator = Net(), nn.Linear(4, 4)
    for_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
    for_generator = torch.optim.SGD(generator.parameters(), lr=0.1)
    monitor, story = told()
    with monitor:
        for at, batch in enumerate(monitor.batches(numbered_batches(5))):
            learn(critic, for_critic, generator(batch["x"]).detach())
            if at % 2 == 0:
                learn(critic, for_generator, generator(batch["x"]))
    assert story.steps == [[0], [10], [20], [30], [40]]
    assert story.words.count("update") == 8


def test_a_replaced_optimizer_is_not_waited_for():
    model, first = small_run()
    monitor, story = told()
    with monitor:
        learn(model, first, torch.randn(3, 4))
        second = torch.optim.Adam(model.parameters())
        learn(model, second, torch.randn(3, 4))
        assert story.words[-1] == "end 1"


def test_without_an_optimizer_each_batch_is_a_step():
    model = Net()
    monitor, story = told(model)
    with monitor, torch.no_grad():
        for batch in monitor.batches(numbered_batches(2)):
            model(batch["x"])
        assert story.text == "begin 0, batch 0, end 0, begin 1, batch 10, end 1"
    assert [event["loss"] for event in read_events(monitor.run_dir, "step")] == [None, None]


def test_without_a_model_batches_are_current_at_hand_over():
    monitor, story = told()
    with monitor:
        for batch in monitor.batches(numbered_batches(3)):
            assert story.context.batch.data is batch
    assert story.steps == [[0], [10], [20]]


def test_a_loop_that_drops_its_gradients_has_skipped_a_step():
    model, optimizer = small_run()
    monitor, story = told(model, optimizer)
    with monitor:
        for at, batch in enumerate(monitor.batches(numbered_batches(3))):
            optimizer.zero_grad()
            backward(model, batch)
            if at != 1:
                optimizer.step()
    assert [word for word in story.words if word.startswith(("end", "skip"))] == [
        "end 0",
        "skipped 1",
        "end 2",
    ]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_steps_count_and_their_losses_are_unscaled(device, fused):
    model, _ = small_run(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24, backoff_factor=2.0**-16)
    monitor, _ = told(model, optimizer)
    losses = []
    with monitor:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(torch.randn(3, 4, device=device)).float().square().mean()
            (scaler.scale(loss) / 2).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item() / 2)
    steps = read_events(monitor.run_dir, "step")
    assert [event["skipped"] for event in steps] == [True, False]
    assert [event["loss"] for event in steps] == losses


def test_a_closure_is_one_step():
    model, _ = small_run()
    optimizer, x = torch.optim.LBFGS(model.parameters(), max_iter=3), torch.randn(3, 4)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    monitor, story = told(model, optimizer)
    with monitor:
        optimizer.step(closure)
    assert story.text == "begin 0, update, update, update, end 0"


def test_optimizers_that_update_during_backward_make_one_step():
    model = Net()
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    monitor, story = told()
    with monitor:
        for batch in monitor.batches(numbered_batches(2)):
            backward(model, batch)
    assert story.steps == [[0], [10]]


def test_batches_can_be_counted_and_gone_through_again():
    with opwatch.Monitor({}) as monitor:
        batches = monitor.batches([1, 2])
        assert (len(batches), list(batches), list(batches)) == (2, [1, 2], [1, 2])
    with pytest.raises(opwatch.OpwatchError, match="only inside"):
        monitor.batches([1])


def test_state_carries_the_step_and_a_copy_of_each_plugins_state(tmp_path):
    class Counter:
        def __init__(self, config, context):
            self.count = torch.zeros(())

        @opwatch.hookimpl
        def on_step_end(self):
            self.count += 1

        @opwatch.hookimpl
        def state_dict(self):
            return {"count": self.count}

        @opwatch.hookimpl
        def load_state_dict(self, state):
            self.count = state["count"]

    model, optimizer = small_run()
    with monitor_with({"counter": Counter}, model, optimizer) as monitor:
        learn(model, optimizer, torch.randn(3, 4))
        state = monitor.state_dict()
        learn(model, optimizer, torch.randn(3, 4))
    torch.save(state, tmp_path / "state.pt")

    resumed = monitor_with({"counter": Counter}, model, optimizer)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
    with resumed:
        learn(model, optimizer, torch.randn(3, 4))
    assert resumed.plugin("counter").count == 2
    assert [event["step"] for event in read_events(resumed.run_dir, "step")] == [1]
    with pytest.raises(opwatch.OpwatchError, match="version 2"):
        resumed.load_state_dict(state | {"version": 2})
