"""No rank hangs, and every rank learns why it stops."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

GOOD = {"x": torch.ones(4, 2), "y": torch.ones(4)}


def monitor_with(*watched, **options):
    return opwatch.Monitor({"run_dir": "run", "plugins": {"balance": options}}, *watched)


def outcome(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "finished"


def stay_until_others_end(world):
    """Keep this process and its connections alive, so that only the plugin can free the others."""
    while len(list(Path().glob("ended-*"))) < world - 1:
        time.sleep(0.05)


def failing_loader():
    yield GOOD
    raise OSError("disk on fire")


def bad_batches(rank, world):
    def run(loader, **options):
        with monitor_with(**options) as monitor:
            list(monitor.batches(loader if rank == 1 else [GOOD, GOOD]))

    return [
        outcome(run, [GOOD, {"x": torch.ones(4, 2), "y": torch.ones(3)}]),
        outcome(run, [{"x": torch.ones(1, 3), "y": torch.ones(1)}]),
        outcome(run, [{"x": torch.ones(1, 2)}]),
        outcome(run, [{"x": torch.ones(9, 2), "y": [object()] * 9}]),
        outcome(lambda: run([GOOD], accumulation=1 + (rank == 1))),
        outcome(run, failing_loader()),
        outcome(run, [{"x": torch.ones(4, 3), "y": [object()] * 4}] * 2),
    ]


def test_a_bad_batch_is_an_error_on_every_rank():
    for rank, results in enumerate(run_ranks(3, bad_batches)):
        expected = [
            "OpwatchError: balance: on rank 1, the fields disagree .* 'y' has 3 samples",
            r"OpwatchError: .* 'x' is .*\[n, 3\] on cpu on rank 1, but .*\[n, 2\].* `pad`",
            "OpwatchError: .* the field 'y' is missing on rank 1",
            "OpwatchError: .* on rank 1, the field 'y' cannot move: .* without pickle",
            "OpwatchError: .* options differ",
            "OSError: disk on fire" if rank == 1 else "OpwatchError: .* rank 1, its loader .* fire",
            "finished",  # nothing had to move
        ]
        for pattern, result in zip(expected, results, strict=True):
            assert re.match(pattern, result), result
    assert len(read_events("run", "balance_obstacle")) == 3


def leave_early(rank, world, how, with_ddp, device="cpu"):
    model = nn.Linear(2, 1, device=device)
    model = nn.parallel.DistributedDataParallel(model) if with_ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run():
        with monitor_with(model, optimizer, timeout=4) as monitor:
            dist.all_reduce(torch.ones(1, device=device))
            for epoch in range(2):
                for index, batch in enumerate(monitor.batches([GOOD] * 4)):
                    if (rank, epoch, index) == (1, 0, 2):
                        if how == "die":
                            os._exit(1)
                        if how == "freeze":  # as a lost machine, it closes no connection
                            os.kill(os.getpid(), signal.SIGSTOP)
                        if how == "raise":
                            raise ValueError("mine")
                        if how == "stall":
                            stay_until_others_end(world)
                        break
                    model(batch["x"].to(device)).mean().backward()
                    optimizer.step()
                    next(model.parameters()).tolist()  # waits for a GPU
                if how in ("break", "stall"):
                    stay_until_others_end(world)
                    return

    result = outcome(run)
    if rank != 1:
        Path(f"ended-{rank}").touch()
    stay_until_others_end(world)
    return result


@pytest.mark.parametrize(
    ("how", "with_ddp", "message"),
    [
        ("break", False, "rank 1 broke out"),
        ("break into the next epoch", False, "rank 1 broke out"),
        ("raise", False, "rank 1 broke out .* or raised"),
        ("die", False, "rank 1 died"),
        ("stall", False, r"rank 1 .* within timeout \(4 s\)"),
        ("break", True, "rank 1 broke out"),
        ("raise", True, "rank 1 broke out .* or raised"),
        ("die", True, "rank 1 died"),
        ("freeze", True, "rank 1 died"),
    ],
)
def test_a_rank_that_leaves_ends_the_others(how, with_ddp, message):
    lost = [1] * (how in ("die", "freeze"))
    results = run_ranks(3, leave_early, how, with_ddp, may_die=lost, seconds=60)
    for result in results[::2]:
        assert re.match(f"OpwatchError: balance: {message}", result), results
    if how == "raise":
        assert results[1] == "ValueError: mine"


def lose_the_store(rank, world, how, with_ddp):
    store = dist.TCPStore("127.0.0.1", 0, None, True) if rank == 1 else None
    dist.broadcast(port := torch.tensor(store.port if store else 0), 1)
    dist.barrier()
    dist.destroy_process_group()
    store = store or dist.TCPStore("127.0.0.1", int(port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    return leave_early(rank, world, how, with_ddp)


@pytest.mark.parametrize(("how", "with_ddp"), [("die", True), ("freeze", True), ("freeze", False)])
def test_losing_the_rank_that_hosts_the_store_ends_the_others(how, with_ddp):
    results = run_ranks(2, lose_the_store, how, with_ddp, may_die=[1], seconds=60)
    assert results[0].startswith("OpwatchError: balance: the process that hosts"), results


@pytest.mark.gpu
@pytest.mark.parametrize(("how", "message"), [("break", "broke out"), ("die", "died")])
def test_a_rank_that_leaves_frees_the_others_from_nccl(how, message):
    lost = [1] * (how == "die")
    results = run_ranks(2, leave_early, how, True, "cuda", backend="nccl", may_die=lost, seconds=60)
    assert results[0].startswith(f"OpwatchError: balance: rank 1 {message}"), results


def linger(rank, world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with monitor_with(model, optimizer, timeout=2) as monitor:
        dist.barrier()
        for index, batch in enumerate(monitor.batches([GOOD] * 4)):
            model(batch["x"]).mean().backward()
            optimizer.step()
            time.sleep(2.2 * (index == 0 or rank == 0))  # all evaluate, and then rank 0 saves
            if index == 1:
                break
    dist.barrier()


def test_a_long_stay_on_one_batch_is_no_failure():
    run_ranks(2, linger)
    assert not read_events("run", "balance_stranded")


def break_together(rank, world):
    sizes = []
    with monitor_with(timeout=30) as monitor:
        for _ in range(3):
            for batch in monitor.batches(torch.ones(1 + 2 * rank) for _ in range(9)):
                sizes.append(len(batch))
                time.sleep(0.3 * rank * (len(sizes) < 3))
                if len(sizes) % 2 == 0:
                    break
    return sizes


def test_ranks_that_break_together_can_go_on():
    assert run_ranks(2, break_together) == [[2] * 6] * 2
