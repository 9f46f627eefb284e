"""Each sample's loss is right, under the right name, however the loop computes its loss."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import opwatch
from helpers.spiking import data, mlp, monitor_for, stored, train
from helpers.support import read_events

ROWS, TOKENS, WORDS = 4, 6, 11


def tokens(steps=4, device="cpu"):
    draw, batches = torch.Generator().manual_seed(0), []
    for step in range(steps):
        ids = torch.randint(WORDS, (ROWS, TOKENS), generator=draw)
        lengths = torch.randint(2, TOKENS + 1, (ROWS, 1), generator=draw)
        targets = ids.roll(1, 1).masked_fill(torch.arange(TOKENS) >= lengths, -100)
        names = torch.arange(ROWS) + step * ROWS
        batches.append({"id": names.to(device), "ids": ids.to(device), "to": targets.to(device)})
    return batches


class Language(nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.loss = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS), loss

    def forward(self, ids, to=None, position_ids=None):
        logits = self.head(self.embed(ids))
        return logits if to is None else self.loss(logits, to)


def by_token(logits, to, **options):
    return F.cross_entropy(logits.mT, to, reduction="none", **options)


def flat(logits, to, **options):
    return F.cross_entropy(logits.flatten(0, 1), to.flatten(), **options)


def masked_by_hand(logits, to):
    picked = logits.log_softmax(-1).gather(-1, to.clamp(min=0)[..., None])[..., 0]
    return -(picked * (to >= 0)).sum() / (to >= 0).sum()


SEQUENCE_LOSSES = {
    "flat": flat,
    "transposed": lambda logits, to: nn.CrossEntropyLoss()(logits.mT, to),
    "sum over count": lambda logits, to: flat(logits, to, reduction="sum") / (to >= 0).sum(),
    "scaled": lambda logits, to: flat(logits, to) / 4,
    "smoothed": lambda logits, to: flat(logits, to, label_smoothing=0.2),
    "by hand": masked_by_hand,
    "each sequence": lambda logits, to: (by_token(logits, to).sum(1) / (to >= 0).sum(1)).mean(),
    "tokens first": lambda logits, to: flat(logits.transpose(0, 1).contiguous(), to.T),
    "checkpointed": lambda logits, to: checkpoint(flat, logits, to, use_reentrant=False),
}


def check_sequences(name, device, wrap=lambda model: model, inside=True):
    model, batches, expected = Language(SEQUENCE_LOSSES[name]).to(device), tokens(5, device), []
    running = wrap(model)

    def loss_of(_, batch):
        with torch.no_grad():
            logits = F.linear(model.embed.weight[batch["ids"]], model.head.weight, model.head.bias)
            each = by_token(logits, batch["to"], label_smoothing=0.2 * (name == "smoothed"))
            expected.extend((each.sum(1) / (batch["to"] >= 0).sum(1)).tolist())
        if inside:
            return running(batch["ids"], batch["to"])
        return model.loss(running(batch["ids"]), batch["to"])

    rows = stored(train(model, batches, loss_of, decide="late"))
    assert [row["id"] for row in rows] == list(map(str, range(5 * ROWS)))
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4)
    assert [row["count"] for row in rows] == [n for b in batches for n in (b["to"] >= 0).sum(1)]


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", SEQUENCE_LOSSES)
def test_a_sequence_has_the_mean_over_its_counted_tokens(name, inside, device):
    check_sequences(name, device, inside=inside)


@pytest.mark.parametrize(
    ("name", "dynamic"), [("flat", True), ("sum over count", False), ("by hand", False)]
)
def test_a_loss_inside_a_compiled_graph(name, dynamic):
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": dynamic}
    check_sequences(name, "cpu", lambda model: torch.compile(model, **options))


def test_a_graph_whose_loss_cannot_be_taken_apart_runs_as_it_was(monkeypatch):
    def refuse(elements, like):
        raise RuntimeError("another version of PyTorch")

    monkeypatch.setattr("opwatch.losses.compiled._compact", refuse)
    torch.compiler.reset()
    error = torch.compile(lambda a, b: F.mse_loss(a, b), backend="aot_eager", fullgraph=True)
    batches = list(torch.randn(40, 4, 2))
    monitor = train(nn.Linear(2, 2), batches, lambda model, x: error(model(x), x), settings={})
    assert len(read_events(monitor.run_dir, "step")) == 40
    assert len(read_events(monitor.run_dir, "sample_losses_hidden")) == 1


def test_a_compiled_loss_over_images():
    torch.compiler.reset()
    model, expected = nn.Conv2d(2, 2, 1), []
    error = torch.compile(lambda a, b: F.mse_loss(a, b), backend="aot_eager", fullgraph=True)

    def loss_of(model, images):
        out = model(images)
        expected.extend((out - images).square().mean((1, 2, 3)).tolist())
        return error(out, images)

    rows = stored(train(model, list(torch.randn(3, 4, 2, 5, 5)), loss_of, settings={}))
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4)
    assert {row["count"] for row in rows} == {50}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_loss_that_inductor_compiles(mode):
    torch.compiler.reset()
    check_sequences("flat", "cuda", lambda model: torch.compile(model, mode=mode, fullgraph=True))


def errors(out, batch):
    return out - batch["y"]


def entropy(out, batch):
    return F.cross_entropy(out, batch["label"], reduction="none")


def bits(batch):
    return (batch["y"] > 0).float()


# Each loss, with that of each sample.
LOSSES = {
    "mse": (lambda o, b: F.mse_loss(o, b["y"]), lambda o, b: errors(o, b).square().mean(1)),
    "l1": (lambda o, b: nn.L1Loss()(o, b["y"]), lambda o, b: errors(o, b).abs().mean(1)),
    "huber": (
        lambda o, b: F.huber_loss(o, b["y"], "sum", 0.5),
        lambda o, b: F.huber_loss(o, b["y"], "none", 0.5).mean(1),
    ),
    "classes": (lambda o, b: F.cross_entropy(o, b["label"]), entropy),
    "binary": (
        lambda o, b: F.binary_cross_entropy_with_logits(o, bits(b)),
        lambda o, b: F.binary_cross_entropy_with_logits(o, bits(b), reduction="none").mean(1),
    ),
    "negated": (lambda o, b: -o[:, 0].tanh().mean(), lambda o, b: -o[:, 0].tanh()),
    "along an axis": (lambda o, b: entropy(o, b).mean(dim=0), entropy),
    "two terms": (
        lambda o, b: (F.cross_entropy(o, b["label"]) + 0.5 * F.mse_loss(o, b["y"])) / 8,
        lambda o, b: entropy(o, b) + 0.5 * errors(o, b).square().mean(1),
    ),
    "beside a metric": (
        lambda o, b: (F.mse_loss(o, b["y"]), F.cross_entropy(o, b["label"]))[1],
        entropy,
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_of_rows(name, device):
    (loss, each), expected = LOSSES[name], []

    def loss_of(model, batch):
        out = model(batch["x"])
        expected.extend(each(out.detach(), batch).tolist())
        return loss(out, batch)

    rows = stored(train(mlp().to(device), data(4, device=device), loss_of))
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_penalty_on_a_weight_with_as_many_rows_is_no_samples_loss():
    expected = []

    def loss_of(model, batch):
        out = model(batch["x"])
        expected.extend(entropy(out.detach(), batch).tolist())
        return F.cross_entropy(out, batch["label"]) + model.fc.weight.square().sum()

    rows = stored(train(mlp(), data(3), loss_of))
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4)


def test_packed_documents_have_a_loss_each(device):
    model, batches, expected = Language().to(device), tokens(4, device), []
    positions = torch.tensor([0, 1, 0, 1, 2, 3], device=device).expand(ROWS, -1)

    def loss_of(model, batch):
        logits = model(batch["ids"], position_ids=batch["position_ids"])
        each = by_token(logits.detach(), batch["ids"])
        expected.extend(part.mean().item() for row in each for part in row.split([2, 4]))
        return flat(logits, batch["ids"])

    rows = stored(train(model, [b | {"position_ids": positions} for b in batches], loss_of))
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4)
    spans = [(row["id"], row["start"], row["stop"], row["count"]) for row in rows]
    assert spans[-3:] == [("14", 2, 6, 4), ("15", 0, 2, 2), ("15", 2, 6, 4)]


def sorting(samples):
    return torch.stack(sorted(samples, key=lambda each: each[0].item()))


@pytest.mark.parametrize(
    ("collate", "shuffles"), [(None, False), (torch.stack, False), (sorting, False), (None, True)]
)
def test_indices_follow_a_collator_and_a_loop_that_reorder(collate, shuffles, device):
    torch.manual_seed(0)
    dataset, model = list(torch.randn(24, 8)), mlp().to(device)
    loader = DataLoader(dataset, 4, shuffle=True, collate_fn=collate)

    def loss_of(model, batch):
        return model((batch.flip(0) if shuffles else batch).to(device)).square().mean()

    frozen = torch.optim.SGD(model.parameters(), 0.0)
    rows = stored(train(model, loader, loss_of, frozen, settings={}, decide="late"))
    losses = {row["dataset_index"]: row["loss"] for row in rows}
    expected = model(torch.stack(dataset).to(device)).square().mean(1).tolist()
    assert losses == pytest.approx(dict(enumerate(expected)), rel=1e-4)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, to):
        ctx.shape = logits.shape
        return flat(logits, to)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape), None


def chunked(logits, to):
    parts = zip(logits.flatten(0, 1).chunk(TOKENS), to.flatten().chunk(TOKENS), strict=True)
    return sum(F.cross_entropy(*part, reduction="sum") for part in parts)


@pytest.mark.parametrize("loss", [Fused.apply, chunked])
def test_a_hidden_loss_is_told_of_once(loss):
    monitor = train(Language(loss), tokens(12), lambda model, b: model(b["ids"], b["to"]))
    assert stored(monitor) == []
    assert len(read_events(monitor.run_dir, "sample_losses_hidden")) == 1


def test_no_logits_outlive_their_step_and_nothing_stays_registered():
    alive = []

    def loss_of(model, batch):
        assert not any(each() for each in alive)
        logits = model(batch["ids"])
        alive.append(weakref.ref(logits.untyped_storage()))
        return flat(logits, batch["to"]) + logits.square().mean()

    before = torch._C._dispatch_dump("aten::mean")
    gc.disable()
    try:
        assert len(stored(train(Language(), tokens(), loss_of))) == 4 * ROWS
    finally:
        gc.enable()
    assert torch._C._dispatch_dump("aten::mean") == before


def test_the_view_the_selector_and_the_cap():
    beside = {
        "dump": {"fields": {"each": "loss#samples"}},
        "tensor_stats": {"select": ["loss#samples"]},
    }
    monitor = train(mlp(), data(3), beside=beside)
    with opwatch.load_run(monitor.run_dir) as run:
        assert {"attempt", "step", "rank", "id", "dataset_index", "row"} < {*run.samples.columns}
        means = run.sql("SELECT avg(loss), sum(count) FROM samples GROUP BY step ORDER BY step")
        losses = [loss for (loss,) in run.sql("SELECT loss FROM steps ORDER BY step").fetchall()]
        assert means.fetchall() == [(pytest.approx(loss), 128) for loss in losses]
        stats = run.sql("SELECT mean FROM stats WHERE name = 'loss#samples' ORDER BY step")
        assert [mean for (mean,) in stats.fetchall()] == pytest.approx(losses)
        pairs = run.sql('SELECT loss, "each" FROM samples JOIN fields USING (id)').fetchall()
        assert len(pairs) == 96 and all(a == pytest.approx(b) for a, b in pairs)
    capped = train(mlp(), data(20), samples_mb=0.006)
    assert 0 < len(stored(capped)) < 640
    assert sum(p.stat().st_size for p in capped.run_dir.glob("*/*.parquet")) <= 0.006 * 2**20
    assert len(read_events(capped.run_dir, "samples_stopped")) == 1


def test_only_samples_can_be_picked_from_the_loss():
    with pytest.raises(opwatch.ConfigError, match="only `loss#samples`"):
        monitor_for(beside={"tensor_stats": {"select": ["loss#rows"]}})


def test_a_loss_over_pairs_belongs_to_the_pair():
    torch.manual_seed(0)
    pairs, model = list(torch.randn(12, 2, 8)), mlp(1)
    loader = DataLoader([{"good": good, "bad": bad} for good, bad in pairs], 4, shuffle=True)

    def loss_of(model, batch):
        good, bad = model(torch.cat([batch["good"], batch["bad"]]))[:, 0].chunk(2)
        return -F.logsigmoid(good - bad).mean()

    rows = stored(
        train(model, loader, loss_of, torch.optim.SGD(model.parameters(), 0.0), settings={})
    )
    expected = [F.softplus(model(bad) - model(good)).item() for good, bad in pairs]
    losses = {row["dataset_index"]: row["loss"] for row in rows}
    assert losses == pytest.approx(dict(enumerate(expected)), rel=1e-4)


@pytest.mark.parametrize("packing", [False, True])
def test_trls_default_loss(packing):
    pytest.importorskip("trl")
    from helpers import trl_runs
    from opwatch.integrations.transformers import OpwatchCallback

    trainer = trl_runs.sft(count=5, packing=packing, max_length=12, logging_steps=1)
    callback = OpwatchCallback({"plugins": {"spike_check": {}}}, trainer)
    trainer.add_callback(callback)
    trainer.train()
    rows = stored(callback.monitor)
    assert sorted(row["count"] for row in rows) == sorted(len(trl_runs.text(n)) for n in range(5))
    assert {row["dataset_index"] for row in rows} == set(range(len(trainer.train_dataset)))
    first = [row for row in rows if row["step"] == 0]
    mean = sum(row["loss"] * row["count"] for row in first) / sum(row["count"] for row in first)
    assert mean == pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-3)
