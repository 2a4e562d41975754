"""One folder for each kind of node. `dense/` is a good first example, and `kinds.py` lists them.

node.py      what it is: its fields, its weights, its forward pass in plain NumPy, and what it
             declares to the rest of the project. It imports neither Numba nor torch.
tasks.py     `lower`, which writes its tasks into a plan, and `OPERATORS`, which gives each
             task's memory accesses and its cost
kernel.py    the compiled loops of those tasks, if matrix products are not enough
in_torch.py  `forward`, the same pass in torch, for training
"""
