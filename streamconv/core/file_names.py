"""The names of a model's files: how libraries name weights, and the one table of every other file's role."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT
PIPELINE = "model_index.json"  # diffusers
MODULES = "modules.json"  # sentence-transformers
MANIFEST = "streamconv.json"
DCP_METADATA, DCP_SUFFIX = ".metadata", ".distcp"  # PyTorch's distributed checkpoint
TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "release"  # Megatron's, and its word for an imported model
MEGATRON_ARGUMENTS = "megatron_args.txt"
# What a trainer reads with a distributed checkpoint, in the same folder.
BESIDE_A_DCP = ("metadata.json", "common.pt", "run_config.yaml", "train_state.pt", "args.json", "model_args.json")
WEIGHTS_KEY = "transformers_weights"  # in config.json, the file to load in place of the usual one

MODEL = "model"
ADAPTER = "adapter_model"
DIFFUSION = "diffusion_pytorch_model"
# Each stem that a library looks for, and the stem of the same weights as safetensors.
_STEMS = {
    MODEL: MODEL,
    "pytorch_model": MODEL,
    "tf_model": MODEL,
    "flax_model": MODEL,
    ADAPTER: ADAPTER,
    DIFFUSION: DIFFUSION,
    "diffusion_flax_model": DIFFUSION,
}
_VARIANT = r"(?:\.(fp16|fp32|bf16|non_ema|ema))?"
_SHARD = r"(?:-\d+-of-\d+)?"
_WEIGHTS = re.compile(
    rf"({'|'.join(_STEMS)}){_SHARD}{_VARIANT}{_SHARD}\.(safetensors|bin|h5|msgpack)(?:\.index{_VARIANT}\.json)?"
)
# The names that Mistral's loader reads. The table's pattern is wider: `consolidated.1000.safetensors` is a run's step.
_CONSOLIDATED = re.compile(r"consolidated(-\d+-of-\d+|\.0\d)?\.safetensors(\.index\.json)?")


class WeightNames(Struct, frozen=True):
    """How the safetensors files of one set of weights are called."""

    stem: str = MODEL
    variant: str = ""  # such as `.fp16`
    folder: str = ""  # such as `unet/`

    @property
    def single(self) -> str:
        return f"{self.folder}{self.stem}{self.variant}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.folder}{self.stem}.safetensors.index{self.variant}.json"

    def shard(self, number: int, count: int) -> str:
        if count == 1:
            return self.single
        return f"{self.folder}{self.stem}{self.variant}-{number:05d}-of-{count:05d}.safetensors"


INDEX = WeightNames().index
TRAINED_VARIANTS = (".ema", ".non_ema")  # which are other weights, and no mere cast


def library_weights(name: str) -> WeightNames | None:
    """If a library looks for a weights file, a shard or an index of this name: the names of the set that it is in."""
    found = _WEIGHTS.fullmatch(name)
    if not found or (found[1], found[3]) == (MODEL, "bin"):  # model.bin is llm.c's and CTranslate2's
        return None
    variant = found[2] or found[4]
    return WeightNames(_STEMS[found[1]], f".{variant}" if variant else "")


def is_weights_file(path: str) -> bool:
    """Whether a loader looks for weights or their index under this name, in any folder. EMA weights do not count."""
    name = path.rpartition("/")[2]
    if names := library_weights(name):
        return names.variant not in TRAINED_VARIANTS
    return name == DCP_METADATA or name.endswith(DCP_SUFFIX) or bool(_CONSOLIDATED.fullmatch(name))


def is_index(name: str) -> bool:
    """Whether this is the name of an index of shards."""
    return bool(re.search(r"\.index(\.\w+)?\.json\Z", name))


def is_pickled(name: str) -> bool:
    """Whether it is a library's name for weights in PyTorch's format."""
    found = _WEIGHTS.fullmatch(name)
    return found is not None and found[3] == "bin"


GGUF_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.(?i:gguf))")


def split_name(stem: str, number: int, count: int, suffix: str = ".gguf") -> str:
    """The name under which llama.cpp looks for one split of a GGUF model. They are numbered from 1."""
    return f"{stem}-{number:05d}-of-{count:05d}{suffix}"


TEMPLATES = "additional_chat_templates"
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


class Role(Enum):
    """What a file is to a model, as its name tells."""

    CONFIG = auto()  # of a model, or of a part of a pipeline
    GENERATION = auto()
    PROCESSOR = auto()
    QUANTIZER = auto()
    RECIPE = auto()  # llm-compressor's record of what has been done to the weights
    PIPELINE = auto()
    SENTENCE = auto()  # what makes a folder a sentence-transformers model
    MANIFEST = auto()
    TRAINERS_CONFIG = auto()
    VOCABULARY = auto()
    TOKENIZER = auto()  # its settings
    CHAT_TEMPLATE = auto()
    PAPERS = auto()
    ADAPTER = auto()
    TRAINED_WITH_ADAPTER = auto()  # whole tensors, which some trainers save in a file of their own
    SCALES = auto()  # of Meta's quantized releases
    CREDENTIALS = auto()
    CACHE = auto()  # and version control
    EXPORT = auto()  # the weights again, as another program wants them
    TRAINING = auto()  # the state of a run, which no result needs
    BOOKKEEPING = auto()  # probably the same, though a model may also have a part of such a name
    WEIGHTS = auto()
    OTHER = auto()


class _Row(NamedTuple):
    role: Role
    names: str = ""  # that are asked for where a folder cannot be listed
    pattern: str = ""  # for any others


_STATE = (
    r"optim|optimi[sz]ers?|(lr_?)?schedulers?|(grad_)?scaler|rng|random"
    r"|train(er|ing)?_(state|args|progress)|latest_train_state|extra_state|args|common|custom_checkpoint"
    r"|data|dataset|(train_)?data_?loader|dl|sampler|recipe_state|tokenizer"
)
# What may follow says only whose or which it is, so that `optimized.pt` and `data2vec.pt` are models.
_WHOSE = r"(?:[-_.](?:states?|dict|checkpoint|ckpt|world|size|(?:dp|tp|pp|mp)?rank\d*|step\d*|\d+))*"

# A name that is listed wins over every pattern, and then the first pattern that matches.
_TABLE = (
    _Row(Role.CONFIG, f"{CONFIG} scheduler_config.json router_config.json"),
    _Row(Role.GENERATION, GENERATION_CONFIG),
    _Row(
        Role.PROCESSOR,
        "preprocessor_config.json processor_config.json video_preprocessor_config.json audio_tokenizer_config.json",
    ),
    _Row(Role.QUANTIZER, "hf_quant_config.json quantize_config.json quant_config.json"),
    _Row(Role.RECIPE, pattern=r"recipe\.yaml"),
    _Row(Role.PIPELINE, PIPELINE),
    _Row(Role.SENTENCE, f"{MODULES} config_sentence_transformers.json sentence_bert_config.json"),
    _Row(Role.MANIFEST, MANIFEST),
    _Row(Role.TRAINERS_CONFIG, "config.yaml config.yml params.json"),
    _Row(
        Role.VOCABULARY,
        "tokenizer.json vocab.json merges.txt vocab.txt tokenizer.model spiece.model sentencepiece.bpe.model "
        "spm.model source.spm target.spm tekken.json tiktoken.model qwen.tiktoken bpe.codes",
    ),
    _Row(Role.TOKENIZER, "tokenizer_config.json special_tokens_map.json added_tokens.json normalizer.json"),
    _Row(Role.CHAT_TEMPLATE, "chat_template.jinja chat_template.json"),
    _Row(Role.PAPERS, "README.md LICENSE LICENSE.md LICENSE.txt NOTICE USE_POLICY.md"),
    _Row(
        Role.ADAPTER,
        f"{ADAPTER_CONFIG} {ADAPTER}.safetensors {ADAPTER}.bin",
        rf"{ADAPTER}([-.][\w.-]+)?\.(safetensors|bin|pt|json)",
    ),
    _Row(Role.TRAINED_WITH_ADAPTER, "non_lora_trainables.bin non_lora_state_dict.bin trainable_params.bin"),
    _Row(Role.SCALES, "fp8_scales_0.pt", r"(fp8|int4)_scales_\d+\.pt"),
    _Row(
        Role.CREDENTIALS,
        pattern=r".*\.env|\.env(\..*|rc)|[._]netrc|\.git-credentials|\.aws|\.ssh|\.huggingface|\.?(hf_)?token(\.txt)?"
        r"|(secrets?|credentials)(\.\w+)?|kaggle\.json|id_(rsa|ed25519)",
    ),
    _Row(
        Role.CACHE,
        pattern=r"\.git(attributes|ignore|modules|hub)?|\.(hg|svn|dvc|cache|venv|DS_Store|ipynb_checkpoints)|\._.*"
        r"|__pycache__|lost\+found|.*\.streamconv-partial",
    ),
    _Row(
        Role.EXPORT,
        pattern=r"onnx|openvino|coreml|rust_model\.ot|openvino_\w*model\w*\.(bin|xml)"
        r"|.*\.(gguf|distcp|tflite|mlpackage|mlmodelc)|((decoder|encoder)_)?model\w*\.onnx(_data)?|model\.ckpt[.-].*"
        r"|consolidated[\w.-]*\.(pth|safetensors.*)|pytorch_model_fsdp.*",
    ),
    _Row(
        Role.TRAINING,
        pattern=r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)(_\d+)?\.(pt|pth|bin|pkl)"
        r"|optimizer_\d+|trainer_state\.json|training_args\.bin|checkpoint-\d+|global_step\d+|zero_to_fp32\.py|wandb",
    ),
    _Row(Role.BOOKKEEPING, "common.pt", rf"(?:(?:{_STATE}){_WHOSE}|.*_optim_states|distrib_optim)(?:\.[a-z]+)?"),
    _Row(
        Role.WEIGHTS,
        f"model.safetensors pytorch_model.bin {DIFFUSION}.safetensors {DIFFUSION}.bin "
        "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_model_states.pt",
        rf".*({'|'.join(map(re.escape, WEIGHTS_SUFFIXES))}|\.index(\.\w+)?\.json)",
    ),
    _Row(Role.OTHER, ".metadata metadata.json run_config.yaml fsdp_config.json"),  # of distributed checkpoints
)
_BY_NAME = {name: row.role for row in _TABLE for name in row.names.split()}
_PATTERNS = {row.role: re.compile(row.pattern) for row in _TABLE if row.pattern}

OF_A_TOKENIZER = (Role.VOCABULARY, Role.TOKENIZER, Role.CHAT_TEMPLATE)


def names_of(*roles: Role) -> tuple[str, ...]:
    """The usual names of files with these roles."""
    return tuple(name for role in roles for name, own in _BY_NAME.items() if own is role)


def role_of(path: str) -> Role:
    """The role of a name that may lie in folders, as `unet/config.json` does."""
    folder, _, name = path.removesuffix("/").rpartition("/")
    if folder.rpartition("/")[2] == TEMPLATES and name.endswith(".jinja"):
        return Role.CHAT_TEMPLATE
    matching = (role for role, pattern in _PATTERNS.items() if pattern.fullmatch(name))
    return _BY_NAME.get(name) or next(matching, Role.WEIGHTS if library_weights(name) else Role.OTHER)


def is_bookkeeping(name: str) -> bool:
    """Whether a trainer gives this name to a file or folder of its own state, such as `rng_state_3.pth`."""
    return bool(_PATTERNS[Role.BOOKKEEPING].fullmatch(name))
