import pytest
import torch

import tiny_models
import tokenyard
from helpers import assert_close
from tokenyard import hf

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
    return [hf._activation_of(module) for module in tiny_models.experts_modules(models[0])]


@pytest.mark.parametrize("name", tiny_models.ARCHS)
def test_every_architecture_is_fused_and_agrees_with_eager(name):
    assert all(isinstance(a, tokenyard.Activation) for a in assert_agrees_with_eager(name))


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
def test_experts_compile_whole(name):
    experts = tiny_models.experts_modules(tiny_models.build(name, "tokenyard"))[0]
    inputs = torch.randn(9, 32), torch.randint(8, (9, 2)), torch.rand(9, 2)
    torch.compiler.reset()
    assert_close(
        torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs), 1e-5
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_bfloat16_on_a_gpu(name):
    """Every token takes all experts, so that rounding cannot change the routing."""
    options = {"num_experts_per_tok": 8, "num_hidden_layers": 2}
    if name in ("deepseek_v3", "nemotron_h"):
        options["topk_group"] = 2
    ours = results(tiny_models.build(name, "tokenyard", **options).cuda().bfloat16())
    exact = results(tiny_models.build(name, "eager", **options).cuda())
    for a, b in zip(ours, exact, strict=True):
        assert (a.float() - b).norm() <= 0.05 * b.norm()
