"""Store 100 digits, and write an HTML report of the memory's recall rates, basins and confusions."""

from pathlib import Path

from sklearn.datasets import load_digits

import ctrnn

digits = load_digits()
names = [f"image {index} (a {digit})" for index, digit in enumerate(digits.target[:100])]
memory = ctrnn.store(digits.images[:100] >= 8, names=names)

audit = memory.audit()
print(audit)
Path("output").mkdir(exist_ok=True)
audit.save("output/digits_audit.html")
print("Wrote output/digits_audit.html")
