"""What is particular to a model family, in one table. Keys are prefixes of `model_type`.

The entries on expert stacks and renamed modules follow transformers 5.27's conversion mappings.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from quantkit.architectures.config import model_type, text_config
from quantkit.core.checkpoint import Json
from quantkit.core.engines import FOLDER_ENGINES, SGLANG, TRANSFORMERS, VLLM


class Family(NamedTuple):
    conv1d: bool = False
    """Projections are stored [in, out]."""
    permuted_qk: bool = False
    """vLLM reorders the rows of q_proj and k_proj at load."""
    loads_split_experts: bool | None = None
    """Whether a loader is known to take one tensor per expert. None when nothing is known."""
    stacks: Literal["plain", "transposed"] | None = None
    """Set when transformers wants experts stacked, and merges no separate ones."""
    split_under_compressed_tensors: bool = False
    """The exception to `stacks`: under compressed-tensors it wants every expert apart, quantized or not."""
    renames: tuple[tuple[str, str], ...] = ()
    """Parts of module names on disk, and what transformers calls them in memory."""
    unlisted_renames: bool = False
    """transformers renames linear modules in more ways than `renames` follows."""
    plain_routers: tuple[str, ...] = ()
    """The engines that build its routers unquantized, whatever the config says."""
    plain_towers: tuple[str, ...] = ()
    """Likewise for its vision tower."""
    quantized_towers: tuple[str, ...] = ()
    """The engines that are known to quantize its tower unless the skip list names it."""
    base_model: str | None = None
    """What the class with a head calls the rest, where the names of the layers do not show it."""


_ROWS = (
    ("gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer", Family(conv1d=True)),
    ("llama4", Family(loads_split_experts=True, stacks="transposed", split_under_compressed_tensors=True)),
    ("llama4", Family(permuted_qk=True)),
    ("qwen3_vl_moe", Family(loads_split_experts=True, stacks="transposed")),
    ("gpt_oss granitemoe", Family(loads_split_experts=False)),  # interleaved halves; other names
    (
        "gemma4 diffusion_gemma mistral4 hy_v4 lara_mini minimax_m3_vl_text muse_spark zaya",
        Family(loads_split_experts=False, stacks="plain"),
    ),
    (
        "qwen2_moe qwen3_moe qwen3_5_moe qwen3_next mixtral deepseek_v glm4_moe glm4v_moe glm_moe_dsa kimi_ olmoe",
        Family(loads_split_experts=True),
    ),
    ("deepseek_v kimi_k2 glm4_moe glm_moe_dsa mixtral gpt_oss", Family(plain_routers=FOLDER_ENGINES)),
    ("qwen2_moe qwen3_moe qwen3_5_moe qwen3_next qwen3_vl_moe olmoe", Family(plain_routers=(TRANSFORMERS,))),
    ("qwen3_vl", Family(plain_towers=(SGLANG,), quantized_towers=(VLLM,))),
    ("gpt_neox", Family(base_model="gpt_neox")),
    ("phimoe", Family(renames=(("block_sparse_moe.gate", "mlp.router"),))),
    ("nemotron_h dory", Family(renames=(("backbone.", "model."),))),
    (
        "axk2 bailing_hybrid cosmos3 deepseek_v4 dory dots3_note ergo ernie4_5_vl_moe glm5_next hrm_text hy_v4 "
        "hyperclovax_vision_v2 inkling kimi_linear lara_mini mistral_large4 molmo2 molmo3 minimax_m3_vl "
        "nemotron_h_omni ovis2_5 paddleocr_vl pi0 qianfan_ocr step3p7 unlimited_ocr",
        Family(unlisted_renames=True),
    ),
)


_BASE_MODELS = {
    "model": ("layers.", "decoder.layers.", "language_model.layers."),
    "transformer": ("h.", "blocks."),
}


def missing_prefix(config: Json, names: Collection[str]) -> str:
    """What loaders put before the names of a base model that was saved alone, such as `model.`. Else nothing."""
    for base, starts in _BASE_MODELS.items():
        if any(name.startswith(starts) for name in names):
            return f"{family_of(config).base_model or base}."
    return ""


def family_of(config: Json) -> Family:
    """Every row that names the model or its language model, merged."""
    types = model_type(config), model_type(text_config(config))
    family = Family()
    for prefixes, row in _ROWS:
        if any(each.startswith(tuple(prefixes.split())) for each in types):
            said = {key: value for key, value in row._asdict().items() if value != Family._field_defaults[key]}
            family = family._replace(**said)
    return family
