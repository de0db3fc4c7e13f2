"""Reading config.json, which quantkit treats as plain data and never passes through a config class of transformers."""

from quantkit.core.checkpoint import Json

_MAX_DIGITS = 100


def language_settings(config: Json) -> Json:
    """Return the language model's own settings, wherever a multimodal config keeps them."""
    nested = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    return nested if isinstance(nested, dict) else config


def text_config(config: Json) -> Json:
    """Return the whole config, with the language model's settings taking precedence."""
    return config if (nested := language_settings(config)) is config else {**config, **nested}


def model_type(config: Json) -> str:
    return str(config.get("model_type") or "")


def integer(config: Json, *keys: str) -> int | None:
    """Return the value of the first of these keys that holds a positive integer in `text_config`."""
    settings = text_config(config)
    digits = (str(settings.get(key)).removesuffix(".0") for key in keys)  # hand-edited files have 576.0 and "576"
    return next((int(text) for text in digits if is_number(text) and int(text)), None)


def hidden_size(config: Json) -> int | None:
    return integer(config, "hidden_size", "d_model", "n_embd", "dim")


def is_number(text: str) -> bool:
    """Whether the text is a whole number that `int` can parse. `int` raises an error on thousands of digits."""
    return text.isdecimal() and len(text) <= _MAX_DIGITS
