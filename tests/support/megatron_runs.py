"""A Megatron run folder with a random model in it."""

from tests.support import megatron
from tests.support.megatron_files import save_torch_dist

FROM_A_FILE = {"tokenizer_type": "HuggingFaceTokenizer", "vocab_size": None}


def train(save=save_torch_dist, member="llama", run="run", step=500, release=21, **changes):
    """Saves a random model, and returns its logits over the padded vocabulary."""
    args = megatron.arguments(member, **changes)
    state = megatron.random_state(args)
    save(args, state, run, step, release)
    return megatron.forward(args, state)
