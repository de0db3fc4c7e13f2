"""Qwen3.5, where most layers have linear attention."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from quantkit.architectures.families.qwen import DEFAULTS, MOE_QUIRKS, SHARED_EXPERT, QwenMoe
from quantkit.architectures.gguf.architecture import MTP_LAYER, Architecture, GgufContents, Key
from quantkit.architectures.gguf.transforms import Interleave, NegativeExp, Plus
from quantkit.architectures.record import Fusion, Model, Modules, Multimodal
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, norm
from quantkit.architectures.towers import qwen3_vision
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_DEFAULTS = DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_LINEAR_KEYS = (
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
)
_FULL = "full_attention"


def _layer_types(layers: int, interval: int) -> list[str]:
    return ["linear_attention" if (layer + 1) % interval else _FULL for layer in range(layers)]


class Qwen35(Architecture):
    name = "qwen35"
    models = {"qwen3_5_text": Model("Qwen3_5ForCausalLM", _DEFAULTS)}
    multimodal = {"qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", qwen3_vision)}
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
    shape_checks = False
    keys: ClassVar[Sequence[Key]] = (*Architecture.keys, *_LINEAR_KEYS)
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    head_norms = True
    norm_transform = Plus(1.0)

    @property
    def interval(self) -> int:
        """The last layer in each run of this many has full attention."""
        types = self.config.get("layer_types")
        if not isinstance(types, list):
            return self.config.count("full_attention_interval", 4)
        interval = [*types, _FULL].index(_FULL) + 1
        regular = types == _layer_types(self.layers, interval)
        self.config.require(regular, "layer_types", "has full attention at a fixed interval")
        return interval

    def attention_slots(self, layer: int) -> list[Slot]:
        if (layer + 1) % self.interval:
            return self._linear_attention_slots()
        queries, *others = super().attention_slots(layer)
        return [queries._replace(shape=(2 * queries.shape[0], self.hidden)), *others]  # q_proj holds a gate too

    def _linear_attention_slots(self) -> list[Slot]:
        config = self.config
        kernel, size, key_heads, heads = (self.setting(key.gguf) for key in _LINEAR_KEYS)
        config.require(config.count("linear_value_head_dim") == size, "linear_value_head_dim", "uses the key size")
        config.require(heads % key_heads == 0, "linear_num_value_heads", "needs a multiple of the key heads")
        values, start = heads * size, 2 * key_heads * size
        # transformers groups the value heads by key head, and llama.cpp assigns them round-robin.
        reorder = partial(Interleave, outer=key_heads, inner=heads // key_heads)
        channels, reorder_qkv = start + values, reorder(0, size=size, start=start)
        squeezed = (("ssm_conv1d.weight", (channels, kernel)),)
        slots = [
            Slot("in_proj_qkv.weight", "attn_qkv.weight", (channels, self.hidden), reorder_qkv),
            Slot("in_proj_z.weight", "attn_gate.weight", (values, self.hidden), reorder(0, size=size)),
            Slot("in_proj_a.weight", "ssm_alpha.weight", (heads, self.hidden), reorder(0)),
            Slot("in_proj_b.weight", "ssm_beta.weight", (heads, self.hidden), reorder(0)),
            Slot("conv1d.weight", "ssm_conv1d.weight", (channels, 1, kernel), reorder_qkv, pieces=squeezed),
            Slot("dt_bias", "ssm_dt.bias", (heads,), reorder(1)),
            Slot("A_log", "ssm_a", (heads,), NegativeExp(reorder(1))),
            norm("norm", "ssm_norm", size),
            Slot("out_proj.weight", "ssm_out.weight", (self.hidden, values), reorder(1, size=size)),
        ]
        return [slot._replace(name=f"linear_attn.{slot.name}") for slot in slots]

    def reason_to_drop(self, name: str) -> str | None:
        return MTP_LAYER if name.startswith("mtp.") else super().reason_to_drop(name)

    def rotary_size(self) -> int:
        return int(self.head_size * self.rope().real("partial_rotary_factor", 0.25))

    def describe(self) -> Description:
        out = super().describe()
        sections = self.rope().get("mrope_section", [11, 11, 10])
        if not isinstance(sections, list) or len(sections) > 4 or any(each not in range(1024) for each in sections):
            raise self.rope().wrong("mrope_section", "a list of up to 4 small counts")
        out.keys["rope.dimension_sections"] = Value("i32", [*map(int, sections), 0, 0, 0, 0][:4])
        out.keys["full_attention_interval"] = Value("u32", self.interval)
        out.keys["ssm.inner_size"] = Value("u32", self.setting("ssm.time_step_rank") * self.setting("ssm.state_size"))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        config["num_hidden_layers"] -= keys.count("nextn_predict_layers", 0, least=0)
        sections = keys.get("rope.dimension_sections")
        if not isinstance(sections, list):
            raise keys.wrong("rope.dimension_sections", "a list")
        rope = {"partial_rotary_factor": 1.0, "mrope_section": sections[:3], "mrope_interleaved": True}
        return config | {
            "linear_value_head_dim": config["linear_key_head_dim"],
            "full_attention_interval": keys.count("full_attention_interval", 4),
            "rope_parameters": rope | config["rope_parameters"],
        }


class Qwen35Moe(QwenMoe, Qwen35):
    name = "qwen35moe"
    models = {"qwen3_5_moe_text": Model("Qwen3_5MoeForCausalLM", _DEFAULTS | {"norm_topk_prob": True})}
    multimodal = {"qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", qwen3_vision)}
    untied = "qwen3_5_moe qwen3_5_moe_text"
    quirks = {"qwen3_next": MOE_QUIRKS, "qwen3_5_moe qwen4": MOE_QUIRKS._replace(ships_stacks=True)}
    keys = (*QwenMoe.keys, SHARED_EXPERT, *_LINEAR_KEYS)
