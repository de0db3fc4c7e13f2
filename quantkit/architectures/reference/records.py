"""The quick test for an ordinary checkpoint: whether its family's record describes every tensor exactly."""

from quantkit.architectures.config import PER_LAYER_LISTS, language_settings, misspelled_counts, model_type
from quantkit.architectures.experts import Stacking, stacked_layers
from quantkit.architectures.record import Family, Multimodal
from quantkit.architectures.reference.comparison import Shapes
from quantkit.architectures.registry import built_in_families, quirks_of, stacking_of
from quantkit.architectures.roles import mtp_tensors
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import OUTPUT
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.io.files import CONFIG

_HEAD = "lm_head.weight"
_MAX_EXPERTS = 4096
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh")
_USUAL_VALUES = {
    "hidden_act": _ACTIVATIONS,
    "hidden_activation": _ACTIVATIONS,
    "layer_types": ("full_attention", "sliding_attention", "linear_attention"),
    "mlp_layer_types": ("dense", "sparse"),
}
# The keys that each type of RoPE needs.
_ROPE_KEYS = {
    **dict.fromkeys(("default", "axial"), ""),
    **dict.fromkeys(("linear", "dynamic", "yarn"), "factor"),
    "llama3": "factor low_freq_factor high_freq_factor",
    "longrope": "short_factor long_factor",
}


def matches_record(config: Json, shapes: Shapes) -> bool:
    """Whether the family's record describes exactly these tensors. In any doubt, it is false."""
    settings = language_settings(config)
    record = next((each for each in built_in_families() if model_type(settings) in each.models), None)
    if record is None or (settings is not config and model_type(config) not in record.multimodal):
        return False
    model, whole = record.models[model_type(settings)], record.multimodal.get(model_type(config))
    if config.get("architectures") not in (None, [(whole or model).class_name]) or not _has_usual_values(config):
        return False
    try:
        family = record(Settings(model.defaults | settings, CONFIG))
        if not _is_ordinary(family, len(shapes)):
            return False
        expected = _language_tensors(family, whole)
        expected |= whole.tower(Settings(config, CONFIG)) if whole else {}
    except CheckpointError:
        return False
    # Only the top level ties the head in transformers.
    head = whole.head if whole else _HEAD
    if head not in shapes and config.get("tie_word_embeddings", model_type(config) not in record.untied.split()):
        expected.pop(head, None)
    extras = shapes.keys() - expected
    harmless = mtp_tensors(config, extras) | {name for name in extras if name.endswith(".inv_freq")}
    stored = {name: shape for name, shape in shapes.items() if name not in harmless}
    quirks = quirks_of(config)
    return expected == (_unstacked(stored, stacking_of(config)) if quirks.ships_stacks or quirks.stacks else stored)


def _is_ordinary(family: Family, tensors: int) -> bool:
    """Whether the config calls for no optional bias, and has one entry for each layer in its lists."""
    settings = family.config
    lists = [each for each in map(settings.get, PER_LAYER_LISTS) if each is not None]
    return (
        family.layers <= tensors
        and all(settings.get(key, value) == value for key, value in getattr(family, "fixed", {}).items())
        and not misspelled_counts(dict(settings.values))
        and not (settings.get("mlp_bias") or (settings.get("attention_bias") and not family.attention_bias))
        and all(isinstance(each, list) and len(each) == family.layers for each in lists)
    )


def _has_usual_values(settings: Json) -> bool:
    """Whether the activations, layer types and RoPE settings, at any depth, are ones that transformers accepts."""
    rope = str(settings.get("rope_type") or settings.get("type") or "default")
    if rope not in _ROPE_KEYS or not all(map(settings.get, _ROPE_KEYS[rope].split())):
        return False
    for key, value in settings.items():
        if isinstance(value, dict) and not _has_usual_values(value):
            return False
        if key.endswith(("_eps", "rope_theta")) and isinstance(value, str):
            return False
        entries = value if isinstance(value, list) else [value]
        if key in _USUAL_VALUES and value and any(each not in _USUAL_VALUES[key] for each in entries):
            return False
    return True


def _language_tensors(family: Family, whole: Multimodal | None) -> Shapes:
    def saved(name: str) -> str:
        name = family.saved_name(name)
        return name if not whole else whole.head if name == _HEAD else whole.prefix + name.removeprefix(family.prefix)

    slots = {slot.name: slot for slot in family.outer_slots(family.config.count("vocab_size"))}
    for layer in range(family.layers):
        slots |= {f"{family.layer_prefix}{layer}.{slot.name}": slot for slot in family.layer_slots(layer)}
    return {
        saved(name.format(expert)): slot.shape
        for name, slot in slots.items()
        if not slot.optional or slot.tensor == OUTPUT
        for expert in range(min(slot.experts, _MAX_EXPERTS) or 1)
    }


def _unstacked(stored: Shapes, stacking: Stacking) -> Shapes:
    """Replace the stacks of experts with the tensors that they hold."""
    shapes = dict(stored)
    for found in stacked_layers(stored):
        if found.stacking == stacking and found.sizes[0] <= _MAX_EXPERTS:
            for stack in stacking:
                del shapes[stack.stored_name(found.layer)]
            shapes |= found.view_shapes()
    return shapes
