"""The `general.*` keys that llama.cpp's converter takes from a model card."""

from quantkit.io.containers.gguf import Metadata, Value
from quantkit.io.model_card import Card


def card_keys(card: Card) -> Metadata:
    licences = {"license": "license", "license.name": "license_name", "license.link": "license_link"}
    keys = {key: Value("string", ",".join(texts)) for key, name in licences.items() if (texts := card.texts(name))}
    if card.base_models:
        keys["base_model.count"] = Value("u32", len(card.base_models))
    for index, hub_id in enumerate(card.base_models):
        organization, _, name = hub_id.partition("/")
        fields = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{hub_id}"}
        keys |= {f"base_model.{index}.{field}": Value("string", text) for field, text in fields.items()}
    lists = {"tags": card.texts("tags") + card.texts("pipeline_tag"), "languages": card.texts("language")}
    keys |= {key: Value("string", texts) for key, texts in lists.items() if texts}
    return {f"general.{key}": value for key, value in keys.items()}
