"""Start a linear decoder from independent components. From random weights, filters take days to form."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyro_eavae.data.images import Images, batches, spread_rows
from pyro_eavae.devices import has_bf16
from pyro_eavae.errors import UsageError
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.encoders import DenseEncoder
from pyro_eavae.models.prior_facts import prior_quantiles, prior_variance
from pyro_eavae.models.vae import EAVAE

IMAGES, BATCH, SWEEPS = 200_000, 20_000, 60
LARGEST_PATCH = 1600  # batches of larger images are smaller in proportion
MOST_PIXELS_IN_FULL, SPARE_AXES, SUBSPACE_ROUNDS = 5000, 16, 4
MOMENTUM = 0.6
# Under the conditional encoder a spare filter is never trained, and with a small σ even a faint one would answer.
SPARE_WEIGHT, SPARE_WEIGHT_IF_CONDITIONAL = 1e-3, 1e-7


@torch.no_grad()
def warm_start(vae: EAVAE, images: Images) -> None:
    """Give each independent component of the images a unit. Units beyond their rank start almost silent."""
    decoder = vae.decoder
    assert isinstance(decoder, LinearDecoder)
    rows = spread_rows(len(images), IMAGES)
    batch_size = min(BATCH, max(1, BATCH * LARGEST_PATCH // decoder.out_features))

    def signals() -> Iterator[Tensor]:
        for chunk in batches(rows, batch_size):
            yield vae.pixels.linearised(images[chunk].to(vae.device))[0].flatten(1).nan_to_num(0)

    variances, axes = _principal_axes(signals, len(rows), decoder)
    rank = min(decoder.in_features, int((variances > 1e-3 * variances[-1]).sum()))
    if rank == 0:
        return
    sds, axes = variances[-rank:].sqrt().float(), axes[:, -rank:].float()
    precision = torch.bfloat16 if has_bf16(vae.device) else torch.float32
    white = [_level(batch @ (axes / sds)).to(precision) for batch in signals()]
    # Single pixels are a much nearer start for localised filters than a random rotation is.
    rotation = independent_components(white, axes[spread_rows(len(axes), rank)].T, SWEEPS)

    typical_scale = prior_quantiles(vae.scale.prior.typical(), [0.7])[0] if vae.scale.prior else 1.0
    unit_sds = prior_variance(vae.latent.typical())[0].sqrt().expand(decoder.in_features)[:rank]
    lengths = (sds[:, None] * rotation).norm(dim=0) / (typical_scale * unit_sds)
    decoder.weight.mul_(SPARE_WEIGHT_IF_CONDITIONAL if vae.architecture.encoder == "conditional" else SPARE_WEIGHT)
    decoder.weight[:, :rank] = axes @ rotation * lengths
    decoder.bias.zero_()
    if isinstance(vae.encoder, DenseEncoder):  # the conditional encoder reads the decoder's filters itself
        _pass_through(vae.encoder, (axes @ rotation).T / (lengths * typical_scale)[:, None])


def _principal_axes(
    signals: Callable[[], Iterator[Tensor]], count: int, decoder: LinearDecoder
) -> tuple[Tensor, Tensor]:
    """Variances in rising order, and their axes (pixels, K). Large images get only as many as there are units."""
    pixels, units = decoder.weight.shape
    basis = None
    if pixels > MOST_PIXELS_IN_FULL:  # a pixels² matrix would not fit, so find the leading subspace by iteration
        basis = torch.randn(pixels, min(pixels, count, units + SPARE_AXES), device=decoder.weight.device)
        if basis.shape[1] > MOST_PIXELS_IN_FULL:
            raise UsageError(
                f"For images this large the warm start is limited to {MOST_PIXELS_IN_FULL - SPARE_AXES:,} latents. "
                "Lower --latents or --size, or use --no-warm-start."
            )
        for _ in range(SUBSPACE_ROUNDS):
            basis = torch.linalg.qr(sum(batch.T @ (batch @ basis) for batch in signals()))[0]
    projected = signals() if basis is None else (batch @ basis for batch in signals())
    second_moment = torch.as_tensor(sum(batch.T @ batch for batch in projected)) / count
    variances, axes = torch.linalg.eigh(second_moment.double())
    return variances, axes if basis is None else basis.double() @ axes


def independent_components(white: list[Tensor], start: Tensor, sweeps: int) -> Tensor:
    """The rotation whose columns make whitened batches (N, K) sparsest: symmetric FastICA, one batch per sweep.

    scikit-learn's takes the whole set each sweep, on the CPU alone, which is too slow at K = 1,256.
    """
    rotation = _orthonormal(start + 1e-3 * torch.randn_like(start))
    update = torch.zeros_like(rotation)
    for sweep in range(sweeps):
        batch = white[sweep % len(white)]
        sources = batch @ rotation.to(batch.dtype)
        pull = (2 * sources).tanh()
        slope = 2 * (1 - pull.float().square().mean(0))
        # With the batch's own covariance in place of the identity, most of its sampling noise cancels.
        update = MOMENTUM * update + batch.T @ (sources * slope.to(batch.dtype) - pull)
        rotation = _orthonormal(update / update.norm(dim=0).clamp(min=1e-12))
    return rotation


def _pass_through(encoder: DenseEncoder, unmixing: Tensor) -> None:
    """Make a plain encoder start as the linear unmixing, by softplus(a) − softplus(−a) = a. It normalises nothing."""
    layers = [module for module in encoder.layers.modules() if isinstance(module, torch.nn.Linear)]
    count = min(len(unmixing), *(layer.out_features // 2 for layer in layers))
    reading = unmixing[:count]
    for layer in layers:
        layer.weight[: 2 * count], layer.bias[: 2 * count] = torch.cat([reading, -reading]), 0
        select = torch.eye(layer.out_features, device=reading.device)
        reading = select[:count] - select[count : 2 * count]
    encoder.z_head.weight.mul_(0.1)
    encoder.z_head.weight[:count], encoder.z_head.bias[:count] = reading, 0
    if encoder.s_head is not None:
        encoder.s_head.weight.mul_(0.1)


def _level(white: Tensor) -> Tensor:
    """Even out contrast, which makes every direction look sparse and so hides the ones that are."""
    levelled = white / (white.square().mean(1, keepdim=True) + 0.1).sqrt()
    return levelled / levelled.square().mean().sqrt().clamp(min=1e-8)


def _orthonormal(matrix: Tensor) -> Tensor:
    """The nearest orthonormal matrix."""
    left, _, right = torch.linalg.svd(matrix)
    return left @ right
