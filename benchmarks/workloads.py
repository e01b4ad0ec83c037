"""The shapes of each workload's parameters."""

import functools
import importlib
from itertools import pairwise

import torch

Shapes = list[tuple[int, ...]]


def _mlp(*widths: int) -> Shapes:
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


def _resnet50() -> Shapes:
    def conv(out: int, into: int, kernel: int) -> Shapes:
        return [(out, into, kernel, kernel), (out,), (out,)]  # with its batch norm

    shapes, channels = conv(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv(width, channels, 1) + conv(width, width, 3) + conv(4 * width, width, 1)
            if block == 0:
                shapes += conv(4 * width, channels, 1)
            channels = 4 * width
    return shapes + _mlp(2048, 1000)


def _gpt2(width: int = 768) -> Shapes:
    def linear(into: int, out: int) -> Shapes:
        return [(into, out), (out,)]

    norm: Shapes = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    block = norm + attention + norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *block * 12, *norm]


WORKLOADS: dict[str, Shapes] = {
    "tiny": _mlp(32, 64, 64, 10),
    "many": [(256,)] * 1000,
    "lora": [(8, 1024), (1024, 8)] * 224,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
}
# Shapes and arrangements that nothing was tuned to. They run only when named.
EXTRA_WORKLOADS: dict[str, Shapes] = {
    "odd": [(7 + 13 * i % 311, 1 + 29 * i % 97) for i in range(300)],
    "10000": [(1 + 37 * i % 200,) for i in range(10_000)],
    "vit-small": [
        (384, 3, 16, 16),
        (1, 197, 384),
        *([(384,)] * 6 + [(1152, 384), (1152,), (384, 384), (1536, 384), (1536,), (384, 1536)])
        * 12,
        (1000, 384),
    ],
    "mobile": [
        shape
        for width in (24, 40, 80, 112, 160) * 3
        for shape in (
            (6 * width, width, 1, 1),
            (6 * width, 1, 5, 5),
            (6 * width,),
            (width, 6 * width, 1, 1),
            (width, width, 3, 3),
        )
    ],
}


@functools.cache
def shapes_of(name: str) -> Shapes:
    """A workload of this file, or a library's model: timm:convnext_tiny, transformers:bert."""
    library, _, model = name.rpartition(":")
    if not library:
        return (WORKLOADS | EXTRA_WORKLOADS)[name]
    module = importlib.import_module(library)
    with torch.device("meta"):
        network = (
            module.create_model(model)
            if library == "timm"
            else module.AutoModel.from_config(module.AutoConfig.for_model(model))
        )
    return [tuple(param.shape) for param in network.parameters()]
