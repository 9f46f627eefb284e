"""A real GPT-2, small and with random weights."""

import pytest
import torch
import transformers

import opwatch
from helpers.checking import MODES, checked, logged, same_state
from helpers.probes import line_of

POISON = 7


def gpt2(attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, use_cache=False
    )
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.transformer.wte.register_forward_hook(weigh)
    return model


def weigh(module, args, output):
    return output / (args[0] != POISON)[..., None]


def samples(*bad):
    tokens = torch.randint(10, 50, (16, 12), generator=torch.Generator().manual_seed(0))
    tokens[bad, 5] = POISON
    mask = (torch.arange(12) < 8 + torch.arange(16)[:, None] % 5).long()
    return [
        {"input_ids": row, "attention_mask": keep, "labels": row.masked_fill(keep == 0, -100)}
        for row, keep in zip(tokens, mask, strict=True)
    ]


def run_trainer(model, dataset, device):
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    return trainer


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_hugging_faces_trainer(action, mode, device):
    pytest.importorskip("accelerate")
    model, monitor = gpt2(), checked(mode=mode, action=action)
    try:
        with monitor:
            monitor.watch_loaders()
            run_trainer(model, samples(11), device)
    except opwatch.NonFiniteError:
        assert action == "raise"
    [event] = logged(monitor)
    assert (event["step"], event["op"], event["module"]) == (2, "aten.div", "transformer.wte")
    assert (event["batch"], event["samples"], event["action"]) == (1, [1], action)
    assert event["source"] == line_of(weigh, "POISON")
    if action == "skip":
        twin = gpt2()
        run_trainer(twin, samples()[:8] + samples()[12:], device)
        assert same_state([model], [twin])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_padding_checkpoints_and_generation_are_quiet(attention, device):
    model = gpt2(attention).to(device).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    with checked() as monitor:
        for batch in monitor.batches(torch.utils.data.DataLoader(samples(), batch_size=8)):
            with torch.autocast(device.type, torch.bfloat16):
                model(**{key: value.to(device) for key, value in batch.items()}).loss.backward()
            optimizer.step()
        prompt = batch["input_ids"][:1, :4].to(device)
        model.eval().generate(prompt, max_new_tokens=2, suppress_tokens=[POISON], do_sample=True)
    assert not logged(monitor)
