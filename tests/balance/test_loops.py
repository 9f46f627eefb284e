"""What the loop is handed, which loops are balanced, and what is logged."""

import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import opwatch
from helpers.batch_cases import SETTINGS, assert_same, keyed, rich_batch
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

EVEN = {"run_dir": "run", "plugins": {"balance": {"timeout": 30}}}


def move_rich_batches(rank, world, device):
    shard = [[range(0, 7), range(7, 9)], [range(20, 23)], []][rank]
    seen, spy = [], mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    calls = spy.start().call_args_list
    for strategy in ("even", "fill_empty", "cost"):
        config = SETTINGS | {"plugins": {"balance": {"strategy": strategy, "length": "rows"}}}
        with opwatch.Monitor(config) as monitor:
            for batch in monitor.batches(rich_batch(ids, device) for ids in shard):
                ids = batch["id"].tolist()
                assert_same(batch, rich_batch(ids, device))
                seen.append((ids, monitor.plugin("balance").loss_weight))
    groups = (call.kwargs.get("group") or call.args[4] for call in calls)
    routes = zip(
        (call.args[0].device.type for call in calls), map(dist.get_backend, groups), strict=True
    )
    return seen, {(kind, str(backend)) for kind, backend in routes}


@pytest.mark.parametrize(
    ("device", "backend", "routes"),
    [
        ("cpu", "gloo", {("cpu", "gloo")}),
        pytest.param("cuda", "nccl", {("cpu", "gloo"), ("cuda", "nccl")}, marks=pytest.mark.gpu),
    ],
)
def test_all_fields_move_together(device, backend, routes):
    results = run_ranks(3, move_rich_batches, device, backend=backend)
    assert [taken for _, taken in results] == [routes] * 3
    steps = list(zip(*(seen for seen, _ in results), strict=True))
    assert len(steps) == 6
    for first, last in zip(steps[::2], steps[1::2], strict=True):
        assert sorted(i for ids, _ in first for i in ids) == [*range(7), 20, 21, 22]
        assert [w for _, w in first] == pytest.approx([len(ids) * 0.3 for ids, _ in first])
        assert sorted((w, ids) for ids, w in last) == [(0, [7]), (1.5, [7]), (1.5, [8])]


def move_torchrec_batches(rank, world):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.datasets.utils import Batch

    def collate(ids):
        labels = torch.tensor(ids)
        return Batch(labels[:, None] / 2, keyed(ids, KeyedJaggedTensor), labels)

    table = EmbeddingBagConfig(200, 4, "table", feature_names=["user", "item"])
    model, seen = EmbeddingBagCollection([table], is_weighted=True), []
    with opwatch.Monitor(EVEN) as monitor:
        for batch in monitor.batches(map(collate, [[[0, 1, 2, 3, 4], [5, 6]], [[7]]][rank])):
            seen.append(batch.labels.tolist())
            expected = collate(seen[-1])
            assert_same(batch, expected)
            assert_same(*(model(b.sparse_features).values() for b in (batch, expected)))
    return seen


def test_torchrecs_batches_move():
    if importlib.util.find_spec("torchrec") is None:
        pytest.skip("needs torchrec")
    assert run_ranks(2, move_torchrec_batches) == [[[0, 1, 2], [5]], [[7, 3, 4], [6]]]


def move_constants(rank, world):
    cases = {"same": (1 + 2 * rank, 5), "still": (2, rank), "stale": (1 + 2 * rank, rank)}
    for name, (size, longest) in cases.items():
        batch = {"x": torch.ones(size), "source": "web"}
        with opwatch.Monitor(EVEN | {"run_dir": name}) as monitor:
            list(monitor.batches([batch | {"longest": longest}] * 2))


def test_a_constant_that_a_move_makes_stale_is_a_warning():
    run_ranks(2, move_constants)
    assert not read_events("same", "balance_constant") + read_events("still", "balance_constant")
    warnings = read_events("stale", "balance_constant")
    assert ["the field 'longest'" in event["message"] for event in warnings] == [True, True]


def count_collectives(rank, world):
    loader = [torch.ones(3, 2), torch.ones(3, 2), torch.ones(5 - 4 * rank, 2)]
    calls = []
    with (
        opwatch.Monitor(EVEN) as monitor,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as sizes,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as data,
    ):
        for batch, own in zip(monitor.batches(loader), loader, strict=True):
            calls.append((sizes.call_count, data.call_count, batch is own))
    return calls


def test_even_batches_cost_one_exchange_and_are_logged():
    assert run_ranks(2, count_collectives) == [[(1, 0, True), (2, 0, True), (3, 1, False)]] * 2
    names = "sizes_before", "sizes_after", "costs_before", "costs_after", "bytes_moved"
    assert [[event[name] for name in names] for event in read_events("run", "balance")] == [
        [[3, 3], [3, 3], [3, 3], [3, 3], 0],
        [[3, 3], [3, 3], [3, 3], [3, 3], 0],
        [[5, 1], [3, 3], [5, 1], [3, 3], 16],
    ]


def move_large_batches(rank, world):
    with opwatch.Monitor(EVEN) as monitor:
        loader = [torch.arange(size) for size in (2, 6000, 4)] if rank else []
        return [batch.tolist() for batch in monitor.batches(loader)]


def test_sizes_that_outgrow_the_buffer():
    for high, low, size in zip(*run_ranks(2, move_large_batches), (2, 6000, 4), strict=True):
        assert (low, high) == (list(range(size // 2)), list(range(size // 2, size)))


def validate(rank, world):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    images = DataLoader(torch.arange(21.0)[rank::world, None], batch_size=5)
    config = {"plugins": {"balance": {"accumulation": 4}}}
    counted, weights = [], []
    with opwatch.Monitor(config, model, optimizer) as monitor, torch.no_grad():
        for batch in monitor.batches(images, training=False):
            model(batch)
            weights.append(monitor.plugin("balance").loss_weight)
            counted += [] if monitor.plugin("balance").borrowed else batch.flatten().tolist()
    return counted, weights


def test_21_validation_images_count_as_21():
    (first, first_weights), (second, second_weights) = run_ranks(2, validate)
    assert sorted(first + second) == list(range(21))
    assert (first_weights, second_weights) == ([1, 1, 2], [1, 1, 0])


def evaluate_alone(rank, world, how):
    model = nn.Linear(1, 1)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sizes = []

    def evaluate():
        model.train(how != "eval mode")
        with torch.set_grad_enabled(how != "no_grad"):
            for batch in DataLoader(torch.ones(7, 1), batch_size=7) if rank == 0 else ():
                with torch.no_grad():
                    sizes.append(len(model(batch)))
        model.train()

    with opwatch.Monitor(EVEN, wrapped, optimizer) as monitor:
        monitor.watch_loaders()
        for _ in range(2):
            for batch in DataLoader(torch.ones(4 * rank, 1), batch_size=4):
                (wrapped(batch).mean() * monitor.plugin("balance").loss_weight).backward()
                optimizer.step()
                sizes.append(len(batch))
                if how == "inside the training loop":
                    evaluate()
            if how != "inside the training loop":
                evaluate()
    return sizes


@pytest.mark.parametrize("how", ["no_grad", "eval mode", "inside the training loop"])
def test_inferred_evaluation_may_run_on_one_rank(how):
    assert run_ranks(2, evaluate_alone, how) == [[2, 7, 2, 7], [2, 2]]


def train_in_eval_mode(rank, world, from_the_start):
    model = nn.Linear(1, 1).train(not from_the_start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sizes = []
    with opwatch.Monitor(EVEN, model, optimizer) as monitor:
        model.eval()
        for batch in monitor.batches([torch.ones(1 + 2 * rank, 1)] * 3):
            model(batch).mean().backward()
            optimizer.step()
            sizes.append(len(batch))
    return sizes


def test_a_model_that_was_always_in_eval_mode_is_balanced():
    assert run_ranks(2, train_in_eval_mode, True) == [[2, 2, 2]] * 2


def test_training_that_looked_like_evaluation_is_balanced_from_its_second_step():
    assert run_ranks(2, train_in_eval_mode, False) == [[1, 2, 2], [3, 2, 2]]
    assert len(read_events("run", "balance_late")) == 2


def test_one_process_changes_nothing():
    loader = [torch.ones(3), 7, {"x": torch.ones(2), "y": torch.ones(1)}]
    config = {"run_dir": "run", "plugins": {"balance": {"accumulation": 2}}}
    with opwatch.Monitor(config) as monitor:
        for batch, own in zip(monitor.batches(loader), loader, strict=True):
            assert batch is own and monitor.plugin("balance").loss_weight == 1
    assert not read_events("run", "balance")


@pytest.mark.parametrize(("span", "ends"), [(1, [0, 1, 2, 3, 4]), (2, [1, 3, 4]), (5, [4])])
def test_one_process_knows_its_windows_and_fetches_ahead_only_if_asked(span, ends):
    with opwatch.Monitor({"plugins": {"balance": {"accumulation": span}}}) as monitor:
        balance, batches = monitor.plugin("balance"), monitor.batches(range(5))
        assert len(batches) == 5
        for _ in range(2):
            assert [i for i in batches if balance.ends_window and balance.ends_window] == ends
        source = iter(range(4))
        assert [(i, next(source)) for i in monitor.batches(source)] == [(0, 1), (2, 3)]


def train_with_trainer(rank, world):
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=1)
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, None, data)
    with (
        pytest.raises(opwatch.ConfigError, match="Trainer without OpwatchCallback"),
        opwatch.Monitor(EVEN),
    ):
        trainer.train()
    return trainer.state.global_step


def test_hugging_faces_trainer_is_refused():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    assert run_ranks(1, train_with_trainer) == [0]
