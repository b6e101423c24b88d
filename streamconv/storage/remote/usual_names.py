"""What is looked for in most folders, and so is asked for at once instead of in turn."""

from streamconv.core.file_roles import TEMPLATES, Role, names_of
from streamconv.core.files import Place
from streamconv.storage.many_files import open_in_case

_WEIGHTS = """
    model.safetensors pytorch_model.bin diffusion_pytorch_model.safetensors diffusion_pytorch_model.bin
    adapter_model.safetensors adapter_model.bin
"""
_OF_TRAINERS = """
    .metadata common.pt metadata.json run_config.yaml fsdp_config.json
    mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_model_states.pt
"""
USUAL_NAMES = (
    *(f"{name}.index.json" for name in _WEIGHTS.split()),
    *dict.fromkeys([*_WEIGHTS.split(), *_OF_TRAINERS.split(), *names_of(*Role), TEMPLATES]),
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
