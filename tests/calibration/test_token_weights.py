"""The weights of tokens in a Hessian."""

import pytest
import torch

from quantkit.calibration.layer_pass import hooking_matmuls
from quantkit.calibration.token_weights import TokenWeights
from quantkit.runner.views import Matrix
from tests.support import gguf_models, language

pytestmark = pytest.mark.slow


def test_attention_favours_the_first_token_and_the_rest_discounts_massive_ones(llama):
    hidden = torch.ones(2, 4, 8)
    hidden[1, 2] *= 100
    weights = TokenWeights()
    weights.enter_batch(hidden)
    with language.running(llama) as runner:
        stored = runner.checkpoint.weights

    def factors(module, tokens=8):
        return weights.apply(Matrix((stored[f"model.layers.0.{module}.weight"],)), torch.ones(tokens, 1))[:, 0].tolist()

    assert factors("self_attn.k_proj") == [16, 1, 1, 1, 16, 1, 1, 1]
    assert factors("self_attn.o_proj") == factors("mlp.up_proj") == pytest.approx([1, 1, 1, 1, 1, 1, 0.01, 1])
    assert factors("mlp.up_proj", 3) == [1, 1, 1]
    loud = torch.full((8, 1), 60_000, dtype=torch.float16)
    assert weights.apply(Matrix((stored["model.layers.0.self_attn.k_proj.weight"],)), loud).isfinite().all()


@pytest.mark.parametrize("name", ["mixtral", "deepseek3", "gpt-oss", "granitemoe"])
def test_an_experts_tokens_get_their_own_router_weights(name, tmp_path):
    """Each token's hidden state is filled with its router weight for the expert, so a wrong order would show."""
    torch.manual_seed(0)
    with language.running(gguf_models.generate(name, tmp_path / "in")) as runner, runner.running():
        experts, weights, ratios = runner.grouped_experts[0], TokenWeights(), []
        choices = torch.rand(50, experts.count).topk(2).indices
        routing = torch.rand(50, 1).add(0.5).expand(50, 2)
        hidden = routing[:, :1].expand(50, runner.hidden_size).contiguous()

        def check(values, operand, multiply):
            if (values == values[:, :1]).all():
                ratios.append(weights.apply(operand, torch.ones_like(values))[:, 0] / values[:, 0])
            return multiply(values)

        with weights.watching([experts]), hooking_matmuls(runner, check):
            experts.module(hidden, choices, routing)
    assert torch.cat(ratios).tolist() == pytest.approx([float(routing.square().mean().rsqrt())] * 100)
