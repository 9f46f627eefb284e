"""The gradient on uneven ranks is the single-process one."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils.rnn import pad_sequence

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.probes import monitor_with
from helpers.support import read_events

PAD = {"tokens": 0, "labels": -100}
TOKENS = {"weight_by": "tokens", "labels": "labels"}
COST = {"strategy": "cost", "length": "length"}
SCENARIOS = [
    {},
    {"strategy": "fill_empty", "accumulation": 2},
    {**TOKENS, "accumulation": 4},
    {**TOKENS, **COST, "cost": {"quadratic": 0.1}},
    {**TOKENS, **COST, "padded": True, "accumulation": 2},
]
# Batch sizes by rank: empty batches, a position that is empty everywhere, fewer samples than
# ranks, and a rank that never has a batch.
SIZES = [[4, 0, 7, 0, 3, 1, 1], [4, 5, 1, 0, 2], [], [1, 0, 9]]


def make_shards(world):
    ids = iter(range(1000))
    return [[[next(ids) for _ in range(size)] for size in sizes] for sizes in SIZES[:world]]


def collate(ids, by_tokens, device="cpu"):
    if not ids:
        return None
    tokens = [torch.tensor(random.Random(i).choices(range(11), k=i * 5 % 9 + 1)) for i in ids]
    # With token weights, some samples and whole batches have no valid token.
    blank = [by_tokens and (i % 5 == 2 or i in (11, 13)) for i in ids]
    labels = [t * 0 - 100 if b else (t + 1) % 11 for t, b in zip(tokens, blank, strict=True)]
    return {
        "id": ids,
        "length": torch.tensor([len(t) for t in tokens]),
        "tokens": pad_sequence(tokens, batch_first=True).to(device),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100).to(device),
    }


def make_model(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Embedding(11, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 11)
    return nn.Sequential(*layers).to(device, torch.float64)


def mean_loss(model, batch, by_tokens):
    logits = model(batch["tokens"]).transpose(1, 2)
    if by_tokens:
        return F.cross_entropy(logits, batch["labels"])
    return F.cross_entropy(logits, batch["labels"], reduction="none").sum(1).mean()


def gradient(model):
    grads = [parameter.grad for parameter in model.parameters()]
    whole = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]
    return torch.cat([grad.flatten() for grad in whole]).cpu()


def single_process(shards, options):
    span, by_tokens = options.get("accumulation", 1), "labels" in options
    positions = [
        ids
        for position in range(max(map(len, shards)))
        if (ids := [i for shard in shards for batch in shard[position:][:1] for i in batch])
    ]
    model, gradients = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in range(0, len(positions), span):
        ids = [i for batch in positions[start : start + span] for i in batch]
        optimizer.zero_grad()
        mean_loss(model, collate(ids, by_tokens), by_tokens).backward()
        gradients.append(gradient(model))
        optimizer.step()
    return torch.stack(gradients)


def train(model, shard, options, device="cpu", **monitor_options):
    span, by_tokens = options.get("accumulation", 1), "labels" in options
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    config = {"sample_id": "id", "plugins": {"balance": {"pad": PAD, **options}}}
    gradients, seen, waiting = [], [], 0

    def update():
        gradients.append(gradient(model))
        optimizer.step()
        optimizer.zero_grad()

    with opwatch.Monitor(config, model, optimizer, **monitor_options) as monitor:
        balance = monitor.plugin("balance")
        for batch in monitor.batches(collate(ids, by_tokens, device) for ids in shard):
            weight = balance.loss_weight
            loss = mean_loss(model, batch, by_tokens)
            assert loss.isfinite() and (weight == 0) == balance.borrowed
            (loss * weight / span).backward()
            seen.append([] if balance.borrowed else batch["id"])
            waiting = (waiting + 1) % span
            if not waiting:
                update()
        if waiting:
            update()
    return torch.stack(gradients), seen


def train_all(rank, world, wrapper, device="cpu"):
    results = []
    for options in SCENARIOS:
        model = make_model(device)
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            mesh = init_device_mesh(device, (world,))
            fully_shard(model[1], mesh=mesh)
            fully_shard(model, mesh=mesh)
        results.append(train(model, make_shards(world)[rank], options, device))
    return results


def check(results, options):
    shards = make_shards(len(results))
    expected = single_process(shards, options)
    for gradients, _ in results:
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-12)
    seen = sorted(i for _, batches in results for batch in batches for i in batch)
    assert seen == [i for shard in shards for batch in shard for i in batch]
    assert len({len(batches) for _, batches in results}) == 1


def check_all(by_rank):
    for options, results in zip(SCENARIOS, zip(*by_rank, strict=True), strict=True):
        check(results, options)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("world", [2, 3, 4])
def test_gradient_equals_the_single_process_one(world, wrapper):
    check_all(run_ranks(world, train_all, wrapper))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("world", "wrapper", "backend"), [(3, "ddp", "nccl"), (2, "fsdp2", "nccl"), (2, "ddp", "gloo")]
)
def test_gradient_with_cuda_batches(world, wrapper, backend):
    check_all(run_ranks(world, train_all, wrapper, "cuda", backend=backend))


def train_without_syncing(rank, world, options):
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config, gradients, seen = {"plugins": {"balance": {"pad": PAD, **options}}}, [], []
    with opwatch.Monitor(config, model, optimizer) as monitor:
        balance = monitor.plugin("balance")
        for batch in monitor.batches(collate(ids, True) for ids in make_shards(world)[rank]):
            with contextlib.nullcontext() if balance.ends_window else model.no_sync():
                loss = mean_loss(model, batch, True) * balance.loss_weight
                (loss / options["accumulation"]).backward()
            seen.append([] if balance.borrowed else batch["id"])
            if balance.ends_window:
                gradients.append(gradient(model))
                optimizer.step()
                optimizer.zero_grad()
    return torch.stack(gradients), seen


def test_a_loop_with_no_sync_is_told_where_a_short_last_window_ends():
    check(run_ranks(3, train_without_syncing, SCENARIOS[2]), SCENARIOS[2])


def train_tensor_parallel(rank, world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = make_model()
    parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    shard = make_shards(2)[mesh["data"].get_local_rank()]
    return train(model, shard, SCENARIOS[3], data_group=mesh["data"].get_group())


def test_tensor_parallel_peers_get_the_same_samples():
    results = run_ranks(4, train_tensor_parallel)
    assert (results[0][1], results[2][1]) == (results[1][1], results[3][1])
    check(results[::2], SCENARIOS[3])


def train_fetching_ahead(rank, world):
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gradients, seen = [], []
    with opwatch.Monitor({"plugins": {"balance": {"pad": PAD}}}, model, optimizer) as monitor:
        balance = monitor.plugin("balance")
        batches = iter(monitor.batches(collate(ids, False) for ids in make_shards(world)[rank]))
        upcoming = next(batches)
        while upcoming is not None:
            batch, upcoming = upcoming, next(batches, None)
            optimizer.zero_grad()
            (mean_loss(model, batch, False) * balance.loss_weight).backward()
            gradients.append(gradient(model))
            seen.append([] if balance.borrowed else batch["id"])
            optimizer.step()
    return torch.stack(gradients), seen


def test_a_loop_that_fetches_ahead_gets_the_weight_of_the_batch_it_works_on():
    check(run_ranks(2, train_fetching_ahead), {})


class ReplayEveryStep:
    def __init__(self, config, context):
        pass

    @opwatch.hookimpl
    def before_update(self, step):
        assert step.replaying or step.replay()


def weights_of_replayed_steps(rank, world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config, weights = {"plugins": {"balance": {"accumulation": 2}}}, []
    loader = [torch.ones(3, 1), torch.ones(1, 1)] if rank == 0 else []
    with monitor_with({"replay": ReplayEveryStep}, model, optimizer, config) as monitor:
        for batch in monitor.batches(loader):
            weights.append(monitor.plugin("balance").loss_weight)
            model(batch).mean().backward()
            if monitor.plugin("balance").ends_window:
                optimizer.step()
    return weights


def test_a_replayed_step_gets_the_same_weights():
    assert run_ranks(2, weights_of_replayed_steps) == [[2, 1] * 2, [1, 0] * 2]


def train_carelessly(rank, world, cases):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for name, (reads, accumulation, updates, _) in cases.items():
        config = {"run_dir": name, "plugins": {"balance": {"accumulation": accumulation}}}
        with opwatch.Monitor(config, model, optimizer) as monitor:
            epochs = (monitor.batches([torch.ones(1 + rank, 1)] * 3) for _ in range(2))
            for index, batch in enumerate(itertools.chain.from_iterable(epochs)):
                with contextlib.nullcontext() if index in updates else model.no_sync():
                    weight = monitor.plugin("balance").loss_weight if reads else 1
                    (model(batch).mean() * weight).backward()
                if index in updates:
                    optimizer.step()


def test_a_loop_that_misweights_is_warned_once():
    misaligned = ["balance_accumulation"]
    cases = {
        "right": (True, 1, range(6), []),
        "right with a short last window": (True, 2, [1, 2, 4, 5], []),
        "weight unread": (False, 1, range(6), ["balance_weight_unread"]),
        "windows too long": (True, 1, [2, 5], misaligned),
        "windows too short": (True, 3, range(6), misaligned),
        "a window across epochs": (True, 2, [1, 3, 5], misaligned),
    }
    run_ranks(2, train_carelessly, cases)
    for name, (*_, warnings) in cases.items():
        events = [e["event"] for e in read_events(name) if e["level"] == "warning"]
        assert events == warnings * 2, name
