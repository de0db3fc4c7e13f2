"""The table of models against formats. `python -m tests.support.model_table` writes it into docs/models.md.

Each cell comes from planning a real conversion of transformers' default model for the type, which has a released
model's widths, cut to four layers and eight experts. The model is built on the meta device, so no weight exists.
"""

import json
import re
import textwrap
import warnings
from collections import defaultdict
from functools import cache

import torch
import transformers as hf
from transformers.core_model_loading import revert_weight_conversion

from quantkit.architectures.config import model_type
from quantkit.architectures.gguf.lookup import language_config
from quantkit.architectures.registry import built_in_families
from quantkit.architectures.towers import TOWERS
from quantkit.commands.convert.args import parse_requests
from quantkit.commands.convert.targets import parse_targets
from quantkit.core.engines import ENGINES, FOLDER_ENGINES
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats import registry
from quantkit.formats.hf.forecast import planned_source
from tests import ROOT
from tests.support import every_family

PAGE = ROOT / "docs/models.md"
FORMATS = ("ct-fp8", "fp8-block", "int8", "w4a16", "mxfp8", "mxfp4", "nvfp4")
START = "## GGUF\n"
_COUNTS = {
    every_family.EXPERT_COUNTS: 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
_AS_THEY_ARE = {"ernie4_5_vl_moe", "mamba2", "mistral4"}  # the tiny models' changes do not fit their real sizes
_LEFT_OUT = {"gemma4_assistant", "inkling_mm_model"}  # a draft model, and one that needs SciPy
_UNSET = every_family.UNSET | {"head_dim": 128, "num_key_value_heads": None, "n_routed_experts": 8}


def model_types():
    """Return every type with a GGUF architecture or a projector, and every generative mixture of experts."""
    known = {kind for record in built_in_families() if record.in_gguf for kind in record.models} | TOWERS.keys()
    kinds = sorted(every_family.CLASSES.keys() - _LEFT_OUT)
    return [
        kind for kind in kinds if kind in known or (_names_experts(kind) and every_family.has_experts(_build(kind)))
    ]


def _names_experts(kind):
    return not kind.endswith("encoder-decoder") and re.search("expert|moe", str(hf.CONFIG_MAPPING[kind]().to_dict()))


@cache
def _build(kind):
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        settings = every_family.shrunk(hf.CONFIG_MAPPING[kind]().to_dict(), 4, _COUNTS, _UNSET)
        config = every_family.config_of(kind, every_family.merged(settings, _changes(kind)))
        return getattr(hf, every_family.CLASSES[kind])(config)


def _changes(kind):
    """Return what the default config lacks to be built, or to have the experts that released models have."""
    gemma = {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 2, "moe_intermediate_size": 704}
    own = {"gemma4_text": gemma, "gemma4": {"text_config": gemma}, "diffusion_gemma": {"text_config": gemma}}
    own |= {"qwen4_exp_text": {"indexer_head_dim": 256}, "qwen4_exp": {"text_config": {"indexer_head_dim": 256}}}
    # These defaults have sizes that no released model has.
    odd = {"moe_intermediate_size": 1408}
    own |= {"deepseek_v2": odd, "deepseek_ocr2": {"text_config": odd}}
    nano = {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    own |= {"nemotron_h": nano, "nemotron_h_omni": {"text_config": nano}}
    tiny = (each for kinds, each in every_family.overrides().items() if kind in {*kinds.split()} - _AS_THEY_ARE)
    return every_family.merged(next(tiny, {}), own.get(kind, {}))


def _gguf_names(kind, config):
    records = [each for each in built_in_families() if each.in_gguf]
    own = [each for each in records if model_type(language_config(config)) in each.models]
    if kind in TOWERS:  # with multimodal RoPE, the language model has an architecture of its own
        own = [each for each in records if getattr(each, "plain", None) in own] or own
    return [each.name for each in own if kind in each.models or kind in TOWERS]


def _checkpoint(model):
    """Return the checkpoint that `save_pretrained` would write, with tensors that lie in no file."""
    state = {name: each for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys}
    saved = revert_weight_conversion(model, state)
    tensors = {name: StoredTensor("model.safetensors", 0, "BF16", tuple(each.shape)) for name, each in saved.items()}
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    return registry.find_target("bf16")[0].open(planned_source(config, tensors))


def _cell(checkpoint, to):
    [target] = parse_targets([to], (), False, {})
    [request] = parse_requests([target], (), (), None, None, None, plain_rounding=True)
    try:
        unfit = target.format.layout(checkpoint, request).unfit_engines
    except CheckpointError:
        return "refused"
    against = [ENGINES[engine][0].upper() for engine in FOLDER_ENGINES if engine in unfit]
    return f"not {' '.join(against)}" if against else "yes"


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def sections():
    """Types that share a GGUF architecture are listed together, and so are those with the same cells."""
    by_architecture, by_cells = defaultdict(list), defaultdict(list)
    for kind in model_types():
        checkpoint = _checkpoint(_build(kind))
        for name in _gguf_names(kind, checkpoint.config):
            by_architecture[name].append(kind)
        by_cells[" | ".join(_cell(checkpoint, to) for to in FORMATS)].append(kind)
    architectures = (
        f"`{name}`" + (f" ({_names(kinds)})" if kinds != [name] else "")
        for name, kinds in sorted(by_architecture.items())
    )
    gguf = f"The architectures are {', '.join(architectures)}.", f"These get a projector too: {_names(sorted(TOWERS))}."
    rows = sorted(by_cells.items(), key=lambda row: (-row[0].count("yes"), row))
    lines = [
        START,
        *(textwrap.fill(text, 150, break_on_hyphens=False) + "\n" for text in gguf),
        "## Safetensors formats\n",
        f"| `model_type` | {' | '.join(f'`{to}`' for to in FORMATS)} |",
        "|---" * (1 + len(FORMATS)) + "|",
        *(f"| {_names(kinds)} | {cells} |" for cells, kinds in rows),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(START)[0] + sections(), "utf-8")
