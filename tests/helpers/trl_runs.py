"""TRL's trainers on a tiny Llama, for which the token "~" gives an infinity."""

import string

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

TOKENS = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, *" =~"]
POISON, BAD = TOKENS.index("~"), 5
ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "num_train_epochs": 1,
    "gradient_checkpointing": True,
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 2,
}


def weigh(module, args, output):
    return output / (args[0] != POISON)[..., None] if torch.is_grad_enabled() else output


def parts(rows):
    letters = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, "<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(TOKENS), num_hidden_layers=1, **sizes, **ids)
    )
    model.model.embed_tokens.register_forward_hook(weigh)
    return {
        "model": model,
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=letters, **special),
        "train_dataset": Dataset.from_list([{"id": f"doc-{n}"} | e for n, e in enumerate(rows)]),
        "peft_config": LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    }


def text(n):
    return f"{'ab'[: n % 3]} {n}{'~' * (n == BAD)}="


def sft(count=8, **options):
    rows = [{"text": text(n)} for n in range(count)]
    return trl.SFTTrainer(args=trl.SFTConfig(**ARGUMENTS | options), **parts(rows))


def dpo():
    rows = [{"prompt": f"q {n}=", "chosen": "yes", "rejected": text(n)} for n in range(8)]
    return trl.DPOTrainer(args=trl.DPOConfig(**ARGUMENTS), **parts(rows))


def grpo():
    options = {"num_generations": 2, "max_completion_length": 3, "per_device_train_batch_size": 4}
    return trl.GRPOTrainer(
        reward_funcs=lambda completions, **_: [float(len(set(each))) for each in completions],
        args=trl.GRPOConfig(**ARGUMENTS | options, generation_kwargs={"suppress_tokens": [POISON]}),
        **parts([{"prompt": text(n)} for n in range(8)]),
    )
