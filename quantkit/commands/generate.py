"""`generate`: a greedy answer from a checkpoint."""

import os
from typing import Literal

from quantkit.core.errors import UsageError
from quantkit.core.reports import Model
from quantkit.core.sizes import parse_limit
from quantkit.executor.devices import check_device_name
from quantkit.executor.outcome import Progress
from quantkit.formats import registry
from quantkit.io.source import resolve


class GenerateReport(Model):
    text: str
    token_ids: list[int]
    """The new tokens, without the one that stopped them."""
    stop_reason: Literal["stop", "length"]
    stop_token_id: int | None
    stop_token_ids: list[int]
    prompt_tokens: int
    chat_template: bool
    """Whether the prompt went through one."""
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
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> GenerateReport:
    """Answer `prompt` through the chat template, or continue it as it is if `raw`."""
    if raw and system:
        raise UsageError("--system needs the chat template, which --raw turns off. Put its text in --prompt.")
    if max_tokens < 1:
        raise UsageError(f"--max-tokens takes 1 or more, not {max_tokens}.")
    budget_bytes = parse_limit(max_memory, "--max-memory")
    device = check_device_name(device)
    checkpoint = registry.open_checkpoint(resolve(src, revision, token))

    from quantkit.runner.greedy import continue_prompt  # brings in torch and transformers
    from quantkit.runner.model import Runner
    from quantkit.runner.prompts import build_prompt
    from quantkit.runner.store import opened_store
    from quantkit.runner.tokenizer import load_tokenizer

    with opened_store(device) as (place, store):
        runner = Runner(str(src), checkpoint, store, weights_only)
        tokenizer = load_tokenizer(checkpoint, str(src))
        tokens = build_prompt(tokenizer, prompt, system, raw)
        return continue_prompt(runner, place, tokenizer, tokens, max_tokens, budget_bytes, progress)
