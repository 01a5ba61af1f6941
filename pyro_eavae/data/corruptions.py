"""Ways to spoil images (N, C, H, W). Each is repeatable."""

import scipy.ndimage
import torch
from torch import Tensor


def blur(x: Tensor, sd: float) -> Tensor:
    """Gaussian blur of `sd` pixels. SciPy reflects as far as needed, where torchvision refuses a wide kernel."""
    return torch.from_numpy(scipy.ndimage.gaussian_filter(x.numpy(), sd, axes=(-2, -1)))


def add_noise(x: Tensor, sd: float, *, keep_noise: bool = True, rescale: bool = True) -> Tensor:
    """Pixel noise of `sd`, with the result rescaled to each image's own range. Either step can be left out."""
    noisy = x + sd * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    (low, span), (noisy_low, noisy_span) = _range(x), _range(noisy)
    kept = noisy if keep_noise else x
    return low + span * (kept - noisy_low) / noisy_span.clamp(min=1e-12) if rescale else kept


def shuffle_pixels(x: Tensor) -> Tensor:
    """Permute each pixel position across images, on its own. No pixel moves within an image."""
    generator = torch.Generator().manual_seed(0)
    shuffled = x.flatten(2).clone()
    for position in shuffled.unbind(2):
        position.copy_(position[torch.randperm(len(x), generator=generator)])
    return shuffled.reshape(x.shape)


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    low = x.amin((1, 2, 3), keepdim=True)
    return low, x.amax((1, 2, 3), keepdim=True) - low
