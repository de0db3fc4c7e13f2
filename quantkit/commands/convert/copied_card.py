"""The model card of a folder output: the source's, marked as a quantized copy."""

from dataclasses import replace

from quantkit.core.layout import Layout, OutputFile
from quantkit.io.files import CARD, read_whole
from quantkit.io.model_card import read_card

_NOTICE = (
    "> This model was quantized with quantkit, and `quantkit.json` records how. The text below is the card of the "
    "original model, and its figures were measured on that model.\n"
)


def with_derived_card(layout: Layout, base_model: str | None) -> Layout:
    """An unquantized output keeps the card as it is. So does one whose card cannot be read, with a warning."""
    if not (file := next((each for each in layout.files if each.name == CARD), None)):
        return layout
    card = read_card(file.head)
    is_quantized = any(transfer.target.encoding.quantized for transfer in layout.transfers)
    if card.warning:
        warning = f"{card.warning} It is copied as it is, so edit it to say that this model is quantized."
        return replace(layout, warnings=[*layout.warnings, *[warning] * is_quantized])
    body = card.body if _NOTICE in card.body else f"\n{_NOTICE}\n{card.body.lstrip()}"
    derived = card._replace(data=card.derived_data(base_model), body=body).dump()
    contents = read_whole(file.head), derived
    new = OutputFile(CARD, len(derived), derived) if is_quantized else file
    return replace(layout, files=[new._replace(supersedes=contents) if each is file else each for each in layout.files])
