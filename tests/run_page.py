"""Run a Markdown page in the current directory: python blocks, and the `$ ` lines of console blocks."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

BLOCK = re.compile(r"^ *```(python|console)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)  # a backslash continues the line


def run_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        source = textwrap.dedent(block[2])
        if block[1] == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback names the page's line
            exec(compile(padding + source, str(page), "exec"), namespace)
        else:
            for command in COMMAND.findall(source):
                print(f"$ {command}", flush=True)
                subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
