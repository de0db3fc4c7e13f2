"""The base class of a quantized format that is stored as a Hugging Face folder."""

from collections.abc import Iterable

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import Finding
from quantkit.core.layout import Layout
from quantkit.formats.base import Format, Request
from quantkit.formats.hf.configs import quant_method
from quantkit.formats.hf.quantized import lay_out_quantized
from quantkit.formats.hf.scheme import Scheme
from quantkit.io.source import Source


class FolderFormat(Format):
    """Safetensors files with a quantization config. Subclasses give `open`, and a `scheme` if they are `writable`."""

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        """How to write this checkpoint."""
        raise NotImplementedError(f"{self.name} is writable, so it needs a scheme")

    def detect(self, source: Source) -> bool:
        """By default, whether the config's `quant_method` is the format's name."""
        return quant_method(source) == self.name.lower()

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        from quantkit.formats.hf.rules import check_folder

        return check_folder(source, checkpoint, scope, None)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        return lay_out_quantized(self.scheme(checkpoint, request))
