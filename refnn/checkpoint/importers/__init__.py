"""Other frameworks' files, read as data: nothing in them is run, and no framework is needed.

sources    a file's bytes, unpacked within a limit
arrays     from bytes to an Array, and NumPy's own formats
pickles    a pickle as a graph of the calls that it asks for
meanings   what the few calls that we know stand for
hdf5       HDF5, by way of `hdf5_server`, which has a process of its own
haiku, trax, keras   each framework's layout
anything   whichever of them a file turns out to be
"""
