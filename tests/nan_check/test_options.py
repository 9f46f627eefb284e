"""Actions, narrowing, `strict`, and the warnings about values that do no damage."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import opwatch
from helpers import nan_cases
from helpers.checking import MODES, Regressor, checked, finding_of, logged, poisoned_batches
from helpers.probes import learn, line_of, small_run
from helpers.support import read_events


def train(monitor, *bad, count=6, device="cpu", model=None):
    model = model or Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        model(batch["x"], batch["y"]).backward()
        optimizer.step()

    batches = poisoned_batches(device, *bad, count=count)
    for batch in batches:
        batch["text"] = [f"sample {number}" for number in batch["id"].tolist()]
    return finding_of(monitor, step, batches)


@pytest.mark.parametrize("mode", MODES)
def test_every_field_of_a_finding(mode, device):
    monitor = checked(mode=mode, config={"sample_id": "id", "sample_content": "text"})
    finding = train(monitor, 2, device=device)
    assert (finding.step, finding.rank, finding.phase, finding.kind) == (2, 0, "forward", "nan")
    assert (finding.dtype, finding.shape, finding.indices) == ("float32", [3, 4], [[1, 2]])
    assert finding.counts == {"nan": 1, "posinf": 0, "neginf": 0}
    assert str(finding.values) == "[nan]"
    assert finding.cause == "log of a negative number"
    assert (finding.samples, finding.contents) == ([21], ["sample 21"])
    assert [finding.path[at]["op"] for at in (0, -1)] == ["aten.log", "aten.mean"]
    assert finding.damage[:2] == ["loss", "buffer:body.1.running_mean"]
    error = pickle.loads(pickle.dumps(opwatch.NonFiniteError(finding)))
    assert str(error).startswith("NaN born in aten.log (forward) at step 2")


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_field_of_the_batch_is_named(mode, device):
    model = Regressor().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = poisoned_batches("cpu")
    batches[3]["y"][2] = torch.inf

    def step(batch):
        model(batch["x"].to(device), batch["y"].to(device, non_blocking=True)).backward()
        optimizer.step()

    finding = finding_of(checked(mode=mode, config={"sample_id": "id"}), step, batches)
    assert (finding.phase, finding.op, finding.kind) == ("input", None, "inf")
    assert (finding.tensor, finding.samples, finding.indices) == ("batch:y", [32], [[2, 0]])


@pytest.mark.parametrize("mode", MODES)
def test_warn_goes_on_and_does_not_report_the_consequences(mode, device):
    monitor = checked(mode=mode, action="warn")
    assert train(monitor, 2, count=30, device=device) is None
    assert [(e["step"], e["op"], e["level"]) for e in logged(monitor)] == [
        (2, "aten.log", "warning")
    ]
    assert len(read_events(monitor.run_dir, "step")) == 30


@pytest.mark.parametrize("mode", MODES)
def test_warn_repeats_itself_less_and_less(mode):
    class Offset(nn.Linear):
        def forward(self, x, y):
            return super().forward(x).mean() + (x + 50).log().mean()

    monitor = checked(mode=mode, action="warn")
    train(monitor, *range(1, 30), count=30, model=Offset(4, 1))
    assert [event["step"] for event in logged(monitor)] == [1, 2, 3, 10]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({"ops": ["log"]}, True),
        ({"ops": ["aten.addmm"]}, False),
        ({"skip_ops": ["aten.l*"]}, False),
        ({"modules": ["squash"]}, True),
        ({"modules": ["."]}, True),
        ({"modules": ["body"]}, False),
        ({"skip_modules": ["squash"]}, False),
        ({"skip_modules": ["body"]}, True),
        ({"phases": ["forward"]}, True),
        ({"phases": ["backward", "optimizer"]}, False),
    ],
    ids=str,
)
def test_a_birth_that_is_left_out_is_only_a_warning(options, stops, mode):
    monitor = checked(mode=mode, **options)
    finding = train(monitor, 2)
    assert (finding and finding.op) == ("aten.log" if stops else None)
    assert [event["level"] for event in logged(monitor)] == ["error" if stops else "warning"]
    assert not read_events(monitor.run_dir, "selector_unmatched")


@pytest.mark.parametrize("mode", MODES)
def test_steps_outside_the_range_are_not_checked(mode):
    assert train(checked(mode=mode, start_step=2, end_step=3), 2).op == "aten.log"
    monitor = checked(mode=mode, end_step=2)
    assert train(monitor, 2) is None
    assert not logged(monitor)


def test_a_glob_that_matches_nothing_is_reported():
    monitor = checked(modules=["body", "haed"], skip_ops=["aten.lgo"])
    train(monitor)
    events = read_events(monitor.run_dir, "selector_unmatched")
    assert {event["selector"] for event in events} == {"haed", "aten.lgo"}


def test_globs_are_not_judged_by_a_pass_over_the_data_alone():
    with checked(modules=["0", "haed"]) as monitor:
        mean = sum(monitor.batches([torch.ones(3, 2)] * 2)).mean()
        model = torch.nn.Sequential(torch.nn.Linear(2, 1))
        model(torch.ones(3, 2) - mean).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    events = read_events(monitor.run_dir, "selector_unmatched")
    assert [event["selector"] for event in events] == ["haed"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mode": "replay", "strict": True}, "strict needs"),
        ({"start_step": 3, "end_step": 3}, "no step"),
    ],
)
def test_options_that_contradict_each_other(options, text):
    with pytest.raises(opwatch.ConfigError, match=text):
        checked(**options)


def test_strict_reports_harmless_values(device):
    model, optimizer = small_run(device)

    def step(number):
        x = torch.ones(3, 4, device=device)
        masked = x.masked_fill(x > (number != 2), -torch.inf).exp()
        learn(model, optimizer, (masked - 2 * (number == 3)).sqrt().nan_to_num())

    assert finding_of(checked(), step) is None
    finding = finding_of(checked(strict=True), step)
    assert (finding.step, finding.op, finding.kind) == (2, "aten.masked_fill", "inf")


def test_strict_needs_no_training(device):
    with pytest.raises(opwatch.NonFiniteError, match="log of zero"), checked(strict=True):
        torch.zeros(2, device=device).log()


@pytest.mark.parametrize("mode", MODES)
def test_bad_evaluation_output_is_a_warning(mode, device):
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with checked(mode=mode, config={"sample_id": "id"}) as monitor:
        for batch in monitor.batches(poisoned_batches(device, count=2)):
            learn(model, optimizer, batch["x"])
            with torch.no_grad():
                for held_out in monitor.batches(poisoned_batches(device, 3), training=False):
                    model(held_out["x"])
    expected = ("warning", "aten.log" if mode == "every_op" else None, [31])
    assert [(e["level"], e["op"], e["samples"]) for e in logged(monitor)] == [expected] * 2


def test_an_overflow_that_a_division_hides_is_a_warning_once_for_each_line(device):
    model, optimizer = small_run(device)

    def step(number):
        x = torch.full((3, 4), 300.0 if number else 1.0, dtype=torch.half, device=device)
        rms = x * (x * x).mean(-1, keepdim=True).rsqrt()
        gate = 1 / (1 + x.exp())
        learn(model, optimizer, (rms + gate + 1 / (x * 0).reciprocal()).float())

    monitor = checked()
    assert finding_of(monitor, step) is None
    events = logged(monitor)
    assert [e["source"] for e in events] == [line_of(step, "rms ="), line_of(step, "gate =")]
    assert {(e["level"], e["step"], e["cause"]) for e in events} == {
        ("warning", 1, "float16 overflow")
    }


def test_a_loop_that_catches_the_error_can_go_on():
    case, steps = nan_cases.log_of_saturated_sigmoid(), []
    with checked():
        for number in range(case.steps):
            try:
                case.step(number)
            except opwatch.NonFiniteError as error:
                steps.append(error.finding.step)
    assert steps == [2]


@pytest.mark.parametrize("mode", MODES)
def test_no_activation_is_kept_alive(mode, device):
    model, alive = Regressor().to(device), []
    for module in model.modules():
        module.register_forward_hook(
            lambda _, args, out: (
                alive.append(weakref.ref(out.untyped_storage())) if out.dim() else None
            )
        )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gc.disable()
    try:
        with checked(model, optimizer, mode=mode, action="skip") as monitor:
            for batch in monitor.batches(poisoned_batches(device, 2)):
                model(batch["x"], batch["y"]).backward()
                assert alive and not any(ref() is not None for ref in alive)
                optimizer.step()
                optimizer.zero_grad()
    finally:
        gc.enable()
