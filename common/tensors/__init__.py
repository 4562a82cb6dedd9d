"""The layout of fragments, the codecs and their CPU kernels. Imports only `errors`."""

from typing import Literal

Codec = Literal["sparse", "ternary", "int2", "int4", "e3m0", "int8", "bf16", "fp32"]
