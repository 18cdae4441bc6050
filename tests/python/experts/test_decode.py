import pytest
import torch

import tokenyard as ty
from helpers import assert_all_equal, assert_layer_close, most_streamed_tokens, random_ids, streams
from test_layer import layer, problem
from tokenyard import reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(1096, 584), (65, 11)])
def test_both_sides_of_the_switch_over(device, dtype, transposed, hidden, width):
    ids, (x, weights, *experts, add) = problem(40, dtype, hidden, width)
    if transposed:
        experts[:2] = [t.mT.contiguous().mT for t in experts[:2]]
    most = most_streamed_tokens(x, ids, weights, *experts[:2])
    has_amx = ty.build_info()["cpu_isa"] == "amx" and dtype == torch.bfloat16
    assert most == (2 if device == "cuda" else 5 if has_amx else 8 if transposed else 12) * 8 // 3
    for tokens in 1, most, most + 1:
        tensors = x[:tokens], weights[:tokens], *experts, add[:tokens]
        expected = layer(reference, ids[:tokens])(*(t.double() for t in tensors))
        assert_layer_close(layer(ty, ids[:tokens])(*tensors), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_does_not_depend_on_its_batch(device, dtype):
    _, (x, w, w_up, w_down, *_) = problem(40, dtype, experts=64)
    ids = random_ids(40, 4, 3)  # several groups for each expert
    x[1] = torch.nan
    whole = ty.expert_mlp(x, ids, w, w_up, w_down)
    assert torch.equal(whole[39:], ty.expert_mlp(x[39:], ids[39:], w[39:], w_up, w_down))


@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "width"),
    [(2, 8, 1101, 587), (2, 8, 2125, 9), (2, 8, 17, 2125), (60, 128, 7, 2125), (60, 128, 65, 11)],
)
def test_threads_cut_transposed_weights_anywhere_and_change_no_bit(
    layout, tokens, experts, hidden, width
):
    gated = layout != "ungated"
    ids, tensors = problem(tokens, torch.float32, hidden, width, experts=experts, gated=gated)
    tensors[2:4] = [t.mT.contiguous().mT for t in tensors[2:4]]
    activation, results, before = ty.Activation(layout=layout), [], torch.get_num_threads()
    for threads in 1, 7:
        torch.set_num_threads(threads)
        results.append([layer(ty, ids, activation)(*tensors)])
    torch.set_num_threads(before)
    assert_all_equal(*results)
    expected = layer(reference, ids, activation)(*(t.double() for t in tensors))
    assert_layer_close(results[0][0], expected)


@pytest.mark.parametrize("tokens", [4096, 4097])
def test_at_most_8192_slots_are_streamed(device, tokens):
    x, weights = torch.randn(tokens, 8).half(), torch.rand(tokens, 2)
    ids, experts = torch.randint(40, (tokens, 2)) * 111, torch.randn(2, 4500, 8, 8).half()
    arguments = *experts, ty.Activation(layout="ungated")
    assert streams(x, ids, weights, *arguments) == (tokens == 4096)
    pre = torch.einsum("tkoi,ti->tko", experts[0, ids].double(), x.double())
    rows = torch.einsum("tkoi,tki->tko", experts[1, ids].double(), torch.nn.functional.silu(pre))
    expected = (rows * weights[..., None]).sum(1)
    assert_layer_close(ty.expert_mlp(x, ids, weights, *arguments), expected)


@torch.no_grad()
def test_autocast_converts_no_weights_for_a_few_tokens(device):
    ids, tensors = problem(2)
    expected = layer(ty, ids)(*tensors[:6])
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(ty, ids)(*tensors[:6]), expected)
        assert layer(ty, ids)(tensors[0].half(), *tensors[1:]).dtype == torch.float16
        ids, tensors = problem(70)
        out = layer(ty, ids)(*tensors[:6])
    x, weights, *experts = tensors[:6]
    rounded = layer(ty, ids)(x.bfloat16(), weights, *(t.bfloat16() for t in experts))
    assert_all_equal([out], [rounded.float()])


@pytest.mark.parametrize("place", range(7))
def test_a_tensor_without_data_is_refused(device, place):
    ids, tensors = problem(2)
    tensors[place] = tensors[place].to("meta")
    with pytest.raises(ValueError, match="is on meta"):
        layer(ty, ids)(*tensors)


def test_weights_with_gaps_between_their_elements(device):
    ids, (x, w, w_up, w_down, *_) = problem(2)
    spaced = w_up.repeat_interleave(2, -1)[..., ::2]
    assert torch.equal(
        ty.expert_mlp(x, ids, w, spaced, w_down), ty.expert_mlp(x, ids, w, w_up, w_down)
    )


@torch.no_grad()
def test_one_compiled_graph_serves_both_paths(device):
    torch.compiler.reset()
    compiled = torch.compile(ty.expert_mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 2, 90:
        ids, (x, w, w_up, w_down, *_) = problem(tokens)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert torch.equal(
                compiled(x, ids, w, w_up, w_down), ty.expert_mlp(x, ids, w, w_up, w_down)
            )


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 32])
def test_replays_in_a_graph(dtype, tokens):
    (ids, tensors), graph = problem(tokens, dtype), torch.cuda.CUDAGraph()
    layer(ty, ids)(*tensors)
    with torch.cuda.graph(graph):
        out = layer(ty, ids)(*tensors)
    ids.copy_(random_ids(tokens, 8, 3))
    graph.replay()
    assert torch.equal(out, layer(ty, ids)(*tensors))
