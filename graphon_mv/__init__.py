"""The graphon McKean-Vlasov limit of projected noisy SGD.

The public names are listed in ``__init__.pyi``, and each is imported on first use.
"""

from importlib.metadata import version

import lazy_loader

__version__ = version("graphon-mv")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
