"""What SGLang 1.0 and transformers 5 cannot load. `convert` warns of it, and `validate` reports it."""

from quantkit.api import Checkpoint, Weight
from quantkit_microscaling.grids import MXFP4, MXFP8, Grid

NAMES = {"sglang": "SGLang", "transformers": "transformers"}
_MLA_PAIR = (".q_a_proj", ".kv_a_proj_with_mqa")


def sglang_obstacle(grid: Grid, weight: Weight, fused: bool) -> str | None:
    if weight.module.endswith(".kv_b_proj"):
        return "SGLang unpacks it at load, and not from this format"
    if grid.two_level and fused and weight.module.endswith(_MLA_PAIR):
        return "SGLang fuses the MLA pair, and cannot join their global scales"
    return None


def refusals(grid: Grid, activations: bool, experts: bool, checkpoint: Checkpoint) -> dict[str, str]:
    """By engine, why a model in this format does not load right."""
    found = {}
    if grid == MXFP8 and (experts or not activations):
        found["sglang"] = f"mxfp8 does not load {'in experts' if experts else 'without its activations'}."
    # Llama 4's experts are linear layers there. Other models' are decoded by code that knows fewer formats.
    if experts and grid != MXFP4 and not str(checkpoint.config.get("model_type")).startswith("llama4"):
        found["transformers"] = f"{grid.name} experts fail to load, or load with wrong values."
    return found
