from pathlib import Path

from scene import CONTROL, play
from torch.utils.cpp_extension import load

Path("kernel.cpp").write_text("int answer() { return 42; }")
Path("out").mkdir()
if not CONTROL:
    # This is what a build leaves when it is killed.
    Path("out/lock").touch()


def main():
    load("kernel", ["kernel.cpp"], build_directory="out", is_python_module=False)


play(main)
