"""Gemma 4: wider heads in the layers with full attention, and optionally experts beside each MLP."""

from functools import cached_property

from quantkit.architectures.families.gemma import SharedKvGemma, describe_local_rope, rebuild_both_ropes
from quantkit.architectures.gguf.architecture import GgufContents
from quantkit.architectures.gguf.layer_lists import FULL, SLIDING, read_counts
from quantkit.architectures.gguf.rope import DIVISORS
from quantkit.architectures.gguf.windows import rebuild_windows
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, norm
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.io.containers.gguf import Value

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "rms_norm_eps": 1e-6,
}
_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_UNROTATED = 1e30  # a divisor so large that the frequency becomes zero


class Gemma4(SharedKvGemma):
    name = "gemma4"
    models = {
        "gemma4_text": Model(
            "Gemma4ForCausalLM",
            _DEFAULTS | _PER_LAYER_INPUTS | {"max_position_embeddings": 131072, "sliding_window": 512},
        ),
        "gemma4_unified_text": Model(
            "Gemma4UnifiedForCausalLM", _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
        ),
    }
    period = 6

    @cached_property
    def slides(self) -> list[bool]:
        return [*super().slides[:-1], False]  # transformers overrides the last layer's type

    def attention_sizes(self, layer: int) -> tuple[int, int]:
        """Published configs have global_* keys for the layers with full attention, and saved ones per_layer_config."""
        config, sizes = self.config, {}
        if "per_layer_config" in config.values:
            sizes = self._overrides.get(layer, {})
        elif not self.slides[layer]:
            kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
            sizes = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": kv_heads}
        own = Settings(sizes, config.origin)
        return own.count("num_key_value_heads", self.kv_heads), own.count("head_dim", self.head_size)

    @cached_property
    def _overrides(self) -> dict[int, Json]:
        layers = self.config.section("per_layer_config")
        return {
            Settings({"layer": key}, layers.origin).count("layer", least=0): dict(layers.section(key).values)
            for key in layers.values
        }

    def attention_slots(self, layer: int) -> list[Slot]:
        keys_are_values = self.config.get("attention_k_eq_v") and not self.slides[layer]
        return [slot for slot in super().attention_slots(layer) if not (keys_are_values and "v_proj" in slot.name)]

    def mlp_size(self, layer: int) -> int:
        doubled = self.config.get("use_double_wide_mlp") and layer >= self.kv_layers
        return self.config.count("intermediate_size") * (2 if doubled else 1)

    def layer_slots(self, layer: int) -> list[Slot]:
        slots = [*super().layer_slots(layer), Slot("layer_scalar", "layer_output_scale.weight", (1,))]
        if not self.config.get("enable_moe_block"):
            return slots
        count, inner = self.config.count("num_experts"), self.config.count("moe_intermediate_size")
        return [
            *slots,
            *(norm(name, tensor, self.hidden) for name, tensor in _EXPERT_NORMS.items()),
            *linear("router.proj", "ffn_gate_inp", (count, self.hidden)),
            Slot("router.scale", "ffn_gate_inp.scale", (self.hidden,)),
            Slot("router.per_expert_scale", "ffn_down_exps.scale", (count,)),
            *(slot._replace(experts=count) for slot in gated_mlp("experts.{}", "_exps", self.hidden, inner)),
        ]

    def check_limits(self) -> None:
        super().check_limits()
        if self.config.get("enable_moe_block"):
            limits.GGUF_EXPERTS.check(self.config.count("num_experts"), self.config.origin)

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        config.require(self.kv_layers >= 2, "num_kv_shared_layers", "needs two layers with their own keys and values")
        if config.get("enable_moe_block"):
            out.keys |= {gguf: Value("u32", config.count(key)) for gguf, key in _EXPERT_KEYS.items()}
        return out

    def describe_attention(self, out: Description) -> None:
        sizes = [self.attention_sizes(layer) for layer in range(self.layers)]
        by_type = dict(zip(self.slides, sizes, strict=True))
        regular = sizes == [by_type[each] for each in self.slides]
        known = all(each.keys() <= {"head_dim", "num_key_value_heads"} for each in self._overrides.values())
        self.config.require(regular and known, "per_layer_config", "varies only the heads, and only by layer type")
        kv_heads = [count for count, _ in sizes]
        out.keys["attention.head_count_kv"] = Value("u32", kv_heads if len(set(kv_heads)) > 1 else kv_heads[0])
        (_, full), (_, local) = by_type[False], by_type.get(True, by_type[False])
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            out.keys |= {key: Value("u32", full), f"{key}_swa": Value("u32", local)}
        self._describe_rope(full, out)

    def _describe_rope(self, size: int, out: Description) -> None:
        limits.GGUF_ROTARY.check(size, self.config.origin)
        self.config.require(not self.config.get("rope_scaling"), "rope_scaling", "follows rope_parameters alone")
        config = self.config.with_values({"rope_parameters": self.config.get("rope_parameters", _ROPE)})
        full = config.section("rope_parameters").section(FULL)
        kind = full.get("rope_type", "default")
        full.require(kind in ("default", "proportional"), "rope_type", "has only default and proportional RoPE")
        share, factor = (full.real(key, 1) if kind != "default" else 1 for key in ("partial_rotary_factor", "factor"))
        full.require(share <= 1, "partial_rotary_factor", "rotates at most whole heads")
        rotated = int(share * size // 2)
        out.vectors[DIVISORS] = [factor] * rotated + [_UNROTATED] * (size // 2 - rotated)
        out.keys["rope.freq_base"] = Value("f32", full.real("rope_theta"))
        describe_local_rope(config, out)

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        widths = read_counts(keys, "feed_forward_length", layers := config["num_hidden_layers"])
        if experts := bool(keys.get("expert_count")):
            config |= {key: read_counts(keys, gguf, layers)[0] for gguf, key in _EXPERT_KEYS.items()}
        return config | {
            "enable_moe_block": experts,
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0),
            "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", least=0),
        }

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        keys, types = found.keys, rebuild_windows(found.keys, cls.period)["layer_types"]
        if types[-1:] != [FULL]:
            fault = "ends with a sliding layer, which transformers' Gemma 4 cannot"
            raise refuse("invalid-config", keys.origin, fault, "Convert from the original model.")
        kv_heads = dict(zip(types, read_counts(keys, "attention.head_count_kv", len(types)), strict=True))
        full = {"head_dim": keys.count("attention.key_length"), "num_key_value_heads": kv_heads[FULL]}
        first = f"blk.{types.index(FULL)}"
        keys_are_values = f"{first}.attn_k.weight" in found.tensors and f"{first}.attn_v.weight" not in found.tensors
        config: Json = {
            "head_dim": keys.count("attention.key_length_swa"),
            "global_head_dim": full["head_dim"],
            "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
            "num_global_key_value_heads": kv_heads[FULL],
            "attention_k_eq_v": keys_are_values,
            "rope_parameters": rebuild_both_ropes(keys, _rebuild_proportional_rope(found, full["head_dim"])),
        }
        if len(set(kv_heads.values())) > 1 and not keys_are_values:  # num_global_key_value_heads is then ignored
            config["per_layer_config"] = {str(layer): full for layer, each in enumerate(types) if each == FULL}
        return config


def _rebuild_proportional_rope(found: GgufContents, size: int) -> Json:
    keys, divisors = found.keys, list(found.vectors.get(DIVISORS, ()))
    rotated = [each for each in divisors if each < _UNROTATED / 2]
    regular = len(divisors) == size // 2 and len(set(rotated)) == 1 and divisors[: len(rotated)] == rotated
    scaled = keys.get("rope.scaling.type") != "none" and keys.real("rope.scaling.factor", 0) not in (0, 1)
    if scaled or not regular:
        fault = f"in {keys.origin} is missing, or follows no RoPE that transformers' Gemma 4 has"
        raise refuse("invalid-config", DIVISORS, fault, "Convert from the original model.")
    return {
        "rope_type": "proportional",
        "rope_theta": keys.real("rope.freq_base", 1e4),
        "partial_rotary_factor": 2 * len(rotated) / size,
        **({"factor": rotated[0]} if rotated[0] != 1 else {}),
    }
