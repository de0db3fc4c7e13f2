"""How engines read `quant_method: fp8`."""

from collections.abc import Iterable, Iterator

from quantkit.architectures.config import model_type
from quantkit.core.checkpoint import Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, VLLM, Scope
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import Scaled
from quantkit.formats.hf.rules import matching
from quantkit.formats.hf.rules.dialect import Dialect, Matcher, concerning
from quantkit.formats.hf.unsupported import has_short_block
from quantkit.kernels.operand import CHANNEL

_ENGINES_KEY, _TRANSFORMERS_KEY = "ignored_layers", "modules_to_not_convert"


class Fp8Dialect(Dialect):
    list_key = "the skip list"
    refines_expert_blocks = True
    strict_fusion = (SGLANG,)

    def entries(self, engine: str) -> list[str]:
        first, second = self.config.get(_ENGINES_KEY), self.config.get(_TRANSFORMERS_KEY)
        if engine == TRANSFORMERS:
            found = first if second is None else second
            return ["lm_head"] if found is None else matching.as_list(found)  # a list replaces the default
        return matching.as_list(first if first or (engine == SGLANG and first is not None) else second)

    def skips(self, engine: str) -> Matcher:
        entries = self.entries(engine)
        if engine == VLLM:
            return matching.exact(entries)
        if engine == SGLANG:
            return matching.dotted([*entries, *(entry.removeprefix("model.") for entry in entries)])
        return matching.any_of(matching.suffix(entries), matching.bare_regex(entries))

    def scale_names(self, engine: str) -> tuple[str, ...]:
        if engine == TRANSFORMERS:
            return "weight_scale_inv", "scale"
        if not self.config.get("weight_block_size"):
            return "weight_scale", "qscale_weight"
        native_names = model_type(self.checkpoint.config).startswith("deepseek_v4")
        return ("scale", "weight_scale_inv") if native_names else ("weight_scale_inv",)

    def obstacles(self, engine: str, weight: Weight) -> Iterable[Finding]:
        assert isinstance(weight.encoding, Scaled)
        block = weight.encoding.block
        if block == CHANNEL and engine in SERVERS:
            message = f"quant_method fp8 without blocks takes one scale for {weight.module}, not one for each row."
            return concerning([engine], "scale-shape", weight.module, message, self.repair)
        if engine != TRANSFORMERS or not has_short_block(weight, block):
            return ()
        message = f"the block size is inferred from the shapes, so the short last block of {weight.module} is misread."
        remedy = f"Convert with --skip {weight.module.rpartition('.')[2]}, or to ct-fp8:block."
        return concerning([engine], "ragged-blocks", weight.module, message, remedy)

    def check_config(self, scope: Scope) -> Iterator[Finding]:
        config = self.config
        static_blocks = config.get("activation_scheme") == "static" and config.get("weight_block_size")
        for engines, key, wrong, message in (
            (SERVERS, "activation_scheme", not config.get("activation_scheme"), "activation_scheme must be given."),
            (SERVERS, "activation_scheme", static_blocks, "activation_scheme must be dynamic with blocks."),
            ((TRANSFORMERS,), "scale_fmt", config.get("scale_fmt", "") is None, "scale_fmt must not be null."),
        ):
            if wrong:
                yield from concerning(scope.among(*engines), "config-rejected", key, message, self.repair)
