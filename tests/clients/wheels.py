"""Where NVIDIA's wheels are, in the environment that `make test-clients` makes."""

import sysconfig
from pathlib import Path

WHEELS = Path(sysconfig.get_path("platlib")) / "nvidia"
INCLUDE, LIB = WHEELS / "nccl/include", WHEELS / "nccl/lib"
CUDA_HEADERS = ["-isystem", f"{WHEELS}/cu13/include"]
HEADERS = ["-isystem", str(INCLUDE), *CUDA_HEADERS]
