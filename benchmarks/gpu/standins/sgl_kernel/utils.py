import torch


def is_arch_support_pdl() -> bool:
    """Programmatic dependent launch, from Hopper on."""
    return torch.cuda.get_device_capability()[0] >= 9
