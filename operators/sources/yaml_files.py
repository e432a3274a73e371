"""Read a YAML file as one row, with its values as text."""

from typing import Any, ClassVar

import yaml

from forwhom.operators.errors import InputError
from forwhom.operators.sources.locate import DataFile
from forwhom.operators.sources.rows import Row

YAML = (".yaml", ".yml")
_NULL = "tag:yaml.org,2002:null"


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Labels stay as written: plain YAML would read No as false, and 0030 as 24."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        first: [resolver for resolver in resolvers if resolver[0] == _NULL]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_document(file: DataFile) -> Row:
    try:
        document = yaml.load(file.read(), _TextLoader)
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{file.name} cannot be read as UTF-8 YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise InputError(f"{file.name} is not a YAML mapping of names to values.")
    return Row.of(file.name, document)
