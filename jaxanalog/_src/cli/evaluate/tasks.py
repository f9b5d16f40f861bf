"""The three tasks: how examples become batches of a few shapes, and how logits are scored."""

import abc
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from jax import Array
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from jaxanalog._src.cli.evaluate import example_files
from jaxanalog._src.cli.evaluate.example_files import Example, Labels
from jaxanalog._src.cli.evaluate.hub_models import Source

E = TypeVar("E")
_USUAL_LENGTH, _TOKENS_OF_A_BATCH, _IMAGES_OF_A_BATCH = 512, 1024, 8
_UNSCORED = -1


class Batch(NamedTuple):
    """A model's keywords, and the right class of each of its predictions, or -1 for padding."""

    inputs: dict[str, np.ndarray]
    targets: np.ndarray


class Options(NamedTuple):
    """The command's options that concern the data. Each is None unless it was given."""

    batch_size: int | None
    length: int | None
    text_column: Sequence[str] | None
    label_column: str | None

    def refuse(self, task: str, *names: str) -> None:
        """Refuse any of these options, since the task has no use for them."""
        for name in (name for name in names if getattr(self, name) is not None):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {task}; leave it out")


class Task(abc.ABC, Generic[E]):
    """A kind of model with its kind of data, whose examples have the type `E`.

    Attributes:
        metric: The name of the result.
        unit: What the examples are called.
        notes: What the report must say about how the data were read.
    """

    metric, unit = "accuracy", "examples"

    def __init__(self, source: Source, options: Options) -> None:
        self._config, self._options = source.config, options
        self.notes: list[str] = []

    @abc.abstractmethod
    def read(self, path: Path) -> list[E]:
        """Return the examples of a file or a folder."""

    @abc.abstractmethod
    def batches(self, examples: Sequence[E], is_one_shape: bool = False) -> Iterator[Batch]:
        """Yield the examples in batches of a few shapes, each of which is compiled."""

    def check(self, module: torch.nn.Module, examples: Sequence[E]) -> None:
        """Refuse a model on which the batches would give a wrong result. By default none is."""
        return None

    @property
    def bytes_of_a_batch(self) -> int:
        """About the most memory that one batch takes."""
        return 2**26 * (self._options.batch_size or _IMAGES_OF_A_BATCH)

    def total(self, logits: Array, targets: np.ndarray) -> float:
        """Return a batch's sum of the quantity whose mean gives the metric."""
        scores = np.asarray(logits)
        right = scores.argmax(-1) == targets
        return float(right.sum()) if np.isfinite(scores).all() else math.nan

    def result(self, mean: float) -> float:
        """Return the metric, from the mean of that quantity."""
        return mean


def _filled(examples: Sequence[E], size: int) -> Iterator[tuple[list[E], int]]:
    """Yield batches of one size, with the number of real examples in each. The others repeat."""
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        yield [part[i % len(part)] for i in range(size)], len(part)


def _is_same(logits: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(logits - expected).max() <= 1e-3 * np.abs(expected).max())


def _targets(labels: Sequence[object], real: int) -> np.ndarray:
    targets = np.array(labels, np.int32)
    targets[real:] = _UNSCORED
    return targets


class _TextTask(Task[E]):
    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self._tokenizer = source.load(transformers.AutoTokenizer, "tokenizer")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise ValueError(f"{source.name} has no tokenizer; save that into its folder too")
        positions = getattr(self._config, "max_position_embeddings", None) or 0
        most = min(positions if positions > 0 else math.inf, self._tokenizer.model_max_length)
        if options.length and options.length > most:
            raise ValueError(
                f"--length is {options.length}, and the model takes {most} tokens; use fewer"
            )
        self._length = int(options.length or min(most, _USUAL_LENGTH))

    def _logits(self, module: torch.nn.Module, inputs: Mapping[str, ArrayLike]) -> np.ndarray:
        """Return PyTorch's logits for one example."""
        tensors = {name: torch.tensor(np.asarray(a, np.int64))[None] for name, a in inputs.items()}
        try:
            with torch.no_grad():
                return np.asarray(module(**tensors).logits[0])
        except (IndexError, RuntimeError) as error:
            raise ValueError(
                f"the model fails on a text of {tensors['input_ids'].numel()} tokens ({error}); use"
                " a smaller --length"
            ) from None

    def _check_tokens(self, largest: int) -> None:
        if largest >= self._config.vocab_size:
            raise ValueError(
                f"the tokenizer gives the token {largest}, and the model has only"
                f" {self._config.vocab_size}; save the model's own tokenizer into its folder"
            )

    def _size(self, length: int, examples: int) -> int:
        """Return the size of the batches of examples with so many tokens."""
        return min(self._options.batch_size or max(_TOKENS_OF_A_BATCH // length, 1), examples)

    @property
    def bytes_of_a_batch(self) -> int:
        tokens = (self._options.batch_size or 0) * self._length or _TOKENS_OF_A_BATCH
        outputs = self._config.vocab_size if self.metric == "perplexity" else 0
        return 24 * tokens * max(outputs, 8 * self._config.hidden_size)


class Encoded(NamedTuple):
    """A text as the tokenizer gives it, with the number of its class."""

    inputs: dict[str, list[int]]
    label: int

    @property
    def length(self) -> int:
        """The number of tokens."""
        return len(self.inputs["input_ids"])


class TextClassification(_TextTask[Encoded]):
    """The share of texts whose likeliest class is the right one."""

    def read(self, path: Path) -> list[Encoded]:
        columns = self._options.text_column, self._options.label_column
        examples = example_files.labelled_texts(path, Labels(self._config.id2label), *columns)
        texts = map(list, zip(*(example.content for example in examples), strict=True))  # type: ignore[arg-type]
        encoded = self._tokenizer(*texts, truncation=True, max_length=self._length)
        found = [
            Encoded({name: values[i] for name, values in encoded.items()}, example.label)
            for i, example in enumerate(examples)
        ]
        if long := sum(example.length == self._length for example in found):
            self.notes.append(
                f"{long:,} texts of {path} reach {self._length} tokens, and end there."
            )
        if self._config.pad_token_id is None:
            raise ValueError("the model's config has no pad_token_id, which batches need; set it")
        return found

    def batches(self, examples: Sequence[Encoded], is_one_shape: bool = False) -> Iterator[Batch]:
        longest = max(example.length for example in examples)
        by_length: dict[int, list[Encoded]] = {}
        for example in examples:
            length = self._padded_length(longest if is_one_shape else example.length)
            by_length.setdefault(length, []).append(example)
        for length, group in sorted(by_length.items()):
            for part, real in _filled(group, self._size(length, len(group))):
                inputs = {name: self._padded(name, part, length) for name in part[0].inputs}
                yield Batch(inputs, _targets([example.label for example in part], real))

    def check(self, module: torch.nn.Module, examples: Sequence[Encoded]) -> None:
        self._check_tokens(max(max(example.inputs["input_ids"]) for example in examples))
        short, long = (pick(examples, key=lambda example: example.length) for pick in (min, max))
        length = self._padded_length(long.length)
        padded = {name: self._padded(name, [short], length)[0] for name in short.inputs}
        self._logits(module, long.inputs)
        if not _is_same(self._logits(module, padded), self._logits(module, short.inputs)):
            raise ValueError(
                "padding at the end of a text changes this model's result; write the metric"
                " yourself with ja.torch.to_jax"
            )

    def _padded_length(self, length: int) -> int:
        return min(max(16, 1 << (length - 1).bit_length()), self._length)

    def _padded(self, name: str, examples: list[Encoded], length: int) -> np.ndarray:
        padding = self._config.pad_token_id if name == "input_ids" else 0
        rows = [one.inputs[name] + [padding] * (length - one.length) for one in examples]
        return np.array(rows, np.int32)


@jax.jit
def _surprise(logits: Array, targets: np.ndarray) -> Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return jnp.sum(each, where=targets != _UNSCORED)


class LanguageModelling(_TextTask[np.ndarray]):
    """The perplexity over passages of one length, each of which starts without any context."""

    metric, unit = "perplexity", "passages"

    def __init__(self, source: Source, options: Options) -> None:
        options.refuse(source.task, "text_column", "label_column")
        super().__init__(source, options)
        self.notes.append(f"A passage has up to {self._length} tokens.")

    def read(self, path: Path) -> list[np.ndarray]:
        text = example_files.read_text(path)
        tokens = np.array(self._tokenizer(text, verbose=False)["input_ids"], np.int32)
        if len(tokens) < 2:
            raise ValueError(f"{path} has one token, and so nothing to predict; use a longer text")
        # Each passage ends with the token that starts the next, which it predicts.
        return [tokens[i : i + self._length + 1] for i in range(0, len(tokens) - 1, self._length)]

    def batches(
        self, examples: Sequence[np.ndarray], is_one_shape: bool = False
    ) -> Iterator[Batch]:
        length = max(map(len, examples)) - 1
        for part, real in _filled(examples, self._size(length, len(examples))):
            inputs = np.stack([np.resize(tokens[:-1], length) for tokens in part])
            ends = [
                np.pad(t[1:], (0, length + 1 - len(t)), constant_values=_UNSCORED) for t in part
            ]
            yield Batch({"input_ids": inputs}, _targets(ends, real))

    def check(self, module: torch.nn.Module, examples: Sequence[np.ndarray]) -> None:
        self._check_tokens(max(map(np.max, examples)))
        tokens = max(examples, key=len)[:-1]
        first, whole = (self._logits(module, {"input_ids": a}) for a in (tokens[:1], tokens))
        if not _is_same(whole[0], first[0]):
            raise ValueError(
                "the model sees the tokens that it is to predict, so it has no perplexity; use a"
                " causal language model"
            )

    def total(self, logits: Array, targets: np.ndarray) -> float:
        return float(_surprise(logits, targets))

    def result(self, mean: float) -> float:
        return float(np.exp(mean))


class ImageClassification(Task[Example]):
    """The share of images whose likeliest class is the right one."""

    unit = "images"

    def __init__(self, source: Source, options: Options) -> None:
        options.refuse(source.task, "length", "text_column", "label_column")
        super().__init__(source, options)
        self._processor = source.load(transformers.AutoImageProcessor, "image processor")

    def read(self, path: Path) -> list[Example]:
        examples = example_files.labelled_images(path, Labels(self._config.id2label))
        for example in examples:  # A bad file is found now, and not in the middle of the work.
            _image(example, is_for_check=True)
        return examples

    def batches(self, examples: Sequence[Example], is_one_shape: bool = False) -> Iterator[Batch]:
        size = min(self._options.batch_size or _IMAGES_OF_A_BATCH, len(examples))
        for part, real in _filled(examples, size):
            pixels = self._processor(list(map(_image, part)), return_tensors="pt")["pixel_values"]
            yield Batch(
                {"pixel_values": pixels.numpy()}, _targets([one.label for one in part], real)
            )


def _image(example: Example, is_for_check: bool = False) -> Image.Image:
    """Return an example's image upright and in RGB. For a check, a small version is enough."""
    assert isinstance(example.content, Path)
    try:
        with Image.open(example.content) as image:
            if is_for_check:
                image.draft("RGB", (1, 1))
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # `convert` would clip it at 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{example.content} cannot be read as an image ({error}); remove it"
        ) from None


TASKS: dict[str, type[TextClassification | LanguageModelling | ImageClassification]] = {
    "text classification": TextClassification,
    "language modelling": LanguageModelling,
    "image classification": ImageClassification,
}
