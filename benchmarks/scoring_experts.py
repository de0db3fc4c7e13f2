"""Tokens per second of scoring a model with Qwen3-30B-A3B's shapes, beside transformers in bf16.

python benchmarks/scoring_experts.py SCRATCH --text FILE

Two layers of Gaussian weights are written, and both tools repeat them. Each repeat has its own copy on the GPU.
"""

import argparse
import copy
import dataclasses
import gc
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import transformers
from generate import write_tokenizer
from measure import describe_machine
from scoring import CONTEXT, Result

import quantkit
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.checkpoint import Checkpoint
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.memory import plan_memory
from quantkit.runner.model import Runner
from quantkit.runner.scoring import cut_windows, score
from quantkit.runner.store import opened_store
from quantkit.runner.text import read_text

STORED_LAYERS = 2
FORMATS = ("fp8-block", "bf16", "int8", "w4a16", "ct-fp8:channel", "ct-fp8:tensor")
QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=STORED_LAYERS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.embed_tokens.weight.data.normal_()  # so that tokens stay distinct, and go to different experts
    model.save_pretrained(folder)
    write_tokenizer(folder)


def repeated(folder: Path, layers: int) -> Checkpoint:
    """Give each layer its own link to the weights' file, so that the runner does not see that they are the same."""
    checkpoint = open_checkpoint(resolve(folder))
    weights, links = dict(checkpoint.weights), {}
    for name, weight in checkpoint.weights.items():
        stored = re.match(r"model\.layers\.(\d+)\.", name)
        for layer in range(int(stored[1]) + STORED_LAYERS, layers, STORED_LAYERS) if stored else ():
            parts = {key: part._replace(path=f"{part.path}.{layer}") for key, part in weight.parts.items()}
            links |= {part.path: weight.parts[key].path for key, part in parts.items()}
            renamed = f"model.layers.{layer}.{name.split('.', 3)[3]}"
            weights[renamed] = weight._replace(name=renamed, parts=parts)
    for link, target in links.items():
        if not Path(link).exists():
            Path(link).hardlink_to(target)
    return dataclasses.replace(checkpoint, weights=weights, config=checkpoint.config | {"num_hidden_layers": layers})


def with_transformers(folder: Path, layers: int, batch: int, scoring: PerplexityArgs) -> list[Result]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    stack, model.config.num_hidden_layers = model.model.layers, layers
    stack.extend([copy.deepcopy(stack[layer % STORED_LAYERS]) for layer in range(STORED_LAYERS, layers)])
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(scoring.text.content, add_special_tokens=False)
    batches = torch.tensor(tokens[: scoring.windows * CONTEXT], device="cuda").view(-1, batch, CONTEXT)
    print(f"transformers runs experts with {model.config._experts_implementation}")

    @torch.no_grad()
    def one_pass() -> Result:
        started = time.perf_counter()
        losses = [model(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches]
        return Result(torch.stack(losses).mean().exp().item(), time.perf_counter() - started)

    return [one_pass() for _ in range(4)]


def with_quantkit(folder: Path, layers: int, scoring: PerplexityArgs) -> list[Result]:
    with opened_store(scoring.device) as (_, store):
        runner = Runner(str(folder), repeated(folder, layers), store)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        windows = cut_windows(scoring.text, tokenizer, scoring.protocol, CONTEXT, scoring.windows)
        plan = plan_memory([runner], CONTEXT, scoring.max_memory)

        def one_pass() -> Result:
            started = time.perf_counter()
            return Result(
                score([runner], None, windows, plan)[0].loss.mean().exp().item(), time.perf_counter() - started
            )

        return [one_pass() for _ in range(2 if plan.streamed else 4)]


def row(label: str, tokens: int, work: Callable[..., list[Result]], *arguments: object) -> str:
    """The first pass loads the weights and compiles the kernels. The rate is the median of the others."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    first, *others = work(*arguments)
    rate, peak = tokens / median(result.seconds for result in others), torch.cuda.max_memory_allocated() / 1e9
    return f"| {label} | {rate:,.0f} | {first.seconds:.1f} | {peak:.1f} | {first.perplexity:,.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batches", type=int, nargs="+", default=[4], help="windows in a batch, for transformers")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    given = parser.parse_args()
    given.scratch.mkdir(parents=True)
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}, {describe_machine()}, transformers {transformers.__version__}")
    scoring = PerplexityArgs(read_text(given.text), "cuda", None, context=CONTEXT, windows=given.windows)
    source, tokens = given.scratch / "bf16", given.windows * CONTEXT
    write_model(source)
    print("| Tool, format | Tokens/s | First pass, s | GPU GB | Perplexity |\n|---|---|---|---|---|")
    for batch in given.batches:
        label = f"transformers, `bf16`, batches of {batch}"
        print(row(label, tokens, with_transformers, source, given.layers, batch, scoring), flush=True)
    for to in given.formats:
        if (folder := given.scratch / to.replace(":", "-")) != source:
            quantkit.convert(source, folder, to, calibrate="none")
        print(row(f"quantkit, `{to}`", tokens, with_quantkit, folder, given.layers, scoring), flush=True)
        if to == "fp8-block":
            limited = scoring._replace(max_memory=2 * 10**9)
            print(
                row(f"quantkit, `{to}`, `--max-memory 2GB`", tokens, with_quantkit, folder, given.layers, limited),
                flush=True,
            )
    shutil.rmtree(given.scratch)
