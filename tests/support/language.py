"""Tiny models that can be run: a byte-level tokenizer, a text, and enough training for a meaningful perplexity."""

from contextlib import contextmanager
from pydoc_data.topics import topics

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from tests.support import oracles

SPECIAL = ["<pad>", "<s>", "<|im_end|>"]
_MANUAL = "\n".join(topics[name] for name in sorted(topics))  # Python's own help pages
TRAINING_TEXT, HELD_OUT_TEXT = _MANUAL[20_000:], _MANUAL[:20_000]


def tokenizer(bos=False, words=(), merges=(), **settings):
    """Build a tokenizer. Its ids are `SPECIAL` (0 to 2), 256 bytes, `words` as ordinary tokens, then `merges`."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", **settings)


def with_tokenizer(folder, **settings):
    tokenizer(**settings).save_pretrained(folder)
    return folder


def train(folder, config, steps, batch, context, device="cpu"):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).to(device)
    tokens = torch.tensor(tokenizer().encode(TRAINING_TEXT), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1.05 - step / steps))
    for _ in range(steps):
        ids = tokens.unfold(0, context, 1)[torch.randint(len(tokens) - context, (batch,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.bfloat16().save_pretrained(folder)
    return with_tokenizer(folder)


@torch.no_grad()
def log_probabilities(model, windows, first=0):
    """Return transformers' log-probabilities [tokens, vocabulary] and losses, from position `first` of each window."""
    log_p = torch.cat([model(input_ids=torch.tensor([each])).logits[0, first:-1].log_softmax(-1) for each in windows])
    targets = torch.tensor([token for each in windows for token in each[first + 1 :]])
    return log_p.double(), -log_p[range(len(targets)), targets].double()


def perplexity(folder, windows, first=0):
    return log_probabilities(oracles.load(folder, dtype=torch.float32), windows, first)[1].mean().exp().item()


@contextmanager
def running(folder, weights_only=False, device="cpu", capacity_bytes=1 << 30):
    with opened_store(device) as (_, store):
        store.capacity_bytes = capacity_bytes
        yield Runner(str(folder), open_checkpoint(resolve(folder)), store, weights_only)


def logits(runner, streamed=False):
    """Return quantkit's logits for the tokens of `oracles.logits`. Other windows run too, and must not affect them."""
    ids = torch.arange(3, 67)[None]
    hidden = runner.hidden_states([ids.flip(1), ids, ids[:, :9]], streamed)[1][0]
    return torch.cat([runner.logits(rows) for rows in hidden.split(40)])[None].cpu()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
