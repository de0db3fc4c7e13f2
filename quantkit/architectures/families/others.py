"""Families of which quantkit knows only a few facts."""

from quantkit.architectures.record import Family, Fusion, Modules, Quirks
from quantkit.core.engines import FOLDER_ENGINES


class Llava(Family):
    """LLaVA and its like, which are untied only if their language model is. Mistral 3 and InternVL tie any."""

    untied = "llava llava_next llava_next_video llava_onevision vipllava video_llava idefics2 idefics3 smolvlm"


class Kimi(Family):
    quirks = {
        "kimi_": Quirks(loads_split_experts=True),
        "kimi_linear": Quirks(
            plain_kv_b=True, renames=(("block_sparse_moe", "mlp"), ("self_attn.f_", "self_attn.forget_gate.f_"))
        ),
    }
    modules = Modules(
        fusions=(
            Fusion(
                ("in_proj_qkvgfab",),
                ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),
                optional=("g_proj", "g_a_proj"),
            ),
        )
    )


class StackedExperts(Family):
    """Families whose experts transformers loads only as stacks, and engines also one by one or as quantized stacks."""

    quirks = {
        "granitemoe": Quirks(loads_split_experts=True, stacks="parallel"),
        "granitemoe_swa": Quirks(stacks="plain"),
        "gemma4 diffusion_gemma hy_v4 lara_mini minimax_m3_vl_text mistral4 muse_spark": Quirks(
            loads_split_experts=True, stacks="plain"
        ),
        "minimax_m3_vl": Quirks(stacks=""),  # unlike the language model alone, it is saved with separate experts
        "minimax_m3_vl_text": Quirks(stacks="plain"),
        "gemma4": Quirks(projections="per_layer_input_gate per_layer_projection per_layer_model_projection"),
        "hy_v4": Quirks(projections="linear_gate"),
        "muse_spark": Quirks(permuted_qk=True),
        "ernie4_5_vl_moe": Quirks(loads_split_experts=True),
        "aria": Quirks(loads_split_experts=True, stacks="numbered"),
        "step3p": Quirks(loads_split_experts=True, stacks="unfused"),
        "gpt_oss": Quirks(
            stacks="interleaved",
            # No engine has biases for its experts in compressed-tensors' FP8.
            quantized_stacks=("mxfp4", "int8", "fp8-block", "fp8-block:ue8m0"),
            stack_scales=(
                ("gate_up_proj.weight_scale_inv", "w13_weight_scale_inv"),
                ("down_proj.weight_scale_inv", "w2_weight_scale_inv"),
            ),
            unquantized_routers=FOLDER_ENGINES,
        ),
        "zaya": Quirks(
            projections="v_proj_current v_proj_delayed",
            stacks="plain",
            quantized_stacks=("ct-fp8:channel", "ct-fp8:block", "fp8-block", "fp8-block:ue8m0", "int8"),
        ),
    }
    modules = Modules(
        column_parallel="input_linear",
        row_parallel="output_linear",
        state="sinks expert_bias",
        expert_stacks="input_linear output_linear gate_proj up_proj down_proj",
        auxiliary="pre_expert_proj post_expert_proj input_mix_weight_down input_mix_weight_up block_inject_weight",
        fusions=(Fusion(("proj",), ("q_proj", "k_proj", "v_proj_current", "v_proj_delayed")),),
    )


class Recurrent(Family):
    """Mamba, linear attention and short convolutions. Engines quantize their projections, and never the convolution."""

    quirks = {
        "kimi_linear glm5_next": Quirks(projections="b_proj f_a_proj f_b_proj g_proj g_a_proj g_b_proj"),
    }
    modules = Modules(column_parallel="in_proj", auxiliary="x_proj dt_proj")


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
