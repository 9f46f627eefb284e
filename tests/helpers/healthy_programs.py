"""Healthy programs, set up as their libraries' tutorials do, at a size that runs in seconds.

None knows of opwatch. `outcome` runs one with or without a monitor, as `opwatch run` would.
"""

import contextlib
import copy
import math
import random
import runpy
import sys
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.data import DataLoader, TensorDataset

import opwatch
from helpers.support import ROOT, read_events
from opwatch.integrations._lending import lent_to_trainers

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def outcome(name, config=None):
    """The weights of every optimizer that stepped, and loop_check's events."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    optimizers = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            register_optimizer_step_post_hook(lambda each, *_: optimizers.update({each: None}))
        )
        if config is not None:
            monitor = stack.enter_context(opwatch.Monitor(config))
            stack.enter_context(lent_to_trainers(monitor))
            monitor.watch_loaders()
        PROGRAMS[name]()
    weights = [p.detach() for each in optimizers for g in each.param_groups for p in g["params"]]
    assert weights
    events = [] if config is None else read_events(monitor.run_dir)
    return weights, [each for each in events if each["plugin"] == "loop_check"]


def images(count):
    return TensorDataset(torch.randn(count, 1, 8, 8), torch.randint(4, (count,)))


def classifier():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(144, 4))


class GPT(nn.Module):
    """With tied embeddings, its own loss, and as many positions as a batch has rows."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(32, 16), nn.Embedding(16, 16)
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, 32, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens, targets):
        x = self.drop(self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1])))
        q, k, v = self.qkv(self.norm(x)).split(16, 2)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


@program
def nano_gpt(prepare=lambda model: model):
    text, model = torch.randint(32, (2000,)), prepare(GPT())
    groups = [
        [p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])
    scaler = torch.amp.GradScaler("cpu")

    def batch():
        rows = torch.stack([text[at : at + 9] for at in torch.randint(1990, (8,))])
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    x, y = batch()
    for step in range(36):
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * min(step / 5, (1 + math.cos(math.pi * step / 35)) / 2)
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                [model(*batch()).item() for _ in range(2)]
            model.train()
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x, y) / 2
            x, y = batch()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)


@program
def nano_gpt_compiled():
    torch.compiler.reset()
    nano_gpt(lambda model: torch.compile(model, backend="aot_eager"))


@program
def dcgan():
    maker = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 1, 5)
    )
    judge = nn.Sequential(
        nn.Conv2d(1, 4, 5), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.Conv2d(4, 1, 4), nn.Sigmoid()
    )
    for_maker, for_judge = (torch.optim.Adam(m.parameters(), 2e-4) for m in (maker, judge))
    noise, labels, criterion = torch.randn(8, 4, 1, 1), torch.empty(8), nn.BCELoss()
    for step, (real, _) in enumerate(DataLoader(images(192), 8, shuffle=True)):
        judge.zero_grad()
        criterion(judge(real).view(-1), labels.fill_(1)).backward()
        fake = maker(torch.randn(8, 4, 1, 1))
        criterion(judge(fake.detach()).view(-1), labels.fill_(0)).backward()
        for_judge.step()
        maker.zero_grad()
        criterion(judge(fake).view(-1), labels.fill_(1)).backward()
        for_maker.step()
        if step % 10 == 0:
            with torch.no_grad():
                maker(noise)


@program
def wasserstein_gan_with_penalty():
    maker, judge = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    for_maker, for_judge = (torch.optim.Adam(m.parameters(), 1e-3) for m in (maker, judge))
    for _ in range(10):
        judge.requires_grad_(True)
        for real in torch.randn(3, 16, 8):
            fake = maker(torch.randn(16, 4)).detach()
            mixed = real.lerp(fake, torch.rand(16, 1)).requires_grad_()
            [slope] = torch.autograd.grad(judge(mixed).sum(), mixed, create_graph=True)
            penalty = (slope.norm(dim=1) - 1).square().mean()
            for_judge.zero_grad()
            (judge(fake).mean() - judge(real).mean() + 10 * penalty).backward()
            for_judge.step()
        judge.requires_grad_(False)
        for_maker.zero_grad()
        (-judge(maker(torch.randn(16, 4))).mean()).backward()
        for_maker.step()


@program
def ppo():
    """The agent has no `forward`, and the loop calls its parts."""
    parts = {"actor": 2, "critic": 1}
    agent = nn.ModuleDict(
        {n: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, k)) for n, k in parts.items()}
    )
    optimizer, rounds = torch.optim.Adam(agent.parameters(), eps=1e-5), 5
    for done in range(rounds):
        optimizer.param_groups[0]["lr"] = 2.5e-4 * (1 - done / rounds)
        seen = torch.randn(8, 4, 4)
        with torch.no_grad():
            policies = [torch.distributions.Categorical(logits=agent.actor(each)) for each in seen]
            actions = torch.stack([each.sample() for each in policies])
            old = torch.cat([p.log_prob(a) for p, a in zip(policies, actions, strict=True)])
            values = agent.critic(seen).flatten()
        seen, actions = seen.flatten(0, 1), actions.flatten()
        returns = (actions == (seen[:, 0] > 0)).float()
        for rows in (rows for _ in range(4) for rows in torch.randperm(32).split(16)):
            policy = torch.distributions.Categorical(logits=agent.actor(seen[rows]))
            ratio, gain = (
                (policy.log_prob(actions[rows]) - old[rows]).exp(),
                (returns - values)[rows],
            )
            loss = torch.max(-gain * ratio, -gain * ratio.clamp(0.8, 1.2)).mean()
            loss += 0.5 * (agent.critic(seen[rows]).view(-1) - returns[rows]).square().mean()
            optimizer.zero_grad()
            (loss - 0.01 * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


@program
def diffusion_with_ema():
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.time, self.first = nn.Linear(16, 8), nn.Conv2d(1, 8, 3, padding=1)
            self.rest = nn.Sequential(nn.GroupNorm(2, 8), nn.Dropout(0.1), nn.Conv2d(8, 1, 1))
            nn.init.zeros_(self.rest[-1].weight)

        def forward(self, x, t):
            angles = t[:, None] * torch.logspace(0, -3, 8)
            time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
            return self.rest(F.silu(self.first(x) + time[:, :, None, None]))

    model, kept = Denoiser(), torch.linspace(0.99, 0.01, 100)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    optimizer, loader = torch.optim.AdamW(model.parameters(), 1e-3), DataLoader(images(64), 8, True)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
    for _ in range(3):
        for x, _ in loader:
            t, noise = torch.randint(100, (8,)), torch.randn_like(x)
            share = kept[t].view(-1, 1, 1, 1)
            F.mse_loss(model(share.sqrt() * x + (1 - share).sqrt() * noise, t), noise).backward()
            optimizer.step()
            warm_up.step()
            optimizer.zero_grad()
            ema.update_parameters(model)
        with torch.no_grad():
            for t in range(3):
                x = x - 0.1 * ema(x, torch.full((8,), t))


@program
def weight_averaging():
    model, loader = classifier(), DataLoader(images(32), 8, shuffle=True)
    average, optimizer = AveragedModel(model), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        average.update_parameters(model)
    update_bn(loader, average)


@program
def momentum_teacher():
    student = classifier()
    teacher, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters())
    for x, _ in DataLoader(images(96), 4):
        with torch.no_grad():
            target = teacher(x.flip(-1)).softmax(1)
        optimizer.zero_grad()
        F.kl_div(student(x).log_softmax(1), target, reduction="batchmean").backward()
        optimizer.step()
        for mean, now in zip(teacher.parameters(), student.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.01)


@program
def opacus_with_virtual_steps():
    from opacus import PrivacyEngine
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(images(128), 16),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
    )
    manager = BatchMemoryManager(data_loader=loader, max_physical_batch_size=4, optimizer=optimizer)
    with manager as batches:
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def under_lightning(module, **options):
    import lightning

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(max_epochs=3, enable_checkpointing=False, **quiet, **options)
    trainer.fit(module, DataLoader(images(64), 8, shuffle=True), DataLoader(images(16), 8))


@program
def lightning_classifier():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def training_step(self, batch, index):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    under_lightning(Module(), accumulate_grad_batches=2, gradient_clip_val=1.0)


@program
def lightning_gan():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.judge = (
                nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64)),
                classifier(),
            )
            self.automatic_optimization = False

        def training_step(self, batch, index):
            fake = lambda: self.maker(torch.randn(8, 4)).view(8, 1, 8, 8)  # noqa: E731
            losses = (
                lambda: F.softplus(-self.judge(fake())).mean(),
                lambda: F.softplus(self.judge(fake().detach()) - self.judge(batch[0])).mean(),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def validation_step(self, batch, index):
            self.maker(torch.randn(8, 4))

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in (self.maker, self.judge)]

    under_lightning(Module())


def under_trainer(model, rows, **options):
    import transformers

    from helpers.trl_runs import ARGUMENTS

    options = ARGUMENTS | {"eval_strategy": "steps", "eval_steps": 5, "warmup_steps": 3} | options
    arguments = transformers.TrainingArguments(**options)
    transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4]).train()


@program
def trainer_with_lora():
    import peft
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (48, 8))]
    under_trainer(peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora), rows)


@program
def trainer_with_experts():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 32}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (48, 4))]
    under_trainer(transformers.MixtralForCausalLM(config), rows, eval_strategy="no")


@program
def encoder_with_unused_pooler():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 50}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2))
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in torch.randint(50, (12, 2, 8, 8)):
        one, other = (model(each).last_hidden_state.mean(1) for each in tokens)
        F.cross_entropy(one @ other.T, torch.arange(8)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _add_trl(name, **options):
    def train():
        from helpers import trl_runs

        longer = trl_runs.ARGUMENTS | {"num_train_epochs": 6}
        with mock.patch.multiple(trl_runs, BAD=-1, ARGUMENTS=longer):
            getattr(trl_runs, name)(**options).train()

    PROGRAMS[f"trl_{name}"] = train


def _add_family(name):
    def train():
        families = runpy.run_path(ROOT / "tests/together/test_model_families.py")
        model, new_batch, _ = families[name]()
        kind = torch.optim.Adagrad if name == "recommender" else torch.optim.AdamW
        optimizer = kind(model.train().parameters(), lr=1e-3)
        for batch in DataLoader([new_batch() for _ in range(18)], None):
            with torch.autocast("cpu", torch.bfloat16):
                model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    PROGRAMS[f"family_{name}"] = train


def _add_example(name, *arguments):
    def train():
        path, compile_ = str(ROOT / "examples" / f"{name}.py"), torch.compile
        # One with a monitor of its own gets plain batches from it.
        own = mock.MagicMock(**{"return_value.__enter__.return_value.batches": iter})
        with (
            mock.patch.object(sys, "argv", [path, *arguments]),
            mock.patch.object(torch, "compile", lambda m: compile_(m, backend="aot_eager")),
            mock.patch.object(opwatch, "Monitor", own),
            mock.patch("duckdb.execute"),
        ):
            runpy.run_path(path, run_name="__main__")

    PROGRAMS[f"example_{name}"] = train


for _name in "sft", "dpo", "grpo":
    _add_trl(_name)
for _name in "convolutional", "encoder", "encoder_decoder", "speech", "recommender":
    _add_family(_name)
_add_example("click_model")
_add_example("unstable_attention")
_add_example("compiled_gpt2", "--layers", "1", "--steps", "2")
_add_example("finetune_gpt2", "--no-fault", "--steps", "9")
