"""Report how a checkpoint differs from the model that transformers builds for its config."""

from collections.abc import Iterator

from quantkit.architectures.reference.comparison import Comparison
from quantkit.architectures.side_files import has_own_code
from quantkit.commands.checks.layers import FETCH, missing
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import SERVERS, SGLANG
from quantkit.core.errors import Finding
from quantkit.core.names import some_of, without_indices
from quantkit.io.files import CONFIG

UNCHECKED = "unchecked"
_USUAL_EXPERTS = (".*.gate_proj.weight", ".*.down_proj.weight")
_RESAVE = "Load it in transformers, and save it with save_pretrained."


def check_comparison(found: Comparison, checkpoint: Checkpoint) -> Iterator[Finding]:
    findings = list(_find_faults(found))
    # Own code may have other tensors or shapes than transformers' class. If some are merely absent, they were lost.
    differs = found.rejection or found.unexpected or found.foreign or found.mismatched
    if findings and differs and has_own_code(checkpoint):
        message = f"Only the model's own code can load this, so its tensors were not checked: {findings[0].message}"
        yield Finding(UNCHECKED, CONFIG, message, "Try it with that code.", "warning")
        in_other_layers = {without_indices(name) for name in checkpoint.weights}
        lost = (name for name in found.missing if without_indices(name) in in_other_layers)
        yield from (missing(name, "which other layers have") for name in lost)
        return
    yield from findings
    if found.foreign and not findings:
        message = f"{found.class_name} has no place for {some_of(found.foreign)}, so transformers does not load it."
        remedy = f"Check `architectures` in {CONFIG}, or remove it."
        yield Finding("unexpected-tensor", found.foreign[0], message, remedy, "warning")
    if changed := {name: saved for name, saved in found.saved_names.items() if saved != [name]}:
        name = min(changed, key=lambda each: bool(changed[each]))  # first, one that cannot be repaired
        message = f"Names such as {name} are transformers' in-memory names, and not those that engines look for."
        # vLLM takes a stack of experts under the usual names.
        usual = all(saved and saved[0].endswith(_USUAL_EXPERTS) for saved in changed.values())
        yield Finding("in-memory-names", name, message, _RESAVE, engines=(SGLANG,) if usual else SERVERS)


def _find_faults(found: Comparison) -> Iterator[Finding]:
    model = found.class_name
    if found.rejection:
        yield Finding("invalid-config", CONFIG, f"{found.rejection}.", "Correct the config.")
    strays = found.unexpected + found.foreign
    if found.shortened:
        name = next(iter(found.shortened))
        message = f"Names such as {name} have a prefix that no loader expects, so the tensors are not found."
        yield Finding("wrapped-names", name, message, "Rename the tensors.")
        return
    instead = f", while it has no place for {some_of(strays)}" if strays else ""
    for name in found.missing:
        yield missing(name, f"which {model} needs{instead}")
    for name, shape, wanted in found.mismatched:
        gives = f"loads as {list(shape)}" if shape is not None else "cannot be merged with its peers"
        yield Finding("wrong-shape", name, f"{name} {gives}, where config.json calls for {list(wanted)}.", FETCH)
    for name in () if found.missing else found.unexpected:
        message = f"{name} is stored, but by config.json {model} has no such tensor, and would run without it."
        yield Finding("unexpected-tensor", name, message, "Correct the config, or remove the tensor.")
