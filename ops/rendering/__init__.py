"""The kernel that renders an image recipe to pixels.

It processes bands of `LANES` output rows, stored as [x][channel][row], so one vector holds one channel of one column.
Horizontal resampling and color steps then need no shuffles, and one final transposition writes NCHW or NHWC at equal
cost. Values are on the 0..1 scale.
"""
