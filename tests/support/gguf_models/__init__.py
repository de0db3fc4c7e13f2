"""A tiny model for each GGUF architecture and rope scaling, and GGUF files as the `gguf` package sees them.

The modules of this folder hold the table. Their `MODELS` give each model's type and settings by its name. Their
`REFUSED` list changes to a model's config.json that llama.cpp could not follow, with words from the refusal. Their
`PUBLISHED` turn what transformers saves for a model type into the publisher's tensors, where those differ.
"""

from copy import deepcopy
from importlib import import_module
from pkgutil import iter_modules

import gguf
import torch
import transformers as hf
from safetensors.torch import load, save_file

from quantkit.formats.base import Request
from quantkit.formats.gguf.mixes import GgufOptions
from quantkit.formats.gguf.writing import lay_out
from quantkit.formats.registry import open_checkpoint
from quantkit.io.containers.gguf import read_header
from quantkit.io.source import resolve
from tests.support import language, oracles
from tests.support.gguf_models.sizes import BASE

_TABLES = [import_module(each.name) for each in iter_modules(__path__, f"{__name__}.")]
MODELS = {name: model for table in _TABLES for name, model in getattr(table, "MODELS", {}).items()}
REFUSED = [case for table in _TABLES for case in getattr(table, "REFUSED", ())]
PUBLISHED = {kind: change for table in _TABLES for kind, change in getattr(table, "PUBLISHED", {}).items()}


def config_of(name, **changes):
    """A setting of `...` leaves out one of `BASE`."""
    kind, settings = MODELS[name]
    settings = {key: value for key, value in (BASE | settings | changes).items() if value is not ...}
    return hf.AutoConfig.for_model(kind, **deepcopy(settings))


def generate(name, folder, config=None, **changes):
    """Weights so large that attention is sharp, and a wrong order or rope setting moves the perplexity."""
    config = config or config_of(name, **changes)
    model = oracles.auto_class(config).from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 0:  # a constant, such as the bounds of an activation
            continue
        if "norm" in key or "ln_" in key:
            tensor += 0.2 * noise.sign() * (0.1 + noise.abs())
        else:
            tensor.copy_(noise * (0.3 if tensor.ndim == 1 else 1.6 / tensor.shape[-1] ** 0.5))
    model.bfloat16().save_pretrained(folder)
    if change := PUBLISHED.get(config.model_type):
        file = folder / "model.safetensors"
        save_file(change(load(file.read_bytes())), file, {"format": "pt"})
    language.tokenizer(eos_token="<|im_end|>", merges=[("Ġ", "t")]).save_pretrained(folder)
    return folder


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_of(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}


def planned_types(source, mix, tmp_path):
    """Return the planned tensor types, writing only the header."""
    [file] = lay_out(open_checkpoint(resolve(source)), Request(mix, GgufOptions(), (), None)).files
    with (tmp_path / "planned.gguf").open("wb") as handle:
        handle.write(file.head)
        handle.truncate(file.size)
    return {name: tensor.type for name, tensor in read_header(tmp_path / "planned.gguf").tensors.items()}


def rewritten(file, out, keep=lambda key: not key.startswith("quantkit."), tensors=None, **changes):
    """A copy by the `gguf` package. Without our own keys, it stands for a file that another tool made."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(out, changes.pop("architecture", reader.fields["general.architecture"].contents()))
    for key, field in reader.fields.items():
        if keep(key) and not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changes.pop(key, field.contents()), *field.types)
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in filter(lambda tensor: keep(tensor.name), reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, data in (tensors or {}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
