"""Whether this machine can run the fused path. Unlike its neighbours, this imports without Triton."""

import logging

import torch

from reprefix.engine.network import Shape

logger = logging.getLogger(__name__)
_HEAD_SIZES = range(16, 257, 16)


def has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def can_fuse(shape: Shape, device: torch.device) -> bool:
    if torch.version.hip or not has_bfloat16(device) or shape.head_size not in _HEAD_SIZES:
        return False
    try:
        from triton.runtime import driver

        from reprefix.engine.cuda.attention import TILE_QUERIES

        driver.active.get_current_target()  # builds Triton's driver, which takes a C compiler
    except Exception as error:
        logger.warning("using the slower plain path, since Triton does not run here: %s", error)
        return False
    return shape.heads // shape.kv_heads <= TILE_QUERIES
