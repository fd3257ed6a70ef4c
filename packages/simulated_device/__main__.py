"""Run `python ARGUMENTS` with the simulated device, which is built first if need be."""

import os
import sys

from building import with_the_device

if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], with_the_device(os.environ))
