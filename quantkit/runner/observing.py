"""Run a model only to observe its activations, which works for more kinds of model than scoring does."""

from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from quantkit.core.errors import CheckpointError
from quantkit.runner.builder import causal_class
from quantkit.runner.model import Runner

_AUTO_CLASSES = ("ImageTextToText", "MultimodalLM", "SpeechSeq2Seq", "Seq2SeqLM")
_SAMPLING_RATE = 16_000


class ObservingRunner(Runner):
    """Also runs audio models and encoder-decoders on text, and reward and embedding models, which have no head.

    An encoder gets the same tokens as its decoder. Whisper's encoder gets a synthetic sound like speech.
    """

    needs_head = False

    def _auto_class(self, config: PreTrainedConfig) -> Any:
        try:
            return causal_class(config)
        except CheckpointError:
            classes = (getattr(transformers, f"AutoModelFor{name}") for name in _AUTO_CLASSES)
            if found := next((each for each in classes if type(config) in each._model_mapping), None):
                return found
            raise

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        if self.model.config.model_type == "whisper":
            return {"input_features": self._spectrogram.expand(len(ids), -1, -1), "decoder_input_ids": ids}
        return {"input_ids": ids} | ({"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {})

    @cached_property
    def _spectrogram(self) -> Tensor:
        config = self.model.config
        extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)  # type: ignore[no-untyped-call]
        samples = 2 * config.max_source_positions * extractor.hop_length
        sound = _babble(samples * 2 // 3).numpy()  # recordings are padded with silence
        found = extractor(sound, sampling_rate=_SAMPLING_RATE, max_length=samples, return_tensors="pt")
        features: Tensor = found.input_features.to(self.store.device, self.dtype)
        return features


def _babble(samples: int) -> Tensor:
    """Return four syllables a second: a voice whose pitch and formant glide, with hiss between the vowels."""
    seconds = torch.arange(samples, dtype=torch.float64) / _SAMPLING_RATE
    pitch, formant = 150 + 40 * (3.1 * seconds).sin(), 1200 + 800 * (11 * seconds).sin()
    phase = 2 * torch.pi * pitch.cumsum(0) / _SAMPLING_RATE
    voice = sum((n * phase).sin() * (1 / n + (-(((n * pitch - formant) / 200) ** 2)).exp()) for n in range(1, 25))
    opening = (8 * torch.pi * seconds).sin()
    hiss = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    return (0.1 * voice * opening.relu() + 0.01 * hiss * (-opening).relu()).float()
