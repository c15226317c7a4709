"""A DNG's opcodes: corrections that the camera leaves to the developer. Those that change brightness are applied.

A small lens darkens its corners by a stop or more, and tints them. The file gives the gains that undo this, as a coarse
map for each colour or as a polynomial in the radius. List 2 acts on the mosaic, and list 3 on the demosaicked picture.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FIX_VIGNETTE_RADIAL, MAP_POLYNOMIAL, GAIN_MAP = 3, 8, 9
GRID = 192  # points a side at which the gains are worked out
Opcodes = list[tuple[int, bytes]]


def parse(data: bytes) -> Opcodes:
    """Each opcode's number and parameters. They are big-endian, whatever the file is."""
    opcodes, position = [], 4
    for _ in range(int.from_bytes(data[:4])):
        number, _version, _flags, length = struct.unpack_from(">4I", data, position)
        opcodes.append((number, data[position + 16 : position + 16 + length]))
        position += 16 + length
    return opcodes


def map_polynomials(opcodes: Opcodes, samples: np.ndarray) -> None:
    """Undo, in place, the curves by which a lossy DNG fits each colour into 8 bits."""
    for body in (body for number, body in opcodes if number == MAP_POLYNOMIAL):
        top, left, bottom, right, plane, planes, row_step, column_step, degree = struct.unpack_from(">9I", body)
        constant, *factors = struct.unpack_from(f">{degree + 1}d", body, 36)
        area = samples[plane : plane + planes, top:bottom:row_step, left:right:column_step]
        curve = np.polyval(np.array([*reversed(factors), 0], np.float32), np.abs(area))
        area[:] = constant + np.sign(area) * curve  # noise below black takes the curve's mirror image
        if not np.isfinite(area).all():
            raise ValueError("damaged: its tone curve is impossible")


def shading(
    before: Opcodes, after: Opcodes, pattern: np.ndarray | None, size: Sequence[int], crop: Sequence[int]
) -> Tensor | None:
    """(3, GRID, GRID) gains across the `crop` (top, left, height, width) of a picture of this size, if it has any."""
    if not any(number in (GAIN_MAP, FIX_VIGNETTE_RADIAL) for number, _ in before + after):
        return None
    top, left, height, width = crop
    rows, columns = torch.linspace(top, top + height - 1, GRID), torch.linspace(left, left + width - 1, GRID)
    y, x = torch.meshgrid(rows + 0.5, columns + 0.5, indexing="ij")  # the centres of pixels
    gains = torch.ones(3, GRID, GRID)
    for opcodes, mosaic in ((before, pattern), (after, None)):
        for number, body in opcodes:
            if number == GAIN_MAP:
                gains *= gain_map(body, y, x, size, mosaic)
            elif number == FIX_VIGNETTE_RADIAL:
                gains *= vignette(body, y, x, size)
    if not ((gains > 1e-2) & (gains < 1e3)).all():
        raise ValueError("damaged: its lens shading is impossible")
    return gains


def gain_map(body: bytes, y: Tensor, x: Tensor, size: Sequence[int], pattern: np.ndarray | None) -> Tensor:
    """A grid of gains, placed in shares of the picture's size, for every so many rows and columns of an area."""
    top, left, bottom, right, plane, planes, row_step, column_step = struct.unpack_from(">8I", body)
    rows, columns, row_spacing, column_spacing, first_row, first_column, maps = struct.unpack_from(">2I4dI", body, 32)
    grid = np.frombuffer(body[76:], ">f4")
    if not 0 < grid.size == rows * columns * maps:
        raise ValueError("damaged: its lens shading is cut off")
    across = (x / size[1] - first_column) / (column_spacing * (columns - 1) or 1)
    down = (y / size[0] - first_row) / (row_spacing * (rows - 1) or 1)
    points = (2 * torch.stack([across, down], -1) - 1).nan_to_num().clamp(-1, 1)
    values = torch.from_numpy(grid.astype(np.float32)).view(1, rows, columns, maps).permute(0, 3, 1, 2)
    gains = F.grid_sample(values, points[None], align_corners=True)[0]
    inside = (y > top - row_step) & (y < bottom + row_step) & (x > left - column_step) & (x < right + column_step)
    gains = gains.where(inside, 1)

    if pattern is None:
        one = torch.ones_like(y)
        return torch.stack([gains[min(c, maps - 1)] if plane <= c < plane + planes else one for c in range(3)])
    # Each colour gets the gain by the share of its samples that the map covers: half, for one of Bayer's two greens.
    covered = np.roll(pattern, (-top, -left), (0, 1))[::row_step, ::column_step]
    shares = np.bincount(covered.ravel(), minlength=3) / np.bincount(pattern.ravel())
    return gains[0] ** torch.from_numpy(shares).float().view(3, 1, 1)


def vignette(body: bytes, y: Tensor, x: Tensor, size: Sequence[int]) -> Tensor:
    """1 + k0 r^2 + ... + k4 r^10, where r is 1 at the corner furthest from the lens's centre."""
    *k, centre_x, centre_y = struct.unpack(">7d", body)
    furthest = (max(centre_y, 1 - centre_y) * size[0]) ** 2 + (max(centre_x, 1 - centre_x) * size[1]) ** 2
    r2 = ((y - centre_y * size[0]) ** 2 + (x - centre_x * size[1]) ** 2) / furthest
    return torch.stack([factor * r2**i for i, factor in enumerate([1, *k])]).sum(0)
