"""How mlx-lm's model classes differ from transformers', for the model types that the tests compare in both."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from quantkit.api import Json, refuse

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
WRAPPED = "language_model."
"""The start of every name in a model that mlx-lm wraps, as it does the language model of a vision model."""
WRAPPERS = "gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"
CONVOLUTION = re.compile(r".*\.(conv1d|conv\.conv)\.weight")
"""Depthwise, so [channels, 1, width] in transformers and [channels, width, 1] in MLX are the same bytes."""
SHIFTED_NORM = re.compile(r"(.*\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|model\.norm)\.weight")
_FIRST_PROJECTION = re.compile(r"(model\.layers\.\d+)\..*\.(?:(q|k|v|qkv)|gate|up|gate_up)_proj\.weight")


class Family(NamedTuple):
    experts: tuple[str, ...] = PROJECTIONS
    """transformers' names for the `PROJECTIONS` of an expert. mlx-lm stacks each of them under `switch_mlp`."""
    norm_offset: float = 0.0
    """What transformers adds to a norm's weight before it multiplies."""
    shifts_norms: bool = False
    """Whether mlx-lm stores that sum."""
    tied: bool | None = None
    """Set if mlx-lm's class always ties the head, or never does."""
    scalings: tuple[str, ...] = ("linear", "llama3", "yarn")
    """The kinds of RoPE scaling that mlx-lm's class applies."""
    activation: str = "silu"
    fixed: Mapping[str, bool] = {}
    """The settings that mlx-lm's class ignores, each with whether it behaves as if that were set."""
    has_head_dim: bool = True
    """False if mlx-lm's class always divides the hidden size among the heads."""
    needs: tuple[str, ...] = ()
    """Keys that mlx-lm must find, besides `rope_theta`, since its default is not transformers'."""
    period_key: str | None = None
    """mlx-lm ignores `layer_types`, and gives full attention to every nth layer, with n under this key."""
    wrapper: str | None = None
    """The model type to wrap a text model in, if mlx-lm knows only that."""
    causal_class: str | None = None
    """For the language model of a wrapper, the class that loads it alone."""


_NO_BIAS, _TOP_K = {"attention_bias": False}, "norm_topk_prob"
_GEMMA = Family(norm_offset=1.0, activation="gelu", fixed=_NO_BIAS | {"use_bidirectional_attention": False})
_SOFT_CAPS = "attn_logit_softcapping", "final_logit_softcapping"
_QWEN3_5 = Family(norm_offset=1.0, shifts_norms=True, period_key="full_attention_interval")
FAMILIES = {
    **dict.fromkeys(("olmo2", "smollm3"), Family()),
    **dict.fromkeys(("qwen2", "granite", "granitemoe"), Family(has_head_dim=False)),
    "gemma": _GEMMA._replace(tied=True, scalings=()),
    "gemma2": _GEMMA._replace(tied=True, scalings=(), fixed={**_GEMMA.fixed, **dict.fromkeys(_SOFT_CAPS, True)}),
    "gemma3_text": _GEMMA._replace(
        fixed={**_GEMMA.fixed, "final_logit_softcapping": False},
        needs=("vocab_size", "head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window"),
        period_key="sliding_window_pattern",
        causal_class="Gemma3ForCausalLM",
    ),
    "glm4": Family(tied=False, scalings=()),
    "glm4_moe": Family(tied=False, scalings=(), needs=(_TOP_K,)),
    "lfm2": Family(tied=True, scalings=()),
    "llama": Family(causal_class="LlamaForCausalLM"),
    "mistral": Family(needs=("rms_norm_eps",), causal_class="MistralForCausalLM"),
    "ministral3": Family(needs=("rope_parameters",), causal_class="Ministral3ForCausalLM"),
    "mixtral": Family(experts=("w1", "w3", "w2"), scalings=(), has_head_dim=False),
    "olmoe": Family(fixed={"clip_qkv": False}),
    "phi3": Family(scalings=("longrope",), has_head_dim=False),
    "qwen2_moe": Family(
        tied=False, scalings=(), fixed={_TOP_K: False, "qkv_bias": True, "mlp_only_layers": False}, has_head_dim=False
    ),
    "qwen3": Family(fixed=_NO_BIAS),
    "qwen3_moe": Family(scalings=(), fixed=_NO_BIAS, needs=(_TOP_K,)),
    "qwen3_next": _QWEN3_5._replace(needs=(_TOP_K,)),
    "qwen3_5_text": _QWEN3_5._replace(wrapper="qwen3_5", causal_class="Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": _QWEN3_5._replace(
        fixed={_TOP_K: True}, wrapper="qwen3_5_moe", causal_class="Qwen3_5MoeForCausalLM"
    ),
    "seed_oss": Family(tied=False),
}


def text_settings(config: Json) -> Json:
    """Return the language model's own config."""
    kind, nested = config.get("model_type"), config.get("text_config")
    if kind not in WRAPPERS:
        return config
    settings = nested if isinstance(nested, dict) else config | {"model_type": None}
    return {**settings, "model_type": settings.get("model_type") or f"{kind}_text"}


def family_of(config: Json) -> Family:
    kind = text_settings(config).get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        fault = f"has the model type {config.get('model_type')!r}, whose layout in MLX quantkit does not know"
        known = ", ".join(sorted({*FAMILIES, *WRAPPERS}))
        raise refuse("unknown-architecture", "config.json", fault, f"It knows {known}. Use mlx_lm.convert for others.")
    return FAMILIES[kind]


def input_norm(name: str, names: Container[str]) -> str:
    """Return the name of the norm whose outputs a projection takes, or "" if there is none, as in OLMo 2."""
    match = _FIRST_PROJECTION.fullmatch(name)
    if not match or (first := f"{match[1]}.input_layernorm.weight") not in names:
        return ""
    of_mlp = (f"{match[1]}.{each}_layernorm.weight" for each in ("pre_feedforward", "post_attention"))
    return first if match[2] else next((each for each in of_mlp if each in names), "")
