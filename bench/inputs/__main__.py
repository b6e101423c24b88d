"""Write the input NAME at PATH."""

import sys
from pathlib import Path

from bench.inputs import deepseek_v3, dense, experts, large_tables, llama3, lora, megatron, qlora, quantized

INPUTS = dense.INPUTS | experts.INPUTS | large_tables.INPUTS | llama3.INPUTS | lora.INPUTS | quantized.INPUTS
INPUTS |= qlora.INPUTS | megatron.INPUTS | deepseek_v3.INPUTS

INPUTS[sys.argv[1]](Path(sys.argv[2]))
