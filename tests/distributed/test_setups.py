"""Process groups as PyTorch's tutorials make them. The README's config skips a batch in each."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from helpers.checking import Regressor, checked, logged, poisoned_batches, same_state
from helpers.gloo_ranks import run_ranks
from helpers.probes import monitor_with, plugin_that
from helpers.webhooks import wait_for

DDP = nn.parallel.DistributedDataParallel


def default_backend(device):
    dist.init_process_group()
    return DDP


def bound_device(device):
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
    return DDP


def device_mesh(device):
    mesh = init_device_mesh(device, (2,))
    return lambda model: fully_shard(model, mesh=mesh)


def cpu_offload(device):
    dist.init_process_group("cpu:gloo,cuda:nccl")
    return lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy())


def cpu_offload_on_a_mesh(device):
    mesh = init_device_mesh(device, (2,))
    return lambda model: fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())


def train(model, batches):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        model(batch["x"], batch["y"]).backward()
        optimizer.step()
    return [(p.to_local() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def meet(rank, world):
    """Through files: a rank that exits right after an NCCL barrier can cut the other's off."""
    Path(f"finished-{rank}").touch()
    wait_for(lambda: len(list(Path().glob("finished-*"))) == world)


def skip_a_bad_batch(rank, world, setup, device):
    wrap = globals()[setup](device)
    batches = poisoned_batches(device, *[2] * rank, first_id=100 * rank)
    expected = train(wrap(Regressor().to(device)), batches[:2] + batches[3:])
    model = wrap(Regressor().to(device))
    with checked(model, mode="replay", action="skip", config={"sample_id": "id"}) as monitor:
        assert same_state(train(model, monitor.batches(batches)), expected)
    meet(rank, world)
    return [(e["rank"], e["step"], e["op"], e["samples"]) for e in logged(monitor)]


ON_GPU = [default_backend, bound_device, device_mesh, cpu_offload, cpu_offload_on_a_mesh]


@pytest.mark.parametrize(
    ("setup", "device"),
    [
        ("default_backend", "cpu"),
        ("device_mesh", "cpu"),
        *(pytest.param(setup.__name__, "cuda", marks=pytest.mark.gpu) for setup in ON_GPU),
    ],
)
def test_a_bad_batch_is_skipped(setup, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU present, PyTorch's default backend is NCCL alone")
    found = run_ranks(2, skip_a_bad_batch, setup, device, backend=None)
    assert found == [[(1, 2, "aten.log", [121])]] * 2


def stall_before_an_update(rank, world):
    short = dist.new_group(timeout=timedelta(seconds=2))
    model = DDP(Regressor(norm=False), process_group=short)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(RuntimeError) as raised, checked(model, optimizer, mode="replay"):
        for step, batch in enumerate(poisoned_batches("cpu", count=2)):
            model(batch["x"], batch["y"]).backward()
            if (step, rank) == (1, 1):
                time.sleep(100)
            optimizer.step()
    return step, str(raised.value)


def test_agreement_has_the_jobs_own_timeout():
    step, error = run_ranks(2, stall_before_an_update, may_die=[1], seconds=60)[0]
    assert step == 1 and "2000ms" in error


def train_on_some_ranks(rank, world):
    trainers, _ = dist.new_group([0, 1]), dist.new_group([2, 3])
    dist.new_group([0, 3])
    dist.new_group([1, 2])
    if rank < 2:
        model, own = DDP(Regressor(), process_group=trainers), []
        asks = plugin_that(lambda context: own.append(context.process_group()))
        config = {"plugins": {"nan_check": {"mode": "replay"}}}
        with monitor_with({"asks": asks}, model, config=config, data_group=trainers):
            train(model, poisoned_batches("cpu", count=1))
        assert dist.get_process_group_ranks(own[0]) == [0, 1]
        dist.destroy_process_group(own[0])
    pair = [0, 2] if rank % 2 == 0 else [1, 3]
    total = torch.tensor(rank)
    dist.all_reduce(total, group=dist.new_group(pair, use_local_synchronization=True))
    dist.all_reduce(total, group=dist.new_group())
    dist.destroy_process_group()
    return int(total)


def test_the_scripts_later_groups_are_not_disturbed():
    assert run_ranks(4, train_on_some_ranks, seconds=60) == [12] * 4
