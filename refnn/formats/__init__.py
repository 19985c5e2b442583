"""How floats become a few bits, and how those bits are stored.

protocol   any function of an array can be a quantizer, and may say how many bits it leaves
quantizer  the usual kind: values, a made-up slope, and a number of bits
packed     an array of two values as bits, which decodes itself
reading    the one way in which a weight, latent or packed, is read through its quantizer
"""

from refnn.formats.quantizer import Quantizer

__all__ = ["Quantizer"]
