"""Finding and loading a Hugging Face model, from safetensors alone and without its remote code."""

import json
import math
from pathlib import Path
from typing import Literal

import huggingface_hub
import psutil
import torch
import transformers

from jaxanalog._src.base.arrays import PyTree

Task = Literal["text classification", "language modelling", "image classification"]
_CLASSES: dict[Task, PyTree] = {
    "text classification": transformers.AutoModelForSequenceClassification,
    "language modelling": transformers.AutoModelForCausalLM,
    "image classification": transformers.AutoModelForImageClassification,
}
_ENDINGS: dict[str, Task] = {
    "ForSequenceClassification": "text classification",
    "ForCausalLM": "language modelling",
    "LMHeadModel": "language modelling",
    "ForImageClassification": "image classification",
}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_BYTES_OF_A_PARAMETER, _BYTES_ON_TILES, _BYTES_OF_LIBRARIES = 8, 36, 2**30
"""A parameter is in PyTorch and in JAX. One on tiles has its devices at up to three times too."""


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Source:
    """A model in a folder or on the hub. Making one reads only its config.

    Attributes:
        name: The folder, or the name on the hub.
        config: The model's config.
        task: What the model does.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        if Path(name).is_file():
            raise ValueError(f"MODEL is the file {name}; name the folder that has its config.json")
        if (path := self._file("config.json")) is None:
            raise ValueError(f"{name} has no config.json; name a folder from save_pretrained")
        stored = _json(path)
        if "quantization_config" in stored:
            raise ValueError(f"{name} is quantised, and tiles hold floats; use the original model")
        if stored.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"{name} has the model_type {stored.get('model_type')!r}, which transformers lacks,"
                " and a model's own code is never run; load it yourself, and use ja.torch.to_jax"
            )
        self.config: PyTree = self.load(transformers.AutoConfig, "config")
        kinds = self.config.architectures or ["model without architectures in its config"]
        task = next((task for end, task in _ENDINGS.items() if kinds[0].endswith(end)), None)
        is_multiple = self.config.problem_type in ("regression", "multi_label_classification")
        if (
            task is None
            or is_multiple
            or (task != "language modelling" and self.config.num_labels < 2)
        ):
            raise ValueError(
                f"{name} is a {kinds[0]}{' that gives scores' * bool(task)}; use a model for"
                f" {', or '.join(_CLASSES)}, or write the metric yourself with ja.torch.to_jax"
            )
        self.task: Task = task

    def _file(self, name: str) -> Path | None:
        """Return one of the model's files, or None if it has no such file."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except Exception as error:  # The hub's client has errors of many kinds.
            if name != "config.json" and isinstance(
                error, huggingface_hub.errors.EntryNotFoundError
            ):
                return None
            raise ValueError(
                f"{self.name} is no folder, and Hugging Face gave no {name} for it"
                f" ({_first_line(error)}); check the name and the connection"
            ) from None

    def load(self, kind: PyTree, what: str, **options: object) -> PyTree:
        """Return `kind.from_pretrained` for this model. `what` is its name in a message."""
        try:
            return kind.from_pretrained(self.name, trust_remote_code=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # Its parsers, too, have errors of many kinds.
            raise ValueError(
                f"the {what} of {self.name} cannot be loaded ({_first_line(error)}); download the"
                " model again, or save it with save_pretrained"
            ) from error

    def check_room(self, bytes_of_a_batch: int) -> None:
        """Refuse a model that would not fit in the free memory, before any weight is read."""
        with torch.device("meta"):
            module = _CLASSES[self.task].from_config(self.config, trust_remote_code=False)
        tables = {id(m.weight) for m in module.modules() if isinstance(m, torch.nn.Embedding)}
        tables -= {id(m.weight) for m in module.modules() if isinstance(m, torch.nn.Linear)}
        sizes = [(p.numel(), p.ndim > 1 and id(p) not in tables) for p in module.parameters()]
        weights = sum(n * (_BYTES_OF_A_PARAMETER + _BYTES_ON_TILES * tiled) for n, tiled in sizes)
        needed, free = weights + bytes_of_a_batch + _BYTES_OF_LIBRARIES, _free_bytes()
        if needed > free:
            raise ValueError(
                f"{self.name} needs about {needed / 2**30:.1f} GiB, {weights / 2**30:.1f} of them"
                f" for its {sum(n for n, _ in sizes):,} parameters and their devices, and"
                f" {free / 2**30:.1f} GiB are free; use a smaller model or --batch-size, or a"
                " larger machine"
            )

    def module(self) -> torch.nn.Module:
        """Return the model in single precision. Refuse one whose files lack some of its weights."""
        if self._file(_WEIGHTS) is None:
            if (index := self._file(_INDEX)) is None:
                raise ValueError(
                    f"{self.name} has no {_WEIGHTS}, and pickles are never read; if you trust it,"
                    " load it in transformers and save it with save_pretrained"
                )
            for shard in sorted(set(_json(index).get("weight_map", {}).values())):
                if not shard.endswith(".safetensors") or self._file(shard) is None:
                    raise ValueError(
                        f"{self.name} lacks its shard {shard} as safetensors; download all of them"
                    )
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        module, report = self.load(_CLASSES[self.task], "weights", **options)
        if missing := sorted(report["missing_keys"]):
            listed = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
            raise ValueError(
                f"{self.name} has no weights for {listed}, which would be random; use a model that"
                f" was trained for {self.task}"
            )
        loaded: torch.nn.Module = module
        return loaded


def _json(path: Path) -> dict[str, PyTree]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is no table in JSON ({error}); download the model again"
        ) from None


def _free_bytes() -> float:
    """Return the memory that is free on this machine, within any container's limit."""
    path = Path("/sys/fs/cgroup/memory.max")
    limit = path.read_text().strip() if path.is_file() else ""
    return float(
        min(psutil.virtual_memory().available, int(limit) if limit.isdecimal() else math.inf)
    )
