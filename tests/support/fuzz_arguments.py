"""Damaged inputs beside a sound model: what `convert`'s flags take, and what an interrupted run leaves."""

import json
import shutil
from functools import partial

import quantkit
from quantkit.calibration.corpus import read_corpus
from quantkit.calibration.records import plain_text
from quantkit.commands.convert.release import JOURNAL
from quantkit.executor.output.journal import Journal
from tests.support import fuzz_mutations as mutate
from tests.support.fuzz_targets import Case, planning

RELEASE = ["gguf:q8_0", "bf16"]
CALL = {"type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
CHAT = [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, {"role": "assistant", "tool_calls": [CALL]}]
RECORDS = [
    "Text",
    {"text": "Text"},
    {"messages": CHAT, "tools": '[{"name": "look"}]'},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
    {"instruction": "Q", "input": "I", "output": "A", "history": [["Q", "A"]]},
    {"prompt": "Q", "completion": "A"},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
]
SIZES = ["5bpw", "9.5 BPW", "1MB", "0.5GiB", "1500 kB", "2000000"]
PATTERNS = ["q_proj", "layers.*.self_attn", "layers.[01].*.?_proj", r"re:layers\.[01]\.(self_attn|mlp){1,2}", "lm_head"]
PIECES = [*"[]()*?!^-,=:{}\\|.e", "(" * 500, "9" * 400, "0" * 400, "(?i)", "(?P<", "z-a", "bpw", "re:", *mutate.TEXTS]


def _damaged_json(rng, values, known=()):
    """One of the values is changed, or else the bytes. Each value is a line."""
    values, damages = list(values), 0
    for _ in mutate.some(rng):
        if rng.random() < 0.8:
            at = rng.randrange(len(values))
            values[at] = mutate.tree(rng, values[at], known)
        else:
            damages += 1
    content = "\n".join(map(json.dumps, values)).encode()
    for _ in range(damages):
        content = mutate.raw(rng, content)
    return content


def recipe(sound):
    source = sound / "safetensors" / "mixtral"
    types = {to: quantkit.convert(source, sound / "out", to, dry_run=True).types for to in ("gguf:q4_k_m", "ct-fp8")}
    known = [(name, type) for each in types.values() for name in each for type in ("q2_k", "iq1_s", "bf16", "f32")]

    def make(folder, rng):
        to = rng.choice(list(types))
        (folder / "recipe.json").write_bytes(_damaged_json(rng, [{"format": to, "types": types[to]}], known))
        return planning(folder, source, to.partition(":")[0], recipe=folder / "recipe.json")

    return make


def _read_as_text(file):
    corpus = read_corpus(file, None, None, "--")
    return corpus.provenance(), "".join(map(plain_text, corpus.datasets[0].documents)).encode()


def records(sound):
    known = [pair for each in [*RECORDS[1:], *CHAT] for pair in each.items()]

    def make(folder, rng):
        some, file = rng.sample(RECORDS, 2), folder / rng.choice(["a.jsonl", "a.json", "a.txt"])
        file.write_bytes(_damaged_json(rng, rng.choice([some, [some]]), known))
        return Case(folder, file, partial(_read_as_text, file))

    return make


def _mistyped(rng, text):
    for _ in mutate.some(rng):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", rng.choice(PIECES), rng.choice(PIECES)]) + text[at + rng.randrange(2) :]
    return text


def flags(sound):
    """Sizes and patterns."""

    def make(folder, rng):
        size, pattern = _mistyped(rng, rng.choice(SIZES)), _mistyped(rng, rng.choice(PATTERNS))
        size = size if rng.random() < 0.8 else rng.choice([*mutate.NUMBERS, *mutate.REALS, 10**400])
        rules = rng.choice([f"{pattern}=bf16", _mistyped(rng, "q_proj=bf16,layers.1:bf16")])
        choices = {"size": size, "max_memory": size, "max_shard_size": size, "skip": [pattern], "include": [pattern]}
        key, value = rng.choice([*choices.items(), ("options", {"types": rules})])
        return planning(folder, sound / "safetensors" / "mixtral", rng.choice(["gguf", "ct-fp8"]), **{key: value})

    return make


def release(sound):
    """The list of finished outputs. A record with a valid checksum stands for one that other code wrote."""
    content, entries = (sound / "release" / JOURNAL).read_bytes(), Journal(sound / "release" / JOURNAL).read()

    def make(folder, rng):
        shutil.copytree(sound / "release", folder, dirs_exist_ok=True)
        if rng.random() < 0.3:
            (folder / JOURNAL).write_bytes(mutate.raw(rng, content))
        else:
            Journal(folder / JOURNAL).append(entries[0], mutate.tree(rng, entries[1]))
        source = sound / "safetensors" / "mixtral"
        return Case(folder, source, partial(quantkit.convert, source, folder, RELEASE, device="cpu"))

    return make


def snapshot(sound):
    """Calibration's saved hidden states, which must be read as they were written or not at all."""
    import torch

    from quantkit.calibration.snapshots import read_snapshot, write_snapshot

    hidden = torch.arange(512.0)
    write_snapshot(sound / "snapshot", {"layers": 1, "hidden": [hidden]})
    content = (sound / "snapshot").read_bytes()

    def check(file):
        saved = read_snapshot(file, torch.device("cpu"))
        assert (saved is not None) == (file.read_bytes() == content)
        assert saved is None or (saved["layers"] == 1 and saved["hidden"][0].equal(hidden))

    def make(folder, rng):
        (folder / "snapshot").write_bytes(mutate.raw(rng, content) if rng.random() < 0.95 else content)
        return Case(folder, folder, partial(check, folder / "snapshot"))

    return make


TARGETS = {each.__name__: each for each in (recipe, records, flags, release, snapshot)}
