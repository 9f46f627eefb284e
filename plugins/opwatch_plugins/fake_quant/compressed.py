"""Saves a `transformers` model in the compressed-tensors format, through that library."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from opwatch import ConfigError, OpwatchError
from opwatch.plugin import Context
from opwatch_plugins.fake_quant import weights
from opwatch_plugins.fake_quant.compressed_rules import arguments_of, why_not
from opwatch_plugins.fake_quant.reference import grid_of
from opwatch_plugins.fake_quant.scheme import E2M1, E4M3, Tiling
from opwatch_plugins.fake_quant.targets import Target, Targets

StateOf = Callable[[Target], Tensor | None]
_ACTION = "export to compressed-tensors"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_FIELDS = {"weight": "weights", "input": "input_activations", "output": "output_activations"}


@dataclass
class _Layer:
    module: nn.Linear | nn.Embedding
    #: By the library's names for a layer's tensors: weight, input and output.
    targets: dict[str, Target] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        outputs, inputs = self.module.weight.shape
        widths = {"input": inputs, "output": outputs}
        return {
            _FIELDS[role]: arguments_of(target.rule, widths.get(role))
            for role, target in self.targets.items()
        }


def require_library() -> None:
    if find_spec("compressed_tensors") is None:
        raise ConfigError(
            "exporting to compressed-tensors needs that library: "
            "pip install 'opwatch[compressed-tensors]'"
        )


def has_model(context: Context) -> bool:
    """Whether the model to save is watched yet. A teacher or a preprocessor may be called first."""
    if trained := _trained(context):
        return not trained.isdisjoint(map(id, context.named_parameters().values()))
    return any(hasattr(module, "save_pretrained") for _, module in context.named_modules())


class CompressedModel:
    """Making one checks that the format can express what the rules do to the model."""

    def __init__(self, targets: Targets, context: Context) -> None:
        require_library()
        self._root, self._model = _pretrained_model(context)
        self._layers: dict[str, _Layer] = {}
        inside = set(self._model.modules())
        selected = {id(weight): target for target, weight in targets.weights()}
        for path, module in context.named_modules():
            if module in inside:
                for role, target in _selected_in(path, module, selected, targets):
                    self._add(path.removeprefix(self._root).lstrip("."), module, role, target)
        if not self._layers:
            raise ConfigError(f"{context.name}: no rule selects anything to {_ACTION}")

    def _add(self, path: str, module: nn.Module, role: str, target: Target) -> None:
        if not isinstance(module, nn.Linear | nn.Embedding) or role not in _FIELDS:
            problem = (
                "the format has the weight, input and output of nn.Linear and nn.Embedding only, "
                f"and this is the {role} of a {type(module).__name__}. Narrow the selector"
            )
            other_way = ", or call bake() and save the model as usual" * target.rule.is_weight
            raise target.error(problem + other_way, _ACTION)
        if reason := why_not(target.rule):
            raise target.error(reason, _ACTION)
        if role == "weight":
            if isinstance(module, nn.Embedding) and target.rule.blocked:
                raise target.error("an embedding loads only as integers or fp8_e4m3", _ACTION)
            with target.named_in_errors():
                target.rule.tile(module.weight.shape, module.weight.stride())
        self._layers.setdefault(path, _Layer(module)).targets[role] = target

    def save(self, folder: Path, state_of: StateOf, writes: bool) -> None:
        """Every rank gathers the weights, and the one that `writes` saves them."""
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.config import CompressionFormat
        from compressed_tensors.quantization import QuantizationScheme

        # A layer that is wrapped by torch.compile has a word more in its keys.
        named = self._model.state_dict(keep_vars=True)
        tensors = {key.replace("_orig_mod.", ""): tensor for key, tensor in named.items()}
        groups: dict[str, Any] = {}
        paths = defaultdict(list)
        for path, layer in self._layers.items():
            scheme = QuantizationScheme(targets=[], **layer.arguments())
            scheme.format = infer_module_format(type(layer.module), scheme)
            if isinstance(layer.module, nn.Embedding) and "weight" in layer.targets:
                # `transformers` cannot load a packed embedding, so each level takes a byte.
                scheme.format = CompressionFormat.naive_quantized
            parts: dict[str, Tensor] = {}
            for role, target in layer.targets.items():
                with target.named_in_errors():
                    state = state_of(target)
                    if role == "weight":
                        parts |= _weight_tensors(target, state, tensors.pop(f"{path}.weight"))
                if role != "weight":
                    parts |= _activation_tensors(role, target, state)
            packed = BaseCompressor.get_value_from_registry(scheme.format).compress(parts, scheme)
            tensors |= {f"{path}.{key}": tensor for key, tensor in packed.items()}
            groups.setdefault(key := scheme.model_dump_json(), scheme)
            paths[key].append(path)
        for key, scheme in groups.items():
            scheme.targets = paths[key]
        # Tied weights must stay one tensor, so that they are saved once.
        gathered = {
            key: weights.whole(t) for key, t in {id(t): t for t in tensors.values()}.items()
        }
        if writes:
            state_dict = {name: gathered[id(tensor)] for name, tensor in tensors.items()}
            self._write(folder, state_dict, list(groups.values()))

    def _write(self, folder: Path, state_dict: dict[str, Tensor], schemes: list[Any]) -> None:
        """Files arrive whole, since packed weights without their config load as random ones."""
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig

        formats = {scheme.format.value for scheme in schemes}
        config = QuantizationConfig(
            config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            quantization_status="compressed",
        )
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(suffix=".partial", dir=folder) as staging:
            try:
                self._model.save_pretrained(staging, state_dict=state_dict)
            except SafetensorError as error:
                raise OSError(f"cannot write {folder}: {error}") from error
            ModelCompressor(quantization_config=config).update_config(staging)
            config_file = Path(staging) / "config.json"
            settings = json.loads(config_file.read_bytes()) | self._settings_to_load_with()
            config_file.write_text(json.dumps(settings, indent=2), encoding="utf-8")
            mode = config_file.stat().st_mode  # safetensors ignores the umask
            for file in sorted(Path(staging).iterdir(), key=lambda file: file != config_file):
                with suppress(OSError):  # some file systems have no modes
                    file.chmod(mode)
                file.replace(folder / file.name)

    def _settings_to_load_with(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        packed = [
            each.targets["weight"] for each in self._layers.values() if "weight" in each.targets
        ]
        # `transformers` cannot tie packed weights, so each layer has its own copy.
        if len({target.name for target in packed}) < len(packed):
            settings["tie_word_embeddings"] = False
        # The library unpacks blocks to bfloat16, whatever the rest of the model is in.
        if any(target.rule.blocked for target in packed):
            settings["dtype"] = "bfloat16"
        return settings


def _pretrained_model(context: Context) -> tuple[str, Any]:
    """Its path, and the model. Of several, it is the one that is trained."""
    from transformers import PreTrainedModel

    found = [each for each in context.named_modules() if isinstance(each[1], PreTrainedModel)]
    inner = {part for _, model in found for part in model.modules() if part is not model}
    found = [(path, model) for path, model in found if model not in inner]
    if len(found) > 1:
        trained = _trained(context)
        found = [each for each in found if trained & set(map(id, each[1].parameters()))] or found
    if len(found) != 1:
        raise ConfigError(
            f"{context.name}: compressed-tensors holds one transformers model, and the monitor "
            f"watches {len(found) or 'none'}. bake() works with any model"
        )
    if getattr(found[0][1], "peft_config", None):
        raise ConfigError(
            f"{context.name}: cannot {_ACTION} a model with adapters: "
            "merge them, and export the merged model under a monitor of its own"
        )
    if getattr(found[0][1], "hf_quantizer", None):
        raise ConfigError(f"{context.name}: cannot {_ACTION} a model that was loaded quantized")
    return found[0]


def _trained(context: Context) -> set[int]:
    groups = (group for optimizer in context.optimizers for group in optimizer.param_groups)
    return {id(weight) for group in groups for weight in group["params"]}


def _selected_in(
    path: str, module: nn.Module, selected: dict[int, Target], targets: Targets
) -> Iterator[tuple[str, Target]]:
    for role, parameter in module.named_parameters(recurse=False):
        if target := selected.get(id(parameter)):
            yield role, target
    if isinstance(module, _CONTAINERS):  # which are never called
        return
    for role, kind in ("input", "input"), ("output", "module"):
        name = f"{kind}:{path or '.'}"
        takes_ids = role == "input" and isinstance(module, nn.Embedding)
        if not takes_ids and (target := targets.find(name)):
            yield role, target
        elif not isinstance(module, nn.Linear | nn.Embedding):
            yield from ((role, target) for target in targets.picked_from(name))


def _weight_tensors(target: Target, state: Tensor | None, weight: Tensor) -> dict[str, Tensor]:
    """The library rounds again, so it gets values that lie on its grid."""
    rule = target.rule
    levels, step, zero, state = weights.levels_of(target.name, rule, state, weight)
    if zero is not None:
        levels = levels - weights.spread(zero, rule)
    values = levels * weights.spread(step, rule)
    if rule.format != "nvfp4":
        return {"weight": values, **_affine("weight", step, zero)}
    assert state is not None
    divisor = _global_divisor(state)
    blocks = (step * divisor).to(torch.float8_e4m3fn).float()
    return {"weight": values, "weight_scale": blocks, "weight_global_scale": divisor}


def _activation_tensors(role: str, target: Target, state: Tensor | None) -> dict[str, Tensor]:
    if target.rule.stateless:
        return {}
    if state is None:
        raise OpwatchError(
            f"cannot export {target.name}: its observer has seen no batch. Train, or give the "
            "model a few batches from monitor.batches(batches, training=True)"
        )
    if target.rule.format == "nvfp4":
        return {f"{role}_global_scale": _global_divisor(state)}
    scales = state[0].view(torch.float32).cpu()
    grid = grid_of(scales, Tiling(1, 1, 1, False), target.rule, scales)
    return _affine(role, grid.step.view(1), None if grid.zero is None else grid.zero.view(1))


def _affine(role: str, step: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """The library's scale is our step, and it divides by that even where all values are zero."""
    tensors = {f"{role}_scale": torch.atleast_1d(step).clamp(min=2.0**-127)}
    if zero is not None:
        tensors[f"{role}_zero_point"] = torch.atleast_1d(zero).to(torch.int8)
    return tensors


def _global_divisor(state: Tensor) -> Tensor:
    """The library divides NVFP4's block scales by this, where we multiply them by a unit."""
    scale = state[0].view(torch.float32).cpu().view(1)
    return (E2M1.largest * E4M3.largest / scale).clamp(max=2.0**120)
