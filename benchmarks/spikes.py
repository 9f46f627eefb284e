"""How many corrupt samples spike_check names, at how many false alarms, beside the 6-sigma rule.

A byte-level GPT trains on Python's standard library, 32 rows of 256 tokens a step. After step 200,
every 33rd step gets corrupt rows: random bytes, repeats, UTF-16 or a shuffle.

    python benchmarks/spikes.py [--seeds 0 1 2] [--keep FOLDER]

It needs a GPU. Without one it shrinks to a few steps, which checks it but measures nothing.
"""

import argparse
import json
import pickle
import sysconfig
import tempfile
from pathlib import Path
from statistics import fmean, pstdev

import torch
import torch.nn.functional as F
from torch import nn

import opwatch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, EVERY = 32, 33
LENGTH, WIDTH, DEPTH, STEPS, FIRST = (
    (256, 384, 6, 1500, 200) if DEVICE == "cuda" else (16, 64, 1, 70, 30)
)
KINDS = ("random bytes", "repeats", "utf-16", "shuffled")
#: For each run: its corrupt rows in a corrupt step, whether it clips, and who skips steps.
RUNS = {
    "clean": (0, True, None),
    "one row": (1, True, None),
    "unguarded": (ROWS, False, None),
    "6 sigma": (ROWS, False, "6 sigma"),
    "spike_check": (ROWS, False, "spike_check"),
    "exactly those": (ROWS, False, "oracle"),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = (
            nn.Embedding(256, WIDTH),
            nn.Parameter(torch.zeros(LENGTH, WIDTH)),
        )
        nn.init.normal_(self.embed.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position))


def spoil(row, kind, draw):
    if kind == "random bytes":
        return torch.randint(256, row.shape, generator=draw)
    if kind == "repeats":
        return torch.randint(33, 127, (3,), generator=draw).repeat(LENGTH)[: len(row)]
    if kind == "utf-16":
        return torch.stack([row, row * 0], 1).flatten()[: len(row)]
    return row[torch.randperm(len(row), generator=draw)]


def six_sigma(history):
    """Whether the last loss or gradient norm is 6 sigma above the 128 before it."""
    windows = zip(*history[-129:], strict=True)
    return len(history) > 64 and any(w[-1] > fmean(w[:-1]) + 6 * pstdev(w[:-1]) for w in windows)


def library_text():
    """Without Python's own tests, which only some builds have. They hold base64 and ROT13."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "site-packages", "dist-packages"}
    files = [
        path for path in root.glob("**/*.py") if not left_out & {*path.relative_to(root).parts}
    ]
    return b"".join(path.read_bytes() for path in sorted(files))


def train(job):
    name, seed, text_file = job
    bad_rows, clips, skipper = RUNS[name]
    data = torch.frombuffer(bytearray(Path(text_file).read_bytes()), dtype=torch.uint8)
    torch.manual_seed(seed)
    draw, spoiler = (torch.Generator().manual_seed(seed + each) for each in (0, 1000))
    model = GPT().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.99), fused=True)
    planted, history, sigma_steps = {}, [], []

    def rows(draw):
        starts = torch.randint(len(data) - LENGTH - 1, (ROWS, 1), generator=draw)
        return data[starts + torch.arange(LENGTH + 1)].long()

    def batches():
        for step in range(STEPS):
            tokens = rows(draw)
            if bad_rows and step > FIRST and step % EVERY == 0:
                kind, chosen = KINDS[step // EVERY % 4], torch.randperm(ROWS, generator=spoiler)
                planted[step] = kind, int(chosen[0])
                for row in chosen[:bad_rows]:
                    tokens[row] = spoil(tokens[row], kind, spoiler)
            yield tokens

    def loss_of(tokens):
        tokens = tokens.to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    # A run in which the loop itself skips steps goes unwatched.
    plugins = {"spike_check": {"action": "skip" if skipper else "warn"}}
    plugins = plugins if skipper in (None, "spike_check") else {}
    with tempfile.TemporaryDirectory() as folder:
        with opwatch.Monitor({"run_dir": folder, "plugins": plugins}, model, optimizer) as monitor:
            for step, tokens in enumerate(monitor.batches(batches())):
                optimizer.param_groups[0]["lr"] = 1e-3 * min(1, (step + 1) / 100)
                optimizer.zero_grad()
                loss = loss_of(tokens)
                loss.backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0 if clips else torch.inf)
                history.append((loss.item(), norm.item()))
                sigma_steps += [step] * six_sigma(history)
                skips = {"6 sigma": step in sigma_steps, "oracle": step in planted}
                if not skips.get(skipper):
                    optimizer.step()
        with opwatch.load_run(folder) as run:
            problems = run.sql("SELECT step, kind, samples, message FROM problems").fetchall()
            skipped = [
                step for (step,) in run.sql("SELECT step FROM steps WHERE skipped").fetchall()
            ]
            losses = run.sql(
                "SELECT loss::FLOAT AS loss FROM samples ORDER BY step, row"
            ).fetchnumpy()
    with torch.no_grad():
        held = torch.Generator().manual_seed(99)
        held_out = fmean(loss_of(rows(held)).item() for _ in range(30))
    found = {"planted": planted, "problems": problems, "sigma": sigma_steps, "skipped": skipped}
    return {"name": name, "seed": seed, "held_out": held_out, "history": history, **found, **losses}


def summary(run):
    planted, problems = run["planted"], run["problems"]
    first = {
        step: samples[0] for step, kind, samples, _ in problems if kind == "bad_sample" and samples
    }
    return {
        "run": run["name"],
        "seed": run["seed"],
        "corrupt steps": len(planted),
        "named first": sum(first.get(step) == str(row) for step, (_, row) in planted.items()),
        "other alarms": sum(step not in planted for step, *_ in problems),
        "6 sigma finds": sum(step in planted for step in run["sigma"]),
        "6 sigma's other alarms": sum(step not in planted for step in run["sigma"]),
        "corrupt skipped": sum(step in planted for step in run["skipped"]),
        "others skipped": sum(step not in planted for step in run["skipped"]),
        "held-out loss": round(run["held_out"], 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--processes", type=int, default=9)
    parser.add_argument("--keep", type=Path, help="a folder for every run's signals and losses")
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    runs = []
    with tempfile.NamedTemporaryFile() as text:
        Path(text.name).write_bytes(library_text())
        jobs = [(name, seed, text.name) for seed in args.seeds for name in args.runs]
        with torch.multiprocessing.get_context("spawn").Pool(args.processes) as pool:
            for run in pool.imap_unordered(train, jobs):
                runs.append(run)
                print(json.dumps(summary(run)), flush=True)
                if args.keep:
                    (args.keep / "spikes.pickle").write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    main()
