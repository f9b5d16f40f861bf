"""A pretrained ResNet-18 on PCM chips.

    python examples/resnet18.py [PHOTO ...] [--model FOLDER]

The network is that of He et al., CVPR 2016, with timm's names for its layers.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pretrained import file_of

import jaxanalog as ja

MODEL = "timm/resnet18.a1_in1k"


def conv(n_in: int, n_out: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(n_in, n_out, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, n_in: int, n_out: int, rngs: nnx.Rngs) -> None:
        stride = n_out // n_in
        self.conv1, self.conv2 = conv(n_in, n_out, 3, stride, rngs), conv(n_out, n_out, 3, 1, rngs)
        self.bn1, self.bn2 = nnx.BatchNorm(n_out, rngs=rngs), nnx.BatchNorm(n_out, rngs=rngs)
        shortcut = [conv(n_in, n_out, 1, stride, rngs), nnx.BatchNorm(n_out, rngs=rngs)]
        self.downsample = nnx.Sequential(*shortcut) if stride > 1 else None

    def __call__(self, x: Array) -> Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.Sequential(Block(max(n // 2, 64), n, rngs), Block(n, n, rngs))
            for n in (64, 128, 256, 512)
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        """Return the logits of `[n, height, width, 3]`."""
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((1, 2)))


def load(source: str = MODEL) -> ResNet18:
    """Return the trained network, in evaluation mode."""
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    layout = ja.TorchLayout(flatten={})  # The image is averaged, not flattened.
    model = ja.nnx.from_torch(model, file_of(source, "model.safetensors"), layout)
    model.eval()
    return model


def photo(path: str) -> np.ndarray:
    """Return the middle of a photo, scaled as in the network's training."""
    from PIL import Image, ImageOps

    image = ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))
    return (np.float32(image) / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32(
        [0.229, 0.224, 0.225]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="*", help="to calibrate on and classify")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    options = parser.parse_args()
    digital, key = load(options.model), jax.random.key(0)

    start = time.perf_counter()
    model = ja.nnx.convert(digital, ja.presets.inference_tile, rngs=nnx.Rngs(0))
    converted = time.perf_counter()
    chip = jax.block_until_ready(ja.nnx.program(model, ja.presets.pcm_memory, key=key))
    programmed = time.perf_counter()
    print(ja.summary(chip, jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)))
    print(f"Converted in {converted - start:.1f} s, programmed in {programmed - converted:.1f} s.")

    if options.photos:
        images = np.stack([photo(path) for path in options.photos])
        chip = ja.nnx.drift(ja.inference.calibrate(chip, images), seconds=86_400, key=key)
        classify = nnx.jit(lambda model: model(images).argmax(-1))
        for path, *labels in zip(options.photos, classify(digital), classify(chip), strict=True):
            print("{}: class {} digitally, {} after a day on the chip".format(path, *labels))


if __name__ == "__main__":
    main()
