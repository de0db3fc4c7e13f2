"""What the layers of a model type in `shapes.KNOWN_TYPES` hold beside their projections, as transformers builds it."""

from collections.abc import Collection, Iterable, Iterator

from quantkit.architectures.config import integer, model_type
from quantkit.architectures.shapes import expert_count
from quantkit.core.checkpoint import Json

_USUAL_NORMS = "input post_attention"
_NORMS = {
    "olmo2": "post_attention post_feedforward",
    "glm4": f"{_USUAL_NORMS} post_self_attn post_mlp",
    **dict.fromkeys(("gemma2", "gemma3_text"), f"{_USUAL_NORMS} pre_feedforward post_feedforward"),
}
_HEAD_NORMS = ("qwen3", "qwen3_moe", "qwen3_vl_text", "gemma3_text", "olmo2", "olmoe")
_NEVER_BIASED = ("mistral", "mixtral", "phi3")
_SPARSE = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "deepseek_v2", "deepseek_v3", "kimi_k2")
_FIRST_DENSE_LAYERS = {"deepseek_v3": 3, "kimi_k2": 3, "glm4_moe": 1}  # where the config is silent


def called_for(settings: Json, numbers: Iterable[int], stored: Collection[str]) -> Iterator[str]:
    """The tensors and modules that some of these layers must have. All names, `stored` too, are within a layer."""
    kind = model_type(settings)
    yield from (f"{place}_layernorm.weight" for place in _NORMS.get(kind, _USUAL_NORMS).split())
    if kind in _HEAD_NORMS or (kind == "glm4_moe" and settings.get("use_qk_norm")):
        yield from ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
    if "self_attn.q_a_proj.weight" in stored:
        yield "self_attn.q_a_layernorm.weight"
    if latent := "self_attn.kv_a_proj_with_mqa.weight" in stored:
        yield "self_attn.kv_a_layernorm.weight"
    if _has_biases(settings):
        leaves = ("kv_a_proj_with_mqa",) if latent else ("q_proj", "k_proj", "v_proj", "qkv_proj")
        yield from (f"self_attn.{leaf}.bias" for leaf in leaves if f"self_attn.{leaf}.weight" in stored)
    if kind in _SPARSE:
        yield from _of_experts(settings, numbers, stored)


def may_have_bias(settings: Json, module: str) -> bool:
    """Whether the model class can give this projection a bias."""
    if ".self_attn." not in module:
        return bool(settings.get("mlp_bias"))
    return _has_biases(settings) and not (model_type(settings).startswith("qwen2") and module.endswith(".o_proj"))


def _has_biases(settings: Json) -> bool:
    kind = model_type(settings)
    if kind.startswith("qwen2"):
        return kind != "qwen2_moe" or bool(settings.get("qkv_bias", True))
    return kind not in _NEVER_BIASED and bool(settings.get("attention_bias", kind == "glm4"))


def _of_experts(settings: Json, numbers: Iterable[int], stored: Collection[str]) -> Iterator[str]:
    if not any(".experts." in name for name in stored):
        if expert_count(settings) and any(_is_sparse(settings, number) for number in numbers):
            yield "mlp.experts"
        return
    if integer(settings, "n_shared_experts"):
        yield "mlp.shared_experts"
    if model_type(settings) == "qwen2_moe":
        yield from ("mlp.shared_expert", "mlp.shared_expert_gate.weight")
    if settings.get("topk_method") == "noaux_tc":
        yield "mlp.gate.e_score_correction_bias"


def _is_sparse(settings: Json, number: int) -> bool:
    first = {"first_k_dense_replace": _FIRST_DENSE_LAYERS.get(model_type(settings))} | settings
    dense = settings.get("mlp_only_layers")
    return (
        number >= (integer(first, "first_k_dense_replace") or 0)
        and number % (integer(settings, "moe_layer_freq") or 1) == 0
        and (number + 1) % (integer(settings, "decoder_sparse_step") or 1) == 0
        and not (isinstance(dense, list) and number in dense)
    )
