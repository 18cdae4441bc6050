"""Runs the expert layer on a busy GPU, and compares its bits with those from an idle one.

Races between blocks, and between a kernel and the one that launches early behind it, show only when
other work shifts their timing. `make soak` runs this. It exits with 1 if any result differs.
"""

import argparse
import faulthandler
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

import tokenyard as ty

EXPERTS, HIDDEN, WIDTH, K = 32, 2048, 768, 4
FORMATS = ("fp8", "mxfp4", "int4", "nvfp4", "int8")


@cache
def stacks(format):
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    dense = [(torch.randn(shape) / shape[2] ** 0.5).bfloat16() for shape in shapes]
    return [ty.quantize(weight, format) for weight in dense] if format else dense


def offloaded(layer):
    """Five copies of a layer take turns in a cache for two and a half."""
    expert_cache = ty.ExpertCache(sum(weight.nbytes for weight in layer) * 5 // 2, "cuda")
    return [expert_cache.offload(*layer) for _ in range(5)]


def batch(tokens, skew):
    """Tokens, expert ids and routing weights. With a large skew, a few experts get every token."""
    ids = (torch.randn(tokens, EXPERTS) + skew * torch.randn(EXPERTS)).topk(K).indices.int()
    return torch.randn(tokens, HIDDEN).bfloat16(), ids, torch.rand(tokens, K)


class Case:
    """One form of the layer, with some batches and what an idle GPU makes of them."""

    def __init__(self, tokens, format=None, trains=False, rank=0, allow_fp8=False, offloads=False):
        self.name = f"{tokens} tokens, {format or 'bfloat16'}, rank {rank}, training {trains}"
        self.name += ", FP8 products" * allow_fp8 + ", offloaded" * offloads
        self.trains, self.allow_fp8, self.turns = (
            trains,
            allow_fp8,
            itertools.repeat(stacks(format)),
        )
        sizes = (rank, HIDDEN), (2 * WIDTH, rank), (rank, WIDTH), (HIDDEN, rank)
        self.factors = [torch.randn(EXPERTS, *size) / 30 for size in sizes if rank]
        self.batches = [batch(tokens, skew) for skew in (0, 1, 30)]
        self.expected = [self.run(*inputs) for inputs in self.batches]
        if offloads:
            self.turns = itertools.cycle(offloaded(stacks(format)))

    def layer(self, x, ids, weights, w_up, w_down, *factors):
        loras = (
            dict(lora_up=ty.LoRA(*factors[:2]), lora_down=ty.LoRA(*factors[2:])) if factors else {}
        )
        return ty.expert_mlp(
            x,
            ids,
            weights,
            w_up,
            w_down,
            ty.Activation(limit=1.0),
            add=x,
            allow_fp8=self.allow_fp8,
            **loras,
        )

    def run(self, x, ids, weights):
        def leaf(tensor):
            is_frozen = type(tensor) is not torch.Tensor or not tensor.is_floating_point()
            return tensor if is_frozen else tensor.detach().requires_grad_(self.trains)

        inputs = [leaf(tensor) for tensor in (x, ids, weights, *next(self.turns), *self.factors)]
        out, leaves = self.layer(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
        return [out.detach(), *(torch.autograd.grad(out, leaves, x) if leaves else ())]

    def differs(self, index, results):
        """The answer stays on the GPU, so that asking does not drain the stream."""
        pairs = zip(results, self.expected[index], strict=True)
        return torch.stack([(a != b).any() for a, b in pairs]).any()


def all_cases():
    """These reach every kernel of the layer."""
    return [
        *(Case(tokens) for tokens in (1, 16, 600)),
        Case(600, trains=True),
        *(Case(tokens, "int4", rank=8) for tokens in (3, 100)),
        Case(700, "int4", trains=True, rank=8),
        *(Case(2000, "fp8", trains=True, rank=rank, allow_fp8=True) for rank in (0, 8)),
        Case(1500, "fp8", allow_fp8=True),
        *(Case(tokens, "int4", offloads=True) for tokens in (1, 12, 600)),
        Case(700, "nvfp4", trains=True, rank=8, offloads=True),
        Case(300, offloads=True),
        *(Case(10, "fp8", offloads=offloads) for offloads in (False, True)),
        *(Case(2000, format, trains=True) for format in FORMATS),
        *(Case(tokens, format) for format in FORMATS for tokens in (1, 7, 40, 300, 1500)),
    ]


def graphs(cases, deadline):
    """Replays each case on a stream of its own, all at once."""
    captured = []
    for case in cases:
        inputs, graph = [t.clone() for t in case.batches[0]], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [case.run(*inputs) for _ in range(3)][-1]
        captured.append((case, inputs, graph, results, torch.cuda.Stream()))
    while time.time() < deadline:
        verdicts = []
        for case, inputs, graph, results, stream in captured * 3:
            index = random.randrange(len(case.batches))
            with torch.cuda.stream(stream):
                torch._foreach_copy_(inputs, case.batches[index])
                graph.replay()
                verdicts.append((case.name, case.differs(index, results)))
        torch.cuda.synchronize()
        yield from verdicts


def threads(cases, deadline):
    """Calls the cases from several threads, while large products compete for multiprocessors."""
    square = torch.randn(4096, 4096).bfloat16()
    torch.cuda.synchronize()

    def work(seed):
        draw, verdicts = random.Random(seed), []
        with torch.cuda.stream(stream := torch.cuda.Stream(priority=-(seed % 2))):
            while time.time() < deadline:
                square @ square
                for case in draw.choices(cases, k=8):
                    index = draw.randrange(len(case.batches))
                    verdicts.append(
                        (case.name, case.differs(index, case.run(*case.batches[index])))
                    )
                stream.synchronize()
        return verdicts

    with ThreadPoolExecutor(6) as pool:
        for verdicts in list(pool.map(work, range(6))):
            yield from verdicts


def chain(cases, deadline):
    """Feeds layers into each other with nothing between them, so that every launch is early."""

    def through(layers, x, wait):
        for case in layers:
            weights, ids = ty.route(x[:, :EXPERTS], K, score="sigmoid")
            wait()
            x = case.layer(x, ids, weights, *next(case.turns), *case.factors)
            wait()
        return x

    while time.time() < deadline:
        layers, x = random.choices(cases, k=16), batch(random.choice([1, 8, 9, 40, 400, 900]), 0)[0]
        expected = through(layers, x, torch.cuda.synchronize)
        torch.cuda._sleep(4 * 10**6)  # The whole chain is queued before it starts.
        yield f"a chain of {len(x)} tokens", (through(layers, x, lambda: None) != expected).any()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each of the three parts")
    seconds = parser.parse_args().seconds
    torch.manual_seed(0)
    random.seed(0)
    torch.set_default_device("cuda")
    cases, has_failed = all_cases(), False
    for part in graphs, threads, chain:
        faulthandler.dump_traceback_later(seconds + 60, exit=True)  # A hang is a failure too.
        verdicts = [(name, bool(differs)) for name, differs in part(cases, time.time() + seconds)]
        wrong = sorted({name for name, differs in verdicts if differs})
        print(f"{part.__name__}: {len(verdicts)} comparisons, wrong: {wrong or 'none'}", flush=True)
        has_failed |= bool(wrong) or not verdicts
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
