"""`quant_method: fp8`: block scales in `weight_scale_inv`, optionally UE8M0, and the older per-tensor form."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from quantkit.architectures.config import model_type
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Activations, Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.engines import FOLDER_ENGINES, SERVERS, SGLANG, TRANSFORMERS, VLLM, Scope
from quantkit.core.errors import Finding
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.scaled import CODES, FP8, SCALES, Scaled
from quantkit.formats.base import Format, Request
from quantkit.formats.hf import kv_cache, sglang
from quantkit.formats.hf.blocks import BLOCK_SIZES, BlockOptions, choose_block, has_short_block, stored_layouts
from quantkit.formats.hf.configs import quant_method, quantization_config, read_config
from quantkit.formats.hf.format import FolderFormat
from quantkit.formats.hf.reader import DeclaredScheme, read_checkpoint, scale_names
from quantkit.formats.hf.rules import check_folder, matching
from quantkit.formats.hf.rules.dialect import Dialect, Matcher, engine_findings, use_instead
from quantkit.formats.hf.scheme import ScaledScheme, Scheme
from quantkit.formats.hf.selection import Selection, in_memory_names, skip_list
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.io.json_files import Config
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR, Block

UE8M0 = "ue8m0"


class Fp8Dialect(Dialect):
    list_key = "the skip list"
    refines_expert_blocks = True
    strict_fusion = (SGLANG,)

    @cached_property
    def _has_blocks(self) -> bool:
        return self.checkpoint.format.startswith(Fp8Block.name)

    def entries(self, engine: str) -> list[str]:
        ignored, unconverted = self.config.get("ignored_layers"), self.config.get("modules_to_not_convert")
        if engine == TRANSFORMERS:
            found = ignored if unconverted is None else unconverted
            return ["lm_head"] if found is None else matching.as_list(found)  # a list replaces the default
        return matching.as_list(ignored if ignored or (engine == SGLANG and ignored is not None) else unconverted)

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
        if not self._has_blocks:
            renamed = engine == SGLANG and sglang.uses_llama_loader(self.checkpoint.config)
            return ("weight_scale", "qscale_weight", *(["weight_scale_inv"] if renamed else []))
        native_names = model_type(self.checkpoint.config).startswith("deepseek_v4")
        return ("scale", "weight_scale_inv") if native_names else ("weight_scale_inv",)

    def obstacles(self, engine: str, weight: Weight) -> Iterable[Finding]:
        assert isinstance(weight.encoding, Scaled)
        block = weight.encoding.block
        if block == CHANNEL and engine in SERVERS:
            message = f"quant_method fp8 without blocks takes one scale for {weight.module}, not one for each row."
            return engine_findings([engine], "scale-shape", weight.module, message, self.repair)
        if engine != TRANSFORMERS or not has_short_block(weight, block):
            return ()
        message = f"the block size is inferred from the shapes, so the short last block of {weight.module} is misread."
        remedy = use_instead(engine, "ct-fp8")
        return engine_findings([engine], "ragged-blocks", weight.module, message, remedy)

    def check_config(self, scope: Scope) -> Iterator[Finding]:
        config = self.config
        if not config.get("activation_scheme"):
            yield from self.rejected(scope.among(*SERVERS), "activation_scheme", "must be given")
        if self._has_blocks and not config.get("weight_block_size"):
            yield from self.rejected(scope.among(*SERVERS), "weight_block_size", "must be given for block scales")
        if config.get("activation_scheme") == "static" and config.get("weight_block_size"):
            yield from self.rejected(scope.among(*SERVERS), "activation_scheme", "must be dynamic with blocks")
        if config.get("weight_block_size") and sglang.uses_llama_loader(self.checkpoint.config):
            message = "this model's loader drops every weight_scale_inv, so it gives wrong answers with no error."
            whole = all(block.columns == BLOCK_SIZES[0] for _, block in stored_layouts(self.checkpoint))
            remedy = use_instead(SGLANG, "ct-fp8:block" if whole else "ct-fp8")
            yield from engine_findings(scope.among(SGLANG), "scale-name", "weight_scale_inv", message, remedy)
        if config.get("scale_fmt", "") is None:
            yield from self.rejected(scope.among(TRANSFORMERS), "scale_fmt", "must not be null")


class Fp8Config(Config):
    quant_method: str = "fp8"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    scale_fmt: Literal["float", "ue8m0"] | None = None

    @field_validator("fmt", "activation_scheme", "scale_fmt", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


def _block_of(source: Source) -> Block | None:
    """Return the config's block size. Without one, grids of scales show it: 128x128 by default, as in transformers."""
    if stated := read_config(source, Fp8Config).weight_block_size:
        return Block(*stated)
    tensors, grids = source.shards.tensors, set()
    for name, codes in tensors.items():
        for scale in scale_names(name.removesuffix(".weight"), codes.shape, tensors) if codes.dtype == FP8 else ():
            shape, grid = codes.shape[-2:], tensors[scale].shape[-2:]
            is_grid = len(codes.shape) == len(tensors[scale].shape) > 1 and 0 not in (*shape, *grid)
            if is_grid and any(1 < count < size for count, size in zip(grid, shape, strict=True)):
                grids.add(((shape[0], shape[1]), grid))
    ratios = sorted({(-(-rows // down), -(-columns // across)) for (rows, columns), (down, across) in grids})
    candidates = [Block(128, 128), *(Block(*each) for each in reversed(ratios))]
    fitting = (block for block in candidates if all(block.grid(shape) == grid for shape, grid in grids))
    return next(fitting, candidates[0]) if grids else None


class _Fp8Format(FolderFormat):
    engines = FOLDER_ENGINES
    has_blocks: bool

    def nearest_format(self, checkpoint: Checkpoint) -> str:
        """Return the `--to` value that preserves the checkpoint's weights, for use in remedies."""
        return checkpoint.format

    def detect(self, source: Source) -> bool:
        return quant_method(source) == "fp8" and bool(_block_of(source)) == self.has_blocks

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        dialect = Fp8Dialect(quantization_config(source), checkpoint, self.nearest_format(checkpoint))
        return check_folder(source, checkpoint, scope, dialect)


class Fp8Block(_Fp8Format):
    name = "fp8-block"
    summary = "FP8 with a scale per block, as DeepSeek ships it. ue8m0 makes the scales powers of two."
    variants = ("", UE8M0)
    options = BlockOptions
    has_blocks = True

    def open(self, source: Source) -> Checkpoint:
        config, block = read_config(source, Fp8Config), _block_of(source)
        assert block
        ue8m0 = config.scale_fmt == UE8M0
        activations = Activations(FP8, "group", group_size=block.columns, power_of_two=ue8m0)
        return read_checkpoint(source, DeclaredScheme(self.spell(UE8M0 if ue8m0 else ""), {FP8: (block,)}, activations))

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        return _BlockScheme(checkpoint, request, choose_block(checkpoint, request.options_as(BlockOptions)))


class Fp8Tensor(_Fp8Format):
    name = "fp8-tensor"
    summary = "quant_method fp8 with one scale per tensor. Engines and transformers name that scale differently."
    writable = False
    has_blocks = False

    def nearest_format(self, checkpoint: Checkpoint) -> str:
        by_row = any(block == CHANNEL for _, block in stored_layouts(checkpoint))
        return "ct-fp8:channel" if by_row else "ct-fp8:tensor"

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, Fp8Config)
        activations = Activations(FP8, "tensor", dynamic=config.activation_scheme == "dynamic")
        return read_checkpoint(source, DeclaredScheme(self.name, {FP8: (TENSOR, CHANNEL)}, activations))


class FbgemmFp8(FolderFormat):
    name = "fbgemm-fp8"
    summary = "quant_method fbgemm_fp8: FP8 with a scale per channel, as Llama 3.1 405B ships it."
    writable = False

    def detect(self, source: Source) -> bool:
        return quant_method(source) == "fbgemm_fp8"

    def open(self, source: Source) -> Checkpoint:
        activations = Activations(FP8, "token", obstacle="their scales have an upper bound")
        return read_checkpoint(source, DeclaredScheme(self.name, {FP8: (CHANNEL,)}, activations))


class _BlockScheme(ScaledScheme):
    allows_short_block = False  # transformers infers the block size from the shapes

    def __init__(self, checkpoint: Checkpoint, request: Request, block: Block) -> None:
        super().__init__(checkpoint, request)
        self.codes, self.block = FP8, block
        self.ue8m0 = request.variant == UE8M0

    def encoding(self, source: Weight) -> Encoding:
        return Scaled(FP8, self.block, "F32", self.ue8m0)

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        grid = self.block.grid(source.matrix_shape)
        return {
            CODES: TensorSpec(f"{source.module}.weight", FP8, source.shape),
            SCALES: TensorSpec(f"{source.module}.weight_scale_inv", "F32", grid),
        }

    def kv_scales(self) -> dict[str, StoredTensor]:
        return {} if kv_cache.is_per_head(self.checkpoint.kv_scales) else self.checkpoint.kv_scales

    def quantization_config(self, selection: Selection) -> Json:
        config = Fp8Config.model_validate({"weight_block_size": self.block, "scale_fmt": UE8M0 if self.ue8m0 else None})
        names = skip_list(selection)  # vLLM and SGLang prefer one key, transformers the other
        # SGLang itself drops a leading `model.`, and shares transformers' names for the modules that it renames.
        renamed = [each for name in names for each in in_memory_names(name, self.quirks, multimodal=False)]
        names += sglang.short_names([*renamed, *(name.removeprefix("model.") for name in names)], selection)
        # It has names of its own within some towers, and skips whatever has an entry among its name's components.
        names += sorted({tower for name in names if (tower := tower_of(name))} - {*names})
        return {**config.model_dump(exclude_none=True), "modules_to_not_convert": names, "ignored_layers": names}

    def warnings(self, selection: Selection) -> Iterable[str]:
        yield from super().warnings(selection)
        if self.kv_scales():
            yield "fp8-block carries KV-cache scales but cannot declare them: ask the engine for an FP8 cache."


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [Fp8Block(), Fp8Tensor(), FbgemmFp8()]
