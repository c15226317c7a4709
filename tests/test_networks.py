"""Each network against diffusers or transformers, on small random weights that those libraries saved."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import diffusion
import flux_model
import lora
import pu21
import x2hdr
from x2hdr_lib.models import backbones, devices, lora_files, model_parts, speedups
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb

CPU = torch.device("cpu"), torch.float32


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def oracle_velocity(transformer, z, t, text, guidance):
    rows, columns = z.shape[2] // 2, z.shape[3] // 2
    ids = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).float()
    tokens = F.pixel_unshuffle(z, 2).flatten(2).mT
    arguments = (
        tokens,
        text.tokens,
        text.pooled,
        t,
        ids,
        torch.zeros(text.tokens.shape[1], 3),
        torch.full_like(t, guidance),
    )
    return F.pixel_shuffle(transformer(*arguments).sample.mT.unflatten(2, (rows, columns)), 2)


def random_text(batch=2):
    return backbones.Text(torch.randn(batch, 7, 20), torch.randn(batch, 24))


@torch.no_grad()
def test_flux(flux):
    from diffusers import FluxTransformer2DModel

    z, t, text = torch.randn(2, 6, 6, 10), torch.tensor([0.3, 0.9]), random_text()
    ours = backbones.Flux(str(flux), *CPU).velocity(text, None, 3.5)(z, t)
    close(ours, oracle_velocity(FluxTransformer2DModel.from_pretrained(flux / "transformer"), z, t, text, 3.5))


@torch.no_grad()
@pytest.mark.parametrize("name", ["flux", "sd15"])
def test_vae(name, request):
    from diffusers import AutoencoderKL

    folder, picture = request.getfixturevalue(name), torch.rand(1, 3, 24, 40) * 2 - 1
    ours, theirs = backbones.BACKBONES[name](str(folder), *CPU).vae, AutoencoderKL.from_pretrained(folder / "vae")
    (mean, std), posterior = ours.encode(picture), theirs.encode(picture).latent_dist
    close(mean, (posterior.mean - (theirs.config.shift_factor or 0)) * theirs.config.scaling_factor)
    close(std, posterior.std * theirs.config.scaling_factor)
    close(ours.decode(mean), theirs.decode(posterior.mean).sample)


@torch.no_grad()
def test_text_encoders(flux):
    from transformers import CLIPTextModel, T5EncoderModel

    backbone, ids = backbones.Flux(str(flux), *CPU), torch.randint(3, 40, (2, 200))
    close(backbone.read(model_parts.T5)(ids), T5EncoderModel.from_pretrained(flux / "text_encoder_2")(ids)[0])
    ids = torch.cat([ids[:, :9], torch.full((2, 68), 516)], dim=1)
    states, pooled = backbone.read(model_parts.CLIP)(ids)
    theirs = CLIPTextModel.from_pretrained(flux / "text_encoder")(ids)
    close(states, theirs.last_hidden_state)
    close(pooled, theirs.pooler_output)


@torch.no_grad()
def test_sd15_sampling_at_an_odd_size(sd15):
    from diffusers import DDIMScheduler, UNet2DConditionModel

    backbone, z = backbones.SD15(str(sd15), *CPU), torch.randn(1, 4, 7, 10)
    text = next(backbone.encode_text(["a lamp"]))
    ours = backbone.objective.sample(backbone.velocity(text, None, 4.0), z, 3)
    unet, scheduler = (
        UNet2DConditionModel.from_pretrained(sd15 / "unet"),
        DDIMScheduler.from_pretrained(sd15 / "scheduler"),
    )
    scheduler.set_timesteps(3)
    for t in scheduler.timesteps:
        free, led = (unet(z, t, tokens).sample for tokens in (backbone.no_prompt.tokens, text.tokens))
        z = scheduler.step(free + 4 * (led - free), t, z).prev_sample
    close(ours, z)


@torch.no_grad()
def test_the_cached_condition_equals_one_masked_sequence(flux):
    """The uncached form: all tokens together at every step, with a mask, and each kind with its own modulation."""
    backbone, t, text = backbones.Flux(str(flux), *CPU), torch.tensor([0.6]), random_text(1)
    updates = lora.fresh(backbone.denoiser, backbone.condition_layers, 3, conditional=True)
    updates = {name: update._replace(B=0.3 * torch.randn_like(update.B)) for name, update in updates.items()}
    backbone.adapter = lora_files.Adapter({"transformer": updates}, conditional=True)
    z, condition = torch.randn(2, 1, 6, 4, 6)
    cached = backbone.velocity(text, condition, 3.5)(z, t)

    plain, adapted = backbone.denoiser, backbone.condition_reader
    now, zero = plain.modulation(t, 3.5, text.pooled), plain.modulation(0 * t, 3.5, text.pooled)
    xs = [
        plain.text_in(text.tokens),
        *(plain.image_in(flux_model.to_tokens(F.pixel_unshuffle(x, 2))) for x in (z, condition)),
    ]
    rope = flux_model.rope_table(7, 2, 3, plain.config.axes_dims_rope, CPU[0])
    rope, mask = torch.cat([rope, rope[7:]]), torch.ones(19, 19, dtype=torch.bool)
    mask[13:, :13] = False

    def attention(qkvs):
        q, k, v = (torch.cat(parts, dim=2) for parts in zip(*qkvs, strict=True))
        return flux_model.attend(flux_model.apply_rope(q, rope), flux_model.apply_rope(k, rope), v, mask).split(
            [7, 6, 6], dim=1
        )

    for i in range(2):
        streams = plain.double_blocks[i].text, plain.double_blocks[i].image, adapted.double_blocks[i].image
        parts = list(zip(streams, xs, (*now[i].chunk(2, -1), zero[i].chunk(2, -1)[1]), strict=True))
        attended = attention([s.before_attention(x, m) for s, x, m in parts])
        xs = [s.after_attention(x, a, m) for (s, x, m), a in zip(parts, attended, strict=True)]
    for i in range(2):
        blocks = plain.single_blocks[i], plain.single_blocks[i], adapted.single_blocks[i]
        mods = [m[2 + i].chunk(3, -1) for m in (now, now, zero)]
        hs = [flux_model.modulate(x, m[0], m[1]) for x, m in zip(xs, mods, strict=True)]
        attended = attention([b.qkv(h) for b, h in zip(blocks, hs, strict=True)])
        parts = zip(blocks, xs, hs, attended, mods, strict=True)
        xs = [x + m[2] * b.out(torch.cat([a, F.gelu(b.mlp_in(h), approximate="tanh")], -1)) for b, x, h, a, m in parts]
    scale, shift = now[-1].chunk(2, -1)
    close(cached, F.pixel_shuffle(flux_model.to_grid(plain.image_out(flux_model.modulate(xs[1], shift, scale)), 2), 2))
    assert not torch.allclose(cached, backbone.velocity(text, None, 3.5)(z, t), atol=1e-2)


@torch.no_grad()
def test_guidance_in_one_batch_with_a_table_of_modulations_equals_two_plain_passes():
    backbone = x2hdr.load("raw", "nano", device="cpu", dtype="float32").backbone
    text, (z, condition), t = backbone.text("a forest"), torch.randn(2, 2, 8, 4, 6), torch.tensor([0.3, 0.7])
    free, led = (backbone.velocity(prompt, condition, 1)(z, t) for prompt in (backbone.no_prompt, text))
    close(backbone.velocity(text, condition, 3, [1, 0.7, 0.3])(z, t), free + 3 * (led - free))


def test_a_denoiser_that_knows_one_latent_gives_its_picture_back_in_nits(scene):
    model = x2hdr.load("text", "nano", device="cpu", dtype="float32")
    nits = pu21.scale_to_peak(rgb.resize(scene, (64, 64)))
    x0, _ = model.backbone.vae.encode(pu21.to_model(nits)[None])
    model.backbone.velocity = lambda *_: diffusion.velocity_from_clean(lambda z, t: x0)
    assert (model.generate("", None, Options(steps=2)) / nits).log2().abs().median() < 0.5  # in stops


@pytest.mark.parametrize("tokens", [700, 1500])  # four heads at a time, and one head in two blocks
def test_written_out_attention_equals_the_fused_kernel(tokens):
    q, k, v = torch.randn(3, 2, 5, tokens, 16)
    assert_close(
        speedups.attend_in_blocks(q.bfloat16(), k.bfloat16(), v.bfloat16()).float(),
        flux_model.attend(q, k, v),
        atol=0.02,
        rtol=0,
    )


@pytest.mark.parametrize("room", [0, 100_000])
def test_weights_fetched_layer_by_layer_give_the_same_picture(flux, monkeypatch, room, scene):
    x2hdr.save("in.exr", scene)

    def draw():
        model = x2hdr.load("raw", "flux", weights=str(flux), lora="none", device="cpu", dtype="bfloat16")
        return x2hdr.raw_to_hdr(model, "in.exr", width=32, height=32, steps=2, fuse=False), model.backbone.denoiser

    resident, _ = draw()
    monkeypatch.setattr(devices, "room", lambda *_: room)
    streamed, network = draw()
    assert any("original" in name for name, _ in network.named_parameters())
    assert torch.equal(resident, streamed)


@torch.no_grad()
def test_a_dark_ramp_does_not_band_in_bfloat16(flux):
    coder = backbones.Flux(str(flux), torch.device("cpu"), torch.bfloat16).vae
    decoded = coder.decode(coder.encode(torch.linspace(-1, -0.8, 256).expand(1, 3, 16, 256))[0])
    assert decoded.dtype == torch.float32 and len(decoded.unique()) > 5 * len(decoded.bfloat16().unique())


@pytest.mark.parametrize("size", [(8, 200), (72, 104), (128, 40)])
def test_blended_tiles_of_a_local_function_equal_the_whole(monkeypatch, size):
    for name, value in {"WHOLE": 0, "TILE": 64, "OVERLAP": 16}.items():
        monkeypatch.setattr(speedups, name, value)
    x = torch.rand(1, 2, *size)
    close(speedups.blended_tiles(torch.nn.AvgPool2d(8), 1, 8, x), F.avg_pool2d(x, 8))
    close(speedups.blended_tiles(torch.nn.Upsample(scale_factor=2), 2, 1, x), F.interpolate(x, scale_factor=2))
