import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opwatch
from helpers.probes import Block, Net, Ops, learn, line_of, monitor_with, small_run


def watched(model=None, optimizer=None):
    monitor = monitor_with({"ops": Ops}, model, optimizer)
    return monitor, monitor.plugin("ops")


@pytest.mark.parametrize("given", [True, False], ids=["given", "discovered"])
def test_each_op_knows_its_phase_module_and_line(device, given):
    model, optimizer = small_run(device)
    monitor, ops = watched(model, optimizer) if given else watched()
    with monitor:
        learn(model, optimizer, torch.randn(3, 4, device=device))

    forward = ops.named("aten.addmm", "forward")
    assert [op.module for op in forward] == ["blocks.0.fc", "blocks.1.fc", "head"]
    assert forward[0].source == line_of(Block.forward, "self.fc(x)")
    assert forward[2].source == line_of(Net.forward, "self.head(x)")
    backward = ops.named("aten.tanh_backward", "backward")
    assert [(op.module, op.forward) for op in backward] == [
        ("blocks.1", "aten.tanh"),
        ("blocks.0", "aten.tanh"),
    ]
    assert backward[0].source == line_of(Block.forward, "tanh")
    (mean,) = ops.named("aten.mean")
    assert (mean.module, mean.source) == (None, line_of(learn, "mean()"))
    updates = [op for op in ops.seen if op.phase == "optimizer" and op.outputs]
    assert {op.source for op in updates} == {line_of(learn, "optimizer.step()")}


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizer_ops_show_the_tensors_that_they_write(device, kind):
    model, _ = small_run(device)
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    monitor, ops = watched(model, optimizer)
    with monitor:
        learn(model, optimizer, torch.randn(3, 4, device=device))
    written = {id(t) for op in ops.seen if op.phase == "optimizer" for t in op.outputs}
    state = [s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert {id(tensor) for tensor in [*model.parameters(), *state]} <= written


def test_in_place_out_and_unmarked_writes_are_outputs():
    norm, x, out = nn.BatchNorm1d(4), torch.randn(3, 4), torch.empty(3, 4)
    monitor, ops = watched(norm)
    with monitor:
        x.mul_(2)
        torch.exp(x, out=out)
        norm(x)
        norm.eval()(x)
    assert [id(t) for t in ops.named("aten.mul_")[0].outputs] == [id(x)]
    assert [id(t) for t in ops.named("aten.exp")[0].outputs] == [id(out)]
    training, evaluating = ops.named("aten.native_batch_norm")
    assert any(tensor is norm.running_var for tensor in training.outputs)
    assert not any(tensor is norm.running_var for tensor in evaluating.outputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_forward_ops_in_their_modules(device, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def inner(self, x):
            return self.block(x).exp().sin()

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    model = nn.Sequential(nn.Linear(4, 4), Checkpointed()).to(device)
    monitor, ops = watched(model)
    with monitor:
        model(torch.randn(3, 4, device=device)).sum().backward()
    assert [(op.phase, op.module) for op in ops.named("aten.tanh")] == [("forward", "1.block")] * 2
    assert [(op.phase, op.module) for op in ops.named("aten.exp")] == [("forward", "1")] * 2
    (backward,) = ops.named("aten.tanh_backward")
    assert (backward.phase, backward.module, backward.forward) == (
        "backward",
        "1.block",
        "aten.tanh",
    )


def test_double_backward_leads_back_to_the_module(device):
    model, _ = small_run(device)
    x = torch.randn(3, 4, device=device, requires_grad=True)
    monitor, ops = watched(model)
    with monitor:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    second = [op for op in ops.seen if op.forward == "aten.tanh_backward"]
    assert {(op.phase, op.module) for op in second} == {
        ("backward", "blocks.0"),
        ("backward", "blocks.1"),
    }


def test_a_custom_function_belongs_to_the_module_that_applies_it(device):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.cos()

    class Doubler(nn.Module):
        def forward(self, x):
            return Twice.apply(x)

    model = nn.Sequential(nn.Linear(4, 4), Doubler(), nn.Linear(4, 1)).to(device)
    monitor, ops = watched(model)
    with monitor:
        model(torch.randn(3, 4, device=device)).sum().backward()
    (op,) = ops.named("aten.cos")
    assert (op.phase, op.module) == ("backward", "1")
    assert op.source == line_of(Twice.backward, "cos")


def odd_tensors(device):
    x = torch.randn(4, 4, device=device)
    jagged = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    yield torch.sparse.mm(x.relu().to_sparse(), x)
    yield (x.to_sparse() * 2).coalesce().values()
    yield x.to_sparse_csr() @ x
    yield (jagged * 2).sin().values()
    yield torch.nested.nested_tensor([x[:1], x[1:]]).relu().to_padded_tensor(0.0)
    yield torch.fft.fft(x).conj() * 2
    yield x.to(torch.float8_e4m3fn).float()
    yield torch.tensor((torch.empty(3, 4, device="meta") @ x.to("meta")).shape)
    yield torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
    yield torch.func.jvp(torch.exp, (x,), (x,))[1]
    yield torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    with torch.autocast(device.type, torch.bfloat16):
        yield F.linear(x, x)
    with torch.inference_mode():
        yield F.layer_norm(x, (4,)).add_(1)
    if device.type == "cpu":
        yield x.to_mkldnn().relu().to_dense()


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_pass_through(device):
    torch.manual_seed(0)
    expected = list(odd_tensors(device))
    monitor = monitor_with({"ops": Ops}, config={"plugins": {"nan_check": {"strict": True}}})
    with monitor:
        torch.manual_seed(0)
        found = list(odd_tensors(device))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert monitor.plugin("ops").named("aten.sin")


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_passes_through(device):
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 2, 16, 16, device=device)
    monitor = monitor_with({"ops": Ops}, config={"plugins": {"nan_check": {"strict": True}}})
    with monitor:
        found = flex_attention(q, q, q)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, q, q), atol=1e-2, rtol=0)
    assert monitor.plugin("ops").named("higher_order.flex_attention")


def test_the_users_own_mode_may_span_steps():
    model, optimizer = small_run()

    class EveryOther(Ops):
        def __init__(self, config, context):
            super().__init__(config, context)
            context.want_ops(lambda step: step % 2 == 1)

    with monitor_with({"ops": EveryOther}, model, optimizer) as monitor:
        with FlopCounterMode(display=False) as counter:
            for _ in range(3):
                learn(model, optimizer, torch.randn(3, 4))
        assert len(_get_current_dispatch_mode_stack()) == 1
    assert len(monitor.plugin("ops").named("aten.mean")) == 1
    assert counter.get_total_flops() > 0


def global_state():
    from torch.nn.modules import module
    from torch.optim import optimizer

    tables = [
        {name: dict(table) for name, table in vars(owner).items() if name.endswith("_hooks")}
        for owner in (module, optimizer)
    ]
    classes = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.utils.data.DataLoader)
    stance = torch._dynamo.eval_frame._stance.stance
    modes = _get_current_dispatch_mode_stack()
    return tables, [dict(vars(cls)) for cls in classes], torch.autograd.backward, modes, stance


@pytest.mark.parametrize("where", ["nowhere", "forward", "backward", "optimizer"])
def test_leaving_removes_every_hook(where):
    model, optimizer = small_run()
    learn(model, optimizer, torch.randn(3, 4))

    class Failing:
        def __init__(self, config, context):
            context.transform("param:*", lambda selected: selected.value * 1)

        @opwatch.hookimpl
        def on_op(self, op):
            if op.phase == where and op.outputs:
                raise KeyError(where)

    def hooks():
        owners = [*model.modules(), optimizer]
        return [len(v) for each in owners for k, v in vars(each).items() if k.endswith("hooks")]

    before, failed = (global_state(), hooks()), False
    try:
        config = {"plugins": {"nan_check": None}}
        with monitor_with({"failing": Failing}, config=config) as monitor:
            monitor.watch_loaders()
            learn(model, optimizer, torch.randn(3, 4))
    except opwatch.PluginError:
        failed = True
    assert failed == (where != "nowhere")
    assert (global_state(), hooks()) == before


def test_models_are_held_weakly():
    with opwatch.Monitor({"plugins": {"nan_check": {"mode": "replay"}}}):
        model, optimizer = small_run()
        learn(model, optimizer, torch.randn(3, 4))
        alive = weakref.ref(model.head.weight)
        del model, optimizer
        gc.collect()
        assert alive() is None


def test_another_threads_model_calls_are_left_alone():
    model, optimizer = small_run()
    monitor, ops = watched(model, optimizer)
    with monitor:
        thread = threading.Thread(target=model, args=(torch.randn(3, 4),))
        thread.start()
        thread.join()
    assert not ops.named("aten.addmm")


def test_data_parallel_is_refused_by_name():
    model = nn.DataParallel(Net())
    with pytest.raises(opwatch.OpwatchError, match=r"nn\.DataParallel"):
        opwatch.Monitor({}, model)
    with pytest.raises(opwatch.OpwatchError, match=r"nn\.DataParallel"), opwatch.Monitor({}):
        model(torch.randn(3, 4))


def test_two_monitors_at_once_are_refused():
    with opwatch.Monitor({}), pytest.raises(opwatch.OpwatchError, match="already watching"):
        opwatch.Monitor({}).__enter__()


def test_plugins_run_in_the_order_of_the_config():
    order = []

    def named(name):
        class Plugin:
            def __init__(self, config, context):
                pass

            @opwatch.hookimpl
            def on_start(self):
                order.append(name)

            @opwatch.hookimpl
            def on_op(self):
                order.append(name)

            @opwatch.hookimpl
            def on_close(self):
                order.append(name)

        return Plugin

    with monitor_with({name: named(name) for name in "bac"}):
        torch.ones(1)
    assert "".join(order) == "bac" * 3
