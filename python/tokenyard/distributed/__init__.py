"""This is expert parallelism over `torch.distributed`, and what training with it needs."""

from tokenyard.distributed._data_parallel import data_parallel
from tokenyard.distributed._expert_parallel import expert_mlp
from tokenyard.distributed._gradients import clip_grad_norm_
from tokenyard.distributed._mesh import fully_shard
from tokenyard.distributed._optimizer import OptimizerState

__all__ = ["OptimizerState", "clip_grad_norm_", "data_parallel", "expert_mlp", "fully_shard"]
