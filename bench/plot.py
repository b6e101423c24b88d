"""Draw peak memory against checkpoint size: `python -m bench.plot OUT.svg NAME,GB,MIB ...`."""

import sys

import matplotlib.pyplot as plt

LABELS = {"torch-llmc": "a plain torch script", "transformers-llmc": "transformers", "streamconv": "streamconv"}


def draw(path, points):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "streamconv"}
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for job, label in LABELS.items():
        sizes, peaks = zip(*((float(gb), float(mib)) for name, gb, mib in points if name == job), strict=True)
        axes.loglog(sizes, peaks, "o-", label=label)
    axes.axhline(128, color="grey", linestyle=":", label="128 MiB")
    axes.set(xlabel="llm.c checkpoint (GB)", ylabel="peak RSS (MiB)")
    axes.set_xticks(ticks := [0.25, 1, 3, 10, 30], map(str, ticks))
    axes.set_yticks(ticks := [64, 128, 512, 1024, 4096], map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(sys.argv[1], [point.split(",") for point in sys.argv[2:]])
