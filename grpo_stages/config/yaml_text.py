"""Reading YAML as people mean it: 1e-6 is a number, 010 is ten, and no key may be repeated."""

import re
from itertools import islice
from typing import Any

import yaml

from ...storage import UserError

MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """A loader that refuses a repeated key. PyYAML would silently keep the last value."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Count the values that aliases would expand to, before they are expanded."""
        level, count = [node], 0
        while level:
            children = (each.value for each in level if not isinstance(each, yaml.ScalarNode))
            inner = (item[1] if isinstance(item, tuple) else item for items in children for item in items)
            level = list(islice(inner, MAX_VALUES + 1))
            if (count := count + len(level)) > MAX_VALUES:
                problem = f"with its aliases it has more than {MAX_VALUES:,} values"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    """Read digits as a decimal number. YAML 1.1 would read 010 as 8."""
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


# YAML 1.1 reads 1e-6 as text, because it has no dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML text. A mistake raises a `UserError`, whose message names the text as `origin`."""
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^[ \xa0-]+|:\xa0", lambda found: found[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from error
