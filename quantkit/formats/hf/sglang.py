"""Facts about SGLang 1.0 that both the writers and the loading rules need."""

import re
from collections.abc import Collection

from quantkit.architectures.config import integer, model_type, text_config
from quantkit.architectures.roles import leaf_names, tower_of
from quantkit.core.checkpoint import Json
from quantkit.formats.hf.selection import Selection

_LLAMA_CLASSES = """
    LlamaForCausalLM LlamaForCausalLMEagle LlamaForClassification LlamaForSequenceClassification Llama4ForCausalLM
    LlamaForSequenceClassificationWithNormal_Weights MistralForCausalLM MistralForCausalLMEagle Ministral3ForCausalLM
    Phi3ForCausalLM InternLM3ForCausalLM IQuestCoderForCausalLM TeleFLMForCausalLM NemotronLabsDiffusionModel
    EmbeddingNemotron3Model NemotronForDecision LlavaLlamaForCausalLM LlavaMistralForCausalLM LlavaVidForCausalLM
    YiVLForCausalLM VoxtralForConditionalGeneration
"""
_WRAPPER_CLASSES = """
    LlavaForConditionalGeneration PixtralForConditionalGeneration Mistral3ForConditionalGeneration
    Mistral3ForSequenceClassification
"""
"""These pass the language model's tensors to the class that its config names."""
_LLAMA_TYPES = ("llama", "mistral", "ministral3", "phi3")
_FROM_LAYERS = re.compile(r"(?<=\.)layers\.\d+\..*")
_MARLIN_TILE = 64


def uses_llama_loader(config: Json) -> bool:
    """Whether the weights go through `LlamaForCausalLM.load_weights`, which renames `weight_scale_inv`."""
    classes = config.get("architectures")
    name = classes[0] if isinstance(classes, list) and classes else None
    if name in _WRAPPER_CLASSES.split():
        return model_type(text_config(config)) in _LLAMA_TYPES
    return name in _LLAMA_CLASSES.split()


def folds_shared_expert(config: Json, checks_skip_list: bool) -> bool:
    """Whether a shared expert of the routed ones' shape is loaded as one of them, however it is stored.

    Under compressed-tensors most model classes first check that the skip list treats both alike.
    """
    kind = model_type(config)
    if checks_skip_list:
        return kind in ("glm4_moe", "glm4v_moe")
    if kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa"):
        return integer(config, "n_routed_experts") == 256
    return kind in ("glm4_moe", "glm4v_moe", "glm4_moe_lite", "qwen3_next")


def from_layers(name: str) -> str | None:
    """Return the end of a module's name, such as `layers.0.mlp.up_proj`, which is the same under any prefix."""
    return match[0] if (match := _FROM_LAYERS.search(name)) else None


def short_names(entries: Collection[str], selection: Selection) -> list[str]:
    """Return skip list entries such as `layers.0.mlp.up_proj` for the decoder's projections among `entries`.

    Several model classes give their modules another prefix than the checkpoint's, but SGLang also matches the ends of
    names. An entry is left out if it would match a quantized module too.
    """
    found = filter(None, (from_layers(name) for name in entries if not tower_of(name)))
    leaves = leaf_names("column_parallel", "row_parallel", "replicated")
    tails = {tail for tail in found if tail.rpartition(".")[2] in leaves}
    quantized = (from_layers(weight.module) for weight in selection.quantized) if tails else ()
    return sorted(tails - {*quantized} - set(entries))


def marlin_obstacle(rows: int, columns: int) -> str | None:
    """Say why Marlin, the only kernel for packed integers, refuses a matrix. `rows` includes the fused modules'."""
    row_tiles, (column_tiles, rest) = -(-rows // _MARLIN_TILE), divmod(columns, _MARLIN_TILE)  # only rows are padded
    if rest or (row_tiles % 2 and column_tiles % 2):
        return f"has no kernel for {rows}x{columns}: 64 must divide the inputs, and 128 one of the sides"
    return None
