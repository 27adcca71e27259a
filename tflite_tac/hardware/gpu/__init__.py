"""What LiteRT's two GPU delegates accept, what then goes wrong, and what stops a model loading."""

from tflite_tac.hardware.gpu.cpu import RuntimeCpuSupport
from tflite_tac.hardware.gpu.support import ClassicGpuSupport, LitertGpuSupport, highest_version

__all__ = ["ClassicGpuSupport", "LitertGpuSupport", "RuntimeCpuSupport", "highest_version"]
