"""Paged attention, and the layout of its keys and values.

By default a key or a value is 16-bit codes under one float32 scale. This is one head of a page, with `d` dimensions:

    | subpage 0: positions 0 to 15 | subpage 1: positions 16 to 31 |

    A subpage:   keys     dimensions 0, 1     | p0 p0 | p1 p1 | ... | p15 p15 |      one position per lane
                          dimensions 2, 3     | p0 p0 | p1 p1 | ... | p15 p15 |
                          ...
                          scales              | p0    | p1    | ... | p15     |
                 values   positions 0, 1      | 0 0   | 1 1   | ... | d-1 d-1 |      one dimension per lane
                          positions 2, 3      | 0 0   | 1 1   | ... | d-1 d-1 |
                          ...
                          scales              | p0    | p1    | ... | p15     |

Scores and weighted values are then both sums down the lanes, never across them. No sum can overflow: the codes of
queries and keys have a bounded length, a value's scale is folded into its softmax weight, and a row's weights in a
segment are coded under one scale.

Sequences that have a whole segment of cached prefix in common read it once. Each token's results wait in a buffer and
are folded left to right as ever. This needs a short chunk, no window, and room among `WAITING_RESULTS`.
"""
