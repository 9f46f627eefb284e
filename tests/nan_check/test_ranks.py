"""Real processes, in which one rank's batch is poisoned."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import opwatch
from helpers.checking import MODES, Regressor, checked, logged, poisoned_batches, same_state
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


def device_of_group():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def wrapped(model, wrapper):
    if wrapper.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view="view" in wrapper)
    mesh = init_device_mesh(device_of_group(), (dist.get_world_size(),))
    if wrapper == "tensor":
        plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
        return parallelize_module(model, mesh, plan)
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, batches):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=device_of_group() == "cuda")
    for batch in batches:
        optimizer.zero_grad()
        model(batch["x"], batch["y"]).backward()
        optimizer.step()


def local_state(model):
    state = [*model.parameters(), *model.buffers()]
    return [(t.to_local() if isinstance(t, DTensor) else t).detach() for t in state]


def poisoned_on_rank_one(rank, world, wrappers, folder):
    device, found = device_of_group(), {}
    for wrapper in wrappers:
        shared = wrapper == "tensor"
        bad = [2] if rank == 1 or shared else []
        batches = poisoned_batches(device, *bad, first_id=0 if shared else 100 * rank)
        twin = wrapped(Regressor(norm=not shared).to(device), wrapper)
        train(twin, batches[:2] + batches[3:])
        for mode in MODES:
            for action in ("raise", "skip"):
                model = wrapped(Regressor(norm=not shared).to(device), wrapper)
                key = f"{wrapper}-{mode}-{action}"
                config = {"sample_id": "id", "run_dir": Path(folder) / key}
                try:
                    with checked(model, mode=mode, action=action, config=config) as monitor:
                        train(model, monitor.batches(batches))
                except opwatch.NonFiniteError as error:
                    found[key] = error.finding
                else:
                    assert same_state(local_state(model), local_state(twin))
                    found[key] = None
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_skip_or_raise_and_name_the_one_where_it_was_born(backend, tmp_path):
    wrappers = ["ddp", "ddp_view", "fsdp", "tensor"]
    first, second = run_ranks(2, poisoned_on_rank_one, wrappers, str(tmp_path), backend=backend)
    assert len(first) == 16
    for key, finding in first.items():
        [event] = read_events(tmp_path / key, "nonfinite")
        born = (0, [21]) if "tensor" in key else (1, [121])
        assert (event["rank"], event["samples"]) == born, key
        assert (event["step"], event["op"], event["module"]) == (2, "aten.log", "squash"), key
        assert (finding is None) == (second[key] is None) == key.endswith("skip")
        if finding is not None:
            assert finding.to_dict() == second[key].to_dict()
            assert finding.to_dict().items() <= event.items()


class Spike(nn.Module):
    """Its loss is finite, and its gradient is not where a feature is zero."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x, y):
        return (x * self.weight).square().sqrt().mean()


def born_in_backward(rank, world):
    found = []
    for wrapper in (nn.parallel.DistributedDataParallel, fully_shard):
        for mode in MODES:
            batches = poisoned_batches("cpu", first_id=100 * rank)
            if rank == 2:
                batches[1]["x"][2, 0] = 0
            model = wrapper(Spike())
            with pytest.raises(opwatch.NonFiniteError) as raised, checked(model, mode=mode):
                train(model, batches)
            finding = raised.value.finding
            found.append((finding.rank, finding.step, finding.op, finding.samples))
    return found


def test_a_bad_gradient_is_not_blamed_on_the_ranks_that_receive_it():
    assert run_ranks(3, born_in_backward) == [[(2, 1, "aten.div", [2])] * 4] * 3


def evaluate_and_save_on_rank_zero(rank, world):
    found = []
    for mode in MODES:
        model = nn.parallel.DistributedDataParallel(Regressor())
        optimizer = torch.optim.Adam(model.parameters())
        with checked(model, mode=mode, action="skip") as monitor:
            for batch in monitor.batches(poisoned_batches("cpu")):
                optimizer.zero_grad()
                model(batch["x"], batch["y"]).backward()
                optimizer.step()
                if rank == 0:
                    copy.deepcopy(optimizer.state_dict())
                    with torch.no_grad():
                        model.eval()
                        for held_out in monitor.batches(poisoned_batches("cpu", 1, count=2)):
                            model.module(held_out["x"], held_out["y"])
                        model.train()
        dist.barrier()
        found.append([(event["rank"], event["level"]) for event in logged(monitor)])
    return found


def test_one_rank_may_evaluate_and_save_alone():
    assert run_ranks(2, evaluate_and_save_on_rank_zero)[0] == [[(0, "warning")] * 3] * 2


def ruin_one_shard(rank, world):
    found = []
    for mode in MODES:
        model = fully_shard(nn.Embedding(4, 2).half())
        optimizer = torch.optim.Adam(model.parameters())
        with pytest.raises(opwatch.NonFiniteError) as raised, checked(mode=mode, action="skip"):
            for _ in range(3):
                model(torch.tensor([0, 1, 2])).sum().backward()
                optimizer.step()
        finding = raised.value.finding
        found.append((finding.rank, finding.step, finding.phase, finding.tensor))
    return found


def test_an_update_that_ruins_one_shard_stops_every_rank():
    assert run_ranks(2, ruin_one_shard) == [[(1, 0, "optimizer", "weight")] * 2] * 2


def scaled_training(rank, world):
    found = []
    for mode in MODES:
        model = nn.parallel.DistributedDataParallel(Regressor(norm=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)
        with checked(mode=mode) as monitor:
            for batch in monitor.batches(poisoned_batches("cpu")):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(batch["x"], batch["y"] + 50 * rank)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        found.append((scaler.get_scale() < 2.0**12, logged(monitor)))
    return found


def test_one_ranks_routine_overflow_alarms_no_other():
    assert run_ranks(2, scaled_training) == [[(True, [])] * 2] * 2
