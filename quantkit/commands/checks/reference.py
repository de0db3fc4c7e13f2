"""Report how a checkpoint differs from the model that transformers builds for its config."""

from collections.abc import Iterator

from quantkit.architectures.reference.comparison import Comparison
from quantkit.commands.checks.layers import FETCH, missing
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import SERVERS, SGLANG
from quantkit.core.errors import Finding
from quantkit.core.names import some_of
from quantkit.io.files import CONFIG

UNCHECKED = "unchecked"
_USUAL_EXPERTS = (".*.gate_proj.weight", ".*.down_proj.weight")
_RESAVE = "Load it in transformers, and save it with save_pretrained."


def has_own_code(checkpoint: Checkpoint) -> bool:
    """Whether the config points to modeling code of its own, which loaders may use in place of transformers' class."""
    classes = checkpoint.config.get("auto_map")
    return isinstance(classes, dict) and any(key.startswith("AutoModel") for key in classes)


def check_comparison(found: Comparison, checkpoint: Checkpoint) -> Iterator[Finding]:
    findings = list(_find_faults(found))
    # Tensors that are only missing were lost, whatever code loads them. Any other difference may be that code's design.
    if (
        findings
        and has_own_code(checkpoint)
        and (found.rejection or found.unexpected or found.foreign or found.misfits)
    ):
        message = f"Only the model's own code can load this, so its tensors were not checked: {findings[0].message}"
        yield Finding(UNCHECKED, CONFIG, message, "Try it with that code.", "warning")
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
    for name, shape, wanted in found.misfits:
        gives = f"gives a parameter of {list(shape)}" if shape is not None else "cannot be merged with its peers"
        yield Finding("wrong-shape", name, f"{name} {gives}, where config.json calls for {list(wanted)}.", FETCH)
    for name in () if found.missing else found.unexpected:
        message = f"{name} is stored, but by config.json {model} has no such tensor, and would run without it."
        yield Finding("unexpected-tensor", name, message, "Correct the config, or remove the tensor.")
