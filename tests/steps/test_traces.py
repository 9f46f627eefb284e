"""Neither a skip nor a rerun leaves a trace."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import opwatch
from helpers.checking import MODES, Regressor, checked, logged, poisoned_batches, same_state
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events

DDP = nn.parallel.DistributedDataParallel


def train(model, optimizer, batches, closure=False):
    torch.manual_seed(1)
    for batch in batches:

        def evaluate(batch=batch):
            optimizer.zero_grad()
            (loss := model(batch["x"], batch["y"])).backward()
            return loss

        if closure:
            assert optimizer.step(evaluate).dim() == 0
        else:
            evaluate()
            optimizer.step()


class Counting(torch.optim.Optimizer):
    """Counts in its groups and on itself, and decays weights that have no gradient too."""

    def __init__(self, parameters):
        super().__init__(parameters, {"k": 0})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.calls += 1
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                p.mul_(0.99).sub_(p.grad / (group["k"] + self.calls) / 100)
        return loss


class Lookahead(torch.optim.Optimizer):
    """Like the usual ones, it wraps another and never calls `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.01)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, {}, {}
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]
        self.calls = self.param_groups[0]["since"] = 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.calls += 1
        loss, group = self.inner.step(closure), self.param_groups[0]
        group["since"] += 1
        if group["since"] % 2 == 0:
            for slow, fast in zip(self.slow, group["params"], strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 1 / self.calls))
        return loss


@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize(
    ("kind", "closure"), [(Counting, False), (Counting, True), (Lookahead, False)]
)
def test_a_skip_under_an_optimizer_with_state_of_its_own(kind, closure, bad):
    def build():
        model = Regressor()
        optimizer = kind(model.parameters())
        optimizer.param_groups[0].setdefault("lr", 1.0)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it takes a reference to `step`
        return model, optimizer

    (model, optimizer), twin, batches = build(), build(), poisoned_batches("cpu", bad)
    train(*twin, batches[:bad] + batches[bad + 1 :], closure)
    with checked(model, optimizer if bad else None, mode="replay", action="skip") as monitor:
        train(model, optimizer, monitor.batches(batches), closure)
    assert same_state([model], [twin[0]]) and optimizer.calls == 5
    assert [event["step"] for event in logged(monitor)] == [bad]


@pytest.mark.parametrize("mode", MODES)
def test_a_skip_under_opacus(mode):
    opacus = pytest.importorskip("opacus")

    def build():
        model = Regressor(norm=False)
        loader = torch.utils.data.DataLoader([(torch.ones(4),)] * 18, batch_size=3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )[:2]

    (model, optimizer), twin, batches = build(), build(), poisoned_batches("cpu", 2)
    train(*twin, batches[:2] + batches[3:])
    with checked(model, mode=mode, action="skip") as monitor:
        train(model, optimizer, monitor.batches(batches))
    assert same_state([model], [twin[0]])
    assert [(event["step"], event["op"]) for event in logged(monitor)] == [(2, "aten.log")]


@pytest.fixture
def numpy_generator():
    original = np.random.get_bit_generator()
    yield np.random.set_bit_generator
    np.random.set_bit_generator(original)


@pytest.mark.parametrize("name", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_a_skip_and_its_bundle_with_any_numpy_bit_generator(name, numpy_generator):
    model, drawn = Regressor(), []
    model.register_forward_pre_hook(lambda *_: drawn.append(np.random.normal()))
    numpy_generator(getattr(np.random, name)(0))
    with checked(model, action="skip") as monitor:
        train(model, torch.optim.SGD(model.parameters(), 0.01), poisoned_batches("cpu", 1, count=3))
    assert drawn[0] != drawn[1] == drawn[2]
    numpy_generator(np.random.MT19937(1))
    opwatch.load_bundle(logged(monitor)[0]["bundle"]).restore_random()
    assert np.random.normal() == drawn[1]


class Noisy(Regressor):
    """Draws from generators of every sort, and notes things on itself."""

    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(0)
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        hidden = torch.Generator().manual_seed(1)
        self.draw_hidden = lambda: torch.poisson(torch.ones(()), hidden)
        self.calls, self.history = 0, []

    def forward(self, x, y):
        noise = torch.rand((), generator=self.own) + self.numpy.random() + self.python.random()
        self.calls += 1
        self.history.append(float(noise + self.draw_hidden()))
        return super().forward(x, y) + noise


def test_a_rerun_advances_no_generator_and_notes_nothing_on_the_model():
    model, twin, batches = Noisy(), Noisy(), poisoned_batches("cpu", 2)
    train(twin, torch.optim.SGD(twin.parameters(), 0.0), batches)
    with checked(model, mode="replay", action="warn") as monitor:
        train(model, torch.optim.SGD(model.parameters(), 0.0), batches)
    assert logged(monitor)[0]["op"] == "aten.log"
    assert (model.calls, model.history) == (6, twin.history)


def test_a_rerun_draws_what_the_models_own_generator_drew():
    class Unlucky(nn.Linear):
        def forward(self, x, y):
            return super().forward(x).mean() / (torch.rand((), generator=self.own) > 0.2)

    model = Unlucky(4, 1)
    model.own = torch.Generator().manual_seed(0)
    with pytest.raises(opwatch.NonFiniteError) as raised, checked(model, mode="replay"):
        train(model, torch.optim.SGD(model.parameters(), 0.01), poisoned_batches("cpu", count=40))
    assert raised.value.finding.op == "aten.div"


class DropsALayer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.sometimes, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, keep):
        hidden = self.first(x)
        return self.last(self.sometimes(hidden) if keep else hidden)


def overflow_routinely(model, period):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for at, batch in enumerate(poisoned_batches("cpu", count=10)):
        with torch.autocast("cpu", torch.float16):
            loss = (model(batch["x"], at % period == 0).float() - 3).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16


def hook_with_hidden_state(state, bucket):
    return default_hooks.allreduce_hook(None, bucket)


def under_ddp(rank, world):
    for option, period in ("find_unused_parameters", 2), ("static_graph", 1):
        model, twin = (DDP(DropsALayer(), **{option: True}) for _ in range(2))
        overflow_routinely(twin, period)
        with checked(model, mode="replay") as monitor:
            overflow_routinely(model, period)
        assert same_state([model], [twin]) and not logged(monitor)

    def build(hook):
        model = DDP(Regressor(norm=False))
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state if "powerSGD" in hook.__name__ else None, hook)
        return model, torch.optim.SGD(model.parameters(), 0.01)

    warned, batches = [], poisoned_batches("cpu", *[3] * rank, first_id=100 * rank)
    for hook in (
        powerSGD_hook.powerSGD_hook,
        default_hooks.allreduce_hook,
        hook_with_hidden_state,
    ):
        (model, optimizer), twin = build(hook), build(hook)
        train(*twin, batches[:3] + batches[4:])
        with checked(model, mode="replay", action="skip") as monitor:
            train(model, optimizer, batches)
        assert same_state([model], [twin[0]]), hook
        dist.barrier()
        events = read_events(monitor.run_dir, "state_not_restored")
        warned.append([hook.__name__ in each["message"] for each in events if each["rank"] == rank])
    return warned


def test_ddps_reducer_and_communication_hooks():
    assert run_ranks(2, under_ddp) == [[[], [], [True]]] * 2


class Sharpness(torch.optim.Optimizer):
    """Like SAM: it moves along the gradients in hand, calls its closure there, and comes back."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        moves = [p.grad / 100 for p in weights]
        torch._foreach_add_(weights, moves)
        with torch.enable_grad():
            closure(clear=True)
        torch._foreach_sub_(
            weights, [a + p.grad / 100 for a, p in zip(moves, weights, strict=True)]
        )


def test_a_skip_under_an_optimizer_that_moves_before_its_closure():
    def sharpen(model, batches):
        torch.manual_seed(1)
        optimizer = Sharpness(model.parameters())
        for batch in batches:

            def closure(clear, batch=batch):
                optimizer.zero_grad(clear)
                model(batch["x"], batch["y"]).backward()

            closure(True)
            optimizer.step(closure)

    model, twin, batches = Regressor(), Regressor(), poisoned_batches("cpu", 2)
    sharpen(twin, batches[:2] + batches[3:])
    with checked(model, mode="replay", action="skip") as monitor:
        sharpen(model, monitor.batches(batches))
    assert same_state([model], [twin])


def test_a_skip_clears_the_gradients_of_an_optimizer_that_steps_later():
    model = Regressor()
    often, rarely = (torch.optim.SGD(m.parameters(), 0.01) for m in (model.body, model.head))
    with checked(model, [often, rarely], mode="replay", action="skip") as monitor:
        train(model, often, monitor.batches(poisoned_batches("cpu", 1)))
    assert len(logged(monitor)) == 1 and model.head.weight.grad.isfinite().all()


def test_a_rerun_changes_no_tensor_that_a_module_holds_and_runs_no_accumulation_hook():
    model, accumulated = Regressor(), []
    model.seen = torch.zeros(())
    model.register_forward_pre_hook(lambda module, _: module.seen.add_(1) is None or None)
    model.head.weight.register_post_accumulate_grad_hook(accumulated.append)
    with checked(model, mode="replay", action="warn") as monitor:
        train(model, torch.optim.SGD(model.parameters(), 0.01), poisoned_batches("cpu", 5))
    assert (logged(monitor)[0]["op"], model.seen, len(accumulated)) == ("aten.log", 6, 6)


def probe_on_rank_zero(rank, world):
    model, probe = DDP(Regressor(norm=False)), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with checked(mode="replay", action="skip"):
        train(model, optimizer, poisoned_batches("cpu", count=2))
        if rank == 0:
            probe(torch.ones(2, 4)).sum().backward()
            torch.optim.SGD(probe.parameters(), 0.01).step()
        dist.barrier()
    return probe.weight.grad is not None


def test_one_rank_may_train_a_model_of_its_own():
    assert run_ranks(2, probe_on_rank_zero, seconds=60) == [True, False]
