"""One spelling for each operation, so that a recipe has few cases to match."""

from dataclasses import replace

import torch

from apps.memory.recipes.graph import Node, aten

IDENTITIES = {"alias", "detach", "lift_fresh_copy", "lift_fresh", "contiguous", "clone"}
RESHAPES = {"view", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
CASTS = {"to", "_to_copy", "type_as"}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
SYNONYMS = {"_softmax": "softmax", "_log_softmax": "log_softmax"}


def canonical(node: Node) -> Node:
    if node.op in IDENTITIES or ("dropout" in node.op and (not node["train"] or not node["p"])):
        return node.source if isinstance(node.meta, torch.Tensor) else node
    found = _view(node) or _other(node)
    if found is None:
        return node
    return found if found in node.inputs else replace(found, meta=node.meta, own=False)


def _view(node: Node) -> Node | None:
    if node.op in RESHAPES and "dtype" not in node.args:
        return aten.reshape(node.source, node.shape)
    if node.op in ("expand_as", "broadcast_to"):
        return aten.expand(node.source, node.shape)
    if node.op in ("t", "numpy_T"):
        return aten.permute(node.source, list(reversed(range(node.rank))))
    if node.op in ("transpose", "mT") and node.rank:
        dims, first, second = list(range(node.rank)), node.args.get("dim0", -2), node.args.get("dim1", -1)
        dims[first], dims[second] = dims[second], dims[first]
        return aten.permute(node.source, dims)
    if node.op == "narrow" and isinstance(node["start"], int):
        return _piece(node.source, node["dim"], node["start"], node["length"])
    if node.op == "select":
        return aten.reshape(_library(_piece(node.source, node["dim"], node["index"], 1)), node.shape)
    if node.op == "item" and node.source.op in ("chunk", "split", "split_with_sizes"):
        pieces, dim = node.source, node.source["dim"]
        return _piece(pieces.source, dim, sum(p.shape[dim] for p in pieces.meta[: node["index"]]), node.shape[dim])
    return None


def _piece(x: Node, dim: int, start: int, length: int) -> Node:
    start += x.shape[dim] * (start < 0)
    return aten.slice(x, dim, start, start + length)


def _library(node: Node) -> Node:
    return replace(node, own=False)


def _other(node: Node) -> Node | None:
    if node.op in CASTS:  # A program has one device.
        return node.source if node.source.dtype == node.dtype else aten._to_copy(node.source, dtype=node.dtype)
    if node.op == "copy" and (node["src"].shape, node["src"].dtype) == (node.shape, node.dtype):
        return node["src"]
    if node.op in SYNONYMS and not node["half_to_float"]:
        return aten.call(SYNONYMS[node.op], node.source, node["dim"])
    if node.op in CONVOLUTIONS and node.source.rank == node["weight"].rank:
        return _convolution(node)
    if node.op in ("max", "min") and "other" in node.args:
        return aten.call(f"{node.op}imum", node.source, node["other"])
    if node.op in ("max", "min") and "dim" not in node.args:
        return aten.call(f"a{node.op}", node.source)
    if node.op == "item" and node["index"] == 0 and node.source.op in ("max", "min"):
        pair = node.source
        return aten.call(f"a{pair.op}", pair.source, [pair["dim"]], pair["keepdim"])
    return None


def _convolution(node: Node) -> Node | None:
    def each(name: str) -> list[int]:
        values = node.args.get(name, 0)
        values = [values] if isinstance(values, int) else list(values)
        return values * (node.rank - 2) if len(values) == 1 else values

    if isinstance(node["padding"], str):
        spans = [d * (k - 1) for d, k in zip(each("dilation"), node["weight"].shape[2:], strict=True)]
        if node["padding"] == "same" and any(span % 2 for span in spans):
            return None
        padding = [span // 2 * (node["padding"] == "same") for span in spans]
    else:
        padding = each("padding")
    geometry = each("stride"), padding, each("dilation"), "transpose" in node.op, each("output_padding")
    return aten.convolution(node.source, node["weight"], node["bias"], *geometry, node["groups"])
