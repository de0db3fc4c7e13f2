"""Falcon-H1: attention and a Mamba-2 mixer side by side. GGUF has its many multipliers folded into the weights."""

from quantkit.architectures.gguf.architecture import Architecture, GgufContents
from quantkit.architectures.gguf.mamba import PREFIXED_SIZES, Mixer
from quantkit.architectures.gguf.rows import Times
from quantkit.architectures.record import Model
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import Slot, gated_mlp, norm, under
from quantkit.core.checkpoint import Json

_DEFAULTS = PREFIXED_SIZES | {"num_key_value_heads": 8, "max_position_embeddings": 8192, "mamba_d_ssm": 1024}
_DEFAULTS |= {"mamba_expand": 2, "mamba_norm_before_gate": True}


def _times(slot: Slot, factor: float) -> Slot:
    return slot if factor == 1 else slot._replace(transform=Times((factor,)))


class FalconH1(Architecture):
    name = "falcon-h1"
    models = {"falcon_h1": Model("FalconH1ForCausalLM", {"rms_norm_eps": 1e-5, "rope_theta": 1e4} | _DEFAULTS)}
    untied = "falcon_h1"
    shape_checks = False
    fixed = {"mamba_conv_bias": True} | dict.fromkeys(
        ("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), False
    )

    @property
    def mixer(self) -> Mixer:
        count = self.config.count
        return Mixer._make([*map(count, PREFIXED_SIZES), count("mamba_d_ssm", count("mamba_expand") * self.hidden)])

    def multipliers(self, key: str, count: int) -> list[float]:
        values = self.config.get(key, [1] * count)
        if not (isinstance(values, list) and len(values) == count and all(map(_is_factor, values))):
            raise self.config.wrong(key, f"a list of {count} numbers above 0")
        return values

    def multiplier(self, name: str) -> float:
        if not _is_factor(value := self.config.get(key := f"{name}_multiplier", 1)):
            raise self.config.wrong(key, "a number above 0")
        return float(value)

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        embedding, final, head = super().outer_slots(vocabulary)
        inputs, logits = self.multiplier("embedding"), self.multiplier("lm_head")
        # A tied head has the embedding's multiplier, so the final norm makes up the difference.
        of_head = logits if self.config.get("tie_word_embeddings") is False else inputs
        final = final._replace(name="final_layernorm.weight")
        return [_times(embedding, inputs), _times(final, logits / of_head), _times(head, of_head)]

    def layer_slots(self, layer: int) -> list[Slot]:
        hidden, mixer, multiplier = self.hidden, self.mixer, self.multiplier
        q, k, v, o = self.attention_slots(layer)
        into, *state, out = under("mamba.", mixer.slots(hidden, has_norm=bool(self.config.get("mamba_rms_norm"))))
        gate, up, down = gated_mlp("feed_forward", "", hidden, self.config.count("intermediate_size"))
        of_gate, of_down = self.multipliers("mlp_multipliers", 2)
        factors = tuple(multiplier("ssm_in") * each for each in self.multipliers("ssm_multipliers", 5))
        return [
            norm("input_layernorm", "attn_norm", hidden),
            Slot("pre_ff_layernorm.weight", "ffn_norm", (hidden,)),  # llama.cpp reads it without a suffix
            _times(q, multiplier("attention_in")),
            _times(k, multiplier("attention_in") * multiplier("key")),
            _times(v, multiplier("attention_in")),
            _times(o, multiplier("attention_out")),
            into if set(factors) == {1} else into._replace(transform=Times(factors, mixer.projections)),
            *state,
            _times(out, multiplier("ssm_out")),
            *(_times(gate, of_gate), up, _times(down, of_down)),
        ]

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        gates_first = not (config.get("mamba_rms_norm") and config.get("mamba_norm_before_gate"))
        config.require(gates_first, "mamba_norm_before_gate", "applies the gate before the norm")
        self.mixer.describe(config, out)
        return out

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        mixer = Mixer.read(found.keys)
        return (
            super().rebuild_config(found)
            | mixer.prefixed_config()
            | {
                "mamba_d_ssm": mixer.inner,
                "mamba_rms_norm": "blk.0.ssm_norm.weight" in found.tensors,
                "mamba_norm_before_gate": False,
            }
        )


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and 1e-12 < value < 1e12
