"""Run a folder with transformers, for a model that has no forward pass here. It loads the whole model."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.config import as_ids
from streamconv.core.names import fold, with_wildcards
from streamconv.core.notes import Note
from streamconv.errors import ConfigError, DataError, MismatchError, ResourceError, SourceError
from streamconv.hf.catalogue import index, named_class
from streamconv.inference import sampling
from streamconv.inference.models.decoder import EMBEDDING, NORMED, layer_stage
from streamconv.inference.reference import Agreement, ModelSizes, Reference, ReferenceDistance, agreement
from streamconv.inference.runtime.logit_sinks import TokenLoss, perplexity
from streamconv.inference.runtime.network import BoxReader
from streamconv.inference.sampling import USUAL_TOKENS, Request, Sample, notes_on_score
from streamconv.memory import costs
from streamconv.support.text import file_size, flag_for_each
from streamconv.tokenizers.contents import VOCABULARIES

_EVERYTHING = slice(0, 1 << 40)
_GENERATING = "ForConditionalGeneration"
_SPEAKING = ("talker.", "token2wav.", "code2wav.")  # the parts of an Omni model that its thinker does not load
_INERT = {"local_files_only": True, "trust_remote_code": False}


def is_installed() -> bool:
    """Return whether torch and transformers can be imported."""
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def sample(where: object, folder: str, request: Request, reference: Checkpoint | None) -> Sample:
    """Load a folder with transformers, and do what the request asks. `where` names the source in messages.

    Against a reference the model runs in float32 on the CPU, so that the error is the reference's own.
    """
    import torch

    accelerator = None if reference else torch.accelerator.current_accelerator(check_available=True)
    device = str(accelerator or "cpu")
    with _quiet_transformers() as transformers, torch.inference_mode():
        model = _load_model(where, transformers, folder, torch.float32 if reference else "auto")
        try:
            model.to(device)
        except torch.OutOfMemoryError:
            model, device = model.to("cpu"), "cpu"
        score, continuation, notes, found = None, "", list[Note](), None
        if request.scores_text:
            with _in_transformers(where):
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_INERT)
            score, notes = _score(model, tokenizer, request)
            notes += notes_on_score(score, len(tokenizer))
            continuation = _write(model, tokenizer, request)
        if reference:
            found, more_notes = _compare(model, reference)
            notes += more_notes
    return Sample(
        prompt=request.prompt,
        continuation=continuation,
        perplexity=score,
        device=device,
        text=request.text,
        reference=found,
        notes=notes,
    )


def require_tokenizer(where: object, checkpoint: Checkpoint, request: Request) -> None:
    """Raise if the request needs a tokenizer and the checkpoint's folder has none."""
    if request.scores_text and not any(map(checkpoint.folder.has, VOCABULARIES)):
        advice = (
            "Set --tokenizer to a tokenizer's file, its folder or a model id on the hub. --reference does not need a "
            "tokenizer."
        )
        raise ConfigError(where, "the model has no tokenizer", advice)


def require_memory(where: object, checkpoint: Checkpoint, max_memory: int | None, *, in_float32: bool) -> None:
    """Raise if loading the whole model would exceed --max-memory or the free RAM."""
    import psutil

    sizes = (4 * math.prod(tensor.shape) if in_float32 else tensor.nbytes for tensor in checkpoint.tensors.values())
    needed = sum(sizes) + costs.TRANSFORMERS
    if max_memory and needed > max_memory:
        cause = f"only transformers can run this model, which needs about {file_size(needed)} of memory"
        raise ResourceError(where, cause, "Raise or remove --max-memory.")
    if needed > (free := psutil.virtual_memory().available):
        cause = (
            f"there is not enough RAM to load this model: it needs about {file_size(needed)}, and {file_size(free)} "
            "is free"
        )
        advice = (
            "Use a machine with more RAM. `streamconv verify SRC DST` checks a conversion in 128 MiB, without running "
            "the model."
        )
        raise ResourceError(where, cause, advice)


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


@contextmanager
def _in_transformers(where: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers has no family of exceptions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        cause = f"transformers cannot run this model as a causal language model: {reason}"
        raise SourceError(where, cause, "`sample` supports only causal language models.") from error


def _model_class(transformers: Any, folder: str) -> Any:
    """A multimodal model's own class, since AutoModelForCausalLM lacks some, and finds no place for others' towers."""
    config = transformers.AutoConfig.from_pretrained(folder, **_INERT)
    family = index().classes.get(config.model_type, [])
    name = named_class(config.to_dict()) or next((each for each in family if each.endswith(_GENERATING)), "")
    if "thinker_config" in config.sub_configs:  # the part of Qwen's Omni models that writes text
        name = name.removesuffix("Model").removesuffix(_GENERATING) + f"Thinker{_GENERATING}"
    named = getattr(transformers, name, None)
    writes = isinstance(named, type) and issubclass(named, transformers.GenerationMixin)
    is_multimodal = bool(config.sub_configs) and not config.is_encoder_decoder
    return named if writes and is_multimodal else transformers.AutoModelForCausalLM


def _load_model(where: object, transformers: Any, folder: str, dtype: Any) -> Any:
    with _in_transformers(where):
        model, info = _model_class(transformers, folder).from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **_INERT
        )
    missing, unexpected = (
        sorted(name for name in info[key] if not name.startswith(_SPEAKING))
        for key in ("missing_keys", "unexpected_keys")
    )
    if missing or unexpected:
        _refuse_weights(where, model, missing, unexpected)
    model.name_or_path = str(where)
    return model.eval()


def _refuse_weights(where: object, model: Any, missing: list[str], unexpected: list[str]) -> NoReturn:
    kinds = (("missing", missing), ("unexpected", unexpected))
    problems = [f"{kind}: {line}" for kind, names in kinds for line in fold((name, "") for name in names)]
    cause = f"the weights do not match {type(model).__name__}:"
    if missing or model.config.architectures not in (None, [type(model).__name__]):
        advice = "`sample` needs a complete causal language model. If this should be one, convert it again."
        raise MismatchError(where, cause, advice, problems)
    drops = flag_for_each("--drop", dict.fromkeys(map(with_wildcards, unexpected)))
    advice = "If text generation does not use these tensors, as with a value head, remove them with --drop."
    raise MismatchError(where, cause, advice, problems, drops)


def _context(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20


def _vocabulary(model: Any) -> int:
    """The number of tokens that it both reads and predicts. Mllama's embedding has further rows, for images."""
    rows: int = model.get_input_embeddings().num_embeddings
    return min(rows, getattr(model.get_output_embeddings(), "out_features", rows))


def _encode(model: Any, tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer(text).input_ids
    sampling.require_in_vocabulary(model.name_or_path, ids, _vocabulary(model))
    return ids


def _batch(model: Any, ids: Any) -> Any:
    import torch

    return torch.from_numpy(ids)[None].to(model.device)


def _forward(model: Any, ids: Any, **options: Any) -> Any:
    with _in_transformers(model.name_or_path):  # some multimodal classes cannot do without an image
        return model(input_ids=_batch(model, ids), **options)


def _score(model: Any, tokenizer: Any, request: Request) -> tuple[float, list[Note]]:
    text = sampling.read_text(request.text)
    where = request.text or model.name_or_path
    ids, notes = sampling.ids_to_score(where, text, _encode(model, tokenizer, text), _context(model), fewest=2)
    loss = TokenLoss(ids)
    # PaliGemma lets each token of a prompt see the later ones, so the text is marked as its answer.
    options = {"token_type_ids": _batch(model, ids * 0 + 1)} if model.config.model_type == "paligemma" else {}
    for token, logits in enumerate(_forward(model, ids, **options).logits[0]):
        loss.logits(slice(token, token + 1), _EVERYTHING, logits[None].float().cpu().numpy())
    score = perplexity(loss.losses)
    if math.isnan(score):
        advice = "`streamconv verify SRC DST` lists any tensors of a converted model that contain NaN."
        raise DataError(where, "the model's outputs are NaN", advice)
    return score, notes


class _Streamer:
    """What `generate` gives the prompt, and then each token."""

    def __init__(self, stream: sampling.TextStream) -> None:
        self.stream = stream
        self.failure: Exception | None = None  # in showing the text, as into a closed pipe

    def put(self, ids: Any) -> None:
        try:
            if ids.ndim == 1:
                self.stream.wants_more(int(ids[0]))
        except Exception as error:
            self.failure = error
            raise

    def end(self) -> None:
        """The caller finishes the stream."""


def _write(model: Any, tokenizer: Any, request: Request) -> str:
    starts = [*as_ids(tokenizer.bos_token_id), *as_ids(tokenizer.eos_token_id)]
    ids = sampling.prompt_ids(model.name_or_path, _encode(model, tokenizer, request.prompt), starts, _context(model))
    count = min(USUAL_TOKENS if request.tokens is None else request.tokens, _context(model) - len(ids))
    stream = sampling.TextStream(
        request.prompt, ids, lambda ids: str(tokenizer.decode(ids, skip_special_tokens=True)), (), request.show
    )
    if count > 0:
        batch = _batch(model, ids)
        greedy = {"do_sample": False, "num_beams": 1, "attention_mask": batch.new_ones(batch.shape)}
        streamer = _Streamer(stream)
        try:
            with _in_transformers(model.name_or_path):
                model.generate(batch, max_new_tokens=count, streamer=streamer, **greedy)
        except SourceError:
            if streamer.failure:
                raise streamer.failure from None
            raise
        stream.finish()
    return stream.continuation


def _compare(model: Any, file: Checkpoint) -> tuple[Agreement, list[Note]]:
    config = model.config.get_text_config()
    layers = config.num_hidden_layers
    sizes = ModelSizes(_vocabulary(model), config.hidden_size, layers, positions=_context(model))
    reference = Reference(file, sizes, BoxReader(mmap=True))
    distances = [ReferenceDistance(reference, text) for text in reference.texts]
    for text, distance in zip(reference.texts, distances, strict=True):
        out = _forward(model, text.ids, output_hidden_states=True)
        # transformers keeps the last layer's output only after the final norm.
        stages = [EMBEDDING, *map(layer_stage, range(layers - 1)), NORMED]
        for stage, hidden in zip(stages, out.hidden_states, strict=False):
            distance.stage(_EVERYTHING, stage, hidden[0].numpy())
        distance.logits(_EVERYTHING, _EVERYTHING, out.logits[0].numpy())
    return agreement(reference, distances), reference.notes
