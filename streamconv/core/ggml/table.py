"""The block type of each dtype that can be decoded."""

from streamconv.core.ggml.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from streamconv.core.ggml.simple import MXFP4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

BLOCK_TYPES = {each.dtype: each() for each in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, MXFP4)}
