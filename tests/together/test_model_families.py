"""Five kinds of model under every observing plugin: no false alarm, and not one bit changed."""

import contextlib

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch import nn

import opwatch
from helpers.support import read_events

STEPS, SAMPLES, VOCABULARY = 12, 4, 50  # tensor_stats judges parameters after ten updates
# By nan_check's mode. Under `replay`, the steps in between have no dispatch mode or statistics.
STRIDES = {"every_op": 1, "replay": 6}


def padded_tokens(width):
    mask = torch.arange(width) < torch.randint(3, width + 1, (SAMPLES, 1))
    mask[0] = True
    return torch.randint(3, VOCABULARY, (SAMPLES, width)) * mask, mask


def convolutional():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3
    )

    def batch():
        images = torch.randn(SAMPLES, 3, 32, 32).to(memory_format=torch.channels_last)
        return {"pixel_values": images, "labels": torch.randint(3, (SAMPLES,))}

    return transformers.ResNetForImageClassification(config), batch, "classifier"


def encoder():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
    )

    def batch():
        tokens, mask = padded_tokens(10)
        labels = tokens.masked_fill(~mask | (torch.arange(10) % 2 == 0), -100)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    return transformers.BertForMaskedLM(config), batch, "cls"


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )

    def batch():
        (tokens, mask), (labels, valid) = padded_tokens(10), padded_tokens(6)
        labels = labels.masked_fill(~valid, -100)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    return transformers.T5ForConditionalGeneration(config), batch, "lm_head"


def speech():
    """Has weight norm, masks drawn by NumPy, and CTC, whose tables hold -inf and garbage."""
    config = transformers.Wav2Vec2Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=[8, 8],
        conv_stride=[5, 4],
        conv_kernel=[10, 4],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )

    def batch():
        heard = torch.arange(400) < torch.randint(300, 401, (SAMPLES, 1))
        labels, valid = padded_tokens(5)
        return {
            "input_values": torch.randn(SAMPLES, 400) * heard,
            "attention_mask": heard.long(),
            "labels": labels.masked_fill(~valid, -100),
        }

    return transformers.Wav2Vec2ForCTC(config), batch, "lm_head"


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(VOCABULARY, 8, sparse=True)
        self.history = nn.EmbeddingBag(VOCABULARY, 8, sparse=True, include_last_offset=True)
        self.top = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, user, items, offsets, clicked):
        user, history = self.users(user), self.history(items, offsets)
        logits = self.top(torch.cat([user, history, user * history], 1))[:, 0]
        return {"loss": nn.functional.binary_cross_entropy_with_logits(logits, clicked)}


def recommender():
    """Has sparse gradients, and a ragged feature with an empty bag."""

    def batch():
        return {
            "user": torch.randint(VOCABULARY, (SAMPLES,)),
            "items": torch.randint(VOCABULARY, (9,)),
            "offsets": torch.tensor([0, 2, 2, 8, 9]),
            "clicked": torch.randint(2, (SAMPLES,)).float(),
        }

    return Recommender(), batch, "top"


def observers(family, mode, head):
    rules = [{"select": "param:*weight*"}, {"select": f"input:{head}"}]
    select = ["module:*", "grad:*", "param:*", "param_grad:*", "buffer:*", "loss"]
    if family not in (convolutional, encoder):
        select.remove("buffer:*")
    plugins = {
        "balance": {},
        "nan_check": {"mode": mode},
        "fake_quant": {"rules": rules, "apply": False, "every_steps": 4},
        "dump": {"fields": {"score": f"module:{head}"}, "params": [f"{head}.*"]},
        "tensor_stats": {"select": select, "histogram": True, "every_steps": STRIDES[mode]},
    }
    ragged = {"items": {"offsets": "offsets"}} if family is recommender else {}
    return {"run_dir": mode, "sample_id": "id", "ragged": ragged, "plugins": plugins}


def train(family, device, mode=None):
    """Every bit that training leaves: losses, weights, buffers and the random stream."""
    transformers.set_seed(0)
    model, new_batch, head = family()
    model.to(device).train()
    optimizer = (torch.optim.Adagrad if family is recommender else torch.optim.AdamW)(
        model.parameters(), lr=1e-3
    )
    ids = torch.arange(STEPS * SAMPLES).view(STEPS, SAMPLES)
    batches, losses = [new_batch() | {"id": row} for row in ids], []
    with contextlib.ExitStack() as stack:
        if mode:
            monitor = opwatch.Monitor(observers(family, mode, head), model, optimizer)
            batches = stack.enter_context(monitor).batches(batches)
        for batch in batches:
            inputs = {key: value.to(device) for key, value in batch.items() if key != "id"}
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**inputs)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    return model.state_dict() | {
        "losses": torch.stack(losses),
        "next": torch.rand(4, device=device),
    }


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("family", [convolutional, encoder, encoder_decoder, speech, recommender])
def test_watching_raises_no_alarm_and_changes_no_bit(family, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain = train(family, device)
    assert plain["losses"].isfinite().all()
    for mode, stride in STRIDES.items():
        torch.testing.assert_close(train(family, device, mode), plain, rtol=0, atol=0)
        events = read_events(mode)
        assert [e["message"] for e in events if e["level"] != "info"] == []
        assert [e["step"] for e in events if e["event"] == "step"] == [*range(STEPS)]
        assert {e["step"] for e in events if e["event"] == "quant_stats"} == {0, 4, 8}
        with opwatch.load_run(mode) as run:
            recorded = run.sql("SELECT count(DISTINCT step) FROM stats GROUP BY kind").fetchall()
        assert len(recorded) >= 5 and set(recorded) == {(STEPS // stride,)}
        ids = pq.read_table(f"{mode}/dump")["id"].to_pylist()
        assert ids == [str(i) for i in range(STEPS * SAMPLES)]


def test_a_dead_layer_is_still_found_by_the_first_of_its_outputs():
    model, new_batch, _ = encoder_decoder()
    attention = "decoder.block.0.layer.1.EncDecAttention"
    nn.init.zeros_(model.get_submodule(attention).o.weight)
    plugins = {"tensor_stats": {"select": [f"module:{attention}"]}}
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model) as monitor:
        for batch in monitor.batches([new_batch() for _ in range(6)]):
            model(**batch).loss.backward()
    (warning,) = read_events("run", "early_warning")
    assert (warning["kind"], warning["names"]) == ("dead_layer", [f"module:{attention}#0"])
