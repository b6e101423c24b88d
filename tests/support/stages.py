"""Count how often the stages of the pipeline run."""

import sys
from collections import Counter

from streamconv.model.config_sources import read_config_files
from streamconv.model.detect_layout import detect_layout
from streamconv.model.resolve import resolve

STAGES = (read_config_files, detect_layout, resolve)


def count_stages(call):
    """Return how many times each stage ran during the call, whoever imported it and under whatever name."""
    names, counts = {stage.__code__: stage.__name__ for stage in STAGES}, Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code in names:
            counts[names[frame.f_code]] += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(before)
    return dict(counts)


def each_stage(times):
    return {stage.__name__: times for stage in STAGES}
