"""The plugin API, which docs/plugins.md explains. Importing it does not import torch."""

from quantkit.architectures.config import model_dtype_of as model_dtype
from quantkit.architectures.fusion import fused_modules
from quantkit.architectures.language_model import language_model
from quantkit.architectures.roles import Role, role_of
from quantkit.core.checkpoint import Activations, Checkpoint, InputScale, Json, Omission, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.encoding import ArrayBand, Band, Encoding, InputRounding, Lattice, Packing, Part, Statistics
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError, Finding, UsageError, refuse
from quantkit.core.hookspecs import hookimpl
from quantkit.core.layout import Importance, Layout, OutputFile, Transfer
from quantkit.core.stored_tensor import StoredTensor
from quantkit.core.units import Candidate, Unit, up_to_exact
from quantkit.encodings.dense import Dense, dense_weight
from quantkit.formats.base import Format, Options, Request
from quantkit.formats.compressed.config import Arguments, Group
from quantkit.formats.compressed.format import CompressedFormat, Loading
from quantkit.formats.compressed.scheme import CacheOptions, CompressedScheme
from quantkit.formats.hf.configs import quantization_config, quantization_configs, read_config
from quantkit.formats.hf.format import FolderFormat
from quantkit.formats.hf.mlx_layout import has_mlx_layout
from quantkit.formats.hf.reader import Folder
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import EXPERTS_ONLY, Selection, skip_list
from quantkit.formats.hf.writer import FolderWriter
from quantkit.formats.modelopt import ModelOptFormat
from quantkit.formats.patterns import match_patterns, parse_rules, resolve_rules
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.io.files import opened
from quantkit.io.json_files import Config, parse_config
from quantkit.io.source import Source
from quantkit.kernels.launch import run_kernel

__all__ = [
    "EXPERTS_ONLY",
    "FLOATS",
    "Activations",
    "Arguments",
    "ArrayBand",
    "Band",
    "CacheOptions",
    "Candidate",
    "Checkpoint",
    "CheckpointError",
    "CompressedFormat",
    "CompressedScheme",
    "Config",
    "Dense",
    "Encoding",
    "Finding",
    "Folder",
    "FolderFormat",
    "FolderWriter",
    "Format",
    "Group",
    "Importance",
    "InputRounding",
    "InputScale",
    "Json",
    "Lattice",
    "Layout",
    "Loading",
    "ModelOptFormat",
    "Omission",
    "Options",
    "OutputFile",
    "Packing",
    "Part",
    "Request",
    "Role",
    "Scheme",
    "Scope",
    "Selection",
    "Source",
    "StaticScale",
    "Statistics",
    "StoredTensor",
    "TensorSpec",
    "Transfer",
    "Unit",
    "UsageError",
    "Weight",
    "dense_weight",
    "fused_modules",
    "has_mlx_layout",
    "hookimpl",
    "language_model",
    "match_patterns",
    "model_dtype",
    "opened",
    "parse_config",
    "parse_rules",
    "quantization_config",
    "quantization_configs",
    "read_config",
    "refuse",
    "resolve_rules",
    "role_of",
    "run_kernel",
    "skip_list",
    "up_to_exact",
]
