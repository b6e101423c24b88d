"""What is looked for in most folders, and so is asked for at once instead of in turn."""

from streamconv.core.files import Place
from streamconv.storage.many_files import open_in_case

_WEIGHTS = """
    model.safetensors pytorch_model.bin diffusion_pytorch_model.safetensors diffusion_pytorch_model.bin
    adapter_model.safetensors adapter_model.bin
"""
_OF_TRAINERS = """
    .metadata common.pt metadata.json run_config.yaml fsdp_config.json params.json config.yaml config.yml
    mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_model_states.pt
"""
_SETTINGS = """
    config.json generation_config.json streamconv.json model_index.json modules.json adapter_config.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json normalizer.json
    hf_quant_config.json quantize_config.json quant_config.json
    config_sentence_transformers.json sentence_bert_config.json
"""
_OF_TOKENIZERS = """
    tokenizer.json vocab.json merges.txt vocab.txt tokenizer.model spiece.model sentencepiece.bpe.model spm.model
    source.spm target.spm tekken.json tiktoken.model qwen.tiktoken bpe.codes tokenizer_config.json
    special_tokens_map.json added_tokens.json chat_template.jinja chat_template.json additional_chat_templates
"""
_PAPERS = "README.md LICENSE LICENSE.md LICENSE.txt NOTICE USE_POLICY.md"

USUAL_NAMES = (
    *(f"{name}.index.json" for name in _WEIGHTS.split()),
    *" ".join([_WEIGHTS, _OF_TRAINERS, _SETTINGS, _OF_TOKENIZERS, _PAPERS]).split(),
)
_OF_SIDE_FILES = (".json", ".txt", ".md", ".py", ".jinja", ".model", ".yaml", "LICENSE", "NOTICE")
_MOST_SIDE_FILES = 64


def open_with_its_neighbours(place: Place, searched: set[str]) -> None:
    """If it is the first side file to be opened in a folder that has a listing, open the others there too."""
    folder = place.parent
    if place.name.endswith(_OF_SIDE_FILES) and str(folder) not in searched:
        searched.add(str(folder))
        names = [name for name in folder.names() if name.endswith(_OF_SIDE_FILES)]
        open_in_case(folder / name for name in names[:_MOST_SIDE_FILES])
