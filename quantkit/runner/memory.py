"""Dividing a memory budget among weights, the work on one batch, and hidden states that wait for a layer."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from quantkit.architectures.config import integer
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.core.checkpoint import Weight
from quantkit.core.sizes import format_size
from quantkit.runner.model import Runner
from quantkit.runner.views import Stack

BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
"""Beyond these, the products get no faster. The last bits of a calibrated output depend on them."""
MAX_BATCHES = 512
"""A streamed pass has a thread for each."""

_USABLE = 0.85  # the rest is for the allocator's gaps and the libraries' workspaces
_SLICE_TOKENS = {"cpu": 512, "cuda": 1024}
_BAND_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 25}
_BYTES_PER_BAND_ELEMENT = 12  # as stored, as float32, and in the model's dtype


class MemoryPlan(NamedTuple):
    streamed: bool
    batch_windows: int
    pass_batches: int
    """Batches that go through a layer while it is in memory."""
    slice_tokens: int
    """Positions whose logits exist at once."""
    warning: str | None


def free_memory(device: torch.device) -> int:
    """What the GPU has free. On a CPU, half of what the machine or the container has."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text) if text.isdecimal() else total) // 2


def available_bytes(device: torch.device, max_memory: int | None) -> int:
    """`free_memory`, within the user's limit if there is one."""
    free = free_memory(device)
    return min(free, max_memory or free)


def plan_memory(runners: Sequence[Runner], context: int, max_memory: int | None, cached_tokens: int = 0) -> MemoryPlan:
    """Plan for windows of `context` tokens, and set the limits of the store that the runners share."""
    store = runners[0].store
    kind = store.device.type
    budget = max_memory if max_memory and kind == "cpu" else available_bytes(store.device, max_memory)
    store.band_elements = max(1, min(_BAND_ELEMENTS[kind], budget // 10 // _BYTES_PER_BAND_ELEMENT))
    usable = int(budget * _USABLE) - store.band_elements * _BYTES_PER_BAND_ELEMENT

    window_bytes = context * max(_work_per_token(runner, context) for runner in runners)
    batch_windows = max(1, min(BATCH_TOKENS[kind] // context, usable // 4 // window_bytes))
    if cached_tokens or any(map(_mixes_windows, runners)):
        batch_windows = 1
    logit_bytes = 4 * runners[0].vocabulary_size * (1 + 2 * len(runners))
    slice_tokens = 1 if cached_tokens else max(16, min(_SLICE_TOKENS[kind], usable // 4 // logit_bytes))
    state_bytes = batch_windows * context * max(_state_per_token(runner, context) for runner in runners)
    state_bytes += cached_tokens * _cache_per_token(runners[0])
    needed = max(batch_windows * window_bytes, slice_tokens * logit_bytes) + state_bytes
    spare = max(usable - needed, 0)

    warning = None
    if needed > usable and max_memory:
        warning = (
            f"--max-memory is too low for one window of {context} tokens, which takes about {format_size(needed)}."
        )
    everything = sum(_nbytes(_text_weights(runner)) for runner in runners)
    if (everything <= spare and not max_memory) or cached_tokens:
        store.capacity_bytes = spare
        return MemoryPlan(everything > spare, batch_windows, 1, slice_tokens, warning)
    store.capacity_bytes = min(_largest_step(runners), spare * 7 // 8)
    pass_batches = min(1 + (spare - store.capacity_bytes) // state_bytes, MAX_BATCHES)
    return MemoryPlan(True, batch_windows, pass_batches, slice_tokens, warning)


def _mixes_windows(runner: Runner) -> bool:
    """An expert gets tokens of all of a batch's windows. Under one scale, the result would depend on the budget."""
    rule = runner.arithmetic.activations
    one_scale = rule is not None and rule.dynamic and rule.strategy == "tensor"
    return one_scale and any(role_of(weight) == Role.EXPERT for weight in runner.checkpoint.weights.values())


def _nbytes(weights: Iterable[Weight]) -> int:
    """Tied weights count once."""
    return sum(part.nbytes for part in {part for weight in weights for part in weight.parts.values()})


def _text_weights(runner: Runner) -> Iterator[Weight]:
    return (weight for key, view in runner.views.items() if not tower_of(key) for weight in view.weights)


def _largest_step(runners: Sequence[Runner]) -> int:
    """The most weights that are wanted at once: one layer, or the heads of all the runners."""
    layers = [_nbytes(runner.weights_in(name, step)) for runner in runners for name, step in runner.steps.items()]
    return max(*layers, sum(_nbytes(runner.head_view.weights) for runner in runners))


def _holds_attention_scores(runner: Runner) -> bool:
    """Fused attention never does, but torch has none for float32 with grouped queries on a GPU."""
    eager = runner.model.config.get_text_config()._attn_implementation == "eager"
    return eager or (runner.store.device.type == "cuda" and runner.dtype == torch.float32)


def _work_per_token(runner: Runner, context: int) -> int:
    """An estimate of a layer's temporaries: a few of its widest activation, and a dozen of the hidden size."""
    hidden = widest = runner.hidden_size
    for key, view in runner.views.items():
        if len(view.shape) > 1 and not tower_of(key) and runner.vocabulary_size not in view.shape:
            # Llama 4 sends every token to every expert.
            everyone = isinstance(view, Stack) and not hasattr(_owner(runner, key), "is_transposed")
            widest = max(widest, max(view.shape[-2:]) * (view.shape[0] if everyone else 1))
    heads = integer(runner.model.config.to_dict(), "num_attention_heads", "n_head") or 1
    scores = 12 * heads * context if _holds_attention_scores(runner) else 0
    return runner.dtype.itemsize * (4 * widest + 12 * hidden) + scores


def _owner(runner: Runner, key: str) -> torch.nn.Module:
    return runner.model.get_submodule(key.rpartition(".")[0])


def _state_per_token(runner: Runner, context: int) -> int:
    """What a waiting pass holds: embeddings, hidden states, the other runner's result, and any attention mask."""
    config = runner.model.config.to_dict()
    window = integer(config, "sliding_window", "attention_chunk_size") or context + 1
    masks = 2 * context if _holds_attention_scores(runner) or window <= context else 0
    return runner.dtype.itemsize * (3 * runner.hidden_size + masks)


def _cache_per_token(runner: Runner) -> int:
    config = runner.model.config.to_dict()
    heads = integer(config, "num_attention_heads", "n_head") or 1
    keys = runner.hidden_size * (integer(config, "num_key_value_heads") or heads) // heads
    return runner.dtype.itemsize * 2 * keys * len(runner.layers)
