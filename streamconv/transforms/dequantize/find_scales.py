"""Every quantized weight with its companions, found by name; and what becomes of the tensors that only served them."""

import re
from collections.abc import Mapping
from math import prod

from streamconv.core.dtypes import F8_E8M0
from streamconv.core.ops.structural import transposed
from streamconv.core.report import Report, Statuses, TensorStatus, marked
from streamconv.core.tensors import Computed, Stored, Tensor
from streamconv.model.quant_configs import BITSANDBYTES
from streamconv.model.quantization import FOR_ACTIVATIONS, Scheme, is_packed
from streamconv.model.source import Source
from streamconv.transforms.dequantize import bitsandbytes
from streamconv.transforms.dequantize.infer_scheme import (
    FOLDED,
    AuxTensor,
    Fitter,
    QuantizedWeight,
    SchemeError,
    with_shape,
)
from streamconv.transforms.dequantize.stack_experts import stacked

_COMPANION = re.compile(
    r"(_scale_inv|weight_(scale(_2)?|global_scale|zero_point|g_idx|shape)|qscale_weight|pre_quant_scale"
    r"|_proj_(scales?|scale_2|zero_point)|svdquant_lora_[ab])$"
)
_OF_ACTIVATIONS = re.compile(r"(\.|_proj_)((in|out)put_(scale(_ub)?|global_scale|zero_point)|activation_scale)$")
_OF_THE_CACHE = re.compile(r"\.([qkv]|kv|prob)_(scale|global_scale|zero_point)$")
_OF_NO_MODEL = (".qscale_act", ".k_proj.k_bias", ".v_proj.v_bias")  # Mistral's, and ModelOpt's for the cache
_OF_A_QUANTIZER = re.compile(r"^weight_|scale|zero|quant|smooth")
_LEFT_OVER = TensorStatus.UNEXPECTED, "does not belong to any quantized weight in the checkpoint"
_UNKNOWN = TensorStatus.UNEXPECTED, "may affect its quantized weight in a way that streamconv does not support"


def dequantized(source: Source, scheme: Scheme) -> tuple[dict[str, Tensor], Report]:
    """The tensors with none quantized, and what became of the companions."""
    where, tensors = source.where, source.tensors
    if scheme.obstacle:
        raise scheme.refusal(where, "this command")
    fitter = Fitter(scheme.forms)
    weights: dict[str, tuple[str, Computed]] = {}  # by the name of its codes
    statuses: Statuses = {}
    faults: Statuses = {}
    if BITSANDBYTES in scheme.name:
        tensors, statuses = bitsandbytes.dequantized(source, scheme.quirks)
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and _holds_codes(name, tensor, tensors):
            try:
                weight = _weight(name, tensor, tensors, scheme)
                statuses |= {each.name: FOLDED for each in weight[2:] if isinstance(each, AuxTensor)}
                if weight.name != name and weight.name in tensors:
                    remark = "the checkpoint also has an unquantized copy of this weight"
                    raise SchemeError(name, TensorStatus.UNEXPECTED, remark)
                weights[name] = weight.name, _dequantized(weight, fitter)
            except SchemeError as misfit:
                faults[misfit.name] = misfit.status, misfit.remark

    modules = {name.rpartition(".")[0] for name in weights}
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name in weights:
            result[weights[name][0]] = weights[name][1]
        elif name not in statuses:
            if status := _status_of_other(name, tensor, modules, tensors):
                statuses[name] = status
            else:
                result[name] = tensor
    report = Report(statuses | faults)
    cause = f"the quantized weights ({scheme.name}) do not match their scales:"
    report.require_clean(where, cause, "Check that no shard is missing, and that the config belongs to these weights.")
    result, gone = stacked(result, scheme.quirks)
    return result, report.then(Report(marked(TensorStatus.MAPPED, gone)))


def _holds_codes(name: str, tensor: Stored, tensors: Mapping[str, Tensor]) -> bool:
    """Masks and routing tables are matrices of uint8 and int32 too, so those need a weight's name, or scales."""
    is_float8 = tensor.dtype.floating and tensor.dtype.bits == 8
    if not (is_float8 or is_packed(tensor)) or tensor.dtype == F8_E8M0:
        return False
    if _COMPANION.search(name) or name.endswith(("scale", "_zero_point")):
        return False
    if tensor.dtype.code not in ("U8", "I32", "U32") or name.endswith(("weight", "_packed", "_blocks", "_proj")):
        return True
    return any(name + ending in tensors for ending in ("_scale", "_scales", "_scale_inv", "_weight_scale"))


def _weight(name: str, codes: Stored, tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantizedWeight:
    def first(*names: str) -> AuxTensor | None:
        for each in names:
            if isinstance(tensor := tensors.get(each), Stored):
                return AuxTensor(each, tensor)
        return None

    plain = name.removesuffix("_packed").removesuffix("_blocks")
    names = _names_of_scales(name, plain, scheme)
    scales = first(*names)
    if scales is None:
        raise SchemeError(names[0], TensorStatus.MISSING)
    if len(codes.shape) < 2:
        raise SchemeError(name, TensorStatus.WRONG_SHAPE, "is quantized, but is not a matrix")
    return QuantizedWeight(
        plain,
        AuxTensor(name, codes),
        scales,
        zero_points=first(f"{plain}_zero_point"),
        second_scale=first(f"{scales.name}_2", f"{plain}_global_scale"),
        groups=first(f"{plain}_g_idx"),
        shape=first(f"{plain}_shape"),
    )


def _names_of_scales(name: str, plain: str, scheme: Scheme) -> list[str]:
    """What the scales of these codes may be called, the likeliest first. All of them multiply, even `_scale_inv`."""
    if name.endswith("_blocks"):
        return [f"{plain}_scales"]
    names = [f"{plain}_scale_inv", f"{plain}_scale"]
    if scheme.name not in ("fp8", "mxfp8"):
        names.reverse()
    if plain.rpartition(".")[2] != "weight":  # a stack of experts
        return [*names, f"{plain}_weight_scale"]
    module = plain.removesuffix("weight")
    return [*names, f"{module}qscale_weight", f"{module}scale"]


def _dequantized(weight: QuantizedWeight, fitter: Fitter) -> Computed:
    name, blocks = weight.codes
    if not name.endswith("_blocks"):
        return fitter.dequantized(weight)
    # gpt-oss has an axis for the bytes of a block, and holds each expert the other way round once it is dequantized.
    if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
        remark = f"has shape {list(blocks.shape)}, expected [experts, rows, blocks, 16]"
        raise SchemeError(name, TensorStatus.WRONG_SHAPE, remark)
    codes = with_shape(weight.codes, (*blocks.shape[:2], prod(blocks.shape[2:])))
    return transposed(fitter.dequantized(weight._replace(codes=AuxTensor(name, codes))))


def _status_of_other(
    name: str, tensor: Tensor, modules: set[str], tensors: Mapping[str, Tensor]
) -> tuple[TensorStatus, str] | None:
    """Of a tensor that no weight has taken. None if it is the model's own. `modules` have a quantized weight."""
    module, _, leaf = name.rpartition(".")
    # Some classes have a `q_scale` of their own, with a value for each channel. A quantizer's has one, or one a head.
    is_small = tensor.shape[-1:] in ((), (1,))
    if _OF_ACTIVATIONS.search(name) and (module in modules or (is_small and f"{module}.weight" in tensors)):
        return FOR_ACTIVATIONS
    if (is_small and _OF_THE_CACHE.search(name)) or name.endswith(_OF_NO_MODEL):
        return FOR_ACTIVATIONS
    if _COMPANION.search(name) or leaf == "weight_packed" or tensor.dtype == F8_E8M0:
        return _LEFT_OVER
    if module in modules and _OF_A_QUANTIZER.search(leaf):
        return _UNKNOWN
    return None
