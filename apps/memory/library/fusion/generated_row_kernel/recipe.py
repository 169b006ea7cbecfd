"""Spells norms, softmax and losses as reductions and elementwise work, which then fuse with their neighbours."""

from functools import cache, partial

import torch

from apps.memory.recipes.graph import Node, Program, Stage, aten
from apps.memory.recipes.lowering import exponential_sum, is_float, mean, moments, reduced_dims, total
from apps.memory.recipes.primitives import cast, per_channel, reshape, wide

STAGE = Stage.REDUCTION
NO_REDUCTION, MEAN = 0, 1


def apply(program: Program) -> Program:
    exponentials = cache(partial(shifted_exponentials, program))  # A softmax and a loss may share theirs.

    def rule(node: Node) -> Node | None:
        if node.op == "cross_entropy_loss":
            result = cross_entropy(program, node, exponentials)
        elif node.op in RULES and not node.own and is_float(node) and node.source.rank:
            result = RULES[node.op](program, node, wide(node.source))
        elif node.op in ("softmax", "log_softmax", "logsumexp") and is_float(node) and node.source.rank:
            result = softmax(node, *exponentials(node.source, tuple(reduced_dims(node))))
        else:
            return None
        return result and cast(reshape(result, node.shape), node.dtype)

    return program.rewrite(rule)


def plain(program: Program, node: Node, x: Node) -> Node | None:
    dims = reduced_dims(node)
    if x.numel == node.numel:
        return None
    return mean(program, x, dims) if node.op == "mean" else total(program, node.op, x, dims)


def spread(program: Program, node: Node, x: Node) -> Node | None:
    count, correction = x.numel // node.numel, node.args.get("correction", node.args.get("unbiased"))
    freedom = count - (1 if correction is None else correction)
    if freedom <= 0 or count == 1:
        return None
    variance = moments(program, x, reduced_dims(node))[1] * (count / freedom)
    return aten.sqrt(variance) if node.op == "std" else variance


def euclidean(program: Program, x: Node, dims: list[int]) -> Node:
    return aten.sqrt(total(program, "sum", aten.square(x), dims))


def length(program: Program, node: Node, x: Node) -> Node | None:
    power, dims = node.args.get("ord", node.args.get("p")), reduced_dims(node)
    if power == 1:
        return total(program, "sum", aten.abs(x), dims)
    return euclidean(program, x, dims) if power == 2 else None


def standardized(program: Program, node: Node, x: Node, first: int) -> Node:
    centre, variance = moments(program, x, range(first, x.rank))
    return reshape((x - centre) * aten.rsqrt(variance + node["eps"]), node.shape)


def affine(x: Node, node: Node, by_channel: bool = False) -> Node:
    for name, operation in (("weight", aten.mul), ("bias", aten.add)):
        if vector := node.args.get(name):
            x = operation(x, per_channel(vector, x.rank) if by_channel else vector)
    return x


def layer_norm(program: Program, node: Node, x: Node) -> Node:
    return affine(standardized(program, node, x, x.rank - len(node["normalized_shape"])), node)


def group_norm(program: Program, node: Node, x: Node) -> Node:
    groups = reshape(x, [x.shape[0], node["num_groups"], x.shape[1] // node["num_groups"], *x.shape[2:]])
    return affine(standardized(program, node, groups, 2), node, by_channel=True)


def instance_norm(program: Program, node: Node, x: Node) -> Node | None:
    return affine(standardized(program, node, x, 2), node, by_channel=True) if node["use_input_stats"] else None


def rms_norm(program: Program, node: Node, x: Node) -> Node:
    eps = torch.finfo(torch.float32).eps if node["eps"] is None else node["eps"]
    power = mean(program, aten.square(x), range(x.rank - len(node["normalized_shape"]), x.rank))
    return affine(x * aten.rsqrt(power + eps), node)


def shifted_exponentials(program: Program, source: Node, dims: tuple[int, ...]) -> tuple[Node, Node, Node, Node]:
    """The largest value, what is left without it, the exponentials of that, and their sum."""
    x = wide(source)
    peak, denominator = exponential_sum(program, x, dims)
    return peak, x - peak, aten.exp(x - peak), denominator


def softmax(node: Node, peak: Node, shifted: Node, terms: Node, denominator: Node) -> Node:
    if node.op == "softmax":
        return terms * aten.reciprocal(denominator)
    if node.op == "log_softmax":
        return shifted - aten.log(denominator)
    return aten.where(aten.eq(peak, torch.inf), peak, peak + aten.log(denominator))


def cross_entropy(program: Program, node: Node, exponentials) -> Node | None:
    logits, target = node.source, node["target"]
    if logits.rank < 2 or target.dtype != torch.int64 or node["weight"]:
        return None
    if logits.dtype not in (torch.float32, torch.bfloat16, torch.float16) or not logits.numel:
        return None
    column = aten.unsqueeze(target, 1)
    ignored = aten.eq(column, node["ignore_index"])
    uncast = logits.source if logits.op == "_to_copy" else logits  # Else all of the cast would be stored.
    picked = cast(aten.gather(uncast, 1, aten.masked_fill(column, ignored, 0)), logits.dtype)
    peak, shifted, _, denominator = exponentials(logits, (1,))
    gap = peak - picked
    if smoothing := node["label_smoothing"]:
        gap = gap * (1 - smoothing) - mean(program, shifted, [1]) * smoothing
    losses = aten.masked_fill(aten.log(denominator) + gap, ignored, 0.0)
    if node["reduction"] == NO_REDUCTION:
        return losses
    dims = [0, *range(2, logits.rank)]
    loss = total(program, "sum", losses, dims)
    return loss / total(program, "sum", wide(aten.logical_not(ignored)), dims) if node["reduction"] == MEAN else loss


def binary_cross_entropy_with_logits(program: Program, node: Node, x: Node) -> Node | None:
    if node["pos_weight"]:
        return None
    losses = aten.clamp_min(x, 0.0) - x * wide(node["target"]) + aten.log1p(aten.exp(aten.neg(aten.abs(x))))
    return reduced_loss(program, node, losses * wide(node["weight"]) if node["weight"] else losses)


def pointwise_loss(program: Program, node: Node, x: Node) -> Node | None:
    target = wide(node["target"])
    gap, knee = aten.abs(x - target), node.args.get("beta", node.args.get("delta", 0))
    if node.op == "kl_div":
        if node["log_target"]:
            losses = aten.exp(target) * (target - x)
        else:
            losses = aten.masked_fill(target * aten.log(target), aten.eq(target, 0), 0.0) - target * x
    elif knee:
        losses = aten.where(aten.lt(gap, knee), aten.square(gap) * (0.5 / knee), gap - 0.5 * knee)
        losses = losses * knee if node.op == "huber_loss" else losses
    else:
        losses = aten.square(gap) if node.op == "mse_loss" else gap
    return reduced_loss(program, node, losses)


def reduced_loss(program: Program, node: Node, losses: Node) -> Node:
    if node["reduction"] == NO_REDUCTION:
        return losses
    dims = range(losses.rank)
    return mean(program, losses, dims) if node["reduction"] == MEAN else total(program, "sum", losses, dims)


def distance(program: Program, x: Node, y: Node, eps: float) -> Node:
    gap = x - y + eps
    return euclidean(program, gap, [gap.rank - 1])


def pairwise_distance(program: Program, node: Node, x: Node) -> Node | None:
    return distance(program, x, wide(node["x2"]), node["eps"]) if node["p"] == 2 else None


def triplet_margin_loss(program: Program, node: Node, anchor: Node) -> Node | None:
    positive, negative = wide(node["positive"]), wide(node["negative"])
    if node["p"] != 2 or not anchor.shape == positive.shape == negative.shape:
        return None
    near, far = (distance(program, anchor, other, node["eps"]) for other in (positive, negative))
    far = aten.minimum(far, distance(program, positive, negative, node["eps"])) if node["swap"] else far
    return reduced_loss(program, node, aten.clamp_min(near + node["margin"] - far, 0.0))


def cosine_similarity(program: Program, node: Node, x: Node) -> Node | None:
    y, dims = wide(node["x2"]), reduced_dims(node)
    if x.shape != y.shape:
        return None
    x, y = (z / aten.clamp_min(euclidean(program, z, dims), node["eps"]) for z in (x, y))
    return total(program, "sum", x * y, dims)


RULES = {
    **dict.fromkeys(["sum", "mean", "amax", "amin"], plain),
    **dict.fromkeys(["var", "std"], spread),
    **dict.fromkeys(["linalg_vector_norm", "norm"], length),
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"], pointwise_loss),
    **{rule.__name__: rule for rule in (layer_norm, group_norm, instance_norm, rms_norm)},
    **{rule.__name__: rule for rule in (pairwise_distance, triplet_margin_loss, cosine_similarity)},
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
}
