"""What the transformers on the path makes of RoPE's settings. Run as a script, it serves the other major version.

`python -m tests.support.rope_oracle save|read IN.json OUT.json`
"""

import copy
import importlib
import inspect
import json
import sys
import warnings
from pathlib import Path

import transformers

IS_5 = not transformers.__version__.startswith("4.")
THETA = 123456.0
SETTINGS = ("default", "theta", "partial", "linear", "dynamic", "yarn", "llama3", "longrope")
_THETA_KEYS = ("rope_theta", "rotary_emb_base", "global_rope_theta", "local_rope_theta", "rope_local_base_freq")


def load(document):
    return transformers.CONFIG_MAPPING[document["model_type"]].from_dict(copy.deepcopy(document))


def configs_in(config, path=""):
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from configs_in(value, f"{path}{name}.")


def _scaling(setting, config, share):
    original = getattr(config, "max_position_embeddings", 4096) // 4
    scaling = {"rope_type": setting, "factor": 4.0, "original_max_position_embeddings": original}
    if setting in ("linear", "dynamic"):
        return {"rope_type": setting, "factor": 4.0}
    if setting == "yarn":
        return scaling
    if setting == "llama3":
        return scaling | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if setting == "longrope":
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        count = int(head * share) // 2
        factors = {"short_factor": [1.5] * count, "long_factor": [3.0] * count}
        if config.model_type in ("phi3", "phi4_multimodal"):
            return {"type": setting} | factors
        return scaling | factors
    return {}


def _change_as_5(document, config, setting):
    parameters = document.get("rope_parameters") or {}
    layered = [table for table in parameters.values() if isinstance(table, dict)]
    for number, table in enumerate(layered or [parameters]):
        table["rope_theta"] = THETA + number
        if setting == "partial":
            table["partial_rotary_factor"] = 0.5
    scaled = [parameters.get("full_attention") or next(iter(layered), parameters)]
    if config.model_type.startswith("modernbert"):
        scaled = layered
    for table in scaled:
        table |= _scaling(setting, config, table.get("partial_rotary_factor", 1.0))
        table["rope_type"] = table.get("type", table.get("rope_type", "default"))


def _change_as_4(document, config, setting):
    document |= {key: THETA + number for number, key in enumerate(_THETA_KEYS) if key in document}
    if setting == "partial":
        document |= {key: 0.5 for key in ("partial_rotary_factor", "rotary_pct") if key in document}
    if scaling := _scaling(setting, config, document.get("partial_rotary_factor", 1.0)):
        document["rope_scaling"] = scaling


def save(model_type, setting):
    """The config.json of this model type with this setting, in every nested config. None if it has no RoPE."""
    config = transformers.CONFIG_MAPPING[model_type]()
    document = json.loads(config.to_json_string(use_diff=False))
    keys = ("rope_parameters",) if IS_5 else _THETA_KEYS
    with_rope = [(path, part) for path, part in configs_in(config) if any(vars(part).get(key) for key in keys)]
    if not with_rope:
        return None
    if setting != "default":
        for path, part in with_rope:
            nested = document
            for name in path.split(".")[:-1]:
                nested = nested[name]
            (_change_as_5 if IS_5 else _change_as_4)(nested, part, setting)
    return json.loads(load(document).to_json_string())


def _frequencies(config):
    """The inverse frequencies and attention factor of the config's rotary embedding, by type of layer."""
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    classes = [kind for name, kind in vars(module).items() if name.endswith("RotaryEmbedding")]
    classes = [kind for kind in classes if "config" in inspect.signature(kind.__init__).parameters]
    wanted = type(config).__name__.removesuffix("Config") + "RotaryEmbedding"
    kind = min(classes, key=lambda kind: (kind.__name__ != wanted, "Vision" in kind.__name__))
    found = {}
    for layer, layer_config in _layer_configs(config).items():
        embedding = kind(config=layer_config)
        for name, buffer in embedding.named_buffers():
            if name.endswith("inv_freq") and "original" not in name:
                prefix = name.removesuffix("inv_freq")
                factor = getattr(embedding, f"{prefix}attention_scaling", 1.0)
                found[layer or prefix.rstrip("_")] = [round(factor, 6), *(float(f"{x:.5g}") for x in buffer.tolist())]
    return found


def _layer_configs(config):
    """transformers 4 builds each type of layer's embedding from a changed copy of the config."""
    full, sliding = copy.deepcopy(config), copy.deepcopy(config)
    if not IS_5 and hasattr(config, "rope_local_base_freq"):
        sliding.rope_theta, sliding.rope_scaling = config.rope_local_base_freq, {"rope_type": "default"}
    elif not IS_5 and hasattr(config, "global_rope_theta"):
        full.rope_theta, sliding.rope_theta = config.global_rope_theta, config.local_rope_theta
    elif not IS_5 and config.model_type == "olmo3":
        sliding.rope_scaling = None
    else:
        return {"": config}
    return {"full_attention": full, "sliding_attention": sliding}


def _or_error(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]


def read(document):
    """For each nested config with RoPE, its parsed `rope_parameters` and frequencies. Text stands for an error."""
    found = {}
    for path, config in configs_in(load(document)):
        if any(vars(config).get(key) for key in (("rope_parameters",) if IS_5 else _THETA_KEYS)):
            frequencies = _or_error(_frequencies, config)
            found[path] = {"parameters": vars(config).get("rope_parameters"), "frequencies": frequencies}
    return found


def save_all(model_types):
    saved = {f"{name} {setting}": _or_error(save, name, setting) for name in model_types for setting in SETTINGS}
    return {label: document for label, document in saved.items() if isinstance(document, dict)}


def read_all(documents):
    return {label: _or_error(read, document) for label, document in documents.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verb, given, result = sys.argv[1:]
    request = json.loads(Path(given).read_text())
    answer = save_all(request or list(transformers.CONFIG_MAPPING.keys())) if verb == "save" else read_all(request)
    Path(result).write_text(json.dumps(answer))
