import enum
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers.batch_cases import assert_same, keyed, layout, rich_batch
from opwatch import OpwatchError
from opwatch.plugin import Batch
from opwatch_plugins.balance import codec, packing
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.messages import read_pieces, write_pieces
from opwatch_plugins.balance.offer import make_offer

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64]
DTYPES += [torch.float8_e4m3fn, torch.complex128]


class Split(enum.Enum):
    TRAIN = "train"


def send(batch, choices, device):
    """Pieces of `batch` after a trip through buffers of exactly the announced size."""
    offer = make_offer(BalanceConfig(), batch)
    assert offer.obstacle is None
    spaces = np.array([[*map(packing.aligned, offer.bytes_for(np.array(r)))] for r in choices])
    host, gpu = spaces.sum(0).tolist()
    buffers = (
        torch.zeros(host, dtype=torch.uint8),
        torch.zeros(gpu, dtype=torch.uint8, device=device) if device.type == "cuda" else None,
    )
    write_pieces([batch.take(rows) for rows in choices], spaces, buffers)
    return read_pieces(spaces, buffers, batch.layout, device)


@pytest.mark.parametrize("seed", range(6))
def test_any_samples_fit_their_announced_space_and_arrive_unchanged(seed, device):
    rng = random.Random(seed)
    ids = rng.sample(range(1000), rng.randint(3, 40))
    choices = [sorted(rng.sample(range(len(ids)), rng.randint(1, len(ids)))) for _ in range(3)]
    choices.append(list(range(len(ids))))
    pieces = send(Batch(rich_batch(ids, device), layout()), choices, device)
    for piece, rows in zip(pieces, choices, strict=True):
        assert_same(piece.data, rich_batch([ids[row] for row in rows], device))
        assert piece.ids == [ids[row] for row in rows]


def test_unusual_fields_arrive_unchanged(device):
    @dataclass
    class Local:
        x: object

    Local.__qualname__ += device.type  # each run of this test defines the class anew
    samples = [torch.ones(n, 2, device=device) * n for n in (1, 0, 3)]
    data = {
        "jagged": torch.nested.nested_tensor(samples, layout=torch.jagged),
        "sparse": torch.eye(3, device=device).to_sparse(),
        "conjugate": (torch.arange(3, device=device) * 1j).conj(),
        "expanded": torch.ones(1, 4, device=device).expand(3, 4),
        "no width": torch.ones(3, 0, device=device),
        "on the host": torch.arange(6).view(2, 3).T,
        "words": np.array(["a", "βγ", ""]),
        "objects": np.array(["a", None, (1, 2.5)], dtype=object),
        "raw": [b"\x00\xff", b"", b"x"],
        "paths": [Path("a"), Path("b/c"), Path("\udcff")],
        "numbers": [2**70, float("inf"), np.float32(0.1)],
        7: Local((Split.TRAIN, frozenset({1}), torch.arange(3))),
    }
    batch = Batch(data)
    assert_same(send(batch, [[1, 2]], device)[0].data, batch.take([1, 2]).data)


@pytest.mark.parametrize("package", ["transformers", "torchrec"])
def test_containers_of_other_libraries(package):
    module = pytest.importorskip(package)
    if package == "torchrec":
        batch = Batch(keyed([1, 2, 3], module.KeyedJaggedTensor))
    else:
        batch = Batch(module.BatchEncoding({"input_ids": torch.arange(6).view(3, 2)}))
    assert_same(send(batch, [[0, 2]], torch.device("cpu"))[0].data, batch.take([0, 2]).data)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([object(), object()], "object cannot be sent without pickle"),
        (torch.ones(2, requires_grad=True) * 2, "lose its gradient"),
        (torch.ones(2, device="meta"), "on meta"),
    ],
)
def test_what_cannot_be_sent_is_named(value, reason):
    obstacle = make_offer(BalanceConfig(), Batch({"x": torch.ones(2), "odd": value})).obstacle
    assert "'odd'" in obstacle and reason in obstacle


class Row(deque):
    def __init__(self, x, y):
        super().__init__([x, y])


def test_a_container_with_a_constructor_of_its_own_is_named():
    assert "Row.__init__" in make_offer(BalanceConfig(), Batch(Row(*torch.ones(2, 3)))).obstacle


def test_a_tensordict_is_named():
    data = pytest.importorskip("tensordict").TensorDict({"x": torch.ones(3)}, [3])
    for batch in (data, {"nested": data}):
        assert "to_dict()" in make_offer(BalanceConfig(), Batch(batch)).obstacle


@pytest.mark.parametrize("node", [["items", "builtins:int", 1], ["mapping", "not_imported:Thing"]])
def test_only_loaded_containers_are_built(node):
    with pytest.raises(OpwatchError, match="has not imported"):
        codec.decode(node, iter([]))


@pytest.mark.parametrize(("seed", "number"), list(enumerate([1, 4, 5, 120, 121, 250])))
def test_packing_matches_the_bytes_of_each_tensor(seed, number, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = []
    for index in range(number):
        dtype = torch.uint8 if index % 2 else rng.choice(DTYPES)
        count, skip = rng.choice([0, 1, 15, 16, 17, 16384, 16385, 40001]), rng.randrange(16)
        top = 2 if dtype == torch.bool else 120
        raw = torch.randint(top, ((count + skip + 1) * dtype.itemsize,), generator=generator)
        tensor = raw.to(device, torch.uint8).view(dtype)[skip:][:count]
        tensors.append(tensor[::2] if rng.random() < 0.2 else tensor)
    *offsets, end = packing.place(tensors, 32)
    buffer = torch.full((end + 32,), 255, dtype=torch.uint8, device=device)
    expected = buffer.cpu().clone()
    for tensor, offset in zip(tensors, offsets, strict=True):
        raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(torch.uint8)
        expected[offset : offset + len(raw)] = raw
    packing.pack(tensors, offsets, buffer)
    assert torch.equal(buffer.cpu(), expected)

    back = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in tensors]
    packing.unpack(buffer, offsets, back)
    for tensor, offset in zip(back, offsets, strict=True):
        assert torch.equal(tensor.view(torch.uint8).cpu(), expected[offset:][: tensor.nbytes])


@pytest.mark.gpu
def test_packing_from_every_alignment():
    source = torch.randint(256, (40000,), dtype=torch.uint8, device="cuda")
    tensors = [source[skip : 33000 + 2 * skip] for skip in range(16)]
    *offsets, end = packing.place(tensors, 0)
    buffer, expected = torch.zeros(2, end, dtype=torch.uint8, device="cuda")
    packing.pack(tensors, offsets, buffer)
    packing.pack_reference(tensors, offsets, expected)
    assert torch.equal(buffer, expected)


@pytest.mark.gpu
def test_packing_past_four_gibibytes_on_a_side_stream():
    size = 2**32 + 21
    if torch.cuda.mem_get_info()[0] < 4 * size:
        pytest.skip("needs 16 GiB of free GPU memory")
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.empty(size + 3, dtype=torch.uint8, device="cuda").random_()[3:]
        buffer = torch.zeros(size + 16, dtype=torch.uint8, device="cuda")
        packing.pack([source], [16], buffer)
        assert torch.equal(buffer[16:], source)
