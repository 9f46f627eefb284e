"""`notify`, against a server on loopback."""

import json
import os
import socket
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import torch

import opwatch
from helpers import spiking
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from helpers.webhooks import SECRET, wait_for, webhook
from opwatch_plugins.notify import alerts, formats, sender
from opwatch_plugins.notify.webhook import Webhook, _seconds

PINGS = "<!channel> <@U1> @everyone ``` \n"


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(sender, "PAUSES_S", (0.01, 0.01))
    with webhook() as server:
        yield server


class Teller:
    def __init__(self, config, context):
        self.report = context.report_problem


def train(each_step=None, steps=3, bad=None, plugins=(), wrap=lambda model: model, **options):
    """`each_step` gets the step and `report_problem`."""
    model = wrap(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [
        {"x": torch.ones(2, 3), "id": [f"a{n}", f"b{n}"], "text": ["fine", f"private {PINGS}"]}
        for n in range(steps)
    ]
    if bad is not None:
        batches[bad]["x"][1] = -1
    config = {"run_dir": "run", "sample_id": "id", "sample_content": "text"}
    config["plugins"] = {"notify": options, "teller": {"use": Teller}, **dict(plugins)}
    with opwatch.Monitor(config, model, optimizer) as monitor:
        for step, batch in enumerate(monitor.batches(batches)):
            if each_step:
                each_step(step, monitor.plugin("teller").report)
            model(batch["x"].sqrt()).sum().backward()
            optimizer.step()


def problem_at(*steps):
    return lambda step, report: step in steps and report("odd", f"Odd at {step}.", "Mend it.")


def told(hook):
    return [[(each["type"], each["step"]) for each in body["alerts"]] for body in hook.bodies]


def test_a_healthy_run_says_nothing_unless_its_end_is_asked_for(hook):
    train(lambda step, report: report("meant", "Fine.", "None.", level="info"))
    assert hook.bodies == []
    train(events=["end"], name="exp1")
    assert [body["text"] for body in hook.bodies] == [
        "opwatch: exp1\nstep 3, rank 0: The run has finished after 3 steps"
    ]


@pytest.mark.parametrize("sample_text", [False, True])
def test_a_finding_stands_by_itself(hook, sample_text):
    with pytest.raises(opwatch.NonFiniteError) as stop:
        train(bad=1, plugins={"nan_check": {"mode": "every_op"}}, sample_text=sample_text)
    [body], found = hook.bodies, stop.value.finding
    [alert] = body["alerts"]
    assert (alert["op"], alert["samples"], alert["step"]) == ("aten.sqrt", found.samples, 1)
    for words in "run", "step 1, rank 0", "aten.sqrt", found.source, found.cause, "b1":
        assert words in body["text"]
    assert ("private" in json.dumps(body)) == sample_text
    assert body["run_id"] == read_events("run")[0]["run_id"]


@pytest.mark.parametrize("topic", ["problem", "crash"])
def test_a_spike_that_stops_the_run_is_told_once(hook, topic):
    batches = spiking.data(40)
    batches[35]["y"] *= 100
    beside = {"notify": {"events": [topic, "crash"]}}
    with pytest.raises(opwatch.SpikeError):
        spiking.train(spiking.mlp(), batches, action="raise", beside=beside)
    assert told(hook) == [[(topic, 35)]]


def test_a_crash_has_its_line(hook):
    def crash(step, report):
        json.loads("{" if step else "0")  # fails in a library

    with pytest.raises(ValueError):
        train(crash)
    [[alert]] = [body["alerts"] for body in hook.bodies]
    assert (alert["type"], alert["cause"][:15]) == ("crash", "JSONDecodeError")
    assert alert["source"].endswith(f"test_notify.py:{crash.__code__.co_firstlineno + 1}")


def test_a_stall_is_told_once_and_an_evaluation_is_none(hook):
    def stall(step, report):
        if step == 4:
            wait_for(lambda: hook.bodies)
            time.sleep(0.3)

    train(stall, steps=6, stall_seconds=0.2, stall_factor=2, min_interval_seconds=0)
    assert told(hook).count([("stall", 4)]) == 1

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor({"plugins": {"notify": {"stall_seconds": 1}}}, model, optimizer):
        for _ in range(4):
            model(torch.ones(2)).backward()
            optimizer.step()
        before, until = len(hook.bodies), time.monotonic() + 1.5
        with torch.no_grad():
            while time.monotonic() < until:
                time.sleep(model.eval()(torch.ones(2)).numel() / 100)
    assert len(hook.bodies) == before


def test_a_flood_is_two_messages_and_no_step_waits(hook):
    def flood(step, report):
        report("odd", "Odd.", "Mend it.")
        wait_for(lambda: hook.bodies)  # which has no answer yet
        if step == 49:
            hook.may_answer.set()

    hook.may_answer.clear()
    train(flood, steps=50)
    first, second = hook.bodies
    assert (len(first["alerts"]), len(second["alerts"]), second["left_out"]) == (1, 20, 29)
    assert second["text"].endswith("and 29 more, which opwatch report lists")


def test_what_waited_goes_once_the_interval_is_over(hook):
    def each_step(step, report):
        problem_at(0, 1)(step, report)
        wait_for(lambda: len(hook.bodies) > min(step, 1))

    began = time.monotonic()
    train(each_step, min_interval_seconds=0.5)
    assert told(hook) == [[("problem", 0)], [("problem", 1)]]
    assert hook.times[1] - began >= 0.5


def test_retry_after_is_honoured(hook):
    hook.answers += [(429, {"Retry-After": "0.4"}), (503, {})]
    train(problem_at(1))
    assert told(hook) == [[("problem", 1)]] * 3
    assert hook.times[1] - hook.times[0] >= 0.4
    assert read_events("run", "notify_failed") == []
    assert _seconds(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=20)
    assert [_seconds(text) for text in ("", "soon", "nan", "-3")] == [0] * 4


@pytest.mark.parametrize("trouble", [500, 404, 302, "closed", "silent", "for ever"])
def test_it_gives_up_with_one_warning_that_keeps_the_secret(hook, trouble, monkeypatch, capsys):
    with socket.socket() as closed:
        if (
            trouble == "closed"
        ):  # It is bound, so that the port is nobody else's, but not listening.
            closed.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{closed.getsockname()[1]}/{SECRET}"
            monkeypatch.setenv("OPWATCH_WEBHOOK_URL", url)
        elif trouble == "silent":
            monkeypatch.setattr(sender, "DRAIN_S", 0.2)
            hook.may_answer.clear()
        elif trouble == "for ever":
            hook.answers += [(429, {"Retry-After": "99999"})]
        else:
            hook.answers += [(trouble, {"Location": hook.url})] * 99
        train(problem_at(0, 2), min_interval_seconds=0)
    [warning] = read_events("run", "notify_failed")
    assert str(trouble) in warning["message"] or isinstance(trouble, str)
    assert len(read_events("run", "step")) == 3
    files = [path.read_text() for path in Path("run").rglob("*") if path.is_file()]
    assert SECRET not in "".join([*files, *capsys.readouterr()])


@pytest.mark.parametrize(
    "url",
    [
        "",
        f"ftp://127.0.0.1/{SECRET}",
        f"127.0.0.1/{SECRET}",
        f"http://127.0.0.1/a {SECRET}",
        f"http://127.0.0.1:{SECRET}/",
        f"http://me:{SECRET}@127.0.0.1/",
        f"http://[{SECRET}/",
    ],
)
def test_a_bad_address_is_refused_without_being_shown(url, monkeypatch):
    monkeypatch.setenv("MY_HOOK", url)
    for variable in "MY_HOOK", f"http://127.0.0.1/{SECRET}":
        with pytest.raises(opwatch.ConfigError, match="variable") as refusal:
            opwatch.Monitor({"plugins": {"notify": {"url_env": variable}}})
        assert SECRET not in str(refusal.value)
        assert refusal.value.__context__ is None


def test_a_chat_is_known_by_its_address(monkeypatch):
    """Nothing is posted."""
    forms = {"hooks.slack.com": "slack", "discord.com": "discord", "discord.com.invalid": "json"}
    for host, form in forms.items():
        monkeypatch.setenv("MY_HOOK", f"https://{host}/x")
        assert Webhook("notify", "MY_HOOK").format == form


@pytest.mark.parametrize("form", ["slack", "discord", "json"])
def test_no_text_can_ping_or_overflow(form):
    words = PINGS + "\U0001f600" * 400
    fields = dict.fromkeys(("kind", "module", "source", "cause", "advice", "title"), words)
    alert = alerts.Alert(type="problem", step=1, rank=0, samples=[words], texts=[words], **fields)
    body = formats.body(form, {"run": words}, [alert] * 30, 0)
    text = body["content" if form == "discord" else "text"]
    assert len(text.encode("utf-16-le")) <= 4000 or form == "slack"
    assert "channel" in text
    assert "and 29 more" in text
    assert not any(ping in text for ping in ("@everyone", "<@U1"))
    if form == "discord":
        assert (text.count("```"), body["allowed_mentions"]) == (2, {"parse": []})
    else:
        assert "<!channel" not in text


@pytest.mark.parametrize("text", ["it's private", 'say "private"\nit\'s \\', "private " * 30])
def test_a_problem_loses_the_text_that_it_quotes(text):
    sample = {"text": text, "worst_tokens": [{"text": "priv'"}]}
    message = f"""sample o'a 'b ({text[:60]!r}) is a layer's worst, at 3 {"priv'"!r}"""
    event = {"step": 1, "rank": 0, "message": message, "evidence": {"samples": [sample]}}
    hidden = alerts.of_problem(event, with_text=False)
    assert hidden.title == "sample o'a 'b (...) is a layer's worst, at 3 ..."
    assert alerts.of_problem(event, with_text=True).texts == [text]
    unknown = event | {"message": f"sample 7 ({text!r})", "evidence": None, "samples": [7]}
    assert alerts.of_problem(unknown, with_text=False).title == "sample 7 (...)"


def on_ranks(rank, world, variables):
    os.environ.update(variables)
    sender.GATHER_S = 0.5

    def each_step(step, report):
        if step == 1:
            report("loop", f"Rank {rank} says so.", "Mend it.")
            report("sample", "Odd.", "Drop it.", samples=[f"s{rank}"], named_by="id")
            wait_for(lambda: len(list(Path("run").rglob("*.json"))) == 3)
            torch.distributed.barrier()
        if step == 2:
            raise KeyError("both")

    outbox = Path("run/notify/outbox-000")
    outbox.mkdir(parents=True, exist_ok=True)
    (outbox / "not-before").write_text("1e10")  # so that all waits for the end, however slow
    with pytest.raises(KeyError):
        train(each_step, wrap=torch.nn.parallel.DistributedDataParallel)


def test_ranks_tell_each_thing_once(hook):
    run_ranks(2, on_ranks, hook.variables)
    [body] = hook.bodies
    assert sorted((each["kind"] or each["type"], each["samples"]) for each in body["alerts"]) == [
        ("crash", []),
        ("loop", []),
        ("sample", ["s0"]),
        ("sample", ["s1"]),
    ]
