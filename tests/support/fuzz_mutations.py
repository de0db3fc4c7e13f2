"""Small random changes to values, names, JSON trees and bytes. Each returns a new object."""

import re
import struct

NUMBERS = [0, 1, -1, 2, 3, 31, 255, 513, 65536, 99_999, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
REALS = [0.0, -0.5, 0.5, 1.0, 1.0000001, 1e-45, 1e-320, 2.9e38, 1e308, float("inf"), float("nan")]
TEXTS = ["", ".", "..", "/", "a", "0", "²", "٣", "9" * 5000, "\0", "\n", "\udc80", "\ud800", "{}", "re:(", "*", "▁"]
WORDS = """weight bias weight_scale weight_scale_inv input_scale k_scale v_scale kv_scale experts gate_up_proj down_proj
    lm_head lora_A mtp visual 0 7 99999999999 yarn llama3 longrope linear dynamic fp8 static tensor channel group block
    llama gpt2 full_attention </s> <|im_end|>""".split()  # noqa: SIM905


def some(rng):
    """How many changes a case gets. One most often, so that the rest of the input still leads deep."""
    return range(rng.choice([1, 1, 1, 2, 2, 3, 6]))


def number(rng, old):
    if isinstance(old, float):
        return rng.choice([*REALS, -old, old * 2])
    return rng.choice([rng.choice(NUMBERS), rng.choice([old + 1, old - 1, old * 2, old // 2, 0])])


def text(rng, old):
    parts = old.split(".")
    at = rng.randrange(len(parts))
    parts[at : at + rng.randrange(2)] = rng.choice([[], [rng.choice(TEXTS)], [rng.choice(WORDS)], [rng.choice(WORDS)]])
    return ".".join(parts)


def anything(rng):
    leaf = rng.choice(rng.choice([NUMBERS, REALS, TEXTS, WORDS, [None, True, False, 10**400, [], {}]]))
    return rng.choice([leaf, leaf, leaf, [leaf], [leaf, leaf], {rng.choice(WORDS): leaf}])


def tree(rng, old, known=()):
    """One change somewhere in a JSON value. `known` has (key, value) pairs of other files to graft in."""
    if rng.random() < 0.1 or not isinstance(old, int | float | str | list | dict):
        return anything(rng)
    if isinstance(old, str):
        return text(rng, old)
    if not isinstance(old, list | dict):
        return number(rng, old) if rng.random() < 0.7 else anything(rng)
    new, choice = old.copy(), rng.random()
    if isinstance(old, list):
        at = rng.randrange(len(old) or 1)
        new[at : at + 1] = [] if choice < 0.2 else old[at : at + 1] * 2 if choice < 0.4 else [anything(rng)]
        return [*old[:at], tree(rng, old[at], known), *old[at + 1 :]] if old and choice > 0.5 else new
    if known and choice < 0.2:
        key, value = rng.choice(known)
        new[key] = rng.choice([value, tree(rng, value)])
    elif old:
        key = rng.choice(list(old))
        if choice < 0.35:
            del new[key]
        elif choice < 0.45:
            new[text(rng, key)] = new.pop(key) if choice < 0.4 else old[key]
        else:
            new[key] = tree(rng, old[key], known)
    return new


def shape(rng, old):
    new, at = list(old), rng.randrange(len(old) + 1)
    new[at : at + rng.randrange(2)] = rng.choice([[], [1], [abs(number(rng, (*old, 1)[at]))]])
    return rng.choice([tuple(new), tuple(new), tuple(old[::-1]), (*old[:1], 0, 0)])


def raw(rng, old, fields=()):
    """A change of bytes. `fields` has the offsets at which something begins; without any, digits stand in."""
    fields = fields or [match.start() for match in re.finditer(rb"\d+", old[:20_000])] or [0]
    at = rng.choice([rng.choice(fields), rng.randrange(len(old) or 1)])
    match rng.randrange(6):
        case 0:
            return old[:at]
        case 1:
            return old[:at] + old[at + rng.randint(1, 16) :]
        case 2:
            return old[:at] + old[at : at + rng.randint(1, 200)] + old[at:]
        case 3:
            patch = bytes([(old[at : at + 1] or b"\0")[0] ^ 1 << rng.randrange(8)])
        case 4:
            patch = rng.randbytes(rng.randint(1, 4))
        case _:
            patch = struct.pack("<Q", rng.choice(NUMBERS) % 2**64)[: rng.choice([1, 2, 4, 8])]
    return old[:at] + patch + old[at + len(patch) :]
