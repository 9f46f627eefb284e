"""FakeQuantizer as a module: observers, gradients, state and awkward tensors."""

import copy
import pickle

import pytest
import torch

from helpers.quantizing import STATEFUL, assert_same_bits, seeded
from opwatch_plugins.fake_quant import FakeQuantizer


@pytest.mark.parametrize("window", [1, 3, 40])
def test_range_is_a_true_sliding_maximum(window, device):
    falling = torch.linspace(2, 1, 50)[:, None].expand(-1, 3)
    magnitudes = torch.cat([falling, seeded(50, 3).abs().mul(2).round()]) * 1e-7
    quantizer = FakeQuantizer(observer="range_abs_max", window=window, axis=0)
    for step, row in enumerate(magnitudes):
        quantizer(-row.to(device))
        assert_same_bits(quantizer.scale, magnitudes[max(step + 1 - window, 0) : step + 1].amax(0))


def test_ema_starts_from_the_first_magnitude_even_if_it_is_zero(device):
    for magnitudes, expected in [([8, 4, 1], [8, 5, 2]), ([0, 4], [0, 3])]:
        quantizer = FakeQuantizer(observer="ema_abs_max", rate=0.25)
        for magnitude, scale in zip(magnitudes, expected, strict=True):
            quantizer(torch.tensor([-float(magnitude), 0], device=device))
            assert quantizer.scale == scale


@pytest.mark.parametrize("observer", ["abs_max", *STATEFUL])
@pytest.mark.parametrize("layout", [{}, {"axis": 1}, {"group_size": 4}])
def test_evaluation_freezes_and_a_checkpoint_resumes(observer, layout, device):
    def new():
        return FakeQuantizer(4, observer=observer, window=3, **layout)

    batches = [seeded(6, 8, seed=seed).to(device) / (1 + seed) for seed in range(7)]
    quantizer = new().eval()
    assert_same_bits(quantizer(batches[0]), FakeQuantizer(4, **layout)(batches[0]))
    assert quantizer.scale is None
    for x in batches[:2]:
        quantizer.train()(x)
    saved = {key: value.to("cpu", copy=True) for key, value in quantizer.state_dict().items()}
    largest = quantizer.eval()(batches[0] * 1000).abs().max()
    assert largest.item() == pytest.approx(quantizer.scale.max().item())
    assert quantizer.state.device == device and quantizer.state.cpu().equal(saved["state"])

    resumed = new().half()
    resumed.load_state_dict(saved)
    twins = [resumed, copy.deepcopy(quantizer), pickle.loads(pickle.dumps(quantizer))]
    for x in batches[2:]:
        expected = quantizer.train()(x)
        for twin in twins:
            assert_same_bits(twin.train()(x), expected)


def test_the_state_of_another_observer_is_refused():
    other = FakeQuantizer(observer="ema_abs_max")
    other(torch.ones(2))
    with pytest.raises(ValueError, match="another observer"):
        FakeQuantizer().load_state_dict(other.state_dict())


def test_only_abs_max_follows_a_change_of_shape():
    following, averaging = FakeQuantizer(axis=0), FakeQuantizer(axis=0, observer="ema_abs_max")
    following(torch.ones(2)), averaging(torch.ones(2))
    assert following(torch.ones(3)).tolist() == following.scale.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"shape \[2\], but this tensor needs \[3\]"):
        averaging(torch.ones(3))


@pytest.mark.parametrize(
    ("zeroed", "expected"), [(False, [1, 2, 3, 4, 5]), (True, [0, 2, 3, 4, 0])]
)
def test_gradients(zeroed, expected, device):
    quantizer = FakeQuantizer(4, zero_clipped_grad=zeroed)
    quantizer(torch.ones(1, device=device))
    x = torch.tensor([-1.5, -1, 0.01, 1, 9], device=device, requires_grad=True)
    quantizer.eval()(x).mul_(1).backward(torch.arange(1.0, 6, device=device))
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("layout", [{}, {"axis": 1}, {"axis": -1}, {"group_size": 2, "axis": 1}])
def test_strides_do_not_matter(layout, device):
    x = seeded(3, 8, 5, 8).to(device)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    views = [channels_last, x.mT, x[..., ::2], x[:1].expand(4, -1, -1, -1), x[1:], x[..., :1]]
    for view in [*views, x.flatten()[1:33].view(4, 8)]:
        before = view.clone()
        expected = FakeQuantizer(**layout)(view.cpu().contiguous())
        assert_same_bits(FakeQuantizer(**layout)(view), expected)
        assert view.equal(before)
    assert FakeQuantizer(axis=1)(channels_last).stride() == channels_last.stride()


def test_empty_and_scalar_tensors(device):
    for options in [{}, {"axis": 0}, {"axis": 1}, {"group_size": 8}, {"format": "nvfp4"}]:
        quantizer = FakeQuantizer(observer="ema_abs_max", **options)
        assert quantizer(torch.ones(0, 16, device=device)).shape == (0, 16)
        assert quantizer.scale is None
    assert_same_bits(FakeQuantizer()(torch.tensor(-2.0, device=device)), torch.tensor(-2.0))


def test_a_first_call_in_inference_mode_does_not_spoil_training(device):
    quantizer, x = FakeQuantizer(observer="ema_abs_max", rate=0.5), torch.ones(2, device=device)
    with torch.inference_mode():
        quantizer(x)
    quantizer(x * 3)
    assert quantizer.scale == 2
