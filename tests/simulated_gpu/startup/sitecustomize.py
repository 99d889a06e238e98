"""With this folder on PYTHONPATH, every Python process gets the simulated GPU, a child's too.

Each part is put in only once the module that it changes has been imported. So a process that does without torch starts
as quickly as ever, and one that uses it imports everything in its usual order.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

# After each of these modules, the function of tests/simulated_gpu/device that is called with it.
PATCHES = {
    "torch": "ops.install",
    "torchvision": "ops.install_torchvision",
    "detkit.ops.cuda.kernel": "kernels.install",
}
if os.environ.get("SIMULATED_GPU_DRY"):
    PATCHES["detkit.ops.dispatch"] = "dry_detkit.trust_kernels"
    PATCHES["detkit.models.detector"] = "dry_detkit.count_the_worst_case"
    PATCHES["detkit.models.roi_heads.keypoint_head"] = "dry_detkit.decode_in_the_largest_box"


class PatchingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in PATCHES else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            file, function = PATCHES[name].split(".")
            getattr(import_module(f"tests.simulated_gpu.device.{file}"), function)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder)
