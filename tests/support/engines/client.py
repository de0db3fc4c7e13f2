"""The three loaders as the tests see them: each judges a converted folder against its source."""

import json
import os
import subprocess
from functools import lru_cache
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer

from tests import ROOT
from tests.support import oracles, tiny
from tests.support.engines.parameters import worst_row

VARIABLE = "QUANTKIT_TEST_ENGINES"
_PROMPT = "The river rises in the hills, and it reaches the sea after three hundred miles."


class Outcome(NamedTuple):
    error: float = float("inf")
    """The largest relative error in any row of any weight, against what the same loader makes of the source."""
    where: str = ""
    logits_error: float = 0.0
    fault: str = ""
    """What the loader raised, or what it left unwritten."""


class Engine:
    """One long-lived process with vLLM or SGLang."""

    def __init__(self, name, log):
        command = [os.environ[VARIABLE], "-m", "tests.support.engines.server", name]
        inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
        settings = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "XDG_CACHE_HOME": str(log.parent)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with log.open("w") as errors:
            self.process = subprocess.Popen(command, cwd=ROOT, env=inherited | settings, stderr=errors, **pipes)
        self.log = log

    def judge(self, source, folder):
        print(json.dumps({"source": str(source), "folder": str(folder)}), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline() or "null") or {"broken": self.log.read_text()[-3000:]}
        assert "broken" not in answer, answer["broken"]
        return Outcome(**answer)

    def close(self):
        self.process.communicate()


def judge_in_transformers(source, folder):
    """Call `from_pretrained` with no settings, as a user does, and run a forward pass."""
    weights, logits = _run_source(source)
    try:
        found, found_logits = _run(folder)
    except Exception as error:
        return Outcome(fault=repr(error))
    # Llama 4's experts have other names once they are quantized, so only the logits show their errors.
    errors = {name: worst_row(found[name], weight) for name, weight in weights.items() if name in found}
    worst = max(errors, key=errors.get)
    return Outcome(errors[worst], worst, ((found_logits - logits).norm() / logits.norm()).item())


def _run(folder):
    loader = oracles.auto_class(transformers.AutoConfig.from_pretrained(folder))
    # Without a GPU, transformers would look on the hub for a kernel for gpt-oss's own format.
    is_native = tiny.quantization_of(folder).get("quant_method") == "mxfp4"
    settings = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_native else {}
    model, info = loader.from_pretrained(folder, output_loading_info=True, **settings)
    unused = [key for key in info["unexpected_keys"] if not key.endswith(".input_global_scale")]
    if names := [*info["missing_keys"], *info["mismatched_keys"], *unused]:
        raise ValueError(f"missing or unexpected: {names[:3]}")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(_PROMPT).ids
    with torch.no_grad():  # the first pass decompresses the weights
        logits = model(input_ids=torch.tensor([tokens])).logits.float()
    if not torch.isfinite(logits).all():
        raise ValueError("the logits are not finite")
    return model.state_dict(), logits - logits.mean(-1, keepdim=True)


_run_source = lru_cache(maxsize=1)(_run)
