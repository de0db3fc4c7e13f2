"""The tensors that config.json calls for, according to the slots of the model family's record.

The shape checks are more tolerant than GGUF output. A size that config.json leaves out stays unknown, where GGUF
takes the default. And a layer may have another family's layout, such as a fused qkv_proj in a Llama.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from quantkit.architectures.config import EXPERT_COUNTS, integer, language_settings, model_type
from quantkit.architectures.record import Family
from quantkit.architectures.registry import all_families, built_in_families
from quantkit.architectures.roles import tower_of
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, fused_mlp, gated_mlp, mixtral_name, routed_experts
from quantkit.core.checkpoint import Json
from quantkit.core.stored_tensor import Shape
from quantkit.io.files import CONFIG

# The sets of modules that can make up a layer's attention, its MLP, and an expert.
_LATENT = ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
ATTENTIONS = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("qkv_proj", "o_proj"),
    ("q_proj", *_LATENT),
    ("q_a_proj", "q_b_proj", *_LATENT),
)
MLPS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("gate", "experts"))
EXPERTS = (*MLPS[:2], ("w1", "w3", "w2"))

_LEAVES = "|".join(sorted({leaf for leaves in (*ATTENTIONS, *MLPS) for leaf in leaves}))
_ATTENTION = re.compile(r"layers\.\d+\.\w*(attn|attention)\.(?!.*norm).+\.weight")
_PROJECTION = re.compile(rf"layers\.\d+\.(self_attn|mlp|block_sparse_moe)\.({_LEAVES})\.")
_KV_A = "self_attn.kv_a_proj_with_mqa.weight"
_LATENT_NORMS = {
    "self_attn.q_a_layernorm.weight": "self_attn.q_a_proj.weight",
    "self_attn.kv_a_layernorm.weight": _KV_A,
}


class _Unknown(int):
    """A size that config.json does not state. Like NaN, it is the result of any arithmetic that involves it."""

    def _absorb(self, _: int, /) -> int:
        return self

    __add__ = __sub__ = __mul__ = __floordiv__ = __truediv__ = __mod__ = _absorb
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rtruediv__ = __rmod__ = _absorb


UNKNOWN: int = _Unknown()


class _StatedSettings(Settings):
    """Settings whose counts are UNKNOWN unless config.json states them, and which refuse nothing for llama.cpp."""

    def __init__(self, stated: Json, defaults: Json) -> None:
        super().__init__(defaults | stated, CONFIG)
        self.stated = stated | dict.fromkeys(EXPERT_COUNTS, integer(stated, *EXPERT_COUNTS))
        self.derives_head_size = "head_dim" not in defaults  # if so, it is the hidden size over the heads

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        derived = default if key == "head_dim" and self.derives_head_size else None
        return integer(self.stated, key) or (UNKNOWN if derived is None else derived)

    def require(self, holds: bool, key: str, behaviour: str) -> None:
        pass


def _find_family(settings: Json) -> Family | None:
    kind = model_type(settings)
    family = next((each for each in all_families() if kind in each.models), None) if kind else None
    if family is None or not family.shape_checks or family.layer_prefix != Family.layer_prefix:
        return None
    if family not in built_in_families() and "shape_checks" not in vars(family):
        return None  # a plugin must opt in, since its slots then have to cope with UNKNOWN sizes
    return family(_StatedSettings(settings, family.models[kind].defaults))


def has_shape_checks(config: Json, names: Collection[str]) -> bool:
    """Whether the shape checks apply: a record describes the model type, and the tensors have the usual names."""
    return expected_tensors(config, names) is not None


def expected_tensors(config: Json, names: Collection[str]) -> "ExpectedTensors | None":
    family = _find_family(language_settings(config))
    return ExpectedTensors(family) if family and not _is_renamed(names) else None


def _is_renamed(names: Collection[str]) -> bool:
    """Whether no projection has a usual name. If there are attention projections, only their names count."""
    attention = [name for name in names if "att" in name and _ATTENTION.search(name) and not tower_of(name)]
    usual = (name for name in attention or names if _PROJECTION.search(name) and not tower_of(name))
    return any(".0." in name for name in names) and not any(usual)


def _has_attention_bias(family: Family) -> bool:
    by_default = family.attention_bias is True
    return bool(family.config.values.get(family.bias_key, by_default)) if family.bias_key else by_default


class ExpectedTensors:
    """What one config calls for. Names are relative to a layer, and expert 0 stands for every routed expert."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.experts = family.config.count("num_experts")
        self._layers: dict[int, dict[str, Slot]] = {}

    def slots(self, layer: int) -> dict[str, Slot]:
        """Return the tensors that the family requires in a layer, by their saved names."""
        if layer not in self._layers:
            start = f"{self.family.layer_prefix}{layer}."
            required = (slot for slot in self.family.layer_slots(layer) if not slot.optional)
            saved = {self.family.saved_name(start + slot.name.format(0)): slot for slot in required}
            self._layers[layer] = {name.partition(start)[2]: slot for name, slot in saved.items()}
        return self._layers[layer]

    def shapes(self, layer: int) -> dict[str, Shape]:
        """Return the shapes that are checked: the projections', the router's and Llama's two norms', with biases."""
        usual, slots = self._usual_shapes, self.slots(layer)
        # kv_lora_rank in the config decides between MLA and ordinary attention, whatever the family has.
        same_attention = (_KV_A in usual) == (_KV_A in slots)
        own = (name for name in slots if name in usual and (same_attention or not name.startswith("self_attn.")))
        weights = usual | {name: slots[name].shape for name in own}
        return weights | {name.replace(".weight", ".bias"): shape[:1] for name, shape in weights.items()}

    @cached_property
    def _usual_shapes(self) -> dict[str, Shape]:
        """The shapes in every layout that the checks accept."""
        base, count = Family(self.family.config), self.family.config.count
        hidden, inner = base.hidden, count("intermediate_size")
        attention = [*base.attention_slots(0), *base.fused_attention_slots()]
        if count("kv_lora_rank"):
            attention = [*base.latent_attention_slots(False), *base.latent_attention_slots(True)]
        slots = [*base.norm_slots(), *attention, *base.mlp_slots(0), *fused_mlp(hidden, inner)]
        slots += routed_experts(self.experts, hidden, count("moe_intermediate_size"))
        slots += [each._replace(name=mixtral_name(each.name)) for each in gated_mlp("mlp.experts.0", "", hidden, inner)]
        return {slot.name.format(0): slot.shape for slot in slots if slot.name not in _LATENT_NORMS}

    def required_parts(self, layers: Collection[int], stored: Collection[str]) -> Iterator[str]:
        """Yield the norms, biases and expert modules that at least one of the layers must have."""
        names = {name: slot for layer in layers for name, slot in self.slots(layer).items()}
        yield from (name for name in names if name.endswith("norm.weight") and name not in _LATENT_NORMS)
        yield from (norm for norm, projection in _LATENT_NORMS.items() if projection in stored)
        if _has_attention_bias(self.family):
            leaves = ("kv_a_proj_with_mqa",) if _KV_A in stored else ("q_proj", "k_proj", "v_proj", "qkv_proj")
            yield from (f"self_attn.{leaf}.bias" for leaf in leaves if f"self_attn.{leaf}.weight" in stored)
        if not any(".experts." in name for name in names):
            return
        if not any(".experts." in name for name in stored):
            yield from ["mlp.experts"] if self.experts and self._has_sparse_layer(layers) else ()
            return
        if self.family.config.count("n_shared_experts"):
            yield "mlp.shared_experts"
        if "mlp.shared_expert_gate.weight" in names:
            yield from ("mlp.shared_expert", "mlp.shared_expert_gate.weight")
        if self.family.config.get("topk_method") == "noaux_tc":
            yield "mlp.gate.e_score_correction_bias"

    def _has_sparse_layer(self, layers: Iterable[int]) -> bool:
        settings = dict(self.family.config.values)
        dense = settings.get("mlp_only_layers")
        return any(
            layer >= (integer(settings, "first_k_dense_replace") or 0)
            and layer % (integer(settings, "moe_layer_freq") or 1) == 0
            and (layer + 1) % (integer(settings, "decoder_sparse_step") or 1) == 0
            and not (isinstance(dense, list) and layer in dense)
            for layer in layers
        )
