"""Qwen3-Next and Qwen3.5, where most layers have linear attention."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

from quantkit.architectures.families.qwen import DEFAULTS, MOE_QUIRKS, SHARED_EXPERT, QwenMoe
from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.layer_lists import FULL, HYBRID_TYPES, LINEAR, layer_types, read_by_layer
from quantkit.architectures.gguf.mamba import reshaped
from quantkit.architectures.gguf.mrope import describe_sections, read_sections
from quantkit.architectures.gguf.rows import split_slot
from quantkit.architectures.gguf.transforms import UNCHANGED, Interleave, NegativeExp, Plus
from quantkit.architectures.gguf.windows import periodic
from quantkit.architectures.record import Fusion, Model, Modules, Multimodal
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import MTP_PROJECTION, Slot, norm, under
from quantkit.architectures.towers.qwen import Qwen3Tower
from quantkit.core.checkpoint import Json
from quantkit.encodings.rearranged import Transform
from quantkit.io.containers.gguf import Value

_DEFAULTS = DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_LINEAR_KEYS = (
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
)
_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"


def _at_interval(layers: int, interval: int) -> list[str]:
    return [LINEAR if each else FULL for each in periodic(layers, interval)]


class GatedDeltaNet(Architecture):
    """The base of Qwen3-Next and Qwen3.5, which differ in how linear attention's projections are stored."""

    shape_checks = False
    keys: ClassVar[Sequence[Key]] = (*Architecture.keys, *_LINEAR_KEYS)
    other_keys = f"{_RECURRENT} {_INTERVAL}"
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    head_norms = partial_rotary = True
    norm_transform: Transform | None = Plus(1.0)

    @cached_property
    def types(self) -> list[str]:
        if self.config.get("layer_types") is None:
            return _at_interval(self.layers, self.config.count(_INTERVAL, 4))
        return layer_types(self.config, "layer_types", self.layers, HYBRID_TYPES)

    def attention_slots(self, layer: int) -> list[Slot]:
        if layer < self.layers and self.types[layer] == LINEAR:
            config = self.config
            kernel, size, key_heads, heads = (self.setting(key.gguf) for key in _LINEAR_KEYS)
            config.require(config.count("linear_value_head_dim") == size, "linear_value_head_dim", "uses the key size")
            config.require(heads % key_heads == 0, "linear_num_value_heads", "needs a multiple of the key heads")
            return under("linear_attn.", self.linear_attention_slots(kernel, size, key_heads, heads))
        queries, *others = super().attention_slots(layer)
        return [queries._replace(shape=(2 * queries.shape[0], self.hidden)), *others]  # q_proj holds a gate too

    def linear_attention_slots(self, kernel: int, size: int, key_heads: int, heads: int) -> list[Slot]:
        """Describe linear attention's tensors, except for the input projections, which subclasses add."""
        channels = (2 * key_heads + heads) * size
        return [
            reshaped(Slot("conv1d.weight", "ssm_conv1d.weight", (channels, 1, kernel)), channels, kernel),
            Slot("dt_bias", "ssm_dt.bias", (heads,)),
            Slot("A_log", "ssm_a", (heads,), NegativeExp(UNCHANGED)),
            norm("norm", "ssm_norm", size),
            Slot("out_proj.weight", "ssm_out.weight", (self.hidden, heads * size)),
        ]

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        """llama.cpp takes one MTP layer, which has full attention."""
        norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
        slots = [
            *under("layers.0.", self.layer_slots(self.layers)),
            Slot("fc.weight", MTP_PROJECTION, (self.hidden, 2 * self.hidden)),
            *(norm(name, f"nextn.{tensor}", self.hidden, self.norm_transform) for name, tensor in norms.items()),
        ]
        return [] if index else under("mtp.", slots)

    def describe(self) -> Description:
        out = super().describe()
        out.keys["ssm.inner_size"] = Value("u32", self.setting("ssm.time_step_rank") * self.setting("ssm.state_size"))
        if self.types == _at_interval(self.layers, interval := [*self.types, FULL].index(FULL) + 1):
            out.keys[_INTERVAL] = Value("u32", interval)
        else:
            out.keys[_RECURRENT] = Value("bool", [each == LINEAR for each in self.types] + [False] * self.mtp_layers)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        if keys.get(_RECURRENT) is None:
            config[_INTERVAL] = keys.count(_INTERVAL, 4)
        else:
            config["layer_types"] = [LINEAR if each else FULL for each in read_by_layer(keys, _RECURRENT)[1]]
        return config | {
            "linear_value_head_dim": config["linear_key_head_dim"],
            "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        }


class Qwen3Next(QwenMoe, GatedDeltaNet):
    name = "qwen3next"
    models = {"qwen3_next": Model("Qwen3NextForCausalLM", _DEFAULTS | {"norm_topk_prob": True})}
    untied = "qwen3_next"
    keys = (*QwenMoe.keys, SHARED_EXPERT, *_LINEAR_KEYS)

    def linear_attention_slots(self, kernel: int, size: int, key_heads: int, heads: int) -> list[Slot]:
        values = size * heads // key_heads  # in_proj_qkvz has the queries, keys, values and gates of each key head
        fused = Slot("in_proj_qkvz.weight", "ssm_in.weight", (2 * (key_heads + heads) * size, self.hidden))
        return [
            split_slot(fused, {"attn_qkv.weight": (size, size, values), "attn_gate.weight": (values,)}, key_heads),
            Slot("in_proj_ba.weight", "ssm_ba.weight", (2 * heads, self.hidden)),
            *super().linear_attention_slots(kernel, size, key_heads, heads),
        ]


class Qwen35(GatedDeltaNet):
    name = "qwen35"
    models = {"qwen3_5_text": Model("Qwen3_5ForCausalLM", _DEFAULTS)}
    multimodal = {"qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", Qwen3Tower.shapes)}
    untied = "qwen3_5 qwen3_5_text"
    modules = Modules(
        column_parallel="in_proj_qkv in_proj_z in_proj_qkvz",
        auxiliary="in_proj_a in_proj_b in_proj_ba",
        state="A_log dt_bias",
        fusions=(
            Fusion(("in_proj_qkvz",), ("in_proj_qkv", "in_proj_z")),
            Fusion(("in_proj_ba",), ("in_proj_b", "in_proj_a")),
        ),
    )
    fused_tensors = {
        **Architecture.fused_tensors,
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    mtp_key = "mtp_num_hidden_layers"

    def linear_attention_slots(self, kernel: int, size: int, key_heads: int, heads: int) -> list[Slot]:
        values, start = heads * size, 2 * key_heads * size
        # transformers groups the value heads by key head, and llama.cpp assigns them round-robin.
        reorder = partial(Interleave, outer=key_heads, inner=heads // key_heads)
        reorder_qkv = reorder(0, size=size, start=start)
        transforms = reorder_qkv, reorder(1), NegativeExp(reorder(1)), None, reorder(1, size=size)
        rest = super().linear_attention_slots(kernel, size, key_heads, heads)
        return [
            Slot("in_proj_qkv.weight", "attn_qkv.weight", (start + values, self.hidden), reorder_qkv),
            Slot("in_proj_z.weight", "attn_gate.weight", (values, self.hidden), reorder(0, size=size)),
            Slot("in_proj_a.weight", "ssm_alpha.weight", (heads, self.hidden), reorder(0)),
            Slot("in_proj_b.weight", "ssm_beta.weight", (heads, self.hidden), reorder(0)),
            *(slot._replace(transform=each) for slot, each in zip(rest, transforms, strict=True)),
        ]

    def describe(self) -> Description:
        out = super().describe()
        sections = self.rope().get("mrope_section", [11, 11, 10])
        describe_sections(self, sections[:3] if isinstance(sections, list) else sections, True, out)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        config["rope_parameters"] |= {"mrope_section": read_sections(found.keys), "mrope_interleaved": True}
        return config


class Qwen35Moe(QwenMoe, Qwen35):
    name = "qwen35moe"
    models = {"qwen3_5_moe_text": Model("Qwen3_5MoeForCausalLM", _DEFAULTS | {"norm_topk_prob": True})}
    multimodal = {"qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", Qwen3Tower.shapes)}
    untied = "qwen3_5_moe qwen3_5_moe_text"
    quirks = {"qwen3_next": MOE_QUIRKS, "qwen3_5_moe qwen4": MOE_QUIRKS._replace(ships_stacks=True)}
    keys = (*QwenMoe.keys, SHARED_EXPERT, *_LINEAR_KEYS)
