"""Import the named modules in order, then check that numkong and torch round a large product alike in this process.

torch bundles an OpenMP runtime, as some builds of numkong do, and on macOS a second runtime aborts the process.
"""

import sys
from importlib import import_module


def main(first: list[str]) -> None:
    for name in first:
        import_module(name)
    import numpy as np
    import torch

    from streamconv.core.casts import narrow
    from streamconv.core.dtypes import BF16

    product = torch.randn(2048, 256) @ torch.randn(256, 2048)
    ours = narrow(product.numpy(), BF16)
    theirs = product.bfloat16().view(torch.uint16).numpy()
    if not np.array_equal(ours, theirs):
        raise SystemExit(f"FAILED: {np.count_nonzero(ours != theirs):,} values differ from torch's")
    print("numkong and torch agree.")


if __name__ == "__main__":
    main(sys.argv[1:])
