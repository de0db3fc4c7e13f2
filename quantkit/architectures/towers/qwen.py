"""The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. Qwen3.5 has the last of these."""

from math import isqrt
from typing import ClassVar

from quantkit.architectures.gguf.mrope import deepstack_layers
from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import Slot, gated_mlp, linear, under
from quantkit.architectures.towers.tower import CENTRED_COLOURS, CLIP_COLOURS, Tower, biased, counts
from quantkit.architectures.towers.transforms import Deinterleave
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Metadata, Value

_DEFAULTS = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
_WINDOW, _MAX_IMAGE_TOKENS = 112, 4096  # llama.cpp's


class _Qwen(Tower):
    prefix: ClassVar[str] = "visual."
    layer_prefix = "visual.blocks."
    language_prefix = "model."
    size_keys = "depth", "hidden_size", "num_heads"
    processor_defaults: ClassVar[Json] = CLIP_COLOURS
    epsilon = 1e-6
    rope_theta = 1e4
    norm_bias = True
    mlp_prefix = "mlp.fc"

    @property
    def merged(self) -> int:
        return self.hidden * self.vision.count("spatial_merge_size") ** 2

    def patch_slot(self) -> Slot:
        """Describe the 3-D convolution, which llama.cpp runs as a 2-D one for each of two frames."""
        channels, frames = self.vision.count("in_channels", 3), self.vision.count("temporal_patch_size")
        kernel = self.patch, self.patch
        pieces = tuple((f"v.patch_embd.weight{suffix}", (self.hidden, channels, *kernel)) for suffix in ("", ".1"))
        shape = self.hidden, channels, frames, *kernel
        return Slot(
            "patch_embed.proj.weight", "v.patch_embd.weight", shape, Deinterleave(2, self.patch**2), pieces=pieces
        )

    def outer_slots(self) -> list[Slot]:
        merged = self.merged
        slots = [
            self.patch_slot(),
            *linear("merger.ln_q", "v.post_ln", (self.hidden,), self.norm_bias),
            *biased({"merger.mlp.0": ("mm.0", (merged, merged)), "merger.mlp.2": ("mm.2", (self.text_hidden, merged))}),
        ]
        return under(self.prefix, slots)

    def layer_slots(self) -> list[Slot]:
        norms = biased({f"norm{x}": (f"ln{x}", (self.hidden,)) for x in "12"}, self.norm_bias)
        output = linear("attn.proj", "attn_out", (self.hidden, self.hidden), True)
        return [*norms, *self.qkv_slots(), *output, *self.mlp_slots()]

    def qkv_slots(self) -> list[Slot]:
        size = self.hidden
        return [
            Slot(
                f"attn.qkv.{leaf}",
                f"attn_qkv.{leaf}",
                (3 * size, *shape[1:]),
                Deinterleave(3, size ** len(shape)),
                pieces=tuple((f"attn_{x}.{leaf}", shape) for x in "qkv"),
            )
            for leaf, shape in (("weight", (size, size)), ("bias", (size,)))
        ]

    def mlp_slots(self) -> list[Slot]:
        up = self.inner, self.hidden
        return biased({f"{self.mlp_prefix}1": ("ffn_up", up), f"{self.mlp_prefix}2": ("ffn_down", up[::-1])})

    def describe(self, processor: Settings) -> Metadata:
        vision = self.vision
        for key, value in (("spatial_merge_size", 2), ("temporal_patch_size", 2), ("in_channels", 3)):
            vision.require(vision.count(key, value) == value, key, f"always uses {value}")
        sizes = {"image_size": 40 * self.patch, "spatial_merge_size": 2}  # the first only sizes a trial run
        # Some processors allow images of 16,384 tokens, which would overflow a usual context in llama.cpp.
        most, size = _MAX_IMAGE_TOKENS * (2 * self.patch) ** 2, processor.section("size")
        for key, edge in (("max_pixels", "longest_edge"), ("min_pixels", "shortest_edge")):
            if stated := processor.get(key, size.get(edge, size.get(key))):
                sizes[f"image_{key}"] = most = min(processor.with_values({key: stated}).count(key), most)
        return super().describe(processor) | counts(sizes)


class Qwen2Tower(_Qwen):
    name = "qwen2vl_merger"
    model_types = "qwen2_vl"
    defaults = _DEFAULTS | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"}
    size_keys = "depth", "embed_dim", "num_heads"
    guesses_mlp_order = True

    @property
    def inner(self) -> int:
        return int(self.hidden * self.vision.real("mlp_ratio"))


class Qwen25Tower(_Qwen):
    name = "qwen2.5vl_merger"
    model_types = "qwen2_5_vl"
    defaults = _DEFAULTS | {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"}
    norm_bias = False
    guesses_mlp_order = True

    def mlp_slots(self) -> list[Slot]:
        return gated_mlp("mlp", "", self.hidden, self.inner, True)

    def describe(self, processor: Settings) -> Metadata:
        vision, key = self.vision, "fullatt_block_indexes"
        windows = [size // (2 * self.patch) for size in (vision.count("window_size", _WINDOW), _WINDOW)]
        vision.require(windows[0] == windows[1], "window_size", f"always uses {_WINDOW}")
        stated = vision.get(key, [7, 15, 23, 31])
        full = [layer for layer in range(self.layers) if isinstance(stated, list) and layer in stated]
        period = [*full, self.layers][0] + 1
        vision.require(full == [*range(period - 1, self.layers, period)], key, "has full attention at a fixed interval")
        return super().describe(processor) | counts({"n_wa_pattern": period})


class Qwen3Tower(_Qwen):
    name = "qwen3vl_merger"
    model_types = "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe"
    defaults = _DEFAULTS | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    usual_processor = CENTRED_COLOURS
    prefix = "model.visual."
    layer_prefix = prefix + "blocks."
    language_prefix = "model.language_model."
    mlp_prefix = "mlp.linear_fc"

    @property
    def positions(self) -> int:
        return self.vision.count("num_position_embeddings", 2304)

    def outer_slots(self) -> list[Slot]:
        merged, out = self.merged, self.vision.count("out_hidden_size", 3584)
        slots = [
            self.patch_slot(),
            Slot("patch_embed.proj.bias", "v.patch_embd.bias", (self.hidden,)),
            *linear("pos_embed", "v.position_embd", (self.positions, self.hidden)),
            *linear("merger.norm", "v.post_ln", (self.hidden,), True),
            *biased({"merger.linear_fc1": ("mm.0", (merged, merged)), "merger.linear_fc2": ("mm.2", (out, merged))}),
        ]
        shapes = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (out, merged)}
        for index, layer in enumerate(deepstack_layers(self.config)):
            modules = {x: (f"v.deepstack.{layer}.{x.removeprefix('linear_')}", shape) for x, shape in shapes.items()}
            slots += under(f"deepstack_merger_list.{index}.", biased(modules))
        return under(self.prefix, slots)

    def qkv_slots(self) -> list[Slot]:
        return linear("attn.qkv", "attn_qkv", (3 * self.hidden, self.hidden), True)

    def describe(self, processor: Settings) -> Metadata:
        vision, side, deepstack = self.vision, isqrt(self.positions), deepstack_layers(self.config)
        flags = [layer in deepstack for layer in range(self.layers)]
        vision.require(sum(flags) == len(deepstack), "deepstack_visual_indexes", "needs distinct layers of the tower")
        fits = vision.count("out_hidden_size", 3584) == self.text_hidden
        vision.require(fits, "out_hidden_size", "needs the language model's hidden size")
        keys = super().describe(processor) | counts({"image_size": side * self.patch})
        return keys | {"vision.is_deepstack_layers": Value("bool", flags)}
