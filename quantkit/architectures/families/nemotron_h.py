"""Nemotron-H, where each layer has one of a Mamba-2 mixer, attention without RoPE, an MLP and experts."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from quantkit.architectures.families.mamba2 import Backbone
from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key
from quantkit.architectures.gguf.layer_lists import (
    FULL,
    HYBRID_TYPES,
    KV_HEADS,
    LINEAR,
    count_by_layer,
    layer_types,
    read_by_layer,
    read_kv_heads,
)
from quantkit.architectures.gguf.mamba import Mixer
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, deepseek_mtp, linear, norm, under
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_SIZES = {"conv_kernel": 4, "ssm_state_size": 128, "n_groups": 8, "mamba_num_heads": 128}
_DEFAULTS: Json = _SIZES | {"mamba_head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 4096}
_DEFAULTS |= {"intermediate_size": 21504, "n_shared_experts": 1, "routed_scaling_factor": 1, "norm_topk_prob": True}
_DEFAULTS |= {"layer_norm_epsilon": 1e-5}
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_MLP, _MOE, _LATENT = "mlp", "moe", "moe_latent_size"
_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _MOE}
_WIDTH, _EPSILON, _RMS_EPSILON = (
    "feed_forward_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
)


def _read_types(config: Settings, prefix: str = "") -> list[str]:
    """Read the list of the layers' types, or else the older string of letters."""
    pattern = f"{prefix}hybrid_override_pattern"
    key = next((key for key in (f"{prefix}layers_block_type", f"{prefix}layer_types") if config.get(key)), pattern)
    layers = len(stated) if isinstance(stated := config.get(key), list | str) else config.count("num_hidden_layers", 1)
    return layer_types(config, key, layers, _LETTERS if key == pattern else HYBRID_TYPES | {_MLP: _MLP, _MOE: _MOE})


def _ungated_mlp(suffix: str, hidden: int, inner: int) -> list[Slot]:
    shapes = {"up": (inner, hidden), "down": (hidden, inner)}
    return [Slot(f"{x}_proj.weight", f"ffn_{x}{suffix}.weight", shape) for x, shape in shapes.items()]


class NemotronH(Backbone):
    name = "nemotron_h"
    models = {"nemotron_h": Model("NemotronHForCausalLM", _DEFAULTS)}
    untied = "nemotron_h"
    keys: ClassVar[Sequence[Key]] = (
        *(key for key in Architecture.keys if key.gguf not in (_WIDTH, _RMS_EPSILON)),
        Key(_EPSILON, "layer_norm_epsilon", "f32"),
        Key(_RMS_EPSILON, "layer_norm_epsilon", "f32"),
    )
    permutes_qk = True  # as llama.cpp's converter does; without RoPE, that changes no result
    activation = "mlp_hidden_act", ("relu2",)
    fixed = {"mamba_hidden_act": "silu", "use_bias": False, "use_conv_bias": True, "mlp_bias": False}

    def __new__(cls, config: Settings) -> "NemotronH":
        """One model type covers both of llama.cpp's architectures, so the layers decide between the records."""
        return super().__new__(NemotronHMoe if _MOE in _read_types(config) else cls)

    def __init__(self, config: Settings) -> None:
        self.types = _read_types(config)
        renamed = {new: config.get(old, config.get(new)) for old, new in _OLDER_KEYS.items()}
        head_size = config.get("head_dim", config.get("attention_head_dim", 128))
        super().__init__(config.with_values(renamed | {"num_hidden_layers": len(self.types), "head_dim": head_size}))

    @property
    def mixer(self) -> Mixer:
        count = self.config.count
        return Mixer._make([*map(count, _SIZES), count("mamba_num_heads") * count("mamba_head_dim")])

    @property
    def width(self) -> int:
        return self.config.count("intermediate_size", least=0)

    def layer_slots(self, layer: int) -> list[Slot]:
        if self.types[layer] == LINEAR:
            return self.block(self.mixer.slots(self.hidden))
        return self.block(self.attention_slots(layer) if self.types[layer] == FULL else self.mlp_slots(layer))

    def attention_slots(self, layer: int) -> list[Slot]:
        return [slot._replace(name=slot.name.removeprefix("self_attn.")) for slot in super().attention_slots(layer)]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return _ungated_mlp("", self.hidden, self.width)

    def describe_attention(self, out: Description) -> None:
        self.mixer.describe(self.config, out)
        mtp = [True] * self.mtp_layers  # an MTP layer has both attention and experts
        out.keys |= {
            KV_HEADS: count_by_layer(self.kv_heads, [each == FULL for each in self.types] + mtp),
            _WIDTH: count_by_layer(self.width, [each in (_MLP, _MOE) for each in self.types] + mtp),
            **{f"attention.{x}_length": Value("u32", self.head_size) for x in ("key", "value")},
        }

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys.with_values({_RMS_EPSILON: found.keys.get(_RMS_EPSILON, found.keys.get(_EPSILON))})
        return super().rebuild_config(found._replace(keys=keys))

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        (keys, attends), (width, has_mlp) = read_kv_heads(found.keys), read_by_layer(found.keys, _WIDTH)
        mixer, mlp = Mixer.read(keys), "E" if keys.get("expert_count") else "-"
        pattern = (mlp if wide else "*" if heads else "M" for heads, wide in zip(attends, has_mlp, strict=True))
        return dict(zip(_SIZES, mixer, strict=False)) | {
            "mamba_head_dim": mixer.inner // mixer.heads,
            "hybrid_override_pattern": "".join(pattern),
            "intermediate_size": width,
            "num_key_value_heads": keys.count(KV_HEADS),
            "head_dim": super().rebuild_attention(found._replace(keys=keys))["head_dim"],
        }


class NemotronHMoe(NemotronH):
    name = "nemotron_h_moe"
    keys = (
        *NemotronH.keys,
        Key("expert_count", "n_routed_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Key("expert_feed_forward_length", "moe_intermediate_size"),
        Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        Key("expert_shared_count", "n_shared_experts", default=1),
        Key("expert_weights_scale", "routed_scaling_factor", "f32", 1),
        Key("expert_weights_norm", "norm_topk_prob", "bool"),
    )

    @property
    def width(self) -> int:
        return self.config.count("moe_intermediate_size")

    def mlp_slots(self, layer: int) -> list[Slot]:
        config, hidden, count = self.config, self.hidden, self.setting("expert_count")
        key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
        config.require(_MLP not in self.types, key, "cannot mix layers of experts with plain MLPs")
        latent = config.count(_LATENT, 0, least=0)
        experts = [slot._replace(experts=count) for slot in _ungated_mlp("_exps", latent or hidden, self.width)]
        shared = _ungated_mlp("_shexp", hidden, self.setting("expert_shared_feed_forward_length"))
        return [
            *linear("gate", "ffn_gate_inp", (count, hidden)),
            Slot("gate.e_score_correction_bias", "exp_probs_b.bias", (count,)),
            *under("experts.{}.", experts),
            *under("shared_experts.", shared),
            *(linear("fc1_latent_proj", "ffn_latent_down", (latent, hidden)) if latent else ()),
            *(linear("fc2_latent_proj", "ffn_latent_up", (hidden, latent)) if latent else ()),
        ]

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        """llama.cpp takes one MTP layer. It is saved as a layer of attention and a layer of experts."""
        pattern = {(key := "mtp_hybrid_override_pattern"): self.config.get(key, "*E")}
        if index or _read_types(self.config.with_values(pattern), "mtp_") != [FULL, _MOE]:
            return []
        inputs = [slot for slot in deepseek_mtp(self.hidden, vocabulary) if not slot.optional]
        final = norm("final_layernorm", "nextn.shared_head_norm", self.hidden)
        return [
            *under("mtp.layers.0.", [*inputs, *self.block(self.attention_slots(self.layers))]),
            *under("mtp.layers.1.", [*self.block(self.mlp_slots(self.layers), "post_attention_norm"), final]),
        ]

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        config.require(config.real("routed_scaling_factor") > 0, "routed_scaling_factor", "treats 0 as 1")
        groups, used = config.count("n_group", 1), config.count("topk_group", 1)
        if used < groups:
            out.keys |= {"expert_group_count": Value("u32", groups), "expert_group_used_count": Value("u32", used)}
        if latent := config.count(_LATENT, 0, least=0):
            out.keys[_LATENT] = Value("u32", latent)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        count = partial(found.keys.count, default=0, least=0)
        return super().rebuild_config(found) | {
            "n_group": count("expert_group_count") or 1,
            "topk_group": count("expert_group_used_count") or 1,
            _LATENT: count(_LATENT) or None,
        }
