"""The warm start: a linear decoder begins at the independent components of the data, by FastICA (Hyvärinen, 1999).

From random weights, its filters take days to form. A table with a noise for each column begins at factor analysis.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from pyro_eavae.batching import batches, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import has_bf16, keep_freed_memory
from pyro_eavae.distributions.summaries import prior_variance, tail_power
from pyro_eavae.errors import UsageError
from pyro_eavae.files import digest
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models.column_noise import ColumnNoise
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.guides.factor import FactorEncoder
from pyro_eavae.models.guides.families import LIGHTER_THAN_A_LAPLACE
from pyro_eavae.models.guides.mean_field import DenseEncoder
from pyro_eavae.models.parts import usual_scale
from pyro_eavae.training.factor_analysis import factor_analysis

MOST_ROWS, BATCH, SWEEPS = 200_000, 20_000, 60
LARGEST_PATCH = 1600  # batches of larger images are smaller in proportion
MOST_PIXELS_IN_FULL, SPARE_AXES, SUBSPACE_ROUNDS = 5000, 16, 4
MOMENTUM = 0.6
# With fewer components than this, ICA is also tried on the rows as they are. See `_sparser_rotation`.
FEW_SOURCES = 24
FACTOR_VALUES, FEWEST_FACTOR_ROWS = 2**22, 512
MOST_UNEVEN = 10  # the ratio of the strongest factor's sd to the weakest's, up to which they are rotated
# Under the conditional encoder a spare filter is never trained, and with a small σ even a faint one would answer.
SPARE_WEIGHT, SPARE_WEIGHT_IF_CONDITIONAL = 1e-3, 1e-7
NO_VARIANCE = 1e-3  # of the largest: a direction with less does not count towards the data's rank
SILENT = 0.01  # of what the strongest unit adds to an observation

_rotations: dict[str, Tensor] = {}  # the variants of a sweep start from the same ones


@torch.no_grad()
def warm_start(vae: EAVAE, data: Data) -> None:
    """Give each independent component of the data a unit. Units beyond its rank start almost silent."""
    decoder, settings = vae.decoder, vae.architecture
    assert isinstance(decoder, LinearDecoder)
    keep_freed_memory()
    scale, _, _, likelihood, _ = vae.parts.generative
    if isinstance(likelihood, ColumnNoise):
        typical_scale = usual_scale(scale, settings, level=0.5)  # factor analysis fits the median row
        sds, axes, rotation = _from_factor_analysis(vae, likelihood, data, typical_scale)
    else:
        typical_scale = usual_scale(scale, settings)
        sds, axes, rotation = _from_all_rows(vae, decoder, data, typical_scale)
    if rank := len(sds):
        unit_sds = prior_variance(vae.queries.prior_of("z"))[0].sqrt().expand(decoder.in_features)[:rank]
        lengths = (sds[:, None] * rotation).norm(dim=0) / (typical_scale * unit_sds)
        decoder.weight.mul_(SPARE_WEIGHT_IF_CONDITIONAL if settings.encoder == "conditional" else SPARE_WEIGHT)
        decoder.weight[:, :rank] = axes @ rotation * lengths
        if isinstance(vae.encoder, DenseEncoder):  # the conditional encoder reads the decoder's filters itself
            _pass_through(vae.encoder, torch.linalg.pinv(decoder.weight[:, :rank] * typical_scale))


def _from_all_rows(vae: EAVAE, decoder: LinearDecoder, data: Data, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The principal sds and axes of what covariates leave of the signal, and their rotation to independence."""
    _, _, _, likelihood, regression = vae.parts.generative
    rows = subsample_rows(len(data.train), MOST_ROWS)
    batch_size = min(BATCH, max(1, BATCH * LARGEST_PATCH // decoder.out_features))

    def signals() -> Iterator[Tensor]:
        for chunk in batches(rows, batch_size):
            batch = data.observations("train", chunk).to(vae.device)
            values = batch.values if batch.mask is None else likelihood.filled(batch.values, batch.mask)
            signal = likelihood.linearised(values)[0].flatten(1)
            if regression is not None and regression.effect is not None:
                signal = signal - scale * regression.effect(regression(batch.covariates))
            yield signal.nan_to_num(0)

    variances, axes = _principal_axes(signals, len(rows), decoder)
    first = len(variances) - min(decoder.in_features, int((variances > NO_VARIANCE * variances[-1]).sum()))
    sds, axes = variances[first:].sqrt().float(), axes[:, first:].float()
    decoder.bias.zero_()
    return sds, axes, _rotation_to_independence(signals(), sds, axes) if len(sds) else sds


def _from_factor_analysis(vae: EAVAE, noise: ColumnNoise, data: Data, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Set the noise, the background and the covariates' effect, and give the factors as `_from_all_rows` does."""
    _, _, decoder, _, regression = vae.parts.generative
    rows = subsample_rows(len(data.train), min(BATCH, max(FEWEST_FACTOR_ROWS, FACTOR_VALUES // data.shape[0])))
    batch = data.observations("train", rows).to(vae.device)
    x = noise.linearised(batch.values)[0]
    seen = torch.ones_like(x, dtype=torch.bool) if batch.mask is None else batch.mask
    design = torch.cat([torch.ones_like(x[:, :1]), *([regression(batch.covariates)] if regression else [])], 1)
    found = factor_analysis(x, seen, design, vae.architecture.units, noise.least_sigma / noise.unit)

    # Adam's steps are as long for every weight, so they must be measured in each column's noise. Only an encoder that
    # reads the filters can take such large values.
    unit = found.noise if vae.architecture.encoder == "conditional" else torch.ones_like(found.noise)
    is_centred = vae.architecture.background is None
    noise.offset.add_(is_centred * found.coefficients[0] * noise.unit)
    decoder.get_parameter("bias").copy_((not is_centred) * found.coefficients[0] / (unit * scale))
    if regression is not None and regression.effect is not None:
        regression.effect.weight.copy_((found.coefficients[1:] / (unit * scale)).T)
    noise.unit.mul_(unit)
    noise.log_sigma.copy_((found.noise / unit).log())

    # The guide takes units to be independent, which principal axes are. Others nearly are if all are about as strong.
    total_sds = (found.sds.square() + 1).sqrt()
    rotation = torch.eye(len(total_sds), device=x.device)
    if tail_power(vae.queries.prior_of("z")) < LIGHTER_THAN_A_LAPLACE and total_sds[-1] < MOST_UNEVEN * total_sds[0]:
        rotation = _rotation_to_independence([found.whitened], total_sds, found.axes)
    return found.sds, found.axes * (found.noise / unit)[:, None], rotation


def _rotation_to_independence(signals: Iterable[Tensor], sds: Tensor, axes: Tensor) -> Tensor:
    white = (batch @ (axes / sds) for batch in signals)
    start = axes[subsample_rows(len(axes), len(sds))].T  # single pixels are near to localised filters
    start = start + 1e-3 * torch.randn_like(start)  # pixels that always agree would make it singular
    if len(sds) < FEW_SOURCES:
        return _sparser_rotation(list(white), start)
    precision = torch.bfloat16 if has_bf16(axes.device) else torch.float32
    even = [_even_out_contrast(batch).to(precision) for batch in white]
    # The key holds all that decides the result, so a run is the same whether or not another came before it.
    key = digest([even, start, SWEEPS, torch.get_num_threads(), str(start.device)])
    if key not in _rotations:
        _rotations[key] = independent_components(even, start, SWEEPS).cpu()
    return _rotations[key].to(start.device)


def _sparser_rotation(white: list[Tensor], start: Tensor) -> Tensor:
    """Run ICA with and without dividing each row by its length, and keep the rotation that gives sparser components.

    Among many components, a row's length measures its contrast. Among few, it mostly shows whether one of them is
    large, so dividing by it can hide the sparseness that ICA looks for. That was seen with up to 14.
    """
    even = list(map(_even_out_contrast, white))
    rotations = [independent_components(rows, start, SWEEPS) for rows in (even, white)]
    return min(rotations, key=lambda rotation: float((even[0] @ rotation).abs().mean()))


def spare_unit_masks(vae: EAVAE) -> dict[str, Tensor]:
    """By a weight's name, what to multiply its gradient by, so that the units beyond the data's rank stay silent.

    Adam's first steps are far longer than their filters, and would make them collinear. The conditional encoder takes
    filters to be orthogonal, so it would count their shared direction once for each, and training would not recover.
    The masks follow from the weights, so a resumed run agrees.
    """
    if vae.architecture.encoder != "conditional" or isinstance(vae.encoder, FactorEncoder):
        return {}
    with evaluating(vae):
        variances, _ = prior_variance(vae.queries.prior_of("z"))
    lengths = vae.decoder.get_parameter("weight").detach().norm(dim=0)
    strengths = lengths * variances.sqrt().to(lengths)
    return {"decoder.weight": (strengths >= SILENT * strengths.max()).to(lengths)}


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
    rotation = _orthonormal(start)
    update = torch.zeros_like(rotation)
    for sweep in range(sweeps):
        batch = white[sweep % len(white)]
        sources = batch @ rotation.to(batch.dtype)
        pull = (2 * sources).tanh_()
        slope = 2 * (1 - pull.float().square().mean(0))
        # With the batch's own covariance in place of the identity, most of its sampling noise cancels.
        update = MOMENTUM * update + batch.T @ (sources * slope.to(batch.dtype) - pull)
        rotation = _orthonormal(update / update.norm(dim=0).clamp(min=1e-12))
    return rotation


def _pass_through(encoder: DenseEncoder, unmixing: Tensor) -> None:
    """Make a plain encoder start as the linear unmixing, by softplus(a) − softplus(−a) = a. It normalises nothing."""
    layers = [module for module in encoder.layers.modules() if isinstance(module, torch.nn.Linear)]
    count = min(len(unmixing), *(layer.out_features // 2 for layer in layers))
    readout = unmixing[:count]
    for layer in layers:
        layer.weight[: 2 * count], layer.bias[: 2 * count] = torch.cat([readout, -readout]), 0
        select = torch.eye(layer.out_features, device=readout.device)
        readout = select[:count] - select[count : 2 * count]
    encoder.z_head.weight.mul_(0.1)
    encoder.z_head.weight[:count], encoder.z_head.bias[:count] = readout, 0
    if encoder.s_head is not None:
        encoder.s_head.weight.mul_(0.1)


def _even_out_contrast(white: Tensor) -> Tensor:
    """A varying contrast makes every direction look sparse, and so hides the ones that are."""
    levelled = white / (white.square().mean(1, keepdim=True) + 0.1).sqrt()
    return levelled / levelled.square().mean().sqrt().clamp(min=1e-8)


def _orthonormal(matrix: Tensor) -> Tensor:
    """The nearest orthonormal matrix."""
    left, _, right = torch.linalg.svd(matrix)
    return left @ right
