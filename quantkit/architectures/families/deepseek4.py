"""DeepSeek V4: hyper-connections, attention to compressed keys, and experts that the first layers look up by token.

The slots have the published checkpoints' names, which are the only ones that every engine loads.
"""

from functools import cached_property

from quantkit.architectures.gguf import rope
from quantkit.architectures.gguf.architecture import Architecture, GgufContents, Key, read_float
from quantkit.architectures.record import Model, Modules
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import EMBEDDING, OUTPUT, Slot, gated_mlp, linear, mixtral_name, norm
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

# Each setting's key in GGUF and in the config, and its default in transformers.
_SETTINGS = (
    ("context_length", "max_position_embeddings", 1048576),
    ("embedding_length", "hidden_size", 4096),
    ("block_count", "num_hidden_layers", 43),
    ("attention.head_count", "num_attention_heads", 64),
    ("attention.key_length", "head_dim", 512),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps", 1e-6),
    ("attention.q_lora_rank", "q_lora_rank", 1024),
    ("attention.output_group_count", "o_groups", 8),
    ("attention.output_lora_rank", "o_lora_rank", 1024),
    ("attention.sliding_window", "sliding_window", 128),
    ("attention.indexer.head_count", "index_n_heads", 64),
    ("attention.indexer.key_length", "index_head_dim", 128),
    ("attention.indexer.top_k", "index_topk", 512),
    ("attention.compress_rope_freq_base", "compress_rope_theta", 160000.0),
    ("hyper_connection.count", "hc_mult", 4),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", 20),
    ("hyper_connection.epsilon", "hc_eps", 1e-6),
    ("expert_count", "n_routed_experts", 256),
    ("expert_used_count", "num_experts_per_tok", 6),
    ("expert_feed_forward_length", "moe_intermediate_size", 2048),
    ("expert_weights_scale", "routed_scaling_factor", 1.5),
)
_DEFAULTS = {key: default for _, key, default in _SETTINGS} | {"rope_theta": 1e4, "swiglu_limit": 10.0}
_SPARSE, _HEAVY = 4, 128
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": _SPARSE, "heavily_compressed_attention": _HEAVY}
_RATES = {kind: ratio for kind, ratio in _RATIOS.items() if ratio}
_SQRT_SOFTPLUS = 4
_HYPER_CONNECTIONS = [f"hc_{x}{part}" for x in ("", "attn_", "ffn_", "head_") for part in ("fn", "base", "scale")]
_CLAMPS = "swiglu_clamp_exp", "swiglu_clamp_shexp"


def _hyper_connection(name: str, tensor: str, outputs: int, inputs: int, scales: int) -> list[Slot]:
    shapes = {"fn": (outputs, inputs), "base": (outputs,), "scale": (scales,)}
    return [Slot(f"{name}_{part}", f"{tensor}_{part}.weight", shape) for part, shape in shapes.items()]


class DeepSeek4(Architecture):
    name = "deepseek4"
    models = {"deepseek_v4": Model("DeepseekV4ForCausalLM", _DEFAULTS)}
    untied = "deepseek_v4"
    shape_checks = False  # the checks know only the usual names
    keys = tuple(Key(gguf, key, "f32" if isinstance(default, float) else "u32") for gguf, key, default in _SETTINGS)
    fixed = {
        "hc_mult": 4,
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    }
    fixed_keys = {"expert_weights_norm": Value("bool", True)}
    modules = Modules(state=" ".join(["attn_sink ape", *_HYPER_CONNECTIONS]))
    scalings = ("yarn",)
    head = "always"
    prefix = ""
    norms = {"attn_norm": "attn_norm", "ffn_norm": "ffn_norm"}
    other_names = {  # as save_pretrained writes them
        "embed_tokens.": "embed.",
        "lm_head.": "head.",
        "hc_head.hc_": "hc_head_",
        ".attn.norm.": ".attn.kv_norm.",
    }

    @cached_property
    def ratios(self) -> list[int]:
        """How many tokens each layer compresses into one key, or 0. Published configs list MTP layers too."""
        config, key = self.config, "layer_types" if self.config.get("layer_types") else "compress_ratios"
        ratios = config.get(key, [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in range(self.layers)])
        ratios = [_RATIOS.get(str(each), each) for each in ratios[: self.layers]] if isinstance(ratios, list) else []
        if len(ratios) < self.layers or any(each not in _RATIOS.values() for each in ratios):
            raise config.wrong(key, f"a known kind of attention for each of {self.layers} layers")
        return ratios

    @cached_property
    def hash_layers(self) -> int:
        types = self.config.get("mlp_layer_types")
        if isinstance(types, list):
            return types[: self.layers].count("hash_moe")
        return min(self.config.count("num_hash_layers", 3, least=0), self.layers)

    def outer_slots(self, vocabulary: int) -> list[Slot]:
        streams = self.config.count("hc_mult")
        return [
            Slot("embed.weight", EMBEDDING, (vocabulary, self.hidden)),
            norm("norm", "output_norm", self.hidden),
            Slot("head.weight", OUTPUT, (vocabulary, self.hidden)),
            *_hyper_connection("hc_head", "output_hc", streams, streams * self.hidden, 1),
        ]

    def layer_slots(self, layer: int) -> list[Slot]:
        streams = self.config.count("hc_mult")
        sizes = (2 + streams) * streams, streams * self.hidden, 3
        mixers = [slot for name in ("hc_attn", "hc_ffn") for slot in _hyper_connection(name, name, *sizes)]
        return [*super().layer_slots(layer), *mixers]

    def attention_slots(self, layer: int) -> list[Slot]:
        count, hidden, size, ratio = self.config.count, self.hidden, self.head_size, self.ratios[layer]
        rank, groups, queries = count("q_lora_rank"), count("o_groups"), self.heads * size
        index_heads, index_size = count("index_n_heads"), count("index_head_dim")
        [grouped] = linear("attn.wo_a", "attn_output_a", (groups * count("o_lora_rank"), queries // groups))
        indexer = [
            *linear("attn.indexer.wq_b", "indexer.attn_q_b", (index_heads * index_size, rank)),
            *linear("attn.indexer.weights_proj", "indexer.proj", (index_heads, hidden)),
            *self._compressor("attn.indexer.compressor", "indexer_compressor", index_size, ratio),
        ]
        return [
            Slot("attn.attn_sink", "attn_sinks.weight", (self.heads,)),
            *linear("attn.wq_a", "attn_q_a", (rank, hidden)),
            norm("attn.q_norm", "attn_q_a_norm", rank),
            *linear("attn.wq_b", "attn_q_b", (queries, rank)),
            *linear("attn.wkv", "attn_kv", (size, hidden)),
            norm("attn.kv_norm", "attn_kv_a_norm", size),
            # Stating `pieces` keeps --imatrix off this matrix, for which llama-imatrix has one row for each group.
            grouped._replace(pieces=((grouped.tensor, grouped.shape),)),
            *linear("attn.wo_b", "attn_output_b", (hidden, groups * count("o_lora_rank"))),
            *(self._compressor("attn.compressor", "attn_compressor", size, ratio) if ratio else ()),
            *(indexer if ratio == _SPARSE else ()),
        ]

    def _compressor(self, name: str, tensor: str, size: int, ratio: int) -> list[Slot]:
        width = 2 * size if ratio == _SPARSE else size  # the short groups overlap
        return [
            *linear(f"{name}.wkv", f"{tensor}_kv", (width, self.hidden)),
            *linear(f"{name}.wgate", f"{tensor}_gate", (width, self.hidden)),
            Slot(f"{name}.ape", f"{tensor}_ape.weight", (ratio, width)),
            norm(f"{name}.norm", f"{tensor}_norm", size),
        ]

    def mlp_slots(self, layer: int) -> list[Slot]:
        count, hidden = self.config.count, self.hidden
        experts, inner = count("n_routed_experts"), count("moe_intermediate_size")
        routed = [slot._replace(experts=experts) for slot in gated_mlp("ffn.experts.{}", "_exps", hidden, inner)]
        shared = gated_mlp("ffn.shared_experts", "_shexp", hidden, inner)
        choice = Slot("ffn.gate.bias", "exp_probs_b.bias", (experts,))
        if layer < self.hash_layers:
            table = count("vocab_size", 129280), count("num_experts_per_tok")
            choice = Slot("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight", table)
        return [
            *linear("ffn.gate", "ffn_gate_inp", (experts, hidden)),
            choice,
            *(slot._replace(name=mixtral_name(slot.name)) for slot in (*routed, *shared)),
        ]

    def rotary_size(self) -> int:
        stated = self.config.count("qk_rope_head_dim", 0, least=0) / self.head_size
        return int(self.head_size * self.config.real("partial_rotary_factor", stated or 1 / 8))

    def _ropes(self) -> tuple[Settings, Settings]:
        """Return the RoPE parameters of the layers without compression, and of those with it."""
        config = self.config
        stated = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        main, compress = stated.section("main").values, stated.section("compress").values
        if not (main and compress):
            main = {}
            compress = {"attention_factor": 1.0, **stated.values, "rope_theta": config.get("compress_rope_theta")}
        first, second = (config.with_values({"rope_scaling": None, "rope_parameters": x}) for x in (main, compress))
        return rope.rope_parameters(first), rope.rope_parameters(second)

    def describe_attention(self, out: Description) -> None:
        (main, compress), size = self._ropes(), self.rotary_size()
        main.require(main.get("rope_type") == "default", "rope_type", "scales RoPE only in layers with compression")
        unscaled = compress.get("rope_type") != "yarn" or compress.get("attention_factor") == 1
        compress.require(unscaled, "attention_factor", "always uses 1")
        for each in (main, compress):
            same = int(self.head_size * each.real("partial_rotary_factor", size / self.head_size)) == size
            each.require(same, "partial_rotary_factor", f"rotates {size} elements in every layer")
        rope.describe_rope(compress, size, self.setting("context_length"), self.scalings, out)
        out.keys.pop("rope.scaling.attn_factor", None)
        out.keys |= {
            "rope.freq_base": Value("f32", main.real("rope_theta")),
            "attention.compress_rope_freq_base": Value("f32", compress.real("rope_theta")),
            "attention.head_count_kv": Value("u32", 1),
            "attention.value_length": Value("u32", self.head_size),
            "attention.compress_ratios": Value("i32", self.ratios),
        }

    def describe(self) -> Description:
        config, out = self.config, super().describe()
        for key, rate in (("compress_rates", _RATES), ("compress_rate_csa", _SPARSE), ("compress_rate_hca", _HEAVY)):
            config.require(config.get(key, rate) == rate, key, f"compresses by {_SPARSE} and {_HEAVY}")
        types = config.get("mlp_layer_types")
        in_front = not isinstance(types, list) or "hash_moe" not in types[self.hash_layers : self.layers]
        config.require(in_front, "mlp_layer_types", "routes by token only in the first layers")
        config.require(config.real("swiglu_limit") > 0, "swiglu_limit", "treats 0 as no limit")
        size = config.count("index_head_dim")
        config.require(size >= 64 and size.bit_count() == 1, "index_head_dim", "needs a power of two of 64 or more")
        out.keys |= dict.fromkeys(_CLAMPS, Value("f32", [config.real("swiglu_limit")] * self.layers)) | {
            "embedding_length_out": Value("u32", config.count("hc_mult") * self.hidden),
            "hash_layer_count": Value("u32", self.hash_layers),
            "expert_shared_count": Value("u32", 1),
            "expert_gating_func": Value("u32", _SQRT_SOFTPLUS),
        }
        return out

    @classmethod
    def rebuild_attention(cls, found: GgufContents) -> Json:
        """Use the published configs' keys, which transformers reads too."""
        keys = found.keys
        scaling = rope.rebuild_rope(keys, size := keys.count("rope.dimension_count"), found.vectors)
        config = {"qk_rope_head_dim": size, "rope_theta": scaling.pop("rope_theta")}
        scaling.pop("attention_factor", None)  # llama.cpp ignores its key here
        return config | {
            "rope_scaling": scaling | {"type": "yarn"} if scaling["rope_type"] == "yarn" else None,
            "compress_ratios": keys.get("attention.compress_ratios"),
        }

    @classmethod
    def rebuild_config(cls, found: GgufContents) -> Json:
        keys = found.keys
        clamps = [keys.get(key, keys.get(_CLAMPS[0])) for key in _CLAMPS]
        limits = {limit for each in clamps for limit in (each if isinstance(each, list) else [each])}
        if len(limits) != 1:
            raise keys.wrong(_CLAMPS[0], "one limit for all the experts")
        return super().rebuild_config(found) | {
            "swiglu_limit": read_float(keys.with_values({_CLAMPS[0]: limits.pop()}), _CLAMPS[0]),
            "num_hash_layers": keys.count("hash_layer_count", least=0),
        }
