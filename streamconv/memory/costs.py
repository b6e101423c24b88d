"""Every estimate of memory in the package, in bytes.

Each figure is an upper bound unless its comment says otherwise, fitted to peaks of 64-bit CPython on Linux.
`python -m bench budgets` checks them. Limits on input are in support/limits.py, and a block size is with its code.
"""

from streamconv.support.text import MiB

# The process. `process.baseline` adds what this one is measured to take beyond these.

INTERPRETER = 107 * MiB // 4  # Python with the modules that read and plan
NUMPY = 47 * MiB // 4  # importing PyPI's build. conda's, with MKL, takes 25
ENGINE = 7 * MiB  # the other modules that are imported after planning, of which OpenSSL and numkong are the largest
FINISHING = 7 * MiB  # after the workers: what they leave resident, and the safetensors library's code
HEAVIER_BUILD = 1 * MiB  # what a heavier Python or numpy takes as it runs, beyond what its import showed
INTERPRETER_JITTER, NUMPY_JITTER = MiB // 4, MiB // 2  # how far each measurement differs between two runs

# Workers, each not counting its tile and its windows

WORKER = 2 * MiB  # its thread, its small temporaries, and the pages of numpy's code that it runs
TILE_MARGIN = MiB // 5  # for each whole MiB of its tile: a safety margin, which spooled transposes use up
STRIDED = 2 * MiB  # the dense copies that a transpose or a strided cast makes, unless the tile is smaller than those
CAST = 9 * MiB // 2  # the temporaries of a cast or a comparison
WIDENING = 4 * MiB  # more, while `diff` compares tensors of two dtypes as float32 and float64
KERNEL = 1 * MiB  # an op that works piece by piece: a piece as float32, and its scales or its mask
SCALING = 2 * MiB  # the floats of 524,288 codes. Their scales or indices are freed before a cast takes that room
BLOCKWISE = 3 * MiB  # a piece of bitsandbytes' 4-bit values as float32, its codes as indices, and a band's scales
QUANTIZING = 7 * MiB  # encoding 524,288 values as ggml's blocks
QUANTIZING_WIDENED = 2 * MiB  # more, if they are neither bfloat16 nor float32
DEQUANTIZING = 3 * MiB // 2  # decoding 131,072 values from them
AVERAGING = 2 * MiB  # each array of the 524,288 values that are summed at once
DORA_NORMS = 3 * MiB  # computing the norms of one merged matrix
DORA_GAIN_COPIES = 3  # the float32 vectors that are kept for each matrix whose norms are cached

# Clients of other services

HTTP_CLIENT = 32 * MiB  # huggingface_hub's HTTP library, with TLS and its connections
S3_CLIENT = 56 * MiB  # boto3
RAY_CLIENT = 128 * MiB
HUB_DOWNLOAD_PROCESS = 38 * MiB  # the child process that fetches a tokenizer
READ_AHEAD_RANGE = 1024  # the records of one byte range that is being fetched

# --push-to-hub

UPLOAD_CLIENT = 26 * MiB  # imported to check the login, so it is held during the conversion too
LFS_UPLOAD = 12 * MiB  # LFS streams a file, so it is used wherever the hub allows
XET_UPLOAD = 416 * MiB  # four blocks of 64 MiB, what the allocator keeps, and one shard of an earlier upload's index
XET_SENT_CHUNK = 600  # each chunk of the file that is being sent. 220 are in use, and freed tables may stay resident
XET_INDEXED_CHUNK = 48  # each chunk of the whole upload, in the index that spares sending one twice
INLINE_UPLOAD_COPIES = 5  # of a file inside the commit's request: as bytes, as base64, as JSON, and joined

# A source's table of tensors

NAME = 60  # on top of the string's size: the allocator's rounding, and its slot among the interned strings
DICT_SLOT = 45
STORED_TENSOR = 85  # one that is a single row-major run of bytes
CHUNK = 140  # each piece of a tensor that is sharded or strided
CHUNK_BOX = 160  # a chunk's shape, strides and origin, unless it shares them with another layer's chunk
CHECKSUM = 70  # a zip member's CRC, with its entry in the engine's ledger
CHECK = 600  # a check on values, such as that two tied tensors are equal
TENSOR_AT_LEAST = 230  # a lower bound on all that a tensor takes, for refusing before any is read
TENSOR_AT_MOST = 1000  # the same from above, for the budget that such a refusal advises

# A plan

RECIPE = 215  # an output tensor that is made of one source tensor
RECIPE_CAST = 65  # more, if its dtype changes
RECIPE_PART = 300  # each source tensor after its first
RECIPE_SLICE = 550  # the same for a slice of a stack, whose own recipe was freed and left gaps in the heap
COMPUTED_TENSOR = 480
COMPUTED_INPUTS = 220  # more, unless it is computed straight from stored tensors
SLICE, SLICE_CHUNK = 100, 110  # one layer or expert of a stack, without its name; and each chunk, if it has several
RESOLVING_A_TENSOR = 360  # freed once the plan is made
RESOLVING_A_SLICE = 200  # the same for each further weight that a stored tensor holds
REARRANGING_A_TENSOR = 200  # for a target with another layout. It is freed once the plan is made
REARRANGED_TENSOR = 200  # each of its tensors, for the gaps that the model's own recipes leave in the heap
GGUF_PART = 600  # both, for each source tensor of a GGUF file
CHUNK_GRID = 200  # which chunks of one tensor a distributed checkpoint's files have
HEADER_COPIES = 2  # of an output file's header that is built whole
REOPENING_A_TENSOR = 700  # in the safetensors library, which parses each written shard's header as a check
REOPENING_A_CHUNK = 600  # of a distributed checkpoint that `verify` reads
VERIFYING_A_TENSOR = 75  # not counting its name, while `verify` reads the destination's index
DIFFING_A_TENSOR = 800  # on either side of `diff`: matching it with the other side's, and its line of the result
ADAPTER_TENSOR = 1000  # matching one of an adapter's tensors with the base
ADAPTER_OP = 2000  # the op that merges one pair of factors

# Parsing JSON, YAML and TOML

DOCUMENT_VALUE = 120  # each key or value, while it is parsed
DOCUMENT_BYTE = 7  # each byte of the file, while it is parsed
DOCUMENT_CHARACTER = 4  # each character when it is written out, as the pieces are made and then joined
TOML_TABLE_VALUES = 14  # TOML's parser keeps as much for a table as for this many values
DOCUMENT_COPIES = 2  # of a parsed document that are alive at once
JSON_COPIES = 4  # the same for JSON, as a config.json is also edited and written again
USUAL_DOCUMENT = 2 * MiB  # a parsed config of up to this much is counted in `INTERPRETER`

# Parsing GGUF headers

GGUF_TENSOR = 200  # its entry in the list that is sorted by offset

# Parsing PyTorch files. The unpickler charges each opcode for what it builds.

ZIP_ENTRY = 480  # parsing one entry of a zip's directory
ZIP_DIRECTORY_COPIES = 2  # of the directory's bytes, meanwhile
TENSOR_PATH = 120  # a tensor's path of keys, while the weights are chosen
PICKLE_TENSOR = 80  # not counting its storage's key
PICKLE_TENSOR_SPEC = 400  # a dtype, shape and strides that no earlier tensor had
PICKLE_STORAGE = 80  # a reference to a storage
PICKLE_MEMO_ENTRY = 100
PICKLE_GLOBAL = 128  # the name of a class or a function, not counting its characters
PICKLE_STRING = 64  # not counting its characters
PICKLE_INT, PICKLE_LONG, PICKLE_FLOAT = 48, 56, 40
PICKLE_REFERENCE = 16  # to an object that exists already, such as None or a small integer
PICKLE_TUPLE = 56
PICKLE_OBJECT = 72  # an empty list or dict, or the record of a call
PICKLE_LIST_GROWTH, PICKLE_LIST_ITEM = 32, 24  # for each batch of items that is added, and for each item
PICKLE_DICT_GROWTH, PICKLE_DICT_ITEM = 120, 48  # the same
PICKLE_STEP = 8  # an opcode that only marks or stores
PICKLE_FRAME, PICKLE_STACK_EDIT = 40, 80  # these build nothing. The charge stops a file that has millions of them

# Parsing distributed checkpoints

DCP_ENTRY = 1200  # a tensor or an object in .metadata
DCP_FILE = 900  # a rank's file in it
DCP_CHUNK = 46  # a chunk in it, packed
DCP_BOX = 500  # each distinct origin and shape of a chunk
DCP_BUFFERS = 4 * MiB  # of the unpickler's look ahead and its fast path
ZERO_VECTOR = 250  # one rank's flat partition of a DeepSpeed parameter group
FSDP_SHARD = 50  # one rank's shard of a tensor, until the shards are joined
FSDP_TUPLE = 150  # each distinct shape or offset, which the ranks share
FSDP_REPLICA = 1200  # not counting its chunks: a copy of a tensor that is kept, to be compared with the first

# Tokenizers. Reading one takes some copies of its file, and an amount for each token.

HF_TOKEN = 180  # in tokenizer.json
HF_TOKEN_SCORE = 100  # more, if the tokens have scores
SENTENCEPIECE_FILE_COPIES, SENTENCEPIECE_TOKEN = 7, 340
TIKTOKEN_FILE_COPIES, TIKTOKEN_TOKEN = 10, 200
LLMC_FILE_COPIES, LLMC_TOKEN = 2, 400
CHARACTER_TOKEN = 200  # in a vocabulary of single characters
GGUF_WRITTEN_TOKEN = 260  # on top of its tokenizer.json, while a GGUF file's keys are made, with its packed merges
GGUF_RANKED_TOKEN = 120  # more, once that file is freed, if the merges must be compared with ranks
GGUF_ARRAY_COPIES = 2  # of the packed tokens and merges, while tokenizer.json is rebuilt from them
LOADED_TOKEN = 1400  # in the tokenizers package, for a Unigram model
ENCODED_CHARACTER = 600  # of a text, while that package encodes it
TOKENIZER_RETAINED = 1 / 3  # the share of the memory for reading a tokenizer that the allocator keeps afterwards

# `sample`. Activations are worked out from the model's sizes, in inference/runtime/pass_budget.py.

SAMPLING_CODE = 10 * MiB  # the tokenizers package, BLAS and the forward passes
SAMPLING_BUFFERS = 3 * MiB  # the reader's, and attention's scores
MATMUL = 4 * MiB  # for each worker: BLAS's packed copies, and the temporaries of a block of results
CANDIDATE_TENSOR = 700  # a tensor of each reading of the model that --diagnose tries
CANDIDATE_COPIES = 3  # resolving a candidate takes this many times what is kept of it
TRANSFORMERS = 700 * MiB  # torch and transformers, imported and running
