"""Early warnings: each fault raises its own, and healthy runs raise none."""

import random

import pytest
import torch
from torch import nn

import opwatch
from helpers.dump_support import config
from helpers.support import read_events
from opwatch_plugins.tensor_stats.trends import LossTrend

SELECT = ["module:*", "param:*", "param_grad:*", "grad:*"]


def warnings_of(model, loss_at, steps, optimizer=None, scaler=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02)
    settings = config(tensor_stats={"select": SELECT, "format": "parquet", **options})
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with opwatch.Monitor(settings, model, optimizer):
        for step in range(steps):
            scaler.scale(loss_at(step)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return [(e["kind"], e["step"], e["names"]) for e in read_events("run", "early_warning")]


def mlp(activation=nn.ReLU, depth=1):
    torch.manual_seed(0)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), activation())]
    return nn.Sequential(*hidden, nn.Linear(8, 1))


def regression(model, shift=0.0):
    x = torch.randn(64, 8, device=model[0].weight.device, dtype=model[0].weight.dtype)
    return (model(x).float() - x[:, :1] - shift).square().mean()


def test_a_loss_spike(device):
    model = mlp().to(device)
    found = warnings_of(model, lambda s: regression(model, 3 * (s in (25, 50))), 60, every_steps=7)
    assert found == [("loss_spike", 25, ["loss"]), ("loss_spike", 50, ["loss"])]


@pytest.mark.parametrize(
    ("loss", "allowed"),
    [
        (lambda draw, step: (3 + 8 / (1 + step / 20)) * draw.gauss(1, 0.05), 0),
        (lambda draw, step: draw.gauss(0, 1), 0),
        (lambda draw, step: draw.expovariate(1), 2),
        (lambda draw, step: 2.3 * 0.9**step + 1e-3 * draw.lognormvariate(0, 1.5), 2),
    ],
    ids=["language", "around zero", "batch of one", "converged"],
)
def test_noise_is_rarely_a_spike_in_5000_steps(loss, allowed):
    draw, trends = random.Random(0), [LossTrend() for _ in range(10)]
    alarms = [trend.see(loss(draw, step)) for trend in trends for step in range(500)]
    assert sum(map(bool, alarms)) <= allowed


@pytest.mark.parametrize("select", ["param_grad:*", "grad:*"])
def test_gradients_that_explode(select):
    model = mlp()

    def loss_at(step):
        loss = regression(model)
        return loss.detach() + (loss - loss.detach()) * 1.5 ** max(step - 10, 0)

    optimizer = torch.optim.Adam(model.parameters())
    ((kind, step, _),) = warnings_of(model, loss_at, 25, optimizer, select=[select])
    assert (kind, 15 < step < 22) == ("exploding_gradients", True)


def test_gradients_that_are_huge_from_the_start():
    model = mlp(depth=6)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=3)
    found = warnings_of(model, lambda _: regression(model), 1, select=["param_grad:*"])
    assert [(kind, step) for kind, step, _ in found] == [("exploding_gradients", 0)]


def test_gradients_that_vanish():
    model = mlp(nn.Sigmoid, depth=12)
    kind, step, names = warnings_of(model, lambda _: regression(model), 6)[0]
    assert (kind, step) == ("vanishing_gradients", 4)
    assert "param_grad:0.weight" in names
    assert "param_grad:24.weight" not in names


def test_a_dead_layer():
    model = mlp()

    def loss_at(step):
        if step == 3:
            nn.init.constant_(model[0].bias, -100)
        return regression(model)

    ((kind, step, names),) = warnings_of(model, loss_at, 20)
    assert (kind, step, names[0]) == ("dead_layer", 7, "module:1")


def test_a_parameter_that_never_changes():
    model = mlp(depth=2)
    model[2].requires_grad_(False)
    optimizer = torch.optim.SGD(model[4].parameters(), lr=0.02)
    assert warnings_of(model, lambda _: regression(model), 25, optimizer) == [
        ("unchanged_parameter", 10, ["param:0.weight", "param:0.bias"])
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_little_headroom(dtype):
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1))

    def loss_at(step):
        model[0](torch.tensor([torch.finfo(dtype).min, 1000 * 2**step], dtype=dtype))
        return model[1](torch.ones(1)).sum()

    assert warnings_of(model, loss_at, 7, select=["module:*"]) == [
        ("float16_headroom", 5, ["module:0"])
    ]


def test_a_grad_scaler_finding_its_scale_is_healthy(device):
    model = mlp().to(device)

    def loss_at(_):
        with torch.autocast(device.type, torch.float16):
            return regression(model)

    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30, growth_interval=4)
    assert warnings_of(model, loss_at, 40, scaler=scaler) == []
    assert scaler.get_scale() < 2**20


def test_a_resumed_run_remembers_that_it_has_converged():
    def run(name, size, state=None):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        with opwatch.Monitor(config(name, tensor_stats={}), model, optimizer) as monitor:
            if state:
                monitor.load_state_dict(state)
            for _ in range(6):
                (regression(model) * size).backward()
                optimizer.step()
                optimizer.zero_grad()
            return monitor.state_dict(), [e["kind"] for e in read_events(name, "early_warning")]

    assert run("fresh", 1e-12)[1] == ["vanishing_gradients"]
    assert run("resumed", 1e-12, state=run("first", 1)[0])[1] == []


def test_warnings_can_be_turned_off():
    model = mlp(nn.Sigmoid, depth=12)
    assert warnings_of(model, lambda _: regression(model), 6, warnings=False) == []


def counting(size=8):
    """Sequences that count up in steps of one to three."""
    return (torch.randint(32, (size, 1)) + torch.randint(1, 4, (size, 1)) * torch.arange(12)) % 32


@pytest.mark.parametrize("name", ["gpt2", "bert", "resnet"])
def test_real_models_that_learn_raise_none(name, device):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, max_position_embeddings=16))
    elif name == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=64))
    else:
        shape = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 3}
        model = hf.ResNetForImageClassification(hf.ResNetConfig(**shape))
    model.to(device)
    losses = []

    def loss_at(_):
        inputs = labels = counting()
        if name == "bert":
            inputs = labels.masked_fill(torch.rand(labels.shape) < 0.3, 63)
        elif name == "resnet":
            labels = torch.randint(3, (16,))
            inputs = torch.randn(16, 3, 16, 16) + torch.eye(3)[labels, :, None, None] / 2
        loss = model(inputs.to(device), labels=labels.to(device)).loss
        losses.append(loss.item())
        return loss

    if name == "resnet":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    assert warnings_of(model, loss_at, 400 if device.type == "cuda" else 60, optimizer) == []
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])
