"""How engines read ModelOpt's config."""

from quantkit.formats.hf.rules import matching
from quantkit.formats.hf.rules.dialect import Dialect, Matcher


class ModelOptDialect(Dialect):
    list_key = "exclude_modules"

    def entries(self, engine: str) -> list[str]:
        return matching.as_list(self.config.get("exclude_modules") or self.config.get("ignore"))

    def skips(self, engine: str) -> Matcher:
        return matching.substring_or_glob(self.entries(engine))

    def scale_names(self, engine: str) -> tuple[str, ...]:
        return ("weight_scale",)
