"""The built-in text that SmoothQuant runs on when no calibration text is given. This module does not import torch."""

from importlib.resources import files

from quantkit.calibration.corpus import Corpus, Dataset

TOKENS = 256
"""Outlier channels are nearly the same for every token, so more tokens gain little."""


def built_in_corpus() -> Corpus:
    """Return model-written passages of prose, code, chat, mathematics and several languages."""
    text = files("quantkit.calibration").joinpath("smoothing.txt").read_text("utf-8")
    return Corpus([Dataset("the built-in text", list(text.split("\n---\n")))], windows=1, context=TOKENS)
