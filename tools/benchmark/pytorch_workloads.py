"""The two programs that pytorch.py times. Each does the same work in every process.

`steps` queues one pass, a step at a time, and yields each step's result without waiting for it.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def digest(results: Iterable[Tensor], after: str) -> str:
    """A hash of every bit of `results`, and of the hash of those that came before."""
    values = torch.cat([result.float().flatten() for result in results])
    if not values.isfinite().all():
        raise ArithmeticError("the results are not finite, so their being equal would say nothing")
    return hashlib.sha256(after.encode() + bytes(values.view(torch.uint8).tolist())).hexdigest()


class TransformerBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project_in(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project_out(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Gpt(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        blocks = [TransformerBlock(width) for _ in range(layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.words) + self.places[: tokens.shape[1]]
        return functional.linear(self.blocks(x), self.words)


class Training:
    """GPT-2's 124 million parameters, in bfloat16 with AdamW, at a new length each step."""

    def __init__(self, device: str, tiny: bool) -> None:
        vocabulary, context, width, layers = (64, 32, 64, 1) if tiny else (50304, 1024, 768, 12)
        lengths = random.Random(1).sample(range(context // 4, context + 1), 3 if tiny else 24)
        self.device = device
        with torch.device(device):
            self.model = Gpt(vocabulary, context, width, layers)
            self.batches = [torch.randint(vocabulary, (8, length + 1)) for length in lengths]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def steps(self) -> Iterator[Tensor]:
        for batch in self.batches:
            with (
                torch.autocast(self.device, torch.bfloat16),
                sdpa_kernel(SDPBackend.FLASH_ATTENTION),
            ):
                loss = functional.cross_entropy(
                    self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
                )
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            yield loss.detach()


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(True), convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.path(x).add_(self.shortcut(x)).relu_()


def resnet(width: int, depths: list[int]) -> nn.Module:
    layers = [convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    widths = [width << stage for stage, depth in enumerate(depths) for _ in range(depth)]
    layers += map(ResidualBlock, [width, *widths], widths)
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)
    )


class Inference:
    """ResNet-34, on requests of varying batch and resolution dealt to the streams in turn."""

    def __init__(
        self,
        device: str,
        tiny: bool,
        streams: int = 4,
        batches: Sequence[int] = (8, 24, 64, 128),
        sides: Sequence[int] = (160, 256, 384),
    ) -> None:
        chance = random.Random(2)
        if tiny:
            batches, sides = (1, 2), (16, 32)
        self.requests = [(batch, side) for batch in batches for side in sides] * (1 if tiny else 5)
        chance.shuffle(self.requests)
        self.device = device
        self.backend = torch.get_device_module(device)
        self.streams = [self.backend.Stream() for _ in range(streams)]
        with torch.device(device):
            model = resnet(8, [1, 1]) if tiny else resnet(64, [3, 4, 6, 3])
        self.model = model.eval().requires_grad_(False)

    def steps(self) -> Iterator[Tensor]:
        for number, (batch, side) in enumerate(self.requests):
            with self.backend.stream(self.streams[number % len(self.streams)]):
                shape = (batch, 3, side, side)
                scores = self.model(torch.randn(shape, device=self.device)).sum(1)
            yield scores
