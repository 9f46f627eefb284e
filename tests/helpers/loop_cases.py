"""Small training loops with one bug each, and healthy ones that look like them. Model-written.

A case takes a `Loop`, and returns its model. A bug's line, if it names one, ends in `# here`.
"""

import copy
import random
from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset
from torch.utils.data import WeightedRandomSampler as Weighted


class Expected(NamedTuple):
    kind: str
    fields: dict


BUGS, TWINS = {}, []


def bug(kind, **fields):
    return lambda case: BUGS.setdefault(case, Expected(kind, fields)) and case


def twin(case):
    TWINS.append(case)
    return case


class Loop:
    """`watch` is `monitor.batches`, or `iter`."""

    def __init__(self, watch=iter, fused=False):
        self.watch, self.fused = watch, fused
        torch.manual_seed(0)
        random.seed(0)

    def batches(self, count=12, size=16):
        return self.watch(data(count, size))

    def adam(self, trained, lr=0.01):
        trained = trained.parameters() if isinstance(trained, nn.Module) else trained
        return torch.optim.Adam(trained, lr, fused=self.fused or None)

    def train(self, model, loss=None, optimizer=None, batches=12, after=lambda step: None):
        optimizer = optimizer or self.adam(model)
        batches = self.batches(batches) if isinstance(batches, int) else self.watch(batches)
        for step, (x, y) in enumerate(batches):
            optimizer.zero_grad()
            (loss(x, y) if loss else mse(model, x, y)).backward()
            optimizer.step()
            after(step)
        return model


def data(count, size=16):
    return [(x := torch.randn(size, 8), x[:, :4] - x[:, 4:]) for _ in range(count)]


def net(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(outputs=4):
    return net(fc=nn.Linear(8, 16), act=nn.Tanh(), head=nn.Linear(16, outputs))


def deep():
    return net(fc=nn.Linear(8, 16), mid=nn.Linear(16, 16), act=nn.Tanh(), head=nn.Linear(16, 4))


def moded():
    layers = {"fc": nn.Linear(8, 16), "norm": nn.BatchNorm1d(16), "drop": nn.Dropout(0.3)}
    return net(**layers, head=nn.Linear(16, 4))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def two_layers(function, **more):
    return Custom(function, fc=nn.Linear(8, 16), head=nn.Linear(16, 4), **more)


def low_rank():
    parts = {"base": nn.Linear(8, 4), "down": nn.Linear(8, 2, False), "up": nn.Linear(2, 4, False)}
    nn.init.zeros_(parts["up"].weight)
    return Custom(lambda m, x: m.base(x) + m.up(m.down(x)), **parts)


def schedule(optimizer, factor):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    return lambda step: scheduler.step()


FC, HEAD = ["fc.weight", "fc.bias"], ["head.weight", "head.bias"]

# Parameters and optimizers


@bug("parameter_not_in_optimizer", parameters=HEAD, module="head", step=0)
def head_left_out(t):
    return t.train(model := mlp(), optimizer=t.adam(model.fc))


@bug("parameter_not_in_optimizer", parameters=["fc.bias", "head.bias"])
def group_without_decay_forgotten(t):
    model = mlp()
    return t.train(model, optimizer=t.adam([p for p in model.parameters() if p.dim() > 1]))


@bug("parameter_not_in_optimizer", parameters=["layers.0.weight", "layers.0.bias"])
def layers_in_plain_list(t):
    return t.train(
        two_layers(lambda m, x: m.head(m.layers[0](m.fc(x))), layers=[nn.Linear(16, 16)])
    )


@bug("parameter_not_in_optimizer", parameters=FC)
def unfrozen_and_never_added(t):
    model = mlp()
    model.fc.requires_grad_(False)
    unfreeze = lambda step: model.fc.requires_grad_(step >= 20)  # noqa: E731
    return t.train(model, optimizer=t.adam(model.head), batches=44, after=unfreeze)


@bug("parameter_not_in_optimizer", parameters=["weight", "bias"])
def separate_head_forgotten(t):
    model, head = mlp(16), nn.Linear(16, 4)
    return t.train(model, lambda x, y: F.mse_loss(head(model(x)), y))


@bug("parameter_not_in_optimizer", parameters=["positions.weight"])
def positions_forgotten(t):
    def forward(m, x):
        return m.head(m.tokens(x.argmax(1)) + m.positions(torch.arange(16) % 4))

    tables = {"tokens": nn.Embedding(8, 16), "positions": nn.Embedding(4, 16)}
    model = Custom(forward, **tables, head=nn.Linear(16, 4))
    return t.train(model, optimizer=t.adam([model.tokens.weight, *model.head.parameters()]))


@bug("optimizer_holds_stale_parameter", parameters=HEAD)
def head_replaced_under_way(t):
    def replace(step):
        model.head = nn.Linear(16, 4) if step == 10 else model.head

    return t.train(model := mlp(), batches=22, after=replace)


@bug("optimizer_holds_stale_parameter", parameters=HEAD)
def head_replaced(t):
    optimizer = t.adam(model := mlp(10))
    model.head = nn.Linear(16, 4)
    return t.train(model, optimizer=optimizer)


@bug("optimizer_holds_stale_parameter", parameters=FC + HEAD)
def weights_loaded_by_assignment(t):
    optimizer = t.adam(model := mlp())
    model.load_state_dict(mlp().state_dict(), assign=True)
    return t.train(model, optimizer=optimizer)


@bug("optimizer_holds_stale_parameter")
def model_copied_after_optimizer(t):
    optimizer = t.adam(old := mlp())
    t.train(copy.deepcopy(old), optimizer=optimizer)
    return old


@bug("parameter_not_in_optimizer", parameters=[], step=0)
def layer_made_in_forward(t):
    return t.train(Custom(lambda m, x: nn.Linear(16, 4)(m.net(x)), net=mlp(16)))


def with_new_head(t, make):
    def forward(m, x):
        m.head = make(m.head)
        return m.head(m.fc(x))

    return t.train(model := two_layers(forward), optimizer=t.adam(model.fc))


@bug("parameter_not_in_optimizer", parameters=["head.weight"])
def layer_assigned_in_forward(t):
    return with_new_head(t, lambda old: nn.Linear(16, 4))


@twin
def head_replaced_by_its_update(t):
    def updated(head):
        for name, p in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(p.data - 0.1 * (0 if p.grad is None else p.grad)))
        return head

    return with_new_head(t, updated)


@twin
def random_layer_as_augmentation(t):
    return t.train(Custom(lambda m, x: m.net(nn.Linear(8, 8)(x)), net=mlp()))


@bug("parameter_not_in_optimizer", parameters=["shift"])
def parameter_moved_by_itself(t):
    shift = nn.Parameter(torch.zeros(4, dtype=torch.float64)).to(torch.float32)
    return t.train(Custom(lambda m, x: m.net(x) + m.shift, net=mlp(), shift=shift))


@bug("parameter_not_in_optimizer", parameters=["centres"])
def normalised_weights_of_the_loss_forgotten(t):
    centres = nn.Parameter(torch.randn(4, 16))
    model, head = mlp(16), Custom(lambda m, x: x @ F.normalize(m.centres).T, centres=centres)
    return t.train(model, lambda x, y: F.mse_loss(head(model(x)), y))


@twin
def linear_probe(t):
    return t.train(model := deep(), optimizer=t.adam(model.head))


@twin
def only_adapters_given(t):
    return t.train(model := low_rank(), optimizer=t.adam([model.up.weight, model.down.weight]))


@twin
def only_biases_given(t):
    model = deep()
    return t.train(model, optimizer=t.adam([p for p in model.parameters() if p.dim() == 1]))


@twin
def teacher_with_gradients(t):
    model, teacher = mlp(), deep()
    return t.train(model, lambda x, y: F.mse_loss(model(x), teacher(x)))


@twin
def fixed_network_in_the_loss(t):
    model, features = mlp(), nn.Linear(4, 4).eval()
    return t.train(model, lambda x, y: F.mse_loss(features(model(x)), features(y)))


@twin
def head_updated_by_hand(t):
    def update(step):
        for p in model.head.parameters():
            p.data -= 0.1 * p.grad
            p.grad = None

    return t.train(model := mlp(), optimizer=t.adam(model.fc), after=update)


@twin
def master_weights(t):
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = t.adam(masters, 1e-5)
    for p in masters:
        p.grad = torch.zeros_like(p)
    for x, y in t.batches(20):
        model.zero_grad()
        F.mse_loss(model(x.bfloat16()).float(), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad.data.copy_(p.grad)
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    return model


@twin
def progressive_unfreezing(t):
    model = deep().requires_grad_(False)
    optimizer = t.adam(model.head.requires_grad_())

    def unfreeze(step):
        if layer := {10: model.mid, 30: model.fc}.get(step):
            optimizer.add_param_group({"params": layer.requires_grad_().parameters()})

    return t.train(model, optimizer=optimizer, batches=44, after=unfreeze)


@twin
def second_optimizer_joins_later(t):
    model = mlp()
    first, second = t.adam(model.head), t.adam(model.fc)
    for step, (x, y) in enumerate(t.batches(40)):
        model.zero_grad()
        mse(model, x, y).backward()
        for optimizer in [first, second][: 1 + (step > 30)]:
            optimizer.step()
    return model


# Missing gradients


@bug("no_gradient", parameters=FC, module="fc", line=True)
def detached(t):
    return t.train(two_layers(lambda m, x: m.head(m.fc(x).relu().detach())))  # here


@bug("no_gradient", parameters=FC, line=True)
def cut_by_data(t):
    return t.train(two_layers(lambda m, x: m.head(m.fc(x).data.relu())))  # here


@bug("no_gradient", parameters=FC, line=True)
def through_numpy(t):
    def forward(m, x):
        hidden = m.fc(x).cpu().detach().numpy()  # here
        return m.head(torch.from_numpy(hidden).to(x.device))

    return t.train(two_layers(forward))


@bug("no_gradient", parameters=FC, line=True)
def through_numpy_after_an_op_on_that_line(t):
    def forward(m, x):
        hidden = m.fc(x).tanh().double().cpu().detach().numpy()  # here
        return m.head(torch.from_numpy(hidden).to(x))

    return t.train(two_layers(forward))


@bug("no_gradient", parameters=FC, line=True)
def cut_by_argmax(t):
    def forward(m, x):
        return m.head(F.one_hot(m.fc(x).argmax(1), 16).float())  # here

    return t.train(two_layers(forward))


@bug("no_gradient", parameters=["scale"], line=True)
def cut_by_item(t):
    scale = nn.Parameter(torch.ones(()))
    return t.train(two_layers(lambda m, x: m.head(m.fc(x)) * m.scale.item(), scale=scale))  # here


@bug("no_gradient", parameters=FC + HEAD, line=True)
def loss_made_anew(t):
    model = mlp()
    return t.train(model, lambda x, y: mse(model, x, y).detach().requires_grad_())  # here


@bug("no_gradient", parameters=FC, line=True)
def reentrant_checkpoint_on_data(t):
    return t.train(two_layers(lambda m, x: m.head(checkpoint(m.fc, x, use_reentrant=True))))  # here


@bug("no_gradient", parameters=["norm.weight", "norm.bias"])
def layer_never_called(t):
    return t.train(two_layers(lambda m, x: m.head(m.fc(x)), norm=nn.LayerNorm(16)))


@bug("no_gradient", parameters=["norm.weight", "norm.bias"])
def result_not_assigned(t):
    def forward(m, x):
        m.norm(hidden := m.fc(x))
        return m.head(hidden)

    return t.train(two_layers(forward, norm=nn.LayerNorm(16)))


def without_backward(t, update):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches():
        optimizer.zero_grad()
        update(model, mse(model, x, y))
        optimizer.step()  # here
    return model


@bug("no_gradient", parameters=FC + HEAD, step=0, line=True)
def backward_never_called(t):
    return without_backward(t, lambda model, loss: loss.backward)


@twin
def weights_searched_without_gradients(t):
    return without_backward(t, lambda model, loss: model.head.bias.data.add_(torch.randn(4) / 100))


@twin
def schedule_plotted_without_training(t):
    optimizer = t.adam(model := mlp())
    for _ in range(12):
        optimizer.step()
    return model


@bug("zero_gradient", parameters=["down.weight", "up.weight"])
def both_factors_zero(t):
    nn.init.zeros_((model := low_rank()).down.weight)
    return t.train(model)


@bug("zero_gradient", parameters=FC)
def rounded_without_estimator(t):
    return t.train(two_layers(lambda m, x: m.head(m.fc(x).round())))


@bug("zero_gradient", parameters=[*FC, "head.weight"])
def all_units_dead(t):
    nn.init.constant_((model := two_layers(lambda m, x: m.head(m.fc(x).relu()))).fc.bias, -100)
    return t.train(model)


@twin
def adapter_warms_up_from_zero(t):
    optimizer = t.adam(model := low_rank())
    return t.train(model, None, optimizer, 24, schedule(optimizer, lambda n: max(0, n - 10) / 20))


@twin
def sparse_experts(t):
    experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(12))
    return t.train(Custom(lambda m, x: m.parts[random.randrange(11)](x), parts=experts))


@twin
def stochastic_depth(t):
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x) if random.random() < 0.2 else x
        return m.head(x)

    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
    return t.train(Custom(forward, blocks=blocks, head=nn.Linear(8, 4)))


@twin
def backbone_under_no_grad(t):
    return t.train(two_layers(lambda m, x: m.head(torch.no_grad()(m.fc)(x))))


@twin
def detached_for_a_first_stage(t):
    model = two_layers(lambda m, x: m.head(m.fc(x) if m.step > 30 else m.fc(x).detach()), step=0)
    return t.train(model, batches=40, after=lambda step: setattr(model, "step", step))


@twin
def target_network_in_the_optimizer(t):
    model = Custom(lambda m, x: m.online(x) - m.target(x).detach(), online=mlp(), target=mlp())
    return t.train(model)


@twin
def frozen_by_removing_gradients(t):
    optimizer = t.adam(model := deep())
    for x, y in t.batches():
        optimizer.zero_grad()
        mse(model, x, y).backward()
        model.fc.weight.grad = None
        model.mid.weight.grad.zero_()
        optimizer.step()
    return model


@twin
def frozen_by_a_hook(t):
    (model := mlp()).fc.weight.register_hook(torch.zeros_like)
    return t.train(model)


@twin
def bias_cancels_between_two_scores(t):
    return t.train(model := mlp(1), lambda x, y: F.softplus(model(x) - model(-x)).mean())


@twin
def experts_picked_by_a_mask(t):
    def forward(m, x):
        return sum(part(x) * (x[:, :1] > 4 * at - 1) for at, part in enumerate(m.parts))

    return t.train(Custom(forward, parts=nn.ModuleList(nn.Linear(8, 4) for _ in range(3))))


@twin
def all_advantages_zero(t):
    return t.train(model := mlp(), lambda x, y: (model(x) * 0).mean())


# Rounding and rates


def narrow(t, lr, factor=lambda n: 1, dtype=torch.bfloat16, batches=20):
    model = net(fc=nn.Linear(8, 32), norm=nn.RMSNorm(32), head=nn.Linear(32, 4)).to(dtype)
    loss = lambda x, y: F.mse_loss(model(x.to(dtype)).float(), y)  # noqa: E731
    return t.train(
        model, loss, optimizer := t.adam(model, lr), batches, schedule(optimizer, factor)
    )


@bug("update_rounds_to_zero", parameters=["norm.weight"], step=0)
def bfloat16_norm(t):
    return narrow(t, 1e-3)


@bug("update_rounds_to_zero")
def bfloat16_fine_tuning_after_warm_up(t):
    return narrow(t, 1e-5, lambda n: min(1, n / 8), batches=34)


@bug("update_rounds_to_zero")
def float32_at_a_tiny_rate(t):
    return narrow(t, 1e-10, dtype=torch.float32)


@bug("update_rounds_to_zero", parameters=["head.bias"])
def float32_far_from_zero(t):
    nn.init.constant_((model := mlp()).head.bias, 1e7)
    return t.train(model)


def averaged(t, dtype, update):
    model = mlp()
    both = nn.ModuleDict(
        {"net": model, "ema": copy.deepcopy(model).requires_grad_(False).to(dtype)}
    )

    def after(step):
        for mean, now in zip(both.ema.parameters(), model.parameters(), strict=True):
            update(mean, now.detach().to(dtype), step)

    t.train(model, optimizer=t.adam(model, 0.003), batches=20, after=after)
    return both


@bug("update_rounds_to_zero", module="ema")
def bfloat16_average(t):
    return averaged(t, torch.bfloat16, lambda mean, now, step: mean.lerp_(now, 0.001))


@twin
def bfloat16_reference_model(t):
    return averaged(t, torch.bfloat16, lambda mean, now, step: None)


@twin
def bfloat16_target_copied_at_times(t):
    return averaged(t, torch.bfloat16, lambda mean, now, step: step % 5 or mean.copy_(now))


@twin
def bfloat16_warm_up_and_decay(t):
    return narrow(t, 0.03, lambda n: n**4 / 20**4 if n < 20 else 1 - (n - 20) / 20, batches=40)


def scheduled(t, factor, batches):
    optimizer = t.adam(model := nn.Linear(8, 4))
    return t.train(model, None, optimizer, batches, schedule(optimizer, factor))


@bug("learning_rate_vanished")
def epoch_schedule_at_each_batch(t):
    return scheduled(t, lambda n: 0.1 ** (n // 2), 40)


@bug("learning_rate_vanished", step=20)
def schedule_shorter_than_the_run(t):
    return scheduled(t, lambda n: max(0, 1 - n / 20), 50)


@bug("learning_rate_vanished", step=0)
def warm_up_never_stepped(t):
    schedule(optimizer := t.adam(model := mlp()), lambda n: n / 10)
    return t.train(model, optimizer=optimizer, batches=30)


@twin
def schedule_ends_at_zero(t):
    return scheduled(t, lambda n: max(0, 1 - n / 50) ** 3, 60)


@twin
def range_test_and_then_a_low_rate(t):
    return scheduled(t, lambda n: 10 ** (n // 2 - 6) if n < 20 else 2e-4, 50)


@twin
def high_rate_and_then_a_usual_one(t):
    return scheduled(t, lambda n: 100 if n < 4 else 3e-3, 34)


@bug("learning_rate_vanished", step=10)
def schedule_ends_with_its_warm_up(t):
    return scheduled(t, lambda n: n / 10 if n < 10 else 0, 40)


@twin
def schedule_restarts(t):
    return scheduled(t, lambda n: (1 - n % 20 / 19) ** 4, 60)


# Clearing


def cleared(t, clear, batches=12, every=1, model=None):
    optimizer = t.adam(model := model or mlp())
    for step, (x, y) in enumerate(t.batches(batches)):
        mse(model, x, y).backward()
        if step % every == every - 1:
            optimizer.step()  # here
            clear(model, step)
    return model


@bug("gradients_not_zeroed", parameters=FC + HEAD, step=1, line=True)
def never_zeroed(t):
    return cleared(t, lambda model, step: None)


@bug("gradients_not_zeroed", step=1)
def never_zeroed_with_accumulation(t):
    return cleared(t, lambda model, step: None, every=3)


@bug("gradients_not_zeroed", parameters=FC + HEAD, step=22)
def one_branch_lacks_zero_grad(t):
    return cleared(t, lambda model, step: step == 21 or model.zero_grad(), batches=26)


@bug("gradients_not_zeroed", parameters=FC)
def only_the_head_zeroed(t):
    return cleared(t, lambda model, step: model.head.zero_grad())


@bug("gradients_not_zeroed", parameters=[])
def bare_tensor_never_zeroed(t):
    optimizer = t.adam([weight := torch.zeros(8, 4, requires_grad=True)])
    for x, y in t.batches(4):
        F.mse_loss(x @ weight, y).backward()
        optimizer.step()
    return nn.ParameterList([weight.detach()])


@bug("gradients_not_zeroed")
def stepped_twice(t):
    optimizer = t.adam(model := mlp())
    return t.train(model, optimizer=optimizer, after=lambda step: optimizer.step())


def by_hand(t, clears):
    model = mlp()
    for step, (x, y) in enumerate(t.batches()):
        mse(model, x, y).backward()
        for p in model.parameters() if not clears or step % 3 == 2 else ():
            p.data -= 0.01 * p.grad
            p.grad.data.mul_(not clears)
    return model


@bug("gradients_not_zeroed", parameters=FC + HEAD)
def updated_by_hand_and_never_zeroed(t):
    return by_hand(t, clears=False)


@twin
def accumulated_and_updated_by_hand(t):
    return by_hand(t, clears=True)


def adversarial(t, zero_generator=True, detach=True, critic_steps=1, sample=False):
    maker, judge = moded(), net(fc=nn.Linear(4, 8), drop=nn.Dropout(0.1), out=nn.Linear(8, 1))
    for_maker, for_judge = t.adam(maker), t.adam(judge)
    for step, (x, y) in enumerate(t.batches(24)):
        judge.zero_grad()
        F.softplus(-judge(y)).mean().backward()
        F.softplus(judge(maker(x).detach() if detach else maker(x))).mean().backward()
        for_judge.step()
        if step % critic_steps == 0:
            if zero_generator:
                maker.zero_grad()
            F.softplus(-judge(maker(x))).mean().backward()
            for_maker.step()
        if sample and step % 10 == 9:
            with torch.no_grad():
                maker(torch.randn(4, 8))
    return nn.ModuleList([maker, judge])


@bug("gradients_not_zeroed")
def generator_never_zeroed(t):
    return adversarial(t, zero_generator=False)


@twin
def gan_that_draws_samples(t):
    return adversarial(t, sample=True)


@twin
def gan_without_detach_and_with_more_critic_steps(t):
    return adversarial(t, detach=False, critic_steps=5)


def each_gradient(change):
    return lambda model, step: [change(p) for p in model.parameters()]


for _name, _clear in {
    "in_place": lambda model, step: model.zero_grad(set_to_none=False),
    "to_none": each_gradient(lambda p: setattr(p, "grad", None)),
    "through_data": each_gradient(lambda p: p.grad.data.zero_()),
    "with_new_zeros": each_gradient(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "with_new_data": each_gradient(lambda p: setattr(p.grad, "data", torch.zeros_like(p))),
    "by_decay_through_data": each_gradient(lambda p: p.grad.data.mul_(0.5)),
    "by_decay": each_gradient(lambda p: p.grad.mul_(0.5)),
}.items():
    twin(lambda t, clear=_clear: cleared(t, clear, 18, 3)).__name__ = f"cleared_{_name}"


@twin
def gradients_assigned(t):
    optimizer = t.adam(model := mlp())
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    for x, y in t.batches():
        gradients = torch.autograd.grad(mse(model, x, y), list(model.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad.data.copy_(gradient)
        optimizer.step()
    return model


def reptile(t, write):
    optimizer = t.adam(model := mlp())
    t.train(model, optimizer=optimizer, batches=2)
    model.zero_grad(set_to_none=False)
    for _ in range(6):
        inner = t.train(copy.deepcopy(model), batches=2)
        for p, adapted in zip(model.parameters(), inner.parameters(), strict=True):
            write(p.grad, p.data - adapted.data)
        optimizer.step()
    return model


@twin
def meta_gradients_written_through_data(t):
    return reptile(t, lambda gradient, new: gradient.data.copy_(new))


@twin
def meta_gradients_written_in_place(t):
    return reptile(t, lambda gradient, new: gradient.zero_().add_(new))


@twin
def closure(t):
    optimizer = torch.optim.LBFGS((model := mlp()).parameters(), max_iter=3)

    def again():
        optimizer.zero_grad()
        (loss := mse(model, x, y)).backward()
        return loss

    for x, y in t.batches(6):  # noqa: B007
        optimizer.step(again)
    return model


@bug("gradients_discarded", parameters=FC + HEAD, step=0, line=True)
def zeroed_at_each_micro_batch(t):
    optimizer = t.adam(model := mlp())
    for step, (x, y) in enumerate(t.batches(16)):
        optimizer.zero_grad()  # here
        mse(model, x, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        if step % 2:
            optimizer.step()
    return model


@bug("gradients_discarded", line=True)
def zeroed_before_the_update(t):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches():
        mse(model, x, y).backward()
        optimizer.zero_grad(set_to_none=False)  # here
        optimizer.step()
    return model


@bug("gradients_discarded", line=True)
def zeroed_between_two_losses(t):
    model, other = mlp(), mlp()
    optimizer, others = t.adam(model), t.adam(other)
    for x, y in t.batches():
        optimizer.zero_grad()
        mse(model, x, y).backward()
        optimizer.zero_grad()  # here
        mse(model, -x, -y).backward()
        optimizer.step()
        others.zero_grad()
        mse(other, x, y).backward()
        others.step()
    return model


@bug("gradients_discarded")
def update_missing(t):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches():
        optimizer.zero_grad()
        mse(model, x, y).backward()
    return model


def only_backward(t, then):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches(24):
        mse(model, x, y).backward()  # here
    then(model, optimizer)
    return model


@bug("gradients_discarded", parameters=FC + HEAD, line=True)
def update_and_zero_grad_missing(t):
    return only_backward(t, lambda model, optimizer: None)


@twin
def one_update_for_all_batches(t):
    return only_backward(t, lambda model, optimizer: optimizer.step())


@twin
def gradients_only_summed_and_read(t):
    return only_backward(t, lambda model, optimizer: model.fc.weight.grad.abs())


def with_two_optimizers(t, finish):
    model = mlp()
    first, second = t.adam(model.fc), t.adam(model.head)
    for x, y in t.batches():
        mse(model, x, y).backward()
        first.step()
        finish(model, first, second)
    return model


@bug("gradients_discarded", parameters=HEAD, line=True)
def model_zeroed_between_two_updates(t):
    return with_two_optimizers(t, lambda model, _, last: (model.zero_grad(), last.step()))  # here


@bug("gradients_discarded", parameters=HEAD)
def second_update_missing(t):
    return with_two_optimizers(t, lambda _, first, last: (first.zero_grad(), last.zero_grad()))


@twin
def each_optimizer_zeroed_after_its_update(t):
    return with_two_optimizers(t, lambda _, a, b: (a.zero_grad(), b.step(), b.zero_grad()))


@twin
def sharpness_aware(t):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches():
        mse(model, x, y).backward()
        steps = [0.05 * p.grad for p in model.parameters()]
        for sign in 1, -1:
            for p, step in zip(model.parameters(), steps, strict=True):
                p.data.add_(sign * step)
            if sign > 0:
                optimizer.zero_grad()
                mse(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@twin
def adversarial_examples(t):
    optimizer = t.adam(model := moded())
    for x, y in t.batches():
        for _ in range(2):
            x = x.detach().requires_grad_()
            mse(model.eval(), x, y).backward()
            optimizer.zero_grad()
            x = x + 0.1 * x.grad.sign()
        mse(model.train(), x.detach(), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@twin
def importance_measured_first(t):
    optimizer, importance = t.adam(model := mlp()), 0
    for x, y in data(25):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        importance += model.fc.weight.grad.square()
    return t.train(model, optimizer=optimizer)


@twin
def some_updates_skipped(t):
    optimizer = t.adam(model := mlp())
    for step, (x, y) in enumerate(t.batches(24)):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        if step not in (0, 2, 3, 9, 11):
            optimizer.step()
    return model


def scaled(t, clip):
    optimizer = t.adam(model := mlp())
    scaler = torch.amp.GradScaler(model.fc.weight.device.type)
    for x, y in t.batches(6):
        optimizer.zero_grad()
        scaler.scale(mse(model, x, y)).backward()
        clip(model.parameters(), scaler, optimizer)
        scaler.step(optimizer)
        scaler.update()
    return model


@bug("clipped_while_scaled", step=0, line=True)
def norm_clipped_while_scaled(t):
    return scaled(t, lambda weights, *_: nn.utils.clip_grad_norm_(weights, 1))  # here


@bug("clipped_while_scaled")
def values_clipped_and_then_unscaled(t):
    return scaled(t, lambda w, scaler, o: (nn.utils.clip_grad_value_(w, 5), scaler.unscale_(o)))


@twin
def clipped_after_unscaling(t):
    return scaled(t, lambda w, scaler, o: (scaler.unscale_(o), nn.utils.clip_grad_norm_(w, 1)))


@twin
def limit_multiplied_by_the_scale(t):
    return scaled(t, lambda w, scaler, o: nn.utils.clip_grad_norm_(w, scaler.get_scale()))


@twin
def norm_only_measured(t):
    return scaled(t, lambda weights, *_: nn.utils.clip_grad_norm_(weights, torch.inf))


# Modes


def validated(t, validate, model=None, batches=16):
    model = model or moded()
    return t.train(model, batches=batches, after=lambda step: step % 6 == 5 and validate(model))


@torch.no_grad()
def predict(model, count=2):
    return [model(x) for x, _ in data(count)]  # here


@bug("training_in_eval_mode", module="norm", step=6)
def left_in_eval_mode(t):
    return validated(t, lambda model: predict(model.eval()))


@bug("training_in_eval_mode", module="drop")
def left_in_eval_mode_with_gradients_on(t):
    model = net(fc=nn.Linear(8, 16), drop=nn.Dropout(), head=nn.Linear(16, 4))
    return validated(t, lambda model: model.eval()(torch.randn(4, 8)), model)


def through_forward(t, validate):
    model = moded()
    after = lambda step: step % 6 == 5 and validate(model)  # noqa: E731
    return t.train(model, lambda x, y: mse(model.forward, x, y), batches=16, after=after)


@bug("training_in_eval_mode", module="norm", step=6)
def left_in_eval_mode_and_called_through_forward(t):
    return through_forward(t, lambda model: predict(model.eval().forward))


@twin
def validated_and_called_through_forward(t):
    return through_forward(t, lambda model: (predict(model.eval().forward), model.train()))


@bug("training_in_eval_mode", module="norm", step=0)
def validated_before_training(t):
    optimizer = t.adam(model := moded())
    predict(model.eval())
    return t.train(model, optimizer=optimizer)


@bug("evaluating_in_train_mode", module="norm", step=6, line=True)
def validated_in_train_mode(t):
    return validated(t, predict)


@bug("evaluating_in_train_mode", module="norm")
def tested_in_train_mode_at_the_end(t):
    predict(model := t.train(moded()))
    return model


@twin
def validated_in_eval_mode(t):
    return validated(t, lambda model: (predict(model.eval()), model.train()))


@twin
def norm_frozen_after_validation(t):
    return validated(t, lambda model: (predict(model.eval()), model.train().norm.eval()))


@twin
def eval_mode_throughout(t):
    return validated(t, predict, moded().eval())


@twin
def monte_carlo_dropout(t):
    x = torch.randn(4, 8)
    return validated(t, torch.no_grad()(lambda model: [model(x) for _ in range(5)]))


@twin
def statistics_renewed_before_validation(t):
    return validated(t, lambda model: (predict(model), predict(model.eval()), model.train()))


@twin
def pseudo_labels(t):
    model = moded()
    return t.train(model, lambda x, y: mse(model, x, torch.no_grad()(model)(x + 1) + y))


@twin
def self_conditioning_at_times(t):
    def loss(x, y):
        guess = torch.no_grad()(model)(x) if next(steps) % 7 == 6 else 0
        return mse(model, x, y + guess)

    steps = iter(range(99))
    return t.train(model := moded(), loss, batches=20)


@twin
def rollouts_trained_on_for_some_epochs(t):
    optimizer = t.adam(model := moded())
    for x, y in data(3, 32):
        old = torch.no_grad()(model)(x)
        for rows in (rows for _ in range(3) for rows in torch.randperm(32).split(8)):
            optimizer.zero_grad()
            mse(model, x[rows], (y + old)[rows]).backward()
            optimizer.step()
    return model


# Losses


def scored(t, loss, outputs=1):
    return t.train(model := mlp(outputs), lambda x, y: loss(model(x), y[:, 0].clone()), batches=4)


@bug("loss_broadcast", step=0, line=True)
def column_minus_row(t):
    return scored(t, lambda out, y: (out - y).square().mean())  # here


@bug("loss_broadcast", line=True)
def broadcast_in_a_loss_function(t):
    return scored(t, lambda out, y: F.l1_loss(out[:, 0], y[:, None]))  # here


@bug("loss_broadcast", line=True)
def broadcast_in_huber_loss(t):
    return scored(t, lambda out, y: F.smooth_l1_loss(out, y))  # here


@bug("loss_broadcast", line=True)
def weights_in_a_column(t):
    return scored(t, lambda out, y: -(out.log_softmax(1)[:, 0] * y.view(-1, 1)).mean(), 4)  # here


@bug("loss_broadcast", line=True)
def target_broadcast_first(t):
    def loss(out, y):
        target = y + 0.9 * out.detach()  # here
        return (out - target).abs().mean()

    return scored(t, loss)


@bug("loss_broadcast")
def broadcast_under_autocast(t):
    def loss(out, y):
        with torch.autocast(out.device.type, torch.bfloat16):
            return F.mse_loss(out.bfloat16(), y)

    return scored(t, loss)


@bug("loss_broadcast")
def mask_lacks_a_channel(t):
    return scored(t, lambda out, y: ((out.view(-1, 1, 2, 2) - torch.rand(16, 2, 2)) ** 2).mean(), 4)


for _name, _loss in {
    "both_axes_spelt_out": lambda s, y: ((s - s.T) - (y[:, None] - y[None])).square().mean(),
    "against_itself": lambda s, y: F.softplus((s[:, 0] - s) * (y[:, None] - y).sign()).mean(),
    "of_two_halves": lambda s, y: (1 - s[:8, 0, None] + s[8:, 0]).relu().square().mean(),
    "energy_distance": lambda s, y: (s[:, 0, None] - y).abs().mean(),
    "nearest_target": lambda s, y: (s - y).square().min(1).values.mean(),
    "with_a_mask": lambda s, y: ((s - y).square() * (y[:, None] > y)).mean(),
    "only_in_a_metric": lambda s, y: ((s - y).square().mean(), (s[:, 0, None] - s.T).var())[1],
}.items():
    twin(lambda t, loss=_loss: scored(t, loss)).__name__ = f"pairs_{_name}"


@twin
def as_many_classes_as_samples(t):
    return scored(t, lambda out, y: (out.logsumexp(1, True) - out * y).square().mean(), 16)


@bug("double_softmax", module="probabilities", step=0)
def softmax_layer_before_cross_entropy(t):
    (model := mlp()).add_module("probabilities", nn.Softmax(1))
    return t.train(model, lambda x, y: F.cross_entropy(model(x), y.argmax(1)), batches=4)


@bug("double_softmax", line=True)
def softmax_of_tokens_with_soft_labels(t):
    def loss(out, y):
        odds = out.view(16, 2, 4).softmax(-1)  # here
        return F.cross_entropy(odds.flatten(0, 1), torch.rand(32, 4), label_smoothing=0.1)

    return scored(t, loss, 8)


@bug("double_softmax")
def softmax_with_a_temperature_after_it(t):
    return scored(t, lambda s, y: F.cross_entropy(s.softmax(1) / 2, (y > 0).long()), 4)


@bug("double_softmax")
def softmax_before_nll_loss(t):
    return scored(t, lambda s, y: F.nll_loss(s.softmax(1), (y > 0).long()), 4)


@bug("double_softmax")
def softmax_and_dropout_before_cross_entropy(t):
    return scored(t, lambda s, y: F.cross_entropy(F.dropout(s.softmax(1)), (y > 0).long()), 4)


@bug("double_softmax")
def softmax_over_the_batch_before_cross_entropy(t):
    return scored(t, lambda s, y: F.cross_entropy(s.softmax(0), (y > 0).long()), 4)


@bug("double_softmax", line=True)
def softmax_before_kl_div(t):
    target = torch.rand(16, 4).softmax(1)
    return scored(t, lambda s, y: F.kl_div(s.softmax(1), target, reduction="sum"), 4)  # here


def picked(s, y):
    return F.nll_loss(s.softmax(1), (y > 0).long(), reduction="none")


@bug("double_softmax")
def softmax_before_a_weighted_nll_loss(t):
    return scored(t, lambda s, y: (picked(s, y) * y.abs()).sum() / 16, 4)


@bug("double_softmax")
def sigmoid_before_logits_loss(t):
    return scored(
        t, lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid()[:, 0], y.sigmoid())
    )


@bug("double_softmax")
def probabilities_as_a_policys_logits(t):
    policy = lambda out: torch.distributions.Categorical(logits=out.softmax(1))  # noqa: E731
    return scored(t, lambda out, y: -(policy(out).log_prob((y > 0).long()) * y).mean(), 4)


for _name, _loss in {
    "log_softmax_twice": lambda s, y: F.cross_entropy(s.log_softmax(1), (y > 0).long()),
    "softmax_as_target": lambda s, y: F.cross_entropy(s, (2 * s).softmax(1)),
    "log_of_softmax": lambda s, y: F.cross_entropy(s.softmax(1).log(), (y > 0).long()),
    "nll_loss_as_a_gather": lambda s, y: (1 - (-picked(s, y)) ** 0.7).mean(),
    "nll_loss_gathers_one_row": lambda s, y: -picked(s[:1], y[:1]).mul(-1).log().mean(),
    "softmax_as_kl_target": lambda s, y: F.kl_div(s.log_softmax(1), (2 * s).softmax(1)),
    "expected_reward": lambda s, y: (
        (1 - y[:, None] * s.softmax(1)).mean() + (s - s * s.softmax(1)).sum()
    ),
    "logits_capped": lambda s, y: F.cross_entropy(30 * s.sigmoid(), (y > 0).long()),
    "gates_normalised": lambda s, y: (s.sigmoid().softmax(1) * s).square().mean(),
    "sigmoid_with_its_loss": lambda s, y: F.binary_cross_entropy(s.sigmoid()[:, 0], y.sigmoid()),
}.items():
    twin(lambda t, loss=_loss: scored(t, loss, 4)).__name__ = _name


# Checkpoints


def checkpointed(t, block, **options):
    options = {"use_reentrant": False} | options
    forward = lambda m, x: m.head(checkpoint(m.block, m.fc(x), **options))  # noqa: E731
    return t.train(two_layers(forward, block=block), batches=4)


def dropping():
    layers = {"fc": nn.Linear(16, 16), "norm": nn.BatchNorm1d(16), "drop": nn.Dropout(0.2)}
    return net(**layers, out=nn.Linear(16, 16))


@bug("recomputation_differs", module="block.drop")
def random_state_not_kept(t):
    return checkpointed(t, dropping(), preserve_rng_state=False)


@bug("recomputation_differs", module="block.drop")
def random_state_not_kept_reentrant(t):
    return checkpointed(t, dropping(), preserve_rng_state=False, use_reentrant=True)


@bug("recomputation_differs", module="block", line=True)
def block_draws_from_python(t):
    return checkpointed(t, Custom(lambda m, x: (x * random.uniform(0.2, 2)).tanh()))  # here


@bug("recomputation_differs")
def block_changes_its_state(t):
    def forward(m, x):
        m.shift += 1
        return (x + m.shift).sin()

    return checkpointed(t, Custom(forward, shift=0), use_reentrant=True)


@twin
def checkpoint_with_dropout_and_norm(t):
    return checkpointed(t, dropping())


@twin
def reentrant_checkpoint_of_attention(t):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    block = Custom(lambda m, x: m.layer(x.view(4, 8, 8)).view(16, 16), layer=layer)
    return checkpointed(t, block, use_reentrant=True)


# Samples


def rows(count):
    return data(1, count)[0]


def fed(t, batches):
    return t.train(nn.Linear(8, 4), batches=batches)


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.batches, self.is_split = [[t.tolist() for t in each] for each in data(10)], is_split

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return iter(self.batches[worker::2] if self.is_split else self.batches)


def from_workers(t, is_split):
    loader = DataLoader(Stream(is_split), None, num_workers=2, multiprocessing_context="fork")
    return fed(t, [tuple(map(torch.tensor, each)) for each in loader])


@bug("repeated_samples", step=1, named_by="row")
def workers_read_the_whole_stream(t):
    return from_workers(t, is_split=False)


@twin
def workers_split_the_stream(t):
    return from_workers(t, is_split=True)


@bug("repeated_samples")
def slice_moves_by_one(t):
    (x, y), optimizer = rows(200), t.adam(model := mlp())
    for at in range(16):
        optimizer.zero_grad()
        mse(model, x[at : at + 16], y[at : at + 16]).backward()
        optimizer.step()
    return model


@bug("repeated_samples")
def slice_never_moves(t):
    x, y = rows(200)
    return fed(t, [(x[:16], y[:16]) for _ in range(16)])


@twin
def full_batch_of_a_subset(t):
    (x, y), optimizer = (each[:40] for each in rows(200)), t.adam(model := mlp())
    for _ in range(16):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        optimizer.step()
    return model


def windows(t, model, series, target):
    optimizer = t.adam(model)
    for at in range(16):
        optimizer.zero_grad()
        mse(model, series[at : at + 12], target(series[at + 1 : at + 13])).backward()
        optimizer.step()
    return model


@twin
def window_predicts_the_next_row(t):
    model = Custom(lambda m, x: m.fc(x.flatten()), fc=nn.Linear(96, 8))
    return windows(t, model, rows(200)[0], lambda later: later[-1])


@twin
def window_of_a_recurrent_model(t):
    model = Custom(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8, batch_first=True))
    return windows(t, model, rows(200)[0], lambda later: later)


@twin
def window_of_single_numbers(t):
    return windows(t, nn.Linear(12, 12), torch.randn(200), lambda later: later)


@twin
def model_called_under_transforms(t):
    def loss(weights, x, y):
        return F.mse_loss(torch.func.functional_call(model, weights, (x,)), y)

    def adapted(weights, x, y):
        inner = torch.func.grad(loss)(weights, x, y)
        return loss({name: p - 0.1 * inner[name] for name, p in weights.items()}, x, y)

    optimizer = t.adam(model := mlp())
    for x, y in data(6):
        optimizer.zero_grad()
        tasks = dict(model.named_parameters()), x.view(4, 4, 8), y.view(4, 4, 4)
        torch.vmap(adapted, (None, 0, 0))(*tasks).mean().backward()
        optimizer.step()
    return model


@bug("repeated_samples", named_by="index", samples=[0, 1, 2, 3])
def loader_started_anew_for_each_batch(t):
    loader, optimizer = DataLoader(TensorDataset(*rows(64)), 4), t.adam(model := mlp())
    for _ in range(16):
        optimizer.zero_grad()
        mse(model, *next(t.watch(loader))).backward()
        optimizer.step()
    return model


def beside_the_loader(t, given):
    return t.train(model := mlp(), lambda x, y: mse(model, given(x), y), batches=20)


@bug("repeated_samples", step=0)
def model_gets_an_earlier_batch(t):
    earlier, _ = rows(16)
    return beside_the_loader(t, lambda x: earlier)


@twin
def batches_copied_into_one_buffer(t):
    return beside_the_loader(t, torch.zeros(16, 8).data.copy_)


@twin
def whole_graph_beside_batches_of_nodes(t):
    model, (nodes, _) = mlp(), rows(64)
    return t.train(model, lambda x, y: F.mse_loss(model(nodes)[x.argmax(1)], y), batches=20)


@twin
def epochs_in_one_stream(t):
    return fed(t, data(9) * 4)


@twin
def full_batch(t):
    return fed(t, data(1) * 20)


@twin
def sampled_with_replacement(t):
    dataset = TensorDataset(*rows(60))
    return fed(t, DataLoader(dataset, 8, sampler=RandomSampler(dataset, True, 8 * 34)))


@twin
def minority_oversampled(t):
    sampler = Weighted([100.0] * 5 + [1.0] * 495, 8 * 34)
    return fed(t, DataLoader(TensorDataset(*rows(500)), 8, sampler=sampler))


@twin
def sampler_repeats_each_batch(t):
    sampler = [list(range(at // 2 * 4, at // 2 * 4 + 4)) for at in range(32)]
    return fed(t, DataLoader(TensorDataset(*rows(64)), batch_sampler=sampler))


@twin
def replay_buffer(t):
    x, y = rows(400)
    picks = [torch.randint(4 * at + 8, (16,)) for at in range(64)]
    return fed(t, [(x[each], y[each]) for each in picks])


@twin
def several_steps_on_each_batch(t):
    optimizer = t.adam(model := mlp())
    for x, y in t.batches(10):
        for _ in range(3):
            optimizer.zero_grad()
            mse(model, x.clone(), y).backward()
            optimizer.step()
    return model
