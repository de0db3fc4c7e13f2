"""`python -m tests.support.engines.server ENGINE`: answer each line of JSON on standard input with one.

A request has a `source` and a `folder`. The answer has the `error` of the worst row and the parameter that it is in,
or the `fault` that stopped the engine. `broken` means that the fault is this harness's.
"""

from tests.support.engines.offline import go_offline

if __name__ == "__main__":
    go_offline()

import gc
import json
import os
import sys
import tempfile
import traceback
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from multiprocessing import Pipe
from pathlib import Path

import torch

from tests.support.engines import fake_gpu, parameters


class Fault(Exception):
    """The engine refused the checkpoint, or left a parameter unwritten."""


def load(engine, folder):
    """Return the model and its parameters as they were between loading and post-processing."""
    with ExitStack() as contexts, tempfile.TemporaryDirectory() as scratch:
        try:
            model, load_weights, post_process = engine.build(folder, f"file://{scratch}/ranks", contexts)
            parameters.poison(model)
            load_weights()
            loaded = parameters.snapshot(model)
            if names := parameters.unfilled(loaded):
                raise ValueError(f"never written: {', '.join(names[:3])}")
            post_process()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise Fault(f"{error!r} at {place.filename.rpartition('site-packages/')[2]}:{place.lineno}") from error
    return model, loaded


def compare(engine, folder, expected):
    model, loaded = load(engine, folder)
    config = read_config(folder).get("quantization_config", {})
    schemes = [group["weights"] for group in config.get("config_groups", {}).values()]
    schemes = schemes or [{"block_structure": config.get("weight_block_size")}]
    errors = {}
    modules = dict(model.named_modules())
    for name, weight in expected.items():
        if (module := modules.get(name.rpartition(".")[0])) is None:
            continue  # SGLang fuses Kimi Linear's projections only in an unquantized model
        halves = 2 if ".w13_" in name else 1
        shards = getattr(module, "logical_widths", None) or [weight.shape[1 % weight.ndim] // halves] * halves
        errors[name] = parameters.worst_row(parameters.decode(loaded, name, weight.shape, shards, schemes), weight)
    worst = max(errors, key=errors.get)
    return {"error": errors[worst], "where": worst}


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def in_fork(work):
    """An engine can be set up only once in a process, and takes long to import."""
    receiver, sender = Pipe(duplex=False)
    gc.freeze()  # or the child's first collection copies every page
    if not (child := os.fork()):
        try:
            sender.send(work())
        except BaseException as error:
            traceback.print_exc()
            sender.send({"fault": str(error)} if isinstance(error, Fault) else {"broken": traceback.format_exc()})
        finally:
            os._exit(0)
    sender.close()
    answer = receiver.recv()
    os.waitpid(child, 0)
    return answer


def serve(engine, answers, scratch):
    @cache
    def reference(source):
        """The parameters that the engine builds from the unquantized model."""
        engine.import_model(read_config(source)["architectures"][0])
        file = Path(scratch, "parameters.pt")
        failure = in_fork(lambda: torch.save(load(engine, source)[1], file))
        return failure, None if failure else torch.load(file)

    def answer(source, folder):
        try:
            failure, expected = reference(source)
        except KeyError as error:
            failure = f"the engine has no class {error}"
        return {"broken": f"The source: {failure}"} if failure else in_fork(lambda: compare(engine, folder, expected))

    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)


def main(name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print to standard output
    # These come first, so that they see neither a GPU nor the stubs.
    for module in ("transformers.modeling_utils", "transformers.processing_utils", "torch._dynamo", "triton"):
        import_module(module)
    fake_gpu.install()
    fake_gpu.stub_packages("torchvision cv2 numba xgrammar openai_harmony")
    engine = import_module(f"tests.support.engines.{name}_loader")
    with fake_gpu.CudaIsCpu(), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        engine.prepare()
        serve(engine, answers, scratch)


if __name__ == "__main__":
    main(sys.argv[1])
