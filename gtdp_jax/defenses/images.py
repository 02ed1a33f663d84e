"""Defences that change the training images, once or in each batch."""

import io

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from gtdp_jax.data_pipelines import photos
from gtdp_jax.defenses.defense import Defense, check_range


def jpeg(quality: float = 10) -> Defense:
    """Saves each image as a JPEG, and reads it back."""
    check_range("the quality", quality, 1, 100)

    def through_file(image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        photos.picture(image).save(file, "JPEG", quality=round(quality))
        return np.asarray(Image.open(file)).reshape(image.shape)

    return Defense(transform=lambda images: np.stack(list(map(through_file, images))))


def bit_depth(bits: float = 2) -> Defense:
    """Keeps the top bits of each value: with 2, the levels 0, 64, 128 and 192."""
    if bits not in range(1, 9):
        raise ValueError(f"the bits must be a whole number from 1 to 8, not {bits:g}")
    return Defense(transform=lambda images: images & np.uint8(256 - (256 >> int(bits))))


def gaussian(sigma: float = 1.0) -> Defense:
    """A 3x3 blur, reflected at the edges. The paper's sigma, 0.1, changes no pixel."""
    check_range("sigma", sigma, 1e-6, 1e6)

    def blur(image: np.ndarray) -> np.ndarray:
        from scipy import ndimage

        smooth = ndimage.gaussian_filter(
            image, sigma, output=float, mode="mirror", radius=1, axes=(0, 1)
        )
        return np.round(smooth).astype(np.uint8)

    return Defense(transform=lambda images: np.stack(list(map(blur, images))))


def mixup(alpha: float = 1.0) -> Defense:
    """Blends each image and label with another, by Beta(alpha, alpha) (Zhang et al., 2018)."""
    check_range("alpha", alpha, 1e-3, 1e3)

    def mix(key: jax.Array, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        share = jax.random.beta(key, alpha, alpha)
        # Batches are shuffled, so the neighbour is a random partner.
        images, labels = (share * x + (1 - share) * jnp.roll(x, 1, 0) for x in (images, labels))
        return images, labels

    return Defense(mix=mix)


def cutout(side: float = 0.5) -> Defense:
    """Hides a patch of each image under the batch's mean colour (DeVries and Taylor, 2017).

    Args:
        side: as a fraction of the image's. The patch may overhang the edges.
    """
    check_range("the side", side, 0, 1)

    def mix(key: jax.Array, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        def band(centres: jax.Array, length: int) -> jax.Array:
            return jnp.abs((jnp.arange(length)[None] + 0.5) / length - centres[:, None]) < side / 2

        rows, columns = map(band, jax.random.uniform(key, (2, len(images))), images.shape[1:3])
        hidden = rows[:, :, None, None] & columns[:, None, :, None]
        return jnp.where(hidden, images.mean((0, 1, 2), keepdims=True), images), labels

    return Defense(mix=mix)
