"""The plugin on two real processes."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.quantizing import Net, assert_same_bits, config_of, data, sgd, train, watched
from opwatch_plugins.fake_quant import FakeQuantizer
from opwatch_plugins.fake_quant.checkpoint import unpack

AVERAGE = {"observer": "moving_average_abs_max", "bits": 5}
WEIGHTS = config_of({"select": "param:*.weight", "bits": 4, "axis": 1}, export=True)


def batches_of(rank):
    batches = data(6)[rank::2]
    batches[1] = batches[1][: 4 * rank]  # once, rank 0 has no samples
    return batches


def observed(rank, **options):
    model = DistributedDataParallel(Net())
    config = config_of({"select": "input:first", "axis": 1, **AVERAGE}, **options)
    optimizer = sgd(model)
    with opwatch.Monitor(config, model, optimizer) as monitor:
        train(model, optimizer, monitor.batches(batches_of(rank)))
        if rank == 0:  # a collective here would hang
            with torch.no_grad():
                for x in monitor.batches(data(2), training=False):
                    model.module(x * 100)
        return monitor.plugin("fake_quant").state_dict()["states"]


def sharded():
    losses, monitor = watched(WEIGHTS, shard(Net()), data(3))
    return losses, monitor.run_dir


def swept_and_baked(wrap):
    model = wrap(Net())
    config = config_of({"select": "param:*.weight", "bits": 4, "axis": 1}, sweep=True)
    losses, monitor = watched(config, model, data(3))
    monitor.plugin("fake_quant").bake()
    name = f"events-{monitor.plugin('fake_quant').context.rank:03}.jsonl"
    events = map(json.loads, (monitor.run_dir / name).read_text(encoding="utf-8").splitlines())
    errors = [event["output_error"] for event in events if event["event"] == "quant_sweep"]
    return losses, torch.tensor(errors), model(data(1)[0]).detach()


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.shared, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel():
    model = Net()
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"shared.up": ColwiseParallel()})
    with pytest.raises(opwatch.ConfigError) as caught:
        watched(WEIGHTS, model, data(1))
    return str(caught.value)


def borrowing(rank):
    """In step 1 there is one sample for two ranks."""
    model = DistributedDataParallel(Net())
    rules = [{"select": select, **AVERAGE} for select in ("input:first", "grad:first")]
    config, optimizer = config_of(*rules, plugins={"balance": {}}, every_steps=1), sgd(model)
    batches, states = [data(1)[0], data(2)[1][:1]][: 2 - rank], []
    with opwatch.Monitor(config, model, optimizer) as monitor:
        for x in monitor.batches(batches):
            (model(x).mean() * monitor.plugin("balance").loss_weight).backward()
            states.append(unpack(monitor.plugin("fake_quant").state_dict())[0]["grad:first"])
            optimizer.step()
    lines = (monitor.run_dir / f"events-{rank:03}.jsonl").read_text(encoding="utf-8").splitlines()
    stats = [event for event in map(json.loads, lines) if event["event"] == "quant_stats"]
    return states, [event["step"] for event in stats]


def scenarios(rank, world):
    return {
        "shared": observed(rank, share_scales=True),
        "own": observed(rank),
        "sharded": sharded(),
        "swept": [swept_and_baked(wrap) for wrap in (shard, DistributedDataParallel)],
        "borrowing": borrowing(rank),
        "tensor_parallel": tensor_parallel(),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ranks"))
        return run_ranks(2, scenarios)


def state_after(batches):
    quantizer = FakeQuantizer(axis=1, **AVERAGE)
    for x in batches:
        quantizer(x)
    return quantizer.state.flatten()


def test_shared_scales_are_those_of_the_whole_batch(ranks):
    whole = [torch.cat(parts) for parts in zip(batches_of(0), batches_of(1), strict=True)]
    for rank, results in enumerate(ranks):
        assert results["shared"].equal(state_after(whole))
        assert results["own"].equal(state_after(batches_of(rank)))


def test_sharded_weights_are_quantized_and_exported_whole(ranks):
    expected, monitor = watched(WEIGHTS, Net(), data(3))
    losses, run_dir = ranks[0]["sharded"]
    assert_same_bits(losses, expected)
    sharded, whole = (
        load_file(folder / "fake_quant/quantized.safetensors")
        for folder in (run_dir, monitor.run_dir)
    )
    torch.testing.assert_close(sharded, whole)


def test_sweeping_and_baking_under_fsdp2_and_ddp(ranks):
    expected = swept_and_baked(lambda model: model)
    assert len(expected[1]) == 4
    for results in ranks:
        torch.testing.assert_close(results["swept"], [expected] * 2)


def test_a_borrowed_batch_is_not_counted_and_shrinks_no_gradient_scale(ranks):
    (lender, lender_steps), (borrower, borrower_steps) = (each["borrowing"] for each in ranks)
    assert (lender_steps, borrower_steps) == ([0, 0, 1, 1], [0, 0])
    assert borrower[1].equal(borrower[0]) and not lender[1].equal(lender[0])


def test_tensor_parallelism_is_refused_by_name(ranks):
    assert "param:shared.up.weight: a DTensor, as tensor parallelism" in ranks[0]["tensor_parallel"]
