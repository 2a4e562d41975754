"""The matrix product, from the plain loop to the tuned one. Read its files in this order:

reference.py    what the others compute, in plain NumPy
product.py      the operands, and where tiles lie in memory
matvec.py       the kernel: a loop over bands, tiles and tokens
panels.py       the inner loop, for one tile and one token
arithmetic.py   one quant block, in each weight format
scalings.py     how each format's scales and minimums enter the sum
levels.py       the dot products of codes that stand for entries of a table
floats.py       the dot products of weights that are floats
groups.py       the inner loop for several tokens
twins.py        the loops for two read streams

`step.py` has what all kernels share. `row_major.py` is the baseline without tiles, `lookup.py` is
for ternary weights, and `probes.py` measures the machine.
"""
