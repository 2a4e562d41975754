"""The Jupyter workbench over cflow.

The names in `__all__` are public, and are kept. Every submodule is private.

`__init__.pyi` lists the names. A module is imported when one of its names is first used, so that
the command line does not wait for the widgets.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
