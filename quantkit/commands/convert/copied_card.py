"""The model card of a folder output: the source's, marked as a quantized copy."""

from dataclasses import replace
from pathlib import Path

from quantkit.core.layout import Layout, OutputFile
from quantkit.io.files import CARD
from quantkit.io.model_card import Card, read_card

_NOTICE = (
    "> This model was quantized with quantkit, and `quantkit.json` records how. The text below is the card of the "
    "original model, and its figures were measured on that model.\n"
)
_ABOUT_THE_ORIGINAL = (
    "base_model",
    "base_model_relation",
    "model-index",
    "eval_results",
    "co2_eq_emissions",
    "new_version",
)


def with_derived_card(layout: Layout, base_model: str | None, hub_id: str | None) -> Layout:
    """An unquantized output keeps the card as it is. So does one whose card cannot be read, with a warning."""
    if not (file := next((each for each in layout.files if each.name == CARD), None)):
        return layout
    card = read_card(file.head)
    if card.warning:
        warning = f"{card.warning} It is copied as it is, so edit it to say that this model is quantized."
        return replace(layout, warnings=[*layout.warnings, *[warning] * layout.is_quantized])
    base_model = base_model or card.original(hub_id)
    derived = _derive(card, base_model)

    def supersedes(path: Path) -> bool:
        """Whether a file is the source's card, or a card that was derived from it with any base model."""
        old = read_card(path)
        is_derived = old.dump() == _derive(card, next(iter(old.texts("base_model")), None))
        return not old.warning and (is_derived or old.dump() == card.dump())

    new = OutputFile(CARD, len(derived), derived) if layout.is_quantized else file
    return replace(
        layout, files=[new._replace(supersedes=supersedes) if each is file else each for each in layout.files]
    )


def _derive(card: Card, base_model: str | None) -> bytes:
    nodes = {key: node for key, node in card.nodes.items() if key not in _ABOUT_THE_ORIGINAL}
    body = card.body if _NOTICE in card.body else f"\n{_NOTICE}\n{card.body.lstrip()}"
    return (
        Card(nodes, body)
        .with_texts({"base_model": base_model, "base_model_relation": "quantized"} if base_model else {})
        .dump()
    )
