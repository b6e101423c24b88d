"""Divide the memory allowed between the bands of weights and the tokens' activations."""

from typing import NamedTuple

from streamconv.core.plans import Budget
from streamconv.inference.runtime.network import Network
from streamconv.memory import costs
from streamconv.memory.process import baseline
from streamconv.memory.projection import Needs
from streamconv.options import Options
from streamconv.planning.budget import MOST_WORKERS, SMALLEST_TILE, cores, memory_limit
from streamconv.support.text import MiB

_TILE = 2 * MiB  # a larger band multiplies no faster
_LARGEST_HEAD = 256  # among the common alternatives
_FEWEST_TOKENS, _TOLERABLE_TOKENS, _GOOD_TOKENS = 4, 20, 96  # in a pass


class PassBudget(NamedTuple):
    """The workers' budget, and how many tokens and candidates fit in the memory that is left."""

    budget: Budget
    free: int  # for activations
    per_token: int  # of each pass
    spare_per_token: int  # temporaries, which one pass has at a time
    per_alternative: int

    def tokens_in_a_pass(self, passes: int) -> int:
        return max(1, self.free // (passes * self.per_token + self.spare_per_token))

    def alternatives_at_once(self, tokens: int) -> int:
        free = self.free - tokens * self.spare_per_token
        return max(1, free // (tokens * self.per_token + self.per_alternative))


def make_pass_budget(
    needs: Needs,
    network: Network,
    options: Options,
    *,
    floats_held: int,
    held: int,
    earlier: int,
    longest: int,
    varying: bool,
) -> PassBudget:
    """Divide --max-memory between the workers and the activations, or raise if it is too small.

    `longest` is the most tokens in a text, and `floats_held` what a layer holds of earlier tokens or of its state.
    `held` is the bytes that stay in use, such as the tokenizer's, and `earlier` the peak of a step that ends before the
    passes begin. With `varying`, the model is resolved again for each candidate.
    """
    loaded = baseline().running + needs.held + costs.SAMPLING_CODE
    # In float32. A pass holds its hidden state, that state normed and an expert's share of it; and its widest features,
    # twice if they are summed band by band. Llama 8B's take 164 KB a token, so 36 MiB hold two passes of 92 tokens.
    per_token = 4 * (3 * network.width + 2 * network.widest)
    spare_per_token = 4 * (2 * network.width + network.widest)
    per_alternative = costs.CANDIDATE_TENSOR * len(network.tensors) if varying else 0
    attending = 4 * max(floats_held, 2 * longest * _LARGEST_HEAD if varying else 0)
    resolving = costs.CANDIDATE_COPIES * per_alternative
    fixed = loaded + needs.planning + held + costs.SAMPLING_BUFFERS + attending + resolving

    def worker(tile: int) -> int:
        # A band of 16 bits is widened, in one more tile and in the room for strided copies.
        return needs.worker(tile) + tile + costs.MATMUL

    smallest_tile = max(SMALLEST_TILE, 4 * max(network.width, network.widest))  # it holds a whole row
    a_token = 2 * per_token + spare_per_token  # in the text and in the prompt
    least = max(loaded + earlier, fixed + worker(smallest_tile) + _FEWEST_TOKENS * a_token)
    limit = memory_limit(options, least, wanted=fixed + worker(smallest_tile) + _TOLERABLE_TOKENS * a_token)

    memory = limit - fixed
    for_workers = memory - max(_FEWEST_TOKENS * a_token, min(memory // 2, _GOOD_TOKENS * a_token))
    tile = max(smallest_tile, _TILE if worker(_TILE) <= for_workers else 0)
    workers = max(1, min(options.workers or cores(), MOST_WORKERS, for_workers // worker(tile)))
    budget = Budget(
        limit=limit,
        peak=limit,
        workers=workers,
        tile=tile,
        window=needs.window(tile),
        mmap=not options.no_mmap,
        read_ahead=workers * needs.read_ahead(tile),
    )
    return PassBudget(budget, memory - workers * worker(tile), per_token, spare_per_token, per_alternative)
