"""A script that prints what libllama makes of some texts with each of some files: LIBRARY TEXTS.json FILE..."""

import ctypes
import json
import sys
from pathlib import Path


def _ask(library, texts, *paths):
    class Parameters(ctypes.Structure):  # opaque, and larger than any version's
        _fields_ = [("words", ctypes.c_uint64 * 32)]

    def function(name, result, *arguments):
        return ctypes.CFUNCTYPE(result, *arguments)((name, llama))

    llama, pointer, number, flag = ctypes.CDLL(library), ctypes.c_void_p, ctypes.c_int32, ctypes.c_bool
    llama.llama_backend_init()
    load = function("llama_model_load_from_file", pointer, ctypes.c_char_p, Parameters)
    tokenize = function("llama_tokenize", number, pointer, ctypes.c_char_p, number, pointer, number, flag, flag)
    spell = function("llama_detokenize", number, pointer, pointer, number, pointer, number, flag, flag)
    is_stop = function("llama_vocab_is_eog", flag, pointer, number)
    answers, ids, spelled = [], (number * 100_000)(), ctypes.create_string_buffer(1_000_000)
    for path in paths:
        model = load(path.encode(), function("llama_model_default_params", Parameters)())
        assert model, path
        vocabulary = function("llama_model_get_vocab", pointer, pointer)(model)
        size = function("llama_vocab_n_tokens", number, pointer)(vocabulary)
        answer = {"ids": [], "decoded": [], "stops": [each for each in range(size) if is_stop(vocabulary, each)]}
        for text in map(str.encode, json.loads(Path(texts).read_text())):
            count = tokenize(vocabulary, text, len(text), ids, len(ids), True, True)
            answer["ids"].append(ids[:count])
            length = spell(vocabulary, ids, count, spelled, len(spelled), True, False)
            answer["decoded"].append(spelled[:length].decode(errors="replace"))
        answers.append(answer)
    print(json.dumps(answers))


if __name__ == "__main__":
    _ask(*sys.argv[1:])
