"""The `general.*` keys that llama.cpp's converter takes from a model card."""

from quantkit.io.containers.gguf import Metadata, Value
from quantkit.io.model_card import Card

_LICENCE = {
    "general.license": "license",
    "general.license.name": "license_name",
    "general.license.link": "license_link",
}
_LISTS = {"general.tags": "tags", "general.languages": "language"}


def card_keys(card: Card) -> Metadata:
    keys = {key: Value("string", ",".join(texts)) for key, name in _LICENCE.items() if (texts := card.texts(name))}
    if base_models := card.hub_ids("base_model"):
        keys["general.base_model.count"] = Value("u32", len(base_models))
    for index, hub_id in enumerate(base_models):
        organization, _, name = hub_id.partition("/")
        fields = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{hub_id}"}
        keys |= {f"general.base_model.{index}.{field}": Value("string", text) for field, text in fields.items()}
    card = card.with_texts({"tags": card.texts("tags") + card.texts("pipeline_tag")})
    return keys | {key: Value("string", texts) for key, name in _LISTS.items() if (texts := card.texts(name))}


def card_of_keys(metadata: Metadata) -> Card:
    found = {name: metadata[key] for key, name in (_LICENCE | _LISTS).items() if key in metadata}
    return Card({}, "").with_texts({name: value.data for name, value in found.items() if value.kind == "string"})
