"""A finding names the guilty sample, or else says "among". It never names an innocent one."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import opwatch.plugin
from helpers.checking import MODES, Regressor, checked, finding_of

BAD = 13
both_modes = pytest.mark.parametrize("mode", MODES)


def net(*before):
    torch.manual_seed(0)
    return nn.Sequential(*before, Regressor.Squash(), nn.Linear(4, 1))


def found(model, batches, loss_of, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def step(batch):
        loss_of(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return finding_of(checked(model, optimizer, **options), step, batches)


def table():
    x = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    x[BAD, 1] = -99
    return TensorDataset(x, torch.arange(20))


def sequences():
    generator = torch.Generator().manual_seed(0)
    rows = [{"x": torch.randn(6 + n * 7 % 5, 4, generator=generator), "n": n} for n in range(20)]
    rows[BAD]["x"][2, 1] = -99
    return rows


def moved(loader):
    """As Accelerate does on a GPU: it copies each batch, and fetches one ahead."""
    copies = ([each.clone() for each in batch] for batch in loader)
    return (batch for batch, _ in itertools.pairwise(itertools.chain(copies, [None])))


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "workers": lambda data: DataLoader(data, 4, shuffle=True, num_workers=2, in_order=False),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=[[1, 2], [19, BAD, 0]]),
    "whole items": lambda data: DataLoader(
        data, None, sampler=BatchSampler(RandomSampler(data), 4, False)
    ),
    "moved": lambda data: moved(DataLoader(data, 4, shuffle=True)),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_index_in_the_data_set_needs_no_config(make):
    model, last = net(), []
    finding = found(model, make(table()), lambda b: last.append(b[1].tolist()) or model(b[0]))
    row = last[-1].index(BAD)
    assert (finding.dataset_indices, finding.samples, finding.whole_batch) == ([BAD], [row], False)
    assert f"index {BAD} of the loader's TensorDataset (row {row} of the batch)" in str(finding)


def test_rows_of_two_loaders_have_no_index():
    model, loaders = net(), [DataLoader(table(), 4, shuffle=shuffle) for shuffle in (False, True)]
    finding = found(model, zip(*loaders, strict=True), lambda batch: model(batch[0][0]))
    assert not finding.dataset_indices


def by_length(samples):
    samples.sort(key=lambda each: -len(each["x"]))
    return padded(samples)


def padded(samples):
    return {"x": pad_sequence([each["x"] for each in samples], batch_first=True)}


COLLATORS = {
    "pads": padded,
    "sorts": by_length,
    "rescales and reverses": lambda samples: {"x": padded(samples[::-1])["x"] * 2},
    "drops": lambda samples: padded([each for each in samples if each["n"] % 4]),
    "stacks pairs": lambda samples: padded(samples + samples),
    "sequence first": lambda samples: {"x": pad_sequence([each["x"] for each in samples])},
    "one row": lambda samples: {"x": torch.cat([each["x"] for each in samples])[None]},
    "end to end": lambda samples: {"x": torch.cat([each["x"] for each in samples])},
}


@pytest.mark.parametrize("collate", COLLATORS.values(), ids=COLLATORS)
def test_samples_are_found_wherever_a_collator_puts_them(collate):
    model, loader = net(), DataLoader(sequences(), 4, collate_fn=collate)
    finding = found(model, loader, lambda batch: model(batch["x"]), mode="replay")
    assert (finding.dataset_indices, finding.whole_batch) == ([BAD], False)


class Noisy(list):
    def __getitem__(self, index):
        x = super().__getitem__(index)["x"]
        return {"x": x + torch.rand_like(x)}


@pytest.mark.parametrize(
    ("data", "collate", "expected"),
    [(list, by_length, [BAD]), (Noisy, padded, [BAD]), (Noisy, by_length, [])],
)
def test_a_collator_in_a_worker(data, collate, expected):
    model, loader = net(), DataLoader(data(sequences()), 4, collate_fn=collate, num_workers=1)
    finding = found(model, loader, lambda batch: model(batch["x"]))
    assert (finding.dataset_indices, finding.whole_batch) == (expected, False)


def test_lists_that_the_loop_pads_itself():
    model, rows = net(), [(each["x"], each["n"]) for each in sequences()]
    loader = DataLoader(rows, 4, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    finding = found(model, loader, lambda batch: model(pad_sequence(batch[0], batch_first=True)))
    assert (finding.dataset_indices, finding.whole_batch) == ([BAD], False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.squash, self.rnn = Regressor.Squash(), nn.GRU(4, 4)

    def forward(self, x):
        return self.rnn(self.squash(x))[0][-1]


class LastStep(nn.Module):
    def forward(self, x):
        return x.cumsum(0)[-1].tanh()


@pytest.mark.parametrize("make", [Recurrent, lambda: nn.Sequential(*net(), LastStep())])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_time_step_is_not_taken_for_a_sample(make, labelled):
    model, x = make(), torch.randn(7, 3, 4)
    x[1, 2, 0] = -99
    finding = found(model, [(x, torch.zeros(3))[: 1 + labelled]], lambda batch: model(batch[0]))
    if labelled:
        assert (finding.samples, finding.whole_batch) == ([2], False)
    else:
        assert finding.whole_batch or not finding.samples


@both_modes
def test_a_rollout_before_the_update(mode):
    model, x = net(), table()[8:16][0]
    finding = found(model, [0], lambda _: (model(torch.randn(1, 4)), model(x))[1], mode=mode)
    assert (finding.samples, finding.whole_batch) == ([5], False)
    assert "samples  row 5 of the batch" in str(finding)


def test_a_tensor_that_may_be_of_either_half_names_neither():
    model, x = net(), table()[8:16][0]
    finding = found(model, [x], lambda x: model(x[:4]) + model(x[4:]))
    assert finding.whole_batch or finding.samples == [5]


class Masked(nn.Linear):
    def forward(self, x, keep):
        return super().forward(x.pow(-0.5).masked_fill(~keep, 0))


@both_modes
@pytest.mark.parametrize("harmless", [0.0, -1.0])
def test_a_masked_value_in_another_row_is_innocent(harmless, mode):
    model, x, keep = Masked(4, 1), torch.ones(6, 4), torch.arange(6)[:, None] != 1
    x[1], x[4, 2] = harmless, -9
    finding = found(model, [(x, keep)], lambda batch: model(*batch), mode=mode)
    assert (finding.samples, finding.whole_batch) == ([4], False)


class Tokens(nn.Embedding):
    def forward(self, input_ids, **packing):
        return super().forward(input_ids) / (input_ids != 7)[..., None]


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 0]])},
        {"cu_seqlens": torch.tensor([0, 6, 8, 11, 12])},
    ],
)
def test_a_packed_row_names_its_document(packing):
    model, tokens = Tokens(9, 5), torch.tensor([[1, 2, 3, 4, 5, 6], [6, 5, 4, 7, 3, 2]])
    finding = found(model, [{"input_ids": tokens, **packing}], lambda batch: model(**batch))
    assert finding.spans == [{"row": 1, "dataset_index": None, "start": 2, "stop": 5, "text": None}]
    assert "tokens 2:5 of row 1" in str(finding)


class OnGraphs(nn.Linear):
    def forward(self, data):
        return super().forward((data.x + 50).log())


@pytest.mark.parametrize(("value", "tensor"), [(float("nan"), "batch:x"), (-99, None)])
def test_a_batch_of_graphs(value, tensor):
    geometric = pytest.importorskip("torch_geometric")
    edges = torch.tensor([[0], [1]])
    graphs = [geometric.data.Data(torch.randn(2 + n % 3, 3), edges) for n in range(20)]
    graphs[BAD].x[1, 0] = value
    model = OnGraphs(3, 1)
    finding = found(model, geometric.loader.DataLoader(graphs, 4), model, mode="replay")
    assert (finding.tensor, finding.samples, finding.dataset_indices) == (tensor, [1], [BAD])


class Keyed:
    def __init__(self, **items):
        self._items = items

    def keys(self):
        return self._items.keys()

    def __getitem__(self, key):
        return self._items[key]


def test_an_object_that_acts_as_a_mapping_is_read_and_left_as_it_is():
    data = Keyed(x=torch.ones(3, 2), id=["a", "b", "c"])
    taken = opwatch.plugin.Batch(data).take([2]).data
    assert (taken["id"], taken["x"].shape, data["id"]) == (["c"], (1, 2), ["a", "b", "c"])
