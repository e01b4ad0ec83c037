"""Tells which of a model's parameters are hidden matrices, as Muon wants them."""

import re

from torch import Tensor, nn

_CONVOLUTIONS = nn.modules.conv._ConvNd
_HEAD_NAME = re.compile(r"(^|[._])(head|classifier|score|output)$")
# In the name of a parameter itself: tables and vectors that no module of torch marks as such.
_NOT_HIDDEN = ("embed", "token", "pos_", "bias", "A_log")


def hidden_weights(model: nn.Module) -> dict[Tensor, str | None]:
    """Each with Muon's `matrices`. A weight that is tied to a table or a head is not hidden."""
    others = {param for head in _heads(model) for param in head.parameters()}
    convolutions = (each for each in model.modules() if isinstance(each, _CONVOLUTIONS))
    filters = {param for module in convolutions for param in module.parameters()}
    hidden: dict[Tensor, str | None] = {}
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_table:  # with what adapts it
            others.update(module.parameters())
        for name, param in module.named_parameters(recurse=False):
            if getattr(param, "_fsdp_flattened", False):
                raise ValueError(
                    "fused_optim: Muon needs whole matrices, but FullyShardedDataParallel has "
                    "flattened this model's. Use fully_shard."
                )
            is_vector = sum(size > 1 for size in param.shape) < 2
            if is_vector or "Norm" in type(module).__name__ or any(x in name for x in _NOT_HIDDEN):
                others.add(param)
            elif param.dim() == 2:
                hidden[param] = None
            else:
                is_filter = param in filters or param.dim() > 3
                hidden[param] = "flattened" if is_filter else "stacked"
    return {param: matrices for param, matrices in hidden.items() if param not in others}


def _heads(model: nn.Module) -> list[nn.Module]:
    """What the model itself says, as transformers' and timm's do, layers named like a head, and
    the last layer, unless that is in a numbered block and there is another head."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | _CONVOLUTIONS)
    }
    answers = [
        ask()
        for module in model.modules()
        for method in ("get_output_embeddings", "get_classifier")
        if (ask := getattr(module, method, None))
    ]
    heads = [
        head
        for answer in answers
        for head in (answer if isinstance(answer, tuple) else [answer])
        if isinstance(head, nn.Module) and list(head.parameters())
    ]
    unnumbered = [name for name in layers if not any(map(str.isdigit, name.split(".")))]
    heads += [layers[name] for name in unnumbered if _HEAD_NAME.search(name)]
    for last in list(layers)[-1:]:
        if not heads or last in unnumbered:
            heads.append(layers[last])
    return heads
