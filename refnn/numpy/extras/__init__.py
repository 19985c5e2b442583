"""The rest of `refnn.numpy`, written in its basic functions and imported when first used."""

from refnn.lazy import export_files
from refnn.numpy.extras.aliases import *
from refnn.numpy.extras.calculus import *
from refnn.numpy.extras.digits import *
from refnn.numpy.extras.elementary import *
from refnn.numpy.extras.grids import *
from refnn.numpy.extras.joining import *
from refnn.numpy.extras.kinds import *
from refnn.numpy.extras.mapping import *
from refnn.numpy.extras.nans import *
from refnn.numpy.extras.products import *
from refnn.numpy.extras.searching import *
from refnn.numpy.extras.sets import *
from refnn.numpy.extras.standard import *
from refnn.numpy.extras.statistics import *

export_files(globals())
