"""The ways of splitting a text into words that llama.cpp has compiled in, under their names in `tokenizer.ggml.pre`."""

from collections.abc import Iterable
from typing import NamedTuple

from streamconv.tokenizers.formats.hf_json import QWEN2_WORDS
from streamconv.tokenizers.formats.tiktoken import KIMI_WORDS, LLAMA3_WORDS

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN35 = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

# Other spellings of parts of a pattern, each with the table's own, which matches the same text.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": DIGIT,
    r"'(?i:[sdmt]|ll|ve|re)": _ENDING,
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _ENDING,
    r"'(?:[sdmt]|ll|ve|re)": "'s|'t|'re|'ve|'m|'ll|'d",
    _LEAD + r"+\p{L}+": _LEAD + r"\p{L}+",
    r"]++[\r\n]*|": r"]+[\r\n]*|",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}


class PreTokenizer(NamedTuple):
    """One way of splitting. Each pattern in turn isolates its matches."""

    names: str  # the first is written, and the others are llama.cpp's aliases
    patterns: tuple[str, ...]
    ignores_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # unless a key says otherwise
    guesses_case: bool = False  # llama.cpp only approximates where a change of case or a mark ends a word

    @property
    def name(self) -> str:
        return self.names.split()[0]


def _by_case(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


PRE_TOKENIZERS = (
    PreTokenizer(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 jina-es jina-de",
        (GPT2_WORDS,),
    ),
    PreTokenizer("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (DIGIT, GPT2_WORDS)),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        (LLAMA3_WORDS,),
        ignores_merges=True,
        adds_bos=True,
    ),
    PreTokenizer("glm4 glm5", (LLAMA3_WORDS,), ignores_merges=True),  # only read: older builds ignore no merges for it
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", (LLAMA3_WORDS,)),
    PreTokenizer(
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2 bailingmoe", (QWEN2_WORDS,)
    ),
    PreTokenizer("qwen35", (_QWEN35,)),
    PreTokenizer("tekken pixtral", (_by_case("", DIGIT),), ignores_merges=True, adds_bos=True, guesses_case=True),
    PreTokenizer("gpt-4o llama4 kanana2 minimax-m2", (_by_case(f"{_ENDING}?", r"\p{N}{1,3}"),), guesses_case=True),
    PreTokenizer("deepseek-v3 hunyuan-dense joyai-llm", _DEEPSEEK_V3),
    PreTokenizer("kimi-k2", (KIMI_WORDS,), guesses_case=True),
)
BY_NAME = {name: each for each in PRE_TOKENIZERS for name in each.names.split()}


def with_patterns(patterns: Iterable[str], *, ignores_merges: bool) -> PreTokenizer | None:
    """Return the pre-tokenizer that has these patterns. Of two, the one that agrees in `ignores_merges` is taken."""
    wanted = tuple(map(_respelled, patterns))
    matching = (each for each in PRE_TOKENIZERS if each.patterns == wanted)
    return min(matching, key=lambda each: each.ignores_merges != ignores_merges, default=None)


def _respelled(pattern: str) -> str:
    for other, own in _SPELLINGS.items():
        pattern = pattern.replace(other, own)
    return pattern
