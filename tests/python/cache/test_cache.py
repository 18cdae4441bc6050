"""Offloaded layers have the bits of resident ones, whatever the cache holds."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tokenyard as ty
from helpers import FORMATS, assert_all_equal, parts, random_ids

EXPERTS, HIDDEN, WIDTH, K = 8, 128, 128, 2
BF16 = torch.bfloat16
# These stream, run GEMMs on some experts, and sweep through all.
BATCHES = 1, 1, 3, 300, 300, 1, 0, 24, 2


def layer_of(format=None, hidden=HIDDEN, width=WIDTH, experts=EXPERTS, dtype=BF16):
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    dense = [(torch.randn(shape) / shape[2] ** 0.5).to(dtype) for shape in shapes]
    if format == "transposed":
        return [weight.mT.contiguous().mT for weight in dense]
    return [ty.quantize(weight, format) for weight in dense] if format else dense


def bytes_of(layer):
    return sum(weight.nbytes for weight in layer)


def offload(layers, share=2.5):
    """`share` is the cache's size in layers, beside its tables."""
    cache = ty.ExpertCache(int(share * max(map(bytes_of, layers))) + 8192, layers[0][0].device)
    return cache, [cache.offload(*layer) for layer in layers]


def block(x, w_up, w_down, **options):
    weights, ids = ty.route(x[:, : len(w_up)].float(), K)
    return ty.expert_mlp(x, ids.masked_fill(ids == 5, -1), weights, w_up, w_down, add=x, **options)


def through(layers, x, block=block, **options):
    for layer in layers:
        x = block(x, *layer, **options)
    return x


def assert_same_bits(away, layers, batches=BATCHES, leaves=(), dtype=BF16, **options):
    for tokens in batches:
        x = torch.randn(tokens, layers[0][0].shape[2]).to(dtype)
        with torch.no_grad():
            assert torch.equal(through(away, x, **options), through(layers, x, **options))
        inputs = x.clone().requires_grad_(), *leaves
        outs = [through(each, inputs[0], **options) for each in (away, layers)]
        assert_all_equal(*([out, *torch.autograd.grad(out, inputs, x)] for out in outs))


@pytest.mark.parametrize("share", [1, 2.5, 9])
@pytest.mark.parametrize("format", [None, "transposed", *FORMATS])
def test_every_format_has_the_same_bits(device, format, share):
    layers = [layer_of(format) for _ in range(4)]
    assert_same_bits(offload(layers, share)[1], layers)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "format, hidden, width", [(None, 37, 13), ("int8", 50, 22), ("int4", 96, 160)]
)
def test_odd_sizes_have_the_same_bits(device, format, hidden, width, dtype):
    layers = [layer_of(format, hidden, width, dtype=dtype) for _ in range(4)]
    assert_same_bits(offload(layers)[1], layers, dtype=dtype)


def test_one_weight_of_a_layer_may_be_resident(device):
    layers = [layer_of("int4") for _ in range(4)]
    away = [[*layer] for layer in offload(layers)[1]]
    away[1][0], away[2][1] = layers[1][0], layers[2][1]
    assert_same_bits(away, layers)


def test_layers_may_differ_in_format_width_and_experts(device):
    layers = [layer_of("int4", experts=12), layer_of(width=64), layer_of("nvfp4", experts=3)]
    layers += [[layer_of("fp8")[0], layer_of("mxfp4")[1]], layer_of("int8", width=256)]
    assert_same_bits(offload(layers, 3.2)[1], layers)


@pytest.mark.parametrize("format", [None, "fp8"])
def test_biases_and_adapters_stay_by_expert_and_train(device, format):
    layers = [layer_of(format) for _ in range(4)]
    sizes = (2 * WIDTH,), (HIDDEN,), (8, HIDDEN), (2 * WIDTH, 8), (8, WIDTH), (HIDDEN, 8)
    leaves = [(torch.randn(EXPERTS, *size) / 20).to(BF16).requires_grad_() for size in sizes]
    options = dict(b_up=leaves[0], b_down=leaves[1], allow_fp8=format == "fp8")
    options |= dict(lora_up=ty.LoRA(*leaves[2:4]), lora_down=ty.LoRA(*leaves[4:]))
    assert_same_bits(offload(layers)[1], layers, (*BATCHES, 1000), leaves, **options)


def with_a_plan(x, w_up, w_down):
    weights, ids = ty.route(x[:, :EXPERTS].float(), K)
    return ty.expert_mlp(x, ty.plan(ids, EXPERTS, capacity=40), weights, w_up, w_down)


def step_by_step(x, w_up, w_down):
    plan = ty.plan(x[:, :EXPERTS].topk(K).indices, EXPERTS)
    pre = ty.grouped_linear(ty.dispatch(x, plan), w_up, plan)
    return ty.combine(ty.grouped_linear(pre[:, :WIDTH].tanh(), w_down, plan), plan)


def checkpointed(x, *layer):
    return checkpoint(block, x, *layer, use_reentrant=False)


def saved_on_the_cpu(x, *layer):
    with torch.autograd.graph.save_on_cpu():
        return block(x, *layer)


def under_autocast(x, *layer):
    with torch.autocast(x.device.type, BF16):
        return block(x, *layer)


@pytest.mark.parametrize(
    "way", [with_a_plan, step_by_step, checkpointed, saved_on_the_cpu, under_autocast]
)
@pytest.mark.parametrize("format", [None, "int4"])
def test_every_way_of_calling_has_the_same_bits(device, format, way):
    layers = [layer_of(format) for _ in range(4)]
    assert_same_bits(offload(layers)[1], layers, (1, 300, 3, 300), block=way)


@pytest.mark.parametrize("format", [None, "int4"])
def test_it_compiles(device, format):
    torch.compiler.reset()
    layers = [layer_of(format) for _ in range(3)]
    compiled = torch.compile(
        block, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    assert_same_bits(offload(layers, 1)[1], layers, (2, 300), block=compiled)


@pytest.mark.parametrize("share", [1, 1.6, 2, 3.4])
def test_any_order_of_calls_has_the_same_bits(device, share):
    layers, draw = [layer_of("int4") for _ in range(5)], random.Random(0)
    away, index = offload(layers, share)[1], 0
    for _ in range(300):
        index = (index + draw.choice([1, 1, 1, 0, -1, -1, 2])) % len(layers)
        x = torch.randn(draw.choice([1, 2, 20, 40, 40]), HIDDEN).to(BF16)
        assert torch.equal(block(x, *away[index]), block(x, *layers[index]))


def test_threads_may_share_a_cache(device):
    layers = [layer_of() for _ in range(4)]
    away, batches = (
        offload(layers, 2)[1],
        [torch.randn(n, HIDDEN).to(BF16) for n in (1, 50, 3) * 12],
    )
    expected = [through(layers, x) for x in batches]

    def run(x):
        if device == "cpu":
            return through(away, x)
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            y = through(away, x)
        stream.synchronize()
        return y

    with ThreadPoolExecutor(4) as pool:
        assert_all_equal(list(pool.map(run, batches)), expected)


def layers_fetched(cache, layer, run):
    before = cache.fetched_bytes()
    run()
    return (cache.fetched_bytes() - before) / bytes_of(layer)


def test_favourites_outlast_strangers_and_sweeps(device):
    layers = [layer_of() for _ in range(8)]
    (cache, away), x = offload(layers, 4), torch.randn(64, HIDDEN).to(BF16)

    def call(*ids):
        ids = torch.tensor(ids)[:, None]
        for layer in away:
            ty.expert_mlp(x[: len(ids)], ids, torch.ones(ids.shape), *layer)

    assert layers_fetched(cache, layers[0], lambda: [call(3) for _ in range(5)]) == 1
    for stranger in range(EXPERTS):
        call(stranger)
    call(*[*range(EXPERTS)] * 8)
    assert layers_fetched(cache, layers[0], lambda: call(3)) == 0


@pytest.mark.parametrize("way", [block, checkpointed])
def test_a_training_step_fetches_each_layer_at_most_twice(device, way):
    layers = [layer_of() for _ in range(8)]
    (cache, away), x = offload(layers, 4), torch.randn(99, HIDDEN).to(BF16).requires_grad_()
    for _ in range(3):
        fetched = layers_fetched(cache, layers[0], lambda: through(away, x, way).sum().backward())
    assert 8 <= fetched <= 11  # A quarter is kept, and both turns find two layers in the banks.


def test_an_error_leaves_the_cache_right(device):
    layers = [layer_of("fp8") for _ in range(4)]
    cache, away = offload(layers)
    through(away[:2], x := torch.randn(300, HIDDEN).to(BF16))
    with pytest.raises(ValueError, match="b_up"):
        block(x, *away[2], b_up=x)
    with pytest.raises(ValueError, match=r"a layer needs \d+"):
        cache.offload(*layer_of(width=512))
    assert_same_bits([*away, cache.offload(*layers[0])], [*layers, layers[0]])


def test_misuse_is_named(device, monkeypatch):
    layer = layer_of()
    cache, (first, second) = offload([layer, layer])
    x, ids = torch.randn(2, HIDDEN).to(BF16), random_ids(2, EXPERTS, K)
    with pytest.raises(ValueError, match=f"a layer needs {bytes_of(layer)}"):
        offload([layer], 0.9)
    with pytest.raises(ValueError, match=f"its {layer[0].nbytes} bytes would be frozen"):
        cache.offload(layer[0].clone().requires_grad_(), layer[1])
    with pytest.raises(ValueError, match="offloaded already"):
        cache.offload(*first)
    with pytest.raises(ValueError, match="offloaded as different layers"):
        ty.expert_mlp(x, ids, torch.ones(2, K), first[0], second[1])
    with pytest.raises(ValueError, match="frozen"):
        block(x, first[0].detach().requires_grad_(), first[1]).sum().backward()
    with pytest.raises(TypeError, match="an offloaded weight does not support"):
        x @ first[0][0].T
    monkeypatch.setattr("tokenyard._cache.host._available_bytes", lambda: 4096)
    with pytest.raises(MemoryError, match=f"need {bytes_of(layer)} bytes of host memory"):
        cache.offload(*layer)


@pytest.mark.parametrize("format", ["transposed", "nvfp4"])
def test_a_weight_is_copied_and_pickled_as_what_it_was(device, tmp_path, format):
    layer = layer_of(format)
    ((weight, _),) = offload([layer])[1]
    assert (weight.shape, weight.dtype, weight.device) == (layer[0].shape, BF16, layer[0].device)
    torch.save(weight, tmp_path / "weight")
    pickled = torch.load(tmp_path / "weight").to(device)
    for other in weight.clone(), copy.deepcopy(weight).clone(), pickled:
        assert type(other) is type(layer[0])
        assert_all_equal(*(parts(w) if format == "nvfp4" else [w] for w in (other, layer[0])))


def test_the_last_weight_frees_both_memories(device):
    layers, x = [layer_of("int4")], torch.randn(300, HIDDEN).to(BF16).requires_grad_()
    cache, away = offload(layers)
    memories = weakref.ref(cache._memory), weakref.ref(away[0][0]._home().layer_memory)
    out = through(away, x)
    del cache, away
    gc.collect()
    assert_all_equal(*(torch.autograd.grad(y, x, x) for y in (out, through(layers, x))))
    del out
    assert [memory() for memory in memories] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_it_replays_in_a_graph_between_eager_calls(gpu, tokens):
    layers, x = [layer_of("int4") for _ in range(6)], torch.randn(tokens, HIDDEN).to(BF16)
    cache, away = offload(layers)
    through(away[:2], torch.randn(300, HIDDEN).to(BF16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = through(away, x)
    for turn in range(30):
        x.normal_(), graph.replay()
        assert torch.equal(y, through(layers, x))
        assert_same_bits(away[: turn % 6 + 1], layers[: turn % 6 + 1], [(1, 300)[turn % 4 > 0]])
    with pytest.raises(ValueError, match="captured"):
        cache.offload(*layers[0])


@pytest.mark.gpu
def test_the_compilers_own_graphs_replay_it(gpu):
    layers = [layer_of("int4") for _ in range(3)]
    away = offload(layers, 1)[1]
    compiled = torch.compile(through, fullgraph=True, mode="reduce-overhead")
    for _ in range(6):
        x = torch.randn(2, HIDDEN).to(BF16)
        assert torch.equal(compiled(away, x), through(layers, x))


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu(gpu):
    away = offload([layer_of("int4") for _ in range(4)])[1]
    batches = [torch.randn(tokens, HIDDEN).to(BF16) for tokens in (1, 300, 2)]
    for cycles in 0, 10**9:
        torch.cuda._sleep(cycles)
        (slept := torch.cuda.Event()).record()
        for x in batches:
            through(away, x)
    assert not slept.query()
