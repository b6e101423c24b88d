"""A DST that ends with .gguf, which is refused with the commands that lead there."""

import shlex

from streamconv.errors import DestinationError
from streamconv.outputs.writer import LaidOut, WriteJob, Writer, suffix


def _refuse(job: WriteJob) -> LaidOut:
    destination = str(job.destination)
    folder = destination[: -len(".gguf")] + "-hf"
    to_hf = ["streamconv", "convert", str(job.named), folder]
    to_gguf = ["python", "llama.cpp/convert_hf_to_gguf.py", folder, "--outfile", destination]
    cause = "streamconv does not write GGUF, but llama.cpp makes it from a Hugging Face folder:"
    advice = (
        "Give the first command your other options, but not --to; except --to hf-gpt2 for a GPT-2, which drops the "
        "stored masks that llama.cpp refuses. llama.cpp has no tokenizer of characters."
    )
    raise DestinationError(destination, cause, advice, [shlex.join(to_hf), shlex.join(to_gguf)])


GGUF_FILE = Writer("GGUF file", suffix(".gguf"), _refuse)
