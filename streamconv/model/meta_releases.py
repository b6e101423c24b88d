"""What Meta's params.json leaves out, for the files that Meta released, as transformers' converter fills it in.

Llama 1 is absent: its 2,048 positions are what any other params.json gets.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from streamconv.core.checkpoint import ConfigSource
from streamconv.core.rope_spec import llama3_scaling

_SIZE_KEYS = ("dim", "n_layers", "n_heads", "n_kv_heads", "multiple_of", "ffn_dim_multiplier")
_LLAMA_3 = {"vocab_size": 128256, "rope_theta": 5e5}
_SCALED = _LLAMA_3 | {"use_scaled_rope": True}
_8B, _70B = (4096, 32, 32, 8, 1024, 1.3), (8192, 80, 64, 8, 4096, 1.3)


class _Release(NamedTuple):
    name: str
    shared: dict[str, Any]
    sizes: list[tuple[float | None, ...]]  # under _SIZE_KEYS; None where the file lacks the key
    context: int
    rope_factor: float | None = None


_RELEASES = [
    _Release("Llama 2", {}, [(4096, 32, 32, None, 256, None), (5120, 40, 40, None, 256, None), _70B], 4096),
    _Release(
        "Code Llama",
        {"rope_theta": 1e6},
        [(4096, 32, 32, None, 256, 1.0), (5120, 40, 40, None, 256, 1.0), (8192, 48, 64, 8, 256, 1.0), _70B],
        16384,
    ),
    _Release("Code Llama 70B Instruct or Python", {"rope_theta": 1e4}, [_70B], 4096),
    _Release("Llama 3", _LLAMA_3, [_8B, _70B], 8192),
    _Release(
        "Llama 3.1",
        _SCALED,
        [_8B, _70B, (16384, 126, 128, 8, 4096, 1.2), (16384, 126, 128, 16, 4096, 1.2)],
        131072,
        rope_factor=8.0,
    ),
    _Release(
        "Llama 3.2", _SCALED, [(2048, 16, 32, 8, 256, 1.5), (3072, 28, 24, 8, 256, 1.0)], 131072, rope_factor=32.0
    ),
]


def with_release_values(source: ConfigSource) -> ConfigSource:
    """The source, with its context length and RoPE factor if it is exactly a release's params.json."""
    release = next((release for release in _RELEASES if _is_of(release, source.values)), None)
    if release is None:
        return source
    added: dict[str, Any] = {"max_position_embeddings": release.context}
    if release.rope_factor:
        added["rope_scaling"] = llama3_scaling(release.rope_factor)
    stated = {key: value for key, value in source.values.items() if key != "use_scaled_rope"}
    origins = dict.fromkeys(added, f"{source.origin} matches Meta's {release.name}")
    return replace(source, values=stated | added, origins=origins, assumed=frozenset(added))


def _is_of(release: _Release, params: dict[str, Any]) -> bool:
    # Before Llama 3 the vocabulary is the tokenizer's business: the key is absent, -1, or filled in by a user.
    unsaid = "vocab_size" not in release.shared and params.get("vocab_size") in (-1, 32000, 32016)
    stated = {key: value for key, value in params.items() if not (unsaid and key == "vocab_size")}
    for sizes in release.sizes:
        own = {key: size for key, size in zip(_SIZE_KEYS, sizes, strict=True) if size is not None}
        if stated == own | release.shared | {"norm_eps": 1e-5}:
            return True
    return False
