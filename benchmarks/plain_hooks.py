"""The work of `tensor_stats` and `dump` in plain PyTorch hooks, to time them against."""

import json
import tempfile
from contextlib import ExitStack, contextmanager

import torch
from xxhash import xxh64_intdigest


@torch.no_grad()
def statistics_of(x):
    """Without a wait for the GPU. Unlike `tensor_stats`, it lets one NaN spoil the moments."""
    size, nonzero = x.abs(), x.count_nonzero()
    moments = (*x.aminmax(), *torch.std_mean(x, correction=0), torch.linalg.vector_norm(x))
    masks = (x.isnan(), x.isinf(), size >= 65520, size <= 2.0**-25, size > 464, size <= 2.0**-10)
    counts = (x.numel() - nonzero, *(mask.count_nonzero() for mask in masks))
    return torch.cat([torch.stack(moments).double(), torch.stack(counts).double()])


def hooked_statistics(every_steps):
    """Of every module, parameter and gradient, read once a step and written as JSON."""

    @contextmanager
    def variant(workload):
        found, step = [], 0

        def after_module(module, inputs, output):
            if step % every_steps == 0:
                parts = output.values() if isinstance(output, dict) else output
                for part in parts if isinstance(output, dict | tuple) else [output]:
                    if isinstance(part, torch.Tensor):
                        found.append(statistics_of(part))

        def after_update(*_):
            nonlocal step
            if step % every_steps == 0:
                for parameter in workload.model.parameters():
                    found.extend(map(statistics_of, (parameter.grad, parameter)))
                json.dump(torch.stack(found).tolist(), file)
                found.clear()
            step += 1

        with ExitStack() as hooks, tempfile.TemporaryFile("w") as file:
            for module in workload.model.modules():
                hooks.enter_context(module.register_forward_hook(after_module))
            hooks.enter_context(workload.optimizer.register_step_post_hook(after_update))
            yield

    return variant


def hooked_dump(path, interval):
    """The hashed samples' rows of a module's output, saved from its hook."""

    @contextmanager
    def variant(workload):
        def save(module, inputs, output):
            ids = workload.batch["id"].tolist()
            hashes = [xxh64_intdigest(str(each).encode()) for each in ids]
            if rows := [row for row, value in enumerate(hashes) if value % interval == 0]:
                torch.save(([ids[row] for row in rows], output.detach()[rows].cpu()), file)

        module = workload.model.get_submodule(path)
        with tempfile.TemporaryFile() as file, module.register_forward_hook(save):
            yield

    return variant
