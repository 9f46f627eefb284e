"""Writes recordings/torchao*.safetensors. Needs torchao; the tests do not."""

from pathlib import Path

import torch
import torchao
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import quant_primitives as affine

torch.manual_seed(0)
normal = torch.randn(8, 64)
inputs = {
    "normal": normal,
    "relu": normal.relu(),
    "wide": normal * torch.logspace(-4, 4, 8)[:, None] * torch.randn(8, 64).exp(),
    "small": normal * 1e-20,
    "ties": torch.randint(-48, 49, (8, 64)) / 8,
}
tensors = {}
for name, values in inputs.items():
    for dtype in (torch.float32, torch.bfloat16):
        x, key = values.to(dtype, copy=True), f"{name}/{dtype}"
        tensors[f"{key}/x"] = x
        tensors[f"{key}/mxfp8"] = MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize(dtype)
        tensors[f"{key}/mxfp4"] = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(dtype)
        for label, share in (("nvfp4", 1), ("nvfp4_quarter_scale", 0.25)):
            scale = per_tensor_amax_to_scale(x.abs().max() * share)
            quantized = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
            tensors[f"{key}/{label}"] = quantized.dequantize(dtype)

zero_points = {}
for name, x in (inputs | {"negative": -1 - normal.abs()}).items():
    zero_points[f"{name}/x"] = x = x[:4].clone()
    for bits, block in ((2, (1, 16)), (4, (1, 16)), (4, (4, 1)), (8, (1, 64)), (8, (4, 64))):
        limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        mapping = affine.MappingType.ASYMMETRIC
        found = affine.choose_qparams_affine(x, mapping, block, torch.int8, *limits)
        levels = affine.quantize_affine(x, block, *found, torch.int8, *limits)
        key = f"{name}/{bits}/{block[0]}x{block[1]}"
        zero_points[key] = affine.dequantize_affine(levels, block, *found, torch.int8, *limits)
        zero_points[f"{key}/levels"] = levels

versions = {"torchao": torchao.__version__, "torch": str(torch.__version__)}
for name, recorded in ("torchao", tensors), ("torchao_zero_points", zero_points):
    save_file(recorded, Path(__file__).parent / "recordings" / f"{name}.safetensors", versions)
