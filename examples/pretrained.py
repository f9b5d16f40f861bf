"""Finding the files of a pretrained model."""

from pathlib import Path


def file_of(source: str, name: str) -> Path:
    """Return one of a model's files: in a folder, or else from that repository on Hugging Face."""
    if Path(source).is_dir():
        if not (Path(source) / name).is_file():
            raise SystemExit(f"{source} has no {name}; download it into that folder")
        return Path(source) / name
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        reason = str(error).splitlines()[0]
        raise SystemExit(f"{source} is no folder, and Hugging Face says: {reason}") from None
