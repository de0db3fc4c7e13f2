"""The tensors of the vision towers that families with a record have, by their names on disk."""

from collections.abc import Mapping

from quantkit.architectures.settings import Settings
from quantkit.core.stored_tensor import Shape

MAX_LAYERS = 512


def qwen3_vision(config: Settings) -> dict[str, Shape]:
    vision = config.section("vision_config")
    hidden, inner, patch = map(vision.count, ("hidden_size", "intermediate_size", "patch_size"))
    merged, out = hidden * vision.count("spatial_merge_size") ** 2, vision.count("out_hidden_size")
    modules = {
        "patch_embed.proj": (hidden, vision.count("in_channels"), vision.count("temporal_patch_size"), patch, patch)
    }
    block: dict[str, Shape] = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"norm2": (hidden,), "mlp.linear_fc1": (inner, hidden), "mlp.linear_fc2": (hidden, inner)}
    merger: dict[str, Shape] = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (out, merged)}
    deepstack = vision.get("deepstack_visual_indexes", [])
    return {
        "model.visual.pos_embed.weight": (vision.count("num_position_embeddings"), hidden),
        **_with_biases("model.visual.", modules),
        **_with_biases("model.visual.blocks.{}.", block, vision.count("depth")),
        **_with_biases("model.visual.merger.", merger | {"norm": (hidden,)}),
        **_with_biases(
            "model.visual.deepstack_merger_list.{}.", merger, len(deepstack) if isinstance(deepstack, list) else 0
        ),
    }


def gemma3_vision(config: Settings) -> dict[str, Shape]:
    """SigLIP without its pooling head, and Gemma 3's projector."""
    vision, tower = config.section("vision_config"), "vision_tower.vision_model."
    vision.require(vision.get("vision_use_head") is False, "vision_use_head", "has no pooling head")
    hidden, inner, patch = map(vision.count, ("hidden_size", "intermediate_size", "patch_size"))
    outer = {
        "embeddings.patch_embedding": (hidden, vision.count("num_channels", 3), patch, patch),
        "post_layernorm": (hidden,),
    }
    layer: dict[str, Shape] = {f"self_attn.{x}_proj": (hidden, hidden) for x in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (hidden,),
        "layer_norm2": (hidden,),
        "mlp.fc1": (inner, hidden),
        "mlp.fc2": (hidden, inner),
    }
    return {
        f"{tower}embeddings.position_embedding.weight": ((vision.count("image_size") // patch) ** 2, hidden),
        **_with_biases(tower, outer),
        **_with_biases(tower + "encoder.layers.{}.", layer, vision.count("num_hidden_layers")),
        "multi_modal_projector.mm_input_projection_weight": (
            hidden,
            config.section("text_config").count("hidden_size"),
        ),
        "multi_modal_projector.mm_soft_emb_norm.weight": (hidden,),
    }


def _with_biases(prefix: str, weights: Mapping[str, Shape], copies: int = 1) -> dict[str, Shape]:
    """Give each module a weight and a bias. `{}` in the prefix stands for the number of the copy."""
    return {
        f"{prefix.format(copy)}{module}.{leaf}": shape if leaf == "weight" else shape[:1]
        for copy in range(min(copies, MAX_LAYERS))
        for module, shape in weights.items()
        for leaf in ("weight", "bias")
    }
