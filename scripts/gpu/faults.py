"""Mistakes that `--plant` makes in a scratch copy of the kernels, to show that the check can fail."""

from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str

    def plant(self, sources: Path) -> None:
        path = sources / self.file
        text = path.read_text()
        if self.right not in text:
            raise LookupError(f"{self.file} no longer holds `{self.right}`: update {__file__}")
        path.write_text(text.replace(self.right, self.wrong))


FAULTS = {
    # Stores the lower row of a patch even when an odd height has none.
    "overrun": Fault("cuda/pool_2x2.cu", "if (has(pack)) store(", "store("),
    # Gives the last column of an odd width a window, which in floor mode it lacks.
    "edge": Fault("cuda/pool_2x2.cu", " && column < pooled_columns;", ";"),
    # Takes the slope of cross-entropy for that of focal loss. The loss itself stays right.
    "gradient": Fault("cuda/loss.cu", "focal_slope(log_p, criterion.gamma)", "focal_slope(log_p, 0.0f)"),
    # Reads the warps' sums without waiting for them.
    "barrier": Fault("cuda/loss.cu", "kWarp] = total;\n  __syncthreads();", "kWarp] = total;"),
    # Uses 16-byte accesses on a run that may not be aligned.
    "alignment": Fault("cuda/device.cuh", "aligned ? count / V : 0", "count / V"),
}
