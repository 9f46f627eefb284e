"""`decide: late` ends where `decide: now` does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import opwatch
from helpers.checking import Regressor, checked, logged, poisoned_batches, same_state
from helpers.gloo_ranks import run_ranks
from helpers.probes import monitor_with, plugin_that
from helpers.support import read_events


class Lateness:
    def __init__(self, config, context):
        self.late = []

    @opwatch.hookimpl
    def on_step_end(self, step):
        self.late.append(step.decided_late)


def without_dropout(device):
    model = Regressor()
    model.body[2] = nn.Identity()
    return model.to(device)


def run(model, batches, decide, *, window=1, clears=True, fused=True, after=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    options = {"mode": "replay", "action": "skip"} | options
    config = {"sample_id": "id", "decide": decide, "plugins": {"nan_check": options}}
    with monitor_with({"lateness": Lateness}, model, optimizer, config) as monitor:
        for at, batch in enumerate(monitor.batches(batches)):
            (model(batch["x"], batch["y"]) / window).backward()
            if (at + 1) % window == 0:
                optimizer.step()
                if clears:
                    optimizer.zero_grad()
                if after:
                    after(monitor, at)
    return monitor, optimizer


def story(monitor):
    fields = ("step", "op", "phase", "samples", "action", "damage", "source")
    findings = [[event[field] for field in fields] for event in logged(monitor)]
    steps = [(e["step"], e["loss"], e["skipped"]) for e in read_events(monitor.run_dir, "step")]
    return findings, steps


@pytest.mark.parametrize(
    ("bad", "options"),
    [
        ([], {}),
        ([0], {}),
        ([3], {}),
        ([7], {}),
        ([3, 4], {}),
        ([2, 4, 6, 7], {}),
        ([4], {"window": 2}),
        ([5, 6], {"window": 2}),
        ([3], {"clears": False}),
    ],
    ids=str,
)
def test_weights_state_buffers_and_findings_end_alike(bad, options, device):
    batches, results = poisoned_batches(device, *bad, count=8), []
    for decide in "now", "late":
        model = without_dropout(device)
        monitor, optimizer = run(model, batches, decide, **options)
        results.append(([model, optimizer], story(monitor)))
    assert same_state(results[1][0], results[0][0]) and results[1][1] == results[0][1]
    late = monitor.plugin("lateness").late
    assert late == [False, False] + [True] * (len(late) - 2)


def test_a_fault_that_only_the_gradients_show(device):
    class Kinked(nn.Linear):
        def forward(self, x, y):
            return (super().forward(x) * (x[:, 2:3] > -50)).square().sqrt().mean()

    stories = []
    for decide in "now", "late":
        torch.manual_seed(0)
        stories.append(story(run(Kinked(4, 2).to(device), poisoned_batches(device, 3), decide)[0]))
    assert stories[0] == stories[1] and stories[0][0][0][:3] == [3, "aten.div", "backward"]


@pytest.mark.parametrize("bad", [3, 5])
def test_an_error_comes_a_step_later_and_before_any_further_update(bad, device):
    model, twin, done = without_dropout(device), without_dropout(device), []
    batches = poisoned_batches(device, bad)
    run(twin, batches[:bad], "now")
    with pytest.raises(opwatch.NonFiniteError) as raised:
        run(model, batches, "late", action="raise", after=lambda _, at: done.append(at))
    finding = raised.value.finding
    assert (finding.step, finding.op, finding.samples) == (bad, "aten.log", [10 * bad + 1])
    assert done[-1] == bad and same_state(list(model.parameters()), list(twin.parameters()))


def test_too_many_skips_in_a_row_raise_at_the_same_step(device):
    with pytest.raises(opwatch.NonFiniteError, match="max_skips") as raised:
        run(without_dropout(device), poisoned_batches(device, 2, 3, 4), "late", max_skips=2)
    assert raised.value.finding.step == 4


def test_a_checkpoint_has_the_step_before_it_on_record(device):
    def save(monitor, at):
        assert monitor.state_dict()["step"] == len(story(monitor)[1]) == at + 1
        assert len(logged(monitor)) == (at >= 3)

    run(without_dropout(device), poisoned_batches(device, 3), "late", after=save)


def test_a_loop_that_crashes_right_after_a_bad_step_keeps_its_error_and_the_finding():
    monitors = []

    def crash(monitor, at):
        monitors.append(monitor)
        if at == 3:
            raise KeyError

    with pytest.raises(KeyError):
        run(without_dropout("cpu"), poisoned_batches("cpu", 3), "late", after=crash, action="raise")
    assert [event["step"] for event in logged(monitors[0])] == [3]


@pytest.mark.parametrize(
    "options", [{"fused": False}, {"action": "warn"}, {"mode": "every_op"}], ids=str
)
def test_where_the_device_cannot_do_it_alone_it_acts_as_now(options):
    monitor, _ = run(without_dropout("cpu"), poisoned_batches("cpu", 3), "late", **options)
    assert not any(monitor.plugin("lateness").late) and logged(monitor)[0]["op"] == "aten.log"


def test_state_to_roll_back_and_grad_scaler_are_decided_at_once(device):
    stateful = plugin_that(bool)
    stateful.state_dict = opwatch.hookimpl(lambda self: {"count": 0})
    for plugins, enabled in ({"stateful": stateful}, False), ({}, True):
        model, scaler = without_dropout(device), torch.amp.GradScaler(device.type, enabled=enabled)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        config = {"decide": "late", "plugins": {"nan_check": {"mode": "replay", "action": "skip"}}}
        with monitor_with(plugins | {"lateness": Lateness}, model, optimizer, config) as monitor:
            for batch in poisoned_batches(device, 3):
                optimizer.zero_grad()
                scaler.scale(model(batch["x"], batch["y"])).backward()
                scaler.step(optimizer)
                scaler.update()
        assert not any(monitor.plugin("lateness").late)
        assert [(event["step"], event["op"]) for event in logged(monitor)] == [(3, "aten.log")]


def on_two_ranks(rank, world):
    device, found = "cuda" if dist.get_backend() == "nccl" else "cpu", []
    mesh = init_device_mesh(device, (world,))
    batches = poisoned_batches(device, *([3, 5] if rank else [4]), first_id=100 * rank)
    for wrap in nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh):
        results = []
        for decide in "now", "late":
            model = wrap(without_dropout(device))
            monitor, _ = run(model, batches, decide, after=lambda m, _: rank or m.state_dict())
            dist.barrier()
            state = [*model.parameters(), *model.buffers()]
            local = [(t.to_local() if isinstance(t, DTensor) else t).detach() for t in state]
            results.append((local, [each[:4] for each in story(monitor)[0]]))
        assert same_state(results[1][0], results[0][0]) and results[1][1] == results[0][1]
        found.append(
            (sorted(each[0] for each in results[1][1]), monitor.plugin("lateness").late[-1])
        )
    return found


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_ddp_and_fsdp2_with_a_rank_that_saves_alone(backend):
    assert run_ranks(2, on_two_ranks, backend=backend) == [[([3, 4, 5], True)] * 2] * 2


@pytest.mark.gpu
def test_the_host_never_waits_for_the_step_in_hand():
    class Slow(nn.Linear):
        def forward(self, x, y):
            torch.cuda._sleep(200_000_000)
            return super().forward(x).square().mean()

    idle = []
    batches = poisoned_batches("cuda")
    run(
        Slow(4, 2).cuda(),
        batches,
        "late",
        after=lambda *_: idle.append(torch.cuda.current_stream().query()),
    )
    assert not any(idle[3:])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["replay", "every_op"])
def test_a_step_in_the_loops_own_cuda_graph_is_checked_at_its_end(mode):
    model, batches = without_dropout("cuda"), poisoned_batches("cuda", 4)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x, y, graph = batches[0]["x"].clone(), batches[0]["y"].clone(), torch.cuda.CUDAGraph()
    with pytest.raises(opwatch.NonFiniteError) as raised, checked(model, mode=mode) as monitor:
        with torch.cuda.stream(torch.cuda.Stream()):
            model(x, y).backward()
            optimizer.step()
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            model(x, y).backward()
            optimizer.step()
        for batch in batches[1:]:
            x.copy_(batch["x"])
            graph.replay()
    assert raised.value.finding.step == 4 and "CUDA graph" in raised.value.finding.note
    assert len(read_events(monitor.run_dir, "step")) == 4
