import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tokenyard as ty
from helpers import DATA, assert_all_equal, assert_close
from tokenyard import reference
from tokenyard.nn import MoE

H, WIDTH, E, K = 16, 8, 8, 2
ROUTING = dict(score="sigmoid", renormalize=True, groups=4, top_groups=2, group_top=1, scale=2.5)


def by_hand(layer, x, mask, routing):
    logits = x @ layer.router.weight.T
    weights, ids = reference.route(logits, K, bias=layer.balance_bias, **routing)
    factor = layer.capacity_factor
    capacity = None if factor is None else math.ceil(factor * mask.numel() * K / E)
    plan = reference.plan(ids.where(mask[..., None], -1), E, capacity=capacity)
    y = reference.expert_mlp(x, plan, weights, layer.w_up, layer.w_down, layer.activation)
    if layer.shared_up is not None:
        y = y + reference.activate(x @ layer.shared_up.T, layer.activation) @ layer.shared_down.T
    scores = {
        "softmax": torch.exp,
        "sigmoid": torch.sigmoid,
        "sqrtsoftplus": lambda v: functional.softplus(v).sqrt(),
    }
    shares = functional.normalize(scores[routing.get("score", "softmax")](logits[mask]), 1)
    balance = E * shares.mean(0) @ (plan.demand / plan.demand.sum()).to(x.dtype)
    return y, (balance, logits[mask].logsumexp(1).square().mean(), plan.demand)


def results(layer, run, x):
    x = x.detach().requires_grad_()
    y, (balance, z, demand) = run(x)
    grads = torch.autograd.grad(y.square().sum() + balance + z, [x, *layer.parameters()])
    return y, balance, z, demand.float(), *grads


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("options", "routing"),
    [
        ({}, {}),
        (dict(shared_width=24, capacity_factor=0.7, balance_bias=True), ROUTING),
        (
            dict(shared_width=5, activation=ty.Activation("relu2", "ungated")),
            dict(score="sqrtsoftplus"),
        ),
    ],
)
def test_matches_the_reference(device, masked, options, routing):
    layer, x = MoE(H, WIDTH, E, K, **options, **routing), torch.randn(3, 11, H)
    if layer.balance_bias is not None:
        layer.balance_bias.normal_(std=0.1)
    mask, exact = torch.rand(3, 11) < (0.7 if masked else 2), copy.deepcopy(layer).double()
    got = results(layer, lambda x: layer(x, mask if masked else None), x)
    expected = results(exact, lambda x: by_hand(exact, x, mask, routing), x.double())
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, 2e-5)
    with torch.no_grad():
        assert_close(layer(x, mask)[0], expected[0], 2e-5)


@pytest.mark.parametrize("tokens", [0, 5])
def test_padding_alone_gives_zeros_even_if_it_holds_nan(device, tokens):
    layer, x = MoE(H, WIDTH, E, K, capacity_factor=1.0), torch.full((tokens, H), torch.nan)
    assert not any(t.any() for t in results(layer, lambda x: layer(x, torch.zeros(tokens)), x))


@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_the_balance_loss_survives_scores_that_underflow(score):
    layer = MoE(H, WIDTH, E, K, score=score)
    torch.nn.init.constant_(layer.router.weight, -100)
    loss = layer(torch.ones(4, H))[1].balance_loss
    assert (
        loss.item() == pytest.approx(1)
        and torch.autograd.grad(loss, layer.router.weight)[0].isfinite().all()
    )


def test_checkpointing_changes_nothing(device):
    layer, x = MoE(H, WIDTH, E, K, balance_bias=True, shared_width=8), torch.randn(20, H)
    before = copy.deepcopy(layer.state_dict())
    again = results(layer, lambda x: checkpoint(layer, x, use_reentrant=False), x)
    assert_all_equal(again, results(layer, layer, x))
    assert_all_equal(layer.state_dict().values(), before.values())


def test_compiles_once_and_runs_under_autocast(device):
    torch.compiler.reset()
    layer = MoE(H, WIDTH, E, K, shared_width=8, capacity_factor=1.25)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 20, 33:
        x = torch.randn(tokens, H)
        with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
            got = results(layer, compiled, x)
        for a, b in zip(got, results(layer, layer, x), strict=True):
            assert_close(a, b)
    layer = MoE(H, WIDTH, K, K, shared_width=8)  # so that rounding cannot change the choice
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)[0]
    assert y.dtype == x.dtype
    assert_close(y, layer(x)[0], 0.03)


def test_the_bias_stays_float32_and_unrounded(device):
    layer = MoE(H, WIDTH, E, K, balance_bias=True, dtype=torch.float16, device="cpu")
    bias = layer.balance_bias.normal_().to(device, copy=True)
    for cast in (
        lambda m: m.to(device, torch.bfloat16),
        MoE.double,
        lambda m: torch.nn.Sequential(m).half(),
    ):
        cast(layer)
        assert_all_equal([layer.balance_bias], [bias])
    assert layer(torch.randn(3, H).half())[0].dtype == torch.float16
    layer.load_state_dict({key: t.half() for key, t in layer.state_dict().items()}, assign=True)
    assert layer.balance_bias.dtype == torch.float32


def test_starts_on_the_meta_device():
    layer = MoE(H, WIDTH, E, K, balance_bias=True, shared_width=8, device="meta").to_empty(
        device="cpu"
    )
    layer.reset_parameters()
    assert not layer.balance_bias.any() and not torch.equal(*layer.w_up[:2])
    for weight in layer.parameters():
        assert 0.9 < weight.abs().max() * weight.shape[-1] ** 0.5 <= 1


def test_takes_the_weights_of_a_transformers_block():
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    config = Qwen3MoeConfig(
        hidden_size=H,
        moe_intermediate_size=WIDTH,
        num_experts=E,
        num_experts_per_tok=K,
        norm_topk_prob=True,
    )
    theirs, layer = (
        modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config),
        MoE(H, WIDTH, E, K, renormalize=True),
    )
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    layer.load_state_dict(
        {
            "router.weight": theirs.gate.weight,
            "w_up": theirs.experts.gate_up_proj,
            "w_down": theirs.experts.down_proj,
        }
    )
    x = torch.randn(2, 9, H)
    assert_close(layer(x)[0], theirs(x))


def test_a_state_dict_of_format_1_loads_and_means_the_same():
    stored = torch.load(DATA / "moe_format_1.pt")
    layer = MoE(8, 4, 4, 2, shared_width=4, balance_bias=True)
    layer.load_state_dict(stored["state"])
    assert stored["state"]._metadata[""]["version"] == 1
    assert_close(layer(stored["x"])[0], stored["y"])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_layer_pickled_by_each_release_loads_and_means_the_same(release):
    stored = torch.load(DATA / f"moe_pickled_{release}.pt", weights_only=False)
    layer = stored["layer"]
    y, stats = layer(stored["x"])
    for a, b in zip([y, *stats[:2]], [stored["y"], *stored["stats"][:2]], strict=True):
        assert_close(a, b)
    assert type(layer) is MoE and type(stored["scatter"]) is ty.nn.ScatterCombine
    copy.deepcopy(layer).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_its_records_load_as_weights_once_their_classes_are_allowed(release):
    with torch.serialization.safe_globals([ty.Activation, ty.Plan, ty.LoRA, ty.nn.RoutingStats]):
        stored = torch.load(DATA / f"records_{release}.pt")
    assert stored["activation"] == ty.Activation("gelu", limit=3.0)
    assert stored["plan"].rows.tolist() == [[1], [0]] and stored["stats"].demand.sum() == 12
    if release != "0.1.0":
        assert type(stored["lora"]) is ty.LoRA
        assert torch.equal(stored["weight"].dequantize(torch.float32), stored["values"].float())


def test_every_public_class_pickles_under_its_public_name():
    for module in ty, ty.nn, ty.distributed:
        for name in module.__all__:
            if isinstance(value := getattr(module, name), type):
                assert f"c{module.__name__}\n{name}\n".encode() in pickle.dumps(value, protocol=2)


@pytest.mark.parametrize("tokens", [1, 200, 1500])
@torch.no_grad()
def test_it_takes_the_kernels_of_the_function(device, tokens):
    layer, x = MoE(64, 64, 72, 2, dtype=torch.bfloat16), torch.randn(tokens, 64).bfloat16()
    for name in "w_up", "w_down":
        setattr(layer, name, torch.nn.Parameter(ty.quantize(getattr(layer, name), "int4"), False))
        weights, ids = layer.route(x)
        assert torch.equal(layer(x)[0], ty.expert_mlp(x, ids, weights, layer.w_up, layer.w_down))


def test_bad_arguments_are_named():
    layer = MoE(H, WIDTH, E, K)
    for words, call in {
        "k is 9": lambda: MoE(H, WIDTH, E, 9),
        "score is 'tanh'": lambda: MoE(H, WIDTH, E, K, score="tanh"),
        "groups": lambda: MoE(H, WIDTH, E, K, groups=3),
        "capacity_factor is nan": lambda: MoE(H, WIDTH, E, K, capacity_factor=math.nan),
        "activation is of type str": lambda: MoE(H, WIDTH, E, K, activation="gelu"),
        "group is of type int": lambda: MoE(H, WIDTH, E, K, group=-100),
        r"x has shape \[3, 5\]": lambda: layer(torch.zeros(3, 5)),
        r"x has dtype torch\.float16": lambda: layer(torch.zeros(3, H).half()),
        r"mask has shape \[4\]": lambda: layer(torch.zeros(3, H), torch.ones(4)),
    }.items():
        with pytest.raises((ValueError, TypeError), match=words):
            call()


def test_an_exported_layer_can_be_saved(tmp_path):
    layer, x = MoE(H, WIDTH, E, K), torch.randn(6, H)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    y, stats = torch.export.load(tmp_path / "layer.pt2").module()(x)
    assert_all_equal([y, stats.demand], [layer(x)[0], layer(x)[1].demand])


@pytest.mark.parametrize("options", [{}, dict(shared_width=8, capacity_factor=1.0)], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_compiles_on_a_batch_whose_size_depends_on_data(options, trains):
    torch.compiler.reset()
    layer, x = MoE(H, WIDTH, E, K, **options), torch.randn(20, H)

    def run(x):
        y, stats = layer(x[x[:, 0] > 0])
        return y + stats.balance_loss + stats.z_loss

    with torch.set_grad_enabled(trains):
        outputs = [f(x) for f in (torch.compile(run, fullgraph=True, backend="aot_eager"), run)]
    assert_close(*outputs)
    if trains:
        assert_close(*(torch.autograd.grad(y.sum(), layer.w_up)[0] for y in outputs))


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_float32_router_tells_apart_logits_that_tie_in_bfloat16(device, autocasts):
    dtype = torch.float32 if autocasts else torch.bfloat16
    for router_dtype, winner in (None, 0), (torch.float32, 1):
        layer = MoE(H, WIDTH, 2, 1, dtype=dtype, router_dtype=router_dtype)
        layer.router.weight.data.fill_(4)[1, 0] = 4.125  # 64 and 64.125
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            y, stats = layer(torch.ones(1, H, dtype=dtype))
        assert stats.demand.argmax() == winner and y.dtype == dtype
        assert torch.autograd.grad(stats.z_loss, layer.router.weight)[0].all()
    with pytest.raises(ValueError, match=r"router_dtype is torch\.int32"):
        MoE(H, WIDTH, E, K, router_dtype=torch.int32)


def test_a_float32_router_compiles_and_runs_its_hooks(device):
    layer = MoE(H, WIDTH, E, K, dtype=torch.bfloat16, router_dtype=torch.float32)
    favour = 99 * (torch.arange(E) < K)
    layer.router.register_forward_hook(lambda _, x, logits: logits + favour)
    x = torch.randn(9, H, dtype=torch.bfloat16)
    y, stats = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, layer(x)[0]) and stats.demand.tolist() == [9] * K + [0] * (E - K)


@pytest.mark.parametrize("capacity_factor", [None, 0.5])
def test_route_and_a_call_without_statistics_agree_with_the_whole_call(device, capacity_factor):
    layer = MoE(H, WIDTH, E, K, capacity_factor=capacity_factor, **ROUTING)
    x, mask = torch.randn(3, 10, H), torch.rand(3, 10) < 0.7
    y, stats = layer(x, mask)
    bare, nothing = layer(x, mask, stats=False)
    assert torch.equal(bare, y) and nothing is None
    weights, ids = layer.route(x, mask)
    assert (ids[~mask] == -1).all()
    assert torch.equal(ids[mask].flatten().bincount(minlength=E).int(), stats.demand)
    if capacity_factor is None:
        assert torch.equal(ty.expert_mlp(x, ids, weights, layer.w_up, layer.w_down), y)


@pytest.mark.parametrize("routing", [{}, dict(renormalize=True), ROUTING], ids=str)
def test_a_recorded_routing_replays_with_the_same_bits(device, routing):
    layer, x = MoE(H, WIDTH, E, K, **routing), torch.randn(3, 10, H)
    mask = torch.rand(3, 10) < 0.7
    ids = layer.route(x, mask)[1]
    replayed = results(layer, lambda x: layer(x, mask, expert_ids=ids), x)
    assert_all_equal(replayed, results(layer, lambda x: layer(x, mask), x))


def test_given_ids_take_the_place_of_the_routers_choice(device):
    layer, x = MoE(H, WIDTH, E, K), torch.randn(5, H)
    ids = torch.tensor([6, 1]).expand(5, K)
    y, stats = layer(x, expert_ids=ids)
    weights = layer.router(x).softmax(-1).gather(1, ids)
    expected = reference.expert_mlp(x, ids, weights, layer.w_up, layer.w_down)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t.sum(), layer.router.weight)[0] for t in (y, expected)))
    assert stats.demand.tolist() == [0, 5, 0, 0, 0, 0, 5, 0]
    with pytest.raises(ValueError, match="expert_ids has shape"):
        layer(x, expert_ids=ids[:3])
