"""Quantizing inside a compiled graph trains as it does in eager code."""

import copy

import pytest
import torch
from torch import nn

from helpers.compiled_runs import Backend, Net, inductor_counts, regional, train, warnings_of, whole
from helpers.dump_support import batches
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from opwatch_plugins.fake_quant import FakeQuantizer

RULES = [
    {"select": "param:blocks.1.*", "skip": True},
    {"select": "param:*.weight", "bits": 4, "axis": 0},
    {"select": "input:*.fc", "observer": "ema_abs_max", "zero_clipped_grad": True, "rate": 0.5},
    {"select": "module:blocks.?#0", "observer": "moving_average_abs_max"},
    {"select": "grad:*.act", "bits": 6, "rounding": "stochastic"},
]


def plugins(**options):
    return {"fake_quant": {"rules": RULES, "every_steps": 1, **options}}


def assert_same_reports(tolerance=1e-3):
    def reports(run):
        events = read_events(run, "quant_stats")
        return {
            (e["rank"], e["step"], e["name"], e["calls"], e["elements"]): e["scale"] for e in events
        }

    assert reports("eager")
    assert reports("compiled") == pytest.approx(reports("eager"), rel=tolerance)


def assert_same_weights(model, expected, **tolerances):
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()), **tolerances)


@pytest.mark.parametrize(
    ("compile", "name", "reentrant"),
    [(whole, "aot_eager", False), (regional, "aot_eager", False), (regional, "eager", True)],
)
def test_training_equals_that_of_an_eager_run(compile, name, reentrant):
    expected = train("eager", plugins(start_step=1, freeze_step=3), Net(reentrant=reentrant))
    backend = Backend(name)
    model = compile(Net(reentrant=reentrant), backend)
    train("compiled", plugins(start_step=1, freeze_step=3), model)
    assert_same_weights(model, expected)
    assert_same_reports()
    assert (backend.graphs, warnings_of()) == (2 if reentrant else 1, [])
    assert backend.runs >= 4


class ReadsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x.to(self.fc.weight.dtype)) @ self.fc.weight


def test_a_weight_that_one_call_reads_twice_counts_once_and_a_sweep_compiles_nothing():
    options = {"fake_quant": {"rules": RULES[1:2], "every_steps": 1, "sweep": True}}
    expected, backend = train("eager", options, ReadsTwice()), Backend("eager")
    assert_same_weights(train("compiled", options, whole(ReadsTwice(), backend)), expected)
    assert_same_reports()
    assert (backend.graphs, backend.runs) == (1, 4)


def test_a_skipped_step_takes_the_observers_back():
    def run(folder, model):
        data = list(batches(4))
        data[2]["x"][1, 0] = torch.inf
        checked = {"nan_check": {"mode": "replay", "action": "skip"}, **plugins()}
        return train(folder, checked, model, data)

    backend = Backend("eager")
    assert_same_weights(run("compiled", whole(Net(), backend)), run("eager", Net()))
    assert (backend.graphs, backend.runs) == (1, 4)


def with_quantizers(reentrant=None):
    model = Net(reentrant=reentrant)
    for block in model.blocks:
        block.skip = FakeQuantizer(4, observer="ema_abs_max", rate=0.5, zero_clipped_grad=True)
    return model


def train_alone(model, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in batches(5, device=device):
        model(batch["x"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


def as_floats(state):
    return [each.view(torch.float32) for each in state]


@pytest.mark.parametrize("compile", [whole, regional])
def test_the_module_needs_no_graph_break_and_no_monitor(compile):
    model, backend = with_quantizers(reentrant=False), Backend()
    found = train_alone(compile(copy.deepcopy(model), backend))
    assert model.blocks[0].skip.scale is None
    torch.testing.assert_close(as_floats(found), as_floats(train_alone(model)))
    assert backend.graphs == 1


def on_ranks(rank, world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    backend = Backend("eager")
    for folder, model in ("eager", Net()), ("compiled", regional(Net(), backend)):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (world,)))
        train(folder, plugins(share_scales=True), model, batches(3, start=100 * rank))
    return backend.graphs, backend.runs


def test_fsdp2():
    assert run_ranks(2, on_ranks) == [(1, 9)] * 2
    assert_same_reports()


def test_no_op_returns_a_tuple_which_a_cuda_graph_cannot_take():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("opwatch::")]
    ops = [getattr(torch.ops.opwatch, name.partition("::")[2]).default for name in names]
    assert {len(op._schema.returns) for op in ops} == {0, 1}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode, device):
    if (device.type, mode) == ("cpu", "reduce-overhead"):
        pytest.skip("CUDA graphs need a GPU")

    def run(folder, compile):
        model = compile(with_quantizers(reentrant=False).to(device))
        return train(folder, plugins(start_step=1), model, batches(6, device=device))

    expected = run("eager", lambda model: model)
    with inductor_counts() as counts:
        model = run("compiled", lambda model: whole(model, "inductor", mode=mode))
    assert_same_weights(model, expected, rtol=1e-2, atol=1e-3)
    assert_same_reports(1e-2)
    assert (counts["graphs"], warnings_of()) == (1, [])
    assert bool(counts["replays"]) == (mode == "reduce-overhead")
