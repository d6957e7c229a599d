"""The mapping between the classes of a model and those of a dataset."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from spidermesh_ros.classes import (
    BACKGROUND,
    NO_LABEL,
    Classes,
    ClassFile,
    get_canonical_name,
    get_class_names,
    get_superclass_name,
)
from spidermesh_ros.errors import UserError

NamePairs = Sequence[tuple[str, str]]


class ClassMap:
    """Matches model classes to dataset classes.

    In order of precedence, a class matches by `overrides`, by name, by synonym, and by superclass.

    Args:
        model: Class names of the model.
        data: Class names of the dataset.
        background: Id of the dataset's background class, or None.
        overrides: Explicit pairs of names, each in either order.

    Raises:
        UserError: An override does not name one model class and one dataset class.
    """

    def __init__(
        self,
        model: Sequence[str],
        data: Sequence[str],
        background: int | None,
        overrides: NamePairs = (),
    ) -> None:
        self.model, self.data, self.background = list(model), list(data), background
        self._pairs = [self._resolve_override(*names) for names in overrides]
        for index, name in enumerate(self.model):
            if not self._get_target_ids(index) and (match := self._match_name(name)) is not None:
                self._pairs.append((index, match))
        # Lookup table from model id to dataset id. Unmatched classes map to the background, if any.
        self.to_data = np.full(NO_LABEL + 1, NO_LABEL, np.uint8)
        for index in range(len(self.model)):
            default = NO_LABEL if background is None else background
            self.to_data[index] = next(iter(self._get_target_ids(index)), default)

    def get_source_ids(self, data_id: int) -> list[int]:
        """Return the model ids that map to `data_id`, those with the same canonical name first."""
        name = get_canonical_name(self.data[data_id])
        ids = [model_id for model_id, target_id in self._pairs if target_id == data_id]
        return sorted(ids, key=lambda i: get_canonical_name(self.model[i]) != name)

    def get_candidate_ids(self, data_id: int) -> set[int]:
        """Return the model ids that are valid training targets for the label `data_id`.

        The background, and any class that the model lacks, may be any model class that the dataset
        does not label.
        """
        targets = [self._get_training_ids(index) for index in range(len(self.data))]
        if targets[data_id] and data_id != self.background:
            return targets[data_id]
        labelled = (ids for index, ids in enumerate(targets) if index != self.background)
        return set(range(len(self.model))).difference(*labelled)

    @property
    def matched(self) -> set[int]:
        """The dataset ids that the model can predict, excluding the background."""
        return {data_id for _, data_id in self._pairs} - {self.background}

    def describe_mapping(self, model: str = "the model", data: str = "the data") -> list[str]:
        """Return lines that list the matched and unmatched classes, or none if all are identical.

        `model` and `data` are the names that the lines use for the two class lists.
        """
        pairs = [(self.model[a], self.data[b]) for a, b in self._pairs]
        if self.model == self.data and all(a == b for a, b in pairs):
            return []
        missing = [n for i, n in enumerate(self.data) if i not in {*self.matched, self.background}]
        extra = [name for index, name in enumerate(self.model) if not self._get_target_ids(index)]
        suffix = "" if self.background is None else f", so taken as {self.data[self.background]}"
        lists = {
            f"Matched, from {model} to {data}": [a if a == b else f"{a}={b}" for a, b in pairs],
            f"Only in {model}{suffix}": extra,
            f"Only in {data}": missing,
        }
        return [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]

    def _get_target_ids(self, model_id: int) -> list[int]:
        return [data_id for source_id, data_id in self._pairs if source_id == model_id]

    def _match_name(self, name: str) -> int | None:
        if name in self.data:
            return self.data.index(name)
        if get_canonical_name(name) == BACKGROUND and self.background is not None:
            return self.background
        return _find_class(name, self.data)

    def _get_training_ids(self, data_id: int) -> set[int]:
        """Return the model ids that `data_id` trains, such as `car` for an unknown `truck`."""
        match = _find_class(self.data[data_id], self.model)
        return set(self.get_source_ids(data_id)) or ({match} if match is not None else set())

    def _resolve_override(self, first: str, second: str) -> tuple[int, int]:
        for key in (str, str.casefold):
            for model_name, data_name in ((first, second), (second, first)):
                model_id = _find_index(key(model_name), self.model, key)
                data_id = _find_index(key(data_name), self.data, key)
                if model_id is not None and data_id is not None:
                    return model_id, data_id
        known = {name.casefold() for name in (*self.model, *self.data)}
        unknown = [name for name in (first, second) if name.casefold() not in known]
        cause = f"no class is called '{unknown[0]}'" if unknown else "both are in one class list"
        raise UserError(
            f"map {first}={second}: {cause}; the model has {', '.join(self.model)}, "
            f"and the data {', '.join(self.data)}"
        )


def _find_index(
    name: str, names: Sequence[str], key: Callable[[str], str], *fallbacks: str
) -> int | None:
    keys = [key(each) for each in names]
    return next((keys.index(each) for each in (name, *fallbacks) if each in keys), None)


def _find_class(name: str, names: Sequence[str]) -> int | None:
    """Return the index in `names` of a synonym of `name`, or else of its superclass."""
    superclass = get_superclass_name(name)
    return _find_index(get_canonical_name(name), names, get_canonical_name, superclass)


def parse_map(options: Iterable[str] | None) -> NamePairs:
    """Parse `--map a=b` options, each of which may hold several comma-separated pairs.

    Raises:
        UserError: An entry is not of the form `MODEL_CLASS=DATA_CLASS`.
    """
    pairs = []
    for option in options or ():
        for entry in option.split(",") if option.count("=") > 1 else [option]:
            first, _, second = (part.strip() for part in entry.partition("="))
            if not (first and second):
                raise UserError(f"--map takes MODEL_CLASS=DATA_CLASS, not '{entry}'")
            pairs.append((first, second))
    return pairs


def select_relevant_pairs(
    overrides: NamePairs, first: Sequence[str], second: Sequence[str]
) -> NamePairs:
    """Return the `overrides` that pair a name in `first` with a name in `second`.

    One `--map` option may apply to several pairs of class lists.
    """
    lists = {name.casefold() for name in first}, {name.casefold() for name in second}
    return [
        (a, b)
        for a, b in overrides
        if any(a.casefold() in x and b.casefold() in y for x, y in (lists, lists[::-1]))
    ]


def append_new_classes(old: Classes, data: ClassFile, overrides: NamePairs) -> Classes:
    """Return the classes `old` with unchanged ids, followed by the unmatched classes of `data`."""
    class_map = ClassMap(
        get_class_names(old), get_class_names(data.classes), data.background_id, overrides
    )
    known = {*class_map.matched, class_map.background}
    return (*old, *(entry for index, entry in enumerate(data.classes) if index not in known))
