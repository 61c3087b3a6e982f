"""The programs whose traces record.py makes. Each yields after a step, and most never end."""

import itertools
import random
from collections.abc import Callable, Iterator

import cupy
import torch
from pytorch_workloads import Inference, TransformerBlock, convolution
from torch import Tensor, nn
from torch.nn import functional


def vision_on_eight_streams() -> Iterator[object]:
    """Image inference. cuDNN plans each new shape, which is slow, so there are only a few dozen."""
    workload = Inference("cuda", False, 8, (1, 3, 8, 12, 20, 32, 48), (160, 224, 288, 384))
    torch.cuda.synchronize()  # The weights were made on another stream than those that read them.
    yield from workload.steps()


def train(model: nn.Module, loss_of_a_batch: Callable[[], Tensor]) -> Iterator[object]:
    optimizer = torch.optim.Adam(model.cuda().parameters(), lr=1e-4)
    while True:
        loss_of_a_batch().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield None


def unet() -> Iterator[object]:
    """Trains a U-Net on crops of changing size."""
    widths = [3, 48, 96, 192, 384]
    down = nn.ModuleList(convolution(a, b, 3, 2) for a, b in itertools.pairwise(widths))
    up = nn.ModuleList(convolution(2 * b, a, 3) for a, b in itertools.pairwise(widths))
    chance = random.Random(3)

    def loss() -> Tensor:
        height, width = chance.choices((192, 256, 320, 448), k=2)
        images = x = torch.randn(24, 3, height, width, device="cuda")
        skipped = []
        for layer in down:
            x = functional.silu(layer(x))
            skipped.append(x)
        for layer in reversed(up):
            x = functional.interpolate(torch.cat([x, skipped.pop()], 1), scale_factor=2)
            x = functional.silu(layer(x))
        return functional.mse_loss(x, images)

    yield from train(nn.ModuleList([down, up]), loss)


def experts() -> Iterator[object]:
    """Trains a mixture of experts, in which each expert gets a new number of tokens each time."""
    width, count = 512, 8
    blocks = nn.ModuleList(TransformerBlock(width) for _ in range(3))
    routers = nn.ModuleList(nn.Linear(width, count) for _ in blocks)
    specialists = nn.ModuleList(
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(count)
    )
    chance = random.Random(4)

    def loss() -> Tensor:
        x = torch.randn(16, chance.randrange(200, 900), width, device="cuda")
        for block, router in zip(blocks, routers, strict=True):
            tokens = block(x).flatten(0, 1)
            weights, chosen = router(tokens).softmax(1).max(1)
            for number, specialist in enumerate(specialists):
                rows = (chosen == number).nonzero().flatten()
                tokens = tokens.index_add(0, rows, specialist(tokens[rows]) * weights[rows, None])
            x = tokens.view_as(x)
        return x.square().mean()

    yield from train(nn.ModuleList([blocks, routers, specialists]), loss)


def graph_network() -> Iterator[object]:
    """Trains a network on graphs of changing size, which a second stream makes ahead of it."""
    width = 128
    layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(4))
    chance = random.Random(5)
    loader = torch.cuda.Stream()

    def load() -> tuple[Tensor, Tensor]:
        nodes = int(5_000 * 16 ** chance.random())
        with torch.cuda.stream(loader):
            edges = torch.randint(nodes, (2, nodes * chance.randrange(3, 12)), device="cuda")
            return torch.randn(nodes, width, device="cuda"), edges

    ahead = [load()]

    def loss() -> Tensor:
        torch.cuda.current_stream().wait_stream(loader)
        x, edges = ahead.pop()
        for tensor in (x, edges):
            tensor.record_stream(torch.cuda.current_stream())
        ahead.append(load())
        for layer in layers:
            messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()
            x = functional.layer_norm(x.index_add(0, edges[1], messages), [width])
        return x[:, 0].mean()

    yield from train(layers, loss)


def clustering() -> Iterator[object]:
    """Runs k-means in CuPy on data of changing size, and keeps the last few results."""
    chance = random.Random(6)
    results: list[object] = []
    while True:
        count, dimensions = int(20_000 * 30 ** chance.random()), chance.choice((8, 24, 64))
        points = cupy.random.random((count, dimensions), dtype=cupy.float32)
        centres = points[: chance.randrange(4, 100)].copy()
        for _ in range(4):
            nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
            members = (nearest[:, None] == cupy.arange(len(centres))).astype(cupy.float32)
            centres = members.T @ points / (members.sum(0)[:, None] + 1)
        results = [*results[-5:], points[cupy.argsort(nearest)]]
        yield None


PROGRAMS: dict[str, Callable[[], Iterator[object]]] = {
    "vision-eight-streams": vision_on_eight_streams,
    "unet-train": unet,
    "experts-train": experts,
    "graph-train": graph_network,
    "cupy-clustering": clustering,
}
