"""Encoders whose weights are set by hand, against the posteriors and the invariants that they are built on."""

import math

import pyro.distributions as dist
import pytest
import scipy.fft
import torch
from torch import nn
from torch.nn.functional import softplus

import pyro_eavae as ea
from pyro_eavae.models.guides.conditional import OneScaleHead, SeveralScalesHead
from pyro_eavae.models.guides.factor import ridge_scores
from pyro_eavae.models.guides.wiener import cosine_basis, frequencies
from pyro_eavae.observations import Observations

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")

IMAGE, ROW, SIGMA = (1, 3, 4), (12,), 0.4
PRIOR = dist.Normal(0.6, 1.7)
# Each value belongs to one filter, so they stay orthogonal under any mask and any noise.
FILTERS = torch.eye(3).repeat(4, 1) * torch.linspace(-1.5, 2.2, 12)[:, None]
S, KNOWN = torch.tensor([0.3, 1.0, 2.5, 4.0]), torch.tensor([[0.5, 2.0], [-1.0, 0.3], [0.0, 0.0], [1.5, -0.7]])
SEEN = torch.tensor([[1] * 12, [1, 0] * 6, [0] * 5 + [1] * 7, [1, 1, 0] * 4]).bool()


def build(shape=IMAGE, x=None, covariates=False, scales=1, units=3, **options):
    x = 3 * torch.randn(90, *shape) if x is None else x
    known = dict(zip(("train", "val", "test"), torch.randn(90, 2).split([70, 10, 10]))) if covariates else None
    options = {"network": "dense", "latent_prior": PRIOR, "likelihood": "normal"} | options
    options = {"sigma": SIGMA} | options if options["likelihood"] == "normal" else options
    data = ea.Data(*x.split([70, 10, 10]), **({"covariates": known} if covariates else {}))
    return ea.build("lognormal-normal", data, latents=units + scales, scales=scales, **options).requires_grad_(False)


def linear(*arguments, filters=FILTERS, **options):
    vae = build(*arguments, **options)
    vae.decoder.load_state_dict({"weight": filters, "bias": torch.linspace(1, -0.5, 12)})
    return vae


def set_output(layer, values):
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.as_tensor(values))


def inputs_of(layer):
    """A list that gains the layer's input at each call."""
    found = []
    layer.register_forward_pre_hook(lambda _, arguments: found.append(arguments[0]))
    return found


def encode(vae, x, seen=None, known=None):
    """With the values in the holes as they are given."""
    return vae.encoder(Observations(x, None if seen is None else seen.view_as(x), known), vae.parts.generative)


def exact(vae, x, s, seen=None, known=None, sigma=SIGMA, prior=PRIOR):
    """The posterior of z given s, for the linear map that the model's own mean of x follows."""
    units = vae.architecture.units
    corners = torch.cat([torch.zeros(1, units), torch.eye(units)])[:, None].expand(-1, len(x), -1)
    means = vae.x_given(corners, s, known).mean.flatten(2).double()
    weights = (1 if seen is None else seen) / torch.as_tensor(sigma).double()
    filters, residual = ((means[1:] - means[0]) * weights).transpose(0, 1), (x.flatten(1) - means[0]) * weights
    precision = filters @ filters.mT + torch.diag_embed(prior.variance.reciprocal().expand(len(x), units))
    mean = torch.linalg.solve(precision, (filters @ residual[..., None])[..., 0] + prior.mean / prior.variance)
    return dist.MultivariateNormal(mean, precision_matrix=precision)


def assert_same(guide, truth, tolerance=1e-3):
    torch.testing.assert_close(guide.mean.double(), truth.mean.double(), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(guide.stddev.double(), truth.stddev.double(), atol=0, rtol=tolerance)


class Inverted(nn.Module):
    def forward(self, signal):
        return dist.Normal(3 - 2 * signal, SIGMA)


@pytest.mark.parametrize(
    "options",
    [{"covariates": True}, {"scales": 2}, {"shape": ROW, "x": 80 * torch.eye(90, 12) - 9}, {"likelihood": Inverted()}],
    ids=["covariates", "two scales", "vectors", "own likelihood"],
)
def test_the_conditional_guide_is_exact_with_a_bias_and_a_wide_prior_off_zero(options):
    vae, known = linear(**options), KNOWN if "covariates" in options else None
    x, s = 2 * torch.randn(4, *vae.architecture.shape), torch.stack([S, S.roll(1)], 1) if "scales" in options else S
    assert_same(vae.encode(x, covariates=known).z(s), exact(vae, x, s, known=known))


def test_the_tilted_guide_is_exact_with_a_bias_and_a_prior_off_zero():
    vae, x = linear(latent_prior=dist.Laplace(0.6, 1.7)), torch.randn(4, *IMAGE)
    guide = vae.encode(x).z(S)
    z = guide.sample((6,))
    assert (vae.x_given(z, S).log_prob(x) + vae.z_prior().log_prob(z) - guide.log_prob(z)).std(0).max() < 0.01


def test_the_conditional_guide_does_not_count_imputed_values_as_seen():
    vae = linear()
    x = vae.decode(torch.randn(4, 3), S)
    assert_same(encode(vae, x, SEEN).z(S), exact(vae, x, S, SEEN))
    vae.decoder.weight[:, 0] = 0
    assert_same(encode(vae, x, torch.zeros_like(SEEN)).z(S), PRIOR.expand((4, 3)))


@pytest.mark.parametrize(
    "options",
    [{}, {"encoder": "mean-field"}, {"encoder": "wiener", "network": "orthogonal", "shape": (1, 2, 2), "units": 4}],
    ids=["conditional", "mean-field", "wiener"],
)
def test_the_scale_of_a_hidden_image_has_its_prior(options):
    vae = build(scale_prior=dist.LogNormal(0.7, 0.3), latent_prior=dist.Normal(0.0, 1.0), **options)
    guide = vae.encode(torch.randn(2, *vae.architecture.shape), torch.tensor(False)).s
    assert_same(guide, vae.scale_prior.expand((2,)), 0.01)


@pytest.mark.parametrize("prior", [PRIOR, dist.Laplace(0.6, 1.7)], ids=repr)
def test_a_corrected_guide_does_not_depend_on_the_unit_of_x(prior):
    x, guides = torch.randn(4, *IMAGE), []
    for unit, shift in ((1, 3), (30, 3), (1, 0)):
        vae = linear(latent_prior=prior, sigma=unit * SIGMA, background=0.0)
        set_output(vae.encoder.correction, [shift] * 3 + [0.5] * 3)
        guides.append(vae.encode(unit * x).z(unit * S))
    assert_same(*guides[:2])
    assert (guides[0].mean > guides[2].mean).all()


def test_a_correction_of_the_width_is_bounded_and_leaves_the_centre():
    normal, laplace, x = linear(), linear(latent_prior=dist.Laplace(0.6, 1.7)), torch.randn(4, *IMAGE)
    factors, before = torch.tensor([1 / math.e, 1, math.e]), laplace.encode(x).z(S).base_dist
    for vae in (normal, laplace):
        set_output(vae.encoder.correction, [0, 0, 0, -99, 0, 99])
    truth, after = exact(normal, x, S), laplace.encode(x).z(S).base_dist
    assert_same(normal.encode(x).z(S), dist.Normal(truth.mean, truth.stddev * factors))
    torch.testing.assert_close((after.natural, after.precision), (before.natural * factors, before.precision * factors))


def test_the_correction_is_shown_an_images_pattern_and_its_size_above_the_noise():
    vae, x = linear(background=0.0), S.view(4, 1, 1, 1) * torch.randn(4, *IMAGE)
    shown = inputs_of(vae.encoder.layers)
    vae.encode(x)
    pattern, size = shown[0][:, :-1], shown[0][:, -1:].exp()
    torch.testing.assert_close(pattern * size, x.flatten(1))
    torch.testing.assert_close(size[:, 0], torch.hypot(x.flatten(1).norm(dim=1) / 12**0.5, torch.tensor(SIGMA)))


@pytest.mark.parametrize("feature", range(3))
def test_learned_sparsity_gives_the_posterior_under_a_prior_that_follows_the_first_answer(feature):
    vae, x = linear(), 2 * torch.randn(4, *IMAGE)
    first, usual = exact(vae, x, S), PRIOR.variance
    square = (first.mean - PRIOR.mean).square()
    variance = (square + first.variance, square + usual, usual * (1 - first.variance / usual).exp())[feature]
    second = exact(vae, x, S, prior=dist.Normal(PRIOR.mean, variance.sqrt()))
    vae.encoder.sparsity[0, feature] = 1
    assert_same(vae.encode(x).z(S), dist.Normal(second.mean, first.stddev))
    vae.encoder.sparsity[1, feature] = 1
    assert_same(vae.encode(x).z(S), second)
    vae.encoder.sparsity[:, feature] = -1e4
    assert vae.encode(x).z(S).stddev.min() > 0


@pytest.mark.parametrize("options", [{"covariates": True}, {"shape": ROW}], ids=str)
def test_where_x_has_a_mean_the_network_corrects_the_scale(options):
    vae, known = linear(**options), KNOWN if "covariates" in options else None
    x = torch.randn(4, *vae.architecture.shape)
    before = vae.encode(x, covariates=known).s
    set_output(vae.encoder.s_correction, [0.7, math.sinh(-2)])
    after = vae.encode(x, covariates=known).s
    torch.testing.assert_close((after.loc, after.scale), (before.loc + 0.7, before.scale * math.exp(-2)))


def test_the_head_for_one_scale_starts_at_the_mean_amplitude_of_the_units_in_use():
    head, precision = OneScaleHead(), torch.tensor([1e4, 1.3e4, 1.1e4, 0])
    signal = torch.tensor([[3.0, -8.0, 1.0, 500.0]]) * S[:, None]
    set_output(head[-1], [0, 0])
    assert head(signal * precision, precision)[0][:, 0].exp().detach() == pytest.approx(4 * S, rel=0.03)


def test_the_head_for_one_scale_is_shown_a_sparseness_that_contrast_does_not_change():
    head, precision = OneScaleHead(), torch.linspace(1e4, 9e4, 8)
    shown, dense, sparse = inputs_of(head[0]), precision.sqrt() * 3e3, precision * torch.arange(8) ** 3
    head(torch.stack([dense, 50 * dense, sparse, 50 * sparse]), precision)
    sparseness = shown[0][:, 1:]
    assert sparseness[:2].abs().max() < 0.01
    assert sparseness[2, 1:].diff().min() > 0.1
    assert sparseness[2] == pytest.approx(sparseness[3], abs=0.01)


def test_the_head_for_several_scales_is_shown_how_far_each_response_stands_out_from_the_noise():
    head, precision, in_sds = SeveralScalesHead(3, 2), torch.tensor([0.5, 4, 90]), torch.tensor([[0, -3.0, 7.0]])
    shown = inputs_of(head[0])
    head(in_sds * precision.sqrt(), precision)
    torch.testing.assert_close(shown[0].expm1(), in_sds.square())


@pytest.mark.parametrize("seen", [None, SEEN.float()], ids=["whole", "holes"])
def test_ridge_scores_take_a_step_for_each_unit_and_one_for_orthogonal_filters(seen):
    weights = torch.ones(4, 12) if seen is None else seen
    rows = torch.randn(4, 12) * weights * torch.tensor([[1], [0], [1], [1]])
    for filters, steps in ((FILTERS + 0.5, 3), (FILTERS, 1)):
        truth = torch.linalg.solve((filters.T * weights[:, None]) @ filters + torch.eye(3), rows @ filters)
        torch.testing.assert_close(ridge_scores(rows, filters, seen, steps), truth, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seen", [None, SEEN], ids=["whole", "holes"])
def test_a_tables_guide_is_the_best_mean_field_one_for_correlated_filters(seen):
    holed, standard = (9 * torch.randn(90, 12)).fill_diagonal_(torch.nan), dist.Normal(0.0, 1.0)
    vae, x = linear(ROW, holed, True, filters=(FILTERS + 0.5) / 10, latent_prior=standard), torch.randn(4, 12)
    truth = exact(vae, x, torch.ones(4), seen, KNOWN, prior=standard)
    best = dist.Normal(truth.mean, truth.precision_matrix.diagonal(dim1=1, dim2=2).rsqrt())
    assert_same(vae.encode(x, seen, KNOWN).z(torch.ones(4)), best)


@pytest.mark.parametrize("seen", [None, SEEN], ids=["whole", "holes"])
def test_a_tables_guide_allows_for_the_noise_level_of_each_row(seen):
    vae = linear(ROW, torch.randn(90, 12) * torch.logspace(-1, 1, 12), likelihood="structured", filters=30 * FILTERS)
    noise, mask = vae.likelihood, torch.ones_like(SEEN) if seen is None else seen
    noise.log_sigma.copy_(torch.linspace(-2, -0.5, 12))
    vae.decoder.bias.mul_(10)
    z = torch.randn(4, 3)
    x = vae.decode(z, S) + S[:, None] * noise.sigma * torch.randn(4, 12)

    # Least squares on the filters and the bias leaves the residual that tells the level.
    design = torch.column_stack([vae.decoder.weight, vae.decoder.bias]) * (noise.unit / noise.sigma)[:, None]
    design, rows = (design * mask[..., None]).double(), ((x - noise.offset) / noise.sigma * mask).double()[..., None]
    left = (rows - design @ design.pinverse() @ rows).square().sum((1, 2))
    units_seen = design[..., :3].any(1).sum(1)
    level = ((noise.degrees + left) / (noise.degrees + mask.sum(1) - units_seen)).float()[:, None]
    assert level.max() > 3

    for_scale, shown = inputs_of(vae.encoder.s_head), inputs_of(vae.encoder.layers)
    faint = S / 100  # where the prior and the likelihood both count
    assert_same(vae.encode(x, seen).z(faint), exact(vae, x, faint, seen, sigma=noise.sigma * level.sqrt()), 0.03)
    whole = (vae.decoder.weight * (noise.unit / noise.sigma)[:, None]).square().sum(0)
    scores = (design[..., :3].pinverse() @ rows)[..., 0].float()
    torch.testing.assert_close(for_scale[0], whole * scores / level.sqrt(), rtol=0.01, atol=0.01)
    size, shown_level, share = shown[0][:, -3:].T
    assert shown_level.sinh().exp() == pytest.approx(level[:, 0], rel=0.03)
    assert size.exp() == pytest.approx((rows.square().mean((1, 2)) / level[:, 0] + 1).sqrt(), rel=0.03)
    assert share == pytest.approx(mask.float().mean(1))
    column_sd = torch.hypot(noise.sigma, noise.unit * vae.decoder.weight.norm(dim=1)) * level.sqrt()
    assert shown[0][:, :-3].sinh() == pytest.approx((x - noise.offset) * mask / column_sd, rel=0.03)

    before = vae.encode(x, seen).z(torch.ones(4))
    set_output(vae.encoder.correction, [20] * 3 + [0] * 3)
    in_sds = ((vae.encode(x, seen).z(torch.ones(4)).mean - before.mean) / before.stddev)[design[..., :3].any(1)]
    assert in_sds == pytest.approx(in_sds[0].expand_as(in_sds), rel=0.01)


def mean_field(*arguments, **options):
    """Its network answers 1.5 ± softplus(−1) for z, and 0 ± softplus(−2) for log s."""
    vae = build(*arguments, encoder="mean-field", hidden=(5, 4), **options)
    set_output(vae.encoder.z_head, [1.5] * 3 + [-1] * 3)
    set_output(vae.encoder.s_head, [0, -2])
    return vae


def times_the_prior(power):
    """The network's answer for z, to some power, times the prior."""
    grid = torch.linspace(-12, 12, 4801)[:, None]
    mass = (power * dist.Normal(1.5, softplus(torch.tensor(-1.0))).log_prob(grid) + PRIOR.log_prob(grid)).softmax(0)
    mean = (mass * grid).sum(0)
    return dist.Normal(mean[:, None].expand(-1, 3), (mass * (grid - mean) ** 2).sum(0).sqrt()[:, None])


def test_fading_an_image_scales_s_and_weakens_the_likelihood_of_z():
    x = 0.3 + 0.2 * torch.randn(90, *IMAGE).sign()
    vae = mean_field(x=x, reads_contrast=True, background=0.3, scale_prior=dist.LogNormal(0.7, 0.5))
    factors, shown = torch.cat([S, torch.zeros(1)]), inputs_of(vae.encoder.layers[0])
    vae.encoder.contrast.log_blank_spread.fill_(math.log(0.6))
    encoding = vae.encode(0.3 + factors.view(5, 1, 1, 1) * (x[0] - 0.3))
    assert_same(encoding.z(None), times_the_prior(factors**2))
    assert encoding.s.loc[:4] == pytest.approx(0.7 + S.log(), abs=0.01)
    assert encoding.s.loc[4].isfinite()
    precision = (factors / softplus(torch.tensor(-2.0))) ** 2 + 0.6**-2
    assert encoding.s.scale == pytest.approx(precision.rsqrt(), rel=0.01)
    assert shown[0][:4] == pytest.approx(shown[0][1].expand(4, -1), rel=0.01)
    for output, low, high in ((0.05, 0.04, 0.06), (1000, 1, 10)):
        set_output(vae.encoder.s_head, [output, 0])
        assert low < vae.encode(x[:1]).s.loc - 0.7 < high


def test_the_total_count_scales_s_and_strengthens_the_likelihood_of_z():
    vae = mean_field(ROW, torch.full((90, 12), 500.0), likelihood="poisson", scale_prior=dist.LogNormal(0.7, 0.5))
    encoding = vae.encode((500 * S[:, None]).round().expand(4, 12))
    assert_same(encoding.z(None), times_the_prior(S))
    assert encoding.s.loc == pytest.approx(S.log(), abs=1e-3)


def test_covariates_correct_each_head_of_a_mean_field_guide():
    vae = mean_field(covariates=True, reads_contrast=False)
    set_output(vae.encoder.with_covariates[-1], [1, 2, 3, 0, 0, 2, 4, 1])
    encoding = vae.encode(torch.randn(4, *IMAGE), covariates=KNOWN)
    sds = softplus(torch.tensor([-1.0, -1, 1]))
    assert_same(encoding.z(None), dist.Normal(torch.tensor([2.5, 3.5, 4.5]), sds).expand((4, 3)))
    assert_same(encoding.s, dist.LogNormal(4, sds[0]).expand((4,)))


@pytest.mark.parametrize(("family", "location"), [("lognormal", math.asinh(9)), ("softlaplace", 9)])
def test_a_tempered_scale_grows_in_proportion_to_the_networks_output(family, location):
    settings = mean_field(reads_contrast=False, scale_guide=family).architecture
    vae = ea.EAVAE(settings.model_copy(update={"tempers_scale": True}))
    set_output(vae.encoder.s_head, [9, 0])
    assert vae.encode(torch.randn(1, *IMAGE)).s.loc.item() == pytest.approx(location)


def test_a_mean_field_guide_does_not_depend_on_the_unit_of_vectors():
    x = torch.randn(90, 12)
    first, second = (build(ROW, each, encoder="mean-field").encode(each[:4]) for each in (x, 1000 * (x + 5)))
    assert_same(first.z(None), second.z(None))


def test_a_branch_for_the_scale_hangs_on_the_first_layer_alone():
    vae, x = build(encoder="mean-field", hidden=(5, 5), scale_branch=True), torch.randn(4, *IMAGE)
    before = vae.encode(x)
    set_output(vae.encoder.layers[1][0], 3.0)
    after = vae.encode(x)
    assert after.s.loc.equal(before.s.loc)
    assert not after.z(None).mean.allclose(before.z(None).mean)


def test_a_users_encoder_is_shown_values_and_covariates_as_they_are():
    class Features(nn.Module):
        def forward(self, x, covariates):
            return torch.cat([x, covariates], 1)

    vae, x = build(ROW, 50 + 20 * torch.randn(90, 12), True, encoder=Features()), torch.randn(4, 12)
    shown = inputs_of(vae.encoder.z_head)
    vae.encode(x, covariates=KNOWN)
    assert shown[0].equal(torch.cat([x, KNOWN], 1))


def test_convolutions_see_an_odd_image_padded_where_the_decoder_crops():
    vae, x = build((1, 5, 7), network="conv", hidden=(2, 3), reads_contrast=False), torch.randn(2, 1, 5, 7)
    shown = inputs_of(vae.encoder.layers[0])
    vae.encode(x)
    assert shown[0].shape == (2, 1, 8, 8)
    assert shown[0][..., :5, :7].equal(x)


def test_the_cosines_are_scipys_from_the_coarsest_to_the_finest():
    patch, (vertical, horizontal) = torch.randn(5, 5).double(), frequencies(5).T
    assert patch.flatten() @ cosine_basis(5) == pytest.approx(scipy.fft.dctn(patch, norm="ortho")[vertical, horizontal])
    assert (vertical + horizontal).diff().min() == 0


def wiener(prior):
    vae = build((1, 3, 3), units=9, network="orthogonal", encoder="wiener", latent_prior=prior, background=0.0)
    vae.decoder.rotation.normal_(0, 10)
    vae.decoder.log_amplitude.normal_(0, 0.5)
    return vae


@pytest.mark.parametrize("seen", [None, SEEN[:, :9]], ids=["whole", "holes"])
def test_the_wiener_guide_is_exact_for_any_noise_and_any_variance_of_the_prior(seen):
    prior, x = dist.Normal(0.0, 1.7), torch.randn(4, 1, 3, 3)
    vae = wiener(prior)
    guide = vae.encode(x, None if seen is None else seen.view_as(x)).z(S)
    assert_same(guide, exact(vae, x, S, seen, prior=prior))
    assert guide.expand((2, 4)).variance[1].equal(guide.variance)


def test_the_wiener_head_is_shown_the_power_to_expect_of_the_whole_image():
    vae, x, seen = wiener(dist.Normal(0.0, 1.7)), torch.randn(1, 1, 3, 3), SEEN[1, :9]
    head, basis = vae.encoder.s_head, vae.decoder.basis() / SIGMA
    head.direct.weight.zero_()
    set_output(head.layers[-1], [math.log(2.5), 0])
    shown = inputs_of(head)
    vae.encode(x)
    torch.testing.assert_close(shown[-1], (x.flatten(1) @ basis).square())

    vae.encode(x, seen.view_as(x))
    whole = (2.5 * 1.7) ** 2 * vae.decoder.weight @ vae.decoder.weight.T + SIGMA**2 * torch.eye(9)
    slopes = whole[:, seen] @ whole[seen][:, seen].inverse()
    mean, covariance = slopes @ x.flatten()[seen], whole - slopes @ whole[seen]
    assert shown[-1][0] == pytest.approx((mean @ basis).square() + (basis.T @ covariance @ basis).diag(), rel=0.02)

    head.direct.weight.fill_(0.1)
    head.centre.fill_(2)
    assert head(torch.full((1, 9), math.expm1(5)))[0].item() == pytest.approx(math.log(2.5) + 0.9 * 3)
