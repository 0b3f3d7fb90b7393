"""Two coupled switches have nine equilibria. The report proves that, and shades the four basins."""

from pathlib import Path

import ctrnn

report = ctrnn.analyze(ctrnn.Network([[6.5, 1], [1, 6.5]], bias=-3.75, activation="logistic"))
print(report)
Path("output").mkdir(exist_ok=True)
report.save("output/nine_equilibria.html")
print("Wrote output/nine_equilibria.html")
