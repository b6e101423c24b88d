"""Stand-ins for Transformer Engine's modules. Megatron's own subclasses name and shard their entries."""

import torch
import torch.nn.functional as F


def _parameter(*shape, dtype=None):
    """Whatever a load leaves out shows in the logits."""
    return torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))


def _normalised(x, weight, eps, is_minus_one):
    return F.rms_norm(x, weight.shape, weight + is_minus_one, eps)


class Module(torch.nn.Module):
    fp8 = fp8_calibration = primary_weights_in_fp8 = False
    fp8_meta = {"fp8_checkpoint": False}  # noqa: RUF012

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state is None or not state.numel(), "it would be unpickled, as FP8's scales"

    def init_fp8_metadata(self, **_):
        pass


class RMSNorm(Module):
    def __init__(self, normalized_shape, eps, zero_centered_gamma, params_dtype, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = _parameter(normalized_shape, dtype=params_dtype)

    def forward(self, x):
        return _normalised(x, self.weight, self.eps, self.zero_centered_gamma)


class Linear(Module):
    def __init__(self, in_features, out_features, bias, return_bias, parallel_mode, tp_group, tp_size, **others):
        super().__init__()
        self.parallel_mode, self.tp_group, self.tp_size = parallel_mode, tp_group, tp_size
        self.use_bias, self.return_bias, self.num_gemms = bias, return_bias, others.get("num_gemms")
        self.in_features = in_features // (tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (tp_size if parallel_mode == "column" else 1)
        dtype = others["params_dtype"]
        for number in range(self.num_gemms) if self.num_gemms else [""]:
            setattr(self, f"weight{number}", _parameter(self.out_features, self.in_features, dtype=dtype))
            setattr(self, f"bias{number}", _parameter(self.out_features, dtype=dtype) if bias else torch.Tensor())

    def forward(self, x, **_):
        y = F.linear(x, self.weight)
        if self.parallel_mode == "row":
            torch.distributed.all_reduce(y, group=self.tp_group)
        return (y, self.bias) if self.return_bias else y + self.bias if self.use_bias else y


class LayerNormLinear(Linear):
    def __init__(self, in_features, eps, zero_centered_gamma, **others):
        super().__init__(in_features, **others)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.layer_norm_weight = _parameter(in_features, dtype=others["params_dtype"])

    def forward(self, x, **_):
        return super().forward(_normalised(x, self.layer_norm_weight, self.eps, self.zero_centered_gamma))


class GroupedLinear(Linear):
    def forward(self, x, splits, **_):
        biases = [getattr(self, f"bias{number}") for number in range(self.num_gemms)]
        added = biases if self.use_bias and not self.return_bias else [None] * self.num_gemms
        y = torch.cat([F.linear(rows, getattr(self, f"weight{n}"), added[n]) for n, rows in enumerate(x.split(splits))])
        return (y, biases) if self.return_bias else y


class DotProductAttention(Module):
    cp_group = cp_stream = None

    def __init__(self, num_attention_heads, tp_size, window_size=None, softmax_scale=None, softmax_type="", **_):
        super().__init__()
        self.behind, self.scale = window_size[0] if window_size else torch.inf, softmax_scale
        self.softmax_offset = _parameter(num_attention_heads // tp_size) if softmax_type == "learnable" else None

    def set_context_parallel_group(self):
        pass

    def forward(self, q, k, v, *_, **__):
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
        scores = torch.einsum("sbhd,tbhd->bhst", q, k) * (self.scale or q.shape[-1] ** -0.5)
        behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
        scores = scores.masked_fill((behind < 0) | (behind > self.behind), -torch.inf)
        if self.softmax_offset is not None:
            scores = torch.cat([scores, self.softmax_offset.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1)[..., : len(k)], v).flatten(2)
