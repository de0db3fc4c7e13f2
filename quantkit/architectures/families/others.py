"""Families of which quantkit knows only a few facts."""

from quantkit.architectures.record import Family, Fusion, Model, Modules, Quirks
from quantkit.core.engines import FOLDER_ENGINES


class SmolLm3(Family):
    models = {"smollm3": Model("SmolLM3ForCausalLM", {})}


class Llava(Family):
    """LLaVA and its like, which are untied only if their language model is. Mistral 3 and InternVL tie any."""

    untied = "llava llava_next llava_next_video llava_onevision vipllava video_llava idefics2 idefics3 smolvlm"


class Kimi(Family):
    quirks = {
        "kimi_": Quirks(loads_split_experts=True),
        "kimi_linear": Quirks(plain_kv_b=True, renames=(("block_sparse_moe", "mlp"),)),
    }
    modules = Modules(
        fusions=(
            Fusion(("in_proj_qkvgfab",), ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"), optional=("g_proj",)),
        )
    )


class StackedExperts(Family):
    """Families whose experts no engine is known to load one by one."""

    quirks = {
        "gpt_oss": Quirks(loads_split_experts=False, unquantized_routers=FOLDER_ENGINES),  # gate and up are interleaved
        "granitemoe": Quirks(loads_split_experts=False),  # its stacks are named input_linear and output_linear
        "gemma4 diffusion_gemma mistral4 hy_v4 lara_mini muse_spark zaya": Quirks(
            loads_split_experts=False, stacks="plain"
        ),
    }
    modules = Modules(state="sinks expert_bias", expert_stacks="input_linear output_linear")


class RenamedAtLoad(Family):
    """Families whose modules transformers renames or reshapes as it loads them."""

    quirks = {
        "phimoe": Quirks(renames=(("block_sparse_moe.gate", "mlp.router"),)),
        "nemotron_h dory": Quirks(renames=(("backbone.", "model."),)),
        "bailing_hybrid ernie4_5_vl_moe glm5_next hrm_text inkling kimi_linear minimax_m3_vl molmo2 molmo3 olmo_hybrid "
        "ovis2_5 qianfan_ocr qwen4_exp qwen4_moe step3p7 unlimited_ocr": Quirks(reshaped_at_load=True),
    }


class OlderDecoders(Family):
    """GPT-NeoX, GPT-J, Falcon, OPT, MPT and Baichuan."""

    quirks = {"gpt_neox": Quirks(base_model="gpt_neox")}
    modules = Modules(
        column_parallel="query_key_value Wqkv W_pack dense_h_to_4h fc1 fc_in",
        row_parallel="dense out_proj dense_4h_to_h fc2 fc_out",
    )
