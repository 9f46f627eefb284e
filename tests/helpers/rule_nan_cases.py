"""More runs of the sort in nan_cases.py, each against one of the rules."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers.nan_cases import INF, NAN, Case, Expect, _batches, _case, _net


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def _around(function, expect, spoil=None, wrap=lambda module, x: module(x)):
    """`function(x, bad)` runs between two layers, and `bad` is 1 in step 2 and 0 before."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(6, 6), "mid": Apply(None), "head": nn.Linear(6, 1)})
    xs = _batches(5, 6)
    if spoil:
        spoil(xs[2], model)

    def loss_at(i):
        model["mid"].function = lambda x: function(x, int(i == 2))
        return model["head"](wrap(model["mid"], model["fc"](xs[i]))).square().mean()

    return _case(model, loss_at, expect)


def _born(op, kind, phase="forward"):
    return Expect(2, phase, (f"aten.{op}",), kind, "mid")


def _future():
    return torch.ones(5, 6, dtype=torch.bool).triu(1)


def _scaled(function, expect):
    torch.manual_seed(0)
    model = _net(fc=nn.Linear(6, 6), mid=Apply(function), head=nn.Linear(6, 1))
    nn.init.zeros_(model.fc.bias)
    optimizer = torch.optim.SGD([model.fc.weight, *model.head.parameters()], lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21 if expect is None else 4.0)
    xs = _batches(5, 6) * 3
    if expect is not None:
        xs[2][1] = 0

    def step(i):
        model.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(xs[i]).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return Case(model, optimizer, step, 12, expect)


# Faults


def exp_overflows_before_a_ratio():
    def softmax(x, bad):
        weights = (x * (1 + 500 * bad)).exp()
        return weights / weights.sum(-1, keepdim=True)

    return _around(softmax, _born("exp", "inf"))


def entropy_of_masked_logits():
    def entropy(x, bad):
        log_p = x.masked_fill(_future() & bool(bad), -INF).log_softmax(-1)
        return log_p.exp() * log_p

    return _around(entropy, _born("mul", "nan"))


def mask_multiplied_instead_of_filled():
    return _around(lambda x, bad: x + _future() * (-INF if bad else -1.0), _born("mul", "nan"))


def label_on_a_masked_class():
    def loss(x, bad):
        labels = torch.full((5,), 5 * bad)
        return x + F.cross_entropy(x.masked_fill(_future(), -INF), labels)

    return _around(loss, _born("nll_loss_forward", "inf"))


def row_masked_out_by_a_log():
    def attend(x, bad):
        keep = (~_future()).float()
        keep[3] *= 1 - bad
        return (x + keep.log()).softmax(-1)

    return _around(attend, _born("_softmax", "nan"))


def fault_beside_a_harmless_nan():
    def mixed(x, bad):
        harmless = torch.nan_to_num((x.detach() - 100).sqrt())
        return harmless + (x.abs() + 1 - 9 * bad).log()

    return _around(mixed, _born("log", "nan"))


def fault_in_the_clean_part_of_a_tensor_with_gaps():
    def sliced(x, bad):
        table = torch.ones(5, 7) - 2 * bad
        table[:, 6] = NAN
        return x * table[:, :6].sqrt()

    return _around(sliced, _born("sqrt", "nan"))


def in_place_fault():
    return _around(lambda x, bad: x * torch.ones(6).div_(1 - bad), _born("div_", "inf"))


def fault_written_through_out():
    def scale(x, bad):
        return x * torch.log(torch.full((6,), 2.0 - 3 * bad), out=torch.empty(6))

    return _around(scale, _born("log", "nan"))


def cast_overflows():
    return _around(lambda x, bad: (x * (1 + 1e7 * bad)).half().float(), _born("_to_copy", "inf"))


def planted_nan():
    return _around(lambda x, bad: x * (NAN if bad else 1.0), _born("mul", "nan"))


def planted_infinity():
    return _around(lambda x, bad: x * (INF if bad else 1.0), _born("mul", "inf"))


def acos_at_its_edge():
    def angle(x, bad):
        return (x * 0 + 0.5 * (1 + bad)).acos()

    return _around(angle, _born("rsqrt", "inf", "backward"))


def fault_under_a_checkpoint():
    def root(x, bad):
        return (x.square() * (1 - bad)).sqrt() + 1

    def wrap(module, x):
        return checkpoint(module, x, use_reentrant=False)

    return _around(root, _born("div", "inf", "backward"), wrap=wrap)


def custom_backward_divides_by_zero():
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            ctx.by = by
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.by, None

    return _around(lambda x, bad: Through.apply(x, 1 - bad), _born("div", "inf", "backward"))


def uninitialised_rows_are_used():
    def partly_filled(x, bad):
        torch.use_deterministic_algorithms(True)
        rows = torch.empty(5, 6)
        torch.use_deterministic_algorithms(False)
        rows[bad:] = x[bad:]
        return rows

    return _around(partly_filled, _born("empty", "nan"))


def minus_infinity_in_the_data():
    return _around(
        lambda x, bad: x, Expect(2, "input", (), "inf"), lambda x, _: x[1, 2].fill_(-INF)
    )


def nan_in_a_parameter():
    def spoil(x, model):
        model["head"].weight.data[0, 1] = NAN

    return _around(lambda x, bad: x, Expect(0, "input", (), "nan", "head"), spoil)


def pole_under_a_grad_scaler():
    return _scaled(lambda x: (x * x).sqrt() + 1, _born("div", "inf", "backward"))


def nan_passes_through_a_python_number():
    return _around(
        lambda x, bad: x * torch.tensor(1.0 - 2 * bad).sqrt().item(), _born("sqrt", "nan")
    )


def finite_mask_overflows_in_float16():
    def attend(x, bad):
        mask = torch.ones(5, 6).triu(1 - bad) * -1e9
        return (x.half() + mask.half()).softmax(-1).float()

    return _around(attend, _born("_to_copy", "inf"))


def overflow_beside_a_mask_that_overflows():
    def attend(x, bad):
        mask = _future().half() * torch.finfo(torch.float16).min * bad
        return (x.half() - 100 + mask + (x.half() * 900 * bad).square()).softmax(-1).float()

    return _around(attend, _born("pow", "inf"))


def nan_assigned_to_an_element():
    def plant(x, bad):
        x = x.clone()
        x[1, 2] = NAN if bad else 0.0
        return x

    return _around(plant, Expect(2, "forward", ("aten.copy_", "aten.fill_"), "nan", "mid"))


def nan_assigned_to_a_gradient():
    case, fault = lazy_modules(), Expect(2, "backward", ("aten.copy_", "aten.fill_"), "nan")

    def step(i):
        case.optimizer.zero_grad()
        case.model(torch.randn(5, 4)).sum().backward()
        case.model.fc.weight.grad[0, 0] = NAN if i == 2 else 0.0
        case.optimizer.step()

    return Case(case.model, case.optimizer, step, case.steps, fault)


def whole_buffer_is_the_log_of_zero():
    class Floor(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("lowest", torch.zeros(4))

        def forward(self, x):
            self.lowest.copy_(x.abs().amin(0).log())
            return x

    model, xs = _net(mid=Floor(), fc=nn.Linear(4, 3)), _batches(5, 4)
    xs[2][0] = 0
    return _case(model, lambda i: model(xs[i]).square().mean(), _born("log", "inf"))


def momentum_overflows():
    torch.manual_seed(0)
    model, x = _net(fc=nn.Linear(4, 1)).half(), torch.full((1, 4), 3e4).half()
    expect = Expect(2, "optimizer", ("aten.add_", "aten._foreach_add_"), "inf", "fc")
    optimizer = torch.optim.SGD(model.parameters(), 1e-9, 0.9)

    def step(i):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return Case(model, optimizer, step, 4, expect)


# Healthy


def lazy_modules():
    torch.manual_seed(0)
    model = _net(fc=nn.LazyLinear(3), norm=nn.LazyBatchNorm1d())
    xs = _batches(5, 4)
    return _case(model, lambda i: model(xs[i]).square().mean(), None)


def float16_divisions_under_a_grad_scaler():
    return _scaled(lambda x: (x * x + 0.01).sqrt(), None)


def padding_masked_before_max_and_min():
    def pool(x, bad):
        high = x.masked_fill(_future(), -INF).amax(-1, keepdim=True)
        return x + high + x.masked_fill(_future(), INF).amin(-1, keepdim=True)

    return _around(pool, None)


def empty_rows_mended_after_softmax():
    def attend(x, bad):
        hidden = torch.ones(5, 6, dtype=torch.bool).triu()
        return x * x.detach().masked_fill(hidden, -INF).softmax(-1).nan_to_num()

    return _around(attend, None)


def two_lowest_values_add_up_to_a_mask():
    def attend(x, bad):
        mask = _future() * torch.finfo(x.dtype).min
        return (x + mask + mask).softmax(-1)

    return _around(attend, None)


def infinite_bounds_and_norms():
    return _around(lambda x, bad: x.clamp(-INF, INF) / x.norm(INF, -1, keepdim=True), None)


def buffers_that_hold_infinities():
    torch.manual_seed(0)

    class Watcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("best", torch.tensor(INF))
            self.register_buffer("mask", torch.zeros(0))
            self.transitions = nn.Parameter(torch.tensor([0.0, -INF, 1, 2, 3, 4]))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls > 2:
                self.mask = torch.full((5, 6), -INF).triu(self.calls)
                x = x + self.mask
            return (x + self.transitions).softmax(-1)

    model = _net(fc=nn.Linear(6, 6), watcher=Watcher())
    xs = _batches(5, 6)
    return _case(model, lambda i: model(xs[i]).square().mean(), None)


def ctc_and_recurrent_working_memory():
    torch.manual_seed(0)
    model = nn.ModuleDict({"rnn": nn.LSTM(6, 5), "norm": nn.LayerNorm(5)})
    xs, labels = _batches(7, 3, 6), torch.randint(1, 5, (3, 3))

    def loss_at(i):
        scores = model["norm"](model["rnn"](xs[i])[0]).log_softmax(-1)
        return F.ctc_loss(scores, labels, [7, 5, 2], [3, 2, 3], zero_infinity=True)

    return _case(model, loss_at, None, torch.optim.AdamW(model.parameters(), fused=True))


CASES = [
    value
    for name, value in list(vars().items())
    if name[0].islower() and getattr(value, "__module__", None) == __name__
]
