"""What `tune` varies: the user's values, or all that is not given."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipusim.batching.inputs import Batch
from ipusim.errors import Error
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.options import MAX_CHIPS, OPTIONS, all_options, check_not_for_training, chip_of, given_options
from ipusim.search.choices import CHANGING_RESULTS, PROPORTIONS, ladder, offloads, powers_of_two
from ipusim.search.flags import flags_of
from ipusim.search.space import BATCH, PART_BATCH, Point, Space, axis
from ipusim.support.kinds import whole
from ipusim.sweeps.grid import Setting, grid_axes
from ipusim.sweeps.study import Study

MAX_POINTS = 1_000_000
_MOST_PART_BATCH, _MOST_MICRO_BATCHES, _MOST_RANKS = 1 << 16, 256, 64
_CHIPS = ("ipus", "tensor_parallel", "replicas")


class Variables:
    """Translates between a search's points and a sweep's. A key that is no option is its `Setting`'s kind and name."""

    def __init__(self, study: Study) -> None:
        self._study, self._given = study, study.options
        self._symbols = Batch(study.model.inputs).symbols() if isinstance(study.model, OnnxModel) else []
        self._is_decoder, self._is_training = study.generate is not None, study.method is not None
        self._options = all_options({"precision": "float16", **self._given} if self._is_decoder else self._given)
        self._batch, self._varied = self._given_batch(), list[str]()
        #: Those of the space, with the names or paths that gave them.
        self._targets: Sequence[Setting] = ()
        self._is_free = self._batch is None and (self._is_decoder or bool(self._symbols))

    def space(self, values: Mapping[str, Iterable[object]] | None, allow: Collection[str], most: int | None) -> Space:
        """`most` is the number of chips. Without `values`, it is those that the given options take."""
        base: dict[str, Any] = {**self._options, **({PART_BATCH: 1} if self._batch is None else {BATCH: self._batch})}
        if values is None:
            most = most or int(base["ipus"] * base["tensor_parallel"] * base["replicas"])
            axes = [self._chips(most), *self._usual_axes()]
        else:
            axes = [
                self._named_axis(each)
                for each in grid_axes(values, self._study.dimensions, self._study.sizes, MAX_POINTS)
            ]
        varied = {name for each in axes for change in each for name in change}
        for name in allow:
            if name not in CHANGING_RESULTS:
                raise Error(f"allow takes {', '.join(CHANGING_RESULTS)}, not {name!r}")
            if name not in {*self._given, *varied}:
                axes.append(axis(name, sorted(CHANGING_RESULTS[name], key=lambda value: value != base[name])))
        if BATCH in varied:
            base.pop(PART_BATCH, None)
        if not all(axes) or not len(space := Space(base, *axes, most_chips=most or MAX_CHIPS)):
            raise Error(
                f"there is nothing to try: no configuration has at most {most or MAX_CHIPS:,} chip(s), and a "
                "batch that its micro-batches and replicas divide"
            )
        self._varied = [name for name in space.varied if name not in self._given]
        if not self._is_training:
            for change in itertools.chain(*axes):
                check_not_for_training({name: value for name, value in change.items() if name in OPTIONS})
        return space

    def settings(self, point: Point) -> tuple[Setting, ...]:
        """What a point changes in the study."""
        changed = {key: point[key] for key in self._varied if key not in (BATCH, PART_BATCH)}
        if self._batch is None and self._is_decoder:
            changed["generate batch_size"] = point[BATCH]
        elif self._batch is None:
            changed |= {f"dim {symbol}": point[BATCH] for symbol in self._symbols}
        parts = ((key.split(" ", 1) if " " in key else ("option", key), value) for key, value in changed.items())
        return tuple(Setting(kind, name, value, value) for (kind, name), value in parts if value is not None)

    def flags(self, settings: Sequence[Setting]) -> str:
        """For those that differ from the defaults."""
        keywords: dict[str, Any] = {}
        for kind, name, value in sorted(
            ((each.kind, each.name, each.value) for each in settings), key=lambda each: each[0]
        ):
            if kind == "generate" or (kind == "option" and value != self._options.get(name)):
                keywords[name] = next((each.cell for each in self._targets if each.value == value), value)
            elif kind != "option":
                keywords.setdefault({"dim": "dims", "target": "set"}.get(kind, kind), {})[name] = value
        return flags_of(keywords)

    def _given_batch(self) -> int | None:
        study = self._study
        if study.generate is not None:
            return study.generate.get("batch_size")
        inputs = study.model.inputs if isinstance(study.model, OnnxModel) else {}
        shapes = (
            zip(inputs[name].shape or (), np.shape(x), strict=False)
            for name, x in study.inputs.items()
            if name in inputs
        )
        sizes = {symbol: size for pairs in shapes for symbol, size in pairs} | dict(study.dims)
        return next((sizes[symbol] for symbol in self._symbols if symbol in sizes), None)

    def _named_axis(self, settings: Sequence[Setting]) -> list[Point]:
        kind, name = settings[0].kind, settings[0].name
        is_batch = (kind == "dim" and name in self._symbols) or (kind, name) == ("generate", "batch_size")
        if (is_batch and self._batch is not None) or self._given_of(kind).get(name) is not None:
            raise Error(f"{name} is given, and so stays fixed; it cannot be varied too")
        values = [setting.value for setting in settings]
        if is_batch or (kind == "option" and name in _CHIPS):
            for value in values:
                whole(1, 1 << 40).check(f"in a space, {name}", value)
        if (kind, name) == ("option", "target"):
            self._targets = settings
        if kind != "option":
            return axis(BATCH if is_batch else f"{kind} {name}", values)
        return axis(name, [given_options({name: value}).get(name, OPTIONS[name].default) for value in values])

    def _given_of(self, kind: str) -> Mapping[str, Any]:
        """For the kind of a `Setting`."""
        study = self._study
        kinds = {"option": self._given, "dim": study.dims, "target": study.overrides, "generate": study.generate or {}}
        return kinds.get(kind, self._given.get(kind, {}))

    def _chips(self, most: int) -> list[Point]:
        """With a free batch more replicas cost nothing but chips, so there is one or as many as can be."""

        def values(name: str, usual: Iterable[int]) -> Iterable[int]:
            return [self._given[name]] if name in self._given else usual

        def replicas(room: int) -> Iterable[int]:
            if not self._takes_parts:
                return [1]
            return sorted({1, room} if self._batch is None else {*range(1, room + 1)})

        return [
            dict(zip(_CHIPS, (ipus, ranks, copies), strict=True))
            for ranks in values("tensor_parallel", powers_of_two(min(most, _MOST_RANKS)))
            for ipus in values("ipus", self._stages(most // ranks))
            for copies in values("replicas", replicas(max(most // (ipus * ranks), 1)))
            if self._batch is None or not self._batch % copies
        ]

    def _stages(self, room: int) -> list[int]:
        least = max(self._options["pins"].values(), default=0) + 1
        counts = {*ladder(room), *(room // copies for copies in range(1, min(room, 4) + 1))}
        return sorted(count for count in counts if count >= least)

    @property
    def _takes_parts(self) -> bool:
        """Inputs of a fixed first axis would have to grow with the parts."""
        is_onnx = isinstance(self._study.model, OnnxModel)
        return self._is_decoder or (is_onnx and (self._batch is not None or not self._study.inputs))

    def _usual_axes(self) -> Iterator[list[Point]]:
        batch, counts = self._batch, powers_of_two(_MOST_MICRO_BATCHES)
        if self._is_free:
            yield axis(PART_BATCH, ladder(_MOST_PART_BATCH))
        if batch is not None:
            counts = [count for count in range(1, min(batch, _MOST_MICRO_BATCHES) + 1) if not batch % count]
        usual: dict[str, Sequence[Any]] = {
            "micro_batches": counts if self._takes_parts else [1],
            "recompute": [False, True] if self._is_training or self._study.gradients else [False],
            "offload": offloads(chip_of(self._options), is_training=self._is_training, is_decoder=self._is_decoder),
            "memory_proportion": PROPORTIONS[:3],
        }
        yield from (axis(name, values) for name, values in usual.items() if name not in self._given)
