"""Generation: turn a prompt into tokens through the chat template, and decode greedily with the model's KV cache."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from quantkit.architectures.reference.meta_model import wrap_errors
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.executor.outcome import Progress
from quantkit.runner.model import Runner
from quantkit.runner.tokenizer import leading_bos, tokenize


class Prompt(NamedTuple):
    ids: list[int]
    chat: bool
    warnings: list[str]


def build_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None, raw: bool) -> Prompt:
    text = f"{system}\n\n{prompt}" if system else prompt
    if any("\ud800" <= character <= "\udfff" for character in text):  # how Python holds undecodable arguments
        raise UsageError("--prompt or --system is not valid UTF-8. Check the terminal's encoding.")
    warnings = []
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        with wrap_errors("The chat template fails, so only --raw will work"):
            rendered = None
            with suppress(TemplateError):
                rendered = _render(tokenizer, system=system, user=prompt) if system else None
            if system and rendered is None:
                warnings.append("The chat template takes no system role, so --system went into the first user turn.")
            if (rendered := rendered or _render(tokenizer, user=text)) is None:
                raise CheckpointError("The chat template leaves out the user's text, so only --raw will work.")
            text = rendered
    elif not raw:
        warnings.append("There is no chat template, so the text was continued as it is, as with --raw.")
    ids = tokenize(tokenizer, text)
    if not chat and ids[:1] != (bos := leading_bos(tokenizer)):
        ids = bos + ids
    if not ids:
        raise UsageError("--prompt is empty, and this tokenizer adds no BOS token. Give some words.")
    return Prompt(ids, chat, warnings)


def _render(tokenizer: PreTrainedTokenizerBase, **turns: str) -> str | None:
    """Apply the chat template, or return None if it drops a turn's text. Vision templates need content as parts."""

    def apply(texts: dict[str, str], in_parts: bool) -> str:
        messages: list[Any] = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in texts.items()
        ]
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    for in_parts in (False, True):
        probes = {role: f"what the {role} wrote" for role in turns}
        with suppress(TypeError):  # the template expects the other form of content
            if all(probe in apply(probes, in_parts) for probe in probes.values()):
                return apply(turns, in_parts)
    return None


def generate_tokens(
    runner: Runner, prompt: list[int], stop_ids: list[int], limit: int, progress: Progress | None
) -> list[int]:
    ids = torch.tensor([prompt], device=runner.store.device)
    runner.check_tokens(ids)

    def on_step(sequence: Tensor, logits: Tensor) -> Tensor:
        if not logits.max().isfinite():
            raise runner.non_finite_error(sequence[0])
        if progress:
            progress(sequence.shape[1] + 1 - len(prompt), limit)
        return logits

    # Replace the checkpoint's generation config, which could ask for sampling, penalties or beam search.
    config = GenerationConfig(do_sample=False, max_new_tokens=limit, eos_token_id=stop_ids or None, use_cache=True)  # type: ignore[no-untyped-call]
    runner.model.generation_config = config
    with runner.running(fused=True):
        out = runner.model.generate(  # type: ignore[operator]
            input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=LogitsProcessorList([on_step])
        )
    tokens: list[int] = out[0, len(prompt) :].tolist()
    return tokens


def decode_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, tokens: list[int]) -> str:
    """Return the text of the new tokens. The prompt is decoded too, or SentencePiece would drop a leading space."""
    before, both, alone = (
        str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        for ids in (prompt.ids, prompt.ids + tokens, tokens)
    )
    return both.removeprefix(before) if both.startswith(before) and not prompt.chat else alone
