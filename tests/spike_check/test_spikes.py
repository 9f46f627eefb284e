"""A spike is told of once, with its samples and its proof, and is acted on as the config says."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.spiking import data, found, mlp, monitor_for, problems, skipped, squared_error, train
from helpers.support import read_events

AT, NAN_CHECK = 20, {"nan_check": {"mode": "replay"}}


def with_bad_sample(steps=AT + 8, device="cpu", seed=1):
    batches = data(steps, seed=seed, device=device)
    batches[AT]["y"][5] *= 300
    return batches


def with_bad_batches(*steps, device="cpu", count=AT + 8, seed=1):
    batches = data(count, seed=seed, device=device)
    for step in steps:
        batches[step]["y"] += 5
    return batches


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def unwatched(batches, device, clips=False):
    model = mlp().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        squared_error(model, batch).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


@pytest.mark.parametrize("clips", [False, True])
def test_a_bad_sample_is_named_and_proved_and_training_is_unchanged(clips, device):
    model, batches = mlp().to(device), with_bad_sample(device=device)
    clip = (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)) if clips else None
    [problem] = problems(train(model, batches, after_backward=clip, beside=NAN_CHECK))
    assert (problem["kind"], problem["step"]) == ("bad_sample", AT)
    assert (problem["samples"], problem["named_by"]) == ([f"1-{AT}-5"], "id")
    assert same_weights(model, unwatched(batches, device, clips))

    before, batch = unwatched(batches[:AT], device, clips), batches[AT]
    errors = (before(batch["x"]) - batch["y"]).square()
    evidence = problem["evidence"]
    for key, kept in ("grad_norm", errors), ("grad_norm_without", errors[torch.arange(32) != 5]):
        gradients = torch.autograd.grad(kept.sum() / 128, before.parameters(), retain_graph=True)
        assert evidence[key] == pytest.approx(nn.utils.get_total_norm(gradients).item(), rel=1e-3)
    assert evidence["verdict"] == "data"
    bundle = opwatch.load_bundle(evidence["bundle"])
    assert torch.equal(bundle.batch["y"], batch["y"].cpu())
    assert bundle.finding.samples == problem["samples"]


def test_the_proof_allows_for_accumulation_and_a_loss_scale():
    model, batches = mlp(), with_bad_sample(AT + 2)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 64.0)
    with monitor_for(model, optimizer) as monitor:
        for number, batch in enumerate(monitor.batches(batches)):
            scaler.scale(squared_error(model, batch) / 2).backward()
            if number % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    [problem] = problems(monitor)
    evidence = problem["evidence"]
    assert (problem["step"], problem["samples"]) == (AT // 2, [f"1-{AT}-5"])
    assert evidence["rerun_grad_norm"] == pytest.approx(evidence["grad_norm"], rel=1e-4)
    assert evidence["grad_norm_without"] < 2 * evidence["usual_grad_norm"]


def test_a_late_warning_stays_late_and_says_how_to_get_the_proof(device):
    class Late:
        def __init__(self, config, context):
            self.steps = []

        @opwatch.hookimpl
        def on_step_end(self, step):
            self.steps.append(step.decided_late)

    beside = NAN_CHECK | {"late": {"use": Late}}
    monitor = train(mlp().to(device), with_bad_sample(device=device), decide="late", beside=beside)
    [problem] = problems(monitor)
    assert (problem["step"], problem["samples"]) == (AT, [f"1-{AT}-5"])
    assert "decide: now" in problem["message"] and "verdict" not in problem["evidence"]
    assert all(monitor.plugin("late").steps[2:])


def test_a_sample_is_found_by_its_share_of_the_gradient():
    """Its loss is bounded, and only its input is huge."""
    torch.manual_seed(0)
    model, batches = nn.Linear(8, 4), data(AT + 2)
    batches[AT]["x"][7] *= 1000

    def loss_of(model, batch):
        return (model(batch["x"]) - batch["y"]).mul(3).sin().square().mean()

    [problem] = problems(train(model, batches, loss_of, torch.optim.Adam(model.parameters())))
    assert (problem["kind"], problem["samples"]) == ("bad_sample", [f"1-{AT}-7"])
    assert problem["evidence"]["samples"][0]["gradient_share"] > 0.99


def test_a_spike_that_does_not_repeat_is_not_blamed_on_the_data():
    model, steps = mlp(), iter(range(100))

    def flip_a_bit():
        model.head.weight.grad[0, 0] += 1e6 * (next(steps) == AT)

    monitor = train(model, data(AT + 2), after_backward=flip_a_bit, action="skip")
    [problem] = problems(monitor)
    assert (problem["kind"], problem["evidence"]["verdict"]) == ("bad_batch", "not_reproduced")
    assert (problem["parameters"], skipped(monitor)) == (["head.weight"], [AT])


@pytest.mark.parametrize("decide", ["now", "late"])
def test_skipping_leaves_out_exactly_the_bad_batches(decide, device):
    model, batches = mlp().to(device), with_bad_batches(AT, AT + 3, device=device)
    monitor = train(model, batches, action="skip", decide=decide, beside=NAN_CHECK)
    assert found(monitor) == [("bad_batch", AT), ("bad_batch", AT + 3)]
    assert skipped(monitor) == [AT, AT + 3]
    first = problems(monitor)[0]
    assert (first["action"], first["evidence"]["verdict"]) == ("skip", "reproduced")
    assert sorted(first["samples"]) == sorted(batches[AT]["id"])
    good = [batch for step, batch in enumerate(batches) if step not in (AT, AT + 3)]
    assert same_weights(model, unwatched(good, device))


@pytest.mark.parametrize("decide", ["now", "late"])
def test_raising_keeps_the_weights_from_before(decide, device):
    model, batches = mlp().to(device), with_bad_sample(device=device)
    with pytest.raises(opwatch.SpikeError, match=f"step {AT}.*sample 1-{AT}-5"):
        train(model, batches, action="raise", decide=decide, on_error="disable")
    assert same_weights(model, unwatched(batches[:AT], device))


@pytest.mark.parametrize("decide", ["now", "late"])
def test_a_new_level_is_accepted(decide):
    batches = with_bad_batches(*range(AT, AT + 16), count=AT + 16)
    slow = torch.optim.SGD((model := mlp()).parameters(), 0.005, fused=True)
    steps = skipped(train(model, batches, optimizer=slow, action="skip", decide=decide))
    assert steps[0] == AT and steps[-1] < AT + 10


def test_a_nan_is_left_to_nan_check(device):
    batches = data(AT + 4, device=device)
    batches[AT]["x"][3] = torch.nan
    beside = {"nan_check": {"mode": "replay", "action": "skip"}}
    monitor = train(mlp().to(device), batches, action="skip", beside=beside)
    assert (problems(monitor), skipped(monitor)) == ([], [AT])


def test_the_last_small_batch_of_an_epoch_is_no_spike():
    batches = [b for seed in range(6) for b in (*data(8, seed=seed), *data(1, 1, seed=50 + seed))]
    assert problems(train(mlp(), batches)) == []


def test_reruns_and_messages_are_limited_and_a_sample_is_named_once():
    model, batches = mlp(), data(60)
    for batch in batches[10::2]:
        batch["y"][0] += 100
    monitor = train(model, batches + batches[10:12], optimizer=torch.optim.Adam(model.parameters()))
    told = problems(monitor)
    assert 10 < len(told) < 25 and len({each["samples"][0] for each in told}) == len(told)
    assert sum("verdict" in each["evidence"] for each in told) == 4


def test_the_baselines_travel_in_a_checkpoint(tmp_path):
    model, batches = mlp(), with_bad_batches(AT)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    torch.save(train(model, batches[:AT], optimizer=optimizer).state_dict(), tmp_path / "state")
    monitor = monitor_for(model, optimizer)
    monitor.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    with monitor:
        for batch in monitor.batches(batches[AT : AT + 1]):
            optimizer.zero_grad()
            squared_error(model, batch).backward()
            optimizer.step()
    assert found(monitor) == [("bad_batch", AT)]


def test_a_bad_document_has_its_text_and_its_worst_tokens():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16))
    counting = (torch.randint(16, (30, 8, 1)) + torch.arange(33)) % 16
    counting[25, 2, 12:] = torch.randint(16, (21,))
    batches = [{"tokens": t, "text": [f"text {row}" for row in range(8)]} for t in counting]

    def loss_of(model, batch):
        return F.cross_entropy(model(batch["tokens"][:, :-1]).mT, batch["tokens"][:, 1:])

    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    [problem] = problems(
        train(model, batches, loss_of, optimizer, settings={"sample_content": "text"})
    )
    [sample] = problem["evidence"]["samples"]
    assert (problem["samples"], problem["named_by"], sample["text"]) == ([2], "row", "text 2")
    assert len(sample["worst_tokens"]) == 5 and all(t["at"] >= 11 for t in sample["worst_tokens"])


@pytest.mark.gpu
@pytest.mark.parametrize("action", ["warn", "skip"])
def test_a_healthy_late_step_does_not_wait_for_the_gpu(action):
    model, batches = mlp().cuda(), data(24, device="cuda")
    for number, batch in enumerate(batches):
        batch["id"] = torch.arange(32, device="cuda") + 32 * number
    optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=True)
    with monitor_for(model, optimizer, "late", NAN_CHECK, action=action) as monitor:
        try:
            for number, batch in enumerate(monitor.batches(batches)):
                torch.cuda.set_sync_debug_mode("error" if 5 < number < 23 else "default")
                optimizer.zero_grad()
                squared_error(model, batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert {e["event"] for e in read_events(monitor.run_dir)} == {"start", "step", "end"}


def on_two_ranks(rank, world):
    from torch.distributed.fsdp import fully_shard

    results = {}
    for wrap, decide, action in CASES:
        model = mlp()
        model = nn.parallel.DistributedDataParallel(model) if wrap == "ddp" else fully_shard(model)
        batches = with_bad_sample(seed=2) if rank else data(AT + 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=wrap == "ddp")
        settings = {"sample_id": "id", "run_dir": f"{wrap}-{decide}-{action}"}
        try:
            options = {"decide": decide, "action": action, "settings": settings}
            train(model, batches, optimizer=optimizer, **options)
        except opwatch.SpikeError as error:
            results[decide] = str(error)
        dist.barrier()
    return results


CASES = [
    ("ddp", "now", "warn"),
    ("ddp", "late", "warn"),
    ("ddp", "late", "skip"),
    ("ddp", "now", "raise"),
    ("fsdp", "now", "skip"),
]


def test_all_ranks_act_and_the_samples_rank_tells():
    mine, theirs = run_ranks(2, on_two_ranks)
    assert mine == theirs and f"rank 1: sample 2-{AT}-5" in mine["now"]
    for wrap, decide, action in CASES:
        folder = f"{wrap}-{decide}-{action}"
        [problem] = read_events(folder, "problem")
        assert (problem["rank"], problem["samples"]) == (1, [f"2-{AT}-5"]), folder
        is_proved = (decide, action) != ("late", "warn")
        assert problem["evidence"].get("verdict") == ("data" if is_proved else None), folder
        skips = [(e["rank"], e["step"]) for e in read_events(folder, "step") if e["skipped"]]
        assert action == "raise" or skips == [(0, AT), (1, AT)] * (action == "skip"), folder


def test_the_report_lists_first_what_was_bad_in_every_epoch():
    from typer.testing import CliRunner

    from opwatch.cli import app

    epochs = [data(6) for _ in range(3)]
    for batches in epochs:
        batches[2]["y"][7] += 3
        batches[2]["id"][7] = "<always>"
    epochs[2][4]["y"][1] += 100
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    folder = str(train(model, [b for each in epochs for b in each], optimizer=optimizer).run_dir)
    worst = json.loads(CliRunner().invoke(app, ["report", folder, "--json"]).stdout)[
        "worst_samples"
    ]
    assert (worst[0]["id"], worst[0]["seen"], worst[0]["bad"]) == ("<always>", 3, 3)
    once = next(at for at, each in enumerate(worst) if each["bad"] < each["seen"])
    assert (worst[once]["id"], worst[once]["step"]) == ("1-4-1", 16)
    text = CliRunner().invoke(app, ["report", folder, "--html", "page.html"]).stdout
    assert "bad in 3 of 3 visits" in text and "No failure is on record" not in text
    assert "<td>&lt;always&gt;</td>" in Path("page.html").read_text()


@pytest.mark.parametrize("decide", ["now", "late"])
def test_a_sequence_near_the_limit_is_named_only_if_the_gradient_rises_with_it(decide, device):
    """Each token's loss is given, and so is a pull on a weight, which sets the gradient norm."""
    torch.manual_seed(0)
    losses = 1 + 0.25 * torch.empty(170, 32).exponential_().clamp(max=7)
    losses[:20].clamp_(max=2)  # until a tail can be told from trouble
    pulls = 30 * (1 + 0.05 * torch.randn(170))
    losses[150, 3], pulls[150] = 3.2, 45  # rather high, with a rise
    losses[155, 4] = 3.8  # higher, without one
    losses[160, 5] = 6.0  # far out by itself
    pulls[165] = 45  # a rise alone

    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.pulled = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(()))

        def forward(self, losses):
            margins = losses.expm1().log()[:, None].expand(-1, 64)
            return torch.stack([0 * margins, margins], -1) + self.shift

    def loss_of(model, batch):
        logits = model(batch["loss"]).flatten(0, 1)
        labels = logits.new_zeros(len(logits), dtype=torch.long)
        return F.cross_entropy(logits, labels) + model.pulled * batch["pull"]

    model = Given().to(device)
    batches = [
        {"id": torch.arange(32) + 100 * step, "loss": each.to(device), "pull": float(pull)}
        for step, (each, pull) in enumerate(zip(losses, pulls, strict=True))
    ]
    optimizer = torch.optim.SGD(model.parameters(), 1e-9, fused=True)
    told = problems(train(model, batches, loss_of, optimizer, decide=decide))
    assert [each["samples"] for each in told] == [[15003], [16005]]
    assert all(("verdict" in each["evidence"]) == (decide == "now") for each in told)
