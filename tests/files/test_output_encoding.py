import os
import subprocess
import sys

PROGRAM = """
from ctrnn.cli import common
from ctrnn.files.tables import write_table
def write():
    write_table(None, [[1.5]], ["\\u6e29\\u5ea6"])
    common.print_message("\\u6e29")
common.run_program("test", "", {"write": write}, ["write"])
"""


def test_redirected_output_is_utf8_under_any_code_page():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, check=True)
    assert result.stdout.decode().split() == ["温度", "1.5"]
