"""`nn.MoE` is a whole block: a router, its experts and an optional shared expert."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils import _pytree

from tokenyard._experts.activate import dense_mlp
from tokenyard._experts.activation import SWIGLU, AnyActivation, check_activation, up_parts
from tokenyard._experts.arguments import FLOATS, Layer, Linear
from tokenyard._experts.layer import run
from tokenyard._ops.plan import plan
from tokenyard._ops.route import Score, route
from tokenyard._ops.router_losses import router_losses
from tokenyard._runtime import checks
from tokenyard.distributed import _expert_parallel
from tokenyard.distributed._exchange import process_group, report_failure
from tokenyard.distributed._optimizer import watch_optimizers
from tokenyard.distributed._shards import (
    EXPERT_WEIGHTS,
    HoldsExperts,
    as_shard,
    is_dtensor,
    local_part,
    own_block,
    refuse_sharding,
    remember_grouped,
    watch_for_averaging,
)

_OP = "MoE"


class RoutingStats(NamedTuple):
    """This says how one call routed this rank's real tokens."""

    balance_loss: Tensor
    """A scalar, which is 1 when the load is even."""
    z_loss: Tensor
    """A scalar, which grows with the router's logits."""
    demand: Tensor
    """int32 `[E]`: the slots that asked for each expert, before capacity."""


_pytree._register_namedtuple(RoutingStats, serialized_type_name="tokenyard.nn.RoutingStats")


class _Routed(NamedTuple):
    logits: Tensor
    weights: Tensor
    ids: Tensor
    is_real: Tensor | None


class MoE(torch.nn.Module, HoldsExperts):
    """This is a router, its experts and an optional shared expert. `forward` changes no state.

    Args:
        hidden: H.
        width: I, each expert's inner width.
        num_experts: E, over all ranks.
        k: experts per token.
        activation: as in `expert_mlp`. A function takes `[R, 2I]`.
        shared_width: if not 0, the inner width of an expert that every token visits, unweighted.
        capacity_factor: each expert keeps the first `ceil(capacity_factor * T * k / E)` slots of a
            call. Under a group, T must then be the same on all ranks. None drops nothing.
        balance_bias: adds a float32 buffer `balance_bias` to the scores when choosing experts.
            Adjust it between steps with `update_bias_`.
        group: a process group, or a DeviceMesh of one dimension. Rank r then holds the r-th block
            of experts.
        router_dtype: the dtype that logits are computed in, under autocast too. None is x's.
        allow_fp8: as in `expert_mlp`. It matters once `w_up` and `w_down` are FP8 weights.
        score, renormalize, groups, top_groups, group_top, scale: as in `route`.

    >>> layer = MoE(hidden=16, width=8, num_experts=4, k=2)
    >>> y, stats = layer(torch.randn(3, 5, 16))
    >>> y.shape, stats.demand.sum().item()
    (torch.Size([3, 5, 16]), 30)
    """

    _version = 1  # The state dict's metadata records this.
    balance_bias: Tensor | None
    shared_up: Parameter | None
    shared_down: Parameter | None
    # Older pickles lack these two.
    router_dtype: torch.dtype | None = None
    allow_fp8 = False

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        k: int,
        *,
        activation: AnyActivation = SWIGLU,
        shared_width: int = 0,
        capacity_factor: float | None = None,
        balance_bias: bool = False,
        group: Any = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        score: Score = "softmax",
        renormalize: bool = False,
        groups: int = 1,
        top_groups: int = 1,
        group_top: int = 2,
        scale: float = 1.0,
        router_dtype: torch.dtype | None = None,
        allow_fp8: bool = False,
    ) -> None:
        super().__init__()
        self.hidden = checks.integer(_OP, "hidden", hidden, 1)
        self.width = checks.integer(_OP, "width", width, 1)
        self.num_experts = checks.integer(_OP, "num_experts", num_experts, 1)
        self.k = checks.integer(_OP, "k", k, 1, num_experts)
        group = None if group is None else process_group(_OP, group)
        checks.one_of(_OP, "router_dtype", router_dtype, (None, *FLOATS))
        self.router_dtype = router_dtype
        self.allow_fp8 = checks.boolean(_OP, "allow_fp8", allow_fp8)
        self.activation, self.capacity_factor, self.group = activation, capacity_factor, group
        self._routing: dict[str, Any] = dict(
            score=score,
            renormalize=renormalize,
            groups=groups,
            top_groups=top_groups,
            group_top=group_top,
            scale=scale,
        )
        self._check_options()

        def matrices(*shape: int) -> Parameter:
            return Parameter(torch.empty(shape, device=device, dtype=dtype))

        local = num_experts if group is None else num_experts // group.size()
        parts = up_parts(activation)
        self.router = torch.nn.Linear(hidden, num_experts, bias=False, device=device, dtype=dtype)
        self.w_up = matrices(local, parts * width, hidden)
        self.w_down = matrices(local, hidden, width)
        shares = checks.integer(_OP, "shared_width", shared_width) > 0
        self.register_parameter(
            "shared_up", matrices(parts * shared_width, hidden) if shares else None
        )
        self.register_parameter("shared_down", matrices(hidden, shared_width) if shares else None)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("balance_bias", bias if balance_bias else None)
        self.reset_parameters()

    def _check_options(self) -> None:
        check_activation(_OP, self.activation)
        factor = self.capacity_factor
        if factor is not None and not 0 <= checks.number(_OP, "capacity_factor", factor) < math.inf:
            raise ValueError(f"{_OP}: capacity_factor is {factor}, but must be None or at least 0")
        if self.group is not None and self.num_experts % self.group.size() != 0:
            raise ValueError(
                f"{_OP}: num_experts is {self.num_experts}, which does not divide by the group's "
                f"size, {self.group.size()}"
            )
        route(torch.empty(0, self.num_experts, device="cpu"), self.k, **self._routing)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights as `torch.nn.Linear` does, and zeroes the bias.

        Ranks with one seed get different experts, and the same weights however they are split
        or sharded.
        """
        if self.balance_bias is not None:
            self.balance_bias.zero_()
        if self.w_up.is_meta:
            return

        def draw(weight: Tensor, shape: torch.Size, part: Any, source: Any = None) -> None:
            """Fills `weight` with its part of a whole matrix."""
            whole = weight if weight.shape == shape else weight.new_empty(shape)
            whole.uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5, generator=source)
            if whole is not weight:
                weight.copy_(whole[tuple(part)])

        dense: list[Tensor | None] = [self.shared_up, self.shared_down]
        if is_dtensor(self.router.weight):
            dense.insert(0, self.router.weight)
        else:
            self.router.reset_parameters()
        for matrix in dense:
            if matrix is not None:
                local, part = local_part(matrix)
                draw(local, matrix.shape, part)
        first = 0 if self.group is None else self.group.rank() * len(self.w_up)
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(self.w_up.device)
        stacks = [(w.shape[1:], *local_part(w)) for w in (self.w_up, self.w_down)]
        for index in range(len(self.w_up)):
            if not any(held.start <= index < held.stop for _, _, (held, *_) in stacks):
                continue
            generator.manual_seed(seed + first + index)
            for shape, local, (held, *rest) in stacks:
                is_held = held.start <= index < held.stop
                matrix = local[index - held.start] if is_held else local.new_empty(shape)
                draw(matrix, shape, rest, generator)

    @overload
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        stats: Literal[True] = True,
    ) -> tuple[Tensor, RoutingStats]: ...

    @overload
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        stats: bool,
    ) -> tuple[Tensor, RoutingStats | None]: ...

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        stats: bool = True,
    ) -> tuple[Tensor, RoutingStats | None]:
        """Tokens `[..., H]` give a result of the same shape and dtype, and statistics.

        `mask` `[...]` is true for real tokens. The others visit the shared expert alone, take no
        capacity and count in no statistic. `stats=False` skips those, and gives None.
        `expert_ids` `[..., k]` replays a routing: they are weighed in place of the router's choice.
        """
        group = self.group
        experts: tuple[Any, Any] = self.w_up, self.w_down
        if self._mesh_group is not None:
            group = self._mesh_group
            experts = experts[0].to_local(), experts[1].to_local()
        try:
            logits, weights, ids, is_real = self._route(x, mask, expert_ids)
            capacity = self._capacity(x)
            needs_plan = stats or (group is None and capacity is not None)
            planned = plan(ids, self.num_experts, capacity=capacity) if needs_plan else None
        except Exception:
            if group is not None:
                report_failure(group, self.capacity_factor, experts[0])
            raise
        up, down = Linear(experts[0]), Linear(experts[1])
        layer = Layer(x, weights, up, down, self.activation, ids=ids, allow_fp8=self.allow_fp8)
        shared = self._shared(x)
        if group is not None:
            y = _expert_parallel.run(layer, group, capacity, "token", shared)
        else:
            add = None if shared is None else shared.compute()
            # Ids would stand for the slots that a capacity has dropped, too.
            y = run(layer._replace(add=add, ids=ids if capacity is None else None, plan=planned))
        if planned is None or not stats:
            return y, None
        losses = router_losses(logits, planned.demand, is_real, self._routing["score"])
        return y, RoutingStats(*losses, planned.demand)

    def route(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gives the weights and ids `[..., k]` that `forward` would use, before any capacity.

        A masked token's ids are -1.
        """
        routed = self._route(x, mask)
        return routed.weights, routed.ids

    def _route(self, x: Tensor, mask: Tensor | None, expert_ids: Tensor | None = None) -> _Routed:
        checks.tensor(_OP, "x", x)
        checks.like(_OP, "x", x, (*x.shape[:-1], self.hidden), "w_up", self.w_up)
        if x.dtype != self.w_up.dtype and not torch.is_autocast_enabled(x.device.type):
            raise ValueError(f"{_OP}: x has dtype {x.dtype}, but w_up has {self.w_up.dtype}")
        if mask is not None:
            checks.like(_OP, "mask", mask, x.shape[:-1], "x", x)
        real = None if mask is None else mask[..., None] != 0
        logits = self._logits(x if real is None else x.where(real, 0))  # Padding may hold NaN.
        weights, ids = route(
            logits, self.k, bias=self.balance_bias, expert_ids=expert_ids, **self._routing
        )
        return _Routed(logits, weights, ids if real is None else ids.where(real, -1), real)

    def _logits(self, x: Tensor) -> Tensor:
        """The router is called as a module, so that its hooks and any adapter on it run."""
        if (dtype := self.router_dtype) is None:
            logits: Tensor = self.router(x)
        else:
            wide = {name: value.to(dtype) for name, value in self.router.named_parameters()}
            with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
                logits = torch.func.functional_call(self.router, wide, (x.to(dtype),))
        return logits

    def _capacity(self, x: Tensor) -> int | None:
        factor, tokens = self.capacity_factor, math.prod(x.shape[:-1])
        return None if factor is None else math.ceil(factor * tokens * self.k / self.num_experts)

    def _shared(self, x: Tensor) -> _expert_parallel.Deferred | None:
        up, down = self.shared_up, self.shared_down
        if up is None or down is None:
            return None
        return _expert_parallel.Deferred(
            partial(dense_mlp, x, up, down, self.activation), (up, down)
        )

    def extra_repr(self) -> str:
        return (
            f"hidden={self.hidden}, width={self.width}, num_experts={self.num_experts}, k={self.k}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` puts its DTensors in place through here."""
        if name in EXPERT_WEIGHTS and self.group is not None:
            refuse_sharding(name, value, self.group)
        # This is over the experts alone.
        is_gathered = is_dtensor(value) and value.device_mesh.ndim == 1
        if name in EXPERT_WEIGHTS and self._mesh_divisor and is_gathered:
            self._mesh_divisor.attach(value)
        super().__setattr__(name, value)
        if name == "group":
            self._guard_experts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for key in [key for key, hook in self._state_dict_hooks.items() if hook is _mark_shards]:
            del self._state_dict_hooks[key]
        self._guard_experts()

    def _guard_experts(self) -> None:
        """Keeps PyTorch from taking this rank's experts for a copy of the other ranks'."""
        if self.group is not None:
            remember_grouped(self)
            watch_for_averaging()
            watch_optimizers()

    def __deepcopy__(self, memo: dict[int, Any]) -> "MoE":
        """A copy shares the process group."""
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts leave the bias alone: in half precision, its small steps would be lost."""
        before = self.balance_bias
        super()._apply(fn, recurse)
        after = self.balance_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.balance_bias = before.to(after.device, torch.float32)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in EXPERT_WEIGHTS if self.group is not None):
            destination[key] = as_shard(destination[key], self.group)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in EXPERT_WEIGHTS:
            key = prefix + name
            if key in state and self.group is not None:
                state[key] = own_block(state[key], self.group, self.num_experts)
        if isinstance(bias := state.get(prefix + "balance_bias"), Tensor):
            state[prefix + "balance_bias"] = bias.float()
        super()._load_from_state_dict(state, prefix, *rest)


def _mark_shards(*arguments: Any) -> None:
    """Layers that releases 0.1 and 0.2 pickled name this hook. Loading takes it off them."""
