"""An executable specification of how neural-network frameworks behave."""

import os

# In a checkout, `backends/` and `conformance/` stand beside this package rather than in it.
if not os.path.isdir(os.path.join(__path__[0], "backends")):
    __path__.append(os.path.dirname(__path__[0]))
