import torch.nn.functional as F
from torch import nn


class LastToken(nn.Module):
    """head(x + causal_attention(query(x), key(x), value(x)))[:, -1]"""

    def __init__(self, width, classes):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        last = x[:, -1:]
        q, k, v = self.query(last), self.key(x), self.value(x)
        mixed = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])  # It sees every key.
        return self.head(last[:, 0] + mixed[:, 0, 0])
