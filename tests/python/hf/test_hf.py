from unittest import mock

import pytest
import torch

import tiny_models
import tokenyard
from helpers import DEVICES, assert_close
from tokenyard.hf import _forward
from tokenyard.hf._gates import activation_of

tokenyard.hf.register()


def results(model):
    out = tiny_models.forward(model).float()
    (out * torch.arange(out.numel(), device=out.device).view_as(out).sin()).sum().backward()
    parameters = [p for m in tiny_models.experts_modules(model) for p in m.parameters()]
    return [out.detach()] + [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]


def assert_agrees_with_eager(name, change=lambda module: None):
    models = [tiny_models.build(name, backend) for backend in ("tokenyard", "eager")]
    for module in (m for model in models for m in tiny_models.experts_modules(model)):
        change(module)
    for a, b in zip(*map(results, models), strict=True):
        assert_close(a, b, 1e-4)
    return [activation_of(module) for module in tiny_models.experts_modules(models[0])]


# Their gates cap both factors with a tanh, which no Activation does.
UNFUSED = ("inkling2", "inkling2_loop")


@pytest.mark.parametrize("name", tiny_models.installed())
def test_every_architecture_is_fused_and_agrees_with_eager(name):
    assert name in tiny_models.ARCHS, "this architecture is new: add it to tiny_models.ARCHS"
    fused = {isinstance(a, tokenyard.Activation) for a in assert_agrees_with_eager(name)}
    assert fused == {name not in UNFUSED}


@pytest.mark.parametrize("name", sorted({"step3p7", "bailing_hybrid"} & {*tiny_models.installed()}))
def test_a_gate_that_clamps_after_its_activation_runs_unfused(name):
    assert all(map(callable, assert_agrees_with_eager(name, lambda m: setattr(m, "limit", 0.5))))


def test_an_unknown_option_runs_the_models_own_code_with_one_warning(monkeypatch):
    from transformers.integrations import moe

    def newer(experts_class=None, *, has_gate=True, is_doubled=False):
        raise NotImplementedError

    monkeypatch.setattr(moe, "use_experts_implementation", newer)
    monkeypatch.setattr(_forward, "_warned_of", set())
    ours, eager = (tiny_models.build("mixtral", backend) for backend in ("tokenyard", "eager"))
    with mock.patch.object(_forward, "run", wraps=_forward.run) as spy:
        for module in tiny_models.experts_modules(ours):
            module.is_doubled = True
        with pytest.warns(UserWarning, match="is_doubled=True of MixtralExperts") as caught:
            assert torch.equal(tiny_models.forward(ours), tiny_models.forward(eager))
        assert len(caught) == 1 and not spy.called
        module.is_doubled = False
        tiny_models.forward(ours)
        assert spy.call_count == 1


def test_an_unknown_activation_runs_unfused():
    class Shifted(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x) + 1

    assert all(
        map(
            callable, assert_agrees_with_eager("mixtral", lambda m: setattr(m, "act_fn", Shifted()))
        )
    )


def test_a_known_gate_that_has_changed_runs_unfused(monkeypatch):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    original = GptOssExperts._apply_gate

    def doubled(self, pre):
        return 2 * original(self, pre)

    doubled.__module__, doubled.__qualname__ = original.__module__, original.__qualname__
    monkeypatch.setattr(GptOssExperts, "_apply_gate", doubled)
    assert all(map(callable, assert_agrees_with_eager("gpt_oss")))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_compiled_experts_stay_fused(name):
    model = tiny_models.build(name, "tokenyard")
    experts, called = tiny_models.experts_modules(model)[0], []
    inputs = torch.randn(9, 32), torch.randint(8, (9, 2)), torch.rand(9, 2)

    def record(graph, examples):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    expected = experts(*inputs)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend=record)(*inputs), expected)
    assert "tokenyard.expert_mlp_inference.default" in called


@pytest.mark.gpu
def test_generate_compiles_with_a_static_cache():
    from transformers import CompileConfig

    prompt = torch.randint(3, 64, (1, 40)).cuda()
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    ours, eager = (
        tiny_models.build("qwen3_moe", b, use_cache=True).cuda() for b in ("tokenyard", "eager")
    )
    got = ours.generate(
        prompt,
        cache_implementation="static",
        compile_config=CompileConfig(fullgraph=True),
        **options,
    )
    assert torch.equal(got, eager.generate(prompt, **options))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_bfloat16_is_close_to_float32(name, where):
    """Rounding must not change a choice. So every token takes all experts, and gpt-oss's clamp is
    out of reach: one value that crosses it puts a gradient off by several percent, in eager too."""
    options = {"num_experts_per_tok": 8, "num_hidden_layers": 2}
    if name in ("deepseek_v3", "nemotron_h"):
        options["topk_group"] = 2
    ours, exact = (tiny_models.build(name, way, **options) for way in ("tokenyard", "eager"))
    for model in (ours, exact) if name == "gpt_oss" else ():
        for module in tiny_models.experts_modules(model):
            module.limit = 1000.0
    for a, b in zip(results(ours.to(where, torch.bfloat16)), results(exact.to(where)), strict=True):
        assert (a.float() - b).norm() <= 0.05 * b.norm()
