"""Repair a config that contradicts itself or the tensors, or that names a local folder."""

from contextlib import suppress
from dataclasses import replace

from quantkit.architectures.config import (
    PER_LAYER_LISTS,
    hidden_rope_parameters,
    integer,
    language_settings,
    misspelled_counts,
    with_language_settings,
)
from quantkit.architectures.embeddings import has_head, is_tied_when_loaded, with_tie
from quantkit.architectures.side_files import TOKENIZER_CONFIG, side_json
from quantkit.commands.checks.head import differing_pair
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import CheckpointError
from quantkit.io.json_files import dump_json
from quantkit.io.model_card import is_hub_id

_PATH_KEYS = "_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file"
_TIE = "tie_word_embeddings"


def write_counts_as_integers(checkpoint: Checkpoint) -> Checkpoint:
    if not (counts := misspelled_counts(checkpoint.config)):
        return checkpoint
    line = f"config.json does not write {', '.join(counts)} as a whole number. The output does."
    return _edited(checkpoint, with_language_settings(checkpoint.config, counts), line)


def fit_per_layer_lists(checkpoint: Checkpoint) -> Checkpoint:
    """Give `layer_types` and its like one entry for each layer, if all their entries are alike.

    Pruning or stacking layers changes `num_hidden_layers`, and often leaves these lists as they were.
    """
    layers = integer(checkpoint.config, "num_hidden_layers") or 0
    for key in PER_LAYER_LISTS if 0 < layers <= len(checkpoint.weights) else ():
        entries = language_settings(checkpoint.config).get(key)
        if isinstance(entries, list) and len(entries) != layers and entries and entries == entries[:1] * len(entries):
            config = with_language_settings(checkpoint.config, {key: entries[:1] * layers})
            line = f"config.json has {layers} layers but {len(entries)} {key}, all alike. The output has {layers}."
            checkpoint = _edited(checkpoint, config, line)
    return checkpoint


def keep_rope_parameters(checkpoint: Checkpoint) -> Checkpoint:
    """Copy into `rope_scaling` the keys of `rope_parameters` that it hides, such as the base frequency."""
    if not (hidden := hidden_rope_parameters(checkpoint.config)):
        return checkpoint
    scaling = language_settings(checkpoint.config)["rope_scaling"] | hidden
    config = with_language_settings(checkpoint.config, {"rope_scaling": scaling})
    line = f"rope_scaling in config.json hides {', '.join(hidden)} in rope_parameters. The output repeats that there."
    return _edited(checkpoint, config, line)


def settle_tie(checkpoint: Checkpoint) -> Checkpoint:
    """Make the config say at every level whether the head is tied, as the tensors show it.

    transformers reads the top level of a multimodal config, and the engines mostly read the language model's.
    """
    config = checkpoint.config
    if not is_tied_when_loaded(config) or config.get("is_encoder_decoder"):
        return checkpoint
    if pair := differing_pair(checkpoint):
        tied = False
        line = f"config.json ties the embeddings, but {pair[1].name} was trained apart. The output unties them."
    elif has_head(checkpoint.weights) or not _levels_disagree(config):
        return checkpoint
    else:
        tied = True
        line = f"There is no head, and only one level of config.json has {_TIE}. The output has it at both."
    return _edited(checkpoint, with_tie(config, tied), line)


def _edited(checkpoint: Checkpoint, config: Json, line: str) -> Checkpoint:
    return replace(checkpoint, config=config, warnings=[*checkpoint.warnings, line])


def _levels_disagree(config: Json) -> bool:
    """An absent key in the language model's settings is no disagreement: transformers leaves out defaults there."""
    outer, inner = config.get(_TIE), language_settings(config).get(_TIE)
    return bool(inner and not outer) or bool(outer and inner is False)


def drop_local_paths(checkpoint: Checkpoint) -> Checkpoint:
    """Older transformers saved where a model was loaded from. No loader needs that, and it may name a user."""
    changes: Json = {"config": config} if (config := _without_paths(checkpoint.config)) != checkpoint.config else {}
    with suppress(CheckpointError):  # the checks report a damaged file
        if (settings := _without_paths(stored := side_json(checkpoint, TOKENIZER_CONFIG))) != stored:
            changes["side_files"] = checkpoint.side_files | {TOKENIZER_CONFIG: dump_json(settings)}
    return replace(checkpoint, **changes) if changes else checkpoint


def _without_paths(config: Json) -> Json:
    def is_local_path(value: object) -> bool:
        return isinstance(value, str) and ("/" in value or "\\" in value) and not is_hub_id(value)

    kept = {key: value for key, value in config.items() if not (key in _PATH_KEYS and is_local_path(value))}
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}
