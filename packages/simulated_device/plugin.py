"""Load the device into torch. `import torch` calls this, through the entry point that `building` writes."""

import torch


def register() -> None:
    torch.utils.rename_privateuse1_backend("sim")
    from . import collectives, module

    torch._register_device_module("sim", module)
    module.make_the_generators()
    collectives.register()
