"""The examples in docs/deploying.md, for the tests that run them."""

import re

from tests.helpers import ROOT


def manual_code():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)


def manual_functions():
    """Those of the first example, without its last lines, which need a file."""
    names = {}
    exec(manual_code()[0].partition("\nsession = ")[0], names)
    return names
