"""GPT-2, whose projections transformers stores transposed."""

from quantkit.architectures.gguf.architecture import BUFFER, Architecture, GgufContents, Key
from quantkit.architectures.gguf.transforms import Transposed
from quantkit.architectures.record import Model, Modules, Quirks
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import EMBEDDING, OUTPUT, Slot
from quantkit.core.checkpoint import Json

_DEFAULTS = {"n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "layer_norm_epsilon": 1e-5}


class Gpt2(Architecture):
    name = "gpt2"
    models = {"gpt2": Model("GPT2LMHeadModel", _DEFAULTS)}
    quirks = {"gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer": Quirks(conv1d=True)}
    modules = Modules(column_parallel="c_attn c_fc", row_parallel="c_proj")
    keys = (
        Key("context_length", "n_positions"),
        Key("embedding_length", "n_embd"),
        Key("block_count", "n_layer"),
        Key("feed_forward_length", "n_inner"),
        Key("attention.head_count", "n_head"),
        Key("attention.layer_norm_epsilon", "layer_norm_epsilon", "f32"),
    )
    prefix = "transformer."
    layer_prefix = "h."
    activation = "activation_function", ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")

    def __init__(self, config: Settings) -> None:
        inner = config.count("n_inner", 4 * config.count("n_embd"))
        super().__init__(config.with_values({"n_inner": inner}))

    def _norm(self, name: str, tensor: str) -> list[Slot]:
        return [Slot(f"{name}.{leaf}", f"{tensor}.{leaf}", (self.hidden,)) for leaf in ("weight", "bias")]

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        return [
            Slot("wte.weight", EMBEDDING, (vocabulary, self.hidden)),
            Slot("wpe.weight", "position_embd.weight", (self.setting("context_length"), self.hidden)),
            *self._norm("ln_f", "output_norm"),
            Slot("lm_head.weight", OUTPUT, (vocabulary, self.hidden), optional=True),
        ]

    def layer_slots(self, layer: int) -> list[Slot]:
        hidden, inner = self.hidden, self.setting("feed_forward_length")
        slots = [*self._norm("ln_1", "attn_norm"), *self._norm("ln_2", "ffn_norm")]
        for name, tensor, shape in (
            ("attn.c_attn", "attn_qkv", (hidden, 3 * hidden)),
            ("attn.c_proj", "attn_output", (hidden, hidden)),
            ("mlp.c_fc", "ffn_up", (hidden, inner)),
            ("mlp.c_proj", "ffn_down", (inner, hidden)),
        ):
            slots.append(Slot(f"{name}.weight", f"{tensor}.weight", shape, Transposed()))
            slots.append(Slot(f"{name}.bias", f"{tensor}.bias", shape[1:]))
        return slots

    def reason_to_drop(self, name: str) -> str | None:
        return BUFFER if name.endswith((".attn.bias", ".attn.masked_bias")) else None

    def describe_attention(self, out: Description) -> None:
        for key, fixed in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
            self.config.require(self.config.get(key, fixed) == fixed, key, "scales attention by the head size alone")

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        return {}
