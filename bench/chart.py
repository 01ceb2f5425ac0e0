"""Draw the README's chart from the output of `peers.py --json`.

python bench/chart.py peers.json docs/cpu-speed.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from workloads import WORKLOADS

LIBRARIES = {"gpunn": "#1b6ac9", "JAX": "#777777", "PyTorch": "#a5a5a5", "scikit-learn": "#cfcfcf"}

results = json.loads(Path(sys.argv[1]).read_text())
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpunn", "font.size": 9})
figure = Figure((9, 2.5), layout="constrained")
for axes, workload, row in zip(
    figure.subplots(1, 4, sharey=True), WORKLOADS.values(), results["fit"], strict=False
):
    times = {name.replace("torch.compile", "PyTorch, compiled"): t for name, t in row["microseconds"].items()}
    best = [min(t for name, t in times.items() if name.startswith(library)) for library in LIBRARIES]
    bars = axes.barh(list(LIBRARIES), [1e6 / t for t in best], color=list(LIBRARIES.values()))
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_title(
        f"{'-'.join(map(str, workload.sizes))}\nbatch {workload.batch_size}: {row['ratio']:.1f}x", fontsize=10
    )
    axes.set(xticks=[], xlim=(0, 1.45e6 / min(best)), ylim=(3.6, -0.6))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)
figure.suptitle(f"Training steps a second, float32 ({results['machine']})")
figure.savefig(sys.argv[2], metadata={"Date": None} if sys.argv[2].endswith("svg") else None)
