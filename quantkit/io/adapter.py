"""Read a PEFT adapter: its config, and what each of its tensors does to which parameter."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from math import sqrt
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import CheckpointError, refuse
from quantkit.core.names import find_wrapper, unwrapped
from quantkit.core.stored_tensor import StoredTensor
from quantkit.io.files import ADAPTER_CONFIG
from quantkit.io.json_files import parse_config, read_json

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and convert the result."
_METHODS = "LORA", "TRAINABLE_TOKENS"
# The other initializations, such as PiSSA's and LoftQ's, also change the base's weights when PEFT loads the adapter.
_PLAIN_INITIALIZATIONS = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
# These settings matter only for training, or the tensors show their effect.
_WITHOUT_EFFECT = {
    *("auto_mapping", "task_type", "inference_mode", "runtime_config", "init_weights", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "ensure_weight_tying"),
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}

A, B, EMBEDDING_A, EMBEDDING_B = "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"
MAGNITUDE, TOKENS = "lora_magnitude_vector", "trainable_tokens_delta"
WHOLE, COPY = "whole", "copy"
"""A whole parameter. `WHOLE` is loaded into the base's, and so into any that is tied to it. A `COPY` is its own."""
_UPDATE = re.compile(
    rf"(.+?)(?:\.token_adapter)?\.({A}|{B}|{EMBEDDING_A}|{EMBEDDING_B}|{MAGNITUDE}|{TOKENS})(?:\.default)?(?:\.weight)?"
)
_WRAPPED = re.compile(r"(\.token_adapter)?\.(base_layer|original_module)(?=\.)")
_NAME = re.compile(r"[\w.]+")
_COPIED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")

Changes = dict[str, dict[str, StoredTensor]]
"""The adapter's tensors, by the name of the parameter that they change, and then by their kind."""


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression that PEFT takes: {error}") from None


class _ByPattern:
    """Finds the value of the first of PEFT's patterns that matches a module.

    EVA and adapters that were pruned or extracted list every module by name. Such names are looked up, not tried in
    turn. Their dots match any character, so those whose words have the same lengths share one expression.
    """

    def __init__(self, values: Mapping[str, float] | None, default: float) -> None:
        self._values = [*(values or {}).values(), default]
        numbers: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
        for number, pattern in enumerate(values or ()):
            words = tuple(pattern.split(".")) if _NAME.fullmatch(pattern) else ()
            numbers[".".join(f"(.{{{len(word)}}})" for word in words) or pattern][words] = number
        self._numbers = [(_compile(pattern), by_words) for pattern, by_words in numbers.items()]

    def __getitem__(self, name: str) -> float:
        matches = ((match, by_words) for pattern, by_words in self._numbers if (match := pattern.match(name)))
        found = (by_words[key] for match, by_words in matches for key in ((), match.groups()[2:]) if key in by_words)
        return self._values[min(found, default=-1)]


_Pattern = Annotated[str, AfterValidator(lambda pattern: _compile(pattern) and pattern)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class AdapterConfig(BaseModel):
    """The settings that decide the merged weights, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, extra="allow")

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_version: str | None = None
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[_Pattern, PositiveInt] | None = None
    alpha_pattern: dict[_Pattern, _Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    token_indices: list[NonNegativeInt] | None = None

    def rank(self, name: str) -> int:
        return int(self._ranks[name])

    def scaling(self, name: str) -> float:
        rank = self.rank(name)
        return self._alphas[name] / (sqrt(rank) if self.use_rslora else rank)

    def takes_inputs_first(self, is_transposed: bool) -> bool:
        """Whether the PEFT that saved the adapter took a stack of experts as [experts, in, out].

        `is_transposed` is that attribute of the module in transformers. PEFT 0.17 saved no version.
        """
        version = tuple(map(int, re.findall(r"\d{1,9}", self.peft_version or "")[:3]))
        return version < (0, 19) or is_transposed != (version <= (0, 19, 0))

    def tokens(self, module: str) -> list[int]:
        """A head that is not listed follows the embedding that it is tied to."""
        listed = self.trainable_token_indices or self.token_indices or []
        if isinstance(listed, list):
            return listed
        return next((ids for key, ids in listed.items() if module.endswith(key)), next(iter(listed.values())))

    @cached_property
    def _ranks(self) -> _ByPattern:
        return _ByPattern(self.rank_pattern, self.r)

    @cached_property
    def _alphas(self) -> _ByPattern:
        return _ByPattern(self.alpha_pattern, self.lora_alpha)


def read_adapter_config(path: Path) -> AdapterConfig:
    """Refuse any method or setting whose effect on the weights is unknown."""
    config = parse_config(AdapterConfig, read_json(path), str(path))
    if config.peft_type not in _METHODS:
        fault = f"has the method {config.peft_type}, and quantkit merges only {' and '.join(_METHODS)}"
        raise adapter_refusal(path, fault, MERGE_WITH_PEFT)
    if str(config.init_lora_weights).lower() not in _PLAIN_INITIALIZATIONS:
        fault = f"has init_lora_weights {config.init_lora_weights!r}, so the adapter fits only a base that PEFT changes"
        raise adapter_refusal(path, fault, f"{MERGE_WITH_PEFT} If the base has been changed so, set that key to true.")
    extras: dict[str, Any] = config.model_extra or {}
    if unknown := [key for key, value in extras.items() if value and key not in _WITHOUT_EFFECT]:
        fault = f"sets {unknown[0]}, which quantkit cannot merge"
        raise adapter_refusal(path, fault, f"{MERGE_WITH_PEFT} If it does not affect the weights, remove that key.")
    return config


def read_changes(tensors: Mapping[str, StoredTensor], config: AdapterConfig) -> Changes:
    names = {name: name for name in tensors}
    while wrapper := find_wrapper(names.values()):
        names = {stored: unwrapped(name, wrapper) for stored, name in names.items()}
    changes: Changes = defaultdict(dict)
    for stored, name in names.items():
        if update := _UPDATE.fullmatch(name):
            parameter, kind = f"{update[1]}.weight", update[2]
            if tensors[stored].dtype not in FLOATS:
                raise adapter_refusal(stored, f"is {tensors[stored].dtype}, not a float", "Save the adapter again.")
        else:
            parameter = _COPIED.sub("", _WRAPPED.sub("", name))
            is_copy = parameter.rpartition(".")[0].endswith(tuple(config.modules_to_save or ()))
            kind = COPY if is_copy and not _WRAPPED.search(name) else WHOLE
        changes[parameter][kind] = tensors[stored]
    kinds = {kind for each in changes.values() for kind in each}
    if TOKENS not in kinds and (config.trainable_token_indices or config.token_indices):
        raise adapter_refusal(
            ADAPTER_CONFIG, "lists trainable tokens that the adapter lacks", "Save the adapter again."
        )
    return dict(changes)


def adapter_refusal(subject: object, fault: str, remedy: str) -> CheckpointError:
    return refuse("adapter", subject, fault, remedy)
