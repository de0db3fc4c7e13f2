"""Apertus: an MLP without a gate, whose xIELU activation has four scalars in each layer."""

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.record import Model
from quantkit.architectures.slots import Slot
from quantkit.core.checkpoint import Json

_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_DEFAULTS: Json = {"max_position_embeddings": 65536, "rms_norm_eps": 1e-5, "rope_theta": 1.2e7}
_DEFAULTS |= {"rope_parameters": _ROPE | {"original_max_position_embeddings": 8192}}
_SCALARS = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}


class Apertus(Architecture):
    name = "apertus"
    models = {"apertus": Model("ApertusForCausalLM", _DEFAULTS)}
    untied = "apertus"
    activation = "hidden_act", ("xielu",)
    scalings = ("linear", "yarn", "llama3")
    fixed = {"attention_bias": False}
    scalar_keys = tuple(f"xielu.{each}" for each in _SCALARS)
    norms = {"attention_layernorm": "attn_norm", "feedforward_layernorm": "ffn_norm"}
    head_norms = True
    head = "always"
    shape_checks = False

    def mlp_slots(self, layer: int) -> list[Slot]:
        _, up, down = super().mlp_slots(layer)
        return [up, down, *(Slot(f"mlp.act_fn.{name}", f"xielu.{name}", shape) for name, shape in _SCALARS.items())]
