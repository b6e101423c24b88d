"""Importing this lets Megatron run on a CPU under Python 3.11, with stand-ins for CUDA and for GPU libraries."""

import contextlib
import importlib
import importlib.machinery
import sys
import types
import typing
import warnings
from unittest.mock import MagicMock

import torch
import torch._dynamo  # which must not find the stand-in for triton
import torch.distributed.checkpoint
import torch.nn.functional as F
import typing_extensions

from tests.support.real_megatron import engine

typing.override = typing_extensions.override
warnings.warn = lambda *_, **__: None


def _nothing(*_, **__):
    return None


def _on_cpu(make):
    def made(*args, pin_memory=False, device=None, **others):
        return make(*args, device="cpu" if "cuda" in str(device) else device, **others)

    return made


class _Stream:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return _Stream


cuda = torch.cuda
cuda.current_device, cuda.device_count = lambda: "cpu", lambda: 1
cuda.synchronize = cuda.set_device = cuda.empty_cache = cuda.is_current_stream_capturing = _nothing
cuda.nvtx.range_push = cuda.nvtx.range_pop = torch.Tensor.record_stream = _nothing
cuda.get_rng_state, cuda.set_rng_state = lambda *_, **__: torch.get_rng_state(), _nothing
cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0, name="cpu", total_memory=1 << 34)
cuda.get_device_capability = lambda *_: (9, 0)
cuda.Stream = cuda.Event = cuda.current_stream = _Stream
cuda.stream = lambda *_: contextlib.nullcontext()
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
for name in ("tensor", "zeros", "ones", "empty", "arange", "full"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))


class _Unused(type):
    """A class of a library that is imported and never run, to subclass or to test against."""

    def __getattr__(cls, name):
        return _unused(name)


def _unused(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unused(name, (), {"__init__": _nothing})


class _Absent:
    """Imports such libraries."""

    names = ("triton", "transformer_engine", "modelopt", "nvidia_resiliency_ext", "wandb", "mlflow", "datasets")
    names += ("tensorboard",)

    def find_spec(self, name, *_):
        if name.startswith(self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        if spec.name.startswith("transformer_engine"):
            return None
        module = MagicMock(__path__=[], __spec__=spec, __version__="3.5.0")
        module.CUDAOptions.__dataclass_fields__ = {}
        return module

    def exec_module(self, module):
        if not isinstance(module, MagicMock):
            vars(module).update(vars(engine) | {"__name__": module.__name__, "__spec__": module.__spec__})
            module.__version__, module.__getattr__ = "2.12.0", _unused


sys.meta_path.append(_Absent())
importlib.import_module("megatron.training.training")


def _replace(**stand_ins):
    for module in [module for name, module in sys.modules.items() if name.startswith("megatron")]:
        vars(module).update({name: value for name, value in stand_ins.items() if name in vars(module)})


def _causal_convolution(x, weight, bias, **_):
    y = F.conv1d(x.transpose(1, 2), weight[:, None], bias, padding=weight.shape[-1] - 1, groups=len(weight))
    return F.silu(y[..., : x.shape[1]]).transpose(1, 2), None


delta_net = importlib.import_module("megatron.core.ssm.gated_delta_net.gdn")
_replace(
    HAVE_FLA=True, causal_conv1d=_causal_convolution, chunk_gated_delta_rule=delta_net.torch_chunk_gated_delta_rule
)
_replace(l2norm=lambda x, **_: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6))
_replace(get_cpu_offload_context=None)
_replace(_get_cuda_rng_state=cuda.get_rng_state, _set_cuda_rng_state=_nothing, te_general_gemm=None, SplitAlongDim=None)


class _TorchOnCpu(types.SimpleNamespace):
    def __getattr__(self, name):
        return getattr(torch, name)


rope = importlib.import_module("megatron.core.models.common.embeddings.rotary_pos_embedding")
rope.torch = _TorchOnCpu(device=lambda *_: torch.device("cpu"))
_all_to_all = torch.distributed.all_to_all_single


def _all_to_all_by_lists(output, sent, output_split_sizes=None, input_split_sizes=None, **others):
    sizes = (each if each is None else list(map(int, each)) for each in (output_split_sizes, input_split_sizes))
    return _all_to_all(output, sent, *sizes, **others)


torch.distributed.all_to_all_single = _all_to_all_by_lists


def import_bridge():
    """Return Megatron-Bridge's loader. Its packages' __init__.py would import every model, so they are not run."""
    root = importlib.import_module("megatron").__path__[0]
    for package in ("", ".training", ".models", ".models.gemma", ".models.deepseek"):
        name = f"megatron.bridge{package}"
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [f"{root}/bridge{package.replace('.', '/')}"]
    sys.modules["megatron.bridge.models"].__getattr__ = _unused
    return importlib.import_module("megatron.bridge.training.model_load_save")
