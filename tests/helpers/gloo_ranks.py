"""Run a function of a test file on real gloo processes, which start in a fraction of a second."""

import faulthandler
import multiprocessing
import os
import pickle
import runpy
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

# The fork server imports these once, and every rank inherits them.
PRELOAD = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "opwatch.monitor",
    "opwatch_plugins.balance",
]


def run_ranks(world, function, *args, backend="gloo", may_die=(), seconds=120):
    """Call `function(rank, world, *args)` in each process, and return the results by rank.

    Ranks in `may_die` are not waited for. With NCCL in `backend`, each rank has a current GPU.
    With `backend=None` it has that, if there is one, and `function` makes its own process group
    from the environment, as under torchrun.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    folder = Path(tempfile.mkdtemp(dir=Path.cwd(), prefix="ranks-"))
    if backend is None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            (folder / "port").write_text(str(unused.getsockname()[1]))
    target = function.__code__.co_filename, function.__name__
    processes = [
        context.Process(target=_main, args=(rank, world, backend, folder, target, args, seconds))
        for rank in range(world)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    awaited = [rank for rank in range(world) if rank not in may_die]
    for rank in awaited:
        processes[rank].join(max(deadline - time.monotonic(), 0))
    hung = [rank for rank in awaited if processes[rank].is_alive()]
    for process in processes:
        process.kill()
    failures = [path.read_text() for path in sorted(folder.glob("*.failed"))]
    assert not failures, "\n".join(failures)
    assert not hung, f"ranks {hung} hung"
    return [
        None if rank in may_die else pickle.loads((folder / f"{rank}.result").read_bytes())
        for rank in range(world)
    ]


def _main(rank, world, backend, folder, target, args, seconds):
    faulthandler.dump_traceback_later(0.8 * seconds)  # shows where a rank hangs
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    try:
        function = runpy.run_path(target[0])[target[1]]
        if "nccl" in backend if backend else torch.cuda.is_available():
            if torch.cuda.device_count() < world:
                # NCCL lets ranks share a GPU if it takes them for different hosts.
                os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
                os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if backend is None:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=(folder / "port").read_text())
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
            os.environ.update(LOCAL_RANK=str(rank % (torch.cuda.device_count() or world)))
        else:
            store = f"file://{folder / 'store'}"
            dist.init_process_group(backend, store, timedelta(seconds=100), world, rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, world, *args)))
    except BaseException:
        (folder / f"{rank}.failed").write_text(f"rank {rank}: {traceback.format_exc()}")
