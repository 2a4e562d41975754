"""What is computed and never measured: a model's bytes, its cache misses, and the cost model.

`__init__.pyi` lists all that the workbench takes from here, beside the public instruments.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
