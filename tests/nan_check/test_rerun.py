"""`replay` gives `every_op`'s answer under `skip`, also for what the loop does outside a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.checking import (
    MODES,
    Regressor,
    checked,
    finding_of,
    logged,
    poisoned_batches,
    same_state,
)
from helpers.gloo_ranks import run_ranks

IDS = {"sample_id": "id"}


def spoil(x):
    """NaN for the poisoned sample, in a column."""
    return (x[:, 2:3] + 50).log()


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, x):
        ctx.save_for_backward(x)
        return y / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * spoil(*ctx.saved_tensors), None


def before_the_model(m, x):
    return m["head"](m["body"](spoil(x) * x + torch.randn_like(x))).mean()


def between_modules(m, x):
    return m["head"](F.dropout(m["body"](x), 0.3) * spoil(x)).mean()


def in_the_loss(m, x):
    return F.mse_loss(m["head"](m["body"](x)), spoil(x))


def in_the_losss_backward(m, x):
    return (m["head"](m["body"](x)) * (x[:, 2:3] > -50)).square().sqrt().mean()


def through_a_view_in_place(m, x):
    y = m["head"](m["body"](x)).repeat(1, 2)
    y[:, :1].mul_(spoil(x))
    return y.mean()


def in_a_custom_function(m, x):
    return Halve.apply(m["head"](m["body"](x)), x).mean()


def in_a_reentrant_checkpoint(m, x):
    hidden = checkpoint(lambda h: m["head"](h * spoil(x)), m["body"](x), use_reentrant=True)
    return hidden.mean()


def in_a_gradient_penalty(m, x):
    given = x.clone().requires_grad_()
    y = m["head"](m["body"](given))
    [slope] = torch.autograd.grad(y.sum(), given, create_graph=True)
    return y.mean() + (slope * (x[:, 2:3] > -50)).square().sum(1).sqrt().mean()


def in_a_teachers_target(m, x):
    with torch.no_grad():
        target = m["head"](m["body"].eval()(x)) * spoil(x)
    return (m["head"](m["body"].train()(x)) - target).square().mean()


def with_a_penalty_on_the_weights(m, x):
    return m["head"](m["body"](x)).mean() + (m["head"].weight * spoil(x)).square().sum()


class RootWithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


def in_a_function_without_a_context(m, x):
    return RootWithSetup.apply(m["head"](m["body"](x)).square() + x[:, 2:3] + 50).mean()


def under_autocast(m, x):
    with torch.autocast(x.device.type, torch.float16):
        half = m["head"](m["body"](x)) * 0 + x[:, 2:3].half()
        return (half * half * half).float().mean() / 1e3  # On a GPU, pow would run in float32.


LOSSES = [
    before_the_model,
    between_modules,
    in_the_loss,
    in_the_losss_backward,
    through_a_view_in_place,
    in_a_custom_function,
    in_a_function_without_a_context,
    in_a_reentrant_checkpoint,
    in_a_gradient_penalty,
    in_a_teachers_target,
    with_a_penalty_on_the_weights,
    under_autocast,
]


def build(device="cpu"):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh())
    model = nn.ModuleDict({"body": body, "head": nn.Linear(8, 1)}).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def answer(monitor):
    [event] = logged(monitor)
    fields = "step phase kind op forward_op module source samples whole_batch note"
    return {field: event[field] for field in fields.split()}


@pytest.mark.parametrize("through_batches", [True, False])
@pytest.mark.parametrize("loss_of", LOSSES)
def test_replay_gives_every_ops_answer(loss_of, through_batches, device):
    found, models = [], []
    for mode in MODES:
        (model, optimizer), seen = build(device), []
        batches = poisoned_batches(device, 2, count=4)
        with checked(model, optimizer, mode=mode, action="skip", config=IDS) as monitor:
            for batch in monitor.batches(batches) if through_batches else batches:
                seen.append(batch)
                optimizer.zero_grad()
                loss_of(model, batch["x"]).backward()
                optimizer.step()
        assert len(seen) == 4
        found.append(answer(monitor))
        models.append(model)
    assert found[0]["op"] is not None and found[1] == found[0]
    assert same_state(models[:1], models[1:])


@pytest.mark.parametrize("action", ["skip", "warn", "raise"])
@pytest.mark.parametrize("fault", ["critic", "actor"])
def test_an_actor_that_learns_through_its_critic(fault, action):
    found = []
    for mode in MODES:
        torch.manual_seed(0)
        actor, critic = nn.Linear(4, 2), nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
        target = copy.deepcopy(critic).requires_grad_(False)
        optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (critic, actor)]

        def step(batch, actor=actor, critic=critic, target=target, optimizers=optimizers):
            x = batch["x"]
            weight = {"critic": 1.0, "actor": 1.0} | {fault: spoil(x)}
            chosen = actor(x).tanh()  # made before the critic's update, and used after it
            with torch.no_grad():
                goal = target(torch.cat([x, chosen], 1)) * weight["critic"]
            losses = (
                lambda: F.mse_loss(critic(torch.cat([x, chosen.detach()], 1)), goal),
                lambda: -(critic(torch.cat([x, chosen], 1)) * weight["actor"]).mean(),
            )
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()

        monitor = checked([actor, critic, target], optimizers, mode=mode, action=action, config=IDS)
        finding_of(monitor, step, poisoned_batches("cpu", 2, count=3))
        found.append(answer(monitor))
    assert found[0]["op"] == "aten.log" and found[1] == found[0]


def test_a_rerun_changes_no_tensor_of_the_loops():
    model, optimizer = build()
    total, average = torch.zeros(()), torch.zeros(1, 8)
    with checked(model, optimizer, mode="replay", action="skip") as monitor:
        for batch in monitor.batches(poisoned_batches("cpu", 2)):
            optimizer.zero_grad()
            total += 1
            average.data[0].add_(1)
            model["head"].bias.data.add_(0)
            batch["y"].add_(1)
            in_the_loss(model, batch["x"]).backward()
            optimizer.step()
    assert logged(monitor)[0]["op"] == "aten.log"
    assert total == 6 and (average == 6).all()


@pytest.mark.parametrize("hidden", ["numpy", "compiled"])
def test_a_rerun_that_does_not_cover_the_birth_names_no_op(hidden):
    torch.compiler.reset()
    model = Regressor(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    weigh = torch.compile(lambda loss, x: (loss * spoil(x)).mean(), backend="eager")

    def step(batch):
        optimizer.zero_grad()
        loss, x = model(batch["x"].abs(), batch["y"]), batch["x"]
        if hidden == "compiled":
            weigh(loss, x).backward()
        else:
            (loss * torch.from_numpy(((x.numpy() + 50) ** 0.5).mean(0))).mean().backward()
        optimizer.step()

    monitor = checked(model, optimizer, mode="replay", action="skip", config=IDS)
    finding_of(monitor, step, poisoned_batches("cpu", 2))
    [event] = logged(monitor)
    assert (event["step"], event["op"], event["action"]) == (2, None, "skip")
    assert event["note"]


def test_the_loops_compiled_functions_are_compiled_once_and_never_under_the_mode():
    torch.compiler.reset()
    (model, optimizer), graphs = build(), []
    loss_of = torch.compile(
        lambda y: y.square().mean(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    loss_of(model["head"](torch.ones(3, 8)))
    with checked(model, optimizer, mode="replay") as monitor:
        for batch in monitor.batches(poisoned_batches("cpu")):
            loss_of(model["head"](model["body"](batch["x"] * 2))).backward()
            optimizer.step()
    assert len(graphs) == 1 and not torch._C._len_torch_function_stack()


def test_a_default_device_and_the_scripts_own_mode_may_span_steps():
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    (model, optimizer), seen = build(), []
    with checked(model, optimizer, mode="replay", action="skip") as monitor:
        batches = monitor.batches(poisoned_batches("cpu", 3))
        for context in torch.device("cpu"), Counting(), torch.device("cpu"):
            with context:
                for batch in (next(batches) for _ in range(2)):
                    optimizer.zero_grad()
                    in_the_loss(model, batch["x"]).backward()
                    optimizer.step()
    assert F.mse_loss in seen and not torch._C._len_torch_function_stack()
    assert logged(monitor)[0]["op"] == "aten.log"


class RunningMean(nn.Linear):
    """Keeps a statistic in a frozen parameter, as Keras' batch norm does."""

    def __init__(self, through_data):
        torch.manual_seed(0)
        super().__init__(4, 2)
        self.mean, self.through_data = nn.Parameter(torch.zeros(2), False), through_data

    def forward(self, x):
        y = super().forward(x * spoil(x))
        with torch.no_grad():
            (self.mean.data if self.through_data else self.mean).lerp_(y.mean(0), 0.1)
        return y.square().mean()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_frozen_parameter_that_forward_writes_is_put_back(through_data, bad, mode, device):
    def train(model, batches):
        optimizer = torch.optim.SGD([model.weight, model.bias], 0.001)
        for batch in batches:
            optimizer.zero_grad()
            model(batch["x"]).backward()
            optimizer.step()

    model, twin = (RunningMean(through_data).to(device) for _ in range(2))
    batches = poisoned_batches(device, bad)
    train(twin, batches[:bad] + batches[bad + 1 :])
    with checked(model, mode=mode, action="skip", config=IDS) as monitor:
        train(model, monitor.batches(batches))
    assert same_state([model], [twin])
    found = answer(monitor)
    assert (found["step"], found["op"], found["samples"]) == (bad, "aten.log", [10 * bad + 1])


class Raises(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, y):
        return self.use(y)


USES = {
    "Normal": lambda y: Normal(y, 1.0, validate_args=True).log_prob(y * 0),
    "Categorical": lambda y: Categorical(logits=y.repeat(1, 2), validate_args=True).entropy(),
    "multinomial": lambda y: y * torch.multinomial(y.repeat(1, 2).softmax(1), 1),
    "BCE": lambda y: F.binary_cross_entropy(y.sigmoid(), torch.ones_like(y)),
    "cholesky": lambda y: torch.linalg.cholesky(y[:, :, None].square() + 1),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("use", USES)
def test_pytorch_raises_on_the_nan_before_there_is_a_loss(use, inside, mode):
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 1), *[Raises(USES[use])] * inside)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        y = model(batch["x"])
        (y if inside else USES[use](y)).mean().backward()
        optimizer.step()

    monitor = checked(model, optimizer, mode=mode, action="skip", config=IDS)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        finding_of(monitor, step, poisoned_batches("cpu", 2))
    found = answer(monitor)
    assert (found["step"], found["op"], found["module"]) == (2, "aten.log", "0")
    assert found["samples"] == [21] and "perhaps" not in found["note"]
    assert "NaN born in aten.log" in raised.value.__notes__[0]


@pytest.mark.parametrize("at", [0, 9])
def test_a_nan_that_stops_sampling_during_generation(at):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.transformer.wpe.register_forward_hook(
        lambda _, args, out: out / (args[0] != 2 + at).unsqueeze(-1)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(RuntimeError), checked(model, optimizer, mode="replay") as monitor:
        model.generate(torch.ones(2, 3, dtype=torch.long), do_sample=True, max_new_tokens=20)
    last = logged(monitor)[-1]
    assert (last["op"], last["module"]) == ("aten.div", "transformer.wpe")


def test_another_error_beside_a_harmless_nan_is_not_explained():
    model, optimizer = build()
    with pytest.raises(RuntimeError, match="shape"), checked(model, optimizer, mode="replay") as m:
        model["body"](torch.full((3, 4), torch.nan)).view(5)
    assert not logged(m)


def assert_on_the_device(rank, world):
    model = nn.Sequential(Regressor.Squash(), nn.Linear(4, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        USES["BCE"](model(batch["x"].cuda())).backward()
        optimizer.step()

    with pytest.raises(RuntimeError) as raised:
        finding_of(checked(mode="replay", config=IDS), step, poisoned_batches("cpu", 2))
    return raised.value.__notes__


@pytest.mark.gpu
def test_after_a_device_side_assert_the_step_and_its_samples_are_named():
    [notes] = run_ranks(1, assert_on_the_device)
    assert any("in step 2" in note and "20, 21, 22" in note for note in notes), notes


def overflow_sharded_state(rank, world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    monitor = checked(model, optimizer, mode="replay")
    with pytest.raises(opwatch.NonFiniteError) as raised, monitor:
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.full((1, 1), 1e30)).sum()).backward()
            optimizer.step()
    return raised.value.finding.damage


def test_the_state_inside_a_wrapped_optimizer_is_checked():
    assert run_ranks(2, overflow_sharded_state) == [["state:weight.exp_avg_sq"]] * 2


@pytest.mark.parametrize("fault", ["in the clip", "after it"])
def test_clipping_hundreds_of_parameters_hides_no_fault_from_a_rerun(fault, device):
    found = []
    for mode in MODES:
        model = nn.ModuleList(nn.Linear(4, 1) for _ in range(150)).to(device)
        model.forward = lambda x, model=model: sum(each(x) for each in model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with checked(model, optimizer, mode=mode, action="skip") as monitor:
            for step, x in enumerate(monitor.batches(list(torch.ones(5, 2, 4, device=device)))):
                optimizer.zero_grad()
                model(x).sum().backward()
                limit = torch.nan if (step, fault) == (3, "in the clip") else 1
                norm = nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=limit)
                model[0].bias.grad.div_(norm * (step != 3))
                optimizer.step()
        found.append(answer(monitor))
    assert found[1] == found[0]
    assert found[0]["op"] == ("aten.mul" if fault == "in the clip" else "aten.div_")


def clip_what_another_rank_spoiled(rank, world):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(Regressor.Squash(), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with checked(model, optimizer, mode="replay", action="skip") as monitor:
        for batch in monitor.batches(poisoned_batches("cpu", 2 if rank else -1)):
            optimizer.zero_grad()
            model(batch["x"]).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return [(each["rank"], each["op"]) for each in logged(monitor)]


def test_clipping_is_not_blamed_for_another_ranks_gradients():
    assert {each for found in run_ranks(2, clip_what_another_rank_spoiled) for each in found} == {
        (1, "aten.log")
    }
