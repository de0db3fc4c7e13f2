"""llama.cpp's multimodal library as an outside reader. It runs in a process of its own, since a bad file aborts it."""

import ctypes as c
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

POINTER, SIZE, FLOATS = c.c_void_p, c.c_size_t, c.POINTER(c.c_float)


class Options(c.Structure):
    """Room for any of the structs of options, as 32-bit words."""

    _fields_ = (("words", c.c_int32 * 128),)


class Text(c.Structure):
    _fields_ = (("text", c.c_char_p), ("length", SIZE), ("add_special", c.c_bool), ("parse_special", c.c_bool))


def look(model, projector, image, after):
    """Return the prompt's chunks, as token ids or as rows of image embeddings, and the logits that follow `after`."""
    import pytest

    program = shutil.which("llama-mtmd-cli")
    if not program or not (library := Path(program).resolve().parents[1] / "lib/libmtmd.so.1").exists():
        pytest.skip("llama.cpp 1.0 is not on the path")
    arguments = str(library), bytes(model), bytes(projector), image.shape, image.tobytes(), after.encode()
    done = subprocess.run([sys.executable, __file__], input=pickle.dumps(arguments), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return pickle.loads(done.stdout)


def _look(path, model_file, projector, shape, pixels, after):
    library = c.CDLL(path)

    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        value = function(*arguments)
        assert result is not POINTER or value, name
        return POINTER(value) if result is POINTER else value

    model = call("llama_model_load_from_file", POINTER, model_file, call("llama_model_default_params", Options))
    options = call("llama_context_default_params", Options)
    options.words[7] = options.words[8] = 1  # threads
    options.words[13] = options.words[26] = options.words[27] = 0  # no flash attention, and a float32 cache
    context = call("llama_init_from_model", POINTER, model, options)
    options = call("mtmd_context_params_default", Options)
    options.words[5], options.words[10], options.words[11] = 1, 0, 0  # threads, flash attention, warm-up
    vision = call("mtmd_init_from_file", POINTER, projector, model, options)

    prompt = b"Look: " + call("mtmd_default_marker", c.c_char_p) + after
    bitmap = call("mtmd_bitmap_init", POINTER, shape[1], shape[0], pixels)
    chunks, text = call("mtmd_input_chunks_init", POINTER), Text(prompt, len(prompt), False, True)
    assert call("mtmd_tokenize", c.c_int, vision, chunks, c.byref(text), c.byref(bitmap), SIZE(1)) == 0
    found, width = [], call("llama_model_n_embd_inp", c.c_int, model)
    for index in range(call("mtmd_input_chunks_size", SIZE, chunks)):
        chunk = call("mtmd_input_chunks_get", POINTER, chunks, SIZE(index))
        count = call("mtmd_input_chunk_get_n_tokens", SIZE, chunk)
        if call("mtmd_input_chunk_get_type", c.c_int, chunk):
            assert call("mtmd_encode_chunk", c.c_int, vision, chunk) == 0
            values = call("mtmd_get_output_embd", FLOATS, vision)
            found.append([values[row * width : (row + 1) * width] for row in range(count)])
        else:
            found.append(call("mtmd_input_chunk_get_tokens_text", c.POINTER(c.c_int), chunk, c.byref(SIZE()))[:count])
    assert call("mtmd_helper_eval_chunks", c.c_int, vision, context, chunks, 0, 0, 512, True, c.byref(c.c_int())) == 0
    tokens = call("llama_vocab_n_tokens", c.c_int, call("llama_model_get_vocab", POINTER, model))
    return found, call("llama_get_logits_ith", FLOATS, context, -1)[:tokens]


if __name__ == "__main__":
    pickle.dump(_look(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
