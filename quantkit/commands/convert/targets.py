"""Turn the repeatable `--to` and `--size` into a list of outputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from quantkit.commands.convert.size import Size
from quantkit.core.errors import UsageError
from quantkit.formats import registry
from quantkit.formats.base import Format, Options


class Target(NamedTuple):
    format: Format
    variant: str
    options: Options
    size: Size | None = None
    takes_recipe: bool = False

    @property
    def label(self) -> str:
        """What tells the output from the others in its folder, such as q4_k_m, 4.5GB or w4a16-5bpw."""
        choice = self.size.text if self.size else "recipe" * self.takes_recipe
        return "-".join(filter(None, ["" if self.format.suffix else self.format.name, self.variant, choice]))


def parse_targets(
    names: Sequence[str], sizes: Sequence[Size], has_recipe: bool, options: Mapping[str, object]
) -> list[Target]:
    """A size or a recipe applies to each format that can mix types, and an option to each format that has it.

    An option such as `gguf.types` applies to the format that it names.
    """
    if not names:
        raise UsageError("Name a format with --to.")
    if sizes and has_recipe:
        raise UsageError("--size searches for the types, and --recipe states them. Give one of the two.")
    formats = [registry.find_target(name) for name in names]
    known = {key for format, _ in formats for key in format.options.model_fields}
    known |= {f"{format.name}.{key}" for format, _ in formats for key in format.options.model_fields}

    def expand(name: str, format: Format, variant: str) -> Iterator[Target]:
        own = {key: value for key, value in options.items() if key in format.options.model_fields or key not in known}
        own |= {
            key: options[scoped] for key in format.options.model_fields if (scoped := f"{format.name}.{key}") in options
        }
        parsed, mixed = registry.parse_options(format, own), format.mixed_variant(variant if ":" in name else "")
        if mixed is None or not (sizes or has_recipe):
            yield Target(format, variant, parsed)
        elif has_recipe:
            yield Target(format, mixed, parsed, takes_recipe=True)
        else:
            yield from (Target(format, mixed, parsed, size) for size in sizes)

    targets = [target for name, found in zip(names, formats, strict=True) for target in expand(name, *found)]
    if (sizes or has_recipe) and not any(each.size or each.takes_recipe for each in targets):
        raise UsageError(
            f"{'--size' if sizes else '--recipe'} chooses each tensor's type, which {names[0]} fixes. Use --to gguf, "
            "with no mix after it, or likewise mlx, or a compressed-tensors format such as w4a16."
        )
    labels = [each.label.lower() for each in targets]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise UsageError(f"The output {twice} is asked for twice. Give each --to and --size once.")
    return targets
