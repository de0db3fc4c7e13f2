"""Turn a user's prompt into tokens, through the chat template if there is one."""

from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from quantkit.core.errors import CheckpointError, UsageError
from quantkit.runner.builder import wrap_errors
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
