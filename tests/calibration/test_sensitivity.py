"""The costs that `--size` measures, and the knapsack that chooses among them."""

import itertools
import random
import re
from types import SimpleNamespace

import pytest
import torch

import quantkit
from quantkit.calibration import knapsack, sensitivity
from quantkit.commands.convert.args import parse_requests
from quantkit.commands.convert.targets import parse_targets
from quantkit.commands.transform import open_repaired
from quantkit.core.units import Candidate, Unit
from quantkit.runner.gradients import GradientRunner
from quantkit.runner.store import opened_store
from tests.support import calibrating, gguf_models, language, oracles

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def costs_of(source, windows, device="cpu"):
    checkpoint, [target] = open_repaired(source, None, None), parse_targets(["gguf"], (), True, {})
    units = target.format.units(checkpoint, *parse_requests([target], (), (), None, None, None, False))
    costs = sensitivity.measure_costs(checkpoint, units, windows, device, None)
    return {unit.names[0]: each for unit, each in zip(units, costs, strict=True)}


class WeightGradients:
    def __init__(self):
        self.sums = {}

    def add(self, operand, gradient):
        name = operand.weights[0].name
        self.sums[name] = self.sums.get(name, 0) + (gradient.T if operand.is_transposed else gradient)

    def matmul(self, operand, values, inputs, gradient):
        self.add(operand, gradient.T @ inputs)

    def lookup(self, operand, ids, rows, gradient):
        self.add(operand, torch.zeros(operand.shape).index_add(0, ids, gradient))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gemma4", "deepseek"])
def test_the_gradients_are_those_of_transformers(name, tmp_path, monkeypatch):
    source = oracles.generate(name, tmp_path / "in", lively=True)
    ids = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0))
    at_logits = torch.randn(80, 320, generator=torch.Generator().manual_seed(1))
    monkeypatch.setattr(GradientRunner, "_loss_gradient", lambda *_: at_logits)
    with calibrating.in_float32(), opened_store("cpu") as (_, store):
        GradientRunner(name, open_repaired(source, None, None), store, found := WeightGradients()).backpropagate(
            ids, None
        )
    model = oracles.load(source, dtype=torch.float32)
    model(input_ids=ids, use_cache=False).logits.flatten(0, 1).backward(at_logits)
    expected = {key: each.grad for key, each in model.named_parameters() if each.ndim == 2 and each.grad is not None}
    assert len(expected) >= 10
    for key, gradient in expected.items():
        if ".mlp.gate." not in key:  # a router multiplies by a float32 copy of its weight
            assert (found.sums[key] - gradient).norm() < 1e-3 * gradient.norm(), key


@pytest.mark.parametrize("device", DEVICES)
def test_a_cost_predicts_the_kl_of_quantizing_that_tensor_alone(trained, tmp_path, monkeypatch, device):
    monkeypatch.setattr(sensitivity, "_unexplained_shares", lambda inputs: 1 - sensitivity._LEAST_SHARE)  # no GPTQ
    text = calibrating.write_text(tmp_path)
    costs = costs_of(trained, calibrating.windows_of(text), device)
    for name in ("token_embd", "blk.0.attn_q", "blk.1.ffn_down", "output"):
        for type in ("q3_k", "q5_k"):
            out = tmp_path / f"{name}-{type}.gguf"
            quantkit.convert(trained, out, "gguf:f32", options={"types": f"{name}={type}"})
            kl = quantkit.perplexity(out, baseline=trained, text=text, context=128, device="cpu").kl
            assert 0.4 < costs[f"{name}.weight"][type] / kl < 2.5, (name, type)
    assert all(each["bf16"] == 0 < each["q8_0"] < each["q5_k"] < each["q2_k"] for each in costs.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_every_architecture_is_measured(name, tmp_path):
    source = gguf_models.generate(name, tmp_path / "in")
    costs = costs_of(source, torch.tensor(language.tokenizer().encode(language.TRAINING_TEXT[:200])[:128]).view(2, 64))
    # An indexer only picks keys. DeepSeek V4's compressors need longer windows, and its attn_output_a is no Linear.
    assert [
        name for name, each in costs.items() if not each and not re.search("indexer|compressor|attn_output_a", name)
    ] == []


def random_problem(count, seed, largest=30):
    rng, units, costs = random.Random(seed), [], []
    for number in range(count):
        weights, sensitivity = rng.choice([1, 1, 4, largest]) * rng.randint(900, 1100), rng.lognormvariate(0, 1.5)
        bits = {"a": 3, "b": 4, "c": 6, "d": 16}
        units.append(Unit((str(number),), (), {type: Candidate(None, weights * bits[type]) for type in bits}))
        costs.append({type: weights * sensitivity * 4.0 ** -bits[type] * rng.uniform(0.7, 1.4) for type in bits})
    return units, costs


def total(costs, types):
    return sum(each[type] for each, type in zip(costs, types, strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_finds_the_best_choice(seed):
    units, costs = random_problem(5, seed)
    choices = [(total(costs, each), knapsack.bytes_of(units, each)) for each in itertools.product("abcd", repeat=5)]
    for budget in sorted(nbytes for _, nbytes in choices)[::93]:
        types = knapsack.best_types(units, costs, budget)
        assert knapsack.bytes_of(units, types) <= budget
        assert total(costs, types) == pytest.approx(min(cost for cost, nbytes in choices if nbytes <= budget))


@pytest.mark.parametrize(("count", "largest"), [(300, 30), (300, 3000), pytest.param(5000, 30, marks=pytest.mark.slow)])
def test_the_knapsack_stays_near_the_lower_bound_with_many_units(count, largest):
    units, costs = random_problem(count, 0, largest)
    if largest > 30:  # a layer's experts are far larger than its other matrices, but no more important
        costs = [
            {type: cost / unit.candidates["a"].nbytes * 3e4 for type, cost in each.items()}
            for unit, each in zip(units, costs, strict=True)
        ]
    price = (
        1e-3 * (30 / largest) ** 2
    )  # the choice that minimizes cost + price × bytes is the best one for its own bytes
    pairs = zip(units, costs, strict=True)
    best = [min(each, key=lambda type: each[type] + price * unit.candidates[type].nbytes) for unit, each in pairs]
    types = knapsack.best_types(units, costs, budget := knapsack.bytes_of(units, best))
    assert 0.999 * budget < knapsack.bytes_of(units, types) <= budget
    assert total(costs, types) < 1.01 * total(costs, best)


@pytest.mark.parametrize("upgrades", [-1, 0, 1234, 3000, 10**30])
def test_thousands_of_equal_units_share_the_budget(upgrades):
    candidates = {"small": Candidate(None, 100), "large": Candidate(None, 200)}
    units = [Unit((str(number),), (), candidates) for number in range(3000)]
    types = knapsack.best_types(units, [{"small": 1.0, "large": 0.25}] * 3000, 300_000 + 100 * upgrades)
    assert types.count("large") == min(max(upgrades, 0), 3000)


def test_a_unit_without_costs_counts_as_sensitive():
    candidates = {"small": Candidate(None, 100), "large": Candidate(None, 200)}
    units = [Unit((str(number),), (SimpleNamespace(parameters=200),), candidates) for number in range(11)]
    costs = knapsack.with_estimates(units, [*({"small": 1.0 + each, "large": 0.0} for each in range(10)), None])
    types = knapsack.best_types(units, costs, 1300)
    assert [number for number, type in enumerate(types) if type == "large"] == [9, 10]
