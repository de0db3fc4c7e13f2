"""Converting RoPE settings between transformers' `rope_parameters` and llama.cpp's keys and tensors."""

from collections.abc import Collection, Mapping, Sequence
from math import isclose, log, pi, sqrt

from quantkit.architectures.settings import Description, Settings
from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.io.containers.gguf import Value

DIVISORS = "rope_freqs.weight"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
TENSORS = (DIVISORS, *_FACTORS.values())
_ORIGINAL = "original_max_position_embeddings"
_YARN_BETAS = {"beta_fast": 32, "beta_slow": 1}


def rope_parameters(config: Settings) -> Settings:
    """Merge `rope_parameters` with the older `rope_scaling` and the top-level RoPE keys."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    shared = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    merged = {**shared, **{name: value for name, value in config.section(key).values.items() if value is not None}}
    merged[_ORIGINAL] = config.get(_ORIGINAL) or merged.get(_ORIGINAL) or config.get("max_position_embeddings")
    return Settings({**merged, "rope_type": merged.get("rope_type") or merged.get("type") or "default"}, config.origin)


def describe_rope(
    rope: Settings, size: int, context: int, kinds: Collection[str], out: Description, reads_betas: bool = False
) -> None:
    """Add RoPE's keys and tensors. `size` is the rotary dimension, and `kinds` lists the scalings that are allowed.

    `reads_betas` says whether llama.cpp takes YaRN's beta_fast and beta_slow from the file.
    """
    limits.GGUF_ROTARY.check(size, rope.origin)
    kind, theta = rope.get("rope_type"), rope.real("rope_theta")
    out.keys |= {"rope.dimension_count": Value("u32", size), "rope.freq_base": Value("f32", theta)}
    if kind == "dynamic":
        out.warnings.append(f"llama.cpp has no dynamic rope scaling, so results differ beyond {context:,} tokens.")
    elif kind != "default":
        rope.require(isinstance(kind, str) and kind in kinds, "rope_type", f"has only {', '.join(kinds)} scaling")
    if kind == "llama3":  # write no scaling key: llama.cpp would apply its factor on top of the divisors
        bounds = (rope.real(key) for key in ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL))
        out.vectors[DIVISORS] = _llama3_divisors(theta, size, *bounds)
    if kind in ("linear", "yarn", "longrope"):
        out.keys["rope.scaling.type"] = Value("string", kind)
    if kind in ("yarn", "longrope"):
        out.keys["rope.scaling.original_context_length"] = Value("u32", rope.count(_ORIGINAL, least=2))
    if kind in ("linear", "yarn"):
        factor = rope.real("factor", context / rope.count(_ORIGINAL) if kind == "yarn" else None)
        rope.require(factor >= 1, "factor", "only extends the context")
        out.keys["rope.scaling.factor"] = Value("f32", factor)
        if kind == "yarn":
            _describe_yarn(rope, factor, reads_betas, out)
    if kind == "longrope":
        _describe_longrope(rope, size, context, out)


def _describe_yarn(rope: Settings, factor: float, reads_betas: bool, out: Description) -> None:
    rope.require(rope.get("truncate", True), "truncate", "always rounds the bounds of YaRN's ramp")
    for key, usual in _YARN_BETAS.items():
        if (beta := rope.real(key, 0) or usual) != usual:
            out.keys[f"rope.scaling.yarn_{key}"] = Value("f32", beta)
            if not reads_betas:
                out.differences.append(
                    f"This model's YaRN has a {key} of {beta:g}, and llama.cpp uses {usual} unless it is run with "
                    f"--yarn-{key.replace('_', '-')} {beta:g}."
                )
    wanted = default_mscale = _yarn_mscale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = _yarn_mscale(factor, rope.real("mscale")) / _yarn_mscale(factor, rope.real("mscale_all_dim"))
    if not isclose(wanted := rope.real("attention_factor", wanted), default_mscale):
        # llama.cpp multiplies this key by the default.
        out.keys["rope.scaling.attn_factor"] = Value("f32", wanted / default_mscale)


def _yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * log(factor)


def _describe_longrope(rope: Settings, size: int, context: int, out: Description) -> None:
    original = rope.count(_ORIGINAL, least=2)
    for key, name in _FACTORS.items():
        factors = rope.get(key)
        numbers = isinstance(factors, list) and all(type(each) in (int, float) and abs(each) < 3e38 for each in factors)
        if not numbers or len(factors) != size // 2:
            raise rope.wrong(key, f"a list of {size // 2} numbers")
        out.vectors[name] = factors
    extension = max(rope.real("factor", context / original), 1.0)
    attn_factor = rope.real("attention_factor", sqrt(1 + log(extension) / log(original)))
    out.keys["rope.scaling.attn_factor"] = Value("f32", attn_factor)
    out.warnings.append(
        f"llama.cpp uses the long rope factors whenever its context is set above {original:,} tokens. "
        "transformers uses them only once the text is that long."
    )


def _wavelengths(theta: float, size: int) -> list[float]:
    return [2 * pi * theta ** (2 * pair / size) for pair in range(size // 2)]


def _llama3_divisors(theta: float, size: int, factor: float, low: float, high: float, original: float) -> list[float]:
    if not (theta and factor):
        fault = "has llama3 rope scaling with a rope_theta or factor of 0"
        raise refuse("invalid-config", "config.json", fault, "Fix it.")
    turns = (original / length for length in _wavelengths(theta, size))
    blends = (float(each > low) if high == low else min(max((each - low) / (high - low), 0), 1) for each in turns)
    return [1 / ((1 - blend) / factor + blend) for blend in blends]


def rebuild_rope(keys: Settings, size: int, vectors: Mapping[str, Sequence[float]]) -> Json:
    """Rebuild `rope_parameters` from a GGUF file's RoPE tensors and its keys, without the architecture's prefix."""
    limits.GGUF_ROTARY.check(size, keys.origin)
    rope: Json = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0)) or 1.0
    attn_factor = keys.real("rope.scaling.attn_factor", 1.0)
    original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    if DIVISORS in vectors:
        return rope | _fit_llama3(rope["rope_theta"], size, vectors[DIVISORS], keys.origin)
    if all(name in vectors for name in _FACTORS.values()):
        factors = {key: list(vectors[name]) for key, name in _FACTORS.items()}
        return rope | {"rope_type": "longrope", _ORIGINAL: original, "attention_factor": attn_factor, **factors}
    if kind == "yarn":
        extra = {"attention_factor": attn_factor * _yarn_mscale(factor)} if attn_factor != 1 else {}
        extra |= {key: beta for key in _YARN_BETAS if (beta := keys.real(f"rope.scaling.yarn_{key}", 0))}
        return rope | {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, **extra}
    if kind not in ("none", "linear"):
        raise keys.wrong("rope.scaling.type", "none, linear, yarn, or longrope with its two tensors,")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def legacy_rope_keys(parameters: Json) -> Json:
    """Return the same settings under the keys of transformers 4, which silently ignores `rope_parameters`."""
    older: Json = {}
    if parameters.get("full_attention", {}).get("rope_type") == "proportional":
        return older  # transformers 4 has no such model, and transformers 5 would misread `rope_scaling`
    if "sliding_attention" in parameters:
        older["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"]
    shared = ("rope_theta", "partial_rotary_factor")
    older |= {key: parameters[key] for key in shared if key in parameters}
    if (kind := parameters.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {"type": kind} | {key: value for key, value in parameters.items() if key not in shared}
    return older


def _fit_llama3(theta: float, size: int, divisors: Sequence[float], origin: str) -> Json:
    """Recover the parameters of llama3 scaling from its frequency divisors.

    Only the ratios of low_freq_factor, high_freq_factor and the original context matter. With the first set to 1, two
    frequencies in the interpolated range determine the other two.
    """
    factor = max(divisors, default=0)
    guesses = [(4.0, 8192), (1.0, 8192)]  # Llama 3, and Llama 4 Scout, which has a step and no blend
    if theta and factor > 1 and min(divisors) > 0:
        pairs = zip(_wavelengths(theta, size), divisors, strict=False)
        points = [(1 / length, (factor / each - 1) / (factor - 1)) for length, each in pairs]
        blended = [point for point in points if 1e-4 < point[1] < 1 - 1e-4]
        if len(blended) > 1 and blended[0][0] != blended[-1][0]:
            (x0, s0), (x1, s1) = blended[0], blended[-1]
            slope = (s0 - s1) / (x0 - x1)
            if (width := slope * x0 - s0) > 0:
                guesses.append((round(1 + 1 / width, 3), round(slope / width)))
    for high, original in guesses if theta and factor > 0 else ():
        made = _llama3_divisors(theta, size, factor, 1.0, high, original)
        close = (isclose(*pair, rel_tol=1e-3) for pair in zip(made, divisors, strict=True))
        if len(made) == len(divisors) and all(close):
            bounds = {"low_freq_factor": 1.0, "high_freq_factor": high, _ORIGINAL: original}
            return {"rope_type": "llama3", "factor": factor, **bounds}
    fault = f"in {origin} follows no rope scaling that transformers has"
    raise refuse("invalid-config", DIVISORS, fault, "Convert from the original model.")
