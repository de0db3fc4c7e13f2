"""`Family`, the base of the one record that holds what quantkit knows about a model family.

The defaults describe Llama's tensors, so a record in `families/` states only how its family differs. A record that
also maps to GGUF extends `gguf.architecture.Architecture`.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple

from quantkit.architectures.settings import Settings
from quantkit.architectures.slots import EMBEDDING, OUTPUT, Slot, gated_mlp, linear, norm
from quantkit.core.checkpoint import Json
from quantkit.core.stored_tensor import Shape
from quantkit.encodings.rearranged import Transform


class Model(NamedTuple):
    """One `model_type` of transformers."""

    class_name: str
    defaults: Json
    """The values that its config class assumes for keys that config.json leaves out."""


class Multimodal(NamedTuple):
    """A `model_type` that puts a vision tower beside the family's language model, with its names on disk."""

    class_name: str
    tower: Callable[[Settings], dict[str, Shape]]
    """Takes the whole config, and returns the tensors of the tower and its projector."""
    prefix: str = "model.language_model."
    head: str = "lm_head.weight"


class Quirks(NamedTuple):
    """How engines load a model type. Expert stacks and renames follow transformers 5.27's conversion mappings."""

    conv1d: bool = False
    """Projections are stored as [in, out]."""
    permuted_qk: bool = False
    """vLLM and SGLang reorder the rows of q_proj and k_proj at load."""
    loads_split_experts: bool | None = None
    """Whether some engine loads one tensor per expert. None if that is not known."""
    stacks: Literal["plain", "transposed", "interleaved", "parallel", "numbered", "unfused", ""] | None = None
    """One of `experts.STACKINGS`, if transformers needs stacks and does not make them from separate experts."""
    quantized_stacks: tuple[str, ...] = ()
    """The formats in which vLLM loads the experts, if engines take quantized experts only as stacks."""
    stack_scales: tuple[tuple[str, str], ...] = ()
    """Renames for stacked scales: pairs of the usual suffix, and the suffix that vLLM requires."""
    transposed_at_load: bool = False
    """transformers holds the stacks as [out, in], and transposes a stored one only if its shape does not fit."""
    projections: str = ""
    """Linear layers that engines quantize in this family, under names that other families use for other things."""
    ships_stacks: bool = False
    """The family is published with its experts stacked, although `save_pretrained` writes them one by one."""
    split_under_compressed_tensors: bool = False
    """Under compressed-tensors, transformers needs one tensor per expert despite `stacks`, quantized or not."""
    renames: tuple[tuple[str, str], ...] = ()
    """Pairs of a part of a module's name on disk, and the part that transformers uses in memory."""
    server_name: Callable[[str, str, int], str] | None = None
    """Takes vLLM or SGLang, a module and the number of layers. Returns the name that it seeks in the skip list."""
    reshaped_at_load: bool = False
    """transformers joins or splits tensors as it loads them, besides the routed experts'."""
    misses_model_prefix: bool = False
    """SGLang does not match the decoder's modules with entries of `ignore` that start with `model.`."""
    plain_kv_b: bool = False
    """SGLang computes with MLA's kv_b_proj as it is stored, without unpacking it."""
    unquantized_routers: tuple[str, ...] = ()
    """The engines that build the routers unquantized, whatever the quantization config says."""
    unquantized_towers: tuple[str, ...] = ()
    """The engines that build the vision tower unquantized, whatever the quantization config says."""
    quantized_towers: tuple[str, ...] = ()
    """The engines that quantize the vision tower unless the ignore list names it."""
    base_model: str | None = None
    """transformers' `base_model_prefix`, where the names of the layers do not imply it."""


class Fusion(NamedTuple):
    """Sibling modules, the shards, that engines concatenate into one module at load."""

    names: tuple[str, ...]
    """What the engines call the fused module."""
    shards: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Modules(NamedTuple):
    """The last components of module and parameter names, by role. Each string holds names, separated by spaces."""

    column_parallel: str = ""
    row_parallel: str = ""
    replicated: str = ""
    """Projections that tensor parallelism does not split."""
    auxiliary: str = ""
    state: str = ""
    expert_stacks: str = ""
    fusions: tuple[Fusion, ...] = ()


class Family:
    """A model family's record. An instance describes the tensors of one config."""

    name: ClassVar[str]
    in_gguf: ClassVar[bool] = False
    models: ClassVar[Mapping[str, Model]] = {}
    """The model types whose tensors the record describes."""
    multimodal: ClassVar[Mapping[str, Multimodal]] = {}
    untied: ClassVar[str] = ""
    """Model types, separated by spaces, whose `tie_word_embeddings` is known to default to false."""
    quirks: ClassVar[Mapping[str, Quirks]] = {}
    """Each key holds prefixes of model types, separated by spaces."""
    modules: ClassVar[Modules] = Modules(
        column_parallel="q_proj k_proj v_proj qkv_proj gate_proj up_proj gate_up_proj wq wk wv wqkv w1 w3",
        row_parallel="o_proj down_proj wo w2",
        state="inv_freq",
        fusions=(
            Fusion(("qkv_proj",), ("q_proj", "k_proj"), optional=("v_proj",)),
            Fusion(("qkv_proj", "wqkv"), ("wq", "wk", "wv")),
            Fusion(("gate_up_proj",), ("gate_proj", "up_proj")),
            Fusion(("gate_up_proj", "w13"), ("w1", "w3")),
        ),
    )
    """A record lists only the names that it adds. They apply to every model, because families share names."""
    shape_checks: ClassVar[bool] = True
    """Whether `validate` checks tensor names and shapes against this record. A plugin's record must set it itself."""

    prefix = "model."
    layer_prefix = "layers."
    norms: ClassVar[Mapping[str, str]] = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    """A layer's norms: their names in transformers and in GGUF."""
    norm_transform: Transform | None = None
    head_norms = False
    """Whether the attention has q_norm and k_norm."""
    qk_norm_across_heads = False
    """Whether q_norm and k_norm cover all the heads at once, rather than one head."""
    attention_bias: bool | None = False
    """Whether q_proj, k_proj and v_proj have bias slots. None makes the biases optional."""
    output_bias: bool | None = False
    """Whether o_proj has a bias slot. None makes the bias optional."""
    bias_key: str | None = "attention_bias"
    """The config key with which transformers turns the attention's biases on or off, if there is one."""

    def __init_subclass__(cls) -> None:
        if not cls.in_gguf:  # use a private name, so that a plugin can register the family's GGUF name
            cls.name = f"{cls.__module__}.{cls.__name__}"

    def __init__(self, config: Settings) -> None:
        """`config` is the language model's, with its defaults filled in."""
        self.config = config
        self.layers, self.hidden, self.heads = map(config.count, self._size_keys())
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.hidden // self.heads)

    def _size_keys(self) -> list[str]:
        return ["num_hidden_layers", "hidden_size", "num_attention_heads"]

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        """Describe the tensors outside the layers."""
        return [
            Slot("embed_tokens.weight", EMBEDDING, (vocabulary, self.hidden)),
            norm("norm", "output_norm", self.hidden, self.norm_transform),
            Slot("lm_head.weight", OUTPUT, (vocabulary, self.hidden), optional=True),
        ]

    def layer_slots(self, layer: int) -> list[Slot]:
        """Describe one layer's tensors, by their names within the layer."""
        return [*self.norm_slots(), *self.attention_slots(layer), *self.mlp_slots(layer)]

    def norm_slots(self) -> list[Slot]:
        return [norm(name, tensor, self.hidden, self.norm_transform) for name, tensor in self.norms.items()]

    def attention_slots(self, layer: int) -> list[Slot]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q": queries, "k": keys} if self.qk_norm_across_heads else dict.fromkeys("qk", self.head_size)
        norms = [norm(f"self_attn.{x}_norm", f"attn_{x}_norm", sizes[x], self.norm_transform) for x in sizes]
        return [
            *linear("self_attn.q_proj", "attn_q", (queries, self.hidden), self.attention_bias),
            *linear("self_attn.k_proj", "attn_k", (keys, self.hidden), self.attention_bias),
            *linear("self_attn.v_proj", "attn_v", (keys, self.hidden), self.attention_bias),
            *linear("self_attn.o_proj", "attn_output", (self.hidden, queries), self.output_bias),
            *(norms if self.head_norms else ()),
        ]

    def fused_attention_slots(self) -> list[Slot]:
        """Describe attention whose queries, keys and values come from one matrix."""
        rows = (self.heads + 2 * self.kv_heads) * self.head_size
        return [
            *linear("self_attn.qkv_proj", "attn_qkv", (rows, self.hidden)),
            *linear("self_attn.o_proj", "attn_output", (self.hidden, self.heads * self.head_size)),
        ]

    def latent_attention_slots(self, low_rank_queries: bool) -> list[Slot]:
        """Describe multi-head latent attention (MLA)."""
        count, hidden, heads = self.config.count, self.hidden, self.heads
        rank, nope, rope, value = map(count, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries = linear("self_attn.q_proj", "attn_q", (heads * (nope + rope), hidden))
        if low_rank_queries:
            queries = [
                *linear("self_attn.q_a_proj", "attn_q_a", (count("q_lora_rank"), hidden)),
                norm("self_attn.q_a_layernorm", "attn_q_a_norm", count("q_lora_rank")),
                *linear("self_attn.q_b_proj", "attn_q_b", (heads * (nope + rope), count("q_lora_rank"))),
            ]
        return [
            *queries,
            *linear("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", (rank + rope, hidden)),
            norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", rank),
            *linear("self_attn.kv_b_proj", "attn_kv_b", (heads * (nope + value), rank)),
            *linear("self_attn.o_proj", "attn_output", (hidden, heads * value)),
        ]

    def mlp_slots(self, layer: int) -> list[Slot]:
        return gated_mlp("mlp", "", self.hidden, self.config.count("intermediate_size"))

    def saved_name(self, name: str) -> str:
        """Return the name under which transformers saves a slot's tensor."""
        return name if name.startswith("lm_head.") else self.prefix + name
