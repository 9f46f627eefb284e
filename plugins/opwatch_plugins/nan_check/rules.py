"""What each kind of op can do to a non-finite value."""

from __future__ import annotations

from functools import cache

import torch

# These only copy, pick or bound values, so finite inputs give finite outputs.
_MOVERS = {
    *("clone", "copy", "_to_copy", "_copy_from", "lift_fresh_copy", "_unsafe_view", "_pin_memory"),
    *("cat", "stack", "repeat", "roll", "flip", "tril", "triu", "diag_embed", "constant_pad_nd"),
    *("embedding", "index", "index_select", "gather", "take", "masked_select", "sort", "topk"),
    *("where", "masked_fill", "masked_scatter", "index_copy", "index_fill", "slice_scatter"),
    *("select_scatter", "slice_backward", "select_backward", "split_with_sizes_copy"),
    *("relu", "threshold_backward", "hardtanh", "hardtanh_backward", "clamp", "clamp_min"),
    *("clamp_max", "maximum", "minimum", "amax", "amin", "max", "min", "nan_to_num"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "pixel_shuffle", "pixel_unshuffle"),
    *("full", "full_like", "new_full", "fill", "scalar_tensor", "zero", "zeros", "zeros_like"),
    *("new_zeros", "ones", "ones_like", "new_ones", "eye", "rand", "rand_like", "bernoulli"),
}
# These cannot make a finite value non-finite either, but may turn one kind into another.
_TAME = {"tanh", "sigmoid", "neg", "abs", "sin", "cos", "silu", "tanh_backward", "sigmoid_backward"}
# Nor can these, if their second argument is a number whose magnitude is within the bounds.
_TAME_WITHIN = {
    "mul": (0.0, 1.0),
    "div": (1.0, 6e4),
    "add": (0.0, 8.0),  # less than half a step of float16 at its largest value
    "sub": (0.0, 8.0),
    "rsub": (0.0, 8.0),
}
# The second and third results of these are statistics. If one is non-finite, so is the first.
_WITH_STATISTICS = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "native_layer_norm",
    "native_group_norm",
}
_CASTS = {"_to_copy", "copy"}
_KEEP_SIGN = {"tanh", "sigmoid", "exp", "exp2", "expm1", "softplus", "leaky_relu"}
_FLIP_SIGN = {"neg", "mul", "sub", "rsub", "div", "abs", "pow"}
_POSITIVE_DOMAIN = {"log", "log2", "log10", "log1p", "sqrt"}
_TAKE_MASKS = {
    *("_softmax", "_log_softmax", "_safe_softmax", "_masked_softmax", "logsumexp", "baddbmm"),
    *("nll_loss_forward", "nll_loss2d_forward", "_flash_attention_forward", "flex_attention"),
    "_efficient_attention_forward",
}
# The position, among the values that it reads, of what each op divides by.
_DIVISORS = {"div": 1, "reciprocal": 0, "rsqrt": 0, "addcdiv": 2, "pow": 0}
_WITH_POLES = {
    *_DIVISORS,
    *_POSITIVE_DOMAIN,
    *("acos", "asin", "acosh", "atanh", "tan", "logit", "logit_backward", "erfinv", "xlogy"),
    *("lgamma", "digamma"),
}


class OpRule:
    """What is known of one op from its name and schema."""

    def __init__(self, name: str, pointwise: bool) -> None:
        #: Like `div`, also for `aten._foreach_div_`.
        self.base = base = name.partition(".")[2].removeprefix("_foreach_").removesuffix("_")
        self.pointwise = pointwise or ("._foreach_" in name and base not in ("norm", "max"))
        self.moves = base in _MOVERS and name.startswith("aten.")
        self.casts = base in _CASTS
        self.is_tame = base in _TAME and name.startswith("aten.")
        self.tame_within = _TAME_WITHIN.get(base) if name.startswith("aten.") else None
        #: An infinity comes out as it went in, or finite.
        self.keeps_sign = self.moves or base in _KEEP_SIGN
        self.flips_sign = base in _FLIP_SIGN
        self.positive_domain = base in _POSITIVE_DOMAIN
        self.takes_masks = base in _TAKE_MASKS or base.startswith("_scaled_dot_product_")
        # A custom op may have one of these names, and other arguments.
        self.has_pole = base in _WITH_POLES and name.startswith(("aten.", "prims."))
        self.divisor = _DIVISORS.get(base) if self.has_pole else None
        #: It writes parameters, then gradients, which it only unscales, then a momentum.
        self.is_fused_update = base in ("_fused_adam", "_fused_adamw", "_fused_sgd")
        #: The outputs that are not scanned, and share the tag of the first.
        self.statistics = range(
            1, 3 if base in _WITH_STATISTICS and name.startswith("aten.") else 1
        )
        self.may_be_tame = bool(self.is_tame or self.tame_within)
        self.reads_scalars = self.pointwise or self.moves or self.may_be_tame or self.has_pole
        #: It is a collective, leaves memory unset, or may be left out by the config.
        self.may_be_unknown = False
        #: It is none of those, writes nothing in place, and is no foreach op.
        self.only_returns = False
        #: After a non-finite output, its outputs are suspect up to this generation.
        self.suspect_until = -1


@cache
def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    return source != target and _largest(source) > _largest(target)


def _largest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.finfo(dtype).max
    return 2.0 ** (8 * dtype.itemsize)
