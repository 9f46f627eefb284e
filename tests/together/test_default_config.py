"""Healthy scripts with unusual parts: the default config lets them end, unchanged and unaccused."""

import copy
import dataclasses
import gc
import multiprocessing
import subprocess
import sys
import weakref
from collections import UserDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from opwatch.config.default import DEFAULT


def mlp(outputs=1, inputs=8):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def samples(count=64):
    x = torch.randn(count, 8)
    return x, x[:, :1] + 0.3 * torch.randn(count, 1)


def fit(model, batches, loss_of, lr=0.01):
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    return model


def loader(*tensors, size=16, **options):
    return DataLoader(TensorDataset(*tensors), size, **options)


class Takes(nn.Module):
    """`read` finds the input in its arguments."""

    def __init__(self, read):
        super().__init__()
        self.net, self.read = mlp(), read

    def forward(self, *arguments):
        return self.net(self.read(*arguments))


def with_argument(wrap, read, watched):
    model = Takes(read)
    return fit(model, watched(loader(*samples())), lambda b: F.mse_loss(model(*wrap(b[0])), b[1]))


def a_batch_with_its_own_constructor(watched):
    class Pair(UserDict):
        def __init__(self, x, y):
            super().__init__(x=x, y=y)

    model, batches = mlp(), [Pair(*each) for each in loader(*samples())]
    return fit(model, watched(batches), lambda b: F.mse_loss(model(b["x"]), b["y"]))


def a_list_with_its_own_constructor(watched):
    class Features(list):
        def __init__(self, levels, stride):
            super().__init__(levels)
            self.stride = stride

    return with_argument(lambda x: [Features([x], 2)], lambda f: f[0] * f.stride, watched)


class Lookup(Mapping):
    def __init__(self, first, second):
        self.makers = {"first": first, "second": second}

    def __getitem__(self, key):
        return self.makers[key]()

    def __iter__(self):
        return iter(self.makers)

    def __len__(self):
        return 2


def a_mapping_that_cannot_be_rebuilt(watched):
    return with_argument(lambda x: [Lookup(lambda: x, int)], lambda m: m["first"], watched)


def a_config_with_a_missing_value(watched):
    config = Lookup(lambda: 2, lambda: 1 / 0)
    return with_argument(lambda x: [x, config], lambda x, c: x * c["first"], watched)


@dataclasses.dataclass(eq=False)
class Node:
    value: torch.Tensor
    parent: "Node | None"
    children: list


def a_tree_that_knows_its_parents(watched):
    def grow(x, parent=None, depth=4):
        node = Node(x, parent, [])
        node.children += [grow(x, node, depth - 1) for _ in range(2 * bool(depth))]
        return node

    return with_argument(lambda x: [grow(x)], lambda root: root.children[1].value, watched)


def a_lazy_model_that_is_moved_and_copied(watched):
    model = copy.deepcopy(nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(1)).to("cpu"))
    return fit(model, watched(loader(*samples())), lambda b: F.mse_loss(model(b[0]), b[1]))


def a_lazy_layer_that_is_first_used_late(watched):
    model = nn.ModuleList([mlp(), nn.LazyLinear(1)])

    def loss_of(batch):
        step, (x, y) = batch
        return F.mse_loss(model[0](x) + (model[1](x) / 10 if step > 2 else 0), y)

    return fit(model, watched(list(enumerate(loader(*samples())))), loss_of)


def a_selection_that_may_be_empty(watched):
    def loss_of(batch):
        chosen = batch[1][:, 0] > 1
        return F.mse_loss(model(batch[0][chosen]), batch[1][chosen], reduction="sum")

    model = mlp()
    return fit(model, watched(loader(*samples(), size=4)), loss_of)


def a_step_that_takes_a_model(watched):
    class Proximal(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, server):
            for own, theirs in zip(
                self.param_groups[0]["params"], server.parameters(), strict=True
            ):
                own -= 0.1 * own.grad + 0.01 * (own - theirs)

    model, server = mlp(), mlp().requires_grad_(False)
    optimizer = Proximal(model.parameters(), {"lr": 0.1})
    for x, y in watched(loader(*samples())):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step(server)
    return model


class Masks:
    def __init__(self):
        self.seed = multiprocessing.Value("i", 0)

    def __call__(self, rows):
        self.seed.value += 1
        draw = torch.Generator().manual_seed(self.seed.value)
        return torch.stack([x for (x,) in rows]) * torch.rand(len(rows), 8, generator=draw)


def a_collator_that_counts_across_workers(watched):
    model, batches = mlp(8), loader(samples(256)[0], collate_fn=Masks(), num_workers=1)
    return fit(model, watched(batches), lambda x: F.mse_loss(model(x), x))


class Clock:
    def __init__(self):
        self.ticks = torch.zeros(())


def a_compiled_model_that_advances_a_helper(watched):
    class Annealed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.clock = mlp(), Clock()

        def forward(self, x):
            self.clock.ticks += 1
            return self.net(x) / self.clock.ticks

    torch.compiler.reset()
    model = torch.compile(Annealed(), backend="eager")
    return fit(model, watched(loader(*samples())), lambda b: F.mse_loss(model(b[0]), b[1]))


def a_compiled_model_whose_hook_collects_features(watched):
    model, features = mlp(), []
    model[1].register_forward_hook(lambda module, args, output: features.append(output))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")

    def loss_of(batch):
        loss = F.mse_loss(compiled(batch[0]), batch[1]) + sum(each.mean() for each in features)
        features.clear()
        return loss

    return fit(model, watched(loader(*samples())), loss_of)


def a_feature_hook_under_a_scaler_that_overflows(watched):
    model, features = mlp(), []
    model[1].register_forward_hook(lambda module, args, output: features.append(output))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for x, y in watched(loader(*samples(192))):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y) + sum(each.float().square().mean() for each in features)
        features.clear()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def one_model_for_each_fold(watched):
    x, y = samples(512)
    for _ in range(3):
        model = mlp()
        batches = watched([*loader(x, 10 * x[:, :1] + y)] * 4)
        fit(model, batches, lambda b, model=model: F.mse_loss(model(b[0]), b[1]), lr=0.05)
    return model


def rare_positives_with_a_high_weight(watched, compiled=False):
    x, y = samples(4096)
    model, positive = mlp(), (y > 2.7).float()
    positive[[330, 700]] = 1  # early, while little is known of the tail
    weight = (1 - positive).sum() / positive.sum()

    def loss_of(batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1], pos_weight=weight)

    torch.compiler.reset()
    loss_of = torch.compile(loss_of, backend="aot_eager") if compiled else loss_of
    return fit(model, watched(loader(x, positive, size=32)), loss_of, lr=0.001)


def the_same_in_compiled_code(watched):
    return rare_positives_with_a_high_weight(watched, compiled=True)


def a_rare_task_with_a_head_of_its_own(watched):
    model = nn.ModuleList([mlp(32), nn.Linear(32, 1), nn.Linear(32, 1)])

    def loss_of(batch):
        step, x, y = batch
        is_rare = step % 10 == 9
        return F.mse_loss(model[1 + is_rare](model[0](x)), y * (1 + 9 * is_rare))

    batches = [(step, *each) for step, each in enumerate(loader(*samples(1600)))]
    return fit(model, watched(batches), loss_of, lr=0.003)


def a_term_whose_weight_is_annealed(watched):
    model = nn.ModuleList([mlp(8), mlp(8, inputs=4)])

    def loss_of(batch):
        step, x = batch
        mean, log_variance = model[0](x).chunk(2, 1)
        made = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        distance = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(1).mean()
        return F.mse_loss(made, x, reduction="sum") / len(x) + min(1, step / 400) * distance

    data = torch.randn(450, 32, 4) @ torch.randn(4, 8)
    return fit(model, watched(list(enumerate(data))), loss_of)


SCRIPTS = [
    a_batch_with_its_own_constructor,
    a_list_with_its_own_constructor,
    a_mapping_that_cannot_be_rebuilt,
    a_config_with_a_missing_value,
    a_tree_that_knows_its_parents,
    a_lazy_model_that_is_moved_and_copied,
    a_lazy_layer_that_is_first_used_late,
    a_selection_that_may_be_empty,
    a_step_that_takes_a_model,
    a_collator_that_counts_across_workers,
    a_compiled_model_that_advances_a_helper,
    a_compiled_model_whose_hook_collects_features,
    a_feature_hook_under_a_scaler_that_overflows,
    one_model_for_each_fold,
    rare_positives_with_a_high_weight,
    the_same_in_compiled_code,
    a_rare_task_with_a_head_of_its_own,
    a_term_whose_weight_is_annealed,
]


def run_twice(script):
    """The watched run's warnings. It must end with the unwatched run's weights."""
    weights = []
    for monitor in None, opwatch.Monitor():
        torch.manual_seed(0)
        with monitor or nullcontext():
            weights.append(script(monitor.batches if monitor else iter).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return [each for each in read_events(monitor.run_dir) if each["level"] != "info"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_healthy_script(script):
    assert [each["message"] for each in run_twice(script)] == []


def test_a_nan_loss_with_finite_gradients_is_only_a_warning(device):
    def script(watched):
        model, labels = mlp(4).to(device), torch.randint(4, (8, 16), device=device)
        labels[5] = -100  # as when the answer has been cut off
        batches = list(zip(torch.randn(8, 16, 8, device=device), labels, strict=True))
        return fit(model, watched(batches), lambda b: F.cross_entropy(model(b[0]), b[1]))

    [warning] = run_twice(script)
    assert (warning["event"], warning["step"], warning["action"]) == ("nonfinite", 5, "warn")


class Tallying(nn.Module):
    """Keeps the mean of its positive inputs, which is 0/0 for a batch without any."""

    def __init__(self, in_place, is_used):
        super().__init__()
        self.inner, self.in_place, self.is_used = mlp(), in_place, is_used
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        output = self.inner(x + self.mean if self.is_used else x)
        mean = x.relu().sum() / (x > 0).sum()
        self.mean = self.mean.copy_(mean) if self.in_place else mean
        return output


def train_tallying(device, watched, fused=False, **options):
    model, x = Tallying(**options).to(device), torch.rand(12, 4, 8, device=device)
    x[5] = x[8] = -1
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    for batch in watched(list(x)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("in_place", [False, True])
def test_a_nan_in_a_buffer_that_only_holds_a_metric_is_one_warning(in_place, device):
    [warning] = run_twice(partial(train_tallying, device, in_place=in_place, is_used=False))
    assert (warning["op"], warning["step"], warning["action"]) == ("aten.div", 5, "warn")


def test_the_device_withholds_one_update_at_most_for_such_a_buffer(device, tmp_path):
    with opwatch.Monitor(DEFAULT | {"run_dir": tmp_path}) as monitor:
        train_tallying(device, monitor.batches, fused=True, in_place=True, is_used=False)
    with opwatch.load_run(tmp_path) as run:
        assert run.sql("SELECT step FROM steps WHERE skipped").fetchall() == [(5,)]


@pytest.mark.parametrize("fused", [False, True])
def test_a_bad_buffer_stops_the_run_when_it_reaches_a_gradient(fused, device):
    script = partial(train_tallying, device, fused=fused, in_place=True, is_used=True)
    with pytest.raises(opwatch.NonFiniteError, match="mean"), opwatch.Monitor() as monitor:
        script(monitor.batches)


@pytest.mark.parametrize("count", [1, 30])
def test_buffers_that_the_loop_fills_cost_one_update_however_often_they_are_bad(count, device):
    model, x = mlp().to(device), torch.rand(12, 4, 8, device=device)
    for number in range(count):
        model.register_buffer(f"metric{number}", torch.zeros((), device=device))

    def loss_of(batch):
        loss = model(batch).square().mean()
        for each in model.buffers():
            each.data.fill_(float(batch.mean().log()))
        return loss

    x[5:] *= -1
    with opwatch.Monitor() as monitor:
        fit(model, monitor.batches(list(x)), loss_of)
    assert [e["step"] for e in read_events(monitor.run_dir, "step") if e["skipped"]] == [5]


def tally_on_ranks(rank, world):
    model = nn.parallel.DistributedDataParallel(Tallying(in_place=True, is_used=False))
    x = torch.rand(12, 4, 8)
    x[5] = x[8] = 1 if rank else -1
    with opwatch.Monitor() as monitor:
        fit(model, monitor.batches(list(x)), lambda batch: model(batch).square().mean())
    dist.barrier()
    return [(each["rank"], each["op"]) for each in read_events(monitor.run_dir, "nonfinite")]


def test_a_bad_metric_that_ddp_sends_to_other_ranks_is_still_one_warning():
    assert run_ranks(2, tally_on_ranks)[0] == [(0, "aten.div")]


@pytest.mark.parametrize("spoiled", [0, 1])
def test_bad_running_statistics_of_any_model_stop_the_run(spoiled):
    models = [nn.Sequential(nn.BatchNorm1d(8), mlp()) for _ in range(2)]
    x = torch.randn(8, 2, 4, 8)
    x[5, spoiled] *= 1e25  # The variance overflows, and the layer's output is its bias.
    optimizer = torch.optim.SGD([p for each in models for p in each.parameters()], 0.01, fused=True)
    with pytest.raises(opwatch.NonFiniteError, match="running_var"), opwatch.Monitor() as monitor:
        for batch in monitor.batches(list(x)):
            optimizer.zero_grad()
            sum(model(part).mean() for model, part in zip(models, batch, strict=True)).backward()
            optimizer.step()


@pytest.mark.parametrize("bad_steps", [1, 20])
def test_a_scaler_may_withhold_a_nans_update_but_not_for_ever(bad_steps):
    def script(watched):
        model, x = mlp(), torch.rand(25, 4, 8)
        x[3 : 3 + bad_steps] = -1
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for batch in watched(list(x)):
            optimizer.zero_grad()
            scaler.scale(model(batch.sqrt()).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return model

    if bad_steps == 1:
        assert [(e["op"], e["action"]) for e in run_twice(script)] == [("aten.sqrt", "warn")]
    else:
        with pytest.raises(opwatch.NonFiniteError, match="at step 13"):
            run_twice(script)


def test_class_weights_on_each_device(device):
    model, labels = mlp(2).to(device), torch.zeros(60, 32, dtype=torch.long, device=device)
    labels[::7, 3], weight = 1, torch.tensor([1.0, 300], device=device)
    batches = list(zip(torch.randn(60, 32, 8, device=device), labels, strict=True))
    with opwatch.Monitor() as monitor:
        fit(model, monitor.batches(batches), lambda b: F.cross_entropy(model(b[0]), b[1], weight))
    assert [each for each in read_events(monitor.run_dir) if each["level"] != "info"] == []


def shard_train_and_move(rank, world):
    with opwatch.Monitor() as monitor:
        with torch.device("meta"):
            model = mlp()
        fully_shard(model, mesh=init_device_mesh("cpu", (world,))).to_empty(device="cpu")
        for layer in model[0], model[2]:
            layer.reset_parameters()
        fit(model, monitor.batches(loader(*samples())), lambda b: F.mse_loss(model(b[0]), b[1]))
        model.to("cpu")
    model.to("cpu")
    return len(read_events(monitor.run_dir, "step"))


def test_fsdp2_may_swap_the_contents_of_its_parameters():
    assert run_ranks(1, shard_train_and_move) == [4]


def test_a_checkpoint_is_not_kept_alive():
    torch.save(mlp().state_dict(), "weights.pt")
    with opwatch.Monitor():
        model, saved = mlp(), torch.load("weights.pt")
        model.load_state_dict(saved)
        memory = weakref.ref(saved["0.weight"].untyped_storage())
        del saved
        assert memory() is None


def test_a_discarded_model_is_not_kept_alive():
    with opwatch.Monitor():
        weight = weakref.ref(mlp().to(torch.float64)[0].weight)
        gc.collect()
        assert weight() is None


def test_a_loaders_iterator_outlives_the_monitor():
    opwatch.start()
    try:
        batches = iter(loader(*samples()))
        next(batches)
    finally:
        opwatch.stop()
    assert len(list(batches)) == 3


def test_threads_may_share_the_batches():
    with opwatch.Monitor() as monitor, ThreadPoolExecutor(4) as threads:
        batches = monitor.batches(loader(torch.arange(400), size=2))
        taken = list(threads.map(lambda _: next(batches)[0][0].item(), range(200)))
    assert sorted(taken) == list(range(0, 400, 2))


def test_the_profiler_may_record_stacks():
    """In a process of its own, since the profiler looks up a module's `__call__` only once."""
    script = """if True:
    import opwatch, torch
    with opwatch.Monitor(), torch.profiler.profile(with_stack=True) as profile:
        torch.nn.Linear(2, 2)(torch.ones(1, 2)).sum().backward()
    assert any("addmm" in event.name for event in profile.events())
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
