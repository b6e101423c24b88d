"""The files that make a distributed checkpoint Megatron's, and the settings with which it is loaded."""

import os
import shlex
from argparse import Namespace
from collections.abc import Iterator

from streamconv.core.dtypes import BF16, F16
from streamconv.core.file_names import MEGATRON_ARGUMENTS, RELEASE, TRACKER
from streamconv.core.notes import Note
from streamconv.core.plans import SideFile
from streamconv.core.tensors import main_dtype
from streamconv.formats.distributed.megatron.bridge import RUN_CONFIG
from streamconv.formats.distributed.megatron.torch_dist import BACKENDS, COMMON
from streamconv.formats.distributed.megatron.translation.positions import FACTORS_USED_SINCE, LINEAR_FACTOR
from streamconv.formats.distributed.megatron.translation.table import PROVIDER
from streamconv.formats.torch.save import saved_value
from streamconv.model.megatron import ALL_BIASES, Arguments, arguments_for, cannot_compute
from streamconv.model.trainers import MEGATRONS_EMBEDDING
from streamconv.outputs.dcp.megatron import command_line, providers
from streamconv.outputs.dcp.megatron.tensors import extra_states
from streamconv.outputs.dcp.trainer import Setup
from streamconv.outputs.side_files import SideFiles
from streamconv.outputs.target import Target
from streamconv.outputs.writer import WriteJob
from streamconv.storage.documents import document_bytes, json_bytes

_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKENDS |= {"common_backend": "torch", "common_backend_version": 1}
# What Megatron looks up among a checkpoint's arguments, in addition to the model's.
_OF_THE_SAVE = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
_OF_THE_TOKENIZER = {"tokenizer_type": None, "make_vocab_size_divisible_by": 128}


def set_up(job: WriteJob, side: SideFiles) -> Setup:
    """Return the folder's own files, and Megatron-LM's flags or else Megatron-Bridge's settings."""
    target, layout = job.target, job.target.layout
    assert layout
    args, notes = arguments_for(layout.architecture, side.config)
    dtype = main_dtype(target.tensors.values())
    args |= {"bf16": dtype == BF16, "fp16": dtype == F16}
    provider = providers.PROVIDERS.get(layout.architecture.name)
    beyond = list(command_line.beyond_flags(args))
    if reasons := [*command_line.rejected(args), *(() if provider else beyond)]:
        raise cannot_compute(side.config, reasons)

    destination = job.destination or "DST"
    if provider and beyond:
        name = f"{RELEASE}/{RUN_CONFIG}"
        content = document_bytes(name, {"model": providers.settings(provider, args | _OF_THE_SAVE, dtype)})
        settings = [f"for Megatron-Bridge's {provider[PROVIDER].rpartition('.')[2]}, in {name}: {beyond[0]}"]
        settings.append(f"Megatron-Bridge loads it with load_megatron_model({os.path.join(destination, RELEASE)!r})")
        run = None
    else:
        # Megatron would size the embedding by the tokenizer, and cut any rows beyond. Ranks must have equal shares.
        if (rows := target.tensors[MEGATRONS_EMBEDDING].shape[0]) % args.get("num_query_groups", 1) == 0:
            args["padded_vocab_size"] = rows
        name, flags = MEGATRON_ARGUMENTS, list(command_line.flags(args))
        content = "".join(" ".join(flag) + "\n" for flag in flags).encode()
        settings = [f"for Megatron-LM, in {name}:", " ".join(map(shlex.join, flags))]
        settings.append("Add your own flags for the tokenizer, the data, the schedule and the parallelism.")
        run = f"torchrun pretrain_gpt.py $(cat {shlex.quote(os.path.join(destination, name))}) "
        run += f"--load {shlex.quote(destination)}"

    recorded = Namespace(**args, **_OF_THE_SAVE, **_OF_THE_TOKENIZER)
    files = {
        TRACKER: RELEASE.encode(),
        name: content,
        f"{RELEASE}/{BACKENDS}": json_bytes(_BACKENDS),
        f"{RELEASE}/{COMMON}": saved_value(
            {"args": recorded, "checkpoint_version": FACTORS_USED_SINCE, "iteration": 0}
        ),
    }
    return Setup(
        side_files=[SideFile(*file, is_editable=file[0] == MEGATRON_ARGUMENTS) for file in files.items()],
        objects=(extra_states(target),),
        settings=settings,
        run=run,
        notes=[*notes, *_notes(args, target)],
    )


def _notes(args: Arguments, target: Target) -> Iterator[Note]:
    if LINEAR_FACTOR in args or (args.get("use_rope_scaling") and args["rope_scaling_factor"] != 8):
        yield Note(
            "output", "Train with Megatron-LM 0.20 or later. Earlier versions may ignore the RoPE scaling factor."
        )
    if args[ALL_BIASES] and not all(tensor.parts for tensor in target.tensors.values()):
        added = "Megatron will have a bias on every linear layer, and those that this model lacks start as zeros."
        yield Note("output", f"{added} Only a Llama can be converted back from such a run.")
