"""Several ranks against one process. Each `check_` function runs on every rank."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import tokenyard as ty
from helpers import assert_all_equal, assert_close
from ranks import Ranks, on_device
from tokenyard import distributed, reference
from tokenyard.distributed._all_to_all import AsyncAllToAll, Splits
from tokenyard.nn import MoE

H, WIDTH, E, K = 16, 8, 8, 3


def mine(tensor, group=None):
    return tensor.chunk(dist.get_world_size(group))[dist.get_rank(group)]


def check_against_one_process(sizes, ids_below, capacity, dtype, activation):
    sizes, rank = sizes[: dist.get_world_size()], dist.get_rank()
    tokens = sum(sizes)
    ids = torch.randint(-1, ids_below, (tokens, K))
    shapes = (
        (tokens, H),
        (tokens, K),
        (tokens, H),
        (E, 2 * WIDTH, H),
        (E, H, WIDTH),
        (E, 2 * WIDTH),
        (E, H),
    )
    whole = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    x, weights, add, w_up, w_down, b_up, b_down = whole
    plans = (
        reference.plan(part, E, capacity=capacity, priority=by)
        for part, by in zip(ids.split(sizes), weights.split(sizes), strict=True)
    )
    kept = ids.where(torch.cat([plan.rows for plan in plans]) >= 0, -1)
    expected = reference.expert_mlp(
        x, kept, weights, w_up, w_down, b_up=b_up, b_down=b_down, add=add
    )
    grad = torch.randn(tokens, H).to(dtype)
    expected_grads = torch.autograd.grad(expected, whole, grad.double())

    def share(tensors):
        return [t.split(sizes)[rank] for t in tensors[:3]] + [mine(t) for t in tensors[3:]]

    x, weights, add, w_up, w_down, b_up, b_down = own = [
        t.detach().to(dtype).requires_grad_() for t in share(whole)
    ]
    ids, expected, grad = share([ids, expected, grad])
    options = dict(
        b_up=b_up,
        b_down=b_down,
        add=add,
        capacity=capacity,
        priority=weights,
        group=dist.group.WORLD,
    )
    out = distributed.expert_mlp(x, ids, weights, w_up, w_down, activation, **options)
    out.backward(grad)
    with torch.no_grad():
        inferred = distributed.expert_mlp(x, ids, weights, w_up, w_down, activation, **options)
    for a, b in zip(
        [out, inferred, *(t.grad for t in own)],
        [expected, expected, *share(expected_grads)],
        strict=True,
    ):
        assert_close(a, b, 0.03 if dtype == torch.bfloat16 else 1e-5)


def check_packed_and_adapted():
    x, ids, weights = torch.randn(9, 32), torch.randint(E, (9, K)), torch.rand(9, K)
    packed = [ty.quantize(torch.randn(E, rows, 32), "int4") for rows in (64, 32)]
    a, b = (torch.randn(E, *shape, requires_grad=True) for shape in ((2, 32), (64, 2)))
    expected = ty.expert_mlp(x, ids, weights, *packed, lora_up=ty.LoRA(a, b))
    count = E // dist.get_world_size()
    own = slice(dist.get_rank() * count, (dist.get_rank() + 1) * count)
    options = dict(group=dist.group.WORLD, lora_up=ty.LoRA(a[own], b[own]))
    got = distributed.expert_mlp(x, ids, weights, *(w[own] for w in packed), **options)
    assert_close(got, expected)
    grads = [torch.autograd.grad(y.sum(), a)[0][own] for y in (got, expected)]
    assert_close(grads[0], dist.get_world_size() * grads[1], 1e-5)


def test_packed_and_adapted_experts_match_one_process(run):
    run(check_packed_and_adapted)


def swiglu(rows):
    return reference.activate(rows, ty.Activation())


@pytest.mark.parametrize("capacity", [None, 4, 0])
@pytest.mark.parametrize(
    ("sizes", "ids_below", "dtype", "activation"),
    [
        ([40, 7, 1, 90], E + 2, torch.float32, ty.Activation()),
        ([40, 7, 1, 90], E, torch.bfloat16, ty.Activation()),
        ([12, 0, 5, 0], E, torch.float32, ty.Activation()),
        ([6, 6, 6, 6], 2, torch.float32, ty.Activation()),
        ([6, 0, 6, 6], 2, torch.float32, swiglu),
        ([0, 0, 0, 0], E, torch.float32, ty.Activation()),
    ],
    ids=["uneven", "bfloat16", "some send nothing", "some receive nothing", "unfused", "no tokens"],
)
def test_outputs_and_gradients_match_one_process(
    run, sizes, ids_below, capacity, dtype, activation
):
    run(check_against_one_process, sizes, ids_below, capacity, dtype, activation)


def small_problem(tokens=20):
    experts = mine(torch.randn(E, 2 * WIDTH, H)), mine(torch.randn(E, H, WIDTH))
    torch.manual_seed(1 + dist.get_rank())
    return torch.randn(tokens, H), torch.randint(E, (tokens, K)), torch.rand(tokens, K), *experts


def check_rows_sent():
    x, ids, *rest = small_problem()
    local, rank = E // dist.get_world_size(), dist.get_rank()
    for routing in ids, ids[:, :1] // local * local + ids % local:
        owners = enumerate((routing // local).tolist())
        pairs = {(token, owner) for token, row in owners for owner in row if owner != rank}
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            distributed.expert_mlp(x, routing, *rest, group=dist.group.WORLD)
        _, tokens, _, results = (call.args for call in spy.call_args_list)
        assert tokens[1].shape == results[0].shape == (len(pairs), H)


def test_a_token_travels_once_to_each_other_rank_and_returns_summed(run):
    run(check_rows_sent, sizes=(2, 4))


def check_overlap(factor):
    layer = MoE(H, WIDTH, E, K, shared_width=8, capacity_factor=factor, group=dist.group.WORLD)
    x = small_problem()[0].requires_grad_()
    runs = []
    for _ in range(2):
        with Events() as events:
            y = layer(x, stats=False)[0]
            runs.append([y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])])
        forward = "send send activate expert_mlp wait wait expert_mlp send wait"
        backward = "send wait expert_mlp send send expert_mlp activate wait wait"
        assert events.seen == f"{forward} {backward}".split()
    assert_all_equal(*runs)


class Events(TorchDispatchMode):
    """The order of sends, waits, the experts' passes and the shared expert's activation."""

    def __enter__(self):
        self.seen, carry = [], Splits.all_to_all

        def recorded(*arguments):
            self.seen.append("send")
            rows, work = carry(*arguments)
            return rows, mock.Mock(wait=lambda: self.seen.append("wait") or work.wait())

        self.patch = mock.patch.object(Splits, "all_to_all", recorded)
        self.patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function._opname.removesuffix("_backward")
        self.seen += [name] * (name in ("expert_mlp", "activate"))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("factor", [None, 2.0])
def test_the_shared_and_own_experts_run_while_rows_travel_and_repeat(run, factor):
    run(check_overlap, factor, sizes=(2, 4))


def check_a_trip():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    rows = torch.full((3 * ranks, H), rank + 1.0, requires_grad=True)
    trip = Splits(dist.group.WORLD, [3] * ranks, [3] * ranks)
    (arrived,) = AsyncAllToAll(trip, [rows], [True]).wait()
    senders = torch.arange(1.0, ranks + 1).repeat_interleave(3)[:, None].expand(-1, H)
    assert_all_equal([arrived, *torch.autograd.grad(arrived, rows, rows)], [senders, senders])


def test_rows_and_their_gradients_travel_on_every_back_end(run):
    run(check_a_trip)


def check_gradients_wanted_by_one_rank():
    x, *rest = small_problem()
    grads = []
    for wants in True, dist.get_rank() == 0:
        tokens = x.detach().requires_grad_(wants)
        distributed.expert_mlp(tokens, *rest, group=dist.group.WORLD).sum().backward()
        grads.append(tokens.grad)
    assert_all_equal(grads[1:], [grads[0] if dist.get_rank() == 0 else None])


def test_a_rank_that_wants_no_gradient_still_serves_the_others(run):
    run(check_gradients_wanted_by_one_rank)


def check_each_rank_asks_for_its_own_leaves(capacity):
    x, ids, weights, w_up, w_down = small_problem()
    inputs = [t.clone().requires_grad_() for t in (x, weights, w_up, w_down, x)]

    def gradients(leaves, wanted):
        x, weights, w_up, w_down, add = leaves
        options = dict(group=dist.group.WORLD, add=add, capacity=capacity)
        out = distributed.expert_mlp(x, ids, weights, w_up, w_down, **options)
        return torch.autograd.grad(out.square().sum(), wanted)

    expected = gradients(inputs, inputs)
    for first, others in (0, 2), (0, 4), (3, 4), (1, 3):
        own = first if dist.get_rank() == 0 else others
        frozen = [t if i == own else t.detach() for i, t in enumerate(inputs)]
        for leaves in inputs, frozen:
            assert_all_equal(gradients(leaves, inputs[own]), [expected[own]])


@pytest.mark.parametrize("capacity", [None, 6])
def test_each_rank_may_ask_for_other_gradients(run, capacity):
    run(check_each_rank_asks_for_its_own_leaves, capacity)


def check_bad_input_on_one_rank():
    x, ids, weights, w_up, w_down = small_problem()
    group, is_wrong = dist.group.WORLD, dist.get_rank() == 1
    good = dict(x=x, expert_ids=ids, weights=weights, w_up=w_up, w_down=w_down, group=group)
    layer = MoE(H, WIDTH, E, K, group=group)
    mistakes = [dict(x=x[:, 1:]), dict(x=None), dict(priority="best"), dict(capacity=2.5)]
    for capacity in None, 4:
        for mistake in mistakes:
            words = next(iter(mistake)) if is_wrong else r"failed on the group's ranks \[1\]"
            with pytest.raises((ValueError, TypeError), match=words):
                options = good | dict(capacity=capacity) | (mistake if is_wrong else {})
                distributed.expert_mlp(**options)
    with pytest.raises(ValueError, match="x has shape" if is_wrong else "failed on"):
        layer(x[:, int(is_wrong) :])
    with pytest.raises(ValueError, match=r"capacity .* must be the same on all ranks"):
        distributed.expert_mlp(**good, capacity=4 if is_wrong else None)
    assert layer(x)[0].isfinite().all()  # the ranks are still in step


def test_bad_input_on_one_rank_raises_on_all(run):
    run(check_bad_input_on_one_rank, sizes=(2, 4))


def check_wrappers_that_would_mix_experts(folder):
    layer = MoE(H, WIDTH, E, K, group=dist.group.WORLD, balance_bias=True)
    before, x = layer.w_up.detach().clone(), torch.randn(5, H)
    assert torch.equal(copy.deepcopy(layer)(x)[0], layer(x)[0])
    for model in layer, torch.compile(layer), torch.nn.Sequential(layer):
        for ignored in [], ["balance_bias"], ["w_up", "w_down"]:
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
            with pytest.raises(ValueError, match=r"MoE: .* tokenyard.distributed.data_parallel"):
                DistributedDataParallel(model)
    distributed.data_parallel(torch.compile(copy.deepcopy(layer)))

    if dist.get_rank() == 0:
        torch.save(layer.state_dict(), folder / "layer.pt")
    dist.barrier()
    state = torch.load(folder / "layer.pt", weights_only=False)
    refusal = pytest.raises(ValueError, match=r"MoE: .* torch.distributed.checkpoint")
    with refusal if dist.get_rank() > 0 else contextlib.nullcontext():
        layer.load_state_dict(state)

    mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
    with pytest.raises(ValueError, match=r"MoE: w_up .* without group="):
        fully_shard(layer, mesh=mesh)
    assert torch.equal(layer.w_up, before)


def test_nothing_takes_a_ranks_experts_for_a_copy_of_the_others(run, tmp_path):
    run(check_wrappers_that_would_mix_experts, tmp_path, sizes=(2, 4))


def check_sharded_start():
    from torch.distributed.tensor import Shard

    device = torch.get_default_device().type
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for experts, dim in (E, 0), (3, 0), (E, 1):
        whole, sharded = (
            MoE(H, WIDTH, experts, K, shared_width=4, device=d) for d in (None, "meta")
        )
        fully_shard(sharded, mesh=mesh, shard_placement_fn=lambda p, dim=dim: Shard(dim))
        for layer in whole, sharded.to_empty(device=device):
            torch.manual_seed(0)
            layer.reset_parameters()
        for a, b in zip(sharded.parameters(), whole.parameters(), strict=True):
            chunks = [*b.chunk(mesh.size(), dim), b[:0]]
            assert_close(a.to_local(), chunks[dist.get_rank()])


def test_a_sharded_layer_starts_from_the_meta_device_with_the_same_weights(run):
    run(check_sharded_start)


def check_refusals():
    x, ids, weights, w_up, w_down = small_problem()
    group, first = dist.group.WORLD, dist.get_rank() == 0
    with pytest.raises(ValueError, match="num_experts is 7, which does not divide"):
        MoE(H, WIDTH, 7, K, group=group)
    with pytest.raises(ValueError, match="local experts must be the same on all ranks"):
        distributed.expert_mlp(
            x, ids, weights, w_up[int(first) :], w_down[int(first) :], group=group
        )
    with pytest.raises(ValueError, match=r"capacity .* must be the same on all ranks"):
        MoE(H, WIDTH, E, K, capacity_factor=1.0, group=group)(x[: 20 if first else 3])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        out = distributed.expert_mlp(x.requires_grad_(), ids, weights, w_up, w_down, group=group)
        torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="w_up is split over ranks"):
        distributed.data_parallel(MoE(H, WIDTH, E, K, group=dist.new_subgroups(1)[0]))


def test_misuse_raises_on_all_ranks(run):
    run(check_refusals, sizes=(2, 4))


class Model(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        options = dict(shared_width=8, balance_bias=True, group=group)
        self.layers = torch.nn.ModuleList(MoE(H, WIDTH, E, K, **options) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            y, stats = layer(x)
            x = x + y
        return x, stats


def train(model, optimizer, batches):
    for x in batches:
        y, stats = model(x)
        (y.square().mean() + stats.z_loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same_weights(split, whole, group):
    for a, b in zip(split.parameters(), whole.parameters(), strict=True):
        assert_close(a, mine(b, group) if a.shape != b.shape else b, 1e-4)


def check_training():
    for build in Model, lambda group: MoE(H, WIDTH, E, K, group=group):
        models = []
        for group in dist.group.WORLD, None:
            torch.manual_seed(0)
            models.append(build(group))
        split, whole = models
        batches = torch.randn(3, 24, H)
        distributed.data_parallel(split)  # wrapping twice must not divide twice
        wrapped = distributed.data_parallel(split)
        train(wrapped, torch.optim.SGD(split.parameters(), 2.0), map(mine, batches))
        train(whole, torch.optim.SGD(whole.parameters(), 2.0), batches)
        assert_same_weights(split, whole, None)


def test_data_parallel_steps_match_one_process(run):
    run(check_training)


def check_clipping():
    split, whole, x = Model(dist.group.WORLD), Model(None), torch.randn(24, H)
    wrapped = distributed.data_parallel(split)
    wrapped(mine(x))[0].square().mean().backward()
    whole(x)[0].square().mean().backward()
    norm = distributed.clip_grad_norm_(wrapped.parameters(), 0.001)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.001), 1e-4)
    for a, b in zip(split.parameters(), whole.parameters(), strict=True):
        assert_close(a.grad, mine(b.grad) if a.shape != b.shape else b.grad, 1e-4)


def test_clipping_matches_one_process(run):
    run(check_clipping)


def check_checkpoints(folder):
    def start(group):
        model = Model(group)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        return (
            model,
            optimizer,
            {"model": model, "optimizer": distributed.OptimizerState(model, optimizer)},
        )

    saved, optimizer, state = start(dist.group.WORLD)
    whole, whole_optimizer, _ = start(None)
    batches = torch.randn(4, 24, H)
    train(distributed.data_parallel(saved), optimizer, map(mine, batches[:2]))
    dcp.save(state, checkpoint_id=folder)
    train(whole, whole_optimizer, batches)

    halves = dist.new_subgroups(max(dist.get_world_size() // 2, 1))[0]
    for group in None, halves, dist.group.WORLD:
        model, optimizer, state = start(group)
        dcp.load(state, checkpoint_id=folder)
        if group is None:
            train(model, optimizer, batches[2:])
        else:
            shares = [mine(batch, group) for batch in batches[2:]]
            train(distributed.data_parallel(model, process_group=group), optimizer, shares)
        assert_same_weights(model, whole, group)

    saved.load_state_dict(whole.state_dict())
    assert_same_weights(saved, whole, dist.group.WORLD)
    saved.load_state_dict(
        {**whole.state_dict(), "layers.0.w_up": torch.zeros_like(saved.layers[0].w_up)}
    )
    assert not saved.layers[0].w_up.any()


def test_training_resumes_from_a_checkpoint_at_another_group_size(run, tmp_path):
    run(check_checkpoints, tmp_path)


def check_torchs_checkpoints(folder):
    def start():
        model = distributed.data_parallel(Model(dist.group.WORLD))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def moments(optimizer):
        return [optimizer.state[p]["exp_avg"] for p in optimizer.param_groups[0]["params"]]

    batches = list(map(mine, torch.randn(2, 24, H)))
    saved, through_dcp, through_file = start(), start(), start()
    train(*saved, batches[:1])
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder / "dcp")
    state = dict(zip("mo", get_state_dict(*through_dcp), strict=True))
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(*through_dcp, model_state_dict=state["m"], optim_state_dict=state["o"])

    torch.save([part.state_dict() for part in saved], folder / f"{dist.get_rank()}.pt")
    own = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False)
    for part, part_state in zip(through_file, own, strict=True):
        part.load_state_dict(part_state)
    dist.barrier()
    if dist.get_rank() > 0:
        with pytest.raises(ValueError, match=r"torch\.save keeps one rank's experts only"):
            saved[1].load_state_dict(torch.load(folder / "0.pt", weights_only=False)[1])

    for run in saved, through_dcp, through_file:
        train(*run, batches[1:])
        for a, b in zip(moments(run[1]), moments(saved[1]), strict=True):
            assert_close(a, b)


def test_torchs_own_recipes_restore_each_ranks_optimizer_state(run, tmp_path):
    run(check_torchs_checkpoints, tmp_path)


def check_drift(capacity_factor):
    def steps(clip, scaler_type):
        torch.manual_seed(0)
        layer = MoE(H, WIDTH, E, K, group=dist.group.WORLD, capacity_factor=capacity_factor)
        model, optimizer = distributed.data_parallel(layer), torch.optim.SGD(layer.parameters(), 1)
        scaler = scaler_type(layer.w_up.device.type)
        for step, x in enumerate(torch.randn(3, 24, H)):
            optimizer.zero_grad()
            scaler.scale(model(mine(x))[0].square().sum()).backward()
            if clip is None and step == 0 and dist.get_rank() == 1:
                layer.w_up.grad[0, 0, 0] = torch.inf
            if clip is not None:
                scaler.unscale_(optimizer)
                clip(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    with pytest.raises(RuntimeError, match=r"tokenyard\.distributed\.clip_grad_norm_"):
        steps(torch.nn.utils.clip_grad_norm_, ShardedGradScaler)
    with pytest.raises(RuntimeError, match="ShardedGradScaler"):
        steps(None, torch.amp.GradScaler)
    steps(distributed.clip_grad_norm_, torch.amp.GradScaler)
    steps(None, ShardedGradScaler)


@pytest.mark.parametrize("capacity_factor", [None, 2.0])
def test_steps_that_let_the_routers_drift_are_refused_with_the_fix(run, capacity_factor):
    run(check_drift, capacity_factor, sizes=(2,))


def check_compiled_and_autocast():
    group, (x, *_) = dist.group.WORLD, small_problem()
    for factor in None, 4.0:
        x.requires_grad_(factor is not None)
        layer = MoE(H, WIDTH, E, E, capacity_factor=factor, group=group, shared_width=8)
        compiled = torch.compile(layer, fullgraph=factor is not None, backend="aot_eager")
        results = []
        for module, narrow in (layer, False), (compiled, False), (layer, True):
            with torch.autocast(x.device.type, torch.bfloat16, narrow):
                y = module(x)[0]
            results.append(
                [
                    y,
                    *torch.autograd.grad(
                        y.square().sum(), [*layer.parameters(), *[x] * x.requires_grad]
                    ),
                ]
            )
        for eager, traced, rounded in zip(*results, strict=True):
            assert_close(traced, eager)
            assert_close(rounded, eager, 0.05)


def test_compiles_and_runs_under_autocast(run):
    run(check_compiled_and_autocast, sizes=(1, 2))


def check_collectives_hold_no_graph():
    layer = MoE(H, WIDTH, E, K, group=dist.group.WORLD)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as send:
        layer(torch.randn(6, H, requires_grad=True))[0].sum().backward()
    held = [tensor for call in send.call_args_list for tensor in call.args[:2]]
    assert held and all(tensor.grad_fn is None for tensor in held)


def test_no_collective_keeps_the_process_group_alive(run):
    """A graph holds the group, and gloo aborts if one of its own threads is the last to drop it."""
    run(check_collectives_hold_no_graph, sizes=(2,))


def count_waits():
    """One rank poses as the first of two, and gets back whatever it sends."""
    x, ids, weights, w_up, w_down = (
        t.bfloat16().requires_grad_() if t.is_floating_point() else t for t in small_problem(500)
    )
    send = dist.all_to_all_single

    def to_itself(out, rows, *sizes, **options):
        return send(out, rows, **options)

    with (
        mock.patch.object(dist.ProcessGroup, "size", lambda _: 2),
        mock.patch.object(dist, "all_to_all_single", to_itself),
    ):
        for capacity, expected in (None, 1), (100, 0):
            torch.cuda.set_sync_debug_mode("warn")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                options = dict(group=dist.group.WORLD, capacity=capacity)
                distributed.expert_mlp(
                    x, ids, weights, w_up[:4], w_down[:4], **options
                ).sum().backward()
            torch.cuda.set_sync_debug_mode("default")
            assert sum("synchronizing" in str(warning.message) for warning in caught) == expected


@pytest.mark.gpu
def test_dropless_mode_waits_once_and_a_capacity_never(tmp_path):
    with contextlib.closing(Ranks(1, "nccl", tmp_path / "store")) as ranks:
        ranks.run(on_device, "cuda", count_waits)
