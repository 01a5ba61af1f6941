"""The conditional encoder for linear decoders: z is inferred given the sampled s.

An image pins down the product s · z. Given s, a unit with a Normal prior and a filter orthogonal to the
others has the Wiener posterior. This encoder starts from that form and learns the departures from it.
"""

import torch
from torch import Tensor, nn

from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.encoders import Encoding, dense_layers, positive
from pyro_eavae.models.likelihoods import Likelihood

SUMMARIES = 5


class ConditionalEncoder(nn.Module):
    def __init__(
        self,
        decoder: LinearDecoder,
        likelihood: Likelihood,
        hidden: tuple[int, ...],
        scaled: bool,
        centre: float,
        variance: float,
    ) -> None:
        super().__init__()
        self.reads = (decoder, likelihood)  # in a tuple, so that their weights are not registered twice
        self.centre, self.variance = centre, variance  # of the latent prior
        self.layers = dense_layers((decoder.out_features + 1, *hidden))
        self.correction = nn.Linear(hidden[-1], 2 * decoder.in_features)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)
        self.sparsity = nn.Parameter(torch.zeros(2, 3))  # the weights of three cues, for the mean and for the sd
        self.s_head = (
            nn.Sequential(nn.Linear(SUMMARIES, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
            if scaled
            else None
        )

    def forward(self, x: Tensor) -> Encoding:
        decoder, likelihood = self.reads
        pixels, sigma = likelihood.linearised(x.flatten(1))
        filters = decoder.weight
        evidence = filters.square().sum(0) / sigma**2  # the precision that an image gives a unit at s = 1
        baseline = decoder.bias + self.centre * filters.sum(1) if self.centre else decoder.bias
        offset = (baseline[:, None] * filters).sum(0) / sigma**2
        response = (pixels @ filters).to(x.dtype) / sigma**2

        gain = (pixels.square().mean(-1, keepdim=True) + sigma**2).sqrt()
        features = self.layers(torch.cat([pixels / gain, gain.log()], -1))
        shift, stretch = self.correction(features).to(x.dtype).chunk(2, -1)
        # The factors of 10 here and 4 below only set how fast each part learns.
        corrected, stretch = response + shift * evidence * gain / 10, stretch.tanh().exp()

        def z_given(s: Tensor | None) -> tuple[Tensor, Tensor]:
            s = x.new_ones(1) if s is None else s[..., None]
            mean, sd = self._shrink(s * (corrected - s * offset), s**2 * evidence)
            return self.centre + mean, sd * stretch

        return Encoding(self._scale(response, evidence), z_given)

    def _shrink(self, drive: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The Wiener mean and sd, under a prior that widens for a unit that stands out, as a sparse prior does."""
        wiener_variance = 1 / (1 + self.variance * precision)
        wiener_power = (drive * wiener_variance).square() * self.variance
        # All three are 0 where the image says nothing, which leaves the prior.
        cues = (wiener_power + wiener_variance).log(), wiener_power.log1p(), 1 - wiener_variance
        for_mean, for_sd = (
            torch.exp(-(a * cues[0] + b * cues[1] + c * cues[2]).clamp(-20, 20)) / self.variance
            for a, b, c in self.sparsity
        )
        return drive / (for_mean + precision), (for_sd + precision).rsqrt()

    def _scale(self, response: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor] | None:
        """Read s from how large, and how sparse, the responses are in units of their noise."""
        if self.s_head is None:
            return None
        evidence = evidence + 1e-6
        power = response.square() / evidence  # in units of the noise
        # A clear image tells s by the mean amplitude of the units in use, and a faint one by their weighted power.
        in_use = evidence / (evidence + 0.1 * evidence.mean())
        amplitude, weight = in_use * evidence.rsqrt() / in_use.sum(), evidence / evidence.sum()
        soft, softer = (power + 0.5).sqrt(), (power + 6).sqrt()
        totals = [amplitude * soft, amplitude * softer, weight * softer, weight * power, weight * power * softer]
        level, *others = ((total.sum(-1) + 0.01).log() for total in totals)
        clarity = level - amplitude.sum().log()
        # The other averages differ little from the first, and those differences carry the sparseness.
        shape = [others[0] - level, others[1] - clarity, others[2] / 2 - clarity, others[3] / 3 - clarity]
        summaries = torch.stack([level, *(value.clamp(-3, 3) for value in shape)], -1)
        with torch.autocast(response.device.type, enabled=False):  # the posterior of s can be narrower than a bf16 step
            location, raw_spread = self.s_head(4 * summaries).unbind(-1)
        return level + location / 4, positive(raw_spread - 1)
