"""Greedy decoding with the model's own KV cache, until a stop token or a limit."""

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from quantkit.executor.outcome import Progress
from quantkit.runner.model import Runner
from quantkit.runner.prompts import Prompt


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
    with runner.running():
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
