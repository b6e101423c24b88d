"""`sample`: load a folder with transformers and let it write, which shows at a glance whether it is a model."""

import importlib.util
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.file_names import CONFIG
from streamconv.core.names import fold
from streamconv.errors import ConfigError, DataError, MismatchError, ResourceError, SourceError, missing_extra
from streamconv.formats.detect import open_checkpoint
from streamconv.options import Options
from streamconv.support.text import MiB, file_size
from streamconv.tokenizers.finding import VOCABULARIES

PARAGRAPH = (
    "The village lies at the foot of the mountains, where the river leaves the forest and turns toward the sea. "
    "Most of the people who live there work on farms, and in the summer they sell fruit and bread at the market. "
    "When winter comes, the road is often closed by snow, and the children walk to school along the river."
)
_NEW_TOKENS = 40
_LIBRARIES = 700 * MiB  # torch and transformers, imported and at work


class Sample(Struct, frozen=True):
    prompt: str
    continuation: str
    perplexity: float  # of a fixed paragraph
    device: str


def sample_from(folder: str, prompt: str) -> Sample:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise missing_extra("torch", "sample")
    if not os.path.isfile(os.path.join(folder, CONFIG)):
        raise SourceError(
            folder, f"is not a folder with a {CONFIG}", "Name a folder that `convert` wrote with --to hf."
        )
    checkpoint = open_checkpoint(folder, Options())
    if not any(map(checkpoint.folder.has, VOCABULARIES)):
        raise ConfigError(
            folder, "has no tokenizer", "Convert again with --tokenizer, or copy its files into the folder."
        )
    _require_memory(folder, checkpoint)

    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = str(accelerator or "cpu")
    with _quiet_transformers() as transformers, torch.inference_mode():
        model, tokenizer = _load(transformers, folder)
        try:
            model.to(device)
        except torch.OutOfMemoryError:
            model, device = model.to("cpu"), "cpu"
        room = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        paragraph = _encode(tokenizer, PARAGRAPH, model)[:, :room]
        loss = float(model(paragraph, labels=paragraph).loss)
        if math.isnan(loss):
            raise DataError(folder, "the model computes NaN", "`streamconv verify` lists the tensors that hold NaN.")
        start = _encode(tokenizer, prompt.encode(errors="replace").decode(), model)[:, -max(1, room // 2) :]
        count = min(_NEW_TOKENS, room - start.shape[1])
        ids = model.generate(start, attention_mask=torch.ones_like(start), max_new_tokens=count, do_sample=False)
        # Decoding the new tokens alone would lose the space that some tokenizers put before them.
        whole, old = (tokenizer.decode(part[0], skip_special_tokens=True) for part in (ids, start))
    return Sample(prompt, whole[len(old) :], math.exp(min(loss, 700)), device)


def _require_memory(folder: str, checkpoint: Checkpoint) -> None:
    import psutil

    needed = sum(tensor.nbytes for tensor in checkpoint.tensors.values()) + _LIBRARIES
    if needed > (free := psutil.virtual_memory().available):
        cause = f"too little RAM to load this model: it needs about {file_size(needed)}, and {file_size(free)} is free"
        raise ResourceError(folder, cause, "Try it on a larger machine. `streamconv verify` checks it in 128 MiB.")


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
    import transformers

    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load(transformers: Any, folder: str) -> tuple[Any, Any]:
    inert = {"local_files_only": True, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **inert)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, output_loading_info=True, **inert
        )
    except Exception as error:  # transformers has no family of exceptions
        cause = f"transformers cannot load it as a causal language model: {str(error).strip().splitlines()[0]}"
        raise SourceError(folder, cause, "Name a folder that `convert` wrote with --to hf.") from error
    problems = [
        f"{kind}: {line}"
        for kind in ("missing", "unexpected")
        for line in fold((name, "") for name in sorted(info[f"{kind}_keys"]))
    ]
    if problems:
        raise MismatchError(folder, "its weights do not fit its config:", "Convert it again from its source.", problems)
    return model.eval(), tokenizer


def _encode(tokenizer: Any, text: str, model: Any) -> Any:
    import torch

    start = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
    ids = tokenizer(text).input_ids or start
    if not ids or max(ids) >= model.get_input_embeddings().num_embeddings:
        cause = "its tokenizer gives no ids for the text, or ids beyond the embedding"
        raise ConfigError(model.name_or_path, cause, "Convert again with the model's own --tokenizer.")
    return torch.tensor([ids], device=model.device)
