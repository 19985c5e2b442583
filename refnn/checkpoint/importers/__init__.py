"""Other frameworks' files, read as data: nothing in them is run, and no framework is needed.

sources     a file's bytes, unpacked within a limit
arrays      from bytes to an Array
pickles     a pickle as a graph of the calls that it asks for
allowlist   the plain values that the permitted calls stand for
npy         NumPy's own formats
hdf5        HDF5, by way of `hdf5_server`, which has a process of its own
haiku, trax, keras   each framework's layout; `keras_weights` names a layer's weights
dispatch    whichever of them a file turns out to be
"""
