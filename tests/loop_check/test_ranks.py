"""Replicas and samples on three ranks. One job runs every case."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.loop_cases import FC, HEAD, Custom, Loop, data, mlp, mse
from helpers.support import read_events


def own_data(count=10):
    return data(count * 3)[dist.get_rank() :: 3]


def healthy_ddp(t):
    return t.train(DDP(mlp()), batches=own_data(14))


def inner_module_called(t):
    wrapper = DDP(mlp())
    t.train(wrapper.module, batches=own_data())
    return wrapper


def one_rank_has_another_rate(t):
    optimizer = t.adam(model := DDP(mlp()), 0.02 if dist.get_rank() == 1 else 0.01)
    t.train(model, optimizer=optimizer, batches=own_data(34))


def averaged_by_hand_from_other_starts(t):
    batches = own_data()
    torch.manual_seed(dist.get_rank())
    optimizer = t.adam(model := mlp())
    for x, y in t.watch(batches):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
        optimizer.step()


def one_rank_loads_other_weights_late(t):
    def load(step):
        if step == 9 and dist.get_rank() == 2:
            model.module.head.load_state_dict(mlp().head.state_dict())

    return t.train(model := DDP(mlp()), batches=own_data(15), after=load)


def local_sgd(t):
    def average(step):
        for p in model.parameters() if step % 5 == 4 else ():
            dist.all_reduce(p.data.div_(3))

    with (model := DDP(mlp())).no_sync():
        return t.train(model, batches=own_data(24), after=average)


def uneven_and_unrelated_runs(t):
    batches = own_data(6 + 3 * dist.get_rank())
    torch.manual_seed(dist.get_rank())
    t.train(mlp(), batches=batches)


def no_distributed_sampler(t):
    t.train(DDP(mlp()), batches=data(8))


def positions():
    """The later positions are never used, so the last ranks' shards have only zero gradients."""
    forward = lambda m, x: m.net(x + m.positions(torch.arange(16)))  # noqa: E731
    return Custom(forward, positions=nn.Embedding(64, 8), net=mlp())


def sharded(version):
    if version == 1:
        return FSDP1(positions(), device_id=torch.device("cpu"), use_orig_params=True)
    fully_shard((model := positions()).net.fc)
    return fully_shard(model)


def unzeroed(t, model):
    optimizer = t.adam(model)
    for x, y in t.watch(own_data(4)):
        mse(model, x, y).backward()
        optimizer.step()


def without_head(t, model):
    trained = [p for name, p in model.named_parameters() if "head" not in name]
    t.train(model, optimizer=t.adam(trained), batches=own_data())


NAMES = ["positions.weight", *(f"net.{name}" for name in FC + HEAD)]
CASES = {
    "healthy_ddp": (healthy_ddp, None),
    "local_sgd": (local_sgd, None),
    "unrelated": (uneven_and_unrelated_runs, None),
    "fsdp1": (lambda t: t.train(sharded(1), batches=own_data()), None),
    "fsdp2": (lambda t: t.train(sharded(2), batches=own_data()), None),
    "inner": (inner_module_called, ("replicas_differ", FC + HEAD)),
    "rate": (one_rank_has_another_rate, ("replicas_differ", FC + HEAD)),
    "starts": (averaged_by_hand_from_other_starts, ("replicas_differ", FC + HEAD)),
    "late": (one_rank_loads_other_weights_late, ("replicas_differ", HEAD)),
    "sampler": (no_distributed_sampler, ("repeated_samples", [])),
    "unzeroed1": (lambda t: unzeroed(t, sharded(1)), ("gradients_not_zeroed", NAMES)),
    "unzeroed2": (lambda t: unzeroed(t, sharded(2)), ("gradients_not_zeroed", NAMES)),
    "head2": (lambda t: without_head(t, sharded(2)), ("parameter_not_in_optimizer", NAMES[-2:])),
}


def run_cases(rank, world, folder):
    for name, (case, _) in CASES.items():
        gc.collect()
        gc.freeze()
        config = {"run_dir": f"{folder}/{name}", "plugins": {"loop_check": {"on_error": "disable"}}}
        with opwatch.Monitor(config) as monitor:
            kept = case(Loop(monitor.batches))
            dist.barrier()
        del kept


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("ranks")):
        run_ranks(3, run_cases, str(folder), seconds=280)
    return folder


def warnings(run_dir):
    return [each for each in read_events(run_dir) if each["level"] != "info"]


@pytest.mark.parametrize("name", CASES)
def test_a_case(folder, name):
    found, expected = warnings(folder / name), CASES[name][1]
    if expected is None:
        assert [each["message"] for each in found] == []
    else:
        assert {each.get("kind", each["message"]) for each in found} == {expected[0]}
        assert found[0]["parameters"] == expected[1]


def test_the_odd_rank_and_the_first_parameter_are_named(folder):
    [found] = warnings(folder / "rate")
    assert (found["evidence"]["odd_ranks"], found["evidence"]["first_parameter"]) == ([1], FC[0])
    assert found["step"] == 0 and "learning rate" in found["advice"]
    [found] = warnings(folder / "inner")
    assert found["evidence"]["odd_ranks"] == [] and "wrapper" in found["advice"]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_the_table_counts_whole_parameters_once(folder, name):
    [table] = read_events(folder / name, "trained_parameters")
    assert table["trained"] == table["total"] == sum(p.numel() for p in positions().parameters())
