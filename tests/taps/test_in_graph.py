"""Watches and transforms inside compiled code give what they give in eager code."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import opwatch
import opwatch.monitor
from helpers.compiled_runs import (
    EVERYTHING,
    Backend,
    Net,
    assert_same_records,
    in_place,
    inductor_counts,
    observers,
    regional,
    train,
    warnings_of,
    whole,
    wrapped_blocks,
)
from helpers.dump_support import batches, rows
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from opwatch.bus.calls import PROBE


@pytest.mark.parametrize(
    ("compile", "name", "reentrant"),
    [
        (whole, "aot_eager", False),
        (whole, "eager", False),
        (in_place, "eager", True),
        (regional, "aot_eager", False),
        (regional, "aot_eager", True),
        (wrapped_blocks, "aot_eager", None),
    ],
)
def test_records_equal_those_of_an_eager_run(compile, name, reentrant):
    train("eager", observers(every_steps=2), Net(reentrant=reentrant))
    backend = Backend(name)
    train("compiled", observers(every_steps=2), compile(Net(reentrant=reentrant), backend))
    assert_same_records()
    assert rows("compiled/dump")
    assert warnings_of() == []
    # A reentrant checkpoint runs its block with gradients and without.
    assert backend.graphs == (2 if reentrant and compile is regional else 1)
    assert backend.runs >= 4


def test_a_model_that_ran_compiled_before_the_monitor_came():
    train("eager", observers(), Net())
    backend = Backend("eager")
    model = whole(Net(), backend)
    model(torch.ones(8, 4))
    train("compiled", observers(), model, given=False)
    assert_same_records()
    assert (backend.graphs, backend.runs, warnings_of()) == (2, 5, [])
    model(torch.ones(8, 4))
    assert not any("opwatch" in name for each in model.modules() for name in vars(each))


def test_many_layers_share_one_graph_however_they_are_selected():
    select = [f"{kind}:blocks.{i}.fc" for i, kind in enumerate(["module", "grad", "input"] * 4)]
    plugins = {"tensor_stats": {"select": select, "every_steps": 3}}
    train("eager", plugins, Net(12))
    backend = Backend("eager")
    train("compiled", plugins, regional(Net(12), backend))
    assert_same_records()
    assert (backend.graphs, backend.runs) == (1, 4 * 13)


def test_dynamic_shapes():
    def data():
        return [next(batches(1, size, start=10 * size)) for size in (3, 5, 8, 6)]

    plugins = observers(["module:blocks.?", "grad:stem"])
    train("eager", plugins, Net(), data())
    backend = Backend()
    train("compiled", plugins, whole(Net(), backend, dynamic=True), data())
    assert_same_records()
    assert (backend.graphs, backend.runs) == (1, 4)


class Broken(nn.Module):
    """Its graph ends on two views of a module's output."""

    def __init__(self):
        super().__init__()
        self.both, self.act = nn.Linear(2, 4), nn.Tanh()

    def forward(self, x):
        first, second = self.both(x.view(-1, 2, 2)).chunk(2, -1)
        torch._dynamo.graph_break()
        return self.act(first * second).flatten(1)


def test_graph_breaks():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), Broken(), nn.Linear(4, 2))

    plain = Backend()
    train("plain", {}, torch.compile(build(), backend=plain))
    plugins = {"tensor_stats": {"select": EVERYTHING, "every_steps": 2}}
    train("eager", plugins, build())
    backend = Backend()
    train("compiled", plugins, torch.compile(build(), backend=backend))
    assert_same_records()
    assert (backend.graphs, backend.runs) == (plain.graphs, plain.runs)


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")

    def run(folder, compile):
        torch.manual_seed(0)
        sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16, "use_cache": False}
        model = compile(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval())
        data = [{"id": [1, 2], "x": torch.arange(8).view(2, 4)}] * 2
        select = ["module:transformer", "input:*.attn#0", "grad:transformer", "grad:*.c_attn"]
        train(
            folder,
            {"tensor_stats": {"select": select}},
            model,
            data,
            loss=lambda x: model(x).logits.square().mean(),
        )

    run("eager", lambda model: model)
    backend = Backend("eager")
    run("compiled", lambda model: whole(model, backend))
    assert_same_records()
    assert (backend.graphs, backend.runs, warnings_of()) == (1, 2, [])


def test_a_compiled_function_that_calls_the_model_runs_eagerly_with_a_warning():
    train("eager", observers(every_steps=2), Net())
    model, backend = Net(), Backend("eager")
    loss = whole(lambda x: model(x).square().mean(), backend)
    train("compiled", observers(every_steps=2), model, loss=loss)
    assert_same_records()
    assert (backend.graphs, backend.runs, warnings_of()) == (1, 2, ["compiled_runs_eagerly"])


def test_a_compiled_loss_stays_compiled():
    model, backend = Net(), Backend("eager")
    loss = whole(lambda y: y.square().mean(), backend)
    train("compiled", observers(), model, loss=lambda x: loss(model(x)))
    assert (backend.graphs, backend.runs, warnings_of()) == (1, 4, [])


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return torch.vmap(self.fc)(x)


class Branched(Mapped):
    def forward(self, x):
        return torch.cond(x.sum() > 0, self.fc, lambda x: -self.fc(x), (x,))


@pytest.mark.parametrize(("kind", "steps"), [(Mapped, [1, 2, 3]), (Branched, [])])
def test_a_module_out_of_a_probes_reach_is_told_of(kind, steps):
    backend = Backend()
    train("compiled", {"tensor_stats": {"select": ["module:fc"]}}, whole(kind(), backend))
    assert "compiled_values_missed" in warnings_of()
    assert ("compiled_runs_eagerly" in warnings_of()) == bool(steps)
    assert [e["step"] for e in read_events("compiled", "tensor_stats")] == steps
    assert backend.runs == 4 - len(steps)


def test_copies_and_exports_of_a_watched_model_hold_nothing_of_ours():
    model = Net()
    with opwatch.Monitor({"run_dir": "run", "sample_id": "id", "plugins": observers()}, model):
        assert b"opwatch." not in pickle.dumps(model)
        assert vars(copy.deepcopy(model).stem)[PROBE] is None
        exported = torch.export.export(model.stem, (torch.ones(2, 4),), strict=True)
        assert "opwatch" not in exported.graph_module.code


def test_inductor_keeps_every_op_out_of_cuda_graphs():
    from torch._inductor import config
    from torch._inductor.utils import get_op_names

    names = ("enter", "show", "replace", "replace_with_slope")
    ops = {get_op_names(getattr(torch.ops.opwatch, name).default)[0] for name in names}
    with ThreadPoolExecutor() as backward_thread:
        assert ops <= set(
            backward_thread.submit(lambda: config.custom_should_partition_ops).result()
        )


def test_a_bad_step_is_rerun_in_silence_and_skipped():
    def data():
        found = list(batches(4))
        found[2]["x"][1, 0] = torch.inf
        return found

    plugins = {"nan_check": {"mode": "replay", "action": "skip"}, **observers()}
    expected = train("eager", plugins, Net(), data())
    backend = Backend("eager")
    model = train("compiled", plugins, whole(Net(), backend), data())
    assert (backend.graphs, backend.runs) == (1, 4)
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))
    found, wanted = (
        sorted(
            (e["step"], e["name"], e["call"], e["num_nan"])
            for e in read_events(run, "tensor_stats")
        )
        for run in ("compiled", "eager")
    )
    assert found == wanted


def on_ranks(rank, world, kind, plugins):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for folder in ("eager", "compiled"):
        model, backend = Net(), Backend()
        if kind == "ddp":
            torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1  # so that the graph is split
            model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
            model = torch.compile(model, backend=backend) if folder == "compiled" else model
        else:
            model = regional(model, backend) if folder == "compiled" else model
            for module in (*model.blocks, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (world,)))
        train(folder, plugins, model, batches(3, start=100 * rank))
    return backend.runs / backend.graphs


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks(kind):
    plugins = observers(["module:blocks.?", "input:*.act", "grad:blocks.?"], every_steps=2)
    # DDP runs each part of its graph once more, on fake tensors.
    assert run_ranks(2, on_ranks, kind, plugins) == [4 if kind == "ddp" else 9] * 2
    assert_same_records()
    assert warnings_of() == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("reentrant", [None, False])
def test_inductor_on_a_gpu(mode, reentrant):
    def run(folder, compile):
        model = compile(Net(reentrant=reentrant).cuda())
        train(folder, observers(every_steps=2), model, batches(7, device="cuda"))

    run("eager", lambda model: model)
    with inductor_counts() as counts:
        run("compiled", lambda model: whole(model, "inductor", mode=mode))
    assert_same_records()
    assert (counts["graphs"], warnings_of()) == (1, [])
    assert bool(counts["replays"]) == (mode == "reduce-overhead")
