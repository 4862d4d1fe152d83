"""The operators that only CUDA or MPS has, which give their graphs other nodes than the CPU's."""

import warnings
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F

from cockpit.vectors import widest
from tests.devices.simulator import DEVICE, NAME, aten, kernel


def _derivatives(function, inputs, seeds):
    """Of a kernel, by autograd, which is turned off this far down in the dispatcher."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
    excluded = torch._C._dispatch_tls_local_exclude_set() - keys
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            outputs = function(*inputs)
        return torch.autograd.grad(outputs, inputs, seeds)


def _rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(seed, x, shape, inverse, weight, wanted):
    normalised, inner = x * inverse, seed * (1 if weight is None else weight)
    along = (inner * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    by_weight = (seed * normalised).sum_to_size(shape) if wanted[1] else None
    return (inner - normalised * along) * inverse, by_weight


def _attend(q, k, v, *, bias, seed, p, is_causal, scale):
    """As in the real kernels, the masks come from a seed, and are not the math kernel's."""
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1) > 0, -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (aten._safe_softmax(scores, -1) * (draws >= p) / (1 - p)) @ v


def _attention(q, k, v, bias, _log_sum, p=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**31, ()) if p else torch.tensor(0)
    result = _attend(q, k, v, bias=bias, seed=seed, p=p, is_causal=is_causal, scale=scale)
    return result, q.new_zeros(q.shape[:-1]), seed, seed.clone()


def _attention_backward(
    gradient, q, k, v, bias, _out, _log_sum, seed, _offset, p, _wanted, is_causal=False, scale=None
):
    attend = partial(_attend, bias=bias, seed=seed, p=p, is_causal=is_causal, scale=scale)
    return *_derivatives(attend, (q, k, v), gradient), None


def _choose_attention(q, k, v, mask=None, p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    is_plain = q.ndim == 4 and not enable_gqa and not (mask is not None and mask.requires_grad)
    if is_plain and q.dtype != torch.float64 and torch.backends.cuda.mem_efficient_sdp_enabled():
        fused = aten._scaled_dot_product_efficient_attention
        return fused(q, k, v, mask, True, p, is_causal, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(q, k, v, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _dropout(x, p, train):
    """Its masks are not those of `bernoulli_`."""
    kept = torch.rand(x.shape) >= (p if train else 0)
    return x * kept / (1 - p if train and p < 1 else 1), kept


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm(gates, cell):
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    return *_lstm(gates, cell), gates


def _lstm_cell_backward(by_hidden, by_cell, cell, _new_cell, gates, has_bias):
    seeds = [torch.zeros_like(cell) if seed is None else seed for seed in (by_hidden, by_cell)]
    by_gates, by_cell = _derivatives(_lstm, (gates, cell), seeds)
    return by_gates, by_cell, by_gates.sum(0) if has_bias else None


def _gru(inputs, hidden, state):
    (r, z, n), (hr, hz, hn) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    return torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), state, (z + hz).sigmoid())


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    operands = _biased(inputs, input_bias), _biased(hidden, hidden_bias), state
    return _gru(*operands), torch.cat(operands, 1)


def _gru_cell_backward(seed, operands, has_bias):
    found = _derivatives(_gru, operands.split(3 * seed.shape[1], 1), seed)
    return *found, *(part.sum(0) if has_bias else None for part in found[:2])


def _linear_backward(x, seed, weight, wanted):
    rows = seed.reshape(-1, len(weight))
    found = seed @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)
    return tuple(part if is_wanted else None for part, is_wanted in zip(found, wanted, strict=True))


def _max_pool_backward(seed, x, *geometry):
    return _derivatives(lambda x: aten.max_pool2d(x, *geometry), [x], seed)[0]


def _cast(operator, dtype, *args, **kwargs):
    def cast(value):
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_float else value

    args = list(map(cast, args))
    with torch.autocast(NAME, enabled=False):
        return operator(*args, **kwargs)


_ON_BOTH = {
    aten.native_dropout: _dropout,
    aten._fused_rms_norm: _rms_norm,
    aten._thnn_fused_lstm_cell: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl: _lstm_cell_backward,
    aten._thnn_fused_gru_cell: _gru_cell,
    aten._thnn_fused_gru_cell_backward: _gru_cell_backward,
    aten._fused_rms_norm_backward: _rms_norm_backward,
}
_OWN = {
    "cuda": {
        aten._scaled_dot_product_efficient_attention: _attention,
        aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
    },
    "mps": {
        aten.linear: F.linear,
        aten.linear_backward: _linear_backward,
        aten.max_pool2d: aten.max_pool2d,
        aten.max_pool2d_backward: _max_pool_backward,
    },
}
_IN_HALF = (aten.linear, aten.matmul, aten.addmm, aten.conv2d, aten.scaled_dot_product_attention)
_IN_FULL = (aten.layer_norm, aten.cross_entropy_loss, aten.mse_loss)


@contextmanager
def like(kind):
    """Inside, the device has the operators of "cuda", or those of "mps" and no float64."""
    scoped = torch.library._scoped_library
    with scoped("aten", "IMPL") as library, scoped("_", "IMPL") as everything:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are overridden
            for packet, compute in (_ON_BOTH | _OWN[kind]).items():
                library.impl(packet.default, kernel(packet.default, compute), "PrivateUse1")
            if kind == "cuda":
                attention = aten.scaled_dot_product_attention.default
                for key in ("AutogradPrivateUse1", "PrivateUse1"):
                    library.impl(attention, _choose_attention, key)
            everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
            for packets, dtype in ((_IN_HALF, None), (_IN_FULL, torch.float32)):
                for operator in (packet.default for packet in packets):
                    library.impl(operator, partial(_cast, operator, dtype), "AutocastPrivateUse1")
        DEVICE.has_float64 = kind == "cuda"
        widest.cache_clear()
        yield
