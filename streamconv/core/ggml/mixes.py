"""The values of --quantize: which block type llama-quantize gives each matrix of a model."""

from typing import NamedTuple

from streamconv.core.dtypes import F16, DType
from streamconv.core.ggml.types import Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0

# For a row that is no multiple of 256. The wider type makes up for its simpler scales.
_FALLBACKS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}


class MatrixPlace(NamedTuple):
    """Where a matrix is in its model, which is all that a mix goes by."""

    kind: str  # GGUF's name without the layer, such as attn_v. A tied embedding is the `output`
    layer: int
    layers: int
    experts: int
    is_70b: bool  # as llama.cpp classes it

    @property
    def is_favoured(self) -> bool:
        """Whether it is in the first or the last eighth of the layers, or in every third layer between them."""
        eighth = self.layers // 8
        return not eighth <= self.layer < 7 * self.layers // 8 or (self.layer - eighth) % 3 == 2


class Mix(NamedTuple):
    """One of llama.cpp's quantizations of a whole model."""

    file_type: int  # its number in `general.file_type`
    usual: DType
    favoured: DType  # of the values' and the down projections in the favoured layers
    output: DType

    def type_of(self, place: MatrixPlace, row_length: int) -> DType:
        """Return the type of a matrix: the mix's own, or its fallback if the rows are not whole blocks."""
        wanted = self._wanted(place)
        return next(each for each in (wanted, _FALLBACKS.get(wanted, F16), F16) if row_length % each.block == 0)

    def _wanted(self, place: MatrixPlace) -> DType:
        kind = place.kind
        is_values = kind in ("attn_v", "attn_qkv")
        if kind == "output":
            return self.output
        if place.experts == 8 and (is_values or kind == "attn_k"):  # small compared with eight experts
            return Q8_0
        if place.is_favoured and (is_values or kind.startswith("ffn_down")):
            return self.favoured
        is_widened = (is_values and place.is_70b) or (kind == "attn_output" and place.experts == 8)
        return Q5_K if is_widened and self.usual == Q4_K else self.usual


MIXES = {
    "q8_0": Mix(7, usual=Q8_0, favoured=Q8_0, output=Q8_0),
    "q4_0": Mix(2, usual=Q4_0, favoured=Q4_0, output=Q6_K),
    "q4_k_m": Mix(15, usual=Q4_K, favoured=Q6_K, output=Q6_K),
    "q5_k_m": Mix(17, usual=Q5_K, favoured=Q6_K, output=Q6_K),
    "q6_k": Mix(18, usual=Q6_K, favoured=Q6_K, output=Q6_K),
}
