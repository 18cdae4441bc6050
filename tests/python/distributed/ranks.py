"""A group of processes on loopback that stays up for several tests."""

import datetime
import os
import traceback

import torch
import torch.distributed as dist
import torch.multiprocessing

PATIENCE = 120
SLOW_IMPORTS = ["tokenyard", "torch._dynamo", "torch.distributed.fsdp", "pytest"]


def _serve(rank, size, backend, store, inbox, outbox):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{store}", datetime.timedelta(seconds=PATIENCE / 2), size, rank
    )
    for function, arguments in iter(inbox.get, None):
        torch.manual_seed(0)
        try:
            function(*arguments)
            outbox.put("")
        except BaseException:
            outbox.put(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, backend, store):
        context = torch.multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.inboxes, self.outbox = [context.Queue() for _ in range(size)], context.Queue()
        self.processes = [
            context.Process(
                target=_serve, args=(rank, size, backend, store, inbox, self.outbox), daemon=True
            )
            for rank, inbox in enumerate(self.inboxes)
        ]
        self.is_broken = False
        for process in self.processes:
            process.start()

    def run(self, function, *arguments):
        """Calls a module's function on every rank. After a failure, the ranks are out of step."""
        assert not self.is_broken, "an earlier test failed on these ranks"
        self.is_broken = True
        for inbox in self.inboxes:
            inbox.put((function, arguments))
        for _ in self.inboxes:
            failure = self.outbox.get(timeout=PATIENCE)
            assert not failure, failure
        self.is_broken = False

    def close(self):
        for inbox in self.inboxes:
            inbox.put(None)
        for process in self.processes:
            process.join(0 if self.is_broken else PATIENCE)
            process.kill()


def on_device(device, check, *arguments):
    with torch.device(device):
        check(*arguments)
