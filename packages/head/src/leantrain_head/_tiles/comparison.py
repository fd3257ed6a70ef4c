"""Compare the kernels with the torch path, on made-up operands whose projection is exact in every dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import torch_tiles
from .settings import Settings
from .summary import Summary, TokenValues, coefficients, token_values
from .tile import Running, Tile, project

Absorb = Callable[[Tensor, Tensor, Tensor | None, Tile, Running, Settings], Running]
_WIDTH = 72
_CLASSES = 1031


class Comparison:
    """Each method raises if a kernel differs. With `steep`, the logits are so large that shifts rise."""

    def __init__(self, device: torch.device, settings: Settings, *, steep: bool, tokens: int = 5) -> None:
        self._device = device
        self._settings = settings
        self._generator = torch.Generator().manual_seed(0)
        self._hidden = (self._draw(-1, 2, tokens, _WIDTH) * (4 if steep else 1 / 4)).to(settings.dtype)
        self._weight = self._draw(-2, 3, _CLASSES, _WIDTH).to(settings.dtype)
        self._target = self._draw(0, 2 * _CLASSES, tokens)
        self._smoothing = self._draw(1, 4, _CLASSES).float() / _CLASSES if settings.label_smoothing else None
        self._tolerance = max(1e-4, 4 * torch.finfo(settings.dtype).eps)
        self._tile, self._running = self._two_tiles(torch_tiles.absorb)
        upstream = TokenValues(*self._draw(1, 4, len(TokenValues._fields), tokens).float())
        self._coefficients = torch.stack(coefficients(self._running.summary, upstream, settings.scale))

    def check_absorb(self, absorb: Absorb) -> None:
        results = self._two_tiles(absorb), (self._tile, self._running)
        computed = None if self._settings.entropy else TokenValues._fields.index("entropy")
        actual, wanted = [token_values(running.summary)[:computed] for _, running in results]
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(*[Summary(*running.summary).predicted for _, running in results])
        self._assert_close(*[tile.values * _to_peak(running) for tile, running in results])
        self._assert_close(*[_to_peak(running) * _weighted(running) for _, running in results])

    def check_write_gradient(self, write_gradient: Callable[[Tile, Tensor, Settings], None]) -> None:
        tiles = self._new_tile(_CLASSES), self._new_tile(_CLASSES)
        for tile, write in zip(tiles, (write_gradient, torch_tiles.write_gradient), strict=True):
            project(self._hidden, self._weight, None, tile)
            write(tile, self._coefficients, self._settings)
        self._assert_close(tiles[0].values, tiles[1].values)

    def check_finish(self, finish: Callable[..., Tensor]) -> None:
        assert self._running.shift is not None
        products = []
        for function in (finish, torch_tiles.finish):
            tile = self._new_tile(_CLASSES)
            tile.values.copy_(self._tile.values)
            hidden = function(tile, self._running.shift, self._coefficients, self._hidden, wholly=False)
            products.append(tile.values.float()[:, :, None] * hidden.float()[:, None, :8])
        self._assert_close(*products)

    def _two_tiles(self, absorb: Absorb) -> tuple[Tile, Running]:
        weighted = self._hidden.new_zeros(self._hidden.shape, dtype=torch.float32)
        running = Running.first(self._hidden, torch.float32, weighted, overwrites=True)
        running = absorb(self._hidden / 2, self._weight, None, self._new_tile(0), running, self._settings)
        weighted.copy_(1 / _to_peak(running))
        tile = self._new_tile(_CLASSES)
        return tile, absorb(self._hidden, self._weight, None, tile, running, self._settings)

    def _new_tile(self, start: int) -> Tile:
        values = self._hidden.new_empty(len(self._hidden), -(-_CLASSES // 16) * 16)[:, :_CLASSES]
        return Tile(values, start, self._target, self._smoothing)

    def _assert_close(self, actual: Tensor, wanted: Tensor) -> None:
        torch.testing.assert_close(actual, wanted, rtol=self._tolerance, atol=1e-5)

    def _draw(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device="cpu").to(self._device)


def _to_peak(running: Running) -> Tensor:
    """Return the factors that undo an engine's own choice of the shift."""
    assert running.shift is not None
    return (running.shift - Summary(*running.summary).peak).exp()[:, None]


def _weighted(running: Running) -> Tensor:
    assert running.weighted is not None
    return running.weighted
