"""Runs that the tests of `dump` start in processes of their own."""

import os
import resource
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import opwatch
from helpers.dump_support import Net, batches, config, rows, train

HEAD = {"y": "module:head"}


def dumped_ids(format):
    if format == "parquet":
        return [int(row["id"]) for row in rows()]
    texts = [path.read_text() for path in Path("run/dump").glob("part-*")]
    return [int(line.partition("\t")[0]) for text in texts for line in text.split("\n")[:-1]]


def killed(format, hangs):
    def data():
        yield from batches(21)
        deadline = time.monotonic() + 60
        for batch in batches(10**6, start=168):
            while hangs and len(dumped_ids(format)) < 160 and time.monotonic() < deadline:
                time.sleep(0.05)  # the writer needs no help from a stuck training thread
            if len(dumped_ids(format)) >= 160 or time.monotonic() > deadline:
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    train(config(dump={"fields": HEAD, "format": format, "flush_seconds": 0.05}), data())


def killed_after_a_checkpoint(device):
    """Nothing is due to be flushed for a day."""
    late = {"flush_seconds": 86400}
    dump = {"fields": HEAD, "params": ["head.bias"], **late}
    stats = {"select": ["module:head"], "evaluation": True, **late}
    settings = config(
        dump=dump,
        text=dump | {"use": "dump", "format": "text"},
        tensor_stats=stats | {"format": "parquet"},
        logged=stats | {"use": "tensor_stats"},
    )
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for batch in monitor.batches(batches(3, device=device)):
            model(batch["x"]).sum().backward()
            optimizer.step()
        for batch in monitor.batches(batches(1, start=24, device=device), training=False):
            model(batch["x"])
        assert monitor.state_dict()["step"] == 3
        os.kill(os.getpid(), signal.SIGKILL)


def out_of_room(format):
    def data():
        yield from batches(2)
        while not dumped_ids(format):
            time.sleep(0.01)
        yield from batches(5, size=10_000, start=16)

    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    train(config(dump={"fields": HEAD, "format": format, "flush_seconds": 0.01}), data())


def ranked(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    both = {"fields": HEAD, "params": ["*"]}

    def run(name, model, options=both, steps=3, **monitor):
        data = list(batches(2 * steps))[rank::2]
        train(config(folder / name, dump=options, tensor_stats={}), data, model, **monitor)

    def sharded():
        model, mesh = Net(), init_device_mesh("cpu", (2,))
        fully_shard(model.head, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    run("ddp", torch.nn.parallel.DistributedDataParallel(Net()))
    run("text", torch.nn.parallel.DistributedDataParallel(Net()), both | {"format": "text"})
    run("fsdp", sharded())
    run("stopped", sharded(), {"params": ["*"], "max_bytes": 1}, steps=20)
    run("groups", Net(), data_group=[dist.new_group([each]) for each in range(2)][rank])
    dist.destroy_process_group()
