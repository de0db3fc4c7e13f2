"""Gemma 3n: four parallel residual streams (AltUp), low-rank residuals (LAuReL), and sparse activations."""

from quantkit.architectures.families.gemma import SharedKvGemma, describe_local_rope, full_rope, rebuild_both_ropes
from quantkit.architectures.gguf.architecture import GgufContents
from quantkit.architectures.gguf.layer_lists import read_counts
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot, linear, norm
from quantkit.core.checkpoint import Json

# llama.cpp has these as constants, and reads no key for them.
_FIXED = {
    "hidden_size_per_layer_input": 256,
    "laurel_rank": 64,
    "altup_num_inputs": 4,
    "altup_active_idx": 0,
    "altup_correct_scale": True,
    "final_logit_softcapping": 30.0,
}
_KV_LAYERS, _SPARSE_LAYERS, _SPARSITY = 20, 10, 0.95
_WIDE_MLP = 8192  # the narrowest that is published
_DEFAULTS = _FIXED | {
    "hidden_size": 2048,
    "intermediate_size": 16384,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "sliding_window": 512,
    "num_kv_shared_layers": 15,
    "vocab_size_per_layer_input": 262144,
}


def _sparsities(layers: int) -> list[float]:
    return [_SPARSITY if layer < _SPARSE_LAYERS else 0.0 for layer in range(layers)]


class Gemma3n(SharedKvGemma):
    name = "gemma3n"
    models = {"gemma3n_text": Model("Gemma3nForCausalLM", _DEFAULTS)}
    fixed = _FIXED
    other_keys = "altup.active_idx altup.num_inputs activation_sparsity_scale"
    scalings = ("linear",)
    period = 5

    def mlp_size(self, layer: int) -> int:
        return read_counts(self.config, "intermediate_size", self.layers)[layer]

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        square, others = (self.hidden, self.hidden), self.config.count("altup_num_inputs") - 1
        return [
            *super().outer_slots(vocabulary),
            Slot("altup_projections.{}.weight", "altup_proj.weight", square, experts=others),
            Slot("altup_unembed_projections.{}.weight", "altup_unembd_proj.weight", square, experts=others),
        ]

    def layer_slots(self, layer: int) -> list[Slot]:
        hidden, streams, rank = self.hidden, self.config.count("altup_num_inputs"), self.config.count("laurel_rank")
        return [
            *super().layer_slots(layer),
            Slot("altup.correct_output_scale", "altup_correct_scale.weight", (hidden,)),
            *linear("altup.correction_coefs", "altup_correct_coef", (streams, streams)),
            *linear("altup.prediction_coefs", "altup_predict_coef", (streams * streams, streams)),
            *linear("altup.modality_router", "altup_router", (streams, hidden)),
            norm("altup.router_norm", "altup_router_norm", hidden),
            *linear("laurel.linear_left", "laurel_l", (rank, hidden)),
            *linear("laurel.linear_right", "laurel_r", (hidden, rank)),
            norm("laurel.post_laurel_norm", "laurel_post_norm", hidden),
        ]

    def stand_ins(self) -> dict[str, str]:
        return {
            f"layers.{layer}.self_attn.{leaf}.weight": f"layers.0.self_attn.{leaf}.weight"
            for layer in range(self.kv_layers, self.layers)
            for leaf in ("k_proj", "v_proj", "k_norm")
        }

    def rope(self) -> Settings:
        return full_rope(self.config)

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        shares_right = self.kv_layers == min(self.layers, _KV_LAYERS)
        config.require(shares_right, "num_kv_shared_layers", f"shares keys and values after {_KV_LAYERS} layers")
        config.require(bool(config.get("final_logit_softcapping")), "final_logit_softcapping", "always caps at 30")
        uniform = isinstance(out.keys["feed_forward_length"].data, int)
        config.require(uniform, "intermediate_size", "gives every MLP the first one's width")
        sparsities = _sparsities(self.layers)
        stated = config.get("activation_sparsity_pattern", sparsities if self.layers > _SPARSE_LAYERS else None)
        behaviour = f"uses {_SPARSITY} in the first {_SPARSE_LAYERS} layers, and none after them"
        config.require(stated == sparsities, "activation_sparsity_pattern", behaviour)
        if self.mlp_size(0) < _WIDE_MLP:
            out.warnings.append(
                "For activation sparsity, llama.cpp divides the variance by n - 1 and transformers by n. In MLPs as "
                f"narrow as {self.mlp_size(0):,}, that changes the results."
            )
        describe_local_rope(config, out)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        config = super().rebuild_config(found)
        return config | {
            "num_kv_shared_layers": max(config["num_hidden_layers"] - _KV_LAYERS, 0),
            "activation_sparsity_pattern": _sparsities(config["num_hidden_layers"]),
            "rope_parameters": rebuild_both_ropes(found.keys, config["rope_parameters"]),
        }
