"""A checkpoint's files, in a folder or on the Hugging Face hub. Each is fetched and read only when it is needed."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors as hub

from ipusim.dtypes import FLOAT32, Array
from ipusim.errors import Error
from ipusim.frontend.checkpoints.decoder import Stored
from ipusim.support.arguments import check_path
from ipusim.support.files import decoded, open_input

_WEIGHTS = "model.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """`model` is a folder, a config file in one, or the id of a model on the hub."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        check_path(model, "a model")
        self.name, path = os.fspath(model), Path(model)
        self._folder = path if path.is_dir() else path.parent if path.exists() else None
        is_id = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) and path.suffix != ".json"
        if not self._folder and not is_id:
            raise Error(f"{self.name} does not exist; name a folder, a config.json, or a model on the hub")
        self.config = self.table(path.name if path.is_file() else "config.json")
        if not self.config:
            raise Error(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint")

    def path(self, name: str) -> Path | None:
        """None if the checkpoint has no such file."""
        if self._folder:
            return self._folder / name if os.path.lexists(self._folder / name) else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except hub.GatedRepoError as error:
            raise Error(f"{self.name} needs a login; accept its terms on the hub, and run `hf auth login`") from error
        except hub.RepositoryNotFoundError as error:
            raise Error(f"{self.name} is no folder, and the hub has no such model or needs a login for it") from error
        except hub.LocalEntryNotFoundError as error:
            if huggingface_hub.try_to_load_from_cache(self.name, name) is not None:
                return None  # An earlier download has noted that there is none.
            if isinstance(cause := error.__cause__, hub.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # A mirror need not send the hub's own code for this.
            raise Error(f"cannot download {name} of {self.name}: the hub is out of reach, or refuses") from error
        except hub.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise Error(f"cannot download {name} of {self.name}: {error}") from error

    def text(self, name: str) -> str | None:
        if (path := self.path(name)) is None:
            return None
        with open_input(path) as file:
            try:
                return decoded(file.read())
            except UnicodeDecodeError:
                raise Error(f"{path} is not UTF-8 text; save it as UTF-8") from None

    def table(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        try:
            values = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise Error(f"{name} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise Error(f"{name} of {self.name} must hold a JSON object")
        return values

    def check(self, weights: Iterable[Stored]) -> None:
        """From the files' headers alone, so that a fault shows before any long work."""
        for stored in map(self._as_saved, weights):
            name, (path, shape, kind) = stored.name, self._tensors[stored.name]
            experts = [] if stored.expert is None else [max(stored.expert + 1, *shape[:1], 1)]
            if list(shape) != (needed := [*experts, *stored.stored_shape]) or kind not in _FLOATS:
                raise Error(f"{name} in {path} is {kind}{list(shape)}, but the config needs floats of {needed}")

    def read(self, stored: Stored) -> Array:
        name = (stored := self._as_saved(stored)).name
        with _opened(self._tensors[name][0]) as file:
            values = file.get_tensor(name) if stored.expert is None else file.get_slice(name)[stored.expert]
        values = values.T if stored.is_transposed else values
        return np.ascontiguousarray(values[..., stored.first_output :][..., : stored.shape[-1]], FLOAT32)

    def _as_saved(self, stored: Stored) -> Stored:
        """A model that was saved without its head has no prefix."""
        for layout in (stored, stored.stacked()):
            for name in (layout.name, layout.name.partition(".")[2]):
                if name in self._tensors:
                    return layout._replace(name=name)
        raise Error(f"the weights of {self.name} lack {stored.name}, which its config needs")

    @cached_property
    def _tensors(self) -> dict[str, tuple[Path, tuple[int, ...], str]]:
        found: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in self._weight_files():
            with _opened(path) as file:
                headers = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
                found |= {name: (path, tuple(each.get_shape()), each.get_dtype()) for name, each in headers}
        return found

    def _weight_files(self) -> Iterator[Path]:
        if whole := self.path(_WEIGHTS):
            yield whole
            return
        shards = self.table(f"{_WEIGHTS}.index.json").get("weight_map")
        if not isinstance(shards, dict):
            raise Error(f"{self.name} has no {_WEIGHTS}, so it can only be estimated. Pickled weights are never read")
        for name in dict.fromkeys(map(str, shards.values())):
            if Path(name).name != name or not (path := self.path(name)):
                raise Error(f"the shard {name} of {self.name} is missing")
            yield path


class ExportFiles(Checkpoint):
    """The files that come with an ONNX decoder: those in its folder, and beside that if it is called onnx."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folders = name, [folder, *[folder.absolute().parent] * (folder.absolute().name == "onnx")]
        of_genai = self.table("genai_config.json").get("model")
        self.config = self.table("config.json") | (of_genai if isinstance(of_genai, dict) else {})

    def path(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if os.path.lexists(folder / name)), None)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with open_input(path), safetensors.safe_open(path, framework="np") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is truncated or damaged; download it again ({error})") from None
