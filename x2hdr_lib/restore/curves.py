"""The `pixel` model for photos: expand what the camera compressed, and what it clipped.

A gain predicted pixel by pixel turns a JPEG's noise into specks. So the network sees the whole frame, small, and gives
a few smooth maps. At full size, each map weighs one fixed curve of the pixel's own value, and their sum is the gain in
stops. The gain is then as smooth as the photo, and its edges are the photo's.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore.filters import blur, fill
from x2hdr_lib.restore.pixel_model import Config, UNet

CONFIG = Config(in_channels=11, widths=(32, 48, 64, 96, 128), context=25, out_channels=8, smooth=True, whole_frame=True)
PIXELS = 128 * 128  # the size at which the network sees a photo
BAND = 2**18  # pixels worked on at a time, so that they stay in the CPU's cache
REACH = 7  # pixels, of the blur in `stops`
MOST = 6.6  # stops above white, where PU21 ends
KNEE = 0.35  # linear values below this, which is code 160, stay as they are


def white_level(linear: Tensor) -> Tensor:
    """(B, 3, H, W) to (B, 1, 1, 1). Some cameras' white stops short of 255, though not below 235."""
    brightest = linear.amax(1).flatten(1)
    top = brightest.topk(1 + brightest.shape[1] // 500, sorted=False).values.amin(1)
    return top.clamp(0.83, 1).view(-1, 1, 1, 1)


def height(linear: Tensor, white: Tensor) -> Tensor:
    """From 0 at the knee to 1 at white."""
    return ((linear - KNEE) / (white - KNEE)).clamp_(0, 1)


def bell(h: Tensor, sharpness: float) -> Tensor:
    """1 at white. It is a half at code 242 for a sharpness of 20, and at 248 for 70."""
    return (-sharpness * (1 - h).square()).exp()


def stops(h: Tensor, maps: Tensor) -> Tensor:
    """The gain, from (B, 3, H, W) heights and (B, 9, H, W) maps.

    A JPEG's white wanders from 250 to 255, in blocks and in each channel apart. So the steep curves are flat at their
    top, are shared by the channels, and are averaged over the bright pixels nearby.
    """
    gentle, steep, same_hue, edge, core = maps.split([1, 1, 1, 3, 3], dim=1)
    own = h.square() * (3 - 2 * h)  # an S from 0 to 1
    bright = own.amax(1, keepdim=True)
    extremes = torch.cat([h.amax(1, keepdim=True), h.amin(1, keepdim=True)], dim=1)
    nearby = blur(blur(blur(torch.cat([bell(extremes, 70), bright], dim=1)), 2), 4)
    shares = (nearby[:, :2] / (0.75 * nearby[:, 2:] + 1e-3)).clamp(max=1)  # three quarters count as all
    any_white, all_white = shares.split(1, dim=1)

    shared = steep * bell(h.mean(1, keepdim=True), 20)
    light = shared + edge * any_white + core * all_white
    return (gentle * h**3 + same_hue * bright**3 + own * light).clamp(max=MOST)


def summarise(linear: Tensor, white: Tensor) -> Tensor:
    """(B, 25): the white level and a histogram, fine near white, where a camera's shoulder piles values up."""
    depth = (1.002 - linear / white).clamp(0.002, 1).log().flatten(1).cpu()
    shares = torch.stack([x.histc(20, -6.3, 0) for x in depth]).to(linear) / depth.shape[1]
    full = (linear > 0.995).float()
    tops = torch.cat([full.mean((2, 3)), full.amin(1).mean((1, 2))[:, None]], dim=1)
    return torch.cat([3 * shares.sqrt(), 3 * tops.sqrt(), 10 * (1 - white.flatten(1))], dim=1)


def planes(linear: Tensor, h: Tensor) -> Tensor:
    """(B, 8, H, W), to be averaged down: each then says what share of a small pixel was how near to white."""
    top = h.square().square_().square_().square_().square_()  # h^32: 0.4 at code 253, and nothing below 245
    return torch.cat([linear, top, top.amin(1, keepdim=True), (h**3).mean(1, keepdim=True)], dim=1)


def surrounding_colour(small_planes: Tensor) -> Tensor:
    """(B, 3, H, W): each channel's stops above the weakest, carried in from bright pixels that did not clip."""
    linear, top, _ = small_planes.split([3, 3, 2], dim=1)
    logs = (linear.clamp(min=0) + 0.02).log2()
    unclipped = (1 - 4 * top.amax(1, keepdim=True)).clamp(min=0)
    weight = 0.1 * unclipped * linear.amax(1, keepdim=True).clamp(0.01, 1) ** 3
    colour = fill((logs - logs.mean(1, keepdim=True)).flatten(0, 1), weight.expand_as(logs).flatten(0, 1)).view_as(logs)
    return colour - colour.amin(1, keepdim=True)


class Curves(UNet):
    def maps(self, small_planes: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 9, h / 2, w / 2), never negative; and (B,) logits that the picture is a page or a cut-out on white."""
        linear, shares = small_planes.clamp(min=0).sqrt().split([3, 5], dim=1)
        colour = surrounding_colour(small_planes)
        outputs = self(torch.cat([3 * linear - 1.5, 2 * shares, colour / 2], dim=1), summary).contiguous()
        amounts, beliefs, page = outputs.split([5, 2, 1], dim=1)

        # The network chooses how much of the surrounding colour a light gets, and so cannot invent another.
        amounts = F.softplus(2 * amounts - 1.5)
        tints = 1.5 * torch.sigmoid(2 * beliefs - 2)[:, :, None] * F.avg_pool2d(colour, 2)[:, None]
        maps = torch.cat([amounts[:, :3], (amounts[:, 3:, None] + tints).flatten(1, 2)], dim=1)
        maps = MOST * (maps / MOST).tanh()

        # Maps are averaged over the bright places nearby. Else they would show as a rim or a halo round a sky.
        bright = F.avg_pool2d(small_planes[:, -1:], 2) ** 2 + 1e-3
        spread = torch.cat([maps * bright, bright], dim=1)
        for step in (1, 2, 4):
            spread = blur(spread, step)
        return spread[:, :-1] / spread[:, -1:], 4 * (page * bright).sum((1, 2, 3)) / bright.sum((1, 2, 3))

    def predict(self, photo: Capture) -> Tensor:
        """A photo's maps."""
        device = self.conv_in.weight.device
        sample = thinned(photo.linear, 2**20)[None]
        white = white_level(thinned(sample, 2**18))
        size = [max(2, side + side % 2) for side in rgb.fit(photo.size, PIXELS)]
        if wraps(photo):  # a whole number of the network's strides, so that it sees both ends alike
            size[1] += -size[1] % self.config.stride
        small = rgb.resize(planes(sample, height(sample, white))[0], size)[None]
        small = small.repeat(1, 1, 1, 3) if wraps(photo) else small
        maps, page = self.maps(small.to(device), summarise(sample, white).to(device))
        maps = (maps[0] * (2 - 3 * page.sigmoid()).clamp(0, 1)).cpu()  # one verdict for the whole frame, so no blotches
        return maps.chunk(3, dim=2)[1] if wraps(photo) else maps

    def reconstruct(self, small: Capture, task: str, options: Options) -> Tensor:
        """As the other pixel networks answer: in the photo's own RGB."""
        return expand(replace(small, matrix=torch.eye(3)), self.predict(small), 1)


def wraps(photo: Capture) -> bool:
    """A 2:1 picture is taken for a panorama, whose left and right edges are one place."""
    return abs(photo.size[1] - 2 * photo.size[0]) <= 2


def thinned(picture: Tensor, pixels: int) -> Tensor:
    """Every n-th pixel. Unlike shrinking, this keeps the histogram."""
    step = max(1, round((picture.shape[-2] * picture.shape[-1] / pixels) ** 0.5))
    return picture[..., ::step, ::step].contiguous()


def fit(photo: Capture, guess: Tensor) -> Tensor:
    """The maps that best explain another model's guess, so that it gets the same clean edges."""
    sample = thinned(photo.linear, 2**20)[None]
    h = height(sample, white_level(thinned(sample, 2**18)))
    edge_alone = torch.tensor([0.0, 0, 0, 1, 1, 1, 0, 0, 0]).view(1, 9, 1, 1)
    lost = rgb.resize(stops(h, edge_alone)[0], guess.shape[1:])
    wanted = (guess / rgb.resize(photo.linear, guess.shape[1:]).clamp(min=1e-4)).clamp(min=1).log2()
    amount = fill(blur(wanted * lost) / blur(lost**2).clamp(min=0.02), 0.5 * lost).clamp(max=MOST)
    return F.pad(amount, (0, 0, 0, 0, 3, 3))


def expand(photo: Capture, maps: Tensor, strength: float) -> Tensor:
    """The photo with the gain of these maps, in linear Rec.709."""
    white = white_level(thinned(photo.linear[None], 2**18))
    result = torch.empty(photo.linear.shape)
    for rows, band_maps in bands(maps * strength, photo):
        band = photo.linear[:, rows]
        if band.max() > KNEE:
            above = min(REACH, rows.start)
            h = height(photo.linear[None, :, rows.start - above : rows.stop + REACH], white)
            band = band * stops(h, band_maps[None])[0, :, above : above + band.shape[1]].exp2_()
        result[:, rows] = rgb.transform(photo.matrix, band)
    return result


def bands(maps: Tensor, photo: Capture) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of the photo at a time, with the maps enlarged to cover them and REACH more on either side."""
    rows, columns = photo.size
    if wraps(photo):
        maps = maps.clone()
        maps[..., [0, -1]] = (maps[..., :1] + maps[..., -1:]) / 2
    wide = rgb.resize(maps, (maps.shape[1], columns), antialias=False)
    weights = rgb.resize(torch.eye(maps.shape[1])[None], (rows, maps.shape[1]), antialias=False)[0]
    count = max(16, BAND // columns)
    for top in range(0, rows, count):
        mixture = weights[max(0, top - REACH) : top + count + REACH]
        used = mixture.any(0)
        yield slice(top, top + count), mixture[:, used] @ wide[:, used]
