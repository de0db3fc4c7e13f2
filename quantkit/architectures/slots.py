"""`Slot`, the description of one tensor in both transformers and GGUF, and builders for the usual groups of slots."""

from collections.abc import Iterable
from typing import NamedTuple

from quantkit.architectures.settings import Settings
from quantkit.core.stored_tensor import Shape
from quantkit.encodings.rearranged import Transform

EMBEDDING, OUTPUT_NORM, OUTPUT = "token_embd.weight", "output_norm.weight", "output.weight"
MTP_PROJECTION = "nextn.eh_proj.weight"
_MIXTRAL_NAMES = {"mlp.": "block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}


class Slot(NamedTuple):
    """One tensor of a model."""

    name: str
    """The name in transformers, without the model's prefix. `{}` stands for an expert's number."""
    tensor: str
    """The name in GGUF."""
    shape: Shape
    """The shape in transformers. For routed experts, the shape of one expert."""
    transform: Transform | None = None
    """How the values are changed on the way to GGUF."""
    optional: bool = False
    experts: int = 0
    pieces: tuple[tuple[str, Shape], ...] = ()
    """The names and shapes of the GGUF tensors, where they do not follow from `tensor` and `transform`."""


def linear(name: str, tensor: str, shape: Shape, bias: bool | None = False) -> list[Slot]:
    """Describe a linear layer's weight, and its bias if `bias` is true. None makes the bias optional."""
    biases = [Slot(f"{name}.bias", f"{tensor}.bias", shape[:1], optional=bias is None)] if bias is not False else []
    return [Slot(f"{name}.weight", f"{tensor}.weight", shape), *biases]


def norm(name: str, tensor: str, size: int, transform: Transform | None = None) -> Slot:
    return Slot(f"{name}.weight", f"{tensor}.weight", (size,), transform)


def under(prefix: str, slots: Iterable[Slot]) -> list[Slot]:
    """Put `prefix` before the slots' names in transformers."""
    return [slot._replace(name=prefix + slot.name) for slot in slots]


def gated_mlp(name: str, suffix: str, hidden: int, inner: int, bias: bool | None = False) -> list[Slot]:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return [slot for x, shape in shapes.items() for slot in linear(f"{name}.{x}_proj", f"ffn_{x}{suffix}", shape, bias)]


def fused_mlp(hidden: int, inner: int) -> list[Slot]:
    _, _, down = gated_mlp("mlp", "", hidden, inner)
    return [*linear("mlp.gate_up_proj", "ffn_up", (2 * inner, hidden)), down]


def routed_experts(count: int, hidden: int, inner: int) -> list[Slot]:
    experts = [slot._replace(experts=count) for slot in gated_mlp("mlp.experts.{}", "_exps", hidden, inner)]
    return [*linear("mlp.gate", "ffn_gate_inp", (count, hidden)), *experts]


def deepseek_experts(config: Settings, hidden: int, correction_bias: bool) -> list[Slot]:
    """Describe DeepSeek's routed and shared experts, which other families have adopted."""
    experts, inner = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    return [
        *routed_experts(experts, hidden, inner),
        *gated_mlp("mlp.shared_experts", "_shexp", hidden, inner * config.count("n_shared_experts")),
        *([Slot("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", (experts,))] if correction_bias else []),
    ]


def deepseek_mtp(hidden: int, vocabulary: int) -> list[Slot]:
    """Describe the tensors that DeepSeek's MTP layer has in addition to those of an ordinary layer."""
    return [
        Slot("eh_proj.weight", MTP_PROJECTION, (hidden, 2 * hidden)),
        norm("enorm", "nextn.enorm", hidden),
        norm("hnorm", "nextn.hnorm", hidden),
        Slot("embed_tokens.weight", "nextn.embed_tokens.weight", (vocabulary, hidden), optional=True),
        Slot("shared_head.head.weight", "nextn.shared_head_head.weight", (vocabulary, hidden), optional=True),
        Slot("shared_head.norm.weight", "nextn.shared_head_norm.weight", (hidden,), optional=True),
    ]


def mixtral_name(name: str) -> str:
    """Rename a router's or an expert's tensor as Mixtral's checkpoints do."""
    for usual, saved in _MIXTRAL_NAMES.items():
        name = name.replace(usual, saved)
    return name
