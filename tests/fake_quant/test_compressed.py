"""The export to compressed-tensors, as `transformers` loads it."""

import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import opwatch
from helpers.quantizing import Net, config_of, data, watched
from helpers.support import read_events

hf = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

FORMAT = "compressed-tensors"
TOKENS = torch.randint(64, (4, 2, 16), generator=torch.Generator().manual_seed(0))
WEIGHTS, INPUTS = {"select": "param:*_proj.weight"}, {"select": "input:*.down_proj"}
AVERAGE = {"observer": "moving_average_abs_max"}


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes, **options)
    return hf.LlamaForCausalLM(config)


def train(model, *rules, **options):
    """Returns the monitor, and the logits of the simulation."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with opwatch.Monitor(config_of(*rules, **options), model, optimizer) as monitor:
        for rows in monitor.batches(TOKENS[1:]):
            model(rows, labels=rows).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            (logits,) = (model(x).logits for x in monitor.batches(TOKENS[:1], training=False))
    return monitor, logits.float()


@torch.no_grad()
def distance(model, folder, simulated, **options):
    """Of the loaded model from the simulation, as a share of what quantizing changed."""
    loaded, notes = hf.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(notes.values())
    there, plain = (each(TOKENS[0]).logits.float() for each in (loaded, model))
    return (there - simulated).norm() / (plain - simulated).norm()


def exported(model, *rules):
    _, simulated = train(model, *rules, export=FORMAT, export_path="out")
    return distance(model, "out", simulated)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("size", [64, 128])
def test_four_bits_in_groups_take_under_five_and_load_as_simulated(size, symmetric):
    model = llama(tie_word_embeddings=True)
    assert exported(model, WEIGHTS | {"bits": 4, "group_size": size, "symmetric": symmetric}) < 1e-3
    stored = load_file("out/model.safetensors")
    count = sum(p.numel() for name, p in model.named_parameters() if "_proj" in name)
    assert 4 < 8 * sum(t.nbytes for name, t in stored.items() if "_proj" in name) / count < 4.6
    assert "lm_head.weight" not in stored
    assert sorted(path.suffix for path in Path("out").iterdir()) == [".json"] * 2 + [".safetensors"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"symmetric": False},
        {"bits": 3, "axis": 0, "symmetric": False},
        {"bits": 6, "axis": 0, "narrow_range": False, "rounding": "stochastic", **AVERAGE},
        {"format": "fp8_e4m3"},
        {"format": "fp8_e4m3", "axis": 0},
        {"format": "fp8_e4m3", "group_size": 32},
    ],
    ids=str,
)
def test_weights(options):
    model = llama()
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    assert exported(model, WEIGHTS | options) < 1e-3


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_formats_load_in_bfloat16_or_dequantized(name):
    model = llama()
    _, simulated = train(model, WEIGHTS | {"format": name}, export=FORMAT, export_path="out")
    assert distance(model, "out", simulated) < (0.2 if name == "mxfp8" else 0.1)
    plain = {"dtype": "float32", "quantization_config": hf.CompressedTensorsConfig(dequantize=True)}
    assert distance(model, "out", simulated, **plain) < (0.02 if name == "nvfp4" else 1e-3)


def test_a_full_disk_spoils_no_earlier_export():
    train(llama(), WEIGHTS | {"bits": 4}, export=FORMAT, export_path="out")
    earlier = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert len({path.stat().st_mode for path in earlier}) == 1
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limit[1]))
    try:
        monitor, _ = train(llama(), WEIGHTS, export=FORMAT, export_path="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert read_events(monitor.run_dir, "quant_export_failed")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == earlier


def test_a_file_in_the_folders_place_is_refused_at_the_start():
    Path("out").touch()
    with pytest.raises(opwatch.ConfigError, match="is a folder, and out is not"):
        exported(llama(), WEIGHTS)


@pytest.mark.parametrize(
    "rules",
    [
        [WEIGHTS | {"axis": 0}, INPUTS | AVERAGE | {"narrow_range": False}],
        [WEIGHTS | {"bits": 4, "axis": 0}, INPUTS | AVERAGE | {"symmetric": False, "bits": 4}],
        [WEIGHTS | {"axis": 0}, INPUTS | {"symmetric": False, "group_size": 256}],
        [WEIGHTS | {"axis": 0}, INPUTS | {"symmetric": False, "dynamic": True}],
        [WEIGHTS | {"format": "fp8_e4m3"}, INPUTS | AVERAGE | {"format": "fp8_e4m3"}],
        [WEIGHTS | {"format": "fp8_e4m3"}, INPUTS | {"format": "fp8_e4m3", "group_size": 64}],
        [WEIGHTS | {"bits": 4, "axis": 0}, INPUTS | {"format": "fp8_e4m3"}],
        [INPUTS | AVERAGE | {"symmetric": False}],
        [INPUTS | {"format": "nvfp4"}],
        [WEIGHTS | {"axis": 0}, {"select": "module:*.up_proj", "symmetric": False, "bits": 4}],
        [
            {"select": "param:*.q_proj.weight", "format": "fp8_e4m3"},
            {"select": "param:*.k_proj.weight", "skip": True},
            WEIGHTS | {"bits": 4, "group_size": 64},
            {"select": "grad:*.mlp", "format": "fp8_e5m2"},
        ],
    ],
    ids=str,
)
def test_activations_and_mixes(rules):
    assert exported(llama(), *rules) < 0.02


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options", [{"axis": 0}, {"bits": 4, "group_size": 64, "symmetric": False}]
)
def test_embeddings(options, tied):
    rules = [{"select": f"param:*{name}.weight", **options} for name in ("tokens", "lm_head")]
    assert exported(llama(tie_word_embeddings=tied), *rules) < 1e-3


def test_the_method_leaves_the_model_alone_and_finds_it_inside_wrappers():
    model = llama()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = config_of(WEIGHTS | {"bits": 4, "group_size": 64, "symmetric": False})
    with opwatch.Monitor(config, nn.ModuleDict({"net": model})) as monitor, torch.no_grad():
        simulated, plugin = model(TOKENS[0]).logits, monitor.plugin("fake_quant")
        folder = plugin.export(format=FORMAT)
        with pytest.raises(opwatch.ConfigError, match="not 'gguf'"):
            plugin.export("out", format="gguf")
    assert folder == monitor.run_dir / "fake_quant" / FORMAT
    assert distance(model, folder, simulated) < 1e-3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model.config, "quantization_config")
    assert json.loads((folder / "config.json").read_bytes())["quantization_config"]["format"] == (
        "pack-quantized"
    )


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (WEIGHTS | {"format": "fp8_e5m2"}, "use fp8_e4m3"),
        (WEIGHTS | {"bits": 12}, "at most 8 bits"),
        (WEIGHTS | {"axis": 1}, "use axis: 0"),
        (WEIGHTS | {"axis": 0, "group_size": 64}, "along the last axis"),
        (WEIGHTS | {"dequantize": False}, "always dequantizes"),
        (INPUTS | {"axis": -1}, "each channel of an activation"),
        (INPUTS | {"dynamic": True}, "set symmetric: false"),
        (INPUTS | {"format": "mxfp8"}, "other exponents"),
        (INPUTS | {"format": "nvfp4", "dynamic": True}, "leave dynamic out"),
        (INPUTS | AVERAGE | {"group_size": 64}, "leave observer out"),
        (WEIGHTS | {"group_size": 48}, "48 does not divide 128"),
        ({"select": "param:*norm.weight"}, "the weight of a LlamaRMSNorm.*bake"),
        ({"select": "input:*.mlp"}, "the input of a LlamaMLP"),
        ({"select": "input:*.self_attn#hidden_states"}, "the input of a LlamaAttention"),
        ({"select": "param:*.q_proj.bias"}, "the bias of a Linear"),
    ],
    ids=str,
)
def test_what_the_format_cannot_express_is_refused_before_training(rule, reason):
    model = llama(attention_bias=True)
    before = model.lm_head.weight.clone()
    with pytest.raises(opwatch.ConfigError, match=reason):
        train(model, rule, export=FORMAT, start_step=2)
    assert model.lm_head.weight.equal(before)


def test_other_models_are_sent_to_bake():
    with pytest.raises(opwatch.ConfigError, match=r"watches none. bake\(\)"):
        watched(config_of({"select": "param:*.weight"}, export=FORMAT), Net(), data(1))
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=1))
    with pytest.raises(opwatch.ConfigError, match=r"Conv1D.*bake\(\)"):
        train(gpt2, {"select": "param:*.c_fc.weight"}, export=FORMAT)


def test_the_trained_model_is_found_after_others_have_been_called():
    scaler, teacher, model = nn.BatchNorm1d(2), llama(), llama()
    config = config_of(WEIGHTS | {"bits": 4, "axis": 0}, export=FORMAT, export_path="out")
    with opwatch.Monitor(config):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.no_grad():
            scaler(torch.ones(2, 2)), teacher(TOKENS[1])
        model(TOKENS[1], labels=TOKENS[1]).loss.backward()
        optimizer.step()
        with torch.no_grad():
            simulated = model(TOKENS[0]).logits
    assert distance(model, "out", simulated) < 1e-3


def test_an_activation_needs_a_scale_and_the_lowest_integer():
    monitor, _ = train(llama(), INPUTS, export=FORMAT)
    (warning,) = read_events(monitor.run_dir, "quant_export_inexact")
    assert "narrow_range: false" in warning["message"]
    refused = pytest.raises(opwatch.OpwatchError, match="its observer has seen no batch")
    with opwatch.Monitor(config_of(INPUTS), llama()) as monitor, refused:
        monitor.plugin("fake_quant").export("out", FORMAT)
    assert not Path("out").exists()
