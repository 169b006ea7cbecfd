import torch
import triton
import triton.language as tl


@triton.jit
def loss_kernel(logits, targets, losses, classes, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    v = tl.load(logits + row * classes + c, mask=c < classes, other=-float("inf")).to(tl.float32)
    target, top = tl.load(targets + row), tl.max(v)
    chosen = tl.load(logits + row * classes + target, mask=target != -100, other=0.0).to(tl.float32)
    loss = (top - chosen) + tl.log(tl.sum(tl.exp(v - top)))
    tl.store(losses + row, tl.where(target != -100, loss, 0.0))


def cross_entropy(logits, targets):
    rows, classes = logits.shape
    losses, block = logits.new_empty(rows, dtype=torch.float32), triton.next_power_of_2(classes)
    warps = min(16, max(1, block // 512))
    loss_kernel[(rows,)](logits.contiguous(), targets.contiguous(), losses, classes, BLOCK=block, num_warps=warps)
    return (losses.sum() / (targets != -100).sum()).to(logits.dtype)
