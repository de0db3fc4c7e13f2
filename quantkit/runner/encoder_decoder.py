"""Run an encoder-decoder up to its output head, to observe its activations. It cannot be scored this way."""

from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from quantkit.architectures.config import model_type
from quantkit.core.checkpoint import Checkpoint
from quantkit.runner.model import Runner

_WHISPER = "whisper"
_SAMPLING_RATE = 16_000


def is_encoder_decoder(checkpoint: Checkpoint) -> bool:
    """Whether the model is Whisper or goes from text to text, the encoder-decoders for which there is an input."""
    kind = model_type(checkpoint.config)
    has_both = checkpoint.config.get("is_encoder_decoder")
    return bool(has_both) and (kind == _WHISPER or kind in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)


class EncoderDecoderRunner(Runner):
    """The decoder gets the tokens. The encoder gets them too, or in Whisper a synthetic sound like speech."""

    def _auto_class(self, config: PreTrainedConfig) -> Any:
        is_whisper = config.model_type == _WHISPER
        return transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForSeq2SeqLM

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        if self.model.config.model_type != _WHISPER:
            return {"input_ids": ids, "decoder_input_ids": ids}
        return {"input_features": self._spectrogram.expand(len(ids), -1, -1), "decoder_input_ids": ids}

    @cached_property
    def _spectrogram(self) -> Tensor:
        config = self.model.config
        extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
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
