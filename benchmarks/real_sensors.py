"""Brighten real RAW files by 3 stops in the mosaic, clip them, and score the results against the originals.

The original's noise is part of the reference, so removing it counts as error. So there are also scores with
the noise left in, and at an eighth of the size, where the reference has little. All are capture_psnr, in dB.

    python -m benchmarks.real_sensors my_raws/*.ARW --figures out/
"""

import argparse
from pathlib import Path

import numpy as np
import rawpy
import torch

import x2hdr
from x2hdr_lib.evaluation import capture_experiments, hdr_metrics, report
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, rgb

GAIN = 8


def brightened(path: Path) -> rawpy.RawPy:
    raw = camera.open_header(path)
    values, black = raw.raw_image_visible, np.array(raw.black_level_per_channel, np.float32)
    black = black if values.ndim == 3 else black[raw.raw_colors_visible]
    values[:] = np.clip(black + (values - black) * GAIN, 0, raw.white_level)
    return raw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--figures", type=Path, help="write each file's strips here, whole and at 100%%")
    args = parser.parse_args()

    model, rows = x2hdr.load("raw"), []
    for path in args.files:
        original = camera.develop(path)
        truth = GAIN * original.rec709()
        capture, rivals = camera.develop_open(brightened(path)), capture_experiments.libraw(brightened(path))
        best = max(rivals.values(), key=lambda picture: hdr_metrics.capture_psnr(picture, truth))
        noisy, clean = (model.run(capture, "", Options(denoise=on)).linear for on in (False, True))
        small = [rgb.resize(x, [side // 8 for side in x.shape[1:]]) for x in (best, clean, truth)]
        pairs = (best, truth), (noisy, truth), (clean, truth), (small[0], small[2]), (small[1], small[2])
        scores = [f"{hdr_metrics.capture_psnr(*pair):.1f}" for pair in pairs]
        rows.append([path.name, f"{capture.clipped.amax(0).float().mean():.1%}", *scores])

        if args.figures:
            edges = rgb.resize(capture.clipped.amax(0, keepdim=True).float(), (8, 8))[0, 1:-1, 1:-1]
            cell = torch.unravel_index((edges - 0.5).abs().argmin(), edges.shape)
            top, left = ((int(i) + 1) * side // 8 for i, side in zip(cell, truth.shape[1:], strict=True))
            strips = []
            for name, picture in {
                "LibRaw": hdr_metrics.match_exposure(best, truth),
                "ours": clean,
                "original": truth,
            }.items():
                strips += [
                    report.labelled(hdr_io.ev_strip(x, 400), name)
                    for x in (picture, picture[:, top : top + 200, left : left + 400])
                ]
            hdr_io.write_png(args.figures / f"{path.stem}.png", report.stacked(strips[::2] + strips[1::2]))
    report.table(["file", "clipped", "LibRaw", "--no-denoise", "default", "LibRaw, 1/8", "default, 1/8"], rows)


if __name__ == "__main__":
    main()
