"""Options, the table, compiled code, failures, and what a healthy run pays."""

import gc
import json
import random
import weakref
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers import loop_cases as cases
from helpers.commands import cli  # noqa: F401
from helpers.loop_cases import Custom, Loop, mlp, two_layers
from helpers.support import read_events
from opwatch.plugin import dispatch_modes
from opwatch_plugins.loop_check.rates import Rates
from opwatch_plugins.loop_check.repeats import comes_again_at_once
from opwatch_plugins.loop_check.reporter import in_words

LATE = {"nan_check": {"mode": "replay"}, "loop_check": {}}


def run(case, **options):
    with opwatch.Monitor({"run_dir": "run", "plugins": {"loop_check": options}}) as monitor:
        return case(Loop(monitor.batches))


def problems():
    return [(each["kind"], each["parameters"]) for each in read_events("run", "problem")]


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["gradients_not_zeroed"], None),
        (["gradients_not_zeroed:fc"], cases.HEAD),
        (["gradients_not_zeroed:*.bias", "no_gradient:*"], ["fc.weight", "head.weight"]),
        (["gradients_not_zeroed:*"], None),
    ],
)
def test_ignore(ignore, left):
    run(cases.never_zeroed, ignore=ignore)
    assert problems() == ([] if left is None else [("gradients_not_zeroed", left)])


def test_a_glob_also_matches_a_problems_module():
    run(cases.softmax_layer_before_cross_entropy, ignore=["double_softmax:prob*"])
    assert problems() == []


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [("no_gradients:fc", "did you mean 'no_gradient'"), ("no_gradient:", "lacks a glob")],
)
def test_a_mistake_in_ignore(entry, complaint):
    with pytest.raises(opwatch.ConfigError, match=complaint):
        run(cases.never_zeroed, ignore=[entry])


def test_a_message_groups_parameters_by_module():
    layers = [f"h.{n}.{part}" for n in range(12) for part in ("fc.weight", "fc.bias", "ln.weight")]
    assert in_words(["scale", *layers]) == "scale, h.*.fc (weight, bias), h.*.ln.weight"
    assert in_words([f"{name}.bias" for name in "abcdef"]).endswith("d.bias and 2 more")


def test_what_is_probably_meant_is_info():
    run(cases.linear_probe)
    [found] = read_events("run", "problem")
    assert (found["level"], found["kind"]) == ("info", "parameter_not_in_optimizer")


def test_a_read_of_gradients_is_seen_through_another_function_mode():
    with torch.device("cpu"):
        run(cases.sharpness_aware)
    assert problems() == []


def test_the_table_and_the_report(cli):  # noqa: F811
    def tuned(t):
        blocks = nn.ModuleList(cases.low_rank() for _ in range(3))
        for block in blocks:
            block.base.requires_grad_(False)
        forward = lambda m, x: m.head(sum(each(x) for each in m.blocks))  # noqa: E731
        spare = nn.Linear(2, 2).bfloat16().requires_grad_(False)
        model = Custom(forward, blocks=blocks, head=nn.Linear(4, 4), **{"<b>": spare})
        t.train(model, optimizer=t.adam(blocks), batches=5)

    run(tuned)
    [table] = read_events("run", "trained_parameters")
    assert [tuple(row.values()) for row in table["modules"]] == [
        ("blocks.*.base", "frozen", 6, 108, ["float32"]),
        ("blocks.*.down", "trained", 3, 48, ["float32"]),
        ("blocks.*.up", "trained", 3, 24, ["float32"]),
        ("head", "not in optimizer", 2, 20, ["float32"]),
        ("<b>", "frozen", 2, 6, ["bfloat16"]),
    ]
    text = cli("report", "run", "--html", "page.html")[1]
    assert "72 of 206 parameters are trained" in text and "blocks.*.base" in text
    assert json.loads(cli("report", "run", "--json")[1])["parameters"] == {
        key: table[key] for key in ("trained", "total", "modules")
    }
    with open("page.html", encoding="utf-8") as page:  # noqa: PTH123
        assert "<code>&lt;b&gt;</code></td><td>frozen</td><td>6</td>" in page.read()


def test_a_check_that_fails_leaves_the_others_running(monkeypatch):
    monkeypatch.setattr(Rates, "after_update", lambda *_: 1 / 0)
    run(cases.never_zeroed)
    [failure] = read_events("run", "checks_left_out")
    assert (failure["level"], failure["kinds"]) == ("warning", ["learning_rate_vanished"])
    assert "ZeroDivisionError" in failure["traceback"]
    assert [kind for kind, _ in problems()] == ["gradients_not_zeroed"]


def test_a_healthy_run_has_no_dispatch_mode_and_keeps_no_model():
    modes = []

    def forward(m, x):
        modes.append(dispatch_modes())
        return m.net(x)

    with opwatch.Monitor({"plugins": {"loop_check": {}}}) as monitor:
        model = weakref.ref(
            Loop(monitor.batches).train(Custom(forward, net=cases.moded())).net.norm
        )
        gc.collect()
        gc.collect()  # the first lets go of what was noted about the model
        assert model() is None
    assert modes == [0] * 12


@pytest.mark.parametrize("case", [cases.detached, cases.tested_in_train_mode_at_the_end])
def test_a_verdict_at_the_end_outlives_the_model(case):
    run(lambda t: (case(t) and None, gc.collect()))
    assert [kind for kind, _ in problems()] == [cases.BUGS[case].kind]


@pytest.mark.parametrize("batches", [1, 3, 12])
def test_parameters_and_gradients_can_be_swapped(batches):
    """`to()` does that to sharded ones. It fails for a tensor that has a weak reference."""

    def train(t):
        model = two_layers(lambda m, x: m.head(m.fc(x)), unused=nn.Linear(2, 2))
        optimizer = t.adam([*model.head.parameters(), *model.unused.parameters()])
        t.train(model, optimizer=optimizer, batches=batches)
        for tensor in [each for p in model.parameters() for each in (p.grad, p)]:
            if tensor is not None:
                assert not weakref.getweakrefs(tensor)

    run(train)


def compiled(forward, loss=cases.mse, **parts):
    """Trains it, and returns its weights and whether each step ran the compiled graph."""
    torch.compiler.reset()

    def train(t):
        model, graphs = (
            torch.compile(two_layers(forward, **deepcopy(parts)), backend="aot_eager"),
            [],
        )

        def measured(x, y):
            nodes = [(result := loss(model, x, y)).grad_fn]
            for node in nodes:
                nodes += [parent for parent, _ in node.next_functions if parent]
            graphs.append(any("Compiled" in node.name() for node in nodes))
            return result

        return t.train(model, measured).state_dict(), graphs

    plain, _ = train(Loop())
    weights, graphs = run(train)
    assert graphs == [True] * 12
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)


def test_compiled_code_stays_compiled_and_its_bugs_are_found():
    def forward(m, x):
        return m.head(m.norm(F.dropout(m.fc(x).detach()))).softmax(1)

    compiled(forward, lambda m, x, y: F.cross_entropy(m(x), y.argmax(1)), norm=nn.BatchNorm1d(16))
    assert problems() == [("double_softmax", []), ("no_gradient", cases.FC)]
    line = f"{__file__}:{forward.__code__.co_firstlineno + 1}"
    assert [each["source"] for each in read_events("run", "problem")] == [line, line]


def test_a_rerun_that_does_not_fit_is_left_out():
    def forward(m, x):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return m.head(m.fc(x))

    compiled(forward)
    [notice] = read_events("run", "checks_left_out")
    assert notice["level"] == "info" and "out of memory" in notice["message"]
    assert "double_softmax" in notice["kinds"] and problems() == []


def test_nested_checkpoints_agree_with_themselves():
    def inner(m, x):
        return checkpoint(m.block, checkpoint(m.block, x, use_reentrant=False), use_reentrant=True)

    def forward(m, x):
        return m.head(checkpoint(inner, m, m.fc(x), use_reentrant=False))

    run(lambda t: t.train(two_layers(forward, block=cases.dropping()), batches=3))
    assert problems() == [] and read_events("run", "checks_left_out") == []


def test_no_way_of_sampling_a_fixed_data_set_looks_like_workers():
    draws = random.Random(0)
    for _ in range(600):
        total, size = int(2 ** draws.uniform(2, 11)), draws.choice([1, 2, 4, 16])
        count, way = size * draws.choice([4, 6, 8, 16, 32, 64]), draws.randrange(3)
        if way:
            weights = [1 / (1 + n) ** (way - 1) for n in range(total)]
            order = draws.choices(range(total), weights, k=count)
        else:
            order = [
                n for _ in range(count // total + 1) for n in draws.sample(range(total), total)
            ]
        assert not comes_again_at_once([order[at : at + size] for at in range(0, count, size)])


@pytest.mark.parametrize("workers", [2, 3, 4, 8, 16])
def test_any_number_of_workers_does(workers):
    assert comes_again_at_once([[(at // workers, row) for row in range(8)] for at in range(64)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_host_never_waits(dtype):
    """The looks at steps 4, 8 and 16 and the first judgement of samples are among these steps."""
    model, idle = cases.moded().to("cuda", dtype), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True)
    batches = [tuple(each.to("cuda", dtype) for each in batch) for batch in cases.data(20)]
    config = {"run_dir": "run", "decide": "late", "plugins": LATE}
    with opwatch.Monitor(config) as monitor:
        for step, (x, y) in enumerate(monitor.batches(batches)):
            torch.cuda._sleep(200_000_000)
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            try:
                cases.mse(model, x, y).backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 2 == 0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            idle.append(torch.cuda.current_stream().query())
    assert not any(idle[9:])  # until then, a kernel's first launch may wait
    assert [each["message"] for each in read_events("run") if each["level"] != "info"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("captures_update", [True, False])
def test_the_loops_own_cuda_graph_is_no_reuse_of_gradients(captures_update):
    model, batches = mlp().cuda(), cases.data(12)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    (x, y), graph = (each.cuda() for each in batches[0]), torch.cuda.CUDAGraph()
    with opwatch.Monitor({"run_dir": "run", "plugins": LATE}):
        with torch.cuda.stream(torch.cuda.Stream()):
            cases.mse(model, x, y).backward()
            optimizer.step()
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            cases.mse(model, x, y).backward()
            if captures_update:
                optimizer.step()
        for batch in batches[1:]:
            x.copy_(batch[0])
            graph.replay()
            if not captures_update:
                optimizer.step()
    assert [
        e for e in read_events("run") if e["plugin"] == "loop_check" and e["level"] != "info"
    ] == []
