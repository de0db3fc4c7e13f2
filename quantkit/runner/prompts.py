"""From what a user typed to the tokens that a model continues."""

from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from quantkit.errors import UsageError
from quantkit.runner.definition import blamed_on
from quantkit.runner.tokenizer import leading_bos


class Prompt(NamedTuple):
    ids: list[int]
    chat: bool
    notices: list[str]


def build_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None, raw: bool) -> Prompt:
    merged = f"{system}\n\n{prompt}" if system else prompt
    notices = []
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        with blamed_on("The chat template fails, so only --raw will work"):
            text = _with_system(tokenizer, prompt, system) if system else None
            if system and text is None:
                notices.append("The chat template takes no system role, so --system went into the first user turn.")
            text = text or _render(tokenizer, user=merged)
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        if not raw:
            notices.append("There is no chat template, so the text was continued as it is, as with --raw.")
        ids = tokenizer.encode(merged, add_special_tokens=False)
        if (bos := leading_bos(tokenizer)) is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
    if not ids:
        raise UsageError("--prompt is empty, and this tokenizer puts nothing before a text. Give some words.")
    return Prompt(ids, chat, notices)


def _with_system(tokenizer: PreTrainedTokenizerBase, prompt: str, system: str) -> str | None:
    """None if the template rejects the system role, or drops its text without a word."""
    try:
        text = _render(tokenizer, system=system, user=prompt)
        return None if text == _render(tokenizer, system=f"{system} and more", user=prompt) else text
    except TemplateError:
        return None


def _render(tokenizer: PreTrainedTokenizerBase, **turns: str) -> str:
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
