"""`generate`: answer a prompt with greedy decoding, straight from the stored weights."""

import os
import time
from typing import Literal

from quantkit.architectures.vocabulary import stop_token_ids
from quantkit.commands.transform import open_repaired
from quantkit.core.errors import TextError, UsageError
from quantkit.core.reports import FrozenModel
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_name
from quantkit.executor.outcome import Progress


class GenerateReport(FrozenModel):
    text: str
    token_ids: list[int]
    """The new tokens, without the stop token."""
    stop_reason: Literal["stop", "length"]
    stop_token_id: int | None
    stop_token_ids: list[int]
    prompt_tokens: int
    chat_template: bool
    """Whether a chat template was applied to the prompt."""
    format: str
    device: str
    activations: str | None
    products: dict[str, int]
    seconds: float
    warnings: list[str]


def generate(
    src: str | os.PathLike[str],
    prompt: str,
    *,
    system: str | None = None,
    raw: bool = False,
    max_tokens: int = 256,
    weights_only: bool = False,
    device: str = "auto",
    max_memory: int | str | None = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> GenerateReport:
    """Answer `prompt` through the chat template. With `raw`, continue the prompt as plain text."""
    if raw and system:
        raise UsageError("--system needs the chat template, which --raw turns off. Put its text in --prompt.")
    if max_tokens < 1:
        raise UsageError(f"--max-tokens takes 1 or more, not {max_tokens}.")
    budget_bytes = parse_optional_size(max_memory, "--max-memory")
    device = check_device_name(device)
    checkpoint = open_repaired(src, revision, token, lora)

    from quantkit.runner.generation import build_prompt, decode_tokens, generate_tokens
    from quantkit.runner.memory import plan_memory  # imports torch and transformers
    from quantkit.runner.model import Runner
    from quantkit.runner.store import opened_store
    from quantkit.runner.tokenizer import load_tokenizer

    with opened_store(device) as (opened, store):
        runner = Runner(str(src), checkpoint, store, weights_only)
        tokenizer = load_tokenizer(checkpoint, str(src))
        encoded = build_prompt(tokenizer, prompt, system, raw)
        length = len(encoded.ids)
        started = time.perf_counter()
        positions_left = (runner.max_positions or length + max_tokens) - length
        if positions_left < 1:
            raise TextError(f"The prompt's {length:,} tokens fill the model's {runner.max_positions:,}. Shorten it.")
        limit = min(max_tokens, positions_left)
        plan = plan_memory([runner], length, budget_bytes, cached_tokens=length + limit)
        stop_ids = stop_token_ids(runner.checkpoint, tokenizer.get_vocab())
        tokens = generate_tokens(runner, encoded.ids, stop_ids, limit, progress)
    stop_token = tokens.pop() if tokens[-1] in stop_ids else None

    warnings = [*runner.checkpoint.warnings, *encoded.warnings, opened.warning, plan.warning, *runner.warnings]
    if plan.streamed:
        warnings.append("Not all the weights fit in memory, so some were read again for every token.")
    if stop_token is None and positions_left < max_tokens:
        warnings.append(f"The answer was cut at the model's limit of {runner.max_positions:,} positions.")
    return GenerateReport(
        text=decode_tokens(tokenizer, encoded, tokens),
        token_ids=tokens,
        stop_reason="length" if stop_token is None else "stop",
        stop_token_id=stop_token,
        stop_token_ids=stop_ids,
        prompt_tokens=length,
        chat_template=encoded.chat,
        format=runner.checkpoint.format,
        device=opened.name,
        activations=runner.ops.describe_activations(),
        products=runner.ops.count_matmul_kernels(),
        seconds=time.perf_counter() - started,
        warnings=[warning for warning in warnings if warning],
    )
