"""The conditional encoder for linear decoders: z is inferred given the sampled s.

An image pins down the product s · z. Given s, a unit with a Normal prior and a filter orthogonal to the
others has the Wiener posterior. This encoder starts from that form and learns the departures from it.
"""

import torch
from torch import Tensor, nn

from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.encoders import Encoding, dense_layers, positive
from pyro_eavae.models.likelihoods import Likelihood

SUMMARIES, SUMMARY_UNITS = 4, 32


class ConditionalEncoder(nn.Module):
    def __init__(
        self, decoder: LinearDecoder, likelihood: Likelihood, hidden: tuple[int, ...], scaled: bool, variance: float
    ) -> None:
        super().__init__()
        self.reads = (decoder, likelihood)  # in a tuple, so that their weights are not registered twice
        self.variance = variance
        self.layers = dense_layers((decoder.out_features + 1, *hidden))
        self.correction = nn.Linear(hidden[-1], 2 * decoder.in_features)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)
        self.sparsity = nn.Parameter(torch.zeros(2, 3))
        self.s_head = (
            nn.Sequential(dense_layers((SUMMARIES, SUMMARY_UNITS, SUMMARY_UNITS)), nn.Linear(SUMMARY_UNITS, 2))
            if scaled
            else None
        )

    def forward(self, x: Tensor) -> Encoding:
        decoder, likelihood = self.reads
        pixels, sigma = likelihood.linearised(x.flatten(1))
        filters = decoder.weight
        evidence = filters.square().sum(0) / sigma**2  # the precision that an image gives a unit at s = 1
        offset = (decoder.bias[:, None] * filters).sum(0) / sigma**2
        response = (pixels @ filters).to(x.dtype) / sigma**2

        gain = (pixels.square().mean(-1, keepdim=True) + sigma**2).sqrt()
        features = self.layers(torch.cat([pixels / gain, gain.log()], -1))
        shift, stretch = self.correction(features).to(x.dtype).chunk(2, -1)
        corrected, stretch = response + shift * evidence * gain / 10, stretch.tanh().exp()

        def z_given(s: Tensor | None) -> tuple[Tensor, Tensor]:
            s = x.new_ones(1) if s is None else s[..., None]
            mean, sd = self._shrink(s * (corrected - s * offset), s**2 * evidence)
            return mean, sd * stretch

        return Encoding(self._scale(response, evidence), z_given)

    def _shrink(self, drive: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The Wiener mean and sd, under a prior that widens for a unit that stands out, as a sparse prior does."""
        wiener_variance = 1 / (1 + self.variance * precision)
        wiener_power = (drive * wiener_variance).square() * self.variance
        # All three are 0 where the image says nothing, which leaves the prior.
        cues = (wiener_power + wiener_variance).log(), wiener_power.log1p(), 1 - wiener_variance
        for_mean, for_sd = (
            torch.exp(-sum(weight * cue for weight, cue in zip(weights, cues)).clamp(-20, 20)) / self.variance
            for weights in self.sparsity
        )
        return drive / (for_mean + precision), (for_sd + precision).rsqrt()

    def _scale(self, response: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor] | None:
        """Read s from how large, and how sparse, the responses are in units of their noise."""
        if self.s_head is None:
            return None
        power, share = response.square() / (evidence + 1e-8), evidence / (evidence.sum() + 1e-8)
        root = (power + 1).sqrt()
        averages = [(share * statistic).sum(-1) for statistic in (power + 1, root, root.log(), 1 / root)]
        summaries = torch.stack([averages[0].log() / 2, averages[1].log(), averages[2], -averages[3].log()], -1)
        # Their differences carry the sparseness and are small, so they are magnified.
        summaries = torch.cat([summaries[:, 1:2], 10 * summaries.diff(dim=-1)], -1)
        with torch.autocast(response.device.type, enabled=False):  # the posterior of s can be narrower than a bf16 step
            location, raw_spread = self.s_head(summaries).unbind(-1)
        return summaries[:, 0] + location - 1, positive(raw_spread - 1)
