"""The result of comparing a checkpoint with transformers' model, as plain data.

A tensor has a *stored* name in the checkpoint. transformers renames, stacks and splits some tensors as it loads them,
so its parameters and modules have *in-memory* names.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from quantkit.core.stored_tensor import Shape

Shapes = dict[str, Shape]
TOWER = "vision or audio tower"


class ShapeMismatch(NamedTuple):
    """A stored tensor, or the first of several that are merged, that gives its parameter the wrong shape."""

    name: str
    found: Shape | None
    """None if the tensors cannot be merged at all."""
    wanted: Shape


@dataclass
class Comparison:
    class_name: str
    rejection: str | None = None
    """Why transformers cannot build a model from the config. If this is set, nothing was compared."""
    missing: list[str] = field(default_factory=list)
    """The parameters that would be initialized at random. A module that is missing whole stands for its parameters."""
    mismatched: list[ShapeMismatch] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    """Stored tensors that show the config to be wrong, such as a bias or a layer that it does not call for."""
    foreign: list[str] = field(default_factory=list)
    """The other stored tensors that the model has no place for, such as another task's head."""
    linears: dict[str, list[str]] = field(default_factory=dict)
    """Every `nn.Linear` by its in-memory name, with the stored tensors that fill its weight: none if it is tied."""
    unquantizable: dict[str, str] = field(default_factory=dict)
    """The stored matrices whose scales transformers would not apply, each with the reason."""
    split_at_load: list[str] = field(default_factory=list)
    """The stored weights that transformers splits into several, which it cannot do in a quantized model."""
    shortened: dict[str, str] = field(default_factory=dict)
    """New names for stored tensors that are found only once a stray prefix is removed."""
    saved_names: dict[str, list[str]] = field(default_factory=dict)
    """For a checkpoint under in-memory names, the names that `save_pretrained` gives each tensor.

    A stack of experts has one name for each of its projections, with `*` for the expert's number. The list is empty
    for a tensor that is saved in a form that cannot be had by slicing it.
    """
