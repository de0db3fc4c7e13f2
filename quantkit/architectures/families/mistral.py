"""Ministral 3 and Mistral 4, whose queries are scaled up as the position grows. llama.py has the older Mistrals."""

from quantkit.architectures.families.deepseek import DeepSeek2
from quantkit.architectures.gguf.architecture import Architecture, GgufContents, read_float
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_TEMPERATURE, _LENGTH = "attention.temperature_scale", "attention.temperature_length"
_YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}
_MINISTRAL: Json = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
_MINISTRAL |= {"rope_parameters": _YARN | {"rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384}}
_MISTRAL4: Json = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "q_lora_rank": 1024, "first_k_dense_replace": 0}
_MISTRAL4 |= {"n_shared_experts": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
_MISTRAL4 |= {"rope_parameters": _YARN | {"factor": 128.0, _ORIGINAL: 8192}}


class Mistral3(Architecture):
    name = "mistral3"
    models = {"ministral3": Model("Ministral3ForCausalLM", _MINISTRAL)}
    untied = "ministral3"
    scalings = ("linear", "yarn", "llama3")
    permutes_qk = reads_yarn_betas = True
    bias_key = None

    def ignored_window(self) -> int:
        return self.config.count("sliding_window", 0, least=0)

    def describe(self) -> Description:
        out = super().describe()
        out.keys[_TEMPERATURE] = Value("f32", self.rope().real(_BETA, 0))
        out.keys["rope.scaling.original_context_length"] = Value("u32", self.rope().count(_ORIGINAL))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        parameters = config["rope_parameters"]
        parameters[_BETA] = read_float(keys, _TEMPERATURE) if keys.get(_TEMPERATURE) else 0.0
        parameters.setdefault(_ORIGINAL, keys.count("rope.scaling.original_context_length", keys.get("context_length")))
        if parameters["rope_type"] == "yarn" and (weight := keys.real("rope.scaling.yarn_log_multiplier", 0)):
            parameters |= {"mscale": 1.0, "mscale_all_dim": weight}
        return config


class Mistral4(DeepSeek2):
    name = "mistral4"
    models = {"mistral4": Model("Mistral4ForCausalLM", _MISTRAL4)}
    untied = "mistral4"
    scoring = "softmax"
    shape_checks = False

    def mtp_slots(self, index: int, vocabulary: int) -> list[Slot]:
        return []

    def describe(self) -> Description:
        out = super().describe()
        out.keys[_TEMPERATURE] = Value("f32", self.rope().real(_BETA, 0))
        out.keys[_LENGTH] = Value("u32", self.rope().count(_ORIGINAL))
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys, config = found.keys, super().rebuild_config(found)
        parameters, rotary = config["rope_parameters"], config["qk_rope_head_dim"]
        parameters[_BETA] = read_float(keys, _TEMPERATURE) if keys.get(_TEMPERATURE) else 0.0
        parameters["partial_rotary_factor"] = rotary / (rotary + config["qk_nope_head_dim"])
        length = keys.count(_LENGTH, keys.get("context_length"))
        if parameters.setdefault(_ORIGINAL, length) != length and parameters[_BETA]:
            raise keys.wrong(_LENGTH, "YaRN's original context length")
        return config
