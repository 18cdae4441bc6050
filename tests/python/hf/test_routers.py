"""A router that runs on `route` gives what its own code gives."""

import copy
import pickle

import accelerate
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny_models
import tokenyard as ty
from checkpoints import adapted, lora_config
from helpers import DEVICES, assert_close
from tokenyard.hf import _routers
from tokenyard.hf._router_rules import RULES

FAMILIES = ["qwen3_moe", "qwen3_5_moe", "mixtral", "gpt_oss", "minimax_m2", "deepseek_v2"]
FAMILIES += ["deepseek_v3", "glm4_moe", "hy_v3"]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def runs_route(model, where=None):
    with Operations() as operations:
        model(input_ids=torch.arange(3, 12, device=where or model.device)[None])
    return "route" in operations.seen


def routers_in(model):
    return [module for module in model.modules() if type(module).__name__ in RULES]


def pair(name):
    ours, stock = tiny_models.build(name), tiny_models.build(name)
    ty.hf.patch(ours)
    return ours, stock


def assert_same_training(ours, stock, **options):
    ids, results = torch.arange(3, 43, device=ours.device).view(2, 20), []
    for model in ours, stock:
        out = model(input_ids=ids, labels=ids, **options)
        leaves = [
            p
            for key, p in model.named_parameters()
            if p.requires_grad and (".gate." in key or ".router." in key)
        ]
        results.append([out.logits, *torch.autograd.grad(out.loss, leaves)])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, 2e-4)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_alike_and_follows_later_settings(name, where):
    ours, stock = (model.to(where) for model in pair(name))
    assert runs_route(ours) and not runs_route(stock)
    assert_same_training(ours, stock)
    for router in routers_in(ours) + routers_in(stock):
        router.top_k, router.routed_scaling_factor = 3, 1.7
        router.norm_topk_prob = not getattr(router, "norm_topk_prob", False)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_its_results_keep_their_dtypes(name, autocasts, where):
    dtype, results = torch.float32 if autocasts else torch.bfloat16, []
    for model in pair(name):
        routers_in(model)[0].register_forward_hook(lambda router, inputs, out: results.append(out))
        with torch.autocast(where, torch.bfloat16, autocasts):
            tiny_models.forward(model.to(where, dtype))
    (logits, weights, ids), expected = results
    assert [t.dtype for t in results[0]] == [t.dtype for t in expected]
    assert torch.equal(logits, expected[0]) and ids.shape == expected[2].shape
    assert_close(weights.sort().values, expected[1].sort().values, 1e-2)


def test_the_auxiliary_loss_a_replay_and_adapters_still_work():
    config = lora_config(target_parameters=["gate.weight"])
    ours, stock = (adapted(model, copy.copy(config)) for model in pair("qwen3_moe"))
    assert runs_route(ours)
    assert_same_training(ours, stock, output_router_logits=True)

    def replay(router, inputs, out):
        ids = (torch.arange(out[2].numel()) % 8).view_as(out[2])
        return out[0], out[0].softmax(-1).gather(1, ids), ids

    for router in routers_in(ours) + routers_in(stock):
        router.register_forward_hook(replay)
    assert_same_training(ours, stock)


def test_it_survives_copies_and_hooks_and_follows_the_back_end():
    model = pair("mixtral")[0]
    assert runs_route(copy.deepcopy(model)) and runs_route(pickle.loads(pickle.dumps(model)))
    model.set_experts_implementation("eager")
    assert not runs_route(model)
    ty.hf.patch(hooked := accelerate.cpu_offload(tiny_models.build("flex_olmo"), "cpu"))
    assert runs_route(hooked, "cpu")


def test_more_choices_than_route_takes_run_the_routers_own_code():
    ours, stock = (tiny_models.build("olmoe", num_experts=80) for _ in range(2))
    ty.hf.patch(ours)
    for router in routers_in(ours) + routers_in(stock):
        router.top_k = 70
    assert not runs_route(ours)
    assert_same_training(ours, stock)


def test_a_router_that_has_changed_is_left_alone(monkeypatch):
    model = tiny_models.build("qwen3_moe", norm_topk_prob=False)
    (router, *_), name = routers_in(model), "Qwen3MoeTopKRouter"
    own = getattr(type(router).forward, "__wrapped__", type(router).forward)
    router.__class__ = type(name, (type(router),), {"forward": own})
    monkeypatch.setitem(RULES, name, RULES["MixtralTopKRouter"])
    _routers.take_over(router, model.config)
    assert type(router).forward is own and "tokenyard_config" not in vars(router)
