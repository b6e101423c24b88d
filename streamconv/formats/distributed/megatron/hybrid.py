"""Give the tensors of Megatron's HybridModel the names that GPTModel has for them.

A layer of HybridModel is half of one of GPTModel's: attention or a delta net, or else an MLP or experts. Where those
alternate, the two classes compute alike. That is judged by the tensors, since the arguments may not be recorded.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from streamconv.core.checkpoint import Checkpoint
from streamconv.core.notes import Note
from streamconv.options import Options

_FINAL_NORM = re.compile(r"(?P<model>(?:.+\.)?)decoder\.final_norm\.")  # a vision-language model has `language_model.`
_HALF_LAYER = re.compile(
    r"(?P<stack>decoder|mtp\.layers\.\d+\.(?:mtp_model|transformer)_layer)"
    r"\.layers\.(?P<number>0|[1-9]\d{0,8})\.(?P<tensor>(?P<module>[^.]+).*)"
)
_HALF_OF = {"input_layernorm": 0, "self_attention": 0, "pre_mlp_layernorm": 1, "mlp": 1}
_RENAMED = "Tensors are shown under GPTModel's names: HybridModel's layers 2N and 2N+1 become layer N."


def as_gpt_model(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """Return a HybridModel's checkpoint under GPTModel's names, and any other checkpoint as it is."""
    stored = [*checkpoint.tensors, *checkpoint.unreadable]
    norm = next(filter(None, map(_FINAL_NORM.match, stored)), None)
    if norm is None or options.from_ == "none":
        return checkpoint
    model, stacks = norm["model"], dict[str, list[re.Match[str]]]()
    for name in stored:
        if name.startswith(model) and (found := _HALF_LAYER.fullmatch(name, len(model))):
            stacks.setdefault(found["stack"], []).append(found)
    if fault := _unpaired(stacks.get("decoder", [])):
        obstacle = (
            "this Megatron HybridModel cannot be converted, "
            f"because its layers do not alternate between attention and an MLP: {fault}"
        )
        return checkpoint if options.from_ else replace(checkpoint, obstacle=obstacle)

    names = {name: name.replace(norm[0], f"{model}decoder.final_layernorm.") for name in stored if norm[0] in name}
    for stack, halves in stacks.items():
        if stack == "decoder":
            names |= {n.string: f"{model}decoder.layers.{int(n['number']) // 2}.{n['tensor']}" for n in halves}
        elif not _unpaired(halves) and all(int(n["number"]) < 2 for n in halves):  # any other is left to be dropped
            names |= {n.string: f"{model}{stack.rpartition('.')[0]}.transformer_layer.{n['tensor']}" for n in halves}
    return replace(
        checkpoint,
        tensors={names.get(name, name): tensor for name, tensor in checkpoint.tensors.items()},
        unreadable={names.get(name, name): why for name, why in checkpoint.unreadable.items()},
        checks=[
            replace(check, tensor=replace(check.tensor, name=names.get(check.tensor.name, check.tensor.name)))
            for check in checkpoint.checks
        ],
        notes=[*checkpoint.notes, Note("source", _RENAMED)],
    )


def _unpaired(tensors: Iterable[re.Match[str]]) -> str | None:
    """Describe the first layer of a stack that is not the half which its number calls for, if there is one."""
    modules = sorted({(int(found["number"]), found["module"]) for found in tensors})
    for number, module in modules:
        if _HALF_OF.get(module) != number % 2:
            return f"layer {number} has `{module}`"
    numbers = {number for number, _ in modules}
    return next((f"layer {number ^ 1} is missing" for number in sorted(numbers) if number ^ 1 not in numbers), None)
