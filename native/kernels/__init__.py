"""Generators of LLVM vector code. Their Python loops unroll; `Emitter.loop` makes a real one.

Every kernel is `void kernel(int64 *arguments, int64 tile, int64 worker)`, and allocates nothing.

Glossary:
    operation    One row of the table: a kernel, its arguments and a count of tiles.
    phase        One or more operations whose tiles run side by side.
    tile         What a worker claims, and one call of a kernel does. In a matmul it is 8 to 32 output rows.
    seat         A worker's place: its CPU, L3 group and NUMA node.
    share        The tiles that a worker takes before it steals from others.
    portion      The tiles of a matrix, or the KV, that one NUMA node's memory holds.
    panel        The rows of a matmul's tile that fill one vector, one row per lane.
    strip        Up to 2,048 columns of a tile, which stay in the cache while all rounds use them.
    round        One sweep over a strip's weights, for as many tokens as have room in the registers.
    block        32 to 256 quantised weights of one row under one scale, as GGUF stores them.
    field        A named array in a block, such as its scale or its nibbles. A word is an element of four bytes.
    code         A weight's stored integer.
    group        16 or 32 weights of a block that share an integer factor. In MoE, the rows routed to one expert.
    octet        Eight consecutive weights of a codebook format, which one look-up gives as a word of nibbles.
    quad         Four consecutive codes, one per byte: what a lane of `vpdpbusd` or `sdot` multiplies.
    lap          64 weights of a larger block: one iteration of the loop over it.
    stripe       One of four distant streams in which a repacked matrix keeps its words.
    subpage      16 positions of a KV page, whose keys lie across lanes.
    segment      256 positions. Attention computes each alone, and folds the results left to right.
    query chunk  Consecutive tokens within one page, with the segments that they attend to.
    sharer       A token that reads a segment together with other sequences' tokens.
    slab         32 values of a recurrent head's state, by all its keys.
    bucket       64 logits, whose maximum the sampler keeps so that it can skip them.

Weights are repacked once, so that each output row owns one lane. They stay exactly those that llama.cpp decodes, except
that MXFP4's two denormal scales, for weights below 1e-37, are zero. This is Q4_K on AVX2, with two panels of 8 rows:

In the file, a block of one row (144 bytes):

    | scale | minimum | factors: 3 words | nibbles: words w0 w1 w2 ... w31 |

Repacked, each element stands beside the same element of the tile's other rows:

    w0 = | row 0 | row 1 | ... | row 7 | row 8 | ... | row 15 |
         '------ panel 0: one load ----'------ panel 1 -------'

A node's portion of the matrix is five streams, one after another:

               tile 0, block 0                tile 0, block 1   ...   tile 1, block 0
    stripe 0 | w0 w4 w8  ... w28            | w0 w4 ...       | ... | w0 w4 ...
    stripe 1 | w1 w5 w9  ... w29            | w1 w5 ...       | ... | w1 w5 ...
    stripe 2 | w2 w6 w10 ... w30            | w2 w6 ...       | ... | w2 w6 ...
    stripe 3 | w3 w7 w11 ... w31            | w3 w7 ...       | ... | w3 w7 ...
    the rest | scale minimum factors        | scale ...       | ... | scale ...

A weight is `scale * factor * (code - offset) + bias * bias_factor`. Activations are quantised to bytes, token by token.
The format reads a block's codes, factors and scales; `Isa.block_dots` sums the integer products exactly; and
`matmul/inner_loop.py` scales the sum, the only step that rounds. So an instruction set may add in any order.
"""
