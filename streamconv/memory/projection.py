"""Project a job's peak memory from what it needs, the process's baseline, and its workers' number and size."""

from typing import NamedTuple

from streamconv.memory import costs
from streamconv.memory.process import Baseline
from streamconv.support.text import MiB

TILES_OF_A_WRITER = 2  # a worker fills one while another waits to be written
_LARGEST_WINDOW = 4 * MiB
_TILES_AHEAD = 6  # of a remote source, whose speed is what can be on its way at once


class Needs(NamedTuple):
    """The bytes that a job needs, whatever its limit and whichever process runs it."""

    held: int = 0  # from start to end: tables of tensors, clients and a tokenizer
    planning: int = 0  # more until the plan is made, which is before numpy is imported
    idle: int = 0  # more while no worker runs: an upload, or the index that `verify` reads
    scratch: int = 0  # for each worker
    remote: bool = False  # whether the workers read ahead
    computing: bool = False  # whether any tensor is computed that is not small
    transposing: bool = False  # whether any large matrix is, whose source is then mapped once for each tile
    writing: bool = False  # whether the tiles go to a file

    def window(self, tile: int) -> int:
        """How much of the source a worker with this tile maps at a time."""
        return min(_LARGEST_WINDOW, tile // 2)

    def read_ahead(self, tile: int) -> int:
        """A worker's share of the buffers for remote ranges."""
        return _TILES_AHEAD * tile if self.remote else 0

    def worker(self, tile: int) -> int:
        """All that a worker with this tile takes."""
        # Computing takes a window's worth for a band's inputs, and another if one of those is computed too.
        windows = 3 if self.computing else 1
        margin = costs.TILE_MARGIN * (tile // MiB) + min(costs.STRIDED, tile)
        tiles = TILES_OF_A_WRITER if self.writing else 1
        return tiles * tile + margin + windows * self.window(tile) + self.scratch + self.read_ahead(tile)


def projected_peak(needs: Needs, baseline: Baseline, workers: int, tile: int) -> int:
    """Return the peak RSS of the job: that of the highest of its three phases."""
    return needs.held + max(
        baseline.planning + needs.planning,
        baseline.running + workers * needs.worker(tile),
        baseline.running + needs.idle,
    )
