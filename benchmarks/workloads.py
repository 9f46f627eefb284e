"""The standard workloads: random weights and data, bfloat16 autocast.

Without a GPU they shrink to a few small layers, which checks a benchmark but measures nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FULL_SIZE = DEVICE == "cuda"
STANDARD = ("resnet50-256", "gpt2", "llama", "resnet50-64")
ALL = (*STANDARD, "gpt2-compiled", "lora", "graphs")


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: dict[str, torch.Tensor]
    loss: Callable[[nn.Module, dict[str, torch.Tensor]], torch.Tensor]
    #: It also clips the gradients and reads its loss, as fine-tuning scripts do.
    fine_tunes: bool = False

    def step(self, batch):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=FULL_SIZE):
            loss = self.loss(self.model, batch)
        loss.backward()
        if self.fine_tunes:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1.0)
        self.optimizer.step()
        if self.fine_tunes:
            loss.item()


def build(name, fused=True):
    """`name` is one of ALL. Each batch has the field `id`."""
    if name in ("gpt2-compiled", "graphs"):
        workload = build("resnet50-64" if name == "graphs" else "gpt2", fused)
        options = {"mode": "reduce-overhead"} if name == "graphs" else {}
        workload.model = torch.compile(
            workload.model, **(options if FULL_SIZE else {"backend": "eager"})
        )
        return workload
    torch.manual_seed(0)
    with torch.device(DEVICE):
        if name.startswith("resnet50-"):
            return _resnet(int(name.partition("-")[2]), fused)
        return _language_model(name, fused)


def _resnet(size, fused):
    if FULL_SIZE:
        from torchvision.models import resnet50

        model, side = resnet50(), 224
    else:
        layers = nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 1000)
        model, side = nn.Sequential(*layers), 8
    model.to(memory_format=torch.channels_last)
    batch = {
        "id": torch.arange(size, device="cpu"),
        "images": torch.randn(size, 3, side, side).to(memory_format=torch.channels_last),
        "labels": torch.randint(1000, (size,)),
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=fused or None)
    return Workload(
        model, optimizer, batch, lambda m, b: F.cross_entropy(m(b["images"]), b["labels"])
    )


def _language_model(name, fused):
    import transformers

    if name == "gpt2":
        shape = (16, 1024)
        config = transformers.GPT2Config(vocab_size=50304, use_cache=False)
    else:
        shape = (4, 512 if name == "lora" else 2048)
        config = transformers.LlamaConfig(
            vocab_size=32000,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            use_cache=False,
        )
    if not FULL_SIZE:
        shape = (2, 8)
        config.num_hidden_layers, config.hidden_size, config.vocab_size = 1, 192, 256
        config.intermediate_size = 64
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if name == "lora":
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model.bfloat16(), adapters)
    batch = {
        "id": torch.arange(shape[0], device="cpu"),
        "tokens": torch.randint(config.vocab_size, shape),
    }
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=fused or None)

    def loss(model, batch):
        return model(batch["tokens"], labels=batch["tokens"]).loss

    return Workload(model, optimizer, batch, loss, fine_tunes=name == "lora")
