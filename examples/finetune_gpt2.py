"""Fine-tunes distilgpt2 on questions and answers. It has a fault, and no monitoring of its own.

The loss is averaged over each sample's answer. One question is so long that truncation leaves
no answer, and that average is 0/0. Run plainly, it ruins the weights; `--no-fault` mends it.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_TOKENS = 32
PAIRS = [
    ("What do bees make?", "Bees make honey and wax."),
    ("Why is the sea salty?", "Rivers wash minerals out of rocks and into it."),
    ("How many legs has a spider?", "A spider has eight legs."),
    ("What melts snow?", "Warm air and sunlight melt it."),
    ("Where does bread come from?", "It is baked from flour, water and yeast."),
    (
        "If a train leaves the coast at nine in the morning, stops twice for ten minutes, and "
        "otherwise covers sixty miles in each hour, when does it reach a town ninety miles inland?",
        "At ten to eleven.",
    ),
    ("What is a glacier?", "A slow river of ice."),
    ("Why do leaves fall?", "Trees shed them to save water in winter."),
    ("What does a compass show?", "It points to magnetic north."),
    ("When do owls hunt?", "Most owls hunt at night."),
]


class AnswerLoss(nn.Module):
    """Cross-entropy in which every sample weighs the same, however long its answer is."""

    def __init__(self, guard_empty):
        super().__init__()
        self.guard_empty = guard_empty

    def forward(self, logits, input_ids, answer_mask):
        logits, targets, mask = logits[:, :-1], input_ids[:, 1:], answer_mask[:, 1:]
        per_token = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        answer_tokens = mask.sum(dim=1)
        if self.guard_empty:
            answer_tokens = answer_tokens.clamp(min=1)
        per_sample = (per_token.view_as(mask) * mask).sum(dim=1) / answer_tokens  # the fault
        return per_sample.mean()


class Answerer(nn.Module):
    def __init__(self, pretrained, guard_empty):
        super().__init__()
        self.gpt2 = AutoModelForCausalLM.from_pretrained(pretrained)
        self.answer_loss = AnswerLoss(guard_empty)

    def forward(self, input_ids, attention_mask, answer_mask):
        logits = self.gpt2(input_ids=input_ids, attention_mask=attention_mask).logits
        return self.answer_loss(logits, input_ids, answer_mask)


def encode(tokenizer, question, answer):
    prompt = tokenizer.encode(f"Q: {question}\nA:")
    reply = [*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id]

    def fit(values, filler):
        return torch.tensor((values + [filler] * MAX_TOKENS)[:MAX_TOKENS])

    return {
        "input_ids": fit(prompt + reply, tokenizer.eos_token_id),
        "attention_mask": fit([1] * len(prompt + reply), 0),
        "answer_mask": fit([0] * len(prompt) + [1] * len(reply), 0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--no-fault", action="store_true", help="guard against empty answers")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Answerer(args.model, guard_empty=args.no_fault).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    samples = [encode(tokenizer, *PAIRS[n % len(PAIRS)]) for n in range(2 * args.steps)]

    for step, batch in enumerate(DataLoader(samples, batch_size=2)):
        loss = model(**{key: value.to(device) for key, value in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
