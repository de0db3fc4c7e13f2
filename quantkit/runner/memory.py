"""Divide a memory budget among the weights, one batch's activations, and the hidden states kept between layers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from quantkit.architectures.config import integer
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.core.checkpoint import Weight
from quantkit.core.sizes import format_size
from quantkit.io import system
from quantkit.runner.model import Runner
from quantkit.runner.views import Stack

BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
"""Tokens per batch. Larger batches make matmuls no faster. The last bits of a calibrated output depend on these."""
MAX_BATCHES = 512
"""The most batches in one layer-by-layer pass, which needs a thread for each batch."""

_USABLE_FRACTION = 0.85  # the rest is for allocator fragmentation and library workspaces
_SLICE_TOKENS = {"cpu": 512, "cuda": 1024}
_BAND_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 25}
_BYTES_PER_BAND_ELEMENT = 12  # as stored, as float32, and in the model's dtype


class MemoryPlan(NamedTuple):
    streamed: bool
    """Whether weights are loaded as needed, instead of all staying in memory."""
    batch_windows: int
    pass_batches: int
    """How many batches go through a layer each time that the layer is loaded."""
    slice_tokens: int
    """How many tokens have their logits computed at once."""
    warning: str | None


def free_memory(device: torch.device) -> int:
    """Return the GPU's free bytes. For a CPU, return half of the machine's or the container's memory."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return system.memory_bytes() // 2


def available_bytes(device: torch.device, max_memory: int | None) -> int:
    """Return `free_memory`, capped by --max-memory if that is given."""
    free = free_memory(device)
    return min(free, max_memory or free)


def plan_memory(runners: Sequence[Runner], context: int, max_memory: int | None, cached_tokens: int = 0) -> MemoryPlan:
    """Plan the memory for windows of `context` tokens, and set the limits of the store that the runners share."""
    store = runners[0].store
    kind = store.device.type
    budget = max_memory if max_memory and kind == "cpu" else available_bytes(store.device, max_memory)
    store.band_elements = max(1, min(_BAND_ELEMENTS[kind], budget // 10 // _BYTES_PER_BAND_ELEMENT))
    usable = int(budget * _USABLE_FRACTION) - store.band_elements * _BYTES_PER_BAND_ELEMENT

    window_bytes = context * max(_activation_bytes(runner, context) for runner in runners)
    # A mixture of experts does little work for each token, so a GPU needs larger batches to stay busy.
    batch_tokens = BATCH_TOKENS[kind] * (2 if kind == "cuda" and runners[0].grouped_experts else 1)
    batch_windows = max(1, min(batch_tokens // context, usable // 4 // window_bytes))
    if cached_tokens or any(map(_scale_spans_windows, runners)):
        batch_windows = 1
    # Only one model and the baseline hold logits at a time.
    logit_bytes = 4 * runners[0].vocabulary_size * (1 + 2 * min(len(runners), 2))
    slice_tokens = 1 if cached_tokens else max(16, min(_SLICE_TOKENS[kind], usable // 4 // logit_bytes))
    state_bytes = batch_windows * context * max(_paused_bytes(runner, context) for runner in runners)
    state_bytes += batch_windows * context * sum(each.dtype.itemsize * each.hidden_size for each in runners[2:])
    state_bytes += cached_tokens * _kv_bytes_per_token(runners[0])
    needed = max(batch_windows * window_bytes, slice_tokens * logit_bytes) + state_bytes
    spare = max(usable - needed, 0)

    warning = None
    if needed > usable and max_memory:
        warning = (
            f"--max-memory is too low for one window of {context} tokens, which takes about {format_size(needed)}."
        )
    weight_bytes = sum(_text_weight_bytes(runner) for runner in runners)
    if (weight_bytes <= spare and not max_memory) or cached_tokens:
        store.capacity_bytes = spare
        return MemoryPlan(weight_bytes > spare, batch_windows, 1, slice_tokens, warning)
    store.capacity_bytes = min(_largest_layer_bytes(runners), spare * 7 // 8)
    pass_batches = min(1 + (spare - store.capacity_bytes) // state_bytes, MAX_BATCHES)
    return MemoryPlan(True, batch_windows, pass_batches, slice_tokens, warning)


def _scale_spans_windows(runner: Runner) -> bool:
    """Whether one dynamic scale would cover an expert's tokens from several windows, so that batch size matters."""
    one_scale = any(scheme.dynamic and scheme.strategy == "tensor" for scheme in runner.ops.activations)
    if not one_scale:
        return False
    grouped = {name for experts in runner.grouped_experts for name in experts.names}  # these keep windows apart
    weights = (weight for view in runner.views.values() for weight in view.weights if len(weight.shape) > 1)
    return any(role_of(weight) == Role.EXPERT and weight.name not in grouped for weight in weights)


def _nbytes(weights: Iterable[Weight]) -> int:
    """Return the stored size of the weights, counting tied weights once."""
    return sum(part.nbytes for part in {part for weight in weights for part in weight.parts.values()})


def _text_weight_bytes(runner: Runner) -> int:
    return _nbytes(weight for key, view in runner.views.items() if not tower_of(key) for weight in view.weights)


def _largest_layer_bytes(runners: Sequence[Runner]) -> int:
    """Return the most weight bytes needed at once: the largest layer, or all the runners' output heads together."""
    layers = [_nbytes(weights) for runner in runners for weights in runner.weights_by_target()]
    return max(*layers, sum(_nbytes(runner.head_view.weights) for runner in runners))


def _has_unfused_attention(runner: Runner) -> bool:
    """Whether attention is unfused. torch has no fused kernel for float32 grouped-query attention on a GPU."""
    eager = runner.model.config.get_text_config()._attn_implementation == "eager"
    return eager or (runner.store.device.type == "cuda" and runner.dtype == torch.float32)


def _activation_bytes(runner: Runner, context: int) -> int:
    """Estimate a layer's temporary bytes per token: 4 of its widest activation, 12 hidden states, and any scores."""
    hidden = widest = runner.hidden_size
    for key, view in runner.views.items():
        if len(view.shape) > 1 and not tower_of(key) and runner.vocabulary_size not in view.shape:
            owner = runner.model.get_submodule(key.rpartition(".")[0])
            runs_all_experts = isinstance(view, Stack) and not hasattr(owner, "is_transposed")  # as in Llama 4
            widest = max(widest, max(view.shape[-2:]) * (view.shape[0] if runs_all_experts else 1))
    config = runner.model.config.to_dict()
    for experts in runner.grouped_experts:  # all of a token's experts run at once
        top_k = integer(config, "num_experts_per_tok", "top_k_experts", "moe_topk") or experts.count
        widest = max(widest, top_k * max(experts.up.width, (experts.up.width + 2 * hidden) // 4))
    heads = integer(config, "num_attention_heads", "n_head") or 1
    scores = 12 * heads * context if _has_unfused_attention(runner) else 0
    return runner.dtype.itemsize * (4 * widest + 12 * hidden) + scores


def _paused_bytes(runner: Runner, context: int) -> int:
    """Return a paused pass's bytes per token: embeddings, hidden states, the other runner's result and any mask."""
    config = runner.model.config.to_dict()
    window = integer(config, "sliding_window", "attention_chunk_size") or context + 1
    masks = 2 * context if _has_unfused_attention(runner) or window <= context else 0
    return runner.dtype.itemsize * (3 * runner.hidden_size + masks)


def _kv_bytes_per_token(runner: Runner) -> int:
    config = runner.model.config.to_dict()
    heads = integer(config, "num_attention_heads", "n_head") or 1
    keys = runner.hidden_size * (integer(config, "num_key_value_heads") or heads) // heads
    return runner.dtype.itemsize * 2 * keys * len(runner.layers)
