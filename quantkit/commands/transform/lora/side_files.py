"""The side files of a merged model: the base's, with the adapter's tokenizer and chat template, and a card."""

import re
from dataclasses import replace
from pathlib import Path

from quantkit.architectures.side_files import TOKENIZER_CONFIG, is_vocabulary, side_json
from quantkit.architectures.vocabulary import declared_eos_ids, read_vocabulary
from quantkit.core.checkpoint import Checkpoint
from quantkit.io.files import CARD, CONFIG, GENERATION_CONFIG
from quantkit.io.json_files import dump_json, read_json
from quantkit.io.model_card import Card, read_card
from quantkit.io.source import Source

_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+")
_TOKENIZER = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt")
_INHERITED = "license", "license_name", "license_link", "language", "pipeline_tag"


def merged_side_files(base: Checkpoint, source: Source, adapter: Source) -> dict[str, Path | bytes]:
    """A loader would mix the files of two tokenizers, or prefer the base's template, so the base's give way whole."""
    own = {name: adapter.folder / name for name in adapter.inventory.side_files}
    has_tokenizer = any(map(is_vocabulary, own))
    settings = read_json(own[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in own else {}
    has_template = any(map(_TEMPLATE.fullmatch, own)) or "chat_template" in settings
    kept = {
        name: file
        for name, file in base.side_files.items()
        if not (has_tokenizer and (is_vocabulary(name) or _TOKENIZER.fullmatch(name)))
        and not (has_template and _TEMPLATE.fullmatch(name))
    }
    files = {**kept, **own, CARD: _card(read_card(kept.get(CARD)), read_card(own.get(CARD)), source, adapter)}
    template = side_json(base, TOKENIZER_CONFIG).get("chat_template")
    if template and settings and not has_template:
        files[TOKENIZER_CONFIG] = dump_json(settings | {"chat_template": template})
    return files | _stop_token(replace(base, side_files=files)) if settings else files


def _stop_token(merged: Checkpoint) -> dict[str, bytes]:
    """Add the tokenizer's EOS to the generation config. Teaching a base model to chat often changes it."""
    token = side_json(merged, TOKENIZER_CONFIG).get("eos_token")
    eos = read_vocabulary(merged).ids.get(str(token.get("content") if isinstance(token, dict) else token))
    declared = declared_eos_ids(merged)
    if eos is None or eos in (known := declared[GENERATION_CONFIG] or declared[CONFIG]):
        return {}
    return {
        GENERATION_CONFIG: dump_json(side_json(merged, GENERATION_CONFIG) | {"eos_token_id": [eos, *sorted(known)]})
    }


def _card(of_base: Card, of_adapter: Card, source: Source, adapter: Source) -> bytes:
    """Neither card describes the merged model, so only the licence and the like carry over."""
    nodes = {key: node for card in (of_base, of_adapter) for key, node in card.nodes.items() if key in _INHERITED}
    body = f"\nThis model is {source.hub_id or 'a base model'} with {adapter.hub_id or 'an adapter'} merged in.\n"
    lineage = {"base_model": source.hub_id, "base_model_relation": "finetune"} if source.hub_id else {}
    return Card(nodes, body).with_texts(lineage).dump()
