"""Phi-3 and Phi-4, whose projections stay fused."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, fused_mlp
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_ORIGINAL = "original_max_position_embeddings"
_DEFAULTS = {"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}


class Phi3(Architecture):
    name = "phi3"
    models = {"phi3": Model("Phi3ForCausalLM", _DEFAULTS)}
    untied = "phi3"
    scalings = ("longrope",)
    bias_key = None

    def attention_slots(self, layer: int) -> list[Slot]:
        return self.fused_attention_slots()

    def mlp_slots(self, layer: int) -> list[Slot]:
        return fused_mlp(self.hidden, self.config.count("intermediate_size"))

    def rope(self) -> Settings:
        rope = super().rope()
        is_older_name = rope.get("rope_type") in ("su", "yarn")
        return rope.with_values({"rope_type": "longrope"}) if is_older_name else rope

    def rotary_size(self) -> int:
        return int(self.head_size * self.rope().real("partial_rotary_factor", 1))

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        self.require_default_head_dim()
        out = super().describe()
        out.keys["rope.scaling.original_context_length"] = Value("u32", self.config.count(_ORIGINAL))
        out.keys["attention.sliding_window"] = Value("u32", self.ignored_window())
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        return super().rebuild_config(found) | {
            _ORIGINAL: keys.count("rope.scaling.original_context_length", keys.count("context_length")),
            "sliding_window": keys.count("attention.sliding_window", 0, least=0) or None,
            "pad_token_id": None,  # Phi3Config would assume 32000
        }
