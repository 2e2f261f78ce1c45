"""The kernels of layers that keep a state of fixed size in place of KV.

Each value head of a delta net keeps a float32 matrix `S`, and each token does `S *= decay`, `u = beta * (v - S k)`,
`S += u k^T` and `o = S q`. Prompts take the same recurrence, since the rule's chunked form sums in another order.
This is one head of 128 values by 128 keys:

    | slab 0: values 0 to 31 | slab 1 | slab 2 | slab 3 |

    A slab, 16 KiB:   key 0   | v0 | v1 | ... | v31 |      one value per lane
                      key 1   | v0 | v1 | ... | v31 |
                      ...

A slab stays in the first-level cache for all of a sequence's tokens, so a pass reads and writes a state once. Drafted
tokens are applied to a copy on the stack, and their inputs wait beside the state. The next pass replays the accepted
ones, so a rejected draft costs no copy of the state.
"""
