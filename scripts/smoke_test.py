"""Convert, verify and sample a small model with the installed `streamconv` command, and check each result.

It runs on any system, and needs neither the network nor a package that streamconv does not depend on.
"""

import json
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import made_up_model
import numpy as np
from safetensors.numpy import load_file

SENTENCE = made_up_model.SENTENCE.decode()
PROMPT = "The history of the city begins"
DEFAULT_BUDGET = 128 << 20


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {otherwise}")


def streamconv(*arguments: object, status: int = 0) -> Any:
    """Run the command that is installed for this Python, and return its JSON result."""
    program = shutil.which("streamconv", path=sysconfig.get_path("scripts"))
    require(program, "streamconv is not installed for this Python")
    words = [*map(str, arguments), "--json"]
    print("streamconv", *map(ascii, words), flush=True)
    done = subprocess.run([str(program), *words], capture_output=True, timeout=300)
    said = (done.stdout + done.stderr).decode("ascii", "backslashreplace")
    require(done.returncode == status, f"the exit status is {done.returncode}, not {status}:\n{said}")
    return json.loads(done.stdout)


def require_embedding(folder: Path, dtype: type[np.floating[Any]]) -> None:
    """The token embedding, as safetensors reads it, must be the source's without its padding, as numpy rounds it."""
    written = load_file(folder / "model.safetensors")["transformer.wte.weight"]
    expected = made_up_model.weights()[0][: made_up_model.VOCABULARY].astype(np.float32).astype(dtype)
    require(written.dtype == dtype and np.array_equal(written, expected), "the embedding differs from the source's")


def require_sentence(model: Path) -> None:
    """The model must continue the prompt with the sentence that it knows. Each token is one letter."""
    rest = SENTENCE.removeprefix(PROMPT)[:13]
    result = streamconv("sample", model, "--prompt", PROMPT, "--tokens", len(rest))
    require(result["continuation"] == rest, f"the model wrote {result['continuation']!a}, not {rest!a}")


def main(root: Path) -> None:
    source, folder, gguf = root / "llm.c" / "model.bin", root / "naïve 模型", root / "model.gguf"
    made_up_model.main(source)

    report = streamconv("convert", source, folder)
    require(0 < report["peak_rss"] <= DEFAULT_BUDGET, f"the peak RSS was {report['peak_rss']:,} bytes")
    require_embedding(folder, np.float32)
    streamconv("verify", source, folder)
    require_sentence(folder)

    streamconv("convert", source, folder, "--dtype", "fp16", status=1)  # the folder is taken
    streamconv("convert", source, folder, "--dtype", "fp16", "--overwrite")
    require_embedding(folder, np.float16)
    streamconv("verify", source, folder, "--dtype", "fp16")

    streamconv("convert", folder, gguf, "--quantize", "q4_k_m")
    streamconv("verify", folder, gguf, "--quantize", "q4_k_m")
    require_sentence(gguf)

    damaged = bytearray((folder / "model.safetensors").read_bytes())
    damaged[-1] ^= 1
    (folder / "model.safetensors").write_bytes(damaged)
    failure = streamconv("verify", source, folder, "--dtype", "fp16", status=1)
    require(failure["error"]["kind"] == "VerificationError", f"verify did not find the changed bit: {failure!a}")

    left = set(root.iterdir()) - {source.parent, folder, gguf}
    require(not left, f"files were left behind: {left!a}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    print("All results are right.")
