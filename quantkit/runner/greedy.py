"""Greedy decoding with the model's own KV cache, until a stop token or a limit."""

import time

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from quantkit.architectures.stop_tokens import stop_token_ids
from quantkit.commands.generate import GenerateReport
from quantkit.core.errors import TextError
from quantkit.executor.devices import Device
from quantkit.executor.outcome import Progress
from quantkit.runner.memory import plan_memory
from quantkit.runner.model import Runner
from quantkit.runner.prompts import Prompt


def continue_prompt(
    runner: Runner,
    device: Device,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    max_tokens: int,
    max_memory: int | None,
    progress: Progress | None,
) -> GenerateReport:
    started = time.perf_counter()
    room = (runner.max_positions or len(prompt.ids) + max_tokens) - len(prompt.ids)
    if room < 1:
        raise TextError(f"The prompt's {len(prompt.ids):,} tokens fill the model's {runner.max_positions:,}. Cut it.")
    limit = min(max_tokens, room)
    plan = plan_memory([runner], len(prompt.ids), max_memory, cached_tokens=len(prompt.ids) + limit)
    stops = stop_token_ids(runner.checkpoint, tokenizer.get_vocab())
    tokens = _generate(runner, prompt.ids, stops, limit, progress)
    stop_token = tokens.pop() if tokens[-1] in stops else None

    warnings = [*runner.checkpoint.warnings, *prompt.warnings, device.warning, plan.warning, *runner.warnings]
    if plan.streamed:
        warnings.append("Not all the weights fit in memory, so some were read again for every token.")
    if stop_token is None and room < max_tokens:
        warnings.append(f"The answer was cut at the model's limit of {runner.max_positions:,} positions.")
    return GenerateReport(
        text=_text_of(tokenizer, prompt, tokens),
        token_ids=tokens,
        stop_reason="length" if stop_token is None else "stop",
        stop_token_id=stop_token,
        stop_token_ids=stops,
        prompt_tokens=len(prompt.ids),
        chat_template=prompt.chat,
        format=runner.checkpoint.format,
        device=device.name,
        activations=runner.arithmetic.describe_activations(),
        products=runner.arithmetic.count_matmul_kernels(),
        seconds=time.perf_counter() - started,
        warnings=[warning for warning in warnings if warning],
    )


def _generate(runner: Runner, prompt: list[int], stops: list[int], limit: int, progress: Progress | None) -> list[int]:
    ids = torch.tensor([prompt], device=runner.store.device)
    runner.check_tokens(ids)

    def watch(so_far: Tensor, logits: Tensor) -> Tensor:
        if not logits.max().isfinite():
            raise runner.non_finite(so_far[0])
        if progress:
            progress(so_far.shape[1] + 1 - len(prompt), limit)
        return logits

    # A config of our own: the checkpoint's could ask for sampling, penalties or beams.
    config = GenerationConfig(do_sample=False, max_new_tokens=limit, eos_token_id=stops or None, use_cache=True)  # type: ignore[no-untyped-call]
    runner.model.generation_config = config
    with runner.running():
        out = runner.model.generate(  # type: ignore[operator]
            input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=LogitsProcessorList([watch])
        )
    tokens: list[int] = out[0, len(prompt) :].tolist()
    return tokens


def _text_of(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, tokens: list[int]) -> str:
    """Decoded alone, a continuation would lose its leading space under SentencePiece."""
    before, both, alone = (
        str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        for ids in (prompt.ids, prompt.ids + tokens, tokens)
    )
    return both.removeprefix(before) if both.startswith(before) and not prompt.chat else alone
