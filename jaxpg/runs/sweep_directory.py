"""A sweep's directory: what was asked for, and each group of members once it has finished."""

import io
import json
import os
import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxpg.options import ALGORITHMS, Inherited, value_of
from jaxpg.presets import Preset
from jaxpg.runs import files, log, migrations
from jaxpg.runs.directory import SWEEP_RECORD
from jaxpg.runs.record import check_format

FORMAT = 1
_MEMBERS = "members"


def _stored(preset: Preset) -> dict[str, Any]:
    """With every default written out, since a later release may change one."""
    options = {name: value_of(x) for name, x in preset.options.items()}
    plain = {name: options.pop(name, x) for name, x in ALGORITHMS[preset.algo].defaults().items()}
    return asdict(replace(preset, options=plain)) | {"others": options}


def _restored(options: dict[str, Any], others: dict[str, Any], **fields: Any) -> Preset:
    plain = migrations.upgraded_options(fields["algo"], options)
    return Preset(options={name: Inherited(x) for name, x in plain.items()} | others, **fields)


@dataclass(frozen=True)
class SweepRecord:
    presets: list[Preset]  # one for each algorithm. They hold the user's own code by its names
    grid: dict[str, list[Any]]
    first_seed: int
    seeds: int
    keep: list[int] | None  # the members to save as runs. None for all
    labels: list[str] = field(default_factory=list)  # of the settings, in the members' order

    def to_json(self) -> str:
        data = {"format": FORMAT} | vars(self) | {"presets": list(map(_stored, self.presets))}
        return json.dumps(data, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> "SweepRecord":
        data = json.loads(text)
        check_format(data.pop("format"), FORMAT)
        return cls(**data | {"presets": [_restored(**preset) for preset in data["presets"]]})

    def _settings(self) -> dict[str, str]:
        found = {"grid": self.grid, "first_seed": self.first_seed, "seeds": self.seeds}
        for stored in map(_stored, self.presets):
            named = stored.pop("options") | stored.pop("others") | stored
            del named["solved"]  # which only labels the results
            found |= {f"{name} of {stored['algo']}": value for name, value in named.items()}
        return {name: json.dumps(value) for name, value in found.items()}

    def difference(self, saved: "SweepRecord") -> str | None:
        """Something in which `saved` trains differently."""
        ours, theirs = self._settings(), saved._settings()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name} is {theirs.get(name)} there, and {ours.get(name)} here"
        return None


class SweepDirectory:
    """A group's file appears whole or not at all, and holds its members' arrays stacked."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._record, self._groups = self.path / SWEEP_RECORD, self.path / "groups"
        self._finished: list[list[int]] | None = None

    def holds_sweep(self) -> bool:
        return self._record.is_file()

    def read_record(self) -> SweepRecord:
        with files.reading(self._record):
            return SweepRecord.from_json(self._record.read_bytes())

    def write_record(self, record: SweepRecord) -> None:
        files.replace_whole(self._record, record.to_json().encode())

    def refuse_if_taken(self, record: SweepRecord) -> None:
        """Raise unless it is empty, or holds this same sweep."""
        if self.holds_sweep():
            if difference := record.difference(self.read_record()):
                raise FileExistsError(
                    f"{self.path} holds another sweep ({difference}): choose another"
                )
        elif any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise FileExistsError(f"{self.path} is not empty: choose another")

    def _intact(self) -> Iterator[dict[str, np.ndarray]]:
        for path in sorted(self._groups.glob("*.npz")):
            try:
                with path.open("rb") as file:
                    arrays = dict(np.load(file))
            except (zipfile.BadZipFile, ValueError, EOFError):
                warnings.warn(f"{path} is damaged: its members count as unfinished", stacklevel=2)
            else:
                yield arrays

    def finished(self, numbers: Collection[int]) -> list[list[int]]:
        if self._finished is None:
            self._finished = [arrays[_MEMBERS].tolist() for arrays in self._intact()]
        wanted = set(numbers)
        return [group for group in self._finished if group[0] in wanted]

    def read(self, group: list[int], like: Any) -> Any:
        """`like` has the shapes of a stack of any length."""
        import jax

        from jaxpg.runs import checkpoints

        with np.load(self._groups / f"{group[0]}.npz") as file:
            arrays = {name: x for name, x in file.items() if name != _MEMBERS}
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(group), *x.shape[1:]), x.dtype), like
        )
        return checkpoints.from_arrays(arrays, like)

    def write(self, group: list[int], outcome: Any) -> None:
        """`outcome` may be padded at its end."""
        from jaxpg.runs import checkpoints

        arrays: dict[str, Any] = {_MEMBERS: np.array(group)}
        for name, array in checkpoints.to_arrays(outcome).items():
            is_foreign = array.dtype.kind == "V"  # to NumPy, as bfloat16 is
            arrays[name] = array[: len(group)].astype(np.float32 if is_foreign else array.dtype)
        np.savez(content := io.BytesIO(), **arrays)
        files.replace_whole(self._groups / f"{group[0]}.npz", content.getvalue())

    def logs(self) -> Iterator[tuple[int, float, log.Columns]]:
        """Each finished member's number, mean return on fresh episodes, and metrics."""
        for arrays in self._intact():
            metrics = {
                n.rpartition(".")[2]: x for n, x in arrays.items() if n.startswith("metrics.")
            }
            for place, number in enumerate(arrays[_MEMBERS].tolist()):
                columns = log.numbered({name: x[place] for name, x in metrics.items()})
                yield number, float(arrays["mean_return"][place]), columns
