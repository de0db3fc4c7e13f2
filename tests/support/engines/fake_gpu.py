"""Make a CPU pass for a GPU, as far as an engine can tell while it builds a model and loads its weights."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.machinery import ModuleSpec
from types import FunctionType, SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

_MEMORY = 80 * 2**30


class MissingKernel(BaseException):
    """The engine called compiled code that has no stand-in. Not an `Exception`, so that it is never a verdict."""


class Placeholder(type):
    """Any name in a compiled package. It can be subclassed, indexed or used as a decorator, but not run on tensors."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, child := placeholder(f"{cls.__name__}.{name}"))
        return child

    def __call__(cls, *args, **kwargs):
        if any(torch.is_tensor(each) for each in [*args, *kwargs.values()]):
            raise MissingKernel(cls.__name__)
        return args[0] if [type(each) for each in args] == [FunctionType] else cls

    def __getitem__(cls, key):
        return cls

    def __get_pydantic_core_schema__(cls, source, handler):
        return {"type": "any"}


def placeholder(name):
    return Placeholder(name, (), {})


def stub_packages(names):
    """Let these packages, separated by spaces, and all their submodules be imported as placeholders."""
    prefixes = tuple(f"{name}." for name in names.split())

    def fill(module):
        contents = placeholder(module.__name__)
        vars(module).update(__getattr__=lambda name: getattr(contents, name), __version__="99.0.0")

    def find_spec(name, path, target=None):
        loader = SimpleNamespace(create_module=lambda spec: None, exec_module=fill)
        return ModuleSpec(name, loader, is_package=True) if f"{name}.".startswith(prefixes) else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class CudaIsCpu(TorchFunctionMode):
    """Creates on the CPU every tensor that is meant for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = map(_on_cpu, args)
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])
        return function(*args, **kwargs)


def _run_now(pool, function, /, *args, **kwargs):
    (done := Future()).set_result(function(*args, **kwargs))
    return done


def install():
    """Answer torch's questions about the device as an H100 would."""
    properties = SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        total_memory=_MEMORY,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 * 1024,
        L2_cache_size=50 * 2**20,
    )
    answers = {
        "device_count": 1,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "current_stream": MagicMock(),
        "is_current_stream_capturing": False,
        **dict.fromkeys(["current_device", "current_device_index", "memory_allocated", "max_memory_allocated"], 0),
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, returning(answer))
        setattr(torch.accelerator, name, returning(answer))
    torch.cuda.Stream, torch.cuda.Event, torch.version.cuda = placeholder("Stream"), placeholder("Event"), "13.0"
    ThreadPoolExecutor.submit = _run_now  # `CudaIsCpu` holds only in the thread that entered it


def returning(value):
    return lambda *args, **kwargs: value


def quantize_to_fp8(values, codes, scale, static=False):
    """Stands in for the kernel that quantizes a tensor with one scale, which loaders use to merge scales."""
    if not static:
        scale.copy_(values.float().abs().max() / 448)
    codes.copy_((values.float() / scale).clamp(-448, 448))


def repack_for_marlin(b_q_weight, *args, size_k=None, **kwargs):
    """Gives the shape of Marlin's tiles, but not their order. Values are compared before this step."""
    inputs = size_k or next(each for each in args if isinstance(each, int))
    return b_q_weight.flatten(-2).unflatten(-1, (inputs // 16, -1)).clone()
