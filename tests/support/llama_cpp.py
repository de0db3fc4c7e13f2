"""llama.cpp's programs as outside readers."""

import os
import re
import shutil
import subprocess
import tempfile

import numpy as np
import pytest


def run(program, *arguments):
    if not (path := shutil.which(program)):
        pytest.skip("llama.cpp is not on the path")
    command = [path, *map(str, arguments)]
    # llama-simple always asks for four threads, which spin at every barrier if they have fewer cores.
    one_thread = os.environ | {"OMP_THREAD_LIMIT": "1"}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=one_thread
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def log_probabilities(file, text, context, chunks):
    """Return those that it saves, [tokens, vocabulary], and the next tokens. It clips them at 16 below the largest."""
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"
    sizes = "-c", context, "-b", context, "--chunks", chunks
    with tempfile.NamedTemporaryFile() as saved:
        run("llama-perplexity", "-m", file, "-f", text, "-t", 1, *sizes, *exact, "--kl-divergence-base", saved.name)
        _, vocabulary, _ = np.fromfile(saved.name, "<i4", 3, offset=8)
        tokens = np.fromfile(saved.name, "<i4", chunks * context, offset=20).reshape(chunks, context)
        row = np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
        rows = np.fromfile(saved.name, row, offset=20 + tokens.nbytes)
    values = rows["floor"][:, None] + rows["step"][:, None] * rows["codes"][:, :vocabulary]
    return values, tokens[:, context // 2 + 1 :].ravel()


def perplexity(file, text, context, chunks):
    """From the log-probabilities, because it can exit before its logging thread has printed the result."""
    values, targets = log_probabilities(file, text, context, chunks)
    return float(np.exp(-np.mean(values[range(len(values)), targets], dtype=float)))


def embedding(file, text):
    """With the file's own pooling. llama-embedding gives the same, but can exit before it has printed it."""
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
    with tempfile.TemporaryDirectory() as folder:
        run(
            "llama-debug", "-m", file, "-p", text, "--embedding", "--save-logits", "--logits-output-dir", folder, *exact
        )
        return np.fromfile(f"{folder}/llamacpp-{file.stem}-embeddings.bin", "<f4")


def complete(file, prompt, tokens):
    return run("llama-simple", "-m", file, "-n", tokens, prompt).stdout


def chosen_types(file, mix):
    """The type that llama-quantize would give each tensor."""
    lines = re.findall(r"\] +(\S+) +- \[.*type = +(\w+),(.*)", run("llama-quantize", "--dry-run", file, mix, 1).stderr)
    return {name: (re.findall(r"\((\w+)\)", rest) or [old])[-1].upper() for name, old, rest in lines}
