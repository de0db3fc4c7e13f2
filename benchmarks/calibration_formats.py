"""KL as served of calibrated safetensors formats, beside the plain conversions, llm-compressor's GPTQ and mlx-lm.

python benchmarks/calibration_formats.py MODEL SCRATCH --calibrate FILE --texts FILE... [--rows ROW...]

What SCRATCH already holds is not made again.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from calibration import CONTEXT, call, first_windows, made, make_parser
from measure import describe_machine
from quality import Baseline

import quantkit
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.evaluate import evaluate_runners
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from quantkit.runner.text import read_text

SAMPLE = "sample.txt"
ROWS = {
    # The row that it is made from, the format, and `calibrate`, where SAMPLE stands for the sample's file.
    "int8-plain": (None, "int8", "none"),
    "int8": (None, "int8", None),
    "int8-calibrated": (None, "int8", SAMPLE),
    "fp8": (None, "fp8-block", None),
    "fp8-to-ue8m0": ("fp8", "fp8-block:ue8m0", None),
    "fp8-to-ue8m0-calibrated": ("fp8", "fp8-block:ue8m0", SAMPLE),
    "fp8-to-ue8m0-auto": ("fp8", "fp8-block:ue8m0", "auto"),
    "nvfp4-calibrated": (None, "nvfp4", SAMPLE),
    "w4a16-calibrated": (None, "w4a16", SAMPLE),
    "mlx": (None, "mlx:q4", None),
    "mlx-auto": (None, "mlx:q4", "auto"),
}
PEER_ROWS = {"int8-peer": "W8A8", "nvfp4-peer": "NVFP4A16", "w4a16-peer": "W4A16"}
MLX_PEER = "mlx-peer"
PEER = """
import json, sys
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
source, text, out, scheme, like, windows, context = *sys.argv[1:6], *map(int, sys.argv[6:])
model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="float32"), AutoTokenizer.from_pretrained(source)
ids = tokenizer.encode(open(text).read())
rows = [ids[index * context : (index + 1) * context] for index in range(windows)]
data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * context] * windows})
ours = json.load(open(like + "/config.json"))["quantization_config"]  # for the same modules and group size
group = preset_name_to_scheme(scheme, ["Linear"])
group.weights.group_size = ours["config_groups"]["group_0"]["weights"].get("group_size")
recipe = [GPTQModifier(config_groups={"group_0": group}, ignore=ours["ignore"])]
if scheme == "W8A8":
    recipe.insert(0, SmoothQuantModifier(smoothing_strength=0.8))
oneshot(model=model, dataset=data, recipe=recipe, max_seq_length=context, num_calibration_samples=windows)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
"""


def make(name: str, given: argparse.Namespace) -> Path:
    folder, sample = given.scratch / name, given.scratch / SAMPLE
    made(sample, lambda: sample.write_text(first_windows(given.model, given.calibrate, given.windows)))
    if name == MLX_PEER:
        maker = partial(
            call, sys.executable, "-m", "mlx_lm", "convert", "--model", given.model, "--mlx-path", folder, "-q"
        )
    elif name in PEER_ROWS:
        like = make(name.replace("-peer", "-calibrated"), given)
        flags = given.model, sample, folder, PEER_ROWS[name], like, given.windows, CONTEXT
        maker = partial(call, given.peer_python, "-c", PEER, *flags)
    else:
        origin, to, calibrate = ROWS[name]
        flags = {"calibrate": sample, "calibration_windows": given.windows, "calibration_context": CONTEXT}
        source = make(origin, given) if origin else given.model
        maker = partial(
            quantkit.convert, source, folder, to, **flags if calibrate == SAMPLE else {"calibrate": calibrate}
        )
    return made(folder / "config.json", maker).parent


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--rows", nargs="*", default=list(ROWS), choices=[*ROWS, *PEER_ROWS, MLX_PEER])
    parser.add_argument("--peer-python", help="a Python with llmcompressor installed, for the rows that end in -peer")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    print("| Conversion | " + " | ".join(f"KL and increase, {text.stem}" for text in arguments.texts) + " |")
    with opened_store("auto") as (device, store):
        baseline = Baseline("the model", open_checkpoint(resolve(arguments.model)), store)
        for row in arguments.rows:
            runner = Runner(row, open_checkpoint(resolve(make(row, arguments))), store)
            scorings = (
                PerplexityArgs(read_text(each), "auto", None, context=CONTEXT, windows=arguments.chunks)
                for each in arguments.texts
            )
            reports = [evaluate_runners([runner], baseline, device, scoring)[0] for scoring in scorings]
            cells = (f"{each.kl:.4f} ± {each.kl_stderr:.4f}, {each.increase_percent:+.1f}%" for each in reports)
            print(f"| {row} | {' | '.join(cells)} |", flush=True)
            store.clear()
