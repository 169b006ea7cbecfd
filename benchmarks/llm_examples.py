"""Writes the examples into a folder in bfloat16, at the sizes of a large model's inference, for `kernelhub bench`."""

import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
# A prefill of 4,096 tokens through a model like Llama 3 8B. The others are in bfloat16 already, and list workloads.
SIZES = {
    "capped_softmax": "TOKENS, VOCABULARY = 256, 128256",
    "causal_attention": "BATCH, HEADS, TOKENS, HEAD_WIDTH = 1, 32, 4096, 128",
    "conv_block": "BATCH, IN_CHANNELS, OUT_CHANNELS, SIDE = 32, 3, 64, 224",
    "cross_entropy": "TOKENS, VOCABULARY = 4096, 128256",
    "group_norm_silu": "BATCH, CHANNELS, SIDE, GROUPS = 8, 320, 128, 32",
    "layer_norm_gelu": "TOKENS, WIDTH = 4096, 4096",
    "linear_gelu_residual": "TOKENS, RANK, WIDTH = 4096, 64, 4096",
    "rms_norm": "TOKENS, WIDTH = 4096, 4096",
    "rotary_embedding": "BATCH, HEADS, TOKENS, HEAD_WIDTH = 1, 32, 4096, 128",
    "swiglu": "TOKENS, HIDDEN = 4096, 14336",
}
IN_BFLOAT16 = """

{sizes}
Wide, wide_inputs = Model, get_inputs


class Model(Wide):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bfloat16()


def get_inputs():
    return [x.bfloat16() if x.is_floating_point() else x for x in wide_inputs()]
"""


def main():
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for file in EXAMPLES.glob("*.py"):
        changes = IN_BFLOAT16.format(sizes=SIZES[file.stem]) if file.stem in SIZES else ""
        (folder / file.name).write_text(text := file.read_text() + changes)
        if file.stem == "causal_attention":  # Its bfloat16 reference is too imprecise for the judge.
            (folder / f"{file.stem}_float16.py").write_text(text.replace(".bfloat16()", ".half()"))


if __name__ == "__main__":
    main()
