"""Join the *candidates* of a block, which are its submodules that might run in tiles, and switch them."""

from torch import nn

from .._common.joining import join, leave
from .attention import TiledAttention, is_eager_attention
from .experts import TiledExperts, may_be_experts
from .masks import defer_masks_for
from .parts import TiledPart, may_be_a_part
from .registry import Tileable
from .replicas import OWN_STATE
from .scans import TiledScans, may_scan

_KINDS = {
    TiledAttention: is_eager_attention,
    TiledExperts: may_be_experts,
    TiledScans: may_scan,
    TiledPart: may_be_a_part,
}


def set_tiles(block: nn.Module, tiles: int) -> None:
    """Let the block's candidates take so many tiles, or none. They stay joined until `leave_candidates`."""
    for module in block.modules():
        is_new = tiles and module is not block and "_handle" not in vars(module)
        if is_new and (kind := next((kind for kind, suits in _KINDS.items() if suits(module)), None)):
            join(module, kind)
            module._prepare_for_tiles()  # type: ignore[operator]
        if isinstance(module, Tileable):
            vars(module)["_tiles"] = tiles


def expect_tiles(block: nn.Module) -> None:
    """Prepare for what comes before a block's call, and so before it may be known that it takes tiles."""
    defer_masks_for(block, list(filter(is_eager_attention, block.modules())))


def leave_candidates(block: nn.Module) -> None:
    defer_masks_for(block, [])
    for module in block.modules():
        if isinstance(module, Tileable):
            for name in OWN_STATE:
                vars(module).pop(name, None)
            for kind in _KINDS:
                leave(module, kind)
