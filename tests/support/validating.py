"""Checkpoints with one fault, and short forms of what `validate` says of them."""

import json

import quantkit
from tests.support import tiny

BLOCK = tiny.BLOCK_FP8
LAYER = "model.layers.0"
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "acme/code--modeling.Model"}}
"""Settings for a checkpoint whose tensors are not those of transformers' class for its model type."""


def changed(source, folder, tensors=None, **settings):
    """A copy with other tensors or settings. None removes a tensor."""
    merged = {name: tensor for name, tensor in (tiny.load(source) | (tensors or {})).items() if tensor is not None}
    return tiny.save(folder, merged, tiny.config_of(source), **settings)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def findings(source, **arguments):
    """All but two that most tiny models have: no tokenizer, and a Llama's block scales, which SGLang drops."""
    found = quantkit.validate(source, **arguments).findings
    return [each for each in found if each.code != "no-tokenizer" and each.subject != "weight_scale_inv"]


def found(source, **arguments):
    """Subjects by code."""
    subjects = {}
    for each in findings(source, **arguments):
        subjects.setdefault(each.code, []).extend([each.subject, *each.others])
    return {code: sorted(names) for code, names in subjects.items()}


def only(source, **arguments):
    [finding] = findings(source, **arguments)
    return finding


def failing(source, code=None, **arguments):
    """The engines for which it has an error, each of which must be named in its message."""
    engines = set()
    for engine in ("vllm", "sglang", "transformers"):
        for each in findings(source, engine=engine, **arguments):
            if each.severity == "error":
                assert each.code == code, each
                assert engine in each.message.lower()
                engines.add(engine)
    return " ".join(sorted(engines, reverse=True))
