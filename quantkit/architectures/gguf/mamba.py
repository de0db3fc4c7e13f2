"""The Mamba-2 mixer, which several families have in place of attention or beside it."""

from math import inf
from typing import NamedTuple

from quantkit.architectures.gguf.transforms import UNCHANGED, NegativeExp
from quantkit.architectures.settings import Description, Settings
from quantkit.architectures.slots import Slot
from quantkit.core.checkpoint import Json
from quantkit.io.containers.gguf import Value

MIXER_KEYS = ("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size")


class Mixer(NamedTuple):
    """A mixer's sizes, in the order of `MIXER_KEYS`."""

    kernel: int
    state: int
    groups: int
    heads: int
    inner: int

    @classmethod
    def read(cls, keys: Settings) -> "Mixer":
        return cls(*map(keys.count, MIXER_KEYS))

    @property
    def projections(self) -> tuple[int, ...]:
        """The rows that in_proj has for the gate, x, B, C and the time step."""
        return self.inner, self.inner, self.groups * self.state, self.groups * self.state, self.heads

    def slots(self, hidden: int, has_norm: bool = True) -> list[Slot]:
        channels = self.inner + 2 * self.groups * self.state
        norm = reshaped(Slot("norm.weight", "ssm_norm.weight", (self.inner,)), self.groups, self.inner // self.groups)
        return [
            Slot("in_proj.weight", "ssm_in.weight", (sum(self.projections), hidden)),
            reshaped(Slot("conv1d.weight", "ssm_conv1d.weight", (channels, 1, self.kernel)), channels, self.kernel),
            Slot("conv1d.bias", "ssm_conv1d.bias", (channels,)),
            Slot("dt_bias", "ssm_dt.bias", (self.heads,)),
            reshaped(Slot("A_log", "ssm_a", (self.heads,), NegativeExp(UNCHANGED)), self.heads, 1),
            reshaped(Slot("D", "ssm_d", (self.heads,)), self.heads, 1),
            *([norm] if has_norm else []),
            Slot("out_proj.weight", "ssm_out.weight", (hidden, self.inner)),
        ]

    def describe(self, config: Settings, out: Description) -> None:
        if self.inner % self.heads or self.heads % self.groups:
            sizes = f"Mamba heads that divide the mixer's width of {self.inner}, and groups that divide the heads,"
            raise config.wrong(next(key for key in config.values if key.endswith("n_groups")), sizes)
        out.keys |= {key: Value("u32", size) for key, size in zip(MIXER_KEYS, self, strict=True)}
        limit = config.get("mamba_dt_limit", config.get("time_step_limit", [0, inf]))
        if _clamps(limit):
            out.differences.append(f"llama.cpp does not clamp the time step to time_step_limit, {limit!s:.60}.")

    def prefixed_config(self) -> Json:
        """Return the sizes under the config keys that Granite and Falcon-H1 share."""
        sizes = self.kernel, self.state, self.groups, self.heads, self.inner // self.heads
        return dict(zip((*PREFIXED_SIZES, "mamba_d_head"), sizes, strict=True))


PREFIXED_SIZES = {"mamba_d_conv": 4, "mamba_d_state": 256, "mamba_n_groups": 1, "mamba_n_heads": 128}
"""The config keys of a mixer's first four sizes in Granite and Falcon-H1, with their defaults."""


def _clamps(limit: object) -> bool:
    """Whether `time_step_limit` is narrower than [0, infinity]. Configs spell infinity in several ways."""
    match limit:
        case [0, {"__float__": "Infinity"} | "Infinity" | "inf" | None]:
            return False
        case [0, int() | float() as high]:
            return high < 1e30
    return True


def reshaped(slot: Slot, *shape: int) -> Slot:
    """Store the slot's values, in the same order, as a tensor of another shape."""
    return slot._replace(pieces=((slot.tensor, shape),))
